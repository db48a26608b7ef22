import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import totalvi as tv


@given(st.lists(st.tuples(st.integers(0, 5), st.sampled_from([0, 1, np.nan])), min_size=1))
def test_foreground_auc_equals_fraction_of_concordant_pairs(cells):
    table = pd.DataFrame(cells, [f"cell{index}" for index in range(len(cells))], ["score", "truth"])
    positive_scores, negative_scores = (
        table["score"][table["truth"] == label].to_numpy() for label in (1, 0)
    )
    signs = np.sign(np.subtract.outer(positive_scores, negative_scores))
    expected = (signs.mean() + 1) / 2 if signs.size else np.nan
    truth = table[["truth"]][::-1].set_axis(["score"], axis=1)
    np.testing.assert_allclose(tv.metrics.foreground_auc(table, truth), expected)
    np.testing.assert_allclose(tv.metrics.foreground_auc(table["score"], table["truth"]), expected)


def test_calibration_error_of_perfect_model_equals_chance_level():
    values = np.random.default_rng(0).normal(size=(500, 100, 10))
    error = tv.metrics.calibration_error(values[..., 0], values[..., 1:])
    assert error == pytest.approx((2 / 10) ** 2, rel=0.05)
    with pytest.raises(ValueError, match="cells x features x samples"):
        tv.metrics.calibration_error(values[..., 0], values.T)
