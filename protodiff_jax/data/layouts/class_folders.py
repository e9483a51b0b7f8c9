"""`<class>/<image>`, with no splits."""

import logging
from pathlib import Path

from protodiff_jax.data.examples import UNSPLIT, Example, Parts
from protodiff_jax.data.folders import entries, is_image, subfolders, walk_images
from protodiff_jax.errors import UserError

logger = logging.getLogger(__name__)


def read(path: Path) -> Parts | None:
    """Every folder is a class. A lone folder of further folders is a wrapper, not a class."""
    folders = subfolders(path) if path.is_dir() else []
    if not any(next(walk_images(folder), None) for folder in folders):
        return None
    if len(folders) == 1 and subfolders(folders[0]):
        return None
    return {UNSPLIT: read_classes(path)}


def read_classes(path: Path) -> list[Example]:
    """The examples of all the class folders in `path`."""
    if loose := [entry.name for entry in entries(path) if is_image(entry)]:
        logger.warning("Left out %d images that are in no class folder of %s.", len(loose), path)
    return [example for folder in subfolders(path) for example in read_class(folder, folder.name)]


def read_class(folder: Path, label: str, group: str | None = None) -> list[Example]:
    """The examples of one class folder."""
    examples = [Example(label, file, file, group=group) for file in walk_images(folder)]
    if not examples:
        raise UserError(f"The class folder {folder} has no images. Add some, or remove it.")
    return examples
