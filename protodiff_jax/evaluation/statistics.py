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


def interval_for_new_classes(values: np.ndarray, classes: np.ndarray) -> float:
    """Half the width of the mean's 95% interval, were the classes drawn afresh, like the episodes.

    More episodes of the same few classes say no more about other classes. So each class is taken to
    add an effect of its own to the episodes that hold it, and the spread of those effects widens
    the interval of `mean_and_interval`. That spread is itself estimated, so with few classes the
    interval is somewhat too narrow.

    Args:
      values: a number for each episode.
      classes: a row for each episode, of the classes in it, which may repeat.
    """
    mean, over_episodes = mean_and_interval(values)
    names, columns = np.unique(classes, return_inverse=True)
    holds = np.zeros((len(values), len(names)), bool)
    np.put_along_axis(holds, columns.reshape(classes.shape), True, axis=1)
    count, left_out = len(names), len(names) - holds.sum(1).mean()
    if left_out == 0:
        return over_episodes
    deviations, shares = np.asarray(values, np.float64) - mean, holds.mean(0)
    effects = deviations @ holds / len(values)
    by_chance = deviations.var(ddof=1) * shares * (1 - shares) / len(values)
    # An effect shows only against the episodes that leave its class out, hence the factor.
    variance = max((effects**2 - by_chance).sum(), 0) * count * (count - 1) / left_out**2
    over_classes = special.stdtrit(count - 1, 0.975) * np.sqrt(variance)
    return float(np.hypot(over_episodes, over_classes))
