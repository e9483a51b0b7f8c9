"""What unlabelled examples add on the four reporting sets, each as one task with all its classes.

    python -m benchmarks.accuracy.unlabelled_features --data=data --out=runs/features
    python -m benchmarks.accuracy.unlabelled --features=runs/features

It prints the tables of docs/results/unlabelled.md. The rivals are tuned on clothing and steel. To
choose between weights, give `--weights=FILE --sets=tuning --tables=queries,pools --no-rivals`.
The tables `first_fit` and `scale` always run the shipped weights.
"""

import argparse
import dataclasses
import functools
import itertools
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.special import softmax

from benchmarks.accuracy import unlabelled_rivals as rivals
from benchmarks.accuracy.unlabelled_features import load
from protodiff_jax.episodes import Task
from protodiff_jax.evaluation.statistics import mean_and_interval
from protodiff_jax.labelling.labeller import Labeller
from protodiff_jax.labelling.seen import Seen
from protodiff_jax.methods import Method, arrays
from protodiff_jax.methods.calibration import expected_calibration_error
from protodiff_jax.mixing import method as mixing
from protodiff_jax.mixing import network
from protodiff_jax.mixing.weights import SHIPPED, read_weights
from protodiff_jax.models.names import METHODS

TABLES = "scale,first_fit,queries,pools,grocery,diffusion"
SHOTS = (1, 2, 4, 8)
SETS: dict[str, dict[str, tuple[str, ...]]] = {
    "reporting": {
        "Grocery": ("grocery-train", "grocery-test"),
        "Trash": ("trash",),
        "EuroSAT": ("eurosat",),
        "CropDisease": ("crop-disease",),
    },
    "tuning": {"Clothing": ("clothing",), "Steel": ("steel",), "Garments": ("garments",)},
}
FIRST_FIT = """
import numpy as np
from protodiff_jax import FewShotClassifier
rows = np.random.default_rng(0).normal(size=(180, 1536))
model = FewShotClassifier("mixing").fit(rows[:30], np.arange(30) % 10, unlabelled=rows[30:])
model.predict(rows[30:])
"""
Data = tuple[np.ndarray, np.ndarray]


class Trial(NamedTuple):
    """A task, its queries and their true labels."""

    task: Task
    queries: Any
    truth: np.ndarray


def shuffled(random: np.random.Generator, labels: np.ndarray) -> np.ndarray:
    """`[class, example]` of row numbers, with as many of each class as the smallest has."""
    size = np.bincount(labels).min()
    return np.stack([random.permutation(np.flatnonzero(labels == c))[:size] for c in set(labels)])


def trial(data: Data, support: np.ndarray, pool: np.ndarray, queries: np.ndarray) -> Trial:
    """From row numbers `[class, shot]`, the pool's features, and the queries' row numbers."""
    features, labels = data
    way, shot = support.shape
    task = arrays.numpy_task(features[support.ravel()], np.arange(way).repeat(shot), way, pool)
    truth = (labels[queries][:, None] == labels[support[:, 0]]).argmax(1)
    return Trial(task, features[queries], truth)


def uneven_queries(random: np.random.Generator, data: Data, shot: int) -> Trial:
    """The pool is the queries: half of what the support leaves, and at most 15 a class on average.

    Their shares follow Dirichlet(2). A class that runs out leaves the rest to the others.
    """
    support, rest = np.split(shuffled(random, data[1]), [shot], axis=1)
    shares = random.dirichlet(np.full(len(rest), 2.0))[:, None]
    arrivals = random.exponential(size=rest.shape).cumsum(1) / shares
    count = len(rest) * min(15, (rest.shape[1] + 1) // 2)
    queries = rest.ravel()[np.argsort(arrivals, axis=None)[:count]]
    return trial(data, support, data[0][queries], queries)


def separate_pool(
    random: np.random.Generator, data: Data, shot: int, strangers: Data | None = None
) -> Trial:
    """What the support leaves is halved into queries and a pool, which `strangers` then double.

    If those are from the same data, the task keeps half of its classes and the rest supply them.
    """
    rows = random.permutation(shuffled(random, data[1]))
    others = strangers[0] if strangers else data[0][:0]
    if strangers is data:
        rows, others = rows[: len(rows) // 2], data[0][rows[len(rows) // 2 :].ravel()]
    support, queries, pool = np.split(rows, [shot, (shot + rows.shape[1]) // 2], axis=1)
    others = others[random.permutation(len(others))[: pool.size]]
    return trial(data, support, np.concatenate([data[0][pool.ravel()], others]), queries.ravel())


def chances(method: Method, case: Trial) -> np.ndarray:
    """The queries' probabilities."""
    return softmax(method.score(method.fit(arrays.NO_KEY, case.task), case.queries), axis=1)


def diffused(random: np.random.Generator, method: Method, case: Trial) -> np.ndarray:
    """The pool's labels by a reverse diffusion, as the mean of 8 samples of 3 steps.

    In training, the network's prior is the true labels under Gaussian noise, so it is a denoiser.
    Each step reveals more of a noisy copy of the labels that it expects (stochastic localisation).
    """
    fitted = method.fit(arrays.NO_KEY, case.task)
    problem = mixing.rebuild("problem", network.Problem, fitted)
    weights, answers = mixing.weights_of(fitted), []
    start = network.infer(weights, problem)[1]
    for _ in range(8):
        logits, evidence = start, 0 * start
        for step in (0.3, 0.6, 1.1):
            noise = step**0.5 * random.standard_normal(start.shape, np.float32)
            evidence += problem.pool * (step * softmax(logits + evidence, axis=0) + noise)
            logits = network.infer(weights, problem._replace(prior=evidence))[1]
        answers.append(softmax(logits, axis=0))
    return np.mean(answers, axis=0).argmax(0)[problem.pool]


def accuracy(labels: np.ndarray, case: Trial) -> float:
    """In %."""
    return 100 * float((labels == case.truth).mean())


def gain(*cells: np.ndarray) -> str:
    """The mean of some sets' paired differences, and its 95% interval."""
    means, intervals = np.transpose([mean_and_interval(each) for each in cells])
    return f"{means.mean():+.1f} ± {np.linalg.norm(intervals) / len(cells):.1f}"


def table(title: str, header: list[str], rows: Iterator[list[Any]]) -> None:
    """Prints Markdown, a row at a time."""
    print(f"\n{title}\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}")
    for row in rows:
        cells = [f"{cell:.1f}" if isinstance(cell, float) else str(cell) for cell in row]
        print(f"| {' | '.join(cells)} |", flush=True)


@dataclasses.dataclass
class Benchmark:
    """Each public method prints one table."""

    features: Path
    method: Method
    draws: int
    purpose: str

    @functools.cached_property
    def sets(self) -> dict[str, Data]:
        """The reporting sets, or the tuning sets."""
        named = SETS[self.purpose].items()
        return {name: self._load(self.purpose, *parts) for name, parts in named}

    def _load(self, folder: str, *names: str) -> Data:
        return load(*(self.features / folder / f"{name}.npz" for name in names))

    def _trials(self, draw: Callable[..., Trial], data: Data, shot: int, draws: int) -> list[Trial]:
        """A task of many classes costs more and varies less, so it gets a fifth of the draws."""
        random = np.random.default_rng(shot)
        return [draw(random, data, shot) for _ in range(draws // (5 if data[1].max() > 40 else 1))]

    def _paired(self, cases: list[Trial]) -> tuple[np.ndarray, np.ndarray, float]:
        """The accuracies of `lda` and of ours, and our calibration error."""
        alone = [accuracy(chances(METHODS["lda"], case).argmax(1), case) for case in cases]
        found = [chances(self.method, case) for case in cases]
        ours = [accuracy(each.argmax(1), case) for each, case in zip(found, cases, strict=True)]
        joined, truth = np.concatenate(found), np.concatenate([case.truth for case in cases])
        error = expected_calibration_error(joined.max(1), joined.argmax(1) == truth)
        return np.array(alone), np.array(ours), error

    def _tuned(self, shot: int) -> dict[str, Any]:
        sets = [self._load("tuning", name) for name in ("clothing", "steel")]
        cases = [case for data in sets for case in self._trials(uneven_queries, data, shot, 8)]
        return {
            name: max(grid, key=lambda each: self._rival(name, each, cases).mean())  # noqa: B023
            for name, grid in rivals.GRIDS.items()
        }

    def _rival(self, name: str, settings: Any, cases: list[Trial]) -> np.ndarray:
        return np.array([accuracy(rivals.label_pool(name, settings, c.task), c) for c in cases])

    def queries(self, with_rivals: bool = True) -> None:
        """Dirichlet(2) queries as the pool. Rivals tuned at 1 and 4 shots also serve at 2 and 8."""
        tuned = functools.cache(self._tuned if with_rivals else lambda shot: {})
        names = [*rivals.GRIDS] if with_rivals else []

        def rows() -> Iterator[list[Any]]:
            for shot in SHOTS:
                settings, scores, errors = tuned(1 if shot < 4 else 4), [], []
                for name, data in self.sets.items():
                    cases = self._trials(uneven_queries, data, shot, self.draws)
                    alone, ours, error = self._paired(cases)
                    theirs = [self._rival(*pair, cases) for pair in settings.items()]
                    scores.append(np.stack([alone, *theirs, ours]))
                    errors.append(error)
                    yield row(shot, name, scores[-1:], error)
                yield row(shot, "**Mean**", scores, float(np.mean(errors)))

        def row(shot: int, name: str, scores: list[np.ndarray], error: float) -> list[Any]:
            means = np.mean([each.mean(1) for each in scores], axis=0)
            against = [0, 1 + means[1:-1].argmax()] if with_rivals else [0]
            gains = [gain(*(each[-1] - each[other] for each in scores)) for other in against]
            return [shot, name, *map(float, means), *gains, error]

        gains = ["Over `lda`", "Over the best rival"][: 1 + with_rivals]
        methods = [f"`{name}`" for name in ("lda", *names, "mixing")]
        table(
            "The queries as the pool",
            ["Shots", "Data", *methods, *gains, "Calibration error"],
            rows(),
        )

    def pools(self) -> None:
        """The gain over `lda` on queries that are not in the pool."""
        others = self._load("tuning", "clothing")

        def rows() -> Iterator[list[Any]]:
            for shot, (name, data) in itertools.product(SHOTS, self.sets.items()):
                cells = []
                for strangers in (None, data, others):
                    draw = functools.partial(separate_pool, strangers=strangers)
                    alone, ours, _ = self._paired(self._trials(draw, data, shot, self.draws // 2))
                    cells.append(gain(ours - alone))
                yield [shot, name, *cells]

        kinds = ["No strangers", "Half from other classes", "Half clothing"]
        table("A separate pool", ["Shots", "Data", *kinds], rows())

    def grocery(self) -> None:
        """All 486 test photos as the pool, with training photos or the catalogue as the support."""
        queries, truth = self._load("reporting", "grocery-test")

        def rows() -> Iterator[list[Any]]:
            for name, shot, draws in (("catalogue", 1, 1), ("train", 1, 6), ("train", 3, 6)):
                features, labels = self._load("reporting", f"grocery-{name}")
                random, way, cases = np.random.default_rng(0), labels.max() + 1, []
                for _ in range(draws):
                    chosen = shuffled(random, labels)[:, :shot].ravel()
                    task = arrays.numpy_task(features[chosen], labels[chosen], way, queries)
                    cases.append(Trial(task, queries, truth))
                alone, ours, error = self._paired(cases)
                yield [name, shot, draws, float(alone.mean()), float(ours.mean()), error]

        header = ["Support", "Shots", "Draws", "`lda`", "`mixing`", "Calibration error"]
        table("The 81 products", header, rows())

    def diffusion(self) -> None:
        """The network as a regressor and as a denoiser. This is a choice, so on tuning sets."""

        def rows() -> Iterator[list[Any]]:
            for shot, name in itertools.product((1, 4), ("Clothing", "Steel")):
                data, random = self._load("tuning", name.lower()), np.random.default_rng(0)
                cases = self._trials(uneven_queries, data, shot, self.draws // 4)
                plain = self._paired(cases)[1]
                sampled = np.array([accuracy(diffused(random, self.method, c), c) for c in cases])
                means = float(plain.mean()), float(sampled.mean())
                yield [shot, name, *means, gain(sampled - plain)]

        table("Diffusion", ["Shots", "Data", "Regressor", "Denoiser", "Diffusion's gain"], rows())

    def first_fit(self) -> None:
        """A new process, from its start to its first labels: 10 classes of 3, and a pool of 150."""
        before = sum(os.times()[2:4])
        with tempfile.TemporaryDirectory() as empty:
            environment = os.environ | {"PROTODIFF_CACHE": empty}
            subprocess.run([sys.executable, "-c", FIRST_FIT], env=environment, check=True)
        table("The first fit", ["CPU seconds"], iter([[sum(os.times()[2:4]) - before]]))

    def scale(self) -> None:
        """Fits with the review, and labels the pool: 500 classes of 3 in 1,536 random features."""

        def rows() -> Iterator[list[Any]]:
            for count in (2500, 10_000):
                random, labels = np.random.default_rng(0), np.arange(1500 + count) % 500
                features = random.standard_normal((len(labels), 1536), np.float32)
                features += 0.3 * random.standard_normal((500, 1536), np.float32)[labels]
                support, queries = Seen.of(features[:1500]), features[1500:]
                for method, pool in (("lda", None), ("mixing", queries)):
                    start = time.process_time()
                    labeller = Labeller(method).learn(support, labels[:1500], unlabelled=pool)
                    found = labeller.probabilities(queries).argmax(1)
                    seconds = time.process_time() - start
                    right = float(100 * (found == labels[1500:]).mean())
                    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
                    yield [count, f"`{method}`", right, seconds, peak]

        table(
            "A large job", ["Pool", "Method", "Accuracy", "CPU seconds", "Peak GB so far"], rows()
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--features", type=Path, default=Path("runs/features"))
    parser.add_argument("--weights", type=Path, default=SHIPPED)
    parser.add_argument("--draws", type=int, default=100, help="of each task; 16 or more")
    parser.add_argument("--sets", choices=SETS, default="reporting")
    parser.add_argument("--tables", default=TABLES, help=f"some of {TABLES}")
    parser.add_argument("--no-rivals", action="store_true", help="they take most of the time")
    flags = parser.parse_args()
    weights = read_weights(flags.weights)["mixing"]
    method = dataclasses.replace(mixing.METHOD, fit=functools.partial(mixing.fit, weights))
    benchmark = Benchmark(flags.features, method, flags.draws, flags.sets)
    for name in flags.tables.split(","):
        if name == "queries":
            benchmark.queries(with_rivals=not flags.no_rivals)
        else:
            getattr(benchmark, name)()


if __name__ == "__main__":
    main()
