"""The names that people give to splits."""

import re
from collections.abc import Iterable
from pathlib import Path

from protodiff_jax.errors import UserError

SPLITS = ("train", "val", "test")
SPELLINGS = {
    **dict.fromkeys(("train", "training", "base"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing", "novel"), "test"),
}
# How a split's folder is named.
FOLDER = r"(?:meta[-_]?)?{split}(?:[-_ ]?(?:set|images|imgs|data))?"


def split_of(name: str, pattern: str = "{split}") -> str | None:
    """The split that a name spells, where `{split}` stands in a regular expression, in any case.

    >>> split_of("cache-Validation.pkl", r"cache-{split}[.]pkl")
    'val'
    """
    expression = pattern.replace("{split}", f"(?P<split>{'|'.join(SPELLINGS)})")
    match = re.fullmatch(expression, name, re.IGNORECASE | re.ASCII)
    return SPELLINGS[match["split"].lower()] if match else None


def split_of_folder(name: str) -> str | None:
    """The split that a folder is named for, as `Training_set` is."""
    return split_of(name, FOLDER)


def by_split(paths: Iterable[Path], pattern: str) -> dict[str, Path]:
    """The one path of each split, among those whose names match `pattern`."""
    found: dict[str, Path] = {}
    for path in paths:
        if split := split_of(path.name, pattern):
            if split in found:
                raise UserError(
                    f"{found[split]} and {path} both give the {split} split. Move one of them away."
                )
            found[split] = path
    return {split: found[split] for split in SPLITS if split in found}


def named_split(name: str, place: object) -> str:
    """The split that a cell spells. `place` is where the cell is, for the message."""
    split = SPELLINGS.get(name.lower())
    if split is None:
        raise UserError(f"{place} names the split {name[:40]!r}. Use train, val or test.")
    return split
