"""From raw single-cell counts to vectors, by the recipe of the Tabula Muris few-shot benchmark."""

from typing import Any

import numpy as np
from scipy import sparse


def prepare_counts(counts: Any) -> tuple[np.ndarray, np.ndarray]:
    """The rows of the cells that pass quality control, and their standardised variable genes.

    A gene needs 5 cells, and a cell 5,000 counts over 500 genes. Each cell is scaled to 10,000
    counts. The variable genes' logarithms are standardised and clipped at 10.
    """
    counts = sparse.csr_array(counts, dtype=np.float32)
    counts = counts[:, np.flatnonzero((counts > 0).sum(axis=0) >= 5)]
    totals = counts.sum(axis=1)
    rows = np.flatnonzero((totals >= 5000) & ((counts > 0).sum(axis=1) >= 500))
    if len(rows) < 2:
        raise ValueError("fewer than two cells have 5,000 counts")
    scaled = sparse.diags_array(1e4 / totals[rows]) @ counts[rows]
    values = np.log1p(scaled[:, np.flatnonzero(_is_variable(scaled))].toarray())
    values -= values.mean(axis=0, dtype=np.float64)
    values /= values.std(axis=0, ddof=1, dtype=np.float64)
    return rows, values.clip(-10, 10, out=values)


def _is_variable(scaled: Any) -> np.ndarray:
    """Seurat's rule: a gene's dispersion stands out among the genes of similar mean."""
    cells = scaled.shape[0]
    mean = scaled.sum(axis=0, dtype=np.float64) / cells
    variance = (scaled.power(2).sum(axis=0, dtype=np.float64) - cells * mean**2) / (cells - 1)
    varies = variance > 0
    dispersion = np.log(np.divide(variance, mean, out=np.ones_like(mean), where=varies))
    level = np.log1p(mean)
    bins = np.digitize(level, np.linspace(level.min(), level.max(), 21)[1:-1], right=True)
    score = np.zeros_like(mean)
    for members in (varies & (bins == number) for number in range(20)):
        peers = dispersion[members]
        spread = peers.std(ddof=1) if len(peers) > 1 else 0
        score[members] = (peers - peers.mean()) / spread if spread else len(peers) == 1
    return (score > 0.5) & (level > 0.0125) & (level < 10)
