"""The outer loop, which knows nothing of what it trains."""

import contextlib
import logging
import signal
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
from tensorboardX import SummaryWriter
from tqdm import tqdm

from protodiff_jax.errors import UserError
from protodiff_jax.training import checkpoints
from protodiff_jax.training.model import Weights
from protodiff_jax.training.step import Metrics, TrainState, Tree

LOG_EVERY = 25
SECONDS_BETWEEN_CHECKPOINTS = 600
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Stage:
    """One run of gradient steps.

    Attributes:
      state: before the first step.
      batch: from the number of steps taken to the next batch, sharded over the devices.
      validate: from weights to their accuracy on validation classes.
    """

    name: str
    steps: int
    validate_every: int
    state: TrainState
    step: Callable[[TrainState, Tree], tuple[TrainState, Metrics]]
    batch: Callable[[int], Tree]
    validate: Callable[[Weights], float]


def run_stage(stage: Stage, folder: Path, events: Path) -> tuple[Weights, checkpoints.Record]:
    """Trains or resumes a stage, and returns its best weights and its record.

    The record has `best_step`, `validation` (step and accuracy pairs) and `curves` (the metrics'
    means over every `LOG_EVERY` steps). Ctrl-C and SIGTERM save a checkpoint before they stop.
    """
    run = _Run(stage, folder)
    start = int(run.state.step)
    bar = tqdm(desc=stage.name, total=stage.steps, initial=start, unit="step")
    writer = SummaryWriter(str(events), purge_step=start + 1)
    with bar, writer, _stop_requests() as stop, ThreadPoolExecutor(1) as loader:
        if not run.record["validation"]:
            run.validate(0, writer)
        upcoming = loader.submit(stage.batch, start)
        for step in range(start + 1, stage.steps + 1):
            batch, upcoming = upcoming.result(), loader.submit(stage.batch, step)
            run.state, metrics = stage.step(run.state, batch)
            run.pending.append(metrics)
            # Waiting for the step before keeps the device busy, and a stop request prompt.
            jax.block_until_ready(run.pending[-2:-1])
            bar.update()
            last = step == stage.steps
            if step % LOG_EVERY == 0 or last:
                bar.set_postfix(loss=f"{run.log(step, writer)['loss']:.3f}", refresh=False)
            if validated := step % stage.validate_every == 0 or last:
                run.validate(step, writer)
            stopping = stop.is_set()
            if validated or stopping or time.monotonic() - run.saved_at > SECONDS_BETWEEN_CHECKPOINTS:
                run.save(step)
            if stopping:
                logger.warning("Saved %s at step %d. The same command resumes.", stage.name, step)
                raise KeyboardInterrupt
    return run.best, {key: value for key, value in run.record.items() if key != "pending"}


class _Run:
    """What the loop carries from step to step, all of which a checkpoint holds."""

    def __init__(self, stage: Stage, folder: Path) -> None:
        self.stage, self.folder, self.saved_at = stage, folder, time.monotonic()
        self.state = jax.device_get(stage.state)
        self.best = self.weights()
        self.record: checkpoints.Record = {"best_step": 0, "validation": [], "curves": []}
        if restored := checkpoints.restore(folder, self._tree()):
            tree, self.record = restored
            self.state, self.best = tree["latest"], tree["best"]
            logger.info("Resuming %s at step %d of %d", stage.name, self.state.step, stage.steps)
        self.pending: list[Any] = self.record.pop("pending", [])

    def _tree(self) -> Tree:
        return {"latest": self.state, "best": self.best}

    def weights(self) -> Weights:
        weights = {"params": self.state.average, "statistics": self.state.statistics}
        return jax.tree.map(np.array, weights)

    def _require_finite(self, values: Tree, step: int) -> None:
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(jax.device_get(values))):
            raise UserError(
                f"The loss of {self.stage.name} turned NaN or infinite by step {step}. The last "
                f"good checkpoint, if any, stays in {self.folder}. Lower the learning rate or set "
                "`clip`, in a new workdir."
            )

    def log(self, step: int, writer: SummaryWriter) -> dict[str, float]:
        window, self.pending = jax.device_get(self.pending), []
        means = {name: float(np.mean([float(row[name]) for row in window])) for name in window[0]}
        self._require_finite(means, step)
        self.record["curves"].append({"step": step, **means})
        for name, value in means.items():
            writer.add_scalar(f"train/{name}", value, step)
        return means

    def validate(self, step: int, writer: SummaryWriter) -> None:
        weights = self.weights()
        self._require_finite(weights, step)
        accuracy = self.stage.validate(weights)
        if all(accuracy > earlier for _, earlier in self.record["validation"]):
            self.best, self.record["best_step"] = weights, step
        self.record["validation"].append([step, accuracy])
        writer.add_scalar("validation/accuracy", accuracy, step)
        with tqdm.external_write_mode():
            logger.info("%s, step %d: %.2f%% on validation classes", self.stage.name, step, accuracy)

    def save(self, step: int) -> None:
        self._require_finite((self.state, self.pending), step)
        pending = jax.tree.map(float, self.pending)
        checkpoints.save(self.folder, step, self._tree(), self.record | {"pending": pending})
        self.saved_at = time.monotonic()


@contextlib.contextmanager
def _stop_requests() -> Iterator[threading.Event]:
    """Turns Ctrl-C and SIGTERM into a flag. Only the main thread may catch signals."""
    stop = threading.Event()
    on_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if on_main_thread else ()
    before = {number: signal.signal(number, lambda *_: stop.set()) for number in numbers}
    try:
        yield stop
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
