"""DP-means (Kulis and Jordan, 2012) on a ProtoNet's features."""

from typing import ClassVar, Literal

from protodiff_jax.episodes import Task
from protodiff_jax.learners.base import Learner, Logits, Queries
from protodiff_jax.learners.imp import imp_clusters, imp_threshold
from protodiff_jax.prototypes import Prototypes, greatest, slot_distances


class DPMeans(Learner):
    """Trains as a ProtoNet, and clusters only when tested.

    A negative `threshold` takes IMP's λ at σ = 1/2, the variance that ProtoNet's logits imply.
    """

    fixed_slots: ClassVar[bool] = False
    unlabelled: ClassVar[Literal["ignored", "optional"]] = "optional"
    trained_as: ClassVar[str] = "protonet"
    concentration: float
    threshold: float

    def prototypes(self, task: Task, train: bool = False) -> Prototypes:
        means = super().prototypes(task)
        if train:
            return means
        derived = imp_threshold(means.vectors[:, 0], 0.5, self.concentration)
        threshold = self.threshold if self.threshold >= 0 else derived
        clusters = imp_clusters(task, threshold, 0.5, 0.5, hard=True, labelled_only=True)
        return clusters.of_classes(task)

    def logits(self, prototypes: Prototypes, queries: Queries) -> Logits:
        return greatest(-slot_distances(queries, prototypes))
