"""Nothing that was labelled is lost, whoever writes the table."""

import errno
import os
import time
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from protodiff_jax import UserError, files
from protodiff_jax.app.sheet import Sheet
from protodiff_jax.app.table import Mark
from protodiff_jax.data.labelled import read_labelled

AWKWARD_FILES = ['"><b>.png', os.fsdecode(b"latin-\xe9.png"), "a,b\n.png", "end ", "'=1.png", "=2"]
AWKWARD_CLASSES = ['=say "hi", </script>', "007", "NA", "стекло", "-", "unknown"]


@pytest.fixture
def folder(tmp_path):
    for name in "abcd":
        (tmp_path / f"{name}.png").touch()
    return tmp_path


def opened(folder, *classes):
    sheet = Sheet(folder / "labels.csv", folder)
    for name in classes:
        sheet.add_class(name)
    return sheet


def give(sheet, **labels):
    folder = sheet.table.path.parent
    sheet.label({str(folder / f"{name}.png"): Mark(label) for name, label in labels.items()})


def on_disk(folder):
    return {file.stem: label for file, label in read_labelled(folder / "labels.csv").labels.items()}


def test_awkward_names_come_back_as_they_were(folder):
    sheet = opened(folder, *AWKWARD_CLASSES)
    labels = dict(zip((folder / name for name in AWKWARD_FILES), AWKWARD_CLASSES, strict=True))
    for file in labels:
        file.touch()
    sheet.label({str(file): Mark(label) for file, label in labels.items()})
    assert read_labelled(sheet.table.path).labels == labels
    assert opened(folder).table.marks == sheet.table.marks


def test_checks_and_accepted_guesses_are_told_apart_until_corrected(folder):
    sheet, (a, b, c, d) = opened(folder, "x", "y"), (folder / f"{name}.png" for name in "abcd")
    guess = Mark("x", guess=True, confidence="0.9900")
    sheet.label({str(a): Mark("x"), str(b): Mark("y", check=True)})
    assert sheet.accept({str(file): guess for file in (b, c, d)}) == 2
    path = sheet.table.path
    path.write_text(path.read_text().replace("d.png,x", "d.png,y"))
    found = read_labelled(path)
    assert (found.checks, found.guesses) == ({b}, {c})
    assert sheet.accept({}) == 0
    assert on_disk(folder) == {"a": "x", "b": "y", "d": "y"}


def test_a_spreadsheet_that_saves_an_old_copy_takes_nothing_back(folder):
    sheet, path = opened(folder, "007", "y", "z"), folder / "labels.csv"
    give(sheet, a="007", b="007", c="007")
    old_copy = path.read_text()
    give(sheet, b="y", d="y")
    edited = old_copy.replace("a.png,007", "a.png,z").replace("007", "7").replace(",", ";")
    for _ in range(2):
        path.write_text(edited, encoding="utf-16")
        assert sheet.refresh()
        assert on_disk(folder) == {"a": "z", "b": "y", "c": "007", "d": "y"}
    assert "changes to 2 rows" in sheet.notice


def test_what_a_spreadsheet_removes_on_purpose_stays_removed(folder):
    sheet, path = opened(folder, "x"), folder / "labels.csv"
    for name in "abc":
        give(sheet, **{name: "x"})
    header, _, b, c = path.read_text().splitlines()
    path.write_text("\n".join([header, b, c.replace(",x", ",")]))
    give(sheet, d="x")
    assert on_disk(folder) == {"b": "x", "d": "x"}


def test_the_users_other_rows_and_columns_stay(folder):
    path = folder / "labels.csv"
    path.write_text("My photos\nid,breed,notes\na,x,-5\ngone,y,NA\nb,x,'=1\n")
    with pytest.raises(UserError, match="no class 'z'"):
        give(opened(folder), c="z")
    give(opened(folder), a="y", c="x")
    assert path.read_text().splitlines() == [
        "My photos",
        "id,breed,notes,label,check,accepted_guess,confidence,step",
        "a.png,x,-5,y,,,,1",
        "gone,y,NA,y,,,,",
        "b,x,'=1,x,,,,",
        "c.png,,,x,,,,1",
    ]


def test_a_table_that_cannot_be_read_is_never_written_over(folder):
    sheet, path = opened(folder, "x"), folder / "labels.csv"
    path.write_text('path,label\na.png,"x\n')
    with pytest.raises(UserError, match="never closed"):
        give(sheet, b="x")
    assert path.read_text() == 'path,label\na.png,"x\n'
    path.write_text("path,label\n")
    give(sheet, b="x")
    assert on_disk(folder) == {"b": "x"}


def test_a_full_disk_changes_nothing(folder, monkeypatch):
    sheet = opened(folder, "x")
    give(sheet, a="x")

    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(UserError, match="No space left"):
        patch.setattr(files.os, "fsync", full)
        give(sheet, b="x")
    give(sheet, c="x")
    assert on_disk(folder) == {"a": "x", "c": "x"}
    assert not [*folder.glob(".*tmp*")]


def test_a_table_that_is_half_written_is_waited_for(folder, monkeypatch):
    sheet, path = opened(folder, "x", "y"), folder / "labels.csv"
    give(sheet, a="x")
    edited = path.read_text().replace(",x", ",y")
    with path.open("w") as saving:
        rest = iter([edited])
        monkeypatch.setattr(time, "sleep", lambda _: print(*rest, end="", file=saving, flush=True))
        sheet.refresh()
    assert on_disk(folder) == {"a": "y"}


def test_a_table_may_reach_the_images_through_a_link(folder, tmp_path_factory):
    elsewhere = tmp_path_factory.mktemp("elsewhere")
    (elsewhere / "link").symlink_to(folder)
    (elsewhere / "mine.csv").write_text("path,label\nlink/a.png,x\n")
    assert [*Sheet(elsewhere / "mine.csv", folder).table.marks] == [str(folder / "a.png")]


def test_a_label_stays_with_its_image_while_that_is_away(folder):
    give(opened(folder, "x", "y"), a="x", b="x")
    (folder / "day2").mkdir()
    (folder / "a.png").rename(folder / "day2" / "a.png")
    with pytest.raises(UserError, match="missing"):
        on_disk(folder)
    sheet = opened(folder)
    assert [*sheet.table.marks] == [str(folder / "a.png"), str(folder / "b.png")]
    (folder / "a.png").touch()
    give(sheet, a="y")
    assert on_disk(folder) == {"a": "y", "b": "x"}


def test_deleted_columns_and_a_deleted_file_come_back(folder):
    sheet, path = opened(folder, "x"), folder / "labels.csv"
    give(sheet, a="x", b="x")
    sheet.accept({str(folder / "c.png"): Mark("x", guess=True, confidence="0.9")})
    path.write_text("path,label\na.png,x\nb.png,\nc.png,x\n")
    for _ in range(2):
        sheet.refresh()
        assert on_disk(folder) == {"a": "x", "c": "x"}
        assert read_labelled(path).guesses == {folder / "c.png"}
        path.unlink()


def test_two_apps_share_one_table(folder):
    first = opened(folder, "x")
    second = opened(folder, "y")
    give(first, a="y")
    give(second, b="x")
    give(first, c="x")
    first.undo()
    first.undo()
    assert on_disk(folder) == {"b": "x"}


def test_classes_keep_their_places_through_renaming_merging_and_a_restart(folder):
    sheet = opened(folder, "zebra", "glas", "Glass bottle", "ant", "empty")
    give(sheet, a="glas", b="Glass bottle", c="ant", d="zebra")
    sheet.rename("glas", "glass")
    sheet.rename("Glass bottle", "GLASS")
    sheet.rename("zebra", None)
    assert on_disk(folder) == {"a": "glass", "b": "glass", "c": "ant"}
    assert opened(folder).classes == ("", "glass", "", "ant", "empty")
    for name in ("Ant", " ", "no_label", "x" * 201, '["a", "b"]'):
        with pytest.raises(UserError):
            sheet.add_class(name)


NAMES = st.sampled_from(["x", "y", "z"])
ACTIONS = st.one_of(
    st.tuples(st.just("label"), st.sampled_from("abcd"), NAMES | st.just("")),
    st.tuples(st.just("rename"), NAMES, NAMES | st.none()),
)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(ACTIONS, max_size=8))
def test_undo_and_redo_pass_through_every_state(tmp_path_factory, actions):
    folder = tmp_path_factory.mktemp("undo")
    for name in "abcd":
        (folder / f"{name}.png").touch()
    sheet = opened(folder, "x", "y")

    def stored():
        again = opened(folder)
        return again.classes, {Path(file).stem: mark for file, mark in again.table.marks.items()}

    states = [stored()]
    for kind, first, second in actions:
        if kind == "label" and second in ("", *sheet.classes):
            give(sheet, **{first: second})
        elif kind == "rename" and first in sheet.classes:
            sheet.rename(first, second)
        if stored() != states[-1]:
            states.append(stored())
    for state in states[-2::-1]:
        sheet.undo()
        assert stored() == state
    for state in states[1:]:
        sheet.redo()
        assert stored() == state
