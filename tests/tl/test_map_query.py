import copy

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import (
    TRAIN_OPTIONS,
    compute_knn_accuracy,
    convert_to_anndata,
    copy_with_value,
    fit_model,
    get_outputs,
    make_mudata,
    subset_mudata,
)
from mudata import MuData

import totalvi as tv

SHORT_TRAIN_OPTIONS = {"max_epochs": 2, **TRAIN_OPTIONS}


@pytest.fixture(scope="module")
def reference_and_query(experiment):
    """A reference of two batches that lacks one cell type, and the third batch."""
    obs = experiment["rna"].obs
    reference = subset_mudata(
        experiment, (obs["batch"] != "batch3") & (obs["cell_type"] != "type4")
    )
    return tv.tl.fit(reference, batch_key="batch", **TRAIN_OPTIONS), subset_mudata(
        experiment, obs["batch"] == "batch3"
    )


def test_mapped_query_gets_reference_labels_and_novel_type_is_unknown(reference_and_query):
    reference, query = reference_and_query
    tv.tl.map_query(reference, query, **TRAIN_OPTIONS)
    tv.tl.transfer_labels(reference.adata, query, "cell_type")
    truth, actual = query["rna"].obs["cell_type"].astype(str), query.obs["cell_type_predicted"]
    is_novel = truth == "type4"
    assert (actual[is_novel] == "unknown").mean() > 0.85
    assert (actual.astype(str) == truth)[~is_novel].mean() > 0.93
    confidence = query.obs["cell_type_predicted_confidence"]
    assert confidence[is_novel].mean() < 0.15 < 0.9 < confidence[~is_novel].mean()
    unthresholded = tv.tl.transfer_labels(
        reference, query, "rna:cell_type", max_novelty=np.inf, inplace=False
    )
    assert "unknown" not in set(unthresholded["cell_type_predicted"])


def test_map_query_embeds_and_imputes_rna_only_query_with_half_of_the_genes(
    reference_and_query, caplog
):
    reference, full_query = reference_and_query
    is_reference_type = (full_query["rna"].obs["cell_type"] != "type4").to_numpy()
    query = MuData({"gex": full_query["rna"][is_reference_type].copy()[:, :75:-1].copy()})
    model = tv.tl.map_query(reference, query, **TRAIN_OPTIONS)
    assert "74 of the reference's 150 genes" in caplog.text
    assert "0 of the reference's 12 proteins" in caplog.text
    cell_types = reference.adata["rna"].obs["cell_type"], query["gex"].obs["cell_type"]
    latent = reference.get_latent_representation(), query.obsm["X_totalvi"]
    assert compute_knn_accuracy(latent[0], cell_types[0], latent[1], cell_types[1]) > 0.9

    rna, protein = model.get_normalized_expression()
    assert rna.isna().all().tolist() == [True] * 76 + [False] * 74
    np.testing.assert_allclose(rna.sum(axis=1), 1, rtol=1e-4)
    assert protein.isna().all(axis=None)
    tv.tl.impute(model)
    actual = tv.metrics.imputation_correlation(
        query["prot"].to_df("imputed"), full_query["prot"].to_df()
    )
    assert actual.median() > 0.7
    np.testing.assert_array_equal(model.get_latent_representation(query), latent[1])


@pytest.mark.parametrize("recipe", ["fast", "paper"])
def test_map_query_preserves_reference_with_new_batches_and_categories(
    mdata, query, recipe, tmp_path
):
    for data in (mdata, query):
        data["rna"].obs["age"] = np.arange(240.0)
    setup = {
        "batch_key": "batch",
        "categorical_covariate_keys": "donor",
        "continuous_covariate_keys": "age",
    }
    options = {"gene_dispersion": "gene-batch", "protein_dispersion": "protein-batch"}
    reference = fit_model(mdata, setup, recipe=recipe, n_hidden=16, **options)
    reference.save(tmp_path / "reference")
    weights, expected = copy.deepcopy(reference.module.state_dict()), get_outputs(reference)
    query = convert_to_anndata(subset_mudata(query, range(240), genes=slice(50), proteins=slice(5)))
    query.obs["donor"] = np.where(np.arange(240) % 2, "donor1", "stranger")

    model = tv.TOTALVI.load_query_data(query, tmp_path / "reference")
    with pytest.raises(RuntimeError, match="not trained"):
        model.get_latent_representation()
    model.train(1, **TRAIN_OPTIONS)
    initial_elbo = model.get_elbo()
    model.train(**TRAIN_OPTIONS)
    assert model.get_elbo() > initial_elbo
    model.save(tmp_path / "query")
    loaded = tv.TOTALVI.load(tmp_path / "query", query)
    np.testing.assert_array_equal(get_outputs(loaded), get_outputs(model))
    second_query = query[:100].copy()
    second_query.obs["batch"] = "later"
    second_model = tv.tl.map_query(loaded, second_query, **SHORT_TRAIN_OPTIONS)
    for extended in (model, loaded, second_model):
        np.testing.assert_allclose(get_outputs(extended, mdata), expected, rtol=1e-4, atol=1e-6)
    np.testing.assert_allclose(
        get_outputs(second_model, query), get_outputs(model), rtol=1e-4, atol=1e-6
    )
    tv.tl.map_query(reference, query, **SHORT_TRAIN_OPTIONS)
    torch.testing.assert_close(reference.module.state_dict(), weights, rtol=0, atol=0)


def test_map_query_is_invariant_to_order_container_and_extra_features(model, query):
    expected = get_outputs(
        tv.tl.map_query(model, subset_mudata(query, range(240)), **SHORT_TRAIN_OPTIONS)
    )
    reordered = convert_to_anndata(
        subset_mudata(query, range(239, -1, -1), slice(None, None, -1), slice(None, None, -1))
    )
    reordered.obsm["protein_expression"]["CD999"] = 3
    actual = get_outputs(tv.tl.map_query(model, reordered, **SHORT_TRAIN_OPTIONS))
    np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-5)


def test_query_model_embeds_concatenated_reference_and_query(model, mdata, query):
    query_model = tv.tl.map_query(model, query, **SHORT_TRAIN_OPTIONS)
    concatenated = tv.io.concat([mdata, query], batch_key="sample")
    expected = np.vstack([model.get_latent_representation(), query.obsm["X_totalvi"]])
    np.testing.assert_allclose(
        query_model.get_latent_representation(concatenated), expected, atol=1e-5
    )


def test_map_query_treats_zero_filled_proteins_as_unmeasured(model, query, caplog):
    query["rna"].obs["batch"] = np.where(np.arange(240) == 0, "lone", "large")
    query = make_mudata(query["rna"], query["prot"])
    zero_filled = copy_with_value(query, "prot", slice(None), slice(None), 0)
    actual = get_outputs(tv.tl.map_query(model, zero_filled, **SHORT_TRAIN_OPTIONS))
    assert "zero in a whole batch" in caplog.text
    np.testing.assert_array_equal(
        actual, get_outputs(tv.tl.map_query(model, query["rna"], **SHORT_TRAIN_OPTIONS))
    )


def test_partial_panel_is_denoised_and_padded_by_impute(model, query):
    query = subset_mudata(query, range(240), proteins=[5, 1])
    query_model, counts = (
        tv.tl.map_query(model, query, **SHORT_TRAIN_OPTIONS),
        query["prot"].to_df(),
    )
    tv.tl.denoise(query_model)
    tv.tl.impute(query_model)
    protein = query["prot"]
    assert protein.var_names[:3].tolist() == ["protein6", "protein2", "protein1"]
    np.testing.assert_array_equal(protein.to_df(), counts.reindex(columns=protein.var_names))
    np.testing.assert_array_equal(
        np.isnan(protein.layers["denoised"]), protein.layers["imputed_mask"]
    )
    assert np.isfinite(protein.layers["imputed"]).all()


def test_query_model_identifies_objects_without_batch_columns(mdata, tmp_path):
    reference_data, query_data = (
        subset_mudata(mdata, range(150)),
        convert_to_anndata(subset_mudata(mdata, range(150, 240))),
    )
    reference = fit_model(reference_data, {})
    model = tv.TOTALVI.load_query_data(query_data, reference)
    model.train(**SHORT_TRAIN_OPTIONS)
    model.save(tmp_path)
    assert model.schema.batches == ["reference", "query"]
    np.testing.assert_allclose(
        get_outputs(model, reference_data), get_outputs(reference), rtol=1e-4, atol=1e-6
    )
    np.testing.assert_array_equal(
        get_outputs(tv.TOTALVI.load(tmp_path, query_data)), get_outputs(model)
    )
    with pytest.raises(ValueError, match="Cannot determine the batch"):
        model.get_latent_representation(query_data[:9])
    model = tv.tl.map_query(reference, query_data, **SHORT_TRAIN_OPTIONS)
    actual = model.get_latent_representation(query_data[:9])
    np.testing.assert_allclose(actual, query_data.obsm["X_totalvi"][:9], atol=1e-5)


def test_map_query_reuses_reference_batch_unless_features_are_missing(model, mdata, caplog):
    tv.tl.map_query(model, mdata, **SHORT_TRAIN_OPTIONS)
    assert "treated as the reference's batch" in caplog.text
    np.testing.assert_allclose(
        mdata.obsm["X_totalvi"], model.get_latent_representation(), atol=1e-6
    )
    gene_subset = subset_mudata(mdata, range(240), genes=slice(45))
    query_model = tv.tl.map_query(model, gene_subset, **SHORT_TRAIN_OPTIONS)
    assert query_model.schema.batches[2:] == ["batch1 (query)", "batch2 (query)"]
    np.testing.assert_array_equal(
        query_model.get_latent_representation(gene_subset), gene_subset.obsm["X_totalvi"]
    )
    np.testing.assert_allclose(
        get_outputs(query_model, mdata), get_outputs(model), rtol=1e-4, atol=1e-6
    )


@pytest.mark.parametrize("padded", [False, True])
def test_renamed_batch_persists_after_imputing_and_subsetting(model, mdata, padded):
    if padded:
        query = copy_with_value(mdata, "prot", slice(None), slice(4, None), 0)
    else:
        query = subset_mudata(mdata, range(240), proteins=slice(4))
    query_model = tv.tl.map_query(model, query, **SHORT_TRAIN_OPTIONS)
    assert set(query.obs["totalvi_batch"]) == {"batch1 (query)", "batch2 (query)"}
    expected = query_model.get_imputed_proteins(interval=None).values
    tv.tl.impute(query_model, query)
    for data in (query, query[:50]):
        actual = query_model.get_imputed_proteins(data, interval=None).values
        pd.testing.assert_frame_equal(actual, expected.loc[actual.index], rtol=1e-3)
    np.testing.assert_allclose(
        get_outputs(query_model, mdata), get_outputs(model), rtol=1e-4, atol=1e-6
    )


def test_query_model_retains_reference_layers_mask_and_batch_key(mdata, query, tmp_path):
    mdata["prot"].layers["mask"] = np.arange(240 * 8).reshape(240, 8) % 7 > 0
    mdata["rna"].layers["counts"] = mdata["rna"].X.copy()
    mdata["rna"].X = mdata["rna"].X / 7
    setup = {"batch_key": "rna:batch", "rna_layer": "counts", "protein_mask_key": "mask"}
    reference, rna = fit_model(mdata, setup), query["rna"].copy()
    rna.obs = rna.obs.rename(columns={"batch": "sample"})
    tv.tl.map_query(reference, rna, batch_key="sample", **SHORT_TRAIN_OPTIONS).save(tmp_path)
    actual = get_outputs(tv.TOTALVI.load(tmp_path), mdata.copy())
    np.testing.assert_allclose(actual, get_outputs(reference), rtol=1e-4, atol=1e-6)


def test_query_model_distinguishes_rna_only_copy_from_unbatched_reference(mdata):
    reference, query = fit_model(mdata, {}), MuData({"rna": mdata["rna"].copy()})
    query.var["user_flag"] = True
    model = tv.tl.map_query(reference, query, **SHORT_TRAIN_OPTIONS)
    np.testing.assert_allclose(
        get_outputs(model, mdata), get_outputs(reference), rtol=1e-4, atol=1e-6
    )
    tv.tl.impute(model, query)
    assert query["prot"].layers["imputed_mask"].all()
    assert pd.api.types.is_bool_dtype(query.var["user_flag"])


@pytest.mark.parametrize(
    ("modality", "rename", "message"),
    [
        ("rna", str.upper, "Only 0 of the 60 genes.*60 would match but for letter case"),
        ("rna", lambda name: f"ENSG{int(name[4:]):011}", "Ensembl IDs in the query and symbols"),
        (
            "rna",
            lambda name: name if len(name) == 5 else name + "x",
            "Only 9 of.*Check the species",
        ),
        ("prot", str.upper, "differ only in letter case"),
    ],
)
def test_map_query_rejects_insufficient_feature_overlap(model, query, modality, rename, message):
    query[modality].var_names = query[modality].var_names.map(rename)
    with pytest.raises(ValueError, match=message):
        tv.tl.map_query(model, query)
    assert "X_totalvi" not in query.obsm


def test_map_query_and_transfer_labels_reject_invalid_arguments(model, query):
    with pytest.raises(ValueError, match="Only 10 of the reference's 60 genes have a count"):
        tv.tl.map_query(model, copy_with_value(query, "rna", slice(None), slice(10, None), 0))
    with pytest.raises(ValueError, match="Did you mean 'donor'"):
        tv.tl.map_query(model, query, batch_key="donr")
    with pytest.raises(TypeError, match="reference model first"):
        tv.tl.map_query(query, model)
    with pytest.raises(ValueError, match="map_query` first"):
        tv.tl.transfer_labels(model, query, "cell_type")
