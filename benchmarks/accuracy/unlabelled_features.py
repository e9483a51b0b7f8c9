"""Encodes the sets on which the methods for unlabelled examples are trained, tuned and reported.

    python -m benchmarks.accuracy.unlabelled_features --data=data --out=runs/features

It writes `tuning/*.npz` and `reporting/*.npz`, in the form of `protodiff embed`. Files that are
already there are kept.
"""

import argparse
import functools
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from protodiff_jax import hub
from protodiff_jax.data.images import read_image
from protodiff_jax.files import atomic_path
from protodiff_jax.hub.features import embed_files
from protodiff_jax.hub.names import PLAIN_ENCODER

DINO_98, DINO_56 = "facebook/dinov2-small@98:layers", "facebook/dinov2-small@56:layers"
RESNET, SIGLIP = "timm/resnet18.a1_in1k@96:layers", "google/siglip-base-patch16-224:layers"
Classes = dict[str, list]


def folders(*roots: Path, first: int | None = None) -> Classes:
    """The `first` images, by name, of each innermost folder. Folders of one name are one class."""
    classes: Classes = {}
    for root in roots:
        for file in sorted(root.rglob("*")):
            if file.suffix.lower() in (".jpg", ".png"):
                classes.setdefault(file.parent.relative_to(root).as_posix(), []).append(file)
    return {name: files[:first] for name, files in classes.items()}


def views(classes: Classes, count: int, sides: tuple[float, float]) -> Classes:
    """Each image as a class of its own, whose examples are `count` squares cut from it."""
    random = np.random.default_rng(0)

    def square(image: Image.Image) -> Image.Image:
        side = int(random.uniform(*sides) * min(image.size))
        left, top = (int(random.integers(length - side + 1)) for length in image.size)
        return image.crop((left, top, left + side, top + side)).rotate(90 * int(random.integers(4)))

    images = {f"{name}/{f.name}": read_image(f) for name, files in classes.items() for f in files}
    return {name: [square(image) for _ in range(count)] for name, image in images.items()}


def cut_out(image: Image.Image) -> Image.Image:
    """The middle of a picture on white, as in a catalogue."""
    page, oval = Image.new("RGB", (256, 256), "white"), Image.new("L", (190, 190))
    ImageDraw.Draw(oval).ellipse((0, 0, 189, 189), 255)
    page.paste(ImageOps.fit(image, oval.size), (33, 33), oval)
    return page


def tiled(image: Image.Image) -> Image.Image:
    """Four copies, as on a shelf."""
    return Image.fromarray(np.tile(np.asarray(ImageOps.fit(image, (128, 128))), (2, 2, 1)))


# In these sets the first two examples of each class are restyled, to make a support with a shift.
STYLES = {
    "tuning/clothing": cut_out,
    "tuning/mini": cut_out,
    "tuning/garments": cut_out,
    "tuning/textures": tiled,
    "tuning/mini-resnet": tiled,
    "tuning/omniglot-resnet": ImageOps.invert,
}


def sets(data: Path) -> dict[str, tuple[str, Callable[[], Classes]]]:
    """Each set's encoder, and a function that lists its images."""
    mini = functools.partial(folders, data / "mini-imagenet/train", data / "mini-imagenet/val")

    def under(*names: str, most: int | None = None) -> Callable[[], Classes]:
        return lambda: folders(*(data / name for name in names), first=most)

    def products(part: str) -> Callable[[], Classes]:
        """By the innermost folder alone, since the parts file one product differently."""
        return lambda: {Path(k).name: v for k, v in folders(data / "grocery" / part).items()}

    def characters() -> Classes:
        return dict([*folders(data / "omniglot/images_background").items()][::4])

    default = PLAIN_ENCODER
    return {
        "tuning/clothing": (default, under("clothing")),
        "tuning/steel": (default, under("steel")),
        "tuning/clothing-resnet": (RESNET, under("clothing")),
        "tuning/steel-resnet": (RESNET, under("steel")),
        "tuning/mini": (DINO_98, lambda: mini(first=22)),
        "tuning/mini-resnet": (RESNET, lambda: mini(first=40)),
        "tuning/omniglot-resnet": (RESNET, characters),
        "tuning/textures": (DINO_56, lambda: views(mini(first=1), 24, (0.25, 0.5))),
        "tuning/garments": (DINO_98, lambda: views(under("clothing", most=8)(), 12, (0.3, 0.7))),
        "tuning/clothing-siglip": (SIGLIP, under("clothing", most=24)),
        "tuning/steel-siglip": (SIGLIP, under("steel", most=24)),
        "reporting/trash": (default, under("trash")),
        "reporting/eurosat": (default, under("eurosat/2750", most=50)),
        "reporting/crop-disease": (default, under("crop-disease")),
        "reporting/grocery-train": (default, products("train")),
        "reporting/grocery-test": (default, products("test")),
        "reporting/grocery-catalogue": (default, products("catalogue")),
    }


def load(*paths: Path, elsewhere: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """The plain or the restyled features in some files, joined, and their classes as numbers."""
    stored = [np.load(path) for path in paths]
    features, names = (
        np.concatenate([each[key][each["elsewhere"] == elsewhere] for each in stored])
        for key in ("features", "labels")
    )
    return features, np.unique(names, return_inverse=True)[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("data"), help="the data sets' folder")
    parser.add_argument("--out", type=Path, default=Path("runs/features"))
    flags = parser.parse_args()
    embedder = functools.cache(hub.load_pretrained)
    for name, (encoder, images) in sets(flags.data).items():
        if not (path := flags.out / f"{name}.npz").exists():
            classes = images()
            every = [image for each in classes.values() for image in each]
            labels = np.repeat(list(classes), [len(each) for each in classes.values()])
            ranks = np.concatenate([np.arange(len(each)) for each in classes.values()])
            elsewhere = (ranks < 2) & (name in STYLES)
            for row in np.flatnonzero(elsewhere):
                image = every[row]
                every[row] = STYLES[name](read_image(image) if isinstance(image, Path) else image)
            features = embed_files(embedder(encoder), every)
            with atomic_path(path) as scratch:
                np.savez(scratch, features=features, labels=labels, elsewhere=elsewhere)
            print(f"Wrote {path}", flush=True)


if __name__ == "__main__":
    main()
