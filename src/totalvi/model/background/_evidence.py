"""Whether a protein's lowest population is background, and the threshold of its signal.

The counts of one population do not determine whether it is background or signal. Its log odds of
being signal are a prior plus one log Bayes factor for each source of evidence.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import special, stats

from totalvi._utils.quantiles import compute_quantile
from totalvi.model.background._lowest_population import (
    MIN_LOG_RATIO,
    Array,
    LowestPopulation,
    compute_signal_density,
)

_PRIOR_LOG_ODDS, _PAN_LEUKOCYTE_LOG_ODDS = -1.5, 3.0
# Classifying signal as background has twice the cost of the opposite error.
_DECISION_LOG_ODDS = -math.log(2)
_MAX_LOG_BAYES_FACTOR = 6.0
# The panel's log backgrounds are normal. Pseudo-observations regularize a small panel's estimate.
_PANEL_PRIOR_MEAN, _PANEL_PRIOR_DEVIATION, _PANEL_PRIOR_COUNT = math.log(8), 1.0, 2
_PANEL_ITERATIONS = 10
# The log background around its prediction from empty droplets: Student's t, ν = 4.
_AMBIENT_DISTRIBUTION = stats.t(4, scale=0.35)
_LOG_RATIOS = np.arange(0, 12, 0.1)
# A gene is expressed above this count per cell, if that is also this fraction of its top level.
_MIN_GENE_COUNT, _MIN_GENE_FRACTION = 0.1, 0.12
# The typical standard deviation of log background after removing the nonspecific binding.
_BACKGROUND_DEVIATION = 0.14
POPULATION_RADIUS = 0.5
_UNDETERMINED_LOG_RATIO = math.log(6)
# Spillover is at most a fifth of the bright cells' level, and 8 times the lowest population's.
_SPILLOVER_LOG_RATIO, _MAX_SPILLOVER_LOG_RATIO = math.log(5), math.log(8)
_UNEXPRESSED_GENE_FRACTION = 0.03
_MIN_LOG_THRESHOLD = math.log(0.6)


class Evidence(NamedTuple):
    """The evidence on each protein, in addition to its lowest population."""

    adjusted: Array
    """Cells x proteins: the log expected count without the nonspecific binding, or NaN."""
    gene_counts: Array
    """Cells x proteins: the encoding gene's expected count at the median depth, or NaN."""
    log_ambient: Array
    """The log background that empty droplets predict, or NaN."""
    is_control: NDArray[np.bool_]
    is_pan_leukocyte: NDArray[np.bool_]


class Decision(NamedTuple):
    """The decision for each protein, on the scale of :attr:`Evidence.adjusted`."""

    log_level: Array
    log_threshold: Array
    has_negative_cells: NDArray[np.bool_]


class _PanelDistribution(NamedTuple):
    """The normal distribution of the panel's log backgrounds."""

    mean: float
    deviation: float


def _compute_gene_level(
    evidence: Evidence, is_selected: NDArray[np.bool_], quantile: float
) -> Array:
    return compute_quantile(np.where(is_selected, evidence.gene_counts, np.nan), quantile)


def _score_gene(evidence: Evidence, is_selected: NDArray[np.bool_], quantile: float) -> Array:
    """Return the log Bayes factor from the gene's level where `is_selected`; 0 without a gene."""
    level = _compute_gene_level(evidence, is_selected, quantile)
    top_level, peak_level = (
        compute_quantile(evidence.gene_counts, probability) for probability in (0.95, 0.99)
    )
    # A gene with a low level in these cells may mark a cell type with a frequency below 5%.
    reference_level = np.where(level < _MIN_GENE_COUNT, peak_level, top_level)
    return np.where(
        level < _MIN_GENE_FRACTION * reference_level,
        -3 * peak_level.clip(max=1),  # The absence of a rare transcript is weak evidence.
        np.nan_to_num(4 * np.log(level / _MIN_GENE_COUNT)).clip(0, 5),
    )


def _score_variation(distance: Array) -> Array:
    """Return the log Bayes factor from variation that the nonspecific binding does not explain."""
    is_near = distance < math.log(3.3)
    values, count = np.where(is_near, distance, 0), is_near.sum(0).clip(min=1)
    variance = (values**2).sum(0) / count - (values.sum(0) / count) ** 2
    return (1.25 * np.log(variance.clip(min=1e-6) / _BACKGROUND_DEVIATION**2)).clip(-3, 1.5)


def _score_brighter_cells(distance: Array) -> Array:
    """Return the log Bayes factor from the brightest 10% of cells, which imply negative cells."""
    log2_ratio = (np.nan_to_num(compute_quantile(distance, 0.9)) - math.log(3)) / math.log(2)
    return (-3 * log2_ratio).clip(-_MAX_LOG_BAYES_FACTOR, 0)


def _score_level(level: Array, background_distribution: stats.rv_continuous) -> Array:
    """Return the log Bayes factor from a population's `level`, given the background's prior."""
    weights = compute_signal_density(_LOG_RATIOS) / compute_signal_density(_LOG_RATIOS).sum()
    log_densities = background_distribution.logpdf(level[:, None] - _LOG_RATIOS)
    log_ratio = special.logsumexp(log_densities, axis=1, b=weights) - log_densities[:, 0]
    return log_ratio.clip(-_MAX_LOG_BAYES_FACTOR, _MAX_LOG_BAYES_FACTOR)


def _fit_panel(level: Array, weight: Array) -> _PanelDistribution:
    """Return the mean and standard deviation of the log backgrounds, from weighted levels."""
    total_weight = weight.sum() + _PANEL_PRIOR_COUNT
    mean = (weight @ level + _PANEL_PRIOR_COUNT * _PANEL_PRIOR_MEAN) / total_weight
    sum_of_squares = weight @ (level - mean) ** 2 + _PANEL_PRIOR_COUNT * _PANEL_PRIOR_DEVIATION**2
    return _PanelDistribution(float(mean), math.sqrt(sum_of_squares / total_weight))


def _compute_log_odds(
    population: LowestPopulation, evidence: Evidence
) -> tuple[Array, _PanelDistribution]:
    """Return the log odds that each lowest population is signal, and the panel's backgrounds."""
    level, distance = population.level, evidence.adjusted - population.level
    is_measured, has_ambient = ~np.isnan(distance).all(0), ~np.isnan(evidence.log_ambient)
    indirect_score = _score_gene(evidence, np.abs(distance) < POPULATION_RADIUS, 0.2)
    indirect_score += _score_variation(distance)
    brighter_score = _score_brighter_cells(distance)
    # Empty droplets measure the background, and so replace the indirect evidence.
    ambient_score = _score_level(np.nan_to_num(level - evidence.log_ambient), _AMBIENT_DISTRIBUTION)

    is_background = is_measured & ~evidence.is_pan_leukocyte & (level <= np.median(level))
    weight = is_background.astype(float)
    for _ in range(_PANEL_ITERATIONS):
        panel = _fit_panel(level, weight)
        log_odds = _PRIOR_LOG_ODDS + indirect_score + _score_level(level, stats.norm(*panel))
        log_odds[evidence.is_pan_leukocyte] = log_odds[evidence.is_pan_leukocyte].clip(
            _PAN_LEUKOCYTE_LOG_ODDS
        )
        log_odds = np.where(has_ambient, _PRIOR_LOG_ODDS + ambient_score, log_odds) + brighter_score
        log_odds[evidence.is_control] = -np.inf
        weight = special.expit(-log_odds) * is_measured
    return log_odds, panel


def _find_threshold(
    population: LowestPopulation, evidence: Evidence, panel: _PanelDistribution
) -> Array:
    """Return the log threshold of signal, assuming that the lowest population is background.

    Cells without the target can carry spillover of a bright antibody. A level far below that of the
    bright cells is therefore also background if the gene is near zero in the dim cells, or if the
    level is typical of the panel's backgrounds and the gene is not expressed.
    """
    adjusted = evidence.adjusted
    threshold = population.level + np.maximum(MIN_LOG_RATIO, 2.5 * population.deviation)
    bright_level = compute_quantile(adjusted, 0.98)
    bright_gene_level = _compute_gene_level(evidence, adjusted > bright_level - MIN_LOG_RATIO, 0.5)
    panel_limit, spillover_limit = (
        np.minimum(bright_level - _SPILLOVER_LOG_RATIO, limit)
        for limit in (panel.mean + MIN_LOG_RATIO, population.level + _MAX_SPILLOVER_LOG_RATIO)
    )
    is_above = adjusted > threshold
    expression_weight = (_score_gene(evidence, is_above & (adjusted < panel_limit), 0.5) / 3).clip(
        0, 1
    )
    dim_gene_level = _compute_gene_level(evidence, is_above & (adjusted < spillover_limit), 0.5)
    # Both weights are continuous, so that the threshold is stable between fits.
    log2_ratio = np.log2(
        np.minimum(
            _UNEXPRESSED_GENE_FRACTION * bright_gene_level / dim_gene_level, bright_gene_level
        )
    )
    increases = [
        (1 - expression_weight) * (panel_limit - threshold),
        (0.5 + log2_ratio).clip(0, 1) * (spillover_limit - threshold),
    ]
    return threshold + np.nan_to_num(increases).max(0).clip(min=0)


def decide_background(population: LowestPopulation, evidence: Evidence) -> Decision:
    """Return each protein's background and threshold. Ambiguous populations count as signal."""
    log_odds, panel = _compute_log_odds(population, evidence)
    has_negative_cells = log_odds < _DECISION_LOG_ODDS
    default_level = np.minimum(population.level - _UNDETERMINED_LOG_RATIO, panel.mean)
    ambient_level = np.minimum(evidence.log_ambient, population.level - 2 * MIN_LOG_RATIO)
    unobserved_level = np.where(np.isnan(ambient_level), default_level, ambient_level)
    threshold = np.where(
        has_negative_cells,
        _find_threshold(population, evidence, panel),
        unobserved_level + MIN_LOG_RATIO,
    )
    return Decision(
        np.where(has_negative_cells, population.level, unobserved_level),
        np.where(evidence.is_control, np.inf, threshold.clip(_MIN_LOG_THRESHOLD)),
        has_negative_cells,
    )
