"""Classes' names as evidence, where the encoder has a text tower.

The tower gives a logit for each image and name. `evidence` weighs them with the examples'.
"""

import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from protodiff_jax.errors import UserError
from protodiff_jax.hub.embedder import TextEncoder, unit_rows

PROMPT = "a photo of {}."
# benchmarks/accuracy/practitioner_names.py shows these on the tuning sets.
WEIGHT_ALONE = 0.7
CENTRING = 0.8


class Naming(NamedTuple):
    """What the names say of an image.

    Attributes:
      start: the first of the features that lie in the texts' space.
      vectors: `[way, dim]`, one for each name.
      centre: most of each name's usual logit on the user's images. Some names suit every image.
      weight: of the centred logits, beside the examples' evidence.
    """

    start: int
    vectors: np.ndarray
    centre: np.ndarray
    weight: float

    def logits(self, features: np.ndarray) -> np.ndarray:
        """`[image, way]`, as the text tower gives them."""
        aligned = features[:, self.start : self.start + self.vectors.shape[1]]
        return unit_rows(aligned) @ self.vectors.T

    def prior(self, features: np.ndarray) -> np.ndarray:
        """`[image, way]` logits to add to those of a method."""
        return self.weight * (self.logits(features) - self.centre)

    def alone(self, features: np.ndarray) -> np.ndarray:
        """`[image, way]` probabilities from the names and nothing else."""
        return softmax(WEIGHT_ALONE * self.logits(features).astype(float), axis=1)


def captions(names: Iterable[str], prompt: str | None = None) -> list[str]:
    """Each name as plain words, in the place of the prompt's `{}`.

    >>> captions(["SeaLake", "Potato___Early_blight"], "a satellite photo of {}")
    ['a satellite photo of sea lake', 'a satellite photo of potato early blight']
    """
    prompt = PROMPT if prompt is None else prompt
    if "{}" not in prompt:
        raise UserError(f"The prompt {prompt!r} needs {{}} for a class's name, as in {PROMPT!r}.")
    spaced = (re.sub(r"(?<=[a-z])(?=[A-Z])|[-_./\\]", " ", name) for name in names)
    return [prompt.replace("{}", " ".join(name.lower().split())) for name in spaced]


def read_names(text: TextEncoder, names: Iterable[str], prompt: str | None = None) -> Naming:
    """The names, as yet with no weight."""
    vectors = text.encode(captions(names, prompt))
    return Naming(text.start, vectors, np.zeros(len(vectors), np.float32), 0.0)


def centred(naming: Naming, support: np.ndarray, labels: np.ndarray) -> Naming:
    """The names, with their logits centred on the support, in which each class counts alike."""
    usual = np.average(naming.logits(support), axis=0, weights=1 / np.bincount(labels)[labels])
    return naming._replace(centre=(CENTRING * usual).astype(np.float32))
