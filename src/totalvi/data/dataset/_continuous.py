"""Standardization of continuous covariates, bounded so that the decoder cannot overflow."""

import logging

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from totalvi._utils.names import format_names
from totalvi.data.dataset._schema import Schema
from totalvi.data.setup import Container, SetupConfig, read_numbers

logger = logging.getLogger(__name__)

# By Chebyshev's inequality, at most 1% of the values that gave the scaling exceed this z-score.
_MAX_Z_SCORE = 10
_MAX_OUTLIER_FRACTION, _MAX_OUTLIER_COUNT = 0.05, 2


def _estimate_scaling(values: NDArray[np.float64]) -> list[float]:
    """Return the mean and scale of `values` without outliers; the rest get bounded z-scores."""
    lower, upper = (
        np.quantile(values, 0.01, method="higher"),
        np.quantile(values, 0.99, method="lower"),
    )
    if (width := upper - lower) > 0:  # Else the rare values are the covariate's only information.
        values = values[(values >= lower - width) & (values <= upper + width)]
    mean, standard_deviation = float(values.mean()), float(values.std())
    if standard_deviation <= 1e-9 * abs(mean):  # A constant, up to rounding error.
        return [float(values[0]), max(1.0, abs(mean))]
    return [mean, max(standard_deviation, float(np.abs(values - mean).max()) / (_MAX_Z_SCORE - 1))]


def _standardize_column(
    values: NDArray[np.float64], scaling: list[float], key: str, cells: pd.Index
) -> NDArray[np.float64]:
    """Return clipped z-scores. Raise if too many are out of range to be isolated outliers."""
    mean, scale = scaling
    z_scores = (values - mean) / scale
    is_outlier = np.abs(z_scores) > _MAX_Z_SCORE
    if outlier_count := int(is_outlier.sum()):
        description = (
            f"obs[{key!r}] is more than {_MAX_Z_SCORE} standard deviations ({scale:.3g}) from the "
            f"fitted mean ({mean:.3g}) in {outlier_count:,} of {len(values):,} cells, such as "
            f"{values[is_outlier][0]:g} for {format_names(cells[is_outlier][:1])}."
        )
        if outlier_count > max(_MAX_OUTLIER_COUNT, _MAX_OUTLIER_FRACTION * len(values)):
            raise ValueError(
                f"{description} Use the units of the fit (such as fractions or percent), and "
                "replace any code for a missing value."
            )
        logger.warning("%s Those values are clipped.", description)
    return z_scores.clip(-_MAX_Z_SCORE, _MAX_Z_SCORE)


def read_continuous(
    container: Container, setup: SetupConfig, cells: pd.Index, schema: Schema | None
) -> tuple[list[list[float]], NDArray[np.float32]]:
    """Return the mean and scale of each continuous covariate, and the cells' z-scores."""
    scalings, z_scores = [], np.empty((len(cells), len(setup.continuous_keys)), np.float32)
    for index, key in enumerate(setup.continuous_keys):
        values = read_numbers(container, key, cells)
        scalings.append(schema.continuous_scaling[index] if schema else _estimate_scaling(values))
        z_scores[:, index] = _standardize_column(values, scalings[index], key, cells)
    return scalings, z_scores
