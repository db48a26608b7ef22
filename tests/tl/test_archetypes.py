import numpy as np
import pytest
from helpers import create_model, fit_model
from scipy import stats
from scipy.spatial.distance import cdist

import totalvi as tv


def test_archetypes_match_their_definitions_and_include_cell_types(
    case_control_model, planted_mdata
):
    actual = tv.tl.archetypes(
        case_control_model, planted_mdata, transform_batch="batch1", min_activity=0.3
    )
    active = actual.summary.index[actual.summary["active"]]
    assert 2 < len(active) < 20
    cells = np.hstack(
        case_control_model.get_normalized_expression(transform_batch="batch1", given_counts=False)
    )
    expected = (actual.expression - cells.mean(0)) / cells.std(0)
    np.testing.assert_allclose(actual.scores.iloc[:, :-2], expected.iloc[:, :-2], atol=1e-2)
    distance = cdist(
        case_control_model.get_latent_representation(), np.eye(20)[active], "cityblock"
    )
    scaled = (distance - distance.min(0)) / np.ptp(distance, axis=0)
    np.testing.assert_allclose(planted_mdata.obsm["archetype_distance"], scaled, atol=1e-4)
    for archetype, top in actual.top_features.groupby("archetype"):
        n_genes, n_proteins = (
            (top["modality"] == modality).sum() for modality in ("rna", "protein")
        )
        table = [[n_proteins, n_genes], [16 - n_proteins, 120 - n_genes]]
        pvalue = stats.fisher_exact(table, "greater").pvalue
        assert actual.summary["pvalue"][archetype] == pytest.approx(pvalue)
    assert not actual.top_features["feature"].str.startswith("isotype").any()

    rna = planted_mdata["rna"]
    for name in ("type2", "type3"):
        nearest = actual.distance[rna.obs["cell_type"] == name].mean().idxmin()
        assert actual.scores.loc[nearest, rna.var_names[rna.var["marker_of"] == name]].mean() > 1


def test_archetypes_require_a_simplex_and_an_active_dimension(mdata):
    with pytest.raises(ValueError, match=r"normal latent space.*latent_distribution='ln'"):
        tv.tl.archetypes(create_model(mdata, latent_distribution="normal"))
    with pytest.raises(ValueError, match="No latent dimension is active"):
        tv.tl.archetypes(fit_model(mdata, max_epochs=1), min_activity=1)
