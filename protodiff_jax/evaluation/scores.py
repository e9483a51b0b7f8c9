"""Scores a method on many episodes of features, each encoded once."""

import functools
import time

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from protodiff_jax.episodes import ClassIndex, Episode, EpisodeSpec, make_task, sample_episode
from protodiff_jax.methods.base import Method
from protodiff_jax.prototypes import accuracy

# Episodes scored at once hold at most about this many feature values.
_VALUES_AT_ONCE = 4_000_000
_EPISODES_AT_ONCE = 50


def _keys(seed: int | Array, stream: int, count: int) -> PRNGKeyArray:
    key = jax.random.fold_in(jax.random.key(seed), stream)
    return jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.arange(count))


@functools.partial(jax.jit, static_argnums=(1, 2))
def draw_episodes(index: ClassIndex, spec: EpisodeSpec, count: int, seed: int) -> Episode:
    """`count` stacked episodes. Episode n depends on the seed and n alone."""
    size = min(count, _EPISODES_AT_ONCE)
    drawn = -(-count // size) * size
    draw = jax.vmap(lambda key: sample_episode(key, index, spec))
    batches = jax.lax.map(draw, _keys(seed, 0, drawn).reshape(-1, size))
    return jax.tree.map(lambda part: part.reshape(drawn, part.shape[-1])[:count], batches)


def score_episodes(
    method: Method,
    features: ArrayLike,
    episodes: Episode,
    spec: EpisodeSpec,
    *,
    seed: int = 0,
    transductive: bool = False,
) -> np.ndarray:
    """The accuracy on each episode, in percent.

    Weights that `method` holds in a `jax.tree_util.Partial` can change without recompilation.
    """
    return np.asarray(_score(*_functions(method), features, episodes, seed, spec, transductive))


def timed_scores(
    method: Method, features: ArrayLike, episodes: Episode, spec: EpisodeSpec, *, seed: int = 0
) -> tuple[np.ndarray, float, float]:
    """`score_episodes`, with its seconds of wall time and of CPU time, compilation left out."""
    inputs = jax.block_until_ready((*_functions(method), jnp.asarray(features), episodes, seed))
    compiled = _score.lower(*inputs, spec, False).compile()
    wall, processor = time.perf_counter(), time.process_time()
    scores = np.asarray(compiled(*inputs))
    return scores, time.perf_counter() - wall, time.process_time() - processor


def _functions(method: Method) -> list[Partial]:
    return [f if isinstance(f, Partial) else Partial(f) for f in (method.fit, method.score)]


@functools.partial(jax.jit, static_argnums=(5, 6))
def _score(
    fit: Partial,
    score: Partial,
    features: Array,
    episodes: Episode,
    seed: int,
    spec: EpisodeSpec,
    transductive: bool,
) -> Array:
    def score_one(inputs: tuple[PRNGKeyArray, Episode]) -> Array:
        key, episode = inputs
        queries = features[episode.query]
        unlabelled = queries if transductive else features[episode.unlabelled]
        support = features[episode.support]
        task = make_task(support, episode.support_labels, spec.way, unlabelled, shot=spec.shot)
        return accuracy(score(fit(key, task), queries), episode.query_labels)

    count = len(episodes.query)
    examples = sum(part.shape[1] for part in (episodes.support, episodes.query, episodes.unlabelled))
    most = min(_EPISODES_AT_ONCE, max(1, _VALUES_AT_ONCE // (examples * max(features.shape[1], examples))))
    # A divisor leaves no remainder, which would be compiled a second time.
    batch = max(size for size in range(1, most + 1) if count % size == 0)
    return jax.lax.map(score_one, (_keys(seed, 1, count), episodes), batch_size=batch)
