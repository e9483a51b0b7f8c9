"""What to put before someone who is labelling a collection, and the reasons for each guess.

`features` are those of the whole collection, and may be float16. `waiting` numbers its rows that
have no label. A labeller that has learnt nothing yet serves too.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from protodiff_jax.errors import UserError
from protodiff_jax.hub.embedder import unit_rows
from protodiff_jax.hub.inputs import are_images, embed_inputs, rereadable
from protodiff_jax.hub.names import DEFAULT_ENCODER
from protodiff_jax.labelling import choosing
from protodiff_jax.labelling.labeller import Labeller, Name
from protodiff_jax.labelling.seen import LOOKS, Seen, features_of, see

_BLOCK = 1024


class Guesses(NamedTuple):
    """For each image, indices into the labeller's classes, and their probabilities."""

    best: np.ndarray
    confidence: np.ndarray
    second: np.ndarray
    second_confidence: np.ndarray


def guesses(labeller: Labeller, features: np.ndarray, among: np.ndarray | None = None) -> Guesses:
    """The two likeliest classes of the rows `among`, or of all. It takes a block at a time."""
    among, found = np.arange(len(features)) if among is None else among, []
    for block in np.array_split(among, len(among) // _BLOCK + 1):
        chances = labeller.probabilities(np.asarray(features[block], np.float32))
        rows, best = np.arange(len(chances)), chances.argmax(1)
        confidence = chances[rows, best]
        chances[rows, best] = -1
        found.append((best, confidence, chances.argmax(1), chances.max(1)))
    return Guesses(*map(np.concatenate, zip(*found, strict=True)))


def next_to_label(
    labeller: Labeller,
    features: np.ndarray,
    waiting: np.ndarray,
    count: int,
    *,
    labelled: Seen | None = None,
    looks: Callable[[list[int]], np.ndarray] | None = None,
    sample: int = choosing.SAMPLE,
) -> np.ndarray:
    """The rows that are most worth labelling, the most useful first.

    They are typical of images that are far from every example. Once there are guesses, each image
    counts by its doubt: 1 − the margin between its two likeliest classes.

    Args:
      labelled: the examples, if the labeller cannot learn them yet because they are of one class.
      looks: from rows to their `LOOKS`, by which copies are passed over.
      sample: how many images are compared at a time. The work grows with its square.
    """
    sizes = np.bincount(labeller.labels)
    # Good and Turing's estimate of the share of images whose class has no example, and so no guess.
    unseen = (sizes == 1).sum() / max(sizes.sum(), 1)

    def doubts(rows: np.ndarray) -> np.ndarray:
        found = guesses(labeller, features, rows)
        return 1 - (1 - unseen) * (found.confidence - found.second_confidence)

    if len(labeller.labels):
        labelled = labeller.support
    weigh = doubts if labeller.sources else None
    return choosing.pick(features, count, labelled, looks, waiting, weigh, sample)


def choose(
    X: Any,
    count: int,
    *,
    labelled: Any = None,
    labels: Any = None,
    encoder: Name | None = None,
    workdir: Name | None = None,
) -> np.ndarray:
    """The indices of the `count` examples that are most worth labelling, the most useful first.

    `X` holds features or images, in any form that `FewShotClassifier` takes. Copies are passed
    over, so fewer may come back.

    >>> choose([[0.0], [1.0], [2.0], [50.0], [51.0], [52.0]], 1, labelled=[[1.0]]).tolist()
    [4]

    Args:
      labelled: examples that have labels already, in the same form. They need not be in `X`.
      labels: those labels. With them, examples whose class is in doubt come sooner.
      encoder: a pretrained encoder. Images get the default one if there is no `workdir` either.
      workdir: a finished training run.
    """
    choosing.check_count(count)
    X = features_of(None, X)
    is_matrix = getattr(X, "ndim", 0) == 2 and np.asarray(X).dtype.kind in "biuf"
    listed = X if is_matrix else rereadable(X)
    has_images = not is_matrix and are_images(listed)
    if has_images and encoder is None and workdir is None:
        encoder = DEFAULT_ENCODER
    labeller = Labeller(encoder=encoder, workdir=workdir)
    embedder = labeller.open()[1]
    features = np.asarray(features_of(embedder, listed), np.float32)
    known = see(embedder, labelled) if labelled is not None and len(labelled) else None
    for rows in (features, known.features if known else features):
        if rows.ndim != 2 or rows.shape[1] != features.shape[1] or not np.isfinite(rows).all():
            raise UserError("Give features as rows of finite numbers, all of one length.")
    if labels is not None and len(labels) != (len(known.features) if known else 0):
        raise UserError("Give one label for each of the labelled examples.")
    if known and labels is not None and len(set(labels)) > 1:
        labeller = labeller.learn(known, labels)

    def looks(rows: list[int]) -> np.ndarray:
        return embed_inputs(LOOKS, [listed[row] for row in rows])

    every = np.arange(len(features))
    return next_to_label(
        labeller, features, every, count, labelled=known, looks=looks if has_images else None
    )


def draw_checks(size: int, waiting: np.ndarray, count: int) -> np.ndarray:
    """Some of the `waiting` rows of a collection of this `size`, at random.

    The same ones come until they have labels, so that nobody can pass over the hard ones.
    """
    order = np.random.default_rng(1).permutation(size)
    return order[np.isin(order, waiting)][:count]


def nearest_examples(
    labeller: Labeller, features: np.ndarray, classes: Sequence[int], count: int = 3
) -> list[np.ndarray]:
    """For each image, the rows of the support that are most like it, within its class of `classes`.

    Likeness is by the read-outs that the classifier relies on, in their weights.
    """
    support, images = labeller.support.features, np.asarray(features, np.float32)
    likeness = np.zeros((len(images), len(support)))
    for source in labeller.sources:
        examples, own = (each[:, source.start : source.stop] for each in (support, images))
        centre = examples.mean(0)
        likeness += source.weight * unit_rows(own - centre) @ unit_rows(examples - centre).T
    orders = np.argsort(-likeness, axis=1, kind="stable")
    pairs = zip(orders, classes, strict=True)
    return [order[labeller.labels[order] == label][:count] for order, label in pairs]
