"""The data sets that configs name: where people get them, and where we look for them."""

import os
import re
from pathlib import Path

from protodiff_jax.data.dataset import Dataset

_MINI = (
    "miniImageNet is part of ImageNet, for non-commercial research. Get Ravi and Larochelle's "
    "images and CSV files through github.com/yaoyao-liu/mini-imagenet-tools, or the Parquet files "
    "of huggingface.co/datasets/timm/mini-imagenet with those CSV files as --splits."
)
_ISIC = "Get the task 3 training images and ground truth of 2018 from challenge.isic-archive.com."
SOURCES = {
    "mini_imagenet": _MINI,
    "mini_imagenet_s": _MINI,
    "tiered_imagenet": "Get tieredImageNet from github.com/renmengye/few-shot-ssl-public, or give "
    "ILSVRC-2012 (image-net.org) with that repository's class lists as --splits.",
    "imagenet_800": "Get ILSVRC-2012 from image-net.org, and the class lists for --splits from "
    "github.com/yinboc/few-shot-meta-baseline.",
    "cifar_fs": "Get CIFAR-FS from github.com/bertinetto/r2d2 or github.com/kjunelee/MetaOptNet.",
    "omniglot": "Get images_background.zip and images_evaluation.zip from "
    "github.com/brendenlake/omniglot, and unpack both into one folder.",
    "crop_disease": "Get CropDisease from kaggle.com/datasets/saroz014/plant-disease.",
    "eurosat": "Get EuroSAT's RGB images from github.com/phelber/EuroSAT.",
    "isic": _ISIC,
    "isic_few_task": _ISIC,
    "chestx": "Get ChestX-ray14's images and Data_Entry_2017.csv from "
    "nihcc.app.box.com/v/ChestXray-NIHCC.",
    "dermnet_s": "Get DermNet as one folder for each disease; see github.com/huaxiuyao/MLTI.",
    "tabula_muris": "Get tabula-muris-comet.h5ad through github.com/snap-stanford/comet.",
}
# Few-task settings are splits of another data set, whose folder serves them too.
_PARENTS = {"mini_imagenet_s": "mini_imagenet", "isic_few_task": "isic", "dermnet_s": "dermnet"}


def default_path(name: str) -> str:
    """Where a config's data is without `--data`: `$PROTODIFF_DATA/<name>`, else `data/<name>`."""
    if name.partition(":")[0] == "glyphs":
        return name
    root = Path(os.environ.get("PROTODIFF_DATA") or "data")
    parent = root / _PARENTS.get(name, name)
    return str(parent if parent.exists() and not (root / name).exists() else root / name)


def missing_message(path: Path, name: str, flag: str) -> str:
    """What to tell someone whose data is not at `path`."""
    pointer = f"Point at your copy with {flag}=PATH"
    if name not in SOURCES:
        return f"There is no data at {path}. {pointer}."
    return (
        f"There is no data at {path}. {SOURCES[name]} "
        f"{pointer}, or put it at $PROTODIFF_DATA/{name}."
    )


def name_from_path(path: Path) -> str:
    """A data set's name, from its file or folder.

    >>> name_from_path(Path("downloads/miniImageNet.tar.gz")), name_from_path(Path("My Birds"))
    ('mini_imagenet', 'my_birds')
    """
    stem = Path(os.path.abspath(path)).name
    if not path.is_dir():
        stem = re.sub(r"(\.tar)?\.[A-Za-z][A-Za-z0-9]{1,6}$", "", stem)
    name = re.sub(r"\W+", "_", stem.lower()).strip("_") or "data"
    return {known.replace("_", ""): known for known in SOURCES}.get(name.replace("_", ""), name)


def from_imagenet(dataset: Dataset) -> bool:
    """Whether the images are ImageNet's, going by the data's name or its WordNet class names."""
    classes = (name for split in dataset.splits.values() for name in split.classes)
    named = re.search("imagenet|ilsvrc", f"{dataset.name} {dataset.layout}", re.IGNORECASE)
    return bool(named) or all(re.fullmatch(r"n\d{8}", name) for name in classes)
