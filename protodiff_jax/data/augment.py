"""From stored pixels to an encoder's inputs, inside the compiled step."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, UInt8


@dataclass(frozen=True)
class View:
    """How an encoder sees images: at side `size`, with values in [-1, 1].

    Training may take a random crop of at least `min_crop` of the area, and may `flip` it.
    """

    size: int
    min_crop: float = 1.0
    flip: bool = False

    def plain(self, images: UInt8[Array, "example side side channel"]) -> Float[Array, "..."]:
        """Whole images."""
        shape = (len(images), self.size, self.size, images.shape[-1])
        return jax.image.resize(_signed(images), shape, "linear")

    def random(
        self, keys: PRNGKeyArray, images: UInt8[Array, "example side side channel"]
    ) -> Float[Array, "..."]:
        """A random resized crop of each image, by its own key."""
        return jax.vmap(self._crop)(keys, _signed(images))

    def _crop(self, key: PRNGKeyArray, image: Array) -> Array:
        area, stretch, top, left, coin = jax.random.uniform(key, (5,))
        area = self.min_crop + (1 - self.min_crop) * area
        aspect = (4 / 3) ** (2 * stretch - 1) if self.min_crop < 1 else 1.0
        sides = jnp.minimum(jnp.sqrt(area * jnp.array([aspect, 1 / aspect])), 1) * len(image)
        corner = (len(image) - sides) * jnp.array([top, left])
        scale = self.size / sides
        shape = (self.size, self.size, image.shape[-1])
        crop = jax.image.scale_and_translate(image, shape, (0, 1), scale, -corner * scale, "linear")
        return jnp.where(self.flip & (coin < 0.5), crop[:, ::-1], crop)


def _signed(images: Array) -> Array:
    return images.astype(jnp.float32) / 127.5 - 1
