"""One reader for each layout.

A reader takes a file or a folder. It returns None if that is not its layout, and otherwise the
examples of each split. The first reader in `LAYOUTS` that answers is used.
"""

from collections.abc import Callable
from pathlib import Path

from protodiff_jax.data.examples import Parts
from protodiff_jax.data.layouts import class_folders, features, omniglot, split_folders

LAYOUTS: dict[str, Callable[[Path], Parts | None]] = {
    "features": features.read,
    "omniglot": omniglot.read,
    "split folders": split_folders.read,
    "class folders": class_folders.read,
}
