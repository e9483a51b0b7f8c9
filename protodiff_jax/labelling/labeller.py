"""One user's classifier, from examples to probabilities: inputs → embedder → method."""

import functools
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import softmax

from protodiff_jax import plugins
from protodiff_jax.buckets import absolute, as_path, modified
from protodiff_jax.episodes import Task
from protodiff_jax.errors import UserError, counted
from protodiff_jax.hub import Embedder, load_pretrained
from protodiff_jax.hub.names import absolute_name, parse_name, split_name
from protodiff_jax.labelling import evidence, related
from protodiff_jax.labelling.class_names import WEIGHT_ALONE, Naming, centred, read_names
from protodiff_jax.labelling.seen import CHOSEN, NOTHING, Seen
from protodiff_jax.methods import Method, arrays, calibration, novelty
from protodiff_jax.models.names import for_labelling

Name = str | os.PathLike[str]

MOST_NAMED = 20
FEWEST_TYPICAL = 10
# A pool has so many examples at most, and so many numbers.
MOST_UNLABELLED, _MOST_IN_POOL = 20_000, 20_000 * 1536
# `mixing` needs about 200 bytes for each pair of an example and a class.
MOST_PAIRS = 12_000_000

logger = logging.getLogger(__name__)


def _nothing() -> np.ndarray:
    return np.zeros(0, int)


@dataclass(frozen=True, eq=False)
class Labeller:
    """What `FewShotClassifier` and the commands both use. It starts empty, and `learn`s.

    It holds only settings and arrays: the method and the encoder are looked up at each use. The
    first five attributes are the user's choices, which `FewShotClassifier` describes.

    Attributes:
      classes: every label, in order. One that has no example is known by its name alone.
      support: the labelled examples.
      labels: their indices into `classes`.
      copies: for each of them, the number of the first that it is a copy of.
      relatives: the same for relatives, which `related` defines.
      unlabelled: the features of further examples.
      feature_names: of the features' columns, if they came from a table that has some.
      fitted_method: the name of the method that was fitted.
      fingerprint: of the embedder, if there is one.
      naming: if the classes' names are used.
      sources: of evidence, fitted and weighed, if two classes or more have examples.
      review: how the support fares when held out, if that says anything.
      held_out_labels: each example's likeliest class when it is held out, or −1 if it cannot be.
      held_out_confidence: the probability of that class.
      notices: sentences on the fit that the user should read.
    """

    method: str | None = None
    encoder: Name | None = None
    workdir: Name | None = None
    names: bool = True
    prompt: str | None = None

    classes: np.ndarray = field(default_factory=_nothing)
    support: Seen = NOTHING
    labels: np.ndarray = field(default_factory=_nothing)
    copies: np.ndarray = field(default_factory=_nothing)
    relatives: np.ndarray = field(default_factory=_nothing)
    unlabelled: np.ndarray = field(default_factory=_nothing)
    feature_names: list[str] | None = None

    fitted_method: str | None = None
    fingerprint: str | None = None
    naming: Naming | None = None
    sources: Sequence[evidence.Source] = ()
    review: evidence.Review | None = None
    held_out_labels: np.ndarray = field(default_factory=_nothing)
    held_out_confidence: np.ndarray = field(default_factory=_nothing)
    notices: Sequence[str] = ()

    @property
    def shown(self) -> np.ndarray:
        """The indices of the classes that have examples. The method knows only these."""
        return np.unique(self.labels)

    def open(self, with_pool: bool = False) -> tuple[Method, Embedder | None]:
        """Its method and its embedder; `with_pool`, those it will have with unlabelled examples."""
        name = self.method if with_pool else self.fitted_method or self.method
        trained = trained_methods(self.encoder, self.workdir)
        method = for_labelling(name, trained, with_pool or len(self.unlabelled) > 0)
        embedder = open_embedder(self.encoder, self.workdir, method)
        fingerprint = embedder.fingerprint if embedder else None
        if len(self.classes) and fingerprint != self.fingerprint:
            raise UserError(
                f"{self.encoder or self.workdir} is not the encoder that this classifier was "
                "fitted with. Point to that one, or fit again."
            )
        return method, embedder

    def learn(
        self,
        support: Seen = NOTHING,
        labels: Any = (),
        classes: Any = (),
        unlabelled: np.ndarray | None = None,
        forget: np.ndarray | bool = False,
    ) -> "Labeller":
        """A labeller that has these examples too, and these `classes`, which need no example.

        An image that it has already takes the new label, unless that is only a guess. `unlabelled`
        replaces an earlier pool. `forget` marks those of its examples that it should do without.
        """
        pool = self.unlabelled if unlabelled is None else unlabelled
        method, embedder = replace(self, fitted_method=None, unlabelled=pool).open()
        certain = self.support.rows(~self.support.guessed)
        taken = ~(support.guessed & related.have_same(support, certain))
        kept = ~(related.have_same(self.support, support.rows(taken)) | forget)
        support = self.support.rows(kept).then(support.rows(taken))
        given = _joined(self.classes[self.labels[kept]], np.asarray(labels)[taken])
        every = np.unique(_joined(given, np.delete(self.classes, self.shown), classes))
        if len(every) < 2:
            raise UserError("The labels hold one class only. Give examples of two or more.")
        if len(pool) and len(set(given)) < 2:
            raise UserError(
                "Unlabelled images help only beside examples. Give some, or leave them out."
            )
        indices = np.searchsorted(every, given.astype(every.dtype))
        copies = related.find_copies(support, self.copies[kept])
        learnt = replace(
            self,
            classes=every,
            support=support,
            labels=indices,
            copies=copies,
            relatives=related.find_relatives(support, indices, copies, self.relatives[kept]),
            unlabelled=pool if len(pool) else support.features[:0],
            fitted_method=method.name,
            fingerprint=embedder.fingerprint if embedder else None,
        )
        return replace(learnt, naming=learnt._read_names(embedder)).refitted()

    def relearn(self, support: Seen, labels: Any) -> "Labeller":
        """A labeller of just these images. It is quick if this one has most of them already."""

        def keys(seen: Seen, names: Any) -> list[tuple[Any, ...]]:
            return [
                *zip(seen.digests.tolist(), seen.roles.tolist(), seen.names, names, strict=True)
            ]

        old, new = keys(self.support, self.classes[self.labels].tolist()), keys(support, labels)
        both = {key for key in set(old) & set(new) if key[0]}
        # A new example displaces old ones that have its pixels, so those are given again with it.
        again = {key[0] for key in new if key not in both}
        both = {key for key in both if key[0] not in again}
        forget, add = (np.array([key not in both for key in each], bool) for each in (old, new))
        return self.learn(support.rows(add), np.asarray(labels)[add], forget=forget)

    def refitted(self) -> "Labeller":
        """The same examples and names, with the sources of evidence fitted to them and weighed."""
        if len(self.shown) < 2:
            none, zeros = np.full(len(self.labels), -1), np.zeros(len(self.labels))
            return replace(
                self, sources=(), review=None, held_out_labels=none, held_out_confidence=zeros
            )
        weighing, task = self._weigh()
        review, likeliest, confidence = evidence.review(weighing, task)
        method, notices = self.open()[0], self._past_limits(task, weighing)
        for source in weighing.sources:
            notices += evidence.method_of(source, method).notices(source.fitted)
        return replace(
            self,
            sources=weighing.sources,
            naming=self.naming and self.naming._replace(weight=weighing.names_weight),
            review=review,
            held_out_labels=np.where(likeliest < 0, -1, self.shown[likeliest]),
            held_out_confidence=confidence,
            notices=notices,
        )

    def probabilities(self, features: np.ndarray) -> np.ndarray:
        """`[query, class]`. The names decide how much goes to the classes that have no example."""
        shown = self.shown
        logits = evidence.logits(self.sources, self.open()[0], features)
        if self.sources and self.naming:
            logits = logits + self.naming.prior(features)[:, shown]
        among_shown = softmax(logits, axis=1)
        if len(shown) == len(self.classes):
            return among_shown
        assert self.naming is not None
        chances = self.naming.alone(features)
        chances[:, shown] = chances[:, shown].sum(1, keepdims=True) * among_shown
        return chances

    def pure_probabilities(self) -> Callable[[Any], Any]:
        """`probabilities` as a pure JAX function, which holds the fitted arrays as constants."""
        method, naming, shown = self.open()[0], self.naming, self.shown
        placing = np.eye(len(self.classes), dtype=np.float32)[shown]

        def probabilities(features: Any) -> Any:
            logits = jnp.zeros((len(features), len(shown)))
            for source in self.sources:
                fitted, score = (
                    jax.tree.map(jnp.asarray, source.fitted),
                    evidence.method_of(source, method).score,
                )
                logits += source.weight * score(fitted, features[:, source.start : source.stop])
            if self.sources and naming:
                logits += naming.prior(features) @ placing.T
            if len(shown) == len(self.classes):
                return jax.nn.softmax(logits)
            assert naming is not None
            chances = jax.nn.softmax(WEIGHT_ALONE * naming.logits(features))
            if not len(shown):
                return chances
            among_shown = (chances @ placing.T).sum(1, keepdims=True) * jax.nn.softmax(logits)
            return chances * (1 - placing.sum(0)) + among_shown @ placing

        return probabilities

    def held_out_probabilities(self) -> np.ndarray:
        """`[support, class]`, from fits that left each example out; NaN where none can."""
        chances = np.full((len(self.labels), len(self.classes)), np.nan)
        if self.sources:
            weighing, _ = self._weigh()
            rows = np.flatnonzero(weighing.able)
            chances[rows] = 0
            chances[np.ix_(rows, self.shown)] = np.exp(weighing.log_chances(rows))
        return chances

    def tuned_on(self, examples: Seen) -> np.ndarray:
        """Marks the examples whose labels the encoder itself has learnt, and their copies."""
        embedder, found = self.open()[1], np.zeros(len(examples.features), bool)
        for marks in embedder.tuned_on if embedder else ():
            learnt = Seen.of(np.zeros((len(marks["digests"]), 0), np.float32))._replace(**marks)
            found |= related.have_copies(examples, learnt)
            found |= (examples.origins != 0) & np.isin(examples.origins, learnt.origins)
        return found

    def novelty(self, features: np.ndarray) -> np.ndarray:
        """1 − each example's cosine to the nearest class's mean."""
        return novelty.novelty(novelty.class_directions(*self._of_every_class()), features)

    def novelty_limit(self, false_alarms: float) -> float:
        """The novelty that this share of the known classes' examples should pass."""
        roles, rows = self.support.roles, self._independent
        typical = self._unseen & (roles != CHOSEN)
        if typical.sum() < min(len(roles), FEWEST_TYPICAL):
            raise UserError(
                "To tell unknown images, some examples must be like those to come. Chosen ones, "
                f"guesses and those that the encoder was tuned on are not. Add {FEWEST_TYPICAL} or "
                "more that are drawn at random, as choose --checks does."
            )
        return novelty.threshold(*self._of_every_class(), false_alarms, typical[rows])

    def warnings(self) -> list[str]:
        """Sentences on the fit, and on the examples that are not independent."""
        name, labels, found = self.support.name, self.classes[self.labels], list(self.notices)
        repeats = np.flatnonzero(~self._counted)
        if len(repeats):
            found.append(
                f"The support has {counted(len(repeats), 'duplicate', ',')}: {name(repeats[0])} is "
                f"a copy of {name(self.copies[repeats[0]])}. Copies count once, and are held out "
                "together."
            )
        akin = np.flatnonzero(self._counted & ~self._independent)
        if len(akin):
            found.append(
                f"The support has {counted(len(akin), 'near duplicate', ',')}: {name(akin[0])} is "
                f"related to {name(self.relatives[akin[0]])}, as a crop, a mirror image or another "
                "frame of a burst would be. Related examples are held out together."
            )
        clashes = np.flatnonzero(self._counted & (labels != labels[self.copies]))
        for row, first in zip(clashes[:MOST_NAMED], self.copies[clashes], strict=False):
            found.append(
                f"Two classes have what looks like one image: {name(first)} is {labels[first]}, "
                f"and {name(row)} is {labels[row]}. Both are kept: remove one if it is wrong."
            )
        if len(clashes) > MOST_NAMED:
            found.append(f"{len(clashes) - MOST_NAMED:,} more images look alike in two classes.")
        return found

    def _read_names(self, embedder: Embedder | None) -> Naming | None:
        are_text = all(isinstance(name, str) for name in self.classes)
        if embedder and embedder.text and self.names and are_text:
            naming = read_names(embedder.text, self.classes, self.prompt)
            if len(self.shown) < 2:
                return naming
            rows = self._independent
            return centred(naming, self.support.features[rows], self.labels[rows])
        needs = (
            "needs names that are text, and an encoder that reads them. "
            "Give the encoder `best`, and leave names on."
        )
        bare = np.delete(self.classes, self.shown)
        if len(bare):
            raise UserError(f"The class {str(bare[0])!r} has no example, so it {needs}")
        if self.names and self.prompt is not None:
            raise UserError(f"A prompt {needs}")
        return None

    @property
    def _counted(self) -> np.ndarray:
        return calibration.originals(self.labels, self.copies)

    @property
    def _independent(self) -> np.ndarray:
        return calibration.originals(self.labels, self.relatives)

    def _of_every_class(self) -> tuple[np.ndarray, np.ndarray]:
        if len(self.shown) < len(self.classes):
            raise UserError("To tell unknown images, every class needs an example. Give some.")
        return self.support.features[self._independent], self.labels[self._independent]

    @property
    def _unseen(self) -> np.ndarray:
        tuned = self.relatives[self.tuned_on(self.support)]
        return ~self.support.guessed & ~np.isin(self.relatives, tuned)

    def _weigh(self) -> tuple[evidence.Weighing, Task]:
        (method, embedder), shown = self.open(), self.shown
        features, pool = self.support.features, self.unlabelled
        if method.in_numpy:
            pool = pool[evenly(len(pool), max(MOST_PAIRS // len(shown) - len(features), 0))]
        labels = np.searchsorted(shown, self.labels).astype(np.int32)
        task: Any = arrays.numpy_task(features, labels, len(shown), pool)
        task = task._replace(support_mask=self._counted)
        # A classifier agrees with guesses like its own, so held-out examples do without them.
        trusted, unseen = ~self.support.guessed, self._unseen
        if not np.bincount(labels, trusted).all():
            trusted, unseen = np.ones_like(trusted), np.zeros_like(unseen)
        naming = self.naming and self.naming._replace(weight=1.0)
        names = (lambda rows: naming.prior(rows)[:, shown]) if naming else None
        support = evidence.Support(task, self.relatives, trusted, unseen)
        return evidence.weigh(method, embedder.readouts if embedder else (), support, names), task

    def _past_limits(self, task: Task, weighing: evidence.Weighing) -> list[str]:
        notices, used = [], len(task.unlabelled)
        if used < len(self.unlabelled):
            outcome = "that many were taken at even steps" if used else "none was used"
            notices.append(
                f"With {task.way:,} classes there is room for {used:,} of the "
                f"{len(self.unlabelled):,} unlabelled examples, so {outcome}."
            )
        if weighing.cut_short:
            notices.append(
                f"The task is large, so only {weighing.able.sum():,} labelled examples were held "
                "out, to estimate the accuracy and to look for wrong labels."
            )
        return notices


def evenly(count: int, most: int) -> np.ndarray:
    """Which of `count` rows to use: all, or `most` at even steps.

    >>> evenly(10, 5).tolist(), evenly(2, 5).tolist()
    ([0, 2, 4, 6, 8], [0, 1])
    """
    used = min(count, most)
    return np.arange(used) * count // max(used, 1)


def pool_rows(count: int, width: int = 0) -> np.ndarray:
    """Which of `count` unlabelled examples, of `width` features, are worth encoding."""
    most = min(MOST_UNLABELLED, _MOST_IN_POOL // max(width, 1))
    if count > most:
        logger.warning("Using %d of the %d unlabelled examples.", most, count)
    return evenly(count, most)


def _joined(*labels: Any) -> np.ndarray:
    """An empty part has no say in the type."""
    parts = [np.asarray(part) for part in labels if len(part)]
    return np.concatenate(parts) if parts else _nothing()


def trained_methods(encoder: Name | None, workdir: Name | None) -> Mapping[str, Method]:
    """A workdir's methods by name; none if there is no workdir."""
    return {} if workdir is None else _open_workdir(encoder, workdir).methods


def open_embedder(
    encoder: Name | None, workdir: Name | None = None, method: Method | None = None
) -> Embedder | None:
    """A pretrained encoder, or the one on which a workdir runs `method` or its headline method.

    It stays loaded between calls, until its files or the plug-ins change.
    """
    if workdir is not None:
        model = _open_workdir(encoder, workdir)
        return _trained_embedder(model, model.owner(method) if method else model.default)
    if encoder is None:
        return None
    places = [Path(parse_name(part)[0]) for part in split_name(encoder)]
    stamps = tuple(_stamp(place, "*.json", "*.safetensors") for place in places)
    return _pretrained(absolute_name(encoder), stamps)


def _open_workdir(encoder: Name | None, workdir: Name) -> Any:
    if encoder is not None:
        raise UserError("Give an encoder or a workdir, not both: a workdir has its own encoder.")
    code = tuple((name, plugin.digest) for name, plugin in plugins.REGISTERED.items())
    return _trained(absolute(workdir), _stamp(as_path(workdir), "config.json", "weights/*"), code)


def _stamp(place: Path, *patterns: str) -> tuple[object, ...]:
    """When a file, or those of a folder that match, were last written."""
    files = [place, *sorted(file for pattern in patterns for file in place.glob(pattern))]
    return tuple((file.name, modified(file)) for file in files if file.is_file())


@functools.lru_cache(maxsize=2)
def _pretrained(name: str, stamps: object) -> Embedder:
    return load_pretrained(name)


@functools.lru_cache(maxsize=2)
def _trained(workdir: str, stamp: object, code: object) -> Any:
    from protodiff_jax.models.trained import load_model  # Most users never need to import it.

    return load_model(workdir)


@functools.lru_cache(maxsize=4)
def _trained_embedder(model: Any, method: str) -> Embedder:
    return model.embedder(method)
