"""A prepared TensorFlow Datasets folder in the ArrayRecord format. Nothing is downloaded."""

import os
import re
from pathlib import Path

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
