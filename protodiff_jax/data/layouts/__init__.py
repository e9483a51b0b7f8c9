"""One reader for each layout.

A reader takes a file or a folder. It returns None if that is not its layout, and otherwise the
examples of each split. The first reader in `LAYOUTS` that answers is used, so the order matters:
class folders, for one, win over a stray table or `.npz` beside them. A reader that has a parameter
`label_column` is given the value of `--label-column`.
"""

from collections.abc import Callable

from protodiff_jax.data.examples import Parts
from protodiff_jax.data.layouts import (
    benchmarks,
    cache_pickles,
    category_pickles,
    features,
    images,
    listed_folders,
    omniglot,
    parquet,
    pickled_classes,
    single_cell,
    tfds,
    tiered_arrays,
    tiered_pngs,
)

LAYOUTS: dict[str, Callable[..., Parts | None]] = {
    "Omniglot": omniglot.read,
    "ImageNet": benchmarks.imagenet,
    "CropDisease": benchmarks.crop_disease,
    "split folders": images.split_folders,
    "ISIC": benchmarks.isic,
    "ChestX": benchmarks.chestx,
    "split tables": images.split_tables,
    "class folders with lists": listed_folders.read,
    "class folders": images.class_folders,
    "TensorFlow Datasets": tfds.read,
    "category pickles": category_pickles.read,
    "cache pickles": cache_pickles.read,
    "tieredImageNet arrays": tiered_arrays.read,
    "tieredImageNet PNG pickles": tiered_pngs.read,
    "Parquet": parquet.read,
    "single-cell": single_cell.read,
    "path,label table": images.table,
    "features": features.read,
    "pickled classes": pickled_classes.read,
    "one class folder": images.one_class_folder,
}
