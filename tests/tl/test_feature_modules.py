import pandas as pd
from scipy.cluster import hierarchy

import totalvi as tv


def test_feature_modules_and_trends_recover_simulated_trajectory(case_control_model):
    modules = tv.tl.feature_modules(
        case_control_model,
        groupby="cell_type",
        group1="type1",
        group2="type2",
        n_genes=5,
        n_neighbors=2,
    )
    features = modules.features
    markers = features[features["is_marker"]]
    assert markers.groupby("modality").size().to_dict() == {"protein": 6, "rna": 10}
    assert len(features) > len(markers)
    # type1 differentiates toward type2, so their markers form anticorrelated modules in type1.
    table = pd.crosstab(markers["group"], markers["module"])
    assert table.max(axis=1).sum() >= 14
    assert table.idxmax(axis=1).is_unique
    assert modules.correlations["type1"].index.equals(features.index)
    assert hierarchy.leaves_list(modules.linkages["type2"]).tolist() == list(range(len(features)))

    actual = tv.tl.trends(case_control_model, features=modules, along="pseudotime")
    assert len(actual.position) == case_control_model.adata["rna"].obs["pseudotime"].count()
    genes = markers[markers["modality"] == "rna"]
    is_increasing = genes["group"] == "type2"
    assert (actual.curves.iloc[-1] > actual.curves.iloc[0])[genes.index].equals(is_increasing)
    assert (actual.summary["spearman"][genes.index] > 0).equals(is_increasing)
    assert (actual.summary["padj"][genes.index] < 0.01).mean() > 0.7
