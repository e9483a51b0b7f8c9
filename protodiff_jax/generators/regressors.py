"""Generators that predict the signal in one pass, with no noise."""

import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from protodiff_jax.generators.base import Condition, Generator, Signal
from protodiff_jax.generators.transformer import Transformer


class Regressor(Generator):
    """The denoiser's own network, trained by squared error: what is left without diffusion."""

    network: Transformer

    def predict(self, condition: Condition, train: bool) -> Signal:
        """The one estimate of the signal."""
        return self.network(condition, None, train)

    def fit(self, key: PRNGKeyArray, signal: Signal, condition: Condition) -> tuple[Signal, Array]:
        estimate = self.predict(condition, train=True)
        return estimate, jnp.square(estimate - signal).mean()

    def draw(self, key: PRNGKeyArray, condition: Condition) -> Signal:
        return self.predict(condition, train=False)
