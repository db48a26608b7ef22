import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import totalvi as tv
from totalvi.tl._trends import fit_loess


def test_trends_test_significance_on_raw_counts(model, mdata):
    is_batch1 = mdata["rna"].obs["batch"] == "batch1"
    actual = tv.tl.trends(model, features=["protein1", "gene2"], along=3, indices=is_batch1)
    np.testing.assert_allclose(
        actual.position, model.get_latent_representation()[is_batch1, 3], 1e-5
    )
    expected = stats.spearmanr(actual.position, mdata["prot"].to_df()["protein1"][is_batch1])
    row = actual.summary.loc["protein1_protein", ["raw_spearman", "pvalue"]]
    np.testing.assert_allclose(row.astype(float), expected, rtol=1e-4)
    for along, message in (
        (20, "from 0 to 19"),
        ("cell_type", "must be a column of finite numbers"),
    ):
        with pytest.raises(ValueError, match=message):
            tv.tl.trends(model, along=along)


@given(st.integers(0, 99), st.floats(0.2, 1), st.floats(-1e3, 1e3))
def test_fit_loess_matches_weighted_linear_regression(seed, span, offset):
    rng = np.random.default_rng(seed)
    x, y, point = rng.random(40) + offset, rng.normal(size=(40, 1)), rng.random() + offset
    distance = abs(x - point)
    weight = (1 - (distance / np.sort(distance)[int(40 * span) - 1]).clip(max=1) ** 3) ** 3
    expected = np.polyfit(x - point, y[:, 0], 1, w=weight**0.5)[1]
    assert fit_loess(x, y, np.array([point]), span)[0, 0] == pytest.approx(expected, abs=1e-3)
