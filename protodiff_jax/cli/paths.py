"""Flags that name files and folders."""

import argparse
import os
from pathlib import Path

from protodiff_jax.errors import UserError


def user_path(text: str) -> Path:
    """The `type` of such a flag. Shells leave the `~` of `--flag=~/name` alone."""
    if not text:
        raise argparse.ArgumentTypeError("the path is empty")
    return Path(os.path.expanduser(text))


def check_output(out: Path | None, data: str | None = None) -> None:
    """Refuses, before any work, to write over a folder, an image or the `data` being read."""
    from protodiff_jax.data.folders import IMAGE_SUFFIXES

    if out is None:
        return
    if out.is_dir():
        raise UserError(f"{out} is a folder. Give the name of a file to write.")
    if out.name.lower().endswith(IMAGE_SUFFIXES):
        raise UserError(f"{out} is an image's name, and could overwrite one. Give another.")
    if data and out.resolve() == user_path(data).resolve():
        raise UserError(f"--out={out} could overwrite the data. Give the name of a new file.")
