"""Encoders for examples that are vectors already."""

import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array, Float

from protodiff_jax.encoders.blocks import batch_norm


class Identity(nn.Module):
    """Features as they are."""

    def __call__(self, vectors: Float[Array, "example dim"], train: bool = False) -> Array:
        return vectors.astype(jnp.float32)


class MLP(nn.Module):
    """Blocks of linear map, batch norm, ReLU and dropout 0.2, for gene expression."""

    widths: tuple[int, ...] = (64, 64)
    axis_name: str | None = None

    @nn.compact
    def __call__(self, vectors: Float[Array, "example dim"], train: bool = False) -> Array:
        for width in self.widths:
            vectors = nn.relu(batch_norm(nn.Dense(width)(vectors), train, self.axis_name))
            vectors = nn.Dropout(0.2, deterministic=not train)(vectors)
        return vectors
