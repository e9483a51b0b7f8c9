"""Features of examples as Python code holds them: paths, files, images and arrays."""

import contextlib
import io
import logging
import os
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from protodiff_jax.data.images import eight_bits, read_image, to_rgb
from protodiff_jax.errors import UserError
from protodiff_jax.hub.embedder import Embedder
from protodiff_jax.hub.features import embed_files

_ONE_IMAGE = "Give a list of images or paths, even if there is only one."
_Bytes = bytes | bytearray | memoryview

logger = logging.getLogger(__name__)


def list_inputs(examples: Any) -> list[Any]:
    """The examples in a list, an array, or a table's one column."""
    if _is_image(examples):
        raise UserError(_ONE_IMAGE)
    if hasattr(examples, "shape"):
        examples = np.asarray(examples)
        if examples.dtype.kind in "OU" and examples.shape[1:] == (1,):
            examples = examples[:, 0]
    if not (listed := list(examples)):
        raise UserError("There are no examples. Give at least one.")
    if not _is_image(listed[0]) and np.shape(listed[0])[1:] in ((1,), (3,), (4,)):
        raise UserError(_ONE_IMAGE)  # These are the rows of its pixels.
    if getattr(examples, "ndim", 0) == 3 and len(listed) == 3:
        logger.warning(
            "An array of shape %s is taken as three grey images. If it is one colour image, put "
            "its channels last, and give it in a list.",
            examples.shape,
        )
    return listed


def embed_inputs(embedder: Embedder, examples: Any, beside: Embedder | None = None) -> np.ndarray:
    """float32 features `[example, dim]` of images, or of vectors if the encoder takes those.

    Images also get the features of the embedder `beside`, as the last columns.
    """
    listed = rereadable(examples)
    if not are_images(listed):
        return embedder.encode(np.asarray(listed, np.float32))
    return embed_files(embedder, listed, beside, _image)


def open_image(example: Any) -> Image.Image:
    """One of the `rereadable` examples as an RGB image."""
    source = _image(example)
    return read_image(source) if isinstance(source, Path) else source


def are_images(listed: list[Any]) -> bool:
    """Whether examples are images, and not vectors."""
    return _is_image(listed[0]) or np.ndim(listed[0]) != 1


def rereadable(examples: Any) -> list[Any]:
    """The examples, with each open file replaced by its bytes."""
    return [_read(each) if hasattr(each, "read") else each for each in list_inputs(examples)]


def _is_image(example: Any) -> bool:
    return isinstance(example, str | os.PathLike | Image.Image | _Bytes) or hasattr(example, "read")


def _read(file: Any) -> bytes:
    if isinstance(file, io.TextIOBase) or getattr(file, "closed", False):
        raise UserError("An image's file is closed or was opened as text. Open it with 'rb'.")
    with contextlib.suppress(AttributeError, OSError):  # A stream is read from where it is.
        file.seek(0)
    return file.read()


def _image(example: Any) -> Path | Image.Image:
    if isinstance(example, str | os.PathLike):
        return Path(example)
    if isinstance(example, Image.Image):
        return to_rgb(example)
    if isinstance(example, _Bytes):
        return read_image(io.BytesIO(example))
    pixels = np.asarray(example)
    if pixels.shape[2:] == (1,):
        pixels = pixels[..., 0]
    if pixels.ndim < 2 or pixels.shape[2:] not in ((), (3,), (4,)) or not pixels.size:
        raise UserError(
            f"An image has the shape {pixels.shape}. Give height × width, with 1, 3 or 4 channels "
            "last if any."
        )
    if pixels.dtype not in (np.uint8, np.uint16):
        white = 255 if pixels.dtype.kind in "iu" else 1
        if pixels.dtype.kind not in "iufb" or not ((pixels >= 0) & (pixels <= white)).all():
            raise UserError(
                f"An image of {pixels.dtype} has values outside 0 to {white}. "
                "Give its plain pixels: the encoder does its own normalising."
            )
        pixels = np.rint(pixels * (255 / white))
    elif pixels.dtype == np.uint16:
        pixels = eight_bits(pixels)
    return to_rgb(Image.fromarray(pixels.astype(np.uint8)))
