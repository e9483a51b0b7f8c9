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
Moments = tuple[Float[Array, " filter"], Float[Array, " filter"]]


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
# The same outputs, with each corner of the pooling windows in four rows of its own.
_BY_CORNER = "(a y b x) point -> (y x a b) point"


def convolve(images: Images, kernel: Kernel, lowering: str = "auto") -> Images:
    """A 3×3 convolution that keeps the size. `lowering` is `auto`, `native` or `matmul`."""
    count, height, width, channels = images.shape
    kernel = kernel.astype(images.dtype)
    if not _by_matmul(lowering):
        layout = ("NHWC", "HWIO", "NHWC")
        return jax.lax.conv_general_dilated(
            images, kernel, (1, 1), "SAME", dimension_numbers=layout
        )
    if _suits_winograd(images):
        rows, columns = -(-height // 4), -(-width // 4)
        tiles = _OUTPUT @ _winograd(images, kernel, rows, columns)
        maps = rearrange(
            tiles, "(y x) (n h w c) -> n (h y) (w x) c", y=4, n=count, h=rows, w=columns
        )
        return maps[:, :height, :width]
    padded = jnp.pad(images, ((0, 0), (1, 1), (1, 1), (0, 0)))
    shifts = [padded[:, y : y + height, x : x + width] for y in range(3) for x in range(3)]
    patches = jnp.concatenate(shifts, axis=-1).reshape(-1, 9 * channels)
    return (patches @ kernel.reshape(9 * channels, -1)).reshape(count, height, width, -1)


def max_pool(images: Images) -> Images:
    """2×2 max pooling, which drops an odd last row or column. In a tie, the first wins."""
    count, height, width, _ = images.shape
    even = images[:, : height // 2 * 2, : width // 2 * 2].reshape(
        count, height // 2, 2, width // 2, 2, -1
    )
    return _pool(even)


def convolve_and_pool(
    images: Images, kernel: Kernel, lowering: str = "auto", *, moments: bool
) -> tuple[Images, Moments | None]:
    """`max_pool(convolve(…))`, and if asked each filter's mean and mean square before the pool.

    On a CPU the convolution's outputs are made in the order that the pool reads them.
    """
    _, height, width, _ = images.shape
    if _by_matmul(lowering) and _suits_winograd(images):
        return _pooled_winograd(images, kernel, moments)
    if _by_matmul(lowering) and images.dtype == jnp.float32 and height % 2 == width % 2 == 0:
        return _pooled_patches(images, kernel, moments)
    maps = convolve(images, kernel, lowering)
    return max_pool(maps), _moments(maps, maps[..., 0].size) if moments else None


def _by_matmul(lowering: str) -> bool:
    choices = {"auto": jax.default_backend() == "cpu", "native": False, "matmul": True}
    return choose(choices, lowering, "lowering")


def _suits_winograd(images: Images) -> bool:
    """Its transforms lose too many digits in half precision."""
    return images.shape[3] >= 16 and images.shape[1] >= 4 and images.dtype == jnp.float32


def _moments(maps: Array, count: int) -> Moments:
    values = maps.reshape(-1, maps.shape[-1]).astype(jnp.float32)
    return values.sum(0) / count, jnp.square(values).sum(0) / count


def _winograd(images: Images, kernel: Kernel, rows: int, columns: int) -> Float[Array, "36 value"]:
    """The products for so many rows and columns of 4×4 tiles, before the output transform."""
    _, height, width, channels = images.shape
    margins = (0, 0), (1, 4 * rows + 3 - height), (1, 4 * columns + 3 - width), (0, 0)
    blocks = rearrange(jnp.pad(images, margins), "n (h y) (w x) c -> y x n h w c", y=4, x=4)

    def part(down: int, right: int) -> Array:
        """A 6×6 input tile is one 4×4 block, and two rows or columns of its three neighbours."""
        return blocks[
            : 4 - 2 * down, : 4 - 2 * right, :, down : down + rows, right : right + columns
        ]

    tiles = jnp.concatenate([jnp.concatenate([part(down, 0), part(down, 1)], 1) for down in (0, 1)])
    points = (_INPUT @ tiles.reshape(36, -1)).reshape(36, -1, channels)
    weights = (_KERNEL @ kernel.reshape(9, -1)).reshape(36, channels, -1)
    return (points @ weights).reshape(36, -1)


def _pooled_winograd(
    images: Images, kernel: Kernel, moments: bool
) -> tuple[Images, Moments | None]:
    count, height, width, _ = images.shape
    # An odd last row or column counts only towards the moments.
    rows, columns = (-(-(side if moments else side // 2 * 2) // 4) for side in (height, width))
    output = rearrange(_OUTPUT, _BY_CORNER, a=2, y=2, b=2)
    maps = (output @ _winograd(images, kernel, rows, columns)).reshape(-1, kernel.shape[-1])
    pattern = "(a b n h w) c -> n (h a) (w b) c"
    pooled = rearrange(_greatest(*jnp.split(maps, 4)), pattern, a=2, b=2, h=rows, w=columns)
    pooled = pooled[:, : height // 2, : width // 2]
    if not moments:
        return pooled, None
    inside = np.outer(np.arange(4 * rows) < height, np.arange(4 * columns) < width)
    inside = rearrange(inside, "(h y) (w x) -> (y x) (h w)", y=4, x=4).astype(np.float32)
    mask = rearrange(inside, _BY_CORNER, a=2, y=2, b=2)[:, None, :, None]
    return pooled, _moments(
        maps.reshape(16, count, rows * columns, -1) * mask, count * height * width
    )


def _pooled_patches(images: Images, kernel: Kernel, moments: bool) -> tuple[Images, Moments | None]:
    count, height, width, channels = images.shape
    padded = jnp.pad(images, ((0, 0), (1, 1), (1, 1), (0, 0)))
    pairs = padded.reshape(count, height // 2 + 1, 2, width // 2 + 1, 2 * channels)
    fours = jnp.concatenate([pairs[..., :-1, :], pairs[..., 1:, :]], -1)

    def patches(y: int, x: int) -> Array:
        threes = fours[..., x * channels : (x + 3) * channels]
        rows = [threes[:, row // 2 : row // 2 + height // 2, row % 2] for row in range(y, y + 3)]
        return jnp.concatenate(rows, -1).reshape(-1, 9 * channels)

    corners = [patches(y, x) for y in range(2) for x in range(2)]
    matrix = kernel.reshape(9 * channels, -1)
    pooled = _greatest(*(corner @ matrix for corner in corners))
    pooled = pooled.reshape(count, height // 2, width // 2, -1)
    if not moments:
        return pooled, None
    # The outputs' moments follow from the patches' own, which are far fewer numbers.
    mean = jnp.stack([corner.mean(0) for corner in corners]).mean(0)
    products = jnp.stack([corner.T @ corner / len(corner) for corner in corners]).mean(0)
    return pooled, (mean @ matrix, (products @ matrix * matrix).sum(0))


def _winner(a: Array, b: Array, c: Array, d: Array) -> tuple[Array, Array]:
    """The greatest of four, and its place, which is all that the gradient needs to keep."""
    top, bottom = jnp.maximum(a, b), jnp.maximum(c, d)
    place = jnp.where(top >= bottom, jnp.where(a >= b, 0, 1), jnp.where(c >= d, 2, 3))
    return jnp.maximum(top, bottom), place.astype(jnp.int8)


@jax.custom_vjp
def _greatest(a: Array, b: Array, c: Array, d: Array) -> Array:
    return _winner(a, b, c, d)[0]


_greatest.defvjp(_winner, lambda place, gradient: tuple((place == n) * gradient for n in range(4)))


@jax.custom_vjp
def _pool(windows: Float[Array, "example height 2 width 2 channel"]) -> Images:
    return _pool_forward(windows)[0]


def _pool_forward(windows: Array) -> tuple[Images, Array]:
    return _winner(*(windows[:, :, y, :, x] for y in range(2) for x in range(2)))


def _pool_backward(place: Array, gradient: Images) -> tuple[Array]:
    spread = np.s_[:, :, None, :, None]
    won = place[spread] == jnp.arange(4, dtype=jnp.int8).reshape(2, 1, 2, 1)
    return (jnp.where(won, gradient[spread], 0),)


_pool.defvjp(_pool_forward, _pool_backward)
