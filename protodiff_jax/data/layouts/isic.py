"""ISIC 2018: `ISIC2018_Task3_Training_Input/` and a table with one column for each class."""

import contextlib
import os
from pathlib import Path

from protodiff_jax.data.examples import UNSPLIT, Example, Parts
from protodiff_jax.data.folders import files_at, subfolders, walk_images
from protodiff_jax.data.tables import Row, Table, check_found, plain, read_table
from protodiff_jax.errors import UserError


def read(path: Path) -> Parts | None:
    """The table may be in a folder of its own, as it unpacks. Its names have no extension."""
    inner = subfolders(path) if path.is_dir() else []
    places = [path, *(folder for folder in inner if "groundtruth" in plain(folder.name))]
    files = [file for place in places for file in files_at(place)]
    tables = [file for file in files if plain(file.name).endswith("groundtruthcsv")]
    if not tables:
        return None
    file = min(tables, key=lambda each: "training" not in each.name.lower())
    table = read_table(file, ["image"])
    if table is None:
        raise UserError(f"{file} needs a header with `image` and one column for each class.")
    folder = path if path.is_dir() else path.parent
    images = {os.path.splitext(os.path.basename(image))[0]: image for image in walk_images(folder)}
    named = [(row.line, table.values(row)[0]) for row in table.rows]
    labels = [_label(table, row) for row in table.rows]
    check_found(table, [(line, name) for line, name in named if name not in images], folder)
    label_of = {images[name]: label for (_, name), label in zip(named, labels, strict=True)}
    return {UNSPLIT: [Example(label_of[image], image, image) for image in sorted(label_of)]}


def _label(table: Table, row: Row) -> str:
    classes = [header.upper() for header in table.headers if plain(header) not in ("image", "")]
    with contextlib.suppress(ValueError):
        marks = [float(row.cells.get(plain(name), "").replace(",", ".")) for name in classes]
        if set(marks) <= {0, 1} and sum(marks) == 1:
            return classes[marks.index(1)]
    raise UserError(f"Line {row.line} of {table.path} needs 1 for one class and 0 for the rest.")
