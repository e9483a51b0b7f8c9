"""The generators that the paper compares with diffusion, and its ablation of the condition."""

import jax
import jax.flatten_util
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from protodiff_jax.generators.flow import Coupling
from tests.plans import plan_of

KEY = jax.random.key(0)
VANILLA = jax.random.normal(KEY, (5, 1, 7))
OTHERS = ["mlp", "transformer", "vae", "flow"]


def module_of(name, variants, changes=None):
    plan = plan_of(f"mini_1shot:{variants}", {"methods": [name], **(changes or {})})
    return plan.models[name].head.generator


def generator(name, latent_scale=0.0, bfloat16=False, **changes):
    changes = {f"generator.{key}": value for key, value in ({"decode": True} | changes).items()}
    changes |= {"sampler.latent_scale": latent_scale, "sampler.bfloat16": bfloat16}
    return module_of(name, "smoke", changes)


def shaken(module, *arguments, **options):
    """Weights away from their start, at which every output is zero."""

    def start():
        flat, restore = jax.flatten_util.ravel_pytree(module.init(KEY, *arguments, **options))
        return restore(flat + 0.1 * jax.random.normal(KEY, flat.shape))

    return jax.jit(start)()


def sampler(module):
    return jax.jit(lambda variables, key, v: module.apply(variables, key, v, method="sample")[0])


@pytest.mark.parametrize("name", OTHERS)
def test_starts_as_the_baseline_and_learns_the_target(name):
    module, target = generator(name), VANILLA + jnp.roll(VANILLA, 1, axis=-1)
    adam = optax.adam(3e-3)

    def step(carry, key):
        variables, state = carry
        residual = target - VANILLA
        gradient = jax.grad(lambda tuned: module.apply(tuned, key, VANILLA, residual)[1])(variables)
        updates, state = adam.update(gradient, state)
        return (optax.apply_updates(variables, updates), state), None

    @jax.jit
    def before_and_after():
        start = module.init(KEY, KEY, VANILLA, VANILLA)
        (end, _), _ = jax.lax.scan(step, (start, adam.init(start)), jax.random.split(KEY, 400))
        return [sampler(module)(variables, KEY, VANILLA) for variables in (start, end)]

    before, after = before_and_after()
    np.testing.assert_allclose(before, VANILLA, rtol=1e-6)
    assert jnp.square(after - target).mean() < 0.05 * jnp.square(VANILLA - target).mean()


@pytest.mark.parametrize(("variant", "dim"), [("paper", 512), ("cpu", 256)])
def test_sizes_are_like_the_denoisers(variant, dim):
    vectors = jnp.zeros((5, 1, dim))

    def size(name):
        module = module_of(name, variant)
        shapes = jax.eval_shape(lambda: module.init(KEY, KEY, vectors, vectors))
        return sum(leaf.size for leaf in jax.tree.leaves(shapes))

    denoiser = size("protodiff")
    shares = {name: size(name) / denoiser for name in OTHERS}
    assert all(2 / 3 < share < 4 / 3 for share in shares.values()), shares


def test_a_coupling_inverts_itself_and_knows_its_determinant():
    coupling, vectors, summary = Coupling(8), VANILLA[:1, 0], jnp.ones((1, 3))
    variables = shaken(coupling, vectors, summary, method="forward")

    def forward(inputs):
        return coupling.apply(variables, inputs, summary, method="forward")

    restored, claimed = coupling.apply(variables, forward(vectors), summary, method="inverse")
    np.testing.assert_allclose(restored, vectors, atol=1e-5)
    jacobian = np.asarray(jax.jit(jax.jacobian(forward))(vectors))[0, :, 0]
    assert abs(claimed[0]) > 0.01
    assert claimed[0] == pytest.approx(np.linalg.slogdet(jacobian)[1], abs=1e-5)


@pytest.mark.parametrize("name", ["vae", "flow"])
def test_the_latent_scale_turns_sampling_on(name):
    variables = shaken(generator(name), KEY, VANILLA, VANILLA)
    for scale in (0.0, 1.0):
        sample = sampler(generator(name, scale))
        first, second = (sample(variables, jax.random.key(seed), VANILLA) for seed in (1, 2))
        assert np.array_equal(first, second) == (scale == 0)


@pytest.mark.parametrize("name", ["protodiff", "transformer"])
def test_bfloat16_rounds_a_sample_a_little_and_leaves_training_alone(name):
    modules = generator(name), generator(name, bfloat16=True)
    variables = shaken(modules[0], KEY, VANILLA, VANILLA)
    exact, rounded = (sampler(module)(variables, KEY, VANILLA) - VANILLA for module in modules)
    assert rounded.dtype == jnp.float32
    assert 0 < np.linalg.norm(rounded - exact) < 0.01 * np.linalg.norm(exact)
    losses = [jax.jit(module.apply)(variables, KEY, VANILLA, -VANILLA)[1] for module in modules]
    assert losses[0] == losses[1]


@pytest.mark.parametrize("condition", ["none", "embedding"])
def test_only_no_condition_gives_every_class_the_same_residual(condition):
    module = generator("mlp", condition=condition, signal_scale=0.0)
    residuals = sampler(module)(shaken(module, KEY, VANILLA, VANILLA), KEY, VANILLA) - VANILLA
    assert np.abs(residuals).max() > 0.01
    assert np.allclose(residuals, residuals[0], atol=1e-5) == (condition == "none")
