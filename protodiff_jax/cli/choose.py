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
    user_path,
)
from protodiff_jax.errors import UserError, counted

if TYPE_CHECKING:
    from protodiff_jax.cli.collection import Collection
    from protodiff_jax.labelling.labeller import Labeller
    from protodiff_jax.labelling.seen import Seen

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds this command's flags."""
    add_encoder_flags(parser, required=False)
    add = parser.add_argument
    add("--data", required=True, metavar="PATH", help="images, a data set, or .npz features")
    add("--count", required=True, type=int, metavar="N", help="try twice the number of classes")
    add(
        "--checks",
        type=int,
        default=0,
        metavar="N",
        help="draw so many of them at random, for predict to estimate the accuracy",
    )
    add("--split", metavar="NAME", help="this split of a data set only (default: all)")
    for flag, metavar, meaning in (
        ("--support", "PATH", "what has labels already: class folders, or a table of path,label"),
        ("--out", "FILE.csv", "gets path,label,check with no label (default: standard output)"),
        ("--report", "FILE.html", "a page that shows them"),
    ):
        add(flag, type=user_path, metavar=metavar, help=meaning)
    add_reader_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    """Writes the chosen examples, the most useful first, and then the checks."""
    claim_outputs(arguments, ("out", "report"), arguments.data, arguments.support)

    import numpy as np

    from protodiff_jax.cli.collection import check_showable, load
    from protodiff_jax.files import write_csv
    from protodiff_jax.labelling import groups, prediction, queue
    from protodiff_jax.labelling.choosing import check_count
    from protodiff_jax.labelling.seen import LOOKS

    count, wanted = arguments.count, arguments.checks
    check_count(count)
    if not 0 <= wanted <= count:
        raise UserError(f"--checks is {wanted}. Give a number from 0 to the --count, {count}.")
    collection = load(arguments, labelled=False)
    check_showable(collection, arguments)
    features, paths, _, has_images, read = collection
    support = _read_support(arguments, paths)
    labeller, known = _learn(arguments, collection, support)
    done = {os.path.realpath(file) for file in support}
    waiting = np.flatnonzero([not done or os.path.realpath(path) not in done for path in paths])

    def looks(rows: list[int]) -> np.ndarray:
        return np.stack([LOOKS.prepare(read(paths[row])) for row in rows])

    # Checks stand for the images that are left, so they are drawn last.
    room = min(count - wanted, max(len(waiting) - wanted, 0))
    chosen = queue.next_to_label(
        labeller, features, waiting, room, labelled=known, looks=looks if has_images else None
    )
    waiting = np.setdiff1d(waiting, chosen)
    checks = queue.draw_checks(len(paths), waiting, wanted)
    table = [(paths[row], "", "") for row in chosen] + [(paths[row], "", "yes") for row in checks]
    write_csv(arguments.out, ("path", "label", "check"), table)

    note = f"Chose {len(table):,} of {counted(len(paths), 'example', ',')}"
    note += f", to go with the {len(support):,} that have labels." if support else "."
    if len(checks):
        note += f" The last {len(checks):,} are checks, drawn at random: label every one."
    if len(table) < min(count, len(paths)):
        note += " The others have labels or are copies."
    notes = [note, *prediction.describe_suspects(prediction.suspects(labeller))]
    for group in groups.new_groups(labeller, features, np.union1d(waiting, chosen)):
        notes.append(f"Perhaps a new class: {paths[group[0]]}, and {len(group) - 1:,} like it.")
    for each in notes:
        logger.info("%s", each)
    if arguments.report:
        from protodiff_jax.app.report import Card, Section, write_report

        sections = [
            Section("Most useful first", [Card(paths[row]) for row in chosen]),
            Section("Checks", [Card(paths[row]) for row in checks]),
        ]
        write_report(arguments.report, "Images to label", notes, {"To label": sections}, read)


def _read_support(arguments: argparse.Namespace, paths: list[str]) -> dict[Path, str]:
    """The user's own labels. An image that has only a guess can still be chosen."""
    from protodiff_jax.data.labelled import read_labelled

    if not arguments.support:
        return {}
    near, column = [user_path(arguments.data)], arguments.label_column
    listed = read_labelled(
        arguments.support, arguments.nested, near=near, present=set(paths), label_column=column
    )
    return listed.without_guesses().labels


def _learn(
    arguments: argparse.Namespace, collection: "Collection", support: dict[Path, str]
) -> tuple["Labeller", "Seen | None"]:
    """A labeller, which has learnt the support if that has two classes, and the support."""
    from protodiff_jax.labelling.labeller import Labeller
    from protodiff_jax.labelling.seen import Seen, see
    from protodiff_jax.models.names import WEIGHED

    if not support:
        return Labeller(), None
    if collection.has_images:
        encoder = arguments.encoder or (None if arguments.workdir else arguments.default_encoder)
        labeller = Labeller(WEIGHED, encoder, arguments.workdir)
        images = [file if file.is_file() else collection.read(str(file)) for file in support]
        known = see(labeller.open()[1], images)
    else:
        labeller, known = Labeller(), Seen.of(collection.features[_rows_of(collection, [*support])])
    known.names[:] = [*support]
    if len(set(support.values())) > 1:
        labeller = labeller.learn(known, [*support.values()])
    return labeller, known


def _rows_of(collection: "Collection", files: list[Path]) -> list[int]:
    rows = {os.path.abspath(path): row for row, path in enumerate(collection.paths)}
    if absent := [file for file in files if os.path.abspath(file) not in rows]:
        raise UserError(
            f"--support has {absent[0]}, which is not among the paths of the vectors, such as "
            f"{collection.paths[0]}. Embed it with them, or remove it."
        )
    return [rows[os.path.abspath(file)] for file in files]
