"""Fitting the background model to a trained module, and extending it to a query's batches."""

import math

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from totalvi._utils.quantiles import compute_quantile
from totalvi.data import CellData, Container, SetupConfig
from totalvi.data.dataset import build_level_table
from totalvi.data.setup import describe_antigens
from totalvi.model.background._evidence import POPULATION_RADIUS, Evidence, decide_background
from totalvi.model.background._inheritance import (
    InheritedBackground,
    find_inherited_background,
    report_inheritance,
)
from totalvi.model.background._lowest_population import (
    MIN_LOG_RATIO,
    Array,
    find_lowest_population,
    fit_nonspecific_binding,
)
from totalvi.model.background._sample import (
    PSEUDOCOUNT,
    Predictions,
    predict_binding,
    predict_gene_counts,
    predict_outlier_weights,
    predict_proteins,
    sample_posterior,
    select_common_batches,
)
from totalvi.model.posterior._sampler import Posterior
from totalvi.module import (
    BATCH_TABLES,
    DEFAULT_OUTLIER_PROBABILITY,
    BackgroundCalibration,
    TotalVIModule,
)

type Tables = dict[str, Array]
"""The arrays of a :class:`BackgroundCalibration`, by name."""

_RIDGE_PENALTY = 0.05
# The prior weight of the decoder's batch effect, in negative cells of the batch.
_BATCH_PRIOR_COUNT = 5
# Most proteins have negative cells, so this quantile of level / ambient is a background ratio.
_AMBIENT_QUANTILE = 0.4
_AMBIENT_LOG_MARGIN = math.log(2.4)
_OUTLIER_PRIOR_COUNT, _OUTLIER_ITERATIONS, _MAX_OUTLIER_PROBABILITY = 300, 10, 0.05
_MIN_LEVEL = 0.01


def _sum_by_batch(values: Array, posterior: Posterior) -> tuple[Array, Array]:
    """Return batches x proteins: the sum and the number of the sampled values that are not NaN."""
    groups = pd.DataFrame(values).groupby(posterior.data.arrays.batch_index[posterior.rows])
    batches = range(posterior.module.dimensions.n_batches)
    total, count = (
        table.reindex(batches, fill_value=0) for table in (groups.sum(), groups.count())
    )
    return total.to_numpy(float), count.to_numpy(float)


def _average_by_batch(values: Array, posterior: Posterior) -> Array:
    total, count = _sum_by_batch(values, posterior)
    return total / np.where(count, count, np.nan)


def _average_rows(table: Array) -> Array:
    """Return the mean of each column, ignoring NaN."""
    return pd.DataFrame(table).mean().to_numpy()


def _estimate_batch_offsets(
    posterior: Posterior, predictions: Predictions, expected: Array
) -> tuple[Array, Array]:
    """Return each batch's log background offset from the common batches, and negative cell count.

    `expected` is each cell's log background in the common batches. A batch without negative cells
    gets the batch effect of the decoder.
    """
    log_rates, common_log_rates, _ = predictions
    batch_effect = np.nan_to_num(_average_by_batch(log_rates - common_log_rates, posterior))
    is_negative = np.abs(common_log_rates - expected) < POPULATION_RADIUS
    total, count = _sum_by_batch(np.where(is_negative, log_rates - expected, np.nan), posterior)
    return (total + _BATCH_PRIOR_COUNT * batch_effect) / (count + _BATCH_PRIOR_COUNT), count


def _scale_ambient(ambient: Array, log_level: Array) -> Array:
    """Return the log background that `ambient` predicts, as batches x proteins.

    The depth of empty droplets is arbitrary, so it is scaled to each batch's `log_level`.
    """
    ambient = ambient.clip(min=_MIN_LEVEL)
    ratio = (np.exp(log_level) - PSEUDOCOUNT).clip(min=_MIN_LEVEL) / ambient
    return np.log(ambient * compute_quantile(ratio.T, _AMBIENT_QUANTILE)[:, None] + PSEUDOCOUNT)


def _regress_binding(features: Array, binding: Array) -> Tables:
    """Fit the linear map from hidden units to nonspecific binding, by ridge regression."""
    center = features.mean(0, np.float64)
    centered = features - center
    gram = centered.T @ centered + _RIDGE_PENALTY * np.eye(len(center))
    weight = np.linalg.solve(gram, centered.T @ binding)
    return {"binding_weight": weight, "binding_bias": np.asarray(binding.mean() - center @ weight)}


def _estimate_outlier_probabilities(posterior: Posterior) -> Array:
    """Estimate both outlier probabilities by EM, each on cells of the opposite class given z."""
    probability, negative_weight, positive_weight = predict_outlier_weights(posterior)
    estimates, default_probability = [], DEFAULT_OUTLIER_PROBABILITY
    for weight, is_eligible in (
        (negative_weight, probability > 0.5),
        (positive_weight, probability <= 0.5),
    ):
        outlier_likelihood = weight * is_eligible / default_probability
        inlier_likelihood = (1 - weight).clip(1e-6) / (1 - default_probability)
        estimate = np.full(weight.shape[1], default_probability, np.float32)
        for _ in range(_OUTLIER_ITERATIONS):
            joint = outlier_likelihood * estimate
            count = (joint / (joint + inlier_likelihood * (1 - estimate))).sum(0)
            estimate[:] = (count + _OUTLIER_PRIOR_COUNT * default_probability) / (
                is_eligible.sum(0) + _OUTLIER_PRIOR_COUNT
            )
        estimates.append(estimate.clip(max=_MAX_OUTLIER_PROBABILITY))
    return np.stack(estimates)


def _set_calibration(module: TotalVIModule, tables: Tables) -> None:
    tensors = {
        name: torch.tensor(array, dtype=torch.bool if name == "is_undetermined" else torch.float32)
        for name, array in tables.items()
    }
    module.protein_decoder.calibration = BackgroundCalibration(tensors).to(module.device)


def _apply_inheritance(
    tables: Tables,
    inherited: InheritedBackground,
    posterior: Posterior,
    is_fixed: NDArray[np.bool_],
) -> None:
    """Replace the estimates in `tables` by the inherited ones, except where `is_fixed`."""
    is_inherited = ~np.isnan(inherited.loading) & ~is_fixed
    # An isotype control of the earlier fit has no finite threshold.
    is_inherited &= np.isfinite(inherited.tables["log_threshold"]).all(0)
    tables["loading"] = np.where(is_inherited, inherited.loading, tables["loading"])
    is_measured = posterior.data.arrays.measured[posterior.rows] & is_inherited
    for name, table in inherited.tables.items():
        by_cell = np.where(is_measured, table[inherited.batch[posterior.rows]], np.nan)
        by_batch = _average_by_batch(by_cell, posterior)
        tables[name] = np.where(np.isnan(by_batch), tables[name], by_batch)


def _apply_user_levels(tables: Tables, levels: Array, binding: Array) -> None:
    """Fix the mean background over the cells at the user's `levels`, where those are not NaN."""
    mean_factor = np.exp(np.outer(binding, tables["loading"])).mean(0)
    log_level, has_level = np.log(levels.clip(min=_MIN_LEVEL) / mean_factor), ~np.isnan(levels)
    has_threshold = has_level & np.isfinite(tables["log_threshold"])
    tables["log_level"] = np.where(has_level, log_level, tables["log_level"])
    tables["log_threshold"] = np.where(
        has_threshold, log_level + MIN_LOG_RATIO, tables["log_threshold"]
    )
    tables["is_undetermined"] = np.where(has_level, False, tables["is_undetermined"])


def _fit_calibration(posterior: Posterior, container: Container, setup: SetupConfig) -> None:
    module, cells, schema = posterior.module, posterior.data, posterior.data.schema
    assert module.protein_decoder.shared is not None
    module.protein_decoder.calibration = None
    is_control = module.protein_decoder.shared.is_control.cpu().numpy()
    batch_sizes = np.bincount(
        cells.arrays.batch_index[posterior.rows], minlength=len(schema.batches)
    )
    predictions = predict_proteins(posterior, select_common_batches(batch_sizes, module.panels))
    log_rates, common_log_rates, features = predictions

    inherited = find_inherited_background(container, setup, cells)
    fixed_binding = None if inherited is None else inherited.binding[posterior.rows]
    binding, loading = fit_nonspecific_binding(common_log_rates, is_control, fixed_binding)
    nonspecific = np.outer(binding, loading).astype(np.float32)
    population = find_lowest_population(adjusted := common_log_rates - nonspecific)

    batch_effect = _average_by_batch(log_rates - common_log_rates, posterior)
    ambient = build_level_table(setup.ambient, schema)
    log_ambient = _scale_ambient(ambient, population.level + batch_effect)
    antigens = describe_antigens(container, setup, schema.proteins, include_isoforms=False)
    evidence = Evidence(
        adjusted,
        predict_gene_counts(posterior, pd.Index(schema.genes).get_indexer(antigens["gene"])),
        _average_rows(log_ambient - batch_effect),
        is_control,
        antigens["is_pan_leukocyte"].to_numpy(),
    )
    decision = decide_background(population, evidence)
    offsets, _ = _estimate_batch_offsets(posterior, predictions, decision.log_level + nonspecific)
    tables: Tables = _regress_binding(features, binding) | {
        "loading": loading,
        "log_level": decision.log_level + offsets,
        "log_threshold": decision.log_threshold + offsets,
        "is_undetermined": (~decision.has_negative_cells & np.isnan(ambient)).astype(float),
        "outlier_probability": np.full((2, len(loading)), DEFAULT_OUTLIER_PROBABILITY),
    }
    if inherited is not None:
        report_inheritance(setup)
        _apply_inheritance(tables, inherited, posterior, is_control | ~np.isnan(ambient).all(0))
    _apply_user_levels(tables, build_level_table(setup.background_prior, schema), binding)
    _set_calibration(module, tables)
    tables["outlier_probability"] = _estimate_outlier_probabilities(posterior)
    tables["outlier_probability"][1, is_control] = 0
    _set_calibration(module, tables)


def _extend_calibration(posterior: Posterior, setup: SetupConfig) -> None:
    """Estimate the rows of the latest query's batches, relative to the reference's rows."""
    module = posterior.module
    assert module.protein_decoder.calibration is not None
    buffers = module.protein_decoder.calibration.named_buffers()
    tables = {name: tensor.cpu().numpy().astype(float) for name, tensor in buffers}
    reference_panels = module.panels[: module.dimensions.previous_level_counts[0][0]]
    common_batches = select_common_batches(np.ones(len(reference_panels)), reference_panels)
    in_panel = reference_panels[common_batches].cpu().numpy()
    level, threshold, undetermined = (
        _average_rows(np.where(in_panel, tables[name][common_batches], np.nan))
        for name in BATCH_TABLES
    )
    expected = level + np.outer(predict_binding(posterior), tables["loading"])
    predictions = predict_proteins(posterior, common_batches)
    offsets, negative_count = _estimate_batch_offsets(posterior, predictions, expected)

    has_negative_cells = negative_count >= _BATCH_PRIOR_COUNT
    log_ambient = _scale_ambient(
        build_level_table(setup.ambient, posterior.data.schema),
        np.where(has_negative_cells, level + offsets, np.nan),
    )
    use_ambient = ~has_negative_cells & ~np.isnan(log_ambient) & np.isfinite(threshold)
    estimates = {
        "log_level": np.where(use_ambient, log_ambient, level + offsets),
        "log_threshold": np.where(
            use_ambient, log_ambient + _AMBIENT_LOG_MARGIN, threshold + offsets
        ),
        "is_undetermined": np.where(use_ambient, False, undetermined),
    }
    new_batches = slice(module.dimensions.previous_level_counts[-1][0], None)
    for name, table in estimates.items():
        np.copyto(
            tables[name][new_batches], table[new_batches], where=~np.isnan(table[new_batches])
        )
    _set_calibration(module, tables)


def calibrate_background(
    module: TotalVIModule, container: Container, setup: SetupConfig, cells: CellData
) -> None:
    """Set the calibration of a trained `module`. The paper's recipe has none."""
    posterior = sample_posterior(module, cells)
    if not (len(posterior.rows) and module.config.shares_background):
        return
    if not module.is_query:
        _fit_calibration(posterior, container, setup)
    elif module.protein_decoder.calibration is not None:
        _extend_calibration(posterior, setup)
