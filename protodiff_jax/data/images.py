"""Decoding images as people have them."""

import contextlib
import functools
import hashlib
import os
import re
import warnings
from typing import IO

import numpy as np
from PIL import ExifTags, Image, ImageOps, PngImagePlugin, TiffImagePlugin, UnidentifiedImageError

from protodiff_jax.data.downloads import HEAD_BYTES, diagnose
from protodiff_jax.errors import UserError, counted

MAX_PIXELS = 120_000_000
DIGEST_BYTES = 16

# Pillow knows more formats, some of which (EPS) run other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "JPEG2000", "AVIF", "HEIF")
_SIGNATURE = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|II[*+]\0|MM\0[*+]|BM....\0{4}"
    rb"|....ftyp(hei[cxms]|hev[cx]|m[is]f1|avi[fs])|\0\0\0\x0cjP  |P[56]\n",
    re.DOTALL,
)


def looks_like_image(head: bytes) -> bool:
    """Whether a file that starts with these bytes is in a format that `read_image` decodes."""
    return _SIGNATURE.match(head) is not None


def digest(source: str | os.PathLike[str] | bytes | memoryview | np.ndarray) -> bytes:
    """Identifies a file's bytes, an encoded image or an array. A copy has the same digest."""
    if isinstance(source, str | os.PathLike):
        found = hashlib.sha256()
        with open(source, "rb", buffering=0) as file:
            while block := file.read(1 << 16):
                found.update(block)
    elif isinstance(source, np.ndarray):
        found = hashlib.sha256(str(source.shape).encode() + source.tobytes())
    else:
        found = hashlib.sha256(source)
    return found.digest()[:DIGEST_BYTES]


def read_image(source: str | os.PathLike[str] | IO[bytes], name: str | None = None) -> Image.Image:
    """Decodes a file, whatever its extension, to an upright 8-bit RGB image.

    Transparency is laid over white, and an animation gives its first frame.

    Args:
      source: a path, or a seekable binary file.
      name: what messages call it, if not its own name.

    Raises:
      UserError: it cannot be read, or has more than `MAX_PIXELS` pixels.
    """
    if not isinstance(source, str | os.PathLike):
        return _decode(source, name or str(getattr(source, "name", "The image")))
    name = name or os.fspath(source)
    try:
        with open(source, "rb") as file:
            return _decode(file, name)
    except OSError as error:
        raise UserError(f"{name} cannot be opened: {error.strerror}.") from error


@functools.cache
def _formats(with_heif: bool) -> list[str]:
    """Sets Pillow up when the first image is read, and lists the formats to try."""
    if with_heif:
        import pillow_heif

        pillow_heif.register_heif_opener()
    Image.init()
    # Editors keep megabytes of history in a PNG's text, and Pillow warns below our limit on pixels.
    PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY
    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
    return [known for known in _FORMATS if known in Image.OPEN]


def _decode(file: IO[bytes], name: str) -> Image.Image:
    too_large = f"{name} has more than the limit of {MAX_PIXELS:,} pixels. Shrink it."
    try:
        file.seek(0)
        image = Image.open(file, formats=_formats(with_heif=file.read(8).endswith(b"ftyp")))
        if image.width * image.height > MAX_PIXELS:
            raise UserError(too_large)
        return to_rgb(image)
    except (UserError, MemoryError):
        raise
    except Image.DecompressionBombError as error:
        raise UserError(too_large) from error
    except Exception as error:  # Pillow's decoders raise many types on damaged input.
        raise UserError(f"{name} {_fault(file, error)}") from error


def _fault(file: IO[bytes], error: Exception) -> str:
    file.seek(0)
    head = file.read(HEAD_BYTES)
    if "MAX_TEXT" in str(error) or "text chunks" in str(error):
        return "holds more than 64 MB of text beside its pixels. Save it without metadata."
    if isinstance(error, UnidentifiedImageError):
        if not looks_like_image(head):
            return diagnose(head) or "is not an image. Replace or remove it."
        with contextlib.suppress(Exception):  # Unless it is a TIFF whose directory is whole.
            tags = TiffImagePlugin.ImageFileDirectory_v2(head[: 16 if head[2] == 43 else 8])
            file.seek(tags.next)
            tags.load(file)
            if TiffImagePlugin.STRIPOFFSETS in tags or TiffImagePlugin.TILEOFFSETS in tags:
                bands = counted(tags.get(TiffImagePlugin.SAMPLESPERPIXEL, 1), "band")
                return (
                    f"is a TIFF with {bands} of {tags[TiffImagePlugin.BITSPERSAMPLE][0]} bits, "
                    "which is no ordinary picture. Save one or three bands, in 8 or 16 bits."
                )
    return "is truncated or damaged. Replace or remove it."


def to_rgb(image: Image.Image) -> Image.Image:
    """An image in any mode as an upright 8-bit RGB one; itself if it is that already."""
    image.load()
    with contextlib.suppress(Exception):  # Damaged metadata is no reason to refuse good pixels.
        if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
            image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        image = _to_eight_bits(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns a 16-bit picture white."""
    values = np.nan_to_num(np.asarray(image, np.float32), posinf=0).clip(0)
    if image.mode.startswith("I;16"):
        white = 65535.0
    else:  # 32-bit files do not state their range: take the first usual one that fits.
        top = float(values.max())
        white = next(limit for limit in (1.0, 255.0, 65535.0, top) if top <= limit)
    return Image.fromarray(np.rint(values * (255 / white)).astype(np.uint8))
