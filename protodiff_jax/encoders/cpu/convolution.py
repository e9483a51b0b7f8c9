"""3×3 convolution, alone or with a max pool, lowered to suit the platform.

Accelerators get XLA's own convolution. On a CPU it is matrix products: patches × matrix for thin
inputs, and Winograd's method for wide ones. They take a few images at a time, so that what lies
between a layer's input and its output never leaves the cache.
"""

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
Moments = tuple[Float[Array, " filter"], Float[Array, " filter"]]

# A group of images has about so many outputs. It also has at least so many tiles for each
# filter, or else reading the weights would be most of the work.
_OUTPUTS_AT_ONCE = 500_000
_WINOGRAD_OUTPUTS_AT_ONCE = 160_000
_TILES_A_FILTER = 2.5


def convolve(images: Images, kernel: Kernel, lowering: str = "auto") -> Images:
    """A 3×3 convolution that keeps the size. `lowering` is `auto`, `native` or `matmul`."""
    _, height, width, channels = images.shape
    kernel = kernel.astype(images.dtype)
    if not _by_matmul(lowering):
        layout = ("NHWC", "HWIO", "NHWC")
        return jax.lax.conv_general_dilated(
            images, kernel, (1, 1), "SAME", dimension_numbers=layout
        )
    if _suits_winograd(images):
        return _winograd(images, kernel, height, width, lambda tiles: (tiles, None))[0]
    padded = jnp.pad(images, ((0, 0), (1, 1), (1, 1), (0, 0)))
    shifts = [padded[:, y : y + height, x : x + width] for y in range(3) for x in range(3)]
    return mix_channels(jnp.concatenate(shifts, axis=-1), kernel.reshape(9 * channels, -1))


def mix_channels(images: Images, matrix: Float[Array, "channel filter"]) -> Images:
    """A 1×1 convolution, as a batch of a few products.

    With a single product, XLA on a CPU would transpose the whole gradient in memory.
    """
    groups = math.gcd(len(images), 4)
    matrices = jnp.broadcast_to(matrix.astype(images.dtype), (groups, *matrix.shape))
    products = images.reshape(groups, -1, len(matrix)) @ matrices
    return products.reshape(*images.shape[:-1], -1)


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
    layer: Callable[[Images], tuple[Images, Any]], images: Images, most: float
) -> tuple[Images, Any]:
    """Joins the layer's outputs for equal groups of images, and adds up its second results."""
    count = len(images)
    if count <= max(most, 1):
        return layer(images)
    size = max(size for size in range(1, max(int(most), 1) + 1) if count % size == 0)

    # A group's images go one below the other: for an axis of length 1, XLA would copy them all.
    def on_strip(strip: Array) -> tuple[Array, Any]:
        outputs, sums = layer(strip.reshape(size, *images.shape[1:]))
        return outputs.reshape(-1, *outputs.shape[2:]), sums

    policy = jax.checkpoint_policies.save_only_these_names(KEPT)
    strips = images.reshape(count // size, -1, *images.shape[2:])
    outputs, sums = jax.lax.map(jax.checkpoint(on_strip, prevent_cse=False, policy=policy), strips)
    return outputs.reshape(count, -1, *outputs.shape[2:]), jax.tree.map(lambda a: a.sum(0), sums)


def _winograd(
    images: Images,
    kernel: Kernel,
    height: int,
    width: int,
    finish: Callable[[Array], tuple[Array, Any]],
) -> tuple[Images, Any]:
    """The first `height` × `width` outputs, after `finish`, which may shrink each 4×4 tile."""
    weights, rows, columns = transform_kernel(kernel), -(-height // 4), -(-width // 4)

    def layer(group: Images) -> tuple[Images, Any]:
        tiles, sums = finish(convolve_tiles(group, weights, rows, columns))
        maps = rearrange(tiles, "y x n h w c -> n (h y) (w x) c")
        return maps[:, : height * len(tiles) // 4, : width * len(tiles) // 4], sums

    filters = kernel.shape[-1]
    most_tiles = max(_WINOGRAD_OUTPUTS_AT_ONCE / (16 * filters), _TILES_A_FILTER * filters)
    return _in_groups(layer, images, most_tiles / (rows * columns))


def _pooled_winograd(
    images: Images, kernel: Kernel, moments: bool
) -> tuple[Images, Moments | None]:
    # An odd last row or column counts only towards the moments.
    height, width = (side if moments else side // 2 * 2 for side in images.shape[1:3])

    def finish(tiles: Array) -> tuple[Array, Moments | None]:
        sums = None
        if moments:
            tiles, (rows, columns) = checkpoint_name(tiles, KEPT), tiles.shape[3:5]
            inside = np.outer(np.arange(4 * rows) < height, np.arange(4 * columns) < width)
            mask = rearrange(inside.astype(np.float32), "(h y) (w x) -> y x 1 h w 1", y=4, x=4)
            sums = _sums(tiles * mask)
        return pool_windows(tiles.reshape(1, 2, 2, 2, 2, *tiles.shape[2:]))[0], sums

    return _winograd(images, kernel, height, width, finish)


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

    pooled, sums = _in_groups(layer, images, _OUTPUTS_AT_ONCE / (height * width * kernel.shape[-1]))
    # The outputs' moments follow from the patches' own, which are far fewer numbers.
    return pooled, sums and (sums[0] @ matrix, (sums[1] @ matrix * matrix).sum(0))
