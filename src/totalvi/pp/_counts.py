"""Access to the counts of an AnnData or MuData before setup, and removal of cells from it."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData
from mudata import MuData
from numpy.typing import NDArray
from scipy import sparse, stats

from totalvi._utils.warning_filters import MUDATA_WARNING_PATTERN, suppress_warnings
from totalvi.data import Container, SetupConfig, keys
from totalvi.data.dataset import read_groups
from totalvi.data.matrix import DiskRows, NamedMatrix, read_genes
from totalvi.data.setup import (
    discover_setup,
    get_protein_matrix,
    get_rna_matrix,
    is_on_disk,
    is_protein_only,
)

_OUTLIER_DEVIATION_COUNT = 4


class Counts(NamedTuple):
    """The location of the counts in an AnnData or MuData."""

    setup: SetupConfig
    owner: AnnData
    """The input's RNA modality, or else its proteins, to which results are written."""
    rna: NamedMatrix

    def read_rna(self, rows: NDArray[np.intp]) -> AnnData:
        """Return a validated copy of the RNA counts in `rows`, as input for scanpy."""
        counts = read_genes(self.rna, rows, np.arange(len(self.rna.features)))
        names = (pd.DataFrame(index=axis) for axis in (self.rna.cells[rows], self.rna.features))
        values = counts[:] if isinstance(counts, DiskRows) else counts
        return AnnData(sparse.csr_matrix(values), *names)


def check_writable(data: Any, *, removes_cells: bool = False) -> None:
    """Raise if `data` is a view, which a write would copy, or is backed and `removes_cells`."""
    if removes_cells and is_on_disk(data):
        raise ValueError("Cells cannot be removed from a backed object. Use `inplace=False`.")
    if isinstance(data, AnnData | MuData) and data.is_view:
        raise ValueError("A view cannot be modified. Pass a copy, or use `inplace=False`.")


def find_counts(data: Container, rna_layer: str | None, protein_layer: str | None = None) -> Counts:
    """Find the counts, without reading them."""
    discovered_setup = discover_setup(
        data, [SetupConfig(keys.PROTEIN, keys.RNA, protein_names_key="protein_names")]
    )
    setup = SetupConfig(
        discovered_setup.protein_key,
        discovered_setup.rna_modality,
        rna_layer,
        protein_layer,
        discovered_setup.protein_names_key,
    )
    matrix = get_rna_matrix(data, setup)
    if isinstance(data, MuData) and is_protein_only(data):
        protein = get_protein_matrix(data, setup)
        no_genes = replace(matrix, values=np.empty((len(protein.cells), 0)), cells=protein.cells)
        return Counts(setup, protein.owner, no_genes)
    if 0 in matrix.values.shape:
        raise ValueError(f"{matrix.location} is empty. Check the preceding filters.")
    return Counts(setup, matrix.owner, matrix)


def get_batch_codes(data: Container, batch_key: str | None, cells: pd.Index) -> pd.Series:
    """Return each cell's integer batch code. Cells without a label form one batch."""
    return pd.Series(0 if batch_key is None else read_groups(data, batch_key, cells).codes, cells)


def compute_outlier_margin(values: pd.Series) -> float:
    """Return `_OUTLIER_DEVIATION_COUNT` standard deviations of `values`, estimated by the MAD."""
    return _OUTLIER_DEVIATION_COUNT * stats.median_abs_deviation(
        values, scale="normal", nan_policy="omit"
    )


def remove_cells(data: Container, cells: pd.Index) -> None:
    """Remove `cells` from `data` and all its modalities, in place."""
    modalities = list(data.mod.values()) if isinstance(data, MuData) else [data]
    for modality in modalities:
        if (is_removed := modality.obs_names.isin(cells)).any():
            modality._inplace_subset_obs(~is_removed)  # As scanpy does; anndata has no public API.
    if isinstance(data, MuData):
        with suppress_warnings(MUDATA_WARNING_PATTERN):
            data.update()
