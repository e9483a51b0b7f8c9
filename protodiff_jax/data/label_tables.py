"""The one reader of a table of labelled images, for `--data`, `--support` and `--truth`."""

import os
import re
import unicodedata
import urllib.parse
from collections.abc import Container, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from protodiff_jax.data import tables
from protodiff_jax.data.split_names import named_split
from protodiff_jax.errors import UserError


class Entry(NamedTuple):
    """A table's row. The label and the split are empty where it gives none."""

    file: str
    label: str
    split: str
    line: int


def read_entries(
    path: Path, near: Sequence[Path] = (), present: Container[str] = (), labelled: bool = True
) -> list[Entry]:
    """Each image that a table names, once. If `labelled`, rows with no label are passed over."""
    columns = [tables.PATH_HEADERS, tables.LABEL_HEADERS] if labelled else [tables.PATH_HEADERS]
    table = tables.read_table(path, *columns)
    if table is None:
        wanted = "the columns path and label" if labelled else "the column path"
        raise UserError(f"{path} needs a header line with {wanted}.")
    folders = dict.fromkeys((path.parent, Path(), *near))
    found: dict[str, Entry] = {}
    missing = []
    for row in table.rows:
        if labelled and not row.cells.get(table.keys[1]):
            continue
        name, *labels = table.values(row)
        label, split = tables.composed("".join(labels)), ""
        if labelled and "split" in row.cells:
            split = named_split(row.cells["split"], f"Line {row.line} of {path}")
        places = (find_image(path, folder, name, label) for folder in folders)
        file = name if name in present else next(filter(None, places), None)
        if file is None:
            missing.append((row.line, name))
            continue
        first = found.setdefault(os.path.realpath(file), Entry(file, label, split, row.line))
        if (first.label, first.split) != (label, split):
            raise UserError(
                f"Lines {first.line} and {row.line} of {path} disagree about {name}: it is "
                f"{first.label!r} on line {first.line}, and {label!r} on line {row.line}. "
                "Remove one of them."
            )
    tables.check_found(table, missing, path.parent)
    return [*found.values()]


def find_image(table: Path, folder: Path, name: str, label: str) -> str | None:
    """Looks in `folder`, its `images`, the folder named like the table, and their class folders."""
    for spelling in _spellings(name):
        for place in ("", "images", table.stem):
            for inside in ("", label):
                file = os.path.normpath(os.path.join(folder, place, inside, spelling))
                if os.path.isfile(file):
                    return file
    return None


def _spellings(name: str) -> Iterator[str]:
    """A cell as it is, and then the names that it may stand for."""
    yield name
    yield from (unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name))
    yield name.replace("\\", "/")
    # Our tables write an awkward byte of a name as \xNN.
    raw = re.sub(rb"\\x([0-9a-f]{2})", lambda byte: bytes([int(byte[1], 16)]), name.encode())
    yield os.fsdecode(raw)
    tool = r"(?:file://|/data/local-files/\?d=|/data/upload/\d+/[0-9a-f]{8}-)(.+)"
    if address := re.fullmatch(tool, name):
        yield urllib.parse.unquote(address[1])
