"""Labels on the groups of an embedding."""

import numpy as np
import pandas as pd
from matplotlib import patheffects
from matplotlib.axes import Axes
from numpy.typing import NDArray

from totalvi.pl import _drawing as drawing
from totalvi.pl._palette import TEXT_COLOR

_CHARACTER_WIDTH, _LINE_HEIGHT = 0.68, 1.35  # In font sizes.


def _find_anchors(coordinates: pd.DataFrame, groups: pd.Categorical) -> pd.DataFrame:
    """Return the cell nearest to each group's median, which may lie outside of the group."""
    is_placed = coordinates.notna().all(axis=1)
    points, placed_groups = coordinates[is_placed], groups[is_placed]
    distance = (points - points.groupby(placed_groups).transform("median")).abs().sum(axis=1)
    nearest = distance.groupby(placed_groups, observed=True).idxmin()
    return points.loc[nearest].set_axis(nearest.index)


def _resolve_overlaps(
    anchors: NDArray[np.float64], sizes: NDArray[np.float64]
) -> NDArray[np.float64]:
    """Move each box in turn to the nearest free position on a spiral. Units are points."""
    steps = np.arange(400)
    spiral = (
        4 * np.sqrt(steps)[:, None] * np.column_stack([np.cos(2.4 * steps), np.sin(2.4 * steps)])
    )
    centers = anchors.copy()
    for index in range(1, len(centers)):
        gaps = np.abs((anchors[index] + spiral)[:, None] - centers[:index])
        overlaps = (gaps < (sizes[index] + sizes[:index]) / 2).all(2).any(1)
        centers[index] += spiral[overlaps.argmin()]
    return centers


def label_groups(ax: Axes, coordinates: pd.DataFrame, groups: pd.Categorical) -> None:
    """Write each group's name on it. A name that would overlap another is moved, with a line."""
    anchors = _find_anchors(coordinates, groups)
    labels = [drawing.format_label_text(name) for name in anchors.index]
    font_size = 9 if max(map(len, labels), default=0) <= 3 else drawing.SMALL_FONT_SIZE + 1
    ax.autoscale_view()
    points = ax.transData.transform(anchors.to_numpy(float)) * 72 / ax.figure.dpi
    sizes = font_size * np.array([(_CHARACTER_WIDTH * len(text), _LINE_HEIGHT) for text in labels])
    offsets = _resolve_overlaps(points, sizes) - points
    for label, anchor, offset in zip(labels, anchors.to_numpy(), offsets, strict=True):
        line = {"arrowstyle": "-", "linewidth": 0.4, "color": TEXT_COLOR, "shrinkA": 0}
        ax.annotate(
            label,
            anchor,
            offset,
            textcoords="offset points",
            ha="center",
            va="center",
            size=font_size,
            arrowprops=line if np.hypot(*offset) > font_size else None,
            path_effects=[patheffects.withStroke(linewidth=2.5, foreground="white")],
        ).set_in_layout(False)
