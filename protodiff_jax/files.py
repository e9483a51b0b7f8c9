"""The one writer of files, and the versions of their formats."""

import contextlib
import csv
import errno
import itertools
import json
import os
import shutil
import sys
import tempfile
import uuid
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

from protodiff_jax.buckets import as_path, is_remote
from protodiff_jax.errors import UserError

_SCRATCH = f".{'[0-9a-f]' * 32}.tmp*"
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def check_writable(path: str | os.PathLike[str]) -> None:
    """Refuses an output that `atomic_path` could not write. Call it before the work."""
    target = as_path(path)
    if target.is_dir():
        raise UserError(f"{target} is a folder. Give the name of a file to write.")
    if is_remote(target):
        return
    place = Path(os.path.realpath(target))
    if not (_is_special(target) and target.exists()):
        place = next(folder for folder in place.parents if os.path.lexists(folder))
        if not place.is_dir():
            raise UserError(f"Cannot write {target}: {place} is not a folder. Give another path.")
    elif not place.exists():  # The system's link to a pipe.
        return
    if not os.access(place, os.W_OK):
        raise UserError(f"Cannot write {target}: {place} is read-only. Give another path.")


def _is_special(path: Path) -> bool:
    return path.is_symlink() or (path.exists() and not path.is_file())


@contextlib.contextmanager
def atomic_path(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields a local scratch path, and moves it to `path` if the block succeeds.

    A link, a pipe or anything else that is not a plain file is written through, and not replaced.
    """
    check_writable(path)
    target = as_path(path)
    is_copied = is_remote(target) or _is_special(target)
    folder = Path(tempfile.gettempdir()) if is_copied else target.parent
    scratch = folder / f".{uuid.uuid4().hex}.tmp{target.suffix}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield scratch
        if is_remote(target):  # An object appears when its upload is complete.
            target.write_bytes(scratch.read_bytes())
            return
        if is_copied:
            target.resolve().parent.mkdir(parents=True, exist_ok=True)
            with scratch.open("rb") as source, target.open("wb") as sink:
                shutil.copyfileobj(source, sink)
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


def write_csv(
    path: str | os.PathLike[str] | None, header: Sequence[str], rows: Iterable[Sequence[object]]
) -> None:
    """Streams rows to a UTF-8 file, atomically, or to standard output if `path` is None.

    Text that a spreadsheet would run as a formula gets a leading apostrophe. Numbers do not.
    """
    if path is None:
        _write_rows(sys.stdout, header, rows)
        return
    with atomic_path(path) as scratch, scratch.open("w", encoding="utf-8", newline="") as file:
        _write_rows(file, header, rows)


def _write_rows(file: TextIO, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    plain = csv.writer(file, lineterminator="\n")
    # The csv module quotes a carriage return only where that is part of its line ending.
    quoted = csv.writer(file, lineterminator="\n", quoting=csv.QUOTE_ALL)
    for row in itertools.chain([header], rows):
        cells = [_cell(value) for value in row]
        (quoted if any("\r" in str(cell) for cell in cells) else plain).writerow(cells)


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
