"""Batches as functions of the seed and the step, so that resuming needs no iterator state.

A batch is drawn with row numbers for its `inputs`. `loading.Loader` puts the examples there.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from protodiff_jax.data.dataset import Split
from protodiff_jax.episodes import ClassIndex, EpisodeSpec, index_classes, sample_episode

# Steps are drawn so many at a time, so that the host seldom waits for the device.
_BLOCK = 32


class Examples(NamedTuple):
    """A batch for stage 1. Every example has its own key, as raw key data."""

    inputs: Any
    labels: Any
    keys: Any


class Episodes(NamedTuple):
    """A batch for stage 2. A task's inputs are its support, its queries, then its unlabelled."""

    inputs: Any
    support_labels: Any
    query_labels: Any
    keys: Any
    support_classes: Any  # as the training split numbers them


def _step_keys(key: PRNGKeyArray, step: Array, count: int) -> PRNGKeyArray:
    return jax.random.split(jax.random.fold_in(key, step), count)


def _in_blocks(draw: Callable[[np.ndarray], Any]) -> Callable[[int], Any]:
    @functools.lru_cache(2)
    def block(number: int) -> Any:
        return jax.device_get(draw(np.arange(number * _BLOCK, (number + 1) * _BLOCK)))

    return lambda step: jax.tree.map(lambda array: array[step % _BLOCK], block(step // _BLOCK))


@functools.partial(jax.jit, static_argnums=1)
def _draw_keys(key: PRNGKeyArray, size: int, steps: Array) -> Array:
    return jax.random.key_data(jax.vmap(lambda step: _step_keys(key, step, size))(steps))


def example_batches(key: PRNGKeyArray, split: Split, size: int) -> Callable[[int], Examples]:
    """From a step to its batch. Each epoch is a fresh permutation."""
    count, seed = len(split.labels), np.asarray(jax.random.key_data(key))
    keys = _in_blocks(functools.partial(_draw_keys, key, size))

    @functools.lru_cache(2)
    def order(epoch: int) -> np.ndarray:
        return np.random.default_rng([*seed, epoch]).permutation(count)

    def batch(step: int) -> Examples:
        places = (divmod(place, count) for place in range(step * size, (step + 1) * size))
        rows = np.array([order(epoch)[place] for epoch, place in places])
        return Examples(rows, split.labels[rows], keys(step))

    return batch


@functools.partial(jax.jit, static_argnums=(2, 3))
def _draw_tasks(
    key: PRNGKeyArray, index: ClassIndex, spec: EpisodeSpec, tasks: int, steps: Array
) -> tuple[Any, Array, Array]:
    def draw(step: Array) -> tuple[Any, Array, Array]:
        episode_keys, keys, mix_keys = _step_keys(key, step, 3 * tasks).reshape(3, tasks)
        drawn = jax.vmap(lambda key: sample_episode(key, index, spec))(episode_keys)
        return drawn, jax.random.key_data(keys), jax.random.key_data(mix_keys[0])

    return jax.lax.map(draw, steps)


def episode_batches(
    key: PRNGKeyArray, split: Split, spec: EpisodeSpec, tasks: int, unlabelled: bool = True
) -> Callable[[int], tuple[Episodes, Any]]:
    """From a step to its episodes, and the data of a key for transforming them.

    Leaving out the `unlabelled` examples changes nothing else.
    """
    index = index_classes(split.labels, split.groups)
    draw = _in_blocks(functools.partial(_draw_tasks, key, index, spec, tasks))

    def batch(step: int) -> tuple[Episodes, np.ndarray]:
        drawn, keys, mix_key = draw(step)
        rows = np.concatenate([drawn.support, drawn.query] + [drawn.unlabelled] * unlabelled, 1)
        classes = split.labels[drawn.support]
        return Episodes(rows, drawn.support_labels, drawn.query_labels, keys, classes), mix_key

    return batch
