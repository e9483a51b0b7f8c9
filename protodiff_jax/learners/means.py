"""Learners whose prototype is the class mean."""

import jax.numpy as jnp
from flax import linen as nn

from protodiff_jax.learners.base import Learner, Logits, Queries
from protodiff_jax.prototypes import Prototypes, cosine_logits, euclidean_logits


def log_parameter(module: nn.Module, name: str, start: float) -> jnp.ndarray:
    """A positive learnt number, stored as its logarithm."""
    return jnp.exp(module.param(f"log_{name}", lambda _: jnp.log(jnp.float32(start))))


class MetaBaseline(Learner):
    """Cosine times a learnt temperature (Chen et al., 2021)."""

    temperature: float

    def setup(self) -> None:
        self.scale = log_parameter(self, "temperature", self.temperature)

    def logits(self, prototypes: Prototypes, queries: Queries) -> Logits:
        return cosine_logits(queries, prototypes.vectors[:, 0], self.scale)


class ProtoNet(Learner):
    """Minus the squared Euclidean distance (Snell et al., 2017)."""

    def logits(self, prototypes: Prototypes, queries: Queries) -> Logits:
        return euclidean_logits(queries, prototypes.vectors[:, 0])


class ProtoNetWithSigma(ProtoNet):
    """The log density of Gaussians with one learnt variance σ."""

    sigma: float

    def setup(self) -> None:
        self.variance = log_parameter(self, "sigma", self.sigma)

    def logits(self, prototypes: Prototypes, queries: Queries) -> Logits:
        return super().logits(prototypes, queries) / (2 * self.variance)
