"""A table says what lies behind its figures, and the default generator is used only if it wins."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

from protodiff_jax import UserError, evaluate, train
from protodiff_jax.configs import mini_1shot
from protodiff_jax.data import open_dataset
from protodiff_jax.evaluation import results, views
from protodiff_jax.experiments.identity import saw_classes
from protodiff_jax.training.stages import Validation
from tests.plans import plan_of, write_vectors

# So high a rate ruins the generator, and its first weights may not be kept.
RUINOUS = {"episodic.head_learning_rate": 3.0, "episodic.keep_start": False}


def by_method(rows):
    return {row["method"]: row for row in rows}


@pytest.fixture(scope="module")
def ruined(tmp_path_factory):
    """A folder with `data.npz`, and the workdir `run` of a generator that does harm."""
    folder = tmp_path_factory.mktemp("ruined")
    write_vectors(folder / "data.npz")
    train("mini_1shot:smoke", data=folder / "data.npz", workdir=folder / "run", overrides=RUINOUS)
    return folder


def test_a_generator_that_loses_gives_way_to_its_baseline_and_everything_says_so(ruined):
    rows = train("mini_1shot:smoke", workdir=ruined / "run", overrides=RUINOUS)
    assert rows == json.loads((ruined / "run/results.json").read_text())["results"]
    row = by_method(rows)["protodiff"]
    assert (row["fallback"], row["gain"], row["gain_ci95"]) == ("meta_baseline", 0, 0)
    assert row["contest"]["gain"] < -5
    page = (ruined / "run/report.html").read_text(encoding="utf-8")
    for text in (results.format_table(rows), page):
        assert "protodiff did not beat meta_baseline on fresh validation episodes" in text
    assert page.index("the 95% interval of ±") < page.index("<table>")

    own = {"generator.must_win": False}
    row = by_method(evaluate(ruined / "run", data=ruined / "data.npz", overrides=own))["protodiff"]
    assert row["fallback"] is None and row["gain"] < -row["gain_ci95"]


def test_a_generator_that_trained_an_encoder_gives_way_to_the_best_simpler_method(tmp_path):
    write_vectors(data := tmp_path / "data.npz")
    config = mini_1shot.get_config("joint,smoke")
    config.encoder.name, config.pretrain.steps = "mlp", 0
    config.methods = ("protonet", "protonet+mlti+protodiff")
    rows = train(config, data=data, workdir=tmp_path / "run", overrides=RUINOUS)
    assert rows[1]["fallback"] in ("protonet", "protonet+mlti")
    assert rows[1]["encoder"] == f"mlp/{rows[1]['fallback']}"
    assert rows[1]["accuracy"] - rows[1]["ci95"] > 20  # The generator itself is at chance.


def test_fresh_episodes_are_not_those_that_choose_weights(ruined, monkeypatch):
    from protodiff_jax.models.examples import Pool
    from protodiff_jax.training import stages

    monkeypatch.setattr(stages, "score_episodes", lambda _, __, episodes, *___, seed: episodes)
    split = open_dataset(ruined / "data.npz").splits["val"]
    validation = Validation(plan_of("mini_1shot:smoke"), Pool(split, split.vectors))
    choosing, fresh = (validation.scores(None, None, fresh).query for fresh in (False, True))
    assert len(choosing) == len(fresh) == 10
    assert not {*map(tuple, choosing)} & {*map(tuple, fresh)}


def test_a_generator_that_never_improved_is_called_untrained(tmp_path, monkeypatch):
    monkeypatch.setattr(Validation, "accuracy", lambda *_: 50.0)
    write_vectors(data := tmp_path / "data.npz")
    rows = train("mini_1shot:smoke", data=data, workdir=tmp_path / "run")
    assert rows[-1]["fallback"] == "meta_baseline"
    assert "untrained weights of meta_baseline, protodiff, since" in results.format_table(rows)


def test_a_gain_that_one_validation_class_supplies_is_no_win(tmp_path, monkeypatch):
    def scores(self, method, features, fresh=False):
        classes = self.fresh_classes()
        return 50.0 + (method.name == "protodiff") * (classes == classes.min()).any(axis=1)

    monkeypatch.setattr(Validation, "scores", scores)
    write_vectors(data := tmp_path / "data.npz")
    many = {"evaluation.validation_episodes": 500}
    row = train("mini_1shot:smoke", data=data, workdir=tmp_path / "run", overrides=many)[-1]
    assert row["contest"]["gain"] > 0.2 and row["fallback"] == "meta_baseline"


def test_untrained_weights_are_called_so(tmp_path):
    write_vectors(data := tmp_path / "data.npz")
    # On frozen features Meta-Baseline learns only a temperature, which changes no answer.
    only = {"methods": ("meta_baseline",)}
    rows = train("mini_1shot:smoke", data=data, workdir=tmp_path / "run", overrides=only)
    assert [row["untrained"] for row in rows] == [False, False, False, True]
    assert "kept the untrained weights of meta_baseline" in results.format_table(rows)


@pytest.mark.parametrize(
    ("lead", "sentence"),
    [
        ([2.0, 2.2], "b scored 52.10% and won: its lead of 2.10 points over a is more than"),
        ([1.0, 3.0], "no method won clearly: its lead of 2.00 points over a is within"),
    ],
)
def test_the_verdict_by_hand(lead, sentence):
    scores = {"a": np.array([40.0, 60.0]), "c": np.array([0.0, 0.0])}
    scores["b"] = scores["copy"] = scores["a"] + lead
    rows = [{"method": name, "accuracy": each.mean()} for name, each in scores.items()]
    rows[-1]["fallback"] = "b"
    assert sentence in results.verdict(rows, scores)


def test_methods_with_the_same_scores_win_together():
    scores = {"a": np.array([40.0, 60.0]), "b": np.array([42.0, 62.2]), "c": np.array([42.0, 62.2])}
    rows = [{"method": name, "accuracy": each.mean()} for name, each in scores.items()]
    opening = "b scored 52.10% (as did c, episode for episode)"
    assert f"{opening} and won: its lead of 2.10 points over a " in results.verdict(rows, scores)
    assert f"{opening}, and there is no other method" in results.verdict(rows[1:], scores)


@pytest.mark.parametrize("split", ["train", "test"])
def test_replaced_examples_never_get_the_old_results(ruined, tmp_path, split):
    stored = dict(np.load(ruined / "data.npz"))
    stored["features"][np.flatnonzero(stored["splits"] == split)[0]] += 1
    np.savez(tmp_path / "mini_imagenet.npz", **stored)
    with pytest.raises(UserError, match=f"examples differ in {split}"):
        data = tmp_path / "mini_imagenet.npz"
        train("mini_1shot:smoke", data=data, workdir=ruined / "run", overrides=RUINOUS)


def test_other_splits_of_data_in_the_usual_place_never_get_the_old_results(
    ruined, tmp_path, monkeypatch
):
    monkeypatch.setenv("PROTODIFF_DATA", str(tmp_path))
    (tmp_path / "mini_imagenet").mkdir()
    stored = np.load(ruined / "data.npz")
    for number, name in enumerate(["train", "test", "val"]):
        rows = stored["splits"] == name
        columns = {key: stored[key][rows] for key in ("features", "labels")}
        np.savez(tmp_path / f"mini_imagenet/{name}.npz", **columns)
        (tmp_path / f"{name}.txt").write_text(
            "\n".join(map(str, range(6 * number, 6 * number + 6)))
        )
    command = {"workdir": shutil.copytree(ruined / "run", tmp_path / "run"), "overrides": RUINOUS}
    assert train("mini_1shot:smoke", **command)
    with pytest.raises(UserError, match="differ in val, test"):
        train("mini_1shot:smoke", splits=tmp_path, **command)


def test_training_classes_are_known_under_any_split_and_name(ruined, tmp_path):
    stored = np.load(ruined / "data.npz")

    def seen(split, rename):
        rows = stored["splits"] == split
        labels = [rename(label) for label in stored["labels"][rows]]
        np.savez(tmp_path / "part.npz", features=stored["features"][rows], labels=labels)
        found = evaluate(ruined / "run", data=tmp_path / "part.npz", method="whitening")
        assert ("has seen" in results.format_table(found)) == found[0]["encoder_saw_classes"]
        return found[0]["encoder_saw_classes"]

    assert seen("train", int) and seen("train", "class {}".format)
    assert not seen("test", int)


def test_the_shipped_encoder_knows_its_training_classes(real_data):
    plan = plan_of("mini_1shot", {"encoder.name": "mini-resnet12"})
    for folder, wanted in (("train", True), ("val", False)):
        dataset = open_dataset(real_data / "mini-imagenet" / folder)
        assert saw_classes(plan, [], dataset, dataset.splits["test"]) == wanted


def test_views_by_hand():
    image = Image.fromarray(np.arange(25, dtype=np.uint8).reshape(5, 5))
    corners = [np.asarray(views.view(image, number))[0, 0] for number in (0, 1, 4, 5, 6, 8, 10)]
    assert corners == [0, 4, 0, 3, 6, 1, 5]


def test_features_are_the_mean_over_views_that_no_cache_confuses():
    split, keys = open_dataset("glyphs:small").splits["val"], set()

    def first_image(viewed):
        keys.update([viewed.fingerprint, viewed.digests[0].tobytes()])
        return np.asarray(viewed.read(0), np.float32)

    plain = first_image(split)
    mean = views.mean_over_views(first_image, split, 2)
    np.testing.assert_array_equal(mean, (plain + plain[:, ::-1]) / 2)
    assert len(keys) == 4
