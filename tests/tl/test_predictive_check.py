import numpy as np
from helpers import copy_with_value, fit_model, make_mudata
from scipy import stats

import totalvi as tv


def test_predictive_check_matches_posterior_predictive_samples(model, mdata):
    mdata = copy_with_value(mdata, "prot", slice(5), 0, np.nan)
    actual = tv.tl.predictive_check(model, mdata, n_samples=20)
    errors = model.get_reconstruction_error(mdata).values()
    np.testing.assert_allclose(actual["log_likelihood"], -np.array(list(errors)), rtol=1e-4)
    posterior_samples = model.posterior_predictive_sample(mdata, n_samples=20)
    for (name, samples), (_, row) in zip(posterior_samples.items(), actual.iterrows(), strict=True):
        observed = mdata[name].to_df().to_numpy(float)
        samples = np.where(np.isnan(observed)[..., None], np.nan, samples)
        predicted_cv, observed_cv = (
            stats.variation(values, nan_policy="omit") for values in (samples, observed)
        )
        expected = [
            abs(predicted_cv.mean(1) - observed_cv).mean(),
            np.nanmean(abs(samples.mean(2) - observed)),
            tv.metrics.calibration_error(observed, samples),
        ]
        np.testing.assert_allclose(row[:3], expected, rtol=0.05)


def test_predictive_check_uses_held_out_cells_and_detects_underfitting(model, mdata):
    trained_scores, undertrained_scores = (
        tv.tl.predictive_check(fitted_model)
        for fitted_model in (model, fit_model(mdata, max_epochs=1))
    )
    assert (trained_scores["n_cells"] == len(model.validation_indices)).all()
    assert (
        trained_scores["mean_absolute_error"] < undertrained_scores["mean_absolute_error"]
    ).all()
    assert (trained_scores["log_likelihood"] > undertrained_scores["log_likelihood"]).all()
    reversed_mdata = make_mudata(mdata["rna"][::-1], mdata["prot"][::-1])
    assert (tv.tl.predictive_check(model, reversed_mdata, max_cells=30)["n_cells"] == 30).all()
