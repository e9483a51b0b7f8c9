"""Whether related images are held out together, and whether unrelated ones are taken for related.

    python -m benchmarks.accuracy.practitioner_related --data=FOLDER [--sets=tuning|reporting]

First, 18 images of a set get random labels of three classes, so that a third is the true accuracy.
Each is then given three times over. Second, 12 images of each of six classes keep their own labels.
"""

import argparse
import io
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

from benchmarks.accuracy.practitioner_tasks import print_table
from protodiff_jax.data.folders import list_classes
from protodiff_jax.data.images import read_image
from protodiff_jax.hub import DEFAULT_ENCODER, Embedder, load_pretrained
from protodiff_jax.labelling.labeller import Labeller
from protodiff_jax.labelling.seen import Seen, see

SETS = {
    "tuning": {
        "clothing": "clothing",
        "steel": "steel",
        "hand signs": "hand-signs",
        "letters": "omniglot/images_background/Latin",
    },
    "reporting": {"trash": "trash", "EuroSAT": "eurosat/2750", "CropDisease": "crop-disease"},
}
DRAWS = 10
Random = np.random.Generator
Change = Callable[[Image.Image, Random], Image.Image]


def cropped(image: Image.Image, random: Random, share: float = 0.06) -> Image.Image:
    """Less this share of each side, at a random place, and saved as a JPEG."""
    width, height = (round(side * (1 - share)) for side in image.size)
    left, top = random.integers([image.width - width + 1, image.height - height + 1])
    saved = io.BytesIO()
    image.crop((left, top, left + width, top + height)).save(saved, "JPEG", quality=90)
    return read_image(saved)


def mirrored(image: Image.Image, random: Random) -> Image.Image:
    return ImageOps.mirror(cropped(image, random))


def another_frame(image: Image.Image, random: Random) -> Image.Image:
    """As if the camera had turned by up to 5 degrees and moved, and the light had changed."""
    turned = image.rotate(random.uniform(-5, 5), Image.Resampling.BILINEAR)
    return cropped(
        ImageEnhance.Brightness(turned).enhance(random.uniform(0.85, 1.15)), random, 0.15
    )


def figures(support: Seen, labels: np.ndarray) -> tuple[float, float, float]:
    """The accuracy with only copies held out together, as printed, and the number of groups."""
    labeller = Labeller().learn(support, labels)
    naive = replace(labeller, relatives=labeller.copies).refitted()
    accuracies = [each.review.accuracy if each.review else np.nan for each in (naive, labeller)]
    return accuracies[0], accuracies[1], len(set(labeller.relatives))


def thrice(embedder: Embedder, images: list[Image.Image], change: Change) -> str:
    random = np.random.default_rng(0)
    given = [each for one in images for each in (one, change(one, random), change(one, random))]
    support = see(embedder, given)
    draws = (random.permutation(np.arange(len(images)) % 3).repeat(3) for _ in range(DRAWS))
    naive, printed, _ = np.mean([figures(support, labels) for labels in draws], axis=0)
    return f"{naive:.0f} → {printed:.0f}"


def row(embedder: Embedder, name: str, folder: Path) -> tuple[object, ...]:
    classes = [files[:12] for files in list_classes(folder).values()][:6]
    images = [read_image(file) for files in classes for file in files]
    cells = [thrice(embedder, images[::4], change) for change in (cropped, mirrored, another_frame)]
    naive, printed, groups = figures(see(embedder, images), np.arange(6).repeat(12))
    return name, *cells, f"{naive:.0f} → {printed:.0f}", f"{groups:.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("data"))
    parser.add_argument("--sets", choices=SETS, default="reporting")
    arguments = parser.parse_args()
    embedder, sets = load_pretrained(DEFAULT_ENCODER), SETS[arguments.sets]
    print_table(
        ("Data", "Crops", "Mirror images", "Bursts", "72 plain images", "Groups among those"),
        (row(embedder, name, arguments.data / folder) for name, folder in sets.items()),
    )


if __name__ == "__main__":
    main()
