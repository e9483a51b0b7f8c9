"""Copies labelled images into a folder for each class. It overwrites nothing."""

import itertools
import os
import shutil
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from pathvalidate import sanitize_filename

from protodiff_jax.data.archives import real_path
from protodiff_jax.data.folders import subfolders, walk_images
from protodiff_jax.data.images import digest
from protodiff_jax.errors import UserError, counted
from protodiff_jax.files import atomic_path, check_writable, printable

# `--support` passes over a folder of this name.
FOR_REVIEW = "_unlabeled"
_LONGEST_NAME = 200


class Sorted(NamedTuple):
    """How many images were copied, were there already, or were left in another class's folder."""

    copied: int
    present: int
    elsewhere: int

    def sentences(self, folder: Path) -> Iterator[str]:
        """What the user should read."""
        yield f"Copied {counted(self.copied, 'image', ',')} into {folder}."
        if self.present:
            yield f"Not copied: {counted(self.present, 'image', ',')} already there."
        if self.elsewhere:
            yield (
                f"Not copied: {counted(self.elsewhere, 'image', ',')} already there under another "
                "class. To follow the new labels, sort into an empty folder."
            )


def check_folder(folder: Path, *inputs: Path | None) -> None:
    """Refuses a folder that cannot be written, or whose copies the next run would read as input."""
    check_writable(folder / FOR_REVIEW / "image")
    for each in inputs:
        if each and each.is_dir() and folder.resolve().is_relative_to(each.resolve()):
            raise UserError(f"{folder} is within {each}. Sort into a folder outside it.")


def sort_images(labels: Mapping[Path, str | None], folder: Path, classes: Iterable[str]) -> Sorted:
    """Copies each image into its class's folder, or with no label into `FOR_REVIEW`.

    An image that is in some class's folder already is not copied again, since someone may have
    moved it there. A copy for review goes once its image is in a class's folder.
    All the `classes` are needed, to give each the same folder every time.
    """
    names = folder_names([*classes, *filter(None, labels.values())])
    places: dict[bytes, set[str]] = defaultdict(set)
    for_review: dict[bytes, str] = {}
    for inner in subfolders(folder) if folder.is_dir() else ():
        for sorted_file in walk_images(inner):
            places[content := digest(sorted_file)].add(inner.name)
            if inner.name == FOR_REVIEW:
                for_review[content] = sorted_file
    copied = present = 0
    for file, label in labels.items():
        name, content = FOR_REVIEW if label is None else names[label], digest(file)
        if name in places[content]:
            present += 1
        elif not places[content] - {FOR_REVIEW}:
            _copy(file, folder / name)
            copied += 1
            if (stale := for_review.pop(content, None)) and not os.path.samefile(
                stale, real_path(file)
            ):
                os.remove(stale)
    return Sorted(copied, present, len(labels) - copied - present)


def folder_names(classes: Iterable[str]) -> dict[str, str]:
    """A name for each class's folder that every system allows, and that tells it from the others.

    >>> folder_names(["../a", "Cat", "cat", "con"])
    {'Cat': 'Cat', 'cat': 'cat (2)', '../a': '_a', 'con': 'con_'}
    """
    names, taken = {}, {FOR_REVIEW}
    for label in sorted(set(classes), key=lambda label: (_safe(label) != label, label)):
        name = next(each for each in _numbered(_safe(label)) if each.casefold() not in taken)
        taken.add(name.casefold())
        names[label] = name
    return names


def _safe(name: str) -> str:
    """A leading dot would hide it."""
    return sanitize_filename(printable(name), "_", max_len=_LONGEST_NAME).lstrip(". ") or "_"


def _numbered(stem: str, ending: str = "") -> Iterator[str]:
    yield stem + ending
    yield from (f"{stem} ({number}){ending}" for number in itertools.count(2))


def _copy(file: Path, folder: Path) -> None:
    names = _numbered(_safe(file.stem), sanitize_filename(printable(file.suffix), max_len=20))
    target = next(folder / name for name in names if not os.path.lexists(folder / name))
    with atomic_path(target) as scratch:
        shutil.copyfile(real_path(file), scratch)
