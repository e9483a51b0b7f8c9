"""`<split>/<class>/<image>`."""

from pathlib import Path

from protodiff_jax.data.examples import Parts
from protodiff_jax.data.folders import subfolders
from protodiff_jax.data.layouts.class_folders import read_classes
from protodiff_jax.data.split_names import by_split


def read(path: Path) -> Parts | None:
    """Needs two splits or more: a lone one is read as a wrapper around class folders."""
    folders = split_folders(path)
    if len(folders) < 2:
        return None
    return {split: read_classes(folder) for split, folder in folders.items()}


def split_folders(path: Path) -> dict[str, Path]:
    """The folder of each split. A `train` that holds no folders is a class, as in CIFAR-100."""
    named = by_split(subfolders(path) if path.is_dir() else [], r"(?:meta[-_]?)?{split}")
    return {split: folder for split, folder in named.items() if subfolders(folder)}
