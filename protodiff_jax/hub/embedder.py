"""A frozen encoder together with its preprocessing, and several of them joined into one."""

import dataclasses
import hashlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from protodiff_jax.data.pixels import Pixels

# Joined encoders' errors partly cancel, so together they weigh more than one does.
_JOINED = 0.3


class TextEncoder(NamedTuple):
    """Puts texts in the same space as some of an image's features.

    Attributes:
      start: the first of those features.
      encode: from texts to vectors. The logit that a text describes an image is the dot product of
        its vector with those features, taken at length 1.
    """

    start: int
    encode: Callable[[Sequence[str]], np.ndarray]


class Readout(NamedTuple):
    """Some of an image's features, which the method `weighed` takes as one source of evidence.

    Attributes:
      start: the first of those features.
      stop: the one after the last.
      weight: what it counts for until held-out examples say otherwise.
    """

    name: str
    start: int
    stop: int
    weight: float


class Network(NamedTuple):
    """An embedder as a pure function, which JAX can differentiate, or translate for an export.

    Attributes:
      pixels: how its images are prepared.
      apply: from weights and a batch of those to the features.
      patch: a transformer's images have sides that are multiples of this. For others it is 1.
    """

    pixels: Pixels
    apply: Callable[[Any, Any], Any]
    weights: Any
    patch: int = 1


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
      readouts: none if its features are all one.
      tuned_on: the `digests`, `sketches` and `origins` of the images whose labels it has learnt,
        as `labelling.seen` makes them. No accuracy, weight or confidence may rest on those.
      network: if it is one pretrained network, and joins no others.
    """

    name: str
    fingerprint: str
    prepare: Callable[[Image.Image], np.ndarray]
    encode: Callable[[np.ndarray], np.ndarray]
    text: TextEncoder | None = None
    parts: tuple["Embedder", ...] = ()
    width: int = 0
    readouts: tuple[Readout, ...] = ()
    tuned_on: tuple[Mapping[str, np.ndarray], ...] = ()
    network: Network | None = None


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

    text, width, readouts = None, 0, []
    for part in parts:
        for name, start, stop, weight in part.readouts or [(part.name, 0, part.width, 1.0)]:
            share = weight * len(parts) ** (_JOINED - 1)
            readouts.append(Readout(name, width + start, width + stop, share))
        if text is None and part.text:
            text = part.text._replace(start=width + part.text.start)
        width += part.width
    name = "+".join(part.name for part in parts)
    fingerprint = hashlib.sha256("+".join(part.fingerprint for part in parts).encode()).hexdigest()
    tuned_on = tuple(marks for part in parts for marks in part.tuned_on)
    return Embedder(
        name, fingerprint, prepare, encode, text, tuple(parts), width, tuple(readouts), tuned_on
    )


def side_by_side(features: Sequence[np.ndarray]) -> np.ndarray:
    """Matrices `[image, dim]` as one, whose rows have length 1 and draw equally on each."""
    xp: Any = features[0].__array_namespace__()  # NumPy, or JAX's.
    return unit_rows(xp.concat([unit_rows(part) for part in features], axis=1))


def unit_rows(vectors: np.ndarray) -> np.ndarray:
    """Each vector at length 1. Zero stays zero."""
    return vectors / ((vectors * vectors).sum(-1, keepdims=True) + 1e-12) ** 0.5
