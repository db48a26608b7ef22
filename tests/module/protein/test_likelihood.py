import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from totalvi.module.protein._likelihood import compute_protein_log_prob

seeds = st.integers(0, 2**32 - 1)


def compute_nb_log_pmf(counts, mean, dispersion):
    return stats.nbinom.logpmf(counts, dispersion, dispersion / (dispersion + mean))


def create_protein_inputs(seed):
    rng = np.random.default_rng(seed)
    counts = rng.poisson(rng.lognormal(2, 2, (5, 4))).astype(float)
    return counts, {
        "log_background": rng.normal(2, 2, (5, 4)),
        "log_foreground_scale": rng.exponential(2, (5, 4)),
        "background_logit": rng.normal(0, 5, (5, 4)),
        "log_dispersion": rng.normal(1, 2, (1, 4)),
    }


@given(seeds)
def test_protein_log_prob_matches_scipy_negative_binomial_mixture(seed):
    counts, inputs = create_protein_inputs(seed)
    background, scale, odds, dispersion = map(np.exp, inputs.values())
    expected = np.logaddexp(
        np.log(odds / (1 + odds)) + compute_nb_log_pmf(counts, background, dispersion),
        -np.log1p(odds) + compute_nb_log_pmf(counts, background * scale, dispersion),
    )
    actual = compute_protein_log_prob(
        torch.tensor(counts), **{name: torch.tensor(array) for name, array in inputs.items()}
    )
    np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=1e-5)


def test_protein_gradients_match_finite_differences():
    counts, inputs = create_protein_inputs(0)
    assert torch.autograd.gradcheck(
        lambda *leaves: compute_protein_log_prob(
            torch.tensor(counts), **dict(zip(inputs, leaves, strict=True))
        ),
        [torch.tensor(array, requires_grad=True) for array in inputs.values()],
    )
