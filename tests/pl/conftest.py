from types import SimpleNamespace

import numpy as np
import pytest
from helpers import fit_model, make_mudata

MARKUP_NAME = r"$\frac$ <b>"


@pytest.fixture(scope="session")
def markup_fit(_simulated_mdata):
    """A fit in which one protein and one cell type have a `name` with mathtext and HTML syntax."""
    mdata = make_mudata(_simulated_mdata["rna"], _simulated_mdata["prot"])
    mdata["prot"].var_names = [MARKUP_NAME, *mdata["prot"].var_names[1:]]
    obs = mdata["rna"].obs
    obs["cell_type"] = obs["cell_type"].cat.rename_categories({"type1": MARKUP_NAME, "type2": "_b"})
    model = fit_model(mdata, max_epochs=None)
    mdata.obsm["X_umap"] = model.get_latent_representation()[:, :2]
    de = model.differential_expression(groupby="cell_type")
    return SimpleNamespace(model=model, mdata=mdata, de=de, name=MARKUP_NAME)


@pytest.fixture
def get_points():
    """A function that returns the coordinates of all scatter points on `ax`."""
    return lambda ax: np.vstack([np.asarray(scatter.get_offsets()) for scatter in ax.collections])


@pytest.fixture
def assert_points_equal(get_points):
    """A function that asserts that the scatter points on `ax` are (`x`, `y`), in any order."""

    def compare_points(ax, x, y):
        actual, expected = (
            points[np.lexsort(points.T)] for points in (get_points(ax), np.c_[x, y])
        )
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)

    return compare_points
