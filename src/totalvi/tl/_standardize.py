"""Protein counts in units of the background."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from totalvi.data import keys
from totalvi.model import TOTALVI, DataArgument, predict_background
from totalvi.tl._common.context import create_context, select_present_proteins
from totalvi.tl._common.writers import check_output_keys, write_protein_tables

type Array = NDArray[np.float32]

_PSEUDOCOUNT = 10  # As in dsb.
# The variance of a negative cell's count is taken as mean + dispersion x mean², with the weight of
# this many cells. It decides the scale in a batch without negative cells.
_PRIOR_DISPERSION, _PRIOR_CELL_COUNT = 0.25, 10
_MIN_BACKGROUND = 0.5


def _compute_scores(counts: Array, background: Array, is_negative: NDArray[np.bool_]) -> Array:
    residual = np.log((counts + _PSEUDOCOUNT) / (background + _PSEUDOCOUNT))
    total_weight = is_negative.sum(0) + _PRIOR_CELL_COUNT
    residual -= residual.sum(0, where=is_negative) / total_weight
    level = background.mean(0).clip(min=_MIN_BACKGROUND)
    prior_variance = (level + _PRIOR_DISPERSION * level**2) / (level + _PSEUDOCOUNT) ** 2
    squares = np.square(residual).sum(0, where=is_negative) + _PRIOR_CELL_COUNT * prior_variance
    # Where nearly all negative counts are zero, a single count must not score as positive.
    min_variance = _MIN_BACKGROUND / (level + _PSEUDOCOUNT) ** 2
    scores: Array = residual / np.sqrt(np.maximum(squares / total_weight, min_variance))
    return scores


def standardize(
    model: TOTALVI,
    mdata: DataArgument = None,
    *,
    key_added: str = keys.STANDARDIZED,
    inplace: bool = True,
) -> pd.DataFrame | None:
    r"""Write each count's distance from the background, in standard deviations of negative cells.

    These are the units of dsb (Mulè et al., 2022), and need no empty droplets. They are comparable
    across batches and antibody concentrations, and a threshold of 3.5 is usual.

    .. math:: \frac{r - \operatorname{mean}(r)}{\operatorname{sd}(r)}, \quad
        r = \log \frac{y + 10}{b + 10}

    Here :math:`y` is the count and :math:`b` the cell's expected background. The mean and the
    standard deviation are those of the batch's cells with a foreground probability below 0.5.

    Parameters
    ----------
    model
        A trained model.
    mdata
        The cells. By default the model's data.
    key_added
        The protein layer to write, or for an AnnData the entry of `obsm`.
    inplace
        If false, return the table and write nothing.

    Returns
    -------
    Cells x proteins, with NaN where a protein was not measured, if `inplace` is false.

    Examples
    --------
    >>> standardize(model, mdata)
    >>> mdata["prot"].layers["standardized"].shape
    (300, 8)
    """
    context = create_context(model, mdata, "standardize")
    if not model.is_trained:
        raise RuntimeError("The model is not trained. Call `model.train()` first.")
    cells = context.cells
    arrays, rows = cells.arrays, cells.select()
    scores = np.full(arrays.protein.shape, np.nan, np.float32)
    for batch_rows in pd.Index(rows).groupby(arrays.batch_index[rows]).values():
        prediction = predict_background(model.module, cells, batch_rows.to_numpy())
        measured = arrays.measured[batch_rows]
        is_negative = measured & (prediction.probability <= 0.5)
        batch_scores = _compute_scores(
            arrays.protein[batch_rows], prediction.background, is_negative
        )
        scores[batch_rows] = np.where(measured, batch_scores, np.nan)
    table = pd.DataFrame(scores, cells.names, model.schema.proteins, copy=False)
    if not inplace:
        return table
    check_output_keys(context.setup, [key_added])
    table = table[select_present_proteins(context)]
    write_protein_tables(context.container, context.setup, {key_added: table})
    return None
