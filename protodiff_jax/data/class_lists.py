"""Lists of the classes in each split: what `--splits` points at."""

import json
import logging
import re
from collections.abc import Collection
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from protodiff_jax.data.arrays import as_text
from protodiff_jax.data.columns import LABEL_HEADERS
from protodiff_jax.data.downloads import reading
from protodiff_jax.data.examples import HELD_OUT, Parts
from protodiff_jax.data.folders import files_at
from protodiff_jax.data.split_names import SPELLINGS, by_split, split_of
from protodiff_jax.data.tables import Header, Row, header_with, read_table
from protodiff_jax.data.text import composed, plain, read_text
from protodiff_jax.errors import UserError

_LIST = r"(.*[-_.])?{split}([-_]classes)?\.(txt|csv|tsv|xlsx|json)"

logger = logging.getLogger(__name__)


class ClassLists(NamedTuple):
    """The class names of each split.

    Attributes:
      source: the value of `--splits` that picks just these lists.
      classes: by split, each class's name and its group, if it has one.
      novel: the lists are `base` and `novel`, whose test images are ImageNet's validation images.
    """

    source: Path
    classes: dict[str, dict[str, str | None]]
    novel: bool = False

    def absent(self, present: Collection[str]) -> list[str]:
        """The listed classes that are not among the `present` ones."""
        known = {composed(name) for name in present}
        return [name for names in self.classes.values() for name in names if name not in known]


def find_class_lists(path: Path, with_json: bool = True) -> list[ClassLists]:
    """Every set of lists at `path`: a folder, one list, or a prefix (`lists/tiered`)."""
    sets: dict[Path, list[Path]] = {}
    folder = path if path.is_dir() else path.parent
    for file in files_at(folder) if folder.is_dir() else []:
        if file.suffix.lower() == ".json" and not _is_file_list(file):
            if with_json:
                sets[file] = [file]
        elif split_of(file.name, _LIST):
            prefix = re.sub(r"(?i)[-_.]?[a-z]+([-_]classes)?$", "", file.stem)
            sets.setdefault(folder / prefix, []).append(file)
    found = (
        _read_json(source) if files == [source] else _read_set(source, files)
        for source, files in sets.items()
        if path in (folder, source, *files)
    )
    return [lists for lists in found if lists]


def choose_class_lists(path: Path, present: Collection[str], name: str) -> ClassLists:
    """The set of lists at `path` that fits data with these classes and this name."""
    sets = find_class_lists(path)
    if not sets:
        fault = "has no class lists" if path.exists() else "does not exist"
        raise UserError(
            f"--splits={path} {fault}. Give a folder with train.txt, val.txt and test.txt, "
            "each with one class a line."
        )
    fitting = [lists for lists in sets if not lists.absent(present)]
    # A lone list beside a whole set, such as Ren's `old_train.csv`, is no rival to it.
    fitting = [lists for lists in fitting if len(lists.classes) > 1] or fitting
    named = [each for each in fitting or sets if plain(name).startswith(plain(each.source.stem))]
    if len(fitting) > 1 and len(named) != 1:
        choices = " or ".join(f"--splits={lists.source}" for lists in fitting)
        raise UserError(f"Several sets of lists in {path} fit the data. Give {choices}.")
    return max(
        named or fitting or sets,
        key=lambda lists: sum(map(len, lists.classes.values())) - len(lists.absent(present)),
    )


def apply_class_lists(parts: Parts, lists: ClassLists) -> Parts:
    """Splits the examples again, by class. Classes that no list names are left out."""
    result: Parts = {}
    for split, groups in lists.classes.items():
        held_out = lists.novel and split == "test" and HELD_OUT in parts
        if held_out and not parts[HELD_OUT]:
            raise UserError(
                f"The test images of {lists.source} are those in ImageNet's val, which is not "
                "sorted by class. Move them into a folder for each class, as in train."
            )
        result[split] = [
            example._replace(group=groups[label] or example.group)
            for source, part in parts.items()
            if (source == HELD_OUT) == held_out
            for example in part
            if (label := composed(example.label)) in groups
        ]
    if absent := lists.absent({example.label for part in result.values() for example in part}):
        sample = next(part[0].label for part in parts.values() if part)
        raise UserError(
            f"The lists at {lists.source} name classes that the data lacks: {len(absent)} in all, "
            f"first {absent[0][:80]!r}. The data's classes have names like {sample!r}."
        )
    return result


def _read_json(path: Path) -> ClassLists | None:
    with reading(path, "JSON"):
        record = json.loads(read_text(path))
        listed = {
            key.lower(): {composed(as_text(name)): None for name in names}
            for key, names in (record.items() if isinstance(record, dict) else ())
            if key.lower() in SPELLINGS and isinstance(names, list) and names
        }
    classes: dict[str, dict[str, str | None]] = {
        SPELLINGS[key]: dict(names) for key, names in listed.items()
    }
    return ClassLists(path, classes, novel="novel" in listed) if classes else None


def _read_set(source: Path, files: list[Path]) -> ClassLists | None:
    classes = {}
    for split, file in by_split(files, _LIST).items():
        if names := _read_list(file) if file.stat().st_size else {}:
            classes[split] = names
        else:
            logger.warning("%s is empty, so the %s split has no classes.", file, split)
    return ClassLists(source, classes) if classes else None


def _is_file_list(path: Path) -> bool:
    """Whether a JSON file is one split's own, and not a record of several."""
    if not split_of(path.name, _LIST):
        return False
    raw = path.read_bytes().replace(b"\0", b"")  # Which makes UTF-16 searchable too.
    return b'"image_labels"' in raw or b'"class_roots"' in raw


def _read_file_list(path: Path) -> dict[str, str | None]:
    """The folders of EasyFSL's `class_roots`, or those that hold the `image_names`.

    The files' lists of names may be others than the folders', or hold the other splits' too.
    """
    with reading(path, "a list of class_roots or of image_names"):
        record = json.loads(read_text(path))
        if "class_roots" in record:
            folders = [PureWindowsPath(root) for root in record["class_roots"]]
        else:
            folders = [PureWindowsPath(image).parent for image in record["image_names"]]
    return {composed(folder.name): None for folder in folders}


def _read_list(path: Path) -> dict[str, str | None]:
    """A class a line; rows of `class,group`; a table's `label` column; or a JSON list of files."""
    if path.suffix.lower() == ".json":
        return _read_file_list(path)
    if path.suffix.lower() == ".txt":
        lines = [line.strip() for line in read_text(path).splitlines() if line.strip()]
        # Some Omniglot lists name each quarter turn of a character.
        turn = re.compile(r"(?<=character\d\d)/rot\d{3}$")
        return {composed(turn.sub("", line.replace("\\", "/")).rstrip("/")): None for line in lines}
    table = read_table(path, _list_header)
    if table is None:
        return {}
    if (column := table.find(*LABEL_HEADERS)) is not None:
        return {composed(name): None for name in table.column(column) if name}
    if not all(table.column(0)):
        raise UserError(f"{path} has a row with a group and no class. Fill it in, or remove it.")
    return {
        composed(cells[0]): composed(cells[1]) if cells[1:] else None for _, cells in table.rows
    }


def _list_header(rows: list[Row]) -> Header | None:
    """A row that names a column of labels, or none. Lone cells above rows of groups are titles."""
    if not rows:
        return None
    if header := header_with(*LABEL_HEADERS)(rows):
        return header
    titles = 0
    while any(rows[-1].cells[1:]) and not any(rows[titles].cells[1:]):
        titles += 1
    return Header([""] * max(len(row.cells) for row in rows[titles:]), titles)
