"""Unmeasured protein entries do not affect the model."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import convert_to_anndata, copy_with_value, create_model, fit_model, get_outputs

import totalvi as tv

MASKED_SETUP = {"batch_key": "batch", "protein_mask_key": "mask"}


@pytest.fixture
def mask(mdata):
    measured = np.random.default_rng(0).random(mdata["prot"].shape) > 0.1
    measured[(mdata["rna"].obs["batch"] == "batch2").to_numpy(), :3] = False
    measured[:5] = False
    return measured


def test_masked_values_do_not_affect_weights_or_results(mdata, mask):
    expected = fit_model(copy_with_value(mdata, "prot", *np.nonzero(~mask), np.nan))
    for value in (0, 5e8, -1.5):
        modified_mdata = copy_with_value(mdata, "prot", *np.nonzero(~mask), value)
        modified_mdata["prot"].layers["mask"] = mask
        actual = fit_model(modified_mdata, MASKED_SETUP)
        torch.testing.assert_close(
            actual.module.state_dict(), expected.module.state_dict(), rtol=0, atol=0
        )
        assert actual.get_elbo(modified_mdata) == expected.get_elbo()
    np.testing.assert_array_equal(get_outputs(actual), get_outputs(expected))


def test_anndata_mask_is_aligned_by_name(mdata, mask):
    adata = convert_to_anndata(mdata)
    adata.obsm["mask"] = pd.DataFrame(mask, adata.obs_names, mdata["prot"].var_names).iloc[:, ::-1]
    model = fit_model(adata, MASKED_SETUP, max_epochs=1)
    np.testing.assert_array_equal(model.get_imputed_proteins(interval=None).mask, ~mask)


def test_mask_overrides_zero_fill_detection_and_must_be_boolean(mdata, caplog):
    zero_filled_mdata = copy_with_value(
        mdata, "prot", (mdata["rna"].obs["batch"] == "batch2").to_numpy(), 0, 0
    )
    assert not create_model(zero_filled_mdata).module.panels.all()
    assert "protein1 in batch2" in caplog.text
    zero_filled_mdata["prot"].layers["mask"] = np.ones(zero_filled_mdata["prot"].shape, bool)
    assert create_model(zero_filled_mdata, MASKED_SETUP).module.panels.all()
    with pytest.raises(ValueError, match="must be True where"):
        tv.TOTALVI.setup_mudata(zero_filled_mdata, protein_mask_key="true_signal")
