"""Class means, similarities and logits."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

# Stands for log 0 where minus infinity would turn a gradient into NaN.
IMPOSSIBLE = -1e30


class Prototypes(NamedTuple):
    """Each class as a set of vectors: one for a mean, ten for SetFeat, one a cluster for IMP."""

    vectors: Float[Array, "way slot dim"]
    mask: Bool[Array, "way slot"]

    @classmethod
    def single(cls, vectors: Float[Array, "way dim"]) -> "Prototypes":
        """One vector a class."""
        return cls(vectors[:, None], jnp.ones((len(vectors), 1), bool))


def class_means(
    features: Float[Array, "example dim"],
    labels: Int[Array, " example"],
    way: int,
    mask: Bool[Array, " example"] | None = None,
) -> Float[Array, "way dim"]:
    """The mean of each class's unmasked features; zero for a class with none.

    >>> class_means(jnp.array([[0.0], [2.0], [5.0]]), jnp.array([0, 0, 1]), way=2).tolist()
    [[1.0], [5.0]]
    """
    labels = labels if mask is None else jnp.where(mask, labels, way)
    sums = jax.ops.segment_sum(features, labels, way)
    counts = jax.ops.segment_sum(jnp.ones(len(labels), sums.dtype), labels, way)
    return sums / jnp.maximum(counts, 1)[:, None]


def unit(vectors: Float[Array, "... dim"]) -> Float[Array, "... dim"]:
    """Scales vectors to length 1. Zero stays zero, with a finite gradient."""
    return vectors * inverse_lengths(vectors)


def inverse_lengths(vectors: Float[Array, "... dim"]) -> Float[Array, "... 1"]:
    """What `unit` multiplies by. Scaling a product instead saves a pass over the vectors."""
    return jax.lax.rsqrt(jnp.square(vectors).sum(-1, keepdims=True) + 1e-12)


@jax.custom_jvp
def greatest(values: Float[Array, "... choice"]) -> Float[Array, "..."]:
    """The maximum over the last axis. Its gradient goes to the first greatest entry.

    That of `max` divides by how many entries equal the maximum. If the compiler computes them a
    second time and rounds otherwise, none does, and the gradient is NaN.
    """
    return values.max(-1)


@greatest.defjvp
def _greatest_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (values,), (changes,) = primals, tangents
    won = jnp.arange(values.shape[-1]) == values.argmax(-1, keepdims=True)
    return greatest(values), jnp.where(won, changes, 0).sum(-1)


def squared_distances(
    rows: Float[Array, "row dim"], columns: Float[Array, "column dim"]
) -> Float[Array, "row column"]:
    """‖row − column‖² for every pair, as one matrix product."""
    lengths = jnp.square(rows).sum(-1)[:, None] + jnp.square(columns).sum(-1)
    return jnp.maximum(lengths - 2 * jnp.matmul(rows, columns.T, precision="highest"), 0)


def cosine_logits(
    queries: Float[Array, "query dim"],
    prototypes: Float[Array, "way dim"],
    temperature: float | Array = 10.0,
) -> Float[Array, "query way"]:
    """temperature · cos(query, prototype), as in Meta-Baseline (Chen et al., 2021)."""
    return temperature * inverse_lengths(queries) * (queries @ unit(prototypes).T)


def euclidean_logits(
    queries: Float[Array, "query dim"], prototypes: Float[Array, "way dim"]
) -> Float[Array, "query way"]:
    """−‖query − prototype‖², as in ProtoNet (Snell et al., 2017)."""
    return -squared_distances(queries, prototypes)


def cross_entropy(logits: Float[Array, "query way"], labels: Int[Array, " query"]) -> Array:
    """The mean of −log softmax(logits)[label]."""
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], axis=1).mean()


def accuracy(logits: Float[Array, "query way"], labels: Int[Array, " query"]) -> Array:
    """The percentage of queries whose largest logit is their label's."""
    return 100 * (logits.argmax(-1) == labels).mean()


def by_class(
    vectors: Float[Array, "example dim"],
    labels: Int[Array, " example"],
    mask: Bool[Array, " example"],
    way: int,
    slots: int,
) -> Prototypes:
    """Deals the unmasked vectors into the slots of their classes."""
    labels = jnp.where(mask, labels, way)
    order = jnp.argsort(labels)
    ordered = labels[order]
    place = (ordered, jnp.arange(len(labels)) - jnp.searchsorted(ordered, ordered))
    empty = jnp.zeros((way, slots, vectors.shape[-1]), vectors.dtype)
    return Prototypes(
        empty.at[place].set(vectors[order], mode="drop"),
        jnp.zeros((way, slots), bool).at[place].set(True, mode="drop"),
    )


def slot_distances(
    queries: Float[Array, "query dim"], prototypes: Prototypes
) -> Float[Array, "query way slot"]:
    """Squared distances to every slot; vast for a masked one."""
    flat = prototypes.vectors.reshape(-1, queries.shape[-1])
    distances = squared_distances(queries, flat).reshape(len(queries), *prototypes.mask.shape)
    return jnp.where(prototypes.mask, distances, -IMPOSSIBLE)
