"""How an image is resized and cropped for a network."""

import math
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageOps

from protodiff_jax.errors import UserError

LONGEST_SHAPE = 15
# The level of every channel around an image that is shown whole.
PADDING = 128


@dataclass(frozen=True)
class Pixels:
    """How an image becomes a square array of bytes.

    Attributes:
      size: the side of the square.
      resize: the image's shorter side is made this long, and then its centre is cut out. With 0,
        its central square is resized straight to `size`.
      stretch: both sides are made `resize` long, whatever the image's shape.
      resample: Pillow's number for the filter.
      rounds_margin: an odd margin is halved to the nearest even number, as by torchvision, and not
        downwards, as by transformers.
      channels: 3 for RGB, or 1 for grey.
      invert: light becomes dark.
      whole: nothing is cut off. The longer side is made `size` long, and the image is centred on
        `PADDING`, with the odd pixel of a margin after it.
    """

    size: int
    resize: int = 0
    stretch: bool = False
    resample: int = Image.Resampling.BICUBIC
    rounds_margin: bool = True
    channels: int = 3
    invert: bool = False
    whole: bool = False

    def __post_init__(self) -> None:
        sides = (self.size, self.resize or self.size)
        if not all(isinstance(side, int) and side > 0 for side in sides):
            raise UserError(f"The image sizes {sides} are not whole numbers above 0.")
        if self.channels not in (1, 3):
            raise UserError(f"Images need 1 or 3 channels, not {self.channels}.")
        Image.Resampling(self.resample)

    @classmethod
    def stored(
        cls, size: int, channels: int, invert: bool, resize: int, stretch: bool = False
    ) -> "Pixels":
        """What these keys of `config.data` describe. With `resize`, the filter is torchvision's."""
        resample = Image.Resampling.BILINEAR if resize else Image.Resampling.BICUBIC
        if stretch:
            resize = resize or size
        return cls(size, resize, stretch, resample, channels=channels, invert=invert)

    @property
    def shape(self) -> tuple[int, int, int]:
        """The shape of one prepared image."""
        return self.size, self.size, self.channels

    def prepare(self, image: Image.Image) -> np.ndarray:
        """From an RGB image to uint8 pixels."""
        if self.channels == 1:
            image = image.convert("L")
        values = np.asarray(self._square(image)).reshape(self.shape)
        return 255 - values if self.invert else values

    def _square(self, image: Image.Image) -> Image.Image:
        if self.whole:
            return self._padded(image)
        if not self.resize:
            return ImageOps.fit(image, (self.size, self.size), self.resample)
        width = height = self.resize
        if not self.stretch:
            image = _middle_of_strip(image)
            width, height = (self.resize * side // min(image.size) for side in image.size)
        halve = round if self.rounds_margin else math.floor
        left, top = (halve((side - self.size) / 2) for side in (width, height))
        resized = image.resize((width, height), self.resample)
        return resized.crop((left, top, left + self.size, top + self.size))

    def _padded(self, image: Image.Image) -> Image.Image:
        width, height = (max(self.size * side // max(image.size), 1) for side in image.size)
        square = Image.new(image.mode, (self.size, self.size), (PADDING,) * self.channels)
        corner = (self.size - width) // 2, (self.size - height) // 2
        square.paste(image.resize((width, height), self.resample), corner)
        return square


def _middle_of_strip(image: Image.Image) -> Image.Image:
    """Resizing a long strip whole could take gigabytes, and only its middle is used."""
    longest = LONGEST_SHAPE * min(image.size)
    if max(image.size) <= longest:
        return image
    width, height = min(image.width, longest), min(image.height, longest)
    left, top = (image.width - width) // 2, (image.height - height) // 2
    return image.crop((left, top, left + width, top + height))
