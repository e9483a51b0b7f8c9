"""Lets one piece of code run in JAX or in NumPy, whichever its arrays belong to.

JAX trains, and scores thousands of episodes of one shape. A user's single task is done in NumPy
long before JAX would have compiled it. Here are the operations that the two spell differently.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
import scipy.sparse
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float, Int

from protodiff_jax.episodes import Task
from protodiff_jax.runtime.lapack import one_at_a_time

# Methods that run in NumPy draw nothing at random.
NO_KEY: Any = None


def numpy_task(support: Any, labels: Any, way: int, unlabelled: Any) -> Task:
    """A task of NumPy arrays, with no padding."""
    masks: Any = np.ones(len(support), bool), np.ones(len(unlabelled), bool)
    return Task(support, labels, masks[0], unlabelled, masks[1], way, len(support))


def namespace(array: Any) -> Any:
    """`numpy` or `jax.numpy`."""
    return jnp if isinstance(array, jax.Array) else np


def count(mask: Array, axis: int | None = None) -> Array:
    """A sum in float32. NumPy's own is an int64, which would turn its products into float64."""
    return mask.sum(axis, dtype=np.float32)


def constant(array: Array) -> Array:
    """The same values, through which no gradient passes."""
    return array if namespace(array) is np else jax.lax.stop_gradient(array)


def softmax(logits: Array, axis: int) -> Array:
    """It gives no share below e⁻⁴⁰, since subnormal numbers make a CPU many times slower."""
    xp = namespace(logits)
    shares = xp.exp(xp.maximum(logits - constant(logits.max(axis, keepdims=True)), -40))
    return shares / shares.sum(axis, keepdims=True)


def repeat(step: Callable[[Any, Array], Any], carry: Any, inputs: Array) -> Any:
    """`carry = step(carry, row)` for each row of `inputs`."""
    if namespace(inputs) is jnp:
        return jax.lax.scan(lambda carry, row: (step(carry, row), None), carry, inputs)[0]
    for row in inputs:
        carry = step(carry, row)
    return carry


def in_turn(function: Callable[[Array], tuple], blocks: Array) -> tuple:
    """The stacked results of a function on each block."""
    if namespace(blocks) is jnp:
        return jax.lax.map(function, blocks)
    return tuple(map(np.stack, zip(*map(function, blocks), strict=True)))


def top_k(rows: Any, k: int) -> tuple[Any, Any]:
    """Each row's `k` greatest values, in falling order, and their places."""
    if namespace(rows) is jnp:
        return jax.lax.top_k(rows, k)
    places = np.argpartition(rows, -k, axis=1)[:, -k:]
    order = np.argsort(-np.take_along_axis(rows, places, 1), axis=1, kind="stable")
    places = np.take_along_axis(places, order, 1).astype(np.int32)
    return np.take_along_axis(rows, places, 1), places


def segment_sum(rows: Any, segments: Int[Array | np.ndarray, " row"], total: int) -> Any:
    """The sum of the rows in each of `total` segments."""
    if namespace(rows) is jnp:
        return jax.ops.segment_sum(rows, segments, total)
    entries = np.ones(len(rows), rows.dtype), (segments, np.arange(len(rows)))
    return scipy.sparse.csr_array(entries, (total, len(rows))) @ rows


def weighted_sum(values: Array, weights: Array, axis: int) -> Any:
    """`(values * weights).sum(axis)`, without holding the product."""
    if namespace(values) is jnp:
        return (values * weights).sum(axis)
    axes = list(range(values.ndim))
    return np.einsum(values, axes, weights, axes, axes[:axis] + axes[axis + 1 :])


def gather_sum(
    weights: Float[Array, "head term row"],
    places: Int[Array, "term row"],
    values: Float[Array, "source width"],
) -> Float[Array, "head row width"]:
    """Σ weights · values[places], over the terms."""
    if namespace(weights) is jnp:
        return (weights[..., None] * values[places]).sum(1)
    heads, terms, rows = weights.shape
    starts = np.arange(heads * rows + 1) * terms
    entries = weights.swapaxes(1, 2).ravel(), np.tile(places.T.ravel(), heads), starts
    matrix = scipy.sparse.csr_array(entries, (heads * rows, len(values)))
    return (matrix @ values).reshape(heads, rows, -1)


def eigh(matrix: Float[Array, "size size"]) -> Any:
    """A symmetric matrix's eigenvalues, rising, and its eigenvectors as columns."""
    if namespace(matrix) is jnp:
        return one_at_a_time(lambda matrix: tuple(jnp.linalg.eigh(matrix)))(matrix)  # type: ignore[arg-type, return-value]
    return scipy.linalg.eigh(matrix, driver="evd", check_finite=False)


def divide_by_root(matrix: Float[Array, "size size"], rows: Float[Array, "size dim"]) -> Array:
    """L⁻¹ `rows`, where L Lᵀ = `matrix`."""
    if namespace(matrix) is jnp:
        return _divide_by_root(matrix, rows)
    factor = scipy.linalg.cholesky(matrix, lower=True, check_finite=False)
    return scipy.linalg.solve_triangular(factor, rows, lower=True, check_finite=False)


@one_at_a_time
def _divide_by_root(matrix: Array, rows: Array) -> Array:
    return solve_triangular(jnp.linalg.cholesky(matrix), rows, lower=True)


def gram(rows: Float[Array, "row dim"]) -> Float[Array, "row row"]:
    """Inner products at full precision, which a factorisation needs on any device."""
    with jax.default_matmul_precision("highest"):
        return rows @ rows.T
