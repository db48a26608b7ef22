"""RNA counts that exceed memory, stored in a temporary file with random access to rows.

Input files are compressed in chunks, and often sorted by sample. Copying the counts to this file in
one pass lets training shuffle them exactly as it would in memory.
"""

import os
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from totalvi._utils.files import translate_disk_full_error

_CHUNK_SIZE = 2**22


def get_chunk_row_count(n_rows: int, n_values: int) -> int:
    """Return the rows per chunk for a matrix with `n_rows` rows and `n_values` stored values."""
    return max(1, _CHUNK_SIZE * n_rows // max(n_values, 1))


class _TemporaryStorage:
    """An anonymous temporary file, which the OS deletes even if the process is killed."""

    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self.file.close)

    def append(self, records: NDArray[Any]) -> None:
        data = records.view(np.uint8).data
        while len(data):
            data = data[self.file.write(data) :]

    def read(self, start: int, n_bytes: int) -> bytes:
        if hasattr(os, "pread"):  # Forked processes share the file offset.
            return os.pread(self.file.fileno(), n_bytes, start)
        self.file.seek(start)
        return self.file.read(n_bytes)

    def __deepcopy__(self, _: object) -> "_TemporaryStorage":
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "Counts on disk cannot be pickled or sent to another process. Train with "
            "strategy='ddp', in which each process reads the counts, and store a model with "
            "`save`."
        )


def _get_record_dtype(n_genes: int) -> np.dtype[np.void]:
    return np.dtype([("gene", np.uint16 if n_genes <= 2**16 else np.int32), ("count", np.float32)])


@dataclass(frozen=True, eq=False)
class DiskRows:
    """A cells x genes matrix on disk. Indexing by rows returns an in-memory CSR array."""

    storage: _TemporaryStorage
    row_offsets: NDArray[np.int64]
    row_lengths: NDArray[np.int64]
    n_genes: int
    absent_genes: tuple[NDArray[np.bool_], NDArray[np.int64]] | None = None
    """A batches x genes mask of the counts to read as zero, and the batch index of each row."""
    unmasked: "DiskRows | None" = None
    """The matrix without `absent_genes`. This reference keeps it cached, to avoid a second read."""

    @classmethod
    def write(
        cls, chunks: Iterable[tuple[NDArray[np.intp], sparse.csr_array]], shape: tuple[int, int]
    ) -> "DiskRows":
        """Write `chunks` of (row indices, counts), which may be in any order."""
        row_offsets, row_lengths = np.zeros((2, shape[0]), np.int64)
        depth, n_written = np.zeros(shape[0], np.float32), 0
        storage, hint = (
            _TemporaryStorage(),
            "Set TMPDIR to a disk with 6 bytes for each non-zero count.",
        )
        for row_indices, counts in chunks:
            records = np.empty(counts.nnz, _get_record_dtype(shape[1]))
            records["gene"], records["count"] = counts.indices, counts.data
            with translate_disk_full_error(tempfile.gettempdir(), hint):
                storage.append(records)
            row_offsets[row_indices] = counts.indptr[:-1].astype(np.int64) + n_written
            row_lengths[row_indices], depth[row_indices] = np.diff(counts.indptr), counts.sum(1)
            n_written += counts.nnz
        disk_rows = cls(storage, row_offsets, row_lengths, shape[1])
        vars(disk_rows)["depth"] = depth
        return disk_rows

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of cells and genes."""
        return len(self.row_offsets), self.n_genes

    @property
    def nnz(self) -> int:
        """The number of stored counts."""
        return int(self.row_lengths.sum())

    @cached_property
    def depth(self) -> NDArray[np.float32]:
        """Each cell's total count."""
        return np.concatenate([counts.sum(1) for _, counts in iterate_chunks(self)])

    def __getitem__(self, rows: NDArray[np.intp] | slice) -> sparse.csr_array:
        offsets, lengths, record_dtype = (
            self.row_offsets[rows],
            self.row_lengths[rows],
            _get_record_dtype(self.n_genes),
        )
        indptr = np.append(0, lengths.cumsum())
        # Rows that are contiguous in the file take one read.
        run_starts = np.flatnonzero(np.append(True, offsets[1:] != (offsets + lengths)[:-1]))[
            : len(offsets)
        ]
        runs = np.c_[offsets[run_starts], np.diff(indptr[np.append(run_starts, len(offsets))])]
        data = b"".join(
            [self.storage.read(*run) for run in (runs * record_dtype.itemsize).tolist()]
        )
        records = np.frombuffer(data, record_dtype)
        counts = sparse.csr_array(
            (records["count"].copy(), records["gene"].astype(np.int32), indptr.astype(np.int32)),
            (len(offsets), self.n_genes),
        )
        return (
            counts
            if self.absent_genes is None
            else mask_absent_genes(counts, self.absent_genes[0], self.absent_genes[1][rows])
        )

    def select_lazily(self, rows: NDArray[np.intp]) -> "DiskRows":
        """Return a view of `rows` without reading them from disk."""
        absent_genes = self.absent_genes and (self.absent_genes[0], self.absent_genes[1][rows])
        return replace(
            self,
            row_offsets=self.row_offsets[rows],
            row_lengths=self.row_lengths[rows],
            absent_genes=absent_genes,
        )


type RnaMatrix = sparse.csr_array | DiskRows


def mask_absent_genes(
    rna: RnaMatrix, absent_mask: NDArray[np.bool_], batch_index: NDArray[np.int64]
) -> RnaMatrix:
    """Zero the counts of genes absent from each cell's batch, in place if `rna` is in memory."""
    if isinstance(rna, DiskRows):
        return replace(rna, absent_genes=(absent_mask, batch_index), unmasked=rna)
    rna.data[absent_mask[np.repeat(batch_index, np.diff(rna.indptr)), rna.indices]] = 0
    rna.eliminate_zeros()
    return rna


def insert_empty_rows(rna: RnaMatrix, is_present: NDArray[np.bool_]) -> RnaMatrix:
    """Return a matrix with the rows of `rna` where `is_present`, and no counts elsewhere."""
    if is_present.all():
        return rna
    starts, lengths = np.zeros((2, len(is_present)), np.int64)
    if isinstance(rna, DiskRows):
        starts[is_present], lengths[is_present] = rna.row_offsets, rna.row_lengths
        return replace(rna, row_offsets=starts, row_lengths=lengths)
    lengths[is_present] = np.diff(rna.indptr)
    indptr = np.append(0, lengths.cumsum()).astype(rna.indptr.dtype)
    return sparse.csr_array((rna.data, rna.indices, indptr), (len(is_present), rna.shape[1]))


def get_total_counts(rna: RnaMatrix) -> NDArray[np.float32]:
    """Return each cell's total count."""
    return rna.depth if isinstance(rna, DiskRows) else rna.sum(1)


def iterate_chunks(rna: RnaMatrix) -> Iterator[tuple[slice, sparse.csr_array]]:
    """Yield the row slice and the counts of each chunk of `rna`."""
    n_cells = rna.shape[0]
    chunk_row_count = get_chunk_row_count(n_cells, rna.nnz)
    for start in range(0, n_cells, chunk_row_count):
        rows = slice(start, min(start + chunk_row_count, n_cells))
        yield rows, rna[rows]


def read_dense_columns(rna: RnaMatrix, genes: NDArray[np.intp]) -> NDArray[np.float32]:
    """Return the columns `genes` of `rna` as a dense array."""
    values = np.empty((rna.shape[0], len(genes)), np.float32)
    for rows, counts in iterate_chunks(rna):
        values[rows] = counts[:, genes].toarray()
    return values


def sum_by_group(membership: sparse.csr_array, rna: RnaMatrix) -> NDArray[np.float64]:
    """Return the total counts of each group. `membership` is groups x cells."""
    totals, membership_csc = np.zeros((membership.shape[0], rna.shape[1])), membership.tocsc()
    cell_indices = np.flatnonzero(np.diff(membership_csc.indptr))
    chunk_row_count = get_chunk_row_count(rna.shape[0], rna.nnz)
    for chunk in np.split(cell_indices, range(chunk_row_count, len(cell_indices), chunk_row_count)):
        totals += (membership_csc[:, chunk].tocsr() @ rna[chunk]).toarray()
    return totals
