"""Cell embeddings and the group composition of samples."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from numpy.typing import NDArray

from totalvi._utils.docstrings import add_shared_parameters
from totalvi._utils.names import to_name_list
from totalvi.data import Container, keys
from totalvi.data.dataset import read_groups
from totalvi.data.setup import find_obs_columns, has_column, read_obs_column
from totalvi.pl import _drawing as drawing
from totalvi.pl._group_labels import label_groups
from totalvi.pl._palette import (
    GRAY,
    Palette,
    assign_colors,
    resolve_colormap,
)
from totalvi.tl._common.feature_values import read_feature

_PANEL_SIZE = 5.0, 4.8
_MAX_LABEL_CHARACTERS, _MAX_NUMBERED_GROUPS = 240, 100
_COUNT_UNITS = {"counts", "counts per 10,000", keys.DENOISED, keys.IMPUTED}


def get_coordinates(mdata: Container, basis: str) -> tuple[pd.DataFrame, str]:
    """Return the first two columns of an embedding, and its key in `obsm`."""
    basis = f"X_{basis}" if f"X_{basis}" in mdata.obsm else basis
    if basis not in mdata.obsm:
        raise ValueError(
            f"`basis` {basis!r} is not a key of `obsm`. Run `totalvi.tl.cluster` first."
        )
    return pd.DataFrame(np.asarray(mdata.obsm[basis])[:, :2]), basis


def label_embedding_axes(ax: Axes, basis: str, title: str) -> None:
    """Name the axes after `basis`, and remove their ticks."""
    name = drawing.format_label_text(basis.removeprefix("X_").upper())
    ax.set(xticks=[], yticks=[], xlabel=f"{name} 1", ylabel=f"{name} 2")
    ax.set_title(drawing.format_label_text(title))


def _draw_groups(
    ax: Axes | None,
    coordinates: pd.DataFrame,
    groups: pd.Categorical,
    on_data: bool,
    palette: Palette,
) -> Axes:
    names = list(groups.categories)
    # Many long names would cover the cells, so those are numbered, and listed in the legend.
    is_numbered = sum(len(name) for name in names if len(name) > 3) > _MAX_LABEL_CHARACTERS
    is_numbered &= on_data
    legend = [f"{number} {name}" for number, name in enumerate(names, 1)] if is_numbered else names
    has_legend = is_numbered or not on_data
    ax = drawing.get_legend_axes(ax, legend if has_legend else [], *_PANEL_SIZE)
    colors = drawing.draw_points_by_group(ax, coordinates[0], coordinates[1], groups, palette)
    if has_legend:
        drawing.add_legend(ax, dict(zip(legend, colors.values(), strict=True)))
    if on_data:
        numbered = groups.rename_categories(list(range(1, len(names) + 1)))
        label_groups(ax, coordinates, numbered if is_numbered else groups)
    return ax


def _draw_values(
    ax: Axes | None, coordinates: pd.DataFrame, values: pd.Series, unit: str, palette: Palette
) -> Axes:
    ax, is_count = drawing.get_axes(ax, _PANEL_SIZE[0] + 0.7, _PANEL_SIZE[1]), unit in _COUNT_UNITS
    values = np.log1p(values) if is_count else values
    finite = values[np.isfinite(values)]
    upper = finite[finite > finite.min()].quantile(0.99)
    points = drawing.draw_points(
        ax,
        coordinates[0],
        coordinates[1],
        values,
        cmap=resolve_colormap(palette, "viridis").with_extremes(bad=GRAY),
        vmin=np.nan_to_num(finite.min()),
        vmax=np.nan_to_num(finite.min()) + 1 if np.isnan(upper) else upper,
        plotnonfinite=True,
    )
    colorbar_ax = drawing.add_colorbar(ax, points, drawing.format_label_text(unit))
    if is_count:
        drawing.set_count_ticks(colorbar_ax.yaxis)
    return ax


def _read_color(
    mdata: Container, name: str, layer: str | None
) -> tuple[pd.Categorical | pd.Series, str]:
    """Return the groups of a column of `obs`, or continuous values and their unit."""
    if not has_column(mdata, name):
        return read_feature(mdata, name, layer)
    source = next(iter(find_obs_columns(mdata, name).values()))
    is_numeric = pd.api.types.is_numeric_dtype(source) and not pd.api.types.is_bool_dtype(source)
    if is_numeric and (source.nunique() > _MAX_NUMBERED_GROUPS or (source % 1).any()):
        return read_obs_column(mdata, name, mdata.obs_names, allow_missing=True).astype(float), ""
    return read_groups(mdata, name, mdata.obs_names), ""


@add_shared_parameters
def embedding(
    mdata: Container,
    groupby: str | Sequence[str],
    *,
    basis: str = keys.UMAP,
    layer: str | None = None,
    on_data: bool = True,
    n_columns: int = 3,
    palette: Palette = None,
    ax: Axes | None = None,
) -> Axes | NDArray[np.object_]:
    """Plot an embedding, colored by groups, a protein or a gene, or by several in a grid.

    Parameters
    ----------
    mdata
        The object with the results.
    groupby
        A column of `obs`, else a protein, else a gene; or a list of them. ``"rna:CD4"`` selects the
        gene where a protein has its name. Genes are shown as counts per 10,000.
    basis
        The entry of `obsm` with the coordinates.
    layer
        The proteins' values: ``"counts"`` or a layer. By default ``"denoised"``, if it exists.
    on_data
        Label the groups on the plot. Otherwise list them in a legend.
    n_columns
        The width of a grid.

    Returns
    -------
    The axes, or for a list an array of them.

    Examples
    --------
    >>> ax = embedding(mdata, "cell_type", basis="X_totalvi")
    >>> axes = embedding(mdata, ["protein1", "gene1"], basis="X_totalvi")
    """
    names = to_name_list(groupby)
    if not names or n_columns < 1 or (ax is not None and len(names) > 1):
        raise ValueError(
            "`groupby` must have at least one name, and only one if `ax` is given, and `n_columns` "
            f"must be positive; got {len(names)} names and `n_columns={n_columns}`."
        )
    colors = [_read_color(mdata, name, layer) for name in names]
    coordinates, basis = get_coordinates(mdata, basis)
    axes = [ax] if len(names) == 1 else drawing.create_grid(len(names), n_columns, 4.2, 3.5)
    for index, (name, (values, unit)) in enumerate(zip(names, colors, strict=True)):
        if isinstance(values, pd.Categorical):
            panel = _draw_groups(axes[index], coordinates, values, on_data, palette)
        else:
            is_by_group = isinstance(palette, Mapping)
            panel = _draw_values(
                axes[index], coordinates, values, unit, None if is_by_group else palette
            )
        label_embedding_axes(panel, basis, name)
        axes[index] = panel
    return panel if isinstance(groupby, str) else np.array(axes, object)


@add_shared_parameters
def composition(
    mdata: Container, groupby: str, by: str, *, palette: Palette = None, ax: Axes | None = None
) -> Axes:
    """Plot the fraction of each group, such as a cell type, within each value of `by` (Figure 5e).

    Parameters
    ----------
    mdata
        The object with the results.
    groupby, by
        The columns of `obs` with the groups, and with the samples.

    Returns
    -------
    The axes.

    Examples
    --------
    >>> ax = composition(mdata, "cell_type", "donor")
    """
    samples, groups = (read_groups(mdata, key, mdata.obs_names) for key in (by, groupby))
    percentages = 100 * pd.crosstab(samples, groups, normalize="index")
    ax = drawing.get_legend_axes(ax, groups.categories, 5.5, 1 + max(0.2 * len(percentages), 1))
    colors = assign_colors(groups.categories, palette)
    right_edges = percentages.cumsum(axis=1)
    # One artist per group; a bar plot would create one per group and sample.
    y_edges = (np.arange(len(percentages))[:, None] + [-0.4, 0.4, 0.4]).ravel()
    nan_separators = np.tile([1, 1, np.nan], len(percentages))
    for name, percentage in percentages.items():
        left, right = (
            np.repeat(edge.to_numpy(), 3) * nan_separators
            for edge in (right_edges[name] - percentage, right_edges[name])
        )
        ax.fill_betweenx(y_edges, left, right, facecolor=colors[name], edgecolor="white", lw=0.5)
    drawing.set_category_ticks(ax.yaxis, percentages.index)
    ax.set(
        xlabel="Cells, %",
        ylabel=drawing.format_label_text(by),
        xlim=(0, 100),
        ylim=(len(percentages) - 0.5, -0.5),
    )
    drawing.add_legend(ax, colors)
    return ax
