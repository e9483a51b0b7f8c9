"""One user's task, of any size: fit a method, calibrate it, and give probabilities.

Arrays are padded to a few sizes, so that a loop over many tasks compiles only at its start.
"""

import functools
import logging
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array
from scipy.special import softmax

from protodiff_jax.episodes import Task, make_task
from protodiff_jax.methods import Fitted, Method, calibration

MOST_UNLABELLED = 2048
# A support example is suspect if, held out, another class is this many times as likely as its own.
SUSPECT_ODDS = 5.0
_QUERY_BATCH = 128

logger = logging.getLogger(__name__)


class Examples(NamedTuple):
    """float32 features. `labels` take every value from 0 to their largest."""

    support: np.ndarray
    labels: np.ndarray
    unlabelled: np.ndarray


class Labeller(NamedTuple):
    """A fitted method's arrays, and the temperature that calibrates its logits."""

    fitted: Fitted
    temperature: float


class Review(NamedTuple):
    """How the support fares when held out. `examples` lists those whose class has another."""

    examples: np.ndarray
    probabilities: np.ndarray
    accuracy: float
    suspects: np.ndarray
    one_at_a_time: bool


def spread_evenly(count: int) -> np.ndarray:
    """Which of `count` unlabelled examples are used: all, or `MOST_UNLABELLED` at even steps."""
    if count > MOST_UNLABELLED:
        logger.warning("Using %d of the %d unlabelled examples.", MOST_UNLABELLED, count)
    used = min(count, MOST_UNLABELLED)
    return np.arange(used) * count // max(used, 1)


def fit(method: Method, examples: Examples) -> Labeller:
    """Fits `method`, and its temperature on the held-out support.

    A method that has unlabelled examples keeps its own temperature: they change its logits, and
    refitting with them for each held-out example would cost too much.
    """
    fitted = _fit(method, _padded(examples))
    if len(examples.unlabelled):
        return Labeller(fitted, 1.0)
    held, logits = _held_out(method, examples)
    return Labeller(fitted, calibration.fit_temperature(logits, examples.labels[held]))


def probabilities(method: Method, labeller: Labeller, queries: np.ndarray) -> np.ndarray:
    """`[query, way]`. Batches have one shape, so a query's answer is the same in any company."""
    parts = []
    for start in range(0, len(queries), _QUERY_BATCH):
        batch = queries[start : start + _QUERY_BATCH]
        logits = _score(method, labeller.fitted, _pad(batch, _QUERY_BATCH))
        parts.append(np.asarray(logits, float)[: len(batch)])
    return softmax(np.concatenate(parts) / labeller.temperature, axis=1)


def review(method: Method, examples: Examples) -> Review | None:
    """Classifies each support example from the others, without the unlabelled examples.

    Returns None if every class has one example.
    """
    held, logits = _held_out(method, examples._replace(unlabelled=examples.unlabelled[:0]))
    if not len(held):
        return None
    labels = examples.labels[held]
    logits = logits / calibration.fit_temperature(logits, labels)
    log_odds = logits.max(axis=1) - logits[np.arange(len(held)), labels]
    worst_first = np.argsort(-log_odds, kind="stable")
    return Review(
        held,
        softmax(logits, axis=1),
        float(100 * (logits.argmax(axis=1) == labels).mean()),
        worst_first[log_odds[worst_first] >= np.log(SUSPECT_ODDS)],
        len(examples.labels) <= calibration.LEAVE_ONE_OUT_LIMIT,
    )


def _held_out(method: Method, examples: Examples) -> tuple[np.ndarray, np.ndarray]:
    folds = calibration.assign_folds(examples.support, examples.labels)
    held = np.flatnonzero(folds >= 0)
    if not len(held):
        return held, np.zeros((0, examples.labels.max() + 1))
    task = _padded(examples)
    padded_folds = _pad(folds.astype(np.int32) + 1, len(task.support)) - 1
    return held, np.asarray(_hold_out(method, task, padded_folds))[held]


def _padded(examples: Examples) -> Task:
    support, labels, unlabelled = examples
    rows, unlabelled_rows = _bucket(len(support)), _bucket(len(unlabelled))
    counts = np.bincount(labels)
    return make_task(
        _pad(support, rows),
        _pad(labels.astype(np.int32), rows),
        len(counts),
        _pad(unlabelled, unlabelled_rows),
        shot=_bucket(int(counts.max())),
        support_mask=np.arange(rows) < len(support),
        unlabelled_mask=np.arange(unlabelled_rows) < len(unlabelled),
    )


def _bucket(count: int) -> int:
    """The next of 8, 16, 24, 32, 48, 64, 96, 128, 192 and so on.

    >>> [_bucket(count) for count in (0, 8, 9, 25, 33, 75, 1000)]
    [8, 8, 16, 32, 48, 96, 1024]
    """
    step = max(8, 2 ** count.bit_length() // 4)
    return max(-(-count // step), 1) * step


def _pad(rows: np.ndarray, count: int) -> np.ndarray:
    return np.concatenate([rows, np.zeros((count - len(rows), *rows.shape[1:]), rows.dtype)])


@functools.partial(jax.jit, static_argnums=0)
def _fit(method: Method, task: Task) -> Fitted:
    with jax.default_matmul_precision("highest"):
        return method.fit(jax.random.key(0), task)


@functools.partial(jax.jit, static_argnums=0)
def _score(method: Method, fitted: Fitted, queries: Array) -> Array:
    with jax.default_matmul_precision("highest"):
        return method.score(fitted, queries)


@functools.partial(jax.jit, static_argnums=0)
def _hold_out(method: Method, task: Task, folds: Array) -> Array:
    with jax.default_matmul_precision("highest"):
        return calibration.held_out_logits(method, jax.random.key(0), task, folds)
