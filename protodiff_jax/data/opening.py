"""Opening a data set, whatever its layout."""

from pathlib import Path

from protodiff_jax.data.catalogue import missing_message, name_from_path
from protodiff_jax.data.class_lists import read_class_lists
from protodiff_jax.data.dataset import Dataset
from protodiff_jax.data.examples import UNSPLIT, Parts, make_split
from protodiff_jax.data.folders import subfolders
from protodiff_jax.data.layouts import LAYOUTS
from protodiff_jax.errors import UserError


def open_dataset(path: str, splits: str | None = None, *, name: str | None = None) -> Dataset:
    """Finds the layout of the data at `path` and lists its examples. No image is decoded."""
    root = Path(path).expanduser()
    name = name or name_from_path(root)
    if not root.exists():
        raise UserError(missing_message(root, name))
    layout, parts = _recognise(root)
    if splits:
        pool = [example for part in parts.values() for example in part]
        lists = {split: set(names) for split, names in read_class_lists(Path(splits)).items()}
        parts = {split: [e for e in pool if e.label in names] for split, names in lists.items()}
    if UNSPLIT in parts:
        parts = {"test": parts[UNSPLIT]}
    owner: dict[str, str] = {}
    for split, part in parts.items():
        for label in {example.label for example in part}:
            if owner.setdefault(label, split) != split:
                raise UserError(f"The class {label!r} is in both {owner[label]} and {split}.")
    return Dataset(name, layout, {split: make_split(split, part) for split, part in parts.items()})


def _recognise(path: Path) -> tuple[str, Parts]:
    for layout, read in LAYOUTS.items():
        if parts := read(path):
            return layout, parts
    if path.is_dir() and len(inner := subfolders(path)) == 1:
        return _recognise(inner[0])
    raise UserError(f"{path} is in no known layout.")
