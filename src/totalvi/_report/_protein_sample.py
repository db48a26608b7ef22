"""The protein values of a sample of the cells, which bounds the size of the page."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData
from numpy.typing import NDArray

from totalvi.data import keys
from totalvi.model import TOTALVI, DataContext

_MAX_CELLS, _MAX_VALUES = 20_000, 4_000_000
MISSING_LEVEL = 255


class ProteinSample(NamedTuple):
    """Cells x measured proteins, with NaN where a cell lacks one."""

    cells: AnnData
    """The sampled rows of the report's own object, in random order."""
    counts: pd.DataFrame
    foreground: pd.DataFrame
    levels: NDArray[np.uint8]
    """log(1 + denoised), from 0 to 254 at `max_log_levels`, or `MISSING_LEVEL`."""
    max_log_levels: NDArray[np.float64]


def sample_proteins(model: TOTALVI, context: DataContext, cells: AnnData) -> ProteinSample:
    """Denoise a random sample of `cells`, which has the rows of `context`."""
    arrays = context.cells.arrays
    columns = np.flatnonzero(arrays.measured.any(0))
    proteins = [model.schema.proteins[column] for column in columns]
    rows = np.flatnonzero(np.isfinite(cells.obsm[keys.UMAP]).all(1))
    cell_count = min(_MAX_CELLS, _MAX_VALUES // max(len(columns), 1))
    rows = np.random.default_rng(0).permutation(rows)[:cell_count]
    counts = pd.DataFrame(arrays.protein[np.ix_(rows, columns)], cells.obs_names[rows], proteins)
    is_measured = arrays.measured[np.ix_(rows, columns)]
    denoised, foreground = model.get_denoised_proteins(
        context, counts.index, protein_list=proteins, warn_unmeasured=False
    )
    log_levels = np.log1p(denoised.where(is_measured))
    maxima = log_levels.quantile(0.995).fillna(0).clip(lower=np.log(4))
    levels = (
        (log_levels / maxima).clip(upper=1).mul(MISSING_LEVEL - 1).round().fillna(MISSING_LEVEL)
    )
    return ProteinSample(
        cells[rows].copy(),
        counts.where(is_measured),
        foreground,
        levels.to_numpy(np.uint8),
        maxima.to_numpy(float),
    )
