"""2×2 max pooling, whose gradient keeps one byte a window."""

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float

Windows = Float[Array, "example height 2 width 2 *rest"]
Pooled = Float[Array, "example height width *rest"]
# The `checkpoint_name` of values that are cheaper to keep than to compute again.
KEPT = "kept"


def max_pool(images: Float[Array, "example height width channel"]) -> Pooled:
    """Drops an odd last row or column. In a tie, the first wins."""
    count, height, width, _ = images.shape
    even = images[:, : height // 2 * 2, : width // 2 * 2]
    return pool_windows(even.reshape(count, height // 2, 2, width // 2, 2, -1))


@jax.custom_vjp
def pool_windows(windows: Windows) -> Pooled:
    """The greatest value over the two axes of length 2."""
    return _forward(windows)[0]


def _forward(windows: Windows) -> tuple[Pooled, Array]:
    a, b, c, d = (windows[:, :, y, :, x] for y in range(2) for x in range(2))
    top, bottom = jnp.maximum(a, b), jnp.maximum(c, d)
    # As arithmetic: inside a loop, XLA would not vectorise a choice among constants.
    row = top < bottom
    column = (row & (c < d)) | (~row & (a < b))
    place = 2 * row.astype(jnp.int8) + column.astype(jnp.int8)
    return jnp.maximum(top, bottom), checkpoint_name(place, KEPT)


def _backward(place: Array, gradient: Pooled) -> tuple[Windows]:
    places = jnp.arange(4, dtype=jnp.int8).reshape(2, 1, 2, *[1] * (gradient.ndim - 3))
    won = jnp.expand_dims(place, (2, 4)) == places
    return (jnp.where(won, jnp.expand_dims(gradient, (2, 4)), 0),)


pool_windows.defvjp(_forward, _backward)
