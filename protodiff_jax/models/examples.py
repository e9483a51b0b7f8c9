"""A split's examples as one array that batches are gathered from."""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from protodiff_jax.data.dataset import Split
from protodiff_jax.episodes import labelled_counts
from protodiff_jax.models.model import Encoder, Weights
from protodiff_jax.runtime import backend, sharding


@dataclass(frozen=True, eq=False)
class Pool:
    """A split, and its pixels or vectors in the same order."""

    split: Split
    values: np.ndarray

    def first(self, per_class: int) -> "Pool":
        """Only each class's first so many examples."""
        rows = _first_rows(self.split, per_class)
        if rows is None:
            return self
        return Pool(first_examples(self.split, per_class), self.values[rows])

    def labelled(self, share: float) -> "Pool":
        """Only the examples whose labels an episode with this `labelled_share` may read."""
        if share >= 1:
            return self
        split = self.split
        counts = labelled_counts(share, np.bincount(split.labels))
        rows = np.flatnonzero(_ranks(split) < counts[split.labels])
        return Pool(_subset(split, rows, f"share{share}"), self.values[rows])


def _ranks(split: Split) -> np.ndarray:
    return np.arange(len(split.labels)) - np.searchsorted(split.labels, split.labels)


def _first_rows(split: Split, per_class: int) -> np.ndarray | None:
    ranks = _ranks(split)
    return np.flatnonzero(ranks < per_class) if 0 < per_class <= ranks.max() else None


def first_examples(split: Split, per_class: int) -> Split:
    """The split with only each class's first so many examples; with all of them for 0."""
    rows = _first_rows(split, per_class)
    return split if rows is None else _subset(split, rows, f"first{per_class}")


def _subset(split: Split, rows: np.ndarray, tag: str) -> Split:
    read = split.read
    return dataclasses.replace(
        split,
        labels=split.labels[rows],
        paths=tuple(split.paths[row] for row in rows),
        fingerprint=f"{split.fingerprint}-{tag}",
        read=None if read is None else lambda row: read(int(rows[row])),
        vectors=None if split.vectors is None else split.vectors[rows],
        digests=None if split.digests is None else split.digests[rows],
    )


def with_rotations(pool: Pool) -> Pool:
    """Adds every quarter turn of every class, and of every group, as a new one."""
    split = pool.split

    def four_times(numbers: np.ndarray) -> np.ndarray:
        return np.concatenate([numbers + turn * (numbers.max() + 1) for turn in range(4)])

    turned = Split(
        split.name,
        split.classes * 4,
        four_times(split.labels),
        split.paths * 4,
        f"{split.fingerprint}-turned",
        groups=None if split.groups is None else four_times(split.groups),
    )
    return Pool(turned, np.concatenate([np.rot90(pool.values, turn, (1, 2)) for turn in range(4)]))


def batch_encoder(
    encoder: Encoder, weights: Weights, label: str = ""
) -> Callable[[np.ndarray], np.ndarray]:
    """From any number of stored examples to their features. A `label` shows the progress."""
    if not encoder.learns:
        return functools.partial(np.asarray, dtype=np.float32)
    forward = sharding.on_workers(Encoder.encode, encoder)
    needed = sharding.to_workers(encoder_weights(weights))
    most = backend.images_at_once()
    return lambda examples: sharding.encode_rows(forward, needed, examples, most, label)


def encoder_weights(weights: Weights) -> Weights:
    """Those of a model's weights that its features depend on."""
    params = {"encoder": weights.get("params", {}).get("encoder", {})}
    return {"params": params, "statistics": weights.get("statistics", {})}
