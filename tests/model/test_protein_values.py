"""Denoised proteins and foreground calls, against simulated antibodies with known ground truth."""

import anndata
import mudata
import numpy as np
import pandas as pd
import pytest
from helpers import TRAIN_OPTIONS, make_mudata, to_dense_frame

import totalvi as tv

CELL_COUNT = 900


@pytest.fixture(scope="module")
def fitted_panel():
    """Return a MuData whose second batch has twice the protein depth, and its fitted model."""
    simulated = tv.datasets.simulate(CELL_COUNT, 80, 10, cell_types=[1, 1, 1], seed=4)
    rng, obs = np.random.default_rng(0), simulated["rna"].obs
    cell_type = obs["cell_type"].cat.codes.to_numpy()
    obs["is_rare"] = rng.random(CELL_COUNT) < 0.02
    means = {
        "congenic": np.where(obs["is_rare"], 150, 8),
        "host": np.where(obs["is_rare"], 8, 150),
        "failed": 5,
        "CD45": 60,
        "trimodal": np.array([5, 60, 600])[cell_type],
        "marker": np.array([70, 6, 6])[cell_type],
    }
    depth = np.where(obs["batch"] == "batch2", 2, 1)
    antibody_counts = {
        name: rng.negative_binomial(8, 8 / (8 + mean * depth)) for name, mean in means.items()
    }
    counts = to_dense_frame(simulated["prot"]).assign(**antibody_counts).astype(np.float32)
    mdata = make_mudata(simulated["rna"], anndata.AnnData(counts))
    tv.pp.annotate_antibodies(mdata)
    return mdata, tv.tl.fit(mdata, batch_key="batch", **TRAIN_OPTIONS)


def get_foreground_fractions(model, **options):
    return (model.get_protein_foreground_probability(**options) > 0.5).mean()


def select_first_type(mdata):
    return mdata[(mdata["rna"].obs["cell_type"] == "type1").to_numpy()].copy()


@pytest.mark.parametrize("transform_batch", [None, "batch1", ["batch1", "batch2"]])
def test_denoise_preserves_protein_only_differences(fitted_panel, transform_batch):
    mdata, model = fitted_panel
    is_rare = mdata["rna"].obs["is_rare"].to_numpy()
    level, probability = tv.tl.denoise(model, transform_batch=transform_batch, inplace=False)
    is_correct = ((probability["congenic"] > 0.5) == is_rare) & (
        (probability["host"] > 0.5) != is_rare
    )
    assert is_correct[is_rare].mean() > 0.9
    assert is_correct[~is_rare].mean() > 0.99
    assert level["congenic"][is_rare].median() > 20 * level["host"][is_rare].median()


def test_write_denoised_conditions_on_counts(fitted_panel, tmp_path):
    model = fitted_panel[1]
    tv.tl.write_denoised(model, tmp_path / "denoised.h5mu")
    actual = mudata.read_h5mu(tmp_path / "denoised.h5mu")["prot"].X
    np.testing.assert_allclose(actual, model.get_denoised_proteins()[0], rtol=1e-3, atol=1e-3)
    assert not np.allclose(actual, model.get_denoised_proteins(given_counts=False)[0], rtol=0.1)


def test_failed_antibody_is_background_and_pan_leukocyte_marker_is_signal(fitted_panel):
    fractions = get_foreground_fractions(fitted_panel[1])
    assert fractions["failed"] < 0.02
    assert fractions["CD45"] > 0.98
    table = fitted_panel[1].get_background_table().query("is_undetermined")
    assert set(table["protein"]) & {"CD45", "failed", "marker", "trimodal"} == {"CD45"}


def test_middle_mode_is_foreground(fitted_panel):
    mdata, model = fitted_panel
    is_foreground = model.get_protein_foreground_probability()["trimodal"] > 0.5
    fractions = is_foreground.groupby(mdata["rna"].obs["cell_type"]).mean()
    np.testing.assert_allclose(fractions, [0, 1, 1], atol=0.03)


def test_subset_inherits_background_of_full_fit(fitted_panel, tmp_path, caplog):
    mdata, model = fitted_panel
    select_first_type(mdata).write_h5mu(tmp_path / "subset.h5mu")
    subset = mudata.read_h5mu(tmp_path / "subset.h5mu")
    expected = get_foreground_fractions(model, adata=subset)
    tv.tl.fit(subset, batch_key="batch", **TRAIN_OPTIONS).save(tmp_path / "model")
    assert "subset of an earlier fit" in caplog.text
    refitted = tv.TOTALVI.load(tmp_path / "model", subset)
    np.testing.assert_allclose(get_foreground_fractions(refitted), expected, atol=0.1)
    assert expected["marker"] > 0.95


@pytest.mark.parametrize("change", ["record", "counts"])
def test_subset_does_not_inherit_after_record_or_counts_change(fitted_panel, change, caplog):
    subset = select_first_type(fitted_panel[0])
    if change == "record":
        del subset["prot"].uns["totalvi_background"]
    else:
        subset["prot"].X = subset["prot"].X * 2
    tv.tl.fit(subset, batch_key="batch", max_epochs=2, **TRAIN_OPTIONS)
    assert "subset of an earlier fit" not in caplog.text


@pytest.mark.parametrize("is_subset", [False, True])
def test_repeated_fit_returns_identical_model(fitted_panel, is_subset):
    mdata = select_first_type(fitted_panel[0]) if is_subset else fitted_panel[0].copy()
    if not is_subset:
        del mdata["prot"].uns["totalvi_background"]
    first, second = (
        tv.tl.fit(mdata, batch_key="batch", max_epochs=2, **TRAIN_OPTIONS) for _ in range(2)
    )
    pd.testing.assert_frame_equal(first.get_background_table(), second.get_background_table())
    pd.testing.assert_frame_equal(*(model.get_denoised_proteins()[0] for model in (first, second)))


def test_differential_expression_excludes_background_from_levels(fitted_panel):
    table = fitted_panel[1].differential_expression(groupby="cell_type", use_field="protein")
    levels = table.loc["marker_protein"].set_index("group1")["scale1"]
    assert levels[["type2", "type3"]].max() < 0.02 * levels["type1"]


def test_query_uses_its_own_empty_droplets(fitted_panel):
    query = select_first_type(fitted_panel[0])
    query["rna"].obs["batch"] = "query"
    ambient = to_dense_frame(fitted_panel[0]["prot"]).quantile(0.15)
    ambient[["marker", "host", "CD45"]] = 6.0, 8.0, 6.0
    mapped = tv.tl.map_query(fitted_panel[1], query, ambient=ambient, max_epochs=3, **TRAIN_OPTIONS)
    table = mapped.get_background_table().query("protein == 'CD45'").set_index("batch")
    assert table["is_undetermined"].to_dict() == {"batch1": True, "batch2": True, "query": False}
    assert get_foreground_fractions(mapped)[["CD45", "marker"]].min() > 0.9
