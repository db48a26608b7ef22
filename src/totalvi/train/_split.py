"""The split of cells into training, validation and test sets."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from totalvi.data import CellData, Container
from totalvi.data.dataset import select_cells


class DataSplit(NamedTuple):
    """Row indices of a :class:`~totalvi.data.CellData`."""

    train: NDArray[np.intp]
    validation: NDArray[np.intp]
    test: NDArray[np.intp]


def create_random_split(
    cells: CellData, *, train_size: float, validation_size: float | None, shuffle: bool, seed: int
) -> DataSplit:
    """Split by fractions. If `validation_size` is `None`, validation gets all remaining cells."""
    if not 0 < train_size <= 1:
        raise ValueError(f"`train_size` must be a fraction in (0, 1], got {train_size}.")
    if validation_size is not None and not 0 <= validation_size <= 1 - train_size + 1e-9:
        raise ValueError(
            f"`validation_size` must be in [0, 1 - `train_size`] = [0, {1 - train_size:g}], "
            f"got {validation_size}."
        )
    rows = cells.select()
    if shuffle:
        rows = np.random.default_rng(seed).permutation(cells.sorted_rows)
    n_train = math.ceil(train_size * len(rows) - 1e-6)
    n_validation = len(rows) if validation_size is None else int(validation_size * len(rows) + 1e-6)
    return DataSplit(*np.split(rows, [n_train, n_train + n_validation]))


def create_explicit_split(
    container: Container, cells: CellData, indices: Sequence[Any]
) -> DataSplit:
    """Split by `indices`: training cells, then optionally validation and test cells."""
    if not 1 <= len(indices) <= 3:
        raise ValueError(
            "`external_indexing` must be a list of 1 to 3 index arrays (training, validation, "
            f"test), got {len(indices)}."
        )
    train, *held_out = [*indices, None, None][:3]
    empty_rows = np.empty(0, np.intp)
    select_rows = partial(select_cells, container, cells, argument="external_indexing")
    split = DataSplit(
        select_rows(train),
        *(
            empty_rows if subset is None or len(subset) == 0 else select_rows(subset)
            for subset in held_out
        ),
    )
    if (row_counts := np.bincount(np.concatenate(split))).max() > 1:
        raise ValueError(
            f"`external_indexing` has duplicate entries for {(row_counts > 1).sum()} cell(s). "
            "List each cell once, in one set."
        )
    return split
