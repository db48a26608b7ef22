"""Batch mixing in the latent space and in each feature."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import rel_entr

from totalvi.metrics._inputs import find_neighbor_indices, get_batch_rows, to_data_frame

_MAX_SCORED_CELLS = 20_000


def _get_batch_codes(cell_names: pd.Index, batch: Any) -> NDArray[np.intp]:
    codes = np.empty(len(cell_names), np.intp)
    for code, rows in enumerate(get_batch_rows(cell_names, batch).values()):
        codes[rows] = code
    return codes


def latent_mixing(latent: Any, batch: Any, *, n_neighbors: int = 100) -> float:
    """Return the mean of -KL(p ‖ q) over cells (Equation 33). Zero is perfect mixing.

    p is the fraction of each batch among a cell's nearest neighbors, and q among all cells.
    Above 20,000 cells, the mean is over a fixed random sample of 20,000.

    Parameters
    ----------
    latent
        Cells x dimensions, such as ``mdata.obsm["X_totalvi"]``.
    batch
        The batch of each cell.
    n_neighbors
        The number of neighbors, excluding the cell itself.

    Returns
    -------
    The score, which is at most zero.

    Examples
    --------
    >>> round(latent_mixing([[0], [1], [8], [9]], ["a", "a", "b", "b"], n_neighbors=1), 3)
    -0.693
    """
    table = to_data_frame(latent, "latent")
    codes = _get_batch_codes(table.index, batch)
    batch_fractions = np.bincount(codes) / len(codes)
    scored_rows = np.random.default_rng(0).permutation(len(table))[:_MAX_SCORED_CELLS]
    neighbor_counts = [
        np.bincount(neighbor_codes, minlength=len(batch_fractions))
        for neighbor_codes in codes[find_neighbor_indices(table, scored_rows, n_neighbors)]
    ]
    return -float(rel_entr(np.divide(neighbor_counts, n_neighbors), batch_fractions).sum(1).mean())


def measurement_mixing(values: Any, batch: Any, *, normalize: bool = False) -> pd.Series:
    """Return min(U₁, U₂) of the Mann-Whitney test between batches, for each feature.

    Higher is better. With more than two batches it is the mean over pairs. NaN values are
    excluded, and the result is NaN for a feature measured in fewer than two batches.

    Parameters
    ----------
    values
        Cells x features, corrected for batch.
    batch
        The batch of each cell.
    normalize
        Divide by N₁N₂/2, the maximum, so that data sets can be compared.

    Returns
    -------
    The scores, by feature.

    Examples
    --------
    >>> measurement_mixing([[1, 1], [2, 4], [3, 2], [4, 3]], ["a", "a", "b", "b"]).tolist()
    [0.0, 2.0]
    """
    table = to_data_frame(values, "values")
    codes = _get_batch_codes(table.index, batch)

    def score_feature(feature: pd.Series) -> float:
        column = feature.to_numpy(np.float64)
        valid_rows = np.flatnonzero(~np.isnan(column))
        order = valid_rows[column[valid_rows].argsort()]
        sorted_values, sorted_codes = column[order], np.unique(codes[order], return_inverse=True)[1]
        batch_sizes = np.bincount(sorted_codes)
        if len(batch_sizes) < 2:
            return np.nan
        left_indices, right_indices = (
            sorted_values.searchsorted(sorted_values, side) for side in ("left", "right")
        )
        u_statistics = np.empty((len(batch_sizes), len(batch_sizes)))
        for other_code, row in enumerate(u_statistics):
            cumulative_counts = np.append(0, (sorted_codes == other_code).cumsum())
            doubled_counts = cumulative_counts[left_indices] + cumulative_counts[right_indices]
            row[:] = np.bincount(sorted_codes, doubled_counts) / 2  # Each tie adds 1/2 to U.
        scores = np.minimum(u_statistics, u_statistics.T) / (
            np.outer(batch_sizes, batch_sizes) / 2 if normalize else 1
        )
        return float(scores[np.triu_indices(len(batch_sizes), 1)].mean())

    scores = [score_feature(feature) for _, feature in table.items()]
    return pd.Series(scores, index=table.columns, name="measurement_mixing")
