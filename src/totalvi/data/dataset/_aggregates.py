"""Detection of antibody aggregates, shared by training and antibody QC."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from totalvi.data.dataset._cells import CellData

_HIGH_QUANTILE = 0.99
# An aggregate of one antibody exceeds a count, and these multiples of two high quantiles.
_MIN_COUNT, _MIN_PROTEIN_RATIO, _MIN_TOTAL_RATIO = 1_000, 20, 5
# An aggregate of many raises this fraction of the panel above the quantile, and half of it tenfold.
_MIN_PANEL_FRACTION, _MIN_MEDIAN_RATIO, _PSEUDOCOUNT, _MIN_PANEL_SIZE = 0.75, 10, 2, 10
_CHUNK_SIZE = 20_000
_MIN_POPULATION_SIZE, _COMPARISON_CELL_COUNT = 3, 500


def _is_population(cells: CellData, rows: NDArray[np.intp], other_rows: NDArray[np.intp]) -> bool:
    """Return whether most of `rows` are nearer in RNA to one another than to any of `other_rows`.

    Aggregates occur in random cells, whereas a rare cell type has its own transcriptome.
    """
    rows, other_rows = rows[cells.has_rna[rows]], other_rows[cells.has_rna[other_rows]]
    if len(rows) < _MIN_POPULATION_SIZE:
        return False
    other_rows = other_rows[~np.isin(other_rows, rows)]
    other_rows = other_rows[:: max(1, len(other_rows) // _COMPARISON_CELL_COUNT)]
    counts = cells.arrays.rna[np.concatenate([rows, other_rows])]
    profiles = counts.multiply(1_000 / counts.sum(1).clip(min=1)[:, None]).tocsr().log1p()
    # The cosine similarity of centered profiles, from the Gram matrix of the sparse ones.
    gram = (profiles @ profiles.T).toarray()
    gram -= gram.mean(0)
    gram -= gram.mean(1, keepdims=True)
    similarity = gram[: len(rows)] / np.sqrt(gram.diagonal().clip(min=1e-9))
    np.fill_diagonal(similarity, -np.inf)
    return bool((similarity.argmax(1) < len(rows)).mean() > 0.5)


def find_aggregates(cells: CellData) -> Iterator[tuple[int, int, float]]:
    """Yield the row and column of each aggregate's count, and the protein's high quantile.

    The quantiles are those of the cell's batch.
    """
    protein, measured, sorted_rows = cells.arrays.protein, cells.arrays.measured, cells.sorted_rows
    for batch_rows in pd.Index(sorted_rows).groupby(cells.arrays.batch_index[sorted_rows]).values():
        chunk_count = -(-len(batch_rows) // _CHUNK_SIZE)
        chunks = [batch_rows[index::chunk_count].to_numpy() for index in range(chunk_count)]
        sample, panel = protein[chunks[0]], measured[chunks[0]].mean(0) > 0.5
        median, high_quantile = np.quantile(sample, [0.5, _HIGH_QUANTILE], axis=0, method="lower")
        high_total = np.quantile(sample.sum(1), _HIGH_QUANTILE, method="lower")
        threshold = np.maximum(
            _MIN_PROTEIN_RATIO * high_quantile, max(_MIN_TOTAL_RATIO * high_total, _MIN_COUNT)
        )
        for rows in chunks:
            counts = protein[rows]
            is_aggregate = (counts > threshold) & panel
            for column in np.flatnonzero(is_aggregate.any(0)):
                if _is_population(cells, rows[is_aggregate[:, column]], rows):
                    is_aggregate[:, column] = False
            if panel.sum() >= _MIN_PANEL_SIZE:
                is_high = (counts > high_quantile) & panel
                candidate_rows = np.flatnonzero(is_high[:, panel].mean(1) >= _MIN_PANEL_FRACTION)
                ratios = (counts[candidate_rows] + _PSEUDOCOUNT) / (median + _PSEUDOCOUNT)
                candidate_rows = candidate_rows[
                    np.median(ratios[:, panel], axis=1) > _MIN_MEDIAN_RATIO
                ]
                is_aggregate[candidate_rows] = is_high[candidate_rows]
            for row, column in np.argwhere(is_aggregate):
                yield rows[row], column, high_quantile[column]


def get_aggregate_mask(cells: CellData) -> NDArray[np.bool_]:
    """Return whether each cell has an antibody aggregate."""
    return np.isin(np.arange(len(cells)), [row for row, _, _ in find_aggregates(cells)])
