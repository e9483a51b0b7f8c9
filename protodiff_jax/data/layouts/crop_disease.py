"""CropDisease: `dataset/train/<plant>___<disease>/`."""

from pathlib import Path

from protodiff_jax.data.examples import UNSPLIT, Parts
from protodiff_jax.data.folders import subfolders
from protodiff_jax.data.layouts.class_folders import read_classes
from protodiff_jax.data.layouts.split_folders import split_folders


def read(path: Path) -> Parts | None:
    """The cross-domain benchmark tests on `train`, and ignores the other images of its classes."""
    folders = split_folders(path)
    classes = {split: {each.name for each in subfolders(at)} for split, at in folders.items()}
    train = classes.get("train", set())
    if not any("___" in name for name in train) or any(
        not each <= train for each in classes.values()
    ):
        return None
    return {UNSPLIT: read_classes(folders["train"])}
