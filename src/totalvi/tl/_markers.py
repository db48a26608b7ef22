"""The markers of each group (Methods 4.12), stored in the format that scanpy's plots read."""

import logging
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from totalvi.data import Container, keys
from totalvi.data.dataset import read_groups
from totalvi.data.matrix import load_table
from totalvi.data.setup import copy_column, is_copied_column
from totalvi.model import PAPER_THRESHOLD, TOTALVI, DataArgument
from totalvi.tl._common.context import create_context
from totalvi.tl._common.de_table import validate_de_table

logger = logging.getLogger(__name__)

MIN_DETECTED = 0.1


def is_marker(
    table: pd.DataFrame,
    *,
    side: int = 1,
    min_bayes_factor: float = PAPER_THRESHOLD,
    min_detected: float = MIN_DETECTED,
) -> pd.Series:
    """Return whether each row of `table` passes the paper's marker filter for group `side`."""
    if f"non_zeros_proportion{side}" not in table:
        raise ValueError(
            f"The table has no column 'non_zeros_proportion{side}', which the marker filter "
            "requires. Call `differential_expression` with `all_stats=True`."
        )
    is_upregulated = table["lfc_median"] > 0 if side == 1 else table["lfc_median"] < 0
    is_detected = table[f"non_zeros_proportion{side}"] >= min_detected
    is_significant = table["bayes_factor"] > min_bayes_factor
    return is_upregulated & is_significant & (is_detected | (table["modality"] == "protein"))


def select_top_markers(de: pd.DataFrame, *, n_proteins: int, n_genes: int) -> pd.DataFrame:
    """Return the rows of each comparison's best markers, from the best.

    Proteins are ranked by fold change. Genes are ranked by the difference in detection, since the
    largest fold changes are those of rare genes.
    """
    rows = de[is_marker(de)]
    is_gene = rows["modality"] == "rna"
    detection_difference = rows["non_zeros_proportion1"] - rows["non_zeros_proportion2"]
    scores = detection_difference.where(is_gene, rows["lfc_median"]).to_numpy()
    rows = rows.iloc[np.argsort(-scores, kind="stable")]
    max_counts = rows["modality"].map({"protein": n_proteins, "rna": n_genes})
    return rows[rows.groupby(["comparison", "modality"]).cumcount() < max_counts]


def _convert_to_scanpy(table: pd.DataFrame) -> dict[str, Any]:
    """Return scanpy's arrays, which have a field for each group and a row for each rank."""
    proba_not_de = table["proba_not_de"].fillna(1)
    columns = {
        "names": table["feature"],
        "scores": table["lfc_median"].where(table["is_marker"], 0),
        "logfoldchanges": table["lfc_median"],
        "pvals": proba_not_de,
        "pvals_adj": proba_not_de.where(table["is_marker"], 1),
    }
    groups = table.groupby("group1", sort=False).indices
    return {
        name: np.rec.fromarrays(
            [column.to_numpy(dtype)[row_indices] for row_indices in groups.values()],
            dtype=[(group, dtype) for group in groups],
        )
        for name, column in columns.items()
        for dtype in [object if name == "names" else float]
    }


def _write_group_column(adata: AnnData, mdata: Container, groupby: str) -> str:
    """Write the groups to `adata.obs` as string categories, and return the column's name."""
    if (obs := load_table(adata.obs)) is not adata.obs:
        adata.obs = obs
    labels = pd.Series(read_groups(mdata, groupby, adata.obs_names), adata.obs_names)
    name = groupby.rpartition(":")[2] if ":" in groupby and groupby not in adata.obs else groupby
    if name in adata.obs and not is_copied_column(adata, name):
        existing_labels = adata.obs[name].astype("category")
        is_equal = (
            existing_labels.astype(object).fillna("").equals(labels.astype(object).fillna(""))
        )
        if is_equal and len(existing_labels.cat.categories) == labels.nunique():
            adata.obs[name] = existing_labels
            return name
        name = f"{name}_totalvi"
    copy_column(adata, name, labels)
    adata.uns.pop(f"dendrogram_{name}", None)  # Computed from the previous groups.
    return name


def markers(
    model: TOTALVI,
    mdata: DataArgument = None,
    groupby: str | None = None,
    *,
    de: pd.DataFrame | None = None,
    min_bayes_factor: float = PAPER_THRESHOLD,
    min_detected: float = MIN_DETECTED,
    key_added: str = keys.MARKERS,
    inplace: bool = True,
    **options: Any,
) -> pd.DataFrame:
    """Find the genes and proteins that mark each group, and rank them by fold change.

    Each modality gets ``uns[key_added]``, for ``sc.pl.rank_genes_groups`` and related functions,
    and a copy of the groups if it lacks them. In an AnnData, proteins are written to
    ``uns[key_added + "_protein"]``. Scanpy requires lists of equal length, so the other features
    follow the markers there, with ``scores`` of 0 and ``pvals_adj`` of 1. Both p-value fields hold
    ``proba_not_de``.

    Parameters
    ----------
    model
        A trained model.
    mdata
        The cells and their labels. Defaults to the model's data.
    groupby
        The column of `obs` with the groups.
    de
        The table of differential expression for those groups, if you already have it. A table of
        other cells is rejected; if it was computed with `subset_idx`, pass that here too.
    min_bayes_factor
        The log Bayes factor that a marker must exceed.
    min_detected
        The minimum fraction of a group's cells with a nonzero count of a marker gene.
    key_added
        The key of the results in `uns`.
    inplace
        If false, write nothing.
    options
        Passed to :meth:`~totalvi.TOTALVI.differential_expression`, such as `group1` or `mode`.

    Returns
    -------
    The markers' rows of the table of differential expression, sorted by group and descending fold
    change.

    Examples
    --------
    >>> top = markers(model, mdata, "cell_type").groupby(["group1", "modality"]).head(3)
    """
    context = create_context(model, mdata, "markers")
    container = context.container
    if groupby is None:
        raise ValueError("`groupby` must be the column of `obs` with the groups, got None.")
    if not 0 <= min_detected <= 1:
        raise ValueError(f"`min_detected` must be in [0, 1], got {min_detected}.")
    if de is None:
        options["all_stats"] = True
        table = model.differential_expression(context, groupby, **options)
    else:
        table = validate_de_table(context, de, groupby, options.get("subset_idx"))
    table["is_marker"] = is_marker(
        table, min_bayes_factor=min_bayes_factor, min_detected=min_detected
    )
    group_codes = pd.factorize(table["group1"])[0]
    table = table.iloc[np.lexsort([-table["lfc_median"], ~table["is_marker"], group_codes])]

    setup = context.setup
    modality_keys = {"rna": setup.rna_modality, "protein": setup.protein_key}
    for modality, rows in table.groupby("modality") if inplace else []:
        adata = (
            container if setup.rna_modality is None else container.mod.get(modality_keys[modality])
        )
        if adata is None:
            continue
        key = key_added
        if adata is container and modality == "protein":
            key += keys.PROTEIN_SUFFIX
        else:  # A plot would fail on features that only the model has.
            rows = rows[rows["feature"].isin(adata.var_names)]
        if rows.empty:
            continue
        params = {
            "groupby": _write_group_column(adata, container, groupby),
            "reference": rows["group2"].replace("Rest", "rest").iloc[0],
            "method": "totalvi",
            "use_raw": False,
        }
        adata.uns[key] = {"params": params, **_convert_to_scanpy(rows)}
        logger.debug("Wrote the %s markers to uns[%r].", modality, key)
    return table[table["is_marker"]].drop(columns="is_marker")
