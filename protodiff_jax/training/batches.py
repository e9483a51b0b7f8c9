"""Batches as functions of the seed and the step, so that resuming needs no iterator state."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from protodiff_jax.episodes import EpisodeSpec, index_classes, sample_episode
from protodiff_jax.training.examples import Pool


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


def _step_keys(key: PRNGKeyArray, step: int, count: int) -> PRNGKeyArray:
    return jax.random.split(jax.random.fold_in(key, step), count)


def example_batches(key: PRNGKeyArray, pool: Pool, size: int) -> Callable[[int], Examples]:
    """From a step to its batch. Each epoch is a fresh permutation."""
    count, seed = len(pool.split.labels), np.asarray(jax.random.key_data(key))

    @functools.lru_cache(2)
    def order(epoch: int) -> np.ndarray:
        return np.random.default_rng([*seed, epoch]).permutation(count)

    keys = jax.jit(lambda step: jax.random.key_data(_step_keys(key, step, size)))

    def batch(step: int) -> Examples:
        places = (divmod(place, count) for place in range(step * size, (step + 1) * size))
        rows = np.array([order(epoch)[place] for epoch, place in places])
        return Examples(pool.values[rows], pool.split.labels[rows], np.asarray(keys(step)))

    return batch


def episode_batches(
    key: PRNGKeyArray,
    pool: Pool,
    spec: EpisodeSpec,
    tasks: int,
    transform: Callable[..., Any] | None = None,
    unlabelled: bool = True,
) -> Callable[[int], Episodes]:
    """From a step to its episodes. Leaving out the `unlabelled` examples changes nothing else."""
    index = index_classes(pool.split.labels, pool.split.groups)

    @jax.jit
    def draw(step: int) -> tuple[Episodes, Array]:
        episode_keys, keys, mix_keys = _step_keys(key, step, 3 * tasks).reshape(3, tasks)
        drawn = jax.vmap(lambda key: sample_episode(key, index, spec))(episode_keys)
        parts = [drawn.support, drawn.query] + [drawn.unlabelled] * unlabelled
        labels = drawn.support_labels, drawn.query_labels
        return Episodes(jnp.concatenate(parts, 1), *labels, jax.random.key_data(keys)), mix_keys[0]

    def batch(step: int) -> Episodes:
        rows, mix_key = draw(step)
        rows = jax.device_get(rows)
        episodes = rows._replace(inputs=pool.values[rows.inputs])
        if transform is None:
            return episodes
        mixed = transform(mix_key, *episodes[:3], way=spec.way)
        return jax.device_get(episodes._replace(inputs=mixed))

    return batch


def shard(batch: Any, devices: int) -> Any:
    """Gives each array of a batch a first axis of devices."""
    return jax.tree.map(lambda array: array.reshape(devices, -1, *array.shape[1:]), batch)
