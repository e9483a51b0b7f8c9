"""AnnData's `.h5ad`: cells as vectors of gene expression, as in `tabula-muris-comet.h5ad`."""

import contextlib
import logging
import warnings
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from protodiff_jax.data.arrays import stored_examples, vector_array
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


def read(path: Path, label_column: str | None = None) -> Parts | None:
    """Tabula Muris is split by tissue; other files have no splits. Small classes are left out."""
    files = [file for file in files_at(path) if file.suffix.lower() == ".h5ad"]
    if not files:
        return None
    if len(files) > 1:
        raise UserError(f"{path} has several .h5ad files. Name one, as in --data={files[0]}.")
    labels, tissues, vectors = _load(files[0], [label_column] if label_column else _LABELS)
    parts: Parts = {}
    for row, example in enumerate(stored_examples(files[0], labels, vectors)):
        split = _TISSUES.get(tissues[row], "train") if tissues else UNSPLIT
        parts.setdefault(split, []).append(example)
    return _name_shared_types({split: _large_classes(part) for split, part in parts.items()})


def _load(path: Path, keys: Sequence[str]) -> tuple[list[str], list[str] | None, np.ndarray]:
    anndata = import_extra("anndata", f"Reading {path}")
    with reading(path, "an .h5ad file"):
        with warnings.catch_warnings(action="ignore"):  # It warns of every older format.
            cells = anndata.read_h5ad(path, backed="r")
        with contextlib.closing(cells.file):
            matrix = _matrix(cells.X, path)
        key = next((key for key in keys if key in cells.obs), None)
        if key is None:
            raise UserError(
                f"{path} has no {' or '.join(keys)} in obs. Give --label-column one of "
                f"{', '.join(cells.obs.columns[:12])}."
            )
        labels = cells.obs[key].to_numpy(str)
        rows = np.flatnonzero(~np.isin(labels, ("", "nan", "NA", "<NA>")))
        matrix = matrix[rows]
        is_tabula_muris = key == _TABULA_MURIS
        if is_tabula_muris and matrix.shape[1] > _WHOLE_GENOME and matrix.min() >= 0:
            from protodiff_jax.data.expression import prepare_counts

            kept, matrix = prepare_counts(matrix)
            rows = rows[kept]
            logger.info("Kept %d cells and %d variable genes of %s.", *matrix.shape, path)
        _check_size(matrix.shape, path)
        vectors = vector_array(matrix.toarray() if hasattr(matrix, "nnz") else matrix, path, "X")
        tissues = cells.obs["tissue"].iloc[rows].tolist() if is_tabula_muris else None
    return labels[rows].tolist(), tissues, vectors


def _matrix(stored: Any, path: Path) -> Any:
    """Reads X, dense or sparse, once its size is known to be within the limit."""
    if not hasattr(stored, "to_memory"):
        _check_size(stored.shape, path)
        return stored[...]
    _check_size(stored.group["data"].shape, path)
    matrix = stored.to_memory()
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
