import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from helpers import convert_to_anndata, copy_with_value, fit_model, make_mudata, subset_mudata

CASE_CONTROL_OPTIONS = {
    "groupby": "condition",
    "group1": "case",
    "subset_idx": "cell_type == 'type1'",
}


def test_de_detects_simulated_effects_with_few_false_positives(case_control_model):
    table = case_control_model.differential_expression(**CASE_CONTROL_OPTIONS, use_field="rna")
    true_lfc = case_control_model.adata["rna"].var["effect_log2"][table.index]
    expressed = table[["raw_mean1", "raw_mean2"]].mean(axis=1) >= 0.5
    assert table["is_de"][(true_lfc != 0) & expressed].mean() >= 0.9
    assert (true_lfc[table["is_de"]] == 0).mean() <= 0.07
    assert (table["lfc_median"] - true_lfc)[expressed].std() < 0.15
    assert table["is_de"].equals(table["is_de_fdr_0.05"])
    assert table["bayes_factor"].is_monotonic_decreasing


def test_de_evidence_increases_with_cell_count_and_is_absent_for_random_splits(case_control_model):
    obs = case_control_model.adata["rna"].obs.query("cell_type == 'type1'")
    changed_genes = case_control_model.adata["rna"].var.query("effect_log2 != 0").index
    case, control = (obs.index[obs["condition"] == name] for name in ("case", "control"))
    small_table, large_table = (
        case_control_model.differential_expression(idx1=case[:n_cells], idx2=control[:n_cells])
        for n_cells in (25, 300)
    )
    assert (
        large_table["bayes_factor"][changed_genes].median()
        > small_table["bayes_factor"][changed_genes].median() + 10
    )
    for seed, size in enumerate([10, 40, len(obs) // 2]):
        shuffled = np.random.default_rng(seed).permutation(obs.index)
        random_split = {"idx1": shuffled[:size], "idx2": shuffled[size:]}
        assert not case_control_model.differential_expression(**random_split)["is_de"].any()
    paper_table = case_control_model.differential_expression(
        **random_split, mode="paper", n_samples_overall=500
    )
    assert paper_table["is_de"].mean() > 0.3


def compare_tripled_proteins(n_groups, seed=0):
    """Test a, b, c and d, whose signal triples from 1, 2, 5 and 20, and the constant x, y and z."""
    rng, group = np.random.default_rng(0), np.arange(n_groups).repeat(200)
    ambient = np.array([0.3] * 4 + [1, 3, 10])
    rates = np.outer([3, 1, 0], [1, 2, 5, 20, 0, 0, 0])[group] + ambient
    obs = pd.DataFrame({"group": group}, index=[f"cell{index}" for index in range(len(group))])
    adata = AnnData(rng.poisson(rng.lognormal(1, 0.5, (3, 40))[group]), obs=obs)
    counts = rng.poisson(rates * rng.gamma(10, 0.1, rates.shape))
    adata.obsm["protein"] = pd.DataFrame(counts, obs.index, list("abcdxyz"))
    model = fit_model(adata, {}, None, seed=seed)
    table = model.differential_expression(None, "group", 0, 1, use_field="protein")
    return table.set_index("feature").loc[list("abcdxyz"), ["is_de", "lfc_median"]]


@pytest.mark.parametrize(
    ("n_groups", "n_seeds"), [(3, 1), (2, 3)], ids=["with negative cells", "without negative cells"]
)
def test_protein_lfc_has_correct_sign_at_low_counts_and_magnitude_from_five_counts(
    n_groups, n_seeds
):
    tables = pd.concat(compare_tripled_proteins(n_groups, seed) for seed in range(n_seeds))
    assert not tables["is_de"][list("xyz")].any()
    assert tables["is_de"][list("cd")].all()
    # Without negative cells, a and b are barely twice their lowest level, which is the threshold.
    assert (tables["is_de"][list("ab")].groupby(level=0).mean() > 0.5).all()
    assert (tables["lfc_median"][list("abcd")] > 0.5).all()
    np.testing.assert_allclose(tables["lfc_median"][list("cd")], np.log2(3), atol=0.3)


def test_background_removal_increases_marker_lfc_without_calling_absent_proteins(
    case_control_model,
):
    without_background, with_background = (
        case_control_model.differential_expression(
            groupby="cell_type",
            group1="type3",
            group2="type2",
            include_protein_background=include_background,
        )
        for include_background in (False, True)
    )
    protein = case_control_model.adata["prot"]
    is_expressed = protein.to_df("true_signal").groupby(
        case_control_model.adata["rna"].obs["cell_type"], observed=True
    )
    is_expressed = (is_expressed.mean() > 0).add_suffix("_protein")
    markers = is_expressed.columns[is_expressed.loc["type3"] & ~is_expressed.loc["type2"]]
    absent_proteins = is_expressed.columns[~is_expressed.loc["type2"] & ~is_expressed.loc["type3"]]
    assert min(len(markers), len(absent_proteins)) > 2
    assert without_background["is_de"][markers].all()
    assert (without_background["lfc_median"] - with_background["lfc_median"])[markers].median() > 2
    assert not without_background["is_de"][absent_proteins].any()


def test_de_corrects_batch_effects_and_reports_confounding(case_control_model, caplog):
    obs = case_control_model.adata["rna"].obs.query("cell_type == 'type1' and batch != 'rna_only'")
    is_group1 = (obs["batch"] == "batch1") ^ (np.arange(len(obs)) % 6 == 0)
    group_indices = {"idx1": obs.index[is_group1], "idx2": obs.index[~is_group1]}
    matched = case_control_model.differential_expression(**group_indices)
    assert not matched["is_de"].any()
    assert (
        case_control_model.differential_expression(**group_indices, batch_correction=False)[
            "is_de"
        ].sum()
        > 5
    )
    assert not caplog.text

    confounded = case_control_model.differential_expression(
        None, "batch", "batch1", "batch2", subset_idx=obs.index
    )
    assert confounded["note"].str.contains("different batches").all()
    assert "no batch contains both groups" in caplog.text
    assert not confounded["is_de"].any()


def test_de_imputes_proteins_only_if_required_or_requested(case_control_model):
    options = {"groupby": "cell_type", "group1": "type2", "use_field": "protein"}
    measured = case_control_model.differential_expression(**options)
    obs = case_control_model.adata["rna"].obs
    n_measured = ((obs["cell_type"] == "type2") & (obs["batch"] != "rna_only")).sum()
    assert (measured["n_cells1"] == n_measured).all()
    assert not measured["note"].str.contains("imputed").any()
    for extra_options in ({"subset_idx": "batch == 'rna_only'"}, {"transform_batch": "batch1"}):
        imputed = case_control_model.differential_expression(**options, **extra_options)
        assert imputed["note"].str.contains("imputed").all()
        assert imputed["lfc_median"].corr(measured["lfc_median"]) > 0.9
    unmeasured = case_control_model.differential_expression(**options, transform_batch="rna_only")
    assert (unmeasured["note"] == "not measured").all()
    assert not unmeasured["is_de"].any()


@pytest.mark.parametrize("mode", ["groups", "change"])
def test_de_table_is_independent_of_order_container_and_batch_size(model, mdata, mode):
    def compute_table(data, **options):
        result = model.differential_expression(
            data, "cell_type", mode=mode, n_samples_overall=200, **options
        )
        return result.set_index("comparison", append=True).sort_index()

    shuffled = subset_mudata(
        mdata, np.random.default_rng(0).permutation(240), slice(None, None, -1)
    )
    expected = compute_table(None)
    pd.testing.assert_frame_equal(compute_table(None), expected, check_exact=True)
    for actual in (
        compute_table(shuffled, batch_size=17),
        compute_table(convert_to_anndata(mdata)),
    ):
        pd.testing.assert_frame_equal(actual, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("mode", ["groups", "paper", "vanilla"])
def test_de_table_has_raw_statistics_and_notes_and_excludes_unlabeled_cells(model, mdata, mode):
    mdata = copy_with_value(copy_with_value(mdata, "rna", slice(None), 0, 0), "prot", 0, 1, np.nan)
    labels = pd.Series([10] * 4 + [2] * 100 + [np.nan] * 136, mdata.obs_names)
    mdata.obs["cluster"] = labels
    table = model.differential_expression(mdata, "cluster", mode=mode, n_samples_overall=100)
    assert table["comparison"].unique().tolist() == ["2 vs Rest", "10 vs Rest"]
    assert table["note"].str.contains("few cells").all()
    assert table.loc["gene1", "note"].str.contains("no counts").all()
    assert not table.loc["gene1", ["is_de", "is_de_fdr_0.05"]].any(axis=None)
    counts = pd.concat([mdata["rna"].to_df(), mdata["prot"].to_df().add_suffix("_protein")], axis=1)
    small_group_table = table[table["group1"] == "10"].loc[counts.columns]
    np.testing.assert_allclose(small_group_table["raw_mean1"], counts[labels == 10].mean())
    np.testing.assert_allclose(
        small_group_table["non_zeros_proportion2"], np.sign(counts[labels == 2]).mean()
    )


@pytest.mark.filterwarnings("ignore:.*var_names")
def test_de_distinguishes_gene_and_protein_with_same_name(mdata):
    mdata["prot"].var_names = ["gene1", *mdata["prot"].var_names[1:]]
    model = fit_model(make_mudata(mdata["rna"], mdata["prot"]), max_epochs=1)
    table = model.differential_expression(idx1=slice(50)).query("feature == 'gene1'")
    assert table["modality"].to_dict() == {"gene1": "rna", "gene1_protein": "protein"}
    labels = model.get_feature_correlation_matrix(gene_list="gene1").index
    assert labels[:3].tolist() == ["gene1", "gene1_protein", "protein2_protein"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "`groupby` and `idx1` are both None"),
        ({"groupby": "cell_type", "idx2": [0]}, "`idx2` requires `idx1`"),
        ({"groupby": pd.Series(["a", "b"] * 120)}, "unique cell names as its index"),
        ({"groupby": "celltype"}, "Did you mean 'cell_type'"),
        ({"groupby": "cell_type", "group1": "Type1"}, "Did you mean 'type1'"),
        ({"groupby": "cell_type", "group1": "type1", "group2": "type1"}, "both contain 'type1'"),
        ({"groupby": "cell_type", "subset_idx": "cell_type == 'type1'"}, "cells in both groups"),
        ({"groupby": "cell_type", "idx1": [0]}, "either `groupby`"),
        ({"idx1": [0, 1], "idx2": [1, 2]}, "'cell2' are in both"),
        ({"idx1": "type1"}, "`idx1` is the text 'type1'"),
        ({"idx1": [0], "idx2": []}, "`idx2` selects no cells"),
        ({"idx1": [0], "fdr_target": 5}, r"`fdr_target` must be in \(0, 1\), got 5"),
        ({"idx1": [0], "test_mode": "two"}, "mode='change'"),
        ({"idx1": [0], "batchid1": "batch1"}, "both `batchid1` and `batchid2`"),
    ],
)
def test_de_rejects_invalid_arguments(model, options, message):
    with pytest.raises(ValueError, match=message):
        model.differential_expression(**options)


def test_groupby_accepts_series_in_any_order(model, mdata):
    pd.testing.assert_frame_equal(
        model.differential_expression(groupby=mdata["rna"].obs["cell_type"][::-1]),
        model.differential_expression(groupby="cell_type"),
    )
