"""The report sections on cell types and their markers."""

import pandas as pd
from anndata import AnnData

from totalvi import pl
from totalvi._report._elements import Section, join_names, render_image
from totalvi.data import keys
from totalvi.model import TOTALVI
from totalvi.tl._markers import select_top_markers

CELL_TYPE, GROUP, SAMPLE, BATCH = "cell type", "group", "sample", "batch"
"""The columns of the report's own `obs`."""
_MARKER_COUNT, _MAX_HEATMAP_GROUPS, _MAX_SAMPLES = 3, 60, 100


def are_numbered(groups: pd.Index) -> bool:
    """Return whether `groups` are the numbers of clusters, and not the user's names."""
    return bool(groups.str.fullmatch(r"\d+").all())


def _list_warnings(evidence: pd.DataFrame, sizes: pd.Series) -> list[str]:
    is_numbered = are_numbered(pd.Index(evidence["group"]))
    warnings = [
        f"{'Cluster' if is_numbered else 'The group'} {row.group} ({row.n_cells:,} cells) has "
        f"{row.note} cells, so it is probably doublets."
        for row in evidence[evidence["cell_type"] == keys.DOUBLET_LABEL].itertuples()
    ]
    if is_numbered and (count := sizes.get(keys.UNKNOWN_LABEL, 0)):
        warnings.append(f"No single known cell type fits {count / sizes.sum():.1%} of the cells.")
    return warnings


def build_cell_types_section(cells: AnnData, evidence: pd.DataFrame) -> Section:
    """Report the cell types, and their fractions in each sample."""
    obs = cells.obs
    sizes = obs[CELL_TYPE].value_counts()
    fractions = [f"{name} ({size / sizes.sum():.0%})" for name, size in sizes.items()]
    has_own_names = not are_numbered(pd.Index(evidence["group"]))
    table = pd.DataFrame({"cells": sizes, "all, %": (100 * sizes / sizes.sum()).round(1)})
    images = [render_image(pl.embedding(cells, CELL_TYPE), "UMAP of the cell types")]
    if 1 < obs[SAMPLE].nunique() <= _MAX_SAMPLES:
        by_sample = 100 * pd.crosstab(obs[CELL_TYPE], obs[SAMPLE], normalize="columns")
        table = pd.concat([table, by_sample.round(1).rename(columns="{}, %".format)], axis=1)
        images.append(render_image(pl.composition(cells, CELL_TYPE, SAMPLE), "Types by sample"))
    return Section(
        "Cell types",
        f"The {sizes.sum():,} cells are {join_names(fractions, 6)}.",
        "The names are those supplied with the data."
        if has_own_names
        else "Clusters were named automatically from their proteins and genes, as specifically as "
        "the panel allows. The evidence is under Markers; check it before you rely on a name.",
        images,
        table.rename_axis(CELL_TYPE).reset_index(),
        _list_warnings(evidence, sizes),
    )


def build_markers_section(
    model: TOTALVI, de: pd.DataFrame | None, evidence: pd.DataFrame
) -> Section:
    """List the evidence for each group's name, and its top proteins and genes."""
    interpretation = (
        "Markers are higher in a group than in all other cells; yellow is the highest group. They "
        "describe clusters but do not validate them, since both come from the same data. The "
        "evidence lists the known markers that agree with the suggested type, and the conflicts."
    )
    by_group, images = evidence.set_index("group"), []
    table = pd.DataFrame({"cells": by_group["n_cells"], "suggested type": by_group["cell_type"]})
    finding = "No group has markers."
    if de is not None and len(
        rows := select_top_markers(de, n_proteins=_MARKER_COUNT, n_genes=_MARKER_COUNT)
    ):
        finding = f"{rows['group1'].nunique()} of the {len(table)} groups have markers."
        for modality, title in (("protein", "top proteins"), ("rna", "top genes")):
            features = rows[rows["modality"] == modality].groupby("group1")["feature"]
            table[title] = features.agg(", ".join).reindex(table.index, fill_value="")
        if len(table) <= _MAX_HEATMAP_GROUPS:
            if are_numbered(table.index):
                de = de.assign(group1=de["group1"] + " " + de["group1"].map(by_group["cell_type"]))
            images.append(
                render_image(
                    pl.markers(model, de, n_proteins=_MARKER_COUNT, n_genes=_MARKER_COUNT),
                    "Heatmap of the markers",
                )
            )
    table["protein evidence"], table["gene evidence"] = by_group["proteins"], by_group["genes"]
    columns = ["conflicts", "exceptions", "note"]
    table[columns] = by_group[columns]
    warnings = [] if "top genes" in table else [finding]
    table = table.rename_axis(GROUP).reset_index()
    return Section("Markers", finding, interpretation, images, table, warnings)
