"""What is kept of an example: its features, and the marks by which it is known again."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from protodiff_jax.data.arrays import without_pooled_axes
from protodiff_jax.hub.embedder import Embedder
from protodiff_jax.hub.inputs import are_images, embed_inputs, rereadable

SIDE = 24
LEVELS, _DIGEST_BYTES, _SKETCH = SIDE * SIDE * 3, 8, 16
# The user gave it; a program guessed its label; it was chosen as worth labelling; or it was drawn
# at random as a check.
GIVEN, GUESSED, CHOSEN, CHECK = range(4)


def _look(image: Image.Image) -> np.ndarray:
    thumbnail = image.resize((SIDE, SIDE), Image.Resampling.BICUBIC)
    digest = hashlib.sha256(repr(image.size).encode() + image.tobytes()).digest()
    return np.frombuffer(thumbnail.tobytes() + digest[:_DIGEST_BYTES], np.uint8)


# An image's *looks* are a thumbnail and then a digest of its pixels. They are cached as features.
LOOKS = Embedder("looks", f"thumbnails of {SIDE} pixels, and digests", _look, np.asarray)


def sketch(thumbnails: np.ndarray) -> np.ndarray:
    """16 sums of each thumbnail's levels, under fixed random signs.

    They lie about as far apart as the thumbnails do, and are far too few to give a picture back.
    """
    bits = np.frombuffer(hashlib.shake_128(b"sketch").digest(LEVELS * _SKETCH), np.uint8) % 2
    signs = 2 * bits.reshape(LEVELS, _SKETCH).astype(np.float32) - 1
    return (thumbnails @ signs[: thumbnails.shape[1]]).astype(np.int32)


class Seen(NamedTuple):
    """What is known of some examples, a row each. Zeros stand for what is not known.

    Attributes:
      features: float32.
      digests: of the pixels.
      sketches: of the thumbnails.
      origins: a digest of the name that Roboflow's augmented copies of an image share.
      roles: how each example came by its label: `GIVEN`, `GUESSED`, `CHOSEN` or `CHECK`.
      thumbnails: with no columns if none is known. They are never saved.
      names: what messages call the examples, or None. They are never saved.
    """

    features: np.ndarray
    digests: np.ndarray
    sketches: np.ndarray
    origins: np.ndarray
    roles: np.ndarray
    thumbnails: np.ndarray
    names: np.ndarray

    @classmethod
    def of(
        cls, features: np.ndarray, looks: np.ndarray | None = None, sources: Sequence[Any] = ()
    ) -> "Seen":
        """From features and, if they are of images, their `LOOKS` and the images or their paths."""
        count = len(features)
        thumbnails, digests = np.zeros((count, 0), np.uint8), np.zeros(count, np.uint64)
        if looks is not None:
            thumbnails = looks[:, :LEVELS].astype(np.uint8)
            digests = np.frombuffer(looks[:, LEVELS:].astype(np.uint8).tobytes(), "<u8")
        names, origins = np.full(count, None), np.zeros(count, np.uint64)
        for row, source in enumerate(sources):
            if isinstance(source, str | os.PathLike):
                names[row], origins[row] = source, _origin(Path(source).name)
        roles = np.full(count, GIVEN, np.uint8)
        return cls(features, digests, sketch(thumbnails), origins, roles, thumbnails, names)

    @property
    def guessed(self) -> np.ndarray:
        """Marks the examples whose labels are a program's guesses."""
        return self.roles == GUESSED

    def rows(self, chosen: np.ndarray) -> "Seen":
        """Some of the examples."""
        return Seen(*(part[chosen] for part in self))

    def then(self, other: "Seen") -> "Seen":
        """These and then the others."""
        if not len(self.features) or not len(other.features):
            return self if len(self.features) else other
        width = max(self.thumbnails.shape[1], other.thumbnails.shape[1])
        widened = []
        for each in (self, other):
            padding = (0, 0), (0, width - each.thumbnails.shape[1])
            widened.append(each._replace(thumbnails=np.pad(each.thumbnails, padding)))
        return Seen(*map(np.concatenate, zip(*widened, strict=True)))

    def name(self, row: int) -> str:
        """What a message calls an example."""
        return str(self.names[row] or f"example {row}")


NOTHING = Seen.of(np.zeros((0, 0), np.float32))


def _origin(name: str) -> int:
    stem, mark, _ = name.partition(".rf.")
    return int.from_bytes(hashlib.sha256(os.fsencode(stem)).digest()[:8]) if mark else 0


def features_of(embedder: Embedder | None, examples: Any) -> Any:
    """The embedder's features of the examples, or with none the examples themselves."""
    if embedder:
        return embed_inputs(embedder, examples)
    return without_pooled_axes(examples) if isinstance(examples, np.ndarray) else examples


def see(embedder: Embedder | None, examples: Any) -> Seen:
    """The examples' features, and their looks if they are images."""
    if not embedder:
        return Seen.of(np.asarray(features_of(None, examples), np.float32))
    listed = rereadable(examples)
    features = embed_inputs(embedder, listed)
    return Seen.of(features, embed_inputs(LOOKS, listed) if are_images(listed) else None, listed)
