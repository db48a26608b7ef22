import numpy as np
import pandas as pd
import pytest
from helpers import convert_to_anndata

import totalvi as tv


def test_filter_cells_defaults_remove_low_quality_cells_from_all_modalities(
    low_quality_mdata, caplog
):
    mdata = low_quality_mdata
    names, counts = mdata.obs_names, mdata["prot"].to_df()
    mdata.obsm["row_index"], mdata.obs["name"] = np.arange(300)[:, None], names
    assert np.flatnonzero(~tv.pp.filter_cells(mdata, inplace=False)["keep"]).tolist() == [
        0,
        1,
        2,
        3,
    ]
    assert mdata.n_obs == 300
    tv.pp.filter_cells(mdata, batch_key="batch")
    assert set(mdata.obs_names) == set(mdata["rna"].obs_names) == set(names[4:])
    assert (
        mdata.obs_names.tolist()
        == mdata.obs["name"].tolist()
        == [*names[mdata.obsm["row_index"][:, 0]]]
    )
    pd.testing.assert_frame_equal(mdata["prot"].to_df(), counts.drop(names[:4]))
    assert mdata.uns["filter_cells"]["n_removed"].tolist() == [0, 1, 1, 1, 1, 0]
    assert "Kept 296 of 300 cells" in caplog.text


def test_filter_cells_computes_limits_per_batch():
    adata = convert_to_anndata(tv.datasets.simulate(300, 60, 16))
    adata.obs["run"] = np.arange(300) < 60
    adata.obsm["protein_expression"].iloc[60:] *= 500
    assert tv.pp.filter_cells(adata, inplace=False)["keep"][:60].mean() < 0.5
    assert tv.pp.filter_cells(adata, batch_key="run", inplace=False)["keep"].all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"min_genes": 10_000}, "No cell passes the filters"),
        ({"max_pct_mito": 0.1}, "is a percentage"),
        ({"max_pct_mito": 10}, "no gene name starts"),
        ({"max_counts": "auto"}, "must be a number"),
        ({"batch_key": "bach"}, "Did you mean"),
    ],
)
def test_filter_cells_error_leaves_data_unchanged(mdata, options, message):
    columns = mdata["rna"].obs.columns.tolist()
    with pytest.raises(ValueError, match=message):
        tv.pp.filter_cells(mdata, **options)
    assert (mdata.n_obs, mdata["rna"].obs.columns.tolist()) == (240, columns)
