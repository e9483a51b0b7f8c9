"""Finds the image that a table's cell names. It never guesses between different files."""

import functools
import os
import re
import unicodedata
import urllib.parse
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from protodiff_jax.data.archives import real_path, unpacked
from protodiff_jax.data.folders import IMAGE_SUFFIXES, is_litter
from protodiff_jax.data.images import digest
from protodiff_jax.data.split_names import split_of_folder
from protodiff_jax.data.text import loosely
from protodiff_jax.errors import UserError

# How many folders deep images are searched for.
_DEPTH = 4
# A table in a folder of such a name is about the images beside that folder.
_TABLE_FOLDERS = re.compile(r"splits?|annotations?|labels|.*ground_?truth", re.IGNORECASE)
_ADDRESS = re.compile(r"/data/local-files/\?d=(.+)|((?:[a-z0-9]+://|/data/upload/)[^?]+).*")
_ABSOLUTE = re.compile(r"/|[A-Za-z]:/")


class Named(NamedTuple):
    """What a row says about its image. An `exact` name is a path from the table's folder."""

    line: int
    name: str
    label: str
    exact: bool = False


class ImageFinder:
    """Looks first where a table's own images belong, and then all around it.

    Args:
      table: the table's path.
      near: further folders to search, such as that of the queries.
      present: names that need no file, such as those of vectors.
    """

    def __init__(
        self, table: Path, near: Sequence[Path] = (), present: Container[str] = ()
    ) -> None:
        self._table, self._near, self._present = table, near, present
        self._homes = [table.parent]
        if _TABLE_FOLDERS.fullmatch(table.absolute().parent.name):
            self._homes.append(Path(os.path.normpath(table.parent / "..")))
        others = {os.path.abspath(folder) for folder in near}
        self._own = []
        for home in self._homes:
            self._own += [os.path.normpath(home), os.path.normpath(home / table.stem)]
            if os.path.abspath(home / "images") not in others:
                self._own.append(os.path.normpath(home / "images"))

    def knows(self, name: str) -> bool:
        """Whether a cell names some image."""
        return bool(name) and bool(self.beside(name, "") or self._search(name, ""))

    def beside(self, name: str, label: str) -> str | None:
        """The file in the table's folder, in `images` or one named like the table, or in their
        class folders. A path with folders may also start from the working directory."""
        if name in self._present:
            return name
        places = [os.path.join(place, inner) for place in self._own for inner in ("", label)]
        for spelling in _spellings(name):
            for place in [*places, "."] if "/" in spelling else places:
                file = os.path.normpath(os.path.join(place, spelling))
                if os.path.isfile(real_path(file)):
                    return file
        own = {os.path.normpath(place) for place in places}
        found = [
            file for file in self._search(name, label) if (os.path.dirname(file) or ".") in own
        ]
        return found[0] if len(found) == 1 else None

    def locate(self, rows: Sequence[Named]) -> list[str]:
        """Each row's file. A missing one is refused, and so is a name that fits several."""
        own = [self._exactly(x.name) if x.exact else self.beside(x.name, x.label) for x in rows]
        if all(own):
            return [file for file in own if file]
        fits = []
        for row, file in zip(rows, own, strict=True):
            # The images are not all where they belong, so a bare name may be there by chance.
            is_sure = file and (row.name in self._present or re.search(r"[/\\]", row.name))
            others = [] if is_sure or row.exact else self._search(row.name, row.label)
            fits.append(_different([file, *others] if file else others))
        if missing := [row for row, files in zip(rows, fits, strict=True) if not files]:
            raise UserError(
                f"{self._table} names images that are missing from {self._table.parent}: "
                f"{len(missing)} in all, first {missing[0].name[:200]!r} on line "
                f"{missing[0].line}. Fetch them, or remove their rows."
            )
        for row, files in zip(rows, fits, strict=True):
            if len(files) > 1:
                raise UserError(
                    f"{row.name!r} on line {row.line} of {self._table} fits several files: "
                    f"{', '.join(files[:5])}. Write the folder before each name, or move the table "
                    "into the folder that it is about."
                )
        return [files[0] for files in fits]

    def _exactly(self, name: str) -> str | None:
        files = (os.path.normpath(self._table.parent / each) for each in _spellings(name))
        return next((x for x in files if x in self._present or os.path.isfile(real_path(x))), None)

    def _search(self, name: str, label: str) -> list[str]:
        """Every file that a name could stand for."""
        address = _ADDRESS.fullmatch(name)
        path = (
            urllib.parse.unquote(address[1] or address[2]) if address else name.replace("\\", "/")
        )
        folder, _, base = path.rpartition("/")
        files = next((self._index[key] for key in _keys_sought(base) if key in self._index), [])
        if address or _ABSOLUTE.match(path):
            files = [] if not address and os.path.isdir(folder) else _moved(folder, files)
        elif folder:
            wanted = _folders(folder)
            files = [file for file in files if _shared(wanted, file) == len(wanted)]
            joined = (
                os.path.join(start, path) for near in self._near for start in (near, near.parent)
            )
            files += [os.path.normpath(file) for file in joined if os.path.isfile(file)]
        return _in_class_folder(files, label)

    @functools.cached_property
    def _index(self) -> dict[str, list[str]]:
        """The images around the table, under every key that leads to them."""
        deep, shallow = [*self._homes, *self._near], [Path()]
        for near in self._near:
            shallow.append(near.parent)
            # If a name fits a query, it matters whether it also fits a training image.
            deep += [each for each in near.parent.glob("*/") if split_of_folder(each.name)]
        found = [file for folder in deep for file in _walk(folder, _DEPTH)]
        found += [file for folder in shallow for file in _walk(folder, 0)]
        index, seen = defaultdict(list), set()
        for file in found:
            if (whole := os.path.abspath(file)) not in seen:
                seen.add(whole)
                for key in _keys(os.path.basename(file)):
                    index[key].append(file)
        return dict(index)


def _walk(top: Path, depth: int) -> Iterator[str]:
    """The files that are named as images, in the folders that can be listed."""
    real, shown = unpacked(top)
    for folder, inner, files in os.walk(real, followlinks=True):
        below = len(Path(folder).parts) - len(real.parts)
        inner[:] = sorted(name for name in inner if below < depth and not is_litter(name))
        for name in sorted(files):
            if name.lower().endswith(IMAGE_SUFFIXES) and not is_litter(name):
                yield shown(os.path.normpath(os.path.join(folder, name)))


def _spellings(name: str) -> dict[str, None]:
    """A cell as it is, and then as it may have been before it was saved."""
    # Our tables write an awkward byte of a name as \xNN.
    raw = re.sub(rb"\\x([0-9a-f]{2})", lambda byte: bytes([int(byte[1], 16)]), os.fsencode(name))
    forms = [unicodedata.normalize(form, name) for form in ("NFC", "NFD")]
    spellings = [name, *forms, name.replace("\\", "/"), os.fsdecode(raw)]
    if name.startswith("file://"):
        spellings.append(urllib.parse.unquote(name.removeprefix("file://")))
    return dict.fromkeys(spelling for spelling in spellings if "\0" not in spelling)


def _keys(file_name: str) -> set[str]:
    """A name with and without its ending, exactly and roughly, and as an upload."""
    name = unicodedata.normalize("NFC", file_name)
    stem = os.path.splitext(name)[0]
    return {name, stem, _roughly(name), _roughly(stem), _as_upload(name)}


def _keys_sought(name: str) -> list[str]:
    """The keys to try for a cell, best first. Label Studio puts a code before an upload's name."""
    name = unicodedata.normalize("NFC", name)
    keys = [name, _roughly(name)]
    if upload := re.fullmatch(r"[0-9a-f]{8}-(.+)", name):
        keys.append(_as_upload(upload[1]))
    return keys


def _roughly(name: str) -> str:
    """Without the case that Windows ignores, and the leading zeros that a spreadsheet drops."""
    return f"roughly/{name.lstrip('0') if name.isdecimal() else name.casefold()}"


def _as_upload(name: str) -> str:
    return "upload/" + re.sub(r"[^-\w.]", "", name.replace(" ", "_"))


def _folders(folder: str) -> list[str]:
    names = unicodedata.normalize("NFC", folder).casefold().split("/")
    return [name for name in names if name not in ("", ".", "..")]


def _shared(wanted: list[str], file: str) -> int:
    """How many of the innermost folders are the file's too."""
    own = _folders(Path(file).absolute().parent.as_posix())
    return len(os.path.commonprefix([wanted[::-1], own[::-1]]))


def _moved(folder: str, files: list[str]) -> list[str]:
    """Of the files with the name of one on another machine, those whose folders agree best."""
    wanted = _folders(folder)
    split = _split_in(wanted)
    files = [file for file in files if not split or _split_in(_folders(file)[:-1]) in (None, split)]
    most = max((_shared(wanted, file) for file in files), default=0)
    return [file for file in files if _shared(wanted, file) == most]


def _split_in(folders: list[str]) -> str | None:
    """The split of the innermost folder or, past a class's folder, of the next."""
    return next(filter(None, map(split_of_folder, folders[:-3:-1])), None)


def _in_class_folder(files: list[str], label: str) -> list[str]:
    """Drops a file if a folder beside its own is named as the label, and has the name too."""
    if len(files) < 2:
        return files
    named = [file for file in files if loosely(Path(file).parent.name) == loosely(label)]
    above = {Path(file).parent.parent for file in named}
    return [file for file in files if file in named or Path(file).parent.parent not in above]


def _different(files: list[str]) -> list[str]:
    """The first of each set of exact copies."""
    if len(files := [*dict.fromkeys(files)]) < 2:
        return files
    firsts: dict[bytes, str] = {}
    for file in filter(lambda file: os.path.isfile(real_path(file)), files):
        firsts.setdefault(digest(file), file)
    return [*firsts.values()]
