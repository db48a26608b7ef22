"""The imputation accuracy of each protein, estimated on cells held out of training."""

from dataclasses import replace

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from totalvi.data import CellData
from totalvi.model.posterior._sampler import Posterior
from totalvi.model.queries._imputation_sampler import impute_proteins
from totalvi.module import TotalVIModule

_MIN_CELLS, _MAX_CELLS = 10, 1_000
_MAX_PANELS = 6


def _compute_imputation_correlations(
    module: TotalVIModule, cells: CellData, input_mask: NDArray[np.bool_]
) -> NDArray[np.float64]:
    """Impute from the proteins in `input_mask`, and correlate with the counts on the log scale.

    Both are centered in each batch, so that differences in batch scale do not inflate the result.
    """
    arrays = cells.arrays
    masked_cells = replace(cells, arrays=arrays._replace(measured=arrays.measured & input_mask))
    posterior = Posterior(module, masked_cells, np.arange(len(cells)))
    imputed = impute_proteins(
        posterior, range(module.dimensions.n_batches), reduce_draws=True
    ).value

    def center_log_counts(counts: NDArray[np.float32]) -> pd.DataFrame:
        log_counts = pd.DataFrame(np.log1p(counts, dtype=np.float64)).where(arrays.measured)
        return log_counts - log_counts.groupby(arrays.batch_index).transform("mean")

    centered_imputed, centered_observed = (
        center_log_counts(imputed),
        center_log_counts(arrays.protein),
    )
    norm_product = np.sqrt((centered_imputed**2).sum() * (centered_observed**2).sum())
    is_valid = (centered_imputed.count() >= _MIN_CELLS) & (norm_product > 1e-9)
    return (
        ((centered_imputed * centered_observed).sum() / norm_product)
        .where(is_valid)
        .to_numpy(copy=True)
    )


def create_empty_quality_table(proteins: list[str]) -> pd.DataFrame:
    """Return the table of :func:`estimate_imputation_quality` with no estimate in it."""
    return pd.DataFrame({"r": np.nan, "r_from_rna": np.nan, "n_cells": 0}, index=proteins)


def estimate_imputation_quality(
    module: TotalVIModule, cells: CellData, held_out: NDArray[np.intp]
) -> pd.DataFrame:
    """Return a row for each protein; see :attr:`totalvi.TOTALVI.imputation_quality`."""
    quality = create_empty_quality_table(cells.schema.proteins)
    rows = held_out[cells.arrays.measured[held_out].any(1)][:_MAX_CELLS]
    if not len(rows) or not module.config.masks_proteins:
        return quality
    evaluation_cells, panels = cells.subset(rows), module.panels.cpu().numpy()
    rna_correlations = _compute_imputation_correlations(
        module, evaluation_cells, np.zeros(panels.shape[1], bool)
    )

    # Each protein is evaluated with the panel that has the most cells among those that lack it.
    unique_panels, panel_by_batch = np.unique(panels, axis=0, return_inverse=True)
    cell_counts = np.bincount(
        panel_by_batch[cells.arrays.batch_index], minlength=len(unique_panels)
    )
    correlations, is_pending = rna_correlations.copy(), np.ones(panels.shape[1], bool)
    for panel in unique_panels[np.argsort(-cell_counts, kind="stable")[:_MAX_PANELS]]:
        is_evaluated = is_pending & ~panel
        if is_evaluated.any() and panel.any():
            correlations[is_evaluated] = _compute_imputation_correlations(
                module, evaluation_cells, panel
            )[is_evaluated]
        is_pending &= panel
    return quality.assign(
        r=correlations, r_from_rna=rna_correlations, n_cells=evaluation_cells.arrays.measured.sum(0)
    )
