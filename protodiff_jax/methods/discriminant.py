"""Linear discriminant analysis for a few examples in many dimensions."""

import jax.numpy as jnp
from jax.scipy.linalg import cho_factor, cho_solve
from jaxtyping import Array, Float, PRNGKeyArray

from protodiff_jax.episodes import Task
from protodiff_jax.methods.base import Fitted
from protodiff_jax.methods.standardising import class_counts, standardise
from protodiff_jax.prototypes import class_means

RIDGE = 0.5
SHARPNESS = 5.0


def fit(key: PRNGKeyArray, task: Task, ridge: float = RIDGE) -> Fitted:
    """Nearest class mean, in the metric A⁻¹ of A = within-class scatter + ridge · I.

    Directions in which examples of one class differ count for less. With one example a class there
    is no scatter, and the metric is Euclidean; with many, the ridge fades.

    A mean of n examples lies further from a query than the true mean does, by noise / n in squared
    distance. That is taken off, or large classes would win most queries.
    """
    support, fitted = standardise(task)
    labels, mask, counts = task.support_labels, task.support_mask, class_counts(task)
    means = class_means(support, labels, task.way, mask)
    residuals = jnp.where(mask[:, None], support - means[labels], 0)
    weights, leverages = _solve(residuals, means.T, ridge)

    # Each residual's squared length in the metric that the others give (Sherman–Morrison).
    sizes = jnp.where(mask, counts[labels], 1)
    leverages = leverages * sizes / jnp.maximum(sizes - 1, 1)
    noise = (leverages / jnp.maximum(1 - leverages, 1e-3)).sum() / jnp.maximum((sizes > 1).sum(), 1)

    lengths = (means.T * weights).sum(0)
    biases = -0.5 * (lengths - noise / jnp.maximum(counts, 1))
    spread = lengths.sum() / (counts > 0).sum()
    sharpness = SHARPNESS / jnp.maximum(spread + noise, 1e-12)
    return fitted | {"weights": sharpness * weights, "biases": sharpness * biases, "counts": counts}


def _solve(
    rows: Float[Array, "row dim"], targets: Float[Array, "dim way"], ridge: float
) -> tuple[Float[Array, "dim way"], Float[Array, " row"]]:
    """A⁻¹ targets, and rowᵀ A⁻¹ row for each row, where A = rowsᵀ rows + ridge · I."""
    count, dim = rows.shape
    if count >= dim:
        inverse = _inverse(rows.T, ridge)
        return inverse @ targets, (rows @ inverse * rows).sum(1)
    inverse = _inverse(rows, ridge)  # Woodbury's identity needs only this smaller one.
    return (targets - rows.T @ (inverse @ (rows @ targets))) / ridge, 1 - ridge * inverse.diagonal()


def _inverse(rows: Float[Array, "row dim"], ridge: float) -> Float[Array, "row row"]:
    identity = jnp.eye(len(rows))
    gram = jnp.matmul(rows, rows.T, precision="highest")
    return cho_solve(cho_factor(gram + ridge * identity), identity)
