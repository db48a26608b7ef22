import numpy as np
import pytest
from helpers import create_model, subset_mudata

import totalvi as tv


@pytest.mark.parametrize("is_backed", [False, True])
def test_data_registry_returns_modeled_values(mdata, tmp_path, monkeypatch, is_backed):
    rna = mdata["rna"]
    rna.var["is_modeled"], rna.obs["age"] = np.arange(60) % 2 == 0, np.arange(240.0)
    if is_backed:
        monkeypatch.setattr("totalvi.data.matrix._source._MAX_IN_MEMORY_VALUES", 0)
        mdata.write(tmp_path / "data.h5mu")
        mdata = tv.io.read(tmp_path / "data.h5mu", backed=True)
    setup = {
        "batch_key": "batch",
        "continuous_covariate_keys": "age",
        "gene_mask_key": "is_modeled",
    }
    model = create_model(mdata, setup)
    np.testing.assert_array_equal(model.data_registry("X").toarray(), rna.X[:, ::2].toarray())
    np.testing.assert_array_equal(model.data_registry("batch").ravel(), rna.obs["batch"].cat.codes)
    ages = model.data_registry("extra_continuous_covs")["age"]
    np.testing.assert_allclose(ages, rna.obs["age"], atol=1e-4)
    with pytest.raises(ValueError, match="Did you mean 'proteins'"):
        model.data_registry("protein")


def test_inherited_registry_methods_describe_data_without_modifying_it(model, mdata, capsys):
    subset = subset_mudata(mdata, range(10))
    description = repr(subset)
    assert model.transfer_fields(subset).summary_stats.n_cells == 10
    np.testing.assert_array_equal(
        model.get_from_registry(subset, "proteins"), subset["prot"].to_df()
    )
    assert list(model.get_state_registry("batch").categorical_mapping) == ["batch1", "batch2"]
    assert model.get_setup_arg("categorical_covariate_keys") is None
    assert model.get_setup_arg("modalities")["protein_layer"] == "prot"
    assert "60 genes" in model.summary_string
    model.to_device("cpu")
    assert str(model.device) == "cpu"
    model.view_registry()
    model.view_anndata_setup(subset)
    assert capsys.readouterr().out.count("Summary Statistics") == 2
    assert repr(subset) == description
