"""Features in `.npz`: one file, or a file for each split."""

import zipfile
from pathlib import Path

import numpy as np

from protodiff_jax.data.archives import check_unpacked_size
from protodiff_jax.data.arrays import stored_examples, text_column, vector_array
from protodiff_jax.data.downloads import reading
from protodiff_jax.data.examples import UNSPLIT, Parts
from protodiff_jax.data.folders import files_at
from protodiff_jax.data.pickles import unpickle
from protodiff_jax.data.split_names import by_split, named_split
from protodiff_jax.errors import UserError
from protodiff_jax.files import check_format

FORMAT = 1
_ARRAYS = ("format", "features", "labels", "paths", "splits")


def read(path: Path) -> Parts | None:
    """Reads the arrays `features` and `labels`, and `paths` and `splits` where they exist."""
    if path.is_file() and path.suffix.lower() == ".npz":
        return _read_file(path)
    files = by_split(files_at(path), r"(.*[-_])?{split}([-_]features)?\.npz")
    parts = {
        split: [example for part in _read_file(file).values() for example in part]
        for split, file in files.items()
    }
    return parts or None


def read_columns(path: Path, needed: tuple[str, ...]) -> tuple[np.ndarray, dict[str, list[str]]]:
    """One file's features, in their stored order, and those of its text arrays that exist."""
    with reading(path, "an .npz file"):
        arrays = _load(path, needed)
        if "format" in arrays:
            check_format(arrays["format"].item(), FORMAT, path)
        features = vector_array(arrays["features"], path, "features")
        columns: dict[str, list[str]] = {
            key: text_column(arrays[key], len(features), path, key)
            for key in ("labels", "paths", "splits")
            if key in arrays
        }
    return features, columns


def _read_file(path: Path) -> Parts:
    features, columns = read_columns(path, ("features", "labels"))
    parts: Parts = {}
    has_splits = any(columns.get("splits", []))
    for row, example in enumerate(stored_examples(path, columns["labels"], features)):
        split = named_split(columns["splits"][row], path) if has_splits else UNSPLIT
        name = columns["paths"][row] if "paths" in columns else example.name
        parts.setdefault(split, []).append(example._replace(name=name))
    return parts


def _load(path: Path, needed: tuple[str, ...]) -> dict[str, np.ndarray]:
    with zipfile.ZipFile(path) as archive:
        check_unpacked_size(path, sum(member.file_size for member in archive.infolist()))
        held = [name.removesuffix(".npy") for name in archive.namelist()]
        if not set(needed) <= set(held):
            names = " and ".join(f"`{name}`" for name in needed)
            raise UserError(f"{path} needs the arrays {names}; it has {', '.join(held[:8])}.")
        return {key: _load_array(archive, key, path) for key in _ARRAYS if key in held}


def _load_array(archive: zipfile.ZipFile, key: str, path: Path) -> np.ndarray:
    """Text from pandas is saved as pickled objects, which NumPy would load without checks."""
    npy = np.lib.format
    with archive.open(f"{key}.npy") as file:
        oldest = npy.read_magic(file) == (1, 0)
        *_, dtype = (npy.read_array_header_1_0 if oldest else npy.read_array_header_2_0)(file)
        if dtype.hasobject:
            return unpickle(file, path)
        file.seek(0)
        return npy.read_array(file, allow_pickle=False)
