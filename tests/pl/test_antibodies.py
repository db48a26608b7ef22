import numpy as np
import pandas as pd
import pytest
from helpers import to_dense_frame
from matplotlib.text import Text

from totalvi import pl


def test_foreground_draws_model_probabilities_and_mixture_cutoff(markup_fit):
    model, mdata = markup_fit.model, markup_fit.mdata
    ax = pl.foreground(model, "protein2")
    expected = np.c_[
        np.log1p(mdata["prot"].to_df()["protein2"]),
        model.get_protein_foreground_probability()["protein2"],
    ]
    actual = np.asarray(ax.collections[0].get_offsets())
    np.testing.assert_allclose(np.sort(actual, 0), np.sort(expected, 0), atol=1e-4)
    is_positive = mdata["prot"].to_df("true_signal")["protein2"] > 0
    assert ((expected[:, 0] > ax.lines[0].get_xdata()[0]) == is_positive).mean() > 0.9


def test_distributions_draws_density_of_log_counts(model, mdata):
    x, y = pl.distributions(model, "protein2").collections[0].get_paths()[0].vertices.T
    expected = np.log1p(to_dense_frame(mdata["prot"])["protein2"]).mean()
    assert np.average(x, weights=-y) == pytest.approx(expected, abs=0.05)


@pytest.mark.parametrize("values", ["counts", "denoised"])
def test_gating_draws_log_values(model, mdata, values, get_points):
    table = to_dense_frame(mdata["prot"])
    if values == "denoised":
        table = model.get_denoised_proteins()[0]
    points = get_points(pl.gating(model, "protein1", "protein2", values=values))
    expected = np.log1p(table[["protein1", "protein2"]])
    np.testing.assert_allclose(np.sort(points, 0), np.sort(expected, 0), atol=1e-3)


def test_gating_legend_includes_group_with_leading_underscore(markup_fit):
    ax = pl.gating(markup_fit.model, "protein2", "protein3", groupby="cell_type")
    assert "_b" in [label.get_text() for label in ax.get_legend().findobj(Text)]


def test_antibody_qc_draws_segments_sorted_by_signal():
    table = pd.DataFrame({"protein": ["dim", "bright"], "background": 2, "foreground": [6, 60]})
    ax = pl.antibody_qc(table.assign(batch="a", verdict="good", signal_to_background=[3, 30]))
    assert [label.get_text() for label in ax.get_yticklabels()] == ["bright", "dim"]
    expected = [[[np.log(3), row], [np.log1p(level), row]] for row, level in ((1, 6), (0, 60))]
    np.testing.assert_allclose(ax.collections[0].get_segments(), expected)


def test_antibody_qc_labels_do_not_overlap_for_200_antibodies():
    table = pd.DataFrame({"protein": [f"CD{index}" for index in range(200)], "batch": "a"})
    ax = pl.antibody_qc(
        table.assign(verdict="good", background=2, foreground=9, signal_to_background=4)
    )
    ax.figure.draw_without_rendering()
    boxes = [label.get_window_extent() for label in ax.get_yticklabels()]
    assert len(boxes) == 200
    assert all(box.count_overlaps(boxes) == 1 for box in boxes)
