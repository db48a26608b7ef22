"""Each protein's lowest population of cells, and the nonspecific binding shared by all proteins.

The log expected count of cell n and protein t is a mixture::

    x = c_t + λ_t k_n + Normal(0, τ_t)    with probability w_t
    x = c_t + λ_t k_n + d                 otherwise, with d from `compute_signal_density`

k is the cell's nonspecific binding. The posterior of (c, τ, w) is evaluated on a grid, so that no
result depends on a starting point; λ and k are updated by expectation maximization.
"""

import math
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import special

from totalvi._utils.quantiles import compute_quantile

type Array = NDArray[np.floating]

MIN_LOG_RATIO = math.log(2)
"""Signal is at least twice the background."""
_SIGNAL_ONSET_SCALE, _SIGNAL_DECAY = 0.15, 2.5
# Cells that are too dim to be called foreground must not inflate τ of the lowest population.
_MIN_DIM_LOG_RATIO = 0.35
_OUTLIER_DENSITY = 0.01

_GRID_STEP = 0.08
_GRID = np.arange(-5, 15, _GRID_STEP)
_DEVIATIONS = np.array([0.1, 0.14, 0.19, 0.26, 0.36, 0.5])
_FRACTIONS = np.array([0.1, 0.25, 0.5, 0.75, 0.9, 0.98])
_TYPICAL_DEVIATION = 0.18
_LOG_DEVIATION_PRIOR = -0.5 * (np.log(_DEVIATIONS / _TYPICAL_DEVIATION) / 0.25) ** 2
# Expected counts are smooth in z, so the cells count as this many independent observations.
_EFFECTIVE_SAMPLE_SIZE = 25
_MODE_RADIUS = 0.6

_MIN_LOG_RATE, _MIN_SHARED_LOADING, _FIXED_LOADING_RATIO = -0.7, 0.2, 1e3
_EM_ITERATIONS = 6
_LOADING_PRIOR_VARIANCE_RATIO, _MAX_LOADING = 0.01, 1.5
_BINDING_PRIOR_PRECISION = 4.0
# Over this range of distances below the main population, a minority becomes a separate population.
_MINORITY_LOG_RATIOS = np.log([3, 5])
_MIN_MINORITY_FRACTION, _MIN_MINORITY_CELLS = 0.01, 10


class LowestPopulation(NamedTuple):
    """For each protein: c, τ and w."""

    level: Array
    deviation: Array
    fraction: Array

    def get_membership(self, adjusted: Array) -> Array:
        """Return the probability that each value of x - λk is from this population; 0 for NaN."""
        distance = adjusted - self.level.astype(adjusted.dtype)
        parameters = (array.astype(adjusted.dtype) for array in (self.deviation, self.fraction))
        member_density, nonmember_density = _compute_densities(distance, *parameters)
        return np.nan_to_num(member_density / (member_density + nonmember_density))


def compute_signal_density(log_ratio: Array, min_log_ratio: float = MIN_LOG_RATIO) -> Array:
    """Return the prior density of log(signal / background): exponential from `min_log_ratio`."""
    excess = log_ratio - min_log_ratio
    onset = special.expit(excess / _SIGNAL_ONSET_SCALE)
    return onset * np.exp(-excess.clip(-min_log_ratio) / _SIGNAL_DECAY) / _SIGNAL_DECAY


def _compute_densities(distance: Array, deviation: Array, fraction: Array) -> tuple[Array, Array]:
    """Return the two terms of the mixture's density, at a `distance` above c."""
    normal = np.exp(-0.5 * np.minimum((distance / deviation) ** 2, 100))
    member_density = fraction / (deviation * math.sqrt(2 * math.pi)) * normal
    return member_density, (
        (1 - fraction) * compute_signal_density(distance, _MIN_DIM_LOG_RATIO) + _OUTLIER_DENSITY
    )


@cache
def _tabulate_log_density() -> Array:
    """Return fractions x deviations x levels x bins, as a view of one value for each distance."""
    distances = np.arange(1 - len(_GRID), len(_GRID)) * _GRID_STEP
    member_density, nonmember_density = _compute_densities(
        distances, _DEVIATIONS[:, None], _FRACTIONS[:, None, None]
    )
    log_density = np.log(member_density + nonmember_density).astype(np.float32)
    return np.lib.stride_tricks.sliding_window_view(log_density, len(_GRID), axis=-1)[:, :, ::-1]


def _fit_mixture(adjusted: Array) -> LowestPopulation:
    """Return the posterior means of (c, τ, w) around the mode of c, ignoring NaN."""
    rows, columns = np.nonzero(~np.isnan(adjusted))
    bins = np.rint((adjusted[rows, columns] - _GRID[0]) / _GRID_STEP).clip(0, len(_GRID) - 1)
    shape = len(_GRID), adjusted.shape[1]
    counts = np.bincount(bins.astype(int) * shape[1] + columns, minlength=math.prod(shape))
    histogram = counts.reshape(shape).astype(np.float32)
    histogram *= _EFFECTIVE_SAMPLE_SIZE / histogram.sum(0).clip(min=_EFFECTIVE_SAMPLE_SIZE)
    log_posterior = np.stack([table.copy() @ histogram for table in _tabulate_log_density()])
    log_posterior += _LOG_DEVIATION_PRIOR[:, None, None].astype(np.float32)
    posterior = np.exp((log_posterior - log_posterior.max((0, 1, 2))).clip(min=-50))
    posterior *= np.abs(_GRID[:, None] - _GRID[posterior.sum((0, 1)).argmax(0)]) < _MODE_RADIUS
    posterior /= posterior.sum((0, 1, 2))
    return LowestPopulation(
        _GRID @ posterior.sum((0, 1)),
        _DEVIATIONS @ posterior.sum((0, 2)),
        _FRACTIONS @ posterior.sum((1, 2)),
    )


def find_lowest_population(adjusted: Array) -> LowestPopulation:
    """Fit the mixture to x - λk, as cells x proteins with NaN where not measured.

    The mixture ignores a small minority below its population. The level moves to such a minority
    continuously with its distance, so that it is stable between fits.
    """
    population = _fit_mixture(adjusted)
    measured_count = (~np.isnan(adjusted)).sum(0).clip(min=2 * _MIN_MINORITY_CELLS)
    lower_quantile = compute_quantile(
        adjusted, np.maximum(_MIN_MINORITY_FRACTION, _MIN_MINORITY_CELLS / measured_count)
    )
    minority_level = compute_quantile(
        np.where(adjusted < lower_quantile + _MODE_RADIUS, adjusted, np.nan), 0.5
    )
    weight = np.interp(
        np.nan_to_num(population.level - lower_quantile), _MINORITY_LOG_RATIOS, [0, 1]
    )
    return population._replace(
        level=population.level + weight * np.nan_to_num(minority_level - population.level),
        deviation=population.deviation + weight * (_TYPICAL_DEVIATION - population.deviation),
    )


def _initialize_binding(log_rates: Array) -> Array:
    """Return a low quantile of each cell's proteins, shrunk if the panel is small."""
    residuals = log_rates - compute_quantile(log_rates, 0.25)
    protein_count = (~np.isnan(residuals)).sum(1)
    binding = np.nan_to_num(compute_quantile(residuals.T, 0.3))
    return (binding - np.median(binding)) * protein_count / (protein_count + 3)


def fit_nonspecific_binding(
    log_rates: Array, is_control: NDArray[np.bool_], fixed_binding: Array | None = None
) -> tuple[Array, Array]:
    """Return k for each cell and λ for each protein. k has the median 0, and λ the median 1."""
    binding, loading = _fit_factor(
        log_rates, is_control, fixed_binding, _LOADING_PRIOR_VARIANCE_RATIO
    )
    # Nonspecific binding raises every antibody. A factor that leaves many unchanged is biology,
    # unless controls show otherwise, so k is estimated from the unchanged antibodies alone.
    is_detected = np.nan_to_num(compute_quantile(log_rates, 0.5), nan=-np.inf) > _MIN_LOG_RATE
    is_unchanged = is_detected & (loading < _MIN_SHARED_LOADING)
    is_specific = 3 * is_unchanged.sum() > is_detected.sum()
    if is_specific and fixed_binding is None and not is_control.any():
        binding, _ = _fit_factor(
            log_rates[:, is_unchanged], is_control[is_unchanged], None, _FIXED_LOADING_RATIO
        )
        return binding, np.ones_like(loading)
    return binding, loading


def _fit_factor(
    log_rates: Array,
    is_control: NDArray[np.bool_],
    fixed_binding: Array | None,
    prior_variance_ratio: float,
) -> tuple[Array, Array]:
    """Fit k and λ by EM. `prior_variance_ratio` is the strength of the prior that λ is 1."""
    binding = _initialize_binding(log_rates) if fixed_binding is None else fixed_binding
    loading, values = np.ones(log_rates.shape[1]), np.nan_to_num(log_rates)
    # Every count of an isotype control is background.
    min_weight = 0.5 * (is_control & ~np.isnan(log_rates))
    for _ in range(_EM_ITERATIONS):
        adjusted = log_rates - np.outer(binding, loading).astype(np.float32)
        population = _fit_mixture(adjusted)
        # A wider kernel keeps weight on cells whose k has not converged, so that it is updated.
        widened = population._replace(deviation=1.3 * population.deviation)
        weight = np.maximum(widened.get_membership(adjusted), min_weight, dtype=np.float32)
        total_weight, weighted_values = weight.sum(0) + 1e-3, weight * values
        mean_binding, mean_value = (
            binding @ weight / total_weight,
            weighted_values.sum(0) / total_weight,
        )
        variance = binding**2 @ weight / total_weight - mean_binding**2
        covariance = binding @ weighted_values / total_weight - mean_binding * mean_value
        loading = ((covariance + prior_variance_ratio) / (variance + prior_variance_ratio)).clip(
            0, _MAX_LOADING
        )
        if fixed_binding is None:
            level, gain = mean_value - loading * mean_binding, loading / population.deviation**2
            binding = weighted_values @ gain - weight @ (gain * level)
            binding /= weight @ (gain * loading) + _BINDING_PRIOR_PRECISION
            scale = max(float(np.median(loading)), 0.1)
            binding, loading = (binding - np.median(binding)) * scale, loading / scale
    return binding, loading
