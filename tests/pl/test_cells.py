import numpy as np
import pandas as pd
from helpers import to_dense_frame
from matplotlib.text import Text

from totalvi import pl


def test_embedding_draws_obsm_coordinates(mdata, assert_points_equal):
    mdata.obsm["X_umap"] = np.random.default_rng(0).normal(size=(mdata.n_obs, 2))
    assert_points_equal(pl.embedding(mdata, "cell_type"), *mdata.obsm["X_umap"].T)


def test_composition_draws_group_percentages(mdata):
    obs, ax = mdata["rna"].obs, pl.composition(mdata, "cell_type", "batch")
    widths = [[np.ptp(path.vertices[:, 0]) for path in bars.get_paths()] for bars in ax.collections]
    expected = 100 * pd.crosstab(obs["cell_type"], obs["batch"], normalize="columns")
    np.testing.assert_allclose(widths, expected)


def test_embedding_colors_by_protein_or_gene_in_a_grid(markup_fit):
    mdata = markup_fit.mdata
    counts = to_dense_frame(mdata["rna"])
    expected = [mdata["prot"].to_df()["protein2"], 1e4 * counts.iloc[:, 3] / counts.sum(axis=1)]
    axes = pl.embedding(mdata, ["protein2", counts.columns[3]], layer="counts", palette="magma")
    for ax, values in zip(axes, expected, strict=True):
        (points,) = ax.collections
        np.testing.assert_allclose(np.sort(points.get_array()), np.sort(np.log1p(values)), 1e-5)
        assert points.get_cmap().name == "magma"


def test_embedding_of_41_types_keeps_its_axes_wide_and_labels_apart(mdata):
    rng, codes = np.random.default_rng(0), np.arange(mdata.n_obs) % 41
    mdata.obs["type"] = [f"effector memory T cells {code}" for code in codes]
    mdata.obsm["X_umap"] = rng.normal(size=(41, 2))[codes] + rng.normal(0, 0.1, (mdata.n_obs, 2))
    ax = pl.embedding(mdata, "type")
    ax.figure.canvas.draw()
    assert ax.bbox.width / ax.figure.dpi > 4
    boxes = [Text.get_window_extent(text).shrunk(0.8, 0.8) for text in ax.texts]
    assert [box.count_overlaps(boxes) for box in boxes] == [1] * 41
