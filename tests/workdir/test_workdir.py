"""The workdir's rules, on a disk and in a mock of a bucket."""

import functools
import shutil
import signal
import time
from pathlib import Path

import fsspec
import numpy as np
import pytest
from etils.epath import backend, gpath
from fsspec.implementations.memory import MemoryFileSystem

from protodiff_jax import FewShotClassifier, __version__, buckets, files, training
from protodiff_jax.configuration import defaults, load_request, parse_overrides
from protodiff_jax.data.split_names import SPLITS
from protodiff_jax.errors import UserError
from protodiff_jax.labelling.labeller import Labeller
from protodiff_jax.models import features
from protodiff_jax.models import trained as trained_models
from protodiff_jax.workdir import checkpoints, locks
from protodiff_jax.workdir.folder import Workdir
from protodiff_jax.workdir.settings import reconcile
from tests import faults
from tests.soak import outcome

WEIGHTS = {"params": {"w": np.arange(600, dtype=np.float32), "b": np.float32(2)}}


class Bucket(MemoryFileSystem):
    """Serves `gs://` from memory, with the names that a bucket lists."""

    cachable = False

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).removeprefix("gs://"))

    def glob(self, path, **options):
        return [name.lstrip("/") for name in super().glob(path, **options)]

    def info(self, path, **options):
        found = super().info(path, **options)
        return found | {"mtime": found.get("created")}


def mock_bucket(patch):
    """No request can leave the process: the Cloud Storage client is never made."""
    patch.setattr(gpath, "_is_tf_installed", lambda: False)
    patch.setattr(backend.fsspec_backend, "_get_filesystem", lambda name: Bucket())
    patch.setattr(fsspec, "get_filesystem_class", lambda name: Bucket)
    patch.setattr(Bucket, "store", {})
    patch.setattr(Bucket, "pseudo_dirs", [""])
    patch.setattr(locks, "SECONDS_BETWEEN_RENEWALS", 0.05)


@pytest.fixture
def bucket(monkeypatch):
    mock_bucket(monkeypatch)
    return buckets.as_path("gs://bucket/run")


@pytest.fixture(params=["disk", "bucket"])
def place(request, tmp_path):
    return tmp_path if request.param == "disk" else request.getfixturevalue("bucket")


def request_of(overrides, config="mini_1shot:smoke"):
    return load_request(config, parse_overrides(overrides))


def started(path, *overrides):
    request, folder = request_of(overrides), Workdir(path)
    about = {"name": request.name, "release": __version__, "flags": list(request.overrides)}
    folder.describe(about | {"defaults": defaults(), "config": request.settings})
    return folder


def resumed(folder, *overrides, config="mini_1shot:smoke"):
    request = request_of(overrides, config)
    return reconcile(folder.description(), request, folder.path, folder.steps_taken())


def test_another_experiment_is_refused_with_its_keys(place):
    with pytest.raises(UserError, match=r"episodic.steps .*; seed \(there 0, here 1\)"):
        resumed(started(place), "--config.seed=1", "--config.episodic.steps=3")


def test_more_steps_and_rematerialisation_are_the_same_experiment(tmp_path):
    settings = resumed(started(tmp_path), "--config.encoder.remat", "--config.episodic.steps=9")
    assert (settings["episodic.steps"], settings["encoder.remat"]) == (9, True)


def test_a_later_releases_keys_and_defaults_are_no_difference(tmp_path):
    folder = started(tmp_path)
    stored = folder.description()
    for part in ("config", "defaults"):
        del stored[part]["generator.follow"]
        stored[part]["overfit.learning_rate"] = 0.5
    folder.describe(stored)
    settings = resumed(folder)
    assert (settings["overfit.learning_rate"], settings["generator.follow"]) == (0.5, False)
    with pytest.raises(UserError, match="generator.follow"):
        resumed(folder, "--config.generator.follow=true")


def test_a_flag_that_is_left_out_is_a_difference(tmp_path):
    with pytest.raises(UserError, match=r"seed \(there 1, here 0\)"):
        resumed(started(tmp_path, "--config.seed=1"))


def test_a_config_s_own_value_is_ours_to_change_only_between_releases(tmp_path):
    folder, own = started(tmp_path / "run"), tmp_path / "own.py"
    stored = folder.description()
    stored["config"]["generator.layers"] = 3  # As if `:smoke` had said so then.
    folder.describe(stored)
    with pytest.raises(UserError, match="generator.layers"):
        resumed(folder)
    folder.describe(stored | {"release": "0.1.0"})
    assert resumed(folder)["generator.layers"] == 3
    own.write_text("from protodiff_jax.configs.mini_1shot import get_config")
    folder.describe(stored | {"release": "0.1.0", "name": "own-smoke"})
    with pytest.raises(UserError, match="generator.layers"):
        resumed(folder, config=f"{own}:smoke")


def test_stage_one_can_be_cut_short_as_far_as_its_checkpoint(tmp_path):
    folder = started(tmp_path)
    checkpoints.save(tmp_path / "checkpoints/pretrain", 4, WEIGHTS, {})
    assert resumed(folder, "--config.pretrain.steps=5")["pretrain.steps"] == 5
    with pytest.raises(UserError, match="pretrain.steps"):
        resumed(folder, "--config.pretrain.steps=3")


def test_another_sampler_is_sent_to_eval(tmp_path):
    with pytest.raises(UserError, match="protodiff eval"):
        resumed(started(tmp_path), "--config.sampler.steps=2")


def test_what_is_no_workdir_is_called_what_it_is(place):
    started(place / "sweep/runs/one")
    for name, message in {"sweep": "holds a sweep", "none": "no such folder"}.items():
        with pytest.raises(UserError, match=message):
            Workdir(place / name).settings()


def test_a_newer_releases_key_asks_for_an_upgrade(tmp_path):
    folder = started(tmp_path)
    folder.describe({"config": {"sampler.novelty": 1}})
    with pytest.raises(UserError, match=r"sampler.novelty. Upgrade"):
        folder.settings()


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "config.json").write_text('{"format": 99}')
    with pytest.raises(UserError, match="Upgrade"):
        Workdir(tmp_path).settings()


def test_weights_come_back_or_are_called_damaged(place):
    folder = Workdir(place)
    folder.save_weights("pretrain", WEIGHTS, {"steps": [3]})
    weights, record = folder.load_weights("pretrain")
    np.testing.assert_equal(weights, WEIGHTS)
    assert record["steps"] == [3]
    path = folder.weights_path("pretrain")
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(UserError, match="is damaged"):
        folder.load_weights("pretrain")


def damage(path):
    for file in [path] if path.is_file() else [each for each in path.rglob("*") if each.is_file()]:
        file.write_bytes(file.read_bytes()[:20])


def test_checkpoints_keep_two_and_fall_back(place):
    folder = place / "checkpoints"
    assert checkpoints.restore(folder, WEIGHTS) is None
    for step in (8, 9, 10):
        checkpoints.save(folder, step, WEIGHTS, {"step": step})
    newest, older = sorted(folder.glob("*"), key=lambda path: path.name)
    assert (newest.stem, older.stem) == ("10", "9")
    damage(newest)
    weights, record = checkpoints.restore(folder, WEIGHTS)
    np.testing.assert_equal(weights, WEIGHTS)
    assert record == {"step": 9}
    assert (folder / "10.damaged").exists()
    damage(older)
    assert checkpoints.restore(folder, WEIGHTS) is None  # The only one: the stage starts again.


def test_wrong_values_are_noticed_and_two_bad_checkpoints_refused(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "_checksum", lambda arrays: 1)
        for step in (1, 2):
            checkpoints.save(tmp_path, step, WEIGHTS, {})
    with pytest.raises(UserError, match="Every checkpoint"):
        checkpoints.restore(tmp_path, WEIGHTS)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["1", "2"]


def test_a_lock_is_exclusive_and_clears_scratch_files_only(tmp_path):
    scratch, others = tmp_path / f".{'a' * 32}.tmp.json", tmp_path / ".notes.tmp"
    scratch.touch()
    others.touch()
    with Workdir(tmp_path).locked(), pytest.raises(UserError, match="Another run"):
        Workdir(tmp_path).locked().__enter__()
    with Workdir(tmp_path).locked():
        assert (scratch.exists(), others.exists()) == (False, True)
    with pytest.raises(UserError, match="is a file"):
        Workdir(others).locked().__enter__()


def test_a_lease_blocks_only_while_it_is_renewed(bucket, monkeypatch):
    lease = bucket / ".lock"
    lease.write_text("a dead run's")
    with Workdir(bucket).locked():
        pause = time.sleep

        def until_renewed(_):
            before = lease.read_text()
            while lease.read_text() == before:
                pause(0.01)

        with monkeypatch.context() as patch, pytest.raises(UserError, match="Another run"):
            patch.setattr(time, "sleep", until_renewed)
            Workdir(bucket).locked().__enter__()
    assert not lease.exists()


class Refusal(Exception):
    """Like gcsfs's `HttpError`, this is no `OSError`."""


def refuse(*_, **__):
    raise Refusal("Service unavailable, 503")


def test_a_failed_request_is_named_and_is_no_damage(bucket, monkeypatch):
    folder = bucket / "checkpoints"
    checkpoints.save(folder, 1, WEIGHTS, {})
    monkeypatch.setattr(Bucket, "_open", refuse)
    for action in (
        lambda: checkpoints.restore(folder, WEIGHTS),
        lambda: checkpoints.save(folder, 2, WEIGHTS, {}),
        lambda: started(bucket),
    ):
        with pytest.raises(UserError, match="^A request for gs://bucket/run/.*503"):
            action()
    assert [path.name for path in folder.glob("*")] == ["1.zip"]


def test_a_lease_outlasts_a_failed_renewal(bucket, monkeypatch):
    refusals = []
    with Workdir(bucket).locked():
        with monkeypatch.context() as patch:
            patch.setattr(Bucket, "_open", lambda *_, **__: refusals.append(1) or refuse())
            deadline = time.monotonic() + 30
            while len(refusals) < 2 and time.monotonic() < deadline:
                time.sleep(0.01)
        assert len(refusals) >= 2


def test_a_classifier_and_load_model_read_a_bucket(bucket, tmp_path):
    folder = started(bucket, "--config.encoder.name=identity", "--config.methods=protonet")
    for stage in ("pretrain", "protonet"):
        folder.save_weights(stage, {"params": {"unused": np.zeros(1)}}, {})
    assert training.load_model(bucket).default == "protonet"
    assert Labeller(workdir=Path("gs://bucket/run")).open()[0].name == "protonet"
    FewShotClassifier("lda", workdir="gs://bucket/run").fit(np.eye(2), [0, 1]).save(tmp_path / "a")
    assert FewShotClassifier.load(tmp_path / "a").workdir == "gs://bucket/run"


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    started(Path("~/run"))
    assert (tmp_path / "run/config.json").is_file()


def test_a_full_disk_keeps_the_old_file(tmp_path):
    files.write_text(tmp_path / "a.txt", "old")
    with pytest.raises(UserError, match="a.txt: No space"), files.atomic_path(tmp_path / "a.txt"):
        raise OSError(28, "No space left on device")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def _in_a_bucket(copy):
    """Mocks the bucket, filled from the folder `copy`, and copies it back on exit."""
    import atexit
    import importlib

    from protodiff_jax.reporting import report

    importlib.reload(report)
    mock_bucket(pytest.MonkeyPatch())
    for file in copy.rglob("*"):
        if file.is_file():
            Bucket().pipe(f"gs://bucket/run/{file.relative_to(copy)}", file.read_bytes())

    @atexit.register
    def copy_back():
        shutil.rmtree(copy)
        for name, content in Bucket.store.items():
            file = copy / name.removeprefix("/bucket/run/")
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(content.getvalue())


def test_a_run_in_a_bucket_resumes_and_equals_one_on_a_disk(tmp_path):
    mocked = functools.partial(_in_a_bucket, tmp_path)
    stop = faults.at_step("pretrain", 5, faults.send(signal.SIGTERM))
    faults.run("gs://bucket/run", mocked, stop, status=143)
    assert "Resuming pretrain at step 5" in faults.run("gs://bucket/run", mocked)
    assert outcome(tmp_path) == outcome(faults.unbroken())
    assert (tmp_path / "checkpoints/pretrain/8.zip").is_file()
    assert (tmp_path / "report.html").is_file()
    assert list(tmp_path.glob("events/pretrain/events.out.tfevents.*"))


SWEEP = """
from protodiff_jax.ablation import Ablation, Row
from protodiff_jax.configs import base

def get_config():
    config = base.get_config()
    base.smoke(config)
    config.encoder.update(name="mlp", widths=(8,), frozen=True)
    config.methods = ("meta_baseline",)
    return {"one": Ablation("One", config, [Row("trained")], shots=(1,))}
"""


def test_sweep_report_and_eval_work_in_a_bucket(cli, bucket, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("sweep.py").write_text(SWEEP)
    labels = np.repeat(np.arange(15), 20)
    vectors = np.random.default_rng(0).normal(size=(300, 10))
    np.savez("data.npz", features=vectors, labels=labels, splits=np.repeat(SPLITS, 100))

    def run(command, workdir, *flags):
        status, _, log = cli(command, f"--workdir={workdir}", "--data=data.npz", *flags)
        assert status == 0, log

    run("sweep", bucket, "--config=sweep.py", "--seeds=0")
    run("report", bucket)
    (trained,) = bucket.glob("runs/*")
    # The sweep has cached the frozen encoder's features, so nothing is encoded again.
    monkeypatch.setattr(features, "batch_encoder", lambda *_: refuse)
    monkeypatch.setattr(trained_models, "batch_encoder", refuse)
    run("eval", trained, f"--out={bucket}/eval.json")
    assert all((bucket / name).is_file() for name in ("one.md", "report.html", "eval.json"))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["data.npz", "sweep.py"]
