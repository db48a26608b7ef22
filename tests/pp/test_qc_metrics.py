import numpy as np
import pytest

import totalvi as tv


@pytest.mark.parametrize("mito_gene", ["MT-CO1", "mt-Co1", "GRCh38_MT-CO1"])
def test_qc_metrics_equal_sums_of_counts(low_quality_mdata, mito_gene):
    mdata = low_quality_mdata
    tv.pp.qc_metrics(mdata)
    obs, rna, protein = mdata["rna"].obs, mdata["rna"].to_df(), mdata["prot"].to_df()[::-1]
    np.testing.assert_allclose(
        obs["pct_counts_mt"], 100 * rna[mito_gene] / rna.sum(axis=1), rtol=1e-5
    )
    np.testing.assert_array_equal(obs["n_genes_by_counts"], (rna > 0).sum(axis=1))
    np.testing.assert_array_equal(obs["total_protein_counts"], protein.sum(axis=1, min_count=1))
