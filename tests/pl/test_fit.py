import numpy as np
import pandas as pd

from totalvi import pl


def test_history_draws_elbo_by_epoch(model):
    for line, stage in zip(pl.history(model).lines, ["train", "validation"], strict=True):
        np.testing.assert_allclose(line.get_xydata(), model.history[f"elbo_{stage}"].reset_index())


def test_predictive_check_draws_predicted_against_observed_cv(assert_points_equal):
    table = pd.DataFrame({"observed_cv": [1.0, 2.0], "predicted_cv": [1.5, 1.0]})
    assert_points_equal(
        pl.predictive_check(table.assign(modality=["rna", "protein"])), [1, 2], [1.5, 1]
    )
