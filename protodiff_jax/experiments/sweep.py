"""Trains and tests the rows of ablations, doing nothing twice.

A sweep's workdir has an ordinary workdir under `runs/` for each distinct training, with that
run's scores in `scores/`. Rows, ablations and later commands that need the same one share it.
"""

import hashlib
import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from protodiff_jax import data
from protodiff_jax.ablation import Ablation, Row
from protodiff_jax.configuration import Flat, Request, defaults, flatten, whole, with_plugins
from protodiff_jax.episodes import index_classes
from protodiff_jax.errors import UserError
from protodiff_jax.evaluation.scores import draw_episodes, timed_scores
from protodiff_jax.evaluation.statistics import mean_and_interval
from protodiff_jax.experiments.experiment import run_experiment
from protodiff_jax.experiments.initial import settled
from protodiff_jax.files import read_json, write_json
from protodiff_jax.models import datasets
from protodiff_jax.models.build import make_plan
from protodiff_jax.models.datasets import Source
from protodiff_jax.models.names import STAGE_ONE_ROWS
from protodiff_jax.models.plan import Plan
from protodiff_jax.models.trained import TEST_TIME_KEYS, load_model
from protodiff_jax.published import published_result
from protodiff_jax.workdir.folder import Record, Workdir
from protodiff_jax.workdir.settings import predated

FORMAT = 1
logger = logging.getLogger(__name__)


class Trial(NamedTuple):
    """A row at one shot and seed: what to train, and which of its methods to test, and how.

    `test_seed` draws the episodes. It is the same for all the seeds that train.
    """

    plan: Plan
    method: str
    test_time: Flat
    test_seed: int


def make_trial(start: Flat, row: Row, shot: int, seed: int, source: Source) -> Trial:
    """Splits a row's changes into those that need training and those that do not."""
    wanted = whole(start | {"episode.shot": shot, "seed": seed} | dict(row.changes))
    if wanted["evaluation.dataset"]:
        raise UserError("A sweep tests on its own data's classes. Unset config.evaluation.dataset.")
    method = row.method or wanted["methods"][-1]
    wanted["methods"] = [wanted["methods"][0] if method in STAGE_ONE_ROWS else method]
    test_time = {key: wanted[key] for key in TEST_TIME_KEYS}
    trained = with_plugins(wanted) | {key: start[key] for key in TEST_TIME_KEYS}
    trained["sampler.steps"] = min(trained["sampler.steps"], trained["generator.timesteps"])
    if trained["episodic.shot"] == trained["episode.shot"]:
        trained["episodic.shot"] = 0
    plan = make_plan(settled(Request("sweep", trained), source).settings)
    make_plan(plan.settings | test_time)
    if method in STAGE_ONE_ROWS and not plan.has_stage_one:
        raise UserError(f"The row {row.label!r} tests {method}. Raise config.pretrain.steps.")
    return Trial(plan, method, test_time, row.changes.get("seed", start["seed"]))


def run_sweep(
    sweep: Mapping[str, Ablation],
    workdir: Path,
    source: Source,
    split: str = "test",
    reuse: Sequence[Path] = (),
) -> Iterator[tuple[str, Record]]:
    """Yields each ablation's name and results, as it finishes. Every row is checked first."""
    if Workdir(workdir).exists():
        raise UserError(f"{workdir} holds one experiment. Give the sweep a --workdir of its own.")
    runs = _Runs(workdir, source, split, reuse)
    cells = {
        name: {
            (number, shot): [make_trial(start, row, shot, seed, source) for seed in ablation.seeds]
            for shot in ablation.shots
            for number, row in enumerate(ablation.rows)
        }
        for name, ablation in sweep.items()
        for start in [runs.as_started(flatten(ablation.config))]
    }
    for trials in cells.values():
        for trial, *_ in trials.values():
            runs.tested_split(trial.plan)
    for name, ablation in sweep.items():
        measured = {}
        for (number, shot), seeds in cells[name].items():
            row = ablation.rows[number]
            series = f"({row.series})" if row.series else ""
            logger.info("%s, %d-shot: %s %s", name, shot, row.label, series)
            measured[number, shot] = [runs.measure(trial) for trial in seeds]
        about = runs.describe(ablation, next(iter(cells[name].values()))[0].plan)
        result = about | {"rows": [*_rows(ablation, measured, about)]}
        yield name if split == "test" else f"{name}-{split}", result
        jax.clear_caches()  # Hundreds of compiled programs would exhaust the memory maps.


def _rows(
    ablation: Ablation, measured: Mapping[tuple[int, int], list[Record]], about: Record
) -> Iterator[Record]:
    for (number, shot), seeds in measured.items():
        row = ablation.rows[number]
        reference = ablation.rows.index(ablation.reference_of(row))
        yield {
            "setting": row.label,
            "series": row.series,
            "shot": shot,
            **summarise(seeds, [] if reference == number else measured[reference, shot]),
            "published": _published(row, shot, about),
            **{key: seeds[0][key] for key in ("method", "test_time")},
            "runs": [each["run"] for each in seeds],
        }


def _published(row: Row, shot: int, about: Record) -> float | None:
    """The row's own figure, or the paper's for a row that only names a method."""
    if about["split"] != "test":
        return None
    if row.published is not None and shot == 1:
        return row.published
    found = published_result(about["dataset"], row.method, about["way"], shot)
    return found[0] if found and not row.changes else None


def summarise(seeds: Sequence[Record], references: Sequence[Record]) -> Record:
    """One row's figures, from each episode's mean over the seeds.

    It has a gain if the references had its episodes.
    """
    scores = np.mean([each["scores"] for each in seeds], axis=0)
    accuracy, interval = mean_and_interval(scores)
    gain = gain_interval = None
    if [each["episodes"] for each in seeds] == [each["episodes"] for each in references]:
        others = np.mean([each["scores"] for each in references], axis=0)
        gain, gain_interval = mean_and_interval(scores - others)
    means = [np.mean(each["scores"]) for each in seeds]
    return {
        "accuracy": accuracy,
        "ci95": interval,
        "gain": gain,
        "gain_ci95": gain_interval,
        "seed_sd": float(np.std(means, ddof=1)) if len(seeds) > 1 else None,
        "episodes": len(scores),
        **{key: float(np.median([each[key] for each in seeds])) for key in ("ms", "cpu_ms")},
        "untrained": sum(each["untrained"] for each in seeds),
        "fallback": sum(bool(each.get("fallback")) for each in seeds),
    }


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


class _Runs:
    """The trainings in a sweep's workdir."""

    def __init__(self, root: Path, source: Source, split: str, reuse: Sequence[Path]) -> None:
        self.root, self.source, self.split, self.reuse = root, source, split, list(reuse)
        # Runs and scores are found by what they hold, and not by their names.
        started = [Workdir(file.parent) for file in sorted(root.glob("runs/*/config.json"))]
        self.started = {folder.path: folder.settings() for folder in started}
        stored = (predated(folder.description()["config"]) for folder in started)
        self.earlier = {key: value for each in stored for key, value in each.items()}

    def as_started(self, settings: Flat) -> Flat:
        """Keys that are newer than this workdir's runs take the values that those runs had."""
        usual = defaults()
        return settings | {k: v for k, v in self.earlier.items() if settings[k] == usual[k]}

    def tested_split(self, plan: Plan) -> data.Split:
        dataset = self.source.open(plan.data.name)
        return datasets.checked_splits(plan, dataset, self.source.data)[self.split]

    def describe(self, ablation: Ablation, plan: Plan) -> Record:
        return {
            "title": ablation.title,
            "dataset": self.source.open(plan.data.name).name,
            "split": self.split,
            "way": plan.test_spec.way,
            "encoder": plan.encoder_name,
            "frozen": not any(model.encoder.learns for model in plan.models.values()),
            "seeds": list(ablation.seeds),
            "reference": ablation.reference or ablation.rows[0].label,
            "pictures": ablation.pictures,
        }

    def measure(self, trial: Trial) -> Record:
        """A trial's stored scores, after whatever training and testing they still need."""
        plan, path, split = trial.plan, self._place(trial.plan), self.tested_split(trial.plan)
        drawn = [plan.config.episode.to_dict(), plan.evaluation.episodes, trial.test_seed]
        episodes = _digest([split.fingerprint, *drawn])
        asked = {"method": trial.method, "test_time": trial.test_time, "episodes": episodes}
        run = {"run": path.relative_to(self.root).as_posix()}
        for file in path.glob(f"scores/{self.split}-*.json"):
            stored = read_json(file, FORMAT)
            given = predated(stored["test_time"]) | stored["test_time"]
            stored["test_time"] = {key: given[key] for key in TEST_TIME_KEYS}
            if stored.items() >= asked.items():
                return stored | run
        request = Request("sweep", self.started.get(path, plan.settings))
        donors = [*self.started, *self.reuse]
        run_experiment(request, path, self.source, reuse=donors, test=False)
        self.started[path] = request.settings
        scored = {"format": FORMAT, **asked, **_test(trial, path, split)}
        write_json(path / "scores" / f"{self.split}-{_digest(asked)}.json", scored)
        return scored | run

    def _place(self, plan: Plan) -> Path:
        (method,) = plan.methods
        for path, settings in self.started.items():
            if settings["methods"] == [method] and plan.agrees(settings, method):
                return path
        identity = _digest({key: plan.settings[key] for key in plan.keys[method]})
        return (
            self.root
            / "runs"
            / f"{method}-{plan.test_spec.shot}shot-seed{plan.seed}-{identity[:8]}"
        )


def _test(trial: Trial, path: Path, split: data.Split) -> Record:
    plan, spec, seed = trial.plan, trial.plan.test_spec, trial.test_seed
    model = load_model(path, trial.test_time)
    index = index_classes(split.labels, split.groups)
    episodes = draw_episodes(index, spec, plan.evaluation.episodes, seed)
    features = model.features(trial.method, split)
    scores, *seconds = timed_scores(
        model.methods[trial.method], features, episodes, spec, seed=seed
    )
    wall, processor = (1000 * each / len(scores) for each in seconds)
    outcome = model.outcomes[trial.method]
    return {"ms": wall, "cpu_ms": processor, **outcome, "scores": scores.tolist()}
