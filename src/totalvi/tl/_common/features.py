"""Joint tables of genes and proteins, labeled as in the differential expression table."""

import logging
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from totalvi._utils.limits import check_memory
from totalvi._utils.names import get_indices, to_name_list
from totalvi.data import CellData, keys
from totalvi.data.dataset import find_all_gene_counts
from totalvi.data.matrix import NamedMatrix, read_dense_columns
from totalvi.data.setup import get_rna_matrix
from totalvi.model import TOTALVI, DataContext

logger = logging.getLogger(__name__)


def find_features(model: TOTALVI, names: Any) -> pd.DataFrame:
    """Return the model's features in `names`. A protein named like a gene needs its suffix."""
    features = model.schema.features
    proteins = set(model.schema.proteins).difference(features.index)
    labels = [name + keys.PROTEIN_SUFFIX * (name in proteins) for name in to_name_list(names)]
    if not labels:
        raise ValueError("`features` is empty. Pass at least one gene or protein name.")
    indices = get_indices(
        labels, features.index, error_prefix="Names in `features` that the model lacks"
    )
    return features.iloc[pd.unique(indices)]


def _get_feature_lists(features: pd.DataFrame) -> dict[str, Any]:
    arguments = {"gene_list": "rna", "protein_list": "protein"}
    return {
        argument: features["feature"][features["modality"] == modality].tolist()
        for argument, modality in arguments.items()
    }


def _sort_in_model_order(model: TOTALVI, features: pd.DataFrame) -> pd.Index:
    labels = model.schema.features.index
    return labels[labels.isin(features.index)]


def compute_correlations(
    model: TOTALVI,
    context: DataContext,
    features: pd.DataFrame,
    rows: pd.Index | None = None,
    **options: Any,
) -> pd.DataFrame:
    """Return the correlation matrix of `features`, or only its `rows`, in the model's order."""
    columns, schema = _sort_in_model_order(model, features), model.schema
    index = columns if rows is None else columns[columns.isin(rows)]
    if rows is not None:  # The method adds a protein's suffix only if a gene has its name.
        has_unique_names = set(schema.proteins).isdisjoint(schema.genes)
        options["rows"] = features["feature"][index] if has_unique_names else index
    matrix = model.get_feature_correlation_matrix(
        context, **_get_feature_lists(features), **options
    )
    matrix.index, matrix.columns = index, columns
    return matrix


def compute_denoised_expression(
    model: TOTALVI, context: DataContext, features: pd.DataFrame, **options: Any
) -> pd.DataFrame:
    """Return the denoised expression of `features`."""
    expression = pd.concat(
        model.get_normalized_expression(context, **_get_feature_lists(features), **options), axis=1
    )
    return expression.set_axis(_sort_in_model_order(model, features), axis=1)[features.index]


def compute_observed_expression(cells: CellData, features: pd.DataFrame) -> pd.DataFrame:
    """Return log(1 + counts), per 10,000 for genes (Equation 30), and NaN where not measured."""
    schema, arrays = cells.schema, cells.arrays
    columns = schema.features.index.get_indexer(features.index)
    is_gene = columns < len(schema.genes)
    genes, proteins = columns[is_gene], columns[~is_gene] - len(schema.genes)
    values = np.empty((len(cells), len(columns)), np.float32)
    depth = cells.depth.clip(min=1)[:, None]
    values[:, is_gene] = np.where(
        schema.available[:, genes][arrays.batch_index] & cells.has_rna[:, None],
        read_dense_columns(arrays.rna, genes) * (1e4 / depth),
        np.nan,
    )
    values[:, ~is_gene] = np.where(
        arrays.measured[:, proteins], arrays.protein[:, proteins], np.nan
    )
    return pd.DataFrame(np.log1p(values), cells.names, features.index)


def get_all_gene_counts(
    context: DataContext,
) -> tuple[NamedMatrix, NDArray[np.intp], NDArray[np.intp]]:
    """Return the RNA counts, the rows of the cells with RNA, and the columns that no batch lacks.

    The counts are of all the object's genes if it still has them, else of the modeled genes.
    """
    cells = context.cells
    cells.select()  # Raises for a batch that the model was not fitted on.
    matrix, schema = get_rna_matrix(context.container, context.setup), cells.schema
    if not cells.has_rna.all():
        cells = cells.subset(np.flatnonzero(cells.has_rna))
    get_indices(
        cells.names, matrix.cells, error_prefix="Cells have been removed from the RNA since the fit"
    )
    rna = find_all_gene_counts(matrix, cells) if context.is_model_data and len(cells) else matrix
    if rna is None:
        logger.warning(
            "%s no longer holds the fitted counts, so only the %d modeled genes are used. To use "
            "all genes, keep the counts in a layer.",
            matrix.location,
            len(schema.genes),
        )
        hint = "Keep the counts in a layer."
        check_memory(2 * cells.arrays.rna.nnz, location="The modeled genes", hint=hint)
        rna = NamedMatrix(cells.arrays.rna[:], cells.names, pd.Index(schema.genes), matrix.location)
    batches = np.unique(cells.arrays.batch_index)
    absent_genes = [schema.genes[gene] for batch in batches for gene in schema.absent_genes[batch]]
    return rna, rna.cells.get_indexer(cells.names), np.flatnonzero(~rna.features.isin(absent_genes))
