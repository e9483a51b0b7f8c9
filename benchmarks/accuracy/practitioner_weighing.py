"""What `weighed` on `:readouts` gains over `lda` on `:layers`, and whether it keeps its promises.

    python -m benchmarks.accuracy.practitioner_weighing --data=FOLDER [--tables=gain,pool,...]

`constants` uses the tuning sets, and the other tables those that report; see practitioner_sets.py.
All rows get the same draws, and go through the code that `predict` runs. A set of more than 50
classes gets a quarter of the draws.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple
from unittest import mock

import numpy as np
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks.accuracy import practitioner_sets as sets
from benchmarks.accuracy.practitioner_sets import Opener, Photos, interval
from benchmarks.accuracy.practitioner_tasks import print_table
from protodiff_jax.hub.names import DEFAULT_ENCODER, PLAIN_ENCODER
from protodiff_jax.labelling.labeller import Labeller
from protodiff_jax.methods import weighing
from protodiff_jax.methods.calibration import expected_calibration_error

WEIGHED, LDA = Labeller(encoder=DEFAULT_ENCODER), Labeller("lda", PLAIN_ENCODER)
Rows = Iterator[tuple[object, ...]]


class Scores(NamedTuple):
    """In %: each draw's accuracy, and over all draws the calibration error and the images lost.

    Attributes:
      sure: the accuracy of the labels whose confidence is 0.95 or more.
      lost: the share that `--unknown` loses, at 0.05 and at 0.1.
    """

    accuracies: np.ndarray
    error: float
    sure: float
    lost: np.ndarray


def supports(photos: Photos, shot: int, draws: int) -> Iterator[np.ndarray]:
    return photos.draws(shot, draws // 4 if len(set(photos.labels)) > 50 else draws)


def score(empty: Labeller, photos: Photos, shot: int, draws: int) -> Scores:
    seen, right, confidences, lost = photos.seen(str(empty.encoder)), [], [], []
    for chosen in supports(photos, shot, draws):
        learnt, queries = (
            empty.learn(seen.rows(chosen), photos.labels[chosen]),
            seen.features[~chosen],
        )
        chances = learnt.probabilities(queries)
        right.append(learnt.classes[chances.argmax(1)] == photos.labels[~chosen])
        confidences.append(chances.max(1))
        if shot > 1:
            novelty = learnt.novelty(queries)
            lost.append([(novelty > learnt.novelty_limit(share)).mean() for share in (0.05, 0.1)])
    every, sure = np.ravel(right), np.ravel(confidences) >= 0.95
    return Scores(
        100 * np.mean(right, axis=1),
        expected_calibration_error(np.ravel(confidences), every),
        100 * every[sure].mean() if sure.any() else np.nan,
        100 * np.mean(lost or [[np.nan] * 2], axis=0),
    )


def gain(open_sets: Opener, draws: int) -> None:
    def rows(shot: int) -> Rows:
        means = []
        for name, photos in open_sets(sets.REPORTING | sets.SHAPES).items():
            old, new = (score(each, photos, shot, draws) for each in (LDA, WEIGHED))
            means.append([old.accuracies.mean(), new.accuracies.mean(), old.error, new.error])
            paired = interval(new.accuracies - old.accuracies, "+")
            yield name, *means[-1][:2], paired, old.error, new.error, new.sure, *new.lost
        before, after, *errors = np.mean(means, axis=0)
        yield "Mean", before, after, f"{after - before:+.1f}", *errors, "", "", ""

    header = [
        "`lda`",
        "`weighed`",
        "Gain",
        "ECE, `lda`",
        "ECE",
        "Right at 0.95",
        "Lost at 5%",
        "Lost at 10%",
    ]
    for shot in (1, 2, 4, 8):
        print_table((f"{shot}-shot", *header), rows(shot))


def pool(open_sets: Opener, draws: int) -> None:
    """The pool is the queries, or else as many other images, doubled by strangers."""
    clothes = open_sets({"": sets.TUNING["clothing"]})[""].features(DEFAULT_ENCODER)

    def row(name: str, photos: Photos, shot: int) -> tuple[object, ...]:
        seen, random = photos.seen(DEFAULT_ENCODER), np.random.default_rng(0)
        numbers, gains, right, confidences = (
            np.unique(photos.labels, return_inverse=True)[1],
            [],
            [],
            [],
        )
        for chosen in supports(photos, shot, draws):
            # The classes' shares of the queries follow a Dirichlet(2) distribution.
            rest = np.flatnonzero(~chosen)
            shares = random.dirichlet(np.full(numbers.max() + 1, 2.0))[numbers[rest]]
            queries = random.choice(rest, len(rest) // 2, replace=False, p=shares / shares.sum())
            others, asked = seen.features[np.setdiff1d(rest, queries)], seen.features[queries]
            mixed = np.concatenate([others, random.permutation(clothes)[: len(others)]])
            alone = WEIGHED.learn(seen.rows(chosen), photos.labels[chosen])
            fits = [alone, *(replace(alone, unlabelled=each).refitted() for each in (asked, mixed))]
            chances = [each.probabilities(asked) for each in fits]
            hits = np.argmax(chances, axis=2) == numbers[queries]
            gains.append(100 * (hits[1:].mean(1) - hits[0].mean()))
            right.append(hits[1])
            confidences.append(chances[1].max(1))
        error = expected_calibration_error(np.ravel(confidences), np.ravel(right))
        return name, shot, *(interval(each, "+") for each in np.transpose(gains)), error

    photos = open_sets(sets.REPORTING)
    print_table(
        ("Data", "Shots", "The queries as the pool", "Half strangers", "ECE with the queries"),
        (row(name, each, shot) for shot in (1, 2, 4, 8) for name, each in photos.items()),
    )


def shift(open_sets: Opener, draws: int) -> None:
    """From each grocery product's catalogue picture to its photos."""
    folders = {"support": (["grocery/catalogue"], 1), "queries": sets.REPORTING["grocery"]}
    support, queries = open_sets(folders).values()

    def row(name: str, empty: Labeller, pooled: bool) -> tuple[object, ...]:
        asked, seen = queries.features(str(empty.encoder)), support.seen(str(empty.encoder))
        learnt = empty.learn(seen, support.labels, unlabelled=asked if pooled else None)
        chances = learnt.probabilities(asked)
        right = learnt.classes[chances.argmax(1)] == queries.labels
        error = expected_calibration_error(chances.max(1), right)
        return name, 100 * right.mean(), 100 * chances.max(1).mean(), error

    cases = ("`lda`", LDA, False), ("`weighed`", WEIGHED, False), ("With a pool", WEIGHED, True)
    print_table(("", "Accuracy", "Confidence", "ECE"), (row(*case) for case in cases))


def peers(open_sets: Opener, draws: int) -> None:
    """The usual linear probe, at four shots, on each of three kinds of features."""
    # With all its components PCA is a rotation, which changes nothing but the time.
    probe = make_pipeline(StandardScaler(), PCA(svd_solver="full"), LogisticRegression())
    encoders = PLAIN_ENCODER.removesuffix(":layers"), PLAIN_ENCODER, DEFAULT_ENCODER

    def row(name: str, photos: Photos) -> Iterator[object]:
        ours, labels = score(WEIGHED, photos, 4, draws).accuracies, photos.labels
        yield name
        for features in map(photos.features, encoders):
            theirs = [
                probe.fit(features[each], labels[each]).score(features[~each], labels[~each])
                for each in supports(photos, 4, draws)
            ]
            yield interval(ours - 100 * np.array(theirs), "+")

    rows = (row(*each) for each in open_sets(sets.REPORTING).items())
    print_table(("`weighed`, less a probe on", *encoders), rows)


def mistakes(open_sets: Opener, draws: int) -> None:
    """At four shots, half of a set's classes are known, and one example has a wrong label."""

    def row(name: str, photos: Photos) -> tuple[object, ...]:
        seen, random, found = photos.seen(DEFAULT_ENCODER), np.random.default_rng(0), []
        for chosen in supports(photos, 4, draws):
            names = random.permutation(np.unique(photos.labels))
            known = np.isin(photos.labels, names[: len(names) // 2])
            support, labels = seen.rows(chosen & known), photos.labels[chosen & known]
            learnt = WEIGHED.learn(support, labels)
            caught = learnt.novelty(seen.features[~known]) > learnt.novelty_limit(0.05)
            wrong = random.choice(np.flatnonzero(labels == names[0]))
            labels[wrong] = names[1]
            review = WEIGHED.learn(support, labels).review
            named = {example for example, _ in review.suspects} if review else set()
            found.append([100 * caught.mean(), 100 * (wrong in named), len(named - {wrong})])
        return name, interval(np.array(found)[:, 0]), *np.mean(found, axis=0)[1:]

    header = "Data", "Other classes called unknown", "The wrong label named", "Right ones named"
    print_table(header, (row(*each) for each in open_sets(sets.REPORTING).items()))


def resnet(open_sets: Opener, draws: int) -> None:
    """`mini-resnet12` on 5-way tasks of miniImageNet's test classes."""
    photos = open_sets({"": (["mini-imagenet/test"], 30)})[""]
    seen, names = photos.seen("mini-resnet12"), np.unique(photos.labels)

    def row(shot: int) -> tuple[object, ...]:
        random, found = np.random.default_rng(0), []
        for chosen in photos.draws(shot, 10 * draws):
            kept = np.isin(photos.labels, random.choice(names, 5, replace=False))
            support, labels = seen.features[chosen & kept], photos.labels[chosen & kept]
            asked, truth = seen.features[~chosen & kept], photos.labels[~chosen & kept]
            means = np.array([support[labels == name].mean(0) for name in np.unique(labels)])
            scores = [asked @ means.T / np.linalg.norm(means, axis=1)]
            for method in ("lda", None):
                learnt = Labeller(method).learn(seen.rows(chosen & kept), labels)
                scores.append(learnt.probabilities(asked))
            found.append(100 * (np.unique(labels)[np.argmax(scores, axis=2)] == truth).mean(1))
        cosine, *others = np.transpose(found)
        return shot, cosine.mean(), *(interval(each - cosine, "+") for each in others)

    print_table(("Shots", "Cosine", "`lda`", "`weighed`"), map(row, (1, 5)))


def constants(open_sets: Opener, draws: int) -> None:
    """How hard the weights are pulled towards the fixed ones."""
    photos = open_sets(sets.TUNING)

    def row(shot: int, pull: float) -> tuple[object, ...]:
        with mock.patch.object(weighing, "PULL", pull):
            found = [score(WEIGHED, each, shot, draws) for each in photos.values()]
        accuracies = [each.accuracies.mean() for each in found]
        return shot, pull, *accuracies, np.mean(accuracies), np.mean([x.error for x in found])

    rows = (row(shot, pull) for shot in (2, 4) for pull in (1.0, 4.0, 16.0, 1000.0))
    print_table(("Shots", "Pull", *photos, "Mean", "ECE"), rows)


TABLES = {each.__name__: each for each in (gain, peers, pool, shift, mistakes, resnet, constants)}


def main() -> None:
    arguments = sets.parse_arguments(__doc__, "gain", 40)
    for name in arguments.tables.split(","):
        TABLES[name](sets.opener(arguments), arguments.draws)


if __name__ == "__main__":
    main()
