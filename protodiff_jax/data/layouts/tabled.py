"""Images with a table of their labels, or with one for each split."""

import os
from pathlib import Path

from protodiff_jax.data.examples import UNSPLIT, Example, Parts
from protodiff_jax.data.folders import files_at
from protodiff_jax.data.label_tables import find_image, read_entries
from protodiff_jax.data.split_names import by_split
from protodiff_jax.data.tables import LABEL_HEADERS, PATH_HEADERS, SUFFIXES, read_table
from protodiff_jax.errors import UserError


def read_one(path: Path) -> Parts | None:
    """Reads a table, or the one such table in a folder."""
    if path.is_file():
        return _examples({UNSPLIT: path}, path.parent) if path.suffix.lower() in SUFFIXES else None
    files = [file for file in files_at(path) if file.suffix.lower() in (".csv", ".tsv")]
    files = [file for file in files if read_table(file, PATH_HEADERS, LABEL_HEADERS)]
    if len(files) > 1:
        raise UserError(f"{path} has several tables. Name one, as in --data={files[0]}.")
    return _examples({UNSPLIT: files[0]}, path) if files else None


def read_splits(path: Path) -> Parts | None:
    """`train.csv` and the others are beside the images' folder, or in `split/` or `splits/`."""
    places = [place for place in (path, path / "split", path / "splits") if place.is_dir()]
    found = (by_split(files_at(place), r"{split}\.[ct]sv") for place in places)
    files = next((files for files in found if len(files) > 1), {})
    for split, file in files.items():
        if table := read_table(file, PATH_HEADERS, LABEL_HEADERS):
            name, label = table.values(table.rows[0])
            folders = (path / place / label for place in ("", "data", "images", split))
            if any(map(Path.is_dir, folders)) and not find_image(file, path, name, label):
                return None  # Class folders that name their files otherwise; these list classes.
            return _examples(files, path)
    return None


def _examples(files: dict[str, Path], folder: Path) -> Parts:
    parts: Parts = {}
    for split, file in files.items():
        for entry in sorted(read_entries(file, [folder]), key=lambda x: x.file.split(os.sep)):
            example = Example(entry.label, entry.file, entry.file)
            parts.setdefault(entry.split or split, []).append(example)
    return parts
