"""`protodiff cache`: shows or clears the cache. Every command ends by trimming it."""

import argparse
import contextlib
import logging
import math
import shutil
import time
from pathlib import Path
from typing import NamedTuple

from protodiff_jax.cache import cache_home, cache_limit, use_mark

# Only these folders are touched, since $PROTODIFF_CACHE may name one that holds other things.
KINDS = ("compiled", "digests", "features", "glyphs", "pixels", "spooled", "unpacked")
# A running job reads an unpacked archive, or fills a partial file, by name.
_IN_USE_SECONDS = 24 * 3600

logger = logging.getLogger(__name__)


class _Entry(NamedTuple):
    used: float
    size: int
    path: Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds this command's flags."""
    parser.add_argument("--clear", action="store_true", help="delete all that the cache holds")


def run(arguments: argparse.Namespace) -> None:
    """Prints the size of each kind of file."""
    if arguments.clear:
        for entry in _entries():
            _delete(entry.path)
    entries = _entries()
    print(f"{cache_home()} may hold {cache_limit() / 1e9:g} GB ($PROTODIFF_CACHE_GB).")
    for kind in KINDS:
        size = sum(entry.size for entry in entries if entry.path.parent.name == kind)
        print(f"{size / 1e6:12,.1f} MB  {kind}")


def trim(started: float) -> None:
    """Deletes what was used longest ago, down to the limit, but nothing used since `started`."""
    entries, freed = sorted(_entries()), 0
    excess = sum(entry.size for entry in entries) - cache_limit()
    for used, size, path in entries:
        fragile = _is_unpacked(path) or path.suffix == ".partial" or path.name.startswith(".")
        if freed < excess and used < (time.time() - _IN_USE_SECONDS if fragile else started):
            _delete(path)
            freed += size
    if freed:
        message = "Deleted %s MB from the cache, which may hold %g GB ($PROTODIFF_CACHE_GB)."
        logger.info(message, f"{math.ceil(freed / 1e6):,}", cache_limit() / 1e9)


def _entries() -> list[_Entry]:
    entries = []
    for path in (path for kind in KINDS for path in (cache_home() / kind).glob("*")):
        with contextlib.suppress(OSError, ValueError):  # Another process may be changing it.
            status, mark = path.stat(), use_mark(path)
            used = max(status.st_mtime, mark.stat().st_mtime if mark.exists() else 0)
            if path.suffix != ".lock":
                entries.append(_Entry(used, _size(path) if path.is_dir() else status.st_size, path))
    return entries


def _is_unpacked(entry: Path) -> bool:
    return entry.parent.name == "unpacked"


def _size(folder: Path) -> int:
    note = use_mark(folder).with_suffix(".size")
    if note.exists():
        return int(note.read_text())
    size = sum(file.lstat().st_size for file in folder.rglob("*"))
    # A whole archive never changes and may hold a million files, so it is measured once.
    if _is_unpacked(folder) and "." not in folder.name:
        note.write_text(str(size))
    return size


def _delete(path: Path) -> None:
    with contextlib.suppress(OSError):
        if path.is_dir():  # It must vanish at once, or what is left would pass for the whole.
            shutil.rmtree(path.rename(path.with_name(f"{path.name}.deleted")))
        else:
            path.unlink()
        use_mark(path).unlink()
