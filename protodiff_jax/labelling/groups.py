"""Groups of a collection's images that look alike, each with its most typical first.

`features` are those of the whole collection, and may be float16. `waiting` numbers the rows to
group.
"""

import numpy as np

from protodiff_jax.hub.embedder import unit_rows
from protodiff_jax.imp.clustering import cluster
from protodiff_jax.labelling import choosing
from protodiff_jax.labelling.labeller import Labeller, evenly
from protodiff_jax.labelling.seen import Seen
from protodiff_jax.methods import novelty

# A group has this many images at least. It is new if most of them are less like every class than
# all but this share of the examples.
_SMALLEST_GROUP, _RARELY = 4, 0.1
_GROUPS_TRIED, _SAMPLE = 12, 1024


def clusters(features: np.ndarray, waiting: np.ndarray) -> list[np.ndarray]:
    """IMP's clusters of a sample, which every other row joins, the largest first.

    >>> rows = np.array([[1.0, 0.0], [1.0, 0.3], [1.0, 0.1], [0.0, 1.0], [0.0, 1.0]])
    >>> [each.tolist() for each in clusters(rows, np.arange(5))]
    [[2, 0, 1], [3, 4]]
    """
    if not len(waiting):
        return []
    sample = unit_rows(features[waiting[evenly(len(waiting), _SAMPLE)]].astype(np.float32))
    # These coordinates are no more than the rows, and give the same distances.
    found = cluster(np.transpose(np.linalg.qr(sample.T, mode="r"))).clusters
    means = np.stack([sample[found == number].mean(0) for number in range(found.max() + 1)])
    owners, distances = [], []
    for rows in np.array_split(waiting, len(waiting) // _SAMPLE + 1):
        block = unit_rows(features[rows].astype(np.float32))
        squares = np.square(means).sum(1) - 2 * block @ means.T
        owners.append(squares.argmin(1))
        distances.append(squares.min(1))
    order = np.argsort(np.concatenate(distances), kind="stable")
    ranked, owner = waiting[order], np.concatenate(owners)[order]
    return sorted((ranked[owner == number] for number in np.unique(owner)), key=len, reverse=True)


def new_groups(labeller: Labeller, features: np.ndarray, waiting: np.ndarray) -> list[np.ndarray]:
    """Groups of rows that are like each other and like no class.

    Of a large collection they hold only rows from a sample.
    """
    support, labels = labeller.support.features, np.unique(labeller.labels, return_inverse=True)[1]
    if not labeller.sources or (np.bincount(labels) > 1).sum() < 2 or not len(waiting):
        return []
    rows = waiting[evenly(len(waiting), _SAMPLE)]
    images = np.asarray(features[rows], np.float32)
    novelties = novelty.novelty(novelty.class_directions(support, labels), images)
    strange = novelties > novelty.threshold(support, labels, _RARELY)
    seeds = choosing.pick(images, _GROUPS_TRIED, Seen.of(support))
    centre = images.mean(0)
    likeness = (
        unit_rows(images - centre) @ unit_rows(np.vstack([images[seeds], support]) - centre).T
    )
    owners, groups = likeness.argmax(1), []
    for place in range(len(seeds)):
        members = np.flatnonzero(owners == place)
        if len(members) >= _SMALLEST_GROUP and strange[members].mean() > 0.5:
            groups.append(rows[members[np.argsort(-likeness[members, place], kind="stable")]])
    return groups
