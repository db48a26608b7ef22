"""Proteins and their background (the paper's Figure 2)."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from scipy import ndimage

from totalvi._antibodies.protein_index import ProteinIndex
from totalvi._utils.docstrings import add_shared_parameters
from totalvi._utils.names import format_names, get_indices
from totalvi.data.dataset import read_groups
from totalvi.metrics import mixture_cutoff
from totalvi.model import TOTALVI, DataArgument, DataContext
from totalvi.pl import _drawing as drawing
from totalvi.pl._palette import BLUE, GRAY, ORANGE, PINK, RED, TEXT_COLOR, Palette, override_colors
from totalvi.tl._common.context import create_context

_VERDICT_STYLES = {
    "good": (BLUE, "o"),
    "weak": (ORANGE, "^"),
    "background only": (RED, "X"),
    "cannot tell": (PINK, "D"),
    "control": (TEXT_COLOR, "s"),
}
_CONFIDENCE_THRESHOLD = 0.8
_BIN_COUNT = 80
_MAX_CELLS = 10_000


def _sample_counts(context: DataContext, *proteins: str) -> pd.DataFrame:
    """Return the counts of `proteins` in at most `_MAX_CELLS` cells that measured all of them."""
    cells = context.cells
    columns = get_indices(proteins, cells.schema.proteins, error_prefix="Unknown protein")
    rows = np.flatnonzero(cells.arrays.measured[:, columns].all(1))
    if not len(rows):
        raise ValueError(
            f"No cell has measurements of {format_names(proteins)}. "
            "Use `totalvi.tl.impute` to estimate unmeasured proteins."
        )
    rows = np.sort(np.random.default_rng(0).permutation(rows)[:_MAX_CELLS])
    return pd.DataFrame(cells.arrays.protein[np.ix_(rows, columns)], cells.names[rows], proteins)


def _get_denoised_values(
    model: TOTALVI, context: DataContext, names: list[str], cells: pd.Index
) -> pd.DataFrame:
    expression = model.get_normalized_expression(context, cells, gene_list=[], protein_list=names)
    return pd.DataFrame(expression[1])[names]


@add_shared_parameters
def foreground(
    model: TOTALVI,
    protein: str,
    mdata: DataArgument = None,
    *,
    palette: Palette = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot the foreground probability against the count, with a mixture cutoff (Figure 2a).

    Cells with a probability above 0.8 or below 0.2 are colored by whether the cutoff agrees.

    Parameters
    ----------
    protein
        The protein's name.

    Returns
    -------
    The axes.

    Examples
    --------
    >>> ax = foreground(model, "protein1")
    """
    context = create_context(model, mdata, "foreground")
    protein = ProteinIndex(model.schema.proteins).get_name(protein)
    counts = _sample_counts(context, protein)[protein]
    probability = np.ravel(
        model.get_protein_foreground_probability(context, counts.index, protein_list=[protein])
    )
    cutoff = mixture_cutoff(counts)
    is_above_cutoff, is_foreground, is_background = (
        counts > cutoff,
        probability > _CONFIDENCE_THRESHOLD,
        probability < 1 - _CONFIDENCE_THRESHOLD,
    )
    category_masks = {
        "foreground by both": is_foreground & is_above_cutoff,
        "foreground by model only": is_foreground & ~is_above_cutoff,
        "background by both": is_background & ~is_above_cutoff,
        "foreground by cutoff only": is_background & is_above_cutoff,
    }
    groups = pd.Categorical.from_codes(
        np.select([*category_masks.values()], range(4), -1), [*category_masks]
    )
    ax = drawing.get_axes(ax, 6)
    drawing.add_legend(
        ax, drawing.draw_points_by_group(ax, np.log1p(counts), probability, groups, palette)
    )
    ax.axvline(np.log1p(cutoff), color=TEXT_COLOR, linewidth=1)
    for threshold in (1 - _CONFIDENCE_THRESHOLD, _CONFIDENCE_THRESHOLD):
        ax.axhline(threshold, color=GRAY, linestyle="--", linewidth=1)
    drawing.set_count_ticks(ax.xaxis)
    ax.set(xlabel=f"{drawing.format_label_text(protein)} count", ylabel="Foreground probability")
    return ax


@add_shared_parameters
def distributions(
    model: TOTALVI,
    protein: str,
    mdata: DataArgument = None,
    *,
    groupby: str | None = None,
    palette: Palette = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot each group's density of counts (upward) and denoised values (downward) (Figure 2g-j).

    Parameters
    ----------
    protein
        The protein's name.
    groupby
        The column of `obs` with the groups.

    Returns
    -------
    The axes.

    Examples
    --------
    >>> ax = distributions(model, "protein1", groupby="cell_type")
    """
    context = create_context(model, mdata, "distributions")
    container = context.container
    protein = ProteinIndex(model.schema.proteins).get_name(protein)
    counts = _sample_counts(context, protein)[protein]
    log_values = np.log1p(
        pd.DataFrame(
            {
                "counts": counts,
                "denoised": _get_denoised_values(model, context, [protein], counts.index)[protein],
            }
        )
    )
    groups = (
        ["all cells"] * len(log_values)
        if groupby is None
        else read_groups(container, groupby, log_values.index)
    )
    values_by_group = dict(list(log_values.groupby(pd.Categorical(groups), observed=True)))
    ax = drawing.get_axes(ax, 7, 1.2 + 0.4 * max(len(values_by_group), 3))
    edges = np.linspace(0, max(log_values.max(axis=None), 1) * 1.05, _BIN_COUNT + 1)
    colors = override_colors({"counts": ORANGE, "denoised": BLUE}, palette)
    for row, group_values in enumerate(values_by_group.values()):
        for direction, (name, color) in zip((-1, 1), colors.items(), strict=True):
            density = ndimage.gaussian_filter1d(
                np.histogram(group_values[name], edges)[0] * 1.0, 1.5
            )
            curve = row + direction * 0.45 * density / max(density.max(), 1e-9)
            ax.fill_between(edges[:-1] + edges[1] / 2, row, curve, color=color, linewidth=0)
    drawing.set_category_ticks(ax.yaxis, values_by_group)
    ax.set(
        xlabel=f"{drawing.format_label_text(protein)} count",
        ylim=(len(values_by_group) - 0.5, -0.5),
        xlim=edges[[0, -1]],
    )
    drawing.set_count_ticks(ax.xaxis)
    drawing.add_legend(ax, colors)
    return ax


@add_shared_parameters
def antibody_qc(table: pd.DataFrame, *, palette: Palette = None, ax: Axes | None = None) -> Axes:
    """Draw a line from each antibody's background mean to its foreground mean, for each batch.

    Parameters
    ----------
    table
        The result of :func:`totalvi.tl.antibody_qc`.

    Returns
    -------
    The axes.

    Examples
    --------
    >>> ax = antibody_qc(tv.tl.antibody_qc(model, inplace=False))
    """
    drawing.check_table(
        table, ["protein", "verdict", "background"], argument="table", source="tl.antibody_qc"
    )
    proteins = (
        table.groupby("protein", sort=False)["signal_to_background"]
        .mean()
        .sort_values(ascending=False, kind="stable")
        .index
    )
    batch_index, batches = pd.factorize(table["batch"])
    y = proteins.get_indexer(table["protein"]) + 0.7 * ((batch_index + 0.5) / len(batches) - 0.5)
    ax = drawing.get_axes(
        ax, 7.5, 1.2 + max(len(proteins), 8) * (0.16 if len(batches) < 3 else 0.22)
    )
    log_background = np.log1p(table["background"].to_numpy(float))
    log_foreground = np.log1p(table["foreground"].fillna(table["background"]).to_numpy(float))
    colors = override_colors({name: color for name, (color, _) in _VERDICT_STYLES.items()}, palette)
    styles = {
        name: (colors[name], marker)
        for name, (_, marker) in _VERDICT_STYLES.items()
        if name in set(table["verdict"])
    }
    for name, (color, marker) in styles.items():
        mask = (table["verdict"] == name).to_numpy()
        ax.hlines(y[mask], log_background[mask], log_foreground[mask], color, linewidth=0.8)
        ax.scatter(log_foreground[mask], y[mask], 14, color, marker=marker, linewidths=0)
    drawing.set_category_ticks(ax.yaxis, proteins)
    ax.set(xlabel="Mean count, from background to foreground", ylim=(len(proteins), -1))
    drawing.set_count_ticks(ax.xaxis)
    ax.tick_params(labeltop=len(proteins) > 40)
    ax.grid(axis="x", color="#E8E8E8")
    ax.set_axisbelow(True)
    drawing.add_legend(
        ax, *({name: style[index] for name, style in styles.items()} for index in (0, 1))
    )
    return ax
