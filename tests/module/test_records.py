import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from totalvi.module._records import DiagonalNormal

seeds = st.integers(0, 2**32 - 1)


@given(seeds)
def test_diagonal_normal_matches_torch_distributions(seed):
    q_mean, q_log_sd, p_mean, p_log_sd, noise = torch.tensor(
        np.random.default_rng(seed).normal(size=(5, 7))
    )
    q, p = (
        torch.distributions.Normal(q_mean, q_log_sd.exp()),
        torch.distributions.Normal(p_mean, p_log_sd.exp()),
    )
    offset, value = (
        DiagonalNormal(q_mean, q_log_sd).standardize(DiagonalNormal(p_mean, p_log_sd)),
        DiagonalNormal(q_mean, q_log_sd).reparameterize(noise),
    )
    torch.testing.assert_close(
        offset.compute_standard_kl(), torch.distributions.kl_divergence(q, p)
    )
    torch.testing.assert_close(
        offset.compute_standard_log_ratio(noise), p.log_prob(value) - q.log_prob(value)
    )
    torch.testing.assert_close(
        DiagonalNormal(q_mean, q_log_sd).get_lognormal_mean(),
        torch.distributions.LogNormal(q_mean, q_log_sd.exp()).mean,
    )
