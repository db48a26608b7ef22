"""The report sections that check the filters and the fit."""

import numpy as np
import pandas as pd

from totalvi import metrics, pl
from totalvi._report._elements import Section, render_image
from totalvi.data import Container, keys
from totalvi.model import TOTALVI

_OVERFITTING_TOLERANCE = 0.005
_WELL_MIXED_THRESHOLD, _PARTLY_MIXED_THRESHOLD = 0.75, 0.4
_MAX_NEIGHBORS = 100


def build_filtering_section(model: TOTALVI, mdata: Container, n_cells: int) -> Section:
    """Report the numbers of modeled cells and features, and of cells removed by each filter."""
    schema, table = model.schema, mdata.uns.get(keys.FILTERED)
    finding = (
        f"{n_cells:,} cells were analyzed, with {len(schema.genes):,} genes and "
        f"{len(schema.proteins):,} antibodies."
    )
    interpretation = "The data has no filtering record."
    if table is None:
        return Section("Cell filtering", finding, interpretation)
    n_removed = table["n_removed"].sum()
    interpretation = (
        "Each cell is counted under the first threshold that it fails. Removing up to 20% is "
        "typical; much more indicates empty droplets in the input, or a damaged sample."
    )
    removed_fraction = float(n_removed / (n_removed + n_cells))
    applied_filters = table[table["n_removed"] > 0].drop(columns="n_left")
    return Section(
        "Cell filtering",
        f"{finding} The filters removed {n_removed:,}.",
        interpretation,
        table=applied_filters.rename(columns={"n_removed": "cells removed"}) if n_removed else None,
        warnings=[f"The filters removed {removed_fraction:.0%} of the barcodes."]
        * (removed_fraction > 1 / 3),
    )


def build_convergence_section(model: TOTALVI) -> Section:
    """Report whether training completed, and whether the validation loss indicates overfitting."""
    if not model.history:
        return Section(
            "Convergence",
            "The model has no training history.",
            "A query whose batches are all in the reference is embedded without training.",
        )
    validation_history = model.history.get("elbo_validation")
    finding, has_warning = "Training completed without a validation set.", False
    if validation_history is not None:
        losses = validation_history.iloc[:, 0].to_numpy(float)
        has_warning = losses[-1] > losses.min() * (1 + _OVERFITTING_TOLERANCE)
        finding = f"Training completed with a validation loss of {losses[-1]:,.1f}."
        if has_warning:
            finding += f" Its minimum was {losses.min():,.1f}, so the model may be overfitted."
    if model.stopped_early:
        finding, has_warning = "Training was stopped before completion. Train again.", True
    interpretation = (
        "Lower is better, and both curves should plateau. A clear increase in the validation loss "
        "indicates overfitting. A constant gap between the curves is normal."
    )
    images = [render_image(pl.history(model), "The loss by epoch")]
    return Section(
        "Convergence", finding, interpretation, images, warnings=[finding] * bool(has_warning)
    )


def build_batch_mixing_section(cells: Container, batch_key: str) -> Section:
    """Score batch mixing from 0 (fully separated batches) to 1 (randomly permuted labels)."""
    interpretation = (
        "Batches should overlap wherever they share a cell type. A group from a single batch is "
        "either a biological difference or a batch effect; its markers distinguish the two."
    )
    batch = cells.obs[batch_key]
    if batch.nunique() < 2:
        return Section(
            "Batch mixing", "There is one batch, so nothing was integrated.", interpretation
        )
    options = {"n_neighbors": min(_MAX_NEIGHBORS, len(batch) // 10 + 1)}
    latent, batch_fractions = cells.obsm[keys.LATENT], batch.value_counts(normalize=True)
    score = metrics.latent_mixing(latent, batch.to_numpy(), **options)
    permuted_score = metrics.latent_mixing(
        latent, np.random.default_rng(0).permutation(batch), **options
    )
    separated_score = float((batch_fractions * np.log(batch_fractions)).sum())
    scaled_score = float(
        np.clip((score - separated_score) / max(permuted_score - separated_score, 1e-9), 0, 1)
    )
    rating = (
        "well"
        if scaled_score > _WELL_MIXED_THRESHOLD
        else "partly"
        if scaled_score > _PARTLY_MIXED_THRESHOLD
        else "poorly"
    )
    finding = (
        f"The {len(batch_fractions)} batches are {rating} mixed: {scaled_score:.0%}, where 0% is "
        "fully separated and 100% is randomly permuted."
    )
    return Section(
        "Batch mixing",
        finding,
        interpretation,
        [
            render_image(
                pl.embedding(cells, batch_key, on_data=False), "UMAP of the cells, by batch"
            ),
        ],
        warnings=[finding] * (rating == "poorly"),
    )


def build_predictive_check_section(predictive_table: pd.DataFrame) -> Section:
    """Compare the posterior predictive coefficients of variation with the observed ones."""
    rows = predictive_table[predictive_table["observed_cv"] > 0]
    median_errors = (
        (rows["predicted_cv"] / rows["observed_cv"] - 1).abs().groupby(rows["modality"]).median()
    )
    modality_names = {"rna": "genes", "protein": "proteins"}
    error_summary = " and ".join(
        f"{value:.0%} for {modality_names[modality]}" for modality, value in median_errors.items()
    )
    finding = (
        f"The model reproduces the variation between cells with a median error of {error_summary}."
    )
    return Section(
        "Predictive check",
        finding,
        "Each point is a gene or protein, and should lie near the diagonal. Rare genes scatter at "
        "the top right because of sampling noise. A protein far below the diagonal has a few "
        "outlier cells that the model does not reproduce.",
        [
            render_image(
                pl.predictive_check(predictive_table), "Predicted against observed variation"
            )
        ],
        warnings=[finding] * bool((median_errors > 0.3).any()),
    )
