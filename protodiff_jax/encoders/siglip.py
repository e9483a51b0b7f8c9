"""SigLIP (Zhai et al., 2023): two transformers, whose outputs for an image and its caption align.

The logit that a text describes an image is a learnt scale times the cosine of the two outputs.
"""

import dataclasses

import einops
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from protodiff_jax.encoders.vit import Parameters, Tokens, Transformer, dense


@dataclasses.dataclass(frozen=True)
class ImageTower(Transformer):
    """A vision transformer with no class token. One learnt query pools its last tokens."""

    def pool(self, parameters: Parameters, tokens: Tokens) -> Float[Array, "image 2 dim"]:
        """As `summarise`, with the pooled output in the first place."""
        head, normed = parameters["head"], self.norm(parameters["norm"], tokens)
        probe = einops.repeat(head["probe"], "dim -> dim image 1", image=tokens.shape[1])
        pooled = self.perceptron(head, self.attend(head, probe, normed))
        return jnp.stack([pooled[..., 0].T, self.summarise(parameters, tokens)[:, 1]], axis=1)


@dataclasses.dataclass(frozen=True)
class TextTower(Transformer):
    """A transformer over texts that are padded to one length. Padding is not masked."""

    def look_up(self, parameters: Parameters, ids: Int[Array, "text token"]) -> Tokens:
        """A vector for each token of each text."""
        vectors = parameters["words"][ids] + parameters["positions"]
        return einops.rearrange(vectors, "text token dim -> dim text token")

    def pool(self, parameters: Parameters, tokens: Tokens) -> Float[Array, "text dim"]:
        """The last token, through the final norm and an affine layer."""
        return dense(parameters["head"], self.norm(parameters["norm"], tokens[..., -1:]))[..., 0].T
