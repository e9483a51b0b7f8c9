"""The preprocessing that the methods for unlabelled examples share."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from protodiff_jax.episodes import Task, make_task
from protodiff_jax.methods.base import Fitted
from protodiff_jax.prototypes import IMPOSSIBLE, cosine_logits, unit


def centre_task(task: Task, centring: float) -> tuple[Task, Fitted]:
    """Scales features to length 1, subtracts `centring` times the task's mean, and scales again.

    Returns the new task, whose padding is zero, and what `centred` needs to treat queries alike.
    """
    mask = jnp.concatenate([task.support_mask, task.unlabelled_mask])
    features = jnp.where(mask[:, None], jnp.concatenate([task.support, task.unlabelled]), 0)
    largest = jnp.abs(features).max()
    magnitude = jnp.where(largest > 0, largest, 1)
    centre = centring * unit(features / magnitude).sum(0) / mask.sum()
    fitted = {"magnitude": magnitude, "centre": centre, "present": memberships(task).any(0)}
    features = centred(fitted, features) * mask[:, None]
    support, unlabelled = jnp.split(features, [len(task.support)])
    masks = {"support_mask": task.support_mask, "unlabelled_mask": task.unlabelled_mask}
    return make_task(
        support, task.support_labels, task.way, unlabelled, shot=task.shot, **masks
    ), fitted


def centred(fitted: Fitted, features: Float[Array, "row dim"]) -> Float[Array, "row dim"]:
    """Features as `centre_task` would have made them."""
    return unit(_shifted(fitted, features))


def _shifted(fitted: Fitted, features: Float[Array, "row dim"]) -> Float[Array, "row dim"]:
    return unit(features / fitted["magnitude"]) - fitted["centre"]


def memberships(task: Task) -> Float[Array, "support way"]:
    """The support's labels, one-hot, with zeros for padding."""
    return jax.nn.one_hot(task.support_labels, task.way) * task.support_mask[:, None]


def among_present(fitted: Fitted, logits: Float[Array, "row way"]) -> Float[Array, "row way"]:
    """Rules out the classes that have no labelled example."""
    return jnp.where(fitted["present"], logits, IMPOSSIBLE)


def score_cosine(fitted: Fitted, queries: Float[Array, "query dim"]) -> Float[Array, "query way"]:
    """Logits from the fitted `prototypes` and `temperature`."""
    logits = cosine_logits(_shifted(fitted, queries), fitted["prototypes"], fitted["temperature"])
    return among_present(fitted, logits)


def thin_pool(task: Task, ranks: Float[Array, " unlabelled"], most: int) -> Task:
    """Sorts the pool by `ranks`, with padding last, and keeps at most `most`, evenly spaced."""
    order = jnp.argsort(jnp.where(task.unlabelled_mask, ranks, jnp.inf))
    if len(order) > most:
        stride = jnp.maximum(task.unlabelled_mask.sum() / most, 1)
        order = order[((jnp.arange(most) + 0.5) * stride).astype(int)]
    return task._replace(
        unlabelled=task.unlabelled[order], unlabelled_mask=task.unlabelled_mask[order]
    )
