"""What the paper's ablation tells a generator about a class, in place of its vanilla prototype."""

import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array, Float

from protodiff_jax.prototypes import unit

Tokens = Float[Array, "row token dim"]


class Nothing(nn.Module):
    """Zeros. With a residual, the vanilla prototype is still added to what is generated."""

    def __call__(self, tokens: Tokens) -> Tokens:
        return jnp.zeros_like(tokens)


class Embedding(nn.Module):
    """A learnt class embedding.

    A class never seen has no row in a table. So it gets a mixture of the rows, weighted by the
    softmax of its prototype's cosine to a learnt key for each. There are as many rows as
    miniImageNet has training classes.
    """

    rows: int = 64
    temperature: float = 10.0

    @nn.compact
    def __call__(self, tokens: Tokens) -> Tokens:
        shape = (self.rows, tokens.shape[-1])
        # Short keys turn quickly. Starting alike, rows and keys make the mixture resemble v.
        keys = self.param("keys", nn.initializers.normal(0.02), shape)
        table = self.param("table", lambda _: keys / 0.02)
        return nn.softmax(self.temperature * unit(tokens) @ unit(keys).T) @ table


CONDITIONS: dict[str, nn.Module | None] = {
    "vanilla": None,
    "none": Nothing(),
    "embedding": Embedding(),
}
