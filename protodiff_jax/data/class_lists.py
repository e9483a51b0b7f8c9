"""Lists of the classes in each split: what `--splits` points at."""

from pathlib import Path

from protodiff_jax.data.split_names import by_split


def read_class_lists(path: Path) -> dict[str, list[str]]:
    """The class names of each split."""
    files = by_split(path.iterdir(), r"(.*[-_])?{split}\.txt")
    return {split: file.read_text("utf-8-sig").splitlines() for split, file in files.items()}
