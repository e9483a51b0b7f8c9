"""Trains `mini_1shot` on an accelerator for the time that is given, and then checks and times it.

    make accelerator [FLAGS="--data=MINI_IMAGENET --dtype=bfloat16 --minutes=10"]

It needs no network, and exits with status 1 if a check fails. Everything goes under --out, and the
same command carries the training on from there. With no accelerator it runs at a toy size.
"""

import argparse
import contextlib
import logging
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.speed import workloads
from protodiff_jax import data
from protodiff_jax.configuration import Flat
from protodiff_jax.encoders.convnets import ResNet12
from protodiff_jax.evaluation.results import format_table
from protodiff_jax.experiments.experiment import train
from protodiff_jax.files import write_json
from protodiff_jax.models.build import DTYPES, make_plan
from protodiff_jax.models.plan import Plan
from protodiff_jax.overfit import overfit_prototypes
from protodiff_jax.runtime import backend, process, sharding
from protodiff_jax.runtime.compilation import quick_compilation
from protodiff_jax.training.batches import Examples
from protodiff_jax.training.loading import Loader

_SECONDS_A_STAGE = 5
_MOST_STEPS = 200
# Each row's stage of `mini_1shot`, and its changes. The last two are the inner loop's two forms.
_TIMED: dict[str, tuple[str, Flat]] = {
    "pretrain": ("pretrain", {}),
    "meta_baseline": ("meta_baseline", {}),
    "protodiff": ("protodiff", {}),
    "joint_together": ("protodiff", {"generator.follow": False, "overfit.tasks": "together"}),
    "joint_in_turn": ("protodiff", {"generator.follow": False, "overfit.tasks": "in_turn"}),
}
# Of the time that is given, training gets this share first.
_TRAINING_SHARE = 0.8


def _error(found: Any, expected: Any) -> float:
    found, expected = np.asarray(found, np.float64), np.asarray(expected, np.float64)
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))


def checks() -> Iterator[tuple[str, float, float]]:
    """Each check's name, its relative error, and the most that is allowed."""
    cpu, random = jax.devices("cpu")[0], np.random.default_rng(0)
    images = random.normal(size=(2, 12, 8, 8, 3)).astype(np.float32)
    labels = np.tile(np.arange(12) % 3, (2, 1))
    reference, network = (ResNet12((16,), lowering=way) for way in ("matmul", "native"))
    variables = jax.device_get(jax.jit(network.init)(jax.random.key(0), images[0]))

    def overfitted(network: Any, vectorize: bool) -> Any:
        def encode(params: Any, inputs: Any) -> Any:
            return network.apply(variables | {"params": params}, inputs)

        task: tuple[Any, Any, Any, Any] = (
            images[:, :3],
            labels[:, :3],
            queries[:, 3:],
            labels[:, 3:],
        )
        return overfit_prototypes(
            encode, variables["params"], *task, way=3, steps=2, vectorize=vectorize
        )

    def features(network: Any) -> np.ndarray:
        return np.asarray(jax.jit(network.apply)(variables, np.concatenate(images))).reshape(
            2, 12, -1
        )

    with jax.default_device(cpu):
        queries = features(reference)
        expected = np.asarray(overfitted(reference, False))
    with jax.default_matmul_precision("highest"):
        yield "features equal the CPU's", _error(features(network), queries), 1e-4
        yield (
            "the vmapped inner loop equals the CPU's",
            _error(overfitted(network, True), expected),
            1e-3,
        )
    halved = network.clone(dtype=jnp.bfloat16)
    yield "bfloat16 features are near float32's", _error(features(halved), queries), 0.03
    rows = random.integers(0, 12, 4 * jax.device_count())
    loaded = Loader(images[0], len(rows)).load(Examples(rows, rows, rows)).inputs
    yield (
        "batches hold the right examples",
        _error(np.concatenate(np.asarray(loaded)), images[0, rows]),
        0,
    )


def time_stage(plan: Plan, name: str, trace: Path) -> dict[str, Any]:
    """The seconds of the first step and of a later one, with loading. It traces two more."""
    stage = workloads.stage(plan, name)
    state = jax.device_put(stage.state, sharding.replicated(stage.devices))
    losses: list[Any] = []

    def step() -> None:
        nonlocal state
        state, metrics = stage.step_after(0)(state, stage.batch(len(losses)))
        losses.append(metrics["loss"])
        jax.block_until_ready(losses[-2:][0])  # As in training, the host stays a step ahead.

    first, start = workloads.seconds(step), time.perf_counter()
    most = 3 if backend.on_cpu() else _MOST_STEPS
    while len(losses) <= most and time.perf_counter() - start < _SECONDS_A_STAGE:
        step()
    jax.block_until_ready(losses)
    later = (time.perf_counter() - start) / (len(losses) - 1)
    with jax.profiler.trace(trace):
        step()
        step()
        jax.block_until_ready(losses)
    finite = bool(np.isfinite(losses).all())
    return {"seconds": later, "first_seconds": first, "finite": finite}


@contextlib.contextmanager
def until(deadline: float) -> Iterator[None]:
    """Ends the block at that time, as Ctrl-C would: a training saves a checkpoint first."""
    timer = threading.Timer(deadline - time.monotonic(), os.kill, [os.getpid(), signal.SIGINT])
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    try:
        timer.start()
        yield
    except KeyboardInterrupt:
        if time.monotonic() < deadline:
            raise
        print("The time for this part is up.", flush=True)
    finally:
        timer.cancel()


def check_and_time(plan: Plan, found: dict[str, Any], out: Path) -> None:
    """Fills `found`, and writes it after each part, so that a deadline loses only that part."""
    for name, error, most in checks():
        found["checks"][name] = error <= most
        print(f"{'ok' if error <= most else 'FAILED':7}{name} (error {error:.1e})", flush=True)
    for label, (name, changes) in _TIMED.items():
        write_json(out / "accelerator.json", found)
        try:
            row = time_stage(make_plan(plan.settings | changes), name, out / "traces" / label)
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            print(f"{label:15}does not fit in memory; try --remat", flush=True)
            continue
        found["steps"][label], found["checks"][f"{label} is finite"] = row, row["finite"]
        first = f"the first took {row['first_seconds']:.0f} s"
        print(f"{label:15}{1000 * row['seconds']:8.1f} ms a step; {first}", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--dtype", choices=DTYPES, default="float32", help="default: %(default)s")
    parser.add_argument("--remat", action="store_true", help="save memory by computing twice")
    parser.add_argument("--data", help="default: miniImageNet in its usual place, else glyphs")
    parser.add_argument("--minutes", type=float, default=10, help="default: %(default)s")
    parser.add_argument("--out", type=Path, default="runs/accelerator", help="default: %(default)s")
    arguments, start = parser.parse_args(), time.monotonic()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("protodiff_jax").setLevel(logging.INFO)
    process.keep_compiled_code()  # So that no program is compiled a second time.
    toy, usual = backend.on_cpu(), data.default_path("mini_imagenet")
    path = arguments.data or (usual if os.path.exists(usual) else "glyphs")
    hardware = f"{jax.device_count()} × {jax.devices()[0].device_kind}, jax {jax.__version__}"
    print(f"{hardware}, {arguments.dtype}")
    config, changes = "mini_1shot", {"encoder.dtype": arguments.dtype}
    changes["encoder.remat"] = arguments.remat
    if toy:
        print("No accelerator was found, so this is a toy size and the times mean nothing.")
        config, path = "mini_1shot:smoke", arguments.data or "glyphs:small"
        changes |= {"encoder.name": "resnet12", "encoder.widths": [8]}
    found: dict[str, Any] = {"hardware": hardware, "dtype": arguments.dtype}
    found |= {"results": [], "checks": {}, "steps": {}}
    seconds, workdir = 60 * arguments.minutes, arguments.out / "run"

    with until(start + _TRAINING_SHARE * seconds):
        found["results"] = train(config, data=path, workdir=workdir, overrides=changes)
        print(format_table(found["results"]))
    if not found["results"]:
        print(f"The same command carries the training on from {workdir}.")

    plan = workloads.configured(config, changes)
    sizes = {key: plan.settings[key] for key in ("pretrain.batch", "episodic.tasks")}
    devices = jax.device_count()
    rounded = {key: math.ceil(size / devices) * devices for key, size in sizes.items()}
    with until(start + seconds), quick_compilation(toy):
        check_and_time(make_plan(plan.settings | rounded), found, arguments.out)
    write_json(arguments.out / "accelerator.json", found)
    if found["steps"].keys() >= set(plan.stages):
        total = sum(plan.steps(name)[-1] * found["steps"][name]["seconds"] for name in plan.stages)
        print(f"The whole experiment's steps would take {total / 60:.0f} minutes (a projection).")
    passed = sum(found["checks"].values())
    print(f"{passed} of the {len(found['checks'])} checks that ran have passed.")
    return 0 if passed == len(found["checks"]) else 1


if __name__ == "__main__":
    sys.exit(main())
