"""Scores a method on many episodes of features, each encoded once."""

import dataclasses
import functools
import math
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from protodiff_jax.episodes import (
    ClassIndex,
    Episode,
    EpisodeSpec,
    check_sizes,
    make_task,
    sample_episode,
)
from protodiff_jax.methods.base import Method
from protodiff_jax.prototypes import IMPOSSIBLE, accuracy
from protodiff_jax.runtime import backend, sharding

# The episodes that a device scores at once hold at most about so many feature values. On a CPU
# fewer are faster, since they stay in its cache, unless the method has as many weights to read.
_VALUES_AT_ONCE = 4_000_000
_VALUES_IN_CACHE = 200_000
_EPISODES_AT_ONCE = 50


def _keys(seed: int | Array, stream: int, numbers: Array) -> PRNGKeyArray:
    key = jax.random.fold_in(jax.random.key(seed), stream)
    return jax.vmap(jax.random.fold_in, (None, 0))(key, numbers)


@functools.partial(jax.jit, static_argnums=1)
def _draw(index: ClassIndex, spec: EpisodeSpec, seed: int, first: int) -> Episode:
    keys = _keys(seed, 0, first + jnp.arange(_EPISODES_AT_ONCE))
    return jax.vmap(lambda key: sample_episode(key, index, spec))(keys)


def draw_episodes(index: ClassIndex, spec: EpisodeSpec, count: int, seed: int) -> Episode:
    """`count` stacked episodes. Episode n depends on the seed and n alone."""
    check_sizes(index, spec)
    parts = [_draw(index, spec, seed, first) for first in range(0, count, _EPISODES_AT_ONCE)]
    return jax.tree.map(lambda *arrays: jax.device_put(np.concatenate(arrays)[:count]), *parts)


def score_episodes(
    method: Method,
    features: ArrayLike,
    episodes: Episode,
    spec: EpisodeSpec,
    *,
    seed: int = 0,
    transductive: bool = False,
) -> np.ndarray:
    """The accuracy on each episode, in percent. Hosts and their devices share the work.

    Weights that `method` holds in a `jax.tree_util.Partial` can change without recompilation.
    """
    return mark_episodes(method, features, episodes, spec, seed=seed, transductive=transductive)[0]


def mark_episodes(
    method: Method,
    features: ArrayLike,
    episodes: Episode,
    spec: EpisodeSpec,
    *,
    seed: int = 0,
    transductive: bool = False,
) -> tuple[np.ndarray, np.ndarray]:
    """`score_episodes`, and whether each query was labelled rightly.

    Episodes of all sizes share one compiled program. Only a method that would be misled by classes
    with no example is compiled for each number of classes.
    """
    episodes = jax.device_get(episodes)
    ways = np.full(len(episodes.query), spec.way)
    if spec.least_way and not method.skips_empty_classes:
        ways = np.where(episodes.support >= 0, episodes.support_labels, 0).max(1) + 1
    marks = np.empty((len(ways), 1 + episodes.query.shape[1]), np.float32)
    for way in np.unique(ways):
        numbers, own = np.flatnonzero(ways == way), dataclasses.replace(spec, way=int(way))
        marks[numbers] = _scorer(method, features, episodes, own, seed, transductive, len(numbers))(
            numbers
        )
    return marks[:, 0].copy(), marks[:, 1:] > 0


def timed_scores(
    method: Method, features: ArrayLike, episodes: Episode, spec: EpisodeSpec, *, seed: int = 0
) -> tuple[np.ndarray, float, float]:
    """`score_episodes`, with its seconds of wall time and of CPU time, compilation left out."""
    numbers = np.arange(len(episodes.query))
    mark = _scorer(method, features, episodes, spec, seed, False, len(numbers))
    mark(numbers[:1])
    wall, processor = time.perf_counter(), time.process_time()
    scores = mark(numbers)[:, 0]
    return scores, time.perf_counter() - wall, time.process_time() - processor


def _scorer(
    method: Method,
    features: ArrayLike,
    episodes: Episode,
    spec: EpisodeSpec,
    seed: int,
    transductive: bool,
    total: int,
) -> Callable[[np.ndarray], np.ndarray]:
    """From up to `total` episodes' numbers to their marks: the accuracy, then each query's hit."""
    functions = [f if isinstance(f, Partial) else Partial(f) for f in (method.fit, method.score)]
    shared = sharding.to_workers((*functions, features, seed))
    episodes = jax.device_get(episodes)
    weights = sum(np.size(leaf) for leaf in jax.tree.leaves(functions))
    most = _episodes_at_once(episodes, np.shape(features)[1], weights)
    # A chunk is a few groups, taken in turn. Equal ones leave little padding.
    share = math.ceil(total / len(sharding.workers()))
    groups = min(_EPISODES_AT_ONCE // most, math.ceil(share / most))
    size = groups * math.ceil(share / math.ceil(share / (groups * most)) / groups)
    score = functools.partial(sharding.on_workers(_score, spec, transductive, groups), shared)

    def mark(numbers: np.ndarray) -> np.ndarray:
        rows = numbers, jax.tree.map(lambda array: array[numbers], episodes)
        return sharding.map_rows(score, rows, size)

    return mark


def _episodes_at_once(episodes: Episode, dim: int, weights: int) -> int:
    examples = sum(
        part.shape[1] for part in (episodes.support, episodes.query, episodes.unlabelled)
    )
    room = _VALUES_AT_ONCE
    if backend.on_cpu():
        room = min(room, max(_VALUES_IN_CACHE, weights))
    return min(_EPISODES_AT_ONCE, max(1, room // (examples * max(dim, examples))))


def _score(
    spec: EpisodeSpec,
    transductive: bool,
    groups: int,
    shared: tuple[Partial, Partial, Array, int],
    chunk: tuple[Array, Episode],
) -> Array:
    fit, score, features, seed = shared

    def score_one(key: PRNGKeyArray, episode: Episode) -> Array:
        queries, pool = (
            features[episode.query],
            episode.query if transductive else episode.unlabelled,
        )
        support, labels = features[episode.support], episode.support_labels
        task = make_task(support, labels, spec.way, features[pool], shot=spec.shot)
        if not spec.varies:
            logits = score(fit(key, task), queries)
            return jnp.append(
                accuracy(logits, episode.query_labels), logits.argmax(1) == episode.query_labels
            )
        labels = jnp.where(episode.support >= 0, labels, 0)
        task = task._replace(
            support_labels=labels, support_mask=episode.support >= 0, unlabelled_mask=pool >= 0
        )
        logits = jnp.where(
            jnp.arange(spec.way) <= labels.max(), score(fit(key, task), queries), IMPOSSIBLE
        )
        hits = logits.argmax(1) == episode.query_labels
        return jnp.append(100 * hits.sum() / (episode.query >= 0).sum(), hits)

    numbers, episodes = chunk
    inputs = _keys(seed, 1, numbers), episodes
    if groups == 1:
        return jax.vmap(score_one)(*inputs)
    size = len(numbers) // groups
    grouped = jax.tree.map(lambda array: array.reshape(groups, size, *array.shape[1:]), inputs)
    return jax.lax.map(lambda group: jax.vmap(score_one)(*group), grouped).reshape(len(numbers), -1)
