"""Two proteins against each other, with their thresholds, as in flow cytometry."""

from typing import Literal

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from scipy import ndimage

from totalvi._antibodies.protein_index import ProteinIndex
from totalvi._utils.docstrings import add_shared_parameters
from totalvi._utils.names import check_choice, format_label, format_names
from totalvi.data import keys
from totalvi.data.dataset import COUNTS, read_groups
from totalvi.model import TOTALVI, DataArgument, DataContext
from totalvi.pl import _drawing as drawing
from totalvi.pl._palette import (
    TEXT_COLOR,
    Palette,
    resolve_colormap,
)
from totalvi.tl._common.context import create_context
from totalvi.tl._common.thresholds import (
    ManualThresholds,
    estimate_thresholds,
    expand_to_cells,
    tabulate_manual_thresholds,
)
from totalvi.tl._standardize import standardize

_BIN_COUNT = 80


def _read_values(
    model: TOTALVI, context: DataContext, names: list[str], values: str
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the `values` of the proteins `names`, and their foreground probabilities."""
    cells = context.cells
    columns = pd.Index(cells.schema.proteins).get_indexer(names)
    is_measured = cells.arrays.measured[:, columns]
    if not is_measured.all(1).any():
        raise ValueError(
            f"No cell has measurements of {format_names(names)}. "
            "Use `totalvi.tl.impute` to estimate unmeasured proteins."
        )
    table, foreground = model.get_denoised_proteins(
        context, protein_list=names, warn_unmeasured=False
    )
    if values == COUNTS:
        table = pd.DataFrame(cells.arrays.protein[:, columns], cells.names, names)
    elif values == keys.STANDARDIZED:
        table = standardize(model, context, inplace=False)
    return table[names].where(is_measured), foreground[names]


def _read_gate(context: DataContext, key: str, name: str) -> pd.Series:
    """Return whether each cell is in the gate `name`."""
    container = context.container
    if key not in container.uns:
        raise ValueError(f"`mdata` has no gates under `key={key!r}`. Call `totalvi.tl.gate` first.")
    names = container.uns[key]["gates"]["name"].tolist()
    check_choice(name, names, description="gate")
    mask = pd.Series(np.asarray(container.obsm[key])[:, names.index(name)], container.obs_names)
    return mask.reindex(context.cells.names, fill_value=False).astype(bool)


def _read_recorded_thresholds(context: DataContext, key: str, values: str) -> pd.DataFrame:
    """Return batches x proteins: the manual thresholds of `tl.gate`, if they are for `values`."""
    record = context.container.uns.get(key, {})
    if record.get("layer") != values:
        return pd.DataFrame()
    rows = record["thresholds"].query("is_manual")
    if context.setup.batch_key is None:
        rows = rows.assign(batch=context.cells.schema.batches[0])
    return rows.pivot(index="batch", columns="protein", values="threshold")


def _draw_quadrants(ax: Axes, points: pd.DataFrame, limits: pd.DataFrame) -> None:
    """Draw each batch's thresholds, and the percentage of cells in each quadrant."""
    x_limits, y_limits = (column[np.isfinite(column)].unique() for _, column in limits.items())
    width = 1 if max(len(x_limits), len(y_limits)) == 1 else 0.5
    for draw_line, positions in ((ax.axvline, x_limits), (ax.axhline, y_limits)):
        for position in positions:
            draw_line(position, color=TEXT_COLOR, linewidth=width)
    is_positive = (points > limits).to_numpy()
    for is_right, is_top in np.ndindex(2, 2):
        ax.text(
            0.02 + 0.96 * is_right,
            0.02 + 0.96 * is_top,
            f"{(is_positive == (is_right, is_top)).all(1).mean():.1%}",
            transform=ax.transAxes,
            ha="right" if is_right else "left",
            va="top" if is_top else "bottom",
            bbox={"facecolor": "white", "alpha": 0.75, "linewidth": 0, "pad": 1},
        )


@add_shared_parameters
def gating(
    model: TOTALVI,
    x: str,
    y: str,
    *,
    mdata: DataArgument = None,
    groupby: str | None = None,
    values: Literal["denoised", "counts", "standardized"] = "denoised",
    thresholds: ManualThresholds | bool = True,
    gate: str | None = None,
    batch: str | None = None,
    key: str = keys.GATE,
    palette: Palette = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot two proteins as in cytometry, with their thresholds and the quadrants' percentages.

    Each batch has its own thresholds, which are those of :func:`totalvi.tl.gate`.

    Parameters
    ----------
    x, y
        The proteins on the axes.
    groupby
        The column of `obs` to color by. By default the color is the density.
    values
        The values on the axes.
    thresholds
        Manual thresholds as in :func:`totalvi.tl.gate`, or false to draw none.
    gate, batch
        Plot only the cells in this gate, and in this batch.
    key
        The `key_added` of :func:`totalvi.tl.gate`.

    Returns
    -------
    The axes.

    Examples
    --------
    >>> ax = gating(model, "protein1", "protein2", groupby="cell_type")
    """
    context = create_context(model, mdata, "gating")
    check_choice(values, [keys.DENOISED, COUNTS, keys.STANDARDIZED], description="`values`")
    cells, proteins = context.cells, ProteinIndex(model.schema.proteins)
    axis_names = [proteins.get_name(x), proteins.get_name(y)]
    table, foreground = _read_values(model, context, list(dict.fromkeys(axis_names)), values)
    batches = pd.Series(np.array(cells.schema.batches)[cells.arrays.batch_index], cells.names)
    manual = None if isinstance(thresholds, bool) else thresholds
    limits = estimate_thresholds(table, foreground, batches)
    limits.update(_read_recorded_thresholds(context, key, values))
    limits.update(tabulate_manual_thresholds(manual, proteins, batches))

    is_shown = table.notna().all(axis=1)
    if gate is not None:
        is_shown &= _read_gate(context, key, gate)
    if batch is not None:
        check_choice(format_label(batch), cells.schema.batches, description="batch")
        is_shown &= batches == format_label(batch)
    if not is_shown.any():
        raise ValueError(f"No cell with both proteins is in `gate={gate!r}` and `batch={batch!r}`.")
    points, limits = (
        frame.loc[is_shown, axis_names].set_axis(["x", "y"], axis=1).astype(float)
        for frame in (table, expand_to_cells(limits, batches))
    )
    if values != keys.STANDARDIZED:
        points, limits = np.log1p(points), np.log1p(limits.where(limits > -1)).fillna(-np.inf)
    if groupby is None:
        ax = drawing.get_axes(ax, 4.4)
        histogram, *edges = np.histogram2d(points["x"], points["y"], _BIN_COUNT)
        bin_indices = tuple(map(np.digitize, points.T.to_numpy(), [edge[1:-1] for edge in edges]))
        density = np.log(ndimage.gaussian_filter(histogram, 1.5)[bin_indices])
        colormap = resolve_colormap(palette, "viridis")
        drawing.draw_points(ax, points["x"], points["y"], density, cmap=colormap)
    else:
        groups = read_groups(context.container, groupby, points.index)
        ax = drawing.get_legend_axes(ax, groups.categories, 4.4, 4)
        drawing.add_legend(
            ax, drawing.draw_points_by_group(ax, points["x"], points["y"], groups, palette)
        )
    ax.margins(0.08)
    if thresholds is not False:
        _draw_quadrants(ax, points, limits)
    for axis, name in ((ax.xaxis, x), (ax.yaxis, y)):
        if values != keys.STANDARDIZED:
            drawing.set_count_ticks(axis)
        axis.set_label_text(f"{drawing.format_label_text(name)}, {values}")
    ax.set_title(", ".join(drawing.format_label_text(name) for name in (gate, batch) if name))
    return ax
