"""The cache: a folder of what can be rebuilt. `protodiff cache` shows it and trims it."""

import contextlib
import hashlib
import logging
import math
import os
import shutil
import time
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import diskcache
import platformdirs

from protodiff_jax.errors import UserError

# Part of every store's name. Raise it when the same key would stand for other contents.
STORE_FORMAT = 2
# A file this new could change again within one tick of its file system's clock.
_SETTLED_SECONDS = 2
# SQLite's write-ahead log fails on a network's disks. Nothing is synced: values have checksums.
_STORE_SETTINGS = {"sqlite_journal_mode": "truncate", "sqlite_synchronous": 0, "cull_limit": 0}

logger = logging.getLogger(__name__)


def cache_home() -> Path:
    """`$PROTODIFF_CACHE`, or else a folder in the user's own cache."""
    chosen = os.environ.get("PROTODIFF_CACHE")
    return Path(chosen).expanduser() if chosen else platformdirs.user_cache_path("protodiff")


def cache_dir(kind: str) -> Path:
    """The cache's folder for one kind of file."""
    folder = cache_home() / kind
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(
            f"The cache {folder.parent} cannot be used: {error.strerror}. "
            "Set $PROTODIFF_CACHE to a folder that you may write in."
        ) from error
    return folder


def cache_entry(kind: str, name: str) -> Path:
    """The path of one thing in the cache, which is noted as used now and so is deleted last."""
    path = cache_dir(kind) / name
    try:
        use_mark(path).touch()
    except (OSError, UserError) as error:
        if not path.exists():  # A read-only cache can still serve what it has.
            raise UserError(
                f"The cache {path.parents[1]} cannot be written in. "
                "Set $PROTODIFF_CACHE to a folder that can."
            ) from error
    return path


def use_mark(entry: Path) -> Path:
    """The file whose time says when an entry of the cache was last used."""
    return cache_dir("used") / f"{entry.parent.name}-{entry.name.partition('.')[0]}"


def cache_limit() -> float:
    """How many bytes the cache may hold."""
    text = os.environ.get("PROTODIFF_CACHE_GB") or "50"
    with contextlib.suppress(ValueError):
        if 0 <= float(text) <= math.inf:
            return float(text) * 1e9
    raise UserError(f"$PROTODIFF_CACHE_GB is {text!r}. Set it to a number of gigabytes.")


def files_key(files: Iterable[str | os.PathLike[str]]) -> tuple[str, bool]:
    """A key that changes when any of the files is touched, and whether none just was."""
    key, newest = hashlib.sha256(), 0.0
    for file in files:
        status = os.stat(file)
        newest = max(newest, status.st_ctime)
        stamp = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        key.update(b"%d %d %d %d\0" % stamp)
    return key.hexdigest()[:32], time.time() - newest > _SETTLED_SECONDS


class Store:
    """A table from bytes to bytes that processes can share. Use it in a `with` block.

    A damaged value counts as absent. If the table itself fails, it acts as if empty.
    """

    def __init__(self, kind: str, name: str) -> None:
        digest = hashlib.sha256(name.encode()).hexdigest()[:32]
        self._folder = cache_entry(kind, f"v{STORE_FORMAT}-{digest}")
        self._table: diskcache.Cache | None = None
        limit = cache_limit()
        with self._forgiving():
            self._table = diskcache.Cache(self._folder, size_limit=limit, **_STORE_SETTINGS)

    def __enter__(self) -> "Store":
        return self

    def __exit__(self, *_: object) -> None:
        if self._table is not None:
            with self._forgiving(), self._table as table:
                table.cull()

    def get(self, key: bytes) -> bytes | None:
        """The value under `key`, or None."""
        with self._forgiving():
            stored = None if self._table is None else self._table.get(key)
            if stored and stored[:4] == _checksum(key, stored[4:]):
                return stored[4:]
        return None

    def put(self, entries: Mapping[bytes, bytes]) -> None:
        """Stores all of the entries, or none."""
        if self._table is not None and entries:
            with self._forgiving(), self._table.transact():
                for key, value in entries.items():
                    self._table.set(key, _checksum(key, value) + value)

    @contextlib.contextmanager
    def _forgiving(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Damage can make the table raise anything.
            message = "Going on without the cache %s (%s). $PROTODIFF_CACHE can name another place."
            logger.warning(message, self._folder, error)
            self._table = None
            if not isinstance(error, diskcache.Timeout):
                shutil.rmtree(self._folder, ignore_errors=True)


def _checksum(key: bytes, value: bytes) -> bytes:
    return zlib.crc32(value, zlib.crc32(key)).to_bytes(4)
