"""ILSVRC-2012: `train/<wnid>/` and `val/<wnid>/`, which class lists must split."""

import re
from pathlib import Path

from protodiff_jax.data.examples import HELD_OUT, UNSPLIT, Parts
from protodiff_jax.data.folders import subfolders
from protodiff_jax.data.layouts.class_folders import read_classes
from protodiff_jax.data.layouts.split_folders import split_folders


def read(path: Path) -> Parts | None:
    """Told from few-shot split folders by a `val` whose classes are all in `train` too."""
    folders = split_folders(path)
    if set(folders) != {"train", "val"}:
        return None
    train, val = ({child.name for child in subfolders(folder)} for folder in folders.values())
    if not (val <= train and all(re.fullmatch(r"n\d{8}", name) for name in train)):
        return None
    return {UNSPLIT: read_classes(folders["train"]), HELD_OUT: read_classes(folders["val"])}
