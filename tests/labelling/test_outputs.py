"""No command loses the user's work: the one rule for outputs, through every flag that has one."""

import errno
import os
import shutil
import stat
from pathlib import Path

import numpy as np
import pytest

from protodiff_jax import UserError, files

OWN = "path,label\nnew/0-8.png,mine\n"
COMMANDS = {
    "predict": ["--support=support", "--query=new"],
    "choose": ["--data=new", "--count=2"],
    "cluster": ["--data=new"],
    "embed": ["--data=new"],
    "eval": ["--data=support", "--way=2", "--query=1", "--episodes=2", "--method=cosine"],
}
OUTPUTS = [
    *("predict --out", "predict --report", "choose --out", "choose --report", "cluster --out"),
    *("cluster --report", "cluster --typical", "embed --out", "eval --out", "eval --per-class"),
    "eval --episode-files",
]


@pytest.mark.usefixtures("predict")
@pytest.mark.parametrize("output", OUTPUTS)
def test_only_our_own_unchanged_output_is_replaced(cli, encoder, output):
    command, flag = output.split()
    words, file = [command, *COMMANDS[command], f"{flag}=mine.csv"], Path("mine.csv")
    file.write_text(OWN)
    status, _, log = cli(*words, "--encoder=never/loaded")
    assert (status, "mine.csv" in log, "--overwrite" in log) == (2, True, True)
    assert file.read_text() == OWN

    words.append(f"--encoder={encoder}")
    assert cli(*words, "--overwrite")[0] == 0
    assert file.read_bytes() != OWN.encode()
    assert cli(*words)[0] == 0
    edited = file.read_bytes() + b"\n"
    file.write_bytes(edited)
    assert (cli(*words)[0], file.read_bytes()) == (2, edited)


def test_an_output_is_known_in_another_folder_and_without_the_cache(predict, monkeypatch):
    assert predict("--out=first/labels.csv")[0] == 0
    shutil.copytree("first", "second")
    monkeypatch.setenv("PROTODIFF_CACHE", os.path.abspath("another cache"))
    assert predict("--out=second/labels.csv", "--query=support")[0] == 0


def test_an_empty_file_is_no_work(predict):
    Path("made.csv").touch()
    assert predict("--out=made.csv")[0] == 0


def test_the_scores_beside_a_result_are_guarded_too(cli, tmp_path):
    np.savez(tmp_path / "a.scores.npz", mine=[1])
    status, _, log = cli("eval", "--encoder=identity", "--data=any", f"--out={tmp_path}/a.json")
    assert (status, "a.scores.npz is not an earlier output" in log) == (2, True)


def test_what_is_saved_there_during_the_work_is_kept(tmp_path):
    files.claim(tmp_path / "labels.csv")
    (tmp_path / "labels.csv").write_text(OWN)
    with pytest.raises(UserError, match="--overwrite"):
        files.write_csv(tmp_path / "labels.csv", ["path"], [])
    assert [file.read_text() for file in tmp_path.iterdir()] == [OWN]


def test_a_links_target_is_replaced_whole_or_not_at_all(tmp_path, monkeypatch):
    link, real = tmp_path / "link", tmp_path / "elsewhere/real"
    link.symlink_to(real)
    files.write_text(link, "first")
    real.chmod(0o600)
    with real.open() as reader:
        files.write_text(link, "second")
        assert reader.read() == "first"
    assert link.is_symlink() and stat.S_IMODE(real.stat().st_mode) == 0o600

    def no_room(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", no_room)
    with pytest.raises(UserError, match="Nothing is lost"):
        files.write_text(link, "third")
    assert [file.read_text() for file in real.parent.iterdir()] == ["second"]


def test_a_table_has_a_byte_order_mark_only_if_it_needs_one_and_quotes_na(tmp_path):
    for label, expected in [
        ("glass", b"label\nglass\n"),
        ("стекло", "\ufefflabel\nстекло\n".encode()),
        ("NA", b'label\n"NA"\n'),
    ]:
        files.write_csv(tmp_path / "table.csv", ["label"], [[label]])
        assert (tmp_path / "table.csv").read_bytes() == expected
