"""Atomic writes, format versions and the cache folder."""

import contextlib
import json
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from protodiff_jax.errors import UserError


def cache_dir(kind: str) -> Path:
    """The folder for one kind of file that can be rebuilt, under `$PROTODIFF_CACHE`."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = Path(os.environ.get("PROTODIFF_CACHE") or home / "protodiff") / kind
    folder.mkdir(parents=True, exist_ok=True)
    return folder


@contextlib.contextmanager
def atomic_path(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields a scratch path beside `path`, and moves it into place if the block succeeds."""
    target = Path(path)
    if target.is_dir():
        raise UserError(f"{target} is a folder. Give the name of a file to write.")
    target.parent.mkdir(parents=True, exist_ok=True)
    scratch = target.with_name(f".{uuid.uuid4().hex}.tmp{target.suffix}")
    try:
        yield scratch
        with scratch.open("rb+") as written:
            os.fsync(written.fileno())
        scratch.replace(target)
    finally:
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
    try:
        value = json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is damaged ({error}). Restore it from a copy.") from error
    check_format(value.get("format") if isinstance(value, dict) else None, newest, path)
    return value
