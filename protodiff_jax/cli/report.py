"""`protodiff report`."""

import argparse
from pathlib import Path

from protodiff_jax.cli.flags import claim_outputs
from protodiff_jax.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--workdir", type=Path, required=True, help="of `train` or of `sweep`")
    parser.add_argument("--data", help="for the pictures; default: where the run found its data")
    parser.add_argument("--splits", help="a folder of train, val and test class lists")
    parser.add_argument(
        "--compare",
        type=Path,
        action="append",
        default=[],
        metavar="WORKDIR",
        help="draw this run's curves and Grad-CAM beside the first one's",
    )
    parser.add_argument("--seed", type=int, default=0, help="picks the task that is drawn")
    parser.add_argument("--out", type=Path, metavar="FILE.html", help="default: in the workdir")


def run(arguments: argparse.Namespace) -> None:
    if not 0 <= arguments.seed < 2**31:
        raise UserError(f"--seed is {arguments.seed}. Make it from 0 to {2**31 - 1}.")
    claim_outputs(arguments, ("out",), arguments.data)

    from protodiff_jax.reporting.report import write_report
    from protodiff_jax.reporting.report_pictures import TaskPictures
    from protodiff_jax.runtime.compilation import quick_compilation

    pictures = TaskPictures(arguments.data, arguments.splits, arguments.seed)
    with quick_compilation():  # Every function runs once, on one task.
        print(write_report(arguments.workdir, pictures, arguments.compare, arguments.out))
