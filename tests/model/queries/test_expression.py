import numpy as np
import pandas as pd
import pytest
from helpers import fit_model


def test_denoised_protein_is_probability_weighted_foreground_mean(model):
    options = {"indices": range(10)}
    parameter_samples = model.get_likelihood_parameters(
        n_samples=20_000, give_mean=False, **options
    )
    foreground = 1 - parameter_samples["background_probability"]
    background = model.get_protein_background_mean(n_samples=4_096, **options)
    options["given_counts"] = False
    denoised = model.get_normalized_expression(n_samples=4_096, **options)[1]
    np.testing.assert_allclose(
        denoised, (foreground * parameter_samples["foreground_mean"]).mean(0), rtol=0.05, atol=2
    )
    np.testing.assert_allclose(
        model.get_protein_foreground_probability(**options), foreground.mean(0), atol=0.03
    )
    np.testing.assert_allclose(background, parameter_samples["background_mean"].mean(0), rtol=0.04)
    mixture_samples = model.get_normalized_expression(
        n_samples=3_000, return_mean=False, sample_protein_mixing=True, **options
    )[1]
    np.testing.assert_allclose((mixture_samples > 0).mean(-1), foreground.mean(0), atol=0.04)


def test_transform_batch_selects_and_averages_batches(model, mdata):
    default_result, batch1_result, batch2_result, average_result = (
        pd.concat(model.get_normalized_expression(transform_batch=batches), axis=1)
        for batches in (None, "batch1", ["batch2"], np.array(["batch1", "batch2"]))
    )
    is_batch1 = mdata["rna"].obs["batch"] == "batch1"
    np.testing.assert_allclose(batch1_result[is_batch1], default_result[is_batch1], rtol=1e-4)
    np.testing.assert_allclose(batch2_result[~is_batch1], default_result[~is_batch1], rtol=1e-4)
    np.testing.assert_allclose(average_result, (batch1_result + batch2_result) / 2, rtol=1e-4)
    assert not np.allclose(batch1_result, batch2_result, rtol=0.05)


def test_denoised_protein_has_count_scale_of_transform_batch(mdata):
    is_batch2 = (mdata["rna"].obs["batch"] == "batch2").to_numpy()
    mdata["prot"].X[is_batch2] *= 5
    model, counts = fit_model(mdata, max_epochs=None), mdata["prot"].to_df()
    default_result, batch2_result = (
        model.get_normalized_expression(include_protein_background=True, transform_batch=batch)[1]
        for batch in (None, "batch2")
    )
    for cell_mask in (is_batch2, ~is_batch2):
        np.testing.assert_allclose(
            default_result[cell_mask].mean(), counts[cell_mask].mean(), rtol=0.15
        )
    assert batch2_result[~is_batch2].sum().sum() / (~is_batch2).sum() == pytest.approx(
        counts[is_batch2].sum(axis=1).mean(), rel=0.2
    )


def test_n_samples_overall_gives_repeated_cells_distinct_samples(model):
    rna, _ = model.get_normalized_expression(
        indices=[0, 1], n_samples_overall=50, return_mean=False
    )
    assert len(rna.drop_duplicates()) == 50
