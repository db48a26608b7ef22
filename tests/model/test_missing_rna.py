import numpy as np
import pandas as pd
import pytest
from helpers import TRAIN_OPTIONS, compute_knn_accuracy, create_model, make_mudata, subset_mudata
from mudata import MuData

import totalvi as tv
from totalvi._utils.hdf5 import write_hdf5
from totalvi.cli import main

DESIGN = {"condition_key": "condition", "donor_key": "donor"}


def select_proteins(mdata, rows=slice(None)):
    protein = mdata["prot"][rows].copy()
    protein.obs = mdata["rna"].obs.loc[protein.obs_names]
    return MuData({"prot": protein})


@pytest.fixture(scope="module")
def mosaic(experiment):
    """A model whose third batch has no RNA, and the mask of that batch."""
    lacks_rna = (experiment["rna"].obs["batch"] == "batch3").to_numpy()
    samples = {
        "cite": subset_mudata(experiment, ~lacks_rna),
        "adt": select_proteins(experiment, lacks_rna),
    }
    mdata = tv.io.concat(samples, batch_key="run")
    return tv.tl.fit(mdata, batch_key="batch", **TRAIN_OPTIONS), experiment.obs_names[lacks_rna]


def test_batch_without_rna_is_embedded_and_its_genes_are_imputed(mosaic, experiment):
    model, names = mosaic
    mdata, is_imputed = model.adata, model.adata.obs["rna_imputed"].to_numpy()
    assert set(mdata.obs_names[is_imputed]) == set(names)
    latent, types = mdata.obsm["X_totalvi"], mdata["prot"].obs["cell_type"][mdata.obs_names]
    assert (
        compute_knn_accuracy(
            latent[~is_imputed], types[~is_imputed], latent[is_imputed], types[is_imputed]
        )
        > 0.9
    )
    imputed = np.log(
        model.get_normalized_expression(indices=names)[0].groupby(types, observed=True).mean()
    )
    counts = experiment["rna"][names].to_df().astype(float).groupby(types, observed=True).sum() + 1
    expected = np.log(counts.div(counts.sum(axis=1), axis=0)).to_numpy(float)
    assert (
        np.corrcoef(
            (imputed - imputed.mean()).to_numpy().ravel(), (expected - expected.mean(0)).ravel()
        )[0, 1]
        > 0.7
    )


def test_missing_rna_is_in_no_likelihood_or_statistic(mosaic):
    model, names = mosaic
    with_rna = model.obs_names.difference(names)
    assert model.get_reconstruction_error(indices=names)["reconst_loss_gene"] == 0
    assert model.get_latent_library_size(indices=names).min() > 0.5 * np.median(
        model.adata["rna"].X.sum(1).tolist()
    )
    statistics = model.get_predictive_statistics(n_samples=2).groupby("modality")["n_cells"].max()
    assert statistics.to_dict() == {"protein": 1_200, "rna": len(with_rna)}
    options = {"groupby": "cell_type", "group1": "type1", "use_field": "rna"}
    actual, expected = (
        model.differential_expression(**options, subset_idx=rows) for rows in (None, with_rna)
    )
    columns = ["lfc_median", "raw_mean1", "non_zeros_proportion2", "n_cells1"]
    np.testing.assert_allclose(actual.loc[expected.index, columns], expected[columns], atol=1e-4)
    rna = model.adata[with_rna].copy()
    actual, expected = (
        tv.tl.compare_conditions(model, data, adjust_batches=False, **DESIGN).loc[
            expected.index, "lfc"
        ]
        for data in (None, rna)
    )
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_tools_cover_cells_without_rna(mosaic):
    model, names = mosaic
    mdata = model.adata.copy()
    tv.pp.filter_cells(mdata, batch_key="batch")
    tv.tl.denoise(model, mdata)
    assert np.isfinite(mdata["prot"][names].layers["denoised"]).all()
    assert tv.tl.antibody_qc(model, depths=(), inplace=False)["batch"].nunique() == 3


def test_stray_protein_rows_are_kept_only_on_request(mdata):
    stray = make_mudata(mdata["rna"][10:], select_proteins(mdata)["prot"])
    assert len(create_model(stray).obs_names) == 230
    kept = create_model(stray, {"batch_key": "batch", "keep_protein_only": True})
    assert set(kept.obs_names[kept.is_rna_imputed]) == set(mdata.obs_names[:10])


def test_query_without_rna_maps_onto_a_reference_with_rna(model, mdata):
    query, types = select_proteins(mdata), mdata["rna"].obs["cell_type"]
    mapped = tv.tl.map_query(model, query, **TRAIN_OPTIONS)
    assert (
        compute_knn_accuracy(
            model.get_latent_representation(), types, query.obsm["X_totalvi"], types
        )
        > 0.8
    )
    assert query.obs["rna_imputed"].all()
    assert np.isfinite(mapped.get_normalized_expression()[0]).all(axis=None)


def test_data_without_any_rna_goes_through_the_tools(experiment, tmp_path):
    mdata = select_proteins(experiment)
    model = tv.tl.fit(mdata, batch_key="batch", **TRAIN_OPTIONS)
    tv.tl.denoise(model)
    protein = mdata["prot"]
    assert (
        (protein.layers["foreground"] > 0.5) == (protein.layers["true_signal"] > 0)
    ).mean() > 0.95
    assert set(tv.tl.markers(model, groupby="cell_type")["modality"]) == {"protein"}
    assert set(tv.tl.compare_conditions(model, **DESIGN)["modality"]) == {"protein"}
    model.save(tmp_path)
    np.testing.assert_array_equal(
        tv.TOTALVI.load(tmp_path, mdata).get_latent_representation(), mdata.obsm["X_totalvi"]
    )


def test_command_fits_proteins_alone_and_maps_onto_the_result(mdata, tmp_path):
    write_hdf5(tmp_path / "adt.h5mu", select_proteins(mdata))
    arguments = [
        "run",
        str(tmp_path / "adt.h5mu"),
        "--max-epochs",
        "10",
        "--quiet",
        "--traceback",
        "--out",
    ]
    assert main([*arguments, str(tmp_path / "first"), "--labels-key", "cell_type"]) == 0
    assert (
        main([*arguments, str(tmp_path / "second"), "--reference", str(tmp_path / "first/model")])
        == 0
    )
    cells = pd.read_csv(tmp_path / "second/cells.csv")
    assert (cells["cell_type_predicted"] == cells["cell_type"]).mean() > 0.7


def test_command_maps_rna_alone_onto_a_reference_and_imputes_its_proteins(model, mdata, tmp_path):
    model.save(tmp_path / "reference")
    write_hdf5(tmp_path / "rna.h5ad", mdata["rna"])
    options = ["--reference", str(tmp_path / "reference"), "--no-filter", "--quiet", "--traceback"]
    assert main(["run", str(tmp_path / "rna.h5ad"), *options, "--out", str(tmp_path / "out")]) == 0
    imputed = tv.io.read(tmp_path / "out/results.h5mu")["prot"].to_df("imputed")
    assert tv.metrics.imputation_correlation(imputed, mdata["prot"].to_df()).median() > 0.6
