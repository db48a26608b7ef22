import numpy as np
import torch
from helpers import make_minibatch
from hypothesis import given
from hypothesis import strategies as st

seeds = st.integers(0, 2**32 - 1)


@given(seeds, st.booleans())
def test_multiply_centered_and_its_gradient_match_numpy(seed, is_dense):
    rng = np.random.default_rng(seed)
    counts = rng.poisson(rng.choice([0, 0.3, 5]), (6, 9))
    center, weight, upstream_gradient = (
        torch.tensor(rng.normal(size=shape)) for shape in [9, (9, 4), (6, 4)]
    )
    dense = torch.tensor(np.log1p(1_000 * counts / counts.sum(1, keepdims=True).clip(1))) - center
    actual = make_minibatch(counts, dtype=np.float64, dense=is_dense).rna.multiply_centered(
        center, weight.requires_grad_()
    )
    torch.testing.assert_close(actual, dense @ weight)
    torch.testing.assert_close(
        torch.autograd.grad(actual, weight, upstream_gradient)[0], dense.T @ upstream_gradient
    )
