"""A saved classifier loses no example, opens only if it is whole, and gives no picture away."""

import os
import shutil
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from PIL import Image

from protodiff_jax import FewShotClassifier
from protodiff_jax.cli import main
from protodiff_jax.labelling import saving
from tests.tiny_models import scene


def add_class(folder, seed):
    os.makedirs(folder)
    for number in range(2):
        scene(seed + number).save(f"{folder}/{number}.png")


def sizes(path):
    labeller = saving.load(path)
    return dict(zip(labeller.classes.tolist(), np.bincount(labeller.labels), strict=True))


def test_a_table_of_ones_own_is_not_replaced_by_a_classifier(predict):
    Path("mine.csv").write_text("path,label\n")
    status, _, log = predict("--save=mine.csv")
    assert (status, "--overwrite" in log, Path("mine.csv").read_text()) == (2, True, "path,label\n")


def test_only_the_same_pixels_take_a_new_label(predict, cli):
    predict("--save=m")
    os.makedirs("more/chipped")
    for file in Path("support/007").iterdir():
        image = Image.open(file)
        image.putpixel((9, 9), (255, 0, 0))
        image.save(f"more/chipped/{file.name}")
    assert cli("predict", "--model=m", "--support=more", "--save=m")[0] == 0
    assert (sizes("m")["007"], sizes("m")["chipped"]) == (4, 4)
    os.makedirs("again/chipped")
    Image.open("support/007/0.png").save("again/chipped/same.bmp")
    assert cli("predict", "--model=m", "--support=again", "--save=m")[0] == 0
    assert (sizes("m")["007"], sizes("m")["chipped"]) == (3, 5)


def test_forgetting_the_model_loses_nothing(predict):
    for _ in range(2):
        assert predict("--save=m")[0] == 0
    before = Path("m").read_bytes()
    add_class("more/a", 0), add_class("more/b", 5)
    status, _, log = predict("--support=more", "--save=m")
    assert (status, "12 examples that would be lost" in log) == (2, True)
    assert Path("m").read_bytes() == before


def test_an_addition_waits_for_another_and_keeps_both(predict):
    predict("--save=m")
    add_class("first/a", 0), add_class("second/b", 5)
    words = ["predict", "--model=m", "--support=second", "--save=m"]
    with saving.locked(Path("m")):
        model, other = FewShotClassifier.load("m"), threading.Thread(target=main, args=[words])
        other.start()
        time.sleep(0.5)
        model.add_examples(sorted(Path("first/a").iterdir()), ["a", "a"]).save("m")
    other.join()
    assert (sizes("m")["a"], sizes("m")["b"]) == (2, 2)


def test_an_export_stays_whole_when_it_grows(predict, cli):
    predict("--save=m")
    add_class("more/a", 0)
    cli("export", "--model=m", "--out=shop")
    cli("predict", "--model=shop", "--support=more", "--save=shop/classifier.safetensors")
    shutil.move("shop", "moved")
    assert sizes("moved")["a"] == 2
    assert saving.load("moved").encoder.startswith(os.path.realpath("moved"))


@pytest.mark.parametrize("place", [0.02, 0.5, 0.95])
def test_changed_bytes_are_refused(predict, cli, place):
    predict("--save=m")
    stored = bytearray(Path("m").read_bytes())
    stored[int(place * len(stored))] ^= 1
    Path("m").write_bytes(stored)
    status, printed, log = cli("predict", "--model=m", "--query=new")
    assert (status, printed, "damaged" in log) == (2, "", True)


def test_beside_its_features_an_example_leaves_a_few_bytes_and_no_name(predict):
    predict("--save=m")
    arrays = safetensors.numpy.load_file("m")
    marks = [array for key, array in arrays.items() if not key.startswith(("features", "fitted/"))]
    assert sum(array.nbytes for array in marks) < 12 * 150
    assert b".png" not in Path("m").read_bytes()
