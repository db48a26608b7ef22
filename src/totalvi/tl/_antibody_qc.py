"""Quality control of each antibody in each batch."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from totalvi._utils.docstrings import add_shared_parameters
from totalvi._utils.quantiles import compute_quantile
from totalvi.data import keys
from totalvi.data.dataset import get_aggregate_mask
from totalvi.data.matrix import iterate_gene_chunks
from totalvi.model import (
    TOTALVI,
    BackgroundPrediction,
    DataArgument,
    DataContext,
    predict_background,
    resolve_seed,
)
from totalvi.tl._antibody_verdict import MIN_POPULATION_SIZE, get_verdict
from totalvi.tl._common.context import create_context
from totalvi.tl._common.features import get_all_gene_counts
from totalvi.tl._protein_gene_correlations import get_encoding_genes

logger = logging.getLogger(__name__)

_BACKGROUND_DISPERSION = 0.25
_BRIGHTNESS_QUANTILE, _RARE_CELL_SCORE = 0.97, 8

type Array = NDArray[Any]
type Mask = NDArray[np.bool_]


def _compute_masked_mean(values: Array, mask: Mask) -> NDArray[np.float64]:
    total: NDArray[np.float64] = np.where(mask, values, 0).sum(0, np.float64)
    return total / mask.sum(0)


def _compute_separation(counts: Array, positive: Mask, negative: Mask) -> NDArray[np.float64]:
    """Return the standardized mean difference in log(1 + count) of `positive` and `negative`."""
    log_counts, means, variances = np.log1p(counts, dtype=np.float32), [], []
    for mask in (positive, negative):
        n_cells = mask.sum(0)
        means.append(_compute_masked_mean(log_counts, mask))
        variances.append(
            _compute_masked_mean((log_counts - means[-1]) ** 2, mask) * n_cells / (n_cells - 1)
        )
    separation = (means[0] - means[1]) / np.mean(variances, axis=0).clip(min=1e-4) ** 0.5
    has_both_populations = np.minimum(positive.sum(0), negative.sum(0)) >= MIN_POPULATION_SIZE
    return np.where(has_both_populations, separation, np.nan)


def _compute_gene_correlation(counts: Array, gene_levels: Array) -> NDArray[np.float64]:
    """Return Spearman's correlation of each pair of columns, where the protein was measured."""
    measured = ~np.isnan(counts + gene_levels)
    ranks = (
        pd.DataFrame(values).where(measured).rank().to_numpy() for values in (counts, gene_levels)
    )
    protein_ranks, gene_ranks = (rank - (measured.sum(0) + 1) / 2 for rank in ranks)
    return _compute_masked_mean(protein_ranks * gene_ranks, measured) / np.sqrt(
        _compute_masked_mean(protein_ranks**2, measured)
        * _compute_masked_mean(gene_ranks**2, measured)
    )


def _compute_statistics(
    counts: Array, prediction: BackgroundPrediction, depths: Sequence[float], seed: int
) -> dict[str, NDArray[Any]]:
    """Return the QC statistics of each protein in one batch."""
    measured = ~np.isnan(counts)
    positive = (prediction.probability > 0.5) & measured
    negative = measured & ~positive
    has_negatives = negative.sum(0) >= MIN_POPULATION_SIZE
    background = np.where(
        has_negatives,
        _compute_masked_mean(counts, negative),
        _compute_masked_mean(prediction.background, measured),
    )
    foreground, expected_background = _compute_masked_mean(counts, positive), prediction.background
    # Unlike `positive`, these scores are nearly independent of the training seed.
    scores = (counts - expected_background) / np.sqrt(
        1 + expected_background + _BACKGROUND_DISPERSION * expected_background**2
    )
    is_rare_cell = (scores > _RARE_CELL_SCORE) & (prediction.prior_probability > 0.5)
    statistics = {
        "n_cells": measured.sum(0),
        "mean_count": _compute_masked_mean(counts, measured),
        "background": background,
        "foreground": foreground,
        "signal_to_background": foreground / background.clip(min=0.01),
        "brightness": compute_quantile(scores, _BRIGHTNESS_QUANTILE),
        "rare_cell_count": is_rare_cell.sum(0),
        "positive_share": _compute_masked_mean(positive, measured),
        "separation": _compute_separation(counts, positive, negative),
    }
    for depth in depths:
        downsampled_counts = np.random.default_rng(seed).binomial(
            np.nan_to_num(counts).astype(np.int64), depth
        )
        statistics[f"separation_at_{depth:g}"] = _compute_separation(
            downsampled_counts, positive, negative
        )
    return statistics


def _find_undetermined_backgrounds(model: TOTALVI, table: pd.DataFrame) -> NDArray[np.bool_]:
    """Return whether each row's background is undetermined."""
    if model.module.protein_decoder.calibration is None:
        has_level = model.background_knowledge["level"][table.index].to_numpy()
        negative_count = (1 - table["positive_share"]) * table["n_cells"]
        return (negative_count < MIN_POPULATION_SIZE).to_numpy() & ~has_level
    background_table = model.get_background_table().set_index(["protein", "batch"])
    rows = pd.MultiIndex.from_arrays([table.index, table["batch"]])
    return background_table["is_undetermined"].reindex(rows, fill_value=True).to_numpy(bool)


def _find_gene_conflicts(table: pd.DataFrame, gene_levels: pd.DataFrame) -> pd.Series:
    """Return whether each row is negatively correlated with a gene that is detected often enough.

    The correlation is pooled over all batches, or that of the row's batch if it is significant.
    """
    correlation, cell_count = table["gene_correlation"], table["n_cells"]
    pooled_correlation = (correlation * cell_count).groupby(level=0).transform("sum")
    detected_count = (gene_levels > 0).sum().reindex(table.index, fill_value=0)
    is_negative = (pooled_correlation < 0) | (correlation * np.sqrt(cell_count) < -2)
    return is_negative & (detected_count >= MIN_POPULATION_SIZE)


def _compute_gene_levels(context: DataContext, genes: pd.Series) -> pd.DataFrame:
    """Return cells x proteins: each protein's gene as a fraction of the cell's RNA counts."""
    cells = context.cells
    rna, rows, columns = get_all_gene_counts(context)
    gene_names = rna.features[columns]
    genes = genes[genes.isin(gene_names)]
    fractions = np.empty((len(rows), len(genes)), np.float32)
    for chunk_rows, counts in iterate_gene_chunks(rna, rows, columns) if len(genes) else ():
        depth = counts.sum(1).clip(min=1)[:, None]
        fractions[chunk_rows] = counts[:, gene_names.get_indexer(genes)].toarray() / depth
    return pd.DataFrame(fractions, cells.names[cells.has_rna], genes.index).reindex(cells.names)


@add_shared_parameters
def antibody_qc(
    model: TOTALVI,
    mdata: DataArgument = None,
    *,
    depths: Sequence[float] = (0.5, 0.25, 0.1),
    key_added: str = keys.AGGREGATE,
    inplace: bool = True,
    seed: int | None = None,
) -> pd.DataFrame:
    """Classify each antibody in each batch, and flag the cells that carry antibody aggregates.

    A cell is positive if its foreground probability is above 0.5. The statistics are computed from
    the counts of the positive and negative cells, excluding the flagged cells.

    Parameters
    ----------
    model
        A trained model.
    mdata
        The raw counts. Defaults to the model's data.
    depths
        Also compute the separation after randomly downsampling the counts to these fractions. If
        the separation at 0.5 is nearly unchanged, deeper sequencing would improve it little.
    key_added
        The column of `obs` for the flags.
    inplace
        If false, write nothing.

    Returns
    -------
    A row for each ``protein`` and ``batch`` that measured it. ``verdict`` is ``"good"``,
    ``"weak"``, ``"background only"``, ``"cannot tell"`` or ``"control"``, with its ``reason``.
    ``background`` and ``foreground`` are mean counts. ``separation`` is their difference in
    standard deviations of log(1 + count). ``brightness`` is the 97th percentile of the counts, in
    standard deviations above each cell's background. ``gene_correlation`` is Spearman's, with the
    counts of the encoding gene. ``n_aggregates`` counts the batch's flagged cells.
    ``background_undetermined`` is as in :meth:`~totalvi.TOTALVI.get_background_table`.

    Examples
    --------
    >>> antibody_qc(model).query("protein == 'isotype1'")["verdict"].tolist()
    ['control', 'control']
    """
    seed = resolve_seed(seed)
    context = create_context(model, mdata, "antibody_qc")
    container = context.container
    if not all(0 < depth <= 1 for depth in depths):
        raise ValueError(f"Each value of `depths` must be in (0, 1], got {depths}.")
    if not model.is_trained:
        raise RuntimeError("The model is not trained. Call `model.train()` first.")
    cells = context.cells
    cells.select()  # Raises if a cell is from an unknown batch.
    if not cells.arrays.measured.any():
        raise ValueError(
            "The cells of `mdata` have no protein counts, which `antibody_qc` requires."
        )
    genes = get_encoding_genes(context)
    gene_levels = _compute_gene_levels(context, genes)
    has_gene = genes.index.isin(gene_levels.columns)

    has_aggregate, tables, sorted_rows = get_aggregate_mask(cells), [], cells.sorted_rows
    for batch_code, batch_rows in (
        pd.Index(sorted_rows).groupby(cells.arrays.batch_index[sorted_rows]).items()
    ):
        rows = batch_rows.to_numpy()[~has_aggregate[batch_rows]]
        counts = np.where(cells.arrays.measured[rows], cells.arrays.protein[rows], np.nan)
        prediction = predict_background(model.module, cells, rows)
        with np.errstate(all="ignore"):  # Unmeasured proteins, and genes without counts, get NaN.
            statistics = _compute_statistics(counts, prediction, depths, seed)
            correlation = np.full(len(genes), np.nan)
            correlation[has_gene] = _compute_gene_correlation(
                counts[:, has_gene], gene_levels.to_numpy()[rows]
            )
        table = pd.DataFrame(statistics | {"gene": genes, "gene_correlation": correlation})
        table.insert(0, "batch", model.schema.batches[batch_code])
        table["n_aggregates"] = len(batch_rows) - len(rows)
        tables.append(table[table["n_cells"] > 0])
    if inplace:
        aggregate_mask = pd.Series(has_aggregate, cells.names)
        container.obs[key_added] = aggregate_mask.reindex(container.obs_names, fill_value=False)
        logger.debug("Flagged %d cells in obs[%r].", aggregate_mask.sum(), key_added)

    table = pd.concat(table for table in tables if len(table))
    table = table.iloc[
        pd.Index(model.schema.proteins).get_indexer(table.index).argsort(kind="stable")
    ]
    table["background_undetermined"] = _find_undetermined_backgrounds(model, table)
    evidence = table.assign(
        control=model.background_knowledge["control"],
        contradicts_gene=_find_gene_conflicts(table, gene_levels),
        gene_detection=((gene_levels > 0).sum() / gene_levels.count()).reindex(table.index),
    )
    verdicts, reasons = zip(*map(get_verdict, evidence.itertuples()), strict=True)
    table.insert(1, "verdict", verdicts)
    table.insert(2, "reason", reasons)
    return table.drop(columns="rare_cell_count").rename_axis("protein").reset_index()
