"""One small data set, written in each layout that people have."""

import io
import json
import pickle
import shutil

import numpy as np
from PIL import Image

from protodiff_jax.data.pixels import Pixels
from protodiff_jax.data.store import load_pixels

CLASSES = {
    "train": ["n00000001", "n00000002", "n00000003"],
    "val": ["n00000004", "n00000005"],
    "test": ["n00000006", "n00000007"],
}
WNIDS = [name for names in CLASSES.values() for name in names]
COUNT, SIZE = 3, 8
IMAGES = dict(
    zip(
        WNIDS,
        np.random.default_rng(0).integers(0, 256, (len(WNIDS), COUNT, SIZE, SIZE, 3), np.uint8),
        strict=True,
    )
)
HTML = b"<!DOCTYPE html>\n<html><title>Quota exceeded</title></html>"
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 12\n"


def encode(pixels, form="PNG", **options):
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    image.save(buffer := io.BytesIO(), form, **options)
    return buffer.getvalue()


def put(path, content=None):
    """Writes text or bytes, or by default an image, making folders on the way."""
    path.parent.mkdir(parents=True, exist_ok=True)
    content = encode(IMAGES[WNIDS[0]][0]) if content is None else content
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def rows(split):
    """(class, file name, pixels) of a split, in the order that every layout must give."""
    return [
        (name, f"{name}{number:08}.png", image)
        for name in CLASSES[split]
        for number, image in enumerate(IMAGES[name])
    ]


def stacked(split):
    return np.stack([image for *_, image in rows(split)])


def pixels_of(split):
    return load_pixels(split, Pixels(SIZE))


def _images(root, place):
    for split in CLASSES:
        for name, file, image in rows(split):
            put(root / place.format(split=split, name=name) / file, encode(image))


def write_lists(folder, classes=CLASSES):
    for split, names in classes.items():
        put(folder / f"{split}.txt", "\n".join(names) + "\n")
    return folder


def split_folders(root):
    _images(root, "{split}/{name}")
    return root


def class_folders(root):
    _images(root, "{name}")
    return root


def littered_wrapper(root):
    split_folders(root / "wrapper").joinpath("val").rename(root / "wrapper/Validation")
    for litter in ("._x.png", ".DS_Store", "Thumbs.db", ".ipynb_checkpoints/a.png"):
        put(root / "wrapper/train" / WNIDS[0] / litter)
    put(root / "__MACOSX/wrapper/train/a/._x.png")
    put(root / "wrapper/README.txt", "About this data")
    return root


def _archive(form):
    def write(root):
        folder = littered_wrapper(root / "source")
        return root / shutil.make_archive(str(root / "data"), form, folder)

    return write


def archive_for_each_split(root):
    split_folders(root / "source")
    for split in CLASSES:
        shutil.make_archive(str(root / "data" / split), "tar", root / "source", split)
    return root / "data"


def listed_folders(root):
    class_folders(root / "data")
    write_lists(root / "splits/bertinetto")
    return root


def split_tables(root):
    _images(root, "images")
    for split in CLASSES:
        lines = [f"{file},{name}\n" for name, file, _ in reversed(rows(split))]
        put(root / f"{split}.csv", "filename,label\n" + "".join(lines))
    return root


def label_table(root):
    _images(root, "photos")
    lines = [f"photos/{file},{name},{s}\n" for s in CLASSES for name, file, _ in rows(s)]
    return put(root / "labels.csv", "path,label,split\n" + "".join(reversed(lines)))


def category_pickles(root, prefix="miniImageNet_category_split_", train="train_phase_train"):
    for split in CLASSES:
        record = {"data": stacked(split), "labels": [WNIDS.index(n) + 7 for n, *_ in rows(split)]}
        put(
            root / f"{prefix}{train if split == 'train' else split}.pickle", pickle.dumps(record, 2)
        )
    put(root / f"{prefix}train_phase_val.pickle", "never read")
    return root


def cifar_pickles(root):
    return category_pickles(root, "CIFAR_FS_", "train")


def cache_pickles(root):
    for split, names in CLASSES.items():
        members = {n.encode(): list(range(i * COUNT, (i + 1) * COUNT)) for i, n in enumerate(names)}
        record = {b"image_data": stacked(split), b"class_dict": dict(reversed(members.items()))}
        spelling = "validation" if split == "val" else split
        put(root / f"mini-imagenet-cache-{spelling}.pkl", pickle.dumps(record, 5))
    return root


def tiered_arrays(root):
    for split, names in CLASSES.items():
        labels = list(np.repeat(np.arange(len(names)), COUNT))
        put(root / f"{split}_labels.pkl", pickle.dumps({"labels": labels}))
        np.savez_compressed(root / f"{split}_images.npz", images=stacked(split)[..., ::-1])
    return root


def tiered_pngs(root):
    for split, names in CLASSES.items():
        labels = np.repeat(np.arange(len(names)), COUNT)
        record = {"label_specific": labels, "label_general": labels // 2}
        put(root / f"{split}_labels.pkl", pickle.dumps(record, 2))
        pngs = [np.frombuffer(encode(image), np.uint8)[:, None] for image in stacked(split)]
        put(root / f"{split}_images_png.pkl", pickle.dumps(pngs, 2))
    return root


def parquet(root, shards=None):
    import pyarrow
    import pyarrow.parquet

    info = {"info": {"features": {"label": {"names": WNIDS, "_type": "ClassLabel"}}}}
    (root / "data").mkdir(parents=True)
    for split, held in (shards or {split: rows(split)[::-1] for split in CLASSES}).items():
        columns = {
            "image": [{"bytes": encode(image), "path": file} for _, file, image in held],
            "label": [WNIDS.index(name) for name, *_ in held],
        }
        table = pyarrow.table(columns, metadata={"huggingface": json.dumps(info)})
        pyarrow.parquet.write_table(table, root / f"data/{split}-00000-of-00001.parquet")
    return root


# Each writes the same splits, and returns what to open; beside it, the layout to be reported.
WRITERS = {
    "split_folders": (split_folders, "split folders"),
    "littered_wrapper": (littered_wrapper, "split folders"),
    "zip": (_archive("zip"), "split folders, in an archive"),
    "tar": (_archive("tar"), "split folders, in an archive"),
    "gztar": (_archive("gztar"), "split folders, in an archive"),
    "archive_for_each_split": (archive_for_each_split, "split folders, in an archive"),
    "listed_folders": (listed_folders, "class folders with lists"),
    "split_tables": (split_tables, "split tables"),
    "label_table": (label_table, "path,label table"),
    "category_pickles": (category_pickles, "category pickles"),
    "cifar_pickles": (cifar_pickles, "category pickles"),
    "cache_pickles": (cache_pickles, "cache pickles"),
    "tiered_arrays": (tiered_arrays, "tieredImageNet arrays"),
    "tiered_pngs": (tiered_pngs, "tieredImageNet PNG pickles"),
    "parquet": (parquet, "Parquet"),
}
