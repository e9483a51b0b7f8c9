"""Which examples are not independent of each other. There are three degrees.

- The *same* image has the same pixels. Only that takes a new label.
- A *copy* was resized or saved again. Copies in one class count once. Features cannot tell them,
  since resizing moves those further than some different photographs lie apart, so tiny thumbnails
  are compared.
- A *relative* is a copy, a crop, a mirror image or another frame of a burst. Relatives are held out
  together, since one of them would vouch for the others.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from protodiff_jax.hub.embedder import unit_rows
from protodiff_jax.labelling import overlap
from protodiff_jax.labelling.seen import LEVELS, SIDE, Seen

Pair = tuple[int, int]
_NONE = np.zeros(0, int)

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
# Short vectors, such as a table's rows, can be equal or close by chance.
_FEWEST_FEATURES = 32
_BLOCK = 256

# A few examples are relatives if they are this much nearer to each other than to the rest of their
# class: by the squared distance of their features, or by how badly their thumbnails overlap.
# benchmarks/accuracy/practitioner_related.py shows what these find on the tuning sets.
_FEATURE_GAP, _OVERLAP_GAP = 0.35, 0.55
# A whole class can be one burst. Its images then overlap this much better than any other class's.
_SHARE_OF_OTHERS = 0.35
_WORST_OVERLAP = 0.25
# The thumbnails of so many nearest examples are tried: of the same class, and of other classes.
_CLASSMATES, _OTHERS = 12, 6
# A class is searched in parts of this size, and as many examples stand for the other classes.
_MOST_COMPARED = 2048


def have_same(examples: Seen, others: Seen) -> np.ndarray:
    """Whether each example is the very same as one of the others."""
    return _marked(len(examples.features), _same(examples, others))


def have_copies(examples: Seen, others: Seen) -> np.ndarray:
    """Whether each example is one of the others, or a copy of one."""
    return _marked(len(examples.features), _copies(examples, others))


def find_copies(examples: Seen, known: np.ndarray = _NONE) -> np.ndarray:
    """For each example, the number of the first that it is a copy of, or else its own.

    `known` has what was found before for the first examples, which are not compared again.
    """
    count, start = len(examples.features), len(known)
    pairs = _copies(examples.rows(np.arange(start, count)), examples)
    return _grouped(count, ((start + row, other) for row, other in pairs), [known])


def find_relatives(
    examples: Seen, labels: np.ndarray, copies: np.ndarray, known: np.ndarray = _NONE
) -> np.ndarray:
    """As `find_copies`, for relatives. Only those in one class could vouch for each other."""
    pairs = list(_equal(examples.origins.tolist(), examples.origins.tolist()))
    for label in np.unique(labels[len(known) :]):
        members, others = np.flatnonzero(labels == label), np.flatnonzero(labels != label)
        others = others[:: len(others) // _MOST_COMPARED + 1]
        for rows in np.array_split(members, len(members) // _MOST_COMPARED + 1):
            if len(rows) > 1:
                pairs += _relatives(examples, rows, others, len(known))
    return _grouped(len(labels), pairs, [copies, known])


def _marked(count: int, pairs: Iterable[Pair]) -> np.ndarray:
    marked = np.zeros(count, bool)
    marked[[row for row, _ in pairs]] = True
    return marked


def _grouped(count: int, pairs: Iterable[Pair], known: Iterable[np.ndarray]) -> np.ndarray:
    links = list(pairs)
    for numbers in known:
        links += enumerate(_first_with_each(numbers))
    ends = np.array(links, int).reshape(-1, 2).T
    _, groups = connected_components(coo_array((np.ones(len(links)), ends), (count, count)))
    return _first_with_each(groups)


def _first_with_each(numbers: np.ndarray) -> np.ndarray:
    _, first, places = np.unique(numbers, return_index=True, return_inverse=True)
    return first[places]


def _equal(keys: Iterable[Any], others: Iterable[Any]) -> Iterator[Pair]:
    """Pairs each key with the first of the others that equals it. An empty key equals none."""
    places = {key: place for place, key in reversed([*enumerate(others)]) if key}
    return ((row, places[key]) for row, key in enumerate(keys) if key in places)


def _same(examples: Seen, others: Seen) -> Iterator[Pair]:
    yield from _equal(examples.digests.tolist(), others.digests.tolist())
    for row, other in _equal(_stand_ins(examples), _stand_ins(others)):
        if not (examples.digests[row] and others.digests[other]):
            yield row, other


def _stand_ins(examples: Seen) -> Iterator[bytes]:
    """What tells examples apart where one has no digest: its sketch, or else its features."""
    for features, sums in zip(examples.features, examples.sketches, strict=True):
        if sums.any():
            yield sums.tobytes()
        else:
            yield features.tobytes() if len(features) >= _FEWEST_FEATURES else b""


def _copies(examples: Seen, others: Seen) -> Iterator[Pair]:
    yield from _same(examples, others)
    if not examples.thumbnails.size or not len(others.features):
        return
    has_thumbnail = others.thumbnails.any(axis=1)
    pictured, sketched = np.flatnonzero(has_thumbnail), np.flatnonzero(~has_thumbnail)
    columns = others.thumbnails[pictured].astype(np.float32) - 128
    for start in range(0, len(examples.features), _BLOCK):
        block = slice(start, start + _BLOCK)
        rows = examples.thumbnails[block].astype(np.float32) - 128
        contrast = rows.reshape(len(rows), -1, 3).std(1).mean(1, keepdims=True)
        if len(pictured):
            for row, column in _alike(rows, columns, contrast):
                yield start + row, pictured[column]
        if len(sketched):
            # A sketch gives a gap only roughly, so it must pass with room to spare.
            sums = examples.sketches[block].astype(float), others.sketches[sketched].astype(float)
            gaps = _gaps(*sums) / np.sqrt(LEVELS)
            for row, column in np.argwhere(
                _rare(gaps) & (2 * gaps < _SHARE_OF_CONTRAST * contrast)
            ):
                yield start + row, sketched[column]


def _alike(rows: np.ndarray, columns: np.ndarray, contrast: np.ndarray) -> Iterator[Pair]:
    gaps, own, patterns = _gaps(rows, columns), _brightness(rows), _brightness(columns)
    faint = (gaps < _JPEG_COLOUR) & (_gaps(own, patterns) < _JPEG_BRIGHTNESS)
    faint &= unit_rows(own) @ unit_rows(patterns).T > _LEAST_CORRELATION
    close = faint | (gaps < _SHARE_OF_CONTRAST * contrast)
    for row, column in np.argwhere(close & _rare(gaps)):
        if np.abs(rows[row] - columns[column]).max() < _MOST_LEVELS:
            yield row, column


def _rare(gaps: np.ndarray) -> np.ndarray:
    return gaps < _SHARE_OF_USUAL * np.quantile(gaps, 0.75, axis=1, method="higher", keepdims=True)


def _gaps(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """The root mean square difference of each pair."""
    squares = np.square(rows).sum(1)[:, None] + np.einsum("ij,ij->i", columns, columns)
    return np.sqrt(np.maximum(squares - 2 * rows @ columns.T, 0) / rows.shape[1])


def _brightness(thumbnails: np.ndarray) -> np.ndarray:
    """Of each block of 2 × 2 pixels, less the picture's mean."""
    blocks = thumbnails.reshape(-1, SIDE // 2, 2, SIDE // 2, 2, 3).mean((2, 4))
    levels = blocks.reshape(len(blocks), -1, 3) @ np.array([0.299, 0.587, 0.114], np.float32)
    return levels - levels.mean(1, keepdims=True)


def _relatives(examples: Seen, rows: np.ndarray, others: np.ndarray, start: int) -> Iterator[Pair]:
    """The related pairs among some `rows` of one class. `others` are of other classes.

    The thumbnails of the examples before `start` have been tried on each other already.
    """
    centre = examples.features[rows].mean(0, dtype=float)
    points = examples.features[rows] - centre
    distances = _gaps(points, points) ** 2
    np.fill_diagonal(distances, np.inf)
    if points.shape[1] >= _FEWEST_FEATURES:
        near = np.array([_before_a_gap(each, _FEATURE_GAP, len(rows)) for each in distances])
        yield from map(tuple, rows[np.argwhere(near & near.T)])
    if not examples.thumbnails.size:
        return
    to_others = _gaps(points.astype(np.float32), examples.features[others] - np.float32(centre))
    for place in np.flatnonzero(examples.thumbnails[rows].any(axis=1) & (rows >= start)):
        classmates = rows[np.argsort(distances[place])[:-1][:_CLASSMATES]]
        strangers = others[np.argsort(to_others[place])[:_OTHERS]]
        candidates = examples.thumbnails[np.concatenate([classmates, strangers])]
        misfits = overlap.misfits(examples.thumbnails[rows[place]], candidates)
        own, theirs = np.split(misfits, [len(classmates)])
        close = _before_a_gap(own, _OVERLAP_GAP, len(rows))
        close |= own < _SHARE_OF_OTHERS * theirs.min(initial=1)
        yield from ((rows[place], other) for other in classmates[close & (own < _WORST_OVERLAP)])


def _before_a_gap(distances: np.ndarray, gap: float, class_size: int) -> np.ndarray:
    """Marks the distances up to the last that is less than `gap` times the next.

    Past two thirds of a class, a gap more likely sets apart a stray than a group of relatives.
    """
    rising = np.sort(distances)[: 2 * class_size // 3]
    before = rising[:-1][rising[:-1] < gap * rising[1:]]
    return distances <= before.max(initial=-1)
