"""Noise schedules, noising and samplers, for signals of any shape.

A schedule is the array ᾱ_0 … ᾱ_T, with ᾱ_0 = 1. A denoiser maps x_t and t to its estimate of the
clean signal.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from protodiff_jax.errors import UserError, lookup

Denoiser = Callable[[Array, Array], Array]


def _cosine_betas(steps: int) -> np.ndarray:
    """Nichol and Dhariwal (2021)."""
    level = np.cos((np.linspace(0, 1, steps + 1) + 0.008) / 1.008 * np.pi / 2) ** 2
    return np.minimum(1 - level[1:] / level[:-1], 0.999)


SCHEDULES: dict[str, Callable[[int], np.ndarray]] = {
    "cosine": _cosine_betas,
    "linear": lambda steps: np.minimum(np.linspace(1e-3, 0.2, steps) * 100 / steps, 0.999),
    # At T = 100 this ends at ᾱ = 0.6: training never sees the noise that sampling starts from.
    "paper": lambda steps: np.linspace(1e-4, 1e-2, steps),
}


def make_schedule(name: str = "cosine", steps: int = 100) -> Float[Array, " time"]:
    """ᾱ_t = ∏_{s ≤ t} (1 − β_s), for t = 0 … steps.

    >>> round(float(make_schedule("paper", 100)[-1]), 3)
    0.602
    """
    betas = lookup(SCHEDULES, name, "noise schedule")(steps)
    return jnp.asarray(np.cumprod(np.append(1.0, 1 - betas)), jnp.float32)


def add_noise(signal: Array, noise: Array, alpha_bar: ArrayLike) -> Array:
    """x_t = √ᾱ_t · signal + √(1 − ᾱ_t) · noise. `alpha_bar` broadcasts against the signal.

    >>> float(add_noise(jnp.array(4.0), jnp.array(0.0), 0.25))
    2.0
    """
    return jnp.sqrt(alpha_bar) * signal + jnp.sqrt(1 - alpha_bar) * noise


def _ddim(key: PRNGKeyArray, noisy: Array, signal: Array, now: Array, then: Array) -> Array:
    """Song, Meng and Ermon (2021): keep the noise that the estimate implies."""
    return add_noise(signal, (noisy - jnp.sqrt(now) * signal) / jnp.sqrt(1 - now), then)


def _ancestral(key: PRNGKeyArray, noisy: Array, signal: Array, now: Array, then: Array) -> Array:
    """Ho, Jain and Abbeel (2020): draw from q(x_then | x_now, signal)."""
    beta = 1 - now / then
    mean = (jnp.sqrt(then) * beta * signal + jnp.sqrt(1 - beta) * (1 - then) * noisy) / (1 - now)
    return mean + jnp.sqrt(beta * (1 - then) / (1 - now)) * jax.random.normal(key, noisy.shape)


def _feedback(key: PRNGKeyArray, noisy: Array, signal: Array, now: Array, then: Array) -> Array:
    """ProtoDiff's Algorithm 2: each estimate is the next input."""
    return signal


SAMPLERS = {"ddim": _ddim, "ancestral": _ancestral, "feedback": _feedback}


def sample(
    key: PRNGKeyArray,
    denoise: Denoiser,
    shape: tuple[int, ...],
    alpha_bars: Float[Array, " time"],
    *,
    steps: int = 10,
    sampler: str = "ddim",
    whole_path: bool = False,
) -> Array:
    """Draws one signal from pure noise, in `steps` evenly spaced calls of `denoise`.

    One step returns the denoiser's estimate of the mean. For several samples, `vmap` over keys.
    With `whole_path` it returns all `steps` + 1 states, from the noise to the signal.

    >>> sample(jax.random.key(0), lambda x, t: jnp.ones(2), (2,), make_schedule()).tolist()
    [1.0, 1.0]
    """
    move = lookup(SAMPLERS, sampler, "sampler")
    last = len(alpha_bars) - 1
    if not 1 <= steps <= last:
        raise UserError(f"A sampler cannot take {steps} steps. Choose from 1 to T = {last}.")
    times = jnp.asarray(np.linspace(last, 0, steps + 1).round(), jnp.int32)

    def step(noisy: Array, inputs: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        step_key, now, then = inputs
        return move(step_key, noisy, denoise(noisy, now), alpha_bars[now], alpha_bars[then]), noisy

    keys = jax.random.split(key, steps + 1)
    start = jax.random.normal(keys[0], shape)
    end, before = jax.lax.scan(step, start, (keys[1:], times[:-1], times[1:]))
    return jnp.concatenate([before, end[None]]) if whole_path else end


def average_probabilities(logits: Float[Array, "sample ..."]) -> Float[Array, "..."]:
    """Monte Carlo averaging: the logarithm of the samples' mean softmax."""
    return jax.nn.logsumexp(jax.nn.log_softmax(logits), axis=0) - np.log(len(logits))
