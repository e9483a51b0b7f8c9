"""What a learner is."""

from typing import ClassVar, Literal

from flax import linen as nn
from jaxtyping import Array, Float, Int

from protodiff_jax.episodes import Task
from protodiff_jax.prototypes import Prototypes, accuracy, class_means, cross_entropy

Queries = Float[Array, "query dim"]
Labels = Int[Array, " query"]
Logits = Float[Array, "query way"]
Metrics = dict[str, Array]


class Learner(nn.Module):
    """Makes prototypes from a task, and scores queries against them.

    Attributes:
      fixed_slots: whether a slot keeps its meaning while the encoder is overfitted, which a
        generator needs.
      unlabelled: whether it reads the task's unlabelled examples.
      trained_as: the name of a learner that it differs from only at test time. That one reads no
        unlabelled examples, and its finished weights serve for both.
    """

    fixed_slots: ClassVar[bool] = True
    unlabelled: ClassVar[Literal["ignored", "optional"]] = "ignored"
    trained_as: ClassVar[str] = ""

    def prototypes(self, task: Task, train: bool = False) -> Prototypes:
        """By default, the class means."""
        means = class_means(task.support, task.support_labels, task.way, task.support_mask)
        return Prototypes.single(means)

    def logits(self, prototypes: Prototypes, queries: Queries) -> Logits:
        """Scores each query alone."""
        raise NotImplementedError

    def loss(
        self, task: Task, prototypes: Prototypes, queries: Queries, labels: Labels
    ) -> tuple[Array, Metrics]:
        """The training loss, given this learner's prototypes or a generator's version of them."""
        return classification_loss(self.logits(prototypes, queries), labels)

    def __call__(self, task: Task, queries: Queries, labels: Labels) -> tuple[Array, Metrics]:
        return self.loss(task, self.prototypes(task, train=True), queries, labels)


def classification_loss(logits: Logits, labels: Labels) -> tuple[Array, Metrics]:
    """The cross-entropy, with metrics to log."""
    loss = cross_entropy(logits, labels)
    return loss, {"cross_entropy": loss, "accuracy": accuracy(logits, labels)}
