"""`protodiff train`."""

import argparse

from protodiff_jax.cli.flags import user_path
from protodiff_jax.cli.pod import add_pod_arguments, joined


def add_experiment_arguments(parser: argparse.ArgumentParser) -> None:
    """The flags that `train` and `sweep` share."""
    parser.epilog = "--config.KEY=VALUE changes any key of configs/base.py."
    parser.add_argument("--config", required=True, metavar="FILE_OR_NAME[:VARIANT,...]")
    parser.add_argument("--data", help="default: $PROTODIFF_DATA/<dataset>, else data/<dataset>")
    parser.add_argument("--splits", help="a folder of train, val and test class lists")
    parser.add_argument("--label-column", metavar="NAME", help="the header of a table's labels")
    parser.add_argument("--workdir", type=user_path, help="default: runs/<config>[-<variant>]")
    parser.add_argument(
        "--reuse",
        type=user_path,
        action="append",
        default=[],
        metavar="WORKDIR",
        help="copy the stages that this workdir has finished with the same settings",
    )
    parser.set_defaults(overrides=[])


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds this command's flags."""
    add_experiment_arguments(parser)
    parser.add_argument("--test-data", help="for a cross-domain config: the data to test on")
    parser.add_argument(
        "--profile", type=user_path, metavar="DIR", help="write a trace of five steps of each stage"
    )
    add_pod_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    """Runs or resumes the experiment, and prints its results."""
    from protodiff_jax.configuration import parse_overrides

    overrides = parse_overrides(arguments.overrides)

    from protodiff_jax.evaluation.results import format_table
    from protodiff_jax.experiments.experiment import train

    with joined(arguments):
        rows = train(
            arguments.config,
            data=arguments.data,
            splits=arguments.splits,
            workdir=arguments.workdir,
            reuse=arguments.reuse,
            test_data=arguments.test_data,
            label_column=arguments.label_column,
            profile=arguments.profile,
            overrides=overrides,
        )
        print(format_table(rows), flush=True)
