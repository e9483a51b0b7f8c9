"""Real processes that are killed, signalled or starved end as an unbroken one does."""

import contextlib
import functools
import shutil
import signal

import jax
import numpy as np
import pytest

from protodiff_jax.errors import UserError
from protodiff_jax.runtime import heap
from protodiff_jax.runtime.stopping import stop_requests
from protodiff_jax.training import TrainState
from protodiff_jax.training.loop import Stage, run_stage
from tests import faults
from tests.faults import at_step, run, send, unbroken
from tests.soak import kill_during, outcome


def scalars(workdir):
    """Every (stage, step, tag, value) in the TensorBoard files, in the order that they are read."""
    from tensorboardX.proto.event_pb2 import Event

    found = []
    for file in sorted(workdir.glob("events/*/events.out.tfevents.*")):
        rest = file.read_bytes()
        while rest:
            size = int.from_bytes(rest[:8], "little")
            event, rest = Event.FromString(rest[12 : 12 + size]), rest[16 + size :]
            values = event.summary.value
            found += [
                (file.parent.name, event.step, each.tag, each.simple_value) for each in values
            ]
    return found


def test_sigkill_in_every_phase(tmp_path):
    workdir, cache = tmp_path / "run", tmp_path / "cache"
    shutil.copytree(unbroken().parent / "cache" / "glyphs", cache / "glyphs")
    for phase, call in [("decoding", 1), ("saving", 2), ("training", 6), ("evaluating", 1)]:
        run(workdir, functools.partial(kill_during, phase, call, 0.2), cache=cache, status=-9)
        assert not (workdir / "results.json").exists()
    assert "Resuming" in run(workdir, cache=cache)
    assert outcome(workdir) == outcome(unbroken())
    assert scalars(workdir) == scalars(unbroken())
    assert ("pretrain", 8, "train/loss") in [row[:3] for row in scalars(workdir)]
    assert not [path for path in workdir.rglob("*") if "tmp" in path.name]


def test_signals_save_first_and_damage_falls_back(tmp_path):
    output = run(tmp_path, at_step("pretrain", 3, send(signal.SIGTERM)), status=143)
    assert "Saved pretrain at step 3" in output
    output = run(tmp_path, at_step("pretrain", 7, send(signal.SIGINT)), status=130)
    assert "Resuming pretrain at step 3" in output
    assert "Saved pretrain at step 7" in output
    for file in (tmp_path / "checkpoints/pretrain/7").rglob("d/*"):
        file.write_bytes(file.read_bytes()[:100])
    output = run(tmp_path)
    assert "is damaged" in output
    assert "Resuming pretrain at step 4" in output
    assert outcome(tmp_path) == outcome(unbroken())
    assert scalars(tmp_path) == scalars(unbroken())


def test_a_full_disk_loses_nothing(tmp_path):
    output = run(tmp_path, at_step("pretrain", 6, faults.fill_disk(4096)), status=2)
    assert "free some disk space" in output
    assert [path.name for path in (tmp_path / "checkpoints/pretrain").iterdir()] == ["4"]
    assert "Resuming pretrain at step 4" in run(tmp_path)
    assert outcome(tmp_path) == outcome(unbroken())


def _pause(folder):
    (folder / "paused").touch()
    faults.wait_for(folder / "go")


def test_two_runs_share_a_new_cache_but_not_a_workdir(tmp_path):
    cache, expected = tmp_path / "cache", outcome(unbroken())
    pause = at_step("pretrain", 2, functools.partial(_pause, tmp_path))
    first = faults.start(tmp_path / "a", pause, cache=cache)
    second = faults.start(tmp_path / "b", cache=cache)
    try:
        faults.wait_for(tmp_path / "paused")
        assert "Another run is using" in run(tmp_path / "a", cache=cache, status=2)
    finally:
        (tmp_path / "go").touch()
    for command, name in ((first, "a"), (second, "b")):
        faults.ended(command)
        assert outcome(tmp_path / name) == expected


def test_a_signal_during_the_last_save_is_not_swallowed():
    with pytest.raises(KeyboardInterrupt) as caught, stop_requests() as requests:
        assert requests.poll() == (0, False)
        signal.raise_signal(signal.SIGTERM)
    assert caught.value.args == (signal.SIGTERM,)


def test_running_out_of_memory_names_the_cure(tmp_path):
    def step(state, batch):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")

    state = TrainState(np.int32(0), {}, {}, {}, ())
    stage = Stage("pretrain", 1, 1, state, {0: step}, int, lambda _: 0.0, jax.devices()[:1])
    with pytest.raises(UserError, match="encoder.remat=true"):
        run_stage(stage, tmp_path / "checkpoints", tmp_path / "events")


def test_a_profile_is_written(tmp_path):
    step = jax.jit(lambda state, _: (state._replace(step=state.step + 1), {"loss": 0.0}))
    state = TrainState(np.int32(0), {}, {}, {}, ())
    stage = Stage("pretrain", 7, 7, state, {0: step}, int, lambda _: 0.0, jax.devices()[:1])
    run_stage(stage, tmp_path / "checkpoints", tmp_path / "events", tmp_path / "trace")
    assert list(tmp_path.glob("trace/**/*.xplane.pb"))


def test_the_heap_is_plugged_after_each_phase_has_compiled(tmp_path, monkeypatch):
    happened = []

    @contextlib.contextmanager
    def plugged():
        happened.append("plug")
        yield
        happened.append("unplug")

    def step(name, state, _):
        happened.append(name)
        return state._replace(step=state.step + 1), {"loss": np.float32(0)}

    monkeypatch.setattr(heap, "holes_plugged", plugged)
    phases = {0: functools.partial(step, "small"), 2: functools.partial(step, "large")}
    state = TrainState(np.int32(0), {}, {}, {}, ())
    stage = Stage("pretrain", 4, 4, state, phases, int, lambda _: 0.0, jax.devices()[:1])
    run_stage(stage, tmp_path / "checkpoints", tmp_path / "events")
    assert happened == ["small", "plug", "small", "unplug", "large", "plug", "large", "unplug"]
