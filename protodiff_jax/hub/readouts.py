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
    """The last layer, which knows objects, joined with earlier ones, which know texture and shape.

    From a ResNet it takes the last three stages. From a transformer it takes the last class token,
    and the mean patch token at half, three quarters and all of its depth. Each has the same length.
    """
    if layers[-1].ndim == 2:
        parts = list(layers[-3:])
    else:
        patches = [layers[(len(layers) * quarters - 1) // 4][:, 1] for quarters in (2, 3, 4)]
        parts = [layers[-1][:, 0], *patches]
    return unit(jnp.concatenate([unit(part) for part in parts], axis=1))


READOUTS = {"pooled": pooled, "layers": several_layers}
