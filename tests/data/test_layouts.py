"""Every layout, read from small files written in its exact form."""

import json
import pickle
import shutil
import socket
import sys

import numpy as np
import pytest

from protodiff_jax.data import default_path, from_imagenet, open_dataset
from protodiff_jax.data.tfds_builder import write_tfds
from protodiff_jax.errors import UserError
from tests import layout_files as files
from tests.layout_files import CLASSES, COUNT, IMAGES, WNIDS, WRITERS, encode, pixels_of, put


def assert_is_the_data(dataset):
    assert list(dataset.splits) == ["train", "val", "test"]
    for name, split in dataset.splits.items():
        assert split.labels.tolist() == np.repeat(range(len(CLASSES[name])), COUNT).tolist()
        np.testing.assert_array_equal(pixels_of(split), files.stacked(name))


def classes_of(dataset):
    return {name: list(split.classes) for name, split in dataset.splits.items()}


@pytest.mark.parametrize("writer", WRITERS)
def test_every_layout_gives_the_same_pixels_and_labels(writer, tmp_path):
    if writer == "parquet":
        pytest.importorskip("pyarrow")
    write, layout = WRITERS[writer]
    path = write(tmp_path)
    for _ in ("cold cache", "warm cache"):
        dataset = open_dataset(path)
        assert dataset.layout == layout
        assert_is_the_data(dataset)


def test_data_without_splits_is_all_test(tmp_path):
    dataset = open_dataset(files.class_folders(tmp_path / "Euro-SAT/2750").parent)
    assert (dataset.name, classes_of(dataset)) == ("eurosat", {"test": WNIDS})


def test_classes_named_like_splits_are_classes(tmp_path):
    for name in ("train", "test", "tram"):
        put(tmp_path / name / "a.png")
    assert classes_of(open_dataset(tmp_path)) == {"test": ["test", "train", "tram"]}


def test_our_own_outputs_beside_class_folders_change_nothing(tmp_path):
    files.class_folders(tmp_path)
    put(tmp_path / "labels.csv", "path,label,confidence\na.png,cat,1\n")
    put(tmp_path / "results.json", "{")
    put(tmp_path / "train.txt", f"{WNIDS[0]}/a.png 0\n")
    put(tmp_path / "test.txt", f"{WNIDS[1]}/a.png 1\n")
    np.savez(tmp_path / "test.npz", features=np.eye(2), labels=[0, 1])
    assert open_dataset(tmp_path).layout == "class folders"


def test_examples_in_an_archive_are_named_by_it(tmp_path):
    archive = WRITERS["zip"][0](tmp_path)
    first = open_dataset(archive).splits["test"].paths[0]
    assert first == f"{archive}/wrapper/test/n00000006/n0000000600000000.png"


@pytest.mark.parametrize("form", ["txt", "prefixed", "groups", "table", "json"])
def test_class_lists_in_every_form(form, tmp_path):
    lists = tmp_path / "lists"
    for split, names in CLASSES.items():
        file, text = {
            "txt": (f"{split}.txt", "\ufeff" + " \r\n\r\n".join(reversed(names))),
            "prefixed": (f"cifar-fs-{split}.txt", "\n".join(names)),
            "groups": (f"tiered-{split}.csv", "".join(f"{n},g{n < WNIDS[2]}\n" for n in names)),
            "table": (f"{split}.csv", "filename,label\n" + "".join(f"x,{n}\n" for n in names * 2)),
            "json": ("split.json", json.dumps(CLASSES)),
        }[form]
        put(lists / file, "A title\n\n" * file.endswith(".csv") + text)
        put(lists / f"other-{split}.txt", f"absent {split}")
    dataset = open_dataset(files.class_folders(tmp_path / "data"), lists)
    assert_is_the_data(dataset)
    if form == "groups":
        assert dataset.splits["train"].groups.tolist() == [1, 1, 0]


def test_class_lists_replace_the_datas_own_splits(tmp_path):
    wanted = {"train": [WNIDS[6]], "test": [WNIDS[0], WNIDS[3]]}
    lists = files.write_lists(tmp_path / "lists", wanted)
    assert classes_of(open_dataset(files.split_folders(tmp_path / "data"), lists)) == wanted


def test_lists_match_accents_in_either_unicode_form(tmp_path):
    put(tmp_path / "data/cafe\u0301/a.png"), put(tmp_path / "data/tea/a.png")
    lists = files.write_lists(tmp_path / "lists", {"train": ["caf\u00e9"], "test": ["tea"]})
    assert open_dataset(tmp_path / "data", lists).splits["train"].classes == ("cafe\u0301",)


def test_imagenet_takes_novel_images_from_val_and_tiered_ones_from_train(tmp_path):
    data = tmp_path / "ilsvrc"
    files.class_folders(data / "train")
    for name in WNIDS:
        put(data / "val" / name / "a.JPEG", encode(255 - IMAGES[name][0]))
    put(tmp_path / "imagenet-800.json", json.dumps({"base": WNIDS[:5], "novel": WNIDS[5:]}))
    for split, names in CLASSES.items():
        put(tmp_path / f"tiered-{split}.csv", "".join(f"{name},n0\n" for name in names))

    assert_is_the_data(open_dataset(data, tmp_path, name="tiered_imagenet"))
    assert_is_the_data(open_dataset(data, tmp_path / "tiered"))
    novel = open_dataset(data, tmp_path, name="imagenet_800")
    assert len(novel.splits["train"].labels) == 5 * COUNT
    expected = [255 - IMAGES[name][0] for name in WNIDS[5:]]
    np.testing.assert_array_equal(pixels_of(novel.splits["test"]), expected)
    with pytest.raises(UserError, match="Several sets.*imagenet-800.json or .*tiered"):
        open_dataset(data, tmp_path)
    with pytest.raises(UserError, match="ImageNet's layout.*--splits"):
        open_dataset(data)


def test_parquet_whose_splits_hold_every_class_is_split_again(tmp_path):
    pytest.importorskip("pyarrow")
    every = [row for split in CLASSES for row in files.rows(split)]
    shards = {"train": every[2::3], "validation": every[::3], "test": every[1::3]}
    data = files.parquet(tmp_path / "data", shards)
    assert classes_of(open_dataset(data)) == {"test": WNIDS}
    assert_is_the_data(open_dataset(data, files.write_lists(tmp_path / "lists")))


def test_category_pickles_use_class_names_where_they_have_them(tmp_path):
    record = {"data": files.stacked("val")[:2], "labels": [64, 65]}
    record["catname2label"] = {"zebra": 64, "ant": 65}
    split = open_dataset(put(tmp_path / "x_val.pickle", pickle.dumps(record))).splits["test"]
    assert split.classes == ("ant", "zebra")
    np.testing.assert_array_equal(pixels_of(split), record["data"][::-1])


def write_omniglot(root):
    for folder, alphabets in (("images_background", "ABCDEF"), ("images_evaluation", "XY")):
        for alphabet in alphabets:
            for character in ("character01", "character02"):
                put(root / folder / alphabet / character / "0001_01.png")
    return root


def test_omniglot_splits_by_alphabet_or_by_lists(tmp_path):
    data = write_omniglot(tmp_path / "data")
    splits = open_dataset(data).splits
    alphabets = {name: "".join(c[0] for c in split.classes) for name, split in splits.items()}
    assert alphabets == {"train": "AABBDDEE", "val": "CCFF", "test": "XXYY"}
    assert splits["val"].groups.tolist() == [0, 0, 1, 1]

    listed = {"train": ["X/character01/rot000", "X/character01/rot090"], "test": ["A/character02"]}
    dataset = open_dataset(data, files.write_lists(tmp_path / "lists", listed))
    assert classes_of(dataset) == {"train": ["X/character01"], "test": ["A/character02"]}


def test_crop_disease_tests_on_its_train_folder(tmp_path):
    for name in ("Apple___scab", "Corn___rust"):
        put(tmp_path / "dataset/train" / name / "a.JPG")
        put(tmp_path / "dataset/test" / name / "b.JPG")
    paths = open_dataset(tmp_path).splits["test"].paths
    assert [path[-5:] for path in paths] == ["a.JPG", "a.JPG"]


def test_isic_and_its_few_task_setting(tmp_path):
    sizes = {"MEL": 5, "NV": 7, "BCC": 4, "AKIEC": 3, "BKL": 6, "DF": 1, "VASC": 2}
    lines = ["image," + ",".join(sizes)]
    for label, size in sizes.items():
        for number in range(size):
            put(tmp_path / f"ISIC2018_Task3_Training_Input/ISIC_{label}{number}.jpg")
            lines.append(
                f"ISIC_{label}{number}," + ",".join(str(1.0 * (c == label)) for c in sizes)
            )
    truth = "ISIC2018_Task3_Training_GroundTruth"
    put(tmp_path / truth / f"{truth}.csv", "\n".join(lines))

    split = open_dataset(tmp_path).splits["test"]
    assert dict(zip(split.classes, np.bincount(split.labels), strict=True)) == sizes
    assert classes_of(open_dataset(tmp_path, name="isic_few_task")) == {
        "train": ["BCC", "BKL", "MEL", "NV"],
        "test": ["AKIEC", "DF", "VASC"],
    }


def test_chestx_keeps_single_findings_of_the_seven(tmp_path):
    findings = ["Mass", "Mass|Nodule", "No Finding", "Hernia", "Effusion", "Mass"]
    lines = [f"{number}.png,{finding},0," for number, finding in enumerate(findings)]
    header = "Image Index,Finding Labels,OriginalImage[Width,Height],\n"
    put(tmp_path / "Data_Entry_2017.csv", header + "\n".join(lines))
    for file in (
        "images_001/images/0.png",
        "images_001/images/1.png",
        "images/4.png",
        "images/5.png",
    ):
        put(tmp_path / file)
    split = open_dataset(tmp_path).splits["test"]
    assert split.classes == ("Effusion", "Mass")
    assert [path[-5:] for path in split.paths] == ["4.png", "0.png", "5.png"]


def test_mini_imagenet_s_keeps_twelve_training_classes(tmp_path):
    for number in range(66):
        put(tmp_path / ("train" if number < 64 else "test") / f"c{number:02}" / "a.png")
    kept = open_dataset(tmp_path, name="mini_imagenet_s").splits["train"].classes
    assert [int(name[1:]) for name in kept] == [8, 14, 16, 17, 20, 26, 32, 39, 46, 52, 57, 59]


def test_dermnet_s_ranks_classes_by_size(tmp_path):
    for number in range(153):
        for copy in range(1 + (number >= 3) + (number >= 123)):
            put(tmp_path / f"c{number:03}/{copy}.png", b"never decoded")
    found = classes_of(open_dataset(tmp_path, name="dermnet_s"))
    assert found["train"] == [f"c{number}" for number in range(123, 153)]
    assert found["test"] == ["c000", "c001", "c002"]


def test_features_with_numbers_paths_and_splits(tmp_path):
    features = np.arange(8.0).reshape(4, 2)
    np.savez(tmp_path / "a.npz", features=features, labels=[10, 9, 10, 9], splits=[""] * 4)
    split = open_dataset(tmp_path / "a.npz").splits["test"]
    assert (split.classes, split.read) == (("9", "10"), None)
    assert split.vectors.tolist() == features[[1, 3, 0, 2]].tolist()

    np.savez(
        tmp_path / "b.npz",
        format=1,
        features=features,
        labels=np.array(["é", "007", "é", "x"], object),
        paths=list("abcd"),
        splits=["train", "train", "train", "validation"],
    )
    dataset = open_dataset(tmp_path / "b.npz")
    assert classes_of(dataset) == {"train": ["007", "é"], "val": ["x"]}
    assert dataset.splits["train"].paths == ("b", "a", "c")


def test_features_in_a_file_for_each_split(tmp_path):
    for split, names in CLASSES.items():
        np.savez(tmp_path / f"{split}.npz", features=np.ones((len(names), 4)), labels=names)
    assert classes_of(open_dataset(tmp_path)) == CLASSES


@pytest.fixture
def tfds_folder(tmp_path, monkeypatch):
    def refuse(*arguments):
        pytest.fail(f"reached for the network: {arguments}")

    monkeypatch.setattr(socket.socket, "connect", refuse)
    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
    pytest.importorskip("tensorflow_datasets")
    pytest.importorskip("array_record")
    return tmp_path / "tfds"


def test_tfds_round_trip_needs_no_tensorflow(tfds_folder, tmp_path):
    write_tfds(open_dataset(files.split_folders(tmp_path / "My Birds")))
    dataset = open_dataset("tfds:my_birds")
    assert_is_the_data(dataset)
    assert (dataset.name, classes_of(dataset)) == ("my_birds", CLASSES)
    assert "tensorflow" not in sys.modules
    with pytest.raises(UserError, match="exists"):
        write_tfds(dataset)
    with pytest.raises(UserError, match="no prepared data set 'my_bird'.*TFDS_DATA_DIR"):
        open_dataset("tfds:my_bird")
    shard = next(tfds_folder.glob("my_birds/*/*-val.array_record*"))
    shard.write_bytes(shard.read_bytes()[:100])
    with pytest.raises(UserError, match="cut off"):
        open_dataset("tfds:my_birds:1.0.0")


def test_tfds_in_tfrecord_files_needs_no_tensorflow(tfds_folder, tmp_path):
    from array_record.python.array_record_module import ArrayRecordReader

    folder = write_tfds(open_dataset(files.split_folders(tmp_path / "birds")))
    for shard in folder.glob("*.array_record-*"):
        records = ArrayRecordReader(str(shard)).read_all()
        framed = (len(each).to_bytes(12, "little") + each + bytes(4) for each in records)
        put(folder / shard.name.replace("array_record", "tfrecord"), b"".join(framed))
        shard.unlink()
    info = folder / "dataset_info.json"
    info.write_text(info.read_text().replace("array_record", "tfrecord"))
    assert_is_the_data(open_dataset("tfds:birds"))
    assert "tensorflow" not in sys.modules
    shard = next(folder.glob("*-val.tfrecord*"))
    shard.write_bytes(shard.read_bytes()[:-9])
    with pytest.raises(UserError, match="cut off"):
        open_dataset("tfds:birds")


def test_tfds_keeps_groups_and_jpeg_pixels_under_a_catalogue_name(tfds_folder, tmp_path):
    data = write_omniglot(tmp_path / "omniglot")
    put(data / "images_evaluation/X/character01/0001_02.png", encode(IMAGES[WNIDS[1]][0], "JPEG"))
    source = open_dataset(data)
    write_tfds(source)
    expected = np.array(pixels_of(source.splits["test"]))
    shutil.rmtree(data)
    copy = open_dataset("tfds:omniglot").splits["test"]
    assert copy.groups.tolist() == [0, 0, 1, 1]
    np.testing.assert_array_equal([np.asarray(copy.read(row)) for row in range(5)], expected)


def test_default_paths_and_imagenet_origin(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PROTODIFF_DATA", raising=False)
    assert default_path("mini_imagenet") == "data/mini_imagenet"
    assert default_path("glyphs:small") == "glyphs:small"
    monkeypatch.setenv("PROTODIFF_DATA", str(tmp_path))
    files.class_folders(tmp_path / "mini_imagenet")
    assert default_path("mini_imagenet_s") == str(tmp_path / "mini_imagenet")
    assert from_imagenet(open_dataset(tmp_path / "mini_imagenet", name="mine"))
    assert not from_imagenet(open_dataset("glyphs:small", name="mini_imagenet"))


@pytest.mark.parametrize(
    ("folder", "counts"),
    [
        ("mini-imagenet", {"train": (64, 38400), "val": (16, 9600), "test": (20, 12000)}),
        ("omniglot", {"train": (648, 12960), "val": (316, 6320), "test": (659, 13180)}),
    ],
)
def test_real_counts(real_data, folder, counts):
    splits = open_dataset(real_data / folder).splits
    assert {name: (len(s.classes), len(s.labels)) for name, s in splits.items()} == counts
