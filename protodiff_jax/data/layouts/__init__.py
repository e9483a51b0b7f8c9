"""One reader for each layout.

A reader takes a file or a folder. It returns None if that is not its layout, and otherwise the
examples of each split. The first reader in `LAYOUTS` that answers is used, so the order matters:
class folders, for one, win over a stray table or `.npz` beside them.
"""

from collections.abc import Callable
from pathlib import Path

from protodiff_jax.data.examples import Parts
from protodiff_jax.data.layouts import (
    cache_pickles,
    category_pickles,
    chestx,
    class_folders,
    crop_disease,
    features,
    imagenet,
    isic,
    listed_folders,
    omniglot,
    parquet,
    single_cell,
    split_folders,
    tabled,
    tfds,
    tiered_arrays,
    tiered_pngs,
)

LAYOUTS: dict[str, Callable[[Path], Parts | None]] = {
    "Omniglot": omniglot.read,
    "ImageNet": imagenet.read,
    "CropDisease": crop_disease.read,
    "split folders": split_folders.read,
    "ISIC": isic.read,
    "ChestX": chestx.read,
    "split tables": tabled.read_splits,
    "class folders with lists": listed_folders.read,
    "class folders": class_folders.read,
    "TensorFlow Datasets": tfds.read,
    "category pickles": category_pickles.read,
    "cache pickles": cache_pickles.read,
    "tieredImageNet arrays": tiered_arrays.read,
    "tieredImageNet PNG pickles": tiered_pngs.read,
    "Parquet": parquet.read,
    "single-cell": single_cell.read,
    "path,label table": tabled.read_one,
    "features": features.read,
    "one class folder": class_folders.read_one,
}
