"""Standardization of continuous covariates with extreme values."""

import numpy as np
import pytest
from helpers import fit_model

import totalvi as tv
from totalvi.data import SetupConfig, read_cells

COVARIATE_SETUP = {"continuous_covariate_keys": "mito"}


def read_z_scores(mdata, values):
    mdata["rna"].obs["mito"] = values
    return read_cells(
        mdata, SetupConfig("prot", "rna", continuous_keys=["mito"])
    ).arrays.continuous[:, 0]


def test_outlier_covariate_does_not_affect_other_cells(mdata, caplog):
    values = np.random.default_rng(0).uniform(0, 0.2, 240)
    z_scores = read_z_scores(mdata, np.r_[-999, values[1:]])
    expected = (values[1:] - values[1:].mean()) / values[1:].std()
    np.testing.assert_allclose(z_scores, np.r_[-10, expected], atol=1e-5)
    assert "-999 for 'cell1'" in caplog.text


@pytest.mark.parametrize(
    "values", [np.random.default_rng(0).lognormal(8, 1, 240), (np.arange(240) == 0) * 1.0]
)
def test_skewed_covariate_keeps_its_order(mdata, values):
    z_scores = read_z_scores(mdata, values)
    assert np.corrcoef(values, z_scores)[0, 1] > 0.99
    assert np.abs(z_scores).max() <= 10


def test_out_of_range_query_covariate_is_clipped_or_raises(mdata):
    mdata["rna"].obs["mito"] = fractions = np.random.default_rng(0).uniform(0, 0.2, 240)
    model = fit_model(mdata, COVARIATE_SETUP)
    maximum = model.get_normalized_expression()[1].max(axis=None)
    mdata["rna"].obs["mito"] = np.r_[-999, 999, fractions[2:]]
    assert model.get_normalized_expression(mdata)[1].max(axis=None) < 10 * maximum
    mdata["rna"].obs["mito"] = 100 * fractions
    with pytest.raises(ValueError, match=r"obs\['mito'\].*units of the fit"):
        model.get_normalized_expression(mdata)
    with pytest.raises(ValueError, match="units of the fit"):
        tv.tl.map_query(model, mdata)
