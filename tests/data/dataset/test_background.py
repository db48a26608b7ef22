"""Isotype controls, empty droplets and user-specified background levels."""

import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from helpers import TRAIN_OPTIONS, create_model, fit_model, make_mudata
from mudata import MuData

import totalvi as tv
from totalvi.data.dataset._background import build_level_table, estimate_ambient_levels


@pytest.fixture(scope="module")
def staining_data():
    """Antibody 7 has high counts that are all ambient; 8 has a low signal on every cell."""
    mdata = tv.datasets.simulate(
        600, 40, 10, n_isotypes=2, n_ambient_only=1, n_ubiquitous=1, n_empty=500
    )
    return mdata, mdata.uns["empty_droplets"], mdata["prot"].layers["true_signal"] > 0


def test_ambient_distinguishes_ambient_antibody_from_ubiquitous_protein(staining_data, tmp_path):
    mdata, droplets, true_foreground = staining_data
    mdata = make_mudata(mdata["rna"], mdata["prot"])
    tv.tl.fit(mdata, batch_key="batch", ambient=droplets, **TRAIN_OPTIONS).save(tmp_path)
    model = tv.TOTALVI.load(tmp_path, mdata)
    assert (
        (model.get_protein_foreground_probability() > 0.5) == true_foreground
    ).mean().min() > 0.95
    mdata["rna"].obs["batch"] = "new"
    query = tv.tl.map_query(model, mdata, max_epochs=3, **TRAIN_OPTIONS)
    assert (
        (query.get_protein_foreground_probability() > 0.5) == true_foreground
    ).mean().min() > 0.9


def test_background_prior_determines_background_mean(staining_data):
    mdata, _, true_foreground = staining_data
    mean_counts = mdata["prot"].to_df().mean()
    background_prior = {
        "protein7": mean_counts["protein7"],
        "protein8": mean_counts["protein8"] / 7,
    }
    model = fit_model(
        make_mudata(mdata["rna"], mdata["prot"]), {"background_prior": background_prior}, None
    )
    assert ((model.get_protein_foreground_probability() > 0.5) == true_foreground).mean()[
        6:8
    ].min() > 0.95
    actual = model.get_protein_background_mean().mean(0)[6:8]
    np.testing.assert_allclose(actual, list(background_prior.values()), rtol=0.1)


def test_undeclared_control_is_background_despite_nonspecific_binding():
    mdata = tv.datasets.simulate(600, 40, 12, n_isotypes=3, cell_types=3, seed=5)
    protein, has_high_binding = mdata["prot"], (mdata["rna"].obs["cell_type"] == "type2").to_numpy()
    background = protein.layers["true_background"] * (1 + 5 * has_high_binding[:, None])
    protein.X = np.random.default_rng(0).poisson(protein.layers["true_signal"] + background)
    model = fit_model(mdata, {"isotype_controls": ["isotype1", "isotype2"]}, None)
    assert model.background_knowledge["control"].tolist() == [False] * 9 + [True, True, False]
    assert (model.get_protein_foreground_probability()["isotype3"] > 0.5).mean() < 0.02
    actual = model.get_protein_background_mean()[:, -1]
    assert actual[has_high_binding].mean() == pytest.approx(
        background[has_high_binding, -1].mean(), rel=0.25
    )
    table = model.differential_expression(groupby="cell_type", use_field="protein")
    assert not table.loc["isotype3_protein", "is_de"].any()


def test_ambient_formats_give_equal_levels(staining_data):
    mdata, droplets = staining_data[0], staining_data[1]["batch1"]

    def compute_relative_levels(ambient):
        model = create_model(
            make_mudata(mdata["rna"], mdata["prot"]), {"batch_key": "batch", "ambient": ambient}
        )
        table = build_level_table(model.setup.ambient, model.schema)
        return table / table.sum(1, keepdims=True)  # A fit rescales each batch's levels.

    adata = AnnData(droplets.iloc[:, ::-1])
    raw_counts = pd.concat([mdata["prot"].to_df(), adata.to_df(), 0 * droplets])
    means = pd.Series(estimate_ambient_levels(droplets.to_numpy()), droplets.columns)
    expected = compute_relative_levels(droplets)
    for ambient_input in (
        adata,
        MuData({"adt": adata}),
        raw_counts,
        means * 10,
        {"batch1": adata, "batch2": means},
    ):
        np.testing.assert_allclose(compute_relative_levels(ambient_input), expected, rtol=1e-4)


def test_estimate_ambient_levels_ignores_debris():
    rng, rates = np.random.default_rng(0), np.array([0.05, 2, 300])
    counts = rng.poisson(rates * rng.lognormal(-0.045, 0.3, (20_000, 1)))
    counts[:600] += 5_000
    np.testing.assert_allclose(estimate_ambient_levels(counts), rates, rtol=0.1)


@pytest.mark.parametrize(
    ("setup", "message"),
    [
        ({"isotype_controls": "Isotype1"}, "Did you mean 'isotype1'"),
        ({"ambient": pd.DataFrame({"CD3": [1] * 30})}, "none of the proteins"),
        ({"ambient": pd.DataFrame({"protein1": [1, 2]})}, "has 2 droplets"),
        ({"ambient": pd.DataFrame({"protein1": [0.5] * 30})}, "must hold raw counts"),
        ({"ambient": {"batch9": pd.Series({"protein1": 1})}}, "Unknown batch in `ambient`"),
        ({"background_prior": {"protein1": -1}}, "non-negative mean counts"),
    ],
)
def test_invalid_background_arguments_raise(mdata, setup, message):
    with pytest.raises(ValueError, match=message):
        tv.TOTALVI.setup_mudata(mdata, batch_key="batch", **setup)


def test_ambient_dict_selects_each_batch_from_labeled_droplets(mdata):
    counts = np.repeat([2, 9], 30)[:, None] * np.ones((60, 2))
    droplets = AnnData(pd.DataFrame(counts, columns=["protein1", "protein2"]).rename(index=str))
    droplets.obs["batch"] = np.repeat(["batch1", "batch2"], 30)
    setup = {"batch_key": "batch", "ambient": {"batch1": droplets, "batch2": droplets}}
    levels = pd.DataFrame(create_model(mdata, setup).setup.ambient).loc["protein1"]
    assert levels.to_dict() == pytest.approx({"batch1": 2, "batch2": 9}, abs=0.02)
    droplets.obs["batch"] = np.repeat(["batch1", "other"], 30)
    with pytest.raises(ValueError, match="none of 'batch2'"):
        create_model(mdata, setup)


@pytest.mark.parametrize("transpose", [False, True])
def test_background_prior_accepts_a_dataframe(mdata, transpose):
    expected = {"batch2": {"protein1": 3.0, "protein2": 4.0}, "batch1": {"protein2": 5.0}}
    table = pd.DataFrame(expected) if transpose else pd.DataFrame(expected).T
    model = create_model(mdata, {"batch_key": "batch", "background_prior": table})
    assert model.setup.background_prior == expected
