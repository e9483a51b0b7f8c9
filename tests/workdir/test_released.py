"""What earlier releases stored opens, and gives the same answers. See write_workdirs.py."""

import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from protodiff_jax import training
from protodiff_jax.experiments import sweep

ON_VECTORS = ["--config=mini_1shot:smoke", "--data=data.npz", "--workdir=vectors"]
ON_VECTORS += ["--config.encoder.name=mlp", "--config.episodic.head_learning_rate=0.05"]
ON_VECTORS += ["--config.episodic.keep_start=false"]


# For each format, the folder of the generator's checkpoints.
CHECKPOINTS = {1: "protodiff-after-8", 2: "protodiff-after-8-after-4"}


@pytest.fixture(autouse=True, params=CHECKPOINTS)
def version(request, tmp_path, monkeypatch):
    file = Path(__file__).parents[1] / f"fixtures/workdirs_format_{request.param}.tar.xz"
    with tarfile.open(file) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return request.param


def accuracies(path):
    return {row["method"]: row["accuracy"] for row in json.loads(Path(path).read_text())["results"]}


def test_a_finished_workdir_prints_and_repeats_its_results(cli):
    stored = accuracies("vectors/results.json")
    assert stored["protodiff"] != stored["meta_baseline"]
    status, out, _ = cli(*ON_VECTORS)
    assert (status, f"{stored['protodiff']:.2f}" in out) == (0, True)
    assert cli("eval", "--workdir=vectors", "--data=data.npz", "--out=again.json")[0] == 0
    assert accuracies("again.json") == pytest.approx(stored, abs=0.06)


def test_an_image_encoder_gives_the_same_features_under_the_same_fingerprint():
    stored, embedder = np.load("images.npz"), training.load_model("images").embedder()
    np.testing.assert_allclose(embedder.encode(stored["images"]), stored["features"], atol=1e-4)
    assert embedder.fingerprint == stored["fingerprint"]


def test_an_unfinished_run_resumes(cli, version):
    stored = accuracies("vectors/results.json")
    for name in ("results.json", "weights/protodiff.safetensors"):
        Path("vectors", name).unlink()
    shutil.copytree("unfinished-checkpoint", Path("vectors/checkpoints", CHECKPOINTS[version]))
    status, _, err = cli(*ON_VECTORS)
    assert (status, "Resuming protodiff at step 2" in err, "damaged" in err) == (0, True, False)
    assert accuracies("vectors/results.json") == pytest.approx(stored, abs=1.5)


@pytest.mark.parametrize("version", [2], indirect=True)
def test_a_resnet12_that_was_stopped_in_stage_one_reaches_the_same_weights(cli):
    flags = ["--config=mini_1shot:narrow,smoke", "--data=glyphs:small", "--workdir=half"]
    flags += ["--config.encoder.name=resnet12", "--config.encoder.widths=4"]
    status, _, err = cli(*flags, "--config.methods=meta_baseline")
    assert (status, "Resuming pretrain at step 4" in err) == (0, True)
    ours, theirs = map(
        load_file, ["half/weights/pretrain.safetensors", "half-completed.safetensors"]
    )
    for name in (name for name in theirs if name.startswith(("params", "statistics"))):
        np.testing.assert_allclose(ours[name], theirs[name], atol=2e-3, err_msg=name)


def test_replaced_test_examples_are_noticed_by_the_results_that_they_give(cli):
    stored = dict(np.load("data.npz"))
    stored["features"][stored["splits"] == "test"] *= np.arange(10)
    np.savez("data.npz", **stored)
    status, out, err = cli(*ON_VECTORS)
    assert (status, out, "differ in test" in err) == (2, "", True)


def test_a_sweep_finds_its_runs_and_scores(cli, monkeypatch):
    before = json.loads(Path("sweep/samples.json").read_text())["rows"]
    monkeypatch.setattr(sweep, "run_experiment", None)
    assert cli("sweep", "--config=sweep.py", "--data=data.npz", "--workdir=sweep")[0] == 0
    after = json.loads(Path("sweep/samples.json").read_text())["rows"]
    for old, new in zip(before, after, strict=True):
        assert new["test_time"].items() >= old.pop("test_time").items()
        assert new.items() >= old.items()
