"""The paper's two algorithms, against answers worked by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from protodiff_jax import protodiff
from protodiff_jax.episodes import make_task
from protodiff_jax.training.batches import Episodes
from protodiff_jax.training.losses import generator_loss
from tests.plans import plan_of

KEY = jax.random.key(0)
VANILLA, OVERFITTED = jnp.array([[1.0, 0], [0, 2]]), jnp.array([[3.0, 0], [0, 6]])


def total(prototypes):
    return prototypes.sum(), {}


def test_the_loss_by_hand():
    # T = 1 and ᾱ_1 = 1, so x_t is the residual, [[2, 0], [0, 4]], and the estimate is half of it.
    # The squared errors 1, 0, 0 and 4 have the mean 1.25, and the prototypes add up to 6.
    def halve(noisy, times, vanilla):
        return noisy / 2

    loss, metrics = protodiff.task_loss(KEY, halve, VANILLA, OVERFITTED, total, jnp.ones(2), 10)
    assert (loss, metrics["generator_loss"]) == (18.5, 12.5)


def test_the_denoiser_sees_the_residual_at_every_time_with_that_times_noise():
    seen = {}

    def watch(noisy, times, vanilla):
        seen.update(noisy=np.asarray(noisy), times=np.asarray(times))
        return noisy

    vanilla, levels = jnp.ones((4000, 1)), jnp.array([1, 0.64, 0.36])
    protodiff.task_loss(KEY, watch, vanilla, 11 * vanilla, total, levels)
    assert set(seen["times"]) == {1, 2}
    for time, mean, deviation in ((1, 8, 0.6), (2, 6, 0.8)):
        noisy = seen["noisy"][seen["times"] == time]
        assert (noisy.mean(), noisy.std()) == pytest.approx((mean, deviation), abs=0.05)


def test_no_gradient_reaches_the_target():
    def loss(vanilla, overfitted):
        arguments = lambda noisy, *_: noisy / 2, vanilla, overfitted, total, jnp.ones(2)
        return protodiff.task_loss(KEY, *arguments)[0]

    of_vanilla, of_target = jax.grad(loss, (0, 1))(VANILLA, OVERFITTED)
    assert (of_vanilla == 1).all() and not of_target.any()


@pytest.mark.parametrize(("predict_noise", "error"), [(False, 5.0), (True, 1.0)])
def test_training_calls_algorithm_one(monkeypatch, predict_noise, error):
    """An untrained network gives zero: its error is the residual's mean square, or the noise's."""
    calls, algorithm = [], protodiff.noise_and_denoise
    monkeypatch.setattr(protodiff, "noise_and_denoise", lambda *a: calls.append(1) or algorithm(*a))
    head = plan_of("mini_1shot:paper,smoke", {"generator.predict_noise": predict_noise})
    head, labels = head.models["protodiff"].head, np.arange(2)
    vanilla, overfitted = (np.tile(each, 500) for each in (VANILLA, OVERFITTED))
    task, episode = make_task(vanilla, labels, 2), Episodes(None, labels, labels, None, labels)

    @jax.jit
    def metrics():
        weights = {"params": head.init(KEY, task) | {"encoder": {}}}
        calls.clear()
        return generator_loss(head, weights, KEY, episode, task, vanilla, overfitted[:, None])[1]

    assert metrics()["generator_loss"] == pytest.approx(
        10 * error, rel=0.1 if predict_noise else 1e-5
    )
    assert calls == [1]
