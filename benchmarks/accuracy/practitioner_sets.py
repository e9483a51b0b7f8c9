"""The sets of photographs on which the labelling loop is tuned, and those that report on it.

Each is one task with all of its classes. Encoding is slow, so a class gives its first few images.
"""

import argparse
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from string import ascii_lowercase
from typing import NamedTuple

import numpy as np

from protodiff_jax.data.folders import list_images
from protodiff_jax.evaluation.statistics import mean_and_interval
from protodiff_jax.hub import load_pretrained
from protodiff_jax.hub.embedder import side_by_side
from protodiff_jax.hub.features import embed_files
from protodiff_jax.hub.names import split_name
from protodiff_jax.labelling.seen import LOOKS, Seen

# Folders whose own names say nothing, and what a user would call them.
_DOGS = {
    "n02089867": "Walker hound",
    "n02091831": "Saluki",
    "n02101006": "Gordon setter",
    "n02105505": "komondor",
    "n02108089": "boxer",
    "n02108551": "Tibetan mastiff",
    "n02108915": "French bulldog",
    "n02111277": "Newfoundland",
    "n02113712": "miniature poodle",
}
_LETTERS = {f"character{n:02}": f"letter {each}" for n, each in enumerate(ascii_lowercase, 1)}
_NAMES = _DOGS | _LETTERS
# The folders of each set, and how many images a class gives: its last, if that is negative. The
# innermost folders are the classes.
TUNING = {
    "clothing": (["clothing"], 24),
    "steel": (["steel"], 24),
    "hand signs": (["hand-signs"], 24),
    "miniImageNet": (["mini-imagenet/val"], 14),
    "dogs": ([f"mini-imagenet/train/{folder}" for folder in _DOGS], 16),
    "Greek letters": (["omniglot/images_background/Greek"], 12),
}
REPORTING = {
    "grocery": (["grocery/train", "grocery/test"], 11),
    "trash": (["trash"], 40),
    "EuroSAT": (["eurosat/2750"], 30),
    "CropDisease": (["crop-disease"], 24),
}
# Shapes, on which frozen encoders do badly. These are not the images that settings were chosen on.
SHAPES = {
    "hand signs": (["hand-signs"], -30),
    "Latin letters": (["omniglot/images_background/Latin"], 12),
}
_embedder = functools.cache(load_pretrained)


class Photos(NamedTuple):
    """Image files, and the names of their folders."""

    files: list[Path]
    labels: np.ndarray

    def features(self, encoder: str) -> np.ndarray:
        """A transformer's own output is the first quarter of its `:layers`, so one run serves."""
        parts = []
        for name in split_name(encoder):
            pooled = "/" in name and ":layers" not in name and ":readouts" not in name
            rows = embed_files(_embedder(name + ":layers" * pooled), self.files)
            parts.append(np.split(rows, 4, axis=1)[0] if pooled else rows)
        return side_by_side(parts)

    def seen(self, encoder: str) -> Seen:
        """The features, and the thumbnails by which `predict` would find related images."""
        return Seen.of(self.features(encoder), embed_files(LOOKS, self.files), self.files)

    def draws(self, shot: int, count: int) -> Iterator[np.ndarray]:
        """Masks of the support. All other images are the queries."""
        random = np.random.default_rng(shot)
        members = [np.flatnonzero(self.labels == name) for name in np.unique(self.labels)]
        for _ in range(count):
            rows = [random.choice(each, shot, replace=False) for each in members]
            yield np.isin(np.arange(len(self.labels)), rows)


Folders = dict[str, tuple[list[str], int]]
Opener = Callable[[Folders], dict[str, Photos]]


def open_sets(data: Path, sets: Folders) -> dict[str, Photos]:
    opened = {}
    for name, (folders, most) in sets.items():
        classes: dict[str, list[Path]] = {}
        for file in (file for folder in folders for file in sorted(list_images(data / folder))):
            classes.setdefault(file.parent.name, []).append(file)
        part = slice(most) if most > 0 else slice(most, None)
        files = [file for label in sorted(classes) for file in classes[label][part]]
        labels = [_NAMES.get(file.parent.name, file.parent.name) for file in files]
        opened[name] = Photos(files, np.array(labels))
    return opened


def parse_arguments(description: str | None, tables: str, draws: int) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=Path, default=Path("data"))
    parser.add_argument("--tables", default=tables)
    parser.add_argument("--draws", type=int, default=draws)
    parser.add_argument("--without", nargs="*", default=(), metavar="SET", help="sets to leave out")
    return parser.parse_args()


def opener(arguments: argparse.Namespace) -> Opener:
    """`open_sets`, for the data and the sets that the command line gives."""
    return lambda sets: open_sets(
        arguments.data, {name: each for name, each in sets.items() if name not in arguments.without}
    )


def interval(values: np.ndarray, sign: str = "", digits: int = 1) -> str:
    """The mean over draws, with its 95% interval."""
    mean, half = mean_and_interval(values)
    return f"{mean:{sign}.{digits}f} ± {half:.{digits}f}"
