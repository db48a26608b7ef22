"""Correlation of imputed with measured protein counts."""

from typing import Any

import numpy as np
import pandas as pd

from totalvi._utils.names import format_names
from totalvi.metrics._inputs import to_data_frame


def imputation_correlation(imputed: Any, measured: Any) -> pd.Series:
    """Return each protein's Pearson correlation of log(1 + imputed) with log(1 + measured).

    Both are cells x proteins, on the count scale. Two DataFrames are compared on the cells and
    proteins that they have in common; other inputs are paired by position. NaN entries are
    excluded. The result is NaN for a protein that is constant or has fewer than three pairs.

    Parameters
    ----------
    imputed, measured
        The two tables of counts.

    Returns
    -------
    The correlations, by protein.

    Examples
    --------
    >>> imputation_correlation([[0], [1], [3]], [[1], [3], [7]]).round(6).tolist()
    [1.0]
    """
    imputed_table, measured_table = (
        to_data_frame(imputed, "imputed"),
        to_data_frame(measured, "measured"),
    )
    if isinstance(imputed, pd.DataFrame) and isinstance(measured, pd.DataFrame):
        for axis_name, imputed_names, measured_names in zip(
            ("cell", "protein"), imputed_table.axes, measured_table.axes, strict=True
        ):
            for parameter, names in (("imputed", imputed_names), ("measured", measured_names)):
                if not names.is_unique:
                    raise ValueError(
                        f"`{parameter}` has duplicate {axis_name} names: "
                        f"{format_names(names[names.duplicated()].unique())}. Make them unique."
                    )
            if not imputed_names.isin(measured_names).any():
                raise ValueError(
                    f"`imputed` and `measured` have no {axis_name} in common: `imputed` has "
                    f"{format_names(imputed_names, 2)}, and `measured` has "
                    f"{format_names(measured_names, 2)}. Use the same names, or pass arrays."
                )
        imputed_table, measured_table = imputed_table.align(measured_table, join="inner")
    elif imputed_table.shape != measured_table.shape:
        raise ValueError(
            f"`imputed` has shape {imputed_table.shape}, but `measured` has {measured_table.shape}."
        )
    pairs = np.stack([imputed_table.to_numpy(np.float64), measured_table.to_numpy(np.float64)])
    for parameter, values in zip(("imputed", "measured"), pairs, strict=True):
        if (values < 0).any():
            raise ValueError(
                f"`{parameter}` must be non-negative, got a minimum of {np.nanmin(values):g}. "
                "Pass counts, not normalized values."
            )

    def compute_correlation(pair: Any) -> float:
        log_counts = np.log1p(pair[:, ~np.isnan(pair).any(0)])
        is_defined = log_counts.shape[1] >= 3 and np.ptp(log_counts, axis=1).all()
        return float(np.corrcoef(log_counts)[0, 1]) if is_defined else np.nan

    return pd.Series(
        [compute_correlation(pair) for pair in np.moveaxis(pairs, -1, 0)],
        index=(measured_table if isinstance(measured, pd.DataFrame) else imputed_table).columns,
        name="imputation_correlation",
    )
