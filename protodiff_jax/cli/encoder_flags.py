"""The choice between `--workdir` and `--encoder`, which several commands share."""

import argparse
from typing import TYPE_CHECKING

from protodiff_jax.cli.paths import user_path

if TYPE_CHECKING:
    from protodiff_jax.hub.embedder import Embedder


def add_arguments(parser: argparse.ArgumentParser, required: bool) -> None:
    """Adds the two flags, of which at most one may be given."""
    group = parser.add_mutually_exclusive_group(required=required)
    group.add_argument("--workdir", type=user_path, metavar="DIR", help="a finished training run")
    group.add_argument(
        "--encoder",
        metavar="NAME",
        help="a pretrained DINOv2, ViT or ResNet, as a Hugging Face name or a folder; it may end "
        "in @PIXELS, and in :layers to join several layers"
        + ("" if required else " (default: facebook/dinov2-small:layers)"),
    )


def load_embedder(arguments: argparse.Namespace) -> "Embedder":
    """The encoder of the workdir's headline method, or else a pretrained one."""
    if arguments.workdir is not None:
        from protodiff_jax import training

        return training.load_model(arguments.workdir).embedder()
    from protodiff_jax import hub

    name = hub.DEFAULT_ENCODER if arguments.encoder is None else arguments.encoder
    return hub.load_pretrained(name)
