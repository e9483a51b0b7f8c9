"""A conditional variational autoencoder (Sohn, Lee and Yan, 2015) of the signal."""

import jax
import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array, PRNGKeyArray

from protodiff_jax.generators.base import Condition, Signal
from protodiff_jax.generators.perceptron import PerceptronGenerator

LATENT_SIZE = 32


class VAE(PerceptronGenerator):
    """An encoder and a decoder with half of the layers each, and a standard normal prior.

    The loss is the negative evidence lower bound for each dimension of the signal, under a
    decoder of variance ½: the mean squared error, plus the divergence over that dimension.
    Training classifies with the decoding of a zero latent, which holds no part of the answer.

    Attributes:
      latent_scale: the standard deviation of the latent at test time; 0 decodes the prior's mode.
    """

    latent_scale: float

    def setup(self) -> None:
        self.encoder = self.perceptron(self.layers // 2, emits=False)
        self.posterior = nn.Dense(2 * LATENT_SIZE, kernel_init=nn.initializers.zeros)
        self.decoder = self.perceptron(self.layers - self.layers // 2)

    def fit(self, key: PRNGKeyArray, signal: Signal, condition: Condition) -> tuple[Signal, Array]:
        _, hidden = self.encoder(jnp.concatenate([signal[:, None], condition], axis=1), True)
        mean, log_variance = jnp.split(self.posterior(hidden), 2, axis=-1)
        latent = mean + jnp.exp(log_variance / 2) * jax.random.normal(key, mean.shape)
        latents = jnp.concatenate([latent, jnp.zeros_like(latent)])
        decoded, _ = self.decoder(jnp.concatenate([condition, condition]), True, latents)
        rebuilt, mode = jnp.split(decoded, 2)
        divergence = (jnp.square(mean) + jnp.exp(log_variance) - 1 - log_variance).sum(-1) / 2
        return mode, jnp.square(rebuilt - signal).mean() + divergence.mean() / signal.shape[-1]

    def draw(self, key: PRNGKeyArray, condition: Condition) -> Signal:
        latent = self.latent_scale * jax.random.normal(key, (len(condition), LATENT_SIZE))
        return self.decoder(condition, False, latent)[0]
