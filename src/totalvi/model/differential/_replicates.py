"""The variation of a fold change between samples, by a delete-one-sample jackknife."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import special

from totalvi._utils.quantiles import compute_quantile
from totalvi.model.differential._groups import Groups
from totalvi.model.differential._results import Floats

_MAX_DISJOINT_OVERLAP = 0.1
_MIN_REPLICATES = 1.5
_PRIOR_DOF = 3
# Without replicates, samples are assumed to vary with a coefficient of variation of 0.4, as
# edgeR's guide suggests for humans. This is the variance of a log2 ratio of two such samples.
_UNREPLICATED_VARIANCE, _UNREPLICATED_DOF = 2 * (0.4 / np.log(2)) ** 2, 10
_MAX_DOF = 1e6


class SampleSummary(NamedTuple):
    """How the cells of each comparison are distributed over samples."""

    fractions: Floats
    """2 x comparisons x samples."""

    @property
    def effective_counts(self) -> Floats:
        """2 x comparisons: the number of equally large samples with the same precision."""
        return 1 / np.square(self.fractions).sum(2)

    @property
    def is_disjoint(self) -> NDArray[np.bool_]:
        """Whether the two groups have almost no sample in common."""
        return self.fractions.min(0).sum(1) < _MAX_DISJOINT_OVERLAP * self._largest_overlap

    @property
    def _largest_overlap(self) -> Floats:
        """The overlap if all samples of the narrower group were among those of the other."""
        return self.effective_counts.min(0) / self.effective_counts.max(0)

    @property
    def is_replicated(self) -> NDArray[np.bool_]:
        """Whether each group has several samples."""
        return self.effective_counts.min(0) >= _MIN_REPLICATES

    @property
    def dof(self) -> Floats:
        """The degrees of freedom: Welch's for disjoint groups, else the smaller group's."""
        counts = self.effective_counts
        dof = (counts - 1).clip(min=1e-9)
        welch = np.square((1 / counts).sum(0)) / (1 / (counts**2 * dof)).sum(0)
        return np.where(self.is_disjoint, welch, dof.min(0))


def summarize_samples(groups: Groups) -> SampleSummary:
    """Return the distribution of each group's cells over `groups.sample_index`."""
    counts = groups.count_cells(groups.sample_index, int(groups.sample_index.max()) + 1)
    return SampleSummary(counts / counts.sum(2, keepdims=True))


def estimate_sample_variance(
    groups: Groups, lfc_changes: Floats, cell_variance: Floats
) -> tuple[Floats, Floats]:
    """Return the variance that samples add to `cell_variance`, and the sum's degrees of freedom.

    `lfc_changes` is samples x comparisons x features: the change of the log2 fold change when the
    sample is deleted. The results are comparisons x features.
    """
    summary = summarize_samples(groups)
    # With this weight, the estimate is the bias-reduced cluster-robust variance (CR2).
    weights = 1 - summary.fractions.max(0).T[..., None]
    excess = (weights * np.nan_to_num(lfc_changes) ** 2).sum(0) - cell_variance
    is_precise = cell_variance <= compute_quantile(cell_variance.T, 0.5)[:, None]
    typical = compute_quantile(np.where(is_precise, excess, np.nan).T, 0.5)[:, None].clip(min=0)
    dof, is_disjoint = summary.dof[:, None], summary.is_disjoint[:, None]
    moderated = (_PRIOR_DOF * typical + dof * excess) / (_PRIOR_DOF + dof)
    variance = np.maximum(excess, moderated).clip(min=0)
    # Samples that are in both groups mostly cancel, so only their own part is uncertain.
    inflation = np.square((variance + cell_variance) / variance.clip(min=1e-12))
    dof = (dof + _PRIOR_DOF) * np.where(is_disjoint, 1, inflation)
    is_assumed = is_disjoint & ~summary.is_replicated[:, None]
    variance = np.where(is_assumed, variance.clip(min=_UNREPLICATED_VARIANCE), variance)
    dof = np.where(is_assumed, _UNREPLICATED_DOF, dof).clip(max=_MAX_DOF)
    uses_samples = groups.uses_samples[:, None]
    return np.where(uses_samples, variance, 0), np.where(uses_samples, dof, np.inf)


def convert_to_normal_error(lfc: Floats, error: Floats, dof: Floats) -> Floats:
    """Return the error at which a z-score has the tail of `lfc / error` under Student's t."""
    if np.isinf(dof).all():
        return error
    score = np.abs(lfc / error).clip(1e-3, 1e6)
    # Wallace's approximation (1959), which does not underflow in the far tail.
    finite_dof = np.minimum(dof, _MAX_DOF)
    normal_score = np.sqrt(finite_dof * np.log1p(score**2 / finite_dof))
    normal_score *= (8 * finite_dof + 1) / (8 * finite_dof + 3)
    return np.where(np.isinf(dof), error, error * score / normal_score)


def get_interval_quantile(interval: float, dof: Floats) -> Floats:
    """Return the half-width of a central `interval`, in standard errors."""
    quantiles, is_finite = np.full(dof.shape, special.ndtri((1 + interval) / 2)), np.isfinite(dof)
    quantiles[is_finite] = special.stdtrit(dof[is_finite], (1 + interval) / 2)
    return quantiles
