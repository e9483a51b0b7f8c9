"""The one rule that weighs sources of evidence.

Each source gives logits, and a class's probability is the softmax of their weighted sum. The
weights w are those that best predict held-out examples, with the penalty PULL · (w − w₀ log w),
which is least at the fixed weights w₀. It keeps every weight above zero, and examples soon outvote
it. The weights' sum sets the confidence, so a single source's weight is 1 / temperature.
"""

import numpy as np
from jaxtyping import Float, Int
from scipy.optimize import minimize
from scipy.special import log_softmax

# benchmarks/accuracy/practitioner_weighing.py tries other values on the tuning sets.
PULL = 4.0
# Weights that are fitted to few examples come out too high, as if this many were left uncounted.
_OVERFIT = 6


def fit_weights(
    logits: Float[np.ndarray, "source example way"],
    labels: Int[np.ndarray, " example"],
    fixed: Float[np.ndarray, " source"],
    shares: Float[np.ndarray, " example"] | float = 1.0,
) -> Float[np.ndarray, " source"]:
    """The sources' weights. `shares` say how much each example counts.

    A source that is right gains weight, and one that is wrong loses it:

    >>> right = 3 * np.eye(2)[[0, 1] * 10]
    >>> weights = fit_weights(np.stack([right, -right]), np.array([0, 1] * 10), np.ones(2))
    >>> bool(weights[0] > 1 > weights[1])
    True
    """
    rows, shares = np.arange(len(labels)), np.broadcast_to(shares, len(labels))
    logits = logits.astype(float) - logits[:, rows, labels][..., None]

    def surprise(log_weights: np.ndarray) -> tuple[float, np.ndarray]:
        weights = np.exp(log_weights)
        log_chances = log_softmax(np.tensordot(weights, logits, 1), axis=1)
        slopes = np.tensordot(logits, shares[:, None] * np.exp(log_chances), 2)
        penalty = PULL * (weights - fixed * log_weights).sum()
        total = penalty - shares @ log_chances[rows, labels]
        return total, weights * slopes + PULL * (weights - fixed)

    bounds = [(-12, 8)] * len(fixed)
    return np.exp(minimize(surprise, np.log(fixed), jac=True, bounds=bounds, tol=1e-10).x)


def sharpening(class_sizes: Int[np.ndarray, " example"]) -> float:
    """What to multiply the weights by, for the fit that has every example.

    A held-out example, of a class of this size, met a mean of one example fewer. The error of a
    mean falls with the root of its size.

    >>> round(sharpening(np.full(594, 2)), 1), sharpening(np.full(12, 2))
    (1.4, 1.0)
    """
    count = len(class_sizes)
    factors = np.sqrt(class_sizes / np.maximum(class_sizes - 1, 1))
    return max(float(factors.sum() / (count + _OVERFIT)), 1.0)
