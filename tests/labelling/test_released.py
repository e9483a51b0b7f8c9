"""What earlier releases stored still opens, and gives the answers that it gave then.

`fixtures/released/write.py` made the files of format 1, and `fixtures/write_classifiers.py` those
of format 2, each with that release's code.
"""

import pickle
import tarfile
from pathlib import Path

import numpy as np
import pytest

from protodiff_jax import FewShotClassifier, hub
from protodiff_jax.data import open_dataset
from protodiff_jax.hub.features import embed_files
from tests.tiny_models import picture

RELEASED = Path(__file__).parents[1] / "fixtures" / "released"
ANSWERS = dict(np.load(RELEASED / "answers.npz"))
IMAGES = sorted(RELEASED.glob("images/*/*.png"))
LABELS = np.array(["007", "café", "x y"]).repeat(4)


def check_answers(model, queries, before, truth, fitted_again):
    chances = model.predict_proba(queries)
    if fitted_again:
        right = [(model.classes_[each.argmax(1)] == truth).sum() for each in (chances, before)]
        assert right[0] >= right[1]
    else:
        np.testing.assert_allclose(chances, before, atol=1e-3)


@pytest.mark.parametrize("name", ["plain", "pool"])
def test_classifiers_of_format_1(name, tmp_path):
    loaded = FewShotClassifier.load(RELEASED / f"{name}.safetensors")
    loaded.save(tmp_path / "again")
    pickled = pickle.loads((RELEASED / f"{name}.pickle").read_bytes())
    for model in (loaded, pickled, FewShotClassifier.load(tmp_path / "again")):
        assert model.classes_.tolist() == ["007", "café", "x y"]
        assert model.get_params()["method"] is None
        check_answers(model, ANSWERS["queries"], ANSWERS[name], LABELS, fitted_again=True)
    if name == "plain":  # Format 1 holds no temperature, and nothing else may differ.
        ratios = np.diff(np.log(model.predict_proba(ANSWERS["queries"]))) / np.diff(
            np.log(ANSWERS[name])
        )
        np.testing.assert_allclose(ratios, ratios[0, 0], rtol=0.01)


@pytest.fixture(scope="module")
def format_2(tmp_path_factory):
    folder = tmp_path_factory.mktemp("format_2")
    with tarfile.open(RELEASED.parent / "classifiers_format_2.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.mark.parametrize(
    ("name", "method"),
    [
        ("vectors", "lda"),
        ("vectors_pool", "mixing"),
        ("simpleshot", "centred_cosine"),
        ("soft_kmeans", "cosine_kmeans"),
        ("regressor", "mixing"),
        ("first_network", "mixing"),
        ("images", "lda"),
        ("images_pool", "mixing"),
    ],
)
def test_classifiers_of_format_2(format_2, monkeypatch, name, method):
    monkeypatch.chdir(format_2)
    queries, truth, encoder = np.load("queries.npy"), LABELS, None
    if name.startswith("images"):
        queries, encoder = sorted(Path("queries").glob("*/*")), "encoder"
        truth = np.array([path.parent.name for path in queries])
    for model in (
        FewShotClassifier.load(f"{name}.safetensors", encoder=encoder),
        FewShotClassifier.load(f"{name}.exported"),
        pickle.loads(Path(f"{name}.pickle").read_bytes()),
    ):
        assert model.method_ == method
        again = pickle.loads(pickle.dumps(model))
        for each in (model, again):
            check_answers(each, queries, np.load(f"{name}.npy"), truth, name == "first_network")
    grown = again.add_examples(queries[:1], truth[:1])
    assert grown.method_ == (method if again.method else "weighed")
    assert len(grown.held_out_proba()) == len(truth) + 1


def test_a_classifier_of_images_opens_and_grows():
    model = FewShotClassifier.load(RELEASED / "images.safetensors", encoder=RELEASED / "encoder")
    ranks = np.argsort([model.predict_proba(IMAGES), ANSWERS["images"]])
    np.testing.assert_array_equal(*ranks)
    model.add_examples([picture("#3d3")], ["new"])
    assert model.predict([picture("#3d3", 1)]).tolist() == ["new"]


def test_an_embed_file():
    stored = open_dataset(RELEASED / "embedded.npz").splits["test"]
    assert (stored.classes, stored.labels.tolist()) == (("blue", "red"), [0, 0, 1, 1])
    name = f"{RELEASED / 'encoder'}:layers"
    fresh = embed_files(hub.load_pretrained(name), IMAGES)
    np.testing.assert_allclose(fresh, stored.vectors, atol=1e-5)
