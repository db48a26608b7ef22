"""Selection and grouping of cells by columns of `obs`."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from totalvi._utils.limits import check_size
from totalvi._utils.names import format_label
from totalvi.data.dataset._cells import CellData
from totalvi.data.dataset._conditions import evaluate_condition
from totalvi.data.setup import Container, find_obs_columns, get_cell_names, read_obs_column


def read_groups(container: Container, key: str, cells: pd.Index) -> pd.Categorical:
    """Return the column `key` as string labels or NaN, with the observed groups in their order."""
    if not isinstance(key, str):
        raise TypeError(f"The group key must be the name of one column of `obs`, got {key!r}.")
    column = read_obs_column(container, key, cells, allow_missing=True).infer_objects()
    check_size(column.nunique(), "groups", location=f"obs[{key!r}]")
    source_column = next(iter(find_obs_columns(container, key).values()))
    declared_categories = (
        source_column.cat.categories if isinstance(source_column.dtype, pd.CategoricalDtype) else []
    )
    order = dict.fromkeys(
        map(format_label, [*declared_categories, *pd.Categorical(column).categories])
    )
    labels = column.astype(object).map(format_label, na_action="ignore")
    return pd.Categorical(labels, list(order)).remove_unused_categories()


def _resolve_positions(
    cells: CellData, current_names: pd.Index, selection: Any, argument: str
) -> Any:
    """Resolve a mask or positions when the object's cells differ from those the model copied.

    A mask is resolved by its index or length. Positions could index either list of cells, so they
    are valid only if both give the same names.
    """
    values = None if isinstance(selection, slice) else np.ravel(selection)
    fitted_names = cells.container_names
    if values is not None and values.dtype == bool:
        if isinstance(selection, pd.Series) and selection.index.isin(fitted_names).all():
            return selection.index[values]
        if len(current_names) != len(fitted_names):
            return current_names[values] if len(values) == len(current_names) else selection
    indexer = selection if values is None else values
    with suppress(IndexError):
        if current_names[indexer].equals(fitted_names[indexer]):
            return selection
    raise ValueError(
        f"Cells were filtered, reordered or renamed in place since the fit, so `{argument}` could "
        f"index the object's {len(current_names):,} current cells or the {len(fitted_names):,} "
        "fitted cells. Pass `adata=model.adata` to index the current cells, or pass cell names."
    )


def select_cells(
    container: Container, cells: CellData, selection: Any, *, argument: str = "indices"
) -> NDArray[np.intp]:
    """Return the rows for positions, a mask, names, or a condition such as ``"age > 60"``."""
    if isinstance(selection, str) and selection not in cells.container_names:
        names = cells.names[cells.names.isin(get_cell_names(container, cells.rna_modality))]
        selection = evaluate_condition(container, names, selection, argument)
    elif isinstance(selection, slice) or np.ravel(selection).dtype.kind in "biu":
        current_names = get_cell_names(container, cells.rna_modality)
        if not current_names.equals(cells.container_names):
            selection = _resolve_positions(cells, current_names, selection, argument)
    return cells.select(selection, argument)


def select_remaining_cells(container: Container, cells: CellData) -> CellData:
    """Return the `cells` that `container` still has after an in-place filter, in its order.

    If `container` has names that are not in `cells`, `cells` is returned unchanged.
    """
    names = get_cell_names(container, cells.rna_modality)
    rna_names = getattr(container, "mod", {}).get(cells.rna_modality, container).obs_names
    is_protein_only = names.isin(cells.names[~cells.has_rna])
    rows = cells.names.get_indexer(names[names.isin(rna_names) | is_protein_only])
    is_unchanged = len(rows) == len(cells) and names.equals(cells.container_names)
    if is_unchanged or not len(rows) or (rows < 0).any():
        return cells
    in_rna_order = cells.names[rows].intersection(rna_names, sort=False).equals(rna_names)
    return replace(cells.subset(rows), container_names=names, in_rna_order=in_rna_order)
