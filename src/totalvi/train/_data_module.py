"""Conversion of `CellArrays` to tensors, and the Lightning data module."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from numpy.typing import NDArray
from scipy import sparse

from totalvi.data import CellArrays, CellData
from totalvi.module import GeneOrder, Minibatch, SparseCounts
from totalvi.train._device_cells import BYTES_PER_NONZERO, DeviceCells, copy_to_device
from totalvi.train._split import DataSplit

_VALIDATION_BATCH_SIZE = 512
_EPOCHS_PER_SHUFFLE = 8
_MAX_CACHED_VALUES = 8_000_000
_CPU = torch.device("cpu")


def to_sparse_counts(rna: sparse.csr_array, *, for_training: bool = False) -> SparseCounts:
    """Return the non-zeros of a CSR matrix as tensors."""
    by_gene = None
    if for_training:
        csr_indices = np.arange(rna.nnz, dtype=rna.indices.dtype)
        transposed = sparse.csr_array((csr_indices, rna.indices, rna.indptr), rna.shape).tocsc()
        by_gene = GeneOrder(
            *map(torch.from_numpy, (transposed.data, transposed.indices, transposed.indptr))
        )
    return SparseCounts(
        n_genes=rna.shape[1],
        value=torch.from_numpy(rna.data),
        cell=torch.from_numpy(np.repeat(np.arange(rna.shape[0]), np.diff(rna.indptr))),
        gene=torch.from_numpy(rna.indices.astype(np.int64)),
        indptr=torch.from_numpy(rna.indptr.astype(np.int64)),
        indices_above_one=torch.from_numpy(np.flatnonzero(rna.data > 1)),
        by_gene=by_gene,
    )


def to_minibatch(
    block: CellArrays, device: torch.device = _CPU, *, for_training: bool = False
) -> Minibatch:
    """Return the cells in `block` as tensors on `device`."""
    if device.type != "cpu":
        return DeviceCells(block, device).gather(
            torch.arange(len(block.batch_index), device=device)
        )
    return Minibatch(
        rna=to_sparse_counts(block.rna, for_training=for_training),
        protein=torch.from_numpy(block.protein),
        measured=torch.from_numpy(block.measured.astype(block.protein.dtype)),
        batch_index=torch.from_numpy(block.batch_index),
        categorical_codes=torch.from_numpy(block.categorical_codes),
        continuous=torch.from_numpy(block.continuous),
        label_index=torch.from_numpy(block.label_index),
    )


@dataclass
class _MinibatchLoader:
    """The minimal data loader interface that Lightning requires."""

    create_iterator: Callable[[], Iterator[Minibatch]]
    length: int

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[Minibatch]:
        return self.create_iterator()


class CellDataModule(LightningDataModule):
    """Minibatches of equal size, sliced from the arrays in an order set by the seed and the epoch.

    On the CPU, preparing a minibatch takes a sixth of a step. So small data is partitioned only
    every few epochs; in between, the minibatches are cached and only their order changes. A CUDA
    device stores the cells if they fit in half of its free memory, and gathers the minibatches.
    Several processes divide each minibatch, so the steps are those of a single process.
    """

    def __init__(
        self, cells: CellData, split: DataSplit, *, steps_per_epoch: int, seed: int
    ) -> None:
        super().__init__()
        self.cells, self.split = cells, split
        self.steps_per_epoch, self.seed = steps_per_epoch, seed
        self._device = _CPU
        self._epochs_per_shuffle = 1
        self._batch_cache: dict[int, Minibatch] = {}
        self._device_cells: DeviceCells | None = None

    def setup(self, stage: str) -> None:
        """Choose between caching minibatches, storing the cells on the device, and neither."""
        assert self.trainer is not None
        self._device, arrays = self.trainer.strategy.root_device, self.cells.arrays
        if self._device.type == "cpu":
            if arrays.rna.nnz + arrays.protein.size // 4 <= _MAX_CACHED_VALUES:
                self._epochs_per_shuffle = _EPOCHS_PER_SHUFFLE
        elif self._device.type == "cuda":
            byte_count = BYTES_PER_NONZERO * (arrays.rna.nnz + arrays.protein.size)
            # The copy goes through host memory, which disk-backed counts could exhaust.
            is_in_memory = sparse.issparse(arrays.rna)
            if is_in_memory and 2 * byte_count <= torch.cuda.mem_get_info(self._device)[0]:
                all_cells = self.cells.read_rows(np.arange(len(self.cells)))
                self._device_cells = DeviceCells(all_cells, self._device)

    def _load_minibatch(self, rows: NDArray[np.intp], *, for_training: bool = False) -> Minibatch:
        if self._device_cells is not None:
            return self._device_cells.gather(copy_to_device(rows, self._device))
        return to_minibatch(self.cells.read_rows(rows), self._device, for_training=for_training)

    def _iterate_epoch(self) -> Iterator[Minibatch]:
        assert self.trainer is not None
        epoch, rank = self.trainer.current_epoch, self.trainer.global_rank
        shuffle_index, epochs_since_shuffle = divmod(epoch, self._epochs_per_shuffle)
        if not epochs_since_shuffle:
            self._batch_cache.clear()
        rows = np.random.default_rng([self.seed, shuffle_index, 1]).permutation(self.split.train)
        chunks = np.array_split(rows, self.steps_per_epoch)
        for index in np.random.default_rng([self.seed, epoch, 2]).permutation(len(chunks)).tolist():
            if (minibatch := self._batch_cache.get(index)) is None:
                local_rows = chunks[index][rank :: self.trainer.world_size]
                minibatch = self._load_minibatch(local_rows, for_training=True)
                if self._epochs_per_shuffle > 1:
                    self._batch_cache[index] = minibatch
            yield minibatch

    def train_dataloader(self) -> _MinibatchLoader:
        """Return the loader of the training cells."""
        return _MinibatchLoader(self._iterate_epoch, self.steps_per_epoch)

    def val_dataloader(self) -> _MinibatchLoader:
        """Return the loader of the validation cells."""
        rows = self.split.validation
        chunks = np.array_split(rows, len(rows) // _VALIDATION_BATCH_SIZE + 1)
        return _MinibatchLoader(lambda: map(self._load_minibatch, chunks), len(chunks))

    def transfer_batch_to_device(self, batch: Minibatch, *_: object) -> Minibatch:
        """Return `batch`, which was created on the device."""
        return batch

    def teardown(self, stage: str) -> None:
        """Release the cached minibatches and the device's copy of the cells."""
        self._batch_cache, self._device_cells = {}, None
