"""Queries and tools after `model.adata` was filtered, normalized or renamed in place."""

import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from helpers import convert_to_anndata, fit_model, make_mudata
from scipy import sparse, stats

import totalvi as tv
from totalvi._report._checks import build_convergence_section
from totalvi.model import read_context
from totalvi.tl._common.features import get_all_gene_counts


@pytest.fixture(scope="module")
def model_directory(_simulated_mdata, tmp_path_factory):
    mdata, directory = (
        make_mudata(_simulated_mdata["rna"], _simulated_mdata["prot"]),
        tmp_path_factory.mktemp("model"),
    )
    mdata["rna"].var["selected"] = np.arange(60) >= 10
    fit_model(mdata, {"batch_key": "batch", "gene_mask_key": "selected"}).save(directory)
    return directory


@pytest.fixture
def attached_model(model_directory, mdata):
    """A model whose `adata` is the `mdata` fixture."""
    return tv.TOTALVI.load(model_directory, mdata)


def subset_in_place(mdata, rows):
    names = mdata.obs_names[rows]
    for modality in mdata.mod.values():
        modality._inplace_subset_obs(names)
    mdata.update()


def normalize_rna(mdata):
    """Apply `normalize_total` and `log1p` without scanpy, whose kernels take seconds to compile."""
    values = sparse.csr_array(mdata["rna"].X).toarray()
    values = np.log1p(1e4 * values / values.sum(1, keepdims=True))
    mdata["rna"].X = sparse.csr_matrix(values, dtype=np.float32)


def scale_rna(mdata):
    normalize_rna(mdata)
    mdata["rna"].X = stats.zscore(mdata["rna"].X.toarray()).clip(-10, 10)


def apply_clr(mdata):
    counts = mdata["prot"].X
    mdata["prot"].X = np.log1p(counts / np.exp(np.log1p(counts).mean(0)))


def remove_genes(mdata):
    mdata["rna"]._inplace_subset_var(np.arange(30))


def rename_batches(mdata):
    batch = mdata["rna"].obs["batch"]
    mdata["rna"].obs["batch"] = batch.map({"batch1": "batch2", "batch2": "batch3"})


def get_selected_names(model, *arguments, **options):
    return list(model.get_protein_foreground_probability(*arguments, **options).index)


def test_selections_resolve_after_in_place_filter(attached_model, mdata):
    validation_names = attached_model.obs_names[attached_model.validation_indices]
    subset_in_place(mdata, slice(100, None))
    is_first_batch = mdata["rna"].obs["batch"] != "batch2"
    expected = list(mdata.obs_names[is_first_batch])
    for selection in (is_first_batch, is_first_batch.to_numpy(), "batch != 'batch2'"):
        assert get_selected_names(attached_model, indices=selection) == expected
    assert get_selected_names(attached_model, mdata, [0, 1]) == ["cell101", "cell102"]
    assert get_selected_names(attached_model, indices=attached_model.validation_indices) == list(
        validation_names
    )
    remaining_names = validation_names[validation_names.isin(mdata.obs_names)]
    assert get_selected_names(attached_model, mdata, attached_model.validation_indices) == list(
        remaining_names
    )
    with pytest.raises(ValueError, match=r"filtered.*`idx1` could index.*`adata=model.adata`"):
        attached_model.differential_expression(idx1=range(20))

    trends = tv.tl.trends(attached_model, along=0, indices=range(20))
    assert list(trends.position.index) == list(mdata.obs_names[:20])
    for data in (None, mdata):
        scores = tv.tl.predictive_check(attached_model, data, n_samples=2, n_samples_cv=2)
        assert scores["n_cells"].tolist() == [len(remaining_names)] * 2


def test_positions_after_reordering_raise(model_directory, mdata):
    adata = convert_to_anndata(mdata)
    model = tv.TOTALVI.load(model_directory, adata)
    adata._inplace_subset_obs(np.arange(240)[::-1])
    for selection in ([0, 1], slice(2), np.arange(240) < 2):
        with pytest.raises(ValueError, match="reordered"):
            model.get_latent_representation(indices=selection)
        assert get_selected_names(model, adata, selection) == ["cell240", "cell239"]


@pytest.mark.parametrize(
    "modify", [normalize_rna, scale_rna, apply_clr, remove_genes, rename_batches]
)
def test_denoise_uses_the_fitted_counts(attached_model, mdata, modify):
    expected = tv.tl.denoise(attached_model, inplace=False)[0][40:]
    modify(mdata)
    subset_in_place(mdata, slice(40, None))
    for data in (mdata, None):
        tv.tl.denoise(attached_model, data)
        np.testing.assert_allclose(mdata["prot"].layers.pop("denoised"), expected, rtol=1e-4)


@pytest.mark.parametrize("modify", [normalize_rna, rename_batches])
def test_antibody_qc_is_unchanged(attached_model, mdata, modify):
    expected = tv.tl.antibody_qc(attached_model, depths=())
    modify(mdata)
    for data in (mdata, None):
        pd.testing.assert_frame_equal(tv.tl.antibody_qc(attached_model, data, depths=()), expected)


def test_unmodeled_genes_come_from_a_layer_or_are_omitted(attached_model, mdata, caplog):
    counts = mdata["rna"].X.copy()
    scale_rna(mdata)
    assert len(get_all_gene_counts(read_context(attached_model, None))[2]) == 50
    assert "only the 50 modeled genes" in caplog.text
    mdata["rna"].layers["umis"] = counts
    assert get_all_gene_counts(read_context(attached_model, None))[0].values is counts


def test_fitted_counts_never_replace_other_data(attached_model, mdata):
    expected = attached_model.get_latent_representation()
    mdata["rna"].X = counts = mdata["rna"].X[::-1]
    assert np.abs(attached_model.get_latent_representation(mdata) - expected).max() > 1e-3
    for modify in (normalize_rna, scale_rna):
        mdata["rna"].X = counts
        modify(mdata)
        with pytest.raises(ValueError, match="not a recognized normalization"):
            tv.tl.denoise(attached_model, mdata)
    with pytest.raises(ValueError, match="must hold raw counts"):
        tv.tl.denoise(attached_model, make_mudata(mdata["rna"], mdata["prot"]))


def test_unknown_batches_in_another_object_raise(model, mdata):
    rename_batches(mdata)
    for tool in (tv.tl.antibody_qc, tv.tl.predictive_check, tv.report):
        with pytest.raises(ValueError, match="not fitted on 'batch3'"):
            tool(model, mdata)


def test_impute_never_duplicates_proteins(attached_model, mdata):
    mdata["prot"]._inplace_subset_var(np.arange(7))
    tv.tl.impute(attached_model, interval=None)
    assert mdata["prot"].layers["imputed"].shape == (240, 7)
    mdata["prot"].var_names += "_ADT"
    with pytest.raises(ValueError, match=r"renamed since the fit.*'protein1'.*'protein1_ADT'"):
        tv.tl.impute(attached_model, interval=None)
    assert mdata["prot"].n_vars == 7


def test_filtered_query_keeps_its_batch(model, mdata):
    query = AnnData(mdata["rna"].X, mdata["rna"].obs[[]], mdata["rna"].var)
    query_model = tv.TOTALVI.load_query_data(query, model)
    query._inplace_subset_obs(np.arange(50))
    batch_index = read_context(query_model, query).cells.arrays.batch_index
    assert batch_index.tolist() == [query_model.schema.batches.index("query")] * 50


def test_untrained_query_model_supports_checks(model, mdata):
    query_model = tv.tl.map_query(model, mdata)
    assert build_convergence_section(query_model).finding == "The model has no training history."
    assert tv.tl.predictive_check(query_model, n_samples=2)["n_cells"].tolist() == [240, 240]
