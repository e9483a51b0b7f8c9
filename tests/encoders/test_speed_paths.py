"""What is done only for speed or memory changes no number."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn

from protodiff_jax.encoders.blocks import ResidualBlock
from protodiff_jax.encoders.convnets import ResNet12
from protodiff_jax.encoders.cpu import convolution
from protodiff_jax.encoders.cpu.convolution import convolve, convolve_and_pool
from protodiff_jax.models.model import Encoder

QUICK = {"xla_backend_optimization_level": 0}


@pytest.mark.parametrize("moments", [False, True])
@pytest.mark.parametrize(
    ("count", "shape"),
    [(2, (6, 8, 3)), (6, (6, 8, 3)), (2, (5, 6, 3)), (2, (9, 6, 16)), (9, (9, 6, 16))],
)
def test_a_pooled_convolution_equals_its_definition(monkeypatch, count, shape, moments):
    """The larger counts are taken in several groups."""
    for limit in ("_OUTPUTS_AT_ONCE", "_WINOGRAD_OUTPUTS_AT_ONCE"):
        monkeypatch.setattr(convolution, limit, 500)
    random = np.random.default_rng(0)
    images = random.normal(size=(count, *shape)).astype(np.float32)
    kernel = random.normal(0, 0.1, (3, 3, shape[2], 5)).astype(np.float32)

    def defined(images, kernel):
        maps = convolve(images, kernel, "native")
        found = maps.mean((0, 1, 2)), jnp.square(maps).mean((0, 1, 2))
        return nn.max_pool(maps, (2, 2), (2, 2)), found if moments else None

    def outputs_and_gradients(function):
        def both(images, kernel):
            outputs, pull_back = jax.vjp(function, images, kernel)
            return outputs, pull_back(jax.tree.map(jnp.cos, outputs))

        return jax.tree.leaves(jax.jit(both, compiler_options=QUICK)(images, kernel))

    found = outputs_and_gradients(lambda *both: convolve_and_pool(*both, "matmul", moments=moments))
    for ours, expected in zip(found, outputs_and_gradients(defined), strict=True):
        np.testing.assert_allclose(ours, expected, rtol=1e-4, atol=3e-4)


@pytest.mark.parametrize("train", [False, True])
@pytest.mark.parametrize("lowering", ["native", "matmul"])
def test_a_residual_block_equals_its_definition(monkeypatch, lowering, train):
    for limit in ("_OUTPUTS_AT_ONCE", "_WINOGRAD_OUTPUTS_AT_ONCE", "_TILES_A_FILTER"):
        monkeypatch.setattr(convolution, limit, 1e-3)
    random, block = np.random.default_rng(0), ResidualBlock(16, True, None, lowering)
    images = random.normal(1, 1, size=(3, 5, 6, 3)).astype(np.float32)
    shapes = jax.eval_shape(lambda: block.init(jax.random.key(0), images, False))
    params = jax.tree.map(
        lambda leaf: np.float32(random.normal(0, 0.3, leaf.shape)), shapes["params"]
    )
    statistics = jax.tree.map(
        lambda leaf: np.float32(1 + random.random(leaf.shape)), shapes["batch_stats"]
    )

    def ours(params, images):
        variables = {"params": params, "batch_stats": statistics}
        outputs, changed = block.apply(variables, images, train, mutable="batch_stats")
        return outputs, changed["batch_stats"]

    def defined(params, images):
        found = {}

        def norm(maps, name):
            variables = {"params": params[name], "batch_stats": statistics[name]}
            layer = nn.BatchNorm(not train, momentum=0.0)
            maps, changed = layer.apply(variables, maps, mutable="batch_stats")
            found[name] = changed["batch_stats"]
            return maps

        maps = norm(convolve(images, params["kernel_0"], "native"), "BatchNorm_0")
        for n in (1, 2):
            maps = convolve(nn.leaky_relu(maps, 0.1), params[f"kernel_{n}"], "native")
            maps = norm(maps, f"BatchNorm_{n}")
        maps += norm(images @ params["Dense_0"]["kernel"], "BatchNorm_3")
        return nn.max_pool(nn.leaky_relu(maps, 0.1), (2, 2), (2, 2)), found

    def outputs_and_gradients(function):
        def both(params, images):
            outputs, pull_back, found = jax.vjp(function, params, images, has_aux=True)
            return outputs, found, pull_back(jnp.cos(outputs))

        return jax.tree.leaves(jax.jit(both, compiler_options=QUICK)(params, images))

    for found, expected in zip(*map(outputs_and_gradients, (ours, defined)), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("train", [False, True])
def test_rematerialisation_keeps_less_and_gives_the_same_gradient(train):
    images = np.random.default_rng(0).normal(size=(43, 4, 4, 3)).astype(np.float32)
    plain, lean = (
        Encoder(ResNet12((4,), lowering="native", remat=remat), None, remat)
        for remat in (False, True)
    )
    key = jax.random.key(0)
    params, statistics = jax.jit(plain.init, compiler_options=QUICK)(key, images)

    def measure(encoder):
        def loss(params):
            if train:
                return encoder.train(key, params, statistics, images)[0].std()
            return encoder.apply(params, statistics, images).std()

        kept = jax.eval_shape(lambda params: jax.vjp(loss, params)[1], params)
        gradient = jax.jit(jax.grad(loss), compiler_options=QUICK)(params)
        return sum(leaf.size for leaf in jax.tree.leaves(kept)), jax.tree.leaves(gradient)

    (much, expected), (little, found) = measure(plain), measure(lean)
    assert little < much / 3
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)
