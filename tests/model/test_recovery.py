"""A default fit recovers the simulated ground truth, and known markers in real data."""

import numpy as np
import pytest
from helpers import TRAIN_OPTIONS, fit_model
from sklearn.linear_model import RidgeCV
from sklearn.model_selection import cross_val_score
from sklearn.neighbors import KNeighborsClassifier

import totalvi as tv


def compute_cross_validated_accuracy(latent, labels):
    return cross_val_score(KNeighborsClassifier(15), latent, np.asarray(labels, str)).mean()


@pytest.fixture(scope="module")
def fitted_simulation():
    mdata = tv.datasets.simulate(900, 200, 16, seed=1)
    return mdata, fit_model(mdata, max_epochs=None)


def test_latent_encodes_cell_types_and_trajectory_but_not_batch(fitted_simulation):
    mdata, model = fitted_simulation
    latent, obs = model.get_latent_representation(), mdata["rna"].obs
    assert compute_cross_validated_accuracy(latent, obs["cell_type"]) > 0.97
    assert compute_cross_validated_accuracy(latent, obs["batch"]) < 0.65
    has_pseudotime = obs["pseudotime"].notna()
    assert (
        cross_val_score(RidgeCV(), latent[has_pseudotime], obs["pseudotime"][has_pseudotime]).mean()
        > 0.7
    )


def test_denoising_removes_background(fitted_simulation):
    mdata, model = fitted_simulation
    protein = mdata["prot"]
    signal = protein.layers["true_signal"]
    denoised = model.get_normalized_expression(gene_list=[], return_numpy=True)[1]
    is_foreground = model.get_protein_foreground_probability(return_numpy=True) > 0.5
    has_target = ~protein.var["isotype_control"].to_numpy()
    assert (is_foreground == (signal > 0))[:, has_target].mean() > 0.97
    is_negative = (signal == 0) & has_target
    assert np.median(denoised[is_negative]) < 0.15 * np.median(protein.X[is_negative])
    assert np.median(denoised[signal > 0] / signal[signal > 0]) == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize(
    "config",
    [
        {"recipe": "paper"},
        {"latent_distribution": "normal", "use_observed_lib_size": True},
        {
            "gene_dispersion": "gene-batch",
            "protein_dispersion": "protein-batch",
            "dropout_rate": 0.1,
        },
    ],
)
def test_latent_encodes_cell_types_with_each_config(mdata, config):
    model = fit_model(mdata, max_epochs=80, **config)
    assert (
        compute_cross_validated_accuracy(
            model.get_latent_representation(), mdata["rna"].obs["cell_type"]
        )
        > 0.9
    )


@pytest.mark.parametrize("argument", ["categorical_covariate_keys", "continuous_covariate_keys"])
def test_latent_excludes_registered_covariate(argument):
    mdata = tv.datasets.simulate(
        500, 100, 8, cell_types=3, n_batches=1, effect_fraction=0.3, effect_fold_change=3
    )
    obs = mdata["rna"].obs
    obs["dose"] = 1e6 + 1e4 * obs["condition"].cat.codes.astype(float)
    uncorrected_latent, corrected_latent = (
        fit_model(mdata, setup, max_epochs=None).get_latent_representation()
        for setup in ({}, {argument: "dose"})
    )
    assert compute_cross_validated_accuracy(uncorrected_latent, obs["dose"]) > 0.95
    assert compute_cross_validated_accuracy(corrected_latent, obs["dose"]) < 0.8


def test_fit_recovers_known_markers_in_pbmc10k(read_public_data):
    mdata = read_public_data("pbmc10k.h5mu")
    is_train = (mdata["rna"].obs["split"] == "train").to_numpy()
    train_mdata = mdata[is_train].copy()
    model = tv.tl.fit(train_mdata, **TRAIN_OPTIONS)
    assert -model.get_elbo(mdata[~is_train]) < 1_168
    assert sum(model.get_reconstruction_error(mdata[~is_train]).values()) < 1_152

    tv.tl.denoise(model, train_mdata)
    foreground = (
        train_mdata["prot"]
        .to_df("foreground")
        .groupby(train_mdata["rna"].obs["cell_type"], observed=True)
        .median()
    )
    lineages = ["B cells", "CD4+ T cells", "CD8+ T cells", "CD14+ monocytes"]
    markers = [f"{name}_TotalSeqB" for name in ("CD19", "CD3", "CD4", "CD8a", "CD14")]
    expected_foreground = [[1, 0, 0, 0, 0], [0, 1, 1, 0, 0], [0, 1, 0, 1, 0], [0, 0, 1, 0, 1]]
    np.testing.assert_array_equal(foreground.loc[lineages, markers] > 0.5, expected_foreground)

    archetypes = tv.tl.archetypes(model, inplace=False)
    for lineage, marker in (("B cells", "CD19"), ("NK cells", "CD56"), ("CD8+ T cells", "CD8a")):
        nearest_archetypes = (
            archetypes.distance[train_mdata["rna"].obs["cell_type"] == lineage]
            .mean()
            .nsmallest(2)
            .index
        )
        assert archetypes.scores.loc[nearest_archetypes, f"{marker}_TotalSeqB_protein"].max() > 1.5
