"""What `--data` holds for the commands that need no labels: `cluster` and `choose`."""

import argparse
import logging
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from protodiff_jax.cli.flags import load_embedder, user_path
from protodiff_jax.data import Dataset, folders, open_dataset
from protodiff_jax.data.images import read_image
from protodiff_jax.data.labelled import is_table, read_images
from protodiff_jax.data.layouts.features import read_columns
from protodiff_jax.errors import UserError, lookup

logger = logging.getLogger(__name__)


class Collection(NamedTuple):
    """Examples' features and names. One in no class has the empty label.

    `read` gives the image that a name stands for, and `has_images` says whether it is sure to.
    """

    features: np.ndarray
    paths: list[str]
    labels: list[str]
    has_images: bool
    read: Callable[[str], Image.Image] = read_image


def load(arguments: argparse.Namespace, labelled: bool) -> Collection:
    """Plain folders are read leniently. Other layouts are read as data sets.

    Unless it should be `labelled`, any folder or table of images is taken as it is.
    """
    if not arguments.data:
        raise UserError("--data is empty. Give a folder of images, a data set or an .npz file.")
    path = user_path(arguments.data)
    if arguments.split:
        dataset = open_dataset(arguments.data, label_column=arguments.label_column)
        return _from_dataset(arguments, dataset)
    if path.is_file() and path.suffix.lower() == ".npz":
        return _from_npz(arguments, path)
    if path.is_dir() and any(map(folders.is_image, folders.entries(path))):
        return _from_files(arguments, path, labelled)
    has_files = is_table(path) or (path.is_dir() and next(folders.walk_images(path), None))
    if has_files and not labelled:
        return _from_files(arguments, path, False)
    try:
        dataset = open_dataset(arguments.data, label_column=arguments.label_column)
    except UserError as error:
        if not has_files:
            raise
        logger.warning("Clustering the images without labels. As a data set: %s", error)
        return _from_files(arguments, path, False)
    names = {name for split in dataset.splits.values() for name in split.classes}
    if path.is_dir() and names == {folder.name for folder in folders.subfolders(path)}:
        return _from_files(arguments, path, True)
    return _from_dataset(arguments, dataset)


def check_showable(collection: Collection, arguments: argparse.Namespace) -> None:
    """Refuses a page for vectors that name no image."""
    if arguments.report and not (collection.has_images or Path(collection.paths[0]).is_file()):
        raise UserError(f"{arguments.data} leads to no images to show. Leave out --report.")


def _from_files(arguments: argparse.Namespace, path: Path, labelled: bool) -> Collection:
    """Every readable image of a table or a folder. Its label is the subfolder that it is in."""
    from protodiff_jax.hub.features import embed_readable

    images = read_images(path)
    files, features = embed_readable(load_embedder(arguments), images, compact=True)
    places = (file.parent.relative_to(path).parts if labelled else () for file in files)
    return Collection(features, [*map(str, files)], ["".join(parts[:1]) for parts in places], True)


def _from_npz(arguments: argparse.Namespace, path: Path) -> Collection:
    vectors, columns = read_columns(path, ("features",))
    paths = columns.get("paths") or [f"{path}[{row}]" for row in range(len(vectors))]
    return Collection(_encoded(arguments, vectors), paths, columns.get("labels", []), False)


def _from_dataset(arguments: argparse.Namespace, dataset: Dataset) -> Collection:
    splits = list(dataset.splits.values())
    if arguments.split:
        splits = [lookup(dataset.splits, arguments.split, f"split of {arguments.data}")]
    paths = [path for split in splits for path in split.paths]
    labels = [split.classes[label] for split in splits for label in split.labels]
    if not splits[0].read:
        parts = [_encoded(arguments, np.asarray(split.vectors)) for split in splits]
        return Collection(np.concatenate(parts), paths, labels, False)
    from protodiff_jax.hub.features import embed_split

    embedder = load_embedder(arguments)
    places = {path: (split.read, row) for split in splits for row, path in enumerate(split.paths)}

    def read(path: str) -> Image.Image:
        reader, row = places.get(path, (None, 0))
        return reader(row) if reader else read_image(path)

    features = np.concatenate([embed_split(embedder, split) for split in splits])
    return Collection(features, paths, labels, True, read)


def _encoded(arguments: argparse.Namespace, vectors: np.ndarray) -> np.ndarray:
    """Vectors as they are, or through the encoder of a workdir that was trained on vectors."""
    if arguments.workdir is None and arguments.encoder is None:
        return vectors
    from protodiff_jax.models import trained

    model = arguments.workdir and trained.load_model(arguments.workdir)
    if not model or not model.plan.takes_vectors:
        raise UserError(
            f"{arguments.data} holds vectors, and this encoder takes images. "
            "Leave out --encoder and --workdir to use the vectors as they are."
        )
    return model.embedder().encode(vectors)
