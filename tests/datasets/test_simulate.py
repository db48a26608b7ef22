import numpy as np
import pytest

import totalvi as tv


@pytest.fixture(scope="module")
def large_mdata():
    return tv.datasets.simulate(8_000, 300, 24, n_donors=40, effect_fraction=0.2)


def test_simulate_is_determined_by_seed():
    first, same_seed, other_seed = (
        tv.datasets.simulate(50, 20, 4, seed=seed)["rna"].to_df() for seed in (1, 1, 2)
    )
    assert first.equals(same_seed)
    assert not first.equals(other_seed)


def test_simulate_protein_counts_are_poisson_around_ground_truth(large_mdata):
    protein = large_mdata["prot"]
    expected = protein.layers["true_signal"] + protein.layers["true_background"]
    residuals = (protein.X - expected) / np.sqrt(expected)
    assert residuals.mean() == pytest.approx(0, abs=0.01)
    assert residuals.std() == pytest.approx(1, abs=0.01)
    np.testing.assert_array_equal(
        protein.layers["true_signal"].max(0) == 0, protein.var["isotype_control"]
    )


@pytest.mark.parametrize("modality", ["rna", "prot"])
def test_simulate_fold_changes_match_effect_log2(large_mdata, modality):
    adata = large_mdata[modality]
    means = (
        adata.to_df("true_signal" if modality == "prot" else None)
        .groupby(large_mdata["rna"].obs["condition"], observed=True)
        .mean()
    )
    actual_effects, expected_effects = (
        np.log2(means.loc["case"] / means.loc["control"]),
        adata.var["effect_log2"],
    )
    assert set(expected_effects.abs()) == {0, 1}
    for expected, actual in actual_effects.groupby(expected_effects):
        assert actual.median() == pytest.approx(expected, abs=0.15)


def test_simulate_markers_are_highest_in_their_cell_type(large_mdata):
    rna = large_mdata["rna"]
    counts = rna.to_df()
    fractions = (
        counts.div(counts.sum(axis=1), axis=0).groupby(rna.obs["cell_type"], observed=True).mean()
    )
    markers = rna.var["marker_of"].dropna().astype(str)
    assert (fractions[markers.index].idxmax().astype(str) == markers).mean() > 0.95


def test_simulate_matches_cell_type_proportions():
    obs = tv.datasets.simulate(5_000, 5, 2, cell_types=[0.9, 0.09, 0.01])["rna"].obs
    np.testing.assert_allclose(
        obs["cell_type"].value_counts(normalize=True), [0.9, 0.09, 0.01], atol=0.01
    )


@pytest.mark.parametrize(
    "arguments", [{"n_cells": 0}, {"n_cells": 10**9}, {"n_isotypes": 99}, {"cell_types": [1, -1]}]
)
def test_simulate_rejects_invalid_sizes(arguments):
    with pytest.raises(ValueError, match=r"must be|limit"):
        tv.datasets.simulate(**arguments)
