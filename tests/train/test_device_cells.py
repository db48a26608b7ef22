import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from totalvi.data import CellArrays
from totalvi.train._device_cells import DeviceCells


@given(st.integers(0, 2**32 - 1), st.sampled_from([0, 0.2, 5]))
def test_gather_returns_the_requested_rows(seed, mean_count):
    rng = np.random.default_rng(seed)
    rna = rng.poisson(mean_count, (9, 7)).astype(np.float32)
    protein = rng.poisson(3, (9, 2)).astype(np.float32)
    codes = rng.integers(3, size=(9, 2))
    arrays = [protein, protein > 1, codes[:, 0], codes[:, 1:], rng.normal(size=(9, 2)), codes[:, 1]]
    rows = rng.integers(9, size=5)
    cells = DeviceCells(CellArrays(sparse.csr_array(rna), *arrays), torch.device("cpu"))
    counts, *actual, _ = cells.gather(torch.from_numpy(rows))
    np.testing.assert_array_equal(counts.values, rna[rows])
    for tensor, array in zip(actual, arrays, strict=True):
        np.testing.assert_array_equal(tensor, array[rows])
