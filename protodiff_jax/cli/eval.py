"""`protodiff eval`: scores a workdir's methods, or those that need no training, on episodes."""

import argparse
import inspect
from typing import Any

from protodiff_jax.cli.flags import add_encoder_flags, claim_outputs, user_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds this command's flags, which are the keywords of `evaluate`."""
    parser.epilog = (
        "Defaults are the workdir's own, and else the ones in brackets. --encoder=identity reads "
        ".npz features. With a workdir, --config.sampler.KEY=VALUE changes the sampler."
    )
    add_encoder_flags(parser, required=True)
    add = parser.add_argument
    add("--data", required=True, metavar="PATH")
    add("--splits", metavar="DIR", help="train, val and test lists of classes")
    add("--label-column", metavar="NAME", help="the header of a table's labels")
    add("--method", metavar="NAME,...", help="[every method that applies]")
    add("--split", default="test", metavar="NAME", help="[test]")
    add("--way", help="classes in an episode, or a range such as 5-20 [5]")
    add("--shot", help="labelled examples of each class, or a range [1]")
    add("--query", type=int, help="queries of each class [15; 5 for grouped classes]")
    add("--episodes", type=int, help="[2000]")
    add("--setting", help="[inductive], transductive or semi-supervised: what a method may see")
    add("--pool", type=int, help="semi-supervised: unlabelled examples of each class [5]")
    add("--distractors", type=int, help="semi-supervised: other classes in the pool [0]")
    add("--imbalance", type=float, metavar="ALPHA", help="Dirichlet query shares")
    add("--views", type=int, default=1, metavar="N", help="average N crops and mirror images [1]")
    add("--seed", type=int, help="[0]")
    add("--out", type=user_path, metavar="FILE.json", help="per-episode scores go beside it")
    add("--per-class", type=user_path, metavar="FILE.csv", help="each class's accuracy")
    add("--episode-files", type=user_path, metavar="FILE.csv", help="each episode's examples")
    parser.set_defaults(overrides=[])


def run(arguments: argparse.Namespace) -> None:
    """Prints the table."""
    from protodiff_jax.configuration import parse_overrides
    from protodiff_jax.evaluation.results import format_table
    from protodiff_jax.experiments.evaluate import evaluate

    claim_outputs(arguments, ("out", "per_class", "episode_files"), arguments.data)
    overrides = parse_overrides(arguments.overrides)
    # The plug-ins are loaded already, since the overrides may be their keys.
    given: dict[str, Any] = vars(arguments) | {"overrides": overrides, "plugin": ()}
    keywords = {name: given[name] for name in inspect.signature(evaluate).parameters}
    print(format_table(evaluate(**keywords)))
    for key, value in overrides.items():
        print(f"With {key} = {value}.")
