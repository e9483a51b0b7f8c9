"""Benchmarks' files and class lists, in the forms in which other projects publish them."""

import json
import pickle

import numpy as np
import pytest

from protodiff_jax.data import open_dataset
from tests import layout_files as files
from tests.layout_files import CLASSES, COUNT, IMAGES, WNIDS, pixels_of, put


@pytest.fixture
def classes(cli):
    def inspect(data, *flags):
        status, out, log = cli("inspect", "--json", f"--data={data}", *flags)
        assert status == 0, log
        return {name: [*split["class_sizes"]] for name, split in json.loads(out)["splits"].items()}

    return inspect


def test_easyfsls_json_files_give_the_splits(classes, tmp_path):
    data = files.class_folders(tmp_path / "CUB/images")
    for split, names in CLASSES.items():
        roots = [f"./data/CUB/images/{name}" for name in names]
        record = {"class_names": [f"bird {name}" for name in names], "class_roots": roots}
        put(tmp_path / f"CUB/{split}.json", json.dumps(record))
    assert classes(data, f"--splits={data.parent}") == classes(data.parent) == CLASSES


def test_feats_tables_for_cub(classes, tmp_path):
    files.split_tables(tmp_path)
    for split in CLASSES:
        (tmp_path / f"{split}.csv").unlink()
        lines = [f"{file},{name},6,12,11,4\n" for name, file, _ in files.rows(split)]
        put(tmp_path / f"split/{split}.csv", "filename, label, concept_label\n" + "".join(lines))
    assert classes(tmp_path) == CLASSES
    assert classes(files.class_folders(tmp_path / "x"), f"--splits={tmp_path}/split") == CLASSES


def test_imagenet_with_a_flat_val_and_rens_lists_with_their_old_one(classes, cli, tmp_path):
    files.class_folders(tmp_path / "ilsvrc/train")
    put(tmp_path / "ilsvrc/val/ILSVRC2012_val_00000001.JPEG")
    for split, names in (CLASSES | {"old_train": WNIDS[:2]}).items():
        put(tmp_path / f"lists/{split}.csv", "".join(f"{name},n0\n" for name in names))
    assert classes(tmp_path / "ilsvrc", f"--splits={tmp_path}/lists") == CLASSES
    novel = put(tmp_path / "800.json", json.dumps({"base": WNIDS[:5], "novel": WNIDS[5:]}))
    for flags, cause in (([], "with --splits"), ([f"--splits={novel}"], "not sorted by class")):
        status, _, message = cli("inspect", f"--data={tmp_path}/ilsvrc", *flags)
        assert (status, cause in message) == (2, True)


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_mltis_pickles_of_images(dtype, classes, tmp_path):
    images = {name: array.astype(dtype) for name, array in IMAGES.items()}
    put(tmp_path / "DermNet/Dermnet_all_84.pkl", pickle.dumps(images))
    assert classes(tmp_path / "DermNet") == {"test": WNIDS}
    for split, names in CLASSES.items():
        own = {name: images[name] for name in names}
        put(tmp_path / f"ISIC/ISIC_{split}.pkl", pickle.dumps(own))
        put(tmp_path / f"mini/mini_imagenet_{split}.pkl", pickle.dumps(np.stack([*own.values()])))
    assert classes(tmp_path / "ISIC") == CLASSES
    assert classes(tmp_path / "mini")["test"] == ["test/0", "test/1"]
    for folder in ("ISIC", "mini"):
        split = open_dataset(tmp_path / folder).splits["train"]
        assert split.labels.tolist() == np.repeat(range(3), COUNT).tolist()
        np.testing.assert_array_equal(pixels_of(split), files.stacked("train"))


def test_a_splits_fingerprint_follows_its_images_and_not_their_place(tmp_path):
    def fingerprints(data):
        return [split.fingerprint for split in open_dataset(data).splits.values()]

    before = fingerprints(files.split_folders(tmp_path / "data"))
    moved = (tmp_path / "data").rename(tmp_path / "moved")
    assert fingerprints(moved) == before
    put(next(moved.glob("test/*/*")))
    assert np.equal(fingerprints(moved), before).tolist() == [True, True, False]
