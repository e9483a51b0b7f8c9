"""`protodiff sweep`."""

import argparse
from collections.abc import Container
from pathlib import Path

from protodiff_jax.ablation import METHODS_TABLE
from protodiff_jax.buckets import as_path
from protodiff_jax.cli.train import add_experiment_arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_experiment_arguments(parser)
    parser.add_argument(
        "--shots",
        type=_numbers,
        default=(),
        metavar="K,...",
        help="default: 1,5, or a plain config's own",
    )
    parser.add_argument(
        "--seeds",
        type=_numbers,
        default=(),
        metavar="SEED,...",
        help="default: 0,1,2, or 0 for an ablation with :cpu or :smoke",
    )
    parser.add_argument(
        "--split", choices=("test", "val"), default="test", help="use val to choose settings"
    )


def _numbers(text: str) -> list[int]:
    try:
        return [int(word) for word in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"give whole numbers, as in 1,5, not {text!r}") from None


def run(arguments: argparse.Namespace) -> None:
    from protodiff_jax.experiments.sweep_files import load_sweep

    sweep = load_sweep(arguments.config, arguments.overrides, arguments.shots, arguments.seeds)

    from protodiff_jax.experiments.sweep import run_sweep
    from protodiff_jax.models.datasets import Source
    from protodiff_jax.reporting.ablations import free_name, markdown, write_ablation
    from protodiff_jax.runtime.compilation import quick_compilation

    workdir = as_path(arguments.workdir or Path("runs") / _default_name(arguments.config, sweep))
    source = Source(arguments.data, arguments.splits, label_column=arguments.label_column)
    quick = all(ablation.config.quick_compile for ablation in sweep.values())
    with quick_compilation(quick):
        for name, result in run_sweep(sweep, workdir, source, arguments.split, arguments.reuse):
            write_ablation(workdir, free_name(workdir, name, result), result)
            print(markdown(result), flush=True)


def _default_name(spec: str, ablations: Container[str]) -> str:
    """Ablations with the same variants share a workdir, and so their runs."""
    location, _, words = Path(spec).name.partition(":")
    variants = [
        word for word in words.split(",") if word not in ablations and word not in ("", "all")
    ]
    if METHODS_TABLE in ablations:  # The plain name is that of the config's single run.
        variants.append("seeds")
    return "-".join([Path(location).stem, *variants])
