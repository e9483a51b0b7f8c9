"""`protodiff inspect`: what a data set holds."""

import argparse
import json
from collections import defaultdict
from typing import TYPE_CHECKING, Any

from protodiff_jax.errors import UserError, counted

if TYPE_CHECKING:
    from protodiff_jax.data import Dataset, Split

_ALWAYS_CHECKED = 5000
_SHOWN = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the flags."""
    parser.add_argument("--data", required=True, help="a folder, a file, tfds:NAME or glyphs")
    parser.add_argument("--splits", help="a folder of train, val and test class lists")
    parser.add_argument("--label-column", metavar="NAME", help="the header of a table's labels")
    parser.add_argument("--json", action="store_true", help="print JSON, with nothing left out")
    parser.add_argument(
        "--check",
        action="store_true",
        help=f"decode every image and name the broken ones (always done up to {_ALWAYS_CHECKED})",
    )


def run(arguments: argparse.Namespace) -> None:
    """Prints the layout, the classes and their sizes, and the examples that are in two splits."""
    from protodiff_jax.data import open_dataset
    from protodiff_jax.files import printable

    dataset = open_dataset(arguments.data, arguments.splits, label_column=arguments.label_column)
    total = sum(len(split.labels) for split in dataset.splits.values())
    checked = arguments.check or total <= _ALWAYS_CHECKED
    if checked:
        _check_images(dataset)
    summary = {
        "format": 1,
        "dataset": dataset.name,
        "layout": dataset.layout,
        "checked": checked,
        "splits": {name: _describe(split) for name, split in dataset.splits.items()},
        "duplicates": _duplicates(dataset),
    }
    text = json.dumps(summary, indent=2) if arguments.json else "\n".join(_lines(summary))
    print(printable(text))


def _check_images(dataset: "Dataset") -> None:
    from tqdm import tqdm

    faults = []
    splits = dataset.splits.values()
    images = [(x.read, row) for x in splits if x.read for row in range(len(x.labels))]
    for read, row in tqdm(images, "Checking", unit="image", delay=2, leave=False):
        try:
            read(row)
        except UserError as fault:
            faults.append(str(fault))
    if faults:
        raise UserError("\n".join([f"Unreadable images: {len(faults)}.", *_first(faults)]))


def _describe(split: "Split") -> dict[str, Any]:
    import numpy as np

    return {
        "classes": len(split.classes),
        "examples": len(split.labels),
        "groups": None if split.groups is None else int(split.groups.max()) + 1,
        "dimensions": None if split.vectors is None else split.vectors.shape[1],
        "class_sizes": dict(zip(split.classes, np.bincount(split.labels).tolist(), strict=True)),
    }


def _duplicates(dataset: "Dataset") -> list[list[dict[str, str]]]:
    """Each set of byte-for-byte copies that spans more than one split."""
    copies = defaultdict(list)
    for split in dataset.splits.values():
        if split.digests is not None:
            for digest, path in zip(split.digests.tolist(), split.paths, strict=True):
                copies[digest].append((split.name, path))
    return [
        [{"split": split, "path": path} for split, path in found]
        for found in copies.values()
        if found[0][0] != found[-1][0]
    ]


def _lines(summary: dict[str, Any]) -> list[str]:
    lines = [f"Data set: {summary['dataset']}", f"Layout: {summary['layout']}"]
    for name, split in summary["splits"].items():
        sizes = split["class_sizes"]
        fewest, most = min(sizes.values()), max(sizes.values())
        classes = counted(len(sizes), "class")
        groups = f" in {counted(split['groups'], 'group')}" if split["groups"] else ""
        examples = counted(split["examples"], "vector" if split["dimensions"] else "image")
        length = f" of length {split['dimensions']}" if split["dimensions"] else ""
        each = f"{fewest}" if fewest == most else f"{fewest} to {most}"
        lines += [
            "",
            f"{name}: {classes}{groups}, {examples}{length}, {each} a class",
            *_first([f"{size:8}  {label}" for label, size in sizes.items()]),
        ]
    copies = ["  " + " = ".join(copy["path"] for copy in found) for found in summary["duplicates"]]
    lines += ["", f"Examples that occur in two splits: {len(copies)}", *_first(copies)]
    return lines if summary["checked"] else [*lines, "Add --check to look for unreadable images."]


def _first(lines: list[str]) -> list[str]:
    rest = len(lines) - _SHOWN
    return lines if rest <= 0 else [*lines[:_SHOWN], f"  and {rest} more"]
