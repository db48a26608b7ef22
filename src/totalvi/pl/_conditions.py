"""Differences between conditions, in expression and in abundance."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from scipy import special

from totalvi._utils.docstrings import add_shared_parameters
from totalvi._utils.names import check_choice, format_label
from totalvi.data import Container, keys
from totalvi.data.dataset import read_groups
from totalvi.pl import _drawing as drawing
from totalvi.pl._cells import get_coordinates, label_embedding_axes
from totalvi.pl._palette import (
    GRAY,
    RED,
    Palette,
    override_colors,
    resolve_colormap,
)


def _select_comparison(table: pd.DataFrame, comparison: str | None) -> tuple[pd.DataFrame, str]:
    comparison = comparison or table["comparison"].iloc[0]
    check_choice(comparison, table["comparison"].unique(), description="`comparison`")
    return table[table["comparison"] == comparison], drawing.format_label_text(comparison)


@add_shared_parameters
def differential_abundance(
    table: pd.DataFrame,
    *,
    comparison: str | None = None,
    palette: Palette = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot each group's change in abundance, with its 95% interval.

    Parameters
    ----------
    table
        The result of :func:`totalvi.tl.differential_abundance`.
    comparison
        The comparison to plot. By default the first.
    ax
        The axes to draw on. By default those of a new figure.

    Returns
    -------
    The axes.

    Examples
    --------
    >>> design = {"condition_key": "condition", "donor_key": "donor", "groupby": "cell_type"}
    >>> ax = differential_abundance(tv.tl.differential_abundance(mdata, **design))
    """
    columns = ["group", "comparison", "lfc", "lfc_lower", "lfc_upper", "is_significant"]
    drawing.check_table(table, columns, argument="table", source="tl.differential_abundance")
    rows, title = _select_comparison(table, comparison)
    rows = rows.dropna(subset="lfc").sort_values("lfc")
    ax = drawing.get_axes(ax, 6.5, 1.4 + 0.2 * len(rows))
    legend_colors = override_colors({"significant": RED, "not significant": "#777777"}, palette)
    colors = np.where(rows["is_significant"], *legend_colors.values())
    ax.axvline(0, color=GRAY, linewidth=0.8)
    ax.hlines(range(len(rows)), rows["lfc_lower"], rows["lfc_upper"], list(colors))
    ax.scatter(rows["lfc"], range(len(rows)), 20, colors, zorder=3)
    drawing.set_category_ticks(ax.yaxis, rows["group"])
    drawing.add_legend(ax, legend_colors)
    ax.set(xlabel="log2 fold change in abundance", title=title)
    return ax


@add_shared_parameters
def compare_conditions(
    table: pd.DataFrame,
    *,
    comparison: str | None = None,
    n_features: int = 20,
    palette: Palette = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot the fold changes of the top features in each group. A dot marks a significant one.

    Parameters
    ----------
    table
        The result of :func:`totalvi.tl.compare_conditions`.
    comparison
        The comparison to plot. By default the first.
    n_features
        The number of proteins, and of genes, with the smallest p-values.
    ax
        The axes to draw on. By default those of a new figure.

    Returns
    -------
    The axes.

    Examples
    --------
    >>> design = {"condition_key": "condition", "donor_key": "donor", "groupby": "cell_type"}
    >>> ax = compare_conditions(tv.tl.compare_conditions(model, **design))
    """
    columns = ["group", "comparison", "modality", "feature", "lfc", "pvalue", "is_de"]
    drawing.check_table(table, columns, argument="table", source="tl.compare_conditions")
    if n_features < 1:
        raise ValueError(f"`n_features` must be at least 1, got {n_features}.")
    rows, title = _select_comparison(table, comparison)
    rows = rows.dropna(subset="pvalue").set_index(["modality", "feature"])
    pvalues = rows["pvalue"].groupby(level=[0, 1]).min().sort_values()
    features = pvalues.groupby(level=0).head(n_features).sort_index(level=0, sort_remaining=False)
    by_group = rows.set_index("group", append=True)[["lfc", "is_de"]].unstack().loc[features.index]
    groups = rows["group"].unique()
    changes = by_group["lfc"][groups].T.droplevel(0, axis=1)
    limit = float(np.clip(np.nanquantile(changes.abs(), 0.98), 0.5, 4))
    ax = drawing.draw_heatmap(
        ax,
        changes,
        label="log2 fold change",
        cmap=resolve_colormap(palette, "RdBu_r"),
        limits=(-limit, limit),
    )
    x, y = np.nonzero(by_group["is_de"][groups].eq(True).to_numpy())
    ax.scatter(
        x,
        y,
        s=8,
        c="black",
        edgecolors="white",
        linewidths=0.4,
    )
    for label, (modality, _) in zip(ax.get_xticklabels(), features.index, strict=True):
        label.set_fontweight("bold" if modality == "protein" else "normal")
    ax.set(title=title, xlabel="Proteins (bold) and genes")
    return ax


@add_shared_parameters
def neighborhood_abundance(
    mdata: Container,
    *,
    condition_key: str,
    sample_key: str,
    case: Any,
    basis: str = keys.UMAP,
    palette: Palette = None,
    ax: Axes | None = None,
) -> Axes:
    """Color each cell by the log2 ratio of the densities of case and other samples around it.

    Parameters
    ----------
    mdata
        The object that :meth:`totalvi.TOTALVI.differential_abundance` wrote to.
    condition_key, sample_key
        The columns of `obs` with the conditions, and with the samples of that call.
    case
        The condition in the numerator. Samples count equally.
    basis
        The entry of `obsm` with the coordinates.
    ax
        The axes to draw on. By default those of a new figure.

    Returns
    -------
    The axes.

    Examples
    --------
    >>> scores = model.differential_abundance(sample_key="donor")
    >>> design = {"condition_key": "condition", "sample_key": "donor", "case": "case"}
    >>> ax = neighborhood_abundance(mdata, basis="X_totalvi", **design)
    """
    if (densities := mdata.obsm.get(keys.SAMPLE_LOG_DENSITIES)) is None:
        raise ValueError("`mdata` has no densities. Call `model.differential_abundance` first.")
    conditions, samples = (
        read_groups(mdata, key, mdata.obs_names) for key in (condition_key, sample_key)
    )
    check_choice(format_label(case), conditions.categories, description="`case`")
    is_case = (
        pd.Series(conditions == format_label(case))[conditions.notna()]
        .groupby(pd.Series(samples), observed=True)
        .mean()
    )
    if (
        not is_case.isin([0, 1]).all()
        or is_case.nunique() < 2
        or not is_case.index.isin(densities.columns).all()
    ):
        raise ValueError(
            f"obs[{sample_key!r}] must name the samples of the densities, each with one value of "
            f"obs[{condition_key!r}], and some must not be {case!r}."
        )
    case_density, other_density = (
        special.logsumexp(densities[names], axis=1) - np.log(len(names))
        for names in (is_case.index[is_case == side].tolist() for side in (1, 0))
    )
    ratio, (coordinates, basis) = (
        (case_density - other_density) / np.log(2),
        get_coordinates(mdata, basis),
    )
    limit = float(np.nanquantile(np.abs(ratio), 0.9))
    ax = drawing.get_axes(ax, 5.8, 4.8)
    points = drawing.draw_points(
        ax,
        coordinates[0],
        coordinates[1],
        ratio,
        cmap=resolve_colormap(palette, "coolwarm"),
        vmin=-limit,
        vmax=limit,
    )
    drawing.add_colorbar(ax, points, "log2 density ratio")
    label_embedding_axes(ax, basis, f"{case} vs other samples")
    return ax
