"""From the examples that a layout lists to an ordered, fingerprinted `Split`."""

import hashlib
import io
import os
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from PIL import Image
from tqdm import tqdm

from protodiff_jax.cache import cache_entry
from protodiff_jax.data.dataset import Split
from protodiff_jax.data.folders import order_classes
from protodiff_jax.data.images import read_image, to_rgb
from protodiff_jax.data.store import worker_count
from protodiff_jax.errors import UserError
from protodiff_jax.files import atomic_path

_DIGEST_BYTES = 16
_CHUNK = 256
# A file this new could change again within one tick of its file system's clock.
_SETTLED_SECONDS = 2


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


def decode_example(example: Example) -> Image.Image:
    """An example's upright RGB image."""
    if isinstance(example.content, np.ndarray):
        return to_rgb(Image.fromarray(np.ascontiguousarray(example.content)))
    source = example.file if example.content is None else io.BytesIO(example.content)
    return read_image(source, example.name)


def _digests(examples: list[Example]) -> np.ndarray:
    """A digest of each example's content, remembered until one of the files is touched."""
    try:
        key, settled = files_key(dict.fromkeys(example.file for example in examples))
        names = hashlib.sha256(key.encode())
        for example in examples:
            names.update(f"{example.label}\0{example.name}\0".encode(errors="replace"))
        memo = cache_entry("digests", f"v1-{names.hexdigest()[:32]}")
        if memo.exists() and memo.stat().st_size == len(examples) * _DIGEST_BYTES:
            return np.fromfile(memo, f"V{_DIGEST_BYTES}")
        chunks = [examples[start : start + _CHUNK] for start in range(0, len(examples), _CHUNK)]
        with ThreadPoolExecutor(worker_count()) as pool:
            digested = pool.map(lambda chunk: b"".join(map(_digest, chunk)), chunks)
            joined = b"".join(tqdm(digested, "Reading", len(chunks), delay=3, mininterval=1))
    except OSError as error:
        raise UserError(f"{error.filename} cannot be opened: {error.strerror}.") from error
    if settled:
        with atomic_path(memo) as scratch:
            scratch.write_bytes(joined)
    return np.frombuffer(joined, f"V{_DIGEST_BYTES}")


def files_key(files: Iterable[str]) -> tuple[str, bool]:
    """A key that changes when any of the files is touched, and whether none just was."""
    key, newest = hashlib.sha256(), 0.0
    for file in files:
        status = os.stat(file)
        newest = max(newest, status.st_ctime)
        stamp = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        key.update(b"%d %d %d %d\0" % stamp)
    return key.hexdigest()[:32], time.time() - newest > _SETTLED_SECONDS


def _digest(example: Example) -> bytes:
    if example.content is None:
        with open(example.file, "rb", buffering=0) as file:
            digest = hashlib.sha256()
            while block := file.read(1 << 16):
                digest.update(block)
    elif isinstance(example.content, np.ndarray):
        digest = hashlib.sha256(str(example.content.shape).encode() + example.content.tobytes())
    else:
        digest = hashlib.sha256(example.content)
    return digest.digest()[:_DIGEST_BYTES]
