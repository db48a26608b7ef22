"""Tests of proteins on each replicate's mean of log2(1 + count)."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse, stats

from totalvi._utils.statistics import Floats
from totalvi.tl._common.design import EFFECT_COLUMN, Comparison, Design
from totalvi.tl._common.linear_models import Effects, estimate_weights, fit_linear_models

_CHUNK_SIZE = 2**22
_MIN_PROTEIN_COUNT = 3
_MIN_TOTAL_COUNT = 10
_MIN_FOREGROUND_FRACTION = 0.1
_MAX_BACKGROUND_FRACTION = 0.5
_ITERATION_COUNT = 10
# In log2: the least deviation of a protein between replicates, and the prior one of a background.
_MIN_DEVIATION, _BACKGROUND_DEVIATION = 0.03, 1.0


class ProteinValues(NamedTuple):
    """Cells x proteins."""

    counts: NDArray[np.float32]
    measured: NDArray[np.bool_]
    foreground: NDArray[np.float32]
    """The probability of the foreground given z."""
    background: NDArray[np.float32]


class ProteinMeans(NamedTuple):
    """Replicates x proteins: means over the cells that measured the protein."""

    cell_count: Floats
    mean_count: Floats
    log_count: Floats
    log_square: Floats
    elasticity: Floats
    """The derivative of log(1 + count) with respect to log(count)."""
    foreground: Floats
    background: Floats


def compute_protein_means(membership: sparse.csr_array, values: ProteinValues) -> ProteinMeans:
    """Average the cells of each row of `membership`."""
    by_cell, protein_count = membership.tocsc(), values.counts.shape[1]
    cells, step = np.flatnonzero(np.diff(by_cell.indptr)), _CHUNK_SIZE // protein_count
    totals = np.zeros((len(ProteinMeans._fields), membership.shape[0], protein_count))
    for rows in np.split(cells, range(step, len(cells), step)):
        counts, measured, *predictions = (array[rows] for array in values)
        logs = np.log2(1 + counts)
        terms = [measured, counts, logs, logs**2, counts / (1 + counts), *predictions]
        totals += [by_cell[:, rows] @ np.where(measured, np.nan_to_num(term), 0) for term in terms]
    return ProteinMeans(totals[0], *totals[1:] / totals[0].clip(min=1))


def _remove_staining_effects(logs: Floats, elasticity: Floats, background: Floats) -> Floats:
    """Subtract each replicate's depth and background level, fitted robustly across the proteins.

    Depth scales all counts, and the background level scales only the fraction `background`. The
    loss is Huber's, so the fit follows the majority of proteins, which are assumed unchanged.
    """
    loadings = elasticity[:, None] * np.column_stack([np.ones_like(background), background])
    centered, weights = logs - np.median(logs, axis=0), np.full_like(logs, _MIN_DEVIATION**-2)
    prior = np.diag([1e-6, _BACKGROUND_DEVIATION**-2])
    for _ in range(_ITERATION_COUNT):
        information = np.einsum("rp,pi,pj->rij", weights, loadings, loadings) + prior
        effects = np.linalg.solve(information, ((weights * centered) @ loadings)[..., None])
        fitted = effects[..., 0] @ loadings.T
        deviation = stats.median_abs_deviation(centered - fitted, scale="normal")
        # With a protein's own scale alone, the fit would collapse onto one or two proteins.
        deviation = (deviation + np.median(deviation)) / 2 + _MIN_DEVIATION
        weights = 1 / (deviation * np.maximum(deviation, np.abs(centered - fitted)))
    return logs - fitted


def _compare_panel(
    means: ProteinMeans, proteins: pd.Index, design: Design, delta: float
) -> pd.DataFrame:
    """Test proteins that all rows of `means` measured."""
    is_tested = (means.mean_count * means.cell_count).sum(0) >= _MIN_TOTAL_COUNT
    if is_tested.sum() < _MIN_PROTEIN_COUNT:
        return pd.DataFrame({"note": "too few counts"}, proteins)
    means = ProteinMeans._make(array[:, is_tested] for array in means)
    level, elasticity = 2 ** means.log_count.mean(0) - 1, means.elasticity.mean(0)
    background = (means.background.mean(0) / level).clip(max=1)
    logs = _remove_staining_effects(means.log_count, elasticity, background)
    variance = (means.log_square - means.log_count**2).mean(0).clip(min=0) / means.cell_count
    effects = fit_linear_models(logs, estimate_weights(logs, variance, design), design)

    # From a change in log2(1 + count) to one in the log2 of the signal, to first order.
    is_removed = background <= _MAX_BACKGROUND_FRACTION
    factor = 1 / (elasticity * (1 - background * is_removed))
    exposure = design.matrix[:, EFFECT_COLUMN]
    halves = exposure > exposure.mean(), exposure <= exposure.mean()
    foreground = np.max([means.foreground[half].mean(0) for half in halves], axis=0)
    notes = np.select(
        [foreground < _MIN_FOREGROUND_FRACTION, ~is_removed],
        ["background only", "background not removed"],
        "",
    )
    table = Effects(effects.lfc * factor, effects.error * factor, effects.dof).to_table(
        proteins[is_tested], delta
    )
    table = table.assign(base_mean=means.mean_count.mean(0), note=notes).reindex(proteins)
    return table.fillna({"note": "too few counts"})


def compare_proteins(
    means: ProteinMeans, proteins: pd.Index, comparison: Comparison, *, min_cells: int, delta: float
) -> list[tuple[Design, pd.DataFrame]]:
    """Test each protein in the replicates that measured it in `min_cells` cells."""
    is_present, results = means.cell_count >= min_cells, []
    for has_protein in np.unique(is_present, axis=1).T:
        replicates, in_panel = np.flatnonzero(has_protein), is_present[has_protein].all(0)
        design, table = comparison.build_design(replicates), pd.DataFrame(index=proteins)
        if design.problem is None:
            panel = ProteinMeans._make(array[np.ix_(replicates, in_panel)] for array in means)
            table = _compare_panel(panel, proteins[in_panel], design, delta)
        results.append((design, table.loc[proteins[(has_protein == is_present.T).all(1)]]))
    return results
