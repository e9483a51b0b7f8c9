"""Images decoded once into a memory-mapped file in the cache."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from filelock import FileLock
from PIL import Image, ImageOps
from tqdm import tqdm

from protodiff_jax.cache import cache_entry
from protodiff_jax.data.dataset import Split
from protodiff_jax.errors import UserError
from protodiff_jax.runtime import cores

# Part of every store's name. Raise it when decoding or resizing would give other pixels.
FORMAT = 1
_CHUNK = 32


@dataclass(frozen=True)
class Pixels:
    """How images become arrays: `size` square, grey or RGB, and optionally inverted."""

    size: int
    channels: int = 3
    invert: bool = False

    def __post_init__(self) -> None:
        if self.size < 1 or self.channels not in (1, 3):
            raise UserError(
                "Images need a size of 1 or more and 1 or 3 channels, "
                f"not {self.size} and {self.channels}."
            )

    @property
    def shape(self) -> tuple[int, int, int]:
        """The shape of one prepared image."""
        return self.size, self.size, self.channels

    @property
    def form(self) -> str:
        """Part of a store's name."""
        return f"{self.size}x{self.channels}{'-inverted' * self.invert}"

    def prepare(self, image: Image.Image) -> np.ndarray:
        """The central square of an RGB image, resized with antialiasing, as uint8."""
        square = self._square(image.convert("L" if self.channels == 1 else "RGB"))
        values = np.asarray(square).reshape(self.shape)
        return 255 - values if self.invert else values

    def _square(self, image: Image.Image) -> Image.Image:
        return ImageOps.fit(image, (self.size, self.size), Image.Resampling.BICUBIC)


@dataclass(frozen=True)
class CroppedPixels(Pixels):
    """The centre of an image whose shorter side was made `resize`, as torchvision prepares one."""

    resize: int = 0

    @property
    def form(self) -> str:
        return f"{super().form}-from{self.resize}"

    def _square(self, image: Image.Image) -> Image.Image:
        sides = [self.resize * side // min(image.size) for side in image.size]
        left, top = (round((side - self.size) / 2) for side in sides)
        resized = image.resize((sides[0], sides[1]), Image.Resampling.BILINEAR)
        return resized.crop((left, top, left + self.size, top + self.size))


def make_pixels(size: int, channels: int, invert: bool, resize: int) -> Pixels:
    """The `Pixels` that these keys of `config.data` describe."""
    return (
        CroppedPixels(size, channels, invert, resize) if resize else Pixels(size, channels, invert)
    )


def load_pixels(split: Split, pixels: Pixels) -> np.ndarray:
    """A split's images as a read-only uint8 memory map `[example, size, size, channels]`.

    The first call decodes them. If it is stopped, the next one carries on from there.
    """
    if split.read is None:
        raise UserError(f"The {split.name} split holds vectors, and this encoder takes images.")
    shape = (len(split.labels), *pixels.shape)
    path = cache_entry("pixels", f"v{FORMAT}-{split.fingerprint}-{pixels.form}.uint8")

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
