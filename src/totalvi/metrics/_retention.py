"""Retention of within-batch structure after integration."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse

from totalvi._utils.names import get_indices, to_name_list
from totalvi.metrics._inputs import align_rows, find_neighbor_indices, get_batch_rows, to_data_frame


def _compute_autocorrelation(
    values: NDArray[np.float64], latent: pd.DataFrame, n_neighbors: int
) -> float:
    """Return the mean over standardized features of Σ wᵢⱼxᵢxⱼ / √Σ wᵢⱼ², for pairs i < j."""
    n_cells = len(values)
    neighbor_indices = find_neighbor_indices(latent, np.arange(n_cells), n_neighbors)
    graph = sparse.csr_array(
        (
            np.ones(neighbor_indices.size),
            neighbor_indices.ravel(),
            n_neighbors * np.arange(n_cells + 1),
        ),
        (n_cells, n_cells),
    )
    weight_norm = np.sqrt((graph + graph.T).power(2).sum() / 2)
    return float((values * (graph @ values)).sum(0).mean() / weight_norm)


def feature_retention(
    values: Any, latent: Any, batch: Any, *, separate: Mapping[Any, Any], n_neighbors: int = 30
) -> float:
    """Return the change in the features' autocorrelation from separate to integrated latents.

    A negative value means that `latent` mixes cells that are distinct in `separate`. The
    autocorrelation is Hotspot's Z score (DeTomaso and Yosef, 2021) on the unweighted
    nearest-neighbor graph. It is averaged over features and then over batches, and grows with the
    square root of a batch's cell count.

    Parameters
    ----------
    values
        Cells x features: log-normalized RNA and log protein, not corrected for batch. A feature
        that is constant or has NaN in a batch is excluded for that batch.
    latent
        The integrated latent representation of those cells.
    batch
        The batch of each cell.
    separate
        For each batch, the latent representation of its cells from a fit to them alone.
    n_neighbors
        The number of neighbors of a cell in the graph. They are approximate in a batch of over
        25,000 cells.

    Returns
    -------
    The mean change. Higher is better.

    Examples
    --------
    >>> protein, batch = mdata["prot"].to_df(), mdata["rna"].obs["batch"]
    >>> groups = protein.groupby(batch, observed=True)
    >>> separate = {name: np.log1p(counts) for name, counts in groups}
    >>> score = feature_retention(protein, mdata.obsm["X_totalvi"], batch, separate=separate)
    """
    table = to_data_frame(values, "values")
    joint_latent = align_rows(table.index, to_data_frame(latent, "latent"), "latent")
    batches = get_batch_rows(table.index, batch)
    separate_indices = get_indices(
        to_name_list(batches), to_name_list(separate), error_prefix="`separate` lacks batches"
    )
    differences = []
    for (label, rows), separate_index in zip(batches.items(), separate_indices, strict=True):
        parameter = f"separate[{label!r}]"
        cell_names = table.index[rows]
        if isinstance(table.index, pd.RangeIndex):
            cell_names = pd.RangeIndex(len(rows))
        separate_latent = align_rows(
            cell_names, to_data_frame(list(separate.values())[separate_index], parameter), parameter
        )
        batch_values = table.iloc[rows].to_numpy(np.float64)
        batch_values = batch_values[:, np.ptp(batch_values, axis=0) > 0]
        if not batch_values.size:
            raise ValueError(
                f"Every feature in `values` is constant or has NaN in batch {label!r}."
            )
        batch_values = (batch_values - batch_values.mean(0)) / batch_values.std(0)
        differences.append(
            _compute_autocorrelation(batch_values, joint_latent.iloc[rows], n_neighbors)
            - _compute_autocorrelation(batch_values, separate_latent, n_neighbors)
        )
    return float(np.mean(differences))
