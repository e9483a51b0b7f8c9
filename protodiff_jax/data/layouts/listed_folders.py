"""Class folders that come with their own class lists, as CIFAR-FS does."""

import os
from pathlib import Path

from protodiff_jax.data.class_lists import ClassLists, apply_class_lists, find_class_lists
from protodiff_jax.data.examples import UNSPLIT, Example, Parts
from protodiff_jax.data.folders import subfolders
from protodiff_jax.data.labelled import class_images
from protodiff_jax.data.layouts import omniglot
from protodiff_jax.data.text import composed
from protodiff_jax.errors import UserError


def read(path: Path) -> Parts | None:
    """The lists are beside the classes or their folder, or in `splits/` or a folder in that."""
    if not path.is_dir():
        return None
    holders = [folder for folder in (path / "splits", path / "split") if folder.is_dir()]
    places = [path, *holders, *(inner for holder in holders for inner in subfolders(holder))]
    inner = [folder for folder in subfolders(path) if folder not in holders]
    inner += [folder / "images" for folder in inner if (folder / "images").is_dir()]
    fitting = [
        (lists, folder)
        for place in places
        for lists in find_class_lists(place, with_json=False)
        for folder in (path, *inner)
        if len(lists.classes) > 1 and _fits(lists, folder)
    ]
    if not fitting:
        return None
    lists, folder = fitting[0]
    if len(fitting) > 1:
        other, other_folder = fitting[1]
        raise UserError(
            f"{path} can be split in several ways. Give --data={folder} --splits={lists.source}, "
            f"or --data={other_folder} --splits={other.source}."
        )
    named = {name.split("/")[0] for names in lists.classes.values() for name in names}
    classes = [child for child in subfolders(folder) if composed(child.name) in named]
    parts = omniglot.read(folder) or {
        UNSPLIT: [Example(each.name, file, file) for each in classes for file in class_images(each)]
    }
    return apply_class_lists(parts, lists)


def _fits(lists: ClassLists, folder: Path) -> bool:
    """Lists of files, or of another data set's classes, name none of the folders."""
    present = {composed(child.name) for child in subfolders(folder)}
    names = (name for names in lists.classes.values() for name in names)
    return any(name.split("/")[0] in present and os.path.isdir(folder / name) for name in names)
