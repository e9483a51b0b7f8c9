"""MLTI (Yao, Zhang and Finn, 2022): new tasks by interpolating pairs of classes."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PRNGKeyArray, Shaped


@functools.partial(jax.jit, static_argnames="way")
def interpolate_tasks(
    key: PRNGKeyArray,
    inputs: Shaped[Array, "task example ..."],
    support_labels: Int[Array, "task support"],
    query_labels: Int[Array, "task query"],
    *,
    way: int,
) -> Shaped[Array, "task example ..."]:
    """Mixes each class with one class of a partner task, which is another task or itself, evenly.

    A task's inputs are its support and then its queries, both balanced; any further ones stay as
    they are. Images are mixed by CutMix, with one λ ~ Beta(2, 2) a task. Vectors are left for the
    encoder to mix after its first block: each becomes a pair `[2, dim + 1]`, whose last column
    holds λ and 1 − λ.
    """
    tasks = len(inputs)
    # Sorting by these puts the support, then the queries, in blocks of one class each.
    blocks = jnp.concatenate([support_labels, way + query_labels], axis=1)
    count = blocks.shape[1]

    def mix(key: PRNGKeyArray, task: Array) -> Array:
        coin_key, partner_key, pairing_key, share_key, box_key = jax.random.split(key, 5)
        other = (task + jax.random.randint(partner_key, (), 1, max(tasks, 2))) % tasks
        partner = jnp.where(jax.random.bernoulli(coin_key), task, other)
        pairing = jax.random.permutation(pairing_key, way)
        paired = jnp.append(pairing, way + pairing)[blocks[partner]]
        rows = jnp.argsort(paired)[jnp.argsort(jnp.argsort(blocks[task]))]
        own = inputs[task]
        theirs = own.at[:count].set(inputs[partner, rows])
        share = jax.random.beta(share_key, 2.0, 2.0)
        if own.ndim == 2:
            shares = jnp.broadcast_to(jnp.stack([share, 1 - share])[:, None], (len(own), 2, 1))
            return jnp.concatenate([jnp.stack([own, theirs], axis=1), shares], axis=-1)
        return jnp.where(_box(box_key, own.shape[1], 1 - share), theirs, own)

    return jax.vmap(mix)(jax.random.split(key, tasks), jnp.arange(tasks))


def _box(key: PRNGKeyArray, side: int, area: Array) -> Array:
    """A mask of a randomly placed square that covers this share of the image."""
    length = side * jnp.sqrt(area)
    offsets = jnp.arange(side) + 0.5 - jax.random.uniform(key, (2, 1)) * (side - length)
    rows, columns = (offsets >= 0) & (offsets < length)
    return (rows[:, None] & columns)[..., None]
