"""Posterior predictive checks of the counts (Methods 4.7)."""

from typing import Any

import numpy as np
import pandas as pd

from totalvi._utils.docstrings import add_shared_parameters
from totalvi.model import TOTALVI, DataArgument, resolve_seed
from totalvi.tl._common.context import create_context


@add_shared_parameters
def predictive_check(
    model: TOTALVI,
    mdata: DataArgument = None,
    *,
    indices: Any = None,
    n_samples: int = 150,
    n_samples_cv: int = 25,
    max_cells: int | None = 1_000,
    per_feature: bool = False,
    seed: int | None = None,
) -> pd.DataFrame:
    """Score the fit of genes and of proteins by the paper's posterior predictive checks.

    Parameters
    ----------
    model
        A trained model.
    mdata, indices
        The cells to score, which should be held out from training. By default, and for the
        model's own object, the validation and test cells that it still has; the coefficient of
        variation is then computed on its training cells, as in the paper.
    n_samples, n_samples_cv
        The number of samples of each count for the errors, and for the coefficient of variation.
    max_cells
        Score a random subset of at most this many cells. `None` uses all cells.
    per_feature
        Return the rows of :meth:`~totalvi.TOTALVI.get_predictive_statistics` instead.

    Returns
    -------
    The rows ``"rna"`` and ``"protein"``. ``cv_error`` is the mean absolute error of the features'
    coefficients of variation, ``mean_absolute_error`` that of the counts, and ``calibration_error``
    is Equation 31; lower is better. ``log_likelihood`` is in nats per cell; higher is better.

    Examples
    --------
    >>> predictive_check(model).index.tolist()
    ['rna', 'protein']
    """
    context = create_context(model, mdata, "predictive_check")
    if max_cells is not None and max_cells < 2:
        raise ValueError(f"`max_cells` must be at least 2, or None, got {max_cells}.")
    cells = context.cells
    cv_indices = indices
    is_untrained_query = bool(model.previous_setups) and model.history is None
    if indices is None and context.is_model_data and model.is_trained and not is_untrained_query:
        training, validation, test = (
            cells.names[:0] if split is None else context.resolve_split_indices(split)
            for split in (model.train_indices, model.validation_indices, model.test_indices)
        )
        indices = validation.append(test)
        if not len(indices):
            raise ValueError(
                "`mdata` has none of the model's held-out cells. Pass the cells to score as "
                "`indices`, or fit with a `train_size` below 1."
            )
        cv_indices = training if len(training) else indices

    def sample_cells(cell_indices: Any) -> Any:
        names = np.sort(cells.names[context.select_rows(cell_indices)].to_numpy(object))
        return np.random.default_rng(resolve_seed(seed)).permutation(names)[:max_cells]

    held_out_cells, cv_cells = sample_cells(indices), sample_cells(cv_indices)
    table = model.get_predictive_statistics(context, held_out_cells, n_samples=n_samples, seed=seed)
    if cv_indices is not indices:
        cv_table = model.get_predictive_statistics(
            context, cv_cells, n_samples=n_samples_cv, seed=seed
        )
        table[["observed_cv", "predicted_cv"]] = cv_table[["observed_cv", "predicted_cv"]]
    if per_feature:
        return table

    reconstruction_errors = model.get_reconstruction_error(context, held_out_cells)
    scores = {}
    for modality, loss_key in (("rna", "reconst_loss_gene"), ("protein", "reconst_loss_protein")):
        rows = table[(table["modality"] == modality) & (table["n_cells"] > 0)]
        weight = rows["n_cells"] / rows["n_cells"].sum()
        error, outside_fraction = (
            rows[["mean_absolute_error", "share_outside"]].mul(weight, axis=0).sum(min_count=1)
        )
        scores[modality] = {
            "cv_error": (rows["predicted_cv"] - rows["observed_cv"]).abs().mean(),
            "mean_absolute_error": error,
            "calibration_error": outside_fraction**2,
            "log_likelihood": -float(reconstruction_errors[loss_key]) if len(rows) else np.nan,
            "n_cells": len(held_out_cells),
        }
    return pd.DataFrame.from_dict(scores, "index").rename_axis("modality")
