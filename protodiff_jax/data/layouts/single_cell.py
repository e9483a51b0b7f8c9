"""AnnData's `.h5ad`: cells as vectors of gene expression, as in `tabula-muris-comet.h5ad`."""

import logging
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from protodiff_jax.data.arrays import as_text, stored_examples, vector_array
from protodiff_jax.data.downloads import reading
from protodiff_jax.data.examples import UNSPLIT, Example, Parts
from protodiff_jax.data.extras import import_extra
from protodiff_jax.data.folders import files_at
from protodiff_jax.errors import UserError, counted

logger = logging.getLogger(__name__)

FEWEST_CELLS = 20
MAX_VALUES = 10**9
_TABULA_MURIS = "cell_ontology_class_reannotated"
_LABELS = (_TABULA_MURIS, "cell_ontology_class", "cell_type", "bulk_labels", "label")
_TISSUES = {
    **dict.fromkeys(("Skin", "Lung", "Thymus", "Aorta"), "val"),
    **dict.fromkeys(("Large_Intestine", "Marrow", "Pancreas", "Tongue"), "test"),
}
# A file with more genes than this has not been through gene selection.
_WHOLE_GENOME = 10_000


def read(path: Path) -> Parts | None:
    """Tabula Muris is split by tissue; other files have no splits. Small classes are left out."""
    files = [file for file in files_at(path) if file.suffix.lower() == ".h5ad"]
    if not files:
        return None
    if len(files) > 1:
        raise UserError(f"{path} has several .h5ad files. Name one, as in --data={files[0]}.")
    labels, tissues, vectors = _load(files[0])
    parts: Parts = {}
    for row, example in enumerate(stored_examples(files[0], labels, vectors)):
        split = _TISSUES.get(tissues[row], "train") if tissues else UNSPLIT
        parts.setdefault(split, []).append(example)
    return _name_shared_types({split: _large_classes(part) for split, part in parts.items()})


def _load(path: Path) -> tuple[list[str], list[str] | None, np.ndarray]:
    h5py = import_extra("h5py", f"Reading {path}")
    with reading(path, "an .h5ad file"), h5py.File(path) as file:
        columns = (file["obs"].dtype.names or ()) if hasattr(file["obs"], "dtype") else file["obs"]
        key = next((key for key in _LABELS if key in columns), None)
        if key is None:
            raise UserError(f"{path} needs one of these columns in obs: {', '.join(_LABELS)}.")
        labels = _column(file, key)
        tissues = _column(file, "tissue") if key == _TABULA_MURIS else None
        matrix = _matrix(file["X"], path)
        if {len(labels), len(tissues or labels)} != {matrix.shape[0]}:
            raise UserError(f"X and obs in {path} have different numbers of cells.")
        rows = np.flatnonzero([label not in ("", "nan", "NA") for label in labels])
        matrix = matrix[rows]
        if tissues and matrix.shape[1] > _WHOLE_GENOME and matrix.min() >= 0:
            from protodiff_jax.data.expression import prepare_counts

            kept, matrix = prepare_counts(matrix)
            rows = rows[kept]
            logger.info("Kept %d cells and %d variable genes of %s.", *matrix.shape, path)
        _check_size(matrix.shape, path)
        vectors = vector_array(matrix.toarray() if hasattr(matrix, "nnz") else matrix, path, "X")
    return [labels[row] for row in rows], tissues and [tissues[row] for row in rows], vectors


def _column(file: Any, key: str) -> list[str]:
    """A column of `obs`. Each generation of AnnData keeps a categorical's names elsewhere."""
    column = file["obs"][key]
    if hasattr(column, "keys"):
        values, names = (
            (column["codes"], column["categories"]) if "codes" in column else (column, None)
        )
    else:
        values = column
        names = file.get(f"obs/__categories/{key}") or file.get(f"uns/{key}_categories")
    if names is None:
        return _strings(values)
    known = _strings(names)
    return [known[code] if code >= 0 else "" for code in values[...].tolist()]


def _strings(stored: Any) -> list[str]:
    values = stored["values"] if hasattr(stored, "keys") else stored  # A nullable array.
    return [as_text(value) for value in values[...].tolist()]


def _matrix(stored: Any, path: Path) -> Any:
    from scipy import sparse

    if hasattr(stored, "shape"):
        _check_size(stored.shape, path)
        return stored[...]
    _check_size(stored["data"].shape, path)
    form = as_text(stored.attrs.get("encoding-type") or stored.attrs["h5sparse_format"])
    shape = stored.attrs["shape" if "shape" in stored.attrs else "h5sparse_shape"]
    arrays = tuple(stored[key][...] for key in ("data", "indices", "indptr"))
    matrix = (sparse.csc_array if "csc" in form else sparse.csr_array)(arrays, tuple(shape))
    matrix.check_format()  # SciPy trusts indices, and crashes on bad ones.
    return matrix.tocsr()


def _check_size(shape: tuple[int, ...], path: Path) -> None:
    if np.prod(shape, dtype=float) > MAX_VALUES:
        raise UserError(f"X in {path} has more than {MAX_VALUES:,} values. Keep fewer genes.")


def _large_classes(examples: list[Example]) -> list[Example]:
    sizes = Counter(example.label for example in examples)
    if small := sum(size < FEWEST_CELLS for size in sizes.values()):
        logger.info("Left out %s with under %d cells.", counted(small, "cell type"), FEWEST_CELLS)
    return [example for example in examples if sizes[example.label] >= FEWEST_CELLS]


def _name_shared_types(parts: Parts) -> Parts:
    """The benchmark holds out tissues, so one cell type can be a class of several splits."""
    owners = Counter(label for part in parts.values() for label in {each.label for each in part})
    if shared := sum(count > 1 for count in owners.values()):
        logger.warning("The tissues of different splits share %s.", counted(shared, "cell type"))
    return {
        split: [
            each._replace(label=f"{each.label} ({split})") if owners[each.label] > 1 else each
            for each in part
        ]
        for split, part in parts.items()
    }
