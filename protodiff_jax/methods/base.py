"""The one interface through which evaluation and the classifier use any method."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from jaxtyping import Array, Float, PRNGKeyArray

from protodiff_jax.episodes import Task

Fitted = dict[str, Array]


@dataclass(frozen=True, eq=False)
class Method:
    """Two pure functions that run under `jit` and `vmap`.

    `fit` sees no queries and `score` treats each query alone, so queries can inform each other
    only by being the task's unlabelled examples.

    Attributes:
      name: as in `--method` and `results.json`.
      fit: from a key and a task to the arrays that `score` needs.
      score: from those arrays and queries to class logits.
      unlabelled: whether `fit` reads the task's unlabelled examples.
      baseline: the method that this one's gain is measured from, when both are evaluated.
    """

    name: str
    fit: Callable[[PRNGKeyArray, Task], Fitted]
    score: Callable[[Fitted, Float[Array, "query dim"]], Float[Array, "query way"]]
    unlabelled: Literal["ignored", "optional", "required"] = "ignored"
    baseline: str | None = None
