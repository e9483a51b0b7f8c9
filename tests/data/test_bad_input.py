"""Mistakes, failed downloads, spreadsheets' tables and hostile files."""

import collections
import io
import os
import pickle
import random
import sys
import tarfile
import zipfile

import numpy as np
import pytest

from protodiff_jax.data import archives, open_dataset
from protodiff_jax.data.pickles import load_pickle
from protodiff_jax.errors import UserError
from tests import layout_files as files
from tests.layout_files import CLASSES, HTML, LFS, WNIDS, WRITERS, put

# A writer, and one of its files that is not an image.
CONTAINERS = [
    ("zip", "data.zip"),
    ("tar", "data.tar"),
    ("gztar", "data.tar.gz"),
    ("category_pickles", "miniImageNet_category_split_val.pickle"),
    ("cache_pickles", "mini-imagenet-cache-test.pkl"),
    ("tiered_arrays", "val_images.npz"),
    ("tiered_pngs", "val_images_png.pkl"),
    ("tiered_pngs", "val_labels.pkl"),
    ("parquet", "data/val-00000-of-00001.parquet"),
    ("split_tables", "val.csv"),
    ("label_table", "labels.csv"),
]


def written(writer, root):
    if writer == "parquet":
        pytest.importorskip("pyarrow")
    return WRITERS[writer][0](root)


@pytest.mark.parametrize(("writer", "file"), CONTAINERS)
def test_failed_downloads_are_named(writer, file, tmp_path):
    path = written(writer, tmp_path)
    whole = (tmp_path / file).read_bytes()
    faults = {"HTML page": HTML, "Git LFS pointer": LFS, "empty": b""}
    if not file.endswith(".csv"):
        faults["cut off"] = whole[: len(whole) // 2]
    for cause, content in faults.items():
        put(tmp_path / file, content)
        with pytest.raises(UserError, match=f"{file} is .*{cause}"):
            open_dataset(path)


@pytest.mark.parametrize(("writer", "file"), CONTAINERS)
def test_damaged_files_are_read_or_refused_cleanly(writer, file, tmp_path):
    path = written(writer, tmp_path)
    whole, draw = (tmp_path / file).read_bytes(), random.Random(0)
    refused = 0
    for _ in range(int(os.environ.get("PROTODIFF_FUZZ_ROUNDS", 10))):
        damaged = bytearray(whole)
        start = draw.randrange(len(whole))
        damaged[start : start + draw.choice([1, 1, 4, 40])] = draw.randbytes(draw.choice([0, 1, 4]))
        put(tmp_path / file, bytes(damaged))
        try:
            for split in open_dataset(path).splits.values():
                assert split.read(len(split.labels) - 1).mode == "RGB"
        except UserError:
            refused += 1
    assert refused


def test_missing_data_says_where_to_get_it(tmp_path):
    for path in (tmp_path / "absent", tmp_path):
        with pytest.raises(UserError, match="no data at.*Ravi.*--data.*PROTODIFF_DATA"):
            open_dataset(path, name="mini_imagenet")


def test_folders_that_cannot_be_used(tmp_path):
    put(tmp_path / "flat/a.png")
    with pytest.raises(UserError, match="no layout.* no class folders"):
        open_dataset(tmp_path / "flat")
    with pytest.raises(UserError, match="no layout.* known by its name"):
        open_dataset(put(tmp_path / "download", b"PK"))
    data = files.split_folders(tmp_path / "data")
    (data / "test" / WNIDS[0]).mkdir()
    with pytest.raises(UserError, match=f"{WNIDS[0]} has no images"):
        open_dataset(data)
    put(data / "test" / WNIDS[0] / "a.png")
    with pytest.raises(UserError, match=f"'{WNIDS[0]}' is in two splits.*train and test"):
        open_dataset(data)
    put(data / "valid/x/a.png")
    with pytest.raises(UserError, match="both give the val split"):
        open_dataset(data)


@pytest.mark.parametrize(
    ("lists", "cause"),
    [
        ({**CLASSES, "val": [WNIDS[0]]}, "two splits"),
        ({**CLASSES, "val": ["unicorn"]}, "lacks: 1 in all, first 'unicorn'"),
        ({**CLASSES, "val": [HTML.decode()]}, "val.txt is an HTML page"),
        ({}, "does not exist"),
    ],
)
def test_bad_class_lists(lists, cause, tmp_path):
    with pytest.raises(UserError, match=cause):
        open_dataset(files.class_folders(tmp_path / "a"), files.write_lists(tmp_path / "b", lists))


def test_a_listed_group_without_its_class_is_refused(tmp_path):
    lists = put(tmp_path / "lists/test.csv", f"{WNIDS[0]},birds\n,birds\n")
    with pytest.raises(UserError, match="a group and no class"):
        open_dataset(files.class_folders(tmp_path / "data"), lists)


@pytest.fixture
def table(tmp_path):
    for name in ("a.png", "b c.png", "sub/d.png"):
        put(tmp_path / name)
    return lambda content: open_dataset(put(tmp_path / "table.csv", content)).splits["test"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "text",
    [
        "path,label\na.png,007\nb c.png,café\nsub/d.png,007",
        "sep=;\r\nLABEL;Path\r\n007;a.png\r\n;\r\n\r\ncafé;b c.png\r\n007;sub\\d.png\r\n",
        'My photos, 2024\n\n\tFile Name\tClass\t\n1\t"a.png"\t007\n2\tb c.png\tcafé \n3\tsub/d.png\t007',  # noqa: E501
        'path, label\r./sub/d.png, "007"\rpath, label\ra.png, 007\rb c.png, café\ra.png, 007\r',
    ],
    ids=["plain", "semicolons", "title and tabs", "joined by hand"],
)
def test_tables_as_people_save_them(text, encoding, table):
    if encoding == "cp1252" and "\n" not in text:
        encoding = "mac_roman"  # Only Excel's "Macintosh" CSV ends its lines so.
    split = table(text.encode(encoding))
    assert split.classes == ("007", "café")
    assert [os.path.basename(path) for path in split.paths] == ["a.png", "d.png", "b c.png"]


def test_labels_that_look_the_same_are_one_class(table):
    split = table("path,label\na.png,caf\u00e9 noir\nb c.png,cafe\u0301\u00a0noir\0")
    assert split.classes == ("caf\u00e9 noir",)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("name,age\nAda,36", "No column .* names an image"),
        ("path,label\n", "no rows"),
        ("path,label\na.png,cat\nx.png,cat\ny.png,cat", "missing.*2 in all.*'x.png' on line 3"),
        ("File Name,label\n,cat", "Line 2 .* has no File Name"),
        ('path,label\r\na.png,"cat\r\nb c.png,dog\r\n', "Line 2 .* never closed"),
        ("path,label\na.png,cat,black", "Line 2 .* more cells"),
        ("path,label\na.png,cat\n./a.png,dog", "Lines 2 and 3 .* disagree"),
        ("path,label,Label\na.png,cat,dog", "two label columns"),
        ("path,label,split\na.png,cat,later", "Line 2 .* split 'later'"),
        ("path,label\na\0.png,cat", "missing"),
    ],
)
def test_bad_tables(text, cause, table):
    with pytest.raises(UserError, match=cause):
        table(text)


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"labels": None}, "needs the arrays"),
        ({"features": np.ones(2)}, r"shape \[example, dim\]"),
        ({"features": np.array([[1.0], [1e300]])}, "Row 1 .* infinity"),
        ({"labels": [1, 2, 3]}, "one of `labels` for each of its examples, 2 in all"),
        ({"labels": [1.0, np.nan]}, "gaps"),
        ({"labels": [1, 1], "splits": ["train", "test"]}, "two splits"),
        ({"labels": np.array([os.getcwd, 1], object)}, "only arrays and plain containers"),
        ({"format": 2}, "Upgrade"),
    ],
)
def test_bad_features(arrays, cause, tmp_path):
    arrays = {"features": np.eye(2), "labels": [0, 1], **arrays}
    np.savez(tmp_path / "f.npz", **{key: a for key, a in arrays.items() if a is not None})
    with pytest.raises(UserError, match=cause):
        open_dataset(tmp_path / "f.npz")


def test_a_missing_library_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "anndata", None)
    with pytest.raises(UserError, match=r"anndata.*protodiff-jax\[data\]"):
        open_dataset(put(tmp_path / "cells.h5ad", "x"))


def test_a_missing_parquet_shard_is_noticed(tmp_path):
    with pytest.raises(UserError, match="1 of the 2 files train-"):
        open_dataset(put(tmp_path / "train-00000-of-00002.parquet", "x").parent)


@pytest.mark.parametrize("protocol", [0, 2, 4, 5])
def test_pickled_arrays_and_containers_come_back(protocol, tmp_path):
    arrays = [np.arange(6, dtype=">i4").reshape(2, 3).T, np.array(["é", "ab"]), np.array([{}, 1])]
    arrays += [np.arange(24).reshape(2, 3, 4).transpose(1, 0, 2), np.empty(0)]
    plain = [np.int64(3), np.str_("é"), b"", b"\xff", {1}, collections.defaultdict(list, a=[1])]
    found = load_pickle(put(tmp_path / "a.pkl", pickle.dumps([arrays, plain], protocol)))
    assert [array.tolist() for array in found[0]] == [array.tolist() for array in arrays]
    assert found[1] == plain


def python_2_array(code, data, length=2):
    """An array as Python 2 pickled it, with its bytes as a `str`."""
    return (
        b"\x80\x02cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R"
        b"(K\x01K%c\x85cnumpy\ndtype\nU\x02%sK\x00K\x01\x87R"
        b"(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb\x89U%c%stb."
    ) % (length, code, len(data), data)


def test_a_python_2_pickle(tmp_path):
    assert load_pickle(put(tmp_path / "a", python_2_array(b"u1", b"\xff\x80"))).tolist() == [
        255,
        128,
    ]


@pytest.mark.parametrize(
    "content",
    [
        b"cos\nmkdir\n(Vran\ntR.",
        b"cbuiltins\neval\n(V__import__('os').mkdir('ran')\ntR.",
        b"cnumpy\nsave\n(Vran\nI1\ntR.",
        b"cbuiltins\nbytes\n(I99999999999\ntR.",
        b"c_codecs\nencode\n(Vx\nVrot13\ntR.",
        b"cnumpy\nndarray\n(I1\nVO\nC\x08AAAAAAAAtR.",
        python_2_array(b"O8", b"AAAAAAAA", length=1),
        python_2_array(b"O8", b"AAAAAAAA", length=8),
    ],
    ids=range(8),
)
def test_a_pickle_builds_nothing_else(content, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match="a.pkl"):
        load_pickle(put(tmp_path / "a.pkl", content))
    assert os.listdir() == ["a.pkl"]


def write_tar(path, *members):
    with tarfile.open(path, "w") as archive:
        for name, kind, link in members:
            member = tarfile.TarInfo(name)
            content = files.encode(files.IMAGES[WNIDS[0]][0]) if kind == tarfile.REGTYPE else b""
            member.type, member.linkname, member.size = kind, link, len(content)
            archive.addfile(member, io.BytesIO(content))
    return path


@pytest.mark.parametrize(
    "name", ["../../../out.png", "{root}/out.png", "a\\..\\..\\..\\..\\out.png"]
)
def test_an_archive_cannot_write_outside_its_folder(name, tmp_path, monkeypatch):
    monkeypatch.setenv("PROTODIFF_CACHE", str(tmp_path / "cache"))
    name = name.format(root=tmp_path)
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr(name, "x")
    for path in (tmp_path / "a.zip", write_tar(tmp_path / "a.tar", (name, tarfile.REGTYPE, ""))):
        with pytest.raises(UserError, match="outside its folder"):
            open_dataset(path)
    assert not list(tmp_path.rglob("out.png"))


def test_links_in_a_tar(tmp_path):
    image = ("cat/a.png", tarfile.REGTYPE, "")
    hard = write_tar(tmp_path / "hard.tar", image, ("dog/b.png", tarfile.LNKTYPE, "cat/a.png"))
    assert open_dataset(hard).splits["test"].read(1).size == (8, 8)
    soft = write_tar(tmp_path / "soft.tar", ("cat", tarfile.SYMTYPE, str(tmp_path)), image)
    with pytest.raises(UserError, match="'cat' is a link"):
        open_dataset(soft)
    assert not (tmp_path / "a.png").exists()


def test_a_tar_cut_between_two_files_is_noticed(tmp_path):
    path = write_tar(tmp_path / "a.tar", *[(f"{c}/a.png", tarfile.REGTYPE, "") for c in "abc"])
    os.truncate(path, 2048)
    with pytest.raises(UserError, match="cut off"):
        open_dataset(path)


def test_nothing_unpacks_past_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "ALLOWANCE_BYTES", 10**6)
    zeros = put(tmp_path / "zeros/a.png", bytes(2 * 10**6))
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write(zeros, "cat/a.png")
    with tarfile.open(tmp_path / "a.tgz", "w:gz") as archive:
        archive.add(zeros, "cat/a.png")
    np.savez_compressed(tmp_path / "a.npz", features=np.zeros((2, 10**6), np.uint8), labels=[0, 1])
    for name in ("a.zip", "a.tgz", "a.npz"):
        with pytest.raises(UserError, match="unpack to more than 1 MB"):
            open_dataset(tmp_path / name)


def test_zip_names_that_do_not_declare_their_utf8(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("cafXX/a.png", "x")
    put(tmp_path / "a.zip", (tmp_path / "a.zip").read_bytes().replace(b"XX", "é".encode()))
    assert open_dataset(tmp_path / "a.zip").splits["test"].classes == ("café",)
