"""Integration and imputation (the paper's Figure 3)."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from totalvi._utils.docstrings import add_shared_parameters
from totalvi._utils.names import check_choice
from totalvi.metrics import imputation_correlation
from totalvi.pl import _drawing as drawing
from totalvi.pl._palette import (
    BLUE,
    RED,
    TEXT_COLOR,
    Palette,
    assign_colors,
    override_colors,
)


@add_shared_parameters
def integration(
    scores: pd.DataFrame | Mapping[str, Mapping[str, float]],
    x: str = "latent_mixing",
    y: str = "feature_retention",
    *,
    palette: Palette = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot metric `y` against `x`. `scores` has a row or a dict for each method (Figure 3d).

    Parameters
    ----------
    scores
        The metrics of each method.
    x, y
        The names of the metrics on the axes.

    Returns
    -------
    The axes.

    Examples
    --------
    >>> ax = integration({"joint fit": {"latent_mixing": -0.05, "feature_retention": 0.4}})
    """
    table = scores if isinstance(scores, pd.DataFrame) else pd.DataFrame(scores).T
    for name in (x, y):
        check_choice(name, table.columns, description="metric")
    ax = drawing.get_axes(ax, 6)
    colors = assign_colors(table.index, palette)
    markers = {name: "o^sDvPX"[index % 7] for index, name in enumerate(colors)}
    for name, row in table.iterrows():
        ax.scatter(row[x], row[y], 50, colors[name], marker=markers[name])
    for axis, name in ((ax.xaxis, x), (ax.yaxis, y)):
        axis.set_label_text(drawing.format_label_text(name.replace("_", " ").capitalize()))
    drawing.add_legend(ax, colors, markers)
    return ax


@add_shared_parameters
def measurement_mixing(
    scores: Mapping[str, pd.Series], *, palette: Palette = None, ax: Axes | None = None
) -> Axes:
    """Plot the features' :func:`~totalvi.metrics.measurement_mixing` by method (Figure 3e).

    Parameters
    ----------
    scores
        The features' scores, for each method.

    Returns
    -------
    The axes.

    Examples
    --------
    >>> counts, batch = mdata["prot"].to_df(), mdata["rna"].obs["batch"]
    >>> ax = measurement_mixing({"counts": tv.metrics.measurement_mixing(counts, batch)})
    """
    columns = {name: pd.Series(values).dropna() for name, values in scores.items()}
    ax = drawing.get_axes(ax, 5.5, 1.2 + 0.4 * len(columns))
    ax.boxplot(
        list(columns.values()),
        positions=range(len(columns)),
        orientation="horizontal",
        widths=0.6,
        medianprops={"color": override_colors({"median": RED}, palette)["median"]},
        flierprops={"markersize": 2},
    )
    drawing.set_category_ticks(ax.yaxis, columns)
    ax.set(xlabel="Measurement mixing (higher is better)", ylim=(len(columns) - 0.5, -0.5))
    return ax


@add_shared_parameters
def imputation(
    imputed: pd.DataFrame,
    measured: pd.DataFrame,
    protein: str | None = None,
    *,
    palette: Palette = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot imputed against measured counts of `protein` (Figure 3g, h).

    Without `protein`, plot each protein's correlation against its mean count. `imputed` and
    `measured` are cells x proteins, and are aligned by name.

    Parameters
    ----------
    imputed, measured
        Cells x proteins, on the count scale.
    protein
        The protein to draw. By default a summary of all.

    Returns
    -------
    The axes.

    Examples
    --------
    >>> imputed = model.get_imputed_proteins().values
    >>> ax = imputation(imputed, mdata["prot"].to_df(), "protein1")
    """
    if not isinstance(imputed, pd.DataFrame):
        raise TypeError(
            "`imputed` must be a DataFrame, such as `prot.to_df('imputed')`, "
            f"got {type(imputed).__name__}."
        )
    if not isinstance(measured, pd.DataFrame):
        raise TypeError(
            "`measured` must be a DataFrame, such as `prot.to_df()`, "
            f"got {type(measured).__name__}."
        )
    correlations = imputation_correlation(imputed, measured)
    imputed, measured = imputed.align(measured, join="inner")
    if protein is not None:
        check_choice(protein, correlations.index, description="protein")
    ax, color = drawing.get_axes(ax, 4.6, 4.2), override_colors({"points": BLUE}, palette)["points"]
    if protein is None:
        correlations = correlations.dropna().sort_values()
        log_means = np.log1p(measured.mean()[correlations.index])
        ax.scatter(log_means, correlations, 16, color)
        ax.set(xlabel="Mean measured count", ylabel="Correlation of imputed with measured")
        ax.set_ylim(top=1)
        drawing.annotate_points(ax, log_means, correlations, correlations.index)
    else:
        drawing.draw_points(ax, np.log1p(measured[protein]), np.log1p(imputed[protein]), color)
        ax.plot(ax.get_xlim(), ax.get_xlim(), color=TEXT_COLOR, linewidth=0.8, scalex=False)
        ax.set(xlabel="Measured count", ylabel="Imputed count")
        ax.set_title(f"{drawing.format_label_text(protein)}: r = {correlations[protein]:.2f}")
        drawing.set_count_ticks(ax.yaxis)
    drawing.set_count_ticks(ax.xaxis)
    return ax
