"""Finding images and classes in folders, past the litter of operating systems."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from protodiff_jax.data.images import looks_like_image
from protodiff_jax.errors import UserError

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif"),
    *(".heic", ".heif", ".avif", ".jp2", ".ppm", ".pgm"),
)
_LITTER = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin"}
_LITTER |= {"lost+found", "system volume information"}


def is_litter(name: str) -> bool:
    """Whether a file or folder is hidden, or was left by a file browser."""
    return name.startswith(".") or name.lower() in _LITTER


def order_classes(names: Iterable[str]) -> list[str]:
    """Distinct class names in order: by number if they are all whole numbers, else by name.

    >>> order_classes(["10", "9", "007"]), order_classes(["10", "9", "x"])
    (['007', '9', '10'], ['10', '9', 'x'])
    """
    ordered = sorted(set(names))
    numbered = all(re.fullmatch(r"-?[0-9]{1,18}", name) for name in ordered)
    return sorted(ordered, key=int) if numbered else ordered


def entries(folder: str | os.PathLike[str]) -> list[os.DirEntry[str]]:
    """What a folder holds, by name, without litter."""
    try:
        with os.scandir(folder) as found:
            kept = [entry for entry in found if not is_litter(entry.name)]
    except OSError as error:
        raise UserError(f"The folder {folder} cannot be listed: {error.strerror}.") from error
    return sorted(kept, key=lambda entry: entry.name)


def subfolders(folder: Path) -> list[Path]:
    """A folder's folders, by name, without litter and without links that lead back up to it."""
    here = folder.resolve()
    return [
        Path(entry)
        for entry in entries(folder)
        if _is_folder(entry)
        and not (entry.is_symlink() and here.is_relative_to(Path(entry).resolve()))
    ]


def _is_folder(entry: os.DirEntry[str]) -> bool:
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()


def is_image(entry: os.DirEntry[str]) -> bool:
    """Whether an entry is an image by its name, even a broken one, or else by its first bytes."""
    regular = os.path.isfile(entry) if entry.is_symlink() else entry.is_file()
    if entry.name.lower().endswith(IMAGE_SUFFIXES):
        return regular or not os.path.exists(entry)
    if not regular or not os.access(entry, os.R_OK):
        return False
    with open(entry, "rb") as file:
        return looks_like_image(file.read(16))


def walk_images(folder: Path) -> Iterator[str]:
    """The images below a folder, by name. Links are followed, but no folder is entered twice."""
    seen: set[Path] = set()
    top = folder.resolve()
    pending = entries(folder)[::-1]
    while pending:
        entry = pending.pop()
        if is_image(entry):
            yield entry.path
        elif _is_folder(entry):
            real = Path(entry).resolve()
            if real not in seen and not top.is_relative_to(real):
                seen.add(real)
                pending += entries(entry.path)[::-1]


def has_images(folder: Path) -> bool:
    """Whether there is an image anywhere below a folder."""
    return next(walk_images(folder), None) is not None


def list_images(path: str | os.PathLike[str]) -> list[Path]:
    """A file itself, or every image below a folder, by name."""
    path = Path(path)
    if not path.exists():
        raise UserError(f"{path} does not exist. Give an image or a folder of images.")
    return [Path(found) for found in walk_images(path)] if path.is_dir() else [path]


def list_classes(folder: str | os.PathLike[str]) -> dict[str, list[Path]]:
    """The images of each class of `<class>/<image>`, in order. An empty class has an empty list."""
    folder = Path(folder)
    if not folder.is_dir():
        fault = "is not a folder" if folder.exists() else "does not exist"
        raise UserError(f"{folder} {fault}. Give a folder that holds one folder for each class.")
    names = order_classes(child.name for child in subfolders(folder))
    return {name: list_images(folder / name) for name in names}


def files_at(path: Path) -> list[Path]:
    """A file itself, or the files directly in a folder that are not named as images."""
    if not path.is_dir():
        return [path]
    named = (entry for entry in entries(path) if not entry.name.lower().endswith(IMAGE_SUFFIXES))
    return [Path(entry) for entry in named if os.path.isfile(entry)]
