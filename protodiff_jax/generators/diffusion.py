"""ProtoDiff (Du, Xiao, Liao and Snoek, 2023): a diffusion model of the overfitted prototype."""

import jax
import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array, PRNGKeyArray

from protodiff_jax import diffusion
from protodiff_jax.generators.base import Condition, Generator, Signal, Vectors
from protodiff_jax.generators.transformer import Transformer

# Recovering the signal from predicted noise divides by √ᾱ_t, which ends near zero.
_SIGNAL_LIMIT = 5.0


class Diffusion(Generator):
    """Denoises the signal, given the condition.

    Attributes:
      network: the denoiser.
      schedule: a name in `diffusion.SCHEDULES`, of length `timesteps`.
      predict_noise: the network predicts ε, and not the signal.
      classify_from_noise: the prototypes that training classifies with come from pure noise, as
        they will in a test. Otherwise they come from x_t, which holds part of the answer.
      sampler: a name in `diffusion.SAMPLERS`, which takes `sampler_steps`.
    """

    network: Transformer
    schedule: str
    timesteps: int
    predict_noise: bool
    classify_from_noise: bool
    sampler: str
    sampler_steps: int

    @property
    def alpha_bars(self) -> Array:
        return diffusion.make_schedule(self.schedule, self.timesteps)

    def denoise(
        self, noisy: Signal, times: Array, condition: Condition, train: bool = False
    ) -> tuple[Signal, Signal]:
        """The estimate of the signal, and the network's raw output."""
        times = jnp.broadcast_to(times, len(noisy))
        output = self.network(jnp.concatenate([noisy[:, None], condition], axis=1), times, train)
        if not self.predict_noise:
            return output, output
        level = self.alpha_bars[times, None]
        signal = (noisy - jnp.sqrt(1 - level) * output) / jnp.sqrt(level)
        return jnp.clip(signal, -_SIGNAL_LIMIT, _SIGNAL_LIMIT), output

    def fit(self, key: PRNGKeyArray, signal: Signal, condition: Condition) -> tuple[Signal, Array]:
        time_key, noise_key = jax.random.split(key)
        times = jax.random.randint(time_key, (len(signal),), 1, self.timesteps + 1)
        noise = jax.random.normal(noise_key, signal.shape)
        noisy = diffusion.add_noise(signal, noise, self.alpha_bars[times, None])
        if self.classify_from_noise:
            noisy = jnp.concatenate([noisy, noise])
            times = jnp.append(times, jnp.full_like(times, self.timesteps))
            condition = jnp.concatenate([condition, condition])
        estimate, output = self.denoise(noisy, times, condition, train=True)
        error = output[: len(signal)] - (noise if self.predict_noise else signal)
        return estimate[-len(signal) :], jnp.square(error).mean()

    def path(self, key: PRNGKeyArray, vanilla: Vectors) -> Array:
        """The prototypes at each of the sampler's steps, from noise to one sample."""
        origin, size, condition = self._frame(vanilla)
        return origin + size * self.draw(key, condition, True).reshape(-1, *vanilla.shape)

    def draw(self, key: PRNGKeyArray, condition: Condition, whole_path: bool = False) -> Signal:
        # A bound module may not be called under `scan`, and a pure function of its weights may.
        module, variables = self.unbind()
        denoise = nn.apply(Diffusion.denoise, module)
        return diffusion.sample(
            key,
            lambda noisy, time: denoise(variables, noisy, time, condition)[0],
            condition[:, 0].shape,
            self.alpha_bars,
            steps=self.sampler_steps,
            sampler=self.sampler,
            whole_path=whole_path,
        )
