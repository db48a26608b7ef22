"""Comparisons of groups that have no batch in common."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from totalvi.model.differential._plan import ComparisonPlan
from totalvi.model.differential._replicates import summarize_samples
from totalvi.model.differential._results import DifferentialResults

type TestResult = tuple[DifferentialResults, NDArray[np.bool_]]


def add_measured_difference(
    plan: ComparisonPlan,
    integrated: TestResult,
    test: Callable[[ComparisonPlan], TestResult],
    is_measured: NDArray[np.bool_],
) -> None:
    """Replace, in place, results that rest on integration, which also removes real differences.

    They become the comparison of the counts as measured. If each group has several batches, batch
    effects are part of the variation between samples. Otherwise a batch effect cannot be told from
    a difference: the interval then spans both results, and the evidence is the weaker one.
    """
    is_replaced = plan.has_separate_batches & is_measured
    comparisons = np.flatnonzero(is_replaced.any(1)).tolist()
    if plan.targets is not None or not comparisons:
        return
    selected = replace(plan.select_comparisons(comparisons), targets=([None], [None]))
    measured, keeps_background = test(selected)
    previous = DifferentialResults._make(column[comparisons] for column in integrated[0])
    batches = summarize_samples(replace(selected.groups, sample_index=selected.batch))
    agrees = previous.lfc_median * measured.lfc_median > 0
    previous_odds = np.where(agrees, previous.bayes_factor, -abs(previous.bayes_factor))
    combined = measured._replace(
        bayes_factor=np.minimum(measured.bayes_factor, previous_odds),
        lfc_lower=np.minimum(measured.lfc_lower, previous.lfc_lower),
        lfc_upper=np.maximum(measured.lfc_upper, previous.lfc_upper),
    )
    is_replicated = (batches.is_replicated & selected.groups.uses_samples)[:, None]
    columns = [np.where(is_replicated, *pair) for pair in zip(measured, combined, strict=True)]
    for old, new in zip([*integrated[0], integrated[1]], [*columns, keeps_background], strict=True):
        old[comparisons] = np.where(is_replaced[comparisons], new, old[comparisons])
