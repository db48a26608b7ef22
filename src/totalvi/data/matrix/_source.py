"""Reading of an input matrix, and validation that it holds raw counts."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from anndata.abc import CSCDataset, CSRDataset
from anndata.experimental.backed import Dataset2D
from numpy.typing import NDArray
from scipy import sparse

from totalvi._utils.hints import select_hint
from totalvi._utils.limits import check_memory
from totalvi._utils.names import format_names, get_indices
from totalvi.data.matrix._disk import get_chunk_row_count

_SAMPLE_ROW_COUNT = 1_000

_MAX_COUNT = 1e9
_CHUNK_SIZE = 2**22
_MAX_IN_MEMORY_VALUES = 2**23


class NotCountsError(ValueError):
    """A matrix holds values other than raw counts."""


@dataclass(frozen=True)
class NamedMatrix:
    """An input matrix with row and column names, not yet copied or validated."""

    values: Any
    cells: pd.Index
    features: pd.Index
    location: str
    """The expression that names the matrix in messages, such as ``mdata['rna'].X``."""
    owner: AnnData | None = None
    """The AnnData whose other layers may hold the counts."""
    layer_argument: str = "layer"
    is_named: bool = True
    """False if the features are named by position."""

    @property
    def is_streamed(self) -> bool:
        """Whether the matrix is on disk, large, and stored so that it can be read by rows."""
        if is_in_memory(self.values) or isinstance(self.values, CSCDataset):
            return False
        return _count_stored_values(self.values) > _MAX_IN_MEMORY_VALUES

    def iterate_windows(
        self, rows: NDArray[np.intp], *, will_densify: bool = False
    ) -> Iterator[tuple[NDArray[np.intp], "NamedMatrix", NDArray[np.intp]]]:
        """Yield indices into `rows`, a window of the matrix, and their row indices in it."""
        is_sparse = sparse.issparse(self.values) or isinstance(self.values, CSCDataset)
        if is_sparse and self.values.format != "csr":
            yield from replace(self, values=self.to_csr()).iterate_windows(
                rows, will_densify=will_densify
            )
            return
        n_rows, order = len(self.cells), rows.argsort(kind="stable")
        value_count = (
            n_rows * len(self.features) if will_densify else _count_stored_values(self.values)
        )
        # The factor is 2 because validation copies the window.
        chunk_row_count = get_chunk_row_count(n_rows, 2 * value_count)
        starts = np.arange(0, n_rows, chunk_row_count)
        for start, indices in zip(
            starts.tolist(), np.split(order, rows[order].searchsorted(starts[1:])), strict=True
        ):
            if len(indices):
                row_slice = slice(start, min(start + chunk_row_count, n_rows))
                # Other layers are searched for counts only in their first rows.
                owner = None if start else self.owner
                window = replace(
                    self,
                    values=_read_rows(self.values, row_slice),
                    cells=self.cells[row_slice],
                    owner=owner,
                )
                yield indices, window, rows[indices] - start

    def read_dense_counts(
        self,
        rows: NDArray[np.intp],
        columns: NDArray[np.intp],
        *,
        ignored: NDArray[np.bool_] | None,
    ) -> NDArray[np.float32]:
        """Return the validated counts of `rows` and `columns`, with NaN where `ignored` is true."""
        values = self.values
        values = (
            values.toarray()
            if sparse.issparse(values)
            else _to_numeric_array(values, self.location)
        )
        counts = (
            values[rows]
            if np.array_equal(columns, np.arange(values.shape[1]))
            else values[np.ix_(rows, columns)]
        )
        if ignored is not None:
            counts = np.where(ignored, np.nan, counts)
        if _find_first_non_count(counts.ravel(), allow_nan=True) is not None:
            # Raises an error that names the invalid value, its cell and its feature.
            self.read_counts(rows, columns, allow_nan=True, ignored=ignored)
        return counts.astype(np.float32, copy=False)

    def read_columns(self, names: Iterable[str]) -> pd.DataFrame:
        """Return the unvalidated values of the features `names`, reading a few rows at a time."""
        names = list(names)
        columns = get_indices(names, self.features, error_prefix=f"{self.location} lacks features")
        values = np.empty((len(self.cells), len(columns)), np.float32)
        for indices, window, rows in self.iterate_windows(np.arange(len(self.cells))):
            block = window.values if is_in_memory(window.values) else window.to_csr()
            block = (
                sparse.csr_array(block)[:, columns].toarray()
                if sparse.issparse(block)
                else _to_numeric_array(block, self.location)[:, columns]
            )
            values[indices] = block[rows]
        return pd.DataFrame(values, self.cells, names, copy=False)

    def to_csr(self) -> sparse.csr_array:
        """Return an unvalidated CSR copy."""
        return _to_csr(self.values, self.location)

    def read_counts(
        self,
        rows: NDArray[np.intp],
        columns: NDArray[np.intp],
        *,
        allow_nan: bool,
        ignored: NDArray[np.bool_] | None = None,
    ) -> sparse.csr_array:
        """Return a validated copy of `rows` and `columns`, as sorted float32 CSR.

        Entries where `ignored` is true are set to zero before validation.
        """
        matrix = self.to_csr()
        if not np.array_equal(columns, np.arange(matrix.shape[1])):
            matrix = matrix[:, columns]
        if not np.array_equal(rows, np.arange(matrix.shape[0])):
            matrix = matrix[rows]
        matrix.sum_duplicates()
        if ignored is not None:
            matrix.data[ignored[matrix.tocoo().coords]] = 0
        invalid_index = _find_first_non_count(matrix.data, allow_nan=allow_nan)
        if invalid_index is not None:
            cell = self.cells[rows[np.searchsorted(matrix.indptr, invalid_index, side="right") - 1]]
            feature = self.features[columns[matrix.indices[invalid_index]]]
            value = matrix.data[invalid_index]
            raise NotCountsError(
                f"{self.location} must hold raw counts, but has {_describe_invalid_value(value)} "
                f"for cell {cell!r}, feature {feature!r}. "
                f"{self._get_hint(value, allow_nan=allow_nan)}"
            )
        matrix.eliminate_zeros()
        return matrix.astype(np.float32, copy=False)

    def starts_with_counts(self) -> bool:
        """Return whether the first rows have only counts and NaN."""
        head = _to_csr(_read_rows(self.values, slice(_SAMPLE_ROW_COUNT)), self.location)
        return _find_first_non_count(head.data, allow_nan=True) is None

    def _get_hint(self, value: float, *, allow_nan: bool) -> str:
        for candidate, hint in self._iterate_alternative_matrices():
            if candidate is not None and candidate is not self.values:
                head = _to_csr(_read_rows(candidate, slice(len(self.cells))), hint)
                if _find_first_non_count(head.data, allow_nan=allow_nan) is None:
                    return hint
        if np.isnan(value):
            return "Remove that cell or gene, or fill in its count."
        return (
            "Load the counts from before normalization or scaling; round them if they are "
            "fractional estimates of counts."
        )

    def _iterate_alternative_matrices(self) -> Iterator[tuple[Any, str]]:
        if self.owner is None:
            return
        argument = self.layer_argument
        for name in self.owner.layers:
            if name is not None:
                flag = "--protein-layer" if argument == "protein_layer" else "--rna-layer"
                hint = select_hint(
                    python=f"set up with `{argument}={name!r}`", command_line=f"pass {flag} {name}"
                )
                yield self.owner.layers[name], f"Layer {name!r} holds counts: {hint}."
        yield self.owner.X, f"`.X` holds counts: set up with `{argument}=None`."
        if self.owner.raw is not None:
            yield self.owner.raw.X, "`.raw` holds counts: use `.raw.to_adata()`."


def is_in_memory(values: Any) -> bool:
    """Return whether `values` is an in-memory matrix or `None`."""
    return sparse.issparse(values) or isinstance(values, np.ndarray | pd.DataFrame | None)


def load_table(table: Any) -> Any:
    """Return `table` in memory, loading it if it is a lazy table from anndata's `read_lazy`."""
    return table.to_memory() if isinstance(table, Dataset2D) else table


def _count_stored_values(values: Any) -> int:
    if isinstance(values, CSRDataset | CSCDataset):
        return int(values.group["data"].shape[0])
    return int(values.nnz if sparse.issparse(values) else np.prod(values.shape, dtype=np.int64))


def _read_rows(values: Any, row_slice: slice) -> Any:
    """Load the rows `row_slice` of `values` into memory."""
    rows = getattr(values, "iloc", values)[row_slice]
    return rows.compute() if hasattr(type(rows), "compute") else rows  # A Dask array.


def _to_numeric_array(values: Any, location: str) -> NDArray[Any]:
    """Return `values` as a dense array, in a float dtype that preserves fractional parts."""
    if isinstance(values, pd.DataFrame):
        non_numeric_columns = [
            name
            for name, dtype in values.dtypes.items()
            if not pd.api.types.is_numeric_dtype(dtype)
        ]
        if non_numeric_columns:
            raise ValueError(
                f"{location} has non-numeric columns: {format_names(non_numeric_columns)}. Remove "
                "them."
            )
        return values.to_numpy(dtype=np.float64, na_value=np.nan)
    return np.asarray(values, np.float64 if values.dtype == np.float64 else np.float32)


def _to_csr(values: Any, location: str) -> sparse.csr_array:
    """Copy `values` to CSR, in a float dtype that preserves fractional parts."""
    if isinstance(values, CSRDataset | CSCDataset):
        hint = "Only training and model queries stream from disk, and need CSR or dense storage."
        check_memory(4 * _count_stored_values(values), location=f"Reading {location}", hint=hint)
        values = values.to_memory()
    if sparse.issparse(values):
        dtype = np.float64 if values.dtype == np.float64 else np.float32
        return sparse.csr_array(values).astype(dtype, copy=True)
    chunk_row_count = get_chunk_row_count(1, values.shape[1])
    chunks = (
        _read_rows(values, slice(start, start + chunk_row_count))
        for start in range(0, values.shape[0], chunk_row_count)
    )
    return sparse.csr_array(
        sparse.vstack(
            [
                _to_csr(chunk, location)
                if sparse.issparse(chunk)
                else sparse.csr_array(_to_numeric_array(chunk, location))
                for chunk in chunks
            ]
        )
    )


def _find_first_non_count(values: NDArray[Any], *, allow_nan: bool) -> int | None:
    for start in range(0, len(values), _CHUNK_SIZE):
        chunk = values[start : start + _CHUNK_SIZE]
        is_valid = (chunk == np.rint(chunk)) & (chunk >= 0) & (chunk <= _MAX_COUNT)
        if allow_nan:
            is_valid |= np.isnan(chunk)
        if not is_valid.all():
            return start + int(is_valid.argmin())
    return None


def _describe_invalid_value(value: float) -> str:
    if np.isnan(value):
        return "NaN"
    if np.isinf(value):
        return "an infinite value"
    if value < 0:
        return f"a negative value ({value:g})"
    if value > _MAX_COUNT:
        return f"a value above {_MAX_COUNT:,.0f} ({value:g})"
    return f"a normalized or other non-integer value ({value})"
