"""Pickles of `data` and `labels`: `miniImageNet_category_split_*.pickle`, `CIFAR_FS_*.pickle`."""

from pathlib import Path

from protodiff_jax.data.arrays import as_text, image_array, stored_examples, text_column
from protodiff_jax.data.downloads import reading
from protodiff_jax.data.examples import Example, Parts
from protodiff_jax.data.folders import files_at
from protodiff_jax.data.layouts.pickled_classes import examples_in
from protodiff_jax.data.pickles import field, load_pickle
from protodiff_jax.data.split_names import by_split

# `train_phase_val` and `train_phase_test` hold further images of the training classes.
_FILES = r"(?!.*_phase_(val|test))(.*[-_])?{split}\.pickle"


def read(path: Path) -> Parts | None:
    """Classes take their names from `catname2label` if the file has it, else their numbers."""
    files = by_split(files_at(path), _FILES)
    return {split: _read_file(file) for split, file in files.items()} or None


def _read_file(path: Path) -> list[Example]:
    record = load_pickle(path)
    if not isinstance(record, dict) or not {"data", b"data", "labels", b"labels"} & set(record):
        return examples_in(record, path)
    with reading(path, "a pickle of data and labels"):
        images = image_array(field(record, path, "data"), path)
        labels = text_column(field(record, path, "labels"), len(images), path, "labels")
        numbers = record.get("catname2label") or record.get(b"catname2label") or {}
        names = {as_text(number): as_text(name) for name, number in numbers.items()}
    return stored_examples(path, [names.get(label, label) for label in labels], images)
