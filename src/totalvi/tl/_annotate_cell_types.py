"""Naming of groups of cells from a hierarchical table of markers."""

from itertools import combinations
from typing import Any, Literal

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.cluster import KMeans
from sklearn.metrics import pairwise_distances_argmin

from totalvi._antibodies.cell_types import SPECIES, load_marker_table, parse_marker_table
from totalvi._utils.names import check_choice
from totalvi.data import keys
from totalvi.data.dataset import read_groups
from totalvi.data.setup import find_species
from totalvi.model import TOTALVI, DataArgument, DataContext
from totalvi.tl._antibody_qc import antibody_qc
from totalvi.tl._common.context import create_context
from totalvi.tl._common.marker_evidence import compute_gene_evidence, compute_protein_calls

_MIN_SCORE, _MIN_DOUBLET_SUPPORT = 0.45, 0.6
# Two lineages that both pass the minimum score suggest a mixture, and need the wider margin.
_MIN_MARGIN, _MIN_MIXTURE_MARGIN = 0.2, 0.35
# Each modality's support is shrunk toward zero by this many markers, so one marker is not decisive.
_PRIOR_MARKER_COUNT = 0.25
# Subgroups have this fraction of all cells on average, within the range of sizes.
_SUBGROUP_FRACTION, _SUBGROUP_SIZE_RANGE = 0.025, (25, 150)
_MIN_SUBGROUP_SIZE, _MAX_SUBGROUPS, _CELLS_PER_CENTROID = 15, 20, 500
# In a subdivision, a marker protein weighs this many standard deviations of the latent.
_CALL_WEIGHT = 0.5


def get_marker_table() -> pd.DataFrame:
    """Return the markers of :func:`annotate_cell_types`, to edit or extend.

    The table is model-labelled from textbook immunology, and has not been curated by an expert.

    Returns
    -------
    Rows with a ``cell_type``, its ``parent`` type, and its ``proteins`` and ``genes``, such as
    ``"CD3+ CD19-"``. A row with a ``species`` applies only to it, and a type's rows are merged.
    Types without a parent are mutually exclusive unless they share a ``lineage``.

    Examples
    --------
    >>> new_row = {"cell_type": "MAIT", "parent": "T", "proteins": "TCR-Va7.2+ CD161+"}
    >>> import pandas as pd
    >>> markers = pd.concat([get_marker_table(), pd.DataFrame([new_row])])
    """
    return load_marker_table()


def _average_evidence(markers: pd.DataFrame) -> pd.Series:
    """Return each type's mean evidence, in which the proteins and the genes count about equally."""
    groups = markers.groupby(["cell_type", "modality"])["evidence"]
    weights = groups.size() / (groups.size() + 1)
    return (groups.mean() * weights).groupby(level=0).sum() / weights.groupby(level=0).sum()


def _score_types(markers: pd.DataFrame, types: pd.DataFrame) -> pd.DataFrame:
    """Return each type's ``support`` by positive markers, and ``score`` after the negative ones."""
    is_positive = markers["is_positive"].astype(bool)
    support, conflict = (
        _average_evidence(markers[mask]).reindex(types.index, fill_value=0)
        for mask in (is_positive, ~is_positive)
    )
    count = markers["cell_type"][is_positive].value_counts().reindex(types.index, fill_value=0)
    support *= count / (count + _PRIOR_MARKER_COUNT)
    return types.assign(support=support, score=support * (1 - conflict))


def _describe_markers(markers: pd.DataFrame, names: list[str]) -> dict[str, str]:
    """Return the observed states of the markers of `names`, split by agreement with the table."""
    rows = markers[markers["cell_type"].isin(names)].drop_duplicates(["modality", "marker"])
    is_expressed = rows["evidence"] > 0.5
    terms = rows["marker"] + np.where(is_expressed, "+", "-")
    agrees, is_protein = is_expressed == rows["is_positive"], rows["modality"] == "protein"
    return {
        "proteins": " ".join(terms[agrees & is_protein]),
        "genes": " ".join(terms[agrees & ~is_protein]),
        "conflicts": " ".join(terms[~agrees].unique()),
    }


def _find_doublet_types(markers: pd.DataFrame, scores: pd.DataFrame) -> list[str]:
    """Return two lineages' types that are each supported by markers that the other lacks."""
    roots = scores[(scores["parent"] == "") & (scores["support"] >= _MIN_DOUBLET_SUPPORT)]
    lineages = roots.sort_values("support", ascending=False).drop_duplicates("lineage")
    for pair in map(list, combinations(lineages.index, 2)):
        rows = markers[markers["cell_type"].isin(pair) & markers["is_positive"]]
        exclusive = rows.drop_duplicates(["modality", "marker"], keep=False)
        if _score_types(exclusive, scores.loc[pair])["support"].min() >= _MIN_DOUBLET_SUPPORT:
            return pair
    return []


def _name_group(markers: pd.DataFrame, types: pd.DataFrame) -> dict[str, Any]:
    """Descend the hierarchy while one child is supported clearly better than its siblings."""
    scores = _score_types(markers, types)
    if names := _find_doublet_types(markers, scores):
        note = f"markers of both {names[0]} and {names[1]}"
        row = {"cell_type": keys.DOUBLET_LABEL, "lineage": "", "score": np.nan, "note": note}
        row["path"] = [keys.DOUBLET_LABEL]
        return row | _describe_markers(markers[markers["is_positive"]], names)
    path, note, path_end = [""], "", []
    while len(children := scores["score"][scores["parent"] == path[-1]].nlargest(2)):
        best, second = [*children, 0][:2]
        margin = _MIN_MARGIN if path[-1] or second < _MIN_SCORE else _MIN_MIXTURE_MARGIN
        if best < _MIN_SCORE or best - second < margin:
            candidates = children.index[children >= _MIN_SCORE / 2]
            note = f"possibly {' or '.join(candidates)}" if len(candidates) else ""
            if len(candidates) > 1:
                path_end = [""]
            break
        path.append(children.index[0])
    names = path[1:]
    return {
        "cell_type": path[-1] or keys.UNKNOWN_LABEL,
        "lineage": names[0] if names else "",
        "score": scores["score"][names].min(),
        "note": note,
        "path": names + path_end,
    } | _describe_markers(markers, names)


def _subdivide_groups(
    groups: pd.Series, latent: NDArray[np.float32], calls: pd.DataFrame
) -> pd.Series:
    """Return each cell's subgroup: a k-means cluster of its group, by the latent and `calls`."""
    codes, offset = np.full(len(groups), -1), 0
    size = np.clip(_SUBGROUP_FRACTION * len(groups), *_SUBGROUP_SIZE_RANGE)
    for rows in groups.groupby(groups, observed=True).indices.values():
        rows = rows[
            np.argsort(groups.index[rows])
        ]  # The result is independent of the cells' order.
        count = int(np.clip(len(rows) // size, 1, _MAX_SUBGROUPS))
        centered = np.nan_to_num(calls.iloc[rows] - calls.iloc[rows].mean())
        scale = _CALL_WEIGHT * np.sqrt(latent[rows].var(0).sum())
        points = np.hstack([latent[rows], scale * centered], dtype=np.float32)
        sample = np.random.default_rng(0).permutation(points)[: count * _CELLS_PER_CENTROID]
        kmeans = KMeans(count, random_state=0).fit(sample)
        sizes = np.bincount(kmeans.labels_, minlength=count)
        # A smaller cluster may be only the cells with one erroneous call.
        centroids = kmeans.cluster_centers_[sizes >= min(_MIN_SUBGROUP_SIZE, int(sizes.max()))]
        codes[rows] = offset + pairwise_distances_argmin(points, centroids)
        offset += count
    subgroups = pd.Categorical.from_codes(codes, pd.RangeIndex(offset))
    return pd.Series(subgroups.remove_unused_categories(), groups.index)


def _select_exceptions(paths: pd.Series, group_path: list[str]) -> pd.Index:
    """Return the subgroups that keep their own name, because it contradicts or refines the group's.

    A path that ends with an empty string is undecided between two types. That contradicts the
    group only at the level of lineages. A group with several lineages has no valid subtype.
    """
    if group_path == [keys.DOUBLET_LABEL]:
        return paths.index[:0]
    decided = paths.map(lambda path: list(filter(None, path)))
    if len({path[0] for path in decided if path}) > 1:
        group_path = group_path[:1]
    differs = decided.map(lambda path: path != group_path[: len(path)] or path == group_path)
    return paths.index[differs | paths.map([""].__eq__)]


def describe_groups(
    model: TOTALVI,
    context: DataContext,
    groups: pd.Series,
    *,
    markers: pd.DataFrame | None = None,
    species: str | None = None,
    antibodies: pd.DataFrame | None = None,
    subdivide: bool = True,
) -> tuple[pd.DataFrame, pd.Series]:
    """Return the table of :func:`annotate_cell_types` for `groups`, and each cell's name."""
    species = species or find_species(context.container, context.setup, model.schema.proteins)
    check_choice(species, SPECIES, description="`species`")
    types, rows = parse_marker_table(load_marker_table() if markers is None else markers, species)
    if antibodies is None and context.cells.arrays.measured.any():
        antibodies = antibody_qc(model, context, depths=(), inplace=False)
    proteins, genes = (rows["marker"][rows["modality"] == m].unique() for m in ("protein", "rna"))
    calls, partitions = compute_protein_calls(model, context, proteins, antibodies), [groups]
    if subdivide:
        latent = np.asarray(model.get_latent_representation(context))
        partitions.append(_subdivide_groups(groups, latent, calls))
    tables = []
    for partition, gene_evidence in zip(
        partitions, compute_gene_evidence(context, partitions, genes), strict=True
    ):
        protein_evidence = calls.groupby(partition, observed=False).mean()
        evidence = pd.concat({"protein": protein_evidence, "rna": gene_evidence}, axis=1)
        evidence = evidence.reindex(columns=pd.MultiIndex.from_frame(rows[["modality", "marker"]]))
        records = (rows.assign(evidence=row).dropna() for row in evidence.to_numpy(float))
        tables.append(pd.DataFrame([_name_group(row, types) for row in records], evidence.index))

    table, subgroup_table = tables[0], tables[-1]
    names = groups.astype(object).map(table["cell_type"])
    for group, subgroups in partitions[-1].groupby(groups, observed=True) if subdivide else ():
        paths = subgroup_table["path"][subgroups.unique().tolist()]
        exceptions = subgroups[subgroups.isin(_select_exceptions(paths, table["path"][group]))]
        names[exceptions.index] = exceptions.astype(int).map(subgroup_table["cell_type"])
    sizes = pd.crosstab(groups, names)
    table.insert(0, "n_cells", sizes.sum(axis=1))
    table["exceptions"] = [
        ", ".join(
            f"{size} {name}"
            for name, size in sizes.loc[group].sort_values(ascending=False).items()
            if size and name != table["cell_type"][group]
        )
        for group in table.index
    ]
    table["note"] = table.pop("note")
    return (
        table.drop(columns="path").reset_index(names="group"),
        names.astype(pd.CategoricalDtype(names.value_counts().index)),
    )


def annotate_cell_types(
    model: TOTALVI,
    mdata: DataArgument = None,
    groupby: str = keys.CLUSTER,
    *,
    key_added: str = keys.CELL_TYPE,
    markers: pd.DataFrame | None = None,
    species: Literal["human", "mouse"] | None = None,
    antibodies: pd.DataFrame | None = None,
    subdivide: bool = True,
    inplace: bool = True,
) -> pd.DataFrame:
    """Name groups of human or mouse blood, marrow or lymphoid cells by their proteins and genes.

    A group gets the most specific type that its markers support, such as ``"T"``, ``"CD4 T"`` or
    ``"naive CD4 T"``. It is ``"unknown"`` if no type is clearly best, and ``"probable doublets"``
    if it has the markers of two lineages. Antibodies that :func:`antibody_qc` finds to have failed
    are ignored. See :doc:`/cell_types` for the scores.

    Parameters
    ----------
    model
        A trained model.
    mdata
        The cells. By default the model's data.
    groupby
        The column of `obs` with the groups, such as clusters.
    key_added
        The column of `obs` to write each cell's name to.
    markers
        A table to use instead of :func:`get_marker_table`, with the same columns.
    species
        The species whose markers apply. By default it is inferred from the gene and antibody names.
    antibodies
        The table of :func:`antibody_qc`, if already computed.
    subdivide
        Also score the parts of each group, so that NK cells in a cluster of CD8 T cells get their
        own name. If false, every cell gets its group's name.
    inplace
        If false, write nothing.

    Returns
    -------
    A row for each ``group``, with ``n_cells``, its ``cell_type``, its top-level ``lineage``,
    and a ``score`` from 0 to 1. ``proteins`` and ``genes`` list the markers that agree with the
    name, and ``conflicts`` those that do not. ``exceptions`` counts the cells that got another
    name, and ``note`` names the candidates that were not decided.

    Examples
    --------
    >>> annotate_cell_types(model, mdata, "cell_type")["cell_type"].unique().tolist()
    ['unknown']
    """
    context = create_context(model, mdata, "annotate_cell_types")
    container, cells = context.container, context.cells
    if inplace and key_added == groupby:
        raise ValueError(f"`key_added={key_added!r}` would replace `groupby`. Choose another key.")
    groups = pd.Series(read_groups(container, groupby, cells.names), cells.names)
    if groups.isna().all():
        raise ValueError(f"obs[{groupby!r}] assigns no cell to a group.")
    table, names = describe_groups(
        model,
        context,
        groups,
        markers=markers,
        species=species,
        antibodies=antibodies,
        subdivide=subdivide,
    )
    if inplace:
        container.obs[key_added] = names.reindex(container.obs_names)
    return table
