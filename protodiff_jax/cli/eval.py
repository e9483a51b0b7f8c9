"""`protodiff eval`: scores a workdir's methods, or those that need no training, on episodes."""

import argparse
import dataclasses
import logging
import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from protodiff_jax.cli import encoder_flags
from protodiff_jax.cli.paths import check_output, user_path
from protodiff_jax.errors import UserError, choose

if TYPE_CHECKING:
    from protodiff_jax.episodes import EpisodeSpec
    from protodiff_jax.methods.base import Method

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


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds this command's flags."""
    parser.epilog = (
        "Defaults are the workdir's own, and else the ones in brackets. --encoder=identity reads "
        ".npz features. With a workdir, --config.sampler.KEY=VALUE changes the sampler."
    )
    encoder_flags.add_arguments(parser, required=True)
    add = parser.add_argument
    add("--data", required=True, metavar="PATH")
    add("--splits", metavar="DIR", help="train, val and test lists of classes")
    add("--split", default="test", metavar="NAME", help="[test]")
    add("--way", type=_number(int, 2), help="classes in an episode [5]")
    add("--shot", type=_number(int, 1), help="labelled examples of each class [1]")
    add("--query", type=_number(int, 1), help="queries of each class [15; 5 for grouped classes]")
    add("--episodes", type=_number(int, 2, MOST_EPISODES), help="[2000]")
    add("--setting", choices=SETTINGS, help="what a method may see beyond the support [inductive]")
    add("--pool", type=_number(int, 1), help=f"semi-supervised: unlabelled a class [{_POOL}]")
    add(
        "--distractors", type=_number(int, 0), help="semi-supervised: other classes in the pool [0]"
    )
    add("--imbalance", type=_number(float, 0.001), metavar="ALPHA", help="Dirichlet query shares")
    add("--method", metavar="NAME,...", help="[every method that applies]")
    add("--seed", type=_number(int, 0, 2**31 - 1), help="[0]")
    add("--out", type=user_path, metavar="FILE.json", help="per-episode scores go beside it")
    parser.set_defaults(overrides=[])


def run(arguments: argparse.Namespace) -> None:
    """Prints the table, and writes it in the form of `results.json` if asked."""
    from protodiff_jax.training.compilation import quick_compilation
    from protodiff_jax.training.workdir import Workdir

    # Code that is compiled otherwise than the run's own rounds otherwise, and breaks ties anew.
    quick = arguments.workdir and Workdir(arguments.workdir).config().quick_compile
    with quick_compilation(bool(quick)):
        _evaluate(arguments)


def _evaluate(arguments: argparse.Namespace) -> None:
    from protodiff_jax import data
    from protodiff_jax.configuration import from_flat, parse_overrides
    from protodiff_jax.evaluation import results
    from protodiff_jax.training import build, load_model, testing
    from protodiff_jax.training.examples import first_examples

    overrides = parse_overrides(arguments.overrides)
    if overrides and not arguments.workdir:
        raise UserError("--config.KEY=VALUE applies to a --workdir, and not to an --encoder.")
    check_output(arguments.out, arguments.data)
    if arguments.out and arguments.out.suffix.lower() != ".json":
        logger.warning("%s will hold JSON, whatever its name says.", arguments.out)
    model = load_model(arguments.workdir, overrides) if arguments.workdir else None
    config = model.config if model else from_flat({"encoder.name": arguments.encoder})
    dataset = data.open_dataset(arguments.data, arguments.splits)
    split = choose(dataset.splits, arguments.split, f"split of {arguments.data}")
    usual = build.test_spec(config)
    small_classes = len(split.labels) <= _SMALL_CLASS * len(split.classes)
    if model is None and split.groups is not None and small_classes:
        usual = dataclasses.replace(usual, query=_QUERIES_IN_GROUPS)
    setting = arguments.setting or ("semi-supervised" if usual.unlabelled else "inductive")
    spec = _episode_spec(arguments, usual, setting, has_groups=split.groups is not None)
    if limit := config.data.examples_per_class:
        queries = spec.query * (spec.way if spec.imbalance else 1)
        split = first_examples(split, max(limit, spec.shot + queries + spec.unlabelled))
    methods = _select(model.methods if model else {}, setting, arguments.method)
    episodes = arguments.episodes or config.evaluation.episodes
    seed = config.seed if arguments.seed is None else arguments.seed
    protocol = results.Protocol(dataset.name, split, spec, setting, episodes, seed)
    if model:
        comparison = testing.compare_trained(model, methods, protocol, data.from_imagenet(dataset))
    else:
        comparison = testing.compare_frozen(config, methods, protocol, data.from_imagenet(dataset))
    print(results.format_table(comparison.rows))
    for key, value in overrides.items():
        print(f"With {key} = {value}.")
    if arguments.out:
        comparison.write(arguments.out, **({"overrides": overrides} if overrides else {}))


def _episode_spec(
    arguments: argparse.Namespace, usual: "EpisodeSpec", setting: str, has_groups: bool
) -> "EpisodeSpec":
    changes = {key: getattr(arguments, key) for key in ("way", "shot", "query", "imbalance")}
    changes["grouped"] = usual.grouped and has_groups
    if setting == "semi-supervised":
        changes["unlabelled"] = arguments.pool or usual.unlabelled or _POOL
        changes["distractors"] = arguments.distractors
    elif arguments.pool or arguments.distractors:
        raise UserError("--pool and --distractors need --setting=semi-supervised.")
    else:
        changes |= {"unlabelled": 0, "distractors": 0}
    return dataclasses.replace(usual, **{k: v for k, v in changes.items() if v is not None})


def _select(trained: Mapping[str, "Method"], setting: str, names: str | None) -> list["Method"]:
    """A workdir's methods, and the training-free ones that see something which those do not."""
    from protodiff_jax.methods import METHODS

    def sees_more(method: "Method") -> bool:
        own = trained.get(method.name)
        reads = setting != "inductive" and method.unlabelled != "ignored"
        return reads and (own is None or own.unlabelled == "ignored")

    if names is None:
        free = [
            method
            for method in METHODS.values()
            if sees_more(method) or (method.unlabelled == "ignored" and not trained)
        ]
        return [*trained.values(), *free]
    chosen = []
    for name in dict.fromkeys(name.strip() for name in names.split(",")):
        method = choose({**METHODS, **trained}, name, "method")
        if setting == "inductive" and method.unlabelled == "required":
            raise UserError(
                f"{name} needs unlabelled examples. "
                "Add --setting=transductive or --setting=semi-supervised."
            )
        chosen.append(method)
        if name in trained and name in METHODS and sees_more(METHODS[name]):
            chosen.append(METHODS[name])
    return chosen
