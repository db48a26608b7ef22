import numpy as np
import pandas as pd
import pytest
from anndata import AnnData

import totalvi as tv

KEYS = {"condition_key": "status", "donor_key": "donor", "groupby": "type"}
TYPES = np.array(list("ABCDEF"))


def make_study(log2_effects, donor_deviation=0.2, **columns):
    """Return 600 cells for each row of `columns`, with `log2_effects` on the type A."""
    rng, samples = np.random.default_rng(0), pd.DataFrame(columns)
    donors = pd.factorize(samples["donor"])[0]
    logs = (
        np.log2([6, 2, 2, 1, 1, 1]) + rng.normal(0, donor_deviation, (donors.max() + 1, 6))[donors]
    )
    logs[:, 0] += log2_effects
    obs = samples.loc[samples.index.repeat(600)].reset_index(drop=True).rename(index=str)
    obs["type"] = np.concatenate(
        [rng.choice(TYPES, 600, p=2**row / (2**row).sum()) for row in logs]
    )
    return AnnData(obs=obs)


def run_test(adata, **options):
    return tv.tl.differential_abundance(adata, **KEYS | options).set_index("group")


def test_depleting_the_largest_type_changes_no_other():
    is_case = np.arange(16) < 8
    table = run_test(
        make_study(-2.0 * is_case, donor=range(16), status=np.where(is_case, "ill", "healthy"))
    )
    assert table.index[table["is_significant"]].tolist() == ["A"]
    assert table["lfc_lower"]["A"] < -2 < table["lfc_upper"]["A"]
    assert (table["fraction_case"]["B":] > 1.2 * table["fraction_control"]["B":]).all()
    limits = tv.pl.differential_abundance(table.reset_index()).collections[0].get_segments()[0]
    np.testing.assert_allclose(
        limits[:, 0], table.loc["A", ["lfc_lower", "lfc_upper"]].astype(float)
    )


def test_pairing_finds_a_change_that_donor_variation_hides():
    is_after = np.arange(12) % 2
    adata = make_study(
        0.8 * is_after, 1.5, donor=np.arange(12) // 2, status=is_after, tube=range(12)
    )
    assert run_test(adata, case=1)["is_significant"]["A"]
    assert not run_test(adata, case=1, donor_key="tube")["is_significant"].any()


def test_several_samples_of_a_donor_are_one_replicate():
    donors = np.arange(12) // 3
    adata = make_study(0, 1, donor=donors, status=donors < 2, tube=range(12), day=np.arange(12) % 3)
    table = run_test(adata, case=True, covariate_keys="day", sample_key="tube")
    assert table[["n_case", "n_control"]].eq(2).all(axis=None)
    assert not table["is_significant"].any()
    with pytest.raises(ValueError, match="pass `sample_key`"):
        run_test(adata, case=True, covariate_keys="day")


def test_each_condition_is_compared_with_the_control():
    status = np.repeat(["healthy", "mild", "severe"], 5)
    table = run_test(make_study(-2.0 * (status == "severe"), donor=range(15), status=status))
    assert table["comparison"].unique().tolist() == ["mild vs healthy", "severe vs healthy"]
    assert table["comparison"][table["is_significant"]].to_dict() == {"A": "severe vs healthy"}


def test_continuous_condition_gives_the_slope():
    age = np.linspace(20, 80, 14)
    table = run_test(make_study(-0.03 * (age - 50), donor=range(14), status=age))
    assert table.index[table["is_significant"]].tolist() == ["A"]
    assert table["lfc_lower"]["A"] < -0.03 < table["lfc_upper"]["A"]


def test_batch_is_adjusted_for_unless_it_is_confounded():
    run = np.arange(16) < 8
    is_case = np.isin(np.arange(16), [0, 1, 2, 3, 4, 5, 8, 9])
    adata = make_study(-3.0 * run, donor=range(16), status=is_case, run=run)
    assert run_test(adata, case=True)["lfc"]["A"] < -1
    assert abs(run_test(adata, case=True, batch_key="run")["lfc"]["A"]) < 0.4
    confounded = run_test(adata, case=True, batch_key="status")
    assert (confounded["note"] == "confounded with batch").all()
