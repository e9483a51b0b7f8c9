"""Random access to the images of a container that is best read from start to end."""

import logging
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from filelock import FileLock

from protodiff_jax.cache import cache_entry, files_key
from protodiff_jax.data.examples import Example
from protodiff_jax.files import atomic_path, read_json, write_json

logger = logging.getLogger(__name__)

FORMAT = 1
# A label, a file name (or "" if there is none) and an encoded image.
Record = tuple[str, str, bytes]


def spooled(
    sources: list[Path], records: Iterable[Record], column: str | None = None
) -> list[Example]:
    """Examples that map a copy of the records in the cache. `records` is lazy, and is read once.

    `column` is where their labels come from, if the user chose that.
    """
    key = files_key(sources)[0] + (column or "").encode().hex()
    stem = cache_entry("spooled", f"v{FORMAT}-{key}")
    images, index = stem.with_suffix(".images"), stem.with_suffix(".json")
    with FileLock(stem.with_suffix(".lock")):
        if not (index.exists() and images.exists()):
            logger.info("Copying the images of %s into %s.", sources[0], stem.parent)
            with atomic_path(images) as scratch, scratch.open("wb") as file:
                rows = [(label, name, file.write(image)) for label, name, image in records]
            write_json(index, {"format": FORMAT, "rows": rows})
    rows = read_json(index, FORMAT)["rows"]
    mapped = np.memmap(images, mode="r").data if images.stat().st_size else memoryview(b"")
    examples, start = [], 0
    for row, (label, name, size) in enumerate(rows):
        shown = name or f"{sources[0]}[{row}]"
        examples.append(Example(label, shown, str(images), mapped[start : start + size]))
        start += size
    return examples
