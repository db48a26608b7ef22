"""Per-cell quality metrics: total counts and detected features."""

import logging
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from totalvi.data import Container
from totalvi.data.dataset import match_protein_rows
from totalvi.data.matrix import NamedMatrix, iterate_gene_chunks, load_table
from totalvi.data.setup import get_protein_matrix
from totalvi.pp._counts import Counts, check_writable, find_counts

logger = logging.getLogger(__name__)

# Cell Ranger prefixes the genome name if there are several genomes, and R converts "-" to ".".
_MITO_GENE_PATTERN = r"(?i)(?:\w+_)?mt[-.:_]"
_SYMBOL_COLUMN_PATTERN = "(?i)symbol|name"
MEASURED_COUNT_COLUMN = "n_proteins_measured"


def _compute_rna_metrics(counts: Counts) -> dict[str, NDArray[Any]]:
    rna = counts.rna
    if rna.features.empty:
        names = "n_genes_by_counts", "total_counts", "pct_counts_mt"
        return dict.fromkeys(names, np.full(len(rna.cells), np.nan))
    spellings = [
        rna.features,
        *(
            column
            for _, column in load_table(counts.owner.var)
            .filter(regex=_SYMBOL_COLUMN_PATTERN)
            .items()
        ),
    ]
    is_mito = np.any(
        [pd.Index(names).map(str).str.match(_MITO_GENE_PATTERN) for names in spellings], axis=0
    )
    n_genes, total, mito = sums = np.zeros((3, len(rna.cells)))
    for positions, chunk in iterate_gene_chunks(rna, *map(np.arange, rna.values.shape)):
        sums[:, positions] = np.diff(chunk.indptr), chunk.sum(1), chunk @ is_mito
    return {
        "n_genes_by_counts": n_genes.astype(int),
        "total_counts": total,
        "pct_counts_mt": 100 * mito / np.where((total > 0) & is_mito.any(), total, np.nan),
    }


def _compute_protein_metrics(protein: NamedMatrix, cells: pd.Index) -> dict[str, NDArray[Any]]:
    n_detected, total, n_measured = sums = np.zeros((3, len(cells)))
    if 0 not in protein.values.shape:
        rows, columns = match_protein_rows(cells, protein), np.arange(len(protein.features))
        paired_indices = np.flatnonzero(rows >= 0)
        for positions, window, window_rows in protein.iterate_windows(rows[paired_indices]):
            chunk = window.read_counts(window_rows, columns, allow_nan=True)
            unmeasured = chunk.copy()
            unmeasured.data = np.isnan(chunk.data)
            chunk.data[unmeasured.data] = 0
            sums[:, paired_indices[positions]] = (
                (chunk > 0).sum(1),
                chunk.sum(1),
                len(columns) - unmeasured.sum(1),
            )
    sums[:2, n_measured == 0] = np.nan
    return {
        "n_proteins_by_counts": n_detected,
        "total_protein_counts": total,
        MEASURED_COUNT_COLUMN: n_measured.astype(int),
    }


def compute_qc_metrics(data: Container, counts: Counts) -> pd.DataFrame:
    """Return the table of :func:`qc_metrics`, reading a chunk of cells at a time."""
    protein, cells = get_protein_matrix(data, counts.setup, optional=True), counts.rna.cells
    return pd.DataFrame(
        _compute_rna_metrics(counts) | _compute_protein_metrics(protein, cells), cells
    )


def qc_metrics(
    mdata: Container,
    *,
    rna_layer: str | None = None,
    protein_layer: str | None = None,
    inplace: bool = True,
) -> pd.DataFrame:
    """Compute each cell's total counts and number of detected features, for RNA and protein.

    Parameters
    ----------
    mdata
        A MuData with raw counts, or an AnnData with the proteins in `obsm`.
    rna_layer, protein_layer
        The layers with the counts, if `.X` does not contain them.
    inplace
        Also write the columns to the RNA's `obs`.

    Returns
    -------
    ``n_genes_by_counts``, ``total_counts`` and ``pct_counts_mt`` as in scanpy, and
    ``n_proteins_by_counts``, ``total_protein_counts`` and ``n_proteins_measured``. The
    mitochondrial percentage is NaN if no gene starts with ``MT-``, in any letter case.

    Examples
    --------
    >>> import totalvi as tv
    >>> qc_metrics(tv.datasets.simulate(100, 50, 8))["n_proteins_measured"].unique().tolist()
    [8]
    """
    if inplace:
        check_writable(mdata)
    counts = find_counts(mdata, rna_layer, protein_layer)
    table = compute_qc_metrics(mdata, counts)
    if inplace:
        for name, column in table.items():
            counts.owner.obs[name] = column.to_numpy()
        logger.debug("Wrote %s to the RNA's obs.", ", ".join(table.columns))
    return table
