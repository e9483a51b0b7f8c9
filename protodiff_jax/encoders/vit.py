"""The vision transformer (Dosovitskiy et al., 2021), with DINOv2's layer scale as an option."""

import einops
import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float


class ViT(nn.Module):
    """Patches and a class token through pre-norm blocks; the features are the class token.

    After each block, the class token and the mean patch token, both through the final norm, are
    sown in the `intermediates` collection as `layers`, with shape `[image, 2, width]`.
    """

    patch: int = 16
    width: int = 768
    depth: int = 12
    heads: int = 12
    mlp_width: int = 3072
    layer_scale: bool = False
    epsilon: float = 1e-6

    @nn.compact
    def __call__(
        self, x: Float[Array, "image height width channel"], train: bool = False
    ) -> Float[Array, "image dim"]:
        x = einops.rearrange(x, "i (h p) (w q) c -> i (h w) (p q c)", p=self.patch, q=self.patch)
        x = nn.Dense(self.width, name="patches")(x)
        small = nn.initializers.normal(0.02)
        token = self.param("class_token", small, (1, 1, self.width))
        x = jnp.concatenate([jnp.repeat(token, len(x), axis=0), x], axis=1)
        x = x + self.param("positions", small, (1, *x.shape[1:]))
        norm = nn.LayerNorm(self.epsilon, name="norm")
        for index in range(self.depth):
            x = _Block(
                self.heads, self.mlp_width, self.layer_scale, self.epsilon, name=f"block{index}"
            )(x)
            summary = jnp.stack([norm(x[:, 0]), norm(x[:, 1:]).mean(1)], axis=1)
            self.sow("intermediates", "layers", summary)
        return norm(x[:, 0])


class _Block(nn.Module):
    heads: int
    mlp_width: int
    layer_scale: bool
    epsilon: float

    @nn.compact
    def __call__(self, x: Float[Array, "image token dim"]) -> Float[Array, "image token dim"]:
        width = x.shape[-1]

        def scaled(y: Array, name: str) -> Array:
            return y * self.param(name, nn.initializers.ones, (width,)) if self.layer_scale else y

        y = nn.LayerNorm(self.epsilon, name="attention_norm")(x)
        query, key, value = (
            einops.rearrange(nn.Dense(width, name=name)(y), "i t (h d) -> i h t d", h=self.heads)
            for name in ("query", "key", "value")
        )
        weights = nn.softmax(query * query.shape[-1] ** -0.5 @ key.swapaxes(-1, -2))
        y = einops.rearrange(weights @ value, "i h t d -> i t (h d)")
        x = x + scaled(nn.Dense(width, name="attention_out")(y), "attention_scale")

        y = nn.Dense(self.mlp_width, name="mlp_in")(nn.LayerNorm(self.epsilon, name="mlp_norm")(x))
        y = 0.5 * y * (1 + jax.lax.erf(y * 0.5**0.5))
        return x + scaled(nn.Dense(width, name="mlp_out")(y), "mlp_scale")
