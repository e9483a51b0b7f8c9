"""A frozen encoder together with its preprocessing, and several of them joined into one."""

import dataclasses
import hashlib
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image


class TextEncoder(NamedTuple):
    """Puts texts in the same space as some of an image's features.

    Attributes:
      start: the first of those features.
      encode: from texts to vectors. The logit that a text describes an image is the dot product of
        its vector with those features, taken at length 1.
    """

    start: int
    encode: Callable[[Sequence[str]], np.ndarray]


@dataclasses.dataclass(frozen=True, eq=False)
class Embedder:
    """Turns images into features, whether its weights came from a model hub or a workdir.

    Attributes:
      name: shown in results.
      fingerprint: changes whenever the features would; the key of cached features.
      prepare: from an RGB image to uint8 pixels of one fixed shape.
      encode: from a batch of prepared images, of any length, to float32 features.
      text: its text tower, if it has one.
      parts: the embedders that it joins, if any. Each keeps its own features in the cache.
      width: how many features it gives. Only one that is joined to others needs to say.
    """

    name: str
    fingerprint: str
    prepare: Callable[[Image.Image], np.ndarray]
    encode: Callable[[np.ndarray], np.ndarray]
    text: TextEncoder | None = None
    parts: tuple["Embedder", ...] = ()
    width: int = 0


def join(parts: Sequence[Embedder]) -> Embedder:
    """One embedder whose features are those of `parts` side by side, each at the same length.

    The first text tower among them is kept.
    """
    shapes = [part.prepare(Image.new("RGB", (8, 8))).shape for part in parts]

    def prepare(image: Image.Image) -> np.ndarray:
        return np.concatenate([part.prepare(image).ravel() for part in parts])[:, None, None]

    def encode(pixels: np.ndarray) -> np.ndarray:
        if pixels.ndim != 4:
            return parts[0].encode(pixels)  # It refuses vectors in its own words.
        pieces = np.split(pixels, np.cumsum([*map(math.prod, shapes)])[:-1], axis=1)
        batches = zip(parts, pieces, shapes, strict=True)
        return side_by_side([part.encode(x.reshape(-1, *shape)) for part, x, shape in batches])

    text, width = None, 0
    for part in parts:
        if text is None and part.text:
            text = part.text._replace(start=width + part.text.start)
        width += part.width
    name = "+".join(part.name for part in parts)
    fingerprint = hashlib.sha256("+".join(part.fingerprint for part in parts).encode()).hexdigest()
    return Embedder(name, fingerprint, prepare, encode, text, tuple(parts), width)


def side_by_side(features: Sequence[np.ndarray]) -> np.ndarray:
    """Matrices `[image, dim]` as one, whose rows have length 1 and draw equally on each."""
    return unit_rows(np.concatenate([unit_rows(part) for part in features], axis=1))


def unit_rows(vectors: np.ndarray) -> np.ndarray:
    """Each vector at length 1. Zero stays zero."""
    return vectors / np.sqrt(np.square(vectors).sum(-1, keepdims=True) + 1e-12)
