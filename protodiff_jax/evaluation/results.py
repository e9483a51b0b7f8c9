"""Compares methods on the same episodes, and writes `results.json`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from tabulate import tabulate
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
    views: int = 1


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
    encoded = {method.name: features(method) for method in methods}
    for method in tqdm(methods, "Testing", unit="method", leave=False, delay=2):
        values = encoded[method.name].values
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
                "encoder": encoded[method.name].encoder,
                "encoder_saw_classes": seen_classes,
                "seed": protocol.seed,
                "imbalance": spec.imbalance or None,
                "query": spec.query,
                "unlabelled": spec.unlabelled,
                "distractors": spec.distractors,
                "views": protocol.views,
            }
        )
    return Comparison(rows, scores, Details(split, jax.device_get(episodes), hits))


def _size(least: int, most: int) -> int | str:
    return f"{least}-{most}" if least else most


def plus_minus(mean: float | None, interval: float | None, signed: bool = False) -> str:
    """A figure with its interval; empty where there is none."""
    if mean is None:
        return ""
    sign = "+" if signed else ""
    return f"{mean:{sign}.2f} ± {interval:.2f}"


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


def notes(rows: Sequence[Row]) -> list[str]:
    """What a reader must know in order to understand these rows."""
    found = []
    if rows[0]["encoder_saw_classes"]:
        found.append("The encoder has seen these classes: do not compare with published figures.")
    if rows[0].get("views", 1) > 1:
        found.append(
            f"Features are means over {rows[0]['views']} views of each image: do not compare with "
            "published figures."
        )
    if untrained := [row["method"] for row in rows if row.get("untrained")]:
        found.append(
            f"Validation kept the untrained weights of {', '.join(untrained)}, since no trained "
            "ones did better."
        )
    for row in rows:
        if row.get("fallback"):
            gain = plus_minus(row["contest"]["gain"], row["contest"]["gain_ci95"], signed=True)
            found.append(
                f"{row['method']} did not beat {row['fallback']} on fresh validation episodes "
                f"({gain}), so it uses that method's prototypes."
            )
    return found


def verdict(rows: Sequence[Row], scores: Mapping[str, np.ndarray]) -> str:
    """A sentence on which method won, by how much, and whether that is more than its interval."""
    own = [row for row in rows if not row.get("fallback")] or rows
    ranked = sorted(own, key=lambda row: -row["accuracy"])
    best, *others = (row["method"] for row in ranked)
    opening = f"{best} scored {ranked[0]['accuracy']:.2f}%"
    equals = [name for name in others if np.array_equal(scores[name], scores[best])]
    if equals:
        opening += f" (as did {' and '.join(equals)}, episode for episode)"
    second = next((name for name in others if name not in equals), None)
    if second is None:
        return f"{opening}, and there is no other method to compare it with."
    lead, interval = mean_and_interval(scores[best] - scores[second])
    if lead > interval:
        return (
            f"{opening} and won: its lead of {lead:.2f} points over {second} is more than the 95% "
            f"interval of ±{interval:.2f}."
        )
    return (
        f"{opening}, but no method won clearly: its lead of {lead:.2f} points over {second} is "
        f"within the 95% interval of ±{interval:.2f}."
    )


def format_table(rows: Sequence[Row]) -> str:
    """One comparison as text for a terminal."""
    title = "{dataset} ({split}), {way}-way {shot}-shot, {episodes} episodes"
    if len({row["encoder"] for row in rows}) == 1:
        title += ", encoder {encoder}"
    if rows[0]["imbalance"]:
        title += ", Dirichlet({imbalance:g}) queries"
    table = tabulate(columns(rows), "keys", "plain", disable_numparse=True)
    return "\n".join([title.format(**rows[0]), table, *notes(rows)])
