"""The flags of `protodiff eval` that say which episodes to draw, and what to write about them."""

import argparse
import dataclasses
import logging
import math
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from protodiff_jax.cli.flags import claim_outputs, user_path
from protodiff_jax.errors import UserError, lookup
from protodiff_jax.files import claim

if TYPE_CHECKING:
    from ml_collections import ConfigDict

    from protodiff_jax.data import Dataset
    from protodiff_jax.episodes import EpisodeSpec
    from protodiff_jax.evaluation.results import Comparison, Protocol

SETTINGS = ("inductive", "transductive", "semi-supervised")
MOST_EPISODES = 1_000_000
_POOL = 5
# Omniglot's protocol, for classes that are as small as its own and have groups.
_QUERIES_IN_GROUPS, _SMALL_CLASS = 5, 20
logger = logging.getLogger(__name__)


def _number(kind: type, least: float, most: float = math.inf) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        if not (least <= (value := kind(text)) <= most and value < math.inf):
            bounds = f"from {least} to {most}" if most < math.inf else f"{least} or more"
            raise argparse.ArgumentTypeError(f"make it {bounds}, not {text}")
        return value

    return number


def _sizes(least: int) -> Callable[[str], tuple[int, int]]:
    """Reads `N` or `LEAST-MOST` as (least, most). The first is 0 unless the two differ."""

    def size(text: str) -> tuple[int, int]:
        ends = [*map(_number(int, least), re.split(r"(?<=\d)-", text, maxsplit=1))]
        if ends[0] > ends[-1]:
            raise argparse.ArgumentTypeError(f"put the smaller number first, not {text}")
        return ends[0] * (ends[0] < ends[-1]), ends[-1]

    return size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the flags."""
    add = parser.add_argument
    add("--split", default="test", metavar="NAME", help="[test]")
    add("--way", type=_sizes(2), help="classes in an episode, or a range such as 5-20 [5]")
    add("--shot", type=_sizes(1), help="labelled examples of each class, or a range [1]")
    add("--query", type=_number(int, 1), help="queries of each class [15; 5 for grouped classes]")
    add("--episodes", type=_number(int, 2, MOST_EPISODES), help="[2000]")
    add("--setting", choices=SETTINGS, help="what a method may see beyond the support [inductive]")
    add("--pool", type=_number(int, 1), help=f"semi-supervised: unlabelled a class [{_POOL}]")
    add(
        "--distractors", type=_number(int, 0), help="semi-supervised: other classes in the pool [0]"
    )
    add("--imbalance", type=_number(float, 0.001), metavar="ALPHA", help="Dirichlet query shares")
    add("--seed", type=_number(int, 0, 2**31 - 1), help="[0]")
    add("--out", type=user_path, metavar="FILE.json", help="per-episode scores go beside it")
    add("--per-class", type=user_path, metavar="FILE.csv", help="each class's accuracy")
    add("--episode-files", type=user_path, metavar="FILE.csv", help="each episode's examples")


def check_outputs(arguments: argparse.Namespace) -> None:
    """Refuses, before any work, a place that cannot be written."""
    from protodiff_jax.evaluation.results import scores_path

    claim_outputs(arguments, ("out", "per_class", "episode_files"), arguments.data)
    if arguments.out:
        claim(scores_path(arguments.out), arguments.overwrite)
    if arguments.out and arguments.out.suffix.lower() != ".json":
        logger.warning("%s will hold JSON, whatever its name says.", arguments.out)


def write_outputs(arguments: argparse.Namespace, comparison: "Comparison", **more: Any) -> None:
    """Writes the files that the flags ask for."""
    from protodiff_jax.files import write_csv

    if arguments.out:
        comparison.write(arguments.out, **more)
    if comparison.details and arguments.per_class:
        write_csv(arguments.per_class, *comparison.details.by_class())
    if comparison.details and arguments.episode_files:
        write_csv(arguments.episode_files, *comparison.details.by_example())


def protocol(arguments: argparse.Namespace, config: "ConfigDict", dataset: "Dataset") -> "Protocol":
    """The episodes that the flags ask for. What they leave open comes from the config."""
    from protodiff_jax.episodes import EpisodeSpec
    from protodiff_jax.evaluation.results import Protocol
    from protodiff_jax.models.examples import first_examples

    split = lookup(dataset.splits, arguments.split, f"split of {arguments.data}")
    usual = EpisodeSpec(**config.episode.to_dict())
    small_classes = len(split.labels) <= _SMALL_CLASS * len(split.classes)
    if not arguments.workdir and split.groups is not None and small_classes:
        usual = dataclasses.replace(usual, query=_QUERIES_IN_GROUPS)
    setting = arguments.setting or ("semi-supervised" if usual.unlabelled else "inductive")
    spec = _episode_spec(arguments, usual, setting, has_groups=split.groups is not None)
    if limit := config.data.examples_per_class:
        queries = spec.query * (spec.way if spec.imbalance else 1)
        split = first_examples(split, max(limit, spec.shot + queries + spec.unlabelled))
    episodes = arguments.episodes or config.evaluation.episodes
    seed = config.seed if arguments.seed is None else arguments.seed
    return Protocol(dataset.name, split, spec, setting, episodes, seed)


def _episode_spec(
    arguments: argparse.Namespace, usual: "EpisodeSpec", setting: str, has_groups: bool
) -> "EpisodeSpec":
    changes = {key: getattr(arguments, key) for key in ("query", "imbalance")}
    for key in ("way", "shot"):
        changes[f"least_{key}"], changes[key] = getattr(arguments, key) or (None, None)
    changes["grouped"] = usual.grouped and has_groups
    if setting == "semi-supervised":
        changes["unlabelled"] = arguments.pool or usual.unlabelled or _POOL
        changes["distractors"] = arguments.distractors
    elif arguments.pool or arguments.distractors:
        raise UserError("--pool and --distractors need --setting=semi-supervised.")
    else:
        changes |= {"unlabelled": 0, "distractors": 0}
    return dataclasses.replace(usual, **{k: v for k, v in changes.items() if v is not None})
