"""Benchmarks whose image files come in an arrangement of their own."""

import re
from pathlib import Path

from protodiff_jax.data.examples import HELD_OUT, UNSPLIT, Example, Parts
from protodiff_jax.data.folders import files_at, subfolders
from protodiff_jax.data.layouts.images import read_parts
from protodiff_jax.data.locating import ImageFinder, Named
from protodiff_jax.data.split_names import FOLDER, by_split
from protodiff_jax.data.tables import header_with, read_table
from protodiff_jax.data.text import plain
from protodiff_jax.errors import UserError

FINDINGS = (
    *("Atelectasis", "Cardiomegaly", "Effusion", "Infiltration"),
    *("Mass", "Nodule", "Pneumothorax"),
)


def imagenet(path: Path) -> Parts | None:
    """ILSVRC-2012: `train/<wnid>/`, and `val/` with those classes or, as it ships, with none."""
    folders, classes = _splits(path)
    train = classes.get("train", set())
    if not train or "val" not in folders or classes.get("test") or not classes["val"] <= train:
        return None
    if not all(re.fullmatch(r"n\d{8}", name) for name in train):
        return None
    held_out = read_parts({HELD_OUT: folders["val"]}) if classes["val"] else {HELD_OUT: []}
    return read_parts({UNSPLIT: folders["train"]}) | held_out


def crop_disease(path: Path) -> Parts | None:
    """`train/<plant>___<disease>/`. The benchmark ignores the other images of those classes."""
    folders, classes = _splits(path)
    train = classes.get("train", set())
    if any("___" in name for name in train) and all(each <= train for each in classes.values()):
        return read_parts({UNSPLIT: folders["train"]})
    return None


def _splits(path: Path) -> tuple[dict[str, Path], dict[str, set[str]]]:
    """Each split's folder, and the names of the folders in it."""
    folders = by_split(subfolders(path), FOLDER) if path.is_dir() else {}
    return folders, {split: {x.name for x in subfolders(at)} for split, at in folders.items()}


def isic(path: Path) -> Parts | None:
    """ISIC 2018: the images, and a table of ground truth, which may be in a folder of its own."""
    inner = subfolders(path) if path.is_dir() else []
    places = [path, *(folder for folder in inner if "groundtruth" in plain(folder.name))]
    files = [file for place in places for file in files_at(place)]
    tables = [file for file in files if re.fullmatch("isic.*groundtruthcsv", plain(file.name))]
    if not tables:
        return None
    return read_parts({UNSPLIT: min(tables, key=lambda file: "training" not in file.name.lower())})


def chestx(path: Path) -> Parts | None:
    """ChestX-ray14: the images in `Data_Entry_2017.csv` whose only finding is one of `FINDINGS`."""
    files = [
        file for file in files_at(path) if re.fullmatch("dataentry2017.*csv", plain(file.name))
    ]
    if not files:
        return None
    table = read_table(files[0], header_with("imageindex"))
    names = findings = None
    if table:
        names, findings = table.find("Image Index"), table.find("Finding Labels")
    if table is None or names is None or findings is None:
        raise UserError(f"{files[0]} needs a header with `Image Index` and `Finding Labels`.")
    rows = {
        cells[names]: Named(line, cells[names], cells[findings].title())
        for line, cells in table.rows
    }
    kept = [rows[name] for name in sorted(rows) if rows[name].label in FINDINGS]
    images = ImageFinder(files[0]).locate(kept)
    return {UNSPLIT: [Example(row.label, x, x) for row, x in zip(kept, images, strict=True)]}
