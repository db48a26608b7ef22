import numpy as np
import pandas as pd
import pytest
from helpers import TRAIN_OPTIONS, convert_to_anndata, fit_model, get_outputs, make_mudata
from mudata import MuData

import totalvi as tv
from totalvi.data.dataset import _reader

FIT_OPTIONS = {"batch_key": "batch", "max_epochs": 3, **TRAIN_OPTIONS}


def test_fit_matches_the_class_interface(mdata):
    model = tv.tl.fit(mdata, n_latent=5, seed=3, **FIT_OPTIONS)
    np.testing.assert_array_equal(
        get_outputs(model), get_outputs(fit_model(mdata, n_latent=5, seed=3))
    )
    np.testing.assert_array_equal(mdata.obsm["X_totalvi"], model.get_latent_representation())


def test_fit_uses_highly_variable_genes(mdata):
    mdata["rna"].var["highly_variable"] = np.arange(60) % 2 == 0
    subset = make_mudata(mdata["rna"][:, ::2], mdata["prot"])
    np.testing.assert_array_equal(
        get_outputs(tv.tl.fit(mdata, **FIT_OPTIONS), mdata), get_outputs(fit_model(subset))
    )
    assert len(tv.tl.fit(mdata, use_highly_variable=False, **FIT_OPTIONS).schema.genes) == 60


def test_fit_rejects_misspelled_argument(mdata):
    with pytest.raises(ValueError, match="Did you mean 'max_epochs'"):
        tv.tl.fit(mdata, max_epoch=3)


def test_fit_and_denoise_align_results_by_name(mdata):
    misaligned = MuData({"prot": mdata["prot"][::-1].copy(), "rna": mdata["rna"][5:].copy()})
    model = tv.tl.fit(misaligned, **FIT_OPTIONS)
    assert list(model.get_latent_representation().index) == list(misaligned.obs_names[:-5])
    latent = pd.DataFrame(misaligned.obsm["X_totalvi"], index=misaligned.obs_names)
    assert latent.loc[mdata.obs_names[:5]].isna().all().all()
    np.testing.assert_allclose(
        latent.loc[mdata.obs_names[5:]], model.get_latent_representation(mdata[5:]), rtol=1e-4
    )

    reordered = make_mudata(mdata["rna"], mdata["prot"][::-1, ::-1])
    tv.tl.denoise(model, reordered)
    expected = {
        "denoised": model.get_normalized_expression(mdata)[1],
        "foreground": model.get_protein_foreground_probability(mdata),
    }
    for layer, table in expected.items():
        np.testing.assert_allclose(
            reordered["prot"].to_df(layer).loc[table.index, table.columns], table, rtol=1e-4
        )


def test_fit_never_overwrites_counts(mdata):
    with pytest.raises(ValueError, match="holds the protein counts"):
        tv.tl.fit(convert_to_anndata(mdata), key_added="protein_expression")


def test_fit_reads_counts_once(mdata, monkeypatch):
    calls, read_genes = [], _reader.read_genes

    def record_call(*args, **kwargs):
        calls.append(args)
        return read_genes(*args, **kwargs)

    monkeypatch.setattr(_reader, "read_genes", record_call)
    tv.tl.fit(mdata, batch_key="batch", max_epochs=1, **TRAIN_OPTIONS)
    assert len(calls) == 1
