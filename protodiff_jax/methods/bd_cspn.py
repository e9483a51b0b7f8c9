"""BD-CSPN: prototypes rectified by pseudo-labels (Liu, Song and Qin, 2020)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from protodiff_jax.episodes import Task
from protodiff_jax.methods.base import Fitted
from protodiff_jax.methods.task_centring import among_present, centre_task, memberships
from protodiff_jax.methods.task_centring import score_cosine as score
from protodiff_jax.prototypes import cosine_logits

__all__ = ["Settings", "fit", "score"]


class Settings(NamedTuple):
    """`shift` moves the unlabelled examples' mean towards the support's; 1 is all the way."""

    centring: float = 1.0
    sharpness: float = 1.0
    shift: float = 0.0


def fit(settings: Settings, key: PRNGKeyArray, task: Task) -> Fitted:
    """Each example joins its nearest class, with weight exp(sharpness · cosine)."""
    task, fitted = centre_task(task, settings.centring)
    labels, mask = memberships(task), task.unlabelled_mask[:, None]
    gap = task.support.sum(0) / labels.sum() - task.unlabelled.sum(0) / jnp.maximum(mask.sum(), 1)
    examples = jnp.concatenate([task.support, task.unlabelled + settings.shift * gap])
    cosines = cosine_logits(examples, labels.T @ task.support, 1.0)
    nearest = among_present(fitted, cosines[len(labels) :]).argmax(-1)
    members = jnp.concatenate([labels, jax.nn.one_hot(nearest, task.way) * mask])
    weights = members * jnp.exp(settings.sharpness * cosines)
    return fitted | {"prototypes": weights.T @ examples, "temperature": jnp.asarray(10.0)}
