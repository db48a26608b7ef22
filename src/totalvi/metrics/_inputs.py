"""Validation and alignment of the metrics' inputs: per-cell tables and batch labels."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse

from totalvi._utils.names import format_names, get_indices
from totalvi._utils.neighbors import find_nearest_neighbors


def to_data_frame(values: Any, parameter: str) -> pd.DataFrame:
    """Convert `values` (a DataFrame, an array or a sparse matrix) to a DataFrame."""
    if np.ndim(values) != 2:
        raise ValueError(
            f"`{parameter}` must be a matrix with one row per cell, got ndim={np.ndim(values)}."
        )
    return pd.DataFrame(values.toarray() if sparse.issparse(values) else values, copy=False)


def align_rows(cell_names: pd.Index, table: pd.DataFrame | pd.Series, parameter: str) -> Any:
    """Align `table` to `cell_names`: by name if both have names, otherwise by position."""
    if cell_names.equals(table.index):
        return table
    if not isinstance(cell_names, pd.RangeIndex) and not isinstance(table.index, pd.RangeIndex):
        if not table.index.is_unique:
            duplicates = format_names(table.index[table.index.duplicated()].unique())
            raise ValueError(
                f"`{parameter}` has duplicate cell names: {duplicates}. Make them unique."
            )
        return table.iloc[
            get_indices(cell_names, table.index, error_prefix=f"`{parameter}` lacks cells")
        ]
    if len(table) != len(cell_names):
        raise ValueError(f"`{parameter}` has {len(table):,} rows for {len(cell_names):,} cells.")
    return table


def get_batch_rows(cell_names: pd.Index, batch: Any) -> dict[Any, NDArray[np.intp]]:
    """Return the row indices for each label in `batch`."""
    if isinstance(batch, str):
        raise TypeError(
            f"`batch` must have one label per cell, got the string {batch!r}. "
            f"Pass `adata.obs[{batch!r}]`."
        )
    codes, labels = pd.factorize(align_rows(cell_names, pd.Series(batch), "batch"))
    if (codes < 0).any():
        raise ValueError(
            f"`batch` is missing (NaN) for {(codes < 0).sum():,} cells. "
            "Assign them a batch, or remove them."
        )
    if len(labels) < 2:
        raise ValueError(
            f"`batch` must have two or more distinct labels, got {format_names(labels)}."
        )
    return {label: np.flatnonzero(codes == code) for code, label in enumerate(labels)}


def find_neighbor_indices(
    latent: pd.DataFrame, rows: NDArray[np.intp], n_neighbors: int
) -> NDArray[np.intp]:
    """Return the `n_neighbors` nearest cells to each of `rows`, excluding the cell itself."""
    points = latent.to_numpy(np.float64)
    if not np.isfinite(points).all():
        raise ValueError(
            f"The latent representation has {(~np.isfinite(points)).sum():,} NaN or infinite "
            "values. Remove the cells without RNA."
        )
    if not 0 < n_neighbors < len(points):
        raise ValueError(
            f"`n_neighbors` must be in [1, {len(points) - 1}] for {len(points)} cells, "
            f"got {n_neighbors}."
        )
    _, indices = find_nearest_neighbors(points, points[rows], n_neighbors + 1)
    # Among identical cells, a cell need not be its own first neighbor.
    self_last_order = (indices == rows[:, None]).argsort(axis=1, kind="stable")
    return np.take_along_axis(indices, self_last_order[:, :-1], axis=1)
