"""The table of labels as the app reads and writes it. The user's other rows and columns stay.

It is the table that `--support` reads, with three more columns: `check` marks the images that were
drawn at random, `accepted_guess` repeats a label that is only a guess, and `step` numbers the
change that last set the row.
"""

import functools
import os
import re
from collections import UserString
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from protodiff_jax.app.images import key_of
from protodiff_jax.data import columns, label_tables, tables, text
from protodiff_jax.data.locating import ImageFinder, Named
from protodiff_jax.errors import UserError
from protodiff_jax.files import printable, write_csv

_COLUMNS = ("label", "check", columns.ACCEPTED, "confidence", columns.STEP)


class Mark(NamedTuple):
    """What is recorded of one image.

    Attributes:
      check: it was drawn at random.
      guess: the label was accepted without a look at this image.
      confidence: of the classifier in that guess, if it was accepted for that reason.
    """

    label: str = ""
    check: bool = False
    guess: bool = False
    confidence: str = ""

    @property
    def own(self) -> bool:
        """Whether the user gave this image its label."""
        return bool(self.label) and not self.guess


class Row(NamedTuple):
    """A row's cells, and what they say. `write_csv` leaves a `UserString` as it is."""

    cells: list[str | UserString]
    mark: Mark
    step: int


@dataclass(frozen=True)
class Table:
    """Rows by their image's `key_of`, or by their line if they name none.

    Attributes:
      titles: the rows above the header.
      places: the columns of the image, and then of `_COLUMNS`.
    """

    path: Path
    titles: list[list[str]] = field(default_factory=list)
    headers: tuple[str, ...] = ("path", *_COLUMNS)
    places: tuple[int, ...] = tuple(range(1 + len(_COLUMNS)))
    rows: dict[str, Row] = field(default_factory=dict)

    @functools.cached_property
    def marks(self) -> dict[str, Mark]:
        """Those of the images that have a label."""
        return {file: row.mark for file, row in self.rows.items() if row.mark.label}

    @functools.cached_property
    def last_step(self) -> int:
        """The number of the latest change that it holds."""
        return max((row.step for row in self.rows.values()), default=0)

    def mark(self, file: str) -> Mark:
        """An empty one if the image has no row."""
        return self.rows[file].mark if file in self.rows else Mark()

    def says(self, file: str) -> str | None:
        """An image's label, which may be empty. None if it has no row."""
        return self.rows[file].mark.label if file in self.rows else None

    def with_marks(self, marks: Mapping[str, Mark], step: int) -> "Table":
        """The table after one change."""
        rows = dict(self.rows)
        for file, mark in marks.items():
            cells = [*(rows[file].cells if file in rows else [""] * len(self.headers))]
            name = _spelt(os.path.relpath(file, self.path.parent))
            check, guess = "yes" if mark.check else "", mark.label if mark.guess else ""
            values = name, mark.label, check, guess, mark.confidence, str(step)
            for place, value in zip(self.places, values, strict=True):
                cells[place] = value
            rows[file] = Row(cells, mark, step)
        return replace(self, rows=rows)

    def write(self) -> None:
        """Replaces the file, atomically."""
        first, *others = [*self.titles, [*self.headers]]
        write_csv(self.path, first, [*others, *(row.cells for row in self.rows.values())])


def read(path: Path, folder: Path, classes: Iterable[str]) -> Table:
    """Reads the file. A label that a spreadsheet has respelt, as 007 to 7, is its class again."""
    finder = ImageFinder(path, [folder])
    try:
        found = label_tables.open_table(path, finder) if path.stat().st_size else None
    except tables.NoRows:
        found = None
    if found is None:
        return Table(path)
    images = columns.image_column(found, finder.knows)
    labels = columns.read_labels(found, images, None) or [""] * len(found.rows)
    spelling = text.as_known(labels, classes)

    headers, places = [*found.headers], [images]
    for name in _COLUMNS:
        place = found.find(name)
        places.append(len(headers) if place is None else place)
        if place is None:
            headers.append(name)
    theirs = set(range(len(found.headers))) - set(places)
    written = dict(label_tables.open_table(path, finder, verbatim=True).rows) if theirs else {}
    rows: dict[str, Row] = {}
    for (line, cells), label in zip(found.rows, map(spelling.__getitem__, labels), strict=True):
        cells = cells + [""] * (len(headers) - len(cells))
        name, _, check, accepted, confidence, step = (cells[place] for place in places)
        guess = label_tables.is_guess(label, accepted, confidence)
        mark = Mark(label, label_tables.is_yes(check), guess, confidence if guess else "")
        cells[places[1]] = label
        file = key_of(_locate(finder, Named(line, name, label, bool(step)), path), folder)
        if not name or (file in rows and not label):
            file = f"line {line}"
        if file in rows and rows[file].mark.label not in ("", label):
            raise UserError(
                f"{path} has two rows for {name}: one says {rows[file].mark.label!r}, and line "
                f"{line} says {label!r}. Remove one."
            )
        kept = [
            UserString(written[line][x]) if x in theirs else cells[x] for x in range(len(cells))
        ]
        rows[file] = Row(kept, mark, int(step) if step.isdecimal() else 0)
    return Table(path, [row.cells for row in found.titles], tuple(headers), tuple(places), rows)


def _locate(finder: ImageFinder, named: Named, table: Path) -> str | Path:
    """An image that is missing may come back, so it has the place that its name says."""
    try:
        return finder.locate([named])[0]
    except UserError:
        return table.parent / named.name.replace("\0", "")


def _spelt(name: str) -> str:
    """A reader strips spaces around a cell, and an apostrophe, so those are written as bytes."""

    def as_bytes(found: re.Match[str]) -> str:
        return "".join(f"\\x{byte:02x}" for byte in found[0].encode())

    return re.sub(r"^[\s']|\s\Z", as_bytes, printable(name))
