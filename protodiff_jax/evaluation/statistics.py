"""Means over episodes, with their intervals."""

import numpy as np
from scipy import special


def mean_and_interval(values: np.ndarray) -> tuple[float, float]:
    """The mean, and half the width of its 95% interval by Student's t.

    For a paired comparison, pass the per-episode differences.
    """
    values = np.asarray(values, np.float64)
    error = values.std(ddof=1) / np.sqrt(len(values))
    return float(values.mean()), float(special.stdtrit(len(values) - 1, 0.975) * error)
