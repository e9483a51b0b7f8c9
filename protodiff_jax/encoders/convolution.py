"""3×3 convolution and 2×2 max pooling, lowered to suit the platform.

Accelerators get XLA's own convolution. On a CPU its weight gradient is slow, and per-task weights
inside `scan` are slower still, so there a convolution is matrix products: patches × matrix for
thin inputs, and Winograd's F(4×4, 3×3) (Lavin and Gray, 2016) for wide ones.
"""

import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange
from jaxtyping import Array, Float

from protodiff_jax.errors import choose

Images = Float[Array, "example height width channel"]
Kernel = Float[Array, "3 3 channel filter"]


def _both_axes(rows: list[list[float]]) -> np.ndarray:
    return np.kron(rows, rows).astype(np.float32)


# Toom-Cook interpolation at 0, ±1, ±2 and infinity.
_INPUT = _both_axes(
    [
        [4, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ]
)
_KERNEL = (
    _both_axes([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24**2
)
_OUTPUT = _both_axes(
    [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]]
)


def convolve(images: Images, kernel: Kernel, lowering: str = "auto") -> Images:
    """A 3×3 convolution that keeps the size. `lowering` is `auto`, `native` or `matmul`."""
    fastest = _matmul if jax.default_backend() == "cpu" else _native
    lowerings = {"auto": fastest, "native": _native, "matmul": _matmul}
    return choose(lowerings, lowering, "lowering")(images, kernel.astype(images.dtype))


def _native(images: Images, kernel: Kernel) -> Images:
    layout = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(images, kernel, (1, 1), "SAME", dimension_numbers=layout)


def _matmul(images: Images, kernel: Kernel) -> Images:
    count, height, width, channels = images.shape
    # Winograd's transforms lose too many digits in half precision.
    if channels >= 16 and height >= 4 and images.dtype == jnp.float32:
        tiled = jnp.pad(images, ((0, 0), (0, -height % 4), (0, -width % 4), (0, 0)))
        return _winograd(tiled, kernel)[:, :height, :width]
    padded = jnp.pad(images, ((0, 0), (1, 1), (1, 1), (0, 0)))
    shifts = [padded[:, y : y + height, x : x + width] for y in range(3) for x in range(3)]
    patches = jnp.concatenate(shifts, axis=-1).reshape(-1, 9 * channels)
    return (patches @ kernel.reshape(9 * channels, -1)).reshape(count, height, width, -1)


@jax.custom_vjp
def _winograd(images: Images, kernel: Kernel) -> Images:
    return _winograd_forward(images, kernel)[0]


def _winograd_forward(images: Images, kernel: Kernel) -> tuple[Images, tuple[Array, Kernel]]:
    count, height, width, channels = images.shape
    # The barrier stops XLA from redoing the padding, and all before it, for each of the 36 slices.
    padded = jax.lax.optimization_barrier(jnp.pad(images, ((0, 0), (1, 1), (1, 1), (0, 0))))
    tiles = [
        padded[:, y : y + height - 3 : 4, x : x + width - 3 : 4] for y in range(6) for x in range(6)
    ]
    points = (_INPUT @ jnp.stack(tiles).reshape(36, -1)).reshape(36, -1, channels)
    weights = (_KERNEL @ kernel.reshape(9, -1)).reshape(36, channels, -1)
    products = _OUTPUT @ (points @ weights).reshape(36, -1)
    pattern = "(y x) (n h w c) -> n (h y) (w x) c"
    return rearrange(products, pattern, y=4, n=count, h=height // 4, w=width // 4), (points, kernel)


def _winograd_backward(saved: tuple[Array, Kernel], gradient: Images) -> tuple[Images, Kernel]:
    points, kernel = saved
    tiles = rearrange(gradient, "n (h y) (w x) c -> (y x) (n h w c)", y=4, x=4)
    products = (_OUTPUT.T @ tiles).reshape(36, -1, gradient.shape[-1])
    weights = jnp.einsum("ptc,ptf->pcf", points, products).reshape(36, -1)
    image_gradient = _winograd(gradient, kernel[::-1, ::-1].swapaxes(2, 3))
    return image_gradient, (_KERNEL.T @ weights).reshape(kernel.shape)


_winograd.defvjp(_winograd_forward, _winograd_backward)


def max_pool(images: Images) -> Images:
    """2×2 max pooling, which drops an odd last row or column. A tie's gradient goes to the first."""
    return _pool(images[:, : images.shape[1] // 2 * 2, : images.shape[2] // 2 * 2])


@jax.custom_vjp
def _pool(images: Images) -> Images:
    return _pool_forward(images)[0]


def _pool_forward(images: Images) -> tuple[Images, Array]:
    a, b, c, d = (images[:, y::2, x::2] for y in range(2) for x in range(2))
    top, bottom = jnp.maximum(a, b), jnp.maximum(c, d)
    corner = jnp.where(top >= bottom, jnp.where(a >= b, 0, 1), jnp.where(c >= d, 2, 3))
    return jnp.maximum(top, bottom), corner.astype(jnp.int8)


def _pool_backward(corner: Array, gradient: Images) -> tuple[Images]:
    spread = np.s_[:, :, None, :, None]
    won = corner[spread] == jnp.arange(4, dtype=jnp.int8).reshape(2, 1, 2, 1)
    return (rearrange(jnp.where(won, gradient[spread], 0), "n h y w x c -> n (h y) (w x) c"),)


_pool.defvjp(_pool_forward, _pool_backward)
