"""A TensorFlow Datasets folder of ArrayRecord or TFRecord files. Nothing is downloaded."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from protodiff_jax.data.arrays import as_text
from protodiff_jax.data.downloads import reading
from protodiff_jax.data.examples import UNSPLIT, Parts
from protodiff_jax.data.extras import import_extra
from protodiff_jax.data.folders import files_at
from protodiff_jax.data.split_names import split_of
from protodiff_jax.data.spool import Record, spooled
from protodiff_jax.errors import UserError


def data_dir() -> Path:
    """Where TensorFlow Datasets keeps prepared data."""
    return Path(os.path.expanduser(os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets"))


def locate(spec: str) -> Path:
    """The folder of `NAME[/CONFIG][:VERSION]`; by default that of the newest version."""
    name, _, version = spec.partition(":")
    found = []
    if re.fullmatch(r"\w+(/\w[\w.-]*)?", name) and re.fullmatch(r"[\d.*]*", version):
        wanted = f"{re.sub(r'[*]+', '*', version) or '*'}/dataset_info.json"
        folder = data_dir() / name
        infos = list(folder.glob(wanted)) or list(folder.glob(f"*/{wanted}"))
        found = [info.parent for info in infos if re.fullmatch(r"\d+\.\d+\.\d+", info.parent.name)]
    if not found:
        raise UserError(
            f"There is no prepared data set {spec!r} in {data_dir()}. Set $TFDS_DATA_DIR to the "
            "folder that holds it, or download the images themselves and give them as --data."
        )
    if len(configs := sorted({folder.parent.name for folder in found})) > 1:
        raise UserError(f"Give tfds:{name}/CONFIG, with one of {', '.join(configs)}.")
    return max(found, key=lambda folder: [int(part) for part in folder.name.split(".")])


def read(path: Path) -> Parts | None:
    """Reads the features `image` and `label`, and the `groups` that our builder records."""
    info, files = path / "dataset_info.json", files_at(path)
    shards = [file for file in files if ".array_record-" in file.name]
    shards = shards or [file for file in files if ".tfrecord-" in file.name]
    if info not in files or not shards:
        return None
    form = shards[0].suffix[1:].partition("-")[0]
    tfds = import_extra("tensorflow_datasets", f"Reading {path}")
    if form == "array_record":
        import_extra("array_record", f"Reading {path} (on Linux only)")
    with reading(info, "part of a whole TensorFlow Datasets folder"):
        builder = tfds.builder_from_directory(path, file_format=form)
        if not {"image", "label"} <= set(builder.info.features):
            raise UserError(f"The data set in {path} needs the features image and label.")
        groups = (builder.info.metadata or {}).get("groups", {})
        named = all(map(split_of, builder.info.splits))
        parts: Parts = {}
        for split in builder.info.splits:
            own = [file for file in shards if f"-{split}.{form}-" in file.name]
            if len(own) != builder.info.splits[split].num_shards:
                raise UserError(f"{path} lacks the files of its {split} split. Copy it again.")
            examples = spooled([*own, info], _records(tfds, builder, split, own))
            name = split_of(split) if named else None
            parts.setdefault(name or UNSPLIT, []).extend(
                example._replace(group=groups.get(example.label)) for example in examples
            )
    return {split: part for split, part in parts.items() if part}


def _records(tfds: Any, builder: Any, split: str, shards: list[Path]) -> Iterator[Record]:
    features, decoders = builder.info.features, {"image": tfds.decode.SkipDecoding()}
    names = getattr(features["label"], "names", None)
    if ".tfrecord-" in shards[0].name:
        serialised = (record for shard in shards for record in _framed(shard))
        records = (features.deserialize_example_np(each, decoders=decoders) for each in serialised)
    else:
        source = builder.as_data_source(split, decoders=decoders)
        records = (source[row] for row in range(len(source)))
    for record in records:
        if record["label"] != -1:  # The mark of an unlabelled example.
            label = as_text(names[record["label"]] if names else record["label"])
            yield label, as_text(record.get("file_name", "")), bytes(record["image"])


def _framed(shard: Path) -> Iterator[bytes]:
    """A TFRecord file's records, which the library reads only through TensorFlow.

    Each has its length in 8 bytes, and a checksum of 4 before and after it.
    """
    size = shard.stat().st_size
    with shard.open("rb") as file:
        while head := file.read(12):
            length = int.from_bytes(head[:8], "little")
            if file.tell() + length + 4 > size:
                raise EOFError(f"{shard.name} ends within a record")
            yield file.read(length + 4)[:length]
