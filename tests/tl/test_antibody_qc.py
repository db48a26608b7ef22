import numpy as np
import pytest
from helpers import convert_to_anndata, copy_with_value, fit_model, to_dense_frame

import totalvi as tv


@pytest.fixture(scope="module")
def model_with_failed_antibodies():
    """Antibody 1 failed, 2 failed in one batch and 3 is weak. Six cells carry aggregates."""
    mdata, rng = tv.datasets.simulate(800, 60, 16, cell_types=4, seed=6), np.random.default_rng(0)
    signal, background = (mdata["prot"].layers[name] for name in ("true_signal", "true_background"))
    signal[:, 0] = 0
    signal[mdata["rna"].obs["batch"] == "batch2", 1] = 0
    background[:, 2], signal[:, 2] = 0.3, 1.5 * (signal[:, 2] > 0)
    background[:3] += 2_000
    signal[3:6, 5] = 200_000
    return fit_model(
        copy_with_value(mdata, "prot", slice(None), slice(None), rng.poisson(signal + background)),
        None,
        None,
    )


def test_antibody_qc_detects_failed_and_weak_antibodies_and_aggregates(
    model_with_failed_antibodies,
):
    table = tv.tl.antibody_qc(model_with_failed_antibodies).set_index(["protein", "batch"])
    verdict = table["verdict"].unstack()
    assert verdict.loc["protein1"].tolist() == ["background only"] * 2
    assert verdict.loc["protein2"].tolist() == ["good", "background only"]
    assert verdict.loc["protein3"].tolist() == ["weak"] * 2
    assert verdict.loc["isotype1"].tolist() == ["control"] * 2
    truth = model_with_failed_antibodies.adata["prot"].to_df("true_signal")[6:]
    working_proteins = truth.columns[3:14][(truth.iloc[:, 3:14] == 0).any()]
    assert (verdict.loc[working_proteins] == "good").mean(axis=None) > 0.9
    assert np.flatnonzero(
        model_with_failed_antibodies.adata.obs["antibody_aggregate"]
    ).tolist() == list(range(6))

    batch1_table = table.xs("batch1", level="batch")
    np.testing.assert_allclose(
        batch1_table["positive_share"][working_proteins],
        (truth[working_proteins] > 0).mean(),
        atol=0.08,
    )
    assert (
        batch1_table["gene_correlation"][working_proteins].median()
        > 0.4
        > 0.2
        > batch1_table["gene_correlation"]["protein1"]
    )
    by_depth = batch1_table.filter(like="separation")
    assert by_depth.loc[working_proteins].mean().is_monotonic_decreasing
    separation_ratio = by_depth["separation_at_0.1"] / by_depth["separation"]
    assert separation_ratio["protein3"] < 0.5 < separation_ratio[working_proteins].median()


def test_antibody_qc_has_rows_only_for_measured_proteins(case_control_model):
    adata = convert_to_anndata(case_control_model.adata)
    table = tv.tl.antibody_qc(case_control_model, adata, depths=[1], inplace=False)
    assert table.groupby("batch").size().to_dict() == {"batch1": 16, "batch2": 16}
    np.testing.assert_allclose(table["separation_at_1"], table["separation"])
    assert "antibody_aggregate" not in adata.obs
    assert table["n_aggregates"].max() == 0


def test_antibody_qc_keeps_rare_bright_type_and_reports_gene_conflict():
    mdata = tv.datasets.simulate(900, 80, 12, cell_types=[70, 70, 1], seed=8)
    rng, cell_type = np.random.default_rng(0), mdata["rna"].obs["cell_type"]
    counts = mdata["prot"].X.copy()
    counts[:, 0] = rng.poisson(np.where(cell_type == "type3", 40_000, 5))
    gene_level = np.log1p(to_dense_frame(mdata["rna"])["gene2"]).groupby(cell_type).mean()
    counts[:, 1] = rng.poisson(np.where(cell_type == gene_level[:2].idxmin(), 200, 5))
    model = fit_model(copy_with_value(mdata, "prot", slice(None), slice(None), counts), {}, None)
    table = tv.tl.antibody_qc(model, depths=()).set_index("protein")
    assert 3 <= (cell_type == "type3").sum() < 9
    assert not model.adata.obs["antibody_aggregate"].any()
    assert table.loc["protein1", "verdict"] != "background only"
    assert table.loc["protein2", "gene_correlation"] < 0
    assert "negatively correlated" in table.loc["protein2", "reason"]
