"""The fitted model does not depend on how the data is stored."""

import gzip
import pickle

import anndata
import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from helpers import (
    convert_to_anndata,
    copy_with_value,
    create_model,
    fit_model,
    get_outputs,
    make_mudata,
)
from hypothesis import given
from hypothesis import strategies as st
from mudata import MuData
from scipy import io, sparse

import totalvi as tv
from totalvi.data import SetupConfig, read_cells

FORMATS = [
    np.asarray,
    np.asfortranarray,
    sparse.csr_matrix,
    sparse.csc_matrix,
    sparse.csr_array,
    sparse.csc_array,
]
DTYPES = ["int16", "int32", "int64", "uint16", "uint32", "uint64", "float32", "float64"]


@pytest.fixture(scope="module")
def expected_outputs(_simulated_mdata):
    return get_outputs(fit_model(make_mudata(_simulated_mdata["rna"], _simulated_mdata["prot"])))


def shuffle_axis(adata, axis=0):
    order = np.random.default_rng(1).permutation(adata.shape[axis])
    return (adata[:, order] if axis else adata[order]).copy()


def convert_storage(adata, convert, dtype):
    return AnnData(convert(adata.to_df().to_numpy().astype(dtype)), obs=adata.obs, var=adata.var)


@given(st.sampled_from(FORMATS), st.sampled_from(DTYPES), st.integers(0, 1000))
def test_read_cells_aligns_counts_by_name(convert, dtype, seed):
    rng = np.random.default_rng(seed)
    cells = [f"c{index}" for index in range(7)]
    rna, protein = (
        AnnData(pd.DataFrame(rng.poisson(1, (7, len(names))), cells, list(names)))
        for names in ("abcde", "xyz")
    )
    mdata = make_mudata(
        convert_storage(rna, convert, dtype),
        convert_storage(protein[rng.permutation(7)], convert, dtype),
    )
    arrays = read_cells(mdata, SetupConfig("prot", "rna")).arrays
    np.testing.assert_array_equal(arrays.rna.toarray(), rna.X)
    np.testing.assert_array_equal(arrays.protein, protein.X)


@pytest.mark.parametrize(
    ("convert", "dtype"), [*zip(FORMATS, DTYPES[2:], strict=True), (np.asarray, "float16")]
)
def test_fit_is_independent_of_matrix_type(mdata, expected_outputs, convert, dtype):
    mdata = make_mudata(
        convert_storage(mdata["rna"], convert, dtype),
        convert_storage(mdata["prot"], convert, dtype),
    )
    if dtype == "float16":  # float16 cannot represent every count above 2,048.
        expected_outputs = get_outputs(
            fit_model(
                make_mudata(mdata["rna"], convert_storage(mdata["prot"], np.asarray, "int32"))
            )
        )
    np.testing.assert_array_equal(get_outputs(fit_model(mdata)), expected_outputs)


def test_small_integers_do_not_overflow(mdata):
    rna, protein = (
        convert_storage(mdata[name], lambda x: x.clip(0, 127), "int64") for name in ("rna", "prot")
    )
    narrow_mdata = make_mudata(
        convert_storage(rna, sparse.csr_matrix, "int8"),
        convert_storage(protein, np.asarray, "uint8"),
    )
    np.testing.assert_array_equal(
        get_outputs(fit_model(narrow_mdata)), get_outputs(fit_model(make_mudata(rna, protein)))
    )


def test_fit_accepts_unsorted_and_duplicate_sparse_entries(mdata, expected_outputs):
    counts = mdata["rna"].X
    rows = [
        np.tile(np.arange(*bounds)[::-1], 2)
        for bounds in zip(counts.indptr, counts.indptr[1:], strict=False)
    ]
    entries = np.concatenate(rows)
    noncanonical = sparse.csr_matrix(
        (counts.data[entries] / 2, counts.indices[entries], 2 * counts.indptr), counts.shape
    )
    mdata["rna"].layers["noncanonical"] = noncanonical
    np.testing.assert_array_equal(
        get_outputs(fit_model(mdata, {"batch_key": "batch", "rna_layer": "noncanonical"})),
        expected_outputs,
    )
    assert noncanonical.nnz == 2 * counts.nnz


@pytest.mark.parametrize("shuffled_modality", ["rna", "prot"])
def test_fit_is_independent_of_modality_cell_order(mdata, expected_outputs, shuffled_modality):
    shuffled_mdata = MuData(
        {
            name: shuffle_axis(mdata[name]) if name == shuffled_modality else mdata[name]
            for name in ("rna", "prot")
        }
    )
    model = fit_model(shuffled_mdata)
    assert list(model.obs_names) == list(shuffled_mdata.obs_names)
    np.testing.assert_allclose(get_outputs(model), expected_outputs, rtol=1e-4)


@pytest.mark.parametrize("table", ["frame", "nullable", "sparse columns", "array", "sparse"])
def test_fit_accepts_protein_in_obsm(mdata, expected_outputs, table):
    adata, frame = convert_to_anndata(mdata), mdata["prot"].to_df()
    adata.uns["names"] = frame.columns.to_numpy()
    adata.obsm["protein_expression"] = {
        "frame": frame,
        "nullable": frame.astype("Int64"),
        "sparse columns": frame.astype(pd.SparseDtype(int, 0)),
        "array": frame.to_numpy(),
        "sparse": sparse.csr_matrix(frame.to_numpy()),
    }[table]
    model = fit_model(adata, {"batch_key": "batch", "protein_names_uns_key": "names"})
    assert model.schema.proteins == list(frame.columns)
    np.testing.assert_array_equal(get_outputs(model), expected_outputs)


@pytest.mark.parametrize("convert", [lambda mdata: mdata, convert_to_anndata])
def test_fit_on_view_matches_copy_and_preserves_view(mdata, convert):
    view = convert(mdata)[20:200]
    np.testing.assert_array_equal(get_outputs(fit_model(view)), get_outputs(fit_model(view.copy())))
    assert view.is_view


def test_fit_accepts_backed_file(mdata, expected_outputs, tmp_path):
    adata = convert_to_anndata(mdata)
    with anndata.settings.override(allow_write_nullable_strings=True):
        adata.write(tmp_path / "cells.h5ad")
    backed = anndata.read_h5ad(tmp_path / "cells.h5ad", backed="r")
    np.testing.assert_array_equal(get_outputs(fit_model(backed)), expected_outputs)
    backed.file.close()


@pytest.mark.filterwarnings("ignore")
def test_fit_accepts_sparse_protein_from_muon(mdata, expected_outputs, tmp_path):
    rna, protein = mdata["rna"], mdata["prot"]
    with gzip.open(tmp_path / "matrix.mtx.gz", "wb") as file:
        io.mmwrite(file, sparse.hstack([rna.X, sparse.csr_matrix(protein.X)]).T)
    names = [*rna.var_names, *protein.var_names]
    feature_types = ["Gene Expression"] * rna.n_vars + ["Antibody Capture"] * protein.n_vars
    csv_options = {"sep": "\t", "header": False, "index": False}
    pd.DataFrame({"id": names, "name": names, "kind": feature_types}).to_csv(
        tmp_path / "features.tsv.gz", **csv_options
    )
    rna.obs_names.to_series().to_csv(tmp_path / "barcodes.tsv.gz", **csv_options)
    import muon

    muon_mdata = muon.read_10x_mtx(tmp_path)
    muon_mdata.obs["batch"] = rna.obs["batch"]
    muon_mdata["prot"].var[["isotype_control", "gene"]] = protein.var[["isotype_control", "gene"]]
    assert sparse.issparse(muon_mdata["prot"].X)
    np.testing.assert_array_equal(get_outputs(fit_model(muon_mdata)), expected_outputs)


@pytest.mark.filterwarnings("ignore:.*(var_names|Variable names)")
def test_fit_accepts_gene_and_protein_with_same_name(mdata, expected_outputs):
    for name in ("rna", "prot"):
        mdata[name].var_names = ["CD4", *mdata[name].var_names[1:]]
    mdata["prot"].var.loc["CD4", "gene"] = "CD4"
    model = fit_model(make_mudata(mdata["rna"], mdata["prot"]))
    np.testing.assert_array_equal(get_outputs(model), expected_outputs)
    rna, protein = model.get_normalized_expression(gene_list="CD4", protein_list="CD4")
    np.testing.assert_allclose(
        pd.concat([rna, protein], axis=1).sort_index(), expected_outputs[:, [20, 80]], rtol=1e-5
    )


def test_setup_accepts_string_as_covariate_keys(mdata):
    mdata["rna"].obs["age"] = np.linspace(20, 80, mdata.n_obs)
    string_setup = {"categorical_covariate_keys": "donor", "continuous_covariate_keys": "age"}
    list_setup = {argument: [key] for argument, key in string_setup.items()}
    np.testing.assert_array_equal(
        get_outputs(fit_model(mdata, string_setup)), get_outputs(fit_model(mdata, list_setup))
    )


@pytest.mark.parametrize(
    "setup",
    [
        {"batch_key": "run", "modalities": {"rna_layer": "genes", "protein_layer": "tags"}},
        {"batch_key": "tags:run", "modalities": {"rna_layer": "genes", "protein_layer": "tags"}},
        {
            "batch_key": "run",
            "modalities": {"rna_layer": "genes", "protein_layer": "tags", "batch_key": "tags"},
        },
    ],
)
def test_setup_accepts_custom_modalities_and_protein_obs_key(mdata, expected_outputs, setup):
    mdata["prot"].obs["run"] = mdata["rna"].obs["batch"].cat.codes + 1.0
    model = fit_model(MuData({"genes": mdata["rna"], "tags": shuffle_axis(mdata["prot"])}), setup)
    assert model.schema.batches == ["1", "2"]
    np.testing.assert_array_equal(get_outputs(model), expected_outputs)


def test_new_data_is_matched_by_name(mdata, model):
    larger_mdata = tv.datasets.simulate(240, 70, 12, n_isotypes=2)
    adatas = [
        anndata.concat(
            [
                mdata[name],
                larger_mdata[name][:, ~larger_mdata[name].var_names.isin(mdata[name].var_names)],
            ],
            axis=1,
            merge="first",
        )
        for name in ("rna", "prot")
    ]
    new_mdata = make_mudata(*(shuffle_axis(shuffle_axis(adata, axis=1)) for adata in adatas))
    new_mdata["rna"].obs["batch"] = (
        new_mdata["rna"].obs["batch"].cat.set_categories(["unused", "batch2", "batch1"])
    )
    np.testing.assert_allclose(get_outputs(model, new_mdata), get_outputs(model), rtol=1e-4)


def test_mudata_model_accepts_anndata(mdata, model):
    adata = convert_to_anndata(mdata)
    tv.TOTALVI.setup_anndata(adata)
    with pytest.raises(ValueError, match="Set it up with the model's keys"):
        model.get_elbo(adata)
    tv.TOTALVI.setup_anndata(adata, batch_key="batch")
    np.testing.assert_array_equal(get_outputs(model, adata), get_outputs(model))


@pytest.mark.parametrize("convert", [lambda mdata: mdata, convert_to_anndata])
def test_fit_and_queries_do_not_modify_input(mdata, convert):
    data = convert(mdata)

    def take_snapshot():
        adatas = [data, *getattr(data, "mod", {}).values()]
        tables = [
            (adata.obs.to_csv(), adata.var.to_csv(), list(adata.obsm), dict(adata.uns))
            for adata in adatas
        ]
        return tables, [
            (pickle.dumps(adata.X), list(adata.layers))
            for adata in adatas
            if isinstance(adata, AnnData)
        ]

    original = take_snapshot()
    get_outputs(
        fit_model(data, {"batch_key": "batch", "categorical_covariate_keys": "donor"}), data
    )
    assert take_snapshot() == original


def test_in_place_normalization_after_fit_does_not_affect_model(mdata):
    mdata["rna"].layers["counts"] = mdata["rna"].X.astype(np.float32)
    model = fit_model(mdata, {"rna_layer": "counts"})
    original = get_outputs(model)
    mdata["rna"].layers["counts"].data /= 3
    np.testing.assert_array_equal(get_outputs(model), original)


def test_setup_uses_modality_replaced_without_update(mdata):
    mdata.mod["rna"] = mdata["rna"][40:].copy()
    assert list(create_model(mdata).obs_names) == list(mdata["rna"].obs_names)


def test_model_locates_moved_counts_from_later_setup(mdata):
    adata = convert_to_anndata(mdata)
    model = fit_model(adata)
    expected = get_outputs(model)
    adata.layers["doubled"] = adata.X * 2
    tv.TOTALVI.setup_anndata(adata, layer="doubled")  # as for a second model
    np.testing.assert_array_equal(get_outputs(model, adata), expected)

    for data, factor in ((adata.copy(), 2), (adata, 0.5)):
        data.layers["counts"] = data.X.copy()
        data.X = data.X * factor
        tv.TOTALVI.setup_anndata(data, layer="counts")
        np.testing.assert_array_equal(get_outputs(model, data), expected)


def test_zero_filled_protein_is_treated_as_unmeasured(mdata, caplog):
    is_second_batch = (mdata["rna"].obs["batch"] == "batch2").to_numpy()
    zero_filled_mdata, nan_mdata = (
        copy_with_value(mdata, "prot", is_second_batch, 0, value) for value in (0, np.nan)
    )
    model = fit_model(zero_filled_mdata)
    assert "protein1 in batch2" in caplog.text
    np.testing.assert_array_equal(get_outputs(model), get_outputs(fit_model(nan_mdata)))
    np.testing.assert_allclose(
        get_outputs(model, zero_filled_mdata[is_second_batch]),
        get_outputs(model, nan_mdata[is_second_batch]),
    )
    assert np.isfinite(
        get_outputs(fit_model(zero_filled_mdata, override_missing_proteins=True), zero_filled_mdata)
    ).all()

    rare_protein_mdata = copy_with_value(zero_filled_mdata, "prot", slice(10, None), 0, 0)
    assert np.isfinite(get_outputs(fit_model(rare_protein_mdata))).all(), (
        "zeros are plausible at a low detection rate"
    )


def test_constant_covariate_has_no_effect(mdata):
    mdata["rna"].obs["dose"] = 0.3
    model = fit_model(mdata, {"continuous_covariate_keys": "dose"})
    mdata["rna"].obs["dose"] = 0.4
    np.testing.assert_allclose(get_outputs(model, mdata), get_outputs(model), rtol=1e-3)
