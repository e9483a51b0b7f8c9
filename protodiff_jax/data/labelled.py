"""A user's own images and labels, from class folders or from a table."""

import contextlib
import logging
from collections.abc import Container, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from protodiff_jax.data import tables
from protodiff_jax.data.folders import entries, is_image, list_classes, list_images, order_classes
from protodiff_jax.data.label_tables import read_entries
from protodiff_jax.data.layouts.class_folders import note_merging
from protodiff_jax.errors import UserError, counted
from protodiff_jax.files import printable

logger = logging.getLogger(__name__)


class Labelled(NamedTuple):
    """Each image's label, and the images whose labels are a program's guesses."""

    labels: dict[Path, str]
    guesses: frozenset[Path]


def read_labelled(
    path: Path,
    nested: bool = False,
    known: Iterable[str] = (),
    near: Sequence[Path] = (),
    present: Container[str] = (),
    label_column: str | None = None,
    all_splits: bool = False,
) -> Labelled:
    """Each image's label, in order of class and then of name.

    Args:
      path: a folder of class folders, or a table in which a row with no label is passed over.
      nested: every folder that holds images is a class, named by its path below `path`.
      known: names of classes. A label that looks the same as one of them is spelt like it.
      near: further folders in which to look for a table's images.
      present: names that a table may give although they are no files, such as those of vectors.
    """
    if is_table(path):
        given = {Path(entry.file): entry.label for entry in read_entries(path, near, present)}
    else:
        given = _from_folders(path, nested)
    spelling = tables.one_spelling(map(printable, given.values()), known)
    labels = {file: spelling[printable(label)] for file, label in given.items()}
    place = {label: index for index, label in enumerate(order_classes(labels.values()))}
    ordered = sorted(labels.items(), key=lambda item: (place[item[1]], item[0].parts))
    return Labelled(dict(ordered), frozenset())


def read_images(path: Path) -> list[Path]:
    """One image, those below a folder, or those that a table names, in its order."""
    if is_table(path):
        return [Path(entry.file) for entry in read_entries(path, labelled=False)]
    if not (images := list_images(path)):
        raise UserError(f"{path} holds no images. Give a folder that does.")
    return images


def read_class_names(path: Path, known: Iterable[str] = ()) -> list[str]:
    """The distinct names in a text file that has one on each line."""
    if not path.is_file():
        raise UserError(f"{path} is not a file. Give a text file with a class's name on each line.")
    lines = [line for line in map(tables.composed, tables.read_text(path).splitlines()) if line]
    return order_classes(tables.one_spelling(lines, known).values())


def holds_labels(path: Path) -> bool:
    """Whether a file is a table in which some image has a label."""
    with contextlib.suppress(UserError):
        if is_table(path):
            table = tables.read_table(path, tables.PATH_HEADERS, tables.LABEL_HEADERS)
            return table is not None and any(row.cells.get(table.keys[1]) for row in table.rows)
    return False


def is_table(path: Path) -> bool:
    """Whether a path is to be read as a table."""
    return path.suffix.lower() in tables.SUFFIXES and path.is_file()


def _from_folders(folder: Path, nested: bool) -> dict[Path, str]:
    if folder.is_file():
        raise UserError(f"{folder} is not a folder. Give class folders, or a table in CSV.")
    classes = list_classes(folder)
    if not classes:
        raise UserError(
            f"{folder} holds no class folders. Give a folder with one folder for each class, such "
            f"as {folder / 'cat'} and {folder / 'dog'}, or a table of path and label. If this is "
            "one class, give the folder above it."
        )
    for name, images in classes.items():
        if not images:
            raise UserError(f"The class {folder / name} has no images. Add some, or remove it.")
    if loose := [entry.name for entry in entries(folder) if is_image(entry)]:
        count = counted(len(loose), "image")
        logger.warning("Left out %s in no class folder, such as %s.", count, folder / loose[0])
    labels = {file: name for name, images in classes.items() for file in images}
    if nested:
        return {file: file.parent.relative_to(folder).as_posix() for file in labels}
    note_merging(((label, str(file)) for file, label in labels.items()), "add --nested")
    return labels
