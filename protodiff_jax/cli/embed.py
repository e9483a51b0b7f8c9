"""`protodiff embed`: the features of a data set, or of a folder of images."""

import argparse
import logging
from pathlib import Path

from protodiff_jax.cli.flags import add_encoder_flags, check_apart, load_embedder, user_path
from protodiff_jax.errors import counted, lookup
from protodiff_jax.files import atomic_path, claim

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds this command's flags."""
    add_encoder_flags(parser, required=True)
    parser.add_argument(
        "--data", required=True, metavar="PATH", help="a data set, a folder of images or one image"
    )
    parser.add_argument("--splits", metavar="DIR", help="train, val and test lists of classes")
    parser.add_argument("--label-column", metavar="NAME", help="the header of a table's labels")
    parser.add_argument("--split", metavar="NAME", help="this split only (default: all)")
    parser.add_argument(
        "--out",
        required=True,
        type=user_path,
        metavar="FILE.npz",
        help="gets the arrays features, labels, paths, splits and format",
    )


def run(arguments: argparse.Namespace) -> None:
    """Writes a row of features for each example. Images in no class get the empty label."""
    import numpy as np

    from protodiff_jax.data import open_dataset
    from protodiff_jax.data.layouts.features import FORMAT
    from protodiff_jax.hub.features import embed_readable, embed_split

    check_apart(arguments, ("out",), arguments.data)
    claim(arguments.out, arguments.overwrite)
    paths: list[str] = []
    features: list[np.ndarray] = []
    labels, split_names = [], []
    with atomic_path(arguments.out) as scratch:
        if loose := _loose_images(arguments.data):
            files, rows = embed_readable(load_embedder(arguments), loose)
            features, paths = [rows], [*map(str, files)]
            labels = split_names = [""] * len(paths)
        else:
            column = arguments.label_column
            splits = open_dataset(arguments.data, arguments.splits, label_column=column).splits
            if arguments.split:
                splits = {arguments.split: lookup(splits, arguments.split, "split")}
            embedder = load_embedder(arguments)
            for name, split in splits.items():
                features.append(embed_split(embedder, split))
                labels += [split.classes[label] for label in split.labels]
                paths += split.paths
                split_names += [name] * len(split.paths)
        with scratch.open("wb") as file:
            np.savez(
                file,
                features=np.concatenate(features),
                labels=np.array(labels, str),
                paths=np.array(paths, str),
                splits=np.array(split_names, str),
                format=FORMAT,
            )
    logger.info("Wrote the features of %s to %s", counted(len(paths), "example"), arguments.out)


def _loose_images(data: str) -> list[Path]:
    """The images of one file or a flat folder; none if `data` has the shape of a data set."""
    from protodiff_jax.data import folders
    from protodiff_jax.data.images import looks_like_image
    from protodiff_jax.data.label_tables import own_table

    if not data:
        return []
    path = user_path(data)
    if path.is_file():
        with path.open("rb") as file:
            return [path] if looks_like_image(file.read(16)) else []
    is_flat = path.is_dir() and not folders.subfolders(path) and not own_table(path)
    return folders.list_images(path) if is_flat else []
