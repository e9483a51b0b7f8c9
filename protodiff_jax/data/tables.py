"""Tables as spreadsheets and other tools save them: CSV, Excel's workbooks, and JSON records."""

import contextlib
import csv
import io
import json
import re
import warnings
import zipfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from protodiff_jax.data.archives import check_unpacked_size
from protodiff_jax.data.arrays import as_text
from protodiff_jax.data.downloads import reading
from protodiff_jax.data.text import plain, read_text
from protodiff_jax.errors import UserError

_WORKBOOKS, _RECORDS = (".xlsx", ".xlsm"), (".jsonl", ".ndjson", ".json")
SUFFIXES = (".csv", ".tsv", ".txt", *_WORKBOOKS, *_RECORDS)
# How R, Excel, pandas and databases write an empty cell in CSV. In quotes, these are text.
MISSING = ("NA", "N/A", "#N/A", "<NA>", "NaN", "nan", "NULL")
_DELIMITERS = ",;\t|"
# The header is looked for in so many rows, or characters, at the top.
_HEAD_ROWS, _HEAD_CHARACTERS = 60, 100_000
# Put after a table, it ends up in a longer cell only if a quote is never closed.
_END = "\ue000"


class NoRows(UserError):
    """A table is only a header."""


class Row(NamedTuple):
    """A row's line number, for messages, and its cells."""

    line: int
    cells: list[str]


class Header(NamedTuple):
    """The columns' names, and how many rows come before the first row of data."""

    names: list[str]
    rows_above: int


class Table(NamedTuple):
    """Rows that each have a cell for every header, and the `titles` that stand above that."""

    path: Path
    headers: list[str]
    rows: list[Row]
    titles: Sequence[Row] = ()

    def column(self, index: int) -> list[str]:
        """A column's cells."""
        return [row.cells[index] for row in self.rows]

    def find(self, *names: str) -> int | None:
        """The column with the first of these headers that any has, whatever their case."""
        headers = [plain(header) for header in self.headers]
        for name in map(plain, names):
            if headers.count(name) > 1:
                raise UserError(f"{self.path} has two {name} columns. Remove one.")
            if name in headers:
                return headers.index(name)
        return None


# From a table's first rows to its header. None if it is not the kind of table that is wanted.
FindHeader = Callable[[list[Row]], Header | None]


def header_with(*names: str) -> FindHeader:
    """Finds the first row that has one of these `plain` headers."""

    def find(rows: list[Row]) -> Header | None:
        for index, row in enumerate(rows):
            if any(plain(cell) in names for cell in row.cells):
                return Header(row.cells, index + 1)
        return None

    return find


def read_table(path: Path, find_header: FindHeader, verbatim: bool = False) -> Table | None:
    """The table under its header, without blank rows. None if no header is found.

    If `verbatim`, a CSV file's cells keep their apostrophes, and their words for a missing value.
    """
    suffix = path.suffix.lower()
    if suffix in _WORKBOOKS:
        sheets = _sheets(path)
    elif suffix in _RECORDS:
        sheets = [_records(path)]
    else:
        sheets = [_csv(path, find_header, verbatim)]
    found = [(header, rows) for rows in sheets if (header := find_header(rows[:_HEAD_ROWS]))]
    if len(found) > 1:
        raise UserError(f"{path} has a table on several sheets. Save one of them by itself.")
    return _table(path, *found[0]) if found else None


def _table(path: Path, header: Header, rows: list[Row]) -> Table:
    names, width = header.names, len(header.names)
    titles = rows[: max(header.rows_above - 1, 0)]
    rows = [row for row in rows[header.rows_above :] if row.cells != names]
    if not rows:
        raise NoRows(f"{path} has a header and no rows.")
    long = [row for row in rows if any(row.cells[width:])]
    # A last column of extras may run on, as the attributes in FEAT's tables do in every row.
    if long and (width <= 2 or len(long) < len(rows)):
        raise UserError(
            f"Line {long[0].line} of {path} has more cells than the header. "
            "Put quotes around a name that holds the separator."
        )
    padded = [Row(line, cells[:width] + [""] * (width - len(cells))) for line, cells in rows]
    return Table(path, names, padded, titles)


def _csv(path: Path, find_header: FindHeader, verbatim: bool) -> list[Row]:
    """The rows under the delimiter that gives the widest header."""
    text = read_text(path)

    def width(delimiter: str) -> int:
        head = [*_split(text[:_HEAD_CHARACTERS], delimiter)][:_HEAD_ROWS]
        header = find_header(head)
        if header is None:
            return 0
        # A wrong delimiter can make a wide row of a title, and then leaves the rows below narrow.
        below = (len(row.cells) for row in head[header.rows_above :])
        return min(len(header.names), max(below, default=1))

    with reading(path, "a CSV table"):
        rows = [*_split(f"{text}\n{_END}", max(_DELIMITERS, key=width), verbatim)]
    last = rows.pop()
    if last.cells != [_END]:
        raise UserError(f"Line {last.line} of {path} opens a quote that is never closed. Close it.")
    return rows


def _split(text: str, delimiter: str, verbatim: bool = False) -> Iterator[Row]:
    # The csv module does not tell which cells had quotes, so the missing ones are emptied first.
    inside, words = f"[^{delimiter}\r\n]", "|".join(map(re.escape, MISSING))
    quoted_or_missing = f'(?<!{inside}) *(?:("(?:[^"]|"")*+")|(?:{words}) *(?!{inside}))'
    lines = io.StringIO(text if verbatim else re.sub(quoted_or_missing, r"\1", text), newline="")
    reader, line = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), 1
    for cells in reader:
        cells = [cell.strip() for cell in cells]
        if not verbatim:
            # Our own tables put an apostrophe before what a spreadsheet would run as a formula.
            cells = [re.sub(r"^'(?='*[=+@-])", "", cell) for cell in cells]
        if any(cells):
            yield Row(line, cells)
        line = reader.line_num + 1


def _sheets(path: Path) -> list[list[Row]]:
    import openpyxl

    sheets = []
    with reading(path, "an Excel workbook"), warnings.catch_warnings(action="ignore"):
        with zipfile.ZipFile(path) as packed:
            check_unpacked_size(path, sum(member.file_size for member in packed.infolist()))
        workbook = openpyxl.load_workbook(path, read_only=True, data_only=True)
        with contextlib.closing(workbook):
            for sheet in workbook.worksheets:
                sheet.reset_dimensions()  # Some programs state a wrong size.
                rows = (
                    Row(line, ["" if cell.data_type == "e" else _text(cell.value) for cell in row])
                    for line, row in enumerate(sheet.iter_rows(), 1)
                )
                sheets.append([row for row in rows if any(row.cells)])
    return sheets


def _records(path: Path) -> list[Row]:
    """JSON objects, in a list or one after another. Their keys become the first row."""
    text, decoder = read_text(path), json.JSONDecoder()
    records: dict[int, dict[str, Any]] = {}
    with reading(path, "a list of JSON records"):
        line, start, end = 1, 0, 0
        while opening := re.compile(r"[^\s\[\],]").search(text, end):
            line += text.count("\n", start, opening.start())
            start = opening.start()
            record, end = decoder.raw_decode(text, start)
            records[start] = {"": line} | record
    keys = [*dict.fromkeys(key for record in records.values() for key in record if key)]
    rows = [Row(each[""], [_text(each.get(key)) for key in keys]) for each in records.values()]
    return [Row(0, keys), *rows]


def _text(value: object) -> str:
    if value is None or value != value:  # Nothing, or NaN.
        return ""
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    return (as_text(value) if isinstance(value, float) else str(value)).strip()
