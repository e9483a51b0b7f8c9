"""The choices behind `lda`, `:layers` and `--unknown`, made on development tasks.

    python -m benchmarks.accuracy.practitioner_defaults --data=FOLDER [--tables=encoders,...]

The folder holds mini-imagenet/ and omniglot/. Tasks are 5-way unless a table says otherwise.
"""

import argparse
import dataclasses
import functools
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from unittest import mock

import numpy as np
from PIL import Image, ImageOps
from scipy.special import softmax
from sklearn.metrics import roc_auc_score

from benchmarks.accuracy import practitioner_tasks as tasks
from benchmarks.accuracy.practitioner_tasks import CLASSES, EXAMPLES, draw_episodes, print_table
from protodiff_jax import hub
from protodiff_jax.hub.embedder import side_by_side, unit_rows
from protodiff_jax.hub.features import embed_files
from protodiff_jax.hub.names import PLAIN_ENCODER
from protodiff_jax.methods import Method, discriminant, novelty, support_only
from protodiff_jax.models.names import METHODS

DINO = "facebook/dinov2-small"
RIVALS = (
    f"{DINO}@112",
    "google/vit-base-patch16-224",
    "timm/resnet50.a1_in1k",
    "microsoft/resnet-50",
    "timm/resnet18.a1_in1k",
)
# Encoding is slow, so encoders are compared on this many classes, and images of each.
FEW_CLASSES, FEW_EXAMPLES = 10, 8
LABELS = np.arange(CLASSES).repeat(EXAMPLES)
LDA = METHODS["lda"]

Images = dict[str, list[Image.Image]]


def accuracy(
    method: Method, features: np.ndarray, shots: list[int], labels: np.ndarray = LABELS
) -> np.ndarray:
    """The mean accuracy on each set. `features` holds one set after another."""
    queries = min(int(np.bincount(labels).min()) - max(shots), 10)
    episodes = draw_episodes(labels, shots, queries, 200)
    logits = (tasks.episode_logits(method, rows, episodes) for rows in by_set(features, labels))
    return np.array([tasks.accuracies(each, episodes).mean() for each in logits])


def by_set(features: np.ndarray, labels: np.ndarray = LABELS) -> np.ndarray:
    return np.asarray(features).reshape(-1, len(labels), features.shape[1])


def features_of(images: Images, name: str = PLAIN_ENCODER) -> np.ndarray:
    every = [image for each in images.values() for image in each]
    return embed_files(hub.load_pretrained(name), every)


def feature_row(name: str, features: np.ndarray, labels: np.ndarray) -> tuple[object, ...]:
    five, one = (accuracy(LDA, features, [shot] * 5, labels) for shot in (5, 1))
    return name, *five, five.mean(), one.mean()


def readouts(images: Images) -> None:
    """Which of DINOv2's tokens to keep."""
    names = ("class token", "patches at 6", "patches at 9", "patches at 12")
    parts = dict(zip(names, np.split(features_of(images), 4, axis=1), strict=True))

    def row(kept: tuple[str, ...]) -> tuple[object, ...]:
        return feature_row(", ".join(kept), side_by_side([parts[name] for name in kept]), LABELS)

    choices = [names[:1], names[3:], names[::3], names]
    print_table(("Tokens", *images, "Mean", "1-shot mean"), map(row, choices))


def encoders(images: Images) -> None:
    """Which model, at which size, and whether a mirror image helps."""
    kept = np.arange(len(LABELS)).reshape(CLASSES, EXAMPLES)[:FEW_CLASSES, :FEW_EXAMPLES].ravel()
    few = {name: [each[index] for index in kept] for name, each in images.items()}

    def candidates() -> Iterator[tuple[str, np.ndarray]]:
        for model, ending in product((DINO, *RIVALS), ("", ":layers")):
            yield model + ending, features_of(few, model + ending)
        mirrored = {name: [*map(ImageOps.mirror, each)] for name, each in few.items()}
        yield "the default, with mirror images", unit_rows(features_of(few) + features_of(mirrored))

    print_table(
        ("Encoder", *images, "Mean", "1-shot mean"),
        (feature_row(name, features, LABELS[kept]) for name, features in candidates()),
    )


def methods(images: Images) -> None:
    """Which method, and its constant."""
    features = features_of(images)
    shots = {"1-shot": [1] * 5, "5-shot": [5] * 5, "1, 2, 4, 8 and 10 shots": [1, 2, 4, 8, 10]}
    swept = {
        "lda": [(discriminant, name) for name in ("RIDGE", "VARIANCE_FLOOR", "DISTANCE_SHARE")],
        "logistic_regression": [(support_only, "INVERSE_PENALTY")],
    }

    def row(name: str, method: Method) -> tuple[object, ...]:
        return name, *(accuracy(method, features, each).mean() for each in shots.values())

    def rows() -> Iterator[tuple[object, ...]]:
        for method in support_only.METHODS:
            yield row(method.name, method)
            for (module, constant), factor in product(swept.get(method.name, ()), (0.1, 10)):
                factor = min(factor, 1.4) if constant == "DISTANCE_SHARE" else factor
                with mock.patch.object(module, constant, factor * getattr(module, constant)):
                    # A copy is compiled anew, and so reads the constant again.
                    yield row(f"{constant} × {factor}", dataclasses.replace(method))

    print_table(("Method", *shots), rows())


def unknown(images: Images) -> None:
    """Which score tells five further classes from the five known ones, by AUROC in %."""
    episodes = draw_episodes(LABELS, [5] * 5, 10, 50, strangers=5)
    auroc = functools.partial(roc_auc_score, episodes.query_labels >= 5)
    columns = []
    for features in by_set(features_of(images)):
        logits = tasks.episode_logits(LDA, features, episodes)
        pairs = list(zip(features[episodes.support], features[episodes.query], strict=True))
        scores = {
            "cosine to the nearest mean": [
                novelty.novelty(novelty.class_directions(support, episodes.support_labels), query)
                for support, query in pairs
            ],
            "cosine to the nearest example": [novelty.novelty(*pair) for pair in pairs],
            "largest logit": -logits.max(axis=2),
            "confidence": -softmax(logits, axis=2).max(axis=2),
        }
        columns.append([100 * np.mean([auroc(row) for row in each]) for each in scores.values()])
    rows = zip(scores, np.transpose(columns), strict=True)
    print_table(("Score", *images, "Mean"), ((name, *row, row.mean()) for name, row in rows))


TABLES = {each.__name__: each for each in (readouts, encoders, methods, unknown)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("data"))
    parser.add_argument("--tables", default=",".join(TABLES))
    arguments = parser.parse_args()
    images = tasks.development_images(arguments.data / "mini-imagenet", arguments.data / "omniglot")
    for name in arguments.tables.split(","):
        TABLES[name](images)


if __name__ == "__main__":
    main()
