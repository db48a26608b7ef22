import anndata
import mudata
import numpy as np
import pandas as pd
import pytest
from helpers import (
    TRAIN_OPTIONS,
    convert_to_anndata,
)

import totalvi as tv

SHORT_TRAIN_OPTIONS = {"max_epochs": 2, **TRAIN_OPTIONS}


def test_transfer_labels_requires_one_latent_space(mdata, query, tmp_path):
    def transfer_cell_types(reference, query):
        return tv.tl.transfer_labels(reference, query, "cell_type", inplace=False)

    model = tv.tl.fit(mdata, batch_key="batch", **SHORT_TRAIN_OPTIONS)
    unrelated = convert_to_anndata(query)
    unrelated_model = tv.tl.fit(unrelated, batch_key="batch", seed=1, **SHORT_TRAIN_OPTIONS)
    model.save(tmp_path / "model")
    query_model = tv.tl.map_query(tmp_path / "model", query, **SHORT_TRAIN_OPTIONS)
    second_query = query["rna"][:100].copy()
    second_query.obs["batch"] = "later"
    tv.tl.map_query(query_model, second_query, **SHORT_TRAIN_OPTIONS)
    mdata.write(tmp_path / "reference.h5mu")
    unrelated[::-2].copy().write(tmp_path / "unrelated.h5ad")

    for reference in (model, mdata[:99], mudata.read_h5mu(tmp_path / "reference.h5mu")[9:].copy()):
        for compatible in (query, second_query[:20]):
            assert transfer_cell_types(reference, compatible).notna().all(axis=None)
        for incompatible in (unrelated[:9], anndata.read_h5ad(tmp_path / "unrelated.h5ad")):
            with pytest.raises(ValueError, match="different models"):
                transfer_cell_types(reference, incompatible)

    # A custom embedding replaces one whose record remains in `uns`.
    mdata.obsm["X_totalvi"] = unrelated_model.get_latent_representation() + 1e-3
    assert transfer_cell_types(mdata, unrelated).notna().all(axis=None)


@pytest.mark.parametrize("placeholder", ["Unknown", "UNASSIGNED", "not annotated", "N/A", ""])
def test_transfer_labels_ignores_placeholder_labels(mdata, placeholder):
    reference, query = mdata["rna"][:60].copy(), mdata["rna"][:2].copy()
    reference.obsm["X_totalvi"], query.obsm["X_totalvi"] = np.arange(60.0)[:, None], np.ones((2, 1))
    reference.obs["label"] = ["NK", placeholder, placeholder] * 20
    options = {"max_novelty": np.inf, "inplace": False}
    for categories, expected in ((None, ["NK", 1]), ("NK", [placeholder, 1])):
        table = tv.tl.transfer_labels(
            reference, query, "label", unlabeled_category=categories, **options
        )
        assert table.iloc[0, :2].tolist() == expected


def test_transfer_labels_matches_precomputed_votes(mdata):
    reference, query = mdata["rna"][:20].copy(), mdata["rna"][:3].copy()
    reference.obsm["X_totalvi"] = np.arange(20.0)[:, None]
    reference.obs["label"] = ["a"] * 9 + [None] + ["b"] * 10
    query.obsm["X_totalvi"] = np.array([[7.9], [9.2], [np.nan]])
    actual = tv.tl.transfer_labels(reference, query, "label", n_neighbors=4, inplace=False)
    assert actual["label_predicted"].tolist()[:2] == ["a", "b"]  # The second is a tie.
    pd.testing.assert_series_equal(
        actual["label_predicted_confidence"],
        pd.Series([0.75, 0.5, np.nan], query.obs_names),
        check_names=False,
    )
