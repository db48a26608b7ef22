"""Reading of batches and categorical covariates from `obs`."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from totalvi._utils.names import format_label, format_names
from totalvi.data.dataset._schema import Schema
from totalvi.data.keys import QUERY_BATCH
from totalvi.data.setup import Container, SetupConfig, has_column, read_labels, read_obs_column

_MAX_SINGLETON_COUNT = 5
DEFAULT_BATCH = "0"
UNNAMED_BATCH = ""
"""The placeholder batch name of a query without a batch column."""


def read_mapped_batches(
    container: Container, setup: SetupConfig, cells: pd.Index, schema: Schema, digest: str
) -> pd.Categorical:
    """Return each cell's batch under the name that a model with a mapped query uses."""
    renamed = schema.renamed_batches.get(digest)
    if renamed and UNNAMED_BATCH in renamed:
        return pd.Categorical([renamed[UNNAMED_BATCH]]).repeat(len(cells))
    labels = pd.Series(np.nan, cells, object)
    for key in (QUERY_BATCH if renamed is None else None, setup.batch_key):
        if key and has_column(container, key):
            labels = labels.where(
                labels.notna(), read_obs_column(container, key, cells, allow_missing=True)
            )
    if labels.isna().any():
        raise ValueError(
            f"Cannot determine the batch of cells {format_names(cells[labels.isna()], 2)}. Set "
            f"obs[{QUERY_BATCH!r}] to one of {format_names(schema.batches)}, or pass the whole "
            "reference or query and select cells with `indices`."
        )
    return pd.Categorical(labels.map(format_label).replace(renamed or {}))


def read_level_codes(
    container: Container,
    setup: SetupConfig,
    cells: pd.Index,
    schema: Schema | None,
    *,
    batches: pd.Categorical | None,
    is_for_training: bool,
) -> tuple[list[list[str]], NDArray[np.int64], list[tuple[str, list[str]]]]:
    """Return the known levels of the batch and categories, their codes, and the unknown levels.

    `batches`, if not `None`, replaces the batch column.
    """
    keys = [setup.batch_key or "", *setup.categorical_keys]
    if batches is None and not setup.batch_key:
        batches = pd.Categorical([DEFAULT_BATCH]).repeat(len(cells))
    levels, codes, unknown_levels = [], np.empty((len(cells), len(keys)), np.int64), []
    for index, key in enumerate(keys):
        column = (
            batches if index == 0 and batches is not None else read_labels(container, key, cells)
        )
        if is_for_training:
            check_level_sizes(key, column[~column.isin(schema.levels[index])] if schema else column)
        levels.append(schema.levels[index] if schema else column.categories.tolist())
        unknown_labels = column.categories.difference(levels[index]).tolist()
        codes[:, index] = column.set_categories([*levels[index], *unknown_labels]).codes
        unknown_levels.append((key, unknown_labels))
    return levels, codes, unknown_levels


def check_level_sizes(key: str, labels: pd.Categorical) -> None:
    """Raise if most cells have a unique label, which would absorb their biological signal."""
    singleton_count = int((np.bincount(labels.codes) == 1).sum())
    if singleton_count > max(_MAX_SINGLETON_COUNT, len(labels) / 2):
        raise ValueError(
            f"obs[{key!r}] has a unique value for {singleton_count:,} of {len(labels):,} cells, "
            f"such as {format_names(labels[:2])}, so it cannot be a batch or a categorical "
            "covariate. Pass a column of samples or runs, or pass a numeric column in "
            "`continuous_covariate_keys`."
        )
