"""Hugging Face's Parquet files, with the columns `image` and `label`."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from protodiff_jax.data.arrays import as_text
from protodiff_jax.data.downloads import reading
from protodiff_jax.data.examples import UNSPLIT, Parts, pooled
from protodiff_jax.data.extras import import_extra
from protodiff_jax.data.folders import files_at
from protodiff_jax.data.split_names import SPLITS, split_of
from protodiff_jax.data.spool import Record, spooled
from protodiff_jax.errors import UserError

_IMAGES, _LABELS = ("image", "img"), ("label", "fine_label", "labels")


def read(path: Path, label_column: str | None = None) -> Parts | None:
    """A file's name gives its split, as in `train-00000-of-00013.parquet`."""
    nearby = [*files_at(path), *(files_at(path / "data") if (path / "data").is_dir() else [])]
    files = [file for file in nearby if file.suffix.lower() == ".parquet"]
    if not files:
        return None
    splits = [split_of(file.stem, r"(.*[-_])?{split}([-_].*)?") for file in files]
    parts: Parts = {split: [] for split in (SPLITS if all(splits) else [UNSPLIT])}
    for file, split in zip(files, splits, strict=True):
        _check_shards(file)
        parts[split if split in parts else UNSPLIT] += spooled(
            [file], _records(file, label_column), label_column
        )
    parts = pooled({split: part for split, part in parts.items() if part}, path)
    # Rows are often shuffled, and their file names restore the order of the original folders.
    if not any(example.name.endswith("]") for part in parts.values() for example in part):
        for part in parts.values():
            part.sort(key=lambda example: example.name)
    return parts


def _check_shards(file: Path) -> None:
    if shard := re.fullmatch(r"(.*-)\d{5}-of-(\d{5}).*", file.name):
        found = sum(other.name.startswith(shard[1]) for other in files_at(file.parent))
        if found < int(shard[2]):
            raise UserError(
                f"{file.parent} has {found} of the {int(shard[2])} files {shard[1]}*.parquet, "
                "as after a cut-off download. Fetch the rest."
            )


def _records(path: Path, label_column: str | None) -> Iterator[Record]:
    parquet = import_extra("pyarrow.parquet", f"Reading {path}")
    with reading(path, "a Parquet file"), parquet.ParquetFile(path) as file:
        schema = file.schema_arrow
        wanted = _IMAGES, [label_column] if label_column else _LABELS
        keys = [next((key for key in column if key in schema.names), "") for column in wanted]
        if not all(keys):
            raise UserError(
                f"{path} needs the columns image and label; it has {', '.join(schema.names[:8])}. "
                "--label-column can name the second."
            )
        metadata = json.loads((schema.metadata or {}).get(b"huggingface", b"{}"))
        names = metadata.get("info", {}).get("features", {}).get(keys[1], {}).get("names")
        for batch in file.iter_batches(batch_size=64, columns=keys, use_threads=False):
            for image, label in zip(*(batch[key].to_pylist() for key in keys), strict=True):
                cell = image if isinstance(image, dict) else {"bytes": image}
                if label in (None, -1) or not isinstance(cell["bytes"], bytes):
                    raise UserError(f"{path} has rows with no label or no image bytes. Drop them.")
                yield (
                    as_text(names[label] if names else label),
                    cell.get("path") or "",
                    cell["bytes"],
                )
