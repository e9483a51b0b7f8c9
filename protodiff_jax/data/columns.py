"""Finds a table's header, its column of images and its labels, by what they hold."""

import contextlib
import json
import re
import shlex
from collections.abc import Callable

from protodiff_jax.data.folders import IMAGE_SUFFIXES
from protodiff_jax.data.split_names import split_of
from protodiff_jax.data.tables import Header, Row, Table
from protodiff_jax.data.text import composed, means_no_label, plain, typed_alike
from protodiff_jax.errors import UserError

# Headers settle only what the cells leave open.
PATH_HEADERS = ("path", "filepath", "imagepath", "filename", "file", "image", "imagename")
LABEL_HEADERS = ("label", "class", "classname", "labels", "category", "choice")
# Columns of our own tables that are not the label.
_BOOKKEEPING = ("split", "confidence", "alternative", "check")
# The app's table has these too. The first repeats a label while that is only a guess.
ACCEPTED, STEP = "accepted_guess", "step"
_NUMBER = re.compile(r"-?[0-9]+")
_MEASUREMENT = re.compile(r"-?[0-9]*[.,][0-9]*[1-9][0-9]*(e-?[0-9]+)?|[0-9]{4}-[0-9]{2}-[0-9]{2}.*")
# How a one-hot table, which has a column for each class, says yes or no.
_MARK = re.compile(r"(?P<yes>1([.,]0+)?(e[+-]0+)?|true)|0([.,]0+)?(e[+-]0+)?|false|", re.IGNORECASE)
_SAMPLE = 200

# Whether a cell names an image that is at hand, with its ending or without.
Knows = Callable[[str], bool]


def find_header(rows: list[Row], knows: Knows) -> Header | None:
    """The row above the first that names an image. Where there is none, columns get numbers."""
    for index, row in enumerate(rows):
        if any(map(_has_ending, row.cells)):
            return _header_above(rows, index)
        if any(plain(cell) in PATH_HEADERS for cell in row.cells):
            return Header(row.cells, index + 1)
    for index, row in enumerate(rows):
        if any(map(knows, row.cells)):
            return _header_above(rows, index)
    return None


def _header_above(rows: list[Row], first: int) -> Header:
    # A row whose image is missing is still data, as its other cells show by recurring below.
    while first and _recurs(rows[first - 1], rows[first:]):
        first -= 1
    is_wide = any(any(row.cells[1:]) for row in rows[first:])
    if first and (any(rows[first - 1].cells[1:]) or not is_wide):
        return Header(rows[first - 1].cells, first)
    return Header([f"column {number + 1}" for number in range(len(rows[first].cells))], first)


def _recurs(row: Row, others: list[Row]) -> bool:
    pairs = (
        zip(row.cells, other.cells, strict=False) for other in others if other.cells != row.cells
    )
    return any(mine and mine == theirs for pair in pairs for mine, theirs in pair)


def _has_ending(cell: str) -> bool:
    without_query = cell.partition("?")[0]
    return any(name.lower().endswith(IMAGE_SUFFIXES) for name in (cell, without_query))


def image_column(table: Table, knows: Knows) -> int:
    """The column that names the images."""
    samples = [set(table.column(index)[:_SAMPLE]) - {""} for index in range(len(table.headers))]
    columns = [index for index, cells in enumerate(samples) if any(map(_has_ending, cells))]
    named = table.find(*PATH_HEADERS)
    if named is not None and (named in columns or not columns):
        return named
    if len(columns) == 1:
        return columns[0]
    if not columns:  # Numbers of rows, or of classes, can pass for those of images.
        headers = enumerate(map(plain, table.headers))
        columns = [index for index, header in headers if header not in ("", *LABEL_HEADERS)]
    counts = {index: sum(map(knows, samples[index])) for index in columns}
    best = [index for index in columns if counts[index] == max(counts.values())]
    # Columns such as a name and a path, of the same files, are as good as each other.
    names = {tuple(re.split(r"[/\\]", cell)[-1] for cell in table.column(index)) for index in best}
    if len(names) != 1:
        raise UserError(
            f"It is not clear which column of {table.path} names the images: "
            f"{_listed(table, best or [*range(len(samples))])}. Give it the columns path and label."
        )
    return max(best, key=lambda index: sum(map(len, samples[index])))


def split_column(table: Table) -> int | None:
    """The column that says which split each image is in, if one does."""
    named = table.find("split")
    if named is not None or len(table.headers) <= 2:
        return named
    for index, header in enumerate(table.headers):
        values = set(table.column(index))
        if plain(header) not in LABEL_HEADERS and all(map(split_of, values)):
            return index
    return None


def read_labels(table: Table, images: int, label_column: str | None) -> list[str] | None:
    """Each row's label, empty where it has none. None if no column could hold labels."""
    taken = [images, split_column(table)]
    if table.find(ACCEPTED) is not None:
        taken += [table.find(ACCEPTED), table.find(STEP)]
    others = [
        index
        for index, header in enumerate(table.headers)
        if index not in taken and plain(header) not in ("", *_BOOKKEEPING)
    ]
    column = table.find(label_column or "label")
    if column is None and label_column:
        raise UserError(
            f"{table.path} has no column {label_column!r}. Give --label-column one of "
            f"{_listed(table, others)}."
        )
    if column is None and not others:
        return None
    if column is None and (marks := _one_hot_columns(table, others)):
        labels = [_marked(table, row, marks) if row.cells[images] else "" for row in table.rows]
    else:
        column = _likeliest(table, others) if column is None else column
        labels = [_single(table, row.line, row.cells[column]) for row in table.rows]
    labels = ["" if means_no_label(label) else composed(label) for label in labels]
    spelling = typed_alike(labels)
    return [spelling[label] for label in labels]


def _likeliest(table: Table, columns: list[int]) -> int:
    """Narrows the columns down, by each test that some of them pass."""
    values = {index: [cell for cell in table.column(index) if cell] for index in columns}
    tests: list[Callable[[int], object]] = [
        lambda index: plain(table.headers[index]) in LABEL_HEADERS,
        lambda index: values[index],
        lambda index: not any(map(_MEASUREMENT.fullmatch, values[index])),
        lambda index: len(set(values[index])) > 1,
        lambda index: _sounds_like_label(table.headers[index]),
        lambda index: len(set(values[index])) < len(values[index]),
        lambda index: not _numbers_another(table, index, columns),
    ]
    for test in tests:
        columns = [index for index in columns if test(index)] or columns
    if len(columns) > 1:
        raise UserError(
            f"Several columns of {table.path} could hold the labels: {_listed(table, columns)}. "
            f"Say which, as in --label-column={shlex.quote(table.headers[columns[0]])}, or give "
            "it the header `label`."
        )
    return columns[0]


def _sounds_like_label(header: str) -> bool:
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+", header)
    return any(word.lower() in LABEL_HEADERS for word in words)


def _numbers_another(table: Table, index: int, columns: list[int]) -> bool:
    """Whether a column is only the numbers of the names in another."""
    numbers = table.column(index)
    if not all(map(_NUMBER.fullmatch, filter(None, numbers))):
        return False
    for names in map(table.column, columns):
        pairs = set(zip(numbers, names, strict=True))
        if len(pairs) == len(set(numbers)) == len(set(names)) and not all(
            map(_NUMBER.fullmatch, filter(None, names))
        ):
            return True
    return False


def _one_hot_columns(table: Table, columns: list[int]) -> list[int]:
    """The columns that are mostly marks, if there are several and no other could be the label."""
    marks = []
    for index in columns:
        cells = [cell for cell in table.column(index) if cell]
        count = sum(bool(_MARK.fullmatch(cell)) for cell in cells)
        if count > 0.75 * len(cells):
            marks.append(index)
        elif _sounds_like_label(table.headers[index]) or 1 < len(set(cells)) <= len(cells) / 2:
            return []
    return marks if len(marks) > 1 else []


def _marked(table: Table, row: Row, columns: list[int]) -> str:
    """The label of a row of a one-hot table."""
    marked = []
    for index in columns:
        mark = _MARK.fullmatch(row.cells[index])
        if mark is None:
            raise UserError(
                f"Line {row.line} of {table.path} has {row.cells[index][:40]!r} under "
                f"{table.headers[index]!r}. Write 0 or 1, or remove the line."
            )
        if mark["yes"]:
            marked.append(table.headers[index])
    return _only(table, row.line, marked, ", or name one column with --label-column")


def _single(table: Table, line: int, cell: str) -> str:
    """A cell's label. Labelling tools write a list, in JSON, where there may be several."""
    value = cell
    if cell.startswith(("[", "{")):
        with contextlib.suppress(ValueError):
            value = json.loads(cell.replace("'", '"') if '"' not in cell else cell)
    if isinstance(value, str):
        return value
    choices = value.get("choices") if isinstance(value, dict) else value
    if not isinstance(choices, list) or not all(isinstance(x, str | int) for x in choices):
        raise UserError(
            f"Line {line} of {table.path} has {cell[:60]} where a class's name should be. Export "
            "labels of whole images, or name another column with --label-column."
        )
    return _only(table, line, [str(choice) for choice in choices])


def _only(table: Table, line: int, labels: list[str], other_cure: str = "") -> str:
    if len(labels) > 1:
        raise UserError(
            f"Line {line} of {table.path} gives an image several labels: {', '.join(labels[:5])}. "
            f"An image can have only one class. Keep one{other_cure}."
        )
    return labels[0] if labels else ""


def _listed(table: Table, columns: list[int]) -> str:
    return ", ".join(repr(table.headers[index]) for index in columns[:8])
