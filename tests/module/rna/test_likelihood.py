import numpy as np
import pytest
import torch
from helpers import make_minibatch
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

from totalvi.module.rna._likelihood import compute_rna_log_prob

seeds = st.integers(0, 2**32 - 1)


def compute_nb_log_pmf(counts, mean, dispersion):
    return stats.nbinom.logpmf(counts, dispersion, dispersion / (dispersion + mean))


def create_rna_inputs(seed, n_cells, n_genes, *, per_cell, count_scale=1.0):
    rng = np.random.default_rng(seed)
    counts = rng.poisson(count_scale * rng.lognormal(0, 1.5, (n_cells, n_genes)))
    shapes = [
        (n_cells, 3),
        (n_genes, 4),
        (n_genes,),
        (n_cells,),
        (n_cells if per_cell else 1, n_genes),
    ]
    hidden, weight, bias, log_library, log_theta = (rng.normal(size=shape) for shape in shapes)
    return counts, [hidden, weight, bias, log_library + 3, 2 * log_theta]


def create_design(hidden):
    return np.linspace(-1, 1, len(hidden))[:, None]


def evaluate_rna_log_prob(counts, inputs, dtype=np.float64, dense=False, **options):
    hidden, weight, bias, log_library, log_theta = inputs
    return compute_rna_log_prob(
        make_minibatch(counts, dtype=dtype, dense=dense).rna,
        hidden,
        design=hidden.new_tensor(create_design(hidden)),
        weight=weight,
        bias=bias,
        log_library=log_library,
        log_theta=log_theta,
        **options,
    )


@given(
    seeds, st.integers(1, 6), st.integers(1, 30), st.booleans(), st.sampled_from([0, 0.1, 1, 50])
)
def test_rna_log_prob_matches_scipy_negative_binomial(
    seed, n_cells, n_genes, per_cell, count_scale
):
    counts, inputs = create_rna_inputs(
        seed, n_cells, n_genes, per_cell=per_cell, count_scale=count_scale
    )
    hidden, weight, bias, log_library, log_theta = inputs
    logits = np.hstack([hidden, create_design(hidden)]) @ weight.T + bias
    mean = np.exp(log_library)[:, None] * special.softmax(logits, axis=1)
    expected = compute_nb_log_pmf(counts, mean, np.exp(log_theta)).sum(1)
    for dense in (False, True):
        tensors = [torch.tensor(array).float() for array in inputs]
        actual = evaluate_rna_log_prob(counts, tensors, np.float32, dense)
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=2e-3)


@given(seeds, st.booleans(), st.sampled_from([0, 0.1, 1, 50]))
def test_dense_and_sparse_rna_kernels_have_equal_gradients(seed, per_cell, count_scale):
    counts, inputs = create_rna_inputs(seed, 5, 12, per_cell=per_cell, count_scale=count_scale)
    leaves = [torch.tensor(array, requires_grad=True) for array in inputs]
    sparse, dense = (
        torch.autograd.grad(evaluate_rna_log_prob(counts, leaves, dense=dense).sum(), leaves)
        for dense in (False, True)
    )
    torch.testing.assert_close(dense, sparse, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("per_cell", [False, True])
def test_rna_gradients_match_finite_differences(per_cell):
    counts, inputs = create_rna_inputs(0, 4, 7, per_cell=per_cell)
    counts[1] = 0
    leaves = [torch.tensor(array, requires_grad=True) for array in inputs]
    # Each forward pass supports only one backward pass.
    for cell in range(len(counts)):
        weights = torch.arange(1.0, 5.0).double().roll(cell)
        actual = torch.autograd.grad(evaluate_rna_log_prob(counts, leaves) @ weights, leaves)
        for input_index, array in enumerate(inputs):
            expected = np.empty_like(array)
            for element_index in np.ndindex(array.shape):
                perturbed_values = []
                for step in (1e-6, -1e-6):
                    perturbed_inputs = [torch.tensor(values) for values in inputs]
                    perturbed_inputs[input_index][element_index] += step
                    perturbed_values.append(
                        float(evaluate_rna_log_prob(counts, perturbed_inputs) @ weights)
                    )
                expected[element_index] = (perturbed_values[0] - perturbed_values[1]) / 2e-6
            np.testing.assert_allclose(actual[input_index], expected, rtol=1e-4, atol=1e-4)


def test_rna_log_prob_and_gradients_in_bf16_approximate_float32():
    counts, inputs = create_rna_inputs(1, 16, 40, per_cell=False)
    results = []
    for dtype in (None, torch.bfloat16):
        leaves = [torch.tensor(array).float().requires_grad_() for array in inputs]
        total = evaluate_rna_log_prob(counts, leaves, np.float32, product_dtype=dtype).sum()
        results.append([total.detach(), *torch.autograd.grad(total, leaves)])
    for expected, actual in zip(*results, strict=True):
        assert 0 < (expected - actual).norm() < 0.02 * expected.norm()
