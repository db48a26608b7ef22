import numpy as np
import pandas as pd
import pytest
import torch
from helpers import copy_with_value, fit_model

from totalvi.model.posterior import _sampler

QUERIES = [
    ("get_latent_representation", {}),
    ("get_latent_representation", {"give_mean": False}),
    ("get_latent_library_size", {}),
    ("get_normalized_expression", {}),
    (
        "get_normalized_expression",
        {"n_samples": 3, "return_mean": False, "sample_protein_mixing": True},
    ),
    (
        "get_normalized_expression",
        {"transform_batch": ["batch1", "batch2"], "library_size": "latent"},
    ),
    ("get_protein_foreground_probability", {"n_samples": 25}),
    ("get_protein_background_mean", {}),
    ("get_likelihood_parameters", {}),
    ("posterior_predictive_sample", {"n_samples": 2}),
    ("get_elbo", {"return_mean": False}),
    ("get_reconstruction_error", {"return_mean": False}),
    ("get_marginal_ll", {"n_mc_samples": 5, "return_mean": False}),
]


def convert_to_arrays(result):
    values = (
        result.values()
        if isinstance(result, dict)
        else result
        if isinstance(result, tuple)
        else [result]
    )
    return [
        value.numpy() if isinstance(value, torch.Tensor) else np.asarray(value) for value in values
    ]


@pytest.mark.parametrize(("method", "options"), QUERIES)
def test_query_is_deterministic_and_independent_of_batch_size_and_subset(
    model, method, options, monkeypatch
):
    query = getattr(model, method)
    expected_arrays, cell_indices = convert_to_arrays(query(**options)), [200, 3, 77]
    for index, expected in enumerate(expected_arrays):
        assert len(expected) == 240
        np.testing.assert_array_equal(convert_to_arrays(query(**options))[index], expected)
    monkeypatch.setattr(_sampler, "_CHUNK_VALUE_COUNT", 2**10)  # Also splits the draws into chunks.
    for index, expected in enumerate(expected_arrays):
        np.testing.assert_allclose(
            convert_to_arrays(query(batch_size=37, **options))[index],
            expected,
            rtol=1e-3,
            atol=1e-6,
        )
        np.testing.assert_allclose(
            convert_to_arrays(query(indices=cell_indices, **options))[index],
            expected[cell_indices],
            rtol=1e-3,
            atol=1e-6,
        )


def test_protein_is_decoded_only_in_batches_that_measured_it(mdata):
    is_batch2 = (mdata["rna"].obs["batch"] == "batch2").to_numpy()
    model = fit_model(copy_with_value(mdata, "prot", is_batch2, 0, np.nan))
    for method in (
        "get_normalized_expression",
        "get_protein_foreground_probability",
        "posterior_predictive_sample",
    ):
        default_result, batch1_result, average_result = (
            convert_to_arrays(getattr(model, method)(transform_batch=batch))[-1]
            for batch in (None, "batch1", ["batch1", "batch2"])
        )
        np.testing.assert_array_equal(
            np.isnan(default_result), is_batch2[:, None] & (np.arange(8) == 0)
        )
        assert np.isfinite(average_result).all()
        if method != "posterior_predictive_sample":
            np.testing.assert_allclose(average_result[:, 0], batch1_result[:, 0], rtol=1e-5)


def test_query_results_have_expected_shapes_labels_and_scales(model, mdata):
    rna, protein = model.get_normalized_expression(library_size=1e4, scale_protein=True)
    assert list(rna.index) == list(mdata.obs_names)
    assert (list(rna), list(protein)) == (
        list(mdata["rna"].var_names),
        list(mdata["prot"].var_names),
    )
    np.testing.assert_allclose(rna.sum(axis=1), 1e4, rtol=1e-4)
    np.testing.assert_allclose(protein.sum(axis=1), 1, rtol=1e-4)
    subset_result = model.get_normalized_expression(
        gene_list=["gene9", "gene2"], protein_list="protein3", library_size=1e4, scale_protein=True
    )
    pd.testing.assert_frame_equal(subset_result[0], rna[["gene2", "gene9"]])
    pd.testing.assert_frame_equal(subset_result[1], protein[["protein3"]])
    assert [
        value.shape for value in model.get_normalized_expression(n_samples=3, return_mean=False)
    ] == [(240, 60, 3), (240, 8, 3)]
    assert len(model.get_normalized_expression(n_samples_overall=500)[0]) == 500
    assert {
        name: value.shape for name, value in model.posterior_predictive_sample(gene_list=[]).items()
    } == {"rna": (240, 0), "prot": (240, 8)}
    depth = mdata["rna"].X.toarray().sum(1, keepdims=True)
    assert np.median(np.abs(model.get_latent_library_size() / depth - 1)) < 0.1


def test_indices_accepts_masks_negative_indices_and_names(model, mdata):
    cell_mask = mdata["rna"].obs["cell_type"] == "type2"
    expected = model.get_latent_representation()[cell_mask]
    for indices in (
        cell_mask,
        cell_mask[::-1],
        list(cell_mask),
        np.flatnonzero(cell_mask) - 240,
        mdata.obs_names[cell_mask],
    ):
        np.testing.assert_allclose(
            model.get_latent_representation(indices=indices), expected, rtol=1e-4
        )


def test_scvi_registry_describes_model_data(model, mdata, capsys):
    assert (
        model.summary_stats.n_vars,
        model.summary_stats.n_proteins,
        model.summary_stats.n_batch,
    ) == (60, 8, 2)
    np.testing.assert_array_equal(model.get_from_registry(mdata, "proteins"), mdata["prot"].X)
    model.view_anndata_setup()
    assert "batch2" in capsys.readouterr().out
