import numpy as np
import pandas as pd
import pytest
from helpers import find_exact_neighbors
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse, stats

from totalvi import metrics

seeds = st.integers(0, 2**32)


def test_latent_mixing_of_separate_batches_equals_negative_entropy():
    batch = np.repeat(["a", "b"], [30, 10])
    latent = np.where(batch == "a", 0, 100)[:, None] + np.zeros((40, 2))  # with identical cells
    actual = metrics.latent_mixing(latent, batch, n_neighbors=5)
    assert actual == pytest.approx(0.75 * np.log(0.75) + 0.25 * np.log(0.25))


@given(seeds, st.integers(1, 20))
def test_latent_mixing_follows_equation_33(seed, n_neighbors):
    rng = np.random.default_rng(seed)
    latent, batch = rng.normal(size=(40, 3)), rng.permutation(np.arange(40) % 7 % 3)
    expected = [
        -stats.entropy(np.bincount(batch[neighbors], minlength=3), np.bincount(batch))
        for neighbors in find_exact_neighbors(latent, n_neighbors)
    ]
    actual = metrics.latent_mixing(latent, batch, n_neighbors=n_neighbors)
    assert actual == pytest.approx(np.mean(expected))


@given(seeds)
def test_measurement_mixing_matches_scipy_mann_whitney_statistic(seed):
    rng = np.random.default_rng(seed)
    values, batch = rng.poisson(2, (45, 3)).astype(float), np.arange(45) % 4 % 3
    values[rng.integers(45), 0] = np.nan
    values[batch > 0, 2] = np.nan

    def compute_u_statistic(column, first, second):
        x, y = values[batch == first, column], values[batch == second, column]
        return min(stats.mannwhitneyu(*pair, nan_policy="omit")[0] for pair in [(x, y), (y, x)])

    expected = [
        np.mean([compute_u_statistic(index, *pair) for pair in [(0, 1), (0, 2), (1, 2)]])
        for index in (0, 1)
    ]
    actual = metrics.measurement_mixing(sparse.csr_array(values), batch)
    np.testing.assert_allclose(actual, [*expected, np.nan])


def test_measurement_mixing_normalizes_to_unit_interval():
    values = pd.DataFrame({"disjoint": [1, 2, 3, 4, 5, 6], "identical": [1, 2, 3, 1, 2, 3]})
    actual = metrics.measurement_mixing(values, list("aaabbb"), normalize=True)
    assert actual.to_dict() == {"disjoint": 0, "identical": 1}
