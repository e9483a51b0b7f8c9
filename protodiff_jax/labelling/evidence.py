"""A classifier's sources of evidence: how each is fitted, and weighed by `methods.weighing`.

The method `weighed` has `lda` on each read-out, and `mixing` if there is a pool. Any other method
is one source. The classes' names are a further source, with any method.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.special import log_softmax

from protodiff_jax.hub.embedder import Readout
from protodiff_jax.methods import Fitted, Method, angle, calibration
from protodiff_jax.methods.weighing import fit_weights, sharpening
from protodiff_jax.models.names import METHODS, WEIGHED

NAMES, POOL = "the names", "the unlabelled images"
# Fixed weights. The last two are shares, which the read-outs give up.
NAMES_WEIGHT, POOL_SHARE, ANGLE_SHARE = 0.1, 0.4, 0.65
# An example is suspect if, held out, another class is this many times as likely as its own.
SUSPECT_ODDS = 20.0
# With this many features or more, a vector's direction says more than its length.
DIRECTIONAL = 32
# To bound the memory, a source's held-out logits are this many numbers at a time at most.
_MOST_LOGITS = 1_000_000
_PARTS = {method.name: method for method in (METHODS["lda"], METHODS["mixing"], angle.METHOD)}


class Source(NamedTuple):
    """A method that was fitted to the features from `start` to `stop`, and its logits' weight."""

    name: str
    start: int
    stop: int
    weight: float
    method: str
    fitted: Fitted


class Weighing(NamedTuple):
    """The fitted sources, and how they fare together on the support.

    Attributes:
      names_weight: of the names' logits.
      able: marks the examples that could be held out from every source.
      log_chances: from the numbers of some of those to their log probabilities, held out.
      one_at_a_time: as `calibration.HeldOut` has it, and so is `cut_short`.
    """

    sources: list[Source]
    names_weight: float
    able: np.ndarray
    log_chances: Callable[[np.ndarray], np.ndarray]
    one_at_a_time: bool
    cut_short: bool


class Support(NamedTuple):
    """A task of NumPy arrays, and what is known of its labelled examples.

    Attributes:
      groups: a number for each, which relatives share.
      trusted: marks those whose labels are no guesses.
      unseen: marks those that can test the classifier: no guess, and new to the encoder.
    """

    task: Any
    groups: np.ndarray
    trusted: np.ndarray
    unseen: np.ndarray


def method_of(source: Source, method: Method) -> Method:
    """The method behind one source of a classifier whose own is `method`."""
    return _PARTS[source.method] if method.name == WEIGHED else method


def logits(sources: Sequence[Source], method: Method, features: np.ndarray) -> np.ndarray:
    """The weighted sum of the sources' logits."""
    total = np.zeros((len(features), 1))
    for source in sources:
        own = features[:, source.start : source.stop]
        total = total + source.weight * method_of(source, method).logits(source.fitted, own)
    return total


def weigh(
    method: Method,
    readouts: Sequence[Readout],
    support: Support,
    names: Callable[[np.ndarray], np.ndarray] | None,
) -> Weighing:
    """Fits and weighs every source. `names` gives the names' logits for rows of features."""
    task = support.task
    width, has_pool = task.support.shape[1], len(task.unlabelled) > 0
    alone = support._replace(task=task._replace(unlabelled=task.unlabelled[:0]))
    if method.name != WEIGHED and not has_pool:
        examples = Source("the examples", 0, width, 1.0, method.name, {})
        return _weighed([_fit(examples, method, support)], support, names)

    plain = [_fit(each, _PARTS[each.method], alone) for each in _plan(readouts, task.support)]
    without_pool = _weighed(plain, support, names)
    if not has_pool:
        return without_pool
    if names:  # They guide what the pool is taken for.
        prior = without_pool.names_weight * names(task.unlabelled).astype(np.float32)
        support = support._replace(task=task._replace(unlabelled_prior=prior))
    pooling = _PARTS["mixing"] if method.name == WEIGHED else method
    pool, held_out = _fit(Source(POOL, 0, width, 1.0, pooling.name, {}), pooling, support)
    # It has a notice if the pool is unlike the support, and only it makes up for that. The
    # support's own examples then say nothing of the queries.
    if pooling.notices(pool.fitted):
        held_out = held_out._replace(able=np.zeros_like(held_out.able), cut_short=False)
    if method.name != WEIGHED or pooling.notices(pool.fitted):
        return _weighed([(pool, held_out)], support, names)
    total = sum(source.weight for source, _ in plain)
    parts = [(each._replace(weight=each.weight * (1 - POOL_SHARE)), held) for each, held in plain]
    return _weighed([*parts, (pool._replace(weight=total * POOL_SHARE), held_out)], support, names)


def _plan(readouts: Sequence[Readout], support: np.ndarray) -> list[Source]:
    sources, whole = [], Readout("the examples", 0, support.shape[1], 1.0)
    for name, start, stop, weight in readouts or [whole]:
        if stop - start >= DIRECTIONAL and support[:, start:stop].min() >= 0:
            sources.append(Source(name, start, stop, weight * ANGLE_SHARE, "angle", {}))
            weight *= 1 - ANGLE_SHARE
        sources.append(Source(name, start, stop, weight, "lda", {}))
    return sources


def _fit(source: Source, method: Method, support: Support) -> tuple[Source, calibration.HeldOut]:
    task = support.task
    own = slice(source.start, source.stop)
    task = task._replace(support=task.support[:, own], unlabelled=task.unlabelled[:, own])
    fitted, held_out = calibration.fit_and_hold_out(method, task, support.groups, support.trusted)
    return source._replace(fitted=fitted), held_out


def _weighed(
    parts: Sequence[tuple[Source, calibration.HeldOut]],
    support: Support,
    names: Callable[[np.ndarray], np.ndarray] | None,
) -> Weighing:
    task, groups, _, unseen = support
    sources, held = [source for source, _ in parts], [each for _, each in parts]
    able = unseen & np.all([each.able for each in held], axis=0)

    @functools.lru_cache(1)  # The review mostly asks for the rows that the weights were fitted on.
    def every_source(*numbers: int) -> np.ndarray:
        rows = np.array(numbers, int)
        found = np.zeros((len(held) + bool(names), len(rows), task.way), np.float32)
        for place, each in enumerate(held if able[rows].any() else ()):
            found[place, able[rows]] = each.logits(rows[able[rows]])
        if names:
            found[-1] = names(task.support[rows])
        return found

    weights = np.array([source.weight for source in sources] + [NAMES_WEIGHT] * bool(names))
    # The names have learnt nothing from the examples, so they can be tried on a class's only one.
    rows = np.flatnonzero(task.support_mask & (unseen if names else able))
    rows = rows[:: len(rows) * task.way // _MOST_LOGITS + 1]
    if len(rows):
        shares = 1 / np.bincount(groups[rows])[groups[rows]]  # A group is one piece of evidence.
        weights = fit_weights(every_source(*rows), task.support_labels[rows], weights, shares)

    def log_chances(rows: np.ndarray) -> np.ndarray:
        return log_softmax(np.tensordot(weights, every_source(*rows), 1), axis=1)

    labels = task.support_labels
    independent = calibration.originals(labels, groups)
    final = weights * sharpening(np.bincount(labels, independent)[labels[able & independent]])
    return Weighing(
        [each._replace(weight=float(final[place])) for place, each in enumerate(sources)],
        float(weights[-1]) if names else 0.0,
        able,
        log_chances,
        all(each.one_at_a_time for each in held),
        any(each.cut_short for each in held),
    )


class Review(NamedTuple):
    """How the support fares when held out from the whole classifier.

    Attributes:
      examples: how many could be held out. Copies count once.
      accuracy: on those, in %.
      suspects: pairs of an example and the class that suits it far better, worst first.
      one_at_a_time: whether each was held out with its relatives alone, and not in a fold.
    """

    examples: int
    accuracy: float
    suspects: list[tuple[int, int]]
    one_at_a_time: bool


def review(weighing: Weighing, task: Any) -> tuple[Review | None, np.ndarray, np.ndarray]:
    """The review, and each example's likeliest class and its probability: −1 and 0 if unknown.

    There is no review unless most of the examples whose class has another could be held out.
    """
    labels, counted = task.support_labels, task.support_mask
    likeliest = np.full(len(labels), -1)
    confidence, shortfalls = np.zeros((2, len(labels)))
    able = np.flatnonzero(weighing.able)
    for rows in np.array_split(able, len(able) * task.way // _MOST_LOGITS + 1):
        log_chances = weighing.log_chances(rows)
        likeliest[rows], confidence[rows] = log_chances.argmax(1), np.exp(log_chances.max(1))
        shortfalls[rows] = log_chances.max(1) - log_chances[np.arange(len(rows)), labels[rows]]
    scored, not_alone = (
        counted & weighing.able,
        counted & (np.bincount(labels, counted)[labels] > 1),
    )
    if not scored.any() or (2 * scored.sum() < not_alone.sum() and not weighing.cut_short):
        return None, likeliest, confidence
    worst = np.argsort(-shortfalls, kind="stable")[: (shortfalls >= np.log(SUSPECT_ODDS)).sum()]
    suspects = [(int(row), int(likeliest[row])) for row in worst if counted[row]]
    accuracy = float(100 * (likeliest == labels)[scored].mean())
    return (
        Review(int(scored.sum()), accuracy, suspects, weighing.one_at_a_time),
        likeliest,
        confidence,
    )
