"""The one writer of files, and the versions of their formats.

Every file appears whole or not at all. An *output* is a file that the user names, and a command
`claim`s it before the work. It then replaces only our own earlier output, unchanged since. A table
has no room for a mark of its maker, so we keep a receipt, named by its digest, for each output.
"""

import contextlib
import csv
import errno
import hashlib
import io
import itertools
import json
import os
import re
import shutil
import sys
import tempfile
import uuid
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

import platformdirs

from protodiff_jax.buckets import as_path, is_remote, local_copy
from protodiff_jax.errors import UserError

Location = str | os.PathLike[str]
_SCRATCH = f".{'[0-9a-f]' * 32}.tmp*"
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# Unless they are in quotes, readers take such cells for missing values.
_LIKE_MISSING = re.compile(r"[#<]?(n/?a|nan|null|none)>?", re.IGNORECASE)
# The outputs that are claimed and not yet written, and whether each may replace anything.
_claimed: dict[str, bool] = {}


def claim(path: str | os.PathLike[str], overwrite: bool = False) -> None:
    """Refuses an output that cannot be written, or that would replace the user's own work."""
    check_writable(path)
    target = as_path(path)
    if not overwrite:
        _check_ours(target)
    _claimed[os.path.realpath(target)] = overwrite


def holds_something(path: Path) -> bool:
    """Whether writing a file there would destroy anything."""
    if is_remote(path):
        return path.exists()
    return path.is_file() and not _is_stream(path) and path.stat().st_size > 0


def state_path(kind: str, name: str) -> Path:
    """A small file that must outlast the cache, in the system's place for such."""
    return platformdirs.user_state_path("protodiff") / kind / name


def _check_ours(target: Path) -> None:
    if holds_something(target) and not _receipt(target).exists():
        raise UserError(
            f"{target} is not an earlier output of protodiff, or it has changed since. Give "
            "another name, or add --overwrite to replace it."
        )


def _receipt(file: Path) -> Path:
    with local_copy(file) as local, local.open("rb") as opened:
        return state_path("outputs", hashlib.file_digest(opened, "sha256").hexdigest())


def _keep_receipt(file: Path) -> None:
    with contextlib.suppress(OSError):  # Without one, the next run asks for --overwrite.
        receipt = _receipt(file)
        receipt.parent.mkdir(parents=True, exist_ok=True)
        receipt.touch()


def check_writable(path: str | os.PathLike[str]) -> None:
    """Refuses a file that `atomic_path` could not write. Call it before the work."""
    target = as_path(path)
    if target.is_dir():
        raise UserError(f"{target} is a folder. Give the name of a file to write.")
    if is_remote(target) or _is_stream(target):
        return
    real = Path(os.path.realpath(target))
    folder = next(folder for folder in real.parents if os.path.lexists(folder))
    if not folder.is_dir():
        raise UserError(f"Cannot write {target}: {folder} is not a folder. Give another path.")
    if not os.access(folder, os.W_OK):
        raise UserError(f"Cannot write {target}: {folder} is read-only. Give another path.")


def _is_stream(path: Path) -> bool:
    """A pipe, a device, or a name for a file that the shell has opened."""
    if os.path.abspath(path).startswith(("/dev/stdout", "/dev/stderr", "/dev/fd/", "/proc/")):
        return True
    return path.exists() and not path.is_file()


@contextlib.contextmanager
def atomic_path(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields a local scratch path, and moves it to `path` if the block succeeds.

    A link stays, and its target is replaced. A pipe or a device is written through.
    """
    check_writable(path)
    target = as_path(path)
    real = Path(os.path.realpath(target))
    folder = Path(tempfile.gettempdir()) if is_remote(target) or _is_stream(target) else real.parent
    scratch = folder / f".{uuid.uuid4().hex}.tmp{target.suffix}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield scratch
        if str(real) in _claimed:
            overwrite = _claimed.pop(str(real))
            if not overwrite:  # It may have been edited during the work.
                _check_ours(target)
            _keep_receipt(scratch)
        _publish(scratch, target, real)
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


def _publish(scratch: Path, target: Path, real: Path) -> None:
    if is_remote(target):  # An object appears when its upload is complete.
        target.write_bytes(scratch.read_bytes())
    elif _is_stream(target):
        with scratch.open("rb") as source, target.open("ab") as sink:
            shutil.copyfileobj(source, sink)
    else:
        with scratch.open("rb+") as written:
            os.fsync(written.fileno())
        with contextlib.suppress(OSError):  # A private file stays private, if there was one.
            shutil.copymode(real, scratch)
        scratch.replace(real)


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


def write_csv(
    path: str | os.PathLike[str] | None, header: Sequence[str], rows: Iterable[Sequence[object]]
) -> None:
    """Writes rows to a UTF-8 file, or streams them to standard output if `path` is None.

    Text that a spreadsheet would run as a formula gets a leading apostrophe. Numbers do not.
    """
    if path is None:
        _write_rows(sys.stdout, header, rows)
        return
    table = io.StringIO()
    _write_rows(table, header, rows)
    text = table.getvalue()
    with atomic_path(path) as scratch:
        # Excel reads accents only after a byte-order mark.
        scratch.write_bytes(text.encode("utf-8" if text.isascii() else "utf-8-sig"))


def _write_rows(file: TextIO, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    plain = csv.writer(file, lineterminator="\n")
    quoted = csv.writer(file, lineterminator="\n", quoting=csv.QUOTE_ALL)
    for row in itertools.chain([header], rows):
        cells = [_cell(value) for value in row]
        writer = quoted if any(map(_needs_quotes, cells)) else plain
        writer.writerow(cells)


def _needs_quotes(cell: object) -> bool:
    """The csv module quotes a carriage return only where that is part of its line ending."""
    return isinstance(cell, str) and ("\r" in cell or bool(_LIKE_MISSING.fullmatch(cell)))


def _cell(value: object) -> object:
    if not isinstance(value, str | os.PathLike):
        return value
    text = printable(os.fspath(value))
    return f"'{text}" if text.startswith(("=", "+", "-", "@")) else text


def printable(text: str) -> str:
    """Spells out as `\\xNN` the bytes of a file's name that are not UTF-8."""
    return text.encode("utf-8", "surrogateescape").decode("utf-8", "backslashreplace")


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
    stored = path.read_bytes()
    try:
        value = json.loads(stored)
    except ValueError as error:
        raise UserError(f"{path} is damaged ({error}). Restore it from a copy.") from error
    check_format(value.get("format") if isinstance(value, dict) else None, newest, path)
    return value
