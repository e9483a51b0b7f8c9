"""Two real processes on 127.0.0.1, and the sharding that they rely on."""

import functools
import json
import os
import signal
from unittest import mock

import jax
import numpy as np
import pytest
import safetensors.numpy

from protodiff_jax.episodes import Episode, EpisodeSpec, index_classes
from protodiff_jax.evaluation.scores import draw_episodes, score_episodes
from protodiff_jax.models.names import METHODS
from protodiff_jax.runtime import hosts, pod, process, sharding
from protodiff_jax.training import loading
from protodiff_jax.training.batches import Examples
from tests import faults
from tests.faults import at_step, ended, run, send, start_pod, unbroken


def assert_like_one_process(workdir):
    """Sums over devices round differently, which may flip a query or two."""
    for stage in ("pretrain", "meta_baseline"):
        found, expected = (
            safetensors.numpy.load_file(folder / "weights" / f"{stage}.safetensors")
            for folder in (workdir, unbroken())
        )
        assert found.keys() == expected.keys()
        for name in (name for name in expected if name.startswith(("params", "statistics"))):
            np.testing.assert_allclose(found[name], expected[name], atol=2e-5, err_msg=name)
    found, expected = (np.load(folder / "results.scores.npz") for folder in (workdir, unbroken()))
    for method in expected:
        assert np.mean(found[method] != expected[method]) < 0.05


def _watch(folder, index):
    """Notes each file that this host writes, and how many episodes and examples it handles."""
    from protodiff_jax import files

    def noting(original, note):
        def watched(*arguments):
            with (folder / f"{index}.notes").open("a") as notes:
                print(note(*arguments), file=notes)
            return original(*arguments)

        return watched

    def map_rows(function, rows, size, *rest, original=sharding.map_rows):
        if isinstance(rows, tuple) and isinstance(rows[-1], Episode):
            function = noting(function, lambda chunk: f"scored from {chunk[0][0]}")
        return original(function, rows, size, *rest)

    sharding.map_rows = map_rows
    files.write_text = noting(files.write_text, lambda path, _: f"wrote {path.name}")
    loading.Loader.load = noting(
        loading.Loader.load, lambda self, rows: f"loaded {self.share(rows).inputs.shape}"
    )


def test_two_hosts_match_one_and_share_the_work(tmp_path):
    workdir, unbroken_run = tmp_path / "run", unbroken()
    watch = [[functools.partial(_watch, tmp_path, index)] for index in range(2)]
    for host in start_pod([workdir] * 2, watch):
        ended(host)
    assert_like_one_process(workdir)
    first, second = ((tmp_path / f"{index}.notes").read_text() for index in range(2))
    assert "wrote results.json" in first
    assert "wrote" not in second
    assert "loaded (1, 8)" in second  # of a batch of 16
    for start, owner in zip((0, 30, 60, 90), (first, second) * 2, strict=True):
        assert [notes for notes in (first, second) if f"scored from {start}\n" in notes] == [owner]
    assert json.loads((workdir / "environment.json").read_text())["hosts"] == 2
    assert json.loads((unbroken_run / "environment.json").read_text())["hosts"] == 1


def test_a_run_moves_between_hosts_and_devices_through_signals_and_deaths(tmp_path):
    run(tmp_path, at_step("pretrain", 1, send(signal.SIGTERM)), status=143)
    # One host's signal stops both. Their 4 devices outnumber the 2 tasks of a step.
    prepare = [[], [at_step("meta_baseline", 1, send(signal.SIGTERM))]]
    for host in start_pod([tmp_path] * 2, prepare, devices=2):
        output = ended(host, 143)
        assert "Resuming pretrain at step 1 " in output
        assert "Saved meta_baseline at step 2" in output
    survivor, victim = start_pod([tmp_path] * 2, [[], [at_step("meta_baseline", 4, send(9))]])
    ended(victim, -9)
    assert "Lost contact with another host" in ended(survivor, 1)
    assert "Resuming meta_baseline at step 2" in run(tmp_path)
    assert_like_one_process(tmp_path)


def test_the_coordinators_death_ends_the_other_host(tmp_path):
    victim, survivor = start_pod([tmp_path] * 2, [[at_step("pretrain", 2, send(9))], []])
    ended(victim, -9)
    assert survivor.finish(120) != 0
    assert "Lost contact" in survivor.output or "Terminating process" in survivor.output


def test_hosts_that_do_not_share_a_workdir_are_told(tmp_path):
    for host in start_pod([tmp_path / "a", tmp_path / "b"]):
        assert "a workdir that they all see" in ended(host, 2)


def test_host_zeros_refusal_reaches_the_other(tmp_path):
    from protodiff_jax.workdir.folder import Workdir

    with Workdir(tmp_path).locked():
        for host in start_pod([tmp_path] * 2):
            assert "Another run is using" in ended(host, 2)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--hosts=2"], "together"),
        (["--coordinator=127.0.0.1", "--hosts=2", "--host-index=0"], "HOST:PORT"),
        (["--coordinator=127.0.0.1:1", "--hosts=2", "--host-index=2"], "Count from 0"),
        (["--distributed"], "Found no Cloud TPU pod or Slurm job"),
    ],
)
def test_bad_pod_flags(cli, flags, message):
    with mock.patch("jax.distributed.initialize", side_effect=ValueError("no address.")):
        status, _, error = cli(*faults.TINY, *flags)
    assert status == 2
    assert message in error


@pytest.fixture
def pretend_jax(monkeypatch):
    """Stands for JAX on two GPU hosts, and connects to nothing."""
    stand_in = mock.Mock(default_backend=lambda: "gpu", process_count=lambda: 2)
    monkeypatch.setattr(pod, "jax", stand_in)
    for name in ("CUDA_VISIBLE_DEVICES", "JAX_LOCAL_DEVICE_IDS"):
        monkeypatch.delenv(name, raising=False)
    return stand_in


@pytest.mark.parametrize(
    ("address", "count", "variables", "expected"),
    [
        ("127.0.0.1", 2, {}, [1]),
        ("localhost", 4, {}, [3]),
        ("127.0.0.1", 1, {}, None),
        ("127.0.0.1", 2, {"CUDA_VISIBLE_DEVICES": "1"}, None),
        ("127.0.0.1", 2, {"JAX_LOCAL_DEVICE_IDS": "2,3"}, None),
        ("elsewhere.invalid", 2, {}, None),
    ],
)
def test_hosts_on_one_machine_take_a_gpu_each(pretend_jax, address, count, variables, expected):
    with mock.patch.dict(os.environ, variables):
        pod.join(f"{address}:1", count, count - 1)
    assert pretend_jax.distributed.initialize.call_args.kwargs.get("local_device_ids") == expected


@pytest.mark.parametrize(
    ("platform", "count", "cached"), [("gpu", 2, False), ("gpu", 1, True), ("tpu", 2, True)]
)
def test_gpu_hosts_all_compile(pretend_jax, platform, count, cached):
    pretend_jax.default_backend, pretend_jax.process_count = lambda: platform, lambda: count
    pod.join(None, None, None)
    settings = dict(call.args for call in pretend_jax.config.update.call_args_list)
    assert settings.keys() <= jax.config.values.keys()
    assert settings.get("jax_enable_compilation_cache", True) == cached


def test_an_nccl_error_is_shown_whole_and_not_called_a_lost_host():
    message = pod.explain(RuntimeError("NCCL operation failed.\nCuda failure 'out of memory'"))
    assert "out of memory" in message
    assert "NCCL_DEBUG=INFO" in message
    assert "Lost contact" not in message
    assert pod.explain(RuntimeError("Shapes differ.")) is None


@pytest.mark.parametrize(
    ("platforms", "installed", "has_gpu", "tuned"),
    [
        ("", "", True, True),
        ("", "jax_plugins", False, True),
        ("", "jax_plugins", True, False),
        ("", "libtpu", False, False),
        ("cpu", "jax_plugins", True, True),
        ("cuda,cpu", "", False, False),
    ],
)
def test_the_allocator_is_tuned_only_for_a_cpu(
    monkeypatch, tmp_path, platforms, installed, has_gpu, tuned
):
    monkeypatch.setattr(process, "heap", mock.Mock())
    monkeypatch.setattr(process, "find_spec", lambda name: name == installed)
    monkeypatch.setattr(process, "_GPU_FILES", [tmp_path] * has_gpu)
    with mock.patch.dict(os.environ, JAX_PLATFORMS=platforms):
        process.prepare(on_pod=True, trains=True)
    assert process.heap.keep_freed_memory.called == tuned


@pytest.mark.parametrize("resident", [False, True])
@pytest.mark.parametrize(("size", "devices"), [(16, 8), (6, 6), (9, 3)])
def test_a_loader_uses_the_devices_that_divide_its_batch(monkeypatch, size, devices, resident):
    monkeypatch.setattr(loading, "fits_on", lambda *_: resident)
    values = np.arange(40 * 6, dtype=np.uint8).reshape(40, 2, 3)
    rows = np.arange(size)[::-1] * 2
    batch = loading.Loader(values, size).load(Examples(rows, rows + 1, rows + 2))
    assert len(batch.inputs) == len(batch.inputs.sharding.device_set) == devices
    np.testing.assert_array_equal(np.concatenate(np.asarray(batch.inputs)), values[rows])
    np.testing.assert_array_equal(np.ravel(batch.labels), rows + 1)


def test_examples_are_resident_only_where_they_fit():
    device = mock.Mock(platform="gpu", memory_stats=lambda: {"bytes_limit": 1000})
    assert loading.fits_on(device, np.zeros(200, np.uint8))
    assert not loading.fits_on(device, np.zeros(201, np.uint8))
    assert not loading.fits_on(jax.devices()[0], np.zeros(1, np.uint8))


def test_scores_are_the_same_on_several_accelerators(monkeypatch):
    labels, spec = np.repeat(np.arange(6), 20), EpisodeSpec()
    features = np.random.default_rng(0).normal(size=(120, 8)).astype(np.float32)
    inputs = METHODS["bd_cspn"], features, draw_episodes(index_classes(labels), spec, 211, 0), spec
    expected = score_episodes(*inputs, transductive=True)
    monkeypatch.setattr(sharding, "workers", lambda: hosts.devices()[:3])
    np.testing.assert_array_equal(score_episodes(*inputs, transductive=True), expected)
    assert expected.shape == (211,)
    assert expected.std() > 0
