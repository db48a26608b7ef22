"""Selection of the genes to model (Methods 4.6)."""

import logging
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from numpy.typing import NDArray
from scipy import sparse

from totalvi._utils.names import get_indices, to_name_list
from totalvi.data import Container, keys
from totalvi.data.setup import describe_antigens, get_protein_matrix
from totalvi.pp._counts import Counts, check_writable, find_counts, get_batch_codes

logger = logging.getLogger(__name__)

_MIN_CELLS_PER_BATCH = 50
_MAX_CELLS_FROM_DISK = 50_000


def _find_encoding_genes(data: Container, counts: Counts) -> pd.Series:
    protein = get_protein_matrix(data, counts.setup, optional=True)
    if protein.features.empty or not protein.is_named:
        return pd.Series([], dtype=str)
    return describe_antigens(data, counts.setup, protein.features, include_isoforms=True)["gene"]


def _compute_standardized_variance(counts: sparse.csr_matrix, span: float) -> NDArray[np.float64]:
    """Return each gene's variance of clipped z-scores, whose scale is a trend in the mean."""
    from skmisc.loess import loess

    cell_count, gene_count = counts.shape

    def sum_by_gene(values: NDArray[Any]) -> NDArray[Any]:
        return np.bincount(counts.indices, values, gene_count)

    values = counts.data.astype(np.float64)
    mean = sum_by_gene(values) / cell_count
    variance = (sum_by_gene(values**2) - cell_count * mean**2) / (cell_count - 1)
    is_varying, expected = variance > 0, np.ones(gene_count)
    trend = loess(np.log10(mean[is_varying]), np.log10(variance[is_varying]), span=span, degree=2)
    trend.fit()
    expected[is_varying] = 10**trend.outputs.fitted_values
    values = np.minimum(values, (mean + np.sqrt(expected * cell_count))[counts.indices])
    squares = cell_count * mean**2 + sum_by_gene(values**2) - 2 * mean * sum_by_gene(values)
    return squares / ((cell_count - 1) * expected)


def _select_variable_genes(rna: AnnData, batch: pd.Series, n_genes: int) -> pd.Index:
    """Rank by Seurat v3: first by the batches in which a gene is variable, then by median rank.

    scanpy's implementation gives the same genes, but compiles for seconds in every process.
    """
    is_large_batch = batch.map(batch.value_counts()) >= _MIN_CELLS_PER_BATCH
    groups = batch.where(is_large_batch) if is_large_batch.any() else batch * 0
    variances = []
    for rows in groups.groupby(groups).indices.values():
        try:
            variances.append(_compute_standardized_variance(rna.X[rows], span=0.3))
        except ValueError:  # With few cells, too many genes have equal means for a small span.
            variances.append(_compute_standardized_variance(rna.X[rows], span=1))
    ranks = np.ma.masked_greater_equal(
        np.argsort(-np.array(variances), kind="stable").argsort(), n_genes
    )
    median_ranks = np.ma.median(ranks, axis=0).filled(np.inf)
    return rna.var_names[np.lexsort([median_ranks, -ranks.count(0)])[:n_genes]]


def select_genes(
    mdata: Container,
    n_top_genes: int = 4_000,
    *,
    batch_key: str | None = None,
    min_cells: int = 4,
    keep: Any = None,
    rna_layer: str | None = None,
    inplace: bool = True,
) -> pd.Series | None:
    """Mark the genes to model in the RNA's ``var["highly_variable"]``. No gene or cell is removed.

    Selects the most variable genes by the Seurat v3 method, and those that encode the panel's
    proteins. For large data on disk, a random sample of 50,000 cells is used.

    Parameters
    ----------
    mdata
        A MuData with raw counts, or an AnnData with the proteins in `obsm`.
    n_top_genes
        The number of variable genes. If there are at most `n_top_genes` genes, all are selected.
    batch_key
        Rank within each batch of 50 cells or more, and prefer genes that vary in many.
    min_cells
        Exclude genes that are detected in fewer than `min_cells` cells.
    keep
        Genes to mark regardless of their counts.
    rna_layer
        The layer with the counts, if `.X` does not contain them.
    inplace
        If false, return the boolean mask and do not modify `mdata`.

    Returns
    -------
    `None`, or with `inplace=False` whether each gene is selected.

    Examples
    --------
    >>> import totalvi as tv
    >>> mdata = tv.datasets.simulate(200, 300, 8)
    >>> select_genes(mdata, 100, keep="gene7")
    >>> bool(mdata["rna"].var.loc["gene7", "highly_variable"])
    True
    """
    if n_top_genes < 1:
        raise ValueError(f"`n_top_genes` must be at least 1, got {n_top_genes}.")
    if inplace:
        check_writable(mdata)
    counts = find_counts(mdata, rna_layer)
    rows = np.arange(len(counts.rna.cells))
    if counts.rna.is_streamed:
        rows = np.sort(np.random.default_rng(0).permutation(rows)[:_MAX_CELLS_FROM_DISK])
    rna, genes = counts.read_rna(rows), counts.rna.features
    requested_genes = genes[
        get_indices(to_name_list(keep), genes, error_prefix="Unknown genes in `keep`")
    ]
    batch = get_batch_codes(mdata, batch_key, rna.obs_names)
    is_detected = np.bincount(rna.X.indices, minlength=rna.n_vars) >= max(min_cells, 1)
    if not is_detected.any():
        raise ValueError(f"No gene is detected in at least {min_cells} cells. Lower `min_cells`.")
    variable_genes = genes[is_detected]
    if len(variable_genes) > n_top_genes:
        variable_genes = _select_variable_genes(rna[:, is_detected].copy(), batch, n_top_genes)
    is_encoding = is_detected & genes.isin(_find_encoding_genes(mdata, counts))
    is_selected = pd.Series(
        genes.isin(variable_genes) | is_encoding | genes.isin(requested_genes), genes
    )
    if not inplace:
        return is_selected.rename(keys.HIGHLY_VARIABLE)
    counts.owner.var[keys.HIGHLY_VARIABLE] = is_selected.to_numpy()
    logger.info(
        "Marked %d of %d genes as highly variable, with %d that encode the panel. %d were "
        "detected in fewer than %d cells. No cell was removed.",
        *(is_selected.sum(), len(is_selected), is_encoding.sum(), (~is_detected).sum(), min_cells),
    )
    return None
