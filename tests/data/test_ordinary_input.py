"""Files as people have them, which must be read, or refused for the true reason."""

import json
import os
import pickle
import struct
import subprocess
import sys
from collections import defaultdict

import numpy as np
import pytest
from PIL import PngImagePlugin

from protodiff_jax import UserError
from protodiff_jax.data import open_dataset
from protodiff_jax.data.images import read_image
from tests.tiny_models import picture


def classes(path, splits=None):
    return {name: split.classes for name, split in open_dataset(path, splits).splits.items()}


def write_classes(folder, *names):
    for seed, name in enumerate(names):
        os.makedirs(folder / name, exist_ok=True)
        picture("red", seed).save(folder / name / f"{seed}.png")


@pytest.mark.parametrize("name", ["output.plk", "novel_features.pkl", "test.pickle"])
def test_a_pickle_of_each_classs_vectors(tmp_path, name):
    record = defaultdict(list, {10: [np.ones((3, 1, 1))], np.int64(9): np.zeros((2, 3, 1, 1))})
    (tmp_path / name).write_bytes(pickle.dumps(record))
    split = open_dataset(tmp_path / name).splits["test"]
    assert (split.classes, split.vectors.tolist()) == (("9", "10"), [[0] * 3] * 2 + [[1] * 3])
    (tmp_path / name).write_bytes(pickle.dumps({"a": [[1, 2]], "b": [[1]]}))
    with pytest.raises(UserError, match="differ in length"):
        open_dataset(tmp_path / name)


@pytest.mark.parametrize(("shift", "count"), [(0, 1), (1, 2)])
def test_the_same_numbers_in_each_file_are_one_class_if_their_vectors_agree(shift, count, tmp_path):
    np.savez(tmp_path / "train", features=np.eye(4), labels=np.arange(4))
    np.savez(tmp_path / "test", features=np.roll(np.eye(4), shift, 0) + 0.1, labels=np.arange(4))
    assert len(classes(tmp_path)) == count


def test_numbers_that_restart_in_each_file_are_separate_classes(cli, tmp_path):
    for split, count in (("train", 11), ("test", 2)):
        np.savez(tmp_path / split, features=np.ones((count, 4, 1, 1)), labels=np.arange(count))
    assert "separate classes" in cli("inspect", f"--data={tmp_path}")[2]
    found = classes(tmp_path)
    assert (found["train"][-2:], found["test"]) == (
        ("train/09", "train/10"),
        ("test/00", "test/01"),
    )


def test_json_lists_of_files_give_the_splits(tmp_path):
    write_classes(tmp_path / "images", *"abcd")
    for split, names in (("base", "ac"), ("val", "b"), ("novel", "d")):
        files = [f"/home/someone/CUB/images/{name}/0.jpg" for name in names]
        record = {"label_names": [*"abcd"], "image_names": files, "image_labels": [0] * len(files)}
        (tmp_path / f"{split}.json").write_text(json.dumps(record))
    expected = {"train": ("a", "c"), "val": ("b",), "test": ("d",)}
    assert classes(tmp_path) == classes(tmp_path / "images", tmp_path) == expected


def test_an_empty_list_is_named(cli, tmp_path):
    write_classes(tmp_path, "a", "b")
    for split, text in (("train", "a"), ("val", ""), ("test", "b")):
        (tmp_path / f"{split}.txt").write_text(text)
    assert "val.txt is empty" in cli("inspect", f"--data={tmp_path}")[2]


def test_classes_and_groups_that_look_alike_are_one(tmp_path):
    write_classes(tmp_path / "data", "blé", "ble\u0301", "orge")
    assert classes(tmp_path / "data") == {"test": ("blé", "orge")}
    (tmp_path / "test.csv").write_text("blé,épi\norge,e\u0301pi", encoding="utf-8")
    assert open_dataset(tmp_path / "data", tmp_path).splits["test"].groups.tolist() == [0, 0]


def test_a_png_with_megabytes_of_text_is_read(tmp_path):
    info = PngImagePlugin.PngInfo()
    info.add_text("history", "x" * 3_000_000, zip=True)
    picture("red").save(tmp_path / "a.png", pnginfo=info)
    np.testing.assert_array_equal(read_image(tmp_path / "a.png"), picture("red"))


def test_a_tiff_of_many_bands_is_called_that(tmp_path):
    tags = {256: 1, 257: 1, 258: 16, 259: 1, 262: 1, 273: 8, 277: 13, 279: 26}
    directory = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    head = b"II*\0" + struct.pack("<I", 34) + bytes(26) + struct.pack("<H", len(tags))
    (tmp_path / "a.tif").write_bytes(head + directory + bytes(4))
    with pytest.raises(UserError, match="TIFF with 13 bands of 16 bits"):
        read_image(tmp_path / "a.tif")


def test_importing_leaves_pillow_and_the_warnings_alone():
    program = (
        "import warnings, numpy, PIL.Image as pil, protodiff_jax.data.images\n"
        "assert 'HEIF' not in pil.OPEN and 'Bomb' not in str(warnings.filters)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
