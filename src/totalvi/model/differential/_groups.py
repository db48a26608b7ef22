"""Conversion of the arguments of `differential_expression` to the sets of cells to compare."""

import reprlib
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from numpy.typing import NDArray

from totalvi._utils.names import format_names, get_indices, to_name_list
from totalvi.data import CellData, Container
from totalvi.data.dataset import read_groups, select_cells, select_remaining_cells

REST_LABEL = "Rest"


@dataclass(frozen=True)
class Groups:
    """Cells in disjoint partitions, and the comparisons between unions of partitions."""

    rows: NDArray[np.intp]
    partition: NDArray[np.intp]
    """The partition index of each of `rows`."""
    membership: NDArray[np.bool_]
    """2 x comparisons x partitions: whether the partition is in that group of the comparison."""
    names: list[tuple[str, str]]
    sample_index: NDArray[np.intp]
    """The biological replicate of each of `rows`."""
    uses_samples: NDArray[np.bool_]
    """For each comparison, whether samples are the replicates, and not cells."""

    @property
    def n_partitions(self) -> int:
        """The number of partitions."""
        return self.membership.shape[2]

    def select_comparisons(self, comparisons: list[int]) -> "Groups":
        """Return the groups of `comparisons`, with only their cells."""
        membership = self.membership[:, comparisons]
        is_included = np.isin(self.partition, membership.nonzero()[2])
        names = [self.names[comparison] for comparison in comparisons]
        return Groups(
            self.rows[is_included],
            self.partition[is_included],
            membership,
            names,
            self.sample_index[is_included],
            self.uses_samples[comparisons],
        )

    def count_cells(self, codes: NDArray[np.integer], level_count: int) -> NDArray[np.float64]:
        """Return 2 x comparisons x levels: each group's cells, by the `codes` of `rows`."""
        indices = self.partition * level_count + codes
        counts = np.bincount(indices, minlength=self.n_partitions * level_count)
        return self.membership @ counts.reshape(-1, level_count).astype(float)

    def get_group_rows(self, comparison: int) -> list[NDArray[np.intp]]:
        """Return the rows of the two groups of a comparison."""
        return [
            self.rows[is_member[self.partition]] for is_member in self.membership[:, comparison]
        ]


def _partition_by_indices(
    container: Container, cells: CellData, idx1: Any, idx2: Any
) -> tuple[list[str], NDArray[np.intp]]:
    first_rows = select_cells(container, cells, idx1, argument="idx1")
    partition = np.full(len(cells), -1)
    if idx2 is None:  # The rest excludes cells that were filtered out after training.
        partition[cells.names.isin(select_remaining_cells(container, cells).names)] = 1
    else:
        partition[select_cells(container, cells, idx2, argument="idx2")] = 1
        if len(overlap := first_rows[partition[first_rows] == 1]):
            raise ValueError(
                f"Cells {format_names(cells.names[overlap])} are in both `idx1` and `idx2`. "
                "Remove each from one of them."
            )
    partition[first_rows] = 0
    return ["one", "two"], partition


def _read_group_labels(
    container: Container, groupby: str | pd.Series, cell_names: pd.Index
) -> pd.Categorical:
    if not isinstance(groupby, pd.Series):
        return read_groups(container, groupby, cell_names)
    if not (groupby.index.is_unique and groupby.index.isin(cell_names).any()):
        raise ValueError(
            "A Series as `groupby` must have unique cell names as its index, "
            f"got {format_names(groupby.index)}."
        )
    return read_groups(AnnData(obs=groupby.to_frame("groupby")), "groupby", cell_names)


def resolve_groups(
    container: Container,
    cells: CellData,
    *,
    groupby: str | pd.Series | None,
    group1: Any,
    group2: Any,
    idx1: Any,
    idx2: Any,
    subset_idx: Any,
) -> Groups:
    """Return the groups that the arguments select. Unlabeled cells are in no group or the rest."""
    if idx1 is not None:
        for name, value in {"groupby": groupby, "group1": group1, "group2": group2}.items():
            if value is not None:
                raise ValueError(
                    f"`{name}` must be None if `idx1` is passed, got {reprlib.repr(value)}. "
                    "Pass either `groupby` and its groups, or `idx1` and `idx2`."
                )
        labels, partition = _partition_by_indices(container, cells, idx1, idx2)
        group1, group2 = "one", None if idx2 is None else "two"
    elif idx2 is not None:
        raise ValueError("`idx2` requires `idx1`, got `idx1=None`. Pass both, or only `groupby`.")
    elif groupby is None:
        raise ValueError(
            "`groupby` and `idx1` are both None. Pass `groupby`, a column of `obs`, or `idx1` "
            "and optionally `idx2`."
        )
    else:
        column = _read_group_labels(container, groupby, cells.names)
        labels, partition = column.categories.tolist(), column.codes.astype(np.intp)
    if subset_idx is not None:
        subset = select_cells(container, cells, subset_idx, argument="subset_idx")
        partition[~np.isin(np.arange(len(cells)), subset)] = -1
    has_cells = np.isin(np.arange(len(labels)), partition)

    def get_label_indices(names: Any, argument: str) -> NDArray[np.intp]:
        indices = get_indices(
            to_name_list(names), labels, error_prefix=f"`{argument}` is not among the groups"
        )
        return pd.unique(indices)

    is_group2 = np.isin(np.arange(len(labels)), get_label_indices(group2, "group2"))
    group1_indices = (
        np.flatnonzero(has_cells & ~is_group2)
        if group1 is None
        else get_label_indices(group1, "group1")
    )
    is_group1 = group1_indices[:, None] == np.arange(len(labels))
    membership = np.stack(
        [is_group1, ~is_group1 if group2 is None else np.tile(is_group2, (len(is_group1), 1))]
    )
    if membership.all(0).any():
        raise ValueError(
            "`group1` and `group2` must be disjoint, but both contain "
            f"{format_names(np.array(labels)[membership.all(0).any(0)])}."
        )
    if not len(group1_indices) or not (membership & has_cells).any(2).all():
        raise ValueError(
            "A comparison needs cells in both groups, but the selected cells have the labels "
            f"{format_names(np.array(labels)[has_cells])}. Change `group1`, `group2` or the "
            "selection of cells."
        )
    group2_name = REST_LABEL if group2 is None else " + ".join(to_name_list(group2))
    rows = np.flatnonzero(np.isin(partition, membership.nonzero()[2]))
    # Sort by cell name, so that results do not depend on the storage order.
    rows = cells.select(cells.names[cells.sorted_rows[np.isin(cells.sorted_rows, rows)]])
    return Groups(
        rows,
        partition[rows],
        membership,
        [(labels[index], group2_name) for index in group1_indices],
        np.zeros(len(rows), np.intp),
        np.zeros(membership.shape[1], bool),
    )
