"""PT-MAP: a power transform, then k-means by optimal transport (Hu, Gripon and Pateux, 2021).

It assumes that the unlabelled examples divide evenly among the classes.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from protodiff_jax.episodes import Task
from protodiff_jax.methods.base import Fitted
from protodiff_jax.methods.task_centring import among_present, centre_task, centred, memberships
from protodiff_jax.prototypes import class_means, euclidean_logits


class Settings(NamedTuple):
    """`sharpness` is the paper's λ, `rate` its α and `power` its β."""

    centring: float = 1.0
    power: float = 0.5
    sharpness: float = 2.0
    rate: float = 0.05
    steps: int = 15
    balancing_steps: int = 3


def power_transform(features: Array, power: float | Array) -> Array:
    """Keeps the sign, so that it also serves features that are not rectified."""
    return jnp.sign(features) * jnp.abs(features) ** power


def fit(settings: Settings, key: PRNGKeyArray, task: Task) -> Fitted:
    """Fits the prototypes, and the class offsets that balance the unlabelled examples."""
    task = task._replace(
        support=power_transform(task.support, settings.power),
        unlabelled=power_transform(task.unlabelled, settings.power),
    )
    return fit_transformed(settings, task) | {"power": jnp.asarray(settings.power)}


def fit_transformed(settings: Settings, task: Task) -> Fitted:
    """`fit`, for features that have had the power transform."""
    task, fitted = centre_task(task, settings.centring)
    labels, mask = memberships(task), task.unlabelled_mask[:, None]
    quota = mask.sum() / fitted["present"].sum()

    def transport(prototypes: Array, scales: Array) -> tuple[Array, Array]:
        """Sinkhorn's iteration, carried on from the last step's class scales."""
        logits = settings.sharpness * euclidean_logits(task.unlabelled, prototypes)
        affinities = jax.nn.softmax(among_present(fitted, logits)) + 1e-20 * fitted["present"]

        def plan(scales: Array) -> Array:
            return mask * affinities * scales / (affinities @ scales)[:, None]

        def balance(_: int, scales: Array) -> Array:
            scales = scales * (quota + 1e-9) / (plan(scales).sum(0) + 1e-9)
            scales = jnp.where(fitted["present"], scales, 0)
            return jnp.maximum(scales / scales.max(), 1e-12)

        scales = jax.lax.fori_loop(0, settings.balancing_steps, balance, scales)
        return plan(scales), scales

    def step(_: int, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        plan, scales = transport(*carry)
        sums = labels.T @ task.support + plan.T @ task.unlabelled
        means = sums / jnp.maximum(labels.sum(0) + plan.sum(0), 1)[:, None]
        return carry[0] + settings.rate * (means - carry[0]), scales

    means = class_means(task.support, task.support_labels, task.way, task.support_mask)
    prototypes, scales = jax.lax.fori_loop(0, settings.steps, step, (means, jnp.ones(task.way)))
    return fitted | {
        "prototypes": prototypes,
        "offsets": jnp.log(transport(prototypes, scales)[1]),
        "sharpness": jnp.asarray(settings.sharpness),
    }


def score(fitted: Fitted, queries: Float[Array, "query dim"]) -> Float[Array, "query way"]:
    """For an unlabelled example, the softmax of these logits is its row of the transport plan."""
    return score_transformed(fitted, power_transform(queries, fitted["power"]))


def score_transformed(fitted: Fitted, queries: Array) -> Array:
    """`score`, for queries that have had the power transform."""
    logits = fitted["sharpness"] * euclidean_logits(centred(fitted, queries), fitted["prototypes"])
    return among_present(fitted, logits + fitted["offsets"])
