"""The flags that several commands share: paths, outputs and the encoder."""

import argparse
import os
from pathlib import Path
from typing import TYPE_CHECKING

from protodiff_jax.errors import UserError
from protodiff_jax.files import claim

if TYPE_CHECKING:
    from protodiff_jax.hub.embedder import Embedder


def user_path(text: str) -> Path:
    """The `type` of such a flag. Shells leave the `~` of `--flag=~/name` alone."""
    if not text:
        raise argparse.ArgumentTypeError("the path is empty")
    return Path(os.path.expanduser(text))


def add_reader_flags(parser: argparse.ArgumentParser) -> None:
    """Adds the flags that say how labelled images are read."""
    add = parser.add_argument
    add("--nested", action="store_true", help="the innermost folders are the classes")
    add("--label-column", metavar="NAME", help="a table's column of labels, if two could be it")


def add_overwrite_flag(parser: argparse.ArgumentParser) -> None:
    """Adds the flag that `claim_outputs` reads."""
    meaning = "let an output replace a file that is not protodiff's own earlier output, unchanged"
    parser.add_argument("--overwrite", action="store_true", help=meaning)


def claim_outputs(
    arguments: argparse.Namespace, flags: tuple[str, ...], *inputs: str | Path | None
) -> None:
    """Refuses, before any work, a file among these flags that must not or cannot be written."""
    check_apart(arguments, flags, *inputs)
    for flag in flags:
        if path := getattr(arguments, flag):
            if path.suffix.lower() == ".npz":
                raise UserError(f"{path} is a name for features. Give another ending.")
            claim(path, arguments.overwrite)


def check_apart(
    arguments: argparse.Namespace, flags: tuple[str, ...], *inputs: str | Path | None
) -> None:
    """These flags must name different files, and none of the `inputs`, even with --overwrite."""
    read = {os.path.realpath(os.path.expanduser(each)) for each in inputs if each}
    written: dict[str, str] = {}
    for flag in flags:
        path = getattr(arguments, flag)
        if path is None:
            continue
        real, name = os.path.realpath(path), "--" + flag.replace("_", "-")
        if real in read:
            raise UserError(
                f"Writing {path} could overwrite the data. Give the name of a new file."
            )
        if real in written:
            raise UserError(f"{written[real]} and {name} name the same file. Give each its own.")
        written[real] = name


def add_encoder_flags(
    parser: argparse.ArgumentParser, required: bool, default: str = "facebook/dinov2-small:readouts"
) -> None:
    """Adds `--workdir` and `--encoder`, of which at most one may be given."""
    group = parser.add_mutually_exclusive_group(required=required)
    parser.set_defaults(default_encoder=default)
    group.add_argument("--workdir", type=user_path, metavar="DIR", help="a finished training run")
    group.add_argument(
        "--encoder",
        metavar="NAME",
        help="`best`, or a pretrained DINOv2, SigLIP, ViT or ResNet, as a Hugging Face name or a "
        "folder; it may end in @PIXELS, :readouts, :layers or :bfloat16, and + joins several"
        + ("" if required else f" (default: {default})"),
    )


def load_embedder(arguments: argparse.Namespace) -> "Embedder":
    """The encoder of the workdir's headline method, or else a pretrained one."""
    from protodiff_jax.labelling.labeller import open_embedder

    is_default = arguments.encoder is None and arguments.workdir is None
    embedder = open_embedder(
        arguments.default_encoder if is_default else arguments.encoder, arguments.workdir
    )
    assert embedder is not None
    return embedder
