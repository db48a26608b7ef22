"""Shared plotting utilities: axes, colors, legends and escaped labels."""

from collections.abc import Iterable, Mapping
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.axis import Axis, YAxis
from matplotlib.colors import Colormap, to_rgba_array
from matplotlib.lines import Line2D
from matplotlib.ticker import FixedLocator, FuncFormatter, NullLocator

from totalvi._utils.names import format_names
from totalvi.pl._palette import BLUE, GRAY, Palette, assign_colors

MODALITY_NAMES = {"rna": "Genes", "protein": "Proteins"}
SMALL_FONT_SIZE = 7
INCHES_PER_LABEL = 0.14
_MAX_LABEL_LENGTH = 48
_LEGEND_ROWS, _MAX_LEGEND_ENTRIES = 24, 72
_MAX_POINTS = 30_000


def get_axes(ax: Axes | None, width: float = 5, height: float = 4) -> Axes:
    """Return `ax`, or the axes of a new figure of `width` x `height` inches if it is `None`."""
    if ax is None:
        ax = plt.figure(figsize=(min(width, 60), min(height, 60)), layout="constrained").subplots()
    elif not isinstance(ax, Axes):
        raise TypeError(f"`ax` must be a Matplotlib Axes, got {type(ax).__name__}.")
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def create_grid(count: int, n_columns: int, width: float, height: float) -> list[Axes | None]:
    """Return `count` axes of a new figure, each `width` x `height` inches."""
    n_columns = min(n_columns, count)
    n_rows = -(-count // n_columns)
    figure = plt.figure(figsize=(width * n_columns, height * n_rows), layout="constrained")
    return [figure.add_subplot(n_rows, n_columns, index + 1) for index in range(count)]


def format_label_text(name: object) -> str:
    """Return `name` as a label, truncated and escaped so that it is not parsed as mathtext."""
    label = " ".join(str(name).split())
    if len(label) > _MAX_LABEL_LENGTH:
        label = f"{label[: _MAX_LABEL_LENGTH - 21]}…{label[-20:]}"
    return label.replace("$", r"\$")


def set_category_ticks(axis: Axis, names: Iterable[object], **style: Any) -> None:
    """Label the tick positions 0, 1, 2, ... of `axis` with `names`."""
    labels = [format_label_text(name) for name in names]
    is_horizontal = isinstance(axis, YAxis) or max(map(len, labels), default=0) <= 2
    axis.set_ticks(
        range(len(labels)),
        labels,
        size=SMALL_FONT_SIZE,
        rotation=0 if is_horizontal else 90,
        **style,
    )


def set_count_ticks(axis: Axis) -> None:
    """Label `axis`, whose coordinates are log(1 + count), with counts."""
    low, high = axis.get_view_interval()
    counts = [0, 1, 3, 10, 30, 100, 300] if high - low < 5 else [0]
    counts = sorted(
        {*counts, *10 ** np.arange(1, 10), *(3 * 10 ** np.arange(9) * (high - low < 3))}
    )
    axis.set_major_locator(FixedLocator(np.log1p(counts).tolist()))
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{np.expm1(value):,.0f}"))


def add_legend(
    ax: Axes, colors: Mapping[Any, str], markers: Mapping[Any, str] | None = None
) -> None:
    """Add a legend to the right of `ax`, if `colors` has 1 to `_MAX_LEGEND_ENTRIES` entries."""
    if not 0 < len(colors) <= _MAX_LEGEND_ENTRIES:
        return
    handles = [
        Line2D([], [], color=color, marker=(markers or {}).get(name, "o"), linestyle="")
        for name, color in colors.items()
    ]
    ax.legend(
        handles,
        [format_label_text(name) for name in colors],
        loc="upper left",
        bbox_to_anchor=(1, 1),
        ncols=-(-len(colors) // _LEGEND_ROWS),
        frameon=False,
        fontsize=SMALL_FONT_SIZE + 1,
        handletextpad=0.2,
        columnspacing=0.6,
        labelspacing=0.4,
    )


def get_legend_axes(ax: Axes | None, names: Iterable[object], width: float, height: float) -> Axes:
    """Return `ax`, or new axes of `width` x `height` inches with room for a legend of `names`."""
    lengths = [len(format_label_text(name)) for name in names]
    if 0 < len(lengths) <= _MAX_LEGEND_ENTRIES:
        columns = np.array_split(lengths, -(-len(lengths) // _LEGEND_ROWS))
        width += sum(0.45 + 0.06 * column.max() for column in columns)
        height = max(height, 0.6 + 0.17 * len(columns[0]))
    return get_axes(ax, width, height)


def draw_points(ax: Axes, x: Any, y: Any, color: Any = BLUE, **style: Any) -> Any:
    """Draw at most `_MAX_POINTS` points, in random order so that no group occludes another."""
    indices = np.random.default_rng(0).permutation(len(x))[:_MAX_POINTS]
    if not isinstance(color, str):
        color = np.asarray(color)[indices]
    size = float(np.clip(12_000 / max(len(indices), 1), 0.6, 14))
    x, y = np.asarray(x)[indices], np.asarray(y)[indices]
    return ax.scatter(x, y, size, color, linewidths=0, rasterized=True, **style)


def draw_points_by_group(
    ax: Axes, x: Any, y: Any, groups: pd.Categorical, palette: Palette
) -> dict[str, str]:
    """Draw points colored by `groups`, in gray for a missing group. Return the colors by group."""
    colors = assign_colors(groups.categories, palette)
    rgba_colors = to_rgba_array([*colors.values(), GRAY])
    draw_points(ax, x, y, rgba_colors[groups.codes])
    return colors


def annotate_points(ax: Axes, x: Any, y: Any, names: Iterable[object]) -> None:
    """Label points with `names` in order, skipping any label that overlaps an earlier one."""
    (left, right), (bottom, top) = ax.get_xlim(), ax.get_ylim()
    label_boxes: list[tuple[float, float, float]] = []
    for point_x, point_y, name in zip(x, y, map(format_label_text, names), strict=True):
        x_fraction, y_fraction = (
            (point_x - left) / (right - left),
            (point_y - bottom) / (top - bottom),
        )
        direction = -1 if x_fraction > 0.75 else 1
        half_width = 0.009 * len(name) + 0.01
        center_x = x_fraction + direction * half_width
        if any(
            abs(center_x - other_x) < half_width + other_half_width
            and abs(y_fraction - other_y) < 0.035
            for other_x, other_y, other_half_width in label_boxes
        ):
            continue
        label_boxes.append((center_x, y_fraction, half_width))
        ax.annotate(
            name,
            (point_x, point_y),
            (3 * direction, 2),
            textcoords="offset points",
            ha="left" if direction > 0 else "right",
            size=SMALL_FONT_SIZE,
        )


def draw_heatmap(
    ax: Axes | None, table: pd.DataFrame, *, label: str, cmap: Colormap, limits: tuple[float, float]
) -> Axes:
    """Draw `table` as a heatmap, with tick labels and a colorbar. NaN is gray."""
    n_rows, n_columns = table.shape
    row_label_length, column_label_length = (
        max(len(format_label_text(name)) for name in axis) for axis in table.axes
    )
    ax = get_axes(
        ax,
        max(3, INCHES_PER_LABEL * n_columns) + 0.06 * row_label_length + 1.4,
        max(1.6, (INCHES_PER_LABEL if n_rows > 30 else 0.2) * n_rows)
        + 0.06 * column_label_length
        + 0.8,
    )
    image = ax.imshow(
        table.to_numpy(float),
        cmap.with_extremes(bad=GRAY),
        aspect="auto",
        interpolation="nearest",
        vmin=limits[0],
        vmax=limits[1],
    )
    set_category_ticks(ax.xaxis, table.columns)
    set_category_ticks(ax.yaxis, table.index)
    add_colorbar(ax, image, label)
    return ax


def add_colorbar(ax: Axes, image: Any, label: str) -> Axes:
    """Add a fixed-width colorbar for `image` as an inset of `ax`, and return its axes."""
    size_inches = ax.get_position().size * ax.get_figure(root=True).get_size_inches()  # type: ignore[union-attr]
    height = min(1, 2 / size_inches[1])
    colorbar_ax = ax.inset_axes(
        (1 + 0.1 / size_inches[0], 1 - height, 0.12 / size_inches[0], height)
    )
    ax.figure.colorbar(image, cax=colorbar_ax).set_label(label, size=SMALL_FONT_SIZE + 1)
    colorbar_ax.tick_params(labelsize=SMALL_FONT_SIZE)
    return colorbar_ax


def check_table(table: Any, columns: Iterable[str], *, argument: str, source: str) -> None:
    """Raise a `ValueError` unless `table` is a non-empty DataFrame with `columns`."""
    requirement = f"`{argument}` must be the DataFrame that `{source}` returns"
    if not isinstance(table, pd.DataFrame):
        raise ValueError(f"{requirement}, got {type(table).__name__}.")
    if missing_columns := [column for column in columns if column not in table.columns]:
        raise ValueError(f"{requirement}; missing columns: {format_names(missing_columns)}.")
    if table.empty:
        raise ValueError(f"`{argument}`, the result of `{source}`, has no rows to plot.")
