"""Clipping of isolated extreme counts, which would otherwise dominate the gradient."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from totalvi._utils.names import format_names
from totalvi.data.dataset._aggregates import find_aggregates
from totalvi.data.dataset._cells import CellArrays, CellData
from totalvi.data.matrix import get_total_counts, read_dense_columns

logger = logging.getLogger(__name__)

_MIN_OUTLIER_COUNT = 1_000
_REFERENCE_RANK = 3
_OUTLIER_RATIO = 20

ClipLimit = tuple[int, int, float]
"""A row index, a column index, and the maximum count used for that entry in training."""


def _get_reference_count(values: NDArray[np.float32]) -> float:
    has_enough_values = len(values) >= _REFERENCE_RANK
    return (
        float(np.partition(values, -_REFERENCE_RANK)[-_REFERENCE_RANK]) if has_enough_values else 1
    )


def _find_column_outliers(
    values: NDArray[np.float32], min_threshold: float, column: int, *, min_reference: float = 0
) -> Iterator[ClipLimit]:
    reference = max(_get_reference_count(values), min_reference)
    for row in np.flatnonzero(values > max(min_threshold, _OUTLIER_RATIO * reference)).tolist():
        yield row, column, reference


def _find_gene_outliers(cells: CellArrays) -> Iterator[ClipLimit]:
    depth = get_total_counts(cells.rna)
    min_threshold = max(_MIN_OUTLIER_COUNT, _get_reference_count(depth))
    high_depth_counts = cells.rna[np.flatnonzero(depth > min_threshold)]
    if len(genes := np.unique(high_depth_counts.indices[high_depth_counts.data > min_threshold])):
        for gene, values in zip(genes, read_dense_columns(cells.rna, genes).T, strict=True):
            yield from _find_column_outliers(values, min_threshold, gene, min_reference=1)


def _find_protein_outliers(cells: CellArrays) -> Iterator[ClipLimit]:
    for column in np.flatnonzero(cells.protein.max(0) > _MIN_OUTLIER_COUNT).tolist():
        yield from _find_column_outliers(cells.protein[:, column], _MIN_OUTLIER_COUNT, column)


def clip_outlier_counts(cells: CellData, *, report: bool = False) -> CellData:
    """Return `cells` with `count_overrides` that clip outlier counts and antibody aggregates.

    A count is an outlier if it exceeds 1,000 and 20 times its feature's third highest count. An RNA
    count must also exceed the third highest cell total, which exempts a plasma cell's
    immunoglobulin. The likelihood's gradient grows with the count, so one outlier would dominate
    it.
    """
    gene_limits, protein_limits = (
        list(_find_gene_outliers(cells.arrays)),
        list(_find_protein_outliers(cells.arrays)),
    )
    aggregate_limits = list(find_aggregates(cells))
    rows = np.unique([row for row, _, _ in (*gene_limits, *protein_limits, *aggregate_limits)])
    if not len(rows):
        return cells
    clipped_arrays = cells.read_rows(rows)
    counts: Any
    for counts, limits in (
        (clipped_arrays.rna, gene_limits),
        (clipped_arrays.protein, protein_limits + aggregate_limits),
    ):
        for row, column, value in limits:
            index = rows.searchsorted(row), column
            counts[index] = min(counts[index], value)

    names = [cells.schema.genes[index] for _, index, _ in gene_limits]
    names += [cells.schema.proteins[index] for _, index, _ in protein_limits]
    if names and report:
        logger.warning(
            "Clipped %d outlier counts of %s for training: each exceeds %d times its feature's "
            "third highest count.",
            len(names),
            format_names(dict.fromkeys(names)),
            _OUTLIER_RATIO,
        )
    if report and (
        aggregate_rows := {limit[0] for limit in aggregate_limits}
        - {limit[0] for limit in protein_limits}
    ):
        logger.warning(
            "Clipped the counts of probable antibody aggregates in %d cells for training.",
            len(aggregate_rows),
        )
    return replace(cells, count_overrides=(rows, clipped_arrays))
