import numpy as np
import pytest
from helpers import copy_with_value, fit_model, make_mudata

import totalvi as tv

KEYS = {"condition_key": "condition", "donor_key": "donor"}


@pytest.fixture(scope="module")
def study():
    mdata = tv.datasets.simulate(
        900, 110, 16, cell_types=[50, 45, 5], n_batches=1, n_donors=6, effect_fold_change=3, seed=4
    )
    mdata["rna"].var["modeled"] = np.arange(110) < 60
    return fit_model(mdata, {"batch_key": "donor", "gene_mask_key": "modeled"}, None)


def test_planted_effects_are_found_in_all_genes_although_each_donor_is_a_batch(study, caplog):
    table = tv.tl.compare_conditions(study, groupby="cell_type", **KEYS)
    assert (table["comparison"] == "case vs control").all()
    assert (table["note"][table["group"] == "type3"] == "too few donors").all()
    assert "Could not test 'type3'" in caplog.text
    for name, modality in (("rna", "rna"), ("prot", "protein")):
        rows = table[(table["modality"] == modality) & table["pvalue"].notna()]
        rows = rows[rows["note"] != "background only"]
        truth = study.adata[name].var["effect_log2"][rows["feature"]].to_numpy()
        assert rows["is_de"][truth != 0].mean() > 0.7
        assert rows["is_de"][truth == 0].sum() <= 1
        assert np.median(abs(rows["lfc"] - truth)[truth != 0]) < 0.4
    assert table.query("is_de and modality == 'rna'").index.isin(study.schema.genes).mean() < 1


def test_deeper_sequencing_and_more_background_in_cases_are_no_effect(study):
    protein, rng = study.adata["prot"], np.random.default_rng(0)
    is_case = (study.adata["rna"].obs["condition"] == "case").to_numpy()[:, None]
    signal = protein.layers["true_signal"] / 2 ** (is_case * protein.var["effect_log2"].to_numpy())
    rates = (signal + protein.layers["true_background"] * (1 + 2 * is_case)) * (1 + is_case)
    mdata = copy_with_value(study.adata, "prot", slice(None), slice(None), rng.poisson(rates))
    model = fit_model(mdata, {"batch_key": "donor", "gene_mask_key": "modeled"}, None)
    table = tv.tl.compare_conditions(model, groupby="cell_type", gene_list=[], **KEYS)
    assert table["pvalue"].count() > 10
    assert not table["is_de"].any()
    assert table["lfc"].abs().median() < 0.25
    assert (table["note"] == "background only").any()


def test_pairing_removes_what_a_donor_shares_between_conditions(study):
    mdata = make_mudata(study.adata["rna"], study.adata["prot"])
    mdata.obs["visit"] = np.where(np.arange(900) % 2, "before", "after")
    mdata.obs["sample"] = mdata["rna"].obs["donor"].astype(str) + mdata.obs["visit"]
    genes = mdata["rna"].var.query("effect_log2 != 0").index
    visits = {"condition_key": "visit", "case": "after", "adjust_batches": False}
    paired, unpaired = (
        tv.tl.compare_conditions(
            study, mdata, donor_key=key, covariate_keys=extra, gene_list=genes, **visits
        ).loc[genes]
        for key, extra in (("donor", "condition"), ("sample", None))
    )
    assert not paired["is_de"].any()
    assert paired["lfc_se"].median() < 0.6 * unpaired["lfc_se"].median()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"condition_key": "cell_type"}, "Name a `case` and a different `control`"),
        ({"fdr_target": 1}, r"`fdr_target` must be in \(0, 1\), got 1"),
        ({"case": "Case"}, "Did you mean 'case'"),
        ({"donor_key": "condition"}, "at least two donors"),
        ({"covariate_keys": "condition"}, "cannot be told apart"),
        ({"covariate_keys": "cell_type"}, "varies among the cells of one donor"),
        ({"min_cells": 1_000}, "Nothing could be tested"),
    ],
)
def test_invalid_design_raises(study, options, message):
    with pytest.raises(ValueError, match=message):
        tv.tl.compare_conditions(study, **KEYS | options)


def test_empty_gene_list_does_not_read_genes(study, monkeypatch):
    monkeypatch.delattr("totalvi.tl._compare_conditions.get_all_gene_counts")
    table = tv.tl.compare_conditions(study, gene_list=[], **KEYS)
    assert set(table["modality"]) == {"protein"}


def test_gene_that_another_cell_type_releases_is_flagged_as_ambient(study):
    obs, genes = study.adata["rna"].obs, study.adata["rna"].var_names
    rates = np.where(obs["cell_type"] == "type1", 40, 0.2 + 1.5 * (obs["condition"] == "case"))
    mdata = copy_with_value(
        study.adata, "rna", slice(None), -1, np.random.default_rng(0).poisson(rates)
    )
    table = tv.tl.compare_conditions(study, mdata, groupby="cell_type", **KEYS)
    hits = table.query("is_de and group == 'type2' and modality == 'rna'")
    assert hits["note"][genes[-1]] == "possibly ambient"
    assert (hits["note"] == "").mean() > 0.6
