"""Decoding images as people have them."""

import contextlib
import functools
import hashlib
import os
import re
import sys
import warnings
from typing import IO, Any

import numpy as np
from PIL import (
    ExifTags,
    Image,
    ImageFile,
    ImageOps,
    PngImagePlugin,
    TiffImagePlugin,
    UnidentifiedImageError,
)

from protodiff_jax.data.archives import real_path
from protodiff_jax.data.downloads import HEAD_BYTES, diagnose
from protodiff_jax.errors import UserError, counted

MAX_PIXELS = 120_000_000
DIGEST_BYTES = 16
# The usual values of white, for 8, 12 and 16 bits. Steps of two bits would brighten dim images.
_WHITES = (255, 4095, 65535)
# Filtering leaves floats a little past their range.
_OVERSHOOT = 1.25
_NEARLY_WHITE = 224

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
        with open(real_path(source), "rb", buffering=0) as file:
            while block := file.read(1 << 16):
                found.update(block)
    elif isinstance(source, np.ndarray):
        found = hashlib.sha256(str(source.shape).encode() + source.tobytes())
    else:
        found = hashlib.sha256(source)
    return found.digest()[:DIGEST_BYTES]


def read_image(
    source: str | os.PathLike[str] | IO[bytes], name: str | None = None, side: int | None = None
) -> Image.Image:
    """Decodes a file, whatever its extension, to an upright 8-bit RGB image.

    Transparency is laid over white, or if the image is white over black. An animation gives its
    first frame.

    Args:
      source: a path, or a seekable binary file.
      name: what messages call it, if not its own name.
      side: if given, a large JPEG may come smaller, and sooner, but with sides of this at least.

    Raises:
      UserError: it cannot be read, or has more than `MAX_PIXELS` pixels.
    """
    if not isinstance(source, str | os.PathLike):
        return _decode(source, name or str(getattr(source, "name", "The image")), side)
    name = name or os.fspath(source)
    try:
        with open(real_path(source), "rb") as file:
            return _decode(file, name, side)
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


def _decode(file: IO[bytes], name: str, side: int | None) -> Image.Image:
    too_large = f"{name} has more than the limit of {MAX_PIXELS:,} pixels. Shrink it."
    try:
        file.seek(0)
        image = Image.open(file, formats=_formats(with_heif=file.read(8).endswith(b"ftyp")))
        if image.width * image.height > MAX_PIXELS:
            raise UserError(too_large)
        if side and image.format in ("JPEG", "MPO"):
            image.draft(None, (side, side))
        return to_rgb(_with_low_bytes(image, file))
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
    image = _upright(image)
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion would clip at 255.
        image = Image.fromarray(eight_bits(np.asarray(image), _stated_white(image)))
    if image.has_transparency_data:
        image = image.convert("RGBA")
        image = Image.alpha_composite(Image.new("RGBA", image.size, _background(image)), image)
    return image if image.mode == "RGB" else image.convert("RGB")


def eight_bits(values: np.ndarray, white: float | None = None) -> np.ndarray:
    """Deep pixels as bytes.

    A file rarely says which value is `white`, so it is the first usual one that fits. Stretching
    each image to its own brightest pixel would make a dim one look like a bright one.
    """
    is_float = values.dtype.kind == "f"
    values = np.nan_to_num(values.astype(np.float32), posinf=0, neginf=0)
    top = float(values.max())
    if white is None or top > white:
        usual, slack = ((1, *_WHITES), _OVERSHOOT) if is_float else (_WHITES, 1)
        white = next((each for each in usual if top <= slack * each), top)
        if white > 1 and 0 < top < white / 16:  # No usual range, or this would be black.
            white = top
    black = -white if -_OVERSHOOT * white <= values.min() < -white / 4 else 0
    return np.rint((values.clip(black, white) - black) * (255 / (white - black))).astype(np.uint8)


def _upright(image: Image.Image) -> Image.Image:
    image.load()
    with contextlib.suppress(Exception):  # Damaged metadata is no reason to refuse good pixels.
        if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
            return ImageOps.exif_transpose(image)
    return image


def _stated_white(image: Image.Image) -> float | None:
    """The greatest value that a TIFF says its sensor gives, if that is less than 16 bits hold."""
    tags = getattr(image, "tag_v2", {})
    if tags.get(TiffImagePlugin.BITSPERSAMPLE) == (12,):
        return 4095
    stated = max(tags.get(ExifTags.Base.MaxSampleValue) or [0])
    return (
        stated if image.mode != "F" and stated in (2**bits - 1 for bits in range(9, 16)) else None
    )


def _with_low_bytes(image: ImageFile.ImageFile, file: IO[bytes]) -> Image.Image:
    """Of 16-bit colour Pillow keeps the high bytes, in which a 12-bit picture is nearly black."""
    if image.mode != "RGB" or not image.tile or "RGB;16" not in str(image.tile[0].args):
        return image
    high = np.asarray(_upright(image))
    if high.max() > _WHITES[1] >> 8:
        return image
    again = Image.open(file, formats=[str(image.format)])
    again.tile = [tile._replace(args=_other_byte(tile.args)) for tile in again.tile]
    return Image.fromarray(eight_bits(high.astype(np.uint16) << 8 | np.asarray(_upright(again))))


def _other_byte(arguments: Any) -> Any:
    """A decoder's arguments, with the order of the bytes turned round. They begin with the mode."""
    if not isinstance(arguments, str):
        return _other_byte(arguments[0]), *arguments[1:]
    is_big = arguments.endswith("B") or (arguments.endswith("N") and sys.byteorder == "big")
    return "RGB;16L" if is_big else "RGB;16B"


def _background(image: Image.Image) -> str:
    """White, unless what can be seen of a transparent image would vanish on it."""
    pixels = np.asarray(image)
    opacity = pixels[..., 3]
    light = opacity[pixels[..., :3].min(2) >= _NEARLY_WHITE].sum()
    return "black" if light > 0.9 * opacity.sum() else "white"
