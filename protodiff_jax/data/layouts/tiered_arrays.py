"""tieredImageNet as `<split>_images.npz`, whose channels are BGR, and `<split>_labels.pkl`."""

from pathlib import Path
from typing import Any

import numpy as np

from protodiff_jax.data.archives import unpack
from protodiff_jax.data.arrays import image_array, stored_examples, text_column
from protodiff_jax.data.downloads import reading
from protodiff_jax.data.examples import Example, Parts
from protodiff_jax.data.folders import files_at
from protodiff_jax.data.pickles import field, load_pickle
from protodiff_jax.data.split_names import by_split
from protodiff_jax.errors import UserError


def read(path: Path) -> Parts | None:
    """The array is unpacked into the cache and memory-mapped: the training one is 9 GB."""
    parts = {}
    for split, file in by_split(files_at(path), r"{split}_images\.npz").items():
        array = unpack([file]) / "images.npy"
        if not array.exists():
            raise UserError(f"{file} has no array `images`. Download it again.")
        with reading(file, "an .npz file of images"):
            images = image_array(np.load(array, mmap_mode="r"), file)
        parts[split] = labelled(file, split, images[..., ::-1])
    return parts or None


def labelled(images_file: Path, split: str, images: Any) -> list[Example]:
    """Images with the labels beside their file. Labels restart at 0, so names add the split."""
    path = by_split(files_at(images_file.parent), r"{split}_labels\.pkl").get(split)
    if path is None:
        raise UserError(f"{images_file} needs {split}_labels.pkl beside it. Download that too.")
    record = load_pickle(path)
    with reading(path, "a pickle of labels"):
        specific = field(record, path, "label_specific", "labels", "label")
        numbers = text_column(specific, len(images), path, "labels")
        examples = stored_examples(images_file, [f"{split}/{n:0>4}" for n in numbers], images)
        general = record.get("label_general", record.get(b"label_general"))
        if general is None:
            return examples
        groups = text_column(general, len(images), path, "label_general")
    return [each._replace(group=f"{g:0>4}") for each, g in zip(examples, groups, strict=True)]
