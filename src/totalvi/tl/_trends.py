"""Expression along a latent dimension or a column of `obs` (Methods 4.14)."""

from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import stats

from totalvi.data import CellData
from totalvi.data.setup import read_numbers, read_obs_column
from totalvi.model import MIN_PROTEIN_SCALE, TOTALVI, DataArgument, DataContext
from totalvi.tl._common.context import create_context
from totalvi.tl._common.features import (
    compute_denoised_expression,
    compute_observed_expression,
    find_features,
)
from totalvi.tl._feature_modules import FeatureModules

_MIN_CELLS = 10


class Trends(NamedTuple):
    """Expression trends of features along an axis."""

    curves: pd.DataFrame
    """Points of the axis x features: denoised expression, standard scaled and smoothed."""
    summary: pd.DataFrame
    """For each feature, its ``spearman`` correlation with the axis. ``raw_spearman``, ``pvalue``
    and ``padj`` use the counts within batches, since denoised values correlate with any axis."""
    position: pd.Series
    """The coordinate of each cell on the axis."""


def fit_loess(
    x: NDArray[np.float64], y: NDArray[np.float64], points: NDArray[np.float64], span: float
) -> NDArray[np.float64]:
    """Fit a line at each point to the nearest `span` of the rows, with tricube weights."""
    fitted = np.empty((len(points), y.shape[1]))
    last_neighbor_index = min(len(x), max(3, int(span * len(x)))) - 1
    for index, point in enumerate(points):
        distance = np.abs(x - point)
        bandwidth = np.partition(distance, last_neighbor_index)[last_neighbor_index]
        # The margin keeps the weights nonzero if all rows within `bandwidth` are tied.
        weight = (1 - (distance / (bandwidth * (1 + 1e-6) + 1e-100)).clip(max=1) ** 3) ** 3
        weight /= weight.sum()
        centered = x - weight @ x
        variance = weight @ centered**2
        if variance > 1e-12 * bandwidth**2 + 1e-24 * point**2:
            weight = weight * (1 + centered * (point - weight @ x) / variance)
        fitted[index] = weight @ y
    return fitted


def _get_positions(model: TOTALVI, context: DataContext, names: pd.Index, along: Any) -> pd.Series:
    """Return the coordinate of each cell on the axis `along`, omitting cells with NaN."""
    if isinstance(along, str):
        names = names[read_obs_column(context.container, along, names, allow_missing=True).notna()]
        try:
            return pd.Series(read_numbers(context.container, along, names), names, name=along)
        except ValueError as error:
            raise ValueError(
                f"`along` must be a column of finite numbers or NaN, but obs[{along!r}] has other "
                "values. For ordered stages, store their `cat.codes`; set infinite values to NaN."
            ) from error
    n_latent = model.module.config.n_latent
    if not (isinstance(along, Integral) and 0 <= int(along) < n_latent):
        raise ValueError(
            f"`along` must be a column of `obs`, or a latent dimension from 0 to {n_latent - 1}, "
            f"got {along!r}."
        )
    latent = np.asarray(model.get_latent_representation(context, names), np.float64)
    return pd.Series(latent[:, int(along)], names, name=f"z{along}")


def _test_raw_counts(cells: CellData, features: pd.DataFrame, position: pd.Series) -> pd.DataFrame:
    """Correlate the ranks of the counts and of the axis, both taken within batches."""
    batch_index = cells.arrays.batch_index
    counts = compute_observed_expression(cells, features)
    axis = pd.DataFrame(
        np.where(counts.notna(), position.to_numpy()[:, None], np.nan), *counts.axes
    )
    ranks = (table.groupby(batch_index).rank(pct=True) for table in (counts, axis))
    count_ranks, axis_ranks = (
        table - table.groupby(batch_index).transform("mean") for table in ranks
    )
    rho = (
        (count_ranks * axis_ranks).sum() / ((count_ranks**2).sum() * (axis_ranks**2).sum()) ** 0.5
    ).clip(-1, 1)
    degrees_of_freedom = counts.notna().sum() - counts.notna().groupby(batch_index).any().sum() - 1
    pvalue = 2 * stats.t.sf(
        rho.abs() * (degrees_of_freedom / (1 - rho**2)) ** 0.5, degrees_of_freedom
    )
    result = pd.DataFrame({"raw_spearman": rho, "pvalue": pvalue, "padj": np.nan})
    is_tested = result["pvalue"].notna()
    result.loc[is_tested, "padj"] = stats.false_discovery_control(pvalue[is_tested])
    return result


def trends(
    model: TOTALVI,
    mdata: DataArgument = None,
    features: Any = None,
    *,
    along: int | str,
    indices: Any = None,
    transform_batch: Any = None,
    span: float = 0.5,
    n_points: int = 100,
) -> Trends:
    """Smooth the denoised expression of `features` along an axis.

    Parameters
    ----------
    model
        A trained model.
    mdata
        The cells. Defaults to the model's data.
    features
        Names of genes and proteins, or the result of :func:`feature_modules`. A protein that shares
        its name with a gene ends in ``"_protein"``. By default all proteins.
    along
        A latent dimension, counted from 0, or a numeric column of `obs`, such as pseudotime. Cells
        that have NaN there are excluded.
    indices
        The population: positions, a mask, names, or a condition such as ``"cell_type == 'B'"``.
    transform_batch
        The batch to decode in, or several to average. Defaults to the cells' most frequent batch.
    span
        The fraction of the cells used to fit each point of a loess curve.
    n_points
        The number of evenly spaced points. An axis with fewer distinct values uses those values.

    Returns
    -------
    Each cell's position on the axis, and the smoothed curves.

    Examples
    --------
    >>> trends(model, features=["gene1", "protein1"], along="pseudotime", n_points=20).curves.shape
    (20, 2)
    """
    context = create_context(model, mdata, "trends")
    if not 0 < span <= 1:
        raise ValueError(f"`span` must be in (0, 1], got {span}.")
    if n_points < 2:
        raise ValueError(f"`n_points` must be at least 2, got {n_points}.")
    if isinstance(features, FeatureModules):
        features = features.features.index
    all_features = model.schema.features
    selected_features = (
        all_features.iloc[len(model.schema.genes) :]
        if features is None
        else find_features(model, features)
    )
    cells = context.cells
    names = cells.names[context.select_rows(indices)].unique()
    position = _get_positions(model, context, names, along)
    if len(position) < _MIN_CELLS or position.nunique() < 2:
        raise ValueError(
            f"`indices` must select at least {_MIN_CELLS} cells with at least 2 distinct values "
            f"of `along={along!r}`, got {len(position)} cells with {position.nunique()} distinct "
            "values. Select other cells."
        )
    rows = cells.select(position.index)
    if transform_batch is None:
        transform_batch = cells.select_main_batches(rows)
    values = compute_denoised_expression(
        model, context, selected_features, indices=position.index, transform_batch=transform_batch
    ).astype(float)
    points = np.unique(position)
    if len(points) > n_points:
        points = np.linspace(points[0], points[-1], n_points)
    min_scale = MIN_PROTEIN_SCALE * (selected_features["modality"] == "protein")
    scaled = (values - values.mean()) / values.std(ddof=0).clip(lower=min_scale)
    curves = fit_loess(position.to_numpy(), scaled.to_numpy(), points, span)
    with np.errstate(invalid="ignore", divide="ignore"):  # A constant feature gets NaN.
        summary = selected_features.assign(
            spearman=values.rank().corrwith(position.rank()).where(values.max() >= min_scale)
        )
        summary = summary.join(_test_raw_counts(cells.subset(rows), selected_features, position))
    return Trends(
        pd.DataFrame(curves, pd.Index(points, name=position.name), selected_features.index),
        summary,
        position,
    )
