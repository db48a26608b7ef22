import numpy as np
import pytest
from helpers import fit_model, make_mudata
from scipy import stats

import totalvi as tv
from totalvi.model.differential._replicates import convert_to_normal_error

ARMS = {"groupby": "arm", "group1": "first", "subset_idx": "cell_type == 'type1'"}


@pytest.fixture(scope="module")
def donor_model():
    """A model of eight donors who differ in every gene, in two arms with no true difference."""
    mdata, rng = (
        tv.datasets.simulate(1_600, 120, 8, cell_types=2, n_batches=1),
        np.random.default_rng(0),
    )
    rna, donors = mdata["rna"], np.arange(1_600) % 8
    fractions = rng.uniform(0.3, 1, (8, 120))
    fractions[1, rna.X.mean(0).argmax()] = 0.02
    rna.X = rng.binomial(rna.X.toarray().astype(int), fractions[donors])
    rna.obs = rna.obs[["cell_type"]].assign(
        patient=[f"P{donor}" for donor in donors], arm=np.where(donors < 4, "first", "second")
    )
    return fit_model(make_mudata(rna, mdata["prot"]), {"sample_key": "patient"}, 10)


def test_donor_variation_is_no_difference_between_arms(donor_model):
    assert not donor_model.differential_expression(**ARMS)["is_de"].any()
    assert donor_model.differential_expression(**ARMS, sample_key=False)["is_de"].sum() > 10


def test_markers_keep_their_power_when_donors_are_shared(donor_model):
    by_donor, by_cell = (
        donor_model.differential_expression(groupby="cell_type", group1="type1", sample_key=key)
        for key in ("patient", False)
    )
    markers = by_cell.query("is_de and abs(lfc_median) > 0.7").index
    assert len(markers) > 10
    assert by_donor["is_de"][markers].mean() > 0.95


@pytest.mark.parametrize("name", ["mouse_id", "tube"])
def test_sample_column_is_detected_without_a_key(donor_model, name, caplog):
    mdata = make_mudata(donor_model.adata["rna"], donor_model.adata["prot"])
    mdata["rna"].obs = mdata["rna"].obs.rename(columns={"patient": name})
    assert not donor_model.differential_expression(mdata, **ARMS)["is_de"].any()
    assert f"obs[{name!r}] are the replicates" in caplog.text


def test_clusters_are_not_taken_for_samples(model, mdata):
    obs = mdata["rna"].obs
    obs["lineage"] = obs["cell_type"].isin(["type1", "type2"])
    actual, expected = (
        model.differential_expression(mdata, "lineage", sample_key=key) for key in (None, False)
    )
    assert actual.equals(expected)


def test_interval_between_two_batches_holds_the_ratio_of_counts(donor_model):
    mdata = make_mudata(donor_model.adata["rna"], donor_model.adata["prot"])
    model, rna = fit_model(mdata, {"batch_key": "patient"}, 10), mdata["rna"]
    table = model.differential_expression(None, "patient", "P0", "P1", use_field="rna").loc[
        rna.var_names
    ]
    means = np.stack([rna.X[index::8].mean(0) for index in range(2)]).clip(min=1e-3)
    expected = np.subtract(*np.log2(means / means.sum(1, keepdims=True)))
    is_covered = (table["lfc_lower"] < expected) & (expected < table["lfc_upper"])
    assert expected.max() > 4
    assert is_covered[means.mean(0) >= 1].all()
    assert table["note"].str.contains("different batches; no replicates").all()


def test_normal_error_reproduces_the_tail_of_students_t():
    scores, dof = np.array([1.0, 3, 8, 30]), np.array([4.0, 10, 6, 20])
    actual = scores / convert_to_normal_error(scores, np.ones(4), dof)
    np.testing.assert_allclose(actual, stats.norm.isf(stats.t.sf(scores, dof)), rtol=0.02)
