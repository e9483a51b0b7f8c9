import io
import json
import pickle
import pickletools
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import safetensors.numpy
from PIL import Image
from sklearn.datasets import load_iris
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from protodiff_jax import FewShotClassifier, UserError
from protodiff_jax.hub import inputs
from protodiff_jax.labelling import evidence
from protodiff_jax.labelling.labeller import MOST_UNLABELLED, pool_rows
from protodiff_jax.methods import base
from protodiff_jax.models.names import METHODS, for_evaluation
from tests.tiny_models import noise, picture, write_model

FIXTURES = Path(__file__).parents[1] / "fixtures"
LABELS = np.array(["007", "café", "x y"]).repeat(4)
FEATURES = np.eye(3, 20).repeat(4, axis=0) * 3 + noise((12, 20), 0) / 2
QUERIES = np.eye(3, 20).repeat(4, axis=0) * 3 + noise((12, 20), 1) / 2


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
def test_it_passes_scikit_learns_checks():
    results = check_estimator(FewShotClassifier())
    assert sum(result["status"] == "passed" for result in results) > 40


def test_it_works_in_a_pipeline_and_in_cross_validation():
    pipeline = make_pipeline(StandardScaler(), FewShotClassifier())
    assert cross_val_score(pipeline, *load_iris(return_X_y=True), cv=3).mean() > 0.95


@pytest.mark.parametrize("name", METHODS)
def test_every_method_is_offered_by_name(name):
    unlabelled = None if METHODS[name].unlabelled == "ignored" else QUERIES
    model = FewShotClassifier(name).fit(FEATURES, LABELS, unlabelled=unlabelled)
    assert model.predict(QUERIES).tolist() == LABELS.tolist()


def test_unlabelled_examples_are_used_or_refused():
    model = FewShotClassifier().fit(FEATURES, LABELS, unlabelled=QUERIES)
    other = FewShotClassifier().fit(FEATURES, LABELS, unlabelled=QUERIES[:9] + 1)
    assert model.method_ == "weighed"
    assert np.abs(model.predict_proba(QUERIES) - other.predict_proba(QUERIES)).max() > 1e-6
    with pytest.raises(UserError, match="no use of unlabelled.*bd_cspn"):
        FewShotClassifier("protonet").fit(FEATURES, LABELS, unlabelled=QUERIES)
    with pytest.raises(ValueError, match="features"):
        FewShotClassifier().fit(FEATURES, LABELS, unlabelled=QUERIES[:, :5])


@pytest.mark.parametrize("name", ["mixing", "cosine_kmeans"])
def test_a_method_for_unlabelled_examples_works_without_any(name):
    assert FewShotClassifier(name).fit(FEATURES, LABELS).score(QUERIES, LABELS) == 1


@pytest.mark.parametrize(
    ("name", "cure"),
    [
        ("protodiff", "mixing"),
        ("protodiff_regressor", "mixing"),
        ("mixing_regressor", "mixing"),
        ("simpleshot", "centred_cosine"),
        ("nca", "soft_neighbours"),
        ("soft_kmeans", "cosine_kmeans"),
        ("imp", "untrained_imp"),
    ],
)
def test_a_trained_methods_name_is_refused_without_its_workdir(name, cure):
    with pytest.raises(UserError, match=f"no trained method '{name}'.*'{cure}'"):
        FewShotClassifier(name).fit(FEATURES, LABELS, unlabelled=QUERIES)
    with pytest.raises(UserError, match=cure):
        for_evaluation([name], {}, unlabelled=True)


@pytest.mark.parametrize("pair", [("classifier_baseline", "cosine"), ("protonet", "nearest_mean")])
def test_a_synonym_gives_the_same_answers_under_the_name_that_was_asked_for(pair):
    models = [FewShotClassifier(name).fit(FEATURES, LABELS) for name in pair]
    assert tuple(model.method_ for model in models) == pair
    np.testing.assert_array_equal(*(model.predict_proba(QUERIES) for model in models))


@pytest.mark.parametrize("names", [None, ["cosine", "lda"], ["classifier_baseline", "lda"]])
def test_cosine_is_the_baseline_under_either_name(names):
    first, *others = for_evaluation(names, {}, unlabelled=False)
    assert first.fit is METHODS["cosine"].fit
    assert {method.baseline for method in others} == {first.name}


def test_a_pickle_names_no_class_of_ours_but_the_classifier():
    model = FewShotClassifier().fit(FEATURES, LABELS, unlabelled=QUERIES)
    stored = pickle.dumps(model)
    texts = {text for _, text, _ in pickletools.genops(stored) if isinstance(text, str)}
    assert {text for text in texts if "jax" in text} == {"protodiff_jax.classifier"}
    np.testing.assert_array_equal(
        pickle.loads(stored).predict_proba(QUERIES), model.predict_proba(QUERIES)
    )


def test_many_classes_are_all_reviewed_and_weighed_on_a_sample(monkeypatch):
    monkeypatch.setattr(evidence, "_MOST_LOGITS", 150 * 120)
    fit_weights = mock.Mock(wraps=evidence.fit_weights)
    monkeypatch.setattr(evidence, "fit_weights", fit_weights)
    random, labels = np.random.default_rng(0), np.arange(150).repeat(4)
    features = random.normal(size=(150, 64))[labels] + random.normal(size=(600, 64)) / 4
    given = np.where(np.arange(600) == 7, 99, labels)
    model = FewShotClassifier().fit(features, given)
    review = model._labeller.review
    assert review[:3] == (600, pytest.approx(100 * 599 / 600), [(7, 1)])
    assert 100 <= len(fit_weights.call_args.args[1]) <= 120
    assert (model.held_out_proba().argmax(axis=1) == labels).all()
    assert model.is_unknown(random.normal(size=(20, 64))).all()


def test_too_many_unlabelled_examples_are_thinned_evenly():
    used = pool_rows(10 * MOST_UNLABELLED)
    assert used.tolist() == list(range(0, 10 * MOST_UNLABELLED, 10))


def test_tasks_of_nearly_one_size_share_their_compilation():
    def compilations():
        return [each._cache_size() for each in (base._compiled_fit, base._compiled_score)]

    FewShotClassifier("cosine").fit(FEATURES, LABELS).predict(QUERIES)
    before = compilations()
    assert min(before) > 0
    FewShotClassifier("cosine").fit(FEATURES[2:], LABELS[2:]).predict(QUERIES[:5])
    assert compilations() == before


def test_held_out_probabilities_are_those_of_fits_without_each_example():
    labels = LABELS.copy()
    labels[0], labels[9:] = "café", "café"
    model = FewShotClassifier("nearest_mean").fit(FEATURES, labels)
    held_out = model.held_out_proba()
    assert np.isnan(held_out).any(axis=1).tolist() == (labels == "x y").tolist()
    assert held_out[0].argmax() == 0
    for index in (0, 5):
        refit = FewShotClassifier("nearest_mean").fit(
            np.delete(FEATURES, index, 0), np.delete(labels, index)
        )
        expected = (
            np.log(refit.predict_proba(FEATURES[[index]])[0]) / refit._labeller.sources[0].weight
        )
        found = np.log(held_out[index]) / model._labeller.sources[0].weight
        np.testing.assert_allclose(np.diff(found), np.diff(expected), atol=1e-3)


@pytest.mark.parametrize("gap", [0.1, 0.5])
def test_mean_confidence_is_near_the_accuracy_on_easy_and_hard_tasks(gap):
    random, labels, excess = np.random.default_rng(0), np.tile(np.arange(3), 340), []
    for _ in range(20):
        features = gap * random.normal(size=(3, 20))[labels] + random.normal(size=(1020, 20))
        model = FewShotClassifier().fit(features[:120], labels[:120])
        chances = model.predict_proba(features[120:])
        excess.append(chances.max(1).mean() - (chances.argmax(1) == labels[120:]).mean())
    assert abs(np.mean(excess)) < 0.06


def test_a_stranger_is_unknown():
    model = FewShotClassifier().fit(FEATURES, LABELS)
    assert model.is_unknown(np.eye(20)[[0, 10]]).tolist() == [False, True]


@pytest.mark.parametrize("labels", [LABELS, LABELS.astype(object), np.arange(12) // 4 * 7])
def test_saving_and_loading_keeps_labels_probabilities_and_settings(tmp_path, labels):
    model = FewShotClassifier().fit(np.asfortranarray(FEATURES), labels)
    model.save(tmp_path / "model")
    loaded = FewShotClassifier.load(tmp_path / "model")
    np.testing.assert_array_equal(loaded.predict(QUERIES), labels, strict=True)
    np.testing.assert_array_equal(loaded.predict_proba(QUERIES), model.predict_proba(QUERIES))
    assert loaded.get_params() == model.get_params()


def test_a_file_of_format_1_opens():
    model = FewShotClassifier.load(FIXTURES / "classifier_format_1.safetensors")
    assert model.predict(QUERIES).tolist() == LABELS.tolist()


def test_other_files_are_refused(tmp_path):
    def stored(settings):
        return safetensors.numpy.save({"x": np.zeros(1)}, {"protodiff": json.dumps(settings)})

    for content, message in [
        (pickle.dumps(print), "not a saved classifier"),
        ((FIXTURES / "classifier_format_1.safetensors").read_bytes()[:-9], "damaged"),
        (stored({"format": 1}), "damaged"),
        (stored({"format": 99}), "Upgrade"),
        (safetensors.numpy.save({"x": np.zeros(1)}), "no format version"),
    ]:
        (tmp_path / "file").write_bytes(content)
        with pytest.raises(UserError, match=message):
            FewShotClassifier.load(tmp_path / "file")


def test_with_an_encoder_it_takes_images_in_any_form_and_notices_another_encoder(tmp_path):
    folder = write_model(tmp_path / "encoder")
    images = [picture(colour, seed) for colour in ("#d33", "#33d") for seed in range(3)]
    paths = [str(tmp_path / f"{index}.png") for index in range(6)]
    for image, path in zip(images, paths, strict=True):
        image.save(path)
    model = FewShotClassifier(encoder=f"{folder}@8:layers").fit(paths, list("rrrbbb"))
    expected = model.predict_proba(paths)
    assert "".join(model.predict(paths)) == "rrrbbb"
    pixels = np.stack(images)
    opaque = [Image.open(path).convert("RGBA") for path in paths]
    files = [io.BytesIO(Path(path).read_bytes()) for path in paths]
    for form in (files, files, [file.getvalue() for file in files]):
        np.testing.assert_array_equal(model.predict_proba(form), expected)
    for one in (paths[0], pixels[0], files[0], files[0].getvalue(), images[0]):
        with pytest.raises(UserError, match="Give a list"):
            model.predict(one)
    for one in (pixels[0].tolist(), pixels[0, ..., 0]):
        with pytest.raises(UserError, match="Give a list"):
            model.predict(one)
    with mock.patch.object(inputs.logger, "warning") as warning:
        model.predict(pixels[0].transpose(2, 0, 1))
    assert "three grey images" in warning.call_args.args[0]
    for form in (opaque, pixels, pixels / 255, pixels.astype(int), np.array(paths)[:, None]):
        np.testing.assert_array_equal(model.predict_proba(form), expected)
    for form in ([], pixels / 100, pixels.transpose(0, 3, 1, 2), FEATURES):
        with pytest.raises(UserError):
            model.predict(form)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).predict_proba(paths), expected)

    model.save(tmp_path / "saved")
    moved = shutil.copytree(folder, tmp_path / "moved")
    write_model(folder, seed=1)
    with pytest.raises(UserError, match="not the encoder"):
        FewShotClassifier.load(tmp_path / "saved")
    loaded = FewShotClassifier.load(tmp_path / "saved", encoder=moved)
    np.testing.assert_array_equal(loaded.predict_proba(paths), expected)


def test_wrong_settings_are_clear_errors():
    with pytest.raises(UserError, match="Did you mean 'protonet'"):
        FewShotClassifier("protonett").fit(FEATURES, LABELS)
    with pytest.raises(UserError, match="not both"):
        FewShotClassifier(encoder="a", workdir="b").fit(FEATURES, LABELS)


@pytest.mark.filterwarnings("error")
def test_one_example_of_each_of_many_classes_brings_no_warning():
    features = noise((30, 40, 1, 1), 0)
    assert FewShotClassifier().fit(features, range(30)).score(features, range(30)) == 1


def test_labels_that_look_alike_are_one_class():
    labels = ["blé", "ble\u0301"] * 2 + ["x"] * 8
    assert FewShotClassifier().fit(FEATURES, labels).classes_.tolist() == ["blé", "x"]


def test_adding_examples_and_a_class_equals_fitting_them_all(tmp_path):
    FewShotClassifier().fit(FEATURES[:6], LABELS[:6]).save(tmp_path / "saved")
    model = FewShotClassifier.load(tmp_path / "saved").add_examples(FEATURES[6:], LABELS[6:])
    whole = FewShotClassifier().fit(FEATURES, LABELS)
    np.testing.assert_array_equal(model.predict_proba(QUERIES), whole.predict_proba(QUERIES))
    with pytest.raises(ValueError, match="Mix of label"):
        model.add_examples(FEATURES[:1], [3])


def test_repeated_vectors_are_held_out_together():
    features = noise((12, 40), 3)
    once = FewShotClassifier().fit(features, LABELS).held_out_proba()
    twice = FewShotClassifier().fit(np.tile(features, (2, 1)), np.tile(LABELS, 2))
    np.testing.assert_allclose(twice.held_out_proba()[12:], once, atol=1e-3)
