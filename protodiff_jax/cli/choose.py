"""`protodiff choose`: the images that are most worth labelling."""

import argparse
import logging
import os
from pathlib import Path
from typing import TYPE_CHECKING

from protodiff_jax.cli.flags import (
    add_encoder_flags,
    add_reader_flags,
    claim_outputs,
    load_embedder,
    user_path,
)
from protodiff_jax.errors import UserError, counted

if TYPE_CHECKING:
    from protodiff_jax.cli.collection import Collection

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds this command's flags."""
    add_encoder_flags(parser, required=False)
    add = parser.add_argument
    add("--data", required=True, metavar="PATH", help="images, a data set, or .npz features")
    add("--count", required=True, type=int, metavar="N", help="try twice the number of classes")
    add("--split", metavar="NAME", help="this split of a data set only (default: all)")
    for flag, metavar, meaning in (
        ("--support", "PATH", "what has labels already: class folders, or a table of path,label"),
        ("--out", "FILE.csv", "gets path,label with the labels empty (default: standard output)"),
        ("--report", "FILE.html", "a page in which to label them"),
    ):
        add(flag, type=user_path, metavar=metavar, help=meaning)
    add_reader_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    """Writes the chosen examples, the most useful first."""
    claim_outputs(arguments, ("out", "report"), arguments.data, arguments.support)

    import numpy as np

    from protodiff_jax.cli.collection import check_showable, load
    from protodiff_jax.data.labelled import read_labelled
    from protodiff_jax.files import write_csv
    from protodiff_jax.labelling.choosing import check_count, pick
    from protodiff_jax.labelling.page import Card, write_page
    from protodiff_jax.labelling.seen import LOOKS, Seen, see

    check_count(arguments.count)
    collection = load(arguments, labelled=False)
    check_showable(collection, arguments)
    features, paths, _, has_images, read = collection
    support, known = {}, None
    if arguments.support:
        near, column = [user_path(arguments.data)], arguments.label_column
        labels, guesses, *_ = read_labelled(
            arguments.support, arguments.nested, near=near, present=set(paths), label_column=column
        )
        support = {file: label for file, label in labels.items() if file not in guesses}
    if support and has_images:
        images = [file if file.is_file() else read(str(file)) for file in support]
        known = see(load_embedder(arguments), images)
    elif support:
        known = Seen.of(features[_rows_of(collection, [*support])])

    def looks(rows: list[int]) -> np.ndarray:
        return np.stack([LOOKS.prepare(read(paths[row])) for row in rows])

    rows = pick(features, arguments.count, known, looks if has_images else None)
    write_csv(arguments.out, ("path", "label"), ((paths[row], "") for row in rows))
    note = f"Chose {len(rows):,} of {counted(len(paths), 'example', ',')}"
    note += f", to go with the {len(support):,} that have labels." if support else "."
    if len(rows) < min(arguments.count, len(paths)):
        note += " The others have labels or are copies."
    logger.info("%s", note)
    if arguments.report:
        cards = [Card(*pair) for pair in support.items()] + [Card(paths[row]) for row in rows]
        write_page(
            arguments.report, "Images to label", [note], cards, queue="Most useful", read=read
        )


def _rows_of(collection: "Collection", files: list[Path]) -> list[int]:
    rows = {os.path.abspath(path): row for row, path in enumerate(collection.paths)}
    if absent := [file for file in files if os.path.abspath(file) not in rows]:
        raise UserError(
            f"--support has {absent[0]}, which is not among the paths of the vectors, such as "
            f"{collection.paths[0]}. Embed it with them, or remove it."
        )
    return [rows[os.path.abspath(file)] for file in files]
