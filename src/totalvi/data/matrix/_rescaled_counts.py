"""Detection of counts that were normalized by depth and then rounded, such as integer CPM."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse

from totalvi.data.matrix._disk import RnaMatrix
from totalvi.data.matrix._source import NotCountsError

_MIN_CELLS, _SAMPLE_SIZE = 10, 64
_MIN_RESCALED_FRACTION = 0.2


def _has_cell_specific_unit(sample: sparse.csr_array, minimum: NDArray[np.float32]) -> bool:
    """Return whether many cells have a unit above 1, and the units differ between cells.

    Rescaling maps all of a cell's counts of 1 to one value, the unit, and its counts of 2 to twice
    that, with no values between. A small unit leaves no such gap, but is the cell's typical value.
    """
    row_starts, nonzero_count = sample.indptr[:-1], np.diff(sample.indptr)
    unit = np.repeat(minimum, nonzero_count)
    unit_count = np.add.reduceat(sample.data == unit, row_starts)
    gap_count = np.add.reduceat((sample.data > unit) & (sample.data < 2 * unit - 1), row_starts)
    has_large_unit = (minimum >= 10) & (unit_count >= 2)
    has_typical_unit = (minimum >= 2) & (unit_count >= np.maximum(10, nonzero_count / 4))
    is_rescaled = (gap_count == 0) & (has_large_unit | has_typical_unit)
    mode_count = np.unique_counts(minimum).counts.max()
    return bool(is_rescaled.mean() >= _MIN_RESCALED_FRACTION and mode_count < 0.9 * len(minimum))


def _has_rounded_total(sample: sparse.csr_array, minimum: NDArray[np.float32]) -> bool:
    """Return whether the totals differ only by rounding error, in cells without a count of 1.

    Downsampled counts also have equal totals, but keep counts of 1 and never exceed the target.
    """
    totals, nonzero_count = sample.astype(np.float64).sum(1), np.diff(sample.indptr)
    deviation = totals - np.median(totals)
    return bool(
        np.median(minimum) > 1
        and np.median(totals) >= 100 * np.median(nonzero_count)
        and (np.abs(deviation) <= nonzero_count).mean() >= 0.95
        and (deviation > 0).mean() > 0.05
    )


def check_not_rescaled(
    counts: RnaMatrix | NDArray[np.float32], batch: pd.Categorical, *, location: str
) -> None:
    """Raise if a sample of any batch's rows of `counts` is depth-normalized and rounded."""
    for name, rows in pd.RangeIndex(len(batch)).groupby(batch).items():
        if len(rows) < _MIN_CELLS:
            continue
        sample = sparse.csr_array(counts[rows.to_numpy()[:: -(-len(rows) // _SAMPLE_SIZE)]])
        sample = sample[np.diff(sample.indptr) > 0]
        if sample.shape[0] < _MIN_CELLS:
            continue
        minimum = np.minimum.reduceat(sample.data, sample.indptr[:-1])
        if _has_cell_specific_unit(sample, minimum) or _has_rounded_total(sample, minimum):
            scope = f" in batch {name!r}" if len(batch.categories) > 1 else ""
            raise NotCountsError(
                f"{location} must hold raw counts, but{scope} its values are normalized by each "
                "cell's total and rounded, as CPM are: a cell's smallest non-zero value is "
                f"typically {np.median(minimum):g}. Load the counts from before normalization."
            )
