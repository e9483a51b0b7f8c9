"""ProtoDiff (Du, Xiao, Liao and Snoek, NeurIPS 2023): the paper's two algorithms.

A class's *vanilla* prototype v is the mean of its support features. Its *overfitted* prototype z*
is that mean after fine-tuning on the task's own queries (`overfit.overfit_prototypes`). A denoiser
learns to generate the residual z* − v from noise, given v, so that a test needs no fine-tuning.

The functions take `denoise(noisy, times, vanilla)`, which returns its estimate of the residual.
Each class is one row, and is denoised alone.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from protodiff_jax import diffusion

Rows = Float[Array, "way dim"]
Metrics = dict[str, Array]
Denoise = Callable[[Rows, Int[Array, " way"], Rows], Rows]


def task_loss(
    key: PRNGKeyArray,
    denoise: Denoise,
    vanilla: Rows,
    overfitted: Rows,
    query_loss: Callable[[Rows], tuple[Array, Metrics]],
    alpha_bars: Float[Array, " time"],
    beta: ArrayLike = 1.0,
) -> tuple[Array, Metrics]:
    """Algorithm 1, for one task: query_loss(v + r̂) + β · mean (r̂ − r)², where r = z* − v.

    Args:
      key: draws a time t and the noise for each class.
      denoise: gives r̂ from the noisy residual, the times and v.
      vanilla: v.
      overfitted: z*. It is a target, and no gradient flows through it.
      query_loss: from prototypes to the queries' cross-entropy, and any metrics to log.
      alpha_bars: ᾱ_t, the share of the signal's variance that is left at each time t. It comes
        from `diffusion.make_schedule`.
      beta: the weight of the squared error. It is one number, or one for each t.

    Returns:
      The loss, and the metrics with the weighted squared error as `generator_loss`.
    """
    residual = jax.lax.stop_gradient(overfitted - vanilla)
    estimate, error = noise_and_denoise(key, denoise, residual, vanilla, alpha_bars, beta)
    cross_entropy, metrics = query_loss(vanilla + estimate)
    return cross_entropy + error, metrics | {"generator_loss": error}


def noise_and_denoise(
    key: PRNGKeyArray,
    denoise: Denoise,
    residual: Rows,
    condition: Array,
    alpha_bars: Float[Array, " time"],
    beta: ArrayLike = 1.0,
) -> tuple[Rows, Array]:
    """The diffusion within Algorithm 1: r̂ from r at a random time, and β · mean (r̂ − r)²."""
    time_key, noise_key = jax.random.split(key)
    times = jax.random.randint(time_key, (len(residual),), 1, len(alpha_bars))
    noise = jax.random.normal(noise_key, residual.shape)
    noisy = diffusion.add_noise(residual, noise, alpha_bars[times, None])
    estimate = denoise(noisy, times, condition)
    weights = jnp.broadcast_to(beta, alpha_bars.shape)[times, None]
    return estimate, (weights * jnp.square(estimate - residual)).mean()


def sample_prototypes(
    key: PRNGKeyArray,
    denoise: Denoise,
    vanilla: Rows,
    alpha_bars: Float[Array, " time"],
    *,
    steps: int = 10,
    sampler: str = "ddim",
    whole_path: bool = False,
) -> Rows:
    """Algorithm 2: v plus a residual that is denoised from pure noise. It reads no query.

    The keyword arguments are those of `diffusion.sample`.

    >>> halve = lambda noisy, times, vanilla: -vanilla / 2
    >>> vanilla, alpha_bars = jnp.array([[4.0, 2.0]]), diffusion.make_schedule()
    >>> sample_prototypes(jax.random.key(0), halve, vanilla, alpha_bars).tolist()
    [[2.0, 1.0]]
    """

    def given_vanilla(noisy: Rows, time: Array) -> Rows:
        return denoise(noisy, jnp.full(len(noisy), time), vanilla)

    return vanilla + diffusion.sample(
        key,
        given_vanilla,
        vanilla.shape,
        alpha_bars,
        steps=steps,
        sampler=sampler,
        whole_path=whole_path,
    )
