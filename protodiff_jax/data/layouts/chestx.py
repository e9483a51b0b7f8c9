"""ChestX-ray14: `images/` and `Data_Entry_2017.csv`."""

import os
from pathlib import Path

from protodiff_jax.data.examples import UNSPLIT, Example, Parts
from protodiff_jax.data.folders import files_at, walk_images
from protodiff_jax.data.tables import check_found, plain, read_table
from protodiff_jax.errors import UserError

FINDINGS = (
    "Atelectasis",
    "Cardiomegaly",
    "Effusion",
    "Infiltration",
    "Mass",
    "Nodule",
    "Pneumothorax",
)


def read(path: Path) -> Parts | None:
    """Keeps the images whose only finding is one of `FINDINGS`, from any folder below the table."""
    files = (file for file in files_at(path) if file.suffix.lower() == ".csv")
    file = next((file for file in files if plain(file.name).startswith("dataentry2017")), None)
    if file is None:
        return None
    table = read_table(file, ["imageindex"], ["findinglabels"])
    if table is None:
        raise UserError(f"{file} needs a header with `Image Index` and `Finding Labels`.")
    rows = ((row.line, table.values(row)) for row in table.rows)
    named = ((line, name, label.title()) for line, (name, label) in rows)
    kept = [(line, name, label) for line, name, label in named if label in FINDINGS]
    images = {os.path.basename(image): image for image in walk_images(file.parent)}
    check_found(table, [(line, name) for line, name, _ in kept if name not in images], file.parent)
    labels = {name: label for _, name, label in kept}
    return {UNSPLIT: [Example(labels[name], images[name], images[name]) for name in sorted(labels)]}
