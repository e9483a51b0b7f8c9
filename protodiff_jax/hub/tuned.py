"""The folder that `tune` writes: a frozen encoder, with a tuned copy beside it if that helped.

`encoders/` has the frozen encoder's files. `tuned.safetensors` has a `Record` as JSON in its
metadata entry `tuned`, the tensors that tuning changed under `weights/`, and under `tuned_on/` the
marks by which the examples are known again. It holds no picture.
"""

import dataclasses
import hashlib
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import safetensors
import safetensors.numpy

from protodiff_jax.data.dataset import Split
from protodiff_jax.errors import UserError
from protodiff_jax.files import atomic_path, check_format
from protodiff_jax.hub.embedder import Embedder, Readout, join
from protodiff_jax.runtime import sharding

FORMAT = 1
FILE, UNFINISHED = "tuned.safetensors", "unfinished-tuning.json"
TUNED = "the tuned encoder"
_BATCH = 8

Tensors = dict[str, Any]


class Record(NamedTuple):
    """What a folder holds besides its arrays. Encoders are named from within the folder.

    Attributes:
      key: a digest of what `tune` was given.
      outcome: the fields of `labelling.tuning.Outcome`.
      frozen: the parts of the frozen encoder.
      copy: the network whose tensors were tuned, or None.
      readouts: the fields of each `Readout`, with the weight that held-out examples gave it.
      files: the `digest` of each file that the copy was tuned on, in hexadecimal.
    """

    key: str
    outcome: dict[str, Any]
    frozen: list[str]
    copy: str | None = None
    readouts: tuple[Readout, ...] = ()
    files: Sequence[str] = ()


def is_tuned(model: str | Path) -> bool:
    """Whether this is a folder that `tune` has finished."""
    return Path(model, FILE).is_file()


def was_tuned_on(model: str, split: Split) -> bool:
    """Whether this is a tuned folder that has learnt the label of any of the split's files."""
    if not is_tuned(model) or split.digests is None:
        return False
    files = set(read(Path(model))[0].files)
    return any(each.tobytes().hex() in files for each in split.digests)


def write(folder: Path, record: Record, tensors: Tensors, marks: Tensors) -> None:
    """Finishes a folder whose frozen encoder is in place."""
    arrays = {f"weights/{name}": array for name, array in tensors.items()}
    arrays |= {f"tuned_on/{name}": array for name, array in marks.items()}
    arrays = {name: np.array(array, order="C") for name, array in arrays.items()}
    text = json.dumps({"format": FORMAT, **record._asdict()})
    with atomic_path(folder / FILE) as scratch:
        metadata = {"tuned": text, "checksum": _checksum(text, arrays)}
        scratch.write_bytes(safetensors.numpy.save(arrays, metadata))


def read(folder: Path) -> tuple[Record, Tensors, Tensors]:
    """The record, the tuned tensors and the marks."""
    path = folder / FILE
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
        fields, arrays = json.loads(metadata["tuned"]), safetensors.numpy.load_file(path)
        check_format(fields.pop("format", None), FORMAT, path)
        if metadata["checksum"] != _checksum(metadata["tuned"], arrays):
            raise ValueError("its checksum does not match")
    except UserError:
        raise
    except (safetensors.SafetensorError, KeyError, ValueError) as error:
        raise UserError(
            f"{path} is damaged ({error}). Restore it from a copy, or tune again with --overwrite."
        ) from error
    groups: dict[str, Tensors] = {"weights": {}, "tuned_on": {}}
    for name, array in arrays.items():
        group, _, own = name.partition("/")
        groups[group][own] = array
    fields["readouts"] = tuple(Readout(*each) for each in fields["readouts"])
    return Record(**fields), groups["weights"], groups["tuned_on"]


def embedder(folder: Path, load: Callable[[list[str]], Embedder]) -> Embedder:
    """The folder's encoder. `load` gives a pretrained one, from names within the folder."""
    record, tensors, marks = read(folder)
    frozen = load(record.frozen)
    if record.copy is None:
        return frozen
    joined = join([frozen, changed(load([record.copy]), tensors)])
    return dataclasses.replace(
        joined,
        name=f"{folder.resolve().name} (tuned from {frozen.name})",
        fingerprint=_checksum(joined.fingerprint + json.dumps(record.readouts), {}),
        readouts=record.readouts,
        tuned_on=(marks,),
    )


def changed(original: Embedder, tensors: Tensors) -> Embedder:
    """An embedder of one network, with other values for some of its tensors."""
    network = original.network
    assert network is not None
    weights = sharding.to_workers(with_tensors(network.weights, tensors))
    forward = sharding.on_workers(network.apply, float32=True)
    return dataclasses.replace(
        original,
        name=TUNED,
        fingerprint=_checksum(original.fingerprint, tensors),
        encode=lambda pixels: sharding.encode_rows(forward, weights, pixels, _BATCH, alone=True),
        text=None,
        network=network._replace(weights=weights),
    )


def named_tensors(weights: Any) -> Tensors:
    """A network's arrays under names such as `blocks/11/query/weight`."""
    return {_name(path): array for path, array in jax.tree.leaves_with_path(weights)}


def with_tensors(weights: Any, tensors: Tensors) -> Any:
    """A network's weights, with these in the place of their namesakes."""
    return jax.tree.map_with_path(lambda path, array: tensors.get(_name(path), array), weights)


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def _checksum(text: str, arrays: Tensors) -> str:
    digest = hashlib.sha256(text.encode())
    for name in sorted(arrays):
        digest.update(name.encode() + arrays[name].tobytes())
    return digest.hexdigest()
