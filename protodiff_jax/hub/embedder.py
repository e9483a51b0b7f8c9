"""A frozen encoder together with its preprocessing."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from PIL import Image


@dataclass(frozen=True, eq=False)
class Embedder:
    """Turns images into features, whether its weights came from a model hub or a workdir.

    Attributes:
      name: shown in results.
      fingerprint: changes whenever the features would; the key of cached features.
      prepare: from an RGB image to uint8 pixels of one fixed shape.
      encode: from a batch of prepared images, of any length, to float32 features.
    """

    name: str
    fingerprint: str
    prepare: Callable[[Image.Image], np.ndarray]
    encode: Callable[[np.ndarray], np.ndarray]
