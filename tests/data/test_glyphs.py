"""The built-in data set, and the `inspect` command."""

import json

import numpy as np

from protodiff_jax.data import open_dataset
from protodiff_jax.data.glyphs import draw_glyphs
from protodiff_jax.data.store import Pixels, load_pixels
from tests import layout_files as files
from tests.layout_files import put


def test_glyphs_are_dark_on_white_and_drawn_the_same_each_time():
    split = open_dataset("glyphs:small").splits["train"]
    images = load_pixels(split, Pixels(32, channels=1)).reshape(24, 20, 32, 32)
    assert np.median(images) == 255
    assert images.min(axis=(2, 3)).max() < 160
    assert len(np.unique(split.digests)) == 24 * 20
    for code, again in zip(*draw_glyphs(3), strict=True):
        np.testing.assert_array_equal(images[split.classes.index(f"U+{code:04X}")], again)


def test_glyphs_look_like_their_own_class():
    split = open_dataset("glyphs:small").splits["test"]
    images = load_pixels(split, Pixels(16, channels=1)).reshape(10, 20, -1).astype(float)
    distances = np.square(images[:, 10:, None] - images[:, :10].mean(axis=1)).sum(axis=-1)
    assert (distances.argmin(axis=-1) == np.arange(10)[:, None]).mean() > 0.6


def test_inspect_counts_the_glyphs(cli):
    status, out, _ = cli("inspect", "--data=glyphs:small", "--json")
    counts = {name: (s["classes"], s["examples"]) for name, s in json.loads(out)["splits"].items()}
    assert (status, counts) == (0, {"train": (24, 480), "val": (10, 200), "test": (10, 200)})


def test_inspect_finds_copies_across_splits_only(cli, tmp_path):
    data = files.class_folders(tmp_path / "data")
    put(data / "n00000002/same split.png", files.encode(files.IMAGES["n00000003"][0]))
    copy = put(data / "n00000007/copy.png")
    flags = f"--data={data}", f"--splits={files.write_lists(tmp_path / 'lists')}"
    original = data / "n00000001/n0000000100000000.png"
    assert json.loads(cli("inspect", *flags, "--json")[1])["duplicates"] == [
        [{"split": "train", "path": str(original)}, {"split": "test", "path": str(copy)}]
    ]
    out = cli("inspect", *flags)[1]
    assert "Layout: class folders" in out
    assert "train: 3 classes, 10 images, 3 to 4 a class" in out
    assert f"{original} = {copy}" in out


def test_inspect_counts_one_in_the_singular(cli, tmp_path):
    put(tmp_path / "cat/a.png")
    assert "test: 1 class, 1 image, 1 a class" in cli("inspect", f"--data={tmp_path}")[1]


def test_inspect_names_every_unreadable_image(cli, tmp_path):
    put(tmp_path / "cat/a.jpg", files.HTML), put(tmp_path / "dog/b.jpg", files.LFS)
    status, out, err = cli("inspect", f"--data={tmp_path}")
    assert (status, out) == (2, "")
    assert "a.jpg is an HTML page" in err and "b.jpg is a Git LFS pointer" in err
