"""Features of files, images and splits.

They are stored under a digest of each example's bytes. So a second run decodes nothing, and an
image that is renamed, or met again in a data set, is not encoded again.
"""

import contextlib
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from tqdm import tqdm

from protodiff_jax.cache import Store
from protodiff_jax.data.dataset import Split
from protodiff_jax.data.images import DIGEST_BYTES, digest, read_image
from protodiff_jax.errors import UserError
from protodiff_jax.hub.embedder import Embedder, side_by_side
from protodiff_jax.runtime import cores

CHUNK = 128
# Each may hold a photograph of hundreds of megabytes.
_MOST_DECODERS = 4
_MOST_IN_FLOAT32 = 700_000_000

Source = Path | Image.Image
# From an example to its digest, and to a function that decodes it.
Opener = Callable[[Any], tuple[bytes, Callable[[], Image.Image]]]

logger = logging.getLogger(__name__)


def embed_files(
    embedder: Embedder,
    files: Sequence[Any],
    beside: Embedder | None = None,
    convert: Callable[[Any], Source] = lambda file: file,
) -> np.ndarray:
    """float32 features `[file, dim]` of image files or RGB images. A broken one is a UserError.

    Args:
      beside: a second embedder, whose features of the same decoding become the last columns.
      convert: makes a path or an image of whatever else `files` holds.
    """
    chunks = _stream(embedder, files, lambda file: _open(convert(file)), beside=beside)
    return np.concatenate([features for _, features in chunks])


def embed_readable(
    embedder: Embedder, files: Sequence[Path], compact: bool = False
) -> tuple[list[Path], np.ndarray]:
    """Those of the files that can be read, and their features. One at least must be.

    If `compact`, the features of a large collection are float16.
    """
    readable: list[Path] = []
    for part, rows in stream_files(embedder, files, skip_broken=True):
        if not readable:
            is_large = compact and len(files) * rows[0].nbytes > _MOST_IN_FLOAT32
            features = np.empty((len(files), rows.shape[1]), np.float16 if is_large else np.float32)
        features[len(readable) : len(readable) + len(part)] = rows
        readable += part
    if not readable:
        raise UserError("No image could be read. Replace the files named above.")
    return readable, features[: len(readable)]


def stream_files(
    embedder: Embedder,
    files: Sequence[Any],
    skip_broken: bool = False,
    beside: Embedder | None = None,
) -> Iterator[tuple[list[Any], np.ndarray]]:
    """Yields files and their features, a chunk at a time.

    With `skip_broken`, a file that cannot be read is left out with a warning; else it raises.
    """
    return _stream(embedder, files, _open, skip_broken, beside)


def embed_split(embedder: Embedder, split: Split) -> np.ndarray:
    """float32 features `[example, dim]` of a split. Vectors go to the encoder as they are."""
    read, digests = split.read, split.digests
    if read is None:
        assert split.vectors is not None
        return np.asarray(embedder.encode(split.vectors), np.float32)
    assert digests is not None
    rows = range(len(digests))
    chunks = _stream(embedder, rows, lambda row: (digests[row].tobytes(), lambda: read(row)))
    return np.concatenate([features for _, features in chunks])


def _open(source: Source) -> tuple[bytes, Callable[[], Image.Image]]:
    if isinstance(source, Image.Image):
        return digest(np.asarray(source)), lambda: source
    try:
        key = digest(source)
    except OSError:  # No store has this key, and decoding says what is wrong.
        key = os.urandom(DIGEST_BYTES)
    return key, lambda: read_image(source)


def _stream(
    embedder: Embedder,
    examples: Sequence[Any],
    opener: Opener,
    skip_broken: bool = False,
    beside: Embedder | None = None,
) -> Iterator[tuple[list[Any], np.ndarray]]:
    own = embedder.parts or (embedder,)
    parts = (*own, beside) if beside else own
    with contextlib.ExitStack() as stack:
        stores = {part: stack.enter_context(Store("features", part.fingerprint)) for part in parts}
        pool = ThreadPoolExecutor(min(cores.available(), _MOST_DECODERS))
        stack.callback(pool.shutdown, cancel_futures=True)
        bar = tqdm(total=len(examples), desc="Encoding", unit="image", delay=2, leave=False)
        stack.enter_context(bar)
        for start in range(0, len(examples), CHUNK):
            chunk = examples[start : start + CHUNK]
            readable, features = _embed_chunk(stores, pool, chunk, opener, skip_broken)
            if readable:
                joined = side_by_side(features[: len(own)]) if embedder.parts else features[0]
                yield readable, np.concatenate([joined, *features[len(own) :]], axis=1)
            bar.update(len(chunk))


def _embed_chunk(
    stores: dict[Embedder, Store],
    pool: ThreadPoolExecutor,
    examples: Sequence[Any],
    opener: Opener,
    skip_broken: bool,
) -> tuple[list[Any], list[np.ndarray]]:
    """The examples that can be read, and each part's features of them."""

    def prepare(decode: Callable[[], Image.Image], lacking: list[Embedder]) -> dict[Any, Any]:
        image = decode()
        return {part: part.prepare(image) for part in lacking}

    rows: dict[Embedder, dict[bytes, Any]] = {part: {} for part in stores}
    pending = []
    for example in examples:
        key, decode = opener(example)
        for part, store in stores.items():
            rows[part][key] = store.get(key)
        lacking = [part for part in stores if rows[part][key] is None]
        job = pool.submit(prepare, decode, lacking) if lacking else None
        pending.append((example, key, job))

    readable, keys = [], []
    pixels: dict[bytes, dict[Embedder, np.ndarray]] = {}
    for example, key, job in pending:
        try:
            if job:
                pixels[key] = job.result()
        except UserError as fault:
            if not skip_broken:
                raise
            logger.warning("Skipped: %s", fault)
        else:
            readable.append(example)
            keys.append(key)
    if not readable:
        return [], []

    for part, store in stores.items():
        if new := [key for key in pixels if part in pixels[key]]:
            encoded = part.encode(np.stack([pixels[key][part] for key in new]))
            fresh = dict(zip(new, map(np.ndarray.tobytes, np.asarray(encoded, "<f4")), strict=True))
            store.put(fresh)
            rows[part] |= fresh
    matrices = [[np.frombuffer(rows[part][key], "<f4") for key in keys] for part in stores]
    return readable, [np.stack(matrix) for matrix in matrices]
