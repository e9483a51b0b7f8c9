"""From the examples that a layout lists to an ordered, fingerprinted `Split`."""

import hashlib
import io
import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from PIL import Image
from tqdm import tqdm

from protodiff_jax.cache import Store, files_key
from protodiff_jax.data.dataset import Split
from protodiff_jax.data.folders import order_classes
from protodiff_jax.data.images import DIGEST_BYTES, digest, read_image, to_rgb
from protodiff_jax.data.store import worker_count
from protodiff_jax.errors import UserError

_CHUNK = 256

logger = logging.getLogger(__name__)


class Example(NamedTuple):
    """One labelled example.

    Attributes:
      label: its class's name.
      name: what messages and output files call it.
      file: the file that holds it.
      content: None if `file` is the image. Otherwise an encoded image, uint8 pixels
        `[height, width, 3]` or `[height, width]`, or a vector.
      group: its class's group, if classes have groups.
    """

    label: str
    name: str
    file: str
    content: bytes | memoryview | np.ndarray | None = None
    group: str | None = None


# Examples by split name. Data that has no splits of its own is all under `UNSPLIT`.
Parts = dict[str, list[Example]]
UNSPLIT = "all"
# Further images of those classes (ImageNet's `val`), which only class lists can call for.
HELD_OUT = "held out"


def make_split(name: str, examples: Sequence[Example]) -> Split:
    """Orders examples by class, keeping their order within each class."""
    classes = order_classes(example.label for example in examples)
    number = {label: index for index, label in enumerate(classes)}
    ordered = sorted(examples, key=lambda example: number[example.label])
    labels = np.array([number[example.label] for example in ordered], np.int32)
    digests = _digests(ordered)
    fingerprint = hashlib.sha256(ascii(classes).encode() + labels.tobytes() + digests.tobytes())
    first = ordered[0].content
    are_vectors = isinstance(first, np.ndarray) and first.ndim == 1
    group_of = {example.label: example.group for example in ordered}
    groups = [group for label in classes if (group := group_of[label]) is not None]
    return Split(
        name,
        tuple(classes),
        labels,
        tuple(example.name for example in ordered),
        fingerprint.hexdigest()[:32],
        read=None if are_vectors else lambda row: decode_example(ordered[row]),
        vectors=np.array([each.content for each in ordered], np.float32) if are_vectors else None,
        groups=np.unique(groups, return_inverse=True)[1] if len(groups) == len(classes) else None,
        digests=digests,
    )


def pooled(parts: Parts, path: object) -> Parts:
    """Merges splits that divide images and not classes, as those of ordinary classifiers do."""
    classes = [{example.label for example in part} for part in parts.values()]
    if len(classes) < 2 or set.union(*classes) not in classes:
        return parts
    logger.warning(
        "The splits of %s have the same classes, so they are read as one. To train, divide the "
        "classes with --splits.",
        path,
    )
    return {UNSPLIT: [example for part in parts.values() for example in part]}


def decode_example(example: Example) -> Image.Image:
    """An example's upright RGB image."""
    if isinstance(example.content, np.ndarray):
        return to_rgb(Image.fromarray(np.ascontiguousarray(example.content)))
    source = example.file if example.content is None else io.BytesIO(example.content)
    return read_image(source, example.name)


def _digests(examples: list[Example]) -> np.ndarray:
    """A digest of each example's content, remembered until one of the files is touched."""
    try:
        stamp, settled = files_key(dict.fromkeys(example.file for example in examples))
        key = hashlib.sha256(stamp.encode())
        for example in examples:
            key.update(f"{example.label}\0{example.name}\0".encode(errors="replace"))
        with Store("digests", "examples") as store:
            joined = store.get(key.digest())
            if joined is None:
                joined = _read_digests(examples)
                if settled:
                    store.put({key.digest(): joined})
    except OSError as error:
        raise UserError(f"{error.filename} cannot be opened: {error.strerror}.") from error
    return np.frombuffer(joined, f"V{DIGEST_BYTES}")


def _read_digests(examples: list[Example]) -> bytes:
    def of_chunk(start: int) -> bytes:
        chunk = examples[start : start + _CHUNK]
        return b"".join(digest(x.file if x.content is None else x.content) for x in chunk)

    starts = range(0, len(examples), _CHUNK)
    with ThreadPoolExecutor(worker_count()) as pool:
        digested = pool.map(of_chunk, starts)
        return b"".join(tqdm(digested, "Reading", len(starts), delay=3, leave=False))
