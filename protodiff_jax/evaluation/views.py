"""Fixed crops and mirror images of a split, over which features can be averaged."""

import dataclasses
import hashlib
from collections.abc import Callable

import numpy as np
from PIL import Image, ImageOps

from protodiff_jax.data.dataset import Split
from protodiff_jax.errors import UserError

# A crop's share of each side, and its place from (0, 0) at the top left to (1, 1). Each crop
# gives two views: as it is, and mirrored.
_CROPS = ((1.0, 0, 0), (0.8, 0.5, 0.5), (0.8, 0, 0), (0.8, 1, 1), (0.8, 1, 0), (0.8, 0, 1))
MOST_VIEWS = 2 * len(_CROPS)


def mean_over_views(
    features: Callable[[Split], np.ndarray], split: Split, views: int
) -> np.ndarray:
    """The mean of `features` over the first so many views. The first is the image itself."""
    total = np.array(features(split))
    for number in range(1, views):
        total += features(_viewed(split, number))
    return total / views


def view(image: Image.Image, number: int) -> Image.Image:
    """One view of an image."""
    share, across, down = _CROPS[number // 2]
    width, height = round(share * image.width), round(share * image.height)
    left, top = round(across * (image.width - width)), round(down * (image.height - height))
    crop = image.crop((left, top, left + width, top + height))
    return ImageOps.mirror(crop) if number % 2 else crop


def _viewed(split: Split, number: int) -> Split:
    read, digests = split.read, split.digests
    if read is None or digests is None:
        raise UserError("--views needs images, and this data holds vectors. Leave it out.")
    # Caches know an image by its digest, so each view needs digests of its own.
    tag = f"view{number}"
    salted = (hashlib.shake_128(tag.encode() + each.tobytes()) for each in digests)
    joined = b"".join(each.digest(digests.itemsize) for each in salted)
    return dataclasses.replace(
        split,
        fingerprint=f"{split.fingerprint}-{tag}",
        read=lambda row: view(read(row), number),
        digests=np.frombuffer(joined, digests.dtype),
    )
