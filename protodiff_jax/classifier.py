"""Few-shot learning as a scikit-learn classifier."""

import logging
import warnings
from collections.abc import Iterable
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, clone
from sklearn.utils.multiclass import check_classification_targets, unique_labels
from sklearn.utils.validation import (
    check_consistent_length,
    check_is_fitted,
    column_or_1d,
    validate_data,
)

from protodiff_jax import older_formats
from protodiff_jax.buckets import as_path
from protodiff_jax.data.text import one_spelling
from protodiff_jax.errors import UserError
from protodiff_jax.files import claim
from protodiff_jax.hub import DEFAULT_ENCODER, Embedder
from protodiff_jax.hub.inputs import list_inputs, rereadable
from protodiff_jax.labelling import saving
from protodiff_jax.labelling.labeller import Labeller, Name, pool_rows
from protodiff_jax.labelling.seen import NOTHING, Seen, features_of, see
from protodiff_jax.methods.novelty import FALSE_ALARMS

logger = logging.getLogger(__name__)


class FewShotClassifier(ClassifierMixin, BaseEstimator):
    """Learns classes from a few examples each, and gives calibrated probabilities.

    `X` is a matrix of features. With `encoder` or `workdir` it is a sequence of images: paths, open
    files, bytes, PIL images, or arrays of height × width (× channel) that are uint8, or floats from
    0 to 1. Every class is taken to be equally likely, however many examples it has.

    >>> model = FewShotClassifier().fit([[0, 1], [0, 2], [5, 0]], ["up", "up", "right"])
    >>> model.predict([[4, 1]]).tolist()
    ['right']

    Args:
      method: one that needs no training, or one that the workdir trained. By default it is the
        workdir's headline method, else `weighed`.
      encoder: a pretrained encoder's name or folder, such as `facebook/dinov2-small:readouts`, or
        `best`.
      workdir: a finished training run.
      names: whether labels that are strings count as evidence, where the encoder reads text.
      prompt: the sentence that a name is put in, such as `a satellite photo of {}`.

    Attributes:
      classes_: the labels, in the order of `predict_proba`'s columns.
      method_: the name of the method that was fitted.
    """

    def __init__(
        self,
        method: str | None = None,
        *,
        encoder: Name | None = None,
        workdir: Name | None = None,
        names: bool = True,
        prompt: str | None = None,
    ) -> None:
        self.method = method
        self.encoder = encoder
        self.workdir = workdir
        self.names = names
        self.prompt = prompt

    def fit(self, X: Any, y: Any, unlabelled: Any = None, classes: Iterable[str] = ()) -> Self:
        """Learns from `X` and its labels `y`, and from further examples in the same form as `X`.

        To let the queries inform each other, pass them as `unlabelled`. `classes` adds classes
        that are known by name alone; `X` and `y` may then be empty.
        """
        has_pool = unlabelled is not None and len(unlabelled) > 0
        named = np.array([*classes], str)
        _, embedder = Labeller(**self.get_params()).open(has_pool)
        if len(named) and (X is None or not len(X)):
            support, labels = NOTHING, named[:0]
            self.__dict__.pop("n_features_in_", None)
        else:
            support, labels = self._labelled(embedder, X, y, named, reset=True)
        pool = None
        if has_pool and embedder:
            listed = list_inputs(unlabelled)
            pool = self._features(
                embedder, [listed[row] for row in pool_rows(len(listed), embedder.width)]
            )
        elif has_pool:
            pool = self._features(None, unlabelled)[pool_rows(len(unlabelled))]
        columns = self.feature_names_in_.tolist() if hasattr(self, "feature_names_in_") else None
        empty = Labeller(**self.get_params(), feature_names=columns)
        return self._adopt(_announced(empty.learn(support, labels, named, pool)))

    def tune(
        self, X: Any, y: Any, folder: Name, *, minutes: float = 10, overwrite: bool = False
    ) -> "FewShotClassifier":
        """A new classifier, fitted to these images on an encoder that is tuned on them too.

        It writes that encoder to `folder`, as `protodiff tune` does. The new classifier's
        `tuning_` is a dictionary: the held-out accuracy `before` and `after`, the number of
        held-out `examples`, and whether the encoder was `tuned`.
        """
        from protodiff_jax.labelling.tuning import tune  # It imports all of training.

        if self.workdir is not None:
            raise UserError("A workdir's encoder cannot be tuned. Give a pretrained encoder.")
        images, encoder = rereadable(X), self.encoder or DEFAULT_ENCODER
        check_consistent_length(images, y)
        outcome = tune(encoder, images, column_or_1d(y), as_path(folder), minutes, overwrite)
        logger.info("%s", " ".join(outcome.sentences()))
        fitted = clone(self).set_params(encoder=folder).fit(images, y)
        fitted.tuning_ = outcome._asdict()
        return fitted

    def add_examples(self, X: Any, y: Any) -> Self:
        """Learns from further examples, of known classes or new ones. The old ones are not needed.

        An image that it has already, with the very same pixels, takes the new label.
        """
        _, embedder = self._fitted().open()
        support, labels = self._labelled(embedder, X, y, self.classes_, reset=False)
        unique_labels(self.classes_[:1], labels[:1])  # It refuses numbers beside strings.
        return self._adopt(_announced(self._labeller.learn(support, labels)))

    def predict(self, X: Any) -> np.ndarray:
        """The most probable class of each example."""
        best = self.predict_proba(X).argmax(axis=1)
        return self.classes_[best]

    def predict_proba(self, X: Any) -> np.ndarray:
        """Each example's probability of each class in `classes_`."""
        _, embedder = self._fitted().open()
        return self._labeller.probabilities(self._features(embedder, X))

    def novelty(self, X: Any) -> np.ndarray:
        """How unlike every class each example is: 1 − its cosine to the nearest class's mean."""
        _, embedder = self._fitted().open()
        return self._labeller.novelty(self._features(embedder, X))

    def is_unknown(self, X: Any, false_alarms: float = FALSE_ALARMS) -> np.ndarray:
        """Whether each example is more novel than all but that share of the known classes' own."""
        return self.novelty(X) > self._labeller.novelty_limit(false_alarms)

    def held_out_proba(self) -> np.ndarray:
        """Each training example's probabilities, from a fit that left it and its relatives out.

        A low one for its own class suggests a wrong label. A class's only example gets NaN. With
        unlabelled examples, a few examples of each class are left out at a time.
        """
        return self._fitted().held_out_probabilities()

    def save(self, path: Name, *, overwrite: bool = False) -> None:
        """Writes the examples' features and what was learnt from them as one safetensors file.

        It replaces a saved classifier, and any other file only with `overwrite`.
        """
        labeller, file = self._fitted(), saving.file_of(path)
        if not overwrite:
            saving.check_replaceable(file)
        saving.save(labeller, file)

    def export(self, folder: Name, *, overwrite: bool = False) -> None:
        """Writes a folder that holds the encoder too, so that `load` needs no network.

        A name that ends in `.onnx` gets one file instead, which needs only ONNX Runtime.
        """
        if as_path(folder).suffix.lower() == ".onnx":
            from protodiff_jax.onnx_export import writing

            claim(folder, overwrite)
            writing.write(self._fitted(), as_path(folder))
            return
        labeller, file = self._fitted(), as_path(folder) / saving.IN_FOLDER
        if not overwrite:
            saving.check_replaceable(file)
        saving.export(labeller, file)

    @classmethod
    def load(cls, path: Name, *, encoder: Name | None = None, workdir: Name | None = None) -> Self:
        """Reads what `save` or `export` wrote, and runs no code from it.

        Give `encoder` or `workdir` if its folder has moved.
        """
        labeller = saving.load(path, encoder, workdir)
        choices = {key: getattr(labeller, key) for key in cls().get_params()}
        return cls(**choices)._adopt(labeller)

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds what a saved file does, so that it names no class of ours but this."""
        state = dict(super().__getstate__())
        if "_labeller" in state:
            state["_saved"] = saving.to_bytes(state.pop("_labeller"))
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = older_formats.pickled_classifier(state)
        saved = state.pop("_saved", None)
        super().__setstate__(state)
        if saved:
            self._adopt(saving.from_bytes(saved, "The pickle"))

    def _adopt(self, labeller: Labeller) -> Self:
        self._labeller = labeller
        self.classes_, self.method_ = labeller.classes, labeller.fitted_method
        if len(labeller.labels):
            self.n_features_in_ = labeller.support.features.shape[1]
        if labeller.feature_names is not None:
            self.feature_names_in_ = np.array(labeller.feature_names, object)
        return self

    def _fitted(self) -> Labeller:
        check_is_fitted(self, "method_")
        return self._labeller

    def _labelled(
        self, embedder: Embedder | None, X: Any, y: Any, known: np.ndarray, reset: bool
    ) -> tuple[Seen, np.ndarray]:
        seen = see(embedder, X) if embedder else None
        X = seen.features if seen else features_of(None, X)
        features, labels = validate_data(self, X, y, dtype=np.float32, reset=reset)
        with warnings.catch_warnings():  # One example a class is what this classifier is for.
            warnings.filterwarnings("ignore", "The number of unique classes")
            check_classification_targets(labels)
        if isinstance(labels[0], str):
            spelling = one_spelling(labels.tolist(), map(str, known))
            spelt = [spelling[label] for label in labels]
            labels = np.array(spelt, object if labels.dtype == object else str)
        return seen or Seen.of(features.copy()), labels

    def _features(self, embedder: Embedder | None, X: Any) -> np.ndarray:
        return validate_data(self, features_of(embedder, X), dtype=np.float32, reset=False)


def _announced(labeller: Labeller) -> Labeller:
    for notice in labeller.warnings():
        logger.warning("%s", notice)
    return labeller
