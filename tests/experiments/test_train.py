"""`protodiff train` and `protodiff eval`, whole."""

import dataclasses
import json
import shutil
from unittest import mock

import numpy as np
import pytest
from PIL import Image

from protodiff_jax import UserError, data, training
from protodiff_jax.cli import main
from protodiff_jax.experiments import forecast
from protodiff_jax.workdir.folder import Workdir
from tests.plans import plan_of

CONFIG = "--config=mini_1shot:smoke"
GLYPHS = "--data=glyphs:small"
ROWS = ["classifier_baseline", "simpleshot", "whitening", "meta_baseline", "protodiff"]


def rows_of(path):
    return {row["method"]: row for row in json.loads(path.read_text())["results"]}


@pytest.fixture(scope="module")
def workdir(tmp_path_factory):
    folder = tmp_path_factory.mktemp("train") / "run"
    assert main([CONFIG, GLYPHS, f"--workdir={folder}"]) == 0
    return folder


def test_the_shipped_config_runs_on_eight_devices(workdir):
    assert len(json.loads((workdir / "environment.json").read_text())["devices"]) == 8
    assert json.loads((workdir / "config.json").read_text())["batch_sizes"]["episodic.tasks"] == 8
    assert list(rows_of(workdir / "results.json")) == ROWS
    events = b"".join(path.read_bytes() for path in (workdir / "events/protodiff").iterdir())
    assert b"train/overfitted_accuracy" in events and b"train/loss" in events


def test_a_gain_is_the_mean_difference_on_the_same_episodes(workdir):
    rows, scores = rows_of(workdir / "results.json"), np.load(workdir / "results.scores.npz")
    assert rows["protodiff"]["baseline"] == "meta_baseline"
    assert rows["classifier_baseline"]["gain"] is rows["classifier_baseline"]["gain_ci95"] is None
    difference = scores["simpleshot"] - scores["classifier_baseline"]
    assert difference.any()
    assert rows["simpleshot"]["gain"] == pytest.approx(difference.mean(), abs=1e-4)
    interval = 2.0096 * difference.std(ddof=1) / 50**0.5
    assert rows["simpleshot"]["gain_ci95"] == pytest.approx(interval, rel=1e-3)


def test_a_finished_run_prints_its_results(cli, workdir):
    stored = [workdir / "results.json", workdir / "config.json"]
    before = [file.stat().st_mtime_ns for file in stored]
    status, out, _ = cli(CONFIG, GLYPHS, f"--workdir={workdir}")
    assert status == 0
    assert f"{rows_of(workdir / 'results.json')['protodiff']['accuracy']:.2f}" in out
    assert [file.stat().st_mtime_ns for file in stored] == before


def test_a_changed_default_is_reported_once(cli, workdir, tmp_path):
    older = Workdir(shutil.copytree(workdir, tmp_path / "older"))
    stored = older.description()
    stored["config"]["generator.beta"] = stored["defaults"]["generator.beta"] = 0.5
    older.describe(stored)
    status, _, err = cli(CONFIG, GLYPHS, f"--workdir={older.path}")
    assert (status, err.count("keeping 0.5")) == (0, 1)


def test_truncated_weights_of_a_finished_run_are_named(cli, workdir, tmp_path):
    file = shutil.copytree(workdir, tmp_path / "cut") / "weights/meta_baseline.safetensors"
    file.write_bytes(file.read_bytes()[:-9])
    status, _, err = cli(CONFIG, f"--workdir={tmp_path}/cut")
    assert (status, f"{file} is damaged" in err) == (2, True)


def test_each_row_has_its_validation_accuracy_and_the_generator_its_baselines_encoder(workdir):
    rows = rows_of(workdir / "results.json")
    for name in ("meta_baseline", "protodiff"):
        curve = Workdir(workdir).load_weights(rows[name]["fallback"] or name)[1]["validation"]
        assert rows[name]["validation"] == pytest.approx(max(value for _, value in curve))
        assert rows[name]["encoder"] == "conv4/meta_baseline"
    assert rows["simpleshot"]["encoder"] == "conv4"


def test_another_sampler_reuses_only_the_stages_that_it_did_not_validate(cli, workdir, tmp_path):
    flags = f"--reuse={workdir}", "--config.sampler.steps=2", "--config.learner.sigma=2"
    status, _, err = cli(CONFIG, GLYPHS, *flags, f"--workdir={tmp_path}")
    assert status == 0 and "learner.sigma has no effect" in err
    assert [f"Taking {name}" in err for name in ("pretrain", *ROWS[3:])] == [True, True, False]


def test_stage_two_trains_on_small_images_and_validates_on_whole_ones(cli, workdir, tmp_path):
    flags = "--config.episodic.crop_size=8", "--config.methods=meta_baseline"
    assert cli(CONFIG, GLYPHS, *flags, f"--reuse={workdir}", f"--workdir={tmp_path}")[0] == 0
    whole, small = (Workdir(run).load_weights("meta_baseline")[1] for run in (workdir, tmp_path))
    assert small["validation"][0] == whole["validation"][0]
    assert small["curves"][-1]["loss"] != whole["curves"][-1]["loss"]


def test_a_resumed_run_equals_an_unbroken_one(cli, workdir, tmp_path):
    broken = shutil.copytree(workdir, tmp_path / "moved")
    for path in (broken / "results.json", broken / "weights/protodiff.safetensors"):
        path.unlink()
    (last,) = broken.glob("checkpoints/protodiff*/4")
    shutil.rmtree(last)
    status, _, err = cli(CONFIG, GLYPHS, f"--workdir={broken}")
    assert (status, "Resuming protodiff at step 2" in err) == (0, True)
    for name in ("results.json", "weights/protodiff.safetensors"):
        assert (broken / name).read_bytes() == (workdir / name).read_bytes()


def test_eval_repeats_the_runs_own_results(cli, workdir, tmp_path):
    status, _, _ = cli("eval", f"--workdir={workdir}", GLYPHS, f"--out={tmp_path}/again.json")
    assert status == 0
    again, first = rows_of(tmp_path / "again.json"), rows_of(workdir / "results.json")
    assert [again[name]["accuracy"] for name in ROWS] == pytest.approx(
        [first[name]["accuracy"] for name in ROWS], abs=0.06
    )


def test_eval_records_a_changed_sampler_and_compiles_as_the_run_did(
    cli, workdir, tmp_path, monkeypatch
):
    quick = mock.MagicMock()
    monkeypatch.setattr("protodiff_jax.experiments.evaluate.quick_compilation", quick)
    flags = "--method=protodiff", "--config.sampler.bfloat16=true", f"--out={tmp_path}/r.json"
    status, out, _ = cli("eval", f"--workdir={workdir}", GLYPHS, *flags)
    assert (status, "sampler.bfloat16" in out) == (0, True)
    assert json.loads((tmp_path / "r.json").read_text())["overrides"] == {"sampler.bfloat16": True}
    quick.assert_called_once_with(True)


def test_each_row_names_what_ran_and_what_it_saw(cli, workdir, tmp_path):
    flags = "--setting=transductive", "--method=protodiff,mixing,cosine_kmeans", "--way=3"
    flags += ("--episodes=4",)
    assert cli("eval", f"--workdir={workdir}", GLYPHS, *flags, f"--out={tmp_path}/t.json")[0] == 0
    rows = json.loads((tmp_path / "t.json").read_text())["results"]
    assert [(row["method"], row["setting"], row["way"]) for row in rows] == [
        ("protodiff", "inductive", 3),
        ("mixing", "transductive", 3),
        ("cosine_kmeans", "transductive", 3),
    ]
    assert {row["encoder"] for row in rows} == {"conv4/meta_baseline"}
    assert [row["baseline_algorithm"] for row in rows[1:]] == ["protodiff", "protodiff"]


def test_an_images_features_do_not_depend_on_its_batch(workdir):
    model = training.load_model(workdir)
    images = np.random.default_rng(0).integers(0, 256, (40, 16, 16, 3), np.uint8)
    others = np.concatenate([np.zeros_like(images[:4]), images[:1]])
    encode = model.embedder("protodiff").encode
    np.testing.assert_allclose(encode(others)[-1], encode(images)[0], atol=1e-5)
    with pytest.raises(UserError, match="trained on images"):
        encode(np.ones((2, 16)))


def write_features(folder, dealt_at_random):
    random = np.random.default_rng(0)
    folder.mkdir()
    # Class means share a few directions, which is what recall can exploit.
    basis = random.normal(size=(3, 24))
    for split in ("train", "val", "test"):
        labels = np.repeat(np.arange(30), 100)
        features = (random.normal(size=(30, 3)) @ basis)[labels] / 2
        features += random.normal(size=features.shape)
        labels = random.permutation(labels) if dealt_at_random else labels
        np.savez(folder / f"{split}.npz", features=features, labels=[f"{split}{n}" for n in labels])
    return f"--data={folder}"


ON_FEATURES = [
    "--config=mini_dinov2:smoke",
    "--config.encoder.name=identity",
    "--config.data.examples_per_class=0",
    "--config.episodic.steps=40",
    "--config.episodic.validate_every=20",
    "--config.episodic.head_learning_rate=0.02",
    "--config.evaluation.episodes=300",
]


def test_protodiff_learns_what_the_training_classes_teach(cli, tmp_path):
    data = write_features(tmp_path / "data", dealt_at_random=False)
    assert cli(*ON_FEATURES, data, f"--workdir={tmp_path}/run")[0] == 0
    row = rows_of(tmp_path / "run/results.json")["protodiff"]
    assert row["gain"] > 2 * row["gain_ci95"] > 0
    assert row["dataset"] == "data"  # and not the config's mini_imagenet


def test_randomly_dealt_classes_score_chance(cli, tmp_path):
    data = write_features(tmp_path / "data", dealt_at_random=True)
    assert cli(*ON_FEATURES, data, f"--workdir={tmp_path}/run")[0] == 0
    for row in rows_of(tmp_path / "run/results.json").values():
        assert row["accuracy"] == pytest.approx(20, abs=1.2)


@pytest.mark.parametrize("encoder", ["identity", "mlp"])
def test_vectors_of_another_length_are_refused(cli, tmp_path, encoder):
    data, run = write_features(tmp_path / "data", False), f"--workdir={tmp_path}/run"
    flags = [f"--config.encoder.name={encoder}", "--config.methods=meta_baseline"]
    assert cli(*ON_FEATURES, *flags, "--config.episodic.steps=1", data, run)[0] == 0
    np.savez(tmp_path / "other.npz", features=np.eye(100), labels=np.arange(100) % 5)
    for command in (["eval"], ["cluster"], ["embed", f"--out={tmp_path}/out.npz"]):
        status, _, err = cli(*command, run, f"--data={tmp_path}/other.npz")
        assert (status, "vectors of length 100" in err) == (2, True), err


def test_a_loss_that_turns_nan_stops_the_run_and_keeps_the_checkpoints(cli, tmp_path):
    data = write_features(tmp_path / "data", dealt_at_random=False)
    wild = ["methods=meta_baseline", "episodic.head_learning_rate=60", "episodic.optimizer=sgd"]
    wild += ["episodic.weight_decay=1", "episodic.validate_every=1", "episodic.warmup=0.2"]
    flags = [f"--config.{change}" for change in wild]
    status, _, err = cli(*ON_FEATURES, *flags, data, f"--workdir={tmp_path}/run")
    assert (status, "turned NaN" in err) == (2, True)
    assert list((tmp_path / "run").glob("checkpoints/meta_baseline*/[0-9]*"))
    assert not (tmp_path / "run/results.json").exists()


@pytest.fixture
def folders(tmp_path):
    random = np.random.default_rng(0)
    for split in ("train", "val", "test"):
        for number in range(5):
            (folder := tmp_path / "data" / split / f"{split}{number}").mkdir(parents=True)
            for example in range(3):
                pixels = random.integers(0, 256, (4, 4, 3), np.uint8)
                Image.fromarray(pixels).save(folder / f"{example}.png")
    return tmp_path / "data"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (shutil.rmtree, "mini-imagenet-tools"),
        (lambda data: (data / "val/val3/0.png").unlink(), "'val3' in the val split has 2"),
        (lambda data: shutil.rmtree(data / "test/test0"), "4 classes, too few for 5-way"),
        (lambda data: (data / "test/test0").rename(data / "test/train1"), "train1"),
        (lambda data: (data / "test/test4/2.png").write_text("cut off"), "2.png"),
    ],
)
def test_bad_data_is_named(cli, folders, tmp_path, damage, message):
    damage(folders)
    flags = f"--data={folders}", f"--workdir={tmp_path}/run", "--config.episode.query=2"
    status, out, err = cli(CONFIG, *flags)
    assert (status, out) == (2, "")
    assert message in err and "Traceback" not in err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([CONFIG, "--config.episode.shots=5"], "Did you mean 'episode.shot'?"),
        ([CONFIG, "config.seed=3"], "as --config.seed=3"),
        ([CONFIG, "--config.seed=three"], "config.seed takes a whole number"),
        ([CONFIG, "--config.episode.way=1"], "config.episode.way is 1"),
        ([CONFIG, "--config.methods=imp+protodiff"], "Use one of: meta_baseline"),
        (["--config=mini_1shot:smok"], "Did you mean 'smoke'?"),
        (["--config=configs/mini_1shots.py"], "Did you mean 'mini_1shot'?"),
        (
            [CONFIG, "--config.encoder.flatten=true", "--config.episodic.crop_size=8"],
            "length of flattened features",
        ),
        ([CONFIG, "--seed=3"], "--config.seed"),
        (["--confg=demo"], "Unknown flag --confg. Did you mean '--config'?"),
        (
            ["predict", "--suport=x", "--query=y"],
            "--suport. Did you mean '--support'?",
        ),
        (["eval", "--encoder=identity", GLYPHS, "--shots", "5"], "Did you mean '--shot'?"),
        ([CONFIG, "--workdir="], "the path is empty"),
        ([CONFIG, "--workdir=s3://bucket/run"], "on a disk or in gs://"),
        (["inspect", "--data=gs://bucket/data"], "Copy it to a disk"),
        (["embed", "--encoder=a/b", "--data=a.csv", "--out=a.csv"], "could overwrite"),
        (["eval", "--workdir=.", GLYPHS], "is not a workdir"),
        (["eval", "--encoder=conv4", GLYPHS], "has no weights yet"),
        (["eval", "--encoder=identity", GLYPHS, "--method=pt_map"], "--setting=transductive"),
        (["eval", "--encoder=identity", GLYPHS, "--distractors=2"], "--setting=semi-supervised"),
        (["eval", "--encoder=identity", GLYPHS, "--episodes=0"], "from 2 to 1000000"),
    ],
)
def test_bad_arguments_are_named(cli, tmp_path, monkeypatch, words, message):
    monkeypatch.chdir(tmp_path)
    status, _, err = cli(*words)
    assert (status, message in err) == (2, True), err


def test_the_bare_command_looks_in_the_default_place(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("PROTODIFF_DATA", str(tmp_path))
    status, _, err = cli("--config=mini_1shot")
    assert (status, str(tmp_path / "mini_imagenet") in err) == (2, True)


def test_only_a_full_size_run_on_a_cpu_gets_a_forecast(monkeypatch):
    warnings = []
    monkeypatch.setattr(
        forecast.logger, "warning", lambda text, *more: warnings.append(text % more)
    )
    monkeypatch.setattr(forecast, "available", lambda: 2)
    forecast.warn_if_slow(plan_of("mini_1shot:cpu"))
    assert not warnings
    forecast.warn_if_slow(plan_of("mini_1shot"))
    assert "days" in warnings[0] and ":cpu" in warnings[0]


def test_the_smoke_run_on_real_images(cli, real_data, tmp_path):
    assert cli(CONFIG, f"--data={real_data}/mini-imagenet", f"--workdir={tmp_path}")[0] == 0
    assert rows_of(tmp_path / "results.json")["protodiff"]["dataset"] == "mini_imagenet"


@pytest.mark.parametrize(("each", "queries"), [(20, 5), (21, 15)])
def test_only_small_classes_in_groups_default_to_five_queries(
    cli, tmp_path, monkeypatch, each, queries
):
    """tieredImageNet has groups too, and keeps the usual 15."""
    labels = np.repeat(np.arange(6), each)
    features = np.random.default_rng(0).normal(size=(len(labels), 4))
    np.savez(tmp_path / "data.npz", features=features, labels=labels)
    dataset = data.open_dataset(str(tmp_path / "data.npz"))
    dataset.splits["test"] = dataclasses.replace(dataset.splits["test"], groups=np.arange(6) // 3)
    monkeypatch.setattr("protodiff_jax.experiments.evaluate.open_dataset", lambda *_, **__: dataset)
    flags = ["--encoder=identity", "--data=any", "--episodes=2", "--method=classifier_baseline"]
    assert cli("eval", *flags, f"--out={tmp_path}/out.json")[0] == 0
    assert rows_of(tmp_path / "out.json")["classifier_baseline"]["query"] == queries


def test_a_row_of_several_views_says_so(cli, workdir, tmp_path):
    flags = "--views=2", "--method=whitening", f"--out={tmp_path}/views.json"
    status, out, _ = cli("eval", f"--workdir={workdir}", GLYPHS, *flags)
    assert (status, "means over 2 views" in out) == (0, True)
    row, plain = (
        rows_of(file)["whitening"] for file in (tmp_path / "views.json", workdir / "results.json")
    )
    assert (row["views"], plain["views"]) == (2, 1) and row["accuracy"] != plain["accuracy"]


def test_stage_two_trains_on_what_embed_wrote_with_no_further_flag(cli, workdir, tmp_path):
    assert cli("embed", f"--workdir={workdir}", GLYPHS, f"--out={tmp_path}/features.npz")[0] == 0
    command = CONFIG, f"--data={tmp_path}/features.npz", f"--workdir={tmp_path}/run"
    status, out, _ = cli(*command, "--config.methods=meta_baseline")
    assert (status, "encoder identity" in out) == (0, True)
    assert cli(*command, "--config.methods=meta_baseline")[:2] == (0, out)
