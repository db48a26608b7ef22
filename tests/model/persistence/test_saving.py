from pathlib import Path

import anndata
import mudata
import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from helpers import (
    TRAIN_OPTIONS,
    convert_to_anndata,
    create_model,
    fit_model,
    get_outputs,
    make_mudata,
)

import totalvi as tv


def test_load_restores_saved_model(model, mdata, model_directory):
    loaded = tv.TOTALVI.load(model_directory, mdata)
    np.testing.assert_array_equal(get_outputs(loaded), get_outputs(model))
    np.testing.assert_array_equal(loaded.validation_indices, model.validation_indices)
    assert loaded.history.keys() == model.history.keys()
    pd.testing.assert_frame_equal(
        loaded.history["elbo_validation"], model.history["elbo_validation"]
    )
    loaded.train(1, **TRAIN_OPTIONS)
    assert len(loaded.history["elbo_train"]) == len(model.history["elbo_train"]) + 1


def test_load_requires_no_data_and_file_has_no_barcodes(model, mdata, model_directory):
    loaded = tv.TOTALVI.load(model_directory)
    np.testing.assert_array_equal(get_outputs(loaded, mdata), get_outputs(model))
    with pytest.raises(ValueError, match="loaded without data"):
        loaded.get_latent_representation()
    assert b"cell17" not in (model_directory / "model.npz").read_bytes()
    assert tv.TOTALVI.load_registry(model_directory)["setup_args"]["batch_key"] == "batch"


def test_load_accepts_reordered_data_with_extra_batch(model, mdata, model_directory):
    reordered = make_mudata(mdata["rna"][::-1, ::-1], mdata["prot"][:, ::-1])
    batch = reordered["rna"].obs["batch"].cat.set_categories(["batch3", "batch2", "batch1"])
    reordered["rna"].obs["batch"] = batch.where(np.arange(240) >= 10, "batch3")
    loaded = tv.TOTALVI.load(model_directory, reordered)
    assert loaded.validation_indices is None
    actual = loaded.get_normalized_expression(indices=range(10, 240))[1]
    pd.testing.assert_frame_equal(
        actual, model.get_normalized_expression()[1].loc[actual.index], rtol=1e-4
    )
    with pytest.raises(ValueError, match="not fitted on 'batch3'"):
        loaded.get_normalized_expression()


@pytest.mark.parametrize("convert", [lambda mdata: mdata, convert_to_anndata])
def test_save_anndata_round_trips_with_all_options(mdata, tmp_path, convert):
    mdata["rna"].obs["age"] = np.arange(240.0)
    mdata["prot"].var_names = ["TCRγ/δ", *mdata["prot"].var_names[1:]]
    setup = {
        "batch_key": "batch",
        "categorical_covariate_keys": "donor",
        "continuous_covariate_keys": "age",
    }
    data = convert(make_mudata(mdata["rna"], mdata["prot"]))
    if isinstance(data, AnnData):
        data.uns["names"] = list(data.obsm["protein_expression"])
        data.obsm["protein_expression"] = data.obsm["protein_expression"].to_numpy()
        setup["protein_names_uns_key"] = "names"
    model = fit_model(
        data, setup, recipe="paper", gene_dispersion="gene-batch", n_latent=np.int64(5)
    )
    model.save(tmp_path, prefix="a_", save_anndata=True)
    loaded = tv.TOTALVI.load(tmp_path, prefix="a_")
    assert loaded.schema == model.schema
    np.testing.assert_array_equal(get_outputs(loaded), get_outputs(model))


def test_failed_or_rejected_save_preserves_existing_file(model, model_directory, monkeypatch):
    original_bytes = (model_directory / "model.npz").read_bytes()
    with pytest.raises(ValueError, match="overwrite=True"):
        model.save(model_directory)

    def raise_disk_full(path, *_, **__):
        Path(path).write_bytes(b"half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(np, "savez", raise_disk_full)
    with pytest.raises(OSError, match="Insufficient disk space"):
        model.save(model_directory, overwrite=True)
    assert [(path.name, path.read_bytes()) for path in model_directory.iterdir()] == [
        ("model.npz", original_bytes)
    ]


@pytest.mark.parametrize("convert", [lambda mdata: mdata, convert_to_anndata])
def test_save_anndata_keeps_names_with_slashes_and_sparse_frames(mdata, tmp_path, convert):
    mdata["prot"].var_names = ["TCRγ/δ", *mdata["prot"].var_names[1:]]
    mdata["rna"].obs["batch"] = np.tile(["CD4/d0", "CD4/d1"], 120)
    mdata["rna"].obs["CD4/CD8"] = np.arange(240.0)
    mdata["rna"].obsm["sparse_frame"] = mdata["rna"].to_df()
    data = convert(make_mudata(mdata["rna"], mdata["prot"]))
    model = create_model(data)
    model.save(tmp_path, save_anndata=True, compression="gzip")
    loaded = tv.TOTALVI.load(tmp_path)
    assert loaded._get_cells().schema.batches == ["CD4/d0", "CD4/d1"]
    np.testing.assert_array_equal(loaded.data_registry("proteins"), model.data_registry("proteins"))
    rna, loaded_rna = (
        container if isinstance(container, AnnData) else container["rna"]
        for container in (data, loaded.adata)
    )
    np.testing.assert_array_equal(loaded_rna.obs["CD4/CD8"], np.arange(240.0))
    np.testing.assert_array_equal(loaded_rna.obsm["sparse_frame"], rna.X.toarray())
    assert isinstance(rna.obsm["sparse_frame"].dtypes.iloc[0], pd.SparseDtype)
    assert rna.obs["batch"].dtype == "str"


@pytest.mark.parametrize(
    ("convert", "save_anndata", "expected_names"),
    [
        (lambda mdata: mdata, False, {"model.npz"}),
        (lambda mdata: mdata, True, {"model.npz", "mdata.h5mu"}),
        (convert_to_anndata, False, {"model.npz"}),
        (convert_to_anndata, True, {"model.npz", "adata.h5ad"}),
    ],
)
def test_overwrite_deletes_previously_saved_data(
    model, mdata, tmp_path, convert, save_anndata, expected_names
):
    for prefix in (None, "other_"):
        model.save(tmp_path, prefix, save_anndata=True)
    create_model(convert(mdata)).save(str(tmp_path), save_anndata=save_anndata, overwrite=True)
    other_names = {"other_model.npz", "other_mdata.h5mu"}
    assert {path.name for path in tmp_path.iterdir()} == expected_names | other_names
    model.save(tmp_path, overwrite=True)
    assert {path.name for path in tmp_path.iterdir()} == {"model.npz"} | other_names


@pytest.mark.parametrize("was_saved_with_data", [False, True])
def test_overwrite_preserves_user_written_data(model, mdata, tmp_path, was_saved_with_data):
    model.save(tmp_path, save_anndata=was_saved_with_data)
    mdata.obs["annotation"] = 1
    mdata.write(tmp_path / "mdata.h5mu")
    with pytest.raises(ValueError, match="not the data that was saved"):
        model.save(tmp_path, overwrite=True, save_anndata=True)
    model.save(tmp_path, overwrite=True)
    assert "annotation" in mudata.read_h5mu(tmp_path / "mdata.h5mu").obs


@pytest.mark.parametrize(
    "open_backed",
    [
        lambda path: tv.io.read(path, backed=True),
        lambda path: anndata.read_h5ad(path, backed="r"),
        anndata.experimental.read_lazy,
    ],
)
def test_outputs_do_not_replace_backing_file(model, mdata, tmp_path, open_backed):
    create_model(convert_to_anndata(mdata)).save(tmp_path, save_anndata=True)
    data_path = tmp_path / "adata.h5ad"
    expected_bytes = data_path.read_bytes()
    backed = open_backed(data_path)
    create_model(backed).save(tmp_path, overwrite=True)
    (tmp_path / "link.h5mu").hardlink_to(data_path)
    with pytest.raises(ValueError, match="would be overwritten"):
        tv.tl.write_denoised(model, tmp_path / "link.h5mu", backed, overwrite=True)
    assert data_path.read_bytes() == expected_bytes
