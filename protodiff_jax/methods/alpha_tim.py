"""α-TIM: information maximisation with Tsallis entropies (Veilleux et al., 2021).

The paper takes 1,000 small steps of Adam. This takes fewer and longer steps of NovoGrad, which
scales the gradient as a whole, and so does not depend on the features' basis.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PRNGKeyArray

from protodiff_jax.episodes import Task
from protodiff_jax.methods.base import Fitted
from protodiff_jax.methods.task_centring import among_present, centre_task, centred, memberships
from protodiff_jax.prototypes import class_means


class Settings(NamedTuple):
    """`alpha` = 1 is Shannon's entropy, and plain TIM; more tolerates more uneven classes."""

    centring: float = 0.6
    temperature: float = 6.0
    alpha: float = 1.0
    rate: float = 0.008
    steps: int = 40
    conditional_weight: float = 1.0


def entropy(log_shares: Float[Array, "... way"], alpha: float) -> Array:
    """(1 − Σ p^α) / (α − 1), whose limit at α = 1 is −Σ p log p."""
    excess = jnp.where(alpha == 1, 1e-6, alpha - 1)
    return -(jnp.exp(log_shares) * jnp.expm1(excess * log_shares)).sum(-1) / excess


def objective(settings: Settings, task: Task, logits: Float[Array, "example way"]) -> Array:
    """The support's cross-entropy, less the α-information between pool and labels."""
    labels = memberships(task)
    support, pool = jnp.split(jnp.maximum(jax.nn.log_softmax(logits), -80), [len(labels)])
    shares = task.unlabelled_mask / jnp.maximum(task.unlabelled_mask.sum(), 1)
    marginal = entropy(jnp.log(shares @ jnp.exp(pool) + 1e-12), settings.alpha)
    conditional = settings.conditional_weight * shares @ entropy(pool, settings.alpha)
    return -(labels * support).sum() / labels.sum() - marginal + conditional


def descend(
    loss: Callable[[Array], Array],
    start: Array,
    optimiser: optax.GradientTransformation,
    steps: int,
) -> Array:
    """`steps` steps of the optimiser from `start`."""

    def step(_: int, carry: tuple) -> tuple:
        point, state = carry
        update, state = optimiser.update(jax.grad(loss)(point), state, point)
        return point + update, state

    return jax.lax.fori_loop(0, steps, step, (start, optimiser.init(start)))[0]


def fit(
    settings: Settings,
    key: PRNGKeyArray,
    task: Task,
    optimiser: Callable[[float], optax.GradientTransformation] = optax.novograd,
) -> Fitted:
    """Moves the prototypes from the class means, down `objective`."""
    task, fitted = centre_task(task, settings.centring)
    fitted["temperature"] = jnp.asarray(settings.temperature)
    examples = jnp.concatenate([task.support, task.unlabelled])

    def loss(prototypes: Array) -> Array:
        return objective(settings, task, _logits(fitted, prototypes, examples))

    means = class_means(task.support, task.support_labels, task.way, task.support_mask)
    return fitted | {"prototypes": descend(loss, means, optimiser(settings.rate), settings.steps)}


def score(fitted: Fitted, queries: Float[Array, "query dim"]) -> Float[Array, "query way"]:
    """−temperature / 2 · ‖query − prototype‖², up to a constant."""
    return _logits(fitted, fitted["prototypes"], centred(fitted, queries))


def _logits(fitted: Fitted, prototypes: Array, rows: Array) -> Array:
    closeness = rows @ prototypes.T - jnp.square(prototypes).sum(-1) / 2
    return among_present(fitted, fitted["temperature"] * closeness)
