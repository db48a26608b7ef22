"""Differential expression (the paper's Figure 4)."""

from typing import Literal

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from totalvi._utils.docstrings import add_shared_parameters
from totalvi._utils.names import check_choice, format_label, format_names
from totalvi.model import TOTALVI
from totalvi.pl import _drawing as drawing
from totalvi.pl._palette import (
    GRAY,
    MODALITY_COLORS,
    TEXT_COLOR,
    Palette,
    override_colors,
    resolve_colormap,
)
from totalvi.tl._common.context import check_model
from totalvi.tl._markers import select_top_markers

Modality = Literal["rna", "protein"]
_SOURCE = "differential_expression"
_COLUMNS = ["comparison", "group1", "feature", "modality", "lfc_median", "bayes_factor", "is_de"]
_PSEUDOCOUNT = 0.5


@add_shared_parameters
def markers(
    model: TOTALVI,
    de: pd.DataFrame | None = None,
    *,
    groupby: str | None = None,
    n_proteins: int = 3,
    n_genes: int = 2,
    palette: Palette = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw a heatmap of each group's top proteins and genes (Figure 4b, c).

    The color is the group's `scale1` in `de`, as a fraction of the maximum over groups.

    Parameters
    ----------
    model
        A trained model.
    de
        The unfiltered table from :meth:`~totalvi.TOTALVI.differential_expression`.
    groupby
        Instead of `de`, the column of `obs` whose groups are each tested against the rest.
    n_proteins, n_genes
        The number of markers for each group. Proteins are ranked by fold change, and genes by the
        difference in the fraction of cells that detect them. Zero omits the modality.

    Returns
    -------
    The axes.

    Examples
    --------
    >>> ax = markers(model, model.differential_expression(groupby="cell_type"))
    """
    check_model(model, "markers")
    if (de is None) == (groupby is None):
        raise ValueError(
            f"Pass exactly one of `de` and `groupby`, got {'neither' if de is None else 'both'}."
        )
    de = model.differential_expression(groupby=groupby) if de is None else de
    drawing.check_table(de, [*_COLUMNS, "non_zeros_proportion1"], argument="de", source=_SOURCE)
    top_markers = select_top_markers(de, n_proteins=n_proteins, n_genes=n_genes)
    if top_markers.empty:
        raise ValueError(
            f"No group has a marker to plot with `n_proteins={n_proteins}` and "
            f"`n_genes={n_genes}`. Compare groups that differ more."
        )
    group_column = (
        "group1" if de["group1"].nunique() == de["comparison"].nunique() else "comparison"
    )
    groups = pd.Index(de[group_column].unique())
    top_markers = top_markers.iloc[
        np.lexsort(
            [groups.get_indexer(top_markers[group_column]), top_markers["modality"] == "rna"]
        )
    ]
    top_markers = top_markers[~top_markers.index.duplicated()]
    marker_rows = de[de.index.isin(top_markers.index)]
    levels = marker_rows.pivot(columns=group_column, values="scale1").T.reindex(groups)[
        top_markers.index
    ]
    if len(groups) == 1:
        levels.loc[marker_rows["group2"].iloc[0]] = marker_rows["scale2"]
    levels = (levels / levels.max()).set_axis(top_markers["feature"], axis=1)
    ax = drawing.draw_heatmap(
        ax,
        levels,
        label="Fraction of maximum",
        cmap=resolve_colormap(palette, "viridis"),
        limits=(0, 1),
    )
    start = -0.5
    for modality, n_features in top_markers.groupby("modality").size().items():
        if start > 0:
            ax.axvline(start, color="white", linewidth=4)
        ax.text(start, 1.02, drawing.MODALITY_NAMES[modality], transform=ax.get_xaxis_transform())
        start += n_features
    return ax


def _select_comparison(
    de: pd.DataFrame, group: str | None, modality: Modality | None
) -> pd.DataFrame:
    drawing.check_table(de, _COLUMNS, argument="de", source=_SOURCE)
    if group is not None:
        check_choice(format_label(group), {*de["group1"], *de["comparison"]}, description="group")
        de = de[de[["group1", "comparison"]].eq(format_label(group)).any(axis=1)]
    if de["comparison"].nunique() > 1:
        raise ValueError(
            f"`group` must select one comparison of `de`, got {group!r}. "
            f"Choose one of {format_names(de['comparison'].unique())}."
        )
    if modality is not None:
        check_choice(modality, de["modality"].unique(), description="`modality`")
        de = de[de["modality"] == modality]
    return de.dropna(subset=["lfc_median", "bayes_factor"])


def _draw_features(
    ax: Axes, de: pd.DataFrame, x: pd.Series, y: pd.Series, n_labels: int, palette: Palette
) -> None:
    """Draw the features, colored where `is_de`, and label the `n_labels` largest fold changes."""
    de_mask, modality_markers = de["is_de"].to_numpy(bool), {"rna": "o", "protein": "^"}
    legend_styles, colors = {}, override_colors(MODALITY_COLORS, palette)
    for is_de in (False, True):
        for modality, marker in modality_markers.items():
            mask = (de_mask == is_de) & (de["modality"] == modality).to_numpy()
            color = colors[modality] if is_de else GRAY
            size = 7 if modality == "rna" else 20
            ax.scatter(x[mask], y[mask], size, color, marker=marker, linewidths=0, rasterized=True)
            if mask.any():
                name = f"{drawing.MODALITY_NAMES[modality]}, DE" if is_de else "not DE"
                legend_styles[name] = color, marker if is_de else "o"
    drawing.add_legend(
        ax, *({name: style[index] for name, style in legend_styles.items()} for index in (0, 1))
    )
    absolute_lfc = de["lfc_median"].abs().reset_index(drop=True)[de_mask]
    rank = absolute_lfc.groupby(de["modality"].to_numpy()[de_mask]).rank(
        ascending=False, method="first"
    )
    labeled_indices = rank.sort_values(kind="stable").index[:n_labels]
    drawing.annotate_points(
        ax, x.iloc[labeled_indices], y.iloc[labeled_indices], de["feature"].iloc[labeled_indices]
    )
    ax.set_title(drawing.format_label_text(de["comparison"].iloc[0]) if len(de) else "")


@add_shared_parameters
def volcano(
    de: pd.DataFrame,
    group: str | None = None,
    *,
    modality: Modality | None = None,
    n_labels: int = 16,
    palette: Palette = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot the Bayes factor against the fold change, for one comparison (Figure 4d).

    `group` is the comparison's `group1` or its name. It is required if `de` has several.

    Parameters
    ----------
    group
        The comparison to draw.

    Returns
    -------
    The axes.

    Examples
    --------
    >>> ax = volcano(model.differential_expression(groupby="cell_type"), "type1")
    """
    de = _select_comparison(de, group, modality)
    ax = drawing.get_axes(ax, 6.4, 4.4)
    _draw_features(ax, de, de["lfc_median"], de["bayes_factor"].clip(lower=-10), n_labels, palette)
    ax.set(xlabel="log2 fold change", ylabel="Log Bayes factor")
    return ax


@add_shared_parameters
def fold_changes(
    de: pd.DataFrame,
    group: str | None = None,
    *,
    modality: Modality | None = None,
    n_labels: int = 16,
    palette: Palette = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot the model's fold changes against those of the counts, for one comparison (Figure 4f).

    The raw fold change uses mean counts (per 10,000 for genes), with a pseudocount of 0.5 for
    each group.

    Parameters
    ----------
    group
        The comparison's `group1` or its name, if `de` has several.

    Returns
    -------
    The axes.

    Examples
    --------
    >>> ax = fold_changes(model.differential_expression(groupby="cell_type"), "type1")
    """
    drawing.check_table(de, ["raw_mean1"], argument="de", source=f"{_SOURCE}(all_stats=True)")
    de = _select_comparison(de, group, modality)
    mean1, mean2 = (
        de[f"raw_normalized_mean{group_number}"].where(
            de["modality"] == "rna", de[f"raw_mean{group_number}"]
        )
        + _PSEUDOCOUNT / de[f"n_cells{group_number}"]
        for group_number in (1, 2)
    )
    ax = drawing.get_axes(ax, 6.4, 4.4)
    _draw_features(ax, de, np.log2(mean1 / mean2), de["lfc_median"], n_labels, palette)
    ax.axline((0, 0), slope=1, color=TEXT_COLOR, linewidth=0.8)
    ax.set(xlabel="log2 fold change of the counts", ylabel="log2 fold change of the model")
    return ax
