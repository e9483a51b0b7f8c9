"""What labelling tools and spreadsheets write, given as `--support`, `--truth` and `--data`."""

import csv
import io
import json
import os
import shutil
from pathlib import Path

import numpy as np
import openpyxl
import pytest

from tests.layout_files import encode, put
from tests.tiny_models import write_model

COLOURS = {"cardboard": (220, 50, 50), "glass": (50, 50, 220)}
# A label, its number and the image's own number.
ROWS = [(label, index, 3 * index + n) for index, label in enumerate(COLOURS) for n in range(3)]


def photo(path, label, seed):
    blotches = np.random.default_rng(seed).integers(-35, 35, (6, 6, 3)) + COLOURS[label]
    return put(Path(path), encode(blotches.astype(np.uint8).repeat(4, 0).repeat(4, 1)))


def table(path, header, row, place="photos/{n}.png", rows=ROWS, encoding="utf-8"):
    """Writes the photos at `place`, and a line for each."""
    lines = [header]
    for label, index, n in rows:
        fields = {"label": label, "index": index, "other": 1 - index, "n": n, "odd": n % 2}
        photo(place.format(**fields), label, n)
        lines.append(row.format(**fields))
    return put(Path(path), "\n".join([*lines, ""]).encode(encoding))


def class_folders(root, shift=0):
    for label, _, n in ROWS:
        photo(f"{root}/{label}/{n}.png", label, n + shift)
    return Path(root)


def workbook():
    rows = csv.reader(
        table("t.csv", "Photo,Material", "photos/{n}.png,{label}").read_text().splitlines()
    )
    book = openpyxl.Workbook()
    book.active.append(["Notes on the photos"])
    sheet = book.create_sheet()
    for row in [["Bins, week 3"], [], *rows, ["photos/unread.png", "#N/A"]]:
        sheet.append(row)
    book.save("labels.xlsx")
    os.remove("t.csv")
    return "labels.xlsx"


def with_unlabelled(name):
    photo(f"set/{name}/9.png", "glass", 9)
    return class_folders("set")


def zipped(source):
    archive = shutil.make_archive("set", "zip", ".", source)
    shutil.rmtree(source)
    return archive


LABEL_STUDIO = "annotation_id,annotator,material,created_at,id,image,lead_time"
EXPORTS = {
    "Kaggle": lambda: table("set/labels.csv", "id,breed", "f{n}e,{label}", "set/train/f{n}e.jpg"),
    "Kaggle's numbers": lambda: table("t.csv", ",image_id,kind", "{n},{n},{label}", "t/00{n}.png"),
    "Roboflow": lambda: (
        table(
            "train/_classes.csv",
            "filename, cardboard, glass",
            "{n}.png, {other}, {index}",
            "train/{n}.png",
        ).parent
    ),
    "one-hot beside notes": lambda: table(
        "t.csv", "image,cardboard,glass,note", "photos/{n}.png,{other}.0E+00,{index},shot {n}"
    ),
    "Label Studio": lambda: table(
        "t.csv",
        LABEL_STUDIO,
        "1{n},1,{label},2024-05-0{odd}T10:00,2{n},/data/upload/3/3fa8c2d{n}-my_photo_{n}.png,1.{n}1",
        "photos/my photo ({n}).png",
    ),
    "one choice in JSON": lambda: table(
        "t.csv", "image,choice", 'photos/{n}.png,"{{""choices"": [""{label}""]}}"'
    ),
    "imagefolder": lambda: (
        table(
            "set/metadata.jsonl",
            "",
            '{{"file_name": "{odd}/{n}.png", "kind": "{label}"}}',
            "set/{odd}/{n}.png",
        ).parent
    ),
    "LightlyStudio": lambda: table(
        "t.csv", "file_path_abs,class_name", r"C:\Users\a\photos\{n}.png,{label}"
    ),
    "names beside numbers": lambda: table(
        "t.csv", "pic,code,material,subset", "photos/{n}.png,{index},{label},train"
    ),
    "no header": lambda: table("t.csv", "", "photos/{n}.png;{label}"),
    "more cells": lambda: table(
        "cub/split/train.csv",
        "filename, label, concept",
        "{n}.png,{label},6,1{n},2",
        "cub/images/{n}.png",
    ),
    "missing labels": lambda: table(
        "t.csv",
        '"","path","label"\n"0","gone.png",NA\n"0","x.png","no_label"',
        '"{n}","photos/{n}.png","{label}"',
    ),
    "Excel": workbook,
    "CVAT": lambda: with_unlabelled("no_label"),
    "FiftyOne": lambda: with_unlabelled("_unlabeled"),
    "zip": lambda: zipped(class_folders("set")),
    "zipped table": lambda: zipped(
        table("s/t.csv", "id,kind", "x{n},{label}", "s/all/x{n}.png").parent
    ),
}


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return f"--encoder={write_model(tmp_path_factory.mktemp('encoder'), 'resnet')}"


@pytest.fixture
def predict(cli, encoder, tmp_path_factory, monkeypatch):
    """Runs `predict` in an empty folder. `../elsewhere` has other photos, in class folders."""
    monkeypatch.chdir(root := tmp_path_factory.mktemp("user"))
    class_folders("elsewhere/set", shift=20)
    os.mkdir("here")
    monkeypatch.chdir(root / "here")
    return lambda *flags: cli("predict", encoder, *flags)


OTHERS = "../elsewhere/set"


def labels_of(result):
    status, out, log = result
    assert status == 0, log
    return [row["label"] for row in csv.DictReader(io.StringIO(out))]


def sizes_of(cli, *flags):
    status, out, log = cli("inspect", "--json", *flags)
    assert status == 0, log
    return {name: split["class_sizes"] for name, split in json.loads(out)["splits"].items()}


def refusal(result):
    assert result[0] == 2, result
    return result[2]


@pytest.mark.parametrize("tool", EXPORTS)
def test_an_export_serves_as_support_truth_and_data(tool, predict, cli):
    export = EXPORTS[tool]()
    result = predict(f"--support={export}", f"--query={OTHERS}")
    assert labels_of(result) == [label for label, *_ in ROWS]
    assert "2 classes from 6 labelled" in result[2]
    queries = export if str(export).endswith(".zip") else "."
    log = predict(f"--support={OTHERS}", f"--query={queries}", f"--truth={export}")[2]
    assert "Accuracy: 100.0% on 6 images" in log
    assert sizes_of(cli, f"--data={export}") == {"test": {"cardboard": 3, "glass": 3}}


def test_gtsrbs_numbers_are_the_labels_and_match_its_folders(predict):
    for label, index, n in ROWS:
        photo(f"train/0000{index}/{n}.png", label, 20 + n)
    header = "Filename;Width;Height;Roi.X1;ClassId"
    truth = table("test/GT.csv", header, "{n}.png;3{odd};3{n};{odd};{index}", "test/{n}.png")
    assert "100.0% on 6 images" in predict("--support=train", "--query=test", f"--truth={truth}")[2]


def test_two_likely_columns_are_named_and_a_flag_settles_it(predict, cli):
    table("t.csv", "photo,material,lit by", "photos/{n}.png,{label},lamp {odd}")
    flags = "--support=t.csv", f"--query={OTHERS}"
    assert "'material', 'lit by'" in refusal(predict(*flags))
    assert {*labels_of(predict(*flags, "--label-column=Material"))} == {*COLOURS}
    assert "--label-column" in refusal(cli("inspect", "--data=t.csv"))
    sizes = sizes_of(cli, "--data=t.csv", "--label-column=lit by")
    assert sizes == {"test": {"lamp 0": 3, "lamp 1": 3}}
    scored = "eval", "--encoder=mini-resnet12", "--data=t.csv", "--way=2", "--query=2"
    assert "--label-column" in refusal(cli(*scored))
    assert "2-way" in cli(*scored, "--label-column=material", "--method=cosine", "--episodes=4")[1]
    trained = "--config=mini_1shot:smoke", "--data=t.csv", "--workdir=run"
    assert "no train or val split" in refusal(cli(*trained, "--label-column=material"))
    assert "no column 'size'" in refusal(predict(*flags, "--label-column=size"))


@pytest.mark.parametrize(
    "name", ["Image_{n}.png", "Image_{n}", "/data/upload/1/0a1b2c3d-Image_{n}.png"]
)
@pytest.mark.parametrize("folder", [".", "../downloads"])
def test_a_name_that_fits_a_training_image_and_a_query_is_refused(name, folder, predict):
    for label, _, n in ROWS:
        photo(f"test/Image_{5 - n}.png", label, 30 + n)
    labels = table(
        f"{folder}/labels.csv", "filename,label", name + ",{label}", "train/Image_{n}.png"
    )
    message = refusal(predict(f"--support={labels}", "--query=test"))
    assert "line 2" in message and "train/Image_0.png" in message and "test/Image_0.png" in message
    # Both of the cures work.
    for place in ("train/labels.csv", "train.csv"):
        labels = labels.rename(place)
        assert labels_of(predict(f"--support={labels}", "--query=test"))[0] == "glass"


def test_the_query_folder_is_not_preferred_for_being_the_working_directory(predict, monkeypatch):
    photo("test/0.png", "glass", 30)
    table("labels.csv", "filename,label", "{n}.png,{label}", "train/{n}.png")
    monkeypatch.chdir("test")
    assert "fits several files" in refusal(predict("--support=../labels.csv", "--query=."))


def test_a_missing_image_is_not_replaced_by_one_of_its_name_in_another_folder(predict):
    for prefix in ("train/", "/home/someone/train/"):
        table("t.csv", "path,label", prefix + "{n}.png,{label}", "test/{n}.png")
        assert "missing" in refusal(predict("--support=t.csv", "--query=test"))


@pytest.mark.parametrize(
    "names", [("train", "valid", "test"), ("Training_set", "Test_set"), ("seg_train", "seg_test")]
)
@pytest.mark.parametrize("tabled", [False, True])
def test_of_several_splits_the_support_is_the_training_one(names, tabled, predict, cli):
    for number, name in enumerate(names):
        for label, _, n in ROWS:
            file = photo(f"set/{name}/{'' if tabled else label}/{n}.png", label, 10 * number + n)
            if tabled:
                with open(file.parent / "metadata.csv", "a") as rows:
                    print("file_name,label", f"{file.name},{label}", sep="\n", file=rows)
    log = predict("--support=set", f"--query=set/{names[-1]}", "--truth=set")[2]
    assert "2 classes from 6 labelled" in log and "100.0% on 6 images" in log
    count = 3 * len(names)
    assert sizes_of(cli, "--data=set") == {"test": {"cardboard": count, "glass": count}}


def test_splits_with_no_class_folders_are_never_classes(predict, cli):
    photo("set/test/new.png", "glass", 30)
    labels = table("t.csv", "id,breed", "{n},{label}", "set/train/{n}.png")
    assert "are splits" in refusal(predict("--support=set", "--query=set/test"))
    assert "are splits" in refusal(cli("inspect", "--data=set"))
    labels.rename("set/labels.csv")
    put(Path("set/sample_submission.csv"), "id,cardboard,glass\nnew,0.5,0.5\n")
    assert labels_of(predict("--support=set", "--query=set/test")) == ["glass"]
    assert sizes_of(cli, "--data=set") == {"test": {"cardboard": 3, "glass": 3}}


def test_a_tables_column_of_splits_keeps_test_rows_out_of_the_support(predict):
    table("t.csv", "path,label,split\nother.png,glass,test", "photos/{n}.png,{label},train")
    photo("other.png", "glass", 30)
    assert "from 6 labelled" in predict("--support=t.csv", "--query=other.png")[2]


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("image,choice", 'photos/{n}.png,"{{""choices"": [""{label}"", ""dirty""]}}"'),
        ("image,choice", "photos/{n}.png,\"['{label}', 'dirty']\""),
        ("filename,cardboard,glass,dirty", "photos/{n}.png,{other},{index},1"),
    ],
)
def test_several_labels_for_an_image_are_refused_with_the_line(header, row, predict):
    table("t.csv", header, row)
    message = refusal(predict("--support=t.csv", "--query=photos"))
    assert "Line 2 of t.csv gives an image several labels: cardboard, dirty" in message


def test_a_quoted_na_is_a_class_and_survives_our_own_table(predict):
    text = table("t.csv", "path,label", "photos/{n}.png,{label}").read_text()
    put(Path("t.csv"), text.replace("glass", '"NA"').replace("cardboard", "Cardboard", 1))
    assert predict("--support=t.csv", f"--query={OTHERS}", "--out=out.csv")[0] == 0
    labels = labels_of(predict("--support=out.csv", "--query=photos"))
    assert labels == ["cardboard"] * 3 + ["NA"] * 3


def test_our_own_guesses_give_no_accuracy(predict, cli):
    class_folders("set")
    assert predict(f"--support={OTHERS}", "--query=set", "--out=out.csv")[0] == 0
    assert "%" not in predict("--support=out.csv", f"--query={OTHERS}")[2]
    assert "ccuracy: " not in refusal(
        predict(f"--support={OTHERS}", "--query=set", "--truth=out.csv")
    )
    assert "guesses" in refusal(cli("inspect", "--data=out.csv"))


@pytest.mark.parametrize(
    ("encoding", "names", "is_read"),
    [
        ("cp1251", ("cardboard", "стекло"), False),
        ("cp1252", ("cartón", "niño"), True),
        ("cp1252", ("maçã", "pâté à l’œuf"), True),
        ("cp1250", ("karton", "szkło"), False),
        ("cp1253", ("γυαλί", "χαρτόνι"), False),
        ("cp1254", ("kağıt", "şişe"), False),
        ("gbk", ("狗", "猫"), False),
        ("mac_roman", ("blé", "café"), False),
    ],
)
def test_a_code_page_gives_the_right_names_or_is_named_as_the_cause(
    encoding, names, is_read, predict, cli
):
    text = table("t.csv", "path,label", "photos/{n}.png,{label}").read_text()
    put(
        Path("t.csv"),
        text.replace("cardboard", names[0]).replace("glass", names[1]).encode(encoding),
    )
    if is_read:
        assert sizes_of(cli, "--data=t.csv") == {"test": dict.fromkeys(names, 3)}
    else:
        assert "not in UTF-8" in refusal(cli("inspect", "--data=t.csv"))


@pytest.mark.parametrize("data", ["set.zip", "packed"])
def test_what_choose_writes_of_an_archive_can_be_labelled_and_read_back(
    data, predict, cli, encoder
):
    zipped(class_folders("set"))
    os.mkdir("packed")
    for label in COLOURS:
        shutil.make_archive(f"packed/{label}", "tar", OTHERS, label)
    assert cli("choose", encoder, f"--data={data}", "--count=4", "--out=t.csv")[0] == 0
    paths = [row["path"] for row in csv.DictReader(Path("t.csv").read_text().splitlines())]
    assert all(".zip/" in path or ".tar/" in path for path in paths)
    put(Path("t.csv"), "path,label\n" + "".join(f"{x},{Path(x).parent.name}\n" for x in paths))
    result = predict("--support=t.csv", "--query=set.zip", "--report=page.html")
    assert labels_of(result) == [label for label, *_ in ROWS]
