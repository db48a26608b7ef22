"""Training on valid edge-case data gives finite results."""

import numpy as np
import pytest
from helpers import (
    TRAIN_OPTIONS,
    copy_with_value,
    create_model,
    fit_model,
    get_outputs,
    make_mudata,
    to_dense_frame,
)

import totalvi as tv


def assign_single_cell_batch(mdata):
    mdata["rna"].obs["batch"] = ["alone"] + ["rest"] * (mdata.n_obs - 1)
    return mdata


EDGE_CASES = {
    "one protein": lambda mdata: make_mudata(mdata["rna"], mdata["prot"][:, :1]),
    "one gene": lambda mdata: make_mudata(mdata["rna"][:, :1], mdata["prot"]),
    "three cells": lambda mdata: make_mudata(mdata["rna"][:3], mdata["prot"][:3]),
    "a batch of one cell": assign_single_cell_batch,
    "zero genes": lambda mdata: copy_with_value(mdata, "rna", slice(None), slice(5), 0),
    "a zero protein": lambda mdata: copy_with_value(mdata, "prot", slice(None), 0, 0),
    "only zero proteins": lambda mdata: copy_with_value(mdata, "prot", slice(None), slice(None), 0),
    "zero cells": lambda mdata: copy_with_value(
        copy_with_value(mdata, "rna", slice(9), slice(None), 0),
        "prot",
        slice(4, 14),
        slice(None),
        0,
    ),
}


@pytest.mark.parametrize("case", EDGE_CASES)
@pytest.mark.parametrize("observed", [False, True])
def test_fit_gives_finite_results_for_edge_cases(mdata, case, observed):
    model = fit_model(EDGE_CASES[case](mdata), max_epochs=8, use_observed_lib_size=observed)
    assert np.isfinite(get_outputs(model)).all()
    assert model.get_elbo(return_mean=False).isfinite().all()
    assert np.isfinite(model.get_marginal_ll(n_mc_samples=3))
    assert all(np.isfinite(counts).all() for counts in model.posterior_predictive_sample().values())


@pytest.mark.parametrize("recipe", ["fast", "paper"])
@pytest.mark.parametrize("batch_size", [239, 2])
def test_fit_handles_last_minibatch_of_one_cell(mdata, recipe, batch_size):
    model = create_model(mdata if batch_size > 2 else mdata[:7], recipe=recipe)
    model.train(2, train_size=1, batch_size=batch_size, **TRAIN_OPTIONS)
    assert np.isfinite(get_outputs(model)).all()


@pytest.mark.parametrize("modality", ["rna", "prot"])
def test_outlier_count_does_not_shift_other_cells(mdata, model, modality, caplog):
    cell_index = model.train_indices[0]
    outlier_model = fit_model(
        copy_with_value(mdata, modality, cell_index, 2, 10**6), max_epochs=None
    )
    assert mdata[modality].var_names[2] in caplog.text
    assert np.isfinite(get_outputs(outlier_model)).all()
    assert outlier_model.get_elbo(indices=[cell_index]) < 3 * model.get_elbo(
        indices=[cell_index]
    ), "queries must use the unclipped count"
    options = {"indices": np.arange(mdata.n_obs) != cell_index}
    counts = to_dense_frame(outlier_model.adata[modality]).to_numpy()[:, 2]
    clipped_count = np.sort(counts)[-3]
    if modality == "prot":  # An aggregate is clipped to the 99th percentile of its batch.
        batches = mdata["rna"].obs["batch"]
        in_batch = counts[batches == batches.iloc[cell_index]]
        clipped_count = np.quantile(in_batch, 0.99, method="lower")
    clipped_mdata = copy_with_value(mdata, modality, cell_index, 2, clipped_count)
    np.testing.assert_array_equal(
        outlier_model.get_latent_representation(**options),
        fit_model(clipped_mdata, max_epochs=None).get_latent_representation(**options),
        "the outlier must train exactly as its clipped value does",
    )
    for expected, actual in zip(
        *(
            fitted.get_normalized_expression(**options, library_size=1_500)
            for fitted in (model, outlier_model)
        ),
        strict=True,
    ):
        np.testing.assert_allclose(actual.mean(), expected.mean(), rtol=0.05, atol=0.5)


def test_dominant_gene_in_cell_of_typical_depth_is_not_clipped(caplog):
    mdata = copy_with_value(
        tv.datasets.simulate(100, 30, 4, rna_depth=5_000), "rna", slice(None), 0, 0
    )
    fit_model(copy_with_value(mdata, "rna", 0, 0, 3_000))
    assert "Clipped" not in caplog.text


def test_fit_keeps_rna_only_cells_and_drops_protein_only_cells(mdata, caplog):
    model = fit_model(make_mudata(mdata["rna"][10:], mdata["prot"][:-5]))
    assert "5 cells have RNA but no protein" in caplog.text
    assert "10 cells have protein but no RNA" in caplog.text
    assert list(model.obs_names) == list(mdata.obs_names[10:])
    errors = model.get_reconstruction_error(return_mean=False)["reconst_loss_protein"]
    assert (errors[-5:] == 0).all()
    assert (errors[:-5] > 0).all()
