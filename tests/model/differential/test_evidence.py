import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from totalvi.model.differential._evidence import (
    FoldChange,
    GroupSummary,
    compare_counts,
    compute_change_log_odds,
)


@given(st.integers(20, 5_000), st.integers(20, 5_000), st.floats(0.2, 5))
def test_compare_counts_z_score_matches_likelihood_ratio_test(count1, count2, size_ratio):
    n_cells = np.array([[100.0], [100 * size_ratio]])
    mean = np.array([[count1], [count2]]) / n_cells
    _, tested = compare_counts(GroupSummary(mean, mean, n_cells, np.ones(1), np.ones(1)))
    expected = (count1 + count2) * n_cells[:, 0] / n_cells.sum()
    statistic = stats.power_divergence([count1, count2], expected, lambda_=0).statistic
    assert abs(tested.lfc / tested.error)[0] == pytest.approx(statistic**0.5, rel=0.02, abs=0.15)


def test_change_log_odds_are_calibrated():
    rng = np.random.default_rng(0)
    true_lfc, error = (
        rng.normal(size=20_000) * (rng.random(20_000) < 0.3),
        rng.uniform(0.05, 1, 20_000),
    )
    estimate = rng.normal(true_lfc, error)
    probability = stats.logistic.cdf(compute_change_log_odds(FoldChange(estimate, error), 0.2))
    is_correct = pd.Series(np.sign(estimate) * true_lfc > 0.2)
    bins = np.digitize(probability, [0.1, 0.4, 0.7, 0.95])
    np.testing.assert_allclose(
        is_correct.groupby(bins).mean(), pd.Series(probability).groupby(bins).mean(), atol=0.05
    )
