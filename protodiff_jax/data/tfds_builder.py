"""Writing a data set's splits as a TensorFlow Datasets folder of ArrayRecord files."""

import io
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from PIL import ExifTags, Image

from protodiff_jax.data.dataset import Dataset, Split
from protodiff_jax.data.extras import import_extra
from protodiff_jax.data.layouts.tfds import data_dir
from protodiff_jax.errors import UserError

# The version of the features below, and the name of the folder that holds them.
_VERSION = "1.0.0"


def write_tfds(
    dataset: Dataset, name: str | None = None, folder: str | os.PathLike[str] | None = None
) -> Path:
    """Writes images, labels and splits so that `tfds:NAME` gives the same pixels in the same order.

    It needs neither TensorFlow nor a network.

    Args:
      dataset: a data set of images.
      name: by default the data set's own.
      folder: by default `$TFDS_DATA_DIR`, else `~/tensorflow_datasets`.

    Returns:
      The folder that was written.
    """
    name = name or dataset.name
    if not re.fullmatch(r"[a-z][a-z0-9_]*", name):
        raise UserError(f"{name!r} is no TFDS name. Give one like my_birds_2.")
    if any(split.read is None for split in dataset.splits.values()):
        raise UserError(f"{dataset.name} holds vectors, and only images can be written for TFDS.")
    root = Path(folder) if folder else data_dir()
    target = root / name / _VERSION
    if target.exists():
        raise UserError(f"{target} exists. Give another name, or remove it.")
    tfds = import_extra("tensorflow_datasets", "Writing for TFDS")
    import_extra("array_record", "Writing for TFDS (on Linux only)")
    builder = _builder_class(tfds, dataset, name)(data_dir=root, file_format="array_record")
    builder.download_and_prepare(
        download_config=tfds.download.DownloadConfig(try_download_gcs=False)
    )
    return target


def _builder_class(tfds: Any, dataset: Dataset, builder_name: str) -> Any:
    splits = dataset.splits.values()
    classes = [label for split in splits for label in split.classes]
    groups = {
        label: f"{split.name} {group:06}"
        for split in splits
        if split.groups is not None
        for label, group in zip(split.classes, split.groups, strict=True)
    }

    # Left out of the registry, where the name may belong to a data set of TFDS's own catalogue.
    with tfds.core.registered.skip_registration():

        class Builder(tfds.core.GeneratorBasedBuilder):
            name = builder_name
            VERSION = tfds.core.Version(_VERSION)

            def _info(self) -> Any:
                features = {
                    "image": tfds.features.Image(),
                    "label": tfds.features.ClassLabel(names=classes),
                    "file_name": tfds.features.Text(),
                }
                return tfds.core.DatasetInfo(
                    builder=self,
                    description=f"Few-shot splits of {dataset.name}, which share no class.",
                    features=tfds.features.FeaturesDict(features),
                    supervised_keys=("image", "label"),
                    metadata=tfds.core.MetadataDict(groups=groups),
                    disable_shuffling=True,
                )

            def _split_generators(self, download_manager: Any) -> dict[str, Any]:
                return {split.name: self._generate_examples(split) for split in splits}

            def _generate_examples(self, split: Split) -> Iterator[tuple[int, dict[str, Any]]]:
                for row, (label, path) in enumerate(zip(split.labels, split.paths, strict=True)):
                    number = classes.index(split.classes[label])
                    yield row, {"image": _encode(split, row), "label": number, "file_name": path}

    return Builder


def _encode(split: Split, row: int) -> io.BytesIO:
    """A plain JPEG file as it is, which is far smaller, and anything else as lossless PNG."""
    assert split.read is not None
    image, path = split.read(row), Path(split.paths[row])
    if os.path.isfile(path):
        with Image.open(path) as original:
            upright = original.getexif().get(ExifTags.Base.Orientation, 1) == 1
            plain = (original.format, original.mode) == ("JPEG", "RGB") and upright
            if plain and original.tobytes() == image.tobytes():
                return io.BytesIO(path.read_bytes())
    encoded = io.BytesIO()
    image.save(encoded, "PNG")
    return io.BytesIO(encoded.getvalue())
