"""Clustering with no labels, as a function and as a command."""

import csv
import io
import os
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import adjusted_rand_score

from protodiff_jax.imp import clustering
from tests.tiny_models import picture, write_model

COLOURS = {"=red": "#d33", "green": "#3d3", "blue": "#33d"}


def blobs(count, groups, dim, seed=0):
    rng = np.random.default_rng(seed)
    labels = rng.integers(groups, size=count)
    centres = 15 * np.eye(groups, dim) if groups <= dim else 15 * np.arange(groups)[:, None]
    return (centres[labels] + rng.normal(size=(count, dim))).astype("f4"), labels


@pytest.mark.parametrize(("groups", "dim"), [(2, 2), (4, 2), (6, 8), (25, 64)])
@pytest.mark.parametrize("scale", [1e-25, 1, 1e25])
def test_separate_groups_are_found_at_any_scale(groups, dim, scale):
    features, labels = blobs(300, groups, dim)
    found = clustering.cluster(features * np.float32(scale)).clusters
    assert adjusted_rand_score(labels, found) == 1
    assert (np.diff(np.bincount(found)) <= 0).all()


def test_coarseness_runs_from_one_cluster_each_to_one_for_all():
    features, _ = blobs(120, 6, 8)
    counts = [clustering.cluster(features, each).clusters.max() + 1 for each in (1e-9, 0.1, 1, 1e9)]
    assert counts[0] == 120 > counts[1] > counts[2] == 6 > counts[3] == 1


def test_a_group_that_the_sample_misses_gets_its_own_cluster(monkeypatch):
    monkeypatch.setattr(clustering, "SAMPLE", 60)
    features, labels = blobs(3000, 3, 8)
    features[-2:, -1], labels[-2:] = 40, 3
    features[-1] = features[-2]
    assert adjusted_rand_score(labels, clustering.cluster(features).clusters) == 1


@pytest.mark.parametrize(("dim", "spread"), [(8, 0.01), (64, 0.1), (256, 0.7)])
def test_groups_too_small_to_show_in_the_sample_are_found(monkeypatch, dim, spread):
    monkeypatch.setattr(clustering, "SAMPLE", 80)
    rng, labels = np.random.default_rng(0), np.arange(4000) % 400
    features = rng.normal(size=(400, dim))[labels] + spread * rng.normal(size=(4000, dim))
    assert adjusted_rand_score(labels, clustering.cluster(features).clusters) > 0.99


@pytest.mark.parametrize("dim", [1, 2, 64])
def test_large_groups_are_not_broken_into_neighbourhoods(monkeypatch, dim):
    monkeypatch.setattr(clustering, "SAMPLE", 200)
    features, labels = blobs(4000, 3, dim)
    assert adjusted_rand_score(labels, clustering.cluster(features).clusters) > 0.99


def test_too_many_clusters_are_refused(cli, monkeypatch):
    monkeypatch.setattr(clustering, "MOST_CLUSTERS", 2500)
    np.savez("x.npz", features=np.random.default_rng(0).normal(size=(3000, 64)))
    status, printed, log = cli("cluster", "--data=x.npz", "--coarseness=0.3")
    assert (status, printed, "more than 2,500 clusters" in log) == (2, "", True)


def test_copies_do_not_become_clusters_of_their_own():
    features, labels = blobs(60, 3, 8)
    found = clustering.cluster(features.repeat(4, axis=0)).clusters
    assert adjusted_rand_score(labels.repeat(4), found) == 1


@pytest.mark.parametrize(
    ("count", "copies", "dim"), [(2, 9, 4), (3, 2, 2), (3, 20, 64), (7, 5, 8), (30, 40, 64)]
)
def test_a_few_vectors_repeated_exactly_are_a_cluster_each(count, copies, dim):
    labels = np.arange(count * copies) % count
    features = np.random.default_rng(0).normal(size=(count, dim))[labels]
    assert adjusted_rand_score(labels, clustering.cluster(features).clusters) == 1


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("features", [np.ones((1, 3)), np.zeros((9, 40)), np.full((9, 40), 0.3)])
def test_one_example_or_identical_ones_are_one_cluster(features):
    assert not clustering.cluster(features).clusters.any()


def test_memory_stays_far_below_a_square_matrix(monkeypatch):
    monkeypatch.setattr(clustering, "SAMPLE", 100)
    monkeypatch.setattr(clustering, "PASSES", 1)
    features, _ = blobs(6000, 5, 8)
    tracemalloc.start()
    found = clustering.cluster(features, 1e-9).clusters
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found.max() + 1 == 6000
    assert peak < 6000**2 * 4 / 3


def test_agreement_worked_by_hand():
    scores = clustering.agreement(["a", "a", "b", "b"], np.array([0, 1, 2, 3]))
    assert scores == pytest.approx({"purity": 1, "NMI": 2 / 3, "AMI": 0})
    assert clustering.agreement(["a", "a", "a", "b"], np.zeros(4, int))["purity"] == 0.75


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return f"--encoder={write_model(tmp_path_factory.mktemp('encoder'), 'resnet')}"


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def draw(pattern):
    for name, colour in COLOURS.items():
        for seed in range(5):
            path = Path(pattern.format(name=name, seed=seed))
            path.parent.mkdir(parents=True, exist_ok=True)
            picture(colour, seed).save(path)


def table(text):
    header, *rows = csv.reader(io.StringIO(text))
    assert header == ["path", "cluster"]
    return dict(rows)


def test_a_flat_folder_is_grouped_past_a_broken_file(cli, encoder):
    draw("photos/{name}-{seed}.png")
    Path("photos/broken.jpg").write_text("no image")
    status, printed, log = cli("cluster", encoder, "--data=photos")
    clusters = table(printed)
    assert (status, len(clusters)) == (0, 15)
    assert adjusted_rand_score([path.split("-")[0] for path in clusters], [*clusters.values()]) == 1
    assert "broken.jpg" in log and "Clusters: 3" in log and "NMI" not in log


def test_class_folders_are_scored_and_their_features_give_the_same_table(cli, encoder):
    draw("photos/{name}/{seed}.png")
    status, printed, _ = cli("cluster", encoder, "--data=photos", "--out=images.csv")
    assert status == 0 and "purity 1.000, NMI 1.000, AMI 1.000" in printed
    cli("embed", encoder, "--data=photos", "--out=features.npz")
    assert cli("cluster", "--data=features.npz", "--out=features.csv")[1] == printed
    assert Path("features.csv").read_text() == Path("images.csv").read_text()


def test_images_outside_the_class_folders_are_clustered_but_not_scored(cli, encoder):
    draw("photos/{name}/{seed}.png")
    picture("#d33", 9).save("photos/loose.png")
    _, printed, log = cli("cluster", encoder, "--data=photos")
    assert table(printed)["photos/loose.png"] == table(printed)["photos/=red/0.png"]
    assert "Examples: 16" in log and "Labelled examples: 15" in log


def test_folders_that_are_no_data_set_are_still_clustered(cli, encoder):
    draw("photos/{name}/{seed}.png")
    os.mkdir("photos/empty")
    status, printed, log = cli("cluster", encoder, "--data=photos")
    assert (status, len(table(printed))) == (0, 15)
    assert "without labels" in log


def test_a_data_set_is_clustered_whole_or_by_split(cli, encoder):
    draw("data/train/{name}/{seed}.png")
    os.renames("data/train/blue", "data/test/blue")
    assert "Classes: 3. purity 1.000" in cli("cluster", encoder, "--data=data")[2]
    assert len(table(cli("cluster", encoder, "--data=data", "--split=train")[1])) == 10


def test_bare_features_keep_their_order_and_formulas_stay_text(cli):
    features = [[0.0], [50], [1], [51], [2]]
    np.savez("bare.npz", features=features)
    assert table(cli("cluster", "--data=bare.npz")[1]) == {
        f"bare.npz[{row}]": cluster for row, cluster in enumerate("01010")
    }
    np.savez("named.npz", features=features, paths=["=1+1", *"bcde"], labels=[""] * 5)
    _, printed, log = cli("cluster", "--data=named.npz", "--coarseness=1000")
    assert table(printed) == dict.fromkeys(["'=1+1", *"bcde"], "0") and "NMI" not in log


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--data=good.npz", "--coarseness=0"], "--coarseness"),
        (["--data=good.npz", "--coarseness=nan"], "--coarseness"),
        (["--data=good.npz", "--out=good.npz"], "overwrite"),
        (["--data=good.npz", "--out=empty"], "is a folder"),
        (["--data=good.npz", "--encoder=some/model"], "holds vectors"),
        (["--data=nan.npz"], "Row 1"),
        (["--data=other.npz"], "`features`"),
        (["--data=empty"], "empty"),
        (["--data=missing"], "missing"),
        (["--data="], "--data"),
    ],
)
def test_mistakes_are_named(cli, flags, message):
    os.mkdir("empty")
    np.savez("good.npz", features=np.eye(3))
    np.savez("nan.npz", features=[[0], [np.nan]])
    np.savez("other.npz", x=np.eye(3))
    status, printed, log = cli("cluster", *flags)
    assert (status, printed) == (2, "") and message in log
    assert np.load("good.npz")["features"].shape == (3, 3)
