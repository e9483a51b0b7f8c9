"""`<alphabet>/<character>/<drawing>.png`, alone or in Omniglot's two folders."""

import re
from pathlib import Path

from protodiff_jax.data.examples import UNSPLIT, Example, Parts
from protodiff_jax.data.folders import subfolders
from protodiff_jax.data.labelled import class_images
from protodiff_jax.data.split_names import FOLDER, by_split


def read(path: Path) -> Parts | None:
    """Every third background alphabet, by name, validates: 20 train and 10 validate."""
    background = _alphabets(path / "images_background")
    evaluation = _alphabets(path / "images_evaluation")
    if background and evaluation:
        held_out = background[2::3]
        kept = [alphabet for alphabet in background if alphabet not in held_out]
        splits = {"train": kept, "val": held_out, "test": evaluation}
    elif alphabets := background or evaluation or _alphabets(path):
        splits = {UNSPLIT: alphabets}
    else:
        folders = by_split(subfolders(path), FOLDER) if path.is_dir() else {}
        splits = {split: _alphabets(folder) for split, folder in folders.items()}
    return {split: _drawings(found) for split, found in splits.items() if found} or None


def _alphabets(path: Path) -> list[Path]:
    if (path / path.name).is_dir():  # Unpacking a zip often doubles its folder.
        path = path / path.name
    folders = subfolders(path) if path.is_dir() else []
    numbered = re.compile(r"character\d\d").fullmatch
    for folder in folders:
        characters = subfolders(folder)
        if not characters or not all(numbered(character.name) for character in characters):
            return []
    return folders


def _drawings(alphabets: list[Path]) -> list[Example]:
    return [
        Example(f"{alphabet.name}/{character.name}", file, file, group=alphabet.name)
        for alphabet in alphabets
        for character in subfolders(alphabet)
        for file in class_images(character)
    ]
