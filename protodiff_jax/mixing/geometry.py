"""What a task's examples say without their labels: principal axes, and nearest neighbours.

The network reads nothing else of the features, so one set of weights serves any encoder.
"""

import math
from typing import NamedTuple

from jaxtyping import Array, Bool, Float, Int

from protodiff_jax.methods import arrays
from protodiff_jax.methods.discriminant import FEW_DIMENSIONS, even_spreads

NEIGHBOURS = 14
EDGE_FACTS, TRAITS = 8, 4
_ROWS_AT_ONCE = 1024
_NO_LINK = -2.0
# An example is vast at this many times the usual distance from the others.
_VAST = 10.0
# Higher than `lda`'s, since a feature may be loud because it tells the classes apart.
_VARIANCE_FLOOR = 1.5


class Space(NamedTuple):
    """The stored examples, which are the support and the pool, on their principal axes.

    `lengths` are squared. `reach` holds each one's greatest and mean cosine to its neighbours.
    """

    origin: Float[Array, " dim"]
    scale: Float[Array, " dim"]
    axes: Float[Array, "lifted axis"]
    energies: Float[Array, " axis"]
    coordinates: Float[Array, "stored axis"]
    lengths: Float[Array, " stored"]
    mask: Bool[Array, " stored"]
    reach: Float[Array, "2 stored"]


class Links(NamedTuple):
    """How some rows relate to the stored examples. A row that `is_stored` is left out of them."""

    coordinates: Float[Array, "row axis"]
    is_stored: Bool[Array, " row"]
    neighbours: Int[Array, "neighbour row"]
    linked: Bool[Array, "neighbour row"]
    edges: Float[Array, "fact neighbour row"]
    traits: Float[Array, "trait row"]


def most_axes(way: int) -> int:
    """How many principal axes are kept."""
    return 256 + way // 2


def survey(
    features: Float[Array, "stored dim"], mask: Bool[Array, " stored"], way: int
) -> tuple[Space, Links]:
    """Stores the unmasked rows, and links every row to them. Masked rows must be finite."""
    xp = arrays.namespace(features)
    origin, scale = _frame(features, mask)
    points = _lifted((features - origin) / scale)
    axes, energies = _principal_axes(points * mask[:, None], most_axes(way))
    coordinates = points @ axes
    stored = coordinates * mask[:, None]
    cosines, neighbours = _nearest(stored, mask, coordinates)
    cosines, neighbours = _without(neighbours == xp.arange(len(mask)), cosines, neighbours)
    lengths = xp.square(stored).sum(1)
    space = Space(origin, scale, axes, energies, stored, lengths, mask, _reach(cosines))
    return space, _links(space, coordinates, mask, cosines, neighbours)


def link(
    space: Space, features: Float[Array, "row dim"], pool: Bool[Array, " stored"]
) -> tuple[Links, Int[Array, " row"]]:
    """Links rows, each without regard to the others.

    A row that repeats an example of the `pool` is taken for that one, whose number is returned.
    """
    xp = arrays.namespace(space.axes)
    coordinates = _lifted((features - space.origin) / space.scale) @ space.axes
    cosines, neighbours = _nearest(space.coordinates, space.mask, coordinates)
    lengths = xp.square(coordinates).sum(1) + space.lengths[neighbours]
    same = pool[neighbours] & (lengths - 2 * cosines < 1e-5)
    twins = xp.take_along_axis(neighbours, same.argmax(0)[None], axis=0)[0]
    return _links(space, coordinates, same.any(0), *_without(same, cosines, neighbours)), twins


def _frame(features: Array, mask: Array) -> tuple[Array, Array]:
    """An origin and a divisor for each feature, on which a vast example has no say."""
    xp, first = arrays.namespace(features), features[mask.argmax()]
    offsets = (features - first) * mask[:, None]
    largest = xp.where(offsets.any(), xp.abs(offsets).max(), 1)
    lengths = xp.square(offsets / largest).sum(1)
    usual = xp.exp(
        xp.log(lengths + 1e-30) @ (lengths > 0) / xp.maximum(arrays.count(lengths > 0), 1)
    )
    kept, size = (mask & (lengths < _VAST**2 * usual))[:, None], largest * xp.sqrt(usual)
    offsets = offsets * kept / size
    centre = offsets.sum(0) / arrays.count(kept)
    centred = (offsets - centre) * kept
    radius = xp.sqrt(xp.square(centred).sum() / arrays.count(kept) + 1e-12)
    spreads = even_spreads(centred / radius, _VARIANCE_FLOOR, True)
    return first + size * centre, size * radius * spreads


def _lifted(centred: Float[Array, "row dim"]) -> Float[Array, "row lifted"]:
    """Directions, seen from above the centre as in `lda`."""
    xp = arrays.namespace(centred)
    height = xp.full_like(centred[:, :1], (FEW_DIMENSIONS / centred.shape[1]) ** 0.5)
    lifted = xp.concatenate([centred, height], axis=1)
    return lifted / xp.linalg.norm(lifted, axis=1, keepdims=True)


def _principal_axes(points: Float[Array, "stored lifted"], most: int) -> tuple[Array, Array]:
    """From the smaller of the two Gram matrices. An axis with no energy is zero."""
    xp = arrays.namespace(points)
    few = len(points) < points.shape[1]
    energies, vectors = arrays.eigh(arrays.gram(points if few else points.T))
    energies, vectors = xp.maximum(energies[-most:], 0), vectors[:, -most:]
    real = energies > 1e-4 + 1e-6 * energies[-1]
    axes = points.T @ vectors / xp.sqrt(energies + 1e-12) if few else vectors
    return axes * real, energies * real


def _nearest(stored: Array, mask: Array, rows: Array) -> tuple[Array, Array]:
    """Cosines and numbers `[neighbour + 1, row]`, found for a block of rows at a time."""

    xp = arrays.namespace(stored)

    def search(block: Array) -> tuple[Array, Array]:
        cosines = xp.where(mask, block @ stored.T, _NO_LINK)
        spare = NEIGHBOURS + 1 - len(stored)
        if spare > 0:
            cosines = xp.pad(cosines, ((0, 0), (0, spare)), constant_values=_NO_LINK)
        return arrays.top_k(cosines, NEIGHBOURS + 1)

    blocks = math.ceil(len(rows) / _ROWS_AT_ONCE)
    size = math.ceil(len(rows) / blocks)
    padded = xp.pad(rows, ((0, blocks * size - len(rows)), (0, 0))).reshape(blocks, size, -1)
    found = arrays.in_turn(search, padded)
    cosines, numbers = (part.reshape(blocks * size, -1)[: len(rows)].T for part in found)
    return cosines, xp.minimum(numbers, len(stored) - 1)


def _without(same: Array, cosines: Array, neighbours: Array) -> tuple[Array, Array]:
    """Drops from each row's list the first that is the `same`, or else the last."""
    xp = arrays.namespace(same)
    passed = xp.arange(NEIGHBOURS)[:, None] >= xp.where(same.any(0), same.argmax(0), NEIGHBOURS)
    return (
        xp.where(passed, cosines[1:], cosines[:-1]),
        xp.where(passed, neighbours[1:], neighbours[:-1]),
    )


def _reach(cosines: Float[Array, "neighbour row"]) -> Float[Array, "2 row"]:
    xp = arrays.namespace(cosines)
    linked = cosines > _NO_LINK
    mean = (cosines * linked).sum(0) / xp.maximum(arrays.count(linked, 0), 1)
    return xp.stack([cosines[0] * linked[0], mean])


def _links(
    space: Space, coordinates: Array, is_stored: Array, cosines: Array, neighbours: Array
) -> Links:
    """Describes edges and rows by cosines, in units of the usual fall from nearest to mean."""
    xp = arrays.namespace(cosines)
    linked, own, theirs = cosines > _NO_LINK, _reach(cosines), space.reach[:, neighbours]
    nearest, mean = space.reach @ (space.mask / arrays.count(space.mask))
    fall = nearest - mean + 1e-3
    gaps = xp.stack([cosines - each for each in (*own, *theirs, mean)]) / fall
    ranks = xp.log(xp.ones_like(cosines).cumsum(0)) - 1
    apart = xp.log(xp.maximum(1 - cosines, 0) + 0.01)
    facts = xp.stack([ranks, apart, 2 * cosines])
    edges = xp.concatenate([xp.clip(gaps, -4, 4), facts]) * linked
    standing = xp.clip((own - xp.stack([nearest, mean])[:, None]) / fall, -4, 4)
    traits = xp.concatenate([standing, apart[:1], is_stored[None]])
    return Links(coordinates, is_stored, neighbours, linked, edges, traits)
