"""Training curves and posterior predictive checks."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from totalvi._utils.docstrings import add_shared_parameters
from totalvi.model import TOTALVI
from totalvi.pl import _drawing as drawing
from totalvi.pl._palette import (
    BLUE,
    MODALITY_COLORS,
    RED,
    TEXT_COLOR,
    Palette,
    override_colors,
)


@add_shared_parameters
def history(
    model: TOTALVI, metric: str = "elbo", *, palette: Palette = None, ax: Axes | None = None
) -> Axes:
    """Plot the loss term `metric` by epoch, for training and validation cells. Lower is better.

    Parameters
    ----------
    metric
        A key of `model.history`, without ``_train`` or ``_validation``.

    Returns
    -------
    The axes.

    Examples
    --------
    >>> ax = history(model)
    """
    tables = model.history or {}
    if f"{metric}_train" not in tables:
        valid_metrics = [name.removesuffix("_train") for name in tables if name.endswith("_train")]
        raise ValueError(
            f"Unknown `metric`: {metric!r}. Choose among {valid_metrics}."
            if valid_metrics
            else "`model` has no training history. Call `model.train()` first."
        )
    ax, late_values = drawing.get_axes(ax, 5, 3.4), []
    colors = override_colors({"train": BLUE, "validation": RED}, palette)
    for stage, label, marker in (
        ("train", "training cells", ""),
        ("validation", "validation cells", "o"),
    ):
        if (table := tables.get(f"{metric}_{stage}")) is not None:
            values = table.iloc[:, 0].astype(float)
            ax.plot(
                values.index, values, label=label, color=colors[stage], marker=marker, markersize=3
            )
            late_values += values.iloc[len(values) // 10 :].tolist()
    # Exclude the first 10% of epochs, whose large losses would dominate the y-axis range.
    if value_range := np.ptp(late_values):
        ax.set_ylim(min(late_values) - 0.08 * value_range, max(late_values) + 0.15 * value_range)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set(xlabel="Epoch", ylabel="Negative ELBO" if metric == "elbo" else metric.replace("_", " "))
    ax.legend(frameon=False)
    return ax


@add_shared_parameters
def predictive_check(
    table: pd.DataFrame, *, palette: Palette = None, ax: Axes | None = None
) -> Axes:
    """Plot each feature's predicted coefficient of variation against the observed (Figure S1).

    Parameters
    ----------
    table
        The result of :func:`totalvi.tl.predictive_check` with ``per_feature=True``.

    Returns
    -------
    The axes.

    Examples
    --------
    >>> ax = predictive_check(tv.tl.predictive_check(model, n_samples=10, per_feature=True))
    """
    source = "tl.predictive_check(..., per_feature=True)"
    drawing.check_table(
        table, ["modality", "observed_cv", "predicted_cv"], argument="table", source=source
    )
    ax = drawing.get_axes(ax, 4.6, 4.2)
    for modality, style in (("rna", {"s": 5, "alpha": 0.4}), ("protein", {"s": 22, "marker": "^"})):
        rows = table[(table["modality"] == modality) & (table["observed_cv"] > 0)]
        error = (rows["predicted_cv"] - rows["observed_cv"]).abs().mean()
        if len(rows):
            ax.scatter(
                rows["observed_cv"],
                rows["predicted_cv"],
                color=override_colors(MODALITY_COLORS, palette)[modality],
                label=f"{drawing.MODALITY_NAMES[modality]}: mean error {error:.2g}",
                linewidths=0,
                rasterized=True,
                **style,
            )
    ax.set(xscale="log", yscale="log", xlabel="Observed coefficient of variation")
    ax.set(ylabel="Predicted coefficient of variation")
    ax.plot(ax.get_xlim(), ax.get_xlim(), color=TEXT_COLOR, linewidth=0.8, scalex=False)
    ax.legend(frameon=False, fontsize=drawing.SMALL_FONT_SIZE + 1)
    return ax
