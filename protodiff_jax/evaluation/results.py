"""Compares methods on the same episodes, and writes `results.json`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from tqdm import tqdm

from protodiff_jax.data.dataset import Split
from protodiff_jax.episodes import EpisodeSpec, index_classes
from protodiff_jax.evaluation.details import Details
from protodiff_jax.evaluation.requirements import check_episodes
from protodiff_jax.evaluation.scores import draw_episodes, mark_episodes
from protodiff_jax.evaluation.statistics import mean_and_interval
from protodiff_jax.files import atomic_path, write_json
from protodiff_jax.methods.base import Method

FORMAT = 1
Row = dict[str, Any]


@dataclass(frozen=True)
class Protocol:
    """What every method in a comparison is tested on."""

    dataset: str
    split: Split
    spec: EpisodeSpec
    setting: str
    episodes: int
    seed: int


@dataclass(frozen=True)
class Comparison:
    """A row for each method, and its accuracy on each episode."""

    rows: list[Row]
    scores: dict[str, np.ndarray]
    details: Details | None = None

    def write(self, path: Path, **more: Any) -> None:
        """Writes the rows to `path`, and the scores beside it as `<stem>.scores.npz`."""
        with atomic_path(scores_path(path)) as scratch:
            arrays: dict[str, Any] = {"format": FORMAT, **self.scores}
            np.savez_compressed(scratch, **arrays)
        write_json(path, {"format": FORMAT, "results": self.rows, **more})


def scores_path(results: Path) -> Path:
    """Where the per-episode scores of a results file are."""
    return results.with_suffix(".scores.npz")


class Features(NamedTuple):
    """A split's features, and the name of the encoder that made them."""

    values: np.ndarray
    encoder: str


def compare(
    methods: Sequence[Method],
    features: Callable[[Method], Features],
    protocol: Protocol,
    seen_classes: bool = False,
) -> Comparison:
    """Scores each method, on `features(method)`, over one set of episodes."""
    split, spec = protocol.split, protocol.spec
    check_episodes(split, spec)
    index = index_classes(split.labels, split.groups)
    episodes = draw_episodes(index, spec, protocol.episodes, protocol.seed)
    transductive = protocol.setting == "transductive"
    scores: dict[str, np.ndarray] = {}
    hits: dict[str, np.ndarray] = {}
    for method in tqdm(methods, "Testing", unit="method", leave=False, disable=None):
        values = features(method).values
        scores[method.name], hits[method.name] = mark_episodes(
            method, values, episodes, spec, seed=protocol.seed, transductive=transductive
        )
    rows = []
    for method in methods:
        own = scores[method.name]
        accuracy, interval = mean_and_interval(own)
        baseline = method.baseline if method.baseline in scores else None
        gain = mean_and_interval(own - scores[baseline]) if baseline else None
        rows.append(
            {
                "method": method.name,
                "algorithm": method.name,
                "setting": "inductive" if method.unlabelled == "ignored" else protocol.setting,
                "dataset": protocol.dataset,
                "split": split.name,
                "way": _size(spec.least_way, spec.way),
                "shot": _size(spec.least_shot, spec.shot),
                "episodes": protocol.episodes,
                "accuracy": accuracy,
                "ci95": interval,
                "baseline": baseline,
                "baseline_algorithm": baseline,
                "gain": gain[0] if gain else None,
                "gain_ci95": gain[1] if gain else None,
                "encoder": features(method).encoder,
                "encoder_saw_classes": seen_classes,
                "seed": protocol.seed,
                "imbalance": spec.imbalance or None,
                "query": spec.query,
                "unlabelled": spec.unlabelled,
                "distractors": spec.distractors,
            }
        )
    return Comparison(rows, scores, Details(split, jax.device_get(episodes), hits))


def _size(least: int, most: int) -> int | str:
    return f"{least}-{most}" if least else most


def plus_minus(mean: float | None, interval: float | None, signed: bool = False) -> str:
    """A figure with its interval; empty where there is none."""
    return "" if mean is None else f"{mean:{'+' * signed}.2f} ± {interval:.2f}"


def columns(rows: Sequence[Row]) -> dict[str, list[str]]:
    """What a table of one comparison shows, by heading. A column that says nothing is left out."""
    encoders = [row["encoder"] for row in rows]
    table = {
        "method": [row.get("algorithm", row["method"]) for row in rows],
        "setting": [row["setting"] for row in rows],
        "encoder": encoders if len(set(encoders)) > 1 else [],
        "validation": [f"{row['validation']:.2f}" if "validation" in row else "" for row in rows],
        "accuracy": [plus_minus(row["accuracy"], row["ci95"]) for row in rows],
        "paired gain": [plus_minus(row["gain"], row["gain_ci95"], signed=True) for row in rows],
        "over": [row.get("baseline_algorithm", row["baseline"]) or "" for row in rows],
    }
    return {heading: cells for heading, cells in table.items() if any(cells)}


def format_table(rows: Sequence[Row]) -> str:
    """One comparison as text for a terminal."""
    shown = [[heading, *cells] for heading, cells in columns(rows).items()]
    widths = [max(map(len, column)) for column in shown]
    table = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in zip(*shown, strict=True)]
    title = "{dataset} ({split}), {way}-way {shot}-shot, {episodes} episodes"
    title += ", encoder {encoder}" if len({row["encoder"] for row in rows}) == 1 else ""
    title += ", Dirichlet({imbalance:g}) queries" if rows[0]["imbalance"] else ""
    if rows[0]["encoder_saw_classes"]:
        table.append("The encoder has seen these classes: do not compare with published figures.")
    return "\n".join([title.format(**rows[0]), *table])
