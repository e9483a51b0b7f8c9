"""The optimizer Muon, which moves a kernel about equally far in every direction of its momentum.

Optax keeps the momentum. Its way of evening out the directions multiplies the whole kernel ten
times, which is a third of a ResNet-12's step on a CPU. `_evened` multiplies it twice.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

# Each round takes a singular value s to s (a + b s² + c s⁴). These are Muon's published a, b and c.
_POLYNOMIAL = 3.4445, -4.775, 2.0315
_ROUNDS = 5


def muon(weight_decay: float) -> optax.GradientTransformation:
    """Muon's direction for kernels, with decoupled decay, and a quarter of Adam's for the rest."""
    momentum = optax.contrib.muon(
        learning_rate=-1.0,
        adam_learning_rate=-0.25,
        ns_steps=0,
        muon_weight_dimension_numbers=lambda params: jax.tree.map_with_path(_axes, params),
    )

    def finish(path: Any, direction: Array, weights: Array) -> Array:
        if _axes(path, weights) is None:
            return direction
        matrix = direction.reshape(-1, direction.shape[-1])
        inputs, outputs = matrix.shape
        if inputs < outputs:
            matrix = _evened(matrix.T).T * math.sqrt(outputs / inputs)
        else:
            matrix = _evened(matrix)
        return matrix.reshape(weights.shape) + weight_decay * weights

    def update(gradients: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        directions, state = momentum.update(gradients, state, params)
        return jax.tree.map_with_path(finish, directions, params), state

    return optax.GradientTransformation(momentum.init, update)


def _axes(path: Any, leaf: Array) -> optax.contrib.MuonDimensionNumbers | None:
    """A kernel's axes of inputs and of outputs; None for any other weights."""
    if not path[-1].key.startswith("kernel"):
        return None
    return optax.contrib.MuonDimensionNumbers(tuple(range(leaf.ndim - 1)), leaf.ndim - 1)


def _evened(matrix: Float[Array, "long short"]) -> Float[Array, "long short"]:
    """The matrix with its singular values brought near 1.

    A round multiplies the matrix by a polynomial of its small Gram matrix, so the rounds need only
    that. They magnify its rounding errors 100,000 times, which calls for all of float32's digits.
    """
    a, b, c = _POLYNOMIAL
    matrix /= jnp.linalg.norm(matrix) + 1e-8
    with jax.default_matmul_precision("highest"):
        gram = matrix.T @ matrix
        identity = jnp.eye(len(gram))
        factors = []
        for _ in range(_ROUNDS):
            factor = a * identity + b * gram + c * (gram @ gram)
            gram = factor @ gram @ factor
            factors.append(factor)
        return matrix @ jnp.linalg.multi_dot(factors)
