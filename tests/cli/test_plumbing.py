"""Outputs, pipes, locales, Ctrl-C and the cache, which every command shares."""

import gc
import os
import signal
import subprocess
import sys
import threading
import time
from importlib.machinery import ExtensionFileLoader
from pathlib import Path

import numpy as np
import pytest

from protodiff_jax import UserError
from protodiff_jax.cache import cache_entry, use_mark
from protodiff_jax.cli.interrupts import insistent_interrupts
from protodiff_jax.files import check_writable, write_text

ROOT = Path(__file__).parents[2]


def test_links_and_pipes_are_written_through(tmp_path):
    (tmp_path / "link").symlink_to("elsewhere/real")
    for text in ("first", "second"):
        write_text(tmp_path / "link", text)
        assert (tmp_path / "elsewhere/real").read_text() == text
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=write_text, args=(pipe, "through"), daemon=True).start()
    assert pipe.read_text() == "through"
    assert (tmp_path / "link").is_symlink() and pipe.is_fifo()


def test_an_output_below_a_file_is_refused(tmp_path):
    (tmp_path / "file").touch()
    check_writable(tmp_path / "new/folder/out.csv")
    with pytest.raises(UserError, match="file is not a folder"):
        check_writable(tmp_path / "file/inner/out.csv")


@pytest.fixture
def interruptible():
    """A shell starts a background job with Ctrl-C ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.usefixtures("interruptible")
def test_an_interrupt_that_is_swallowed_comes_again_and_cleaning_up_is_left_alone():
    cleaned = []
    with pytest.raises(KeyboardInterrupt), insistent_interrupts():
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            gc.collect()
        try:
            time.sleep(60)
            pytest.fail("The interrupt was lost.")
        finally:
            time.sleep(0.5)
            cleaned.append(True)
    assert cleaned


@pytest.mark.filterwarnings("error")
@pytest.mark.usefixtures("interruptible")
def test_an_interrupt_waits_for_a_compiled_module_and_leaves_no_traceback(monkeypatch):
    loaded = []

    def load(_):
        signal.raise_signal(signal.SIGINT)
        loaded.append(True)

    class Dropping:
        def __del__(self):
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr("_imp.exec_dynamic", load)
    for work in (lambda: ExtensionFileLoader("name", "path").exec_module(None), Dropping):
        with pytest.raises(KeyboardInterrupt), insistent_interrupts():
            work()
            time.sleep(60)
    assert loaded


def test_an_accent_in_an_ascii_locale_and_a_reader_that_leaves(tmp_path):
    np.savez(tmp_path / "x.npz", features=np.eye(2), labels=["blé", "orge"])
    words = [sys.executable, ROOT / "launch/main.py", "inspect", f"--data={tmp_path / 'x.npz'}"]
    plain = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert "blé".encode() in subprocess.run(words, env=plain, capture_output=True).stdout
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)


def test_the_cache_drops_what_was_used_longest_ago_and_only_its_own(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("PROTODIFF_CACHE", str(tmp_path))
    monkeypatch.setenv("PROTODIFF_CACHE_GB", "0.0000025")
    (tmp_path / "thesis.txt").write_text("mine")
    entries = [cache_entry("pixels", f"{name}.uint8") for name in "abc"]
    for entry, last_used in zip(entries, (300, 100, 200), strict=True):
        entry.write_bytes(bytes(1000))
        os.utime(entry, (0, 0))
        os.utime(use_mark(entry), (last_used, last_used))
    assert "PROTODIFF_CACHE_GB" in cli("cache")[2]
    assert [entry.exists() for entry in entries] == [True, False, True]
    (cache_entry("unpacked", "archive") / "inner").mkdir(parents=True)
    assert cli("cache", "--clear")[0] == 0
    assert not [*tmp_path.glob("pixels/*"), *tmp_path.glob("unpacked/*")]
    assert (tmp_path / "thesis.txt").exists()
    monkeypatch.setenv("PROTODIFF_CACHE", str(tmp_path / "thesis.txt"))
    status, _, message = cli("cache")
    assert (status, "Set $PROTODIFF_CACHE" in message) == (2, True)
