"""Episodes whose sizes vary, and the tables of classes and of examples."""

import csv
import dataclasses
import json

import jax
import numpy as np
import pytest

from protodiff_jax.episodes import EpisodeSpec, index_classes
from protodiff_jax.evaluation.scores import draw_episodes, score_episodes
from protodiff_jax.methods import Method
from protodiff_jax.methods.arrays import numpy_task
from protodiff_jax.models.names import METHODS

LABELS = np.arange(8).repeat(14)
FEATURES = np.float32(np.eye(20)[LABELS] + np.random.default_rng(0).normal(size=(112, 20)) / 2)
INDEX = index_classes(LABELS)
SPEC = EpisodeSpec(way=5, shot=3, query=4, least_way=2, least_shot=1)


@pytest.mark.parametrize("more", [{}, {"imbalance": 1.0, "unlabelled": 2, "distractors": 2}])
def test_each_episode_draws_its_way_and_each_class_its_shot(more):
    spec, ways, shots = dataclasses.replace(SPEC, **more), [], []
    for episode in zip(*jax.device_get(draw_episodes(INDEX, spec, 100, 0)), strict=True):
        support, _, query, query_labels, pool = episode
        counts = (support.reshape(5, 3) >= 0).sum(1)
        way, classes = (counts > 0).sum(), LABELS[support[::3]]
        used = np.concatenate([support, query, pool])
        assert len(set(used) - {-1}) == (used >= 0).sum()
        assert counts[:way].all() and (query >= 0).sum() == 4 * way
        assert (pool >= 0).sum() == spec.unlabelled * (way + spec.distractors)
        assert ((query_labels >= 0) == (query >= 0)).all() and query_labels.max() < way
        assert (classes[query_labels] == LABELS[query])[query >= 0].all()
        ways.append(way)
        shots.append(frozenset(counts[:way]))
    assert set(ways) == {2, 3, 4, 5}
    assert {1, 2, 3} in shots


def test_padded_episodes_score_as_they_would_alone_in_one_compilation():
    episodes, traced, method = (
        jax.device_get(draw_episodes(INDEX, SPEC, 12, 0)),
        [],
        METHODS["mixing"],
    )

    def fit(key, task):
        traced.append(task.way)
        return method.fit(key, task)

    found = score_episodes(
        dataclasses.replace(method, fit=fit), FEATURES, episodes, SPEC, transductive=True
    )
    assert traced == [5]
    for score, support, labels, query, truth, _ in zip(found, *episodes, strict=True):
        labels, queries = labels[support >= 0], FEATURES[query[query >= 0]]
        task = numpy_task(FEATURES[support[support >= 0]], labels, labels.max() + 1, queries)
        right = method.score(method.fit(None, task), queries).argmax(1) == truth[query >= 0]
        assert score == pytest.approx(100 * right.mean())


def test_a_method_that_empty_classes_would_mislead_never_sees_one():
    """This one always answers with its last class."""
    last = Method(
        "last",
        lambda _, task: {"logits": jax.numpy.arange(task.way) == task.way - 1},
        lambda fitted, rows: fitted["logits"] + 0 * rows[:, :1],
    )
    spec = dataclasses.replace(SPEC, least_way=4)
    episodes = jax.device_get(draw_episodes(INDEX, spec, 12, 0))
    ways = episodes.query_labels.max(1, keepdims=True) + 1
    only_last = episodes._replace(query_labels=np.where(episodes.query >= 0, ways - 1, -1))
    assert set(ways.ravel()) == {4, 5}
    assert (score_episodes(last, FEATURES, only_last, spec) == 100).all()


@pytest.fixture
def evaluate(cli, tmp_path):
    names = np.array(["=sum", "blé", *"cdefgh"])[LABELS]
    np.savez(tmp_path / "data.npz", features=FEATURES, labels=names)
    words = "eval", "--encoder=identity", f"--data={tmp_path / 'data.npz'}", "--method=lda"
    return lambda *more: cli(*words, "--query=4", "--episodes=10", *more)


def test_eval_takes_ranges_and_writes_classes_and_examples(evaluate, tmp_path):
    files = {"out": "r.json", "per-class": "classes.csv", "episode-files": "episodes.csv"}
    status, out, _ = evaluate(
        "--way=2-5", "--shot=1-3", *(f"--{flag}={tmp_path / name}" for flag, name in files.items())
    )
    assert status == 0 and "2-5-way 1-3-shot" in out
    (row,) = json.loads((tmp_path / "r.json").read_text())["results"]
    assert (row["way"], row["shot"]) == ("2-5", "1-3")
    classes, uses = (
        list(csv.DictReader((tmp_path / name).read_text("utf-8-sig").splitlines()))
        for name in ("classes.csv", "episodes.csv")
    )
    queries = [use for use in uses if use["role"] == "query"]
    assert {each["class"] for each in classes} == {"'=sum", "blé", *"cdefgh"}
    for each in classes:
        assert int(each["queries"]) == sum(use["class"] == each["class"] for use in queries)
    sizes = np.bincount([int(use["episode"]) for use in queries])
    by_class = sum(int(each["queries"]) * float(each["lda"] or 0) for each in classes)
    assert by_class == pytest.approx(np.load(tmp_path / "r.scores.npz")["lda"] @ sizes, rel=1e-3)


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--way=5-2", "smaller number first"),
        ("--way=1-4", "2 or more"),
        ("--shot=2-", "--shot"),
        ("--way=2-9", "too few for 9-way"),
        ("--shot=1-11", "needs 15"),
    ],
)
def test_a_range_that_cannot_be_met_is_refused(evaluate, flag, words):
    status, _, error = evaluate(flag)
    assert status == 2 and words in error
