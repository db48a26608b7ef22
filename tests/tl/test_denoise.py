import re
from pathlib import Path

import anndata
import matplotlib.pyplot as plt
import mudata
import numpy as np
import pytest
from helpers import (
    TRAIN_OPTIONS,
    convert_to_anndata,
    copy_with_value,
    make_mudata,
)
from scipy import stats

import totalvi as tv

FIT_OPTIONS = {"batch_key": "batch", "max_epochs": 3, **TRAIN_OPTIONS}


def test_denoise_never_overwrites_counts(mdata):
    mdata["prot"].layers["counts"] = mdata["prot"].X.copy()
    model = tv.tl.fit(mdata, protein_layer="counts", **FIT_OPTIONS)
    with pytest.raises(ValueError, match="holds the protein counts"):
        tv.tl.denoise(model, mdata, key_added="counts")
    assert tv.tl.denoise(model, inplace=False)[0].shape == (240, 8)
    assert "denoised" not in mdata["prot"].layers


def test_denoise_results_round_trip_through_files(mdata, tmp_path):
    adata = convert_to_anndata(mdata)
    for data, name in ((mdata, "cells.h5mu"), (adata, "cells.h5ad")):
        tv.tl.denoise(tv.tl.fit(data, **FIT_OPTIONS))
        with anndata.settings.override(allow_write_nullable_strings=True):
            data.write(tmp_path / name)
    np.testing.assert_array_equal(
        mudata.read_h5mu(tmp_path / "cells.h5mu")["prot"].layers["denoised"],
        anndata.read_h5ad(tmp_path / "cells.h5ad").obsm["denoised"],
    )


def test_denoise_rejects_proteins_renamed_after_fit(mdata):
    model = tv.tl.fit(mdata, **FIT_OPTIONS)
    mdata["prot"].var_names += "_ADT"
    with pytest.raises(ValueError, match="renamed"):
        tv.tl.denoise(model)


def test_denoise_updates_foreground_probability_by_bayes_rule(model, mdata):
    mdata = copy_with_value(mdata, "prot", 0, 0, np.nan)
    counts = mdata["prot"].to_df().to_numpy()
    posterior_samples = model.get_likelihood_parameters(mdata, n_samples=200, give_mean=False)
    shape = posterior_samples["protein_dispersions"]
    background, foreground = (
        stats.nbinom.pmf(counts, shape, shape / (shape + posterior_samples[name]))
        for name in ("background_mean", "foreground_mean")
    )
    prior = posterior_samples["background_probability"]
    expected = ((1 - prior) * foreground / ((1 - prior) * foreground + prior * background)).mean(0)
    tv.tl.denoise(model, mdata, given_counts=True)
    actual = mdata["prot"].layers["foreground"]
    assert actual[0, 0] == pytest.approx(1 - prior[:, 0, 0].mean(), abs=0.05)  # Unmeasured.
    assert np.nanmean(abs(actual - expected)) < 0.25 * np.nanmean(abs(1 - prior.mean(0) - expected))


@pytest.mark.filterwarnings("ignore::FutureWarning")  # muon passes deprecated scanpy arguments.
def test_documented_muon_call_plots_the_protein_that_shares_a_gene_name(mdata):
    import muon

    for modality in mdata.mod.values():
        modality.var_names = ["CD4", *modality.var_names[1:]]
    mdata = make_mudata(mdata["rna"], mdata["prot"])
    mdata.obsm["X_umap"] = np.random.default_rng(0).random((240, 2))
    denoised = mdata["prot"].layers["denoised"] = np.random.default_rng(1).random((240, 8))
    counts = mdata["prot"].X.copy()
    documentation = (Path(__file__).parents[2] / "docs" / "plots.md").read_text()
    call = re.search(r"^(muon\.pl\.embedding\(.*)\)$", documentation, re.MULTILINE)[1]
    plt.switch_backend("agg")
    axes = eval(f"{call}, show=False)", {"muon": muon, "mdata": mdata})
    np.testing.assert_allclose(axes.collections[0].get_array(), np.sort(denoised[:, 0]))
    np.testing.assert_array_equal(mdata["prot"].X, counts)
    plt.close(axes.figure)
