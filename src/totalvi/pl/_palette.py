"""Colors: the defaults, and the argument `palette` that replaces them."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import Colormap, LinearSegmentedColormap, is_color_like, to_hex, to_rgb

from totalvi._utils.names import format_label, format_suggestion

type Palette = str | Colormap | Sequence[Any] | Mapping[Any, Any] | None

# The Okabe-Ito palette, then Paul Tol's. Both are colorblind-safe.
BLUE, ORANGE, GREEN, RED = "#0072B2", "#E69F00", "#009E73", "#D55E00"
SKY_BLUE, PINK = "#56B4E9", "#CC79A7"
GRAY, TEXT_COLOR = "#BBBBBB", "#222222"
_COLORS = [BLUE, ORANGE, GREEN, RED, SKY_BLUE, PINK, "#332288", "#DDCC77", "#882255", "#44AA99"]
_COLORS += ["#999933", "#AA4499", "#117733", "#88CCEE", "#CC6677"]
MODALITY_COLORS = {"rna": BLUE, "protein": RED}
_MAX_QUALITATIVE_COLORS = 20


def _generate_colors(count: int) -> list[str]:
    """Extend the default colors, each time by the RGB grid point farthest from all so far."""
    colors = list(_COLORS)
    grid = np.mgrid[0.1:0.95:7j, 0.1:0.95:7j, 0.1:0.95:7j].reshape(3, -1).T
    grid = grid[(grid @ [0.3, 0.6, 0.1] < 0.8) & (np.ptp(grid, axis=1) > 0.2)]  # Not white or gray.
    distances, index = np.full(len(grid), np.inf), 0
    while len(colors) < min(count, len(grid)):
        for color in colors[index:]:
            distances = np.minimum(distances, np.square(grid - to_rgb(color)) @ [3, 4, 2])
        index = len(colors)
        colors.append(to_hex(grid[distances.argmax()]))
    return colors


def _check_colors(colors: Iterable[Any]) -> list[str]:
    colors = list(colors)
    if invalid_colors := [color for color in colors if not is_color_like(color)]:
        raise ValueError(f"`palette` has {invalid_colors[0]!r}, which is not a Matplotlib color.")
    return [to_hex(color) for color in colors]


def resolve_colormap(palette: Palette, default: str) -> Colormap:
    """Return the colormap of a continuous value. Several colors are interpolated."""
    if isinstance(palette, Colormap):
        return palette
    palette = default if palette is None or not len(palette) else palette
    if isinstance(palette, str):
        if palette not in colormaps:
            hint = format_suggestion(palette, colormaps)
            raise ValueError(f"`palette={palette!r}` is not a Matplotlib colormap. {hint}")
        return colormaps[palette]
    colors = _check_colors(palette.values() if isinstance(palette, Mapping) else palette)
    return LinearSegmentedColormap.from_list("palette", ["#EEEEEE"] * (len(colors) == 1) + colors)


def assign_colors(
    names: Iterable[Any], palette: Palette, defaults: Iterable[str] | None = None
) -> dict[Any, str]:
    """Return a color for each of `names`. Those that a mapping lacks keep their default."""
    names = list(names)
    colors = list(defaults or _generate_colors(len(names)))
    if isinstance(palette, Mapping):
        by_name = dict(
            zip(map(format_label, palette), _check_colors(palette.values()), strict=True)
        )
        pairs = zip(names, cycle(colors))
        return {name: by_name.get(format_label(name), color) for name, color in pairs}
    if isinstance(palette, str | Colormap):
        colormap = resolve_colormap(palette, "")
        is_qualitative = colormap.N <= _MAX_QUALITATIVE_COLORS
        positions = np.arange(colormap.N) if is_qualitative else np.linspace(0.05, 0.95, len(names))
        colors = _check_colors(colormap(positions))
    elif palette is not None and len(palette):
        colors = _check_colors(palette)
    return dict(zip(names, cycle(colors)))


def override_colors(defaults: Mapping[Any, str], palette: Palette) -> dict[Any, str]:
    """Return `defaults`, with the colors of `palette`."""
    return assign_colors(defaults, palette, defaults.values())
