"""What every layout is read into."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from PIL import Image


@dataclass(frozen=True, eq=False)
class Split:
    """Labelled examples, ordered by class and then by name or stored position.

    Attributes:
      name: `train`, `val` or `test`.
      classes: the class names, in order.
      labels: each example's index into `classes`; never decreasing.
      paths: each example's name, for messages and output files.
      fingerprint: changes when the examples do, and not when the data is moved.
      read: decodes one example to an upright RGB image. None where examples are vectors.
      vectors: the examples themselves, where they are vectors (features, gene expression).
      groups: each class's group (an Omniglot character's alphabet), where classes have groups.
      digests: a digest of each example's stored bytes, equal for exact copies.
    """

    name: str
    classes: tuple[str, ...]
    labels: np.ndarray
    paths: tuple[str, ...]
    fingerprint: str
    read: Callable[[int], Image.Image] | None = None
    vectors: np.ndarray | None = None
    groups: np.ndarray | None = None
    digests: np.ndarray | None = None


@dataclass(frozen=True, eq=False)
class Dataset:
    """A data set's splits, which share no class. Data without splits has only `test`."""

    name: str
    layout: str
    splits: dict[str, Split]
