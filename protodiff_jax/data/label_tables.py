"""The one reader of a table of labelled images, for `--data`, `--support` and `--truth`."""

import functools
import os
import re
from collections.abc import Container, Sequence
from pathlib import Path
from typing import NamedTuple

from protodiff_jax.data import columns, tables
from protodiff_jax.data.columns import ACCEPTED, STEP
from protodiff_jax.data.folders import files_at
from protodiff_jax.data.locating import ImageFinder, Named
from protodiff_jax.data.text import loosely
from protodiff_jax.errors import UserError

# Hugging Face's and Roboflow's names for the table of the images in its folder.
_OWN_TABLE = re.compile(r"metadata\.(csv|jsonl)|_classes\.csv", re.IGNORECASE)


class Entry(NamedTuple):
    """A labelled image.

    Attributes:
      split: as a table's cell or a folder spells it; empty if there are no splits.
      is_guess: a program gave the label, so it is no measure of accuracy.
      line: of the table, if there is one.
      is_check: None unless the table has the column `check`, which marks random images.
    """

    file: str
    label: str
    split: str = ""
    is_guess: bool = False
    line: int = 0
    is_check: bool | None = None


def is_table(path: Path) -> bool:
    """Whether a path is to be read as a table."""
    return path.suffix.lower() in tables.SUFFIXES and path.is_file()


def own_table(folder: Path) -> Path | None:
    """The table that an export keeps with its images, if it has one with labels."""
    named = (file for file in files_at(folder) if _OWN_TABLE.fullmatch(file.name))
    return next(filter(has_labels, named), None)


def tables_in(folder: Path) -> list[Path]:
    """The tables of labels in a folder. Kaggle's sample of an answer is none."""
    return [
        file
        for file in files_at(folder)
        if file.suffix.lower() in (".csv", ".tsv", ".xlsx", ".jsonl")
        and "submission" not in file.name.lower()
        and not file.name.startswith("~$")  # Excel's mark of an open file.
        and has_labels(file)
    ]


def has_labels(path: Path) -> bool:
    """Whether a table names images, and has a further column."""
    table = _open(path, ImageFinder(path))
    return table is not None and sum(map(bool, table.headers)) > 1


def read_files(path: Path) -> list[str]:
    """Each image that a table names, once, in its order."""
    finder = ImageFinder(path)
    table = open_table(path, finder)
    names = table.column(columns.image_column(table, finder.knows))
    rows = [Named(row.line, name, "") for row, name in zip(table.rows, names, strict=True) if name]
    return [*dict.fromkeys(finder.locate(rows))]


def read_entries(
    path: Path,
    label_column: str | None = None,
    near: Sequence[Path] = (),
    present: Container[str] = (),
) -> list[Entry]:
    """Each image that a table gives a label, once. `ImageFinder` explains `near` and `present`."""
    finder = ImageFinder(path, near, present)
    table = open_table(path, finder)
    images = columns.image_column(table, finder.knows)
    labels = columns.read_labels(table, images, label_column)
    if labels is None:
        raise UserError(f"{path} names images, and has no column of labels. Add one.")
    splits, checks = columns.split_column(table), table.find("check")
    guess_columns = table.find(ACCEPTED), table.find("confidence")
    are_clusters = not label_column and table.headers == ["path", "cluster"]
    # The app numbers the rows that it writes. If such an image has gone, no other stands in for it.
    steps = None if guess_columns[0] is None else table.find(STEP)
    exact = {line for line, cells in table.rows if steps is not None and cells[steps]}
    entries = []
    for (line, cells), label in zip(table.rows, labels, strict=True):
        accepted, confidence = ("" if place is None else cells[place] for place in guess_columns)
        guessed = are_clusters or is_guess(label, accepted, confidence)
        if label and not (guessed and not accepted and label == "unknown"):
            if not cells[images]:
                raise UserError(
                    f"Line {line} of {path} has no {table.headers[images] or 'image'}. Fill it in, "
                    "or remove the line."
                )
            split = "" if splits is None else cells[splits]
            is_check = None if checks is None else is_yes(cells[checks])
            entries.append(Entry(cells[images], label, split, guessed, line, is_check))
    files = finder.locate([Named(x.line, x.file, x.label, x.line in exact) for x in entries])
    return _once(path, [x._replace(file=file) for x, file in zip(entries, files, strict=True)])


def is_guess(label: str, accepted: str, confidence: str) -> bool:
    """Whether a row with these cells holds a program's label. A corrected one is the user's own.

    >>> is_guess("cat", "", "0.91"), is_guess("cat", "cat", ""), is_guess("dog", "cat", "0.91")
    (True, True, False)
    """
    if accepted:
        return loosely(accepted) == loosely(label)
    return bool(re.fullmatch(r"[01]?[.,][0-9]+|[01]|[0-9.,]+ ?%", confidence))


def is_yes(cell: str) -> bool:
    """Whether a cell says so, in any of the ways that spreadsheets do."""
    return cell.lower() in ("yes", "true", "1")


def _open(path: Path, finder: ImageFinder, verbatim: bool = False) -> tables.Table | None:
    find_header = functools.partial(columns.find_header, knows=finder.knows)
    return tables.read_table(path, find_header, verbatim)


def open_table(path: Path, finder: ImageFinder, verbatim: bool = False) -> tables.Table:
    """As `tables.read_table`. One that names no image is refused."""
    if table := _open(path, finder, verbatim):
        return table
    raise UserError(
        f"No column of {path} names an image that is in {path.parent} or below it. Put the table "
        "with its images, or give it the columns path and label."
    )


def _once(path: Path, entries: list[Entry]) -> list[Entry]:
    found: dict[str, Entry] = {}
    for entry in entries:
        first = found.setdefault(os.path.realpath(entry.file), entry)
        if (first.label, first.split) != (entry.label, entry.split):
            was, now = (f"{each.label} {each.split}".strip() for each in (first, entry))
            raise UserError(
                f"Lines {first.line} and {entry.line} of {path} disagree about {entry.file}: it is "
                f"{was!r} on line {first.line}, and {now!r} on line {entry.line}. Remove one."
            )
    return [*found.values()]
