"""Fallback to a model's copy of its data after its object was normalized or filtered in place.

The copy replaces a matrix only after a comparison shows that the matrix was derived from it.
"""

import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse

from totalvi.data.dataset._cells import CellArrays, CellData
from totalvi.data.matrix import NamedMatrix, NotCountsError, get_total_counts, iterate_chunks

logger = logging.getLogger(__name__)

type Values = NDArray[np.floating]


def _preserves_order(counts: Values, values: Values) -> bool:
    """Return whether each row of `values` is a strictly increasing function of that of `counts`."""
    order = counts.argsort(1)  # NaN sorts last.
    counts, values = (np.take_along_axis(array, order, 1) for array in (counts, values))
    count_steps, value_steps = np.diff(counts), np.diff(values)
    # In float32, the logarithms of two nearly equal large counts may be equal.
    is_rounded = (value_steps == 0) & (count_steps < 1e-4 * counts[:, 1:])
    matches = (np.sign(count_steps) == np.sign(value_steps)) | is_rounded | np.isnan(count_steps)
    return bool(matches.all())


def _is_centered_transform(counts: Values, values: Values) -> bool:
    """Return whether, as after `scanpy.pp.scale`, zero counts map to each column's minimum."""
    is_zero = counts == 0
    is_minimum = values == np.where(np.isnan(counts), np.inf, values).min(0)
    matches = (is_minimum == is_zero) | ~is_zero.any(0) | np.isnan(counts)
    return bool((values < 0).any() and is_zero.any() and matches.all())


def _is_normalization(counts: Values, values: Values) -> bool:
    """Return whether `values` are `counts` transformed by cell, feature, or both and centered."""
    return (
        _preserves_order(counts, values)
        or _preserves_order(counts.T, values.T)
        or _is_centered_transform(counts, values)
    )


def _is_equal(counts: Values, values: Values) -> bool:
    return bool(((counts == values) | np.isnan(counts)).all())


def _iterate_chunks(
    matrix: NamedMatrix, cells: pd.Index, fitted: CellData, modality: str
) -> Iterator[tuple[Values, Values]]:
    """Yield the fitted counts (NaN if unmeasured) and the current values of shared features."""
    schema, arrays = fitted.schema, fitted.arrays
    columns = matrix.features.get_indexer(schema.genes if modality == "rna" else schema.proteins)
    is_shared = columns >= 0
    if modality == "rna":
        is_shared &= schema.available[:, : len(schema.genes)].all(0)
    rows, fitted_rows = matrix.cells.get_indexer(cells), fitted.names.get_indexer(cells)
    rows, fitted_rows = rows[rows >= 0], fitted_rows[rows >= 0]
    for indices, window, window_rows in matrix.iterate_windows(rows, will_densify=True):
        chunk_rows = fitted_rows[indices]
        if modality == "rna":
            counts = arrays.rna[chunk_rows].toarray()
        else:
            counts = np.where(arrays.measured[chunk_rows], arrays.protein[chunk_rows], np.nan)
        yield counts[:, is_shared], window.to_csr()[window_rows][:, columns[is_shared]].toarray()


def _matches_fitted_counts(
    matrix: NamedMatrix,
    cells: pd.Index,
    fitted: CellData,
    modality: str,
    predicate: Callable[[Values, Values], bool],
) -> bool:
    if not (cells.isin(fitted.names).all() and cells.isin(matrix.cells).any()):
        return False
    results = [
        counts.size > 0 and predicate(counts, values)
        for counts, values in _iterate_chunks(matrix, cells, fitted, modality)
    ]
    return bool(results) and all(results)


def _has_measured_features(matrix: NamedMatrix, fitted: CellData, modality: str) -> bool:
    """Return whether `matrix` has every feature that a batch of `fitted` measured."""
    schema = fitted.schema
    batches = np.isin(np.arange(len(schema.batches)), fitted.arrays.batch_index)
    measured = schema.features[schema.available[batches].any(0)]
    return bool(measured["feature"][measured["modality"] == modality].isin(matrix.features).all())


def read_or_restore[Counts](
    read: Callable[[], Counts],
    matrix: NamedMatrix,
    cells: pd.Index,
    fitted: CellData | None,
    modality: str,
) -> Counts | CellArrays:
    """Return the result of `read`, or the fitted arrays of `cells` if `matrix` derives from them.

    That is the case if `matrix` is their normalization, or equals them but lacks some features.
    """
    if fitted is None:
        return read()
    try:
        counts = read()
    except NotCountsError as error:
        if not _matches_fitted_counts(matrix, cells, fitted, modality, _is_normalization):
            raise NotCountsError(
                f"{error} The model's copy of the counts was not used, because these values are "
                "not a recognized normalization of it. Omit the data argument to use the copy."
            ) from None
    else:
        if _has_measured_features(matrix, fitted, modality) or not _matches_fitted_counts(
            matrix, cells, fitted, modality, _is_equal
        ):
            return counts
    return fitted.subset(fitted.names.get_indexer(cells)).arrays


def restore_renamed_levels(cells: CellData, fitted: CellData) -> CellData:
    """Restore the level codes of `fitted` where a label column was renamed one-to-one."""
    rows, arrays = fitted.names.get_indexer(cells.names), cells.arrays
    if not (
        any(unknown_labels for _, unknown_labels in cells.unknown_levels)
        and (rows >= 0).all()
        and np.array_equal(arrays.protein, fitted.arrays.protein[rows])
        and np.array_equal(get_total_counts(arrays.rna), get_total_counts(fitted.arrays.rna)[rows])
    ):
        return cells
    level_codes, unknown_levels = arrays.level_codes, list(cells.unknown_levels)
    for column, (key, unknown_labels) in enumerate(cells.unknown_levels):
        fitted_codes = fitted.arrays.level_codes[rows, column]
        pairs = np.unique(np.column_stack([level_codes[:, column], fitted_codes]), axis=0)
        is_bijection = all(len(np.unique(codes)) == len(pairs) for codes in pairs.T)
        if (
            unknown_labels
            and is_bijection
            and fitted_codes.max() < len(cells.schema.levels[column])
        ):
            logger.warning("obs[%r] was renamed since the fit; results use the fitted names.", key)
            level_codes[:, column], unknown_levels[column] = fitted_codes, (key, [])
    return replace(
        cells, arrays=arrays.replace_level_codes(level_codes), unknown_levels=unknown_levels
    )


def _invert_normalization(
    matrix: NamedMatrix, cells: CellData, inverse: Callable[[Any], Any]
) -> NamedMatrix | None:
    """Apply `inverse`, divide by the size factors that `cells` imply, and check for integers."""
    values = matrix.to_csr()[matrix.cells.get_indexer(cells.names)].astype(np.float64)
    columns = matrix.features.get_indexer(cells.schema.genes)
    is_shared = columns >= 0
    with np.errstate(all="ignore"):
        values.data = inverse(values.data)
        size_factors = values[:, columns[is_shared]].sum(1) / np.concatenate(
            [chunk @ is_shared.astype(np.float64) for _, chunk in iterate_chunks(cells.arrays.rna)]
        )
        values.data /= np.repeat(size_factors, np.diff(values.indptr))
        counts = np.rint(values.data)
        if not np.allclose(values.data, counts, rtol=1e-5, atol=1e-2):
            return None
    restored = sparse.csr_array(
        (counts.astype(np.float32), values.indices, values.indptr), values.shape
    )
    return replace(matrix, values=restored, cells=cells.names)


def _iterate_candidates(matrix: NamedMatrix, cells: CellData) -> Iterator[NamedMatrix | None]:
    yield matrix
    if matrix.owner is not None:
        for layer in matrix.owner.layers.values():
            if layer is not matrix.values:
                yield replace(matrix, values=layer)
    if not matrix.is_streamed:
        for inverse in (np.expm1, np.positive):
            yield _invert_normalization(matrix, cells, inverse)


def find_all_gene_counts(matrix: NamedMatrix, cells: CellData) -> NamedMatrix | None:
    """Return counts of all genes of `matrix` that agree with `cells` in the modeled genes.

    They are `matrix` itself, another layer, or its inverse under `normalize_total` and `log1p`.
    """
    for candidate in _iterate_candidates(matrix, cells):
        if candidate is not None and _matches_fitted_counts(
            candidate, cells.names, cells, "rna", _is_equal
        ):
            return candidate
    return None
