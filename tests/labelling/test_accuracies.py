"""No printed accuracy rests on relatives or guesses, or hides what it left out."""

import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps

from tests.tiny_models import scene

VARIANTS = {
    "crops": lambda image, step: image.crop((2 * step, step, 66 + 2 * step, 66 + step)),
    "mirrors": lambda image, step: (image, ImageOps.mirror(image), ImageOps.flip(image))[step],
    "burst": lambda image, step: image.rotate(step).point(lambda level: level + 6 * step),
    "roboflow": lambda image, step: image.rotate(25 * step).point(lambda level: level + step),
}


@pytest.mark.parametrize("kind", VARIANTS)
def test_relatives_under_random_labels_do_not_vouch_for_each_other(predict, kind):
    for number in range(18):
        os.makedirs(f"random/{number % 3}", exist_ok=True)
        colour = "rgb({},{},{})".format(*np.random.default_rng(number).integers(50, 200, 3))
        for step in range(3):
            name = f"{number}_jpg.rf.{step}" if kind == "roboflow" else f"{number}-{step}"
            VARIANTS[kind](scene(number, colour), step).save(f"random/{number % 3}/{name}.png")
    _, printed, log = predict("--support=random", "--out=out.csv")
    assert float(re.search(r"accuracy: ([\d.]+)%", printed)[1]) < 60
    assert "held out together" in log


def test_classes_that_are_one_burst_each_get_no_figure(predict):
    for number in range(3):
        os.makedirs(f"bursts/{number}")
        for step in range(3):
            VARIANTS["crops"](scene(number), step).save(f"bursts/{number}/{step}.png")
    printed = predict("--support=bursts", "--out=out.csv")[1]
    assert "no accuracy" in printed and "%" not in printed


def test_no_accuracy_comes_from_guesses(predict):
    predict("--query=support", "--out=guesses.csv")
    printed = predict("--support=guesses.csv", "--out=out.csv")[1]
    assert "12 guesses" in printed and "%" not in printed
    predict("--out=out.csv")
    status, _, log = predict("--truth=out.csv")
    assert (status, "holds guesses" in log) == (2, True)


def test_the_truth_may_differ_in_case_and_counts_what_cannot_be_read(predict):
    os.rename("support/007", "support/glass")
    Path("truth.csv").write_text("path,label\nnew/0-8.png,Glass\nnew/0-9.png,Glass \nnew/1-8.png,x")
    Path("new/1-8.png").write_text("broken")
    printed = predict("--truth=truth.csv", "--out=out.csv")[1]
    assert re.search(r"Accuracy: 100.0% on 2 images .*, leaving out 1 that", printed)
    assert "1 image that could not be read" in printed


def test_a_truth_that_names_no_class_is_refused(predict):
    Path("truth.csv").write_text("path,label\nnew/0-8.png,verre\n")
    assert predict("--truth=truth.csv")[0] == 2


@pytest.mark.parametrize("command", [["choose", "--count=6"], ["cluster"]])
def test_paths_into_a_zip_are_found_again(predict, cli, encoder, command):
    shutil.make_archive("s", "zip", ".", "new")
    shutil.rmtree("new")
    rows = cli(*command, f"--encoder={encoder}", "--data=s.zip")[1].splitlines()[1:]
    paths = [row.split(",")[0] for row in rows]
    assert len(paths) == 6 and all(path.startswith("s.zip/new/") for path in paths)
    Path("l.csv").write_text("\n".join(["path,label", *(f"{p},c{p[10]}" for p in paths)]))
    status, printed, _ = predict("--support=l.csv", "--query=s.zip", "--report=page.html")
    assert (status, printed.count("png,c0,")) == (0, 2)
    again = cli("choose", f"--encoder={encoder}", "--data=s.zip", "--count=2", "--support=l.csv")
    assert (again[0], len(again[1].splitlines())) == (0, 1)


@pytest.mark.parametrize("copies", [1, 3])
def test_choosing_among_copies_gives_one(predict, cli, encoder, copies):
    os.mkdir("same")
    for number in range(copies):
        Image.open("new/0-8.png").save(f"same/{number}.png")
    status, printed, _ = cli("choose", f"--encoder={encoder}", "--data=same", "--count=2")
    assert (status, len(printed.splitlines())) == (0, 2)
