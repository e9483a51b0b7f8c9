"""Opening a data set, whatever its layout."""

import inspect
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from protodiff_jax.buckets import is_url
from protodiff_jax.data.archives import is_archive, real_path, unpack, unpacked
from protodiff_jax.data.catalogue import missing_message, name_from_path
from protodiff_jax.data.class_lists import apply_class_lists, choose_class_lists
from protodiff_jax.data.dataset import Dataset
from protodiff_jax.data.downloads import check_download
from protodiff_jax.data.examples import HELD_OUT, Parts, make_split, pooled
from protodiff_jax.data.folders import entries, files_at, has_images, is_image, subfolders
from protodiff_jax.data.glyphs import read_glyphs
from protodiff_jax.data.layouts import LAYOUTS, tfds
from protodiff_jax.data.split_names import SPLITS
from protodiff_jax.data.split_rules import SPLIT_RULES
from protodiff_jax.data.text import one_spelling
from protodiff_jax.errors import UserError

_MOST_WRAPPERS = 6

logger = logging.getLogger(__name__)


def open_dataset(
    path: str | os.PathLike[str],
    splits: str | os.PathLike[str] | None = None,
    *,
    name: str | None = None,
    flag: str = "--data",
    label_column: str | None = None,
) -> Dataset:
    """Recognises the layout of a data set and lists its examples. No image is decoded yet.

    Args:
      path: a folder, a file, `tfds:NAME`, or the built-in `glyphs` or `glyphs:small`.
      splits: class lists that replace the data's own splits.
      name: the data set that this should be. It picks the advice when the data is missing, and
        the rule of a few-task setting. By default it comes from `path`.
      flag: the command-line flag that gives `path`, for that advice.
      label_column: the header of a table's labels, where several columns could be those.

    >>> len(open_dataset("glyphs:small").splits["train"].classes)
    24
    """
    path = os.fspath(path)
    if not path:
        raise UserError(f"{flag} is empty. Give a folder or a file.")
    if is_url(path):
        raise UserError(f"{path} is not a local path. Copy it to a disk, and give that as {flag}.")
    if path.partition(":")[0] == "glyphs":
        name, layout, parts = "glyphs", "built-in glyphs", read_glyphs(path)
    else:
        if path.startswith("tfds:"):
            root = tfds.locate(path.removeprefix("tfds:"))
            name = name or name_from_path(Path(path.split(":")[1].split("/")[0]))
        else:
            root = Path(os.path.expanduser(path))
            name = name or name_from_path(root)
        if not os.path.exists(real_path(root)):
            raise UserError(missing_message(root, name, flag))
        layout, parts = _recognise(root, label_column) or _refuse(root, name, flag)
    parts = _spelt_alike(parts)
    if splits:
        present = {example.label for part in parts.values() for example in part}
        lists = choose_class_lists(Path(os.path.expanduser(splits)), present, name)
        parts = apply_class_lists(parts, lists)
    elif HELD_OUT in parts:
        raise UserError(
            f"{path} has ImageNet's layout, with the same classes in train and val. "
            "Give the class lists of tieredImageNet or ImageNet-800 with --splits."
        )
    elif layout.startswith(("features", "category pickles", "pickled classes")):
        parts = _numbered_apart(parts, path)
    else:
        parts = pooled(parts, path)
    # Lists cut down to the setting's own classes are left alone by every rule.
    parts = SPLIT_RULES.get(name, dict)(parts)
    parts = {split: part for split, part in parts.items() if part}
    if not parts:
        raise UserError(f"{path} was read as {layout}, and none of its examples can be used.")
    if len(parts) == 1 and not splits:
        (only,) = parts.values()
        parts = {"test": only}
    _check_disjoint(parts, splits or path)
    firsts: list[Any] = [part[0].content for part in parts.values()]
    if (
        len({first.shape for first in firsts if isinstance(first, np.ndarray) and first.ndim == 1})
        > 1
    ):
        raise UserError(f"The features in {path} differ in length. Make them with one encoder.")
    ordered = {split: make_split(split, parts[split]) for split in SPLITS if split in parts}
    return Dataset(name, layout, ordered)


def _recognise(path: Path, label_column: str | None, depth: int = 0) -> tuple[str, Parts] | None:
    """Tries every layout on `path`, and then inside a wrapping folder or archive."""
    if depth > _MOST_WRAPPERS:
        return None
    real, shown = unpacked(path)
    if real != path:
        return _recognise_packed(real, shown, label_column, depth)
    if not (path.is_dir() or path.is_file()):
        return None
    for layout, read in LAYOUTS.items():
        takes_column = "label_column" in inspect.signature(read).parameters
        parts = read(path, label_column) if takes_column else read(path)
        if parts is not None:
            return layout, parts
    inner = subfolders(path) if path.is_dir() else []
    if len(inner) > 1:  # A wrapper can stand beside folders of documents.
        inner = [*filter(has_images, inner)]
    if len(inner) == 1 and (found := _recognise(inner[0], label_column, depth + 1)):
        return found
    archives = [file for file in files_at(path) if is_archive(file)]
    if len(archives) == 1:
        return _recognise(archives[0], label_column, depth)
    if 1 < len(archives) <= len(SPLITS):
        folder = unpack(archives)
        return _recognise_packed(folder, _by_archive(folder, archives), label_column, depth)
    return None


def _recognise_packed(
    folder: Path, shown: Callable[[str], str], label_column: str | None, depth: int
) -> tuple[str, Parts] | None:
    """Reads what was unpacked. Examples and messages get the names that `shown` gives."""
    try:
        found = _recognise(folder, label_column, depth + 1)
    except UserError as error:
        raise UserError(shown(str(error))) from error
    if found is None:
        return None
    layout, parts = found
    return f"{layout}, in an archive", {
        split: [each._replace(name=shown(each.name)) for each in part]
        for split, part in parts.items()
    }


def _by_archive(folder: Path, archives: list[Path]) -> Callable[[str], str]:
    """Names what several archives unpacked side by side: `train/` is taken to be `train.tar`'s."""

    def shown(text: str) -> str:
        for archive in archives:
            top = archive.name.partition(".")[0] + os.sep
            text = text.replace(os.path.join(folder, top), os.path.join(archive, top))
        return text.replace(str(folder), str(archives[0].parent))

    return shown


def _refuse(path: Path, name: str, flag: str) -> NoReturn:
    hint = ""
    if path.is_file() and not is_archive(path):
        check_download(path)
        hint = " A file is known by its name, so give an archive its ending, such as .zip."
    elif path.is_dir() and not files_at(path) and not has_images(path):
        raise UserError(missing_message(path, name, flag))
    elif path.is_dir() and any(map(is_image, entries(path))):
        hint = " It holds images and no class folders: the folder above it may be the one."
    raise UserError(
        f"{path} is in no layout that protodiff knows.{hint} Give one folder of images for each "
        "class, a zip or tar of those, a path,label table, or .npz features; docs/data.md "
        "lists the others."
    )


def _spelt_alike(parts: Parts) -> Parts:
    """Joins classes, and groups, whose names differ only in how they are encoded."""
    every = [example for part in parts.values() for example in part]
    labels = one_spelling(example.label for example in every)
    groups: dict[Any, Any] = one_spelling(example.group for example in every if example.group)
    if all(name == spelling for name, spelling in (*labels.items(), *groups.items())):
        return parts
    return {
        split: [x._replace(label=labels[x.label], group=groups.get(x.group)) for x in part]
        for split, part in parts.items()
    }


def _numbered_apart(parts: Parts, path: str) -> Parts:
    """Where each split's file numbers its classes afresh, puts the split's name before them."""
    labels = [{example.label for example in part} for part in parts.values()]
    files = {part[0].file for part in parts.values() if part}
    if len(files) < max(len(parts), 2) or not all(map(str.isdecimal, set.union(*labels))):
        return parts
    firsts = [min(map(int, each)) for each in labels]
    if max(firsts.count(0), firsts.count(1)) < 2:
        return parts
    if all(each == labels[0] for each in labels) and _namesakes_are_nearest(parts):
        return pooled(parts, path)
    logger.warning(
        "The labels start again in each file of %s, so they are read as separate classes, such as "
        "test/0. If a number means one class in every file, divide the classes with --splits.",
        path,
    )
    digits = max(map(len, set.union(*labels)))
    return {
        split: [each._replace(label=f"{split}/{each.label.zfill(digits)}") for each in part]
        for split, part in parts.items()
    }


def _namesakes_are_nearest(parts: Parts) -> bool:
    """Whether a number is one class in every split, going by the classes' mean vectors."""
    from scipy.spatial.distance import cdist  # It is slow to import.

    means = []
    for name, part in parts.items():
        split = make_split(name, part)
        if split.vectors is None:
            return False
        labels = range(len(split.classes))
        means.append(np.stack([split.vectors[split.labels == label].mean(0) for label in labels]))
    if len({each.shape for each in means}) > 1:
        return False
    nearest = [cdist(each, means[0]).argmin(1) for each in means[1:]]
    return bool(np.mean(nearest == np.arange(len(means[0]))) > 0.5)


def _check_disjoint(parts: Parts, source: object) -> None:
    owner: dict[str, str] = {}
    for split, part in parts.items():
        for label in dict.fromkeys(example.label for example in part):
            if owner.setdefault(label, split) != split:
                raise UserError(
                    f"The class {label!r} is in two splits of {source}, {owner[label]} and "
                    f"{split}. Test classes must be unseen: keep each class in one split, or "
                    "split the classes again with --splits."
                )
