"""Reading of RNA counts into memory or, if they are large and on disk, into a temporary file."""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import h5py
import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from totalvi.data.matrix._disk import DiskRows, RnaMatrix
from totalvi.data.matrix._source import NamedMatrix

_DISK_ROWS_CACHE: WeakValueDictionary[str, DiskRows] = WeakValueDictionary()


def _get_source_signature(values: Any) -> object:
    """Return the identity and modification time of an on-disk matrix, or `None` if unknown."""
    node = getattr(values, "group", values)
    if isinstance(node, h5py.HLObject):
        file = Path(node.file.filename)
        is_read_only = node.file.mode == "r" and file.exists()
        return (
            (node.file.id.fileno, str(file), node.name, file.stat().st_mtime_ns)
            if is_read_only
            else None
        )
    if (root := getattr(getattr(node, "store", None), "root", None)) is not None:  # A zarr store.
        directory = Path(root).resolve() / node.path
        return str(directory), max(
            file.stat().st_mtime_ns for file in (directory, *directory.rglob("*"))
        )
    return None


def _read_columns(
    matrix: NamedMatrix, rows: NDArray[np.intp], columns: NDArray[np.intp], check_all_genes: bool
) -> sparse.csr_array:
    if check_all_genes:  # The unmodeled genes may be the only ones with invalid values.
        all_columns = np.arange(len(matrix.features))
        counts = matrix.read_counts(rows, all_columns, allow_nan=False)
        return counts if np.array_equal(columns, all_columns) else counts[:, columns]
    present_indices = np.flatnonzero(columns >= 0)
    counts = matrix.read_counts(rows, columns[present_indices], allow_nan=False)
    if len(present_indices) == len(columns):
        return counts
    indices = present_indices.astype(counts.indices.dtype)[counts.indices]
    return sparse.csr_array((counts.data, indices, counts.indptr), (len(rows), len(columns)))


def iterate_gene_chunks(
    matrix: NamedMatrix,
    rows: NDArray[np.intp],
    columns: NDArray[np.intp],
    *,
    check_all_genes: bool = False,
) -> Iterator[tuple[NDArray[np.intp], sparse.csr_array]]:
    """Yield indices into `rows` and their validated counts, one chunk at a time."""
    for indices, window, window_rows in matrix.iterate_windows(rows):
        yield indices, _read_columns(window, window_rows, columns, check_all_genes)


def read_genes(
    matrix: NamedMatrix,
    rows: NDArray[np.intp],
    columns: NDArray[np.intp],
    *,
    check_all_genes: bool = False,
) -> RnaMatrix:
    """Return the validated counts of `rows` and `columns`. A column index of -1 gives zeros.

    Counts read from disk stay cached while a model or a registered setup references them.
    """
    if not len(rows):
        return sparse.csr_array((0, len(columns)), dtype=np.float32)
    if not matrix.is_streamed:
        return _read_columns(matrix, rows, columns, check_all_genes)
    signature = _get_source_signature(matrix.values)
    cache_key = hashlib.sha256(
        repr((signature, len(rows))).encode() + rows.tobytes() + columns.tobytes()
    )
    if signature is None or (disk_rows := _DISK_ROWS_CACHE.get(cache_key.hexdigest())) is None:
        chunks = iterate_gene_chunks(matrix, rows, columns, check_all_genes=check_all_genes)
        disk_rows = DiskRows.write(chunks, (len(rows), len(columns)))
        if signature is not None:
            _DISK_ROWS_CACHE[cache_key.hexdigest()] = disk_rows
    return disk_rows


def get_cached_disk_rows(rna: RnaMatrix) -> DiskRows | None:
    """Return `rna` if it is in the weak cache of :func:`read_genes`, else `None`."""
    return next((disk_rows for disk_rows in _DISK_ROWS_CACHE.values() if disk_rows is rna), None)
