"""The one reader of a table of labelled images, for `--data`, `--support` and `--truth`."""

import functools
import os
import re
from collections.abc import Container, Sequence
from pathlib import Path
from typing import NamedTuple

from protodiff_jax.data import columns, tables
from protodiff_jax.data.folders import files_at
from protodiff_jax.data.locating import ImageFinder, Named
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
    table = _required(path, finder)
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
    table = _required(path, finder)
    images = columns.image_column(table, finder.knows)
    labels = columns.read_labels(table, images, label_column)
    if labels is None:
        raise UserError(f"{path} names images, and has no column of labels. Add one.")
    splits, confidences = columns.split_column(table), table.find("confidence")
    checks = table.find("check")
    are_clusters = not label_column and table.headers == ["path", "cluster"]
    entries = []
    for (line, cells), label in zip(table.rows, labels, strict=True):
        confidence = "" if confidences is None else cells[confidences]
        is_guess = are_clusters or re.fullmatch(r"[01]?[.,][0-9]+|[01]|[0-9.,]+ ?%", confidence)
        if label and not (is_guess and label == "unknown"):
            if not cells[images]:
                raise UserError(
                    f"Line {line} of {path} has no {table.headers[images] or 'image'}. Fill it in, "
                    "or remove the line."
                )
            split = "" if splits is None else cells[splits]
            is_check = None if checks is None else cells[checks].lower() in ("yes", "true", "1")
            entries.append(Entry(cells[images], label, split, bool(is_guess), line, is_check))
    files = finder.locate([Named(entry.line, entry.file, entry.label) for entry in entries])
    return _once(path, [x._replace(file=file) for x, file in zip(entries, files, strict=True)])


def _open(path: Path, finder: ImageFinder) -> tables.Table | None:
    return tables.read_table(path, functools.partial(columns.find_header, knows=finder.knows))


def _required(path: Path, finder: ImageFinder) -> tables.Table:
    if table := _open(path, finder):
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
