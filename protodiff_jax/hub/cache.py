"""One embedder's stored features, in an SQLite file that may be deleted at any time."""

import contextlib
import hashlib
import logging
import sqlite3
from collections.abc import Iterable
from typing import Any

from protodiff_jax.cache import cache_entry, cache_limit

FORMAT = 1

logger = logging.getLogger(__name__)


class Cache:
    """A table from bytes to bytes, which processes can share. If it fails, it acts as if empty."""

    def __init__(self, fingerprint: str, kind: str = "features") -> None:
        name = hashlib.sha256(fingerprint.encode()).hexdigest()[:32]
        self._path = cache_entry(kind, f"{name}.v{FORMAT}.sqlite")
        self._connection: sqlite3.Connection | None = None
        with contextlib.suppress(OSError):
            if self._path.stat().st_size > cache_limit():
                self._path.unlink()
        try:
            self._connection = sqlite3.connect(self._path, timeout=60)
            self._connection.execute("CREATE TABLE IF NOT EXISTS entry (key PRIMARY KEY, value)")
        except sqlite3.Error as error:
            self._give_up(error)

    def get(self, key: bytes | None) -> Any:
        """The bytes stored under `key`, or None."""
        try:
            query = "SELECT value FROM entry WHERE key = ?"
            row = self._connection and self._connection.execute(query, (key,)).fetchone()
        except sqlite3.Error as error:
            self._give_up(error)
            return None
        return row[0] if row else None

    def put(self, entries: Iterable[tuple[bytes, bytes]]) -> None:
        """Stores all of the entries, or none."""
        if self._connection is None:
            return
        try:
            with self._connection:
                self._connection.executemany("REPLACE INTO entry VALUES (?, ?)", entries)
        except sqlite3.Error as error:
            self._give_up(error)

    def close(self) -> None:
        """Lets go of the file."""
        if self._connection is not None:
            self._connection.close()
        self._connection = None

    def _give_up(self, error: sqlite3.Error) -> None:
        message = "Going on without the cache %s (%s). $PROTODIFF_CACHE can name another folder."
        logger.warning(message, self._path, error)
        self.close()
        # A full disk or a lock is an OperationalError. Anything else is damage: start afresh.
        if not isinstance(error, sqlite3.OperationalError):
            self._path.unlink(missing_ok=True)
