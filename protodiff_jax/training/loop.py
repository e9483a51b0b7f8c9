"""The outer loop, which knows nothing of what it trains."""

import contextlib
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

from protodiff_jax.errors import UserError
from protodiff_jax.models.model import Weights
from protodiff_jax.runtime import heap, hosts, sharding
from protodiff_jax.runtime.stopping import stop_requests
from protodiff_jax.training.step import Step, TrainState, Tree
from protodiff_jax.workdir import checkpoints
from protodiff_jax.workdir.events import Events

LOG_EVERY = 25
SECONDS_BETWEEN_CHECKPOINTS = 600
# Counted from where a run starts, so that the first step's compilation is left out.
PROFILED_STEPS = range(2, 7)
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Stage:
    """One run of gradient steps.

    Attributes:
      state: before the first step.
      phases: each function that takes a step, by the number of steps after which it takes over.
      batch: from the number of steps taken to this host's share of the next batch.
      validate: from weights to their accuracy on validation classes.
      devices: those of this host that the steps run on.
      keep_start: whether the weights before the first step may be kept as the best.
      constants: weights that are not trained, and are kept with those that are.
    """

    name: str
    steps: int
    validate_every: int
    state: TrainState
    phases: Mapping[int, Step]
    batch: Callable[[int], Tree]
    validate: Callable[[Weights], float]
    devices: Sequence[Any]
    keep_start: bool = True
    constants: Weights = field(default_factory=dict)

    def step_after(self, steps: int) -> Step:
        """The function that takes the next step."""
        return self.phases[max(start for start in self.phases if start <= steps)]


def run_stage(
    stage: Stage, folder: Path, events: Path, profile: Path | None = None
) -> tuple[Weights, checkpoints.Record]:
    """Trains or resumes a stage, and returns its best weights and its record.

    The record has `best_step`, `validation` (step and accuracy pairs) and `curves` (the metrics'
    means over every `LOG_EVERY` steps). Ctrl-C and SIGTERM save a checkpoint before they stop.
    A trace of a few steps goes into the folder `profile`.
    """
    run = _Run(stage, folder, events)
    start, tracing = run.saved_step, contextlib.ExitStack()
    bar = tqdm(desc=stage.name, total=stage.steps, initial=start, unit="step")
    plugged = contextlib.ExitStack()
    with bar, stop_requests() as requests, ThreadPoolExecutor(1) as loader, tracing, plugged:
        if not run.record["validation"]:
            run.validate(0)
        upcoming = loader.submit(stage.batch, start)
        for step in range(start + 1, stage.steps + 1):
            if profile and step - start == PROFILED_STEPS.start:
                tracing.enter_context(_trace(profile))
            batch, upcoming = upcoming.result(), loader.submit(stage.batch, step)
            if compiles := step - 1 in (start, *stage.phases):
                plugged.close()
            run.advance(stage.step_after(step - 1), batch)
            if compiles:
                plugged.enter_context(heap.holes_plugged())
            if step - start == PROFILED_STEPS[-1]:
                jax.block_until_ready(run.state)
                tracing.close()
            bar.update()
            last = step == stage.steps
            if step % LOG_EVERY == 0 or last:
                bar.set_postfix(loss=f"{run.log(step)['loss']:.3f}", refresh=False)
            if validated := step % stage.validate_every == 0 or last:
                run.validate(step)
            overdue = time.monotonic() - run.saved_at > SECONDS_BETWEEN_CHECKPOINTS
            stopping, overdue = requests.poll(overdue)
            if validated or stopping or (overdue and step > run.saved_step + 1):
                run.save(step)
            if stopping:
                with tqdm.external_write_mode():
                    logger.warning(
                        "Saved %s at step %d. The same command resumes.", stage.name, step
                    )
                break
    return run.best | stage.constants, run.record


def _trace(folder: Path) -> contextlib.AbstractContextManager[None]:
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0  # Following every Python call would slow the steps down.
    return jax.profiler.trace(folder, profiler_options=options)


class _Run:
    """What the loop carries from step to step, all of which a checkpoint holds."""

    def __init__(self, stage: Stage, folder: Path, events: Path) -> None:
        self.stage, self.folder = stage, folder
        self.state = jax.device_get(stage.state)
        self.best = self.weights()
        self.record: checkpoints.Record = {"best_step": 0, "validation": [], "curves": []}
        if restored := checkpoints.restore(folder, self._tree()):
            tree, self.record = restored
            self.state, self.best = tree["latest"], tree["best"]
            logger.info("Resuming %s at step %d of %d", stage.name, self.state.step, stage.steps)
        self.pending: list[Any] = self.record.pop("pending", [])
        self.saved_step, self.saved_at = int(self.state.step), time.monotonic()
        self.events = Events(events, self.saved_step)
        # Placed as a step leaves it, or else the second step would be compiled again.
        self.state = jax.device_put(self.state, sharding.replicated(stage.devices), may_alias=False)

    def _tree(self) -> Tree:
        return {"latest": self.state, "best": self.best}

    def weights(self) -> Weights:
        weights = {"params": self.state.average, "statistics": self.state.statistics}
        return jax.tree.map(np.array, weights)

    def advance(self, step: Step, batch: Tree) -> None:
        try:
            self.state, metrics = step(self.state, batch)
            self.pending.append(metrics)
            # Waiting for the step before keeps the device busy, and a stop request prompt.
            jax.block_until_ready(self.pending[-2:-1])
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            raise UserError(
                f"A step of {self.stage.name} does not fit in the device's memory. Run the same "
                "command with --config.encoder.remat=true, or on more devices."
            ) from error

    def _require_finite(self, values: Tree, step: int) -> None:
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(jax.device_get(values))):
            raise UserError(
                f"The loss of {self.stage.name} turned NaN or infinite by step {step}. The last "
                f"good checkpoint, if any, stays in {self.folder}. Lower the learning rate or set "
                "`clip`, in a new workdir."
            )

    def log(self, step: int) -> dict[str, float]:
        window, self.pending = jax.device_get(self.pending), []
        means = {name: float(np.mean([float(row[name]) for row in window])) for name in window[0]}
        self._require_finite(means, step)
        self.record["curves"].append({"step": step, **means})
        self.events.add(step, {f"train/{name}": value for name, value in means.items()})
        return means

    def validate(self, step: int) -> None:
        weights = self.weights()
        self._require_finite(weights, step)
        accuracy = self.stage.validate(weights)
        rivals = self.record["validation"][0 if self.stage.keep_start else 1 :]
        if all(accuracy > earlier for _, earlier in rivals):
            self.best, self.record["best_step"] = weights, step
        self.record["validation"].append([step, accuracy])
        self.events.add(step, {"validation/accuracy": accuracy})
        with tqdm.external_write_mode():
            logger.info(
                "%s, step %d: %.2f%% on validation classes", self.stage.name, step, accuracy
            )

    def save(self, step: int) -> None:
        self._require_finite((self.state, self.pending), step)
        record = self.record | {"pending": jax.tree.map(float, self.pending)}

        def write() -> None:
            self.events.write(step)
            checkpoints.save(self.folder, step, self._tree(), record)

        hosts.on_first(write)
        self.saved_step, self.saved_at = step, time.monotonic()
