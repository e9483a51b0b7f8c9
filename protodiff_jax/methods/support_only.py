"""Methods that learn from the labelled examples alone.

Each gives the same logits whatever the features' scale, and takes every class to be equally likely
however many examples it has. A class with none gets the logit `IMPOSSIBLE`.
"""

import functools

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PRNGKeyArray

from protodiff_jax.episodes import Task
from protodiff_jax.methods import discriminant
from protodiff_jax.methods.base import Fitted, Method
from protodiff_jax.methods.standardising import class_counts, standardise, standardised
from protodiff_jax.prototypes import (
    IMPOSSIBLE,
    class_means,
    cosine_logits,
    euclidean_logits,
    unit,
)
from protodiff_jax.runtime.lapack import one_at_a_time

BASELINE = "cosine"

# Logits for each unit of cosine, or of squared distance between standardised features.
COSINE_SHARPNESS = 10.0
DISTANCE_SHARPNESS = 5.0
# scikit-learn's C, for standardised features.
INVERSE_PENALTY = 30.0

Queries = Float[Array, "query dim"]
Logits = Float[Array, "query way"]


def _fit_means(key: PRNGKeyArray, task: Task, *, centre: bool, normalise: bool = False) -> Fitted:
    support, fitted = standardise(task, centre=centre)
    support = unit(support) if normalise else support
    means = class_means(support, task.support_labels, task.way, task.support_mask)
    return fitted | {"means": means, "counts": class_counts(task)}


def _score_cosine(fitted: Fitted, queries: Queries) -> Logits:
    logits = cosine_logits(standardised(fitted, queries), fitted["means"], COSINE_SHARPNESS)
    return jnp.where(fitted["counts"] > 0, logits, IMPOSSIBLE)


def _score_euclidean(fitted: Fitted, queries: Queries) -> Logits:
    logits = DISTANCE_SHARPNESS * euclidean_logits(standardised(fitted, queries), fitted["means"])
    return jnp.where(fitted["counts"] > 0, logits, IMPOSSIBLE)


def _fit_neighbours(key: PRNGKeyArray, task: Task) -> Fitted:
    support, fitted = standardise(task)
    labels = jnp.where(task.support_mask, task.support_labels, task.way)
    return fitted | {"support": support, "labels": labels, "counts": class_counts(task)}


def _score_neighbours(fitted: Fitted, queries: Queries) -> Logits:
    """log mean exp(−distance²) over each class's examples (Laenen and Bertinetto, 2021)."""
    labels, counts = fitted["labels"], fitted["counts"]
    near = DISTANCE_SHARPNESS * euclidean_logits(fitted["support"], standardised(fitted, queries))
    nearest = jax.ops.segment_max(near, labels, len(counts) + 1)
    sums = jax.ops.segment_sum(jnp.exp(near - nearest[labels]), labels, len(counts))
    return jnp.where(counts > 0, nearest[:-1].T + jnp.log(sums.T / counts), IMPOSSIBLE)


@one_at_a_time
def _span(rows: Float[Array, "row dim"]) -> Float[Array, "dim axis"]:
    return jnp.linalg.qr(rows.T)[0]


def _fit_logistic(key: PRNGKeyArray, task: Task) -> Fitted:
    """Multinomial, with an L2 penalty and balanced class weights, solved by L-BFGS."""
    support, fitted = standardise(task)
    counts = class_counts(task)
    labels = jnp.where(task.support_mask, task.support_labels, 0)
    shares = jnp.where(task.support_mask, 1 / counts[labels], 0) / (counts > 0).sum()
    # The solution lies in the span of the support, which is usually far smaller than the space.
    basis = _span(support)
    inputs = support @ basis

    def loss(line: tuple[Array, Array]) -> Array:
        logits = jnp.where(counts > 0, inputs @ line[0] + line[1], IMPOSSIBLE)
        errors = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        penalty = jnp.square(line[0]).sum() / (2 * INVERSE_PENALTY * counts.sum())
        return jnp.where(task.support_mask, shares * errors, 0).sum() + penalty

    solver = optax.lbfgs(memory_size=5, linesearch=optax.scale_by_backtracking_linesearch(10))

    def step(carry: tuple, _: None) -> tuple[tuple, None]:
        line, state, best, lowest = carry
        value, grad = jax.value_and_grad(loss)(line)
        # Once it has converged, L-BFGS's curvature is rounding noise and can throw it far off.
        best, lowest = optax.tree.where(value < lowest, (line, value), (best, lowest))
        update, state = solver.update(grad, state, line, value=value, grad=grad, value_fn=loss)
        return (optax.apply_updates(line, update), state, best, lowest), None

    start = (jnp.zeros((basis.shape[1], task.way)), jnp.zeros(task.way))
    carry = start, solver.init(start), start, jnp.inf
    (_, _, (weights, biases), _), _ = jax.lax.scan(step, carry, length=31)
    return fitted | {"weights": basis @ weights, "biases": biases, "counts": counts}


def _score_linear(fitted: Fitted, queries: Queries) -> Logits:
    logits = standardised(fitted, queries) @ fitted["weights"] + fitted["biases"]
    return jnp.where(fitted["counts"] > 0, logits, IMPOSSIBLE)


METHODS: tuple[Method, ...] = (
    Method(BASELINE, functools.partial(_fit_means, centre=False), _score_cosine),
    Method(
        "nearest_mean",
        functools.partial(_fit_means, centre=True),
        _score_euclidean,
        baseline=BASELINE,
    ),
    Method(
        "centred_cosine",
        functools.partial(_fit_means, centre=True, normalise=True),
        _score_cosine,
        baseline=BASELINE,
    ),
    Method("soft_neighbours", _fit_neighbours, _score_neighbours, baseline=BASELINE),
    Method("logistic_regression", _fit_logistic, _score_linear, baseline=BASELINE),
    Method(
        "lda",
        discriminant.fit,
        discriminant.score,
        baseline=BASELINE,
        in_numpy=True,
        leave_out=discriminant.fit_and_leave_out,
    ),
)
