"""SetFeat's matching of sets of vectors (Afrasiyabi, Larochelle, Lalonde and Gagné, 2022)."""

import jax.numpy as jnp

from protodiff_jax.episodes import Task
from protodiff_jax.learners.base import Logits, Queries
from protodiff_jax.learners.means import MetaBaseline
from protodiff_jax.prototypes import Prototypes, greatest, unit


class SetFeat(MetaBaseline):
    """Each of a query's vectors takes its best cosine to a prototype's vectors.

    The logit is their mean times a learnt temperature: the published sum, at another scale.

    Attributes:
      slots: how many vectors the encoder lays end to end. With one, this is Meta-Baseline.
    """

    slots: int

    def prototypes(self, task: Task, train: bool = False) -> Prototypes:
        vectors = super().prototypes(task).vectors.reshape(task.way, self.slots, -1)
        return Prototypes(vectors, jnp.ones(vectors.shape[:2], bool))

    def logits(self, prototypes: Prototypes, queries: Queries) -> Logits:
        sets = unit(queries.reshape(len(queries), self.slots, -1))
        cosines = jnp.einsum("qad,wbd->qwab", sets, unit(prototypes.vectors))
        return self.scale * greatest(cosines).mean(-1)
