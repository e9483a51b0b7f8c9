"""The blocks of Conv-4 and ResNet-12. Each halves the image's sides."""

import functools

import jax
import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array

from protodiff_jax.encoders.cpu.convolution import (
    Images,
    Moments,
    add_and_pool,
    convolve,
    convolve_and_pool,
    mixed_moments,
    moments_of,
)

_KERNEL_INIT = nn.initializers.variance_scaling(2.0, "fan_out", "normal")


def batch_norm(inputs: Array, train: bool, axis_name: str | None) -> Array:
    """Batch norm that stores the very statistics it used; the training step averages them."""
    return nn.BatchNorm(not train, momentum=0.0, axis_name=axis_name, dtype=inputs.dtype)(inputs)


class Block(nn.Module):
    """What the blocks share. Batch statistics are pooled over the mapped axis `axis_name`."""

    width: int
    relu: bool
    axis_name: str | None
    lowering: str

    def kernel(self, name: str, images: Images) -> Array:
        """A new 3×3 kernel from the images' channels to `width`."""
        return self.param(name, _KERNEL_INIT, (3, 3, images.shape[-1], self.width))


class ConvBlock(Block):
    """Convolution, batch norm, ReLU and max pool.

    With the sign of batch norm's scale moved into the kernel, the norm and the ReLU are increasing
    and commute with the maximum. So the pool runs first, and they touch a quarter of the values.
    Under fixed statistics the whole scale moves there.
    """

    @nn.compact
    def __call__(self, images: Images, train: bool) -> Images:
        scale = self.param("scale", nn.initializers.ones, (self.width,))
        bias = self.param("bias", nn.initializers.zeros, (self.width,))
        mean = self.variable("batch_stats", "mean", jnp.zeros, self.width)
        variance = self.variable("batch_stats", "var", jnp.ones, self.width)
        sign = jnp.where(scale < 0, -1.0, 1.0)
        gain = scale * jax.lax.rsqrt(variance.value + 1e-5)
        kernel = self.kernel("kernel", images) * (sign if train else gain)
        pooled, moments = convolve_and_pool(images, kernel, self.lowering, moments=train)
        if moments:
            first, second = jax.lax.pmean(moments, self.axis_name) if self.axis_name else moments
            mean.value, variance.value = sign * first, jnp.maximum(second - first**2, 0)
            outputs = (pooled - first) * (
                sign * scale * jax.lax.rsqrt(variance.value + 1e-5)
            ) + bias
        else:
            outputs = pooled + (bias - gain * mean.value)
        outputs = outputs.astype(images.dtype)
        return nn.relu(outputs) if self.relu else outputs


class Shortcut(nn.Module):
    """The matrix of a 1×1 convolution."""

    @nn.compact
    def __call__(self, channels: int, width: int) -> Array:
        return self.param("kernel", _KERNEL_INIT, (channels, width))


class Norm(nn.Module):
    """Batch norm as a gain and a shift for each filter, for the next layer to apply.

    In training it is given the batch's moments, and stores them as the statistics.
    """

    width: int
    axis_name: str | None

    @nn.compact
    def __call__(self, moments: Moments | None) -> tuple[Array, Array]:
        scale = self.param("scale", nn.initializers.ones, (self.width,))
        bias = self.param("bias", nn.initializers.zeros, (self.width,))
        mean = self.variable("batch_stats", "mean", jnp.zeros, self.width)
        variance = self.variable("batch_stats", "var", jnp.ones, self.width)
        if moments:
            first, second = jax.lax.pmean(moments, self.axis_name) if self.axis_name else moments
            mean.value, variance.value = first, jnp.maximum(second - first**2, 0)
        gain = scale * jax.lax.rsqrt(variance.value + 1e-5)
        return gain, bias - gain * mean.value


class ResidualBlock(Block):
    """Three convolutions with batch norm and leaky ReLU, a 1×1 shortcut, and a max pool.

    No norm makes a pass of its own over the maps: what follows applies it as it reads them.
    """

    @nn.compact
    def __call__(self, images: Images, train: bool) -> Images:
        def norm(number: int, moments: Moments) -> tuple[Array, Array]:
            layer = Norm(self.width, self.axis_name, name=f"BatchNorm_{number}")
            return layer(moments if train else None)

        maps = convolve(images, self.kernel("kernel_0", images), self.lowering)
        for layer in (1, 2):
            activation = functools.partial(_activate, *norm(layer - 1, moments_of(maps)))
            maps = convolve(maps, self.kernel(f"kernel_{layer}", maps), self.lowering, activation)
        gain, shift = norm(2, moments_of(maps))
        matrix = Shortcut(name="Dense_0")(images.shape[-1], self.width)
        shortcut_gain, shortcut_shift = norm(3, mixed_moments(images, matrix, self.lowering))
        pooled = add_and_pool(maps, gain, images, matrix * shortcut_gain, self.lowering)
        outputs = (pooled + shift + shortcut_shift).astype(images.dtype)
        return nn.leaky_relu(outputs, 0.1) if self.relu else outputs


def _activate(gain: Array, shift: Array, maps: Images) -> Images:
    return nn.leaky_relu(maps * gain + shift, 0.1).astype(maps.dtype)
