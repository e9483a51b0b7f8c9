"""Calibration from the support alone: examples are held out, and a temperature fitted to them."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax

from protodiff_jax.methods.base import Method

LEAVE_ONE_OUT_LIMIT = 128
FOLDS = 10
# A fit with unlabelled examples costs more, so there are fewer of them.
FOLDS_WITH_POOL = 5
# The standard deviation of log temperature before the support is seen, on the side of sharpening.
TEMPERATURE_DOUBT = 0.5
# A support example is suspect if, held out, another class is this many times as likely as its own.
SUSPECT_ODDS = 20.0
# To bound the memory, the temperature is fitted on about this many held-out examples at most, and
# they are scored a batch at a time.
_MOST_CALIBRATING, _BATCH = 2048, 128
# With a pool, folds are fitted while their work, as examples × (classes + 200), stays under this.
_MOST_REVIEWING = 12_000_000


class Review(NamedTuple):
    """How the support fares when held out from the whole model, its pool and priors included.

    Attributes:
      examples: how many could be held out, because their class has another. Copies count once.
      accuracy: on those, in %.
      suspects: pairs of an example and the class that suits it far better, worst first.
      temperature: the divisor that calibrates the held-out logits.
      one_at_a_time: whether each was held out with its group alone, and not in a fold.
      cut_short: whether the task was too large for every fold to be fitted.
    """

    examples: int
    accuracy: float
    suspects: list[tuple[int, int]]
    temperature: float
    one_at_a_time: bool
    cut_short: bool = False


def review(method: Method, task: Any, groups: np.ndarray, prior: np.ndarray) -> Review | None:
    """Holds out each example of a task of NumPy arrays, with the others of its group.

    There is no review if that is not possible for most of those whose class has another example.
    `prior` has logits for the support from other evidence. They are added after the temperature.
    """
    labels, counted, folds = task.support_labels, task.support_mask, _folds(task, groups)
    not_alone = counted & (np.bincount(labels, counted)[labels] > 1)
    if 2 * (counted & (folds >= 0)).sum() < not_alone.sum():
        return None
    batches = (
        (rows[counted[rows]], logits[counted[rows]])
        for rows, logits in held_out(method, task, groups)
    )
    sample: list[tuple[np.ndarray, np.ndarray]] = []
    for batch in batches:
        sample.append(batch)
        if sum(len(rows) for rows, _ in sample) >= _MOST_CALIBRATING:
            break
    if not sample:
        return None
    rows, logits = map(np.concatenate, zip(*sample, strict=True))
    weights = 1 / np.bincount(groups, counted)[groups[rows]]  # A group is one piece of evidence.
    temperature = fit_temperature(logits, labels[rows], prior[rows], weights)

    likeliest, shortfalls = np.full(len(labels), -1), np.zeros(len(labels))
    for rows, logits in itertools.chain(sample, batches):
        logits = logits / temperature + prior[rows]
        likeliest[rows] = logits.argmax(axis=1)
        shortfalls[rows] = logits.max(axis=1) - logits[np.arange(len(rows)), labels[rows]]
    worst = np.argsort(-shortfalls, kind="stable")[: (shortfalls >= np.log(SUSPECT_ODDS)).sum()]
    scored = likeliest >= 0
    return Review(
        examples=int(scored.sum()),
        accuracy=float(100 * (likeliest == labels)[scored].mean()),
        suspects=[(int(row), int(likeliest[row])) for row in worst],
        temperature=temperature,
        one_at_a_time=not len(task.unlabelled) and len(set(groups)) <= LEAVE_ONE_OUT_LIMIT,
        cut_short=bool(folds.max() >= _most_folds(task)),
    )


def held_out(
    method: Method, task: Any, groups: np.ndarray | None = None
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields support examples' numbers, and the method's logits from a fit that left them out."""
    folds = _folds(task, groups)
    for fold in range(min(folds.max() + 1, _most_folds(task))):
        fitted = method.fit_one(task._replace(support_mask=task.support_mask & (folds != fold)))
        rows = np.flatnonzero(folds == fold)
        for start in range(0, len(rows), _BATCH):
            batch = rows[start : start + _BATCH]
            yield batch, method.logits(fitted, task.support[batch])


def _folds(task: Any, groups: np.ndarray | None) -> np.ndarray:
    return assign_folds(task.support, task.support_labels, groups, len(task.unlabelled) > 0)


def _most_folds(task: Any) -> int:
    if not len(task.unlabelled):
        return len(task.support)
    work = (len(task.support) + len(task.unlabelled)) * (task.way + 200)
    return max(_MOST_REVIEWING // work, 1)


def originals(labels: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Marks the first example of each group, once for every class that it is in."""
    first = np.unique(np.stack([groups, labels]), axis=1, return_index=True)[1]
    return np.isin(np.arange(len(labels)), first)


def assign_folds(
    features: np.ndarray, labels: np.ndarray, groups: np.ndarray | None = None, pool: bool = False
) -> np.ndarray:
    """The round in which each example is held out; −1 if its class cannot do without it.

    Examples go out one at a time. In a large support, or with a `pool`, each class is dealt into a
    few rounds, and the order in which the examples were given plays no part. Examples that have
    the same number in `groups` go out together.
    """
    groups = np.arange(len(labels)) if groups is None else groups
    _, first, groups = np.unique(groups, return_index=True, return_inverse=True)
    folds, owners = np.arange(len(first)), labels[first]
    if pool or len(first) > LEAVE_ONE_OUT_LIMIT:
        order = np.lexsort((features[first] @ np.cos(np.arange(features.shape[1])), owners))
        folds[order] = np.arange(len(first)) - np.searchsorted(owners[order], owners[order])
        folds %= FOLDS_WITH_POOL if pool else FOLDS
    folds = folds[groups]
    leaving = np.zeros((folds.max() + 1, labels.max() + 1), int)
    np.add.at(leaving, (folds, labels), 1)
    spare = ~np.isin(groups, groups[leaving[folds, labels] == np.bincount(labels)[labels]])
    return np.where(spare, np.searchsorted(np.unique(folds[spare]), folds), -1)


def fit_temperature(
    logits: np.ndarray,
    labels: np.ndarray,
    offsets: np.ndarray | float = 0.0,
    weights: np.ndarray | float = 1.0,
) -> float:
    """The most probable divisor of held-out logits, under a log-normal prior around 1.

    The prior keeps a small support that is all correct from making every answer certain. It is
    twice as wide above 1, so that a hopeless task can flatten its answers. `offsets` are added to
    the logits after the division, and `weights` say how much each example counts.
    """
    if not len(labels):
        return 1.0
    logits = logits.astype(float)

    def surprise(log_temperature: float) -> float:
        log_chances = log_softmax(logits / np.exp(log_temperature) + offsets, axis=1)
        doubt = TEMPERATURE_DOUBT * (2 if log_temperature > 0 else 1)
        prior = 0.5 * (log_temperature / doubt) ** 2
        return prior - (weights * log_chances[np.arange(len(labels)), labels]).sum()

    return float(np.exp(minimize_scalar(surprise, bounds=(-8, 8), method="bounded").x))


def expected_calibration_error(
    confidences: np.ndarray, correct: np.ndarray, bins: int = 15
) -> float:
    """The gap between confidence and accuracy in bins of equal width, weighted by size, in %."""
    index = np.minimum((confidences * bins).astype(int), bins - 1)
    return float(100 * np.abs(np.bincount(index, confidences - correct)).sum() / len(index))
