"""Reading CSV tables as spreadsheets save them."""

import csv
import io
import itertools
import json
import logging
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple

from protodiff_jax.data.downloads import reading
from protodiff_jax.errors import UserError
from protodiff_jax.files import printable

SUFFIXES = (".csv", ".tsv", ".txt")
DELIMITERS = ",;\t|"
PATH_HEADERS = ("path", "filepath", "imagepath", "filename", "file", "image", "imagename")
LABEL_HEADERS = ("label", "class", "classname", "labels", "category", "choice")
_TITLE_LINES = 30
# Put after a table, they end up in a cell only if its quote is never closed.
_BLANK_LINES = "\n" * 8

logger = logging.getLogger(__name__)


class Row(NamedTuple):
    """A row's line number, for messages, and its cells by `plain` header."""

    line: int
    cells: dict[str, str]


class Table(NamedTuple):
    """A table's headers as written, the `plain` header of each column asked for, and its rows."""

    path: Path
    headers: list[str]
    keys: list[str]
    rows: list[Row]

    def values(self, row: Row) -> list[str]:
        """A row's cells in the columns asked for, none of which may be empty."""
        for key in self.keys:
            if not row.cells.get(key):
                header = next(header for header in self.headers if plain(header) == key)
                raise UserError(
                    f"Line {row.line} of {self.path} has no {header}. Fill it in or remove the "
                    "line; if it is the last, the file may be cut off."
                )
        return [row.cells[key] for key in self.keys]


def plain(header: str) -> str:
    """A header without case, spaces or punctuation.

    >>> plain(" Image Index")
    'imageindex'
    """
    return re.sub(r"[\W_]+", "", header.casefold())


def composed(name: str) -> str:
    """One spelling for names that look the same, however accents and spaces are encoded."""
    spaced = re.sub("[\0\N{NO-BREAK SPACE}]", " ", name)  # Fixed-width exports pad with NULs.
    return unicodedata.normalize("NFC", printable(spaced)).strip()


def one_spelling(names: Iterable[str], known: Iterable[str] = ()) -> dict[str, str]:
    """For each name, the spelling that stands for all that look the same: a `known` one if any.

    Names that differ only in case stay apart, with a warning.

    >>> set(one_spelling(["ble\\u0301", "blé", "blé "]).values())
    {'blé'}
    """
    distinct, alike = set(names), defaultdict(set)
    for name in distinct:
        alike[composed(name)].add(name)
    chosen = {key: key if len(found) > 1 else min(found) for key, found in alike.items()}
    earlier = {composed(name): name for name in known}
    chosen |= earlier
    by_case: dict[str, str] = {}
    for key in sorted(chosen):
        other = by_case.setdefault(key.casefold(), key)
        if other != key and not {other, key} <= earlier.keys():
            message = "%r and %r differ only in case. They are kept apart; rename one to join them."
            logger.warning(message, other, key)
    return {name: chosen[composed(name)] for name in distinct}


def read_text(path: Path) -> str:
    """A text file in UTF-8, UTF-16, or the Windows-1252 of Excel's plain CSV."""
    with reading(path, "text"):
        raw = path.read_bytes()
        try:
            return raw.decode(json.detect_encoding(raw))
        except UnicodeDecodeError:
            return raw.decode("cp1252")


def read_table(path: Path, *columns: Collection[str]) -> Table | None:
    """The table under the first line that has these columns, or None if no line near the top has.

    Each column is given as its possible `plain` headers, best first.
    """
    text = read_text(path)
    with reading(path, "a CSV table"):
        for delimiter in DELIMITERS:
            lines = io.StringIO(text + _BLANK_LINES, newline="")
            reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
            filled = filter(any, (_stripped(cells, path, reader.line_num) for cells in reader))
            for headers in itertools.islice(filled, _TITLE_LINES):
                names = [plain(header) for header in headers]
                keys = [next((key for key in column if key in names), "") for column in columns]
                if all(keys):
                    rows = [
                        Row(reader.line_num, _cells(names, cells, path, reader.line_num))
                        for cells in filled
                        if cells != headers
                    ]
                    if not rows:
                        raise UserError(f"{path} has a header and no rows.")
                    if twice := [key for key in keys if names.count(key) > 1]:
                        raise UserError(f"{path} has two {twice[0]} columns. Remove one.")
                    return Table(path, headers, keys, rows)
    return None


def _stripped(cells: list[str], path: Path, line: int) -> list[str]:
    if cells and cells[-1].endswith(_BLANK_LINES):
        start = line + 1 - len(cells[-1].splitlines())
        raise UserError(f"Line {start} of {path} opens a quote that is never closed. Close it.")
    return [cell.strip() for cell in cells]


def _cells(names: list[str], cells: list[str], path: Path, line: int) -> dict[str, str]:
    if any(cells[len(names) :]):
        raise UserError(
            f"Line {line} of {path} has more cells than the header. "
            "Put quotes around a name that holds the separator."
        )
    # Our own tables put an apostrophe before what a spreadsheet would run as a formula.
    return dict(zip(names, (re.sub(r"^'(?='*[=+@-])", "", cell) for cell in cells), strict=False))


def check_found(table: Table, missing: list[tuple[int, str]], folder: Path) -> None:
    """Refuses a table whose `missing` (line, name) pairs are not among the images of `folder`."""
    if missing:
        line, name = missing[0]
        raise UserError(
            f"{table.path} names images that are missing from {folder}: {len(missing)} in all, "
            f"first {name[:200]!r} on line {line}. Fetch them, or remove their rows."
        )
