"""Pickles of each class's features, as PT-MAP and EasyFSL write, or images, as MLTI does."""

from pathlib import Path
from typing import Any

import numpy as np

from protodiff_jax.data.arrays import as_text, image_array, stored_examples, vector_array
from protodiff_jax.data.downloads import reading
from protodiff_jax.data.examples import UNSPLIT, Example, Parts
from protodiff_jax.data.folders import files_at
from protodiff_jax.data.pickles import load_pickle
from protodiff_jax.data.split_names import by_split
from protodiff_jax.errors import UserError


def read(path: Path) -> Parts | None:
    """One file, or a file for each split."""
    found = [file for file in files_at(path) if file.suffix.lower() in (".pkl", ".plk", ".pickle")]
    files = by_split(found, r"(.*[-_])?{split}([-_]features)?\.\w+")
    if not files and len(found) == 1:
        files = {UNSPLIT: found[0]}
    return {split: examples_in(load_pickle(file), file) for split, file in files.items()} or None


def examples_in(record: Any, path: Path) -> list[Example]:
    """The examples in a dictionary from each class to its own, or in an array of classes."""
    if isinstance(record, np.ndarray) and record.ndim == 5:
        record = dict(enumerate(record))
    if not isinstance(record, dict) or not record:
        raise UserError(
            f"{path} should hold a dictionary from each class to its vectors or images."
        )
    labels: list[str] = []
    rows: list[np.ndarray] = []
    with reading(path, "a dictionary from each class to its vectors or images"):
        for label, own in record.items():
            labels += [as_text(label)] * len(own)
            rows += map(_row, own)
        if len({row.shape for row in rows}) > 1:
            raise UserError(f"The examples in {path} differ in length. Make them in one way.")
        if rows[0].ndim == 3 and rows[0].shape[2] == 3 and min(rows[0].shape) > 1:
            return stored_examples(path, labels, image_array(rows, path))
        return stored_examples(path, labels, vector_array(np.stack(rows), path, "features"))


def _row(values: Any) -> np.ndarray:
    # NumPy would expand nested lists, and a short pickle can nest billions of items.
    return np.asarray(values) if isinstance(values, np.ndarray) else np.fromiter(values, float)
