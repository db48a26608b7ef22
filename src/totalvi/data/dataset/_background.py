"""Experimental evidence on antibody background: isotype controls and empty droplets."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from mudata import MuData
from numpy.typing import NDArray
from scipy import sparse

from totalvi._utils.names import format_label, format_names, get_indices, to_unique_index
from totalvi.data import keys
from totalvi.data.dataset._cells import CellData
from totalvi.data.dataset._schema import Schema
from totalvi.data.matrix import NamedMatrix
from totalvi.data.setup import (
    Container,
    SetupConfig,
    find_default_name,
    find_isotype_controls,
    get_protein_matrix,
    has_column,
    read_labels,
)

logger = logging.getLogger(__name__)

BackgroundLevels = dict[str, dict[str, float]]
"""Mean counts by batch, then by protein."""

_ALL_BATCHES = ""
_MIN_DROPLETS, _MAX_DROPLETS = 20, 50_000
_TRIMMING_STEPS = 8
_MIN_IDENTIFYING_PROTEINS = 8


def estimate_ambient_levels(counts: NDArray[np.float32]) -> NDArray[np.float64]:
    """Return each protein's mean count in empty droplets, excluding outliers caused by debris."""
    level = np.expm1(np.log1p(counts).mean(0, dtype=np.float64))
    for _ in range(_TRIMMING_STEPS):
        is_inlier = counts <= 3 * level + 4 * np.sqrt(level) + 3
        level = (counts.sum(0, np.float64, where=is_inlier) + 0.5) / is_inlier.sum(0)
    return level


def _get_droplet_matrix(droplets: Any, setup: SetupConfig) -> NamedMatrix:
    if isinstance(droplets, MuData):
        name = setup.protein_key
        if name not in droplets.mod:
            name = find_default_name(
                "protein", droplets.mod, location="`ambient`", argument="`ambient[name]`"
            )
        droplets = droplets.mod[name]
    if isinstance(droplets, AnnData) and setup.protein_key in droplets.obsm:
        return get_protein_matrix(
            droplets, replace(setup, rna_modality=None, protein_names_key=None)
        )
    if isinstance(droplets, pd.DataFrame):
        values, (rows, columns) = droplets, droplets.axes
    elif isinstance(droplets, AnnData):
        values = droplets.layers.get(setup.protein_layer or "", droplets.X)
        rows, columns = droplets.obs_names, droplets.var_names
        if "feature_types" in droplets.var:  # Genes may have the names of proteins.
            is_antibody = (droplets.var["feature_types"] == "Antibody Capture").to_numpy()
            values, columns = values[:, is_antibody], columns[is_antibody]
    else:
        raise TypeError(
            "`ambient` must be empty droplets as an AnnData, a MuData or a DataFrame, their mean "
            f"counts as a Series, or a dict of these by batch, got {type(droplets).__name__}."
        )
    features = to_unique_index(columns, location="`ambient`", hint="Pass only the proteins.")
    return NamedMatrix(values, rows.astype(str), features, "`ambient`")


def _is_empty_droplet(
    counts: sparse.csr_array, barcodes: pd.Index, proteins: pd.Index, cells: CellData
) -> NDArray[np.bool_]:
    """Return whether each row of `counts` has a non-zero count and is not one of `cells`."""
    weights = np.random.default_rng(0).integers(2**20, size=len(proteins)).astype(np.float64)
    columns = pd.Index(cells.schema.proteins).get_indexer(proteins)
    cell_hashes = cells.arrays.protein[:, columns] @ weights
    n_detected = np.diff(counts.indptr)
    # Concatenation renames barcodes, so equal counts of many proteins also identify a cell.
    is_identifiable = barcodes.isin(cells.names) | (n_detected >= _MIN_IDENTIFYING_PROTEINS)
    return (n_detected > 0) & ~(np.isin(counts @ weights, cell_hashes) & is_identifiable)


def _select_batch_droplets(labels: pd.Categorical, batch: str, schema: Schema) -> pd.Categorical:
    """Label the droplets of ``ambient[batch]``: those with that label if any have it, else all."""
    if batch in labels.categories:
        return labels.set_categories([batch])
    if len(labels.categories) > 1 and labels.categories.isin(schema.batches).any():
        raise ValueError(
            f"`ambient[{batch!r}]` has droplets of the batches {format_names(labels.categories)}, "
            f"and none of {batch!r}. Pass only the droplets to use for that batch."
        )
    return pd.Categorical([batch]).repeat(len(labels))


def _read_droplet_levels(
    droplets: Any, requested_batch: str, setup: SetupConfig, cells: CellData
) -> dict[str, pd.Series]:
    selected_droplets = getattr(droplets, "uns", {}).get(keys.EMPTY_DROPLETS)
    if (
        isinstance(selected_droplets, AnnData)
        and selected_droplets.obs_names.isin(droplets.obs_names).all()
    ):
        # `droplets` is a full raw matrix, from which `io.read` selected the empty droplets.
        droplets = selected_droplets
    matrix = _get_droplet_matrix(droplets, setup)
    columns = np.flatnonzero(matrix.features.isin(cells.schema.proteins))
    if not len(columns):
        # `_parse_levels` raises an error that lists these unmatched names.
        return {requested_batch: pd.Series(1.0, matrix.features)}
    counts = matrix.read_counts(np.arange(len(matrix.cells)), columns, allow_nan=True)
    is_empty = _is_empty_droplet(counts, matrix.cells, matrix.features[columns], cells)
    batch = pd.Categorical([_ALL_BATCHES]).repeat(len(is_empty))
    key = (setup.batch_key or "").rpartition(":")[2]
    if key and isinstance(droplets, AnnData | MuData) and has_column(droplets, key):
        batch = read_labels(droplets, key, matrix.cells)
    if requested_batch != _ALL_BATCHES:
        batch = _select_batch_droplets(batch, requested_batch, cells.schema)
    levels = {}
    for name in batch.categories:
        rows = np.flatnonzero(is_empty & (batch == name))
        if len(rows) < _MIN_DROPLETS:
            raise ValueError(
                f"`ambient` has {len(rows)} droplets that have protein counts and are not "
                f"cells{f' for batch {name!r}' * bool(name)}; the minimum is {_MIN_DROPLETS}. "
                "Pass more droplets as rows, or their mean counts as a Series."
            )
        sample = counts[rows[:: -(-len(rows) // _MAX_DROPLETS)]].toarray()
        is_measured = ~np.isnan(sample).any(0)
        levels[name] = pd.Series(
            estimate_ambient_levels(sample[:, is_measured]), matrix.features[columns][is_measured]
        )
    return levels


def _read_prior_table(table: Any, requested_batch: str, schema: Schema) -> dict[str, pd.Series]:
    """Split a batch x protein DataFrame, or its transpose, into a Series for each batch."""
    if not isinstance(table, pd.DataFrame) or requested_batch != _ALL_BATCHES:
        raise TypeError(
            "`background_prior` must be mean counts as a Series or dict by protein, a dict of "
            f"those by batch, or one batch x protein DataFrame, got {type(table).__name__}."
        )
    table = table.rename(index=format_label, columns=format_label)
    if table.index.isin(schema.proteins).sum() > table.columns.isin(schema.proteins).sum():
        table = table.T
    to_unique_index(table.index, location="`background_prior`", hint="Pass one row for each batch.")
    return dict(table.dropna(how="all").iterrows())


def _parse_levels(
    specification: Any,
    schema: Schema,
    argument: str,
    read_table: Callable[[Any, str], dict[str, pd.Series]],
) -> BackgroundLevels:
    """Parse a Series or dict by protein, an input of `read_table`, or a dict of these by batch."""

    def read_levels(value: Any, batch: str) -> dict[str, pd.Series]:
        is_by_protein = isinstance(value, pd.Series | Mapping) and not isinstance(value, MuData)
        return {batch: pd.Series(value)} if is_by_protein else read_table(value, batch)

    if specification is None:
        return {}
    if (
        isinstance(specification, Mapping)
        and not isinstance(specification, MuData)
        and not all(map(np.isscalar, specification.values()))
    ):
        series_by_batch = {
            format_label(batch): read_levels(value, format_label(batch))[format_label(batch)]
            for batch, value in specification.items()
        }
    else:
        series_by_batch = read_levels(specification, _ALL_BATCHES)
    batch_names = [batch for batch in series_by_batch if batch != _ALL_BATCHES]
    get_indices(batch_names, schema.batches, error_prefix=f"Unknown batch in `{argument}`")
    levels = {}
    for batch, series in series_by_batch.items():
        values = pd.to_numeric(series.dropna().rename(index=str), errors="coerce")
        if not values.index.isin(schema.proteins).any():
            raise ValueError(
                f"`{argument}` has none of the proteins: it has {format_names(values.index, 3)}, "
                f"and the cells have {format_names(schema.proteins, 3)}. Use the same names in "
                "both."
            )
        is_valid = np.isfinite(values) & (values >= 0)
        if not is_valid.all():
            index = int(is_valid.argmin())
            raise ValueError(
                f"`{argument}` must hold finite, non-negative mean counts, got "
                f"{series.dropna().iloc[index]} for protein {values.index[index]!r}."
            )
        if len(unknown_proteins := values.index.difference(schema.proteins)):
            logger.warning(
                "`%s` has unknown proteins: %s.", argument, format_names(unknown_proteins)
            )
        levels[batch] = values[values.index.isin(schema.proteins)].astype(float).to_dict()
    return levels


def read_ambient(ambient: Any, setup: SetupConfig, cells: CellData) -> BackgroundLevels:
    """Return the mean counts of the argument `ambient`, by batch and protein."""
    read = partial(_read_droplet_levels, setup=setup, cells=cells)
    return _parse_levels(ambient, cells.schema, "ambient", read)


def add_background_setup(
    setup: SetupConfig,
    container: Container,
    cells: CellData,
    *,
    isotype_controls: Any,
    ambient: Any,
    background_prior: Any,
) -> SetupConfig:
    """Validate the background arguments, and return a copy of `setup` with their parsed values."""
    schema = cells.schema
    setup = replace(
        setup,
        isotype_controls=find_isotype_controls(container, setup, schema.proteins, isotype_controls),
        ambient=read_ambient(ambient, setup, cells),
        background_prior=_parse_levels(
            background_prior, schema, "background_prior", partial(_read_prior_table, schema=schema)
        ),
    )
    is_missing = (
        np.isnan(build_level_table(setup.ambient, schema))
        & schema.available[:, len(schema.genes) :]
    )
    if setup.ambient and is_missing.any():
        logger.warning(
            "`ambient` has no level for %s in at least one batch. In those batches, the "
            "background is estimated from the cells only.",
            format_names(np.array(schema.proteins)[is_missing.any(0)]),
        )
    return setup


def build_level_table(levels: BackgroundLevels, schema: Schema) -> NDArray[np.float32]:
    """Return batches x proteins, with NaN where `levels` has no entry."""
    rows = (levels.get(batch, levels.get(_ALL_BATCHES, {})) for batch in schema.batches)
    return np.array([[row.get(name, np.nan) for name in schema.proteins] for row in rows], "f4")
