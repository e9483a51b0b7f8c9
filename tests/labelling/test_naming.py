"""Names as evidence, with an encoder whose features are colours and whose words are too."""

import csv
import io
from pathlib import Path

import numpy as np
import pytest

from protodiff_jax import FewShotClassifier, UserError
from protodiff_jax.hub.embedder import Embedder, TextEncoder
from protodiff_jax.labelling import class_names, labeller
from tests.tiny_models import picture, write_model

COLOURS = {"red": "#d33", "green": "#3d3", "blue": "#33d"}
QUERIES = [picture(colour, 9) for colour in COLOURS.values()]


@pytest.fixture
def colours(monkeypatch, tmp_path):
    """Most of its features are noise, so that one example a class teaches little."""

    def encode(pixels):
        noises = [np.random.default_rng(image.sum()).normal(size=40) for image in pixels]
        return np.hstack([noises, (pixels.mean((1, 2)) - 100) / 1000])

    def read(texts):
        return np.array([[5 * (word in text) for word in COLOURS] for text in texts], np.float32)

    embedder = Embedder("colours", "colours", np.asarray, encode, TextEncoder(40, read))
    monkeypatch.setattr(labeller, "_pretrained", lambda *_: embedder)
    return str(tmp_path)


def chances(colours, labels, **settings):
    support = [picture(colour) for colour in COLOURS.values()]
    model = FewShotClassifier(encoder=colours, **settings).fit(support, labels)
    return model.predict_proba(QUERIES)[:, np.searchsorted(model.classes_, labels)]


def test_names_count_as_far_as_they_explain_the_examples(colours):
    without = chances(colours, [*COLOURS], names=False)
    assert without.diagonal().min() < 0.5 < chances(colours, [*COLOURS]).diagonal().min()
    for useless in (["007", "x", "y"], ["blue", "red", "green"], [3, 1, 2]):
        np.testing.assert_allclose(chances(colours, useless), without, atol=0.08)


def test_the_centre_ignores_class_sizes():
    names, labels = class_names.Naming(0, 5 * np.eye(2), np.zeros(2), 0.0), np.array([0, 0, 0, 1])
    centre = class_names.centred(names, np.eye(2)[labels], labels).centre
    np.testing.assert_allclose(centre, class_names.CENTRING * np.array([2.5, 2.5]))


def test_a_class_needs_no_example(colours, tmp_path):
    model = FewShotClassifier(encoder=colours).fit([], [], classes=COLOURS)
    for colour in [None, *COLOURS]:
        if colour:
            model.add_examples([picture(COLOURS[colour])], [colour])
        model.save(tmp_path / "saved")
        loaded = FewShotClassifier.load(tmp_path / "saved")
        assert loaded.predict(QUERIES).tolist() == [*COLOURS]
        np.testing.assert_array_equal(loaded.predict_proba(QUERIES), model.predict_proba(QUERIES))
        np.testing.assert_allclose(loaded.predict_proba(QUERIES).sum(1), 1)
    with pytest.raises(UserError, match="'blue' has no example"):
        FewShotClassifier(encoder=colours, names=False).fit([], [], classes=COLOURS)


def test_a_list_of_names_labels_and_is_exported_with_its_text_tower(cli, predict):
    Path("classes.txt").write_text("red\n\ngreen \r\nblue\nred", encoding="utf-8-sig")
    encoder = (
        f"--encoder={write_model(Path('dino'))}+{write_model(Path('siglip'), 'siglip')}:layers"
    )
    flags = ("predict", encoder, "--classes=classes.txt", "--query=new")
    status, printed, log = cli(*flags, "--save=saved", "--report=page.html")
    assert (status, "3 classes from their names alone" in log) == (0, True)
    assert {row["label"] for row in csv.DictReader(io.StringIO(printed))} <= COLOURS.keys()
    assert cli(*flags, "--prompt={} photo")[1] != printed
    assert "every class needs an example" in cli(*flags, "--unknown")[2]
    assert cli("export", "--model=saved", "--out=packed")[0] == 0
    Path("siglip").rename("gone")
    assert cli("predict", "--model=packed", "--query=new")[1] == printed
    log = cli("predict", "--model=packed", "--support=support", "--query=new")[2]
    assert "6 classes from 12 labelled" in log and "3 classes by name alone" in log


def test_the_names_count_in_the_held_out_accuracy(colours):
    support = [picture(colour, seed) for colour in COLOURS.values() for seed in range(4)]
    without, helped = (
        FewShotClassifier(encoder=colours, names=names).fit(support, np.repeat([*COLOURS], 4))
        for names in (False, True)
    )
    assert helped._labeller.review.accuracy == 100 > 70 > without._labeller.review.accuracy
