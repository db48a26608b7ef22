"""Archetypes: the decoded expression of each latent dimension (Methods 4.13)."""

import logging
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

from totalvi.data import keys
from totalvi.model import TOTALVI, DataArgument
from totalvi.tl._common.context import create_context

logger = logging.getLogger(__name__)

_MIN_ACTIVITY = 0.05


class Archetypes(NamedTuple):
    """The archetypes, each numbered as its column of the latent representation."""

    summary: pd.DataFrame
    """For every dimension its ``activity``, and whether it is ``active``. For active ones also the
    numbers of top features, the fraction of proteins among them, and the hypergeometric ``pvalue``
    and ``padj`` of protein enrichment among them."""
    scores: pd.DataFrame
    """Active archetypes x features: standard deviations above the mean of the cells."""
    expression: pd.DataFrame
    """Active archetypes x features: the denoised expression at the vertex."""
    top_features: pd.DataFrame
    """The ``archetype``, ``feature``, ``modality`` and ``score`` of each, highest first."""
    distance: pd.DataFrame
    """Cells x active archetypes: the Manhattan distance, scaled from 0 to 1."""


def archetypes(
    model: TOTALVI,
    mdata: DataArgument = None,
    *,
    indices: Any = None,
    transform_batch: Any = None,
    min_score: float = 2,
    min_activity: float = _MIN_ACTIVITY,
    key_added: str = keys.ARCHETYPE_DISTANCE,
    inplace: bool = True,
) -> Archetypes:
    """Decode the vertices of the latent simplex, and find the features that are elevated at each.

    A vertex lies beyond all cells, so its expression is an extrapolation that indicates a
    direction.

    Parameters
    ----------
    model
        A trained model with the default, logistic-normal latent.
    mdata, indices
        The cells that scores and distances refer to. Defaults to all cells of the model's data.
    transform_batch
        The batch to decode in, or several to average. Defaults to the cells' most frequent batch.
    min_score
        Top features have a score above this.
    min_activity
        Drop a dimension if less than this fraction of its variance, before the softmax, lies
        between cells. The rest is uncertainty within cells.
    key_added
        The entry of `obsm` for the distances.
    inplace
        If false, write nothing.

    Returns
    -------
    The archetypes' expression, scores and top features.

    Examples
    --------
    >>> top = archetypes(model).top_features.groupby("archetype").head(3)
    """
    context = create_context(model, mdata, "archetypes")
    container = context.container
    expression, scores = model.get_archetype_expression(
        context, indices, transform_batch=transform_batch
    )
    mean, variance = model.get_latent_representation(context, indices, return_dist=True)
    activity = np.var(mean, axis=0) / (np.var(mean, axis=0) + np.mean(variance, axis=0))
    is_active = activity >= min_activity
    if not is_active.any():
        raise ValueError(
            f"No latent dimension is active: the maximum activity is {activity.max():.2g}, and "
            f"`min_activity` is {min_activity}. Train for more epochs, select more heterogeneous "
            "cells, or lower `min_activity`."
        )
    expression, scores = expression[is_active], scores[is_active]

    features = model.schema.features
    is_top, is_protein = scores > min_score, (features["modality"] == "protein").to_numpy()
    n_top, n_proteins = is_top.sum(axis=1), is_top.loc[:, is_protein].sum(axis=1)
    has_score = scores.notna().all().to_numpy()
    pvalue = stats.hypergeom.sf(n_proteins - 1, has_score.sum(), is_protein[has_score].sum(), n_top)
    enrichment = {
        "n_top_genes": (n_top - n_proteins).astype("Int64"),
        "n_top_proteins": n_proteins.astype("Int64"),
        "protein_share": n_proteins / n_top,
        "pvalue": pvalue,
        "padj": stats.false_discovery_control(pvalue),
    }
    summary = pd.DataFrame({"activity": activity, "active": is_active}).rename_axis("archetype")
    row_indices, column_indices = np.nonzero(is_top.to_numpy())
    top_features = features.iloc[column_indices].assign(
        archetype=scores.index[row_indices], score=scores.to_numpy()[row_indices, column_indices]
    )

    cells = context.cells
    latent = np.asarray(model.get_latent_representation(context, indices))[:, is_active]
    # On the simplex, the Manhattan distance to vertex k is 2 (1 - z_k).
    scaled_distance = (latent.max(0) - latent) / np.ptp(latent, axis=0)
    distance = pd.DataFrame(
        scaled_distance, cells.names[context.select_rows(indices)], scores.index
    )
    if inplace:
        unique_distance = distance[~distance.index.duplicated()].rename_axis(columns=None)
        container.obsm[key_added] = unique_distance.reindex(container.obs_names).rename(columns=str)
        logger.debug("Wrote the distances to obsm[%r].", key_added)
    return Archetypes(
        summary.join(pd.DataFrame(enrichment)),
        scores,
        expression,
        top_features.sort_values(["archetype", "score"], ascending=[True, False]),
        distance,
    )
