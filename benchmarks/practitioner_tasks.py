"""The development tasks on which the defaults of `predict` were chosen.

None of them holds an image of EuroSAT or CropDisease, which are kept for reporting.
"""

from pathlib import Path

import numpy as np
from PIL import Image

from protodiff_jax.data.folders import list_classes, list_images
from protodiff_jax.data.images import read_image

CLASSES, EXAMPLES = 16, 20


def development_images(mini_imagenet: Path, omniglot: Path) -> dict[str, list[Image.Image]]:
    """Four sets of `CLASSES` × `EXAMPLES` images, ordered by class.

    objects: miniImageNet's validation classes. characters: the first Omniglot background
    characters. scripts: a class is a background alphabet. surfaces: a class is one miniImageNet
    validation photograph, and its examples are small turned cuts from it.
    """
    random = np.random.default_rng(0)
    objects = list(list_classes(mini_imagenet / "val").values())[:CLASSES]
    alphabets = list_classes(omniglot / "images_background")
    characters = list_classes(omniglot / "images_background" / next(iter(alphabets)))
    files = {
        "objects": [paths[:EXAMPLES] for paths in objects],
        "characters": [list_images(paths[0].parent) for paths in characters.values()][:CLASSES],
        "scripts": [
            [paths[index] for index in random.choice(len(paths), EXAMPLES, replace=False)]
            for paths in list(alphabets.values())[:CLASSES]
        ],
    }
    images = {
        name: [read_image(path) for paths in classes for path in paths]
        for name, classes in files.items()
    }
    photographs = [read_image(paths[-1]) for paths in objects]
    images["surfaces"] = [_cut(whole, random) for whole in photographs for _ in range(EXAMPLES)]
    return images


def _cut(photograph: Image.Image, random: np.random.Generator, side: int = 28) -> Image.Image:
    left, top = (int(random.integers(extent - side + 1)) for extent in photograph.size)
    return photograph.crop((left, top, left + side, top + side)).rotate(90 * random.integers(4))


def draw_episodes(
    labels: np.ndarray, shots: list[int], episodes: int, strangers: int = 0, seed: int = 0
) -> tuple[np.ndarray, ...]:
    """Indices of each episode's support and of 10 queries a class, and the labels of both.

    Class `c` has `shots[c]` support examples. Queries of `strangers` further classes come last.
    """
    random = np.random.default_rng(seed)
    members = [np.flatnonzero(labels == label) for label in np.unique(labels)]
    counts = [*shots, *[0] * strangers]
    support, query = [], []
    for _ in range(episodes):
        classes = random.choice(len(members), len(counts), replace=False)
        rows = [random.permutation(members[label]) for label in classes]
        support.append(np.concatenate([row[:n] for row, n in zip(rows, counts, strict=True)]))
        query.append(np.concatenate([row[-10:] for row in rows]))
    classes = np.arange(len(counts))
    return np.stack(support), classes.repeat(counts), np.stack(query), classes.repeat(10)
