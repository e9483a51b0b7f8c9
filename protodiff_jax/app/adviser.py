"""Keeps a classifier up with the images and the labels, in the background.

One worker encodes, one fits, and one looks over the collection, each in its own thread. So
a new guess waits for a fit alone. Each replaces what it publishes, and never changes it.
"""

import threading
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from protodiff_jax.app.images import Images
from protodiff_jax.app.sheet import Sheet
from protodiff_jax.app.table import Mark
from protodiff_jax.app.worker import Worker
from protodiff_jax.hub.features import embed_files, stream_files
from protodiff_jax.labelling import checks, groups, queue
from protodiff_jax.labelling.labeller import Labeller, evenly
from protodiff_jax.labelling.seen import CHECK, CHOSEN, LOOKS, NOTHING, Seen, see

# So many are encoded by themselves, so that work can start.
_FIRST = 32
# The queue's length, and how many images it and the recent change are judged on.
_QUEUED, _SAMPLE = 20, 2048


class Fit(NamedTuple):
    """The user's own labels by image number, and what has learnt them if there are two classes."""

    marks: Mapping[int, Mark]
    support: Seen
    labeller: Labeller


class Survey(NamedTuple):
    """What a fit makes of the collection. `change` is `checks.recent_change`."""

    queue: list[int]
    new_groups: list[np.ndarray]
    change: float | None


class Adviser:
    """One encoder's view of a collection. `blank` is a labeller that has learnt nothing.

    Attributes:
      features: of the first images, as far as they are encoded.
      broken: the numbers of those that cannot be read.
      skipped: those that the user has put off.
    """

    def __init__(
        self, blank: Labeller, images: Images, sheet: Sheet, changed: Callable[[], None]
    ) -> None:
        embedder = blank.open()[1]
        assert embedder is not None
        self.blank, self.embedder, self.images, self.sheet = blank, embedder, images, sheet
        self.features = self._room = np.zeros((0, 0), np.float16)
        self.broken: frozenset[int] = frozenset()
        self.skipped: frozenset[int] = frozenset()
        self.fit, self.survey = Fit({}, NOTHING, blank), Survey([], [], None)
        self._examples: dict[int, Seen | None] = {}
        self._changed, self._fitting, self._closed = changed, threading.Lock(), False
        self.surveyor = Worker(self._look_over, changed, rest=3)
        self.fitter = Worker(self.refit, changed)
        self.encoder = Worker(self._encode, changed)
        self.workers = self.encoder, self.fitter, self.surveyor
        self.wake()

    def wake(self) -> None:
        """Tells it that the images or the labels have changed."""
        self.encoder.wake()
        self.fitter.wake()

    def close(self) -> None:
        """Ends its threads."""
        self._closed = True
        for worker in self.workers:
            worker.stop()

    def without(self, files: Iterable[str] = (), encoded: bool = True) -> np.ndarray:
        """The numbers of the readable images but these files. They may have to be `encoded`."""
        numbers = self.images.numbers
        usable = np.zeros(len(self.images.files), bool)
        usable[np.fromiter(numbers.values(), int)] = True
        usable[[*self.broken, *(numbers[file] for file in files if file in numbers)]] = False
        return np.flatnonzero(usable[: len(self.features) if encoded else None])

    def without_own_label(self, encoded: bool = True) -> np.ndarray:
        """The images for which the classifier's guess is all that there is."""
        marks = self.sheet.table.marks
        return self.without((file for file, mark in marks.items() if mark.own), encoded)

    def refit(self) -> Fit:
        """The fit to the labels as they are now. Accepted guesses would teach it nothing new."""
        with self._fitting:
            numbers, marks = self.images.numbers, self.sheet.table.marks
            own = {numbers[x]: mark for x, mark in marks.items() if mark.own and x in numbers}
            self._see([number for number in own if number not in self._examples])
            seen = {number: found for number in own if (found := self._examples[number])}
            own = {number: own[number] for number in seen}
            if own != self.fit.marks:
                self.fit = self._learn(own, [*seen.values()])
        self.surveyor.wake()
        return self.fit

    def _learn(self, own: dict[int, Mark], examples: list[Seen]) -> Fit:
        if not own:
            return Fit(own, NOTHING, self.blank)
        roles = np.array([CHECK if mark.check else CHOSEN for mark in own.values()], np.uint8)
        support = Seen(*map(np.concatenate, zip(*examples, strict=True)))._replace(roles=roles)
        labels = [mark.label for mark in own.values()]
        if len(set(labels)) < 2:
            return Fit(own, support, self.blank)
        return Fit(own, support, self.fit.labeller.relearn(support, labels))

    def _see(self, numbers: list[int]) -> None:
        """Examples are encoded here too, so that they wait for no other image."""
        number_of = {Path(self.images.files[number]): number for number in numbers}
        found: dict[int, Seen | None] = dict.fromkeys(numbers)
        for files, _ in stream_files(LOOKS, [*number_of], skip_broken=True):
            seen = see(self.embedder, files)
            found |= {number_of[x]: seen.rows(np.array([row])) for row, x in enumerate(files)}
        self._examples |= found

    def _encode(self) -> None:
        while not self._closed and len(self.features) < len(self.images.files):
            start = len(self.features)
            files = self.images.files[start : None if start else _FIRST]
            waiting = enumerate(files, start)
            for readable, rows in stream_files(self.embedder, files, skip_broken=True):
                # They come in order, less those that cannot be read.
                numbers = [next(n for n, x in waiting if x == file) for file in readable]
                self._keep(numbers, rows, numbers[-1] + 1)
                if self._closed:
                    return
            self._keep([], self._room[:0], start + len(files))

    def _keep(self, numbers: list[int], rows: np.ndarray, end: int) -> None:
        """Publishes the features up to `end`. Any number that has no row is a broken image's."""
        start = len(self.features)
        if end > len(self._room) or rows.shape[1] != self._room.shape[1]:
            # Memory that is not written to costs nothing, so there is room for more photos.
            self._room = np.empty((2 * len(self.images.files), rows.shape[1]), np.float16)
            self._room[:start] = self.features if self.features.size else 0
        self._room[start:end] = 0
        self._room[numbers] = rows
        self.broken |= set(range(start, end)) - set(numbers)
        self.features = self._room[:end]
        self.surveyor.wake()
        self._changed()

    def _look_over(self) -> None:
        fit, waiting = self.fit, self.without(self.sheet.table.marks)
        features, labeller = self.features, fit.labeller

        def looks(numbers: list[int]) -> np.ndarray:
            return embed_files(LOOKS, [Path(self.images.files[number]) for number in numbers])

        among = np.setdiff1d(waiting, [*self.skipped])
        known = fit.support if fit.marks else None
        chosen = queue.next_to_label(
            labeller, features, among, _QUEUED, labelled=known, looks=looks, sample=_SAMPLE
        )
        self.survey = self.survey._replace(queue=chosen.tolist())
        self._changed()
        some = features[waiting[evenly(len(waiting), _SAMPLE // 2)]].astype(np.float32)
        found = groups.new_groups(labeller, features, waiting)
        self.survey = Survey(self.survey.queue, found, checks.recent_change(labeller, some))
