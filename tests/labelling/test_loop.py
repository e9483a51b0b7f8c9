"""The queue, checks, accepting and sorting: as functions, and through `choose` and `predict`."""

import csv
import io
import math
import os
import re
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import binomtest

from protodiff_jax import choose
from protodiff_jax.labelling import checks, groups, queue, sorting
from protodiff_jax.labelling.labeller import Labeller
from protodiff_jax.labelling.seen import CHECK, CHOSEN, Seen
from tests.tiny_models import scene

COLOURS = {"red": "#c44", "green": "#4c4", "blue": "#44c"}


def blobs(count, classes, gap, seed=0):
    random, labels = np.random.default_rng(seed), np.arange(count) % classes
    centres = 2 + gap * random.normal(size=(classes, 40))
    return (centres[labels] + random.normal(size=(count, 40))).astype(np.float32), labels


def learn(features, labels, roles=CHOSEN):
    seen = Seen.of(features)
    return Labeller().learn(seen._replace(roles=np.full(len(labels), roles, np.uint8)), labels)


def test_with_labels_a_doubtful_group_comes_before_a_larger_sure_one():
    labelled = [[-11.0], [-10], [-9], [9], [10], [11]]
    images = [[-22.0], [-21], [-20], [-19], [-18], [-1], [0], [1]]
    assert choose(images, 1, labelled=labelled).tolist() == [2]
    assert choose(images, 1, labelled=labelled, labels=[*"aaabbb"]).tolist() == [6]


def test_the_queue_takes_only_waiting_rows_and_half_precision_serves():
    features, labels = blobs(200, 4, 1.0)
    labeller, waiting = learn(features[:12], labels[:12]), np.arange(100, 200)
    rows = queue.next_to_label(labeller, features.astype(np.float16), waiting, 10)
    assert len(set(rows)) == 10 and rows.min() >= 100
    assert not len(queue.next_to_label(labeller, features, waiting[:0], 10))
    found, chances = queue.guesses(labeller, features), labeller.probabilities(features)
    np.testing.assert_array_equal([found.second, found.best], chances.argsort(1)[:, -2:].T)
    np.testing.assert_allclose(found.second_confidence, np.sort(chances)[:, -2])


def test_a_group_of_no_class_is_brought_up_and_the_known_ones_are_not():
    features, labels = blobs(400, 5, 1.5)
    known = np.flatnonzero(labels != 4)
    labeller = learn(features[known[:24]], labels[known[:24]])
    assert groups.new_groups(labeller, features, known[24:]) == []
    found = groups.new_groups(labeller, features, np.arange(30, 400))
    assert found and set(labels[np.concatenate(found)]) == {4}


def test_the_reasons_for_a_guess_are_its_classs_nearest_examples():
    features, labels = blobs(20, 4, 1.0)
    (rows,) = queue.nearest_examples(learn(features, labels), features[[9]] + 0.01, [1], 3)
    assert rows[0] == 9 and labels[rows].tolist() == [1, 1, 1]


def test_checks_stay_the_same_until_they_have_labels():
    first = queue.draw_checks(100, np.arange(20, 100), 6)
    assert first.min() >= 20 and len(set(first)) == 6
    rest = np.setdiff1d(np.arange(20, 100), first[:2])
    assert queue.draw_checks(100, rest, 4).tolist() == first[2:].tolist()


def test_relearning_gives_what_learning_afresh_does():
    features, labels = blobs(30, 3, 0.5)
    seen = Seen.of(features)._replace(digests=np.arange(1, 31, dtype=np.uint64))
    before = Labeller().learn(seen.rows(np.arange(24)), labels[:24])
    rows = np.flatnonzero(labels != 2)[2:]
    given = np.where(rows == 6, 1, labels[rows])
    again, afresh = before.relearn(seen.rows(rows), given), Labeller().learn(seen.rows(rows), given)
    assert again.classes.tolist() == [0, 1]
    np.testing.assert_allclose(*(x.probabilities(features) for x in (again, afresh)), atol=1e-3)


def test_the_estimate_is_true_beside_examples_that_were_chosen_as_hard():
    errors, holds = [], []
    for seed in range(40):
        features, labels = blobs(1000, 4, 0.35, seed)
        first = learn(features[:12], labels[:12])
        hard = 12 + np.argsort(first.probabilities(features[12:500]).max(1))[:20]
        rows = np.r_[:12, hard, 500:560]
        labeller = learn(features[rows], labels[rows], np.where(rows < 500, CHOSEN, CHECK))
        truth = 100 * (labeller.probabilities(features[560:]).argmax(1) == labels[560:]).mean()
        found = checks.estimate(labeller, 440)
        assert found.checks == 60
        errors.append(found.accuracy - truth)
        holds.append(found.low < truth < found.high)
    assert abs(np.mean(errors)) < 3 and sum(holds) >= 36


def test_a_check_of_a_new_class_counts_as_wrong():
    features, labels = blobs(11, 2, 3.0)
    labels[10] = 2
    found = checks.estimate(learn(features, labels, [CHOSEN] * 7 + [CHECK] * 4))
    assert (found.accuracy, found.checks) == (75, 4)
    wilson = binomtest(3, 4).proportion_ci(method="wilson")
    assert (found.low / 100, found.high / 100) == pytest.approx(tuple(wilson))


@pytest.mark.parametrize("count", [60, 150, 600])
@pytest.mark.parametrize(("surest", "least_sure"), [(1.0, 0.5), (0.94, 0.94), (0.97, 0.9)])
def test_accepted_guesses_are_right_that_often_in_nine_runs_of_ten(count, surest, least_sure):
    random, broken = np.random.default_rng(0), 0

    def chance(confidence):
        return surest - (surest - least_sure) * (1 - confidence) ** 3

    for _ in range(200):
        confidences = random.random(count)
        least = checks.accept(random.random(count) < chance(confidences), confidences, 0.95)[0]
        broken += least < math.inf and chance(np.linspace(least, 1)).mean() < 0.95
    assert broken <= 20


def test_it_says_how_many_checks_are_needed_or_that_none_would_do():
    sure = np.linspace(1, 0.5, 30)
    needed = checks.accept(np.arange(30) < 15, sure, 0.95).checks_needed
    assert needed == pytest.approx(2 * checks.accept(sure[:0] > 0, sure[:0], 0.95)[1], abs=3)
    assert checks.accept(np.arange(30) % 2 == 1, sure, 0.95) == (math.inf, None)


def test_further_labels_change_less_and_less():
    features, labels = blobs(900, 4, 0.5)
    fits = (learn(features[:count], labels[:count]) for count in (8, 20, 300))
    too_few, few, many = (checks.recent_change(fit, features) for fit in fits)
    assert too_few is None
    assert few > 2 * many


def rows_of(text):
    return [*csv.DictReader(io.StringIO(text))]


@pytest.fixture
def loop(cli, encoder, tmp_path, monkeypatch):
    """Runs `choose` on 90 photos, and adds its rows to labels.csv with their true labels."""
    monkeypatch.chdir(tmp_path)
    os.mkdir("photos")
    for seed, (name, colour) in enumerate([*COLOURS.items()] * 30):
        scene(seed, colour).save(f"photos/{name}-{seed}.png")
    Path("labels.csv").write_text("path,label,check\n")

    def run(*flags):
        if rows_of(Path("labels.csv").read_text()):
            flags = (*flags, "--support=labels.csv")
        printed = cli("choose", f"--encoder={encoder}", "--data=photos", *flags)[1]
        with open("labels.csv", "a") as file:
            for row in rows_of(printed):
                print(
                    row["path"], re.split("[/-]", row["path"])[1], row["check"], sep=",", file=file
                )
        return rows_of(printed)

    return run


def test_from_choosing_to_sorted_folders(loop, cli, encoder):
    def predict(*flags):
        words = f"--encoder={encoder}", "--support=labels.csv", "--query=photos", "--out=out.csv"
        status, printed, log = cli("predict", *words, *flags)
        return status, printed + log, status or rows_of(Path("out.csv").read_text())

    assert {row["check"] for row in loop("--count=6")} == {""}
    _, said, rows = predict("--accept=0.9")
    assert "no accuracy" in said and "--checks" in said and not re.search(r"accuracy: \d", said)
    assert "about 29 checks are needed, and there are 0" in said
    assert sum(row["review"] == "yes" for row in rows) == 84
    assert "choose --checks" in predict("--unknown")[1]

    assert [row["check"] for row in loop("--count=42", "--checks=40")] == [""] * 2 + ["yes"] * 40
    assert len({row["path"] for row in rows_of(Path("labels.csv").read_text())}) == 48
    _, said, rows = predict("--accept=0.9", "--sort=sorted", "--save=m")
    assert re.search(r"^Estimated accuracy: 100.0% \([89]\d\.\d to 100.0\)$", said, re.MULTILINE)
    kept = [row for row in rows if not row["review"]]
    assert len(kept) > 80 and f"Accepted {len(kept) - 48} of 42 guesses" in said
    for row in rows:
        folder = "_unlabeled" if row["review"] else row["label"]
        assert (
            Path("sorted", folder, Path(row["path"]).name).read_bytes()
            == Path(row["path"]).read_bytes()
        )
    assert "Copied 0 images" in predict("--accept=0.9", "--sort=sorted")[1]
    assert "Estimated accuracy: 100.0%" in cli("predict", "--model=m", "--query=photos")[2]
    assert predict("--unknown")[0] == 0
    assert [predict(flag)[0] for flag in ("--accept=95", "--sort=photos/in", "--sort=m")] == [2] * 3
    assert cli("choose", "--data=photos", "--count=2", "--checks=3")[0] == 2


def test_sorting_gives_safe_names_and_changes_no_file(tmp_path):
    files = [tmp_path / name / "a.png" for name in "01234"]
    for seed, file in enumerate(files):
        file.parent.mkdir()
        scene(seed).save(file)
    out, labels = (
        tmp_path / "out",
        dict(zip(files, ["../up", "Cat", "cat", "cat", None], strict=True)),
    )
    (out / "Cat").mkdir(parents=True)
    (out / "Cat/a.png").write_text("mine")
    assert sorting.sort_images(labels, out, ["nul"]) == (5, 0, 0)
    found = {file.relative_to(out).as_posix() for file in out.rglob("*.png")}
    assert found == {
        *("_up/a.png", "Cat/a.png", "Cat/a (2).png"),
        *("cat (2)/a.png", "cat (2)/a (2).png", "_unlabeled/a.png"),
    }
    assert (out / "Cat/a.png").read_text() == "mine"
    assert sorting.sort_images(labels | {files[0]: "cat"}, out, []) == (0, 4, 1)
