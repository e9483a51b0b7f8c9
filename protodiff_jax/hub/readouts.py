"""From a network's layers to one vector an image.

A ResNet's layers are its stages' averages, `[image, dim]`. A transformer's are each block's class
token and mean patch token, `[image, 2, dim]`.
"""

import jax.numpy as jnp
from jaxtyping import Array, Float

from protodiff_jax.prototypes import unit


def pooled(layers: tuple[Array, ...]) -> Float[Array, "image dim"]:
    """The model's own output: the last class token, or the last stage's average."""
    return layers[-1][:, 0] if layers[-1].ndim == 3 else layers[-1]


def several_layers(layers: tuple[Array, ...]) -> Float[Array, "image dim"]:
    """Late layers, which know objects, joined with earlier ones, which know texture and colour."""
    parts = [unit(layer).reshape(len(layer), -1) for layer in layers[-2:]]
    return unit(jnp.concatenate(parts, axis=1))


READOUTS = {"pooled": pooled, "layers": several_layers}
