"""Image files as anyone keeps them: in class folders or with a table, in splits or not."""

import logging
import os
from pathlib import Path

from protodiff_jax.data import label_tables, labelled
from protodiff_jax.data.examples import UNSPLIT, Example, Parts
from protodiff_jax.data.folders import files_at, has_images, subfolders
from protodiff_jax.data.locating import ImageFinder
from protodiff_jax.data.split_names import by_split, named_split
from protodiff_jax.data.tables import header_with, read_table
from protodiff_jax.errors import UserError, counted

logger = logging.getLogger(__name__)


def split_folders(path: Path, label_column: str | None = None) -> Parts | None:
    """`<split>/<class>/<image>`, or a table in each split's folder."""
    found = labelled.split_folders(path) if path.is_dir() else {}
    return read_parts(found, label_column) if found else None


def split_tables(path: Path, label_column: str | None = None) -> Parts | None:
    """`train.csv` and the others, beside the images' folder or in `split/` or `splits/`."""
    for place in filter(Path.is_dir, (path, path / "split", path / "splits")):
        files = by_split(files_at(place), r"{split}\.([ct]sv|xlsx|jsonl)")
        if len(files) > 1 and not any(_lists_classes(file, path) for file in files.values()):
            files = {split: file for split, file in files.items() if label_tables.has_labels(file)}
            return read_parts(files, label_column) if files else None
    return None


def _lists_classes(file: Path, path: Path) -> bool:
    """Whether a table's classes have folders, in which the files are named otherwise."""
    table = read_table(file, header_with("label"))
    if table is None or (column := table.find("label")) is None:
        return False
    cells = table.rows[0].cells
    folders = (path / place / cells[column] for place in ("", "data", "images", file.stem))
    return any(map(os.path.isdir, folders)) and not any(map(ImageFinder(file).knows, cells))


def class_folders(path: Path) -> Parts | None:
    """`<class>/<image>`, if two or more folders hold images."""
    if not path.is_dir() or label_tables.own_table(path) or not labelled.has_classes(path):
        return None
    return read_parts({UNSPLIT: path})


def table(path: Path, label_column: str | None = None) -> Parts | None:
    """A table, or the one table of a folder."""
    found = labelled.labelled_parts(path)
    if not all(map(label_tables.is_table, found.values())):
        return None
    return read_parts({split or UNSPLIT: file for split, file in found.items()}, label_column)


def one_class_folder(path: Path) -> Parts | None:
    """Just one folder holds images. If it has folders or a table it is a wrapper, not a class."""
    filled = [*filter(has_images, subfolders(path))] if path.is_dir() else []
    if len(filled) != 1 or subfolders(filled[0]) or label_tables.tables_in(filled[0]):
        return None
    return read_parts({UNSPLIT: path})


def read_parts(sources: dict[str, Path], label_column: str | None = None) -> Parts:
    """The examples of each split's folder or table. A table's own column of splits comes first."""
    parts: Parts = {}
    for split, source in sources.items():
        entries = labelled.read_part(source, label_column)
        if source.is_file():
            entries = sorted(_without_guesses(entries, source), key=lambda x: x.file.split(os.sep))
        has_splits = any(entry.split for entry in entries)
        for entry in entries:
            own = (
                named_split(entry.split, f"Line {entry.line} of {source}") if has_splits else split
            )
            parts.setdefault(own, []).append(Example(entry.label, entry.file, entry.file))
    return parts


def _without_guesses(entries: list[label_tables.Entry], file: Path) -> list[label_tables.Entry]:
    kept = [entry for entry in entries if not entry.is_guess]
    if entries and not kept:
        raise UserError(
            f"The labels in {file} are a program's guesses, and no accuracy can come from those. "
            "Check them, and then delete the confidence column, or name the column `label`."
        )
    if guesses := len(entries) - len(kept):
        logger.warning("Left out %s of %s.", counted(guesses, "guess"), file)
    return kept
