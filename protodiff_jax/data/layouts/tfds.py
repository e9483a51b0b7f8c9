"""A prepared TensorFlow Datasets folder in the ArrayRecord format. Nothing is downloaded."""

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
from protodiff_jax.data.spool import Record, pool_if_shared, spooled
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
            f"There is no prepared data set {spec!r} in {data_dir()}. Set $TFDS_DATA_DIR, or "
            f"prepare it with `tfds build {name} --file_format=array_record`."
        )
    if len(configs := sorted({folder.parent.name for folder in found})) > 1:
        raise UserError(f"Give tfds:{name}/CONFIG, with one of {', '.join(configs)}.")
    return max(found, key=lambda folder: [int(part) for part in folder.name.split(".")])


def read(path: Path) -> Parts | None:
    """Reads the features `image` and `label`, and the `groups` that our builder records."""
    info, files = path / "dataset_info.json", files_at(path)
    shards = [file for file in files if ".array_record-" in file.name]
    if info not in files:
        return None
    if not shards:
        if not any(".tfrecord-" in file.name for file in files):
            return None
        raise UserError(
            f"{path} holds TFRecord files, which only TensorFlow reads. "
            "Prepare the data again with `tfds build NAME --file_format=array_record`."
        )
    tfds = import_extra("tensorflow_datasets", f"Reading {path}")
    import_extra("array_record", f"Reading {path} (on Linux only)")
    with reading(info, "part of a whole TensorFlow Datasets folder"):
        builder = tfds.builder_from_directory(path, file_format="array_record")
        if not {"image", "label"} <= set(builder.info.features):
            raise UserError(f"The data set in {path} needs the features image and label.")
        groups = (builder.info.metadata or {}).get("groups", {})
        named = all(map(split_of, builder.info.splits))
        parts: Parts = {}
        for split in builder.info.splits:
            own = [file for file in shards if f"-{split}.array_record-" in file.name]
            if not own:
                raise UserError(f"{path} lacks the files of its {split} split. Copy it again.")
            examples = spooled([*own, info], _records(tfds, builder, split))
            parts.setdefault((named and split_of(split)) or UNSPLIT, []).extend(
                example._replace(group=groups.get(example.label)) for example in examples
            )
    return pool_if_shared({split: part for split, part in parts.items() if part}, path)


def _records(tfds: Any, builder: Any, split: str) -> Iterator[Record]:
    names = getattr(builder.info.features["label"], "names", None)
    source = builder.as_data_source(split, decoders={"image": tfds.decode.SkipDecoding()})
    for row in range(len(source)):
        record = source[row]
        if record["label"] != -1:  # The mark of an unlabelled example.
            label = as_text(names[record["label"]] if names else record["label"])
            yield label, as_text(record.get("file_name", "")), bytes(record["image"])
