import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from anndata import AnnData
from helpers import (
    TRAIN_OPTIONS,
    create_model,
    make_mudata,
)

import totalvi as tv

FIXTURES = Path(__file__).parents[2] / "fixtures"


@pytest.mark.parametrize("recipe", ["fast", "paper"])
def test_format_1_model_reproduces_stored_results(recipe):
    """The fixtures are never regenerated: they represent users' existing files."""
    with np.load(FIXTURES / "format1" / "cells_and_results.npz") as archive:
        stored = dict(archive)
    obs = pd.DataFrame(
        {key: stored[key] for key in ("batch", "donor", "age")}, index=stored["cells"]
    )
    mdata = make_mudata(
        AnnData(stored["rna"], obs=obs, var=pd.DataFrame(index=stored["genes"])),
        AnnData(stored["protein"], obs=obs[[]], var=pd.DataFrame(index=stored["proteins"])),
    )
    model = tv.TOTALVI.load(FIXTURES / "format1", mdata, prefix=f"{recipe}_")
    mean, variance = model.get_latent_representation(return_dist=True)
    rna, protein = model.get_normalized_expression(
        n_samples=4_096, library_size="latent", given_counts=False
    )
    np.testing.assert_allclose(
        np.hstack([mean, variance]), stored[f"{recipe}_state"], rtol=1e-3, atol=1e-4
    )
    np.testing.assert_allclose(np.hstack([rna, protein]), stored[f"{recipe}_means"], rtol=0.01)
    np.testing.assert_allclose(
        float(model.get_elbo(n_samples=50)), stored[f"{recipe}_elbo"], atol=0.5
    )
    assert len(model.history["elbo_train"]) == 30
    query = tv.tl.map_query(model, mdata["rna"].copy(), max_epochs=1, **TRAIN_OPTIONS)
    assert np.isfinite(query.get_imputed_proteins().values).all(axis=None)


def read_fixture(directory):
    with np.load(FIXTURES / directory / "cells_and_results.npz") as archive:
        stored = dict(archive)
    obs = pd.DataFrame({"batch": stored["batch"]}, index=stored["cells"])
    adata = AnnData(stored["rna"], obs=obs, var=pd.DataFrame(index=stored["genes"]))
    adata.obsm["protein"] = pd.DataFrame(stored["protein"], adata.obs_names, stored["proteins"])
    return adata, stored


def test_checkpoint_of_format_3_resumes(tmp_path, caplog):
    path = shutil.copy(FIXTURES / "format3" / "checkpoint.ckpt", tmp_path)
    setup = {"protein_expression_obsm_key": "protein", "batch_key": "batch"}
    model = create_model(read_fixture("format3")[0], setup, n_hidden=4, n_latent=2)
    model.train(3, checkpoint=path, **TRAIN_OPTIONS)
    expected = torch.load(path, weights_only=True)["state_dict"]["module.log_dispersion"]
    assert "Resuming" in caplog.text
    torch.testing.assert_close(model.module.log_dispersion.data.cpu(), expected)


def test_study_of_format_3_preserves_trials(tmp_path):
    path = shutil.copy(FIXTURES / "format3" / "study.jsonl", tmp_path)
    options = {"protein_expression_obsm_key": "protein", "batch_key": "batch", "max_epochs": 2}
    for trial_count in (2, 3):  # The second call reads the fingerprint that the first one wrote.
        adata = read_fixture("format3")[0]
        trials = tv.tl.tune(adata, n_trials=trial_count, storage=path, **options).trials
        assert len(trials) == trial_count
        assert trials["log_likelihood"][:2].tolist() == pytest.approx([-127.829308, -126.367416])


@pytest.mark.parametrize(("directory", "prefix"), [("format2", "query_"), ("format3", "controls_")])
def test_format_2_and_3_models_reproduce_stored_results(directory, prefix):
    adata, stored = read_fixture(directory)
    model = tv.TOTALVI.load(FIXTURES / directory, adata, prefix=prefix)
    latent_parameters = np.hstack(model.get_latent_representation(return_dist=True))
    means = np.hstack(
        model.get_normalized_expression(n_samples=4_096, library_size="latent", given_counts=False)
    )
    np.testing.assert_allclose(latent_parameters, stored["state"], rtol=1e-3, atol=1e-4)
    np.testing.assert_allclose(means, stored["means"], rtol=0.01)
    np.testing.assert_array_equal(model.imputation_quality, stored["quality"])
