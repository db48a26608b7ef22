"""Cells stored on an accelerator, from which dense minibatches are gathered."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from totalvi.data import CellArrays
from totalvi.module import DenseCounts, Minibatch

BYTES_PER_NONZERO = 8


def copy_to_device(array: NDArray[np.generic], device: torch.device) -> Tensor:
    """Copy `array` to `device`, without waiting for the kernels that are queued there."""
    return torch.from_numpy(array).to(device, non_blocking=device.type == "cuda")


class DeviceCells:
    """A block of cells on `device`, with the RNA in CSR format."""

    def __init__(self, block: CellArrays, device: torch.device) -> None:
        rna = block.rna[:]
        self.gene_count = rna.shape[1]
        self.offsets = torch.arange(int(np.diff(rna.indptr).max(initial=0)), device=device)
        self.indptr = copy_to_device(rna.indptr.astype(np.int64), device)
        self.indices = copy_to_device(rna.indices.astype(np.int32, copy=False), device)
        self.data = copy_to_device(rna.data, device)
        self.dense_arrays = [copy_to_device(array, device) for array in block[1:]]

    def gather(self, row_indices: Tensor) -> Minibatch:
        """Return the cells at `row_indices`. No shape depends on their counts."""
        entry_indices = self.indptr[row_indices, None] + self.offsets
        is_padding = entry_indices >= self.indptr[row_indices + 1, None]
        entry_indices.masked_fill_(is_padding, 0)
        # Rows are padded to the longest one; the padding is written to an extra column.
        columns = self.indices[entry_indices].long().masked_fill_(is_padding, self.gene_count)
        counts = self.data.new_zeros(len(row_indices), self.gene_count + 1)
        counts.scatter_(1, columns, self.data[entry_indices])
        protein, measured, *covariates = (array[row_indices] for array in self.dense_arrays)
        rna = DenseCounts(counts[:, :-1])
        return Minibatch(rna, protein, measured.to(protein.dtype), *covariates)
