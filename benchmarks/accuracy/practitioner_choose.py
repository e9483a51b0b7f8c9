"""What choosing the images to label gains over labelling random ones.

    python -m benchmarks.accuracy.practitioner_choose --data=FOLDER [--tables=report,tuning,scale]

A draw is a random four fifths of a set. The chosen images get their true labels, and the default
method labels the others. `scale` needs no data.
"""

import resource
import time
from collections.abc import Callable
from unittest import mock

import numpy as np
from sklearn.cluster import KMeans
from sklearn.metrics import pairwise_distances_argmin

from benchmarks.accuracy import practitioner_sets as sets
from benchmarks.accuracy.practitioner_sets import Photos, interval
from benchmarks.accuracy.practitioner_tasks import print_table
from protodiff_jax import choose
from protodiff_jax.hub.embedder import unit_rows
from protodiff_jax.hub.names import DEFAULT_ENCODER
from protodiff_jax.imp import clustering
from protodiff_jax.labelling import choosing
from protodiff_jax.labelling.labeller import Labeller
from protodiff_jax.labelling.seen import Seen

LABELS_A_CLASS = 2
Chooser = Callable[[np.ndarray, int], np.ndarray]


def at_random(features: np.ndarray, count: int) -> np.ndarray:
    return np.arange(count)  # The draw is shuffled.


def greedily(features: np.ndarray, count: int) -> np.ndarray:
    with mock.patch.object(choosing, "_REVISIONS", 0):
        return choose(features, count)


def by_kmeans(features: np.ndarray, count: int) -> np.ndarray:
    points = _rotated(unit_rows(features - features.mean(0)))
    centres = KMeans(count, n_init=3, random_state=0).fit(points).cluster_centers_
    return pairwise_distances_argmin(centres, points)


def by_imp(features: np.ndarray, count: int) -> np.ndarray:
    """The typical images of the largest clusters, at the coarsest level that gives enough."""
    points = _rotated(clustering.standardise(features))
    for threshold in 2 * 0.9 ** np.arange(40):  # The points have a total variance of 1.
        clusters = clustering.assign(points, clustering.fit_means(points, threshold))
        if len(set(clusters)) >= count:
            break
    largest = np.argsort(-np.bincount(clusters), kind="stable")[:count]
    return pairwise_distances_argmin([points[clusters == each].mean(0) for each in largest], points)


def _rotated(points: np.ndarray) -> np.ndarray:
    """The same distances in fewer columns, which only saves time."""
    values, vectors = np.linalg.eigh(points @ points.T)
    return vectors * np.sqrt(values.clip(0))


CHOOSERS: dict[str, Chooser] = {
    "At random": at_random,
    "`choose`": choose,
    "`choose`, with no second look": greedily,
    "Nearest each k-means centre": by_kmeans,
    "Typical of each IMP cluster": by_imp,
}


def accuracies(chooser: Chooser, photos: Photos, draws: int) -> np.ndarray:
    """`[draw, 2]`, in %: over the whole draw, and over the images that were not chosen."""
    features, random, found = photos.features(DEFAULT_ENCODER), np.random.default_rng(0), []
    for _ in range(draws):
        rows = random.permutation(len(features))[: len(features) * 4 // 5]
        pool, labels = features[rows], photos.labels[rows]
        chosen = np.unique(chooser(pool, LABELS_A_CLASS * len(set(photos.labels))))
        learnt = Labeller(encoder=DEFAULT_ENCODER).learn(Seen.of(pool[chosen]), labels[chosen])
        right = learnt.classes[learnt.probabilities(pool).argmax(1)] == labels
        right[chosen] = True
        found.append([right.mean(), np.delete(right, chosen).mean()])
    return 100 * np.array(found)


def compare(photos: dict[str, Photos], draws: int) -> None:
    def row(name: str, found: np.ndarray, baseline: np.ndarray) -> tuple[object, ...]:
        gains = (interval(each, "+") for each in (found - baseline).mean(0).T)
        return name, *found[..., 0].mean(1), found[..., 0].mean(), *gains

    found = {
        name: np.array([accuracies(chooser, one, draws) for one in photos.values()])
        for name, chooser in CHOOSERS.items()
    }
    print_table(
        (f"{LABELS_A_CLASS} a class", *photos, "Mean", "Gain", "Gain on the images not chosen"),
        (row(name, scores, found["At random"]) for name, scores in found.items()),
    )


def scale(examples: int = 100_000, width: int = 1536, classes: int = 100) -> None:
    """Vectors as wide as those of `:layers`. The peak is the process's, so run this alone."""
    random = np.random.default_rng(0)
    features = random.standard_normal((examples, width), np.float32)
    for label, centre in enumerate(random.standard_normal((classes, width), np.float32)):
        features[label::classes] += centre / 2

    def row(count: int) -> tuple[object, ...]:
        start = time.process_time()
        found = len(set(choose(features, count) % classes))
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
        return count, found, time.process_time() - start, f"{peak:.2f}"

    header = ("Chosen", f"Of {classes} classes", "CPU seconds", "Peak memory, GB")
    print_table(header, map(row, (200, 10_000)))


def main() -> None:
    arguments = sets.parse_arguments(__doc__, "report", 10)
    for name in arguments.tables.split(","):
        if name == "scale":
            scale()
        else:
            wanted = {"report": sets.REPORTING, "tuning": sets.TUNING}[name]
            compare(sets.opener(arguments)(wanted), arguments.draws)


if __name__ == "__main__":
    main()
