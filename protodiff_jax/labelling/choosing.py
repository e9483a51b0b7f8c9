"""Which examples to label first: facility location (Nemhauser, Wolsey and Fisher, 1978).

Every example is stood for by the nearest one that has a label. The next to label is the one that
shortens those distances most. That favours typical examples of groups that have no label yet. Early
choices are compromises between several groups, so each is looked at again once the rest are made.
"""

import heapq
import itertools
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from protodiff_jax.errors import UserError
from protodiff_jax.hub.embedder import unit_rows
from protodiff_jax.labelling.evidence import DIRECTIONAL
from protodiff_jax.labelling.related import find_copies
from protodiff_jax.labelling.seen import Seen

MOST_CHOSEN = 10_000
# Of a larger collection, each round of choices looks at a new sample.
SAMPLE = 4096
_CHOICES_A_ROUND = 512
_REVISIONS = 3
# Squared distances below this share of the variance are float32's rounding.
_RESOLUTION = 1e-5


def check_count(count: int) -> None:
    """Refuses a number of examples that cannot be chosen."""
    if not isinstance(count, int | np.integer) or not 0 < count <= MOST_CHOSEN:
        raise UserError(f"The count is {count}. Give a whole number from 1 to {MOST_CHOSEN:,}.")


def pick(
    features: np.ndarray,
    count: int,
    labelled: Seen | None = None,
    looks: Callable[[list[int]], np.ndarray] | None = None,
    among: np.ndarray | None = None,
    weigh: Callable[[np.ndarray], np.ndarray] | None = None,
    sample: int = SAMPLE,
) -> np.ndarray:
    """The first `count` of `most_useful` that are no copies, going by the rows' `looks`."""
    seen = labelled or Seen.of(features[:0])
    among = np.arange(len(features)) if among is None else among
    order = most_useful(features, among, seen.features, count, weigh, sample)
    start = len(seen.features)
    rows, fresh, copies = np.zeros(0, int), np.zeros(0, int), np.arange(start)
    while len(fresh) < count:
        wanted = max(count - len(fresh), len(rows) // 2, 8)
        more = list(itertools.islice(order, wanted))
        if not more:
            break
        rows = np.append(rows, more)
        seen = seen.then(
            Seen.of(np.asarray(features[more], np.float32), looks(more) if looks else None)
        )
        copies = find_copies(seen, copies)
        fresh = rows[(copies == np.arange(len(copies)))[start:]]
    return fresh[:count]


def most_useful(
    features: np.ndarray,
    among: np.ndarray,
    labelled: np.ndarray,
    count: int,
    weigh: Callable[[np.ndarray], np.ndarray] | None,
    sample: int,
) -> Iterator[int]:
    """Yields some of the rows `among`: the best `count`, then others until only repeats are left.

    `weigh` says, for some rows, how much it matters that each is stood for.
    """
    if not len(among):
        return
    random, left = np.random.default_rng(0), np.isin(np.arange(len(features)), among)
    usual = np.asarray(features[random.permutation(len(features))[:sample]], np.float32)
    centre, spread = usual.mean(0), np.sqrt(usual.var(0, dtype=float).sum()) or 1
    del usual

    def points(rows: np.ndarray) -> np.ndarray:
        scaled = (rows - centre) / np.float32(spread)
        return unit_rows(scaled) if len(centre) >= DIRECTIONAL else scaled

    known, planned = [*points(labelled)] if len(labelled) else [], min(count, _CHOICES_A_ROUND)
    while left.any():
        rows = np.sort(random.permutation(np.flatnonzero(left))[:sample])
        limit = _CHOICES_A_ROUND if len(rows) < left.sum() else len(rows)
        drawn = points(features[rows])
        distances = _distances(drawn, drawn)
        nearest = np.full(len(rows), max(distances.max(), 1), np.float32)
        for start in range(0, len(known), sample):
            block = _distances(np.array(known[start : start + sample]), drawn)
            nearest = np.minimum(nearest, block.min(0))
        weights = np.asarray(weigh(rows) + _RESOLUTION if weigh else np.ones(len(rows)), np.float32)
        together, planned = _best_set(distances, nearest, weights, planned), 0
        orders = (_greedy(distances, nearest, weights, x) for x in (together, range(len(rows))))
        for index in itertools.islice(itertools.chain(*orders), limit):
            known.append(drawn[index].copy())
            yield int(rows[index])
        left[rows[nearest <= _RESOLUTION]] = False


def _best_set(
    distances: np.ndarray, nearest: np.ndarray, weights: np.ndarray, count: int
) -> list[int]:
    """The greedy choices, each then exchanged for the best of the examples that it stands for."""
    greedy = _greedy(distances, nearest.copy(), weights, range(len(distances)))
    chosen = [*itertools.islice(greedy, count)]
    for _, place in itertools.product(range(_REVISIONS), range(len(chosen))):
        others = distances[chosen[:place] + chosen[place + 1 :]].min(0, initial=np.inf)
        without = np.minimum(nearest, others)
        own = np.flatnonzero(distances[chosen[place]] < without)
        if len(own):
            chosen[place] = int(own[(np.minimum(distances[own], without) @ weights).argmin()])
    return chosen


def _greedy(
    distances: np.ndarray, nearest: np.ndarray, weights: np.ndarray, among: Iterable[int]
) -> Iterator[int]:
    """Updates `nearest` as it goes. Gains only fall, so most need no second look."""
    heap = [(-np.inf, index) for index in sorted(among)]
    while heap:
        _, index = heapq.heappop(heap)
        if nearest[index] > _RESOLUTION:
            entry = (-float(np.maximum(nearest - distances[index], 0) @ weights), index)
            if heap and heap[0] < entry:
                heapq.heappush(heap, entry)
                continue
            np.minimum(nearest, distances[index], out=nearest)
            nearest[index] = 0
            yield index


def _distances(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    products = rows @ columns.T
    products *= -2
    products += np.square(rows).sum(1)[:, None]
    products += np.square(columns).sum(1)
    return products
