"""`mini-imagenet-cache-<split>.pkl`, with `image_data` and `class_dict`."""

import operator
from pathlib import Path

from protodiff_jax.data.arrays import as_text, image_array
from protodiff_jax.data.downloads import reading
from protodiff_jax.data.examples import Example, Parts
from protodiff_jax.data.folders import files_at
from protodiff_jax.data.pickles import field, load_pickle
from protodiff_jax.data.split_names import by_split
from protodiff_jax.errors import UserError


def read(path: Path) -> Parts | None:
    """`class_dict` maps each class's name to its rows of `image_data`."""
    files = by_split(files_at(path), r".*cache[-_]{split}\.pkl")
    return {split: _read_file(file) for split, file in files.items()} or None


def _read_file(path: Path) -> list[Example]:
    record = load_pickle(path)
    labels: dict[int, str] = {}
    with reading(path, "a pickle of image_data and class_dict"):
        images = image_array(field(record, path, "image_data"), path)
        for label, rows in field(record, path, "class_dict").items():
            for row in map(operator.index, rows):
                if row in labels or not 0 <= row < len(images):
                    raise UserError(
                        f"class_dict in {path} names image {row} twice, or is past the "
                        f"{len(images)} images. Download the file again."
                    )
                labels[row] = as_text(label)
    return [
        Example(labels[row], f"{path}[{row}]", str(path), images[row]) for row in sorted(labels)
    ]
