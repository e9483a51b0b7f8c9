"""ProtoDiff as a generator: the algorithms of `protodiff.py`, with the config's options."""

import functools

import jax
import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array, PRNGKeyArray

from protodiff_jax import diffusion, protodiff
from protodiff_jax.generators.base import Condition, Frame, Generator, Signal, Vectors
from protodiff_jax.generators.denoiser import Denoiser
from protodiff_jax.generators.memory import Memory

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
      sampler: a name in `diffusion.SAMPLERS`, which takes `steps`.
    """

    network: Denoiser
    schedule: str
    timesteps: int
    predict_noise: bool
    classify_from_noise: bool
    sampler: str
    steps: int

    @property
    def alpha_bars(self) -> Array:
        return diffusion.make_schedule(self.schedule, self.timesteps)

    def fit(self, key: PRNGKeyArray, signal: Signal, condition: Condition) -> tuple[Signal, Array]:
        denoise, levels = functools.partial(self.estimate, train=True), self.alpha_bars
        # The squared error of the noise is that of the signal, times ᾱ_t / (1 − ᾱ_t).
        weights = levels / jnp.maximum(1 - levels, 1e-12) if self.predict_noise else 1.0
        estimate, error = protodiff.noise_and_denoise(
            key, denoise, signal, condition, levels, weights
        )
        if self.classify_from_noise:
            noise = jax.random.normal(jax.random.fold_in(key, 2), signal.shape)
            estimate = denoise(noise, jnp.full(len(noise), self.timesteps), condition)
        return self.limited(estimate), error

    def generate(self, key: PRNGKeyArray, frame: Frame, whole_path: bool = False) -> Signal:
        # A bound module may not be called under `scan`, and a pure function of its weights may.
        module, variables = self.unbind()
        estimate = functools.partial(nn.apply(Diffusion.estimate, module), variables)
        return protodiff.sample_prototypes(
            key,
            lambda noisy, times, _: self.limited(estimate(noisy, times, frame.condition)),
            frame.origin,
            self.alpha_bars,
            steps=self.steps,
            sampler=self.sampler,
            whole_path=whole_path,
        )

    def path(self, key: PRNGKeyArray, vanilla: Vectors, memory: Memory | None = None) -> Array:
        """The prototypes at each of the sampler's steps, from noise to one sample."""
        frame = self.frame(vanilla, memory)
        return frame.vectors(self.generate(key, frame, whole_path=True))

    def estimate(
        self, noisy: Signal, times: Array, condition: Array, train: bool = False
    ) -> Signal:
        """The signal that the network's output stands for."""
        output = self.network(noisy, times, condition, train)
        if not self.predict_noise:
            return output
        level = self.alpha_bars[times, None]
        return (noisy - jnp.sqrt(1 - level) * output) / jnp.sqrt(level)

    @nn.nowrap
    def limited(self, signal: Signal) -> Signal:
        """An estimate within the bounds that predicting the noise needs."""
        return jnp.clip(signal, -_SIGNAL_LIMIT, _SIGNAL_LIMIT) if self.predict_noise else signal
