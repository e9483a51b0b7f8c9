"""Finds images that are copies of each other, re-saved and resized ones included.

Features cannot tell: resizing moves them further than some different photographs lie apart. So
images are compared by tiny thumbnails, and bare feature vectors only for equality.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from protodiff_jax.data.arrays import without_pooled_axes
from protodiff_jax.errors import counted
from protodiff_jax.hub.embedder import Embedder, unit_rows
from protodiff_jax.hub.inputs import are_images, embed_inputs, rereadable
from protodiff_jax.methods.calibration import originals

MOST_NAMED = 20
SIDE = 24
# Two thumbnails are of one image if they differ by less than this share of their own contrast, by
# less than this many levels at every pixel, and by much less than the images at hand usually do.
# The last rule keeps apart the pictures of a fixed camera, which all look alike.
_SHARE_OF_CONTRAST = 0.18
_MOST_LEVELS = 32
_SHARE_OF_USUAL = 0.3
# In a faint picture, as of the sea, JPEG's own error exceeds that share of the contrast. It keeps
# brightness better than colour, so these many levels of each pass if the patterns are alike.
_JPEG_BRIGHTNESS, _JPEG_COLOUR = 1.2, 6
_LEAST_CORRELATION = 0.8
# Short vectors, such as a table's rows, can be equal by chance.
_FEWEST_FEATURES = 32
_BLOCK = 256

THUMBNAILS = Embedder(
    "thumbnails",
    f"thumbnails of {SIDE} pixels",
    lambda image: np.asarray(image.resize((SIDE, SIDE), Image.Resampling.BICUBIC)),
    lambda pixels: pixels.reshape(len(pixels), -1),
)


class Seen(NamedTuple):
    """Examples' features, and their `THUMBNAILS`. Those have no columns if there were no images."""

    features: np.ndarray
    thumbnails: np.ndarray

    @classmethod
    def of(cls, features: np.ndarray, thumbnails: np.ndarray | None = None) -> "Seen":
        """From features and, if there are images, what `THUMBNAILS` gives for them."""
        thumbnails = features[:, :0] if thumbnails is None else thumbnails
        return cls(features, thumbnails.astype(np.uint8))

    def rows(self, chosen: np.ndarray) -> "Seen":
        """Some of the examples."""
        return Seen(self.features[chosen], self.thumbnails[chosen])

    def then(self, other: "Seen") -> "Seen":
        """These and then the others. A missing thumbnail is black, and matches none."""
        if not len(self.features) or not len(other.features):
            return self if len(self.features) else other
        width = max(self.thumbnails.shape[1], other.thumbnails.shape[1])
        small = [np.pad(x, ((0, 0), (0, width - x.shape[1]))) for _, x in (self, other)]
        return Seen(np.concatenate([self.features, other.features]), np.concatenate(small))


NOTHING = Seen.of(np.zeros((0, 0), np.float32))


def features_of(embedder: Embedder | None, examples: Any) -> Any:
    """The embedder's features of the examples, or with none the examples themselves."""
    if embedder:
        return embed_inputs(embedder, examples)
    return without_pooled_axes(examples) if isinstance(examples, np.ndarray) else examples


def see(embedder: Embedder | None, examples: Any) -> Seen:
    """The examples' features, and their thumbnails if they are images."""
    if not embedder:
        return Seen.of(np.asarray(features_of(None, examples), np.float32))
    listed = rereadable(examples)
    features = embed_inputs(embedder, listed)
    return Seen.of(features, embed_inputs(THUMBNAILS, listed) if are_images(listed) else None)


def describe_copies(copies: np.ndarray, labels: np.ndarray, names: Sequence[object]) -> list[str]:
    """Sentences on the copies among labelled examples. `names` are those of the last examples."""
    called = [*(f"example {row}" for row in range(len(labels) - len(names))), *names]
    counting = originals(np.unique(labels, return_inverse=True)[1], copies)
    found = []
    repeats = np.flatnonzero(~counting)
    if len(repeats):
        found.append(
            f"The support has {counted(len(repeats), 'duplicate', ',')}: {called[repeats[0]]} is a "
            f"copy of {called[copies[repeats[0]]]}. Copies count once, and are held out together."
        )
    clashes = np.flatnonzero(counting & (labels != labels[copies]))
    for row in clashes[:MOST_NAMED]:
        found.append(
            f"One image is in two classes: {called[copies[row]]} is {labels[copies[row]]}, and "
            f"{called[row]} is {labels[row]}. Remove the wrong one."
        )
    if len(clashes) > MOST_NAMED:
        found.append(f"{len(clashes) - MOST_NAMED:,} more images are in two classes.")
    return found


def find_copies(examples: Seen) -> np.ndarray:
    """For each example, the number of the first that it is a copy of, or else its own."""
    count = len(examples.features)
    if not count:
        return np.zeros(0, int)
    pairs = _pairs(examples, examples)
    _, groups = connected_components(coo_array((np.ones(len(pairs)), pairs.T), (count, count)))
    return np.unique(groups, return_index=True)[1][groups]


def are_among(examples: Seen, others: Seen) -> np.ndarray:
    """Whether each example is one of the others, or a copy of one."""
    return np.isin(np.arange(len(examples.features)), _pairs(examples, others)[:, 0])


def _pairs(examples: Seen, others: Seen) -> np.ndarray:
    pairs = []
    if examples.thumbnails.size or examples.features.shape[1] >= _FEWEST_FEATURES:
        known = {row.tobytes(): index for index, row in enumerate(others.features)}
        found = (known.get(row.tobytes()) for row in examples.features)
        pairs += [(index, other) for index, other in enumerate(found) if other is not None]
    if examples.thumbnails.size and others.thumbnails.size:
        columns = others.thumbnails.astype(np.float32) - 128
        patterns = _brightness(columns)
        for start in range(0, len(examples.thumbnails), _BLOCK):
            rows = examples.thumbnails[start : start + _BLOCK].astype(np.float32) - 128
            gaps, own = _gaps(rows, columns), _brightness(rows)
            contrast = rows.reshape(len(rows), -1, 3).std(1).mean(1, keepdims=True)
            usual = np.quantile(gaps, 0.75, axis=1, method="higher", keepdims=True)
            faint = (gaps < _JPEG_COLOUR) & (_gaps(own, patterns) < _JPEG_BRIGHTNESS)
            faint &= unit_rows(own) @ unit_rows(patterns).T > _LEAST_CORRELATION
            close = faint | (gaps < _SHARE_OF_CONTRAST * contrast)
            pairs += [
                (start + row, column)
                for row, column in np.argwhere(close & (gaps < _SHARE_OF_USUAL * usual))
                if np.abs(rows[row] - columns[column]).max() < _MOST_LEVELS
            ]
    return np.array(pairs, int).reshape(-1, 2)


def _gaps(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """The root mean square difference of each pair."""
    squares = np.square(rows).sum(1)[:, None] + np.einsum("ij,ij->i", columns, columns)
    return np.sqrt(np.maximum(squares - 2 * rows @ columns.T, 0) / rows.shape[1])


def _brightness(thumbnails: np.ndarray) -> np.ndarray:
    """Of each block of 2 × 2 pixels, less the picture's mean."""
    blocks = thumbnails.reshape(-1, SIDE // 2, 2, SIDE // 2, 2, 3).mean((2, 4))
    levels = blocks.reshape(len(blocks), -1, 3) @ np.array([0.299, 0.587, 0.114], np.float32)
    return levels - levels.mean(1, keepdims=True)
