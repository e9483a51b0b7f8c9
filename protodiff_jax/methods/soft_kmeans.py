"""Soft k-means from the class means (Ren et al., 2018), with cosine similarity."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from protodiff_jax.episodes import Task
from protodiff_jax.methods.base import Fitted
from protodiff_jax.methods.task_centring import among_present, centre_task, memberships
from protodiff_jax.methods.task_centring import score_cosine as score
from protodiff_jax.prototypes import cosine_logits

__all__ = ["Settings", "fit", "score"]


class Settings(NamedTuple):
    """`weight` is what an unlabelled example counts for, where a labelled one counts 1."""

    centring: float = 1.0
    temperature: float = 7.0
    steps: int = 3
    weight: float = 0.3


def fit(settings: Settings, key: PRNGKeyArray, task: Task) -> Fitted:
    """Alternates soft assignment of the unlabelled examples with weighted means."""
    task, fitted = centre_task(task, settings.centring)
    labelled_sums = memberships(task).T @ task.support

    def step(_: int, sums: Array) -> Array:
        logits = among_present(fitted, cosine_logits(task.unlabelled, sums, settings.temperature))
        return labelled_sums + settings.weight * jax.nn.softmax(logits).T @ task.unlabelled

    sums = jax.lax.fori_loop(0, settings.steps, step, labelled_sums)
    return fitted | {"prototypes": sums, "temperature": jnp.asarray(settings.temperature)}
