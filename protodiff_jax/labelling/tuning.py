"""Tunes an encoder on a user's examples, as far as held-out ones show a gain.

A copy of the encoder is tuned three times, each without a third of the examples. Its logits for
those are weighed against the frozen classifier's held-out ones, by the rule that weighs all other
evidence. While that gains and there is time, a greater effort is tried. The best is then repeated
on every example. The frozen encoder always stays, so tuning only adds a source of evidence.
"""

import dataclasses
import hashlib
import logging
import math
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from scipy.special import log_softmax
from tqdm import tqdm

from protodiff_jax.data.images import digest
from protodiff_jax.errors import UserError
from protodiff_jax.hub import Embedder, bundles, load_pretrained, resnet12, tuned
from protodiff_jax.hub.embedder import Readout
from protodiff_jax.hub.inputs import open_image
from protodiff_jax.hub.names import ending, parse_name, split_name
from protodiff_jax.labelling import saving
from protodiff_jax.labelling.labeller import Labeller, Name, open_embedder
from protodiff_jax.labelling.seen import see
from protodiff_jax.labelling.tuning_progress import Progress, check_folder
from protodiff_jax.methods import arrays, calibration
from protodiff_jax.methods.weighing import fit_weights
from protodiff_jax.models.names import METHODS
from protodiff_jax.training.fine_tuning import BATCH, Head, Tuner


class Effort(NamedTuple):
    """The side of the tuned copy's images in pixels, and how often it sees each example."""

    size: int
    epochs: int


MINUTES = 10.0
FOLDS = 3
EFFORTS = (Effort(84, 5), Effort(112, 12), Effort(168, 24))
# A smaller support is trained for as many steps as one of this size.
_FEWEST_EXAMPLES = 56
# Each is encoded several times and kept in memory, so a larger support gives only so many.
_EXAMPLES_A_MINUTE, _EXAMPLES_ALWAYS, _MOST_EXAMPLES = 150, 300, 5000
# The weights of the frozen classifier and of the tuned copy, until held-out examples speak.
_FIXED_WEIGHTS = np.array([0.7, 0.5])
# A gain in the held-out log probability counts from this many times its standard error. It is
# less than 1 because the copies see only two thirds of the examples, which understates the gain.
_SURE = 0.5
# Of the time that is left, this share is planned for steps. The rest encodes and compiles.
_FOR_STEPS = 0.75

logger = logging.getLogger(__name__)


class Outcome(NamedTuple):
    """What `tune` found. Accuracies are in %, and None if they were not measured.

    Attributes:
      examples: how many could be held out.
      before: the frozen encoder's accuracy on those.
      after: with the tuned copy beside it.
      tuned: whether the copy was kept. If not, the folder gives the frozen encoder's answers.
    """

    examples: int
    before: float | None
    after: float | None
    tuned: bool

    def sentences(self) -> list[str]:
        """What the user should read."""
        same = "The folder gives the frozen encoder's answers."
        if self.before is None:
            return [f"Too few unrelated images can be held out to tell if tuning helps. {same}"]
        figures = f"Held-out accuracy on {self.examples:,} images: {self.before:.1f}% before tuning"
        if self.after is None:
            return [f"{figures}.", f"Tuning cannot help on these images. {same}"]
        figures += f", {self.after:.1f}% after."
        return [figures] if self.tuned else [figures, f"Tuning did not clearly help. {same}"]


class _Verdict(NamedTuple):
    """How some sources fare together: their weights, and each held-out example's result."""

    weights: np.ndarray
    log_chances: np.ndarray
    right: np.ndarray

    def beats(self, other: "_Verdict") -> bool:
        gains = self.log_chances - other.log_chances
        is_sure = gains.mean() > _SURE * gains.std() / math.sqrt(len(gains))
        return bool(is_sure and self.right.sum() > other.right.sum())


def tune(
    encoder: Name,
    examples: Sequence[Any],
    labels: np.ndarray,
    folder: Path,
    minutes: float = MINUTES,
    overwrite: bool = False,
) -> Outcome:
    """Writes an encoder's folder. The same call resumes, or reads the outcome of a finished one."""
    started = time.monotonic()
    if not 0 < minutes < math.inf:
        raise UserError(f"Tuning cannot take {minutes} minutes. Give a number above 0.")
    parts = split_name(encoder)
    if any(tuned.is_tuned(parse_name(part)[0]) for part in parts):
        raise UserError(f"{encoder} is tuned already. Give a frozen encoder, and all the examples.")
    with saving.locked(folder / tuned.FILE):
        earlier = check_folder(folder, overwrite)
        most = np.clip(_EXAMPLES_A_MINUTE * minutes, _EXAMPLES_ALWAYS, _MOST_EXAMPLES)
        rows = _some_of_each_class(labels, int(most))
        examples, labels = [examples[row] for row in rows], labels[rows]
        frozen = Labeller(encoder=encoder).learn(see(open_embedder(encoder), examples), labels)
        given = frozen.fingerprint, frozen.support.digests.tolist(), labels.tolist(), float(minutes)
        key = hashlib.sha256(repr(given).encode()).hexdigest()
        if earlier and earlier.key == key:
            return Outcome(**earlier.outcome)
        if earlier:
            raise UserError(
                f"{folder} was tuned on other examples or with other settings, and classifiers may "
                "depend on it. Give another folder, or add --overwrite to replace it."
            )
        progress = Progress(folder, key, 60 * minutes, started)
        search = _Search(frozen, examples, progress)
        outcome, effort, weights = search.best_effort()
        bundled = [bundles.bundle(part, folder) for part in parts]
        record, tensors, marks = tuned.Record(key, outcome._asdict(), bundled), {}, {}
        if effort:
            tensors = search.final(effort)
            copy = bundled[0].removesuffix(ending(parts[0])) + search.ending(effort)
            files = [digest(each).hex() for each in examples if isinstance(each, str | os.PathLike)]
            readouts = search.readouts(effort, weights)
            record = record._replace(copy=copy, readouts=readouts, files=files)
            marks = {k: getattr(frozen.support, k) for k in ("digests", "sketches", "origins")}
        tuned.write(folder, record, tensors, marks)
        progress.finish()
    return outcome


class _Search:
    """The trials of one support."""

    def __init__(self, frozen: Labeller, examples: Sequence[Any], progress: Progress) -> None:
        self.frozen, self.examples, self.progress = frozen, examples, progress
        self.labels, self.way = frozen.labels.astype(np.int32), len(frozen.classes)
        self.folds = _folds(self.labels, frozen.relatives)
        self.frozen_logits = np.log(frozen.held_out_probabilities() + 1e-30)
        # Of related examples one is scored, since the others would only repeat its evidence.
        independent = calibration.originals(self.labels, frozen.relatives)
        self.scored = independent & np.isfinite(self.frozen_logits[:, 0]) & (self.folds >= 0)
        self.model = parse_name(split_name(str(frozen.encoder))[0])
        self._copy: tuple[Effort, _Copy] | None = None

    def best_effort(self) -> tuple[Outcome, Effort | None, np.ndarray]:
        """The outcome and, if tuning helps, the best effort and the weights that go with it."""
        count = int(self.scored.sum())
        if not self.frozen.review or not count:
            return Outcome(0, None, None, False), None, np.ones(1)
        best = before = self._verdict()
        chosen, after, seconds = None, None, 0.0
        for place, effort in enumerate(EFFORTS):
            if place:
                seconds *= _cost(effort) / _cost(EFFORTS[place - 1])
            if best.right.all() or seconds * (1 + 1 / (FOLDS - 1)) > self.progress.left():
                break
            logits, seconds = self._cross_validated(effort)
            verdict = self._verdict(logits)
            accuracy = 100 * float(verdict.right.mean())
            logger.info("With %d epochs, %.1f%% are right when held out.", effort.epochs, accuracy)
            if chosen:
                is_better = verdict.log_chances.mean() > best.log_chances.mean()
            else:
                is_better, after = verdict.beats(before), accuracy
            if not is_better:
                break
            best, chosen, after = verdict, effort, accuracy
        outcome = Outcome(count, 100 * float(before.right.mean()), after, chosen is not None)
        return outcome, chosen, best.weights

    def final(self, effort: Effort) -> tuned.Tensors:
        """The tensors that this effort gives on every example."""
        everything = np.ones(len(self.labels), bool)
        with _bar("Tuning on every example", 1) as bar:
            return self._tuned(effort, everything, _FOR_STEPS * self.progress.left(), bar)

    def readouts(self, effort: Effort, weights: np.ndarray) -> tuple[Readout, ...]:
        """The frozen encoder's read-outs and then the copy's, each with its weight."""
        embedder, found = self.frozen.open()[1], []
        assert embedder is not None
        whole = Readout("the frozen encoder", 0, embedder.width, 1.0)
        for readout in embedder.readouts or [whole]:
            own = sum(each.weight for each in self.frozen.sources if each.start == readout.start)
            found.append(readout._replace(weight=float(weights[0] * own)))
        stop = embedder.width + self._copy_for(effort).embedder.width
        return (*found, Readout(tuned.TUNED, embedder.width, stop, float(weights[1])))

    def ending(self, effort: Effort) -> str:
        """What follows the model in the name of the network that is tuned."""
        embedder = self.frozen.open()[1]
        assert embedder is not None
        network = embedder.parts[0].network if embedder.parts else embedder.network
        assert network is not None
        size = min(network.patch * math.ceil(effort.size / network.patch), network.pixels.size)
        model, _, options = self.model
        if resnet12.is_named(model):
            return f"@{size}:{options}" if options else f"@{size}"
        return f"@{size}:layers"

    def _cross_validated(self, effort: Effort) -> tuple[np.ndarray, float]:
        """Each example's logits from a copy that was tuned without it, and the time they took."""
        logits, seconds = np.zeros((len(self.labels), self.way)), 0.0
        with _bar(f"Trying {effort.epochs} epochs", FOLDS) as bar:
            for fold in range(FOLDS):
                name, out = f"{effort.epochs} epochs, fold {fold}", self.folds == fold
                if name in self.progress.trials:
                    bar.update()
                else:
                    self._copy_for(effort)
                    # The last run has all of the examples, and so is longer than a fold's.
                    runs = FOLDS - fold + FOLDS / (FOLDS - 1)
                    started, allowed = time.monotonic(), _FOR_STEPS * self.progress.left() / runs
                    found = self._left_out(effort, self._tuned(effort, ~out, allowed, bar), out)
                    self.progress.keep(name, found.tolist(), time.monotonic() - started)
                found, took = self.progress.trials[name]
                logits[out], seconds = np.reshape(found, (-1, self.way)), seconds + took
        return logits, seconds

    def _tuned(self, effort: Effort, used: np.ndarray, seconds: float, bar: tqdm) -> tuned.Tensors:
        copy, labels = self._copy_for(effort), self.labels[used]
        steps = effort.epochs * max(len(labels), _FEWEST_EXAMPLES) // BATCH
        squares = [copy.squares[row] for row in np.flatnonzero(used)]
        head = Head.of(copy.features[used], labels, self.way)
        return copy.tuner.run(squares, labels, head, steps, max(seconds, 1e-3), bar.update)

    def _left_out(self, effort: Effort, tensors: tuned.Tensors, out: np.ndarray) -> np.ndarray:
        """The logits of `lda` on a tuned copy, for examples that neither has seen."""
        copy, logits = self._copy_for(effort), np.zeros((len(out), self.way))
        features = np.nan_to_num(tuned.changed(copy.embedder, tensors).encode(copy.pixels))
        task = arrays.numpy_task(features, self.labels, self.way, features[:0])
        trusted = np.ones(len(out), bool)
        _, held = calibration.fit_and_hold_out(METHODS["lda"], task, self.frozen.relatives, trusted)
        if len(rows := np.flatnonzero(out & self.scored)):
            logits[rows] = held.logits(rows)
        return logits[out]

    def _verdict(self, *more: np.ndarray) -> _Verdict:
        """Of the frozen classifier, and `more` logits beside it."""
        logits = np.stack([self.frozen_logits, *more])[:, self.scored]
        labels = self.labels[self.scored]
        weights = fit_weights(logits, labels, _FIXED_WEIGHTS) if more else np.ones(1)
        log_chances = log_softmax(np.tensordot(weights, logits, 1), axis=1)
        own = log_chances[np.arange(len(labels)), labels]
        return _Verdict(weights, own, log_chances.argmax(1) == labels)

    def _copy_for(self, effort: Effort) -> "_Copy":
        if self._copy is None or self._copy[0] != effort:
            embedder = load_pretrained(self.model[0] + self.ending(effort))
            self._copy = effort, _Copy(embedder, self.examples)
        return self._copy[1]


class _Copy:
    """The network that is tuned, and the examples as it takes them.

    Attributes:
      squares: the images, at twice its size and before its crop, for training to cut from.
      pixels: the images as it sees them in use.
      features: of those, before any tuning.
    """

    def __init__(self, embedder: Embedder, examples: Sequence[Any]) -> None:
        assert embedder.network is not None
        self.embedder, self.tuner = embedder, Tuner(embedder.network)
        own = embedder.network.pixels
        larger = dataclasses.replace(own, size=2 * own.size, resize=2 * own.size)
        self.squares, prepared = [], []
        for image in map(open_image, tqdm(examples, "Reading", unit="image", delay=2, leave=False)):
            self.squares.append(Image.fromarray(larger.prepare(image)))
            prepared.append(own.prepare(image))
        self.pixels = np.stack(prepared)
        self.features = tuned.changed(embedder, {}).encode(self.pixels)


def _cost(effort: Effort) -> float:
    return effort.size**2 * effort.epochs


def _bar(label: str, runs: int) -> tqdm:
    form = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"
    return tqdm(desc=label, total=runs + 1e-6, bar_format=form, leave=False)


def _some_of_each_class(labels: np.ndarray, most: int) -> np.ndarray:
    """The numbers of at most so many examples, taken from the classes in turn, or `FOLDS` of each.

    >>> _some_of_each_class(np.array([0] * 20 + [1] * 2), 7).tolist()[-2:]
    [20, 21]
    """
    turns, random = np.zeros(len(labels), int), np.random.default_rng(0)
    for label in np.unique(labels):
        turns[labels == label] = random.permutation((labels == label).sum())
    count = max(most, (turns < FOLDS).sum())
    if count < len(labels):
        logger.info("There is time for %d of the %d examples.", count, len(labels))
    return np.sort(np.argsort(turns, kind="stable")[:count])


def _folds(labels: np.ndarray, relatives: np.ndarray) -> np.ndarray:
    """Deals each class into the folds, with relatives together. A class's only group gets −1.

    >>> _folds(np.array([0, 0, 0, 1, 1, 2]), np.array([0, 0, 2, 3, 4, 5])).tolist()
    [0, 0, 1, 2, 0, -1]
    """
    firsts, groups = np.unique(relatives, return_inverse=True)
    owners = labels[firsts]
    folds = np.argsort(np.argsort(owners, kind="stable")) % FOLDS
    return np.where(np.bincount(owners)[owners] > 1, folds, -1)[groups]
