"""Images decoded once into a memory-mapped file in the cache."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple
from pathlib import Path

import numpy as np
from filelock import FileLock
from tqdm import tqdm

from protodiff_jax.cache import cache_entry
from protodiff_jax.data.dataset import Split
from protodiff_jax.data.pixels import Pixels
from protodiff_jax.errors import UserError
from protodiff_jax.runtime import cores

# Part of every store's name. Raise it when decoding or resizing would give other pixels.
FORMAT = 3
_CHUNK = 32


def load_pixels(split: Split, pixels: Pixels) -> np.ndarray:
    """A split's images as a read-only uint8 memory map `[example, size, size, channels]`.

    The first call decodes them. If it is stopped, the next one carries on from there.
    """
    if split.read is None:
        raise UserError(f"The {split.name} split holds vectors, and this encoder takes images.")
    shape = (len(split.labels), *pixels.shape)
    form = "-".join(str(int(setting)) for setting in astuple(pixels))
    name = f"v{FORMAT}-{split.fingerprint.replace('.', '_')}-{form}.uint8"
    path = cache_entry("pixels", name)

    def complete() -> bool:
        return path.exists() and path.stat().st_size == np.prod(shape)

    if not complete():
        with FileLock(path.with_suffix(".lock")):
            if not complete():
                _decode_into(path, split, pixels)
    return np.memmap(path, np.uint8, "r", shape=shape)


def worker_count() -> int:
    """How many threads to read with: one for each core that this process may use, up to 16."""
    return min(cores.available(), 16)


def _decode_into(path: Path, split: Split, pixels: Pixels) -> None:
    """Rows are only ever appended, so the partial file's length is the whole record of progress."""
    read, count, row_bytes = split.read, len(split.labels), int(np.prod(pixels.shape))
    assert read is not None

    def decode(start: int) -> bytes:
        rows = range(start, min(start + _CHUNK, count))
        return b"".join(pixels.prepare(read(row)).tobytes() for row in rows)

    partial, workers = path.with_suffix(".partial"), worker_count()
    done = min(partial.stat().st_size // row_bytes, count) if partial.exists() else 0
    starts, window = range(done, count, _CHUNK), 4 * workers
    bar = tqdm(desc=f"Decoding {split.name}", total=count, initial=done, unit="image", delay=1)
    try:
        # Ordinary writes report a full disk; writing through a memory map would crash on one.
        with bar, partial.open("ab") as file, ThreadPoolExecutor(workers) as pool:
            file.truncate(done * row_bytes)
            for first in range(0, len(starts), window):
                for chunk in pool.map(decode, starts[first : first + window]):
                    file.write(chunk)
                    bar.update(len(chunk) // row_bytes)
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        raise UserError(
            f"Cannot write {count * row_bytes / 1e6:,.0f} MB of decoded images to {path.parent}: "
            f"{error.strerror}. Free some space or set $PROTODIFF_CACHE, and run again."
        ) from error
    partial.replace(path)
