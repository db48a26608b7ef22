"""Calibration of posterior predictive samples against observed counts."""

from typing import Any

import numpy as np


def calibration_error(observed: Any, samples: Any) -> float:
    """Return the squared fraction of counts outside the range of their samples (Equation 31).

    `observed` is cells x features, and `samples` is cells x features x samples, as from
    `posterior_predictive_sample`; they are paired by position. NaN entries are excluded. The error
    decreases with the sample count, so compare models at the same count; the paper uses 150.

    Parameters
    ----------
    observed
        The counts.
    samples
        The posterior predictive counts.

    Returns
    -------
    The error, from 0 to 1. Lower is better.

    Examples
    --------
    >>> calibration_error([[1, 9]], [[[0, 2], [3, 4]]])
    0.25
    """
    observed, samples = (
        np.asarray(values.toarray() if hasattr(values, "toarray") else values)
        for values in (observed, samples)
    )
    if observed.ndim != 2:
        raise ValueError(f"`observed` must be cells x features, got shape {observed.shape}.")
    if samples.shape[:-1] != observed.shape or not samples.size:
        raise ValueError(
            "`samples` must be a non-empty array of cells x features x samples, got shape "
            f"{samples.shape} for `observed` of shape {observed.shape}."
        )
    sample_min, sample_max = samples.min(-1), samples.max(-1)
    is_valid = ~np.isnan(observed + sample_min)
    if not is_valid.any():
        raise ValueError("Every entry is NaN in `observed` or in `samples`.")
    return float(((observed < sample_min) | (observed > sample_max))[is_valid].mean() ** 2)
