import matplotlib.pyplot as plt
import mudata
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from helpers import convert_to_anndata

import totalvi as tv


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_markers_recover_simulated_markers_in_scanpy_format(
    case_control_model, planted_mdata, tmp_path
):
    table = tv.tl.markers(case_control_model, planted_mdata, "cell_type")
    genes = table[table["modality"] == "rna"]
    assert genes["non_zeros_proportion1"].min() >= 0.1
    assert table.groupby("group1")["lfc_median"].is_monotonic_decreasing.all()
    for name, true_markers in planted_mdata["rna"].var.groupby("marker_of", observed=True):
        assert true_markers.index.isin(genes.index[genes["group1"] == name]).mean() > 0.7

    planted_mdata.write(tmp_path / "cells.h5mu")
    for name, modality in (("rna", "rna"), ("prot", "protein")):
        adata = mudata.read_h5mu(tmp_path / "cells.h5mu")[name]
        actual = sc.get.rank_genes_groups_df(adata, "type2", pval_cutoff=0.5)
        expected = table[(table["group1"] == "type2") & (table["modality"] == modality)]
        assert actual["names"].tolist() == expected["feature"].tolist()
        plt.switch_backend("agg")
        plot = sc.pl.rank_genes_groups_dotplot(adata, n_genes=2, dendrogram=False, return_fig=True)
        assert list(plot.var_names[2:4]) == expected["feature"][:2].tolist()


def test_markers_can_be_recomputed_after_groups_change(model, mdata):
    for n_groups in (2, 3):
        mdata.obs["leiden"] = np.arange(240) % n_groups
        tv.tl.markers(model, mdata, "leiden")
        assert mdata["prot"].obs["leiden"].cat.categories.tolist() == list("012")[:n_groups]
    mdata["prot"].obs["leiden"] = "user_label"
    with pytest.raises(ValueError, match="different values"):
        tv.tl.markers(model, mdata, "leiden")
    adata = convert_to_anndata(mdata)
    tv.tl.markers(model, adata, "cell_type")
    assert set(adata.uns["rank_genes_groups_protein"]["names"]["type1"]) == set(
        model.schema.proteins
    )


@pytest.mark.parametrize("options", [{}, {"group2": ["type1", "type2"]}, {"mode": "change"}])
def test_markers_reuse_a_table_with_or_without_raw_statistics(model, mdata, options):
    options = {"n_samples_overall": 200, **options}
    expected = tv.tl.markers(model, mdata, "cell_type", **options)
    assert not expected.empty
    for all_stats in (True, False):
        de = model.differential_expression(mdata, "cell_type", all_stats=all_stats, **options)
        actual = tv.tl.markers(model, mdata, "cell_type", de=de)
        pd.testing.assert_frame_equal(actual, expected[actual.columns])


def test_markers_reject_the_table_of_another_clustering(model, mdata):
    index = np.arange(240)
    mdata.obs["old"], mdata.obs["same_sizes"], mdata.obs["new"] = index % 2, index // 120, index % 3
    de = model.differential_expression(mdata, "old")
    without_stats = model.differential_expression(mdata, "old", all_stats=False)
    subset = model.differential_expression(mdata, "old", subset_idx=index[:100])
    for table, groupby in ((de, "same_sizes"), (without_stats, "new"), (subset, "old")):
        with pytest.raises(ValueError, match="compares other groups"):
            tv.tl.markers(model, mdata, groupby, de=table)
    assert "rank_genes_groups" not in mdata["rna"].uns
    tv.tl.markers(model, mdata, "old", de=subset, subset_idx=index[:100])
    assert mdata["rna"].uns["rank_genes_groups"]["names"].dtype.names == ("0", "1")
