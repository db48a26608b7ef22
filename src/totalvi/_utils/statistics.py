"""Empirical Bayes variances and p-values, for tests with few replicates."""

import numpy as np
from numpy.typing import NDArray
from scipy import optimize, special, stats

type Floats = NDArray[np.float64]

_MAX_PRIOR_DOF = 40.0
_MIN_TREND_FEATURES = 100
_NULL_GRID = (np.arange(4) + 0.5) / 4


def moderate_variances(
    variances: Floats, dof: float, covariate: Floats | None = None
) -> tuple[Floats, float]:
    """Shrink sample variances to a scaled inverse chi-squared prior (Smyth, 2004).

    The prior is fitted by the moments of the logarithms. Its scale is quadratic in `covariate`, if
    there are enough features. Returns the posterior variances and their degrees of freedom.
    """
    if len(variances) < 3:
        return variances, dof
    logs = np.log(variances.clip(min=1e-4 * np.median(variances) + 1e-12))
    logs += np.log(dof / 2) - special.digamma(dof / 2)
    trend = np.full_like(logs, logs.mean())
    if covariate is not None and len(variances) >= _MIN_TREND_FEATURES:
        basis = np.vander(covariate - covariate.mean(), 3)
        trend = basis @ np.linalg.lstsq(basis, logs)[0]
    excess = np.var(logs - trend, ddof=1) - special.polygamma(1, dof / 2)
    # A few features cannot show that their variances are equal.
    prior_dof = min(_MAX_PRIOR_DOF, len(variances) * dof / 4)
    if excess > special.polygamma(1, prior_dof / 2):
        prior_dof = optimize.brentq(lambda x: special.polygamma(1, x / 2) - excess, 1e-3, prior_dof)
    prior = np.exp(trend + special.digamma(prior_dof / 2) - np.log(prior_dof / 2))
    return (prior_dof * prior + dof * variances) / (prior_dof + dof), prior_dof + dof


def compute_pvalues(effect: Floats, error: Floats, dof: float, delta: float = 0) -> Floats:
    """Return two-sided t-test p-values, for a true effect that is uniform within ±`delta`."""
    size, null_effects = np.abs(effect), delta * _NULL_GRID[:, None]
    tails = stats.t.sf([(size - null_effects) / error, (size + null_effects) / error], dof)
    return np.minimum(tails.sum(0).mean(0), 1)
