"""The one interface through which evaluation and the classifier use any method."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import jax
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from protodiff_jax.episodes import Task, make_task
from protodiff_jax.methods.arrays import NO_KEY

Fitted = dict[str, Array]
# From queries, and for each the number of a support example, to logits without that example.
LeftOut = Callable[[np.ndarray, np.ndarray], np.ndarray]
_QUERY_BATCH = 128


@dataclass(frozen=True, eq=False)
class Method:
    """Two pure functions that run under `jit` and `vmap`.

    `fit` sees no queries and `score` treats each query alone, so queries can inform each other
    only by being the task's unlabelled examples.

    Attributes:
      name: of this algorithm and no other. Tables show it.
      fit: from a key and a task to the arrays that `score` needs.
      score: from those arrays and queries to class logits.
      unlabelled: whether `fit` reads the task's unlabelled examples.
      baseline: the method that this one's gain is measured from, when both are evaluated.
      notices: from the fitted arrays to sentences that the user should read.
      in_numpy: whether both functions also run on NumPy arrays, with no compilation and no key.
      skips_empty_classes: whether a class with no example leaves the others' logits as they are.
      leave_out: from a task of NumPy arrays to its fit and a `LeftOut`, if that needs no more fits.
    """

    name: str
    fit: Callable[[PRNGKeyArray, Task], Fitted]
    score: Callable[[Fitted, Float[Array, "query dim"]], Float[Array, "query way"]]
    unlabelled: Literal["ignored", "optional", "required"] = "ignored"
    baseline: str | None = None
    notices: Callable[[Fitted], list[str]] = lambda fitted: []
    in_numpy: bool = False
    skips_empty_classes: bool = False
    leave_out: Callable[[Task], tuple[Fitted, LeftOut]] | None = None

    @property
    def reads_unlabelled(self) -> bool:
        """Whether unlabelled examples can change its answers."""
        return self.unlabelled != "ignored"

    def fit_one(self, task: Task) -> Fitted:
        """`fit` on one task of NumPy arrays, of any size.

        For JAX they are padded to a few sizes, so that a loop over tasks compiles only at first.
        """
        if not self.in_numpy:
            return _compiled_fit(self, _padded(task, self.unlabelled == "required"))
        with np.errstate(all="ignore"):  # As in JAX, a `where` may compute what it does not choose.
            return self.fit(NO_KEY, task)

    def logits(self, fitted: Fitted, queries: np.ndarray) -> np.ndarray:
        """`score` in batches of one shape, so that a query's answer is the same in any company."""
        score = self.score if self.in_numpy else functools.partial(_compiled_score, self)
        batches = []
        for start in range(0, max(len(queries), 1), _QUERY_BATCH):
            with np.errstate(all="ignore"):
                logits = score(fitted, _pad(queries[start : start + _QUERY_BATCH], _QUERY_BATCH))
            batches.append(np.asarray(logits, float))
        return np.concatenate(batches)[: len(queries)]


def _padded(task: Task, needs_pool: bool) -> Task:
    rows = _bucket(len(task.support))
    pool_rows = _bucket(len(task.unlabelled)) if len(task.unlabelled) or needs_pool else 0
    return make_task(
        _pad(task.support, rows),
        _pad(task.support_labels, rows),
        task.way,
        _pad(task.unlabelled, pool_rows),
        shot=_bucket(int(np.bincount(task.support_labels).max())),
        support_mask=_pad(task.support_mask, rows),
        unlabelled_mask=_pad(task.unlabelled_mask, pool_rows),
    )


def _bucket(count: int) -> int:
    """The next of 8, 16, 24, 32, 48, 64, 96, 128, 192 and so on.

    >>> [_bucket(count) for count in (0, 8, 9, 25, 33, 75, 1000)]
    [8, 8, 16, 32, 48, 96, 1024]
    """
    step = max(8, 2 ** count.bit_length() // 4)
    return max(math.ceil(count / step), 1) * step


def _pad(rows: Any, count: int) -> Any:
    if len(rows) == count:
        return rows
    return np.concatenate([rows, np.zeros((count - len(rows), *rows.shape[1:]), rows.dtype)])


@functools.partial(jax.jit, static_argnums=0)
def _compiled_fit(method: Method, task: Task) -> Fitted:
    with jax.default_matmul_precision("highest"):
        return method.fit(jax.random.key(0), task)


@functools.partial(jax.jit, static_argnums=0)
def _compiled_score(method: Method, fitted: Fitted, queries: Array) -> Array:
    with jax.default_matmul_precision("highest"):
        return method.score(fitted, queries)
