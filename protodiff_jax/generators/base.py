"""What a generator is."""

import jax
import jax.numpy as jnp
from einops import rearrange
from flax import linen as nn
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from protodiff_jax.generators.memory import recall
from protodiff_jax.prototypes import unit

Vectors = Float[Array, "way slot dim"]
Signal = Float[Array, "row dim"]
Condition = Float[Array, "row token dim"]
Forgotten = Bool[Array, " classes"] | None


class Generator(nn.Module):
    """Turns vanilla prototypes v into a guess at the overfitted ones z*.

    This class maps prototypes to and from the signal. A subclass models the signal given the
    condition, one row for each slot of each class, and starts out predicting zero. Where the
    parameters hold a `memory` of the training classes' means, which is never trained, the
    condition includes what the prototype recalls from it.

    Attributes:
      residual: the signal is z* − v, and else z* itself.
      signal_scale: if positive, the signal is measured in this share of v's root mean square, and
        the condition is scaled to unit variance. Zero leaves both in the features' units.
      context: the condition also holds two summaries of the task's other prototypes.
      condition: one of `conditions.CONDITIONS`, which the condition passes through last.
      beta: the weight of the generator's own loss beside the queries' cross-entropy.
      samples: how many sets of prototypes `sample` draws.
    """

    residual: bool
    signal_scale: float
    context: bool
    condition: nn.Module
    beta: float
    samples: int

    def fit(self, key: PRNGKeyArray, signal: Signal, condition: Condition) -> tuple[Signal, Array]:
        """An estimate of the signal to classify with, and the loss of modelling it."""
        raise NotImplementedError

    def draw(self, key: PRNGKeyArray, condition: Condition) -> Signal:
        """One sample of the signal."""
        raise NotImplementedError

    def __call__(
        self,
        key: PRNGKeyArray,
        vanilla: Vectors,
        overfitted: Vectors,
        forgotten: Forgotten = None,
    ) -> tuple[Vectors, Array]:
        """For training: prototypes to classify with, and the weighted loss."""
        origin, size, condition = self._frame(vanilla, forgotten)
        signal = jax.lax.stop_gradient((overfitted - origin) / size)
        estimate, loss = self.fit(key, signal.reshape(len(condition), -1), condition)
        return origin + size * estimate.reshape(vanilla.shape), self.beta * loss

    def sample(self, key: PRNGKeyArray, vanilla: Vectors) -> Float[Array, "sample way slot dim"]:
        """For testing: prototypes from the vanilla ones alone."""
        origin, size, condition = self._frame(vanilla)
        signals = jax.vmap(lambda key: self.draw(key, condition))(
            jax.random.split(key, self.samples)
        )
        return origin + size * signals.reshape(-1, *vanilla.shape)

    def _frame(
        self, vanilla: Vectors, forgotten: Forgotten = None
    ) -> tuple[Vectors, Array | float, Condition]:
        size: Array | float = 1.0
        own = vanilla
        if self.signal_scale:
            magnitude = jnp.sqrt(jnp.square(vanilla).mean(-1, keepdims=True) + 1e-12)
            own, size = vanilla / magnitude, self.signal_scale * magnitude
        tokens = [own]
        if self.context:
            others = (1 - jnp.eye(len(own))) / max(len(own) - 1, 1)
            cosines = jnp.einsum("asd,bsd->sab", unit(own), unit(own))
            tokens.append(jnp.einsum("ab,bsd->asd", others, own))
            tokens.append(4 * jnp.einsum("sab,bsd->asd", others * cosines, own))
        if self.has_variable("params", "memory"):
            memory: Array = jax.lax.stop_gradient(self.get_variable("params", "memory"))
            recalled = recall(vanilla, memory.reshape(-1, *vanilla.shape[1:]), forgotten)
            tokens.extend(recalled * jnp.sqrt(jnp.square(own).sum(-1, keepdims=True) + 1e-12))
        condition = rearrange(tokens, "token way slot dim -> (way slot) token dim")
        return (
            vanilla if self.residual else jnp.zeros_like(vanilla),
            size,
            self.condition(condition),
        )
