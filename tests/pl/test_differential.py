import numpy as np
import pytest
from helpers import to_dense_frame

from totalvi import pl


@pytest.fixture(scope="module")
def de(model):
    return model.differential_expression(groupby="cell_type", group1="type1")


def test_markers_maximum_is_in_group_with_highest_mean(markup_fit):
    model, mdata, de = markup_fit.model, markup_fit.mdata, markup_fit.de
    ax = pl.markers(model, de, n_proteins=0)
    groups, genes = de["group1"].unique(), [label.get_text() for label in ax.get_xticklabels()]
    means = mdata["rna"].to_df().pipe(lambda rna: rna.div(rna.sum(axis=1), axis=0))[genes]
    expected_groups = means.groupby(mdata["rna"].obs["cell_type"], observed=True).mean().idxmax()
    assert groups[ax.images[0].get_array().argmax(0)].tolist() == expected_groups.tolist()


def test_volcano_draws_bayes_factor_against_fold_change(de, assert_points_equal):
    assert_points_equal(pl.volcano(de), de["lfc_median"], de["bayes_factor"].clip(lower=-10))


def test_fold_changes_draws_model_against_raw_fold_change(de, mdata, assert_points_equal):
    is_first = mdata["rna"].obs["cell_type"] == "type1"
    groups = to_dense_frame(mdata["prot"]).groupby(is_first)
    means = (groups.sum() + 0.5) / groups.count()
    lfc = de.set_index("feature")["lfc_median"][means.columns]
    ax = pl.fold_changes(de, modality="protein")
    assert_points_equal(ax, np.log2(means.loc[True] / means.loc[False]), lfc)
