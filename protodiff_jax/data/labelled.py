"""A user's own images and labels: class folders or a table, in splits or not, packed or not."""

import itertools
import logging
import os
import re
from collections.abc import Container, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from protodiff_jax.data import label_tables, text
from protodiff_jax.data.archives import is_archive, unpacked
from protodiff_jax.data.folders import (
    entries,
    has_images,
    is_image,
    list_images,
    order_classes,
    subfolders,
    walk_images,
)
from protodiff_jax.data.label_tables import Entry, is_table
from protodiff_jax.data.split_names import FOLDER, by_split, split_of, split_of_folder
from protodiff_jax.errors import UserError, counted
from protodiff_jax.files import printable

logger = logging.getLogger(__name__)


class Labelled(NamedTuple):
    """Each image's label, and the images that are not simply the user's own examples.

    Attributes:
      guesses: those whose labels are a program's.
      chosen: those that were chosen as worth labelling, and so are no fair sample.
      checks: those that were drawn at random, to measure the accuracy.
    """

    labels: dict[Path, str]
    guesses: frozenset[Path]
    chosen: frozenset[Path] = frozenset()
    checks: frozenset[Path] = frozenset()

    def without_guesses(self) -> "Labelled":
        """The user's own labels."""
        own = {file: label for file, label in self.labels.items() if file not in self.guesses}
        return Labelled(own, frozenset(), self.chosen - self.guesses, self.checks - self.guesses)


def read_labelled(
    path: Path,
    nested: bool = False,
    known: Iterable[str] = (),
    near: Sequence[Path] = (),
    present: Container[str] = (),
    label_column: str | None = None,
    all_splits: bool = False,
) -> Labelled:
    """Each image's label, in order of class and then of name. Images with none are passed over.

    Args:
      path: a table, a folder with a table or class folders, a folder of splits, or an archive.
      nested: every folder that holds images is a class, named by its path below `path`.
      known: names of classes. A label that is one of them, but for its spelling, is spelt like it.
      near: further folders in which to look for a table's images.
      present: names that a table may give although they are no files, such as those of vectors.
      label_column: the header of a table's labels, where several columns could be those.
      all_splits: read every split, and not the training one alone.
    """
    real, shown = unpacked(path)
    if is_archive(path):
        real = _unwrapped(real)
    found = []
    try:
        parts = labelled_parts(real)
        if "train" in parts and not all_splits:
            logger.info("Reading %s, the training part.", shown(str(parts["train"])))
            parts = {"train": parts["train"]}
        for part in parts.values():
            found += read_part(part, label_column, nested, near, present)
    except UserError as error:
        raise UserError(shown(str(error))) from error
    training = [entry for entry in found if split_of(entry.split) == "train"]
    if training and not all_splits:
        logger.info("Reading the %s for training in %s.", counted(len(training), "row"), path)
        found = training

    known = [*known]
    loose = text.as_known((printable(entry.label) for entry in found), known)
    spelling = text.one_spelling(loose.values(), known)
    labels = {Path(shown(x.file)): spelling[loose[printable(x.label)]] for x in found}
    place = {label: index for index, label in enumerate(order_classes(labels.values()))}
    ordered = sorted(labels.items(), key=lambda item: (place[item[1]], item[0].parts))
    return Labelled(
        dict(ordered),
        guesses=frozenset(Path(shown(x.file)) for x in found if x.is_guess),
        chosen=frozenset(Path(shown(x.file)) for x in found if x.is_check is False),
        checks=frozenset(Path(shown(x.file)) for x in found if x.is_check),
    )


def read_images(path: Path) -> list[Path]:
    """One image, those below a folder or in an archive, or those that a table names."""
    real, shown = unpacked(path)
    files = label_tables.read_files(real) if is_table(real) else map(str, list_images(real))
    if not (images := [Path(shown(file)) for file in files]):
        raise UserError(f"{path} holds no images. Give a folder that does.")
    return images


def read_class_names(path: Path, known: Iterable[str] = ()) -> list[str]:
    """The distinct names in a text file that has one on each line."""
    if not path.is_file():
        raise UserError(f"{path} is not a file. Give a text file with a class's name on each line.")
    lines = [line for line in map(text.composed, text.read_text(path).splitlines()) if line]
    return order_classes(text.one_spelling(lines, known).values())


def labelled_parts(path: Path) -> dict[str, Path]:
    """The folder or table that labels each split, or under "" the one that labels everything."""
    if not path.is_dir():
        return {"": path}
    if table := label_tables.own_table(path):
        return {"": table}
    if splits := split_folders(path):
        return splits
    if has_classes(path):
        return {"": path}
    found = label_tables.tables_in(path)
    if splits := by_split(found, rf"{FOLDER}\.\w+"):
        return splits
    if len(found) > 1:
        raise UserError(f"{path} has several tables. Give one of them, such as {found[0]}.")
    if found:
        return {"": found[0]}
    if only_splits(path):
        raise UserError(
            f"The folders in {path} are splits, and nothing gives their images' classes. Give a "
            "table of path and label, or sort the images into class folders."
        )
    return {"": path}


def split_folders(path: Path) -> dict[str, Path]:
    """The folder or table of each split that has labels, if a folder is divided into splits.

    A `train` of nothing but images, among other folders, is a class, as in CIFAR-100.
    """
    folders = subfolders(path)
    prefix = _shared_prefix(folders)
    found = {}
    for split, folder in by_split(folders, re.escape(prefix) + FOLDER).items():
        if [inner.name for inner in subfolders(folder)] == [folder.name]:
            folder = folder / folder.name  # Unpacking a zip often doubles its folder.
        if table := label_tables.own_table(folder):
            found[split] = table
        elif any(inner.name != "images" for inner in subfolders(folder)):
            found[split] = folder
        elif len(tables := label_tables.tables_in(folder)) == 1:
            found[split] = tables[0]
    return found if len(found) > 1 or only_splits(path) else {}


def only_splits(path: Path) -> bool:
    """Whether all the folders of images in a folder are named as splits."""
    folders = subfolders(path)
    prefix = _shared_prefix(folders)
    named = [folder for folder in folders if split_of_folder(folder.name.removeprefix(prefix))]
    others = (folder for folder in folders if folder not in named and not _is_unlabelled(folder))
    is_divided = len(named) > 1 or any(map(subfolders, named))
    return is_divided and not any(map(has_images, others))


def has_classes(path: Path) -> bool:
    """Whether two or more of a folder's folders hold images, and are no splits."""
    filled = filter(has_images, subfolders(path))
    return len([*itertools.islice(filled, 2)]) == 2 and not only_splits(path)


def read_part(
    path: Path,
    label_column: str | None = None,
    nested: bool = False,
    near: Sequence[Path] = (),
    present: Container[str] = (),
) -> list[Entry]:
    """The labelled images of one table, or of one folder of class folders."""
    if is_table(path):
        return label_tables.read_entries(path, label_column, near, present)
    if not path.is_dir():
        fault = "is not a folder" if path.exists() else "does not exist"
        raise UserError(f"{path} {fault}. Give class folders, or a table in CSV or .xlsx.")
    classes = [folder for folder in subfolders(path) if not _is_unlabelled(folder)]
    if not classes:
        raise UserError(
            f"{path} holds no class folders. Give a folder with one folder for each class, such "
            f"as {path / 'cat'} and {path / 'dog'}, or a table of path and label. If this is "
            "one class, give the folder above it."
        )
    outside = [entry.path for entry in entries(path) if is_image(entry)]
    for folder in filter(_is_unlabelled, subfolders(path)):
        outside += walk_images(folder)
    if outside:
        count = counted(len(outside), "image")
        logger.warning("Left out %s in no class folder, such as %s.", count, outside[0])
    found = [Entry(file, folder.name) for folder in classes for file in class_images(folder)]
    if nested:
        return [Entry(x.file, Path(x.file).parent.relative_to(path).as_posix()) for x in found]
    _note_merging(found)
    return found


def class_images(folder: Path) -> list[str]:
    """The images of one class folder, which must have some."""
    if not (images := [*walk_images(folder)]):
        raise UserError(f"The class folder {folder} has no images. Add some, or remove it.")
    return images


def _is_unlabelled(folder: Path) -> bool:
    return text.means_no_label(folder.name)


def _shared_prefix(folders: list[Path]) -> str:
    """What comes before the split in each of `seg_train` and `seg_test`."""
    shared = os.path.commonprefix([folder.name for folder in folders]) if folders[1:] else ""
    return re.sub(r"[^-_ ]*$", "", shared)


def _unwrapped(folder: Path) -> Path:
    """The folder that was packed into an archive."""
    inner = subfolders(folder)
    if len(inner) != 1 or label_tables.tables_in(folder):
        return folder
    is_wrapper = subfolders(inner[0]) or label_tables.tables_in(inner[0])
    return _unwrapped(inner[0]) if is_wrapper else folder


def _note_merging(found: list[Entry]) -> None:
    """Warns if a class has its images in several folders."""
    folders = sorted({(entry.label, os.path.dirname(entry.file)) for entry in found})
    for (label, first), (other, second) in itertools.pairwise(folders):
        if label == other:
            logger.warning(
                "Subfolders were merged: %s and %s are both the class %r. To part them, give a "
                "table of path and label, or to `predict` and `choose` add --nested.",
                *(first, second, label),
            )
            return
