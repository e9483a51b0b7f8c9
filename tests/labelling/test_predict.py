import csv
import io
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from protodiff_jax import FewShotClassifier, hub
from protodiff_jax.files import write_csv
from tests.tiny_models import noise, picture, write_model


def table(text):
    return {row["path"]: row for row in csv.DictReader(io.StringIO(text, newline=""))}


def test_two_folders_give_labels(predict, tmp_path):
    for litter in (".DS_Store", "Thumbs.db", "._0.png", ".ipynb_checkpoints/a.png"):
        for folder in ("new", "support", "support/007"):
            (tmp_path / folder / litter).parent.mkdir(exist_ok=True)
            (tmp_path / folder / litter).write_text("litter")
    status, printed, log = predict("--out=labels.csv")
    text = (tmp_path / "labels.csv").read_text(encoding="utf-8-sig")
    assert (status, "Skipped" in log) == (0, False)
    assert printed == "Leave-one-out accuracy: 100.0% on 12 support images.\n"
    assert text.startswith("path,label,confidence,alternative\nnew/0-8.png,007,")
    assert all(0.9 < float(row["confidence"]) <= 1 for row in table(text).values())
    labels = [row["label"] for row in table(text).values()]
    assert labels == ["007"] * 2 + ["<b>café au lait"] * 2 + ["'=1+1"] * 2
    assert predict()[1] == text
    assert table(predict("--query=new/2-9.png")[1]) == {"new/2-9.png": table(text)["new/2-9.png"]}


def test_files_as_people_have_them_give_the_same_answer(predict):
    clean = picture("#a65", 1, (60, 48))
    exif = Image.Exif()
    exif[0x0112] = 6
    clean.save("new/clean.png")
    clean.rotate(90, expand=True).save("new/same-turned.png", exif=exif)
    clean.convert("RGBA").save("new/same-alpha.PNG")
    clean.convert("CMYK").save("new/same-cmyk.tiff")
    clean.save("new/same.webp", lossless=True)
    clean.save("new/same.bmp")
    clean.save("new/same-png.jpg", "PNG")
    clean.save("new/close.gif")
    clean.save("new/close.heic", quality=95)
    clean.convert("CMYK").save("new/close.jpg", quality=95)
    clean.resize((1500, 1200)).save("new/close-large.jpg", quality=95)
    clean.convert("L").save("new/grey.png")
    Image.fromarray(np.asarray(clean.convert("L"), np.uint16) * 257).save("new/grey16.png")
    rows = table(predict()[1])
    answers = {path[4:]: (row["label"], float(row["confidence"])) for path, row in rows.items()}
    label, confidence = answers["clean.png"]
    assert confidence < 0.999
    assert [answers[name] for name in answers if "same" in name] == [(label, confidence)] * 6
    close = [answers[name] for name in answers if "close" in name]
    assert close == [(label, pytest.approx(confidence, abs=0.03))] * 4
    assert answers["grey16.png"] == answers["grey.png"]


def test_a_broken_query_is_named_and_the_rest_are_labelled(predict, tmp_path):
    (tmp_path / "new/0-8.png").write_bytes((tmp_path / "new/0-9.png").read_bytes()[:90])
    status, printed, log = predict()
    assert (status, len(table(printed))) == (0, 5)
    assert "new/0-8.png" in log
    assert "5 of 6" in log


def spoil(path):
    return lambda: open(path, "wb").close()  # noqa: SIM115


def listing(text):
    return lambda: Path("list.csv").write_text(text)


LISTED = ["--support=list.csv"]


@pytest.mark.parametrize(
    ("change", "flags", "message"),
    [
        (spoil("support/007/1.png"), [], "support/007/1.png"),
        (spoil("new/0-8.png"), ["--query=new/0-8.png"], "No query could be read"),
        (lambda: os.mkdir("support/none"), [], "support/none has no images"),
        (lambda: shutil.copytree("new", "one/a"), ["--support=one"], "only one class, 'a'"),
        (lambda: os.mkdir("empty"), ["--query=empty"], "empty holds no images"),
        (lambda: os.rename("support/007", "support/unknown"), ["--unknown"], "named 'unknown'"),
        (None, ["--support=new"], "no class folders"),
        (None, ["--support=absent"], "absent does not exist"),
        (None, ["--query=absent"], "absent does not exist"),
        (None, ["--query="], "the path is empty"),
        (None, ["--unknown=5"], "between 0 and 1"),
        (None, ["--method=ldaa"], "Did you mean 'lda'"),
        (None, ["--method=lda", "--unlabelled=new"], "no use of unlabelled"),
        (None, ["--report=support/007"], "007 is a folder"),
        (None, ["--report=labels.csv"], "the same file"),
        (None, ["--report=labels.csv/a.html", "--encoder=absent/a/b"], "is not a folder"),
        (None, ["--support=labels.csv"], "could overwrite the data"),
        (None, ["--prompt=a leaf"], "{} for a name"),
        (None, ["--prompt=a {}"], "an encoder that reads them"),
        (None, ["--model=absent"], "absent does not exist"),
        (None, ["--truth=support"], "labels no image of new"),
        (listing("path,label\nnew/0-8.png,a\ngone.png,b"), LISTED, "'gone.png' on line 3"),
        (listing("path,label\nnew/0-8.png,a\n./new/0-8.png,b"), LISTED, "'b' on line 3"),
        (listing("path,label\nnew/0-8.png,"), LISTED, "No row of list.csv has a label"),
        (listing("a,b\n1,2"), LISTED, "columns path and label"),
    ],
)
def test_a_mistake_is_a_clear_error_and_nothing_is_lost(predict, tmp_path, change, flags, message):
    (tmp_path / "labels.csv").write_text("earlier")
    if change:
        change()
    status, _, log = predict("--out=labels.csv", "--overwrite", *flags)
    assert status == 2
    assert message in log
    assert (tmp_path / "labels.csv").read_text() == "earlier"
    assert not list(tmp_path.glob(".*"))


def test_a_mislabelled_support_image_is_named(predict):
    picture("#33d", 5).save("support/007/odd.png")
    lines = predict("--out=labels.csv")[1].splitlines()
    assert lines[0].startswith("Leave-one-out accuracy: 92.3% on 13")
    assert lines[1:] == ["Perhaps mislabelled: support/007/odd.png looks like =1+1."]


def test_an_image_of_no_class_is_unknown_only_if_asked(predict):
    picture("#fff", 5).save("new/white.png")
    assert table(predict()[1])["new/white.png"]["label"] != "unknown"
    assert table(predict("--unknown")[1])["new/white.png"]["label"] == "unknown"
    assert "unknown" not in predict("--unknown", "--query=support")[1]


def test_unlabelled_images_are_used(predict):
    status, printed, log = predict("--unlabelled=new")
    assert status == 0
    assert "6 unlabelled" in log
    assert [row["label"] for row in table(printed).values()][::2] == [
        "007",
        "<b>café au lait",
        "'=1+1",
    ]


def test_a_workdir_labels_and_embeds_with_its_trained_methods(predict, cli, tmp_path):
    for place, split in enumerate(("train", "val", "test")):
        for number in range(5):
            os.makedirs(f"data/{split}/{split}{number}")
            for seed in range(16):
                image = picture((50 * number, 90 * place, 200 - 50 * number), seed)
                image.save(f"data/{split}/{split}{number}/{seed}.png")
    encoder = write_model(tmp_path / "frozen", "resnet")
    flags = (f"--config.encoder.name={encoder}", "--data=data", "--workdir=run")
    assert cli("train", "--config=mini_1shot:smoke", *flags)[0] == 0

    status, printed, log = cli("predict", "--workdir=run", "--support=support", "--query=new")
    assert (status, "with protodiff on frozen" in log) == (0, True)
    assert [row["label"] for row in table(printed).values()][:2] == ["007"] * 2
    paths = sorted(tmp_path.glob("support/*/*.png"))
    model = FewShotClassifier(workdir="run").fit(paths, [path.parent.name for path in paths])
    model.save("saved")
    chances = FewShotClassifier.load("saved").predict_proba(list(table(printed)))
    confidences = [float(row["confidence"]) for row in table(printed).values()]
    np.testing.assert_allclose(chances.max(axis=1), confidences, atol=1e-4)

    assert cli("embed", "--workdir=run", "--data=new", "--out=new.npz")[0] == 0
    assert np.load("new.npz")["features"].shape == (6, 32)


def test_the_help_names_the_default_encoder(cli):
    assert hub.DEFAULT_ENCODER in "".join(cli("predict", "--help")[1].split())


def test_only_text_that_a_spreadsheet_would_run_is_escaped(tmp_path):
    cells = ["=a", "+a", "-a", "@a", "a=b", "007", -1.5, 'a,"b"\n', "a\r=b", os.fsdecode(b"\xe9")]
    write_csv(tmp_path / "table.csv", ["cell"], ([cell] for cell in cells))
    with open(tmp_path / "table.csv", encoding="utf-8", newline="") as file:
        found = [row["cell"] for row in csv.DictReader(file)]
    assert found == ["'=a", "'+a", "'-a", "'@a", "a=b", "007", "-1.5", *cells[7:9], "\\xe9"]


def test_copies_are_held_out_together_and_named(predict):
    for number in range(8):  # Classes that have nothing in common can only be guessed.
        os.makedirs(f"noise/{number % 2}", exist_ok=True)
        picture(120 + 70 * noise((3,), number), number, (96, 96)).save(
            f"noise/{number % 2}/{number}.png"
        )
    before = predict("--support=noise", "--out=labels.csv")[1].splitlines()[0]
    assert "100.0%" not in before
    for number, path in enumerate(sorted(Path("noise").glob("*/*"))):
        side = (96, 64, 150)[number % 3]
        Image.open(path).resize((side, side)).save(path.with_name(f"{path.stem}_(1).jpg"))
    _, printed, log = predict("--support=noise", "--out=labels.csv")
    assert printed.splitlines()[0] == before
    assert "8 duplicates: noise/0/0_(1).jpg is a copy of noise/0/0.png" in log
    shutil.copy("noise/0/0.png", "noise/1/stray.png")
    assert "noise/0/0.png is 0, and noise/1/stray.png is 1" in predict("--support=noise")[2]


def test_subfolders_are_merged_with_a_notice_or_become_the_classes(predict):
    os.makedirs("support/warm")
    os.rename("support/007", "support/warm/red")
    os.rename("support/=1+1", "support/warm/blue")
    log = predict()[2]
    assert "Subfolders were merged" in log and "--nested" in log and "Learnt 2 classes" in log
    _, printed, log = predict("--nested")
    assert "merged" not in log
    assert table(printed)["new/0-8.png"]["label"] == "warm/red"


def test_folders_that_look_alike_are_one_class_and_case_is_noticed(predict):
    for name, seed in (("ble\u0301", 0), ("blé", 1), ("Blé", 2)):
        os.makedirs(f"support/{name}", exist_ok=True)
        picture("#dd3", seed).save(f"support/{name}/{seed}.png")
    log = predict()[2]
    assert "Learnt 5 classes" in log
    assert "'Blé' and 'blé' differ only in case" in log
    assert predict("--query=support", "--truth=support")[2].count("differ only in case") == 1


def test_tables_give_what_folders_give(predict, tmp_path):
    expected = predict()[1]
    rows = [f"{path.parent.name};x;{path}" for path in sorted(Path("support").glob("*/*"))]
    os.mkdir("elsewhere")
    lines = ["My labels", "Label;Note;File name", *rows[::-1], ";no label yet;absent.png"]
    Path("elsewhere/support.csv").write_text("\r\n".join(lines), encoding="utf-16")
    Path("elsewhere/queries.csv").write_text(expected, encoding="utf-8")
    flags = ("--support=elsewhere/support.csv", "--query=elsewhere/queries.csv")
    assert predict(*flags)[1] == expected


def test_the_truth_scores_only_what_is_not_in_the_support(predict):
    Image.open("support/007/1.png").resize((60, 48)).save("new/copy.jpg", quality=95)
    rows = ["0-8.png,007", "0-9.png,007", "copy.jpg,007", "1-8.png,007", "2-8.png,'=1+1"]
    Path("truth.csv").write_text("\n".join(["path,label", *rows, "2-9.png,other"]))
    assert predict("--truth=truth.csv", "--out=labels.csv")[1].splitlines()[1:] == [
        "Accuracy: 60.0% on 5 images (95% interval 23.1 to 88.2), "
        "leaving out 1 that the truth lists.",
        "Worst classes: other (0 of 1 right), 007 (2 of 3 right).",
        "Commonest confusions: 007 taken for <b>café au lait (1), other taken for =1+1 (1).",
        "The truth has 1 class that the classifier lacks, such as 'other'. "
        "Their images count as wrong.",
        "Not scored: 1 image also in the support.",
        "Not scored: 1 image with no true label.",
    ]
    os.makedirs("sorted/007")
    shutil.copy("new/0-8.png", "sorted/007/renamed.png")
    assert "Accuracy: 100.0% on 1 image " in predict("--truth=sorted")[2]


def test_a_saved_model_labels_grows_and_travels_without_its_images(predict, cli, encoder):
    expected = predict()[1]
    os.mkdir("later")
    os.rename("support/=1+1", "later/=1+1")
    shutil.copytree(encoder, "own")
    assert cli("predict", "--encoder=own", "--support=support", "--save=two")[0] == 0
    shutil.rmtree("support")
    assert "=1+1" not in cli("predict", "--model=two", "--query=new")[1]
    for model in ("two", "three"):  # The second time, the images replace themselves.
        _, printed, log = cli(
            "predict", f"--model={model}", "--support=later", "--query=new", "--save=three"
        )
        assert "from 12 labelled" in log
        for grown, whole in zip(table(printed).values(), table(expected).values(), strict=True):
            assert grown["label"] == whole["label"]
            assert float(grown["confidence"]) == pytest.approx(float(whole["confidence"]), abs=0.01)
    assert cli("export", "--model=three", "--out=packed")[0] == 0
    shutil.rmtree("own")
    os.rename("packed", "moved")
    assert cli("predict", "--model=moved", "--query=new")[1] == printed
    assert FewShotClassifier.load("moved").predict(["new/2-8.png"]).tolist() == ["=1+1"]
