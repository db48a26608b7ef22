import numpy as np
import pytest
from helpers import find_exact_neighbors
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from totalvi import metrics

seeds = st.integers(0, 2**32)


def test_feature_retention_matches_analytic_value():
    # In `separate_latent`, neighbors have equal values: Z = 4 / √8. In `crossed_latent`, -4 / √8.
    values = np.tile([[1, 7], [1, 7], [5, 7], [5, 7]], (2, 1))
    separate_latent, crossed_latent = (
        np.array([[0], [1], [10], [11]]),
        np.array([[0], [10], [1], [11]]),
    )
    actual = metrics.feature_retention(
        values,
        np.vstack([crossed_latent, separate_latent]),
        list("aaaabbbb"),
        separate={"b": separate_latent, "a": separate_latent},
        n_neighbors=1,
    )
    assert actual == pytest.approx((-2 * 4 / np.sqrt(8) + 0) / 2)


@given(seeds)
def test_feature_retention_equals_sum_over_cell_pairs(seed):
    rng = np.random.default_rng(seed)
    values, joint_latent, separate_latent = rng.normal(size=(3, 40, 3))
    batch = np.arange(40) % 2

    def compute_autocorrelation(values, latent):
        weights = np.zeros((20, 20))
        for cell, neighbors in enumerate(find_exact_neighbors(latent, 4)):
            for neighbor in neighbors:
                weights[min(cell, neighbor), max(cell, neighbor)] += 1
        sums = [x @ weights @ x for x in stats.zscore(values).T]
        return np.mean(sums) / np.linalg.norm(weights)

    batch_masks = [batch == 0, batch == 1]
    expected = [
        compute_autocorrelation(values[mask], joint_latent[mask])
        - compute_autocorrelation(values[mask], separate_latent[mask])
        for mask in batch_masks
    ]
    separate = {code: separate_latent[mask] for code, mask in enumerate(batch_masks)}
    actual = metrics.feature_retention(
        values, joint_latent, batch, separate=separate, n_neighbors=4
    )
    assert actual == pytest.approx(np.mean(expected))
