import numpy as np
import pandas as pd
import pytest
from helpers import copy_with_value, fit_model, subset_mudata

CORRELATION_SETTINGS = [("pearson", False), ("pearson", True), ("spearman", False)]


def sample_expression(model, n_samples, log_transform, **options):
    """Sample Equation 26, including the gamma noise."""
    options |= {"sample_protein_mixing": True, "given_counts": False}
    modality_samples = model.get_normalized_expression(
        n_samples=n_samples, return_mean=False, seed=9, **options
    )
    rates = np.moveaxis(np.concatenate(modality_samples, axis=1), 1, 2)
    parameters = model.get_likelihood_parameters(indices=[0])
    shape = np.hstack([parameters["dispersions"], parameters["protein_dispersions"]])[0]
    values = np.random.default_rng(0).gamma(shape, rates / shape).reshape(-1, len(shape))
    prior_counts = np.repeat([0, 0.5], [len(model.schema.genes), len(model.schema.proteins)])
    return pd.DataFrame(np.log(values + prior_counts) if log_transform else values)


@pytest.mark.parametrize(("correlation_type", "log_transform"), CORRELATION_SETTINGS)
def test_correlation_matrix_matches_correlation_of_samples(model, correlation_type, log_transform):
    options = {"transform_batch": "batch2", "indices": np.arange(20, 220)}
    actual = model.get_feature_correlation_matrix(
        n_samples=1_000, correlation_type=correlation_type, log_transform=log_transform, **options
    ).to_numpy()
    expected = (
        sample_expression(model, 150, log_transform, **options)
        .corr(correlation_type)
        .fillna(0)
        .to_numpy()
    )
    assert abs(expected[:-1, :-1]).mean() > 0.1
    np.testing.assert_allclose(actual[:-1, :-1], expected[:-1, :-1], atol=0.04)
    np.testing.assert_array_equal(actual, actual.T)
    np.testing.assert_array_equal(actual.diagonal(), 1)


def test_correlation_of_permuted_genes_is_lower_than_for_denoised_means(experiment):
    counts = experiment["rna"].to_df().to_numpy()
    gene_indices = np.argsort(counts.mean(0))[90:110]
    permuted = np.random.default_rng(0).permuted(counts[:700, gene_indices], axis=0)
    mdata = copy_with_value(
        subset_mudata(experiment, range(700)), "rna", slice(None), gene_indices, permuted
    )
    model = fit_model(mdata, max_epochs=None)
    options = {"gene_list": mdata["rna"].var_names[gene_indices], "transform_batch": "batch1"}
    sample_correlations = model.get_feature_correlation_matrix(**options).iloc[:20, 20:-1]
    mean_correlations = pd.concat(model.get_normalized_expression(**options), axis=1).corr(
        "spearman"
    )
    assert sample_correlations.abs().mean(axis=None) < 0.4 * mean_correlations.iloc[
        :20, 20:-1
    ].abs().mean(axis=None)
    assert sample_correlations.abs().mean(axis=None) < 0.1


def test_correlation_matrix_uses_selected_cells_features_and_batches(model, mdata):
    get_matrix, cell_mask = (
        model.get_feature_correlation_matrix,
        mdata["rna"].obs["cell_type"] == "type1",
    )
    subset_matrix = get_matrix(indices=cell_mask)
    reversed_subset = subset_mudata(mdata, np.flatnonzero(cell_mask)[::-1])
    pd.testing.assert_frame_equal(
        get_matrix(reversed_subset, batch_size=30), subset_matrix, atol=1e-4
    )
    assert (subset_matrix - get_matrix()).abs().max(axis=None) > 0.3
    feature_matrix = get_matrix(
        indices=cell_mask, gene_list=["gene9", "gene2"], protein_list="protein3"
    )
    assert feature_matrix.index.tolist() == ["gene2", "gene9", "protein3"]
    pd.testing.assert_frame_equal(
        feature_matrix, subset_matrix.loc[feature_matrix.index, feature_matrix.index], atol=1e-4
    )
    batch1_matrix, batch2_matrix, average_matrix = (
        get_matrix(gene_list=[], transform_batch=batch)
        for batch in ("batch1", "batch2", model.schema.batches)
    )
    pd.testing.assert_frame_equal(average_matrix, (batch1_matrix + batch2_matrix) / 2, atol=1e-6)


@pytest.mark.parametrize(("correlation_type", "log_transform"), CORRELATION_SETTINGS)
def test_protein_correlation_uses_only_batches_that_measured_it(
    case_control_model, correlation_type, log_transform
):
    options = {
        "correlation_type": correlation_type,
        "log_transform": log_transform,
        "n_samples": 100,
    }
    options |= {"gene_list": ["gene1", "gene2"], "protein_list": ["protein1", "protein2"]}
    full_matrix = case_control_model.get_feature_correlation_matrix(**options)
    measured_matrix = case_control_model.get_feature_correlation_matrix(
        indices=slice(1_100), **options
    )
    np.testing.assert_allclose(full_matrix[2:], measured_matrix[2:], atol=0.02)
    unmeasured_matrix = case_control_model.get_feature_correlation_matrix(
        transform_batch="rna_only", **options
    )
    assert unmeasured_matrix[2:].isna().all(axis=None)
    assert unmeasured_matrix.iloc[:2, :2].notna().all(axis=None)


@pytest.mark.parametrize("rows", [["gene3", "gene40", "protein2"], ["gene7"], ["protein5"]])
def test_correlation_rows_match_full_matrix(model, rows):
    full_matrix, selected_rows = (
        model.get_feature_correlation_matrix(n_samples=20, rows=row_names)
        for row_names in (None, rows)
    )
    np.testing.assert_allclose(selected_rows, full_matrix.loc[rows], atol=1e-4)


def test_correlation_matrix_is_independent_of_block_size(case_control_model, monkeypatch):
    full_matrix = case_control_model.get_feature_correlation_matrix(correlation_type="pearson")
    monkeypatch.setattr("totalvi.model.queries._correlation._BLOCK_SIZE", 25)
    blocked_matrix = case_control_model.get_feature_correlation_matrix(correlation_type="pearson")
    np.testing.assert_allclose(blocked_matrix, full_matrix, atol=1e-4)
    np.testing.assert_array_equal(blocked_matrix, blocked_matrix.T)
