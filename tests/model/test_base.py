import numpy as np
import pytest
from helpers import subset_mudata

from totalvi import TOTALVI


def test_adata_setter_replaces_default_cells(model, mdata, tmp_path):
    model.save(tmp_path)
    loaded = TOTALVI.load(tmp_path)
    with pytest.raises(ValueError, match="loaded without data"):
        loaded.data_registry("X")
    loaded.adata = mdata
    np.testing.assert_array_equal(loaded.validation_indices, model.validation_indices)

    subset = subset_mudata(mdata, range(99, 49, -1), genes=slice(None, None, -1))
    loaded.adata = subset
    with pytest.raises(ValueError, match="lacks genes"):
        loaded.adata = subset_mudata(mdata, range(9), genes=slice(50))
    assert loaded.adata is subset
    assert loaded.validation_indices is None
    assert loaded.summary_stats.n_cells == 50
    np.testing.assert_allclose(
        loaded.get_latent_representation(), model.get_latent_representation()[99:49:-1], atol=1e-5
    )
