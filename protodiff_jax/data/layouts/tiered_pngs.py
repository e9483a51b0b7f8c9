"""tieredImageNet as `<split>_images_png.pkl`, a list of PNG files, and `<split>_labels.pkl`."""

from pathlib import Path

from protodiff_jax.data.downloads import reading
from protodiff_jax.data.examples import Parts
from protodiff_jax.data.folders import files_at
from protodiff_jax.data.layouts.tiered_arrays import labelled
from protodiff_jax.data.pickles import load_pickle
from protodiff_jax.data.split_names import by_split


def read(path: Path) -> Parts | None:
    """OpenCV turns its BGR into RGB as it encodes, so these need no swap of channels."""
    parts = {}
    for split, file in by_split(files_at(path), r"{split}_images_png\.pkl").items():
        record = load_pickle(file)
        with reading(file, "a pickled list of PNG files"):
            images = [
                png.encode("latin1") if isinstance(png, str) else memoryview(png).cast("B")
                for png in record
            ]
        parts[split] = labelled(file, split, images)
    return parts or None
