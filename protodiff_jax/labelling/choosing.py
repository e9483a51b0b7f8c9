"""Which examples to label first: facility location (Nemhauser, Wolsey and Fisher, 1978).

Every example is stood for by the nearest one that has a label. The next to label is the one that
shortens those distances most. That favours typical examples of groups that have no label yet. Early
choices are compromises between several groups, so each is looked at again once the rest are made.
"""

import heapq
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from protodiff_jax.errors import UserError
from protodiff_jax.hub.embedder import unit_rows
from protodiff_jax.hub.inputs import are_images, embed_inputs, rereadable
from protodiff_jax.hub.names import DEFAULT_ENCODER
from protodiff_jax.labelling.labeller import Name, open_embedder
from protodiff_jax.labelling.related import find_copies
from protodiff_jax.labelling.seen import LOOKS, Seen, features_of, see

MOST_CHOSEN = 10_000
# Of a larger collection, each round of choices looks at a new sample.
SAMPLE = 4096
_CHOICES_A_ROUND = 512
_REVISIONS = 3
# With this many features or more, a vector's direction says more than its length.
_DIRECTIONAL = 32
# Squared distances below this share of the variance are float32's rounding.
_RESOLUTION = 1e-5


def choose(
    X: Any,
    count: int,
    *,
    labelled: Any = None,
    encoder: Name | None = None,
    workdir: Name | None = None,
) -> np.ndarray:
    """The indices of the `count` examples that are most worth labelling, the most useful first.

    `X` holds features or images, in any form that `FewShotClassifier` takes. Copies are passed
    over, so fewer may come back.

    >>> choose([[0.0], [1.0], [2.0], [50.0], [51.0], [52.0]], 1, labelled=[[1.0]]).tolist()
    [4]

    Args:
      labelled: examples that have labels already, in the same form. They need not be in `X`.
      encoder: a pretrained encoder. Images get the default one if there is no `workdir` either.
      workdir: a finished training run.
    """
    check_count(count)
    X = features_of(None, X)
    is_matrix = getattr(X, "ndim", 0) == 2 and np.asarray(X).dtype.kind in "biuf"
    listed = X if is_matrix else rereadable(X)
    has_images = not is_matrix and are_images(listed)
    if has_images and encoder is None and workdir is None:
        encoder = DEFAULT_ENCODER
    embedder = open_embedder(encoder, workdir)
    features = np.asarray(features_of(embedder, listed), np.float32)
    known = see(embedder, labelled) if labelled is not None and len(labelled) else None
    for rows in (features, known.features if known else features):
        if rows.ndim != 2 or rows.shape[1] != features.shape[1] or not np.isfinite(rows).all():
            raise UserError("Give features as rows of finite numbers, all of one length.")

    def looks(rows: list[int]) -> np.ndarray:
        return embed_inputs(LOOKS, [listed[row] for row in rows])

    return pick(features, count, known, looks if has_images else None)


def check_count(count: int) -> None:
    """Refuses a number of examples that cannot be chosen."""
    if not isinstance(count, int | np.integer) or not 0 < count <= MOST_CHOSEN:
        raise UserError(f"The count is {count}. Give a whole number from 1 to {MOST_CHOSEN:,}.")


def pick(
    features: np.ndarray,
    count: int,
    labelled: Seen | None = None,
    looks: Callable[[list[int]], np.ndarray] | None = None,
) -> np.ndarray:
    """The first `count` of `most_useful` that are no copies, going by the rows' `looks`."""
    seen = labelled or Seen.of(features[:0])
    order, start = most_useful(features, seen.features, count), len(seen.features)
    rows: list[int] = []
    fresh = np.zeros(0, int)
    while len(fresh) < count:
        wanted = max(count - len(fresh), len(rows) // 2, 8)
        more = list(itertools.islice(order, wanted))
        if not more:
            break
        rows += more
        seen = seen.then(Seen.of(features[more], looks(more) if looks else None))
        fresh = np.array(rows)[(find_copies(seen) == np.arange(len(seen.features)))[start:]]
    return fresh[:count]


def most_useful(features: np.ndarray, labelled: np.ndarray, count: int) -> Iterator[int]:
    """Yields rows of `features`: the best `count`, then others until only repeats are left."""
    if not len(features):
        return
    random, left = np.random.default_rng(0), np.ones(len(features), bool)
    usual = features[random.permutation(len(features))[:SAMPLE]]
    centre, spread = usual.mean(0), np.sqrt(usual.var(0, dtype=float).sum()) or 1

    def points(rows: np.ndarray) -> np.ndarray:
        scaled = (rows - centre) / np.float32(spread)
        return unit_rows(scaled) if len(centre) >= _DIRECTIONAL else scaled

    known = [*points(labelled)]
    while left.any():
        rows = np.sort(random.permutation(np.flatnonzero(left))[:SAMPLE])
        limit = _CHOICES_A_ROUND if len(rows) < left.sum() else len(rows)
        sample = points(features[rows])
        distances = _distances(sample, sample)
        nearest = np.full(len(rows), max(distances.max(), 1), np.float32)
        for start in range(0, len(known), SAMPLE):
            block = _distances(np.array(known[start : start + SAMPLE]), sample)
            nearest = np.minimum(nearest, block.min(0))
        together = _best_set(distances, nearest, min(count, _CHOICES_A_ROUND)) if left.all() else []
        orders = (_greedy(distances, nearest, each) for each in (together, range(len(rows))))
        for index in itertools.islice(itertools.chain(*orders), limit):
            known.append(sample[index].copy())
            yield int(rows[index])
        left[rows[nearest <= _RESOLUTION]] = False


def _best_set(distances: np.ndarray, nearest: np.ndarray, count: int) -> list[int]:
    """The greedy choices, each then exchanged for the best of the examples that it stands for."""
    greedy = _greedy(distances, nearest.copy(), range(len(distances)))
    chosen = [*itertools.islice(greedy, count)]
    for _, place in itertools.product(range(_REVISIONS), range(len(chosen))):
        others = distances[chosen[:place] + chosen[place + 1 :]].min(0, initial=np.inf)
        without = np.minimum(nearest, others)
        own = np.flatnonzero(distances[chosen[place]] < without)
        if len(own):
            chosen[place] = int(own[np.minimum(distances[own], without).sum(1).argmin()])
    return chosen


def _greedy(distances: np.ndarray, nearest: np.ndarray, among: Iterable[int]) -> Iterator[int]:
    """Updates `nearest` as it goes. Gains only fall, so most need no second look."""
    heap = [(-np.inf, index) for index in sorted(among)]
    while heap:
        _, index = heapq.heappop(heap)
        if nearest[index] > _RESOLUTION:
            entry = (-float(np.maximum(nearest - distances[index], 0).sum()), index)
            if heap and heap[0] < entry:
                heapq.heappush(heap, entry)
                continue
            np.minimum(nearest, distances[index], out=nearest)
            nearest[index] = 0
            yield index


def _distances(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    products = rows @ (-2 * columns.T)
    products += np.square(rows).sum(1)[:, None]
    products += np.square(columns).sum(1)
    return products
