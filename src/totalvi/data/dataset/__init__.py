"""The validated cells, and the schema that they are aligned to."""

from totalvi.data.dataset._aggregates import get_aggregate_mask
from totalvi.data.dataset._background import add_background_setup, build_level_table, read_ambient
from totalvi.data.dataset._cells import CellArrays, CellData
from totalvi.data.dataset._fitted_copy import find_all_gene_counts
from totalvi.data.dataset._labels import drop_unlabeled, read_label_index
from totalvi.data.dataset._layers import (
    COUNTS,
    get_protein_layer,
    get_protein_layer_names,
    read_batches,
    read_protein_layer,
)
from totalvi.data.dataset._outliers import clip_outlier_counts
from totalvi.data.dataset._overlap import check_case_variants, check_shared_genes
from totalvi.data.dataset._proteins import match_protein_rows, read_protein_mask
from totalvi.data.dataset._query import ReferenceInfo, read_query
from totalvi.data.dataset._reader import read_cells
from totalvi.data.dataset._schema import Schema, convert_indices_to_mask, select_covering_batches
from totalvi.data.dataset._selection import read_groups, select_cells, select_remaining_cells
from totalvi.data.dataset._zero_filled import MIN_EXPECTED_NONZERO_COUNT, log_zero_filled

__all__ = [
    "COUNTS",
    "MIN_EXPECTED_NONZERO_COUNT",
    "CellArrays",
    "CellData",
    "ReferenceInfo",
    "Schema",
    "add_background_setup",
    "build_level_table",
    "check_case_variants",
    "check_shared_genes",
    "clip_outlier_counts",
    "convert_indices_to_mask",
    "drop_unlabeled",
    "find_all_gene_counts",
    "get_aggregate_mask",
    "get_protein_layer",
    "get_protein_layer_names",
    "log_zero_filled",
    "match_protein_rows",
    "read_ambient",
    "read_batches",
    "read_cells",
    "read_groups",
    "read_label_index",
    "read_protein_layer",
    "read_protein_mask",
    "read_query",
    "select_cells",
    "select_covering_batches",
    "select_remaining_cells",
]
