"""A simulated person labels a collection by the queue, and then labels checks.

    python -m benchmarks.accuracy.practitioner_loop --data=FOLDER [--tables=loop,groups]

A draw is a random four fifths of a set. Two labels a class come first, and four more in eight
rounds, with a new fit before each. Every figure is of the images that got no label. A set of more
than 50 classes gets a quarter of the draws.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from benchmarks.accuracy import practitioner_sets as sets
from benchmarks.accuracy.practitioner_sets import interval
from benchmarks.accuracy.practitioner_tasks import print_table
from protodiff_jax.hub.names import DEFAULT_ENCODER
from protodiff_jax.labelling import checks, queue
from protodiff_jax.labelling.groups import new_groups
from protodiff_jax.labelling.labeller import Labeller
from protodiff_jax.labelling.seen import CHECK, CHOSEN, Seen

# Checks need images to spare, so these sets give more than in the other tables.
SETS = sets.REPORTING | {"EuroSAT": (["eurosat/2750"], 100), "CropDisease": (["crop-disease"], 50)}
CHECKS, PRECISIONS = (30, 100), (0.9, 0.95)
Sets = dict[str, tuple[Seen, np.ndarray]]


class Person:
    """Knows every image's label, and gives those that are asked for."""

    def __init__(self, images: Seen, labels: np.ndarray) -> None:
        self.images, self.labels, self.classes = images, labels, len(set(labels))
        self.labeller, self.waiting = Labeller(encoder=DEFAULT_ENCODER), np.arange(len(labels))

    def label(self, rows: np.ndarray, role: int = CHOSEN) -> None:
        given = self.images.rows(rows)._replace(roles=np.full(len(rows), role, np.uint8))
        self.labeller = self.labeller.learn(given, self.labels[rows])
        self.waiting = np.setdiff1d(self.waiting, rows)

    def follow_queue(self, doubts: bool = True, rounds: int = 8) -> None:
        ends = np.linspace(2, 6, 9)[: rounds + 1] * self.classes
        for count in np.diff(ends.astype(int), prepend=0):
            labeller = self.labeller if doubts else replace(self.labeller, sources=())
            self.label(queue.next_to_label(labeller, self.images.features, self.waiting, count))

    def guesses(self) -> tuple[np.ndarray, np.ndarray]:
        """Whether each guess is right, and its confidence."""
        found = queue.guesses(self.labeller, self.images.features[self.waiting])
        return self.labeller.classes[found.best] == self.labels[self.waiting], found.confidence

    def accuracy(self) -> float:
        return 100 * self.guesses()[0].mean()


def draws_of(images: Seen, labels: np.ndarray, draws: int) -> Iterator[tuple[Seen, np.ndarray]]:
    random = np.random.default_rng(0)
    for _ in range(draws // 4 if len(set(labels)) > 50 else draws):
        rows = random.permutation(len(labels))[: len(labels) * 4 // 5]
        yield images.rows(rows), labels[rows]


def one_run(images: Seen, labels: np.ndarray) -> dict[str, float]:
    at_random, covering, person = (Person(images, labels) for _ in range(3))
    at_random.label(np.arange(6 * person.classes))  # The draw is shuffled.
    covering.follow_queue(doubts=False)
    person.follow_queue()
    found = {"random": at_random.accuracy(), "coverage": covering.accuracy()}
    review = person.labeller.review
    found |= {"queue": person.accuracy(), "held out": review.accuracy if review else np.nan}
    for count, more in zip(CHECKS, np.diff(CHECKS, prepend=0), strict=True):
        person.label(queue.draw_checks(len(labels), person.waiting, int(more)), CHECK)
        (right, confidence), estimate = (
            person.guesses(),
            checks.estimate(person.labeller, len(person.waiting)),
        )
        assert estimate is not None
        truth = 100 * right.mean()
        found[f"error {count}"] = estimate.accuracy - truth
        found[f"holds {count}"] = 100 * (estimate.low <= truth <= estimate.high)
        found[f"width {count}"] = (estimate.high - estimate.low) / 2
    for precision in PRECISIONS:
        kept = confidence >= checks.acceptance(person.labeller, precision).confidence
        found[f"kept {precision}"] = 100 * kept.mean()
        found[f"right {precision}"] = 100 * right[kept].mean() if kept.any() else np.nan
    return found


def loop(photos: Sets, draws: int) -> None:
    runs = {
        name: [one_run(*each) for each in draws_of(*one, draws)] for name, one in photos.items()
    }
    runs["All runs"] = [run for each in runs.values() for run in each]

    def table(header: str, cells: Callable[[dict[str, np.ndarray]], tuple[object, ...]]) -> None:
        columns = (
            {key: np.array([run[key] for run in each]) for key in each[0]} for each in runs.values()
        )
        rows = ((name, *cells(each)) for name, each in zip(runs, columns, strict=True))
        print_table(header.split("|"), rows)

    table(
        "Six labels a class|At random|Coverage|The queue|Gain|Leave-one-out, less the truth",
        lambda run: (
            *(run[key].mean() for key in ("random", "coverage", "queue")),
            interval(run["queue"] - run["random"], "+"),
            np.nanmean(run["held out"] - run["queue"]),
        ),
    )

    def estimates(run: dict[str, np.ndarray]) -> Iterator[object]:
        for count in CHECKS:
            yield interval(run[f"error {count}"], "+")
            yield np.abs(run[f"error {count}"]).mean()
            yield from (run[f"{key} {count}"].mean() for key in ("width", "holds"))

    each = "{} checks: estimate less truth|Absolute error|Half the interval|Holds the truth"
    table("|".join(["", *map(each.format, CHECKS)]), lambda run: (*estimates(run),))

    def acceptances(run: dict[str, np.ndarray]) -> Iterator[object]:
        for precision in PRECISIONS:
            right = run[f"right {precision}"][run[f"kept {precision}"] > 0]
            yield f"{len(right)} of {len(run['queue'])}"
            yield int((right >= 100 * precision).sum())
            yield run[f"kept {precision}"].sum() / max(len(right), 1)

    each = "At {}: runs that accept|Of those, right that often|Share accepted"
    table("|".join(["", *map(each.format, PRECISIONS)]), lambda run: (*acceptances(run),))


def groups(photos: Sets, draws: int) -> None:
    """One class is hidden from the person until the others have four labels each, or none is."""

    def row(name: str) -> tuple[object, ...]:
        found = []
        for images, labels in draws_of(*photos[name], draws):
            outcome = []
            for hidden in (labels[0], None):
                person = Person(images, labels)
                person.waiting = np.flatnonzero(labels != hidden)
                person.follow_queue(rounds=4)
                waiting = np.union1d(person.waiting, np.flatnonzero(labels == hidden))
                named = new_groups(person.labeller, images.features, waiting)
                first = queue.next_to_label(person.labeller, images.features, waiting, 5)
                outcome += [
                    hidden in [labels[x[0]] for x in named],
                    hidden in labels[first],
                    len(named),
                ]
            found.append([100 * outcome[0], 100 * outcome[1], outcome[5]])
        return name, *np.mean(found, axis=0)

    header = (
        "Data|Named as a new group, %|Among the queue's next five, %|Groups named if none is new"
    )
    print_table(header.split("|"), map(row, photos))


def main() -> None:
    arguments = sets.parse_arguments(__doc__, "loop", 40)
    opened = sets.opener(arguments)(SETS)
    photos = {name: (each.seen(DEFAULT_ENCODER), each.labels) for name, each in opened.items()}
    for name in arguments.tables.split(","):
        {"loop": loop, "groups": groups}[name](photos, arguments.draws)


if __name__ == "__main__":
    main()
