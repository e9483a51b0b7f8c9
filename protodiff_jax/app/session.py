"""One collection that is being labelled: its images, its sheet, its adviser and its one job."""

import os
import threading
from collections.abc import Callable
from pathlib import Path

from protodiff_jax.app.adviser import Adviser
from protodiff_jax.app.images import Images
from protodiff_jax.app.sheet import Sheet
from protodiff_jax.app.worker import Worker, explain
from protodiff_jax.errors import UserError
from protodiff_jax.labelling.labeller import Labeller

# Seconds between looks at the table, and at the folder.
_TABLE_PERIOD, _FOLDER_PERIOD = 0.5, 1.0


class Session:
    """What the server works on. `blank` is a labeller that has learnt nothing.

    Attributes:
      version: changes whenever anything that the page shows may have.
      first: the labeller that it started with, whose encoder is the one to tune.
      job: what the latest job is doing or has done.
      busy: whether that job is still running.
      written: the digests of the classifiers that its jobs have written.
    """

    def __init__(self, data: Path, labels: Path | None, blank: Labeller) -> None:
        self.version, self._counting = 0, threading.Lock()
        self.first, self.job, self.busy = blank, "", threading.Lock()
        self.written: set[bytes] = set()
        self.images = Images(data.resolve())
        if labels is None and not data.is_dir():
            raise UserError(f"{data} is not a folder. Say where labels go, as --labels=FILE.csv.")
        labels = labels or data / "labels.csv"
        self.sheet = Sheet(Path(os.path.realpath(labels.parent)) / labels.name, self.images.path)
        self.adviser = Adviser(blank, self.images, self.sheet, self.changed)
        self.watchers = (
            Worker(self.sheet.refresh, self.edited, _TABLE_PERIOD),
            Worker(self.images.scan, self.edited, _FOLDER_PERIOD, rest=20),
        )

    def changed(self) -> None:
        """Has the page ask again. It ignores a version that is lower than one it has seen."""
        with self._counting:
            self.version += 1

    def edited(self) -> None:
        """Also has the adviser catch up with the labels and the images."""
        self.adviser.wake()
        self.changed()

    def problems(self) -> list[str]:
        """What is failing in the background."""
        found = (worker.problem for worker in (*self.watchers, *self.adviser.workers))
        return [*dict.fromkeys(filter(None, found))]

    def use(self, blank: Labeller) -> None:
        """Goes on with another encoder."""
        earlier, self.adviser = self.adviser, Adviser(blank, self.images, self.sheet, self.changed)
        earlier.close()

    def start(self, doing: str, work: Callable[[], str]) -> None:
        """Runs a job in the background. `work` returns a sentence on what it did."""
        if not self.busy.acquire(blocking=False):
            raise UserError(f"Wait until this is done: {self.job}")

        def run() -> None:
            try:
                self.job = work()
            except Exception as error:
                self.job = explain(error)
            self.busy.release()
            self.edited()

        self.job = doing
        threading.Thread(target=run, daemon=True).start()

    def close(self) -> None:
        """Ends its threads."""
        for worker in self.watchers:
            worker.stop()
        self.adviser.close()
