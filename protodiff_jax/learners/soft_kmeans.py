"""Prototypes refined by one step of soft k-means on unlabelled examples (Ren et al., 2018)."""

from typing import ClassVar, Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from protodiff_jax.episodes import Task
from protodiff_jax.learners.means import ProtoNet, log_parameter
from protodiff_jax.prototypes import Prototypes, euclidean_logits


class SoftKMeans(ProtoNet):
    """Shares every unlabelled example among the classes."""

    fixed_slots: ClassVar[bool] = False
    unlabelled: ClassVar[Literal["ignored", "optional"]] = "optional"

    def prototypes(self, task: Task, train: bool = False) -> Prototypes:
        logits = euclidean_logits(task.unlabelled, super().prototypes(task).vectors[:, 0])
        labelled = jax.nn.one_hot(task.support_labels, task.way) * task.support_mask[:, None]
        shared = self.shares(task, logits) * task.unlabelled_mask[:, None]
        weights = jnp.concatenate([labelled, shared])
        sums = weights.T @ jnp.concatenate([task.support, task.unlabelled])
        return Prototypes.single(sums / jnp.maximum(weights.sum(0), 1)[:, None])

    def shares(self, task: Task, logits: Float[Array, "unlabelled way"]) -> Array:
        """How much of each unlabelled example goes to each class."""
        return jax.nn.softmax(logits)


class SoftKMeansWithDistractor(SoftKMeans):
    """Adds a cluster at the origin, with a learnt radius, to soak up distractors."""

    def setup(self) -> None:
        self.radius = log_parameter(self, "radius", 2.0)

    def shares(self, task: Task, logits: Float[Array, "unlabelled way"]) -> Array:
        lengths = jnp.square(task.unlabelled).sum(-1, keepdims=True)
        distractor = -lengths / self.radius**2 - jnp.log(self.radius)
        return jax.nn.softmax(jnp.concatenate([logits, distractor], axis=1))[:, :-1]
