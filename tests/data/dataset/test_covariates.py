"""Validation of batches and categorical covariates."""

import pytest

import totalvi as tv


@pytest.mark.parametrize("argument", ["batch_key", "categorical_covariate_keys"])
def test_unique_label_per_cell_raises(mdata, argument):
    mdata["rna"].obs["barcode"] = mdata.obs_names
    with pytest.raises(ValueError, match="unique value for 240 of 240 cells"):
        tv.TOTALVI.setup_mudata(mdata, **{argument: "barcode"})
