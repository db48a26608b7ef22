"""Differential expression between conditions within each cell type, with donors as replicates."""

import logging
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from totalvi._utils.exceptions import NothingTestedError
from totalvi._utils.limits import check_memory
from totalvi._utils.names import format_names, get_indices, to_name_list
from totalvi.data import Keys, keys
from totalvi.data.dataset import read_groups
from totalvi.data.matrix import RnaMatrix, insert_empty_rows, read_genes, sum_by_group
from totalvi.data.setup import get_rna_var
from totalvi.model import TOTALVI, DataArgument, predict_background
from totalvi.tl._common.context import create_context
from totalvi.tl._common.design import Comparison, Design, read_comparisons
from totalvi.tl._common.features import get_all_gene_counts
from totalvi.tl._common.linear_models import adjust_pvalues, check_test_arguments
from totalvi.tl._common.pseudobulk_protein import (
    ProteinValues,
    compare_proteins,
    compute_protein_means,
)
from totalvi.tl._common.pseudobulk_rna import compare_genes, find_ambient_genes

logger = logging.getLogger(__name__)

_STATISTICS = ["base_mean", "lfc", "lfc_se", "lfc_lower", "lfc_upper", "pvalue"]


def _label_results(
    results: pd.DataFrame, design: Design, comparison: Comparison, group: str, modality: str
) -> pd.DataFrame:
    """Return `results` with all columns of the public table but the calls."""
    labels = {"group": group, "comparison": comparison.name, "modality": modality}
    table = pd.DataFrame(labels | {"feature": results.index}, results.index)
    table = table.join(results.reindex(columns=_STATISTICS)).assign(**design.get_columns())
    if "note" in results:
        table["note"] = (table["note"] + "; " + results["note"]).str.strip("; ")
    return table


def _compare_rna(
    rna: RnaMatrix,
    var: pd.DataFrame,
    groups: pd.Categorical,
    comparison: Comparison,
    *,
    min_cells: int,
    delta: float,
) -> list[pd.DataFrame]:
    """Return a table of all genes for each group."""
    memberships = [comparison.get_membership(groups == name) for name in groups.categories]
    membership = sparse.vstack([*memberships, comparison.get_membership(groups.isna())], "csr")
    check_memory(4 * membership.shape[0] * len(var), location="The sums", hint="Use fewer groups.")
    counts = sum_by_group(membership, rna).reshape(len(memberships) + 1, -1, len(var))
    is_ambient = find_ambient_genes(counts[:-1], counts[-1], comparison.exposure, var)
    tables = []
    for index, name in enumerate(groups.categories):
        replicates = np.flatnonzero(memberships[index].sum(1) >= min_cells)
        design, results = comparison.build_design(replicates), pd.DataFrame(index=var.index)
        if design.problem is None:
            results = compare_genes(counts[index, replicates], var.index, design, delta)
            results.loc[is_ambient[index] & (results["note"] == ""), "note"] = "possibly ambient"
        tables.append(_label_results(results, design, comparison, name, "rna"))
    return tables


def _add_calls(table: pd.DataFrame, groups: pd.Index, fdr_target: float) -> pd.DataFrame:
    suffixes = np.where(table["modality"] == "protein", keys.PROTEIN_SUFFIX, "")
    table.index = pd.Index(table["feature"] + suffixes).rename(None)
    tested_groups = table["group"][table["pvalue"].notna()].unique()
    if not len(tested_groups):
        raise NothingTestedError(
            f"Nothing could be tested: {format_names(table['note'].unique())}. Use broader groups, "
            "or a lower `min_cells`."
        )
    if len(skipped_groups := groups[~groups.isin(tested_groups)]):
        logger.warning("Could not test %s. See the column 'note'.", format_names(skipped_groups))
    padj, location = adjust_pvalues(table["pvalue"]), table.columns.get_loc("pvalue") + 1
    table.insert(location, "padj", padj)
    table.insert(location + 1, "is_de", padj <= fdr_target)
    order = table["pvalue"], groups.get_indexer(table["group"]), table["comparison"].factorize()[0]
    return table.iloc[np.lexsort(order)]


def compare_conditions(
    model: TOTALVI,
    mdata: DataArgument = None,
    *,
    condition_key: str,
    donor_key: str,
    groupby: str | None = None,
    case: Any = None,
    control: Any = None,
    covariate_keys: Keys = None,
    sample_key: str | None = None,
    adjust_batches: bool = True,
    gene_list: Keys = None,
    delta: float = 0.2,
    fdr_target: float = 0.05,
    min_cells: int = 10,
) -> pd.DataFrame:
    """Test genes and proteins for a difference between conditions, within each cell type.

    Each donor's cells of one type and condition are one replicate. Genes are tested on the summed
    counts by negative binomial quasi-likelihood, and proteins on the mean of log2(1 + count) by a
    moderated t-test. The model supplies only the batches and the protein background.

    Parameters
    ----------
    model
        A trained model.
    mdata
        The raw counts and the labels. By default `model.adata`.
    condition_key
        The column of `obs` with the condition. Numbers with more than two values are a continuous
        condition, unless they are categorical or `case` or `control` is given.
    donor_key
        The column with the donor. The test is paired if half of the donors have several conditions.
    groupby
        The column with the cell type. By default all cells are one group. Cells that lack any of
        the three labels are excluded.
    case, control
        One condition each, or several. Each case is compared with each control. By default the
        control is the condition with a name like "control" or "healthy", else each that is not a
        `case`; and all other conditions are cases.
    covariate_keys
        Columns to adjust for, such as sex or age. Numbers are continuous, unless categorical.
    sample_key
        The column that distinguishes a donor's samples, between which a covariate may differ. By
        default that of the set-up.
    adjust_batches
        Adjust for the model's batches, unless they are confounded with the condition.
    gene_list
        The genes to report. By default all of the object's, modeled or not. ``[]`` skips the RNA.
    delta
        The log2 fold change within which a feature counts as unchanged. For a continuous condition
        it refers to two standard deviations of the condition.
    fdr_target
        The false discovery rate of the calls, over the whole table.
    min_cells
        A replicate with fewer cells of a type is excluded from that type's test.

    Returns
    -------
    A row for each ``comparison``, ``group`` and feature. ``lfc`` is the log2 fold change of case
    over control, or per unit of a continuous condition, with ``lfc_se`` and the 95% interval
    ``lfc_lower`` to ``lfc_upper``. ``is_de`` is ``padj <= fdr_target``. ``n_case`` and
    ``n_control`` count replicates. ``note`` says why a row is untested or doubtful.

    Examples
    --------
    >>> table = compare_conditions(
    ...     model, condition_key="condition", donor_key="donor", groupby="cell_type", case="case"
    ... )
    """
    context = create_context(model, mdata, "compare_conditions")
    if not model.is_trained:
        raise RuntimeError("The model is not trained. Call `model.train()` first.")
    check_test_arguments(delta, fdr_target, min_cells)
    container, cells = context.container, context.cells
    groups = pd.Categorical(["all"]).repeat(len(cells))
    if groupby is not None:
        groups = read_groups(container, groupby, cells.names)
    comparisons = read_comparisons(
        container,
        cells.names,
        condition_key=condition_key,
        donor_key=donor_key,
        sample_key=sample_key or context.sample_key,
        case=case,
        control=control,
        covariate_keys=covariate_keys,
        batch_index=cells.arrays.batch_index if adjust_batches else None,
    )

    tables = []
    if (gene_list is None and cells.has_rna.any()) or to_name_list(gene_list):
        matrix, rows, columns = get_all_gene_counts(context)
        var = get_rna_var(container, context.setup).reindex(matrix.features[columns])
        selected_genes = np.arange(len(var))
        if gene_list is not None:
            error_prefix = "Names in `gene_list` that the RNA lacks"
            indices = get_indices(to_name_list(gene_list), var.index, error_prefix=error_prefix)
            selected_genes = np.unique(indices)
        rna = insert_empty_rows(read_genes(matrix, rows, columns), cells.has_rna)
        rna_groups = groups.copy()
        rna_groups[~cells.has_rna] = None
        for comparison in comparisons:
            threshold = delta / comparison.exposure_range
            results = _compare_rna(
                rna, var, rna_groups, comparison, min_cells=min_cells, delta=threshold
            )
            tables += [table.iloc[selected_genes] for table in results]

    proteins = pd.Index(cells.schema.proteins)
    prediction = predict_background(model.module, cells, context.select_rows(None))
    arrays = cells.arrays
    values = ProteinValues(
        arrays.protein, arrays.measured, prediction.prior_probability, prediction.background
    )
    for comparison in comparisons:
        threshold = delta / comparison.exposure_range
        for name in groups.categories:
            means = compute_protein_means(comparison.get_membership(groups == name), values)
            tables += [
                _label_results(table, design, comparison, name, "protein")
                for design, table in compare_proteins(
                    means, proteins, comparison, min_cells=min_cells, delta=threshold
                )
            ]
    return _add_calls(pd.concat(tables, ignore_index=True), groups.categories, fdr_target)
