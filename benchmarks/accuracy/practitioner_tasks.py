"""The development tasks on which `lda`'s constants and `:layers` were chosen.

None of them holds an image of EuroSAT or CropDisease, which are kept for reporting.
"""

import functools
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from PIL import Image

from protodiff_jax.data.folders import list_classes, list_images
from protodiff_jax.data.images import read_image
from protodiff_jax.episodes import make_task
from protodiff_jax.methods import Method

CLASSES, EXAMPLES = 16, 20


class Episodes(NamedTuple):
    """Rows of example numbers, and the labels that every row has."""

    support: np.ndarray
    support_labels: np.ndarray
    query: np.ndarray
    query_labels: np.ndarray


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
    return photograph.crop((left, top, left + side, top + side)).rotate(
        90 * int(random.integers(4))
    )


def draw_episodes(
    labels: np.ndarray, shots: list[int], queries: int, episodes: int, strangers: int = 0
) -> Episodes:
    """Class `c` has `shots[c]` support examples. Queries of `strangers` more classes come last."""
    random = np.random.default_rng(0)
    members = [np.flatnonzero(labels == label) for label in np.unique(labels)]
    counts = [*shots, *[0] * strangers]
    assert max(counts) + queries <= min(map(len, members))
    support, query = [], []
    for _ in range(episodes):
        classes = random.choice(len(members), len(counts), replace=False)
        rows = [random.permutation(members[label]) for label in classes]
        support.append(np.concatenate([row[:n] for row, n in zip(rows, counts, strict=True)]))
        query.append(np.concatenate([row[-queries:] for row in rows]))
    classes = np.arange(len(counts))
    return Episodes(
        np.stack(support), classes.repeat(counts), np.stack(query), classes.repeat(queries)
    )


def episode_logits(method: Method, features: np.ndarray, episodes: Episodes) -> np.ndarray:
    """A method's logits `[episode, query, way]`, before any calibration on the support."""
    way = int(episodes.support_labels.max()) + 1
    return np.asarray(_logits(method, way, features, episodes), float)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _logits(method: Method, way: int, features: jax.Array, episodes: Episodes) -> jax.Array:
    def one(rows: tuple[jax.Array, jax.Array]) -> jax.Array:
        task = make_task(features[rows[0]], episodes.support_labels, way)
        return method.score(method.fit(jax.random.key(0), task), features[rows[1]])

    return jax.lax.map(one, (episodes.support, episodes.query))


def accuracies(scores: np.ndarray, episodes: Episodes) -> np.ndarray:
    """Each episode's accuracy in %."""
    return 100 * (scores.argmax(axis=2) == episodes.query_labels).mean(axis=1)


def print_table(header: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    """Prints Markdown, a row as soon as it is ready."""
    header = list(header)
    print("\n| " + " | ".join(header) + " |\n" + "|---" * len(header) + "|")
    for row in rows:
        cells = (f"{cell:.1f}" if isinstance(cell, float) else str(cell) for cell in row)
        print("| " + " | ".join(cells) + " |", flush=True)
