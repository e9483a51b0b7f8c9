"""The store of decoded images: when it is reused, and what it survives."""

import dataclasses
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from protodiff_jax import cache
from protodiff_jax.data import open_dataset
from protodiff_jax.errors import UserError
from tests.layout_files import encode, pixels_of, put

IMAGES = np.random.default_rng(1).integers(0, 256, (200, 8, 8, 3), np.uint8)


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.setenv("PROTODIFF_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "_SETTLED_SECONDS", -1)
    for row, image in enumerate(IMAGES):
        put(tmp_path / f"data/{row // 100}/{row:03}.bmp", encode(image, "BMP"))
    return tmp_path / "data"


def counted(path):
    """The split at `path`, and the rows that get decoded."""
    split, rows = open_dataset(path).splits["test"], []
    return dataclasses.replace(split, read=lambda row: rows.append(row) or split.read(row)), rows


def test_a_copied_folder_is_not_decoded_again(data):
    assert not pixels_of(counted(data)[0]).flags.writeable
    split, rows = counted(shutil.copytree(data, data.with_name("copy"), copy_function=shutil.copy))
    np.testing.assert_array_equal(pixels_of(split), IMAGES)
    assert rows == []


def test_a_change_that_keeps_size_and_date_is_noticed(data):
    pixels_of(counted(data)[0])
    file = data / "1/199.bmp"
    before = file.stat()
    put(file, encode(IMAGES[0], "BMP"))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    np.testing.assert_array_equal(pixels_of(counted(data)[0])[199], IMAGES[0])


def test_a_cut_store_is_rebuilt(data):
    os.truncate(pixels_of(counted(data)[0]).filename, 100)
    np.testing.assert_array_equal(pixels_of(counted(data)[0]), IMAGES)


def test_runs_that_share_the_cache_decode_once(data):
    split, rows = counted(data)
    with ThreadPoolExecutor(3) as pool:
        for found in pool.map(pixels_of, [split] * 3):
            np.testing.assert_array_equal(found, IMAGES)
    assert sorted(rows) == list(range(200))


SCRIPT = """
import dataclasses, os, resource, sys
from protodiff_jax.data import open_dataset, store
store.worker_count = lambda: 1
split = open_dataset(sys.argv[1]).splits["test"]
read = split.read
{fault}
store.load_pixels(split, store.Pixels(8))
"""
KILL = "split = dataclasses.replace(split, read=lambda r: read(r) if r < 170 else os.kill(os.getpid(), 9))"  # noqa: E501
FULL_DISK = "resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))"


@pytest.mark.parametrize("fault", [KILL, FULL_DISK], ids=["killed", "full disk"])
def test_stopped_decoding_resumes(fault, data):
    command = [sys.executable, "-c", SCRIPT.format(fault=fault), data]
    stopped = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    if fault == KILL:
        assert stopped.returncode == -signal.SIGKILL
    else:
        assert "UserError: Cannot write" in stopped.stderr
    split, rows = counted(data)
    np.testing.assert_array_equal(pixels_of(split), IMAGES)
    assert 0 < len(rows) < 150


def test_an_unreadable_image_is_named(data):
    put(data / "0/050.bmp", b"BM")
    with pytest.raises(UserError, match="0/050.bmp"):
        pixels_of(counted(data)[0])
