"""The table of results: test statistics, raw count statistics, significance calls and notes."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse, special

from totalvi.model.differential._pair_test import PROBABILITY_EPSILON
from totalvi.model.differential._plan import MIN_GROUP_CELLS, ComparisonPlan
from totalvi.model.differential._replicates import summarize_samples
from totalvi.model.differential._results import DifferentialResults, Floats, Note, has_note

PAPER_THRESHOLD = 0.7
"""The log Bayes factor above which the paper calls a feature differentially expressed."""
_NORMALIZED_DEPTH = 1e4
_CELL_CHUNK_SIZE = 4_096


class RawCounts(NamedTuple):
    """2 x comparisons x features, over the cells of each group that measured the feature."""

    measured_fraction: Floats
    mean: Floats
    detected_fraction: Floats
    normalized_mean: Floats


def summarize_raw_counts(plan: ComparisonPlan) -> RawCounts:
    """Return the statistics of the raw counts of each group in `plan`."""
    groups, arrays = plan.groups, plan.posterior.data.arrays
    totals = np.zeros((4, groups.n_partitions, plan.available.shape[1]))
    for start in range(0, len(groups.rows), _CELL_CHUNK_SIZE):
        chunk = slice(start, start + _CELL_CHUNK_SIZE)
        rows, partition = groups.rows[chunk], groups.partition[chunk]
        indicator = sparse.csr_array(
            (np.ones(len(rows)), (partition, np.arange(len(rows)))),
            (groups.n_partitions, len(rows)),
        )
        if plan.is_protein:
            counts = arrays.protein[rows]
            totals[:3] += [indicator @ term for term in (arrays.measured[rows], counts, counts > 0)]
            totals[3] = np.nan
        else:
            counts = arrays.rna[rows]
            scale_factor = _NORMALIZED_DEPTH / counts.sum(1).clip(min=1)
            batches = (
                np.eye(len(plan.available))[plan.batch[chunk]] * counts.sum(1).astype(bool)[:, None]
            )
            totals[0] += indicator @ batches @ plan.available
            sums = (
                indicator @ counts,
                indicator @ counts.sign(),
                indicator.multiply(scale_factor) @ counts,
            )
            totals[1:] += [total.toarray() for total in sums]
    n_measured, *sums = groups.membership.astype(float) @ totals[:, None]
    means = sums / np.where(n_measured > 0, n_measured, np.nan)
    return RawCounts(n_measured / plan.n_cells.sum(2, keepdims=True), *means)


def build_modality_table(
    plan: ComparisonPlan,
    results: DifferentialResults,
    raw_counts: RawCounts,
    *,
    keeps_background: NDArray[np.bool_] | bool,
    all_cells_decoded: bool,
    all_stats: bool,
) -> pd.DataFrame:
    """Return a row for each comparison and feature.

    ``order`` is the comparison's index, and ``note`` holds :class:`Note` flags.
    """
    features = plan.posterior.data.schema.features.iloc[plan.columns]
    is_missing = np.isnan(results.lfc_median)
    uses_own_batches = plan.targets is not None and list(plan.targets[0]) == [None]
    is_transformed = (
        plan.is_unmatched
        if plan.targets is None and not all_cells_decoded
        else not uses_own_batches
    )
    is_imputed = is_transformed & (raw_counts.measured_fraction < 1).any(0) & ~is_missing
    has_no_counts = (raw_counts.mean == 0).all(0)
    results.bayes_factor[has_no_counts & ~is_missing] = np.log(PROBABILITY_EPSILON)
    n_cells = np.stack([results.n_cells1, results.n_cells2]).astype(int)
    samples = summarize_samples(plan.groups)
    is_unreplicated = plan.groups.uses_samples & samples.is_disjoint & ~samples.is_replicated
    notes = (
        Note.NOT_MEASURED * is_missing
        | Note.NO_COUNTS * has_no_counts
        | Note.IMPUTED * is_imputed
        | Note.DIFFERENT_BATCHES * (plan.has_separate_batches & ~is_missing)
        | Note.NO_REPLICATES * (is_unreplicated[:, None] & ~is_missing)
        | Note.FEW_CELLS * ((n_cells < MIN_GROUP_CELLS).any(0) & ~is_missing)
        | Note.BACKGROUND_KEPT * keeps_background
    )
    values: dict[str, NDArray[np.generic]] = {
        "proba_de": special.expit(results.bayes_factor),
        "proba_not_de": special.expit(-results.bayes_factor),
        **results._asdict(),
        "n_cells1": n_cells[0],
        "n_cells2": n_cells[1],
    }
    if all_stats:
        statistics = {
            "raw_mean": raw_counts.mean,
            "non_zeros_proportion": raw_counts.detected_fraction,
        }
        for name, statistic in (
            statistics | {"raw_normalized_mean": raw_counts.normalized_mean}
        ).items():
            values |= {f"{name}1": statistic[0], f"{name}2": statistic[1]}
    order = np.arange(len(is_missing)).repeat(len(features))
    names = np.array(
        [[f"{group1} vs {group2}", group1, group2] for group1, group2 in plan.groups.names], object
    )
    return pd.DataFrame(
        {
            **dict(zip(["comparison", "group1", "group2"], names[order].T, strict=True)),
            **{name: np.tile(column, len(names)) for name, column in features.items()},
            **{name: column.ravel() for name, column in values.items()},
            "note": notes.ravel(),
            "order": order,
        },
        index=np.tile(features.index, len(names)),
    )


def add_significance_columns(table: pd.DataFrame, *, mode: str, fdr_target: float) -> pd.DataFrame:
    """Sort each comparison by evidence, and add the columns ``is_de`` and ``is_de_fdr_*``."""
    table = table.iloc[np.lexsort([-table["bayes_factor"], table["order"]])].copy()
    order, error_probability = table.pop("order").to_numpy(), table["proba_not_de"]
    has_counts = ~has_note(table["note"].to_numpy(), Note.NO_COUNTS)
    if mode == "vanilla":
        table["proba_m1"], table["proba_m2"] = table["proba_de"], error_probability
        table.loc[~has_counts, ["proba_m1", "proba_m2", "bayes_factor"]] = 0.5, 0.5, 0
        error_probability = np.minimum(table["proba_m1"], table["proba_m2"])
        table["proba_de"], table["proba_not_de"] = 1 - error_probability, error_probability
    elif mode != "groups":  # The posterior expected FDR of the features up to each one.
        by_comparison = error_probability.groupby(order)
        error_probability = by_comparison.cumsum() / (by_comparison.cumcount() + 1)
    passes_fdr = (error_probability <= fdr_target) & has_counts
    is_significant = table["bayes_factor"] > PAPER_THRESHOLD if mode == "paper" else passes_fdr
    table.insert(table.columns.get_loc("proba_de"), "is_de", is_significant.to_numpy())
    table[f"is_de_fdr_{fdr_target}"] = passes_fdr.to_numpy()
    return table
