"""3×3 convolution, alone or with a max pool, lowered to suit the platform.

Accelerators get XLA's own convolution. On a CPU it is matrix products: patches × matrix for thin
inputs, and Winograd's method for wide ones. They take a few images at a time, so that what lies
between a layer's input and its output never leaves the cache.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float

from protodiff_jax.encoders.cpu.pooling import KEPT, max_pool, pool_windows
from protodiff_jax.encoders.cpu.winograd import convolve_tiles, transform_kernel
from protodiff_jax.errors import lookup
from protodiff_jax.runtime import backend

Images = Float[Array, "example height width channel"]
Kernel = Float[Array, "3 3 channel filter"]
Matrix = Float[Array, "channel filter"]
Moments = tuple[Float[Array, " filter"], Float[Array, " filter"]]

# A group of images has about so many outputs. It also has at least so many tiles for each
# filter, or else reading the weights would be most of the work.
_OUTPUTS_AT_ONCE = 500_000
_WINOGRAD_OUTPUTS_AT_ONCE = 160_000
_TILES_A_FILTER = 2.5


def convolve(
    images: Images,
    kernel: Kernel,
    lowering: str = "auto",
    activation: Callable[[Images], Images] = lambda images: images,
) -> Images:
    """A 3×3 convolution of `activation(images)` that keeps the size.

    `lowering` is `auto`, `native` or `matmul`.
    """
    _, height, width, _ = images.shape
    filters, kernel = kernel.shape[-1], kernel.astype(images.dtype)
    if not _by_matmul(lowering):
        return _native(kernel, activation(images))
    if _suits_winograd(images):
        routine = functools.partial(_by_tiles, transform_kernel(kernel))
        most = _winograd_group(height, width, filters)
    else:
        routine = functools.partial(_by_patches, kernel)
        most = _OUTPUTS_AT_ONCE / (height * width * filters)
    return _in_groups(lambda group: (routine(activation(group)), None), most, images)[0]


def moments_of(maps: Images) -> Moments:
    """Each filter's mean and mean square."""
    total, squares = _sums(maps)
    count = math.prod(maps.shape[:-1])
    return total / count, squares / count


def add_and_pool(
    maps: Images, gain: Float[Array, " filter"], images: Images, matrix: Matrix, lowering: str
) -> Images:
    """`max_pool(maps * gain + images @ matrix)`: the end of a residual block."""
    if not _by_matmul(lowering):
        return max_pool(maps * gain.astype(maps.dtype) + _native_mix(images, matrix))

    def layer(maps: Images, images: Images) -> tuple[Images, None]:
        return max_pool(maps * gain.astype(maps.dtype) + _mix_channels(images, matrix)), None

    most = _WINOGRAD_OUTPUTS_AT_ONCE / math.prod(maps.shape[1:])
    return _in_groups(layer, most, maps, images)[0]


def mixed_moments(images: Images, matrix: Matrix, lowering: str) -> Moments:
    """Each filter's mean and mean square in `images @ matrix`, which a CPU never forms."""
    if not _by_matmul(lowering):
        return moments_of(_native_mix(images, matrix))
    groups = math.gcd(len(images), 4)
    values = images.reshape(groups, -1, len(matrix)).astype(jnp.float32)
    products = jnp.einsum("gpc,gpd->gcd", values, values).mean(0) / values.shape[1]
    return values.mean((0, 1)) @ matrix, (products @ matrix * matrix).sum(0)


def convolve_and_pool(
    images: Images, kernel: Kernel, lowering: str = "auto", *, moments: bool
) -> tuple[Images, Moments | None]:
    """`max_pool(convolve(…))`, and if asked each filter's mean and mean square before the pool."""
    count, height, width, _ = images.shape
    if _by_matmul(lowering) and _suits_winograd(images):
        pooled, sums = _pooled_winograd(images, kernel, moments)
    elif _by_matmul(lowering) and images.dtype == jnp.float32 and height % 2 == width % 2 == 0:
        pooled, sums = _pooled_patches(images, kernel, moments)
    else:
        maps = convolve(images, kernel, lowering)
        pooled, sums = max_pool(maps), _sums(maps) if moments else None
    return pooled, jax.tree.map(lambda total: total / (count * height * width), sums)


def _by_matmul(lowering: str) -> bool:
    choices = {"auto": backend.on_cpu(), "native": False, "matmul": True}
    return lookup(choices, lowering, "lowering")


def _suits_winograd(images: Images) -> bool:
    """Its transforms lose too many digits in half precision."""
    return images.shape[3] >= 16 and images.shape[1] >= 4 and images.dtype == jnp.float32


def _sums(maps: Array) -> Moments:
    values = maps.reshape(-1, maps.shape[-1]).astype(jnp.float32)
    return values.sum(0), jnp.square(values).sum(0)


def _in_groups(
    layer: Callable[..., tuple[Images, Any]], most: float, *inputs: Images
) -> tuple[Images, Any]:
    """Joins the layer's outputs for equal groups of images, and adds up its second results."""
    count = len(inputs[0])
    if count <= max(most, 1):
        return layer(*inputs)
    size = max(size for size in range(1, max(int(most), 1) + 1) if count % size == 0)

    # A group's images go one below the other: for an axis of length 1, XLA would copy them all.
    def on_strips(strips: list[Array]) -> tuple[Array, Any]:
        outputs, sums = layer(*(strip.reshape(size, -1, *strip.shape[1:]) for strip in strips))
        return outputs.reshape(-1, *outputs.shape[2:]), sums

    policy = jax.checkpoint_policies.save_only_these_names(KEPT)
    strips = [images.reshape(count // size, -1, *images.shape[2:]) for images in inputs]
    outputs, sums = jax.lax.map(jax.checkpoint(on_strips, prevent_cse=False, policy=policy), strips)
    return outputs.reshape(count, -1, *outputs.shape[2:]), jax.tree.map(lambda a: a.sum(0), sums)


def _mix_channels(images: Images, matrix: Matrix) -> Images:
    """`images @ matrix`, as a batch of a few products.

    With a single product, XLA on a CPU would transpose the whole gradient in memory.
    """
    groups = math.gcd(math.prod(images.shape[:-1]), 2)
    matrices = jnp.broadcast_to(matrix.astype(images.dtype), (groups, *matrix.shape))
    products = images.reshape(groups, -1, len(matrix)) @ matrices
    return products.reshape(*images.shape[:-1], -1)


def _native(kernel: Kernel, images: Images) -> Images:
    layout = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(images, kernel, (1, 1), "SAME", dimension_numbers=layout)


def _native_mix(images: Images, matrix: Matrix) -> Images:
    """`images @ matrix`, as a 1×1 convolution."""
    return _native(matrix.astype(images.dtype)[None, None], images)


def _by_patches(kernel: Kernel, images: Images) -> Images:
    _, height, width, channels = images.shape
    padded = jnp.pad(images, ((0, 0), (1, 1), (1, 1), (0, 0)))
    shifts = [padded[:, y : y + height, x : x + width] for y in range(3) for x in range(3)]
    return _mix_channels(jnp.concatenate(shifts, axis=-1), kernel.reshape(9 * channels, -1))


def _by_tiles(weights: Array, images: Images) -> Images:
    _, height, width, _ = images.shape
    tiles = convolve_tiles(images, weights, math.ceil(height / 4), math.ceil(width / 4))
    return _untiled(tiles)[:, :height, :width]


def _untiled(tiles: Array) -> Images:
    return rearrange(tiles, "y x n h w c -> n (h y) (w x) c")


def _winograd_group(height: int, width: int, filters: int) -> float:
    """The most images that Winograd's method should take at once."""
    most_tiles = max(_WINOGRAD_OUTPUTS_AT_ONCE / (16 * filters), _TILES_A_FILTER * filters)
    return most_tiles / (math.ceil(height / 4) * math.ceil(width / 4))


def _pooled_winograd(
    images: Images, kernel: Kernel, moments: bool
) -> tuple[Images, Moments | None]:
    # An odd last row or column counts only towards the moments.
    height, width = (side if moments else side // 2 * 2 for side in images.shape[1:3])
    weights, rows, columns = transform_kernel(kernel), math.ceil(height / 4), math.ceil(width / 4)

    def layer(group: Images) -> tuple[Images, Moments | None]:
        tiles, sums = convolve_tiles(group, weights, rows, columns), None
        if moments:
            tiles = checkpoint_name(tiles, KEPT)
            inside = np.outer(np.arange(4 * rows) < height, np.arange(4 * columns) < width)
            mask = rearrange(inside.astype(np.float32), "(h y) (w x) -> y x 1 h w 1", y=4, x=4)
            sums = _sums(tiles * mask)
        pooled = pool_windows(tiles.reshape(1, 2, 2, 2, 2, *tiles.shape[2:]))[0]
        return _untiled(pooled)[:, : height // 2, : width // 2], sums

    return _in_groups(layer, _winograd_group(height, width, kernel.shape[-1]), images)


def _pooled_patches(images: Images, kernel: Kernel, moments: bool) -> tuple[Images, Moments | None]:
    _, height, width, channels = images.shape
    rows, columns, matrix = height // 2, width // 2, kernel.reshape(9 * channels, -1)

    def layer(group: Images) -> tuple[Images, Any]:
        padded = jnp.pad(group, ((0, 0), (1, 1), (1, 1), (0, 0)))
        pairs = padded.reshape(len(group), rows + 1, 2, columns + 1, 2 * channels)
        fours = jnp.concatenate([pairs[..., :-1, :], pairs[..., 1:, :]], -1)

        def corner(y: int, x: int) -> Array:
            """The patch at one corner of every pooling window."""
            threes = fours[..., x * channels : (x + 3) * channels]
            lines = [threes[:, line // 2 : line // 2 + rows, line % 2] for line in range(y, y + 3)]
            return jnp.concatenate(lines, -1)

        corners = jnp.stack([corner(y, x) for y in range(2) for x in range(2)])
        patches = corners.reshape(-1, 9 * channels)
        pooled = pool_windows((patches @ matrix).reshape(1, 1, 2, 1, 2, -1))
        sums = (patches.sum(0), patches.T @ patches) if moments else None
        return pooled.reshape(len(group), rows, columns, -1), sums

    pooled, sums = _in_groups(layer, _OUTPUTS_AT_ONCE / (height * width * kernel.shape[-1]), images)
    if not moments:
        return pooled, None
    # The outputs' moments follow from the patches' own, which are far fewer numbers.
    return pooled, (sums[0] @ matrix, (sums[1] @ matrix * matrix).sum(0))
