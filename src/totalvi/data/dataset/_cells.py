"""Validated cell data, aligned by name and read in chunks of rows."""

import hashlib
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse

from totalvi._utils.names import format_names, format_suggestion
from totalvi.data.dataset._schema import Schema, convert_indices_to_mask, select_covering_batches
from totalvi.data.matrix import DiskRows, RnaMatrix, get_total_counts


def compute_counts_digest(names: pd.Index, rna: RnaMatrix, protein: NDArray[np.float32]) -> str:
    """Return a hash of the cells' names and total counts that is independent of row order."""
    totals = pd.DataFrame(
        {"rna": get_total_counts(rna), "protein": protein.sum(1, np.float64)}, index=names
    )
    hashes = np.sort(pd.util.hash_pandas_object(totals.astype(np.int64)).to_numpy())
    return hashlib.sha256(hashes.astype("<u8").tobytes()).hexdigest()


class CellArrays(NamedTuple):
    """The arrays of a set of cells, with columns in the order of a :class:`Schema`."""

    rna: RnaMatrix
    """On disk only in :attr:`CellData.arrays`, never in the result of `read_rows`."""
    protein: NDArray[np.float32]
    """Zero where not measured."""
    measured: NDArray[np.bool_]
    batch_index: NDArray[np.int64]
    """An index past the schema's batches denotes an unknown batch."""
    categorical_codes: NDArray[np.int64]
    """Cells x categorical covariates. A code past the schema's levels is unknown."""
    continuous: NDArray[np.float32]
    """Standardized."""
    label_index: NDArray[np.int64]
    """An index into `Schema.labels`, or -1 for an unlabeled cell."""

    @property
    def level_codes(self) -> NDArray[np.int64]:
        """The batch index and the categorical codes, as columns in the order of `Schema.levels`."""
        return np.column_stack([self.batch_index, self.categorical_codes])

    def replace_level_codes(self, level_codes: NDArray[np.int64]) -> "CellArrays":
        """Return the arrays with :attr:`level_codes` replaced."""
        return self._replace(batch_index=level_codes[:, 0], categorical_codes=level_codes[:, 1:])

    @classmethod
    def create_empty(cls, schema: Schema) -> "CellArrays":
        """Return one cell with no counts, in the first batch."""
        protein = np.zeros((1, len(schema.proteins)), np.float32)
        return cls(
            rna=sparse.csr_array((1, len(schema.genes)), dtype=np.float32),
            protein=protein,
            measured=protein.astype(bool),
            batch_index=np.zeros(1, np.int64),
            categorical_codes=np.zeros((1, len(schema.levels) - 1), np.int64),
            continuous=np.zeros((1, len(schema.continuous_scaling)), np.float32),
            label_index=np.full(1, -1),
        )


@dataclass(frozen=True)
class CellData:
    """A private copy of the cells that have RNA."""

    schema: Schema
    names: pd.Index
    arrays: CellArrays
    container_names: pd.Index
    """The cell names of the input object, which positions in `indices` refer to."""
    unknown_levels: list[tuple[str, list[str]]]
    """For each column of labels, its key and the values that the schema lacks."""
    in_rna_order: bool
    """Whether the cells are also in the order of the RNA modality."""
    rna_modality: str | None = None
    """The modality that the RNA was read from, or `None` for an AnnData."""
    count_overrides: tuple[NDArray[np.intp], CellArrays] | None = None
    """Sorted row indices, and the counts that replace their stored entries in :meth:`read_rows`."""

    def __len__(self) -> int:
        return len(self.names)

    def read_rows(self, rows: NDArray[np.intp]) -> CellArrays:
        """Return a copy of `rows`, with `count_overrides` applied."""
        rna, protein, *other_arrays = self.arrays
        counts, proteins = rna[rows], protein[rows]
        if self.count_overrides is not None:
            override_rows, overrides = self.count_overrides
            for index in np.flatnonzero(np.isin(rows, override_rows)):
                override_index = override_rows.searchsorted(rows[index : index + 1])
                counts.data[slice(*counts.indptr[index : index + 2])] = overrides.rna[
                    override_index
                ].data
                proteins[index] = overrides.protein[override_index]
        return CellArrays._make([counts, proteins, *(array[rows] for array in other_arrays)])

    @property
    def depth(self) -> NDArray[np.float32]:
        """Each cell's total RNA count, with `count_overrides` applied."""
        depth = get_total_counts(self.arrays.rna).copy()
        if self.count_overrides is not None:
            depth[self.count_overrides[0]] = get_total_counts(self.count_overrides[1].rna)
        return depth

    @cached_property
    def has_rna(self) -> NDArray[np.bool_]:
        """Whether each cell has any RNA count. The RNA of the others counts as unmeasured."""
        return get_total_counts(self.arrays.rna) > 0

    def subset(self, rows: NDArray[np.intp]) -> "CellData":
        """Return the cells at `rows`. Positions in `indices` still refer to `container_names`."""
        rna, *dense_arrays = self.arrays
        rna = rna.select_lazily(rows) if isinstance(rna, DiskRows) else rna[rows]
        arrays = CellArrays._make([rna, *(array[rows] for array in dense_arrays)])
        return replace(self, names=self.names[rows], arrays=arrays, count_overrides=None)

    @cached_property
    def sorted_rows(self) -> NDArray[np.intp]:
        """Row indices sorted by cell name, so that results do not depend on storage order."""
        return np.argsort(self.names.to_numpy(dtype=str))

    @cached_property
    def digest(self) -> str:
        """An order-dependent hash of `container_names`."""
        return hashlib.sha256("\n".join(self.container_names).encode()).hexdigest()

    @cached_property
    def counts_digest(self) -> str:
        """A hash by which a model identifies these cells if no `obs` column does."""
        return compute_counts_digest(self.names, self.arrays.rna, self.arrays.protein)

    def select(self, indices: Any = None, argument: str = "indices") -> NDArray[np.intp]:
        """Convert positions, a mask or cell names to rows that the model can process."""
        rows = np.arange(len(self)) if indices is None else self._resolve_rows(indices, argument)
        columns = [self.arrays.batch_index, *self.arrays.categorical_codes.T]
        for column, (key, unknown_labels) in enumerate(self.unknown_levels):
            fitted_levels = self.schema.levels[column]
            max_code = columns[column][rows].max()
            if max_code >= len(fitted_levels):
                label = unknown_labels[max_code - len(fitted_levels)]
                raise ValueError(
                    f"Unknown batch or category in obs[{key!r}]: the model was not fitted on "
                    f"{label!r}. {format_suggestion(label, fitted_levels)} Exclude those cells "
                    f"with `{argument}`, or map them with `totalvi.tl.map_query`."
                )
        if not any(self.schema.required_proteins):
            return rows
        is_required = convert_indices_to_mask(
            self.schema.required_proteins, len(self.schema.proteins)
        )
        is_missing = ~self.arrays.measured[rows] & is_required[self.arrays.batch_index[rows]]
        if is_missing.any():
            protein = self.schema.proteins[int(is_missing.any(0).argmax())]
            raise ValueError(
                f"Cells {format_names(self.names[rows[is_missing.any(1)]])} lack protein counts, "
                f"such as {protein!r}, that every fitted cell had, so their latent representation "
                "would be wrong. Exclude them, or fit a model with the default `recipe` of this "
                "version."
            )
        return rows

    def select_main_batches(self, rows: NDArray[np.intp]) -> list[str]:
        """Return the most frequent batch of `rows`, and any others needed to cover all features."""
        batch_sizes = np.bincount(self.arrays.batch_index[rows], minlength=len(self.schema.batches))
        return [
            self.schema.batches[batch_index]
            for batch_index in select_covering_batches(batch_sizes, self.schema.available, 1)
        ]

    def get_container_indices(self, rows: NDArray[np.intp]) -> NDArray[np.intp]:
        """Return the indices of `rows` in `container_names`: the inverse of :meth:`select`."""
        return self.container_names.get_indexer(self.names[rows])

    def _resolve_rows(self, indices: Any, argument: str) -> NDArray[np.intp]:
        n_cells = len(self.container_names)
        selection = np.arange(n_cells)[indices] if isinstance(indices, slice) else np.ravel(indices)
        if selection.dtype == bool:
            if len(selection) != n_cells:
                raise ValueError(
                    f"`{argument}` is a mask of {len(selection):,} values for {n_cells:,} cells."
                )
            if isinstance(indices, pd.Series) and self.container_names.isin(indices.index).all():
                selection = indices.reindex(self.container_names).to_numpy(bool)
            selection = np.flatnonzero(selection)
        if len(selection) == 0:
            raise ValueError(f"`{argument}` selects no cells.")
        if selection.dtype.kind in "iu":
            if selection.min() < -n_cells or selection.max() >= n_cells:
                raise ValueError(
                    f"`{argument}` ranges from {selection.min()} to {selection.max()}, "
                    f"but there are {n_cells:,} cells."
                )
            selection = self.container_names[selection]
        elif selection.dtype.kind not in "OUT":
            raise ValueError(
                f"`{argument}` must be integer positions, a mask or cell names, got dtype "
                f"{selection.dtype}."
            )
        rows = self.names.get_indexer(pd.Index(selection))
        if (rows < 0).any():
            raise ValueError(
                f"`{argument}` has cells that are unknown or have no RNA: "
                f"{format_names(selection[rows < 0])}."
            )
        return rows
