"""Telling examples of no known class, by their angle to the nearest class mean."""

import logging

import numpy as np

from protodiff_jax.errors import UserError

FALSE_ALARMS = 0.05
_ROWS_AT_ONCE = 256

logger = logging.getLogger(__name__)


def class_directions(support: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The unit vector towards each class's mean."""
    return _unit(_class_sums(support, labels))


def novelty(directions: np.ndarray, queries: np.ndarray) -> np.ndarray:
    """1 − the cosine between each query and the nearest class."""
    return 1 - (_unit(queries) @ directions.T).max(axis=1)


def threshold(support: np.ndarray, labels: np.ndarray, false_alarms: float = FALSE_ALARMS) -> float:
    """The novelty that the share `false_alarms` of the known classes' examples should pass.

    It is a quantile of the support's own novelties, each example left out of its class's mean. Of n
    examples, the rarest share that can be promised is 1 / (n + 1). With one example a class,
    the gaps between the classes stand in.
    """
    if not 0 < false_alarms < 1:
        raise UserError(f"The share of false alarms is {false_alarms}. Give one between 0 and 1.")
    spare = np.bincount(labels)[labels] > 1
    if not spare.any():
        logger.warning(
            "One example a class cannot show how much a class varies, so few images will be called "
            "unknown. Give some classes a second example."
        )
        spare = ~spare
    sums = _class_sums(support, labels)
    rows, owners = support[spare], labels[spare]
    own = (_unit(rows) * _unit(sums[owners] - rows)).sum(axis=1)
    nearest = np.where(np.bincount(labels)[owners] > 1, own, -1)
    directions = _unit(sums)
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        part = slice(start, start + _ROWS_AT_ONCE)
        cosines = _unit(rows[part]) @ directions.T
        cosines[np.arange(len(cosines)), owners[part]] = nearest[part]
        nearest[part] = cosines.max(axis=1)
    return float(np.quantile(1 - nearest, 1 - false_alarms, method="weibull"))


def _class_sums(support: np.ndarray, labels: np.ndarray) -> np.ndarray:
    sums = np.zeros((labels.max() + 1, support.shape[1]))
    np.add.at(sums, labels, support)
    return sums


def _unit(rows: np.ndarray) -> np.ndarray:
    rows = rows.astype(float)
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-300)
