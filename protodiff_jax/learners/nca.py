"""Soft nearest neighbours (Goldberger et al., 2004)."""

from typing import ClassVar

import jax

from protodiff_jax.episodes import Task
from protodiff_jax.learners.base import Learner, Logits, Queries
from protodiff_jax.prototypes import Prototypes, by_class, slot_distances


class NCA(Learner):
    """Every support example is a prototype, and a class's probability is the sum over its own."""

    fixed_slots: ClassVar[bool] = False

    def prototypes(self, task: Task, train: bool = False) -> Prototypes:
        return by_class(task.support, task.support_labels, task.support_mask, task.way, task.shot)

    def logits(self, prototypes: Prototypes, queries: Queries) -> Logits:
        return jax.nn.logsumexp(-slot_distances(queries, prototypes), axis=-1)
