"""Schedules, noising and samplers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from protodiff_jax import UserError, diffusion

KEY = jax.random.key(0)


@pytest.mark.parametrize("name", diffusion.SCHEDULES)
@pytest.mark.parametrize("steps", [10, 100, 1000])
def test_schedules_fall_from_one_and_stay_positive(name, steps):
    levels = np.asarray(diffusion.make_schedule(name, steps))
    assert (levels[0], len(levels)) == (1, steps + 1)
    assert (np.diff(levels) < 0).all() and levels[-1] > 0


def test_only_the_papers_schedule_stops_short_of_pure_noise():
    ends = {name: float(diffusion.make_schedule(name)[-1]) for name in diffusion.SCHEDULES}
    assert ends["paper"] == pytest.approx(0.602, abs=5e-4)
    assert ends["linear"] == pytest.approx(2e-5, rel=0.05)
    assert ends["cosine"] < 1e-5


def test_noising_by_hand():
    assert diffusion.add_noise(jnp.array(10.0), jnp.array(5.0), 0.36) == pytest.approx(6 + 4)


@pytest.mark.parametrize("sampler", diffusion.SAMPLERS)
@pytest.mark.parametrize(("schedule", "steps"), [("cosine", 1), ("paper", 10), ("linear", 100)])
def test_a_perfect_denoiser_gives_the_target(sampler, schedule, steps):
    target, levels = jnp.array([[1.5, -2.0, 0.0]]), diffusion.make_schedule(schedule)
    drawn = diffusion.sample(KEY, lambda x, t: target, (1, 3), levels, steps=steps, sampler=sampler)
    np.testing.assert_allclose(drawn, target, atol=1e-4)


@pytest.mark.parametrize("sampler", ["ddim", "ancestral"])
def test_the_ideal_denoiser_of_a_gaussian_gives_that_gaussian(sampler):
    levels, mean, variance = diffusion.make_schedule("cosine", 500), 3.0, 0.25

    def posterior_mean(noisy, time):
        level = levels[time]
        gain = jnp.sqrt(level) * variance / (level * variance + 1 - level)
        return mean + gain * (noisy - jnp.sqrt(level) * mean)

    drawn = diffusion.sample(KEY, posterior_mean, (5000,), levels, steps=500, sampler=sampler)
    assert drawn.mean() == pytest.approx(mean, abs=0.03)
    assert drawn.var() == pytest.approx(variance, rel=0.08)


def test_the_feedback_sampler_feeds_each_estimate_back():
    def denoise(noisy, time):
        return jnp.where(time == 100, 1.0, 2 * noisy)

    levels = diffusion.make_schedule()
    assert diffusion.sample(KEY, denoise, (), levels, steps=4, sampler="feedback") == 8


def test_samples_are_averaged_as_probabilities():
    logits = jnp.log(jnp.array([[0.9, 0.1], [0.5, 0.5]])) + jnp.array([[3.0], [-7.0]])
    np.testing.assert_allclose(jnp.exp(diffusion.average_probabilities(logits)), [0.7, 0.3], 1e-5)


def test_more_steps_than_the_schedule_has_are_refused():
    with pytest.raises(UserError, match="from 1 to T = 100"):
        diffusion.sample(KEY, lambda x, t: x, (1,), diffusion.make_schedule(), steps=101)
