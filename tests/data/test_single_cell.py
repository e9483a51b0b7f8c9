"""`.h5ad` files in AnnData's oldest format and today's, and the preparation of raw counts."""

import numpy as np
import pytest
from scipy import sparse

from protodiff_jax.data import open_dataset
from protodiff_jax.data.expression import prepare_counts
from protodiff_jax.errors import UserError

anndata = pytest.importorskip("anndata")
h5py = pytest.importorskip("h5py")

CELLS = [
    *[("Liver", "hepatocyte")] * 20,
    *[("Spleen", "B cell"), ("Heart", "B cell")] * 10,
    *[("Liver", "rare")] * 19,
    *[("Lung", "pneumocyte")] * 21,
    *[("Marrow", "B cell")] * 20,
    *[("Marrow", "nan")] * 20,
]
VALUES = np.arange(3.0 * len(CELLS)).reshape(-1, 3)


def write_h5ad(path, generation, values=VALUES):
    keys = "tissue", "cell_ontology_class_reannotated"
    if generation != "0.6":
        matrix = {"csr": sparse.csr_matrix, "csc": sparse.csc_matrix, "dense": np.array}[generation]
        columns = dict(zip(keys, np.array(CELLS).T, strict=True))
        anndata.AnnData(matrix(values), columns).write_h5ad(path)
        return path
    with h5py.File(path, "w") as file:
        columns = [np.arange(len(CELLS)).astype("S")]
        for key, column in zip(keys, np.array(CELLS, "S").T, strict=True):
            file[f"uns/{key}_categories"], codes = np.unique(column, return_inverse=True)
            columns.append(codes)
        file["obs"] = np.rec.fromarrays(columns, names=("index", *keys))
        file["var"] = np.rec.fromarrays([np.arange(values.shape[1]).astype("S")], names="index")
        file["X"] = values
    return path


@pytest.mark.parametrize("generation", ["0.6", "csr", "csc", "dense"])
def test_tabula_muris_is_split_by_tissue(generation, tmp_path):
    write_h5ad(tmp_path / "tabula-muris-comet.h5ad", generation)
    splits = open_dataset(tmp_path).splits
    assert {name: split.classes for name, split in splits.items()} == {
        "train": ("B cell (train)", "hepatocyte"),
        "val": ("pneumocyte",),
        "test": ("B cell (test)",),
    }
    np.testing.assert_array_equal(splits["train"].vectors, [*VALUES[20:40], *VALUES[:20]])


def test_indices_past_the_matrix_are_refused(tmp_path):
    path = write_h5ad(tmp_path / "cells.h5ad", "csr")
    with h5py.File(path, "r+") as file:
        file["X/indices"][0] = 10**8
    with pytest.raises(UserError, match="cells.h5ad is cut off or damaged"):
        open_dataset(path)


def raw_counts(genes):
    """Genes of equal mean, of which the first five are on in half of the cells."""
    counts = np.random.default_rng(0).poisson(10, (len(CELLS), genes))
    counts[:, :5] = 20 * (np.arange(len(CELLS)) % 2)[:, None]
    counts[:, 5] = 5000  # So that the other genes share one bin of means.
    counts[0] = 0
    return counts


def test_raw_counts_keep_good_cells_and_standardise_variable_genes():
    rows, values = prepare_counts(raw_counts(600))
    assert rows.tolist() == list(range(1, len(CELLS)))
    np.testing.assert_array_equal(values[:, :5] > 0, np.tile(rows[:, None] % 2, 5))
    assert values.shape[1] < 200
    np.testing.assert_allclose(values.mean(axis=0), 0, atol=1e-4)
    np.testing.assert_allclose(values.std(axis=0, ddof=1), 1, atol=1e-4)


def test_a_whole_genome_file_is_prepared(tmp_path):
    splits = open_dataset(write_h5ad(tmp_path / "raw.h5ad", "csr", raw_counts(10_001))).splits
    assert splits["train"].classes == ("B cell (train)",)  # The empty cell left 19 hepatocytes.
    assert splits["train"].vectors.shape[1] < 5000
