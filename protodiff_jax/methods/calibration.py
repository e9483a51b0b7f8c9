"""Calibration from the support alone: which examples to hold out, and a temperature."""

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax

LEAVE_ONE_OUT_LIMIT = 128
FOLDS = 10
# The standard deviation of log temperature before the support is seen, on the side of sharpening.
TEMPERATURE_DOUBT = 0.5


def assign_folds(features: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The round in which each example is held out; −1 for the only example of a class.

    Examples go out one at a time. In a large support each class is dealt into `FOLDS` rounds, and
    the order in which the examples were given plays no part.
    """
    spare = np.bincount(labels)[labels] > 1
    if len(labels) <= LEAVE_ONE_OUT_LIMIT:
        return np.where(spare, spare.cumsum() - 1, -1)
    order = np.lexsort((features @ np.cos(np.arange(features.shape[1])), labels))
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    return np.where(spare, ranks % FOLDS, -1)


def fit_temperature(logits: np.ndarray, labels: np.ndarray) -> float:
    """The most probable divisor of held-out logits, under a log-normal prior around 1.

    The prior keeps a small support that is all correct from making every answer certain. It is
    twice as wide above 1, so that a hopeless task can flatten its answers.
    """
    if not len(labels):
        return 1.0
    logits = logits.astype(float)

    def surprise(log_temperature: float) -> float:
        log_chances = log_softmax(logits / np.exp(log_temperature), axis=1)
        doubt = TEMPERATURE_DOUBT * (2 if log_temperature > 0 else 1)
        prior = 0.5 * (log_temperature / doubt) ** 2
        return prior - log_chances[np.arange(len(labels)), labels].sum()

    return float(np.exp(minimize_scalar(surprise, bounds=(-8, 8), method="bounded").x))


def expected_calibration_error(
    confidences: np.ndarray, correct: np.ndarray, bins: int = 15
) -> float:
    """The gap between confidence and accuracy in bins of equal width, weighted by size, in %."""
    index = np.minimum((confidences * bins).astype(int), bins - 1)
    return float(100 * np.abs(np.bincount(index, confidences - correct)).sum() / len(index))
