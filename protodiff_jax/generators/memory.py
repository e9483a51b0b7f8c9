"""A generator's memory of the training classes' means.

One example shows its class and its own accidents together. The part of it that resembles class
means is the likelier to be shared by the class, so what it recalls points towards the true mean.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from protodiff_jax.prototypes import IMPOSSIBLE, unit

Vectors = Float[Array, "way slot dim"]
# These give the three read-outs like lengths. The generator learns how much of each to take.
_BROAD_LENGTH = 0.3
_SHARPNESSES = (8.0, 20.0)


@dataclasses.dataclass(frozen=True, eq=False)
class Memory:
    """The training classes' means, which are never trained, and how a generator uses them.

    Attributes:
      blend: how far `blend_shifts` may move a training class; 0 for not at all.
      blend_floor: the least move, as a share of the greatest.
      blend_partners: a class moves towards the mean of so many.
      blend_affinity: if positive, they are drawn by a softmax of this times their cosines to it.
      gate: the limit of `familiarity`; 0 for no gate.
      shot: the correction is whole for a class of so many examples, or fewer.
      fade: beyond that, it shrinks with this power of their number.
      means: none until a stage's weights are at hand.
      forgotten: the classes that may not be recalled.
    """

    blend: float = 0.0
    blend_floor: float = 1.0
    blend_partners: int = 4
    blend_affinity: float = 0.0
    gate: float = 0.0
    shot: int = 1
    fade: float = 0.0
    means: Any = None
    forgotten: Bool[Array, " classes"] | None = None

    def holding(self, means: Float[ArrayLike, "classes dim"]) -> "Memory":
        """This memory, of these classes."""
        return dataclasses.replace(self, means=jnp.asarray(means))

    def without(self, classes: Int[Array, " example"]) -> "Memory":
        """Hides a training task's own classes, since a test's classes are never in the memory."""
        forgotten = (jnp.arange(len(self.means))[:, None] == classes).any(1)
        return dataclasses.replace(self, forgotten=forgotten)

    def recall(self, vanilla: Vectors) -> Float[Array, "token way slot dim"]:
        """Three sums of the class means' directions, from a broad one to a narrow one.

        The weights are the cosines to the prototype, and two softmaxes of them. Directions are
        taken from the centre of the memory.
        """
        means = self.means.reshape(-1, *vanilla.shape[1:])
        centre = means.mean(0)
        directions = unit(means - centre)
        cosines = jnp.einsum("wsd,csd->wsc", unit(vanilla - centre), directions)
        kept = jnp.ones(len(means), bool) if self.forgotten is None else ~self.forgotten
        weights = [_BROAD_LENGTH * unit(cosines * kept)] + [
            jax.nn.softmax(jnp.where(kept, sharpness * cosines, IMPOSSIBLE)) * kept
            for sharpness in _SHARPNESSES
        ]
        return jnp.einsum("twsc,csd->twsd", jnp.stack(weights), directions)

    def trust(self, vanilla: Vectors, shots: ArrayLike) -> Float[Array, "#way 1 1"]:
        """The share of its correction that each class takes, given its number of examples.

        The more examples a class has, the less their mean is off, and the less the memory knows
        better.
        """
        share = (self.shot / jnp.maximum(shots, self.shot)).reshape(-1, 1, 1) ** self.fade
        return share * self.familiarity(vanilla) if self.gate else share

    def familiarity(self, vanilla: Vectors) -> Array:
        """From 1 for a task like the training classes' to 0 for one from another domain.

        Seen from the memory's centre, the classes of a familiar task lie all around, and those of
        another domain lie together on one side, where they all recall the same things. The result
        falls to 0 as their mean cosine to each other rises from half of `gate` to `gate`.
        """
        way = len(vanilla)
        directions = unit(vanilla.reshape(way, -1) - self.means.mean(0))
        together = (jnp.square(directions.sum(0)).sum() - way) / max(way * (way - 1), 1)
        return jnp.clip(2 - 2 * together / self.gate, 0, 1)

    def blend_shifts(
        self, key: PRNGKeyArray, classes: Int[Array, " way"]
    ) -> Float[Array, "way dim"]:
        """For each class, a shift towards the mean of a few random classes.

        An encoder pushes the classes that it was trained on apart, so to them the other classes are
        only a source of error. An unseen class is a blend of several of them, and so is a shifted
        one.
        """
        partner_key, share_key = jax.random.split(key)
        partners = self._partners(partner_key, classes)
        least = self.blend_floor * self.blend
        shares = least + (self.blend - least) * jax.random.uniform(share_key, (len(classes), 1))
        return shares * (self.means[partners].mean(1) - self.means[classes])

    def _partners(
        self, key: PRNGKeyArray, classes: Int[Array, " way"]
    ) -> Int[Array, "way partner"]:
        shape = (len(classes), self.blend_partners)
        if not self.blend_affinity:
            return jax.random.randint(key, shape, 0, len(self.means))
        directions = unit(self.means - self.means.mean(0))
        cosines = directions[classes] @ directions.T
        is_own = classes[:, None] == jnp.arange(len(self.means))
        logits = jnp.where(is_own, IMPOSSIBLE, self.blend_affinity * cosines)
        return jax.random.categorical(key, logits[:, None], shape=shape)
