import anndata
import mudata
import numpy as np
import pandas as pd
import pytest
import torch
from helpers import (
    TRAIN_OPTIONS,
    convert_to_anndata,
    copy_with_value,
    fit_model,
    make_mudata,
    subset_mudata,
    to_dense_frame,
)
from scipy import sparse, stats
from sklearn.linear_model import RidgeCV

import totalvi as tv
from totalvi.model.queries._imputation_sampler import (
    _approximate_gamma_quantile,
    _approximate_poisson_quantile,
)


@pytest.fixture(scope="module")
def model_and_held_out_counts(experiment):
    """A fit in which the third batch has no protein rows, and that batch's true counts."""
    is_batch3 = (experiment["rna"].obs["batch"] == "batch3").to_numpy()
    mdata = make_mudata(experiment["rna"], experiment["prot"][~is_batch3])
    model = tv.tl.fit(mdata, batch_key="batch", train_size=0.85, **TRAIN_OPTIONS)
    return model, experiment["prot"][is_batch3].to_df()


def test_imputation_outperforms_ridge_regression_and_estimates_its_quality(
    experiment, model_and_held_out_counts
):
    model, truth = model_and_held_out_counts
    actual = tv.metrics.imputation_correlation(model.get_imputed_proteins().values, truth)
    rna = to_dense_frame(experiment["rna"])
    rna = np.log1p(rna.div(rna.sum(axis=1), axis=0) * 1_000)
    training_counts = experiment["prot"].to_df().drop(truth.index)
    ridge = RidgeCV(np.logspace(0, 4, 9)).fit(
        rna.loc[training_counts.index], np.log1p(training_counts)
    )
    baseline = np.expm1(ridge.predict(rna.loc[truth.index]).clip(0))
    assert actual.mean() > tv.metrics.imputation_correlation(baseline, truth).mean()
    estimate, isotype = model.imputation_quality["r"], experiment["prot"].var["isotype_control"]
    assert estimate[isotype].max() < 0.5 < 0.7 < estimate[~isotype].min()
    assert (estimate - actual).abs().mean() < 0.06


def test_intervals_cover_masked_counts_in_a_batch_that_has_the_protein(experiment):
    is_masked = np.random.default_rng(0).random(experiment["prot"].shape) < 0.2
    model = fit_model(
        copy_with_value(experiment, "prot", *np.nonzero(is_masked), np.nan), max_epochs=None
    )
    truth = experiment["prot"].X[is_masked]
    for interval in (0.5, 0.9):
        _, mask, lower, upper = (
            table.to_numpy() for table in model.get_imputed_proteins(interval=interval)
        )
        np.testing.assert_array_equal(mask, is_masked)
        np.testing.assert_array_equal(np.isnan(lower), ~is_masked)
        # Counts are discrete, so `interval` lies between the open and closed intervals' coverage.
        covered = (lower[is_masked] <= truth) & (truth <= upper[is_masked])
        inside = (lower[is_masked] < truth) & (truth < upper[is_masked])
        assert inside.mean() - 0.03 < interval < covered.mean() + 0.03


def test_means_and_bounds_match_posterior_predictive_samples(model_and_held_out_counts):
    model, truth = model_and_held_out_counts
    cell_options = {"indices": truth.index[:25]}
    sampling_options = cell_options | {"transform_batch": ["batch1", "batch2"], "gene_list": []}
    samples = model.posterior_predictive_sample(n_samples=1_000, **sampling_options)["prot"]
    for background in (True, False):
        actual = model.get_imputed_proteins(
            **cell_options, average="counts", include_background=background
        )
        expected = model.get_normalized_expression(
            **sampling_options, n_samples=500, include_protein_background=background
        )[1]
        assert np.abs(np.log1p(actual.values) - np.log1p(expected)).mean(axis=None) < 0.08
    actual = model.get_imputed_proteins(
        **cell_options, transform_batch=sampling_options["transform_batch"]
    )
    lower, upper = (bound.to_numpy()[..., None] for bound in (actual.lower, actual.upper))
    assert (samples < lower).mean() < 0.06
    assert (samples <= lower).mean() > 0.04
    assert ((samples < lower) | (samples > upper)).mean() == pytest.approx(0.1, abs=0.02)


def test_imputation_without_background_is_near_zero_in_negative_cells(
    experiment, model_and_held_out_counts
):
    model, truth = model_and_held_out_counts
    signal = experiment["prot"][truth.index].to_df("true_signal").iloc[:, :-1].to_numpy()
    actual = model.get_imputed_proteins(indices=truth.index, include_background=False)
    imputed = actual.values.iloc[:, :-1].to_numpy()
    assert np.median(imputed[signal == 0]) < 0.1 * np.median(
        truth.iloc[:, :-1].to_numpy()[signal == 0]
    )
    assert np.median(imputed[signal > 0] / signal[signal > 0]) == pytest.approx(1, abs=0.5)


@pytest.mark.parametrize("size", [0.01, 0.3, 2, 15, 3_000])
def test_quantile_functions_match_scipy(size):
    levels = np.linspace(0.01, 0.99, 99)
    normal = torch.from_numpy(stats.norm.ppf(levels))
    counts = _approximate_poisson_quantile(torch.tensor(float(size)), normal).numpy()
    assert (counts == stats.poisson.ppf(levels, size)).mean() > 0.95
    shape = size + 0.7
    gammas = _approximate_gamma_quantile(torch.tensor(shape), normal)
    np.testing.assert_allclose(stats.gamma.cdf(gammas * shape, shape), levels, atol=0.03)


def test_imputation_never_decodes_a_batch_that_lacks_the_protein(mdata, caplog):
    is_batch2 = (mdata["rna"].obs["batch"] == "batch2").to_numpy()
    model = fit_model(copy_with_value(mdata, "prot", is_batch2, 0, np.nan))
    expected = model.get_imputed_proteins()
    with torch.no_grad():
        model.module.protein_decoder.prior_mean[1, 0] = torch.nan
    pd.testing.assert_frame_equal(model.get_imputed_proteins().values, expected.values)
    assert np.isfinite(expected.values).all(axis=None)
    assert (
        model.get_imputed_proteins(transform_batch="batch2").values.isna().any().tolist()
        == [True] + [False] * 7
    )
    assert model.get_protein_foreground_probability()["protein1"][is_batch2].isna().all()
    assert "tl.impute" in caplog.text


def test_imputation_of_a_cell_is_independent_of_other_cells(model_and_held_out_counts):
    model, truth = model_and_held_out_counts
    names = [*truth.index[:7], *model.obs_names[:7]][::-1]
    full_result, subset_result = (
        model.get_imputed_proteins(),
        model.get_imputed_proteins(indices=names),
    )
    pd.testing.assert_frame_equal(subset_result.values, full_result.values.loc[names], rtol=1e-3)
    pd.testing.assert_frame_equal(
        subset_result.upper, full_result.upper.loc[names], rtol=1e-3, atol=1
    )


def test_imputation_between_disjoint_panels_uses_only_rna(mdata):
    concatenated = tv.io.concat(
        [
            subset_mudata(mdata, range(120), proteins=slice(4)),
            subset_mudata(mdata, range(120, 240), proteins=slice(4, 8)),
        ],
        batch_key="sample",
    )
    model = fit_model(concatenated, {"batch_key": "sample"})
    actual = model.get_imputed_proteins(indices=range(120)).values.iloc[:, 4:]
    rna_only = copy_with_value(concatenated, "prot", slice(None), slice(None), np.nan)
    expected = model.get_imputed_proteins(rna_only, range(120)).values.iloc[:, 4:]
    pd.testing.assert_frame_equal(actual, expected, rtol=1e-3)


@pytest.mark.parametrize("matrix_type", [np.asarray, sparse.csr_matrix])
def test_impute_adds_missing_protein_rows_and_preserves_annotations(mdata, matrix_type, tmp_path):
    protein = mdata["prot"][200:20:-1].copy()
    protein.X = matrix_type(protein.X)
    protein.layers["mask"], protein.obs["tag"] = (
        np.ones(protein.shape, bool),
        pd.Categorical(["x"] * 180),
    )
    protein.obsm["pca"], protein.uns["note"], protein.raw = (
        np.ones((180, 2)),
        "kept",
        protein.copy(),
    )
    data = make_mudata(mdata["rna"], protein)
    model = tv.tl.fit(
        data, batch_key="batch", protein_mask_key="mask", max_epochs=2, **TRAIN_OPTIONS
    )
    latent, expected = data.obsm["X_totalvi"].copy(), model.get_imputed_proteins()
    tv.tl.impute(model, data)
    with anndata.settings.override(allow_write_nullable_strings=True):
        data.write(tmp_path / "imputed.h5mu")
    for written in (data, mudata.read_h5mu(tmp_path / "imputed.h5mu")):
        padded = written["prot"]
        assert padded.obs_names.tolist() == written.obs_names.tolist() == mdata.obs_names.tolist()
        np.testing.assert_array_equal(written.obsm["X_totalvi"], latent)
        np.testing.assert_array_equal(padded.to_df(), protein.to_df().reindex(mdata.obs_names))
        np.testing.assert_array_equal(padded.layers["imputed"], expected.values)
        np.testing.assert_array_equal(padded.layers["imputed_mask"], ~padded.layers["mask"])
        assert (padded.obs["tag"].count(), padded.uns["note"], padded.raw.n_obs) == (
            180,
            "kept",
            240,
        )
        assert (np.nansum(padded.obsm["pca"]), padded.var["gene"].iloc[0]) == (360, "gene1")
        assert "imputed_r" in padded.var
    pd.testing.assert_frame_equal(model.get_imputed_proteins(data).values, expected.values)


def test_impute_writes_tables_to_obsm_of_anndata(mdata, model):
    adata = convert_to_anndata(copy_with_value(mdata, "prot", 3, 2, np.nan))
    tv.tl.impute(model, adata, key_added="filled")
    assert adata.obsm["filled_mask"].sum().tolist() == [0, 0, 1, 0, 0, 0, 0, 0]
    assert adata.obsm["filled_lower"].iloc[3, 2] <= adata.obsm["filled_upper"].iloc[3, 2]
    pd.testing.assert_frame_equal(adata.uns["filled_quality"], model.imputation_quality)
    with pytest.raises(ValueError, match="holds the protein counts"):
        tv.tl.impute(model, adata, key_added="protein_expression")
    with pytest.raises(ValueError, match="`interval` must be in"):
        tv.tl.impute(model, adata, interval=90)


@pytest.mark.filterwarnings("ignore:(Cannot join columns|var_names are not unique|The inplace)")
def test_impute_predicts_held_out_public_marrow_donor(read_public_data):
    marrow = read_public_data("marrow97.h5mu")
    batch = marrow["rna"].obs["batch"]
    mdata = tv.io.concat([subset_mudata(marrow, batch == "BM1"), marrow["rna"][batch == "BM2"]])
    tv.tl.impute(tv.tl.fit(mdata, batch_key="batch", **TRAIN_OPTIONS))
    truth = marrow["prot"][batch == "BM2"].to_df()
    actual = tv.metrics.imputation_correlation(mdata["prot"].to_df("imputed"), truth)
    assert actual[["CD3", "CD19", "CD4"]].min() > 0.7


@pytest.mark.parametrize("shared_count", [0, 6])
def test_intervals_cover_a_batch_with_higher_staining_depth(shared_count):
    mdata = tv.datasets.simulate(700, 60, 14, cell_types=3, seed=7)
    is_deep = (mdata["rna"].obs["batch"] == "batch2").to_numpy()
    rates = mdata["prot"].layers["true_signal"] + mdata["prot"].layers["true_background"]
    counts = np.random.default_rng(0).poisson(rates * np.where(is_deep, 3, 1)[:, None])
    is_masked = is_deep[:, None] & (np.arange(14) >= shared_count)
    observed = np.where(is_masked, np.nan, counts)
    model = fit_model(
        copy_with_value(mdata, "prot", slice(None), slice(None), observed), max_epochs=None
    )
    values, _, lower, upper = (
        table.to_numpy()[is_masked] for table in model.get_imputed_proteins()
    )
    truth = counts[is_masked]
    assert ((lower <= truth) & (truth <= upper)).mean() > 0.8
    if shared_count:
        assert np.median(values / (truth + 1)) == pytest.approx(1, abs=0.3)
        assert np.median(upper / values) < 4
