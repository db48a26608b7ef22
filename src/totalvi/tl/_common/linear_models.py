"""Linear and negative binomial models of many features with one design matrix."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

from totalvi._utils.statistics import Floats, compute_pvalues, moderate_variances
from totalvi.tl._common.design import EFFECT_COLUMN, Design

_CHUNK_SIZE = 2**23
_PRIOR_COUNT = 0.125
_INITIAL_DISPERSION = 0.1
_ITERATION_COUNT = 5
_INTERVAL = 0.95


class Effects(NamedTuple):
    """For each feature, the log2 fold change per unit of exposure."""

    lfc: Floats
    error: Floats
    dof: float

    def to_table(self, features: pd.Index, delta: float) -> pd.DataFrame:
        """Return the estimates, their intervals, and p-values for a change beyond `delta`."""
        half_width = stats.t.ppf((1 + _INTERVAL) / 2, self.dof) * self.error
        columns = {
            "lfc": self.lfc,
            "lfc_se": self.error,
            "lfc_lower": self.lfc - half_width,
            "lfc_upper": self.lfc + half_width,
            "pvalue": compute_pvalues(*self, delta),
        }
        return pd.DataFrame(columns, features)


class LeastSquaresFit(NamedTuple):
    """Replicates are the rows of `fitted`, and features the last axis of each field."""

    effect: Floats
    unscaled_variance: Floats
    """The variance of `effect` if the weights are inverse variances."""
    fitted: Floats


def solve_least_squares(values: Floats, weights: Floats, matrix: Floats) -> LeastSquaresFit:
    """Regress each column of `values` on `matrix`, with its own column of `weights`."""
    term_count = matrix.shape[1]
    products = (matrix[:, :, None] * matrix[:, None]).reshape(len(matrix), -1)
    solutions, step = [], max(1, _CHUNK_SIZE // term_count**2)
    for start in range(0, values.shape[1], step):
        columns = slice(start, start + step)
        information = (weights[:, columns].T @ products).reshape(-1, term_count, term_count)
        right_sides = np.zeros((len(information), term_count, 2))
        right_sides[..., 0] = (weights[:, columns] * values[:, columns]).T @ matrix
        right_sides[:, EFFECT_COLUMN, 1] = 1
        solutions.append(np.linalg.solve(information, right_sides))
    solution = np.concatenate(solutions)
    effect, unscaled_variance = solution[:, EFFECT_COLUMN].T
    return LeastSquaresFit(effect, unscaled_variance, matrix @ solution[..., 0].T)


def estimate_weights(values: Floats, sampling_variance: Floats, design: Design) -> Floats:
    """Return inverse variances: `sampling_variance`, plus the variance between donors."""
    residuals = values - design.matrix @ np.linalg.lstsq(design.matrix, values)[0]
    total = np.square(residuals).sum(0) / design.residual_dof
    between = np.maximum(total - sampling_variance.mean(0), 0.2 * total)
    return 1 / (sampling_variance + (between + np.median(between)) / 2 + 1e-8)


def fit_linear_models(values: Floats, weights: Floats, design: Design) -> Effects:
    """Fit log2 `values` by weighted least squares, with moderated variances (Smyth, 2004)."""
    fit = solve_least_squares(values, weights, design.matrix)
    variances = (weights * np.square(values - fit.fitted)).sum(0) / design.residual_dof
    variances, dof = moderate_variances(variances, design.residual_dof)
    return Effects(fit.effect, np.sqrt(fit.unscaled_variance * variances).clip(min=1e-6), dof)


def fit_count_models(counts: Floats, size_factors: Floats, design: Design) -> Effects:
    """Fit negative binomial models with a log link, by quasi-likelihood (Lund et al., 2012).

    Each dispersion is shrunk to a trend in the mean, but is at least the feature's own estimate.
    """
    sizes = (size_factors / size_factors.mean())[:, None]
    counts = counts + _PRIOR_COUNT * sizes  # A condition without counts gets a finite estimate.

    def fit_means(
        dispersion: Floats | float, mean: Floats
    ) -> tuple[LeastSquaresFit, Floats, Floats]:
        """Also return the fitted means and the Pearson estimate of the quasi-dispersion."""
        for _ in range(_ITERATION_COUNT):
            response = np.log(mean / sizes) + (counts / mean - 1).clip(max=3)
            fit = solve_least_squares(response, mean / (1 + dispersion * mean), design.matrix)
            mean = sizes * np.exp(fit.fitted.clip(-15, 30))
        pearson = (np.square(counts - mean) / (mean + dispersion * mean**2)).sum(0)
        return fit, mean, pearson / design.residual_dof

    _, mean, scale = fit_means(_INITIAL_DISPERSION, sizes * counts.mean(0))
    scale, dof = moderate_variances(scale, design.residual_dof, np.log(counts.mean(0)))
    typical_mean = np.average(mean, axis=0, weights=1 / (1 + _INITIAL_DISPERSION * mean))
    dispersion = (scale * (1 + _INITIAL_DISPERSION * typical_mean) - 1) / typical_mean
    fit, _, scale = fit_means(dispersion.clip(min=1e-4), mean)
    error = np.sqrt(fit.unscaled_variance * scale.clip(min=1))
    return Effects(fit.effect / np.log(2), error / np.log(2), dof)


def adjust_pvalues(pvalues: pd.Series) -> Floats:
    """Return Benjamini-Hochberg adjusted p-values, and NaN for untested rows."""
    adjusted, is_tested = np.full(len(pvalues), np.nan), pvalues.notna().to_numpy()
    adjusted[is_tested] = stats.false_discovery_control(pvalues[is_tested])
    return adjusted


def check_test_arguments(delta: float, fdr_target: float, min_cells: int) -> None:
    """Raise `ValueError` if an argument of a test between conditions is out of range."""
    if not 0 <= delta < np.inf:
        raise ValueError(f"`delta` must be finite and at least 0, got {delta}.")
    if not 0 < fdr_target < 1:
        raise ValueError(f"`fdr_target` must be in (0, 1), got {fdr_target}.")
    if min_cells < 1:
        raise ValueError(f"`min_cells` must be at least 1, got {min_cells}.")
