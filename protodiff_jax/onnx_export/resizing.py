"""`Pixels.prepare` inside an ONNX graph, for an image of any size.

Pillow resizes along one axis and then the other, and rounds after each. A pass is a product with a
matrix of the filter's weights, which the graph builds for the image at hand. ONNX's own Resize
cannot start within a pixel, and runtimes differ in how they smooth.
"""

import functools

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from PIL import Image

from protodiff_jax.data.pixels import LONGEST_SHAPE, PADDING, Pixels
from protodiff_jax.errors import UserError
from protodiff_jax.onnx_export.graph import Graph

_NUMBER = np.float32(0)


def _triangle(gap: Array) -> Array:
    return jnp.maximum(1 - jnp.abs(gap), 0)


def _cubic(gap: Array) -> Array:
    gap = jnp.minimum(jnp.abs(gap), 2)
    return jnp.where(gap < 1, (1.5 * gap - 2.5) * gap**2 + 1, -0.5 * (gap - 1) * (gap - 2) ** 2)


_FILTERS = {int(Image.Resampling.BILINEAR): _triangle, int(Image.Resampling.BICUBIC): _cubic}


def prepare(graph: Graph, pixels: Pixels, image: str) -> str:
    """From uint8 `[height, width, 3]` to uint8 `[1, size, size, 3]`."""
    if pixels.resample not in _FILTERS or pixels.channels != 3 or pixels.invert:
        raise UserError(
            "This classifier cannot be written as ONNX: its encoder takes other than colour images "
            "that are resized by a bilinear or bicubic filter. Export it as a folder."
        )
    shape = graph.cast(graph.add("Shape", image, end=2), np.int32)
    placing = functools.partial(_placing, pixels)
    centres, spreads, shown = graph.call(placing, (shape, np.ones(2, np.int32)))

    def weights(axis: int) -> str:
        """`[new pixel, old pixel]`"""
        length, centre, spread = (
            graph.add("Gather", each, np.int64(axis)) for each in (shape, centres, spreads)
        )
        old = graph.add("Range", np.float32(0.5), graph.cast(length, np.float32), np.float32(1))
        gaps = graph.add("Div", graph.add("Sub", old, centre), spread)
        (found,) = graph.call(_FILTERS[pixels.resample], (gaps, _NUMBER))
        total = graph.add("Max", graph.add("ReduceSum", found, [1]), np.float32(1e-6))
        return graph.add("Div", found, total)

    def rounded(levels: str) -> str:
        return graph.call(lambda x: jnp.floor(x + 0.5).clip(0, 255), (levels, _NUMBER))[0]

    planes = graph.cast(graph.add("Transpose", image, perm=(2, 0, 1)), np.float32)
    planes = rounded(graph.add("MatMul", planes, graph.add("Transpose", weights(1))))
    planes = rounded(graph.add("MatMul", weights(0), planes))
    filled = graph.add("Where", shown, planes, np.float32(PADDING if pixels.whole else 0))
    square = graph.add("Transpose", graph.cast(filled, np.uint8), perm=(1, 2, 0))
    return graph.add("Unsqueeze", square, [0])


def _placing(
    pixels: Pixels, shape: Int[Array, " 2"]
) -> tuple[Float[Array, "2 size 1"], Float[Array, " 2"], Array]:
    """Where each new row and column lies in the image, the filter's widths, and what is no padding.

    The part of the image from `start`, of this `length`, is `resized`, and `cut` pixels go.
    """
    size, length = pixels.size, shape
    if pixels.whole:
        resized = jnp.maximum(size * shape // shape.max(), 1)
        start, cut = jnp.zeros(2), -((size - resized) // 2)
    elif not pixels.resize:
        length, resized = jnp.full(2, shape.min()), jnp.full(2, size)
        start, cut = (shape - length) / 2, jnp.zeros(2)
    else:
        resized = jnp.full(2, pixels.resize)
        if not pixels.stretch:
            length = jnp.minimum(shape, LONGEST_SHAPE * shape.min())
            resized = pixels.resize * length // length.min()
        halve = jnp.round if pixels.rounds_margin else jnp.floor
        start, cut = (shape - length) // 2, halve((resized - size) / 2)
    places, scale = cut[:, None] + np.arange(size) + 0.5, length / resized
    down, across = (places > 0) & (places < resized[:, None])
    centres = start[:, None] + places * scale[:, None]
    return centres[..., None], jnp.maximum(scale, 1), down[:, None] & across
