"""Correlations, trends and archetypes (the paper's Figures 5 and S13)."""

from typing import Literal

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from totalvi._utils.docstrings import add_shared_parameters
from totalvi._utils.names import check_choice
from totalvi.data import keys
from totalvi.pl import _drawing as drawing
from totalvi.pl._palette import (
    BLUE,
    GRAY,
    RED,
    Palette,
    assign_colors,
    override_colors,
    resolve_colormap,
)
from totalvi.tl import Archetypes, FeatureModules, Trends
from totalvi.tl._feature_modules import cluster_matrix

_MAX_FEATURES = 400
_MAX_LABELED_CURVES = 15


def _check_result_type(result: object, expected_type: type, source: str) -> None:
    if not isinstance(result, expected_type):
        raise TypeError(f"`found` must be the result of `{source}`, got {type(result).__name__}.")


@add_shared_parameters
def correlations(
    found: FeatureModules | pd.DataFrame,
    group: str | None = None,
    *,
    palette: Palette = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw a clustered heatmap of correlations, with protein names in bold (Figure 5h).

    `found` is either the result of :func:`~totalvi.tl.feature_modules`, of which `group` (default:
    the first) is drawn, or a matrix of at most 400 rows from
    :meth:`~totalvi.TOTALVI.get_feature_correlation_matrix`.

    Parameters
    ----------
    found
        The modules, or the correlation matrix.
    group
        The group of the modules to draw.

    Returns
    -------
    The axes.

    Examples
    --------
    >>> ax = correlations(model.get_feature_correlation_matrix(gene_list=["gene1", "gene2"]))
    """
    if isinstance(found, FeatureModules):
        group = next(iter(found.correlations)) if group is None else group
        check_choice(group, found.correlations, description="group")
        matrix = found.correlations[group]
    else:
        _check_result_type(found, pd.DataFrame, "tl.feature_modules")
        if not found.index.equals(found.columns) or not 2 <= len(found) <= _MAX_FEATURES:
            raise ValueError(
                f"`found` must be a square matrix of 2 to {_MAX_FEATURES} features with equal "
                f"index and columns, got shape {found.shape}. Select features with `gene_list` and "
                "`protein_list`."
            )
        matrix = cluster_matrix(found)[0]
    ax = drawing.draw_heatmap(
        ax, matrix, label="Correlation", cmap=resolve_colormap(palette, "RdBu_r"), limits=(-1, 1)
    )
    for labels in (ax.get_xticklabels(), ax.get_yticklabels()):
        for label, name in zip(labels, matrix.index, strict=True):
            if str(name).endswith(keys.PROTEIN_SUFFIX):
                label.set_fontweight("bold")
    ax.set_title("" if group is None else drawing.format_label_text(group))
    return ax


@add_shared_parameters
def trends(found: Trends, *, palette: Palette = None, ax: Axes | None = None) -> Axes:
    """Plot smoothed expression along an axis, with proteins dashed (Figure 5j).

    The legend lists up to 15 features. More are colored by the sign of their Spearman correlation.

    Parameters
    ----------
    found
        The result of :func:`totalvi.tl.trends`.

    Returns
    -------
    The axes.

    Examples
    --------
    >>> ax = trends(tv.tl.trends(model, along="pseudotime"))
    """
    _check_result_type(found, Trends, "tl.trends")
    curves, summary = found.curves, found.summary
    if len(summary) <= _MAX_LABELED_CURVES:
        legend_colors = colors = assign_colors(summary.index, palette)
    else:
        legend_colors = override_colors({"increasing": RED, "decreasing": BLUE}, palette)
        is_increasing = summary["spearman"] > 0
        colors = is_increasing.map(
            dict(zip([True, False], legend_colors.values(), strict=True))
        ).to_dict()
    ax = drawing.get_axes(ax, 6.6)
    for name, modality in summary["modality"].items():
        style = "--" if modality == "protein" else "-"
        ax.plot(curves.index, curves[name], style, color=colors[name], linewidth=1)
    ax.set(
        xlabel=drawing.format_label_text(curves.index.name),
        ylabel="Expression, in standard deviations",
    )
    drawing.add_legend(ax, legend_colors)
    return ax


@add_shared_parameters
def archetypes(
    found: Archetypes,
    modality: Literal["rna", "protein"] = "rna",
    *,
    n_top: int = 3,
    palette: Palette = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the scores of each archetype's top features, scaled by column (Figure S13a, b).

    Parameters
    ----------
    found
        The result of :func:`totalvi.tl.archetypes`.
    n_top
        The number of features of each archetype.

    Returns
    -------
    The axes.

    Examples
    --------
    >>> ax = archetypes(tv.tl.archetypes(model, inplace=False))
    """
    _check_result_type(found, Archetypes, "tl.archetypes")
    check_choice(modality, ["rna", "protein"], description="`modality`")
    top_features = (
        found.top_features.query("modality == @modality").groupby("archetype").head(n_top)
    )
    if top_features.empty:
        raise ValueError(
            f"No archetype has a top feature for `modality={modality!r}`. Lower `min_score`."
        )
    top_features = top_features[~top_features.index.duplicated()]
    scores = found.scores[top_features.index].set_axis(top_features["feature"], axis=1)
    scaled = (scores - scores.min()) / (scores.max() - scores.min())
    ax = drawing.draw_heatmap(
        ax, scaled, label="Scaled score", cmap=resolve_colormap(palette, "viridis"), limits=(0, 1)
    )
    ax.set(ylabel="Archetype", title=drawing.MODALITY_NAMES[modality])
    return ax


@add_shared_parameters
def archetype_proteins(
    found: Archetypes, *, palette: Palette = None, ax: Axes | None = None
) -> Axes:
    """Plot the percentage of proteins among each archetype's top features (Figure S13c).

    Parameters
    ----------
    found
        The result of :func:`totalvi.tl.archetypes`.

    Returns
    -------
    The axes.

    Examples
    --------
    >>> ax = archetype_proteins(tv.tl.archetypes(model, inplace=False))
    """
    _check_result_type(found, Archetypes, "tl.archetypes")
    active = found.summary[found.summary["active"]]
    ax = drawing.get_axes(ax, 3.2 + 0.2 * max(len(active), 10), 3)
    legend_colors = override_colors({"enriched, FDR 5%": RED, "not enriched": GRAY}, palette)
    colors = np.where(active["padj"] < 0.05, *legend_colors.values()).tolist()
    ax.bar(range(len(active)), 100 * active["protein_share"].astype(float), color=colors)
    drawing.set_category_ticks(ax.xaxis, active.index)
    ax.set(xlabel="Archetype", ylabel="Proteins among top features, %")
    drawing.add_legend(ax, legend_colors, dict.fromkeys(legend_colors, "s"))
    return ax
