"""Validation of the `obs` columns of batches and covariates."""

import numpy as np
import pytest

import totalvi as tv


@pytest.mark.parametrize(
    "argument", ["batch_key", "categorical_covariate_keys", "continuous_covariate_keys"]
)
def test_nan_in_batch_or_covariate_raises(mdata, argument):
    mdata["rna"].obs["group"] = np.where(np.arange(mdata.n_obs) == 9, np.nan, 1)
    with pytest.raises(ValueError, match=r"obs\['group'\] is missing .*'cell10'. Fill"):
        tv.TOTALVI.setup_mudata(mdata, **{argument: "group"})


def test_non_numeric_continuous_covariate_raises(mdata):
    with pytest.raises(ValueError, match=r"finite numbers.*`categorical_covariate_keys`"):
        tv.TOTALVI.setup_mudata(mdata, continuous_covariate_keys="donor")


def test_conflicting_obs_columns_raise(mdata):
    mdata["prot"].obs["batch"] = "other"
    with pytest.raises(ValueError, match="Choose among 'rna:batch', 'prot:batch'"):
        tv.TOTALVI.setup_mudata(mdata, batch_key="batch")
