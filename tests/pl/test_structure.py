import numpy as np
import pytest

import totalvi as tv
from totalvi import pl


@pytest.fixture(scope="module")
def archetypes(model):
    return tv.tl.archetypes(model, min_score=0, inplace=False)


def test_correlations_draws_matrix_in_label_order(model):
    matrix = model.get_feature_correlation_matrix(
        gene_list=[], protein_list=["protein1", "protein2", "protein3"]
    )
    ax = pl.correlations(matrix)
    order = [label.get_text() for label in ax.get_xticklabels()]
    np.testing.assert_allclose(ax.images[0].get_array(), matrix.loc[order, order])


def test_trends_draws_curves(model):
    trends = tv.tl.trends(model, features=["gene1", "protein1"], along=0, n_points=10)
    for line, name in zip(pl.trends(trends).lines, trends.summary.index, strict=True):
        np.testing.assert_allclose(line.get_xydata(), trends.curves[name].reset_index())


def test_archetypes_preserves_score_ranks(archetypes):
    ax = pl.archetypes(archetypes)
    scores = archetypes.scores[[label.get_text() for label in ax.get_xticklabels()]]
    np.testing.assert_array_equal(ax.images[0].get_array().argsort(0), scores.to_numpy().argsort(0))


def test_archetype_proteins_draws_protein_percentages(archetypes):
    is_protein = archetypes.top_features["modality"] == "protein"
    expected = 100 * is_protein.groupby(archetypes.top_features["archetype"]).mean()
    heights = [bar.get_height() for bar in pl.archetype_proteins(archetypes).patches]
    np.testing.assert_allclose(heights, expected)
