"""Selection of the empty droplets in a raw matrix."""

import logging

import numpy as np
import pandas as pd
from anndata import AnnData
from numpy.typing import NDArray
from scipy import sparse

from totalvi.data.setup import is_on_disk
from totalvi.io._barcodes import get_counts, match_barcodes

logger = logging.getLogger(__name__)

_REFERENCE_CELL_RANK = 30
_MAX_EMPTY_DEPTH_FRACTION = 0.02
_MIN_CELL_DEPTH = 400  # Cell Ranger calls no cell below 500 UMIs, even for neutrophils.
_MAX_FOLD_FROM_MEDIAN = 5
_MIN_DROPLETS, _MAX_DROPLETS = 20, 10_000


def _sum_counts(adata: AnnData) -> NDArray[np.float64]:
    return np.asarray(get_counts(adata).sum(1), np.float64).ravel()


def _compute_max_empty_depth(depth: NDArray[np.float64]) -> float:
    """Return the maximum RNA total of an empty droplet, as a fraction of a top-ranked `depth`."""
    rank = min(_REFERENCE_CELL_RANK, len(depth) // 100 + 1)
    return _MAX_EMPTY_DEPTH_FRACTION * np.partition(depth, -rank)[-rank]


def is_unfiltered(rna: AnnData, *, is_named_unfiltered: bool) -> bool:
    """Return whether most barcodes have too little RNA to be cells.

    Unless the file name indicates it (`is_named_unfiltered`), 75% of the barcodes must be below
    the minimum depth of a called cell.
    """
    if is_on_disk(rna) or get_counts(rna) is None or not rna.n_obs:
        return False
    depth = _sum_counts(rna)
    if depth.min() < 0:  # Scaled values.
        return False
    if is_named_unfiltered:
        return bool(np.median(depth) <= _compute_max_empty_depth(depth))
    return bool(np.quantile(depth, 0.75) < min(_compute_max_empty_depth(depth), _MIN_CELL_DEPTH))


def select_cell_barcodes(rna: AnnData, *, is_named_unfiltered: bool) -> pd.Index:
    """Return the barcodes of `rna`, without the empty droplets if it is unfiltered."""
    if not is_unfiltered(rna, is_named_unfiltered=is_named_unfiltered):
        return rna.obs_names
    depth = _sum_counts(rna)
    return rna.obs_names[depth > _compute_max_empty_depth(depth)]


def _join_antibodies(tables: list[AnnData], barcodes: pd.Index) -> AnnData:
    """Return the counts of the `barcodes` that all `tables` have, with each antibody once."""
    indices = np.array([match_barcodes(table.obs_names, barcodes) for table in tables])
    is_shared = (indices >= 0).all(0)
    matrices = [
        sparse.csr_matrix(get_counts(table)[rows[is_shared]])
        for table, rows in zip(tables, indices, strict=True)
    ]
    names = pd.Index([name for table in tables for name in table.var_names])
    values = sparse.hstack(matrices, format="csr")[:, ~names.duplicated()]
    return AnnData(
        values, pd.DataFrame(index=barcodes[is_shared]), pd.DataFrame(index=names.unique())
    )


def select_empty_droplets(
    rna: AnnData, tables: list[AnnData], antibodies: pd.Index, cells: pd.Index | None
) -> AnnData | None:
    """Return the counts of `antibodies` in typical empty droplets of the unfiltered `rna`.

    `tables` contain the antibody counts, and `cells` are the called cells, if known. Most barcodes
    of a raw matrix are sequencing errors with one or two counts. Real droplets have most of the
    counts, so their totals are near the count-weighted median.
    """
    names = [name for table in tables for name in table.var_names]
    if not antibodies.isin(names).all() or any(
        get_counts(adata) is None for adata in (rna, *tables)
    ):
        logger.warning("No empty droplets are read: the raw matrix lacks the antibodies' counts.")
        return None
    depth = _sum_counts(rna)
    # If `cells` is known, the threshold only has to exclude uncalled cells and debris.
    is_empty = depth <= _compute_max_empty_depth(depth) * (1 if cells is None else 2.5)
    if cells is not None:
        is_empty &= ~rna.obs_names.isin(cells)
    protein = _join_antibodies(tables, rna.obs_names[is_empty])[:, antibodies]
    totals = _sum_counts(protein)
    rows = np.flatnonzero(totals > 0)
    if len(rows):
        clipped_totals = totals[rows].clip(
            max=np.sort(totals[rows])[-min(_MIN_DROPLETS, len(rows))]
        )
        weighted_median = np.quantile(
            clipped_totals, 0.5, weights=clipped_totals, method="inverted_cdf"
        )
        rows = rows[np.abs(np.log(totals[rows] / weighted_median)) < np.log(_MAX_FOLD_FROM_MEDIAN)]
    if len(rows) < _MIN_DROPLETS:
        logger.warning(
            "The raw matrix has too few empty droplets with protein counts: %d, of %d required.",
            *(len(rows), _MIN_DROPLETS),
        )
        return None
    rows = rows[:: -(-len(rows) // _MAX_DROPLETS)]
    logger.info("Kept %d empty droplets in uns['empty_droplets'], for `ambient=`.", len(rows))
    return protein[rows].copy()
