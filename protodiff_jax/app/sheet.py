"""The labels and classes of a collection. A change is on disk before it counts.

The table may be edited at the same time. A spreadsheet saves the rows that it read earlier, so the
changes that came after its latest `step` are put back, unless it gave that image a new label.
"""

import contextlib
import os
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from protodiff_jax.app import table
from protodiff_jax.app.table import Mark, Table
from protodiff_jax.data.text import composed, loosely, means_no_label
from protodiff_jax.errors import UserError, counted
from protodiff_jax.files import check_writable, read_json, write_json
from protodiff_jax.labelling.saving import locked

FORMAT = 1
LONGEST_NAME = 200
# Another program may write in place, so a file is read only once it has been still for so long.
_SETTLING_SECONDS = 0.2
# A class's place is its key, so one that is removed leaves an empty name.
Classes = tuple[str, ...]


class Change(NamedTuple):
    """One step that can be undone: marks and classes, as they were and as they became."""

    before: Mapping[str, Mark]
    after: Mapping[str, Mark]
    classes_before: Classes
    classes_after: Classes

    def reversed(self) -> "Change":
        """The change that undoes this one."""
        return Change(self.after, self.before, self.classes_after, self.classes_before)


class Sheet:
    """The table at `path`, of images in `folder`. The classes are in a hidden file beside it.

    `table` and `classes` are replaced and never changed, so any thread can read them.
    """

    def __init__(self, path: Path, folder: Path) -> None:
        if path.suffix.lower() != ".csv":
            raise UserError(f"{path} is not named as a CSV file. Give --labels=FILE.csv.")
        check_writable(path)
        self.table, self.notice = Table(path), ""
        self.classes: Classes = ()
        self.done: list[Change] = []
        self.undone: list[Change] = []
        self._folder, self._classes_file = folder, path.with_name(f".{path.name}.json")
        self._lock = threading.Lock()
        self._stamps: tuple[object, object] = None, None
        self._earlier_labels: dict[str, set[str | None]] = defaultdict(lambda: {None})
        with locked(path):
            self._take_in(self._stamps_now())

    def refresh(self) -> bool:
        """Takes in what another program has saved. It says whether there was anything."""
        stamps = self._stamps
        with self._editing():
            return stamps != self._stamps

    def label(self, marks: Mapping[str, Mark], replace: bool = True) -> None:
        """Labels images, or takes labels away. Without `replace`, one that has a label keeps it."""
        with self._editing():
            for name in {mark.label for mark in marks.values()} - {""}:
                self._require(name)
            new = {}
            for file, mark in marks.items():
                old = self.table.mark(file)
                if replace or not old.label:
                    new[file] = mark._replace(check=mark.check or old.check)
            self._change(new, self.classes)

    def accept(self, marks: Mapping[str, Mark]) -> int:
        """Puts these guesses in place of those accepted by their confidence. Counts those put."""
        with self._editing():
            known = self.table.marks
            new = {file: Mark(check=old.check) for file, old in known.items() if old.confidence}
            for file, mark in marks.items():
                if mark.label in self.classes and (file in new or file not in known):
                    new[file] = mark._replace(check=self.table.mark(file).check)
            self._change(new, self.classes)
            return sum(bool(mark.label) for mark in new.values())

    def add_class(self, name: str) -> None:
        """Adds a class, and labels nothing."""
        with self._editing():
            name = _checked(name)
            if twin := self._twin(name):
                raise UserError(f"There is a class {twin!r} already.")
            self._change({}, (*self.classes, name))

    def rename(self, old: str, new: str | None) -> None:
        """The name of another class merges the two. None removes the class, and its labels."""
        with self._editing():
            self._require(old)
            name = "" if new is None else _checked(new)
            twin = self._twin(name, apart_from=old)
            label = twin or name
            marks = {
                file: mark._replace(label=label) if label else Mark(check=mark.check)
                for file, mark in self.table.marks.items()
                if mark.label == old
            }
            in_its_place = "" if twin else name
            self._change(marks, tuple(in_its_place if x == old else x for x in self.classes))

    def undo(self) -> list[str]:
        """Takes the latest change back, and returns its images."""
        return self._take_back(self.done, self.undone)

    def redo(self) -> list[str]:
        """Takes the latest undoing back, and returns its images."""
        return self._take_back(self.undone, self.done)

    def _take_back(self, changes: list[Change], opposites: list[Change]) -> list[str]:
        with self._editing():
            if not changes:
                return []
            before, after, classes_before, classes_after = changes[-1]
            # What has been changed in the file since then stays as it is.
            marks = {x: before[x] for x in after if self.table.mark(x) == after[x]}
            added = tuple(name for name in self.classes if name not in classes_after)
            self._store(self.table, marks, classes_before + added)
            opposites.append(changes.pop().reversed())
            return [*marks]

    def _change(self, marks: Mapping[str, Mark], classes: Classes) -> None:
        after = {file: mark for file, mark in marks.items() if mark != self.table.mark(file)}
        if after or classes != self.classes:
            before = {file: self.table.mark(file) for file in after}
            change = Change(before, after, self.classes, classes)
            self._store(self.table, after, classes)
            self.done.append(change)
            self.undone.clear()
            self.notice = ""

    def _store(self, start: Table, marks: Mapping[str, Mark], classes: Classes) -> None:
        """Writes `start` with these marks. If that fails, nothing has changed."""
        new = start.with_marks(marks, max(start.last_step, self.table.last_step) + 1)
        classes = _with_labels(classes, new)
        try:
            write_json(self._classes_file, {"format": FORMAT, "classes": classes})
            if marks:
                new.write()
        except OSError as error:
            raise UserError(
                f"Cannot write {new.path}: {error.strerror}. If a spreadsheet has it open, close "
                "it there. Then make the change again."
            ) from error
        for file in marks:
            self._earlier_labels[file].add(start.says(file))
        self.table, self.classes, self._stamps = new, classes, self._stamps_now()

    @contextlib.contextmanager
    def _editing(self) -> Iterator[None]:
        """Makes other threads and other apps wait, and first reads what has been saved."""
        with self._lock, locked(self.table.path):
            stamps = self._stamps
            while (latest := self._stamps_now()) != stamps:
                stamps = latest
                time.sleep(_SETTLING_SECONDS)
            if stamps != self._stamps:
                self._take_in(stamps)
            yield

    def _take_in(self, stamps: tuple[object, object]) -> None:
        mine, classes = self.table, self.classes
        if stamps[1] and stamps[1] != self._stamps[1]:
            classes = tuple(map(str, read_json(self._classes_file, FORMAT).get("classes", ())))
        theirs = mine
        if not stamps[0] and mine.rows:
            mine.write()
            stamps = _stamp(mine.path), stamps[1]
            self.notice = f"{mine.path.name} was gone, so it has been written again."
        elif stamps[0] and stamps[0] != self._stamps[0]:
            theirs = table.read(mine.path, self._folder, filter(None, classes))
        missed = {
            file: row.mark
            for file, row in mine.rows.items()
            if row.step > theirs.last_step
            and os.path.isabs(file)
            and theirs.mark(file) != row.mark
            and theirs.says(file) in {row.mark.label, *self._earlier_labels[file]}
        }
        if missed:
            self._store(theirs, missed, classes)
            rows = counted(len(missed), "row", ",")
            self.notice = (
                f"{mine.path.name} was saved without your changes to {rows}, and has them again. "
                "To take a label away there, empty its cell."
            )
        else:
            self.table, self.classes, self._stamps = theirs, _with_labels(classes, theirs), stamps

    def _stamps_now(self) -> tuple[object, object]:
        return _stamp(self.table.path), _stamp(self._classes_file)

    def _require(self, name: str) -> None:
        if not name or name not in self.classes:
            raise UserError(f"There is no class {name!r} any more. Choose another.")

    def _twin(self, name: str, apart_from: str = "") -> str:
        """The class that a table's reader would take this name for, if any."""
        alike = (x for x in self.classes if x != apart_from and loosely(x) == loosely(name))
        return next(alike, "")


def _with_labels(classes: Classes, found: Table) -> Classes:
    labels = dict.fromkeys(mark.label for mark in found.marks.values())
    return (*classes, *(label for label in labels if label not in classes))


def _checked(name: str) -> str:
    """Refuses a name that would not come back from a table as it is."""
    name = composed(" ".join(name.split()))
    if not 0 < len(name) <= LONGEST_NAME:
        raise UserError(f"Give the class a name of 1 to {LONGEST_NAME} characters.")
    if means_no_label(name) or name.startswith(("'", "[", "{")):
        raise UserError(f"A table's reader would not take {name!r} for a name. Give another.")
    return name


def _stamp(path: Path) -> object:
    """Changes when the file does. None if there is no file."""
    if not path.exists():
        return None
    found = path.stat()
    return found.st_ino, found.st_mtime_ns, found.st_size
