"""Detection of counts that were normalized by depth and then rounded."""

import numpy as np
import pytest
from helpers import copy_with_value, create_model
from scipy import sparse

import totalvi as tv


def get_second_batch(mdata, modality):
    rows = (mdata["rna"].obs["batch"] == "batch2").to_numpy()
    return rows, sparse.csr_array(mdata[modality].X).toarray()[rows].astype(np.int64)


@pytest.mark.parametrize("modality", ["rna", "prot"])
@pytest.mark.parametrize("rounding", [np.rint, np.floor])
def test_rounded_cpm_batch_raises(mdata, modality, rounding):
    rows, counts = get_second_batch(mdata, modality)
    cpm = rounding(1e6 * counts / counts.sum(1, keepdims=True))
    with pytest.raises(ValueError, match=rf"'{modality}'.*in batch 'batch2'.*CPM"):
        create_model(copy_with_value(mdata, modality, rows, slice(None), cpm))


def test_rounded_cpm_raises_after_gene_selection():
    mdata = tv.datasets.simulate(60, 600, 4)
    counts = mdata["rna"].X.toarray()
    cpm = np.rint(1e6 * counts / counts.sum(1, keepdims=True))
    mdata["rna"].var["selected"] = np.arange(600) % 2 == 0
    with pytest.raises(ValueError, match="CPM"):
        create_model(
            copy_with_value(mdata, "rna", ..., slice(None), cpm), {"gene_mask_key": "selected"}
        )


@pytest.mark.parametrize("modality", ["rna", "prot"])
def test_downsampled_counts_are_accepted(mdata, modality):
    rows, counts = get_second_batch(mdata, modality)
    rng, total = np.random.default_rng(0), counts.sum(1).min()
    downsampled = [rng.multivariate_hypergeometric(row, total) for row in counts]
    model = create_model(copy_with_value(mdata, modality, rows, slice(None), downsampled))
    assert len(model.obs_names) == 240
