import numpy as np
import pandas as pd
import pytest
from anndata import AnnData
from helpers import make_mudata
from mudata import MuData

import totalvi as tv


@pytest.mark.parametrize("n_tags", [2, 4])
def test_demultiplex_finds_samples_and_doublets(mdata, n_tags):
    rng, sample = np.random.default_rng(0), np.arange(240) % n_tags
    means = 8 + 400 * np.eye(n_tags + 1)[sample]  # The last hashtag is not in use.
    means[:12] += 400 * np.eye(n_tags + 1)[(sample[:12] + 1) % n_tags]
    counts = rng.poisson(means * rng.lognormal(0, 0.3, means.shape))
    counts[12:24] = rng.poisson(8, (12, n_tags + 1))
    tags = pd.DataFrame(counts, mdata.obs_names).rename(columns="HTO{}".format)
    mdata = MuData({**mdata.mod, "hto": AnnData(tags[::-1])})
    expected = ["Doublet"] * 12 + ["Negative"] * 12 + [f"HTO{index}" for index in sample[24:]]
    assert tv.pp.demultiplex(mdata, inplace=False)[tags.index].tolist() == expected
    tv.pp.demultiplex(
        mdata, {f"HTO{index}": f"donor{index}" for index in range(n_tags)}, remove=True
    )
    assert mdata["rna"].n_obs == 216
    assert mdata.obs["hashtag"][tags.index[24:]].tolist() == [
        f"donor{index}" for index in sample[24:]
    ]


def test_demultiplex_moves_named_hashtags_out_of_proteins(mdata):
    tags = np.random.default_rng(0).poisson(5 + 300 * np.tile(np.eye(2), (120, 1)))
    protein = mdata["prot"].to_df().assign(left=tags[:, 0], right=tags[:, 1]).astype(int)
    mdata = make_mudata(mdata["rna"], AnnData(protein))
    tv.pp.demultiplex(mdata, ["left", "right"])
    assert mdata.obs["hashtag"].tolist() == ["left", "right"] * 120
    assert (mdata["prot"].n_vars, mdata["hto"].n_vars) == (8, 2)


def test_demultiplex_finds_hashtags_by_id_and_flag():
    counts = np.random.default_rng(0).poisson(10 + 500 * np.tile(np.eye(3)[:2], (30, 1)))
    var = {"gene_ids": ["HTO_1", "x", "CD3"], "hashtag": ["", "True", ""]}
    proteins = AnnData(counts, var=pd.DataFrame(var, index=["WT", "KO", "CD3"]))
    sample = MuData({"rna": AnnData(counts.copy()), "prot": proteins})
    assert tv.pp.demultiplex(sample, inplace=False).tolist() == ["WT", "KO"] * 30
