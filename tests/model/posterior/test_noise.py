import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from totalvi.model.posterior._noise import generate_shared_noise


@given(st.integers(1, 100), st.integers(1, 30))
def test_shared_noise_has_exact_moments(n_draws, n_dimensions):
    noise = generate_shared_noise(n_draws, n_dimensions, 0).numpy()
    assert len(noise) >= n_draws
    np.testing.assert_allclose(noise.mean(0), 0, atol=1e-5)
    np.testing.assert_allclose(noise.var(0), 1, atol=1e-5)
    if n_draws >= 2 * n_dimensions:
        np.testing.assert_allclose(noise.T @ noise / len(noise), np.eye(n_dimensions), atol=1e-5)
