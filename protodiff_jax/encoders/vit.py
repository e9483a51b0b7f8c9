"""The vision transformer (Dosovitskiy et al., 2021), for running pretrained weights.

Tokens are columns, `[dim, image, token]`, so that a layer is `weight @ tokens`. PyTorch's weights
then need no transposing, and a CPU multiplies wide layers a fifth faster than with tokens as rows.
The parts are separate functions, so that one compiled block can serve every depth.
"""

import dataclasses
import functools
from typing import Any, TypeAlias

import einops
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

Parameters = dict[str, Any]
Tokens: TypeAlias = Float[Array, "dim image token"]


@dataclasses.dataclass(frozen=True)
class Transformer:
    """Pre-norm blocks, as ViT, DINOv2 and both of SigLIP's towers have them.

    Attributes:
      patch: the side of the square of pixels that makes one token.
      heads: of attention.
      epsilon: of the layer norms.
      tanh_gelu: the activation is GELU's approximation by tanh, and not the exact one.
    """

    patch: int
    heads: int
    epsilon: float
    tanh_gelu: bool = False

    def embed(
        self, parameters: Parameters, images: Float[Array, "image height width channel"]
    ) -> Tokens:
        """A token for each patch, after the class token if the model has one."""
        pattern = "i (h p) (w q) c -> (c p q) i (h w)"
        patches = einops.rearrange(images, pattern, p=self.patch, q=self.patch)
        tokens = dense(parameters["patches"], patches)
        if "class_token" in parameters:
            first = einops.repeat(parameters["class_token"], "dim -> dim i 1", i=len(images))
            tokens = jnp.concatenate([first, tokens], axis=2)
        return tokens + parameters["positions"].T[:, None]

    def block(self, parameters: Parameters, tokens: Tokens) -> Tokens:
        """Self-attention and a perceptron, each added to the tokens."""
        normed = self.norm(parameters["attention_norm"], tokens)
        return self.perceptron(parameters, tokens + self.attend(parameters, normed, normed))

    def summarise(self, parameters: Parameters, tokens: Tokens) -> Float[Array, "image 2 dim"]:
        """The first token and the mean patch token, both through the final norm."""
        tokens = self.norm(parameters["norm"], tokens)
        patches = tokens[..., 1:] if "class_token" in parameters else tokens
        return jnp.stack([tokens[..., 0].T, patches.mean(2).T], axis=1)

    def attend(self, parameters: Parameters, askers: Tokens, tokens: Tokens) -> Tokens:
        """What each of the `askers` reads from the `tokens` of its own image."""
        query, key, value = (
            einops.rearrange(dense(parameters[name], x), "(h d) i t -> i h d t", h=self.heads)
            for name, x in (("query", askers), ("key", tokens), ("value", tokens))
        )
        scores = (query * query.shape[2] ** -0.5).swapaxes(2, 3) @ key
        weights = jnp.exp(scores - scores.max(3, keepdims=True))
        read = weights @ value.swapaxes(2, 3) / weights.sum(3, keepdims=True)
        return dense(parameters["attention_out"], einops.rearrange(read, "i h t d -> (h d) i t"))

    def perceptron(self, parameters: Parameters, tokens: Tokens) -> Tokens:
        """The tokens plus a two-layer network of their norm."""
        x = dense(parameters["mlp_in"], self.norm(parameters["mlp_norm"], tokens))
        x = jax.nn.gelu(x) if self.tanh_gelu else 0.5 * x * (1 + jax.lax.erf(x * 0.5**0.5))
        return tokens + dense(parameters["mlp_out"], x)

    def norm(self, parameters: Parameters, tokens: Tokens) -> Tokens:
        """Layer normalisation."""
        normed = jax.nn.standardize(tokens, axis=0, epsilon=self.epsilon)
        return normed * parameters["weight"][:, None, None] + parameters["bias"][:, None, None]


def dense(parameters: Parameters, tokens: Tokens) -> Tokens:
    """An affine layer. It multiplies in the precision of its weight, and sums in float32."""
    weight, columns = parameters["weight"], tokens.reshape(len(tokens), -1)
    return (_product(weight, columns) + parameters["bias"][:, None]).reshape(-1, *tokens.shape[1:])


_dot = functools.partial(jnp.dot, preferred_element_type=jnp.float32)


@jax.custom_vjp
def _product(weight: Array, columns: Array) -> Array:
    return _dot(weight, columns.astype(weight.dtype))


def _forward(weight: Array, columns: Array) -> tuple[Array, tuple[Array, Array]]:
    return _product(weight, columns), (weight, columns)


def _backward(kept: tuple[Array, Array], gradient: Array) -> tuple[Array, Array]:
    """JAX's own rule multiplies in float32, and a CPU is slow to sum over a matrix's first axis."""
    weight, columns = kept
    gradient, columns = gradient.astype(weight.dtype), columns.astype(weight.dtype)
    # XLA would fold a plain transposition back into the product, and widen its operands.
    bits = jax.lax.optimization_barrier(weight.view(f"uint{8 * weight.itemsize}").T.ravel())
    turned = bits.reshape(weight.shape[::-1]).view(weight.dtype)
    of_weight = jnp.einsum("ot,it->oi", gradient, columns, preferred_element_type=jnp.float32)
    return of_weight.astype(weight.dtype), _dot(turned, gradient)


_product.defvjp(_forward, _backward)
