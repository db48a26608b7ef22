import numpy as np
import pandas as pd
from anndata import AnnData
from helpers import make_mudata

import totalvi as tv


def test_select_genes_prefers_within_batch_variance_and_keeps_panel_genes():
    rng, batch = np.random.default_rng(0), np.arange(600) % 2
    means = np.tile(rng.lognormal(0, 1, 300), (600, 1))
    means[:, :10] *= rng.gamma(0.3, 1 / 0.3, (600, 10))
    means[:, 10:20] *= np.where(batch, 6, 0.1)[:, None]
    counts = pd.DataFrame(rng.poisson(means)).rename(index=str, columns="g{}".format)
    counts["MS4A1"], counts["CD19"] = rng.poisson(1, 600), 50 * (np.arange(600) < 3)
    mdata = make_mudata(
        AnnData(counts), AnnData(counts.iloc[:, :2].set_axis(["CD20", "CD19"], axis=1))
    )
    mdata.obs["batch"] = batch
    tv.pp.select_genes(mdata, 10, batch_key="batch")
    is_selected = mdata["rna"].var["highly_variable"]
    assert is_selected.index[is_selected].tolist() == [*counts.columns[:10], "MS4A1"]
    assert tv.pp.select_genes(mdata, 20, inplace=False)[10:20].sum() >= 8
    assert tv.pp.select_genes(mdata, inplace=False).tolist() == [True] * 301 + [False]
