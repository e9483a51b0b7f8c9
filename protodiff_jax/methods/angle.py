"""The cosine to each class's mean, seen from the features' own origin.

`lda` sees angles from the support's centre, of which a few examples give a poor idea. Where the
origin has a meaning, as after a ReLU, it can be the better place to stand.
"""

from typing import Any

import numpy as np
from jaxtyping import Array, Float

from protodiff_jax.episodes import Task
from protodiff_jax.methods import arrays, discriminant
from protodiff_jax.methods.base import Fitted, LeftOut, Method


def fit_and_leave_out(task: Any) -> tuple[Fitted, LeftOut]:
    """The fit of a task of NumPy arrays, and a way to score without one of its examples."""
    support, labels = _unit(task.support) * task.support_mask[:, None], task.support_labels
    sums = arrays.segment_sum(support, labels, task.way)
    directions = _unit(sums)
    # 1 − the mean cosine between two classes, which puts the logits on `lda`'s scale.
    gap = directions.var(0, ddof=1).sum() + 1e-12
    sharpness = np.float32(discriminant.one_shot_sharpness(np.float32(task.way)) / gap)
    fitted: Any = {"weights": sharpness * (directions - directions.mean(0)).T}

    def left_out(queries: np.ndarray, without: np.ndarray) -> np.ndarray:
        own = labels[without]
        logits, moved = np.array(score(fitted, queries)), _unit(sums[own] - support[without])
        change = (_unit(queries) * (moved - directions[own])).sum(1)
        logits[np.arange(len(own)), own] += sharpness * change
        return logits

    return fitted, left_out


def score(fitted: Fitted, queries: Any) -> Float[Array, "query way"]:
    """Class logits."""
    return _unit(queries) @ fitted["weights"]


def _fit(key: object, task: Task) -> Fitted:
    return fit_and_leave_out(task)[0]


def _unit(rows: Any) -> Any:
    xp = arrays.namespace(rows)
    rows = rows / xp.maximum(xp.abs(rows).max(1, keepdims=True), 1e-37)
    return rows / xp.sqrt(xp.square(rows).sum(1, keepdims=True) + 1e-12)


METHOD = Method("angle", _fit, score, in_numpy=True, leave_out=fit_and_leave_out)
