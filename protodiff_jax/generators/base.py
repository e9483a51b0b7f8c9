"""What a generator is."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from einops import rearrange
from flax import linen as nn
from jaxtyping import Array, Float, PRNGKeyArray

from protodiff_jax.generators.memory import Memory
from protodiff_jax.prototypes import unit

Vectors = Float[Array, "way slot dim"]
Signal = Float[Array, "row dim"]
Condition = Float[Array, "row token dim"]


class Frame(NamedTuple):
    """A task as a generator sees it: one row for each slot of each class, in the signal's units.

    The prototypes are `size` times the sum of `origin` and a signal.
    """

    origin: Signal
    size: Float[Array, "way slot 1"]
    condition: Condition

    def rows(self, vectors: Vectors) -> Signal:
        """Prototypes in these units."""
        return (vectors / self.size).reshape(self.origin.shape)

    def vectors(self, rows: Float[Array, "*sample row dim"]) -> Array:
        """Rows as prototypes."""
        return self.size * rows.reshape(*rows.shape[:-2], *self.size.shape[:2], -1)


class Generator(nn.Module):
    """Turns vanilla prototypes v into a guess at the overfitted ones z*.

    This class maps prototypes to and from the signal. A subclass gives `fit` and `draw`, which
    model the signal given the condition, and starts out predicting zero.

    Attributes:
      residual: the signal is z* − v, and else z* itself.
      signal_scale: if positive, the signal is measured in this share of v's root mean square, and
        the condition is scaled to unit variance. Zero leaves both in the features' units.
      context: the condition also holds two summaries of the task's other prototypes.
      condition: what the condition passes through last, if anything; see `conditions.py`.
      beta: the weight of the generator's own loss beside the queries' cross-entropy.
      samples: how many sets of prototypes `sample` draws.
    """

    residual: bool
    signal_scale: float
    context: bool
    condition: nn.Module | None
    beta: float
    samples: int

    def fit(self, key: PRNGKeyArray, signal: Signal, condition: Condition) -> tuple[Signal, Array]:
        """An estimate of the signal to classify with, and the loss of modelling it."""
        raise NotImplementedError

    def draw(self, key: PRNGKeyArray, condition: Condition) -> Signal:
        """One sample of the signal."""
        raise NotImplementedError

    def __call__(
        self, key: PRNGKeyArray, vanilla: Vectors, residual: Vectors, memory: Memory | None = None
    ) -> tuple[Vectors, Array]:
        """For training, given z* − v: prototypes to classify with, and β times `fit`'s loss."""
        frame = self.frame(vanilla, memory)
        signal = frame.rows(residual if self.residual else vanilla + residual)
        estimate, error = self.fit(key, jax.lax.stop_gradient(signal), frame.condition)
        return frame.vectors(frame.origin + estimate), self.beta * error

    def sample(
        self, key: PRNGKeyArray, vanilla: Vectors, memory: Memory | None = None
    ) -> Float[Array, "sample way slot dim"]:
        """For testing: prototypes from the vanilla ones alone."""
        frame, keys = self.frame(vanilla, memory), jax.random.split(key, self.samples)
        return frame.vectors(jax.vmap(lambda key: self.generate(key, frame))(keys))

    def generate(self, key: PRNGKeyArray, frame: Frame) -> Signal:
        """One sample of the prototypes, in the frame's units."""
        return frame.origin + self.draw(key, frame.condition)

    def frame(self, vanilla: Vectors, memory: Memory | None) -> Frame:
        """The units, and the condition: v, the context, and what v recalls from the memory."""
        own, size = vanilla, jnp.ones_like(vanilla[..., :1])
        if self.signal_scale:
            magnitude = jnp.sqrt(jnp.square(vanilla).mean(-1, keepdims=True) + 1e-12)
            own, size = vanilla / magnitude, self.signal_scale * magnitude
        tokens = [own]
        if self.context:
            others = (1 - jnp.eye(len(own))) / max(len(own) - 1, 1)
            cosines = jnp.einsum("asd,bsd->sab", unit(own), unit(own))
            tokens.append(jnp.einsum("ab,bsd->asd", others, own))
            tokens.append(4 * jnp.einsum("sab,bsd->asd", others * cosines, own))
        if memory is not None:
            length = jnp.sqrt(jnp.square(own).sum(-1, keepdims=True) + 1e-12)
            tokens.extend(memory.recall(vanilla) * length)
        condition = rearrange(tokens, "token way slot dim -> (way slot) token dim")
        if self.condition is not None:
            condition = self.condition(condition)
        origin = vanilla / size if self.residual else jnp.zeros_like(vanilla)
        return Frame(origin.reshape(len(condition), -1), size, condition)
