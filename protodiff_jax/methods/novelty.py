"""Telling examples of no known class, by their angle to the nearest class mean."""

import numpy as np
from scipy.special import stdtrit

from protodiff_jax.errors import UserError
from protodiff_jax.methods import arrays

FALSE_ALARMS = 0.05
_ROWS_AT_ONCE = 256


def class_directions(support: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The unit vector towards each class's mean."""
    return _unit(_class_sums(support, labels))


def novelty(directions: np.ndarray, queries: np.ndarray) -> np.ndarray:
    """1 − the cosine between each query and the nearest class."""
    return 1 - (_unit(queries) @ directions.T).max(axis=1)


def threshold(
    support: np.ndarray,
    labels: np.ndarray,
    false_alarms: float = FALSE_ALARMS,
    typical: np.ndarray | None = None,
) -> float:
    """The novelty that the share `false_alarms` of the known classes' examples should pass.

    It is a quantile of the support's own novelties, each example left out of its class's mean.
    Of n examples none marks a share below 1 / (n + 1), so there Student's t extends their range.

    Args:
      typical: marks the examples that are a fair sample of those to come. By default all are.
    """
    if not 0 < false_alarms < 1:
        raise UserError(f"The share of false alarms is {false_alarms}. Give one between 0 and 1.")
    sizes = np.bincount(labels)[labels]
    spare = sizes > 1 if typical is None else (sizes > 1) & typical
    if spare.sum() < 2:
        raise UserError(
            "To tell unknown images, the examples must show how much a class varies. Give some "
            "classes two or more that are unlike each other."
        )
    sums = _class_sums(support, labels)
    rows, owners, sizes = support[spare], labels[spare], sizes[spare]
    others = sums[owners] - rows
    # A mean of fewer examples is longer by its noise, which lowers every cosine to it.
    lengths = [np.linalg.norm(each, axis=1) + 1e-300 for each in (others, sums[owners])]
    longer = np.mean(lengths[0] / lengths[1] * sizes / (sizes - 1))
    nearest, directions = (_unit(rows) * _unit(others)).sum(axis=1) * longer, _unit(sums)
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        part = slice(start, start + _ROWS_AT_ONCE)
        cosines = _unit(rows[part]) @ directions.T
        cosines[np.arange(len(cosines)), owners[part]] = nearest[part]
        nearest[part] = cosines.max(axis=1)
    found, count = 1 - nearest, len(rows)
    if false_alarms >= 1 / (count + 1):
        return float(np.quantile(found, 1 - false_alarms, method="weibull"))
    reach = stdtrit(count - 1, 1 - false_alarms) * np.sqrt(1 + 1 / count)
    return float(max(found.max(), found.mean() + reach * found.std(ddof=1)))


def _class_sums(support: np.ndarray, labels: np.ndarray) -> np.ndarray:
    return arrays.segment_sum(support.astype(float), labels, labels.max() + 1)


def _unit(rows: np.ndarray) -> np.ndarray:
    rows = rows.astype(float)
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-300)
