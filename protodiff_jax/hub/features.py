"""Features of files, images and splits, cached by content.

Features are stored under a hash of the prepared pixels, so renaming an image, or meeting it in
another layout, costs no encoding. A hash of a file's bytes, or a split's fingerprint, leads to
those keys, so a second run decodes nothing either.
"""

import contextlib
import hashlib
import logging
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from tqdm import tqdm

from protodiff_jax.data.dataset import Split
from protodiff_jax.data.images import read_image
from protodiff_jax.errors import UserError
from protodiff_jax.hub.cache import Cache
from protodiff_jax.hub.embedder import Embedder

CHUNK = 128
_KEY_BYTES = hashlib.sha256().digest_size

logger = logging.getLogger(__name__)


def embed_files(embedder: Embedder, files: Sequence[Path | Image.Image]) -> np.ndarray:
    """float32 features `[file, dim]` of image files or RGB images. A broken one is a UserError."""
    return np.concatenate([features for _, features in stream_files(embedder, files)])


def embed_readable(embedder: Embedder, files: Sequence[Path]) -> tuple[list[Path], np.ndarray]:
    """Those of the files that can be read, and their features. One at least must be."""
    chunks = list(stream_files(embedder, files, skip_broken=True))
    if not chunks:
        raise UserError("No image could be read. Replace the files named above.")
    readable = [file for part, _ in chunks for file in part]
    return readable, np.concatenate([features for _, features in chunks])


def stream_files(
    embedder: Embedder, files: Sequence[Any], skip_broken: bool = False
) -> Iterator[tuple[list[Any], np.ndarray]]:
    """Yields files and their features, a chunk at a time.

    With `skip_broken`, a file that cannot be read is left out with a warning; else it raises.
    """
    with contextlib.closing(Cache(embedder.fingerprint)) as cache:
        for chunk in _chunks(files):
            batch, readable = _Batch(embedder, cache), []
            for file in chunk:
                try:
                    batch.add_image(file) if isinstance(file, Image.Image) else batch.add_file(file)
                    readable.append(file)
                except UserError as error:
                    if not skip_broken:
                        raise
                    logger.warning("Skipped: %s", error)
            if readable:
                yield readable, batch.finish()


def embed_split(embedder: Embedder, split: Split) -> np.ndarray:
    """float32 features `[example, dim]` of a split. Vectors go to the encoder as they are."""
    if split.read is None:
        assert split.vectors is not None
        return np.asarray(embedder.encode(split.vectors), np.float32)
    with contextlib.closing(Cache(embedder.fingerprint)) as cache:
        alias = f"split {split.name} {split.fingerprint}".encode()
        if listed := cache.get(alias):
            starts = range(0, len(listed), _KEY_BYTES)
            rows = [cache.get(listed[start : start + _KEY_BYTES]) for start in starts]
            if None not in rows:
                return _matrix(rows)
        parts, keys = [], []
        for chunk in _chunks(range(len(split.labels))):
            batch = _Batch(embedder, cache)
            for index in chunk:
                batch.add_image(split.read(index))
            parts.append(batch.finish())
            keys += batch.keys
        cache.put([(alias, b"".join(keys))])
    return np.concatenate(parts)


class _Batch:
    """Gathers images, and encodes together those that the cache lacks."""

    def __init__(self, embedder: Embedder, cache: Cache) -> None:
        self.keys: list[bytes] = []
        self._embedder, self._cache = embedder, cache
        self._known: dict[bytes, bytes] = {}
        self._pending: dict[bytes, np.ndarray] = {}
        self._aliases: dict[bytes, bytes] = {}

    def add_file(self, path: Path) -> None:
        alias = b"file " + _file_digest(path)
        key = self._cache.get(alias)
        if row := self._cache.get(key):
            self._known[key] = row
            self.keys.append(key)
        else:
            self.add_image(read_image(path))
            self._aliases[alias] = self.keys[-1]

    def add_image(self, image: Image.Image) -> None:
        pixels = self._embedder.prepare(image)
        key = hashlib.sha256(pixels.tobytes()).digest()
        if row := self._cache.get(key):
            self._known[key] = row
        else:
            self._pending[key] = pixels
        self.keys.append(key)

    def finish(self) -> np.ndarray:
        fresh = {}
        if self._pending:
            features = self._embedder.encode(np.stack(list(self._pending.values())))
            rows = np.asarray(features, "<f4").reshape(len(self._pending), -1)
            fresh = {key: row.tobytes() for key, row in zip(self._pending, rows, strict=True)}
        self._cache.put((fresh | self._aliases).items())
        self._known |= fresh
        return _matrix([self._known[key] for key in self.keys])


def _file_digest(path: Path) -> bytes:
    try:
        with open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").digest()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error


def _matrix(rows: list[bytes]) -> np.ndarray:
    return np.stack([np.frombuffer(row, "<f4") for row in rows])


def _chunks(items: Sequence[Any]) -> Iterable[Sequence[Any]]:
    with tqdm(total=len(items), desc="Encoding", unit="image", delay=2, leave=False) as bar:
        for start in range(0, len(items), CHUNK):
            chunk = items[start : start + CHUNK]
            yield chunk
            bar.update(len(chunk))
