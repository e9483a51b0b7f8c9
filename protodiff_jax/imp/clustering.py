"""IMP with no labels: groups features without being told how many groups there are.

There may be thousands of clusters here, so this is NumPy, a block of examples at a time, and not
the masked table of `imp.algorithm`. Beyond a sample of fixed size, no examples × examples or
examples × clusters matrix is ever held.
"""

import zlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import softmax
from sklearn import metrics

from protodiff_jax.errors import UserError

PASSES = 5
SAMPLE = 2000
MOST_CLUSTERS = 25_000
_BLOCK = 256
_CANDIDATES = 12
_SIGMA_OVER_THRESHOLD = 0.01
_LEAST_WEIGHT = 1e-3
# With this many features or more, a vector's direction says more than its length.
_DIRECTIONAL = 32
# Squared distances below this share of the variance are float32's rounding.
_RESOLUTION = 1e-5
_FEW_VECTORS, _CLEAR_SILHOUETTE = 12, 0.7


class Clustering(NamedTuple):
    """Each example's cluster, numbered from the largest, and λ as a share of the total variance."""

    clusters: np.ndarray
    threshold: float


def cluster(features: np.ndarray, coarseness: float = 1.0) -> Clustering:
    """Clusters `[example, dim]` features at `coarseness` times the λ that suits a sample of them.

    >>> cluster(np.array([[0.0], [1.0], [2.0], [50.0], [51.0]])).clusters.tolist()
    [0, 0, 0, 1, 1]
    """
    points = standardise(features)
    sample = points[np.random.default_rng(0).permutation(len(points))[:SAMPLE]]
    threshold, clarity = choose_threshold(sample)
    if len(points) > len(sample):
        finer, its_clarity = threshold_of_small_groups(points, threshold)
        if its_clarity > max(clarity, 0):
            threshold = finer
    threshold = max(coarseness * threshold, _RESOLUTION)
    means = fit_means(sample, threshold)
    if len(points) > len(sample):
        means = fit_means(points, threshold, means)
    _, first, found, sizes = np.unique(
        assign(points, means), return_index=True, return_inverse=True, return_counts=True
    )
    return Clustering(np.lexsort((first, -sizes)).argsort()[found], threshold)


def standardise(features: np.ndarray) -> np.ndarray:
    """A float32 copy with mean 0 and total variance 1, from unit vectors if they are long."""
    points = np.array(features, np.float32)
    points /= max(points.max(), -points.min()) or 1
    if points.shape[1] >= _DIRECTIONAL:
        points /= np.maximum(np.sqrt(_lengths(points)), 1e-30)[:, None]
    points -= points.mean(0, dtype=np.float64).astype(np.float32)
    points /= np.sqrt(_lengths(points).mean()) or 1
    return points


def choose_threshold(sample: np.ndarray) -> tuple[float, float]:
    """The λ whose clusters have the best silhouette, and that silhouette.

    Candidates run from the usual squared distance to the second-nearest neighbour, which nearly
    isolates each example, to a little above the mean over all pairs. Exact copies count once,
    but a few vectors that are repeated are a cluster each, unless they fall into clear groups.
    """
    given = len(sample)
    sample = sample[np.sort(np.unique(sample, axis=0, return_index=True)[1])]
    distances = _distances(sample, sample)
    np.fill_diagonal(distances, 0)
    if len(sample) < 3:
        return 1.0, 1.0
    rank = 2 if len(sample) > 5 else 1
    finest = max(np.median(np.partition(distances, rank)[:, rank]), _RESOLUTION)
    candidates = np.geomspace(finest, max(1.15 * distances.mean(), finest), _CANDIDATES + 1)[1:]
    np.sqrt(distances, out=distances)

    def silhouette(threshold: float) -> float:
        found = assign(sample, fit_means(sample, threshold))
        if not 1 < len(np.unique(found)) < len(sample):
            return -1.0
        return metrics.silhouette_score(distances, found, metric="precomputed")

    scores = np.array([silhouette(threshold) for threshold in candidates])
    few = len(sample) <= min(given / 2, max(_FEW_VECTORS, (2 * given) ** 0.5))
    if few and scores.max() < _CLEAR_SILHOUETTE:
        return float(np.partition(distances, 1)[:, 1].min() ** 2 / 2), 1.0
    best = candidates[scores >= scores.max() - 1e-6]
    return float(best[len(best) // 2]), float(scores.max())


def threshold_of_small_groups(points: np.ndarray, coarsest: float) -> tuple[float, float]:
    """The λ for groups too small to show in a sample, and how clearly it sets them apart.

    A few examples are compared with all. Each scores 1 − a / b, where a is the distance of its
    farthest neighbour within λ, and b that of the next. That is stricter than a silhouette.
    """
    random = np.random.default_rng(0)
    distinct = np.unique([zlib.crc32(row.tobytes()) for row in points], return_index=True)[1]
    reach = min(8 * len(points) // SAMPLE, len(distinct) - 1)
    if reach < 3:
        return coarsest, 0.0
    probes = points[random.permutation(distinct)[:_BLOCK]]
    near = np.zeros((len(probes), 0), np.float32)
    for rows in np.array_split(distinct, len(distinct) // (4 * SAMPLE) + 1):
        near = np.sort(np.hstack([near, _distances(probes, points[rows])]))[:, : reach + 1]
    near = np.maximum(near[:, 1:], _RESOLUTION)
    candidates = np.geomspace(np.median(near[:, 1]), coarsest, 4 * _CANDIDATES)
    scores, every = np.zeros(len(candidates)), np.arange(len(near))
    for place, threshold in enumerate(candidates):
        inside = (near <= threshold).sum(1)
        ratios = near[every, inside - 1] / near[every, np.minimum(inside, reach - 1)]
        scores[place] = np.where(inside >= 2, 1 - np.sqrt(ratios), 0).mean()
    best = candidates[scores >= scores.max() - 1e-6]
    return float(best[len(best) // 2]), float(scores.max())


def fit_means(points: np.ndarray, threshold: float, means: np.ndarray | None = None) -> np.ndarray:
    """Passes of cluster creation and soft assignment, from `means` or else the first example."""
    means = points[:1] if means is None else means
    for _ in range(PASSES):
        before, means = means, _create(points, means, threshold)
        means = _recompute(points, means, _SIGMA_OVER_THRESHOLD * threshold)
        if before.shape == means.shape and np.abs(before - means).max() < 1e-7:
            break
    return means


def assign(points: np.ndarray, means: np.ndarray) -> np.ndarray:
    """The index of each example's nearest mean."""
    return np.concatenate([_distances(block, means).argmin(1) for block in _blocks(points)])


def agreement(labels: Sequence[str], clusters: np.ndarray) -> dict[str, float]:
    """Purity, and normalised and adjusted mutual information. Each is 1 for a perfect match."""
    classes = np.unique(np.array(labels, object), return_inverse=True)[1]
    table = metrics.cluster.contingency_matrix(classes, clusters, sparse=True)
    return {
        "purity": float(table.max(axis=0).sum() / len(classes)),
        "NMI": metrics.normalized_mutual_info_score(classes, clusters),
        "AMI": metrics.adjusted_mutual_info_score(classes, clusters),
    }


def _create(points: np.ndarray, means: np.ndarray, threshold: float) -> np.ndarray:
    """In order, every example farther than λ from all the clusters so far starts one."""
    for block in _blocks(points):
        far = block[_distances(block, means).min(1) > threshold]
        starts = np.ones(len(far), bool)
        for row, distances in enumerate(_distances(far, far)):
            if starts[row]:
                starts[row + 1 :] &= distances[row + 1 :] > threshold
        if len(far):
            means = np.concatenate([means, far[starts]])
        if len(means) > MOST_CLUSTERS:
            raise UserError(
                f"There would be more than {MOST_CLUSTERS:,} clusters. Give a higher --coarseness, "
                "or cluster a part of the data."
            )
    return means


def _recompute(points: np.ndarray, means: np.ndarray, sigma: float) -> np.ndarray:
    sums, totals = np.zeros_like(means), np.zeros(len(means), means.dtype)
    for block in _blocks(points):
        distances = _distances(block, means)
        nearest = distances.min(1, keepdims=True)
        near = np.flatnonzero((distances <= nearest + 80 * sigma).any(0))
        scores = (nearest - distances[:, near]) / (2 * sigma)
        # Subnormal weights would make the matrix product many times slower.
        weights = softmax(np.maximum(scores, -40), axis=1)
        sums[near] += weights.T @ block
        totals[near] += weights.sum(0)
    kept = totals >= _LEAST_WEIGHT
    return sums[kept] / totals[kept, None]


def _blocks(points: np.ndarray) -> Iterator[np.ndarray]:
    return (points[start : start + _BLOCK] for start in range(0, len(points), _BLOCK))


def _lengths(rows: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", rows, rows)


def _distances(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    distances = (-2 * rows) @ columns.T
    distances += _lengths(rows)[:, None]
    distances += _lengths(columns)
    return np.maximum(distances, 0, out=distances)
