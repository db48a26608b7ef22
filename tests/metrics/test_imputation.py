import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from totalvi import metrics

seeds = st.integers(0, 2**32)


@given(seeds)
def test_imputation_correlation_matches_scipy_on_common_cells_and_proteins(seed):
    rng = np.random.default_rng(seed)
    imputed = pd.DataFrame(rng.gamma(2, 5, (30, 3)), columns=list("abc")).rename(index=str)
    measured = pd.DataFrame(rng.poisson(imputed), imputed.index, imputed.columns).assign(c=4, d=1)
    measured.loc["7", "a"] = np.nan
    actual = metrics.imputation_correlation(imputed, measured.iloc[:4:-1, ::-1])
    valid_counts = measured.iloc[5:]["a"].dropna()
    expected = stats.pearsonr(np.log1p(imputed["a"][valid_counts.index]), np.log1p(valid_counts))[0]
    assert actual["a"] == pytest.approx(expected)
    assert sorted(actual.index) == list("abc")
    assert np.isnan(actual["c"])
