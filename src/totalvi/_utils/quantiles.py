"""Quantiles of tables with missing values."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import stats


def compute_quantile(values: NDArray[Any], quantile: float | NDArray[Any]) -> NDArray[Any]:
    """Return each column's quantile, ignoring NaN values. `quantile` may differ by column."""
    probability = np.broadcast_to(quantile, (1, values.shape[1]))
    return stats.quantile(values.astype(np.float64), probability, axis=0, nan_policy="omit")
