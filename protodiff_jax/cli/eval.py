"""`protodiff eval`: scores a workdir's methods, or those that need no training, on episodes."""

import argparse

from protodiff_jax.cli import episode_flags
from protodiff_jax.cli.flags import add_encoder_flags
from protodiff_jax.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds this command's flags."""
    parser.epilog = (
        "Defaults are the workdir's own, and else the ones in brackets. --encoder=identity reads "
        ".npz features. With a workdir, --config.sampler.KEY=VALUE changes the sampler."
    )
    add_encoder_flags(parser, required=True)
    add = parser.add_argument
    add("--data", required=True, metavar="PATH")
    add("--splits", metavar="DIR", help="train, val and test lists of classes")
    add("--method", metavar="NAME,...", help="[every method that applies]")
    episode_flags.add_arguments(parser)
    parser.set_defaults(overrides=[])


def run(arguments: argparse.Namespace) -> None:
    """Prints the table, and writes it in the form of `results.json` if asked."""
    from protodiff_jax.runtime.compilation import quick_compilation
    from protodiff_jax.workdir.folder import Workdir

    # Code that is compiled otherwise than the run's own rounds otherwise, and breaks ties anew.
    quick = arguments.workdir and Workdir(arguments.workdir).settings()["quick_compile"]
    with quick_compilation(bool(quick)):
        _evaluate(arguments)


def _evaluate(arguments: argparse.Namespace) -> None:
    from protodiff_jax import data
    from protodiff_jax.configuration import parse_overrides, whole
    from protodiff_jax.evaluation.results import format_table
    from protodiff_jax.experiments import testing
    from protodiff_jax.models import names
    from protodiff_jax.models.build import make_plan
    from protodiff_jax.models.trained import load_model

    overrides = parse_overrides(arguments.overrides)
    if overrides and not arguments.workdir:
        raise UserError("--config.KEY=VALUE applies to a --workdir, and not to an --encoder.")
    episode_flags.check_outputs(arguments)
    model = load_model(arguments.workdir, overrides) if arguments.workdir else None
    plan = model.plan if model else make_plan(whole({"encoder.name": arguments.encoder}))
    dataset = data.open_dataset(arguments.data, arguments.splits)
    protocol = episode_flags.protocol(arguments, plan.config, dataset)
    asked = None if arguments.method is None else map(str.strip, arguments.method.split(","))
    trained = model.methods if model else {}
    methods = names.for_evaluation(asked, trained, protocol.setting != "inductive")
    if model:
        comparison = testing.compare_trained(model, methods, protocol, data.from_imagenet(dataset))
    else:
        comparison = testing.compare_frozen(plan, methods, protocol, data.from_imagenet(dataset))
    print(format_table(comparison.rows))
    for key, value in overrides.items():
        print(f"With {key} = {value}.")
    more = {"overrides": overrides} if overrides else {}
    episode_flags.write_outputs(arguments, comparison, **more)
