"""`images/` with `train.csv`, `val.csv` and `test.csv` of `filename,label`."""

from pathlib import Path

from protodiff_jax.data.examples import Parts
from protodiff_jax.data.folders import files_at
from protodiff_jax.data.layouts.label_table import find_image, table_examples
from protodiff_jax.data.split_names import by_split
from protodiff_jax.data.tables import LABEL_HEADERS, PATH_HEADERS, read_table
from protodiff_jax.errors import UserError


def read(path: Path) -> Parts | None:
    """The tables are beside the images' folder, or in `split/` or `splits/`."""
    places = [place for place in (path, path / "split", path / "splits") if place.is_dir()]
    found = (by_split(files_at(place), r"{split}\.[ct]sv") for place in places)
    files = next((files for files in found if len(files) > 1), {})
    tables = {split: read_table(file, PATH_HEADERS, LABEL_HEADERS) for split, file in files.items()}
    if not any(tables.values()):
        return None
    parts: Parts = {}
    for split, table in tables.items():
        if table is None:
            raise UserError(f"{files[split]} needs a header line with filename and label.")
        name, label = table.values(table.rows[0])
        in_folders = any((path / place / label).is_dir() for place in ("", "data", "images", split))
        if in_folders and not find_image(table, path, name, label):
            return None  # Class folders that name their files otherwise; the tables list classes.
        for own, examples in table_examples(table, path, split).items():
            parts.setdefault(own, []).extend(examples)
    return parts
