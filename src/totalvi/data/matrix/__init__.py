"""Count matrices in memory or on disk, and their validation."""

from totalvi.data.matrix._disk import (
    DiskRows,
    RnaMatrix,
    get_total_counts,
    insert_empty_rows,
    iterate_chunks,
    mask_absent_genes,
    read_dense_columns,
    sum_by_group,
)
from totalvi.data.matrix._genes import get_cached_disk_rows, iterate_gene_chunks, read_genes
from totalvi.data.matrix._rescaled_counts import check_not_rescaled
from totalvi.data.matrix._source import NamedMatrix, NotCountsError, is_in_memory, load_table

__all__ = [
    "DiskRows",
    "NamedMatrix",
    "NotCountsError",
    "RnaMatrix",
    "check_not_rescaled",
    "get_cached_disk_rows",
    "get_total_counts",
    "insert_empty_rows",
    "is_in_memory",
    "iterate_chunks",
    "iterate_gene_chunks",
    "load_table",
    "mask_absent_genes",
    "read_dense_columns",
    "read_genes",
    "sum_by_group",
]
