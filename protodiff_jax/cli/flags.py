"""The flags that several commands share: paths, outputs and the encoder."""

import argparse
import os
from pathlib import Path
from typing import TYPE_CHECKING

from protodiff_jax.errors import UserError
from protodiff_jax.files import check_writable

if TYPE_CHECKING:
    from protodiff_jax.hub.embedder import Embedder


def user_path(text: str) -> Path:
    """The `type` of such a flag. Shells leave the `~` of `--flag=~/name` alone."""
    if not text:
        raise argparse.ArgumentTypeError("the path is empty")
    return Path(os.path.expanduser(text))


def check_output(out: Path | None, *inputs: str | Path | None) -> None:
    """Refuses, before any work, an output that cannot be written or would destroy an input."""
    from protodiff_jax.data.folders import IMAGE_SUFFIXES

    if out is None:
        return
    check_writable(out)
    if out.name.lower().endswith(IMAGE_SUFFIXES):
        raise UserError(f"{out} is an image's name, and could overwrite one. Give another.")
    if any(each and out.resolve() == user_path(str(each)).resolve() for each in inputs):
        raise UserError(f"Writing {out} could overwrite the data. Give the name of a new file.")


def check_outputs(
    arguments: argparse.Namespace, flags: tuple[str, ...], *inputs: str | Path | None
) -> None:
    """`check_output` for each of these flags. They must name different files, and no features."""
    taken: dict[Path, str] = {}
    for flag in flags:
        if path := getattr(arguments, flag):
            check_output(path, *inputs)
            if path.suffix.lower() == ".npz":
                raise UserError(f"--{flag}={path} could overwrite features. Give another ending.")
            if (other := taken.setdefault(Path(os.path.realpath(path)), flag)) != flag:
                raise UserError(f"--{other} and --{flag} name the same file. Give each its own.")


def add_encoder_flags(parser: argparse.ArgumentParser, required: bool) -> None:
    """Adds `--workdir` and `--encoder`, of which at most one may be given."""
    group = parser.add_mutually_exclusive_group(required=required)
    group.add_argument("--workdir", type=user_path, metavar="DIR", help="a finished training run")
    group.add_argument(
        "--encoder",
        metavar="NAME",
        help="`best`, or a pretrained DINOv2, SigLIP, ViT or ResNet, as a Hugging Face name or a "
        "folder; it may end in @PIXELS, :layers or :bfloat16, and + joins several"
        + ("" if required else " (default: facebook/dinov2-small:layers)"),
    )


def load_embedder(arguments: argparse.Namespace) -> "Embedder":
    """The encoder of the workdir's headline method, or else a pretrained one."""
    from protodiff_jax.hub.names import DEFAULT_ENCODER
    from protodiff_jax.labelling.labeller import open_embedder

    is_default = arguments.encoder is None and arguments.workdir is None
    embedder = open_embedder(
        DEFAULT_ENCODER if is_default else arguments.encoder, arguments.workdir
    )
    assert embedder is not None
    return embedder
