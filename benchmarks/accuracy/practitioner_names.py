"""What a second encoder and the classes' names add to the default.

    python -m benchmarks.accuracy.practitioner_names --data=FOLDER [--tables=tuning,...]

`tuning` and `precision` use the tuning sets, and `report` the others; see practitioner_sets.py.
Every row of a table gets the same draws, and goes through the code that `predict` runs. Four shots
get a quarter as many draws as one shot.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple
from unittest import mock

import numpy as np

from benchmarks.accuracy import practitioner_sets as sets
from benchmarks.accuracy.practitioner_sets import Opener, Photos, interval
from benchmarks.accuracy.practitioner_tasks import print_table
from protodiff_jax.hub.names import BEST_ENCODER, DEFAULT_ENCODER
from protodiff_jax.labelling import class_names, evidence
from protodiff_jax.labelling.labeller import Labeller
from protodiff_jax.labelling.seen import Seen
from protodiff_jax.methods.calibration import expected_calibration_error

SIGLIP = BEST_ENCODER.split("+")[1]
BEST = Labeller(encoder="best")
Row = tuple[object, ...]
Renaming = Callable[[np.ndarray, np.random.Generator], np.ndarray]


def numbered(names: np.ndarray, random: np.random.Generator) -> np.ndarray:
    return np.char.zfill(random.permutation(len(names)).astype(str), 3)


def swapped(names: np.ndarray, random: np.random.Generator) -> np.ndarray:
    return random.permutation(names)


class Scores(NamedTuple):
    """`[set, draw]` accuracies, and each set's calibration error over all its draws, in %."""

    accuracies: np.ndarray
    errors: np.ndarray


def score(
    empty: Labeller,
    photos: dict[str, Photos],
    shot: int,
    draws: int,
    rename: Renaming | None = None,
) -> Scores:
    accuracies, errors = [], []
    for each in photos.values():
        features, random = each.features(str(empty.encoder)), np.random.default_rng(0)
        names, numbers = np.unique(each.labels, return_inverse=True)
        right, confidences = [], []
        for chosen in each.draws(shot, draws // shot if shot else 1):
            labels = (rename(names, random) if rename else names)[numbers]
            support = Seen.of(features[chosen])
            learnt = empty.learn(support, labels[chosen], np.unique(labels))
            chances = learnt.probabilities(features[~chosen])
            right.append(learnt.classes[chances.argmax(1)] == labels[~chosen])
            confidences.append(chances.max(1))
        accuracies.append(100 * np.mean(right, axis=1))
        errors.append(expected_calibration_error(np.ravel(confidences), np.ravel(right)))
    return Scores(np.array(accuracies), np.array(errors))


def report(open_sets: Opener, draws: int) -> None:
    photos = open_sets(sets.REPORTING)
    rows: dict[str, tuple[Labeller, Renaming | None]] = {
        "The default": (Labeller(encoder=DEFAULT_ENCODER), None),
        "`best`": (BEST, None),
        "`best`, names off": (replace(BEST, names=False), None),
        "`best`, numbers as names": (BEST, numbered),
        "`best`, names swapped at random": (BEST, swapped),
    }
    for shot in (1, 4):
        found = {name: score(each, photos, shot, draws, how) for name, (each, how) in rows.items()}
        means = {name: each.accuracies.mean(0) for name, each in found.items()}
        baselines = means["The default"], means["`best`, names off"]
        print_table(
            (f"{shot}-shot", *photos, "Mean", "Over the default", "Over names off", "ECE", "Worst"),
            (
                (
                    *(name, *accuracies.mean(1), means[name].mean()),
                    *(interval(means[name] - baseline, "+") for baseline in baselines),
                    *(errors.mean(), errors.max()),
                )
                for name, (accuracies, errors) in found.items()
            ),
        )
    accuracies, errors = score(BEST, photos, 0, 1)
    both = {"Accuracy": accuracies[:, 0], "ECE": errors}
    print_table(("No example", *photos, "Mean"), ((k, *v, v.mean()) for k, v in both.items()))


def tuning(open_sets: Opener, draws: int) -> None:
    """Other encoders, and each constant on either side of its value."""
    photos = open_sets(sets.TUNING)

    def row(name: str, empty: Labeller, shot: int = 1, rename: Renaming | None = None) -> Row:
        accuracies, errors = score(empty, photos, shot, draws, rename)
        return name, shot, *accuracies.mean(1), accuracies.mean(), errors.mean()

    def rows() -> Iterator[Row]:
        for encoder in (DEFAULT_ENCODER, SIGLIP, BEST_ENCODER.removesuffix(":layers"), "best"):
            yield row(f"`{encoder}`", Labeller(encoder=encoder))
        yield row("names off", replace(BEST, names=False))
        yield row("names swapped", BEST, rename=swapped)
        for module, constant, values, shot, rename in (
            (evidence, "NAMES_WEIGHT", (0.05, 0.1, 0.4), 1, None),
            (evidence, "NAMES_WEIGHT", (0.05, 0.1, 0.4), 1, numbered),
            (class_names, "CENTRING", (0.5, 1.0), 1, None),
            (class_names, "WEIGHT_ALONE", (0.5, 0.7, 1.0), 0, None),
        ):
            for value in values:
                with mock.patch.object(module, constant, value):
                    name = f"{constant} = {value}"
                    if rename:
                        name += ", numbers as names"
                    yield row(name, BEST, shot, rename)

    print_table(("", "Shots", *photos, "Mean", "ECE"), rows())


def precision(open_sets: Opener, draws: int) -> None:
    """What `:bfloat16` costs. A processor without instructions for it takes long over this."""
    photos = open_sets({name: sets.TUNING[name] for name in ("clothing", "steel")})

    def rows() -> Iterator[Row]:
        for encoder, shot in itertools.product((DEFAULT_ENCODER, "best"), (1, 4)):
            names = encoder, f"{encoder}:bfloat16"
            full, half = (score(Labeller(encoder=name), photos, shot, draws)[0] for name in names)
            gaps = [np.subtract(*map(each.features, names)) for each in photos.values()]
            error = np.linalg.norm(np.concatenate(gaps), axis=1).max()
            cost = interval((half - full).mean(0), "+", digits=2)
            yield f"`{encoder}`", shot, full.mean(), half.mean(), cost, f"{error:.3f}"

    print_table(("", "Shots", "float32", "bfloat16", "Difference", "Largest error"), rows())


TABLES = {each.__name__: each for each in (report, tuning, precision)}


def main() -> None:
    arguments = sets.parse_arguments(__doc__, "report", 20)
    for name in arguments.tables.split(","):
        TABLES[name](sets.opener(arguments), arguments.draws)


if __name__ == "__main__":
    main()
