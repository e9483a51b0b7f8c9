"""The images of a collection, while files come and go."""

import io
import os
import random
from pathlib import Path

from PIL import Image

from protodiff_jax.data.archives import real_path
from protodiff_jax.data.folders import walk_images
from protodiff_jax.data.labelled import read_images


class Images:
    """A folder's images, or those of an archive or a table. Each has a number for good.

    Attributes:
      files: by their numbers. They are shuffled, so that the first ones stand for them all. A file
        whose bytes change gets a new number.
      numbers: of the files that are there now. It is replaced, and never changed.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.files: list[str] = []
        self.numbers: dict[str, int] = {}
        self._stamps: dict[str, object] = {}
        self._listed = [] if path.is_dir() else [key_of(x, path) for x in read_images(path)]
        self.scan()

    def scan(self) -> bool:
        """Looks at the files again, and says whether any has changed."""
        stamps = {file: _stamp(file) for file in self._listed or walk_images(self.path)}
        if stamps == self._stamps:
            return False
        numbers = {x: self.numbers[x] for x in stamps if self._stamps.get(x) == stamps[x]}
        new = [file for file in stamps if file not in numbers]
        random.Random(0).shuffle(new)
        numbers |= {file: len(self.files) + place for place, file in enumerate(new)}
        self.files += new
        self.numbers, self._stamps = numbers, stamps
        return True


def key_of(file: str | Path, collection: Path) -> str:
    """The one path by which the app knows a file, which a table may reach through a link."""
    whole = Path(os.path.abspath(file))
    return str(whole if whole.is_relative_to(collection) else whole.parent.resolve() / whole.name)


def jpeg(image: Image.Image, side: int) -> bytes:
    """A picture that any browser shows, of this side at most, without the file's metadata."""
    image.thumbnail((side, side))
    image.info.clear()
    encoded = io.BytesIO()
    image.save(encoded, "JPEG", quality=80)
    return encoded.getvalue()


def _stamp(file: str) -> object:
    try:
        found = os.stat(real_path(file))
    except OSError:  # Reading it will say what is wrong.
        return ()
    return found.st_mtime_ns, found.st_size
