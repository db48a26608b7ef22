"""Modules of features that covary within a population (Methods 4.14)."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.cluster import hierarchy

from totalvi._utils.docstrings import add_shared_parameters
from totalvi._utils.names import to_name_list
from totalvi.data.dataset import read_groups
from totalvi.model import TOTALVI, DataArgument
from totalvi.tl._common.context import create_context
from totalvi.tl._common.features import compute_correlations
from totalvi.tl._markers import is_marker


class FeatureModules(NamedTuple):
    """The selected features, and their correlations within each of the two groups."""

    features: pd.DataFrame
    """For each its ``feature``, ``modality``, the ``group`` it was selected for, whether it
    ``is_marker`` or a marker's neighbor, and its ``module``; in the first group's order."""
    correlations: dict[str, pd.DataFrame]
    """By group: Spearman's correlations, in the order of that group's dendrogram."""
    linkages: dict[str, NDArray[np.float64]]
    """By group: SciPy's linkage matrix, whose leaves index the rows of the group's matrix."""


def _select_top_markers(table: pd.DataFrame, side: int, max_counts: dict[str, int]) -> pd.Index:
    markers = table[is_marker(table, side=side)].sort_values("lfc_median", ascending=side == 2)
    return markers.index[
        markers.groupby("modality").cumcount() < markers["modality"].map(max_counts)
    ]


def cluster_matrix(matrix: pd.DataFrame) -> tuple[pd.DataFrame, NDArray[np.float64]]:
    """Order a matrix by average linkage of its rows, as seaborn's `clustermap` does."""
    linkage = hierarchy.linkage(matrix.fillna(0), "average", optimal_ordering=True)
    order = hierarchy.leaves_list(linkage)
    children = linkage[:, :2]
    is_leaf = children < len(order)
    children[is_leaf] = order.argsort()[children[is_leaf].astype(int)]
    return matrix.iloc[order, order], linkage


@add_shared_parameters
def feature_modules(
    model: TOTALVI,
    mdata: DataArgument = None,
    groupby: str | None = None,
    *,
    group1: Any = None,
    group2: Any = None,
    n_genes: int = 10,
    n_proteins: int = 3,
    n_neighbors: int = 4,
    n_modules: int = 2,
    transform_batch: Any = None,
    seed: int | None = None,
) -> FeatureModules:
    """Cluster the markers of two groups, and their most correlated features, into modules.

    Parameters
    ----------
    model
        A trained model.
    mdata
        The cells and their labels. Defaults to the model's data.
    groupby
        The column of `obs` with the groups.
    group1
        The population in which modules are found.
    group2
        The group to contrast it with, or several to pool. Defaults to all other cells.
    n_genes, n_proteins
        The number of top marker genes and proteins to select for each group.
    n_neighbors
        The number of features to add for each marker: those most correlated with it in its group.
    n_modules
        Cut the first group's dendrogram into this many modules.
    transform_batch
        The batch to correlate in, or several to average. Defaults to the cells' most frequent
        batch.

    Returns
    -------
    Each feature's module, and the correlations in each group.

    Examples
    --------
    >>> result = feature_modules(model, mdata, "cell_type", group1="type1", group2="type2")
    >>> sorted(result.features["module"].unique().tolist())
    [1, 2]
    """
    context = create_context(model, mdata, "feature_modules")
    container = context.container
    if groupby is None:
        raise ValueError("`groupby` must be the column of `obs` with the groups, got None.")
    if len(to_name_list(group1)) != 1:
        raise ValueError(f"`group1` must be exactly one group of obs[{groupby!r}], got {group1!r}.")
    for parameter, value, minimum in (
        ("n_genes", n_genes, 0),
        ("n_proteins", n_proteins, 0),
        ("n_neighbors", n_neighbors, 0),
        ("n_modules", n_modules, 1),
    ):
        if value < minimum:
            raise ValueError(f"`{parameter}` must be at least {minimum}, got {value}.")
    table = model.differential_expression(context, groupby, group1, group2)
    max_counts = {"rna": n_genes, "protein": n_proteins}
    group_names = table["group1"].iloc[0], table["group2"].iloc[0]
    markers = {
        name: _select_top_markers(table, side + 1, max_counts)
        for side, name in enumerate(group_names)
    }
    if sum(map(len, markers.values())) < 2:
        raise ValueError(
            f"`group1` ({group_names[0]!r}) and `group2` ({group_names[1]!r}) have fewer than 2 "
            "markers in total. Choose groups that differ more, or that have more cells."
        )

    cells = context.cells
    labels = read_groups(container, groupby, cells.names)
    in_group1 = labels == group_names[0]
    in_group2 = labels.notna() & ~in_group1 if group2 is None else labels.isin(to_name_list(group2))
    if transform_batch is None:
        transform_batch = cells.select_main_batches(np.flatnonzero(in_group1 | in_group2))
    all_features = model.schema.features
    options = {"transform_batch": transform_batch, "seed": seed}
    group_cells = dict(
        zip(group_names, (cells.names[in_group1], cells.names[in_group2]), strict=True)
    )

    feature_origins = {label: (name, True) for name in group_names for label in markers[name]}
    for name in (name for name in group_names if n_neighbors and len(markers[name])):
        matrix = compute_correlations(
            model, context, all_features, markers[name], indices=group_cells[name], **options
        )
        for marker in markers[name]:
            for label in matrix.loc[marker].drop(marker).nlargest(n_neighbors).index:
                feature_origins.setdefault(label, (name, False))
    features = pd.DataFrame.from_dict(feature_origins, "index", columns=["group", "is_marker"])
    features = all_features.join(features, how="inner")

    matrices, linkages = {}, {}
    for name in group_names:
        matrix = compute_correlations(
            model, context, features, indices=group_cells[name], **options
        )
        matrices[name], linkages[name] = cluster_matrix(matrix)
    modules = hierarchy.fcluster(linkages[group_names[0]], n_modules, "maxclust")
    return FeatureModules(
        features.loc[matrices[group_names[0]].index].assign(module=modules), matrices, linkages
    )
