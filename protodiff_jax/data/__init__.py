"""Data sets in the layouts that people have, read into one form."""

from protodiff_jax.data.catalogue import default_path, from_imagenet
from protodiff_jax.data.dataset import Dataset, Split
from protodiff_jax.data.opening import open_dataset

__all__ = ["Dataset", "Split", "default_path", "from_imagenet", "open_dataset"]
