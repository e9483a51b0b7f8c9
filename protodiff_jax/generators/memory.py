"""Recall: what the training classes that resemble a prototype look like.

One example shows its class and its own accidents together. The part of it that resembles class
means is the likelier to be shared by the class, so these read-outs point towards the true mean.
"""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from protodiff_jax.prototypes import unit


def recall(
    vanilla: Float[Array, "way slot dim"],
    memory: Float[Array, "classes slot dim"],
    forgotten: Bool[Array, " classes"] | None = None,
) -> Float[Array, "token way slot dim"]:
    """Three sums of the class means' directions, from a broad one to a narrow one.

    The weights are the cosine to the prototype, its positive part, and that part's cube, each
    scaled to length 1. Directions are taken from the centre of the memory. Training must mark the
    task's own classes as `forgotten`: a test's classes are never in the memory.

    >>> memory = jnp.array([[[1.0, 0.0]], [[-1.0, 0.0]]])
    >>> recall(jnp.array([[[3.0, 4.0]]]), memory)[1, 0, 0].round(3).tolist()
    [1.0, 0.0]
    """
    centre = memory.mean(0)
    directions = unit(memory - centre)
    cosines = jnp.einsum("wsd,csd->wsc", unit(vanilla - centre), directions)
    cosines = unit(cosines if forgotten is None else jnp.where(forgotten, 0, cosines))
    alike = jnp.maximum(cosines, 0)
    return jnp.einsum("twsc,csd->twsd", unit(jnp.stack([cosines, alike, alike**3])), directions)
