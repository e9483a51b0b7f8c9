"""Logits for a support's own examples, from fits that left them out, and the test of confidence."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from protodiff_jax.methods.base import Fitted, Method

# For methods that must be fitted again without each example. With a pool a fit costs more.
LEAVE_ONE_OUT_LIMIT = 128
FOLDS, FOLDS_WITH_POOL = 10, 5
# With a pool, folds are fitted while their work, as examples × (classes + 200), stays under this.
_MOST_REVIEWING = 12_000_000


class HeldOut(NamedTuple):
    """What a method says of the support's examples when it has not seen them.

    Attributes:
      able: marks the examples that were left out. A class cannot do without its last.
      logits: from the numbers of some of those to their logits.
      one_at_a_time: whether each was left out with its group alone, and not in a fold.
      cut_short: whether the task was too large for every fold to be fitted.
    """

    able: np.ndarray
    logits: Callable[[np.ndarray], np.ndarray]
    one_at_a_time: bool = True
    cut_short: bool = False


def fit_and_hold_out(
    method: Method, task: Any, groups: np.ndarray, trusted: np.ndarray
) -> tuple[Fitted, HeldOut]:
    """Fits a task of NumPy arrays, and leaves out each example with the others of its group.

    The fits that leave examples out see only those that are `trusted`, which every class needs.
    """
    labels = task.support_labels
    if not method.leave_out or len(task.unlabelled):
        smaller = task._replace(support_mask=task.support_mask & trusted)
        return method.fit_one(task), _in_folds(method, smaller, groups)
    # One example stands for each group, so that leaving it out leaves the group out.
    keys = (groups * task.way + labels) * 2 + trusted
    _, first, places = np.unique(keys, return_index=True, return_inverse=True)
    stand_ins = first[places]
    standing = trusted & (stand_ins == np.arange(len(labels)))
    with np.errstate(all="ignore"):
        fitted, left_out = method.leave_out(task._replace(support_mask=standing))
    if (standing != task.support_mask).any():
        fitted = method.fit_one(task)
    able = trusted & (np.bincount(labels, standing)[labels] > 1)
    return fitted, HeldOut(able, lambda rows: left_out(task.support[rows], stand_ins[rows]))


def _in_folds(method: Method, task: Any, groups: np.ndarray) -> HeldOut:
    labels, pool, seen = task.support_labels, len(task.unlabelled), task.support_mask
    folds = np.full(len(labels), -1)
    folds[seen] = assign_folds(task.support[seen], labels[seen], groups[seen], pool > 0)
    by_group = np.full(groups.max() + 1, -1)
    by_group[groups[seen]] = folds[seen]
    folds, wanted = by_group[groups], folds.max() + 1
    work = (len(labels) + pool) * (task.way + 200)
    count = min(wanted, max(_MOST_REVIEWING // work, 1)) if pool else wanted
    logits = np.zeros((len(labels), task.way), np.float32)
    for fold in range(count):
        fitted = method.fit_one(task._replace(support_mask=seen & (folds != fold)))
        logits[folds == fold] = method.logits(fitted, task.support[folds == fold])
    singly = not pool and len(set(groups[seen])) <= LEAVE_ONE_OUT_LIMIT
    return HeldOut((folds >= 0) & (folds < count), logits.__getitem__, singly, bool(count < wanted))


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


def expected_calibration_error(
    confidences: np.ndarray, correct: np.ndarray, bins: int = 15
) -> float:
    """The gap between confidence and accuracy in bins of equal width, weighted by size, in %."""
    index = np.minimum((confidences * bins).astype(int), bins - 1)
    return float(100 * np.abs(np.bincount(index, confidences - correct)).sum() / len(index))
