"""Each model's own resizing, cropping and normalisation, read from its settings."""

import dataclasses
import math
from typing import Any

import numpy as np
from PIL import Image

_LONGEST_SHAPE = 15


@dataclasses.dataclass(frozen=True)
class Preprocessing:
    """How an image becomes a model's input.

    Attributes:
      size: the side of the square input.
      shortest: the shorter side is resized to this before the centre is cut out. None stretches
        the whole image to the square.
      resample: Pillow's number for the filter.
      mean: of each channel, on a scale of 0 to 1.
      std: likewise.
      rounds_crop: an odd margin is halved to the nearest even number (timm), and not downwards.
    """

    size: int
    shortest: int | None
    resample: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    rounds_crop: bool = False

    def __post_init__(self) -> None:
        sides = (self.size, self.size if self.shortest is None else self.shortest)
        if not all(isinstance(side, int) and side > 0 for side in sides):
            raise ValueError(f"the image sizes {sides} are not whole numbers above 0")
        if not (all(map(math.isfinite, (*self.mean, *self.std))) and all(self.std)):
            raise ValueError(f"the mean is {self.mean} and the standard deviation {self.std}")
        Image.Resampling(self.resample)

    def at(self, size: int) -> "Preprocessing":
        """The same framing at another size."""
        shortest = self.shortest and self.shortest * size // self.size
        return dataclasses.replace(self, size=size, shortest=shortest)

    def prepare(self, image: Image.Image) -> np.ndarray:
        """From an RGB image to uint8 pixels of shape `[size, size, 3]`."""
        if self.shortest is None:
            return np.asarray(image.resize((self.size, self.size), self.resample))
        shorter = min(image.size)
        if max(image.size) > _LONGEST_SHAPE * shorter:
            # Resizing a long strip whole could take gigabytes, and only its middle is used.
            width, height = (min(side, _LONGEST_SHAPE * shorter) for side in image.size)
            left, top = (image.width - width) // 2, (image.height - height) // 2
            image = image.crop((left, top, left + width, top + height))
        width, height = (self.shortest * side // shorter for side in image.size)
        halve = round if self.rounds_crop else math.floor
        left, top = (halve((side - self.size) / 2) for side in (width, height))
        resized = image.resize((width, height), self.resample)
        return np.asarray(resized.crop((left, top, left + self.size, top + self.size)))


def from_timm(settings: dict[str, Any]) -> Preprocessing:
    """From the `pretrained_cfg` of a timm model's config.json."""
    size = settings["input_size"][-1]
    return Preprocessing(
        size,
        int(size / settings["crop_pct"]),
        int(Image.Resampling[settings["interpolation"].upper()]),
        tuple(settings["mean"]),
        tuple(settings["std"]),
        rounds_crop=True,
    )


def from_transformers(settings: dict[str, Any]) -> Preprocessing:
    """From a preprocessor_config.json."""
    size, shortest = _side(settings["size"]), None
    if settings.get("do_center_crop"):
        size, shortest = _side(settings["crop_size"]), size
    elif settings.get("crop_pct") and size < 384:
        shortest = int(size / settings["crop_pct"])
    normalised = settings.get("do_normalize", True)
    return Preprocessing(
        size,
        shortest,
        settings.get("resample", int(Image.Resampling.BILINEAR)),
        tuple(settings["image_mean"]) if normalised else (0.0,) * 3,
        tuple(settings["image_std"]) if normalised else (1.0,) * 3,
    )


def _side(size: int | dict[str, int]) -> int:
    return (size.get("shortest_edge") or size["height"]) if isinstance(size, dict) else size
