"""Masking of proteins in the encoder input, which trains it to embed cells that lack them."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from totalvi.data import CellData
from totalvi.module import Minibatch

_RNA_ONLY_FRACTION = 0.05
_MAX_MASKED_FRACTION = 0.3
_PROTEIN_ONLY_FRACTION = 0.3
_MAX_MASK_COUNT, _CANDIDATE_COUNT = 1_024, 4


@dataclass(frozen=True)
class ProteinMasking:
    """Mask all proteins of some cells, and apply the masks of incomplete cells to other cells.

    The masked counts remain in the likelihood, so z must predict them from the encoder input.
    """

    masked_fraction: float
    masks: Tensor
    """The `measured` rows of a sample of the incomplete cells."""
    batches: Tensor
    """The batch index of each row of `masks`."""
    masks_rna: bool
    """Whether RNA is masked too, which is only if some cells lack it."""

    @classmethod
    def from_cells(cls, cells: CellData, rows: NDArray[np.intp]) -> "ProteinMasking":
        """Sample masks from the incomplete cells in `rows`; their fraction sets the mask rate."""
        measured, is_selected = cells.arrays.measured, np.zeros((len(cells), 1), bool)
        is_selected[rows] = True
        incomplete_rows = rows[measured.sum(1)[rows] < measured.any(0, where=is_selected).sum()]
        sampled_rows = np.random.default_rng(0).permutation(incomplete_rows)[:_MAX_MASK_COUNT]
        return cls(
            min(_MAX_MASKED_FRACTION, math.sqrt(len(incomplete_rows) / len(rows))),
            torch.from_numpy(cells.arrays.measured[sampled_rows]),
            torch.from_numpy(cells.arrays.batch_index[sampled_rows]),
            bool(cells.has_rna.any() and cells.schema.has_missing_rna),
        )

    def to(self, device: torch.device) -> "ProteinMasking":
        """Return a copy on `device`."""
        return replace(self, masks=self.masks.to(device), batches=self.batches.to(device))

    def __call__(self, cells: Minibatch) -> Minibatch:
        """Return the encoder input: `cells` with randomly masked proteins or RNA."""
        masked = self._mask_proteins(cells)
        has_rna = cells.has_rna
        measured = masked.measured.where(has_rna[:, None], cells.measured)
        if not self.masks_rna:
            return masked._replace(measured=measured)
        is_masked = torch.rand(has_rna.shape, device=has_rna.device) < _PROTEIN_ONLY_FRACTION
        is_masked &= measured.amax(1) > 0
        batch_index = masked.batch_index.where(has_rna, cells.batch_index)
        return cells._replace(measured=measured, batch_index=batch_index, is_rna_visible=~is_masked)

    def _mask_proteins(self, cells: Minibatch) -> Minibatch:
        device = cells.measured.device
        uniform_sample = torch.rand(len(cells.measured), 1, device=device)
        measured = cells.measured * (uniform_sample >= _RNA_ONLY_FRACTION)
        if not self.masked_fraction:
            return cells._replace(measured=measured)
        # A mask equal to the cell's panel has no effect, so select the first of several candidates
        # that masks a measured protein.
        candidate_indices = torch.randint(
            len(self.masks), (_CANDIDATE_COUNT, len(uniform_sample)), device=device
        )
        is_effective = ((cells.measured > 0) & ~self.masks[candidate_indices]).any(2)
        mask_indices = candidate_indices.gather(0, is_effective.byte().argmax(0, keepdim=True))[0]
        is_masked = uniform_sample > 1 - self.masked_fraction
        measured *= self.masks[mask_indices] | ~is_masked
        # A fully masked cell also takes the mask's batch. Otherwise the encoder could identify it
        # by its batch, and would not generalize to the cells that have no protein measurements.
        is_fully_masked = is_masked[:, 0] & (measured.amax(1) < cells.measured.amax(1))
        batch_index = self.batches[mask_indices].where(is_fully_masked, cells.batch_index)
        return cells._replace(measured=measured, batch_index=batch_index)
