"""A CPU device for each core changes the speed of a run, and nothing else."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import load_file

from protodiff_jax.errors import UserError
from protodiff_jax.runtime import cores, heap

MAIN = Path(__file__).parents[2] / "launch" / "main.py"


@pytest.fixture
def environment(monkeypatch):
    """That of a process which has not imported JAX."""
    variables = {}
    monkeypatch.setattr(cores, "os", SimpleNamespace(environ=variables))
    monkeypatch.setattr(cores, "sys", SimpleNamespace(modules={}))
    monkeypatch.setattr(cores, "available", lambda: 2)
    return variables


@pytest.mark.parametrize(("available", "devices"), [(1, "1"), (6, "6"), (96, "8")])
def test_each_core_gets_a_device_up_to_eight(environment, monkeypatch, available, devices):
    monkeypatch.setattr(cores, "available", lambda: available)
    assert not cores.are_devices()
    cores.make_devices()
    assert environment["JAX_NUM_CPU_DEVICES"] == devices
    assert cores.are_devices()


@pytest.mark.parametrize(
    "given",
    [{"JAX_NUM_CPU_DEVICES": "4"}, {"XLA_FLAGS": "--xla_force_host_platform_device_count=4"}],
)
def test_simulated_devices_are_left_alone(environment, given):
    environment.update(given)
    cores.make_devices()
    assert environment == given
    assert not cores.are_devices()


@pytest.mark.parametrize("count", ["0", "all", "-2", "100000"])
def test_a_bad_number_of_cores_is_named(environment, count):
    environment["PROTODIFF_CORES"] = count
    with pytest.raises(UserError, match="PROTODIFF_CORES"):
        cores.make_devices()


def train(count, *words):
    variables = os.environ | {"PROTODIFF_CORES": count, "JAX_PLATFORMS": "cpu"}
    variables.pop("JAX_NUM_CPU_DEVICES", None)
    subprocess.run([sys.executable, MAIN, *words], env=variables, check=True, capture_output=True)


def test_imp_trains_with_one_task_a_core(real_data, tmp_path):
    """Here XLA rounds the unlabelled clusters' densities in two ways: see `greatest`."""
    words = ["--config=imp_omniglot_semi:smoke", f"--data={real_data}/omniglot"]
    train("2", *words, "--config.methods=imp", f"--workdir={tmp_path}")
    assert json.loads((tmp_path / "results.json").read_text())["results"][-1]["accuracy"] > 40


def test_three_cores_keep_the_batch_sizes_and_train_as_one_does(tmp_path):
    for count in ("1", "3"):
        words = ["--config=mini_1shot:smoke", "--data=glyphs:small", "--config.methods=protonet"]
        train(count, *words, f"--workdir={tmp_path / count}")
    assert len(json.loads((tmp_path / "3/environment.json").read_text())["devices"]) == 3
    sizes = json.loads((tmp_path / "3/config.json").read_text())["batch_sizes"]
    assert sizes == {"pretrain.batch": 16, "episodic.tasks": 2}
    one, three = (load_file(tmp_path / count / "weights/protonet.safetensors") for count in "13")
    learnt = [name for name in one if name.startswith("params")]
    assert learnt
    for name in learnt:
        np.testing.assert_allclose(three[name], one[name], atol=1e-3)


@pytest.mark.skipif(heap.platform.libc_ver()[0] != "glibc", reason="needs glibc")
@pytest.mark.parametrize(("size", "count"), [(50_000, 200), (500_000, 4000)], ids=["5 MB", "1 GB"])
def test_plugs_fill_the_heap_s_holes_and_are_given_back(size, count):
    program = f"""
import ctypes
from protodiff_jax.runtime import heap
heap.keep_freed_memory()
c = ctypes.CDLL(None)
c.malloc.restype, c.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
blocks = [c.malloc({size}) for _ in range({count})]
for block in blocks[::2]:
    c.free(block)
with heap.holes_plugged():
    print(c.malloc(40_000) > max(blocks))
print(c.malloc(40_000) > max(blocks))
"""
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=MAIN.parents[1], capture_output=True, text=True
    )
    assert done.stdout.split() == ["True", "False"], done.stderr
