"""Fold changes between the mean levels of two groups, and the evidence that they exceed δ."""

from typing import NamedTuple

import numpy as np
from scipy import special

from totalvi.model.differential._results import Floats

_LN2 = np.log(2)
_PSEUDOCOUNT = 0.5
# The prior of a log2 fold change is a mixture of normals with standard deviations `_PRIOR_SD`. Its
# weights are fitted to the features of the comparison, with the pseudocounts `_DIRICHLET_PRIOR`,
# which favor no change.
_PRIOR_SD = np.array([1e-3, 0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 6.4])
_DIRICHLET_PRIOR = np.array([5, 0.2, 0.2, 0.2, 0.2, 0.2, 0.2, 0.2])
_EM_STEPS = 60
_POOLED_VARIANCE_PRIOR_CELLS = 20
# The error of the model's split into foreground and background, independent of the cell count.
_PROTEIN_ERROR = 0.1


class GroupSummary(NamedTuple):
    """The moments of the levels of two groups, along the first axis, and of both pooled.

    A small group may lack the rare cells that make a feature vary, so the tests raise its variance
    toward the pooled variance.
    """

    mean: Floats
    variance: Floats
    n_effective: Floats
    pooled_mean: Floats
    pooled_variance: Floats


class FoldChange(NamedTuple):
    """A log2 fold change and its standard error."""

    lfc: Floats
    error: Floats


def _convert_to_counts(mean: Floats, exposure: Floats) -> tuple[Floats, Floats]:
    """Return the means, with the lower one shrunk toward the higher, and the equivalent counts."""
    counts = mean * exposure + _PSEUDOCOUNT
    return counts / (exposure + _PSEUDOCOUNT / mean.max(0)), counts


def _estimate_fold_change(mean: Floats, exposure: Floats) -> FoldChange:
    """Compare the two rows of `mean`, each as precise as a Poisson count of mean x `exposure`."""
    shrunk_mean, counts = _convert_to_counts(mean, exposure)
    return FoldChange(np.log2(shrunk_mean[0] / shrunk_mean[1]), np.sqrt((1 / counts).sum(0)) / _LN2)


def _estimate_tested_fold_change(mean: Floats, exposure: Floats) -> FoldChange:
    """Return the fold change with the error at which a z-score equals the likelihood-ratio test.

    The Wald standard error would understate the evidence for the strongest markers, which have no
    counts in one group.
    """
    wald_estimate = _estimate_fold_change(mean, exposure)
    shrunk_mean, counts = _convert_to_counts(mean, exposure)
    pooled_mean = counts.sum(0) / (counts / shrunk_mean).sum(0)
    deviance = 2 * (counts * np.log(shrunk_mean / pooled_mean)).sum(0)
    is_distinct = (np.abs(wald_estimate.lfc) > 0.01) & (deviance > 0)
    return FoldChange(
        wald_estimate.lfc,
        np.where(is_distinct, np.abs(wald_estimate.lfc) / deviance**0.5, wald_estimate.error),
    )


def compare_counts(summary: GroupSummary) -> tuple[FoldChange, FoldChange]:
    """Return the fold change of the means as it is reported, and as it is tested."""
    dispersion = (summary.variance / summary.mean).clip(min=1e-12)
    tested_dispersion = np.maximum(dispersion, summary.pooled_variance / summary.pooled_mean)
    return (
        _estimate_fold_change(summary.mean, summary.n_effective / dispersion),
        _estimate_tested_fold_change(summary.mean, summary.n_effective / tested_dispersion),
    )


def compare_logs(summary: GroupSummary) -> tuple[FoldChange, FoldChange]:
    """Return the difference of mean logarithms, both to report and to test."""
    pooled_weight = _POOLED_VARIANCE_PRIOR_CELLS / (
        _POOLED_VARIANCE_PRIOR_CELLS + summary.n_effective
    )
    variance = summary.variance + pooled_weight * (summary.pooled_variance - summary.variance).clip(
        min=0
    )
    error = np.sqrt((variance / summary.n_effective).sum(0) + _PROTEIN_ERROR**2)
    estimate = FoldChange(summary.mean[0] - summary.mean[1], error)
    return estimate, estimate


def compute_change_log_odds(estimate: FoldChange, delta: float) -> Floats:
    """Return the log posterior odds that each change exceeds `delta` in its estimated direction.

    The prior is fitted to all features by empirical Bayes, which accounts for multiple testing.
    """
    is_finite = np.isfinite(estimate.lfc + estimate.error)
    magnitude, error = np.abs(estimate.lfc[is_finite]), estimate.error[is_finite]
    variance = _PRIOR_SD[:, None] ** 2 + error**2
    log_likelihood = -0.5 * (magnitude**2 / variance + np.log(variance))
    likelihood = special.softmax(log_likelihood, axis=0)
    weight = _DIRICHLET_PRIOR / _DIRICHLET_PRIOR.sum()
    for _ in range(_EM_STEPS):
        n_features = weight * (likelihood @ (1 / (weight @ likelihood))) + _DIRICHLET_PRIOR
        weight = n_features / n_features.sum()

    shrinkage_factor = _PRIOR_SD[:, None] ** 2 / variance
    z_score = (shrinkage_factor * magnitude - delta) / (error * np.sqrt(shrinkage_factor))
    log_weight = np.log(weight)[:, None] + log_likelihood
    log_changed, log_unchanged = (
        np.logaddexp.reduce(log_weight + special.log_ndtr(signed_z_score))
        for signed_z_score in (z_score, -z_score)
    )
    log_odds = np.full(len(is_finite), np.nan)
    log_odds[is_finite] = log_changed - log_unchanged
    return log_odds
