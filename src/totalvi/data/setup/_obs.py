"""Access to columns of `obs`, in an AnnData or in any table of a MuData."""

import numpy as np
import pandas as pd
from anndata import AnnData
from mudata import MuData
from numpy.typing import NDArray

from totalvi._utils.limits import check_size
from totalvi._utils.names import check_choice, format_label, format_names
from totalvi.data.keys import COPIED_COLUMNS
from totalvi.data.matrix import load_table
from totalvi.data.setup._config import Container


def load_obs_tables(container: Container) -> dict[str, pd.DataFrame]:
    """Return each `obs` table by its key prefix: ``""`` or ``"modality:"``."""
    modalities = container.mod if isinstance(container, MuData) else {}
    tables = {"": container.obs} | {f"{name}:": adata.obs for name, adata in modalities.items()}
    return {prefix: load_table(table) for prefix, table in tables.items()}


def find_obs_columns(container: Container, key: str) -> dict[str, pd.Series]:
    """Return the columns that `key` may refer to, by the prefix of their table."""
    tables = load_obs_tables(container)
    # A modality's column takes precedence over MuData's possibly stale copy, "rna:key".
    columns_by_prefix = {
        prefix: table[key.removeprefix(prefix)]
        for prefix, table in tables.items()
        if prefix and key.startswith(prefix) and key.removeprefix(prefix) in table
    } or {prefix: table[key] for prefix, table in tables.items() if key in table}
    # An original also takes precedence over an unmodified copy that was made for plotting.
    return {
        prefix: column
        for prefix, column in columns_by_prefix.items()
        if not (prefix and is_copied_column(container.mod[prefix[:-1]], key))
    } or columns_by_prefix


def _hash_column(column: pd.Series) -> str:
    return str(pd.util.hash_pandas_object(column.astype(object).map(str)).to_numpy().sum())


def is_copied_column(adata: AnnData, key: str) -> bool:
    """Return whether ``adata.obs[key]`` was written by :func:`copy_column` and is unmodified."""
    copy_hashes = adata.uns.get(COPIED_COLUMNS, ())
    return len(copy_hashes) > 0 and key in adata.obs and _hash_column(adata.obs[key]) in copy_hashes


def copy_column(adata: AnnData, key: str, column: pd.Series) -> None:
    """Write `column` to ``adata.obs[key]``, marked as a copy so that lookups use the original."""
    adata.obs[key] = column
    copy_hashes = {*adata.uns.get(COPIED_COLUMNS, ()), _hash_column(adata.obs[key])}
    adata.uns[COPIED_COLUMNS] = sorted(copy_hashes)


def has_column(container: Container, key: str) -> bool:
    """Return whether any `obs` table has the column `key`."""
    return bool(find_obs_columns(container, key))


def read_obs_column(
    container: Container, key: str, cells: pd.Index, *, allow_missing: bool = False
) -> pd.Series:
    """Return one value for each cell, from whichever `obs` table has `key`."""
    tables, columns_by_prefix = load_obs_tables(container), find_obs_columns(container, key)
    if not columns_by_prefix:
        valid_keys = [
            prefix * (":" in key) + str(name) for prefix, table in tables.items() for name in table
        ]
        check_choice(key, valid_keys, description="column of `obs`")

    column, *other_columns = (
        candidate.set_axis(candidate.index.astype(str)).reindex(cells).astype(object)
        for candidate in columns_by_prefix.values()
    )
    for other_column in other_columns:
        is_in_both = column.notna() & other_column.notna()
        if (
            column[is_in_both].map(format_label) != other_column[is_in_both].map(format_label)
        ).any():
            choices = [prefix + key for prefix in columns_by_prefix if prefix]
            raise ValueError(
                f"Several `obs` tables have a column {key!r}, with different values. "
                f"Choose among {format_names(choices)}, or rename the intended column."
            )
        column = pd.Series(
            np.where(column.notna(), column, other_column), index=cells, dtype=object
        )
    if column.isna().any() and not allow_missing:
        raise ValueError(
            f"obs[{key!r}] is missing (NaN) for cells {format_names(cells[column.isna()])}. "
            "Fill it in, or remove those cells."
        )
    return column


def read_labels(container: Container, key: str, cells: pd.Index) -> pd.Categorical:
    """Return the column `key` as string labels, with the observed categories in sorted order."""
    codes, labels = pd.factorize(read_obs_column(container, key, cells))
    check_size(len(labels), "categories", location=f"obs[{key!r}]")
    return pd.Categorical([format_label(label) for label in labels])[codes]


def read_numbers(container: Container, key: str, cells: pd.Index) -> NDArray[np.float64]:
    """Return the column `key` as finite numbers."""
    column = read_obs_column(container, key, cells)
    numbers = pd.to_numeric(column, errors="coerce").to_numpy(np.float64)
    if not np.isfinite(numbers).all():
        invalid_index = int(np.isfinite(numbers).argmin())
        raise ValueError(
            f"obs[{key!r}] must hold finite numbers, but has {column.iloc[invalid_index]!r} "
            f"for cell {cells[invalid_index]!r}. Correct it, or pass labels as "
            "`categorical_covariate_keys`."
        )
    return numbers
