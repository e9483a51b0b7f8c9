"""A conditional normalizing flow of the signal, of affine couplings (Dinh et al., 2017)."""

import jax
import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array, Float, PRNGKeyArray

from protodiff_jax.generators.base import Condition, Signal
from protodiff_jax.generators.perceptron import PerceptronGenerator

Summary = Float[Array, "row width"]
# A coupling stretches a coordinate by at most e to this power.
_MOST_LOG_SCALE = 2.0


class Coupling(nn.Module):
    """Scales and shifts one half of a vector, given the other half, and then swaps the halves."""

    width: int

    @nn.compact
    def _affine(self, kept: Array, summary: Summary, count: int) -> tuple[Array, Array]:
        hidden = nn.gelu(nn.Dense(self.width)(jnp.concatenate([kept, summary], axis=-1)))
        output = nn.Dense(2 * count, kernel_init=nn.initializers.zeros)(hidden)
        return _MOST_LOG_SCALE * jnp.tanh(output[:, :count]), output[:, count:]

    def forward(self, vectors: Signal, summary: Summary) -> Signal:
        """Towards the signal."""
        kept, moved = jnp.split(vectors, [vectors.shape[-1] // 2], axis=-1)
        log_scale, shift = self._affine(kept, summary, moved.shape[-1])
        return jnp.concatenate([moved * jnp.exp(log_scale) + shift, kept], axis=-1)

    def inverse(self, vectors: Signal, summary: Summary) -> tuple[Signal, Float[Array, " row"]]:
        """Towards the latent, with the log determinant of `forward`."""
        moved, kept = jnp.split(vectors, [(vectors.shape[-1] + 1) // 2], axis=-1)
        log_scale, shift = self._affine(kept, summary, moved.shape[-1])
        restored = jnp.concatenate([kept, (moved - shift) * jnp.exp(-log_scale)], axis=-1)
        return restored, log_scale.sum(-1)


class Flow(PerceptronGenerator):
    """A standard normal latent passes through `layers` couplings, at least two, and is shifted.

    A perceptron with half of the layers gives the shift, and the summary of the condition that
    the couplings read. The loss is the negative log likelihood for each dimension, doubled and
    less its constant, so that it starts as the mean squared error. Training classifies with the
    image of a zero latent.

    Attributes:
      latent_scale: the standard deviation of the latent at test time; 0 maps the prior's mode.
    """

    latent_scale: float

    def setup(self) -> None:
        self.network = self.perceptron(self.layers // 2)
        self.couplings = [Coupling(self.width) for _ in range(max(self.layers, 2))]

    def fit(self, key: PRNGKeyArray, signal: Signal, condition: Condition) -> tuple[Signal, Array]:
        shift, summary = self.network(condition, True)
        latent, log_determinant = signal - shift, jnp.zeros(len(signal))
        for coupling in reversed(self.couplings):
            latent, change = coupling.inverse(latent, summary)
            log_determinant += change
        loss = jnp.square(latent).mean() + 2 * log_determinant.mean() / signal.shape[-1]
        return shift + self._forward(jnp.zeros_like(signal), summary), loss

    def draw(self, key: PRNGKeyArray, condition: Condition) -> Signal:
        shift, summary = self.network(condition, False)
        latent = self.latent_scale * jax.random.normal(key, shift.shape)
        return shift + self._forward(latent, summary)

    def _forward(self, latent: Signal, summary: Summary) -> Signal:
        for coupling in self.couplings:
            latent = coupling.forward(latent, summary)
        return latent
