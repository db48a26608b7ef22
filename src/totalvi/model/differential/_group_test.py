"""The default test: whether the mean levels of two groups differ by more than δ."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from totalvi._utils.limits import check_memory
from totalvi.model.differential._evidence import (
    FoldChange,
    GroupSummary,
    compare_counts,
    compare_logs,
    compute_change_log_odds,
)
from totalvi.model.differential._levels import (
    LevelFunction,
    compute_protein_levels,
    compute_rna_levels,
    compute_separation_levels,
    sum_levels,
)
from totalvi.model.differential._plan import Batches, ComparisonPlan, compute_batch_weight
from totalvi.model.differential._replicates import (
    convert_to_normal_error,
    estimate_sample_variance,
    get_interval_quantile,
)
from totalvi.model.differential._results import DifferentialResults, Floats

# The error of a log2 fold change that depends entirely on decoding in another batch.
_DECODER_ERROR = 0.25
# The error of a protein's log2 fold change, as a fraction of the log2 background that was removed.
_SPLIT_ERROR_FRACTION = 0.08
_MIN_LOG2_SEPARATION = np.log2(4.5)
_MEMORY_HINT = "Compare fewer groups at a time, with `group1` and `group2`."


class _GroupEstimates(NamedTuple):
    """Comparisons x features."""

    lfc: Floats
    error: Floats
    tested_lfc: Floats
    """The fold change on the scale on which it is tested."""
    tested_error: Floats
    scale1: Floats
    scale2: Floats
    n_cells1: Floats
    n_cells2: Floats
    sample_variance: Floats
    """The variance of the fold change between samples, which the errors exclude."""
    dof: Floats

    @property
    def total_error(self) -> Floats:
        """The standard error of `lfc`, over cells and samples."""
        return np.hypot(self.error, np.sqrt(self.sample_variance))


def _iterate_strata(
    plan: ComparisonPlan, compute_levels: LevelFunction
) -> Iterator[tuple[NDArray[np.intp], Floats]]:
    """Yield the samples of each batch, or of all cells, with their sums.

    The sums are samples x 4 x groups x partitions x features. Both groups share one entry, unless
    they are decoded in different batches.
    """
    groups, feature_count = plan.groups, plan.available.shape[1]
    strata: list[tuple[NDArray[np.bool_] | slice, list[Batches]]] = [
        (plan.batch == batch, [[None]])
        for batch in np.flatnonzero(compute_batch_weight(plan.n_cells).any(0))
    ]
    if plan.targets is not None:
        strata = [(slice(None), list(dict.fromkeys(map(tuple, plan.targets))))]
    for selection, targets in strata:
        samples, local_indices = np.unique(groups.sample_index[selection], return_inverse=True)
        shape = len(samples), groups.n_partitions, feature_count
        check_memory(16 * math.prod(shape), location="The sums by sample", hint=_MEMORY_HINT)
        sums = [
            sum_levels(
                replace(plan.posterior, rows=groups.rows[selection]),
                local_indices * groups.n_partitions + groups.partition[selection],
                (len(samples) * groups.n_partitions, feature_count),
                compute_levels=compute_levels,
                head="protein" if plan.is_protein else "rna",
                batches=batches,
            ).reshape(4, *shape)
            for batches in targets
        ]
        yield samples, np.stack(sums, axis=2).swapaxes(0, 1)


def _weigh_means(sums: Floats) -> Floats:
    """Return a stratum's weight, and its two groups' means times that weight."""
    weight = compute_batch_weight(sums[0])
    return np.stack([weight, *(weight * sums[1] / sums[0].clip(min=1))])


def _compute_mean_and_variance(sums: Floats) -> list[Floats]:
    n_cells, value_sum, sum_of_squares, noise_sum = sums
    mean = value_sum / n_cells.clip(min=1)
    return [
        mean,
        np.maximum(
            (sum_of_squares - value_sum * mean) / (n_cells - 1).clip(min=1),
            noise_sum / n_cells.clip(min=1),
        ),
    ]


def _estimate_fold_changes(plan: ComparisonPlan, compute_levels: LevelFunction) -> _GroupEstimates:
    """Average each group's mean and variance over the batches, with the same weights for both."""
    shape = (len(plan.groups.names), plan.available.shape[1])
    total_weight, n_cells, variance_factor = (
        np.zeros(shape),
        np.zeros((2, *shape)),
        np.zeros((2, *shape)),
    )
    group_moments, pooled_moments = np.zeros((2, 2, *shape)), np.zeros((2, *shape))
    membership, uses_samples = plan.groups.membership.astype(float), plan.groups.uses_samples.any()
    changes_shape = plan.groups.sample_index.max() + 1, 3, *shape
    check_memory(4 * math.prod(changes_shape), location="The jackknife", hint=_MEMORY_HINT)
    deletion_changes = np.zeros(changes_shape)
    for samples, sample_sums in _iterate_strata(plan, compute_levels):
        sums = membership @ sample_sums.sum(0)
        weighted_means = _weigh_means(sums)
        for sample, deleted in zip(samples, sample_sums, strict=True) if uses_samples else ():
            remaining = sums[:2] - membership @ deleted[:2]
            deletion_changes[sample] += _weigh_means(remaining) - weighted_means
        weight = compute_batch_weight(sums[0])
        total_weight += weight
        n_cells += sums[0] * (weight > 0)
        variance_factor += weight**2 / sums[0].clip(min=1)
        group_moments += weight * np.stack(_compute_mean_and_variance(sums))
        pooled_moments += weight * np.stack(_compute_mean_and_variance(sums.sum(1)))

    mean, variance = group_moments / total_weight
    summary = GroupSummary(
        mean, variance, total_weight**2 / variance_factor, *pooled_moments / total_weight
    )
    estimate, tested = (compare_logs if plan.is_protein else compare_counts)(summary)
    scale = 2**mean if plan.is_protein else mean
    sample_variance, dof = np.zeros(shape), np.full(shape, np.inf)
    if uses_samples:
        weights = total_weight + deletion_changes[:, :1]
        means = mean * total_weight + deletion_changes[:, 1:]
        means /= np.where(weights > 1e-6, weights, np.nan)
        changes = means - mean
        if not plan.is_protein:  # Half a count keeps the logarithm of an absent gene finite.
            pseudocount = 0.5 * summary.pooled_variance / summary.pooled_mean / summary.n_effective
            changes = np.log2((means + pseudocount) / (mean + pseudocount))
        sample_variance, dof = estimate_sample_variance(
            plan.groups, changes[:, 0] - changes[:, 1], estimate.error**2
        )
    return _GroupEstimates._make([*estimate, *tested, *scale, *n_cells, sample_variance, dof])


def _is_background_ambiguous(plan: ComparisonPlan) -> NDArray[np.bool_]:
    """Return whether each protein's background is so near its foreground that it may be signal."""
    pooled_groups = replace(plan.groups, sample_index=np.zeros_like(plan.groups.sample_index))
    pooled_plan = replace(plan, groups=pooled_groups, targets=([None], [None]))
    ((_, sample_sums),) = _iterate_strata(pooled_plan, compute_separation_levels)
    sums = plan.groups.membership.astype(float) @ sample_sums[0]
    n_positive, separation = sums[:2].sum(1)
    shared_background = plan.posterior.module.protein_decoder.shared
    is_level_known = (
        np.False_ if shared_background is None else shared_background.is_level_known.cpu().numpy()
    )
    return (separation < _MIN_LOG2_SEPARATION * n_positive) & ~is_level_known


def compare_groups(
    plan: ComparisonPlan,
    *,
    delta: float,
    interval: float,
    prior_count: float,
    with_background: bool,
    imputed_fraction: Floats | float = 0,
) -> tuple[DifferentialResults, NDArray[np.bool_]]:
    """Test for a change above `delta`. Also return a mask of fold changes that keep background."""
    is_transformed = plan.is_unmatched if plan.targets is None else list(plan.targets[0]) != [None]
    decoder_error = (
        _DECODER_ERROR * is_transformed * np.maximum(plan.imbalance[:, None], imputed_fraction)
    )

    def compute_log_odds(estimates: _GroupEstimates, split_error: Floats | float = 0) -> Floats:
        error = np.hypot(np.hypot(estimates.tested_error, decoder_error), split_error)
        error = np.hypot(error, np.sqrt(estimates.sample_variance))
        error = convert_to_normal_error(estimates.tested_lfc, error, estimates.dof)
        comparison_estimates = map(FoldChange, estimates.tested_lfc, error)
        return np.stack(
            [compute_change_log_odds(estimate, delta) for estimate in comparison_estimates]
        )

    background_variants = [False, True] if plan.is_protein and not with_background else [True]
    compute_protein_variants = partial(
        compute_protein_levels, prior_count=prior_count, with_background=background_variants
    )
    estimate_fold_changes = partial(
        _estimate_fold_changes,
        compute_levels=compute_protein_variants if plan.is_protein else compute_rna_levels,
    )
    with np.errstate(invalid="ignore", divide="ignore"):  # Unmeasured features give NaN.
        results = replace(plan, n_variants=len(background_variants)).run_test(estimate_fold_changes)
        estimates, *other_variants = map(
            _GroupEstimates._make, np.split(np.stack(results), len(background_variants), -1)
        )
        lfc, error = estimates.lfc, estimates.total_error
        keeps_background = np.zeros(lfc.shape, bool)
        if not other_variants:
            log_odds = compute_log_odds(estimates)
        # The split into foreground and background can differ between groups with equal counts.
        for total_estimates in other_variants:
            ratios = [
                total_estimates.scale1 / estimates.scale1,
                total_estimates.scale2 / estimates.scale2,
            ]
            split_error = _SPLIT_ERROR_FRACTION * np.log2(ratios).mean(0)
            total_log_odds = compute_log_odds(total_estimates)
            log_odds = np.minimum(
                compute_log_odds(estimates, split_error),
                np.where(
                    estimates.tested_lfc * total_estimates.tested_lfc > 0,
                    total_log_odds,
                    -abs(total_log_odds),
                ),
            )
            keeps_background = _is_background_ambiguous(plan) & (
                abs(total_estimates.lfc) < abs(lfc)
            )
            lfc = np.where(keeps_background, total_estimates.lfc, lfc)
            error = np.where(
                keeps_background, total_estimates.total_error, np.hypot(error, split_error)
            )

    error = np.hypot(error, decoder_error)
    half_width = get_interval_quantile(interval, estimates.dof) * error
    return DifferentialResults(
        bayes_factor=log_odds,
        lfc_median=lfc,
        lfc_lower=lfc - half_width,
        lfc_upper=lfc + half_width,
        lfc_mean=lfc.copy(),
        lfc_std=error,
        scale1=estimates.scale1,
        scale2=estimates.scale2,
        n_cells1=estimates.n_cells1,
        n_cells2=estimates.n_cells2,
    ), keeps_background
