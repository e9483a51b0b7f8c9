"""FEAT (Ye, Hu, Zhan and Sha, 2020): a task's prototypes adapt to each other by attention."""

import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array, Bool, Float

from protodiff_jax.episodes import Task
from protodiff_jax.learners.base import Labels, Learner, Logits, Metrics, Queries
from protodiff_jax.prototypes import (
    IMPOSSIBLE,
    Prototypes,
    class_means,
    cross_entropy,
    euclidean_logits,
    unit,
)

Members = Float[Array, "member dim"]


class SetAttention(nn.Module):
    """LayerNorm(P + dropout 0.5 of a linear map of one-head self-attention).

    The linear map starts at zero, so that training starts from the class means.
    """

    @nn.compact
    def __call__(
        self, members: Members, train: bool, visible: Bool[Array, "member member"] | bool = True
    ) -> Members:
        dim = members.shape[-1]
        queries, keys, values = jnp.split(nn.Dense(3 * dim, use_bias=False)(members), 3, axis=-1)
        weights = nn.softmax(jnp.where(visible, queries @ keys.T / dim**0.5, IMPOSSIBLE))
        change = nn.Dense(dim, kernel_init=nn.initializers.zeros, name="output")(weights @ values)
        return nn.LayerNorm()(members + nn.Dropout(0.5, deterministic=not train)(change))


class FEAT(Learner):
    """Minus the squared distance to the adapted class means, over `distance_temperature`.

    Attributes:
      balance: the weight of a second loss. It adapts each class's support and queries to each
        other, and classifies every example against their centres, at `contrast_temperature`.
      rescale: every feature vector is first given a root mean square of 1, as LayerNorm's output
        has. The published temperatures then suit whitened features too.
    """

    distance_temperature: float
    contrast_temperature: float
    balance: float
    rescale: bool

    def setup(self) -> None:
        self.attention = SetAttention()

    def prototypes(self, task: Task, train: bool = False) -> Prototypes:
        means = super().prototypes(task._replace(support=self._scaled(task.support)))
        return Prototypes.single(self.attention(means.vectors[:, 0], train))

    def logits(self, prototypes: Prototypes, queries: Queries) -> Logits:
        closeness = euclidean_logits(self._scaled(queries), prototypes.vectors[:, 0])
        return closeness / self.distance_temperature

    def loss(
        self, task: Task, prototypes: Prototypes, queries: Queries, labels: Labels
    ) -> tuple[Array, Metrics]:
        value, metrics = super().loss(task, prototypes, queries, labels)
        examples = self._scaled(jnp.concatenate([task.support, queries]))
        labels = jnp.append(task.support_labels, labels)
        centres = class_means(
            self.attention(examples, True, labels[:, None] == labels), labels, task.way
        )
        logits = euclidean_logits(examples, centres) / self.contrast_temperature
        contrast = cross_entropy(logits, labels)
        return value + self.balance * contrast, metrics | {"contrastive_loss": contrast}

    def _scaled(self, features: Members) -> Members:
        return unit(features) * features.shape[-1] ** 0.5 if self.rescale else features
