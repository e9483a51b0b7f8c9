"""Atomic writes, paths in buckets, format versions and the cache folder."""

import contextlib
import errno
import json
import os
import re
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

from protodiff_jax.errors import UserError

_SCRATCH = f".{'[0-9a-f]' * 32}.tmp*"
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def cache_dir(kind: str) -> Path:
    """The folder for one kind of file that can be rebuilt, under `$PROTODIFF_CACHE`."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = Path(os.environ.get("PROTODIFF_CACHE") or home / "protodiff") / kind
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def is_remote(path: str | os.PathLike[str]) -> bool:
    """Whether a path is in a Cloud Storage bucket. `pathlib` turns `gs://` into `gs:/`."""
    return os.fspath(path).startswith("gs:/")


def is_url(path: str | os.PathLike[str]) -> bool:
    """Whether a path starts with a scheme such as `s3://`, even after `pathlib` has had it."""
    return re.match(r"[a-z][a-z0-9]+:/", os.fspath(path)) is not None


def as_path(path: str | os.PathLike[str]) -> Path:
    """A local path, or for `gs://` an `etils.epath` one, which has the methods that we use."""
    if not is_remote(path):
        if is_url(path):
            raise UserError(f"{path} cannot be used. Give a place on a disk or in gs://.")
        return Path(os.path.expanduser(path))  # Shells leave the `~` of `--flag=~/name` alone.
    import fsspec
    from etils import epath

    # Where TensorFlow is installed, epath would import it and use its client in place of gcsfs.
    os.environ.setdefault("EPATH_USE_TF", "0")
    # Another host may have written since a folder was last listed.
    fsspec.config.conf.setdefault("gcs", {}).setdefault("use_listings_cache", False)
    try:
        fsspec.get_filesystem_class("gcs")
    except ImportError as error:
        raise UserError(f"To use {path}, run: pip install 'protodiff-jax[gcs]'") from error
    return cast(Path, epath.Path("gs://" + os.fspath(path).removeprefix("gs:").lstrip("/")))


def absolute(path: str | os.PathLike[str]) -> str:
    """A path, local or in a bucket, that means the same from any working directory."""
    return str(as_path(path)) if is_remote(path) else os.path.abspath(as_path(path))


@contextlib.contextmanager
def reaching(path: Path) -> Iterator[None]:
    """Turns a failed request to a bucket into a `UserError`. Most of gcsfs's are no `OSError`."""
    try:
        yield
    except Exception as error:
        if not is_remote(path):
            raise
        raise UserError(
            f"A request for {path} failed ({str(error)[:200] or type(error).__name__}). Check the "
            "bucket's name, your credentials and the network, and run the same command again."
        ) from error


def read_bytes(path: Path) -> bytes:
    """The contents of a file on a disk or in a bucket."""
    with reaching(path):
        return path.read_bytes()


def modified(path: Path) -> float:
    """When a file was last written, in seconds."""
    status: Any = path.stat()
    return status.mtime if is_remote(path) else status.st_mtime


@contextlib.contextmanager
def atomic_path(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields a local scratch path, and moves it to `path` if the block succeeds."""
    target = as_path(path)
    with reaching(target):
        is_folder = target.is_dir()
    if is_folder:
        raise UserError(f"{target} is a folder. Give the name of a file to write.")
    folder = Path(tempfile.gettempdir()) if is_remote(target) else target.parent
    scratch = folder / f".{uuid.uuid4().hex}.tmp{target.suffix}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield scratch
        if is_remote(target):  # An object appears when its upload is complete.
            with reaching(target):
                target.write_bytes(scratch.read_bytes())
            return
        with scratch.open("rb+") as written:
            os.fsync(written.fileno())
        scratch.replace(target)
    except OSError as error:
        if error.errno not in _NO_ROOM:
            raise
        raise UserError(
            f"Cannot write {target}: {error.strerror}. Nothing is lost; free some disk space and "
            "run the same command again."
        ) from error
    finally:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            scratch.unlink()


def remove_scratch(folder: Path) -> None:
    """Deletes the scratch files that a killed process left under a folder that nobody is using."""
    if not is_remote(folder):
        for scratch in folder.rglob(_SCRATCH):
            scratch.unlink(missing_ok=True)


def write_text(path: str | os.PathLike[str], text: str) -> None:
    """Writes UTF-8 text atomically."""
    with atomic_path(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def write_json(path: str | os.PathLike[str], value: Any) -> None:
    """Writes indented JSON atomically."""
    write_text(path, json.dumps(value, indent=2, allow_nan=False) + "\n")


def check_format(found: object, newest: int, path: object) -> None:
    """Refuses a stored file whose format version this release cannot read."""
    if not isinstance(found, int):
        raise UserError(f"{path} has no format version, so protodiff did not write it.")
    if found > newest:
        raise UserError(
            f"{path} has format {found}, and this release reads up to {newest}. "
            "Upgrade protodiff-jax."
        )


def read_json(path: Path, newest: int) -> dict[str, Any]:
    """Reads one of our versioned JSON files."""
    stored = read_bytes(path)
    try:
        value = json.loads(stored)
    except ValueError as error:
        raise UserError(f"{path} is damaged ({error}). Restore it from a copy.") from error
    check_format(value.get("format") if isinstance(value, dict) else None, newest, path)
    return value
