import numpy as np
import pandas as pd

from totalvi import pl


def test_integration_draws_scores(assert_points_equal):
    scores = pd.DataFrame({"latent_mixing": [-0.1, -0.3], "feature_retention": [2, 5]}, ["a", "b"])
    assert_points_equal(pl.integration(scores), [-0.1, -0.3], [2, 5])


def test_measurement_mixing_draws_median_ignoring_nan():
    ax = pl.measurement_mixing({"a": pd.Series([0.1, 0.4, 0.5, 0.6, np.nan, 0.7])})
    assert [0.5, 0.5] in [list(line.get_xdata()) for line in ax.lines]


def test_imputation_draws_correlations_or_log_counts(assert_points_equal):
    measured = pd.DataFrame({"CD3": [0, 1, 3], "CD4": [0, 1, 3]})
    imputed = pd.DataFrame({"CD3": [1, 3, 7], "CD4": [7, 3, 1]})
    assert_points_equal(pl.imputation(imputed, measured), np.log1p([4 / 3, 4 / 3]), [1, -1])
    assert_points_equal(
        pl.imputation(imputed, measured, "CD4"), np.log([1, 2, 4]), np.log([8, 4, 2])
    )
