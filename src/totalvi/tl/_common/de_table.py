"""Validation of a user's table of differential expression against the groups of cells."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse

from totalvi._utils.names import format_label, format_names
from totalvi.data import CellData
from totalvi.data.dataset import read_groups, select_cells
from totalvi.model import DataContext

_REQUIRED_COLUMNS = [
    *("group1", "group2", "feature", "modality", "n_cells1", "n_cells2"),
    *("lfc_median", "bayes_factor", "proba_not_de"),
]
_CHUNK_SIZE = 4_096
_REST = "Rest"


def _sum_by_group(cells: CellData, groups: pd.Categorical) -> NDArray[np.float64]:
    """Return (measured cells, counts, cells with a count) x groups x features."""
    arrays, n_groups = cells.arrays, len(groups.categories)
    available_genes = cells.schema.available[:, : len(cells.schema.genes)]
    totals = np.zeros((3, n_groups, len(cells.schema.features)))
    labeled_rows = np.flatnonzero(groups.codes >= 0)
    for start in range(0, len(labeled_rows), _CHUNK_SIZE):
        rows = labeled_rows[start : start + _CHUNK_SIZE]
        membership = sparse.csr_array(
            (np.ones(len(rows)), (groups.codes[rows], np.arange(len(rows)))), (n_groups, len(rows))
        )
        batch_sizes = membership @ (
            np.eye(len(available_genes))[arrays.batch_index[rows]] * cells.has_rna[rows, None]
        )
        totals[0] += np.hstack([batch_sizes @ available_genes, membership @ arrays.measured[rows]])
        counts = sparse.hstack([arrays.rna[rows], sparse.csr_array(arrays.protein[rows])], "csr")
        totals[1:] += [(membership @ values).toarray() for values in (counts, counts.sign())]
    return totals


def _resolve_comparison(labels: pd.Index, group1: str, group2: str) -> list[NDArray[np.bool_]]:
    """Return a mask over `labels` for each side of a comparison."""
    if group2 == _REST and group2 not in labels:
        return [labels == group1, labels != group1]
    return [labels == group1, np.array([f" + {label} + " in f" + {group2} + " for label in labels])]


def validate_de_table(
    context: DataContext, de: pd.DataFrame, groupby: str, subset_idx: Any = None
) -> pd.DataFrame:
    """Return a copy of `de` with detection rates, after checking that it matches `groupby`.

    Clusterings share their labels, so the table's raw means are compared with the cells'. A table
    from ``all_stats=False`` has none, and its group sizes are compared instead.
    """
    if missing_columns := [name for name in _REQUIRED_COLUMNS if name not in de]:
        raise ValueError(
            f"`de` lacks the columns {format_names(missing_columns)}. Pass the result of "
            "`differential_expression`, or omit `de`."
        )
    mdata, cells = context.container, context.cells
    groups = read_groups(mdata, groupby, cells.names)
    if subset_idx is not None:
        selected_rows = select_cells(mdata, cells, subset_idx, argument="subset_idx")
        groups[~np.isin(np.arange(len(cells)), selected_rows)] = None
    totals = _sum_by_group(cells, groups)
    batch_sizes = np.zeros((len(groups.categories) + 1, len(cells.schema.available)))
    np.add.at(batch_sizes, (groups.codes, cells.arrays.batch_index), 1)  # Last row: unlabeled.

    table = de.assign(group1=de["group1"].map(format_label), group2=de["group2"].map(format_label))
    identifiers = ["modality", "feature"]
    feature_indices = pd.MultiIndex.from_frame(cells.schema.features[identifiers]).get_indexer(
        pd.MultiIndex.from_frame(table[identifiers].astype(str))
    )
    if (feature_indices < 0).any():
        unknown_features = format_names(table["feature"][feature_indices < 0].unique())
        raise ValueError(f"`de` has features that the model lacks: {unknown_features}.")
    detection_rates = np.zeros((2, len(table)))
    comparisons = table.groupby(["group1", "group2"], observed=True).indices
    for (group1, group2), rows in comparisons.items():
        masks = _resolve_comparison(groups.categories, group1, group2)
        sizes = [batch_sizes[:-1][mask].sum(0) for mask in masks]
        for side, mask in enumerate(masks):
            n_measured, *sums = totals[:, mask].sum(1)[:, feature_indices[rows]]
            means, detection_rates[side, rows] = sums / np.where(n_measured, n_measured, np.nan)
            if (column := f"raw_mean{side + 1}") in table:
                matches = np.allclose(table[column].iloc[rows], means, rtol=1e-4, equal_nan=True)
            else:  # The default test counts only cells in the batches that have both groups.
                expected = [sizes[side].sum(), sizes[side] @ (sizes[1 - side] > 0), *n_measured]
                matches = table[f"n_cells{side + 1}"].iloc[rows].max() in expected
            if not (matches and mask.any()):
                raise ValueError(
                    f"`de` compares other groups than those of obs[{groupby!r}]: its comparison of "
                    f"{group1!r} with {group2!r} uses different cells. Check `groupby`, pass the "
                    "`subset_idx` that the table was computed with, or omit `de`."
                )
    for side, rates in enumerate(detection_rates, 1):
        if (column := f"non_zeros_proportion{side}") not in table:
            table[column] = rates
    return table
