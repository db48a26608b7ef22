import numpy as np
import pytest
from helpers import convert_to_anndata, fit_model, subset_mudata
from scvi.criticism import PosteriorPredictiveCheck


@pytest.mark.parametrize("modality", ["rna", "prot", None])
def test_criticism_matches_modeled_features_by_name(mdata, modality):
    mdata["rna"].var["highly_variable"] = np.arange(60) % 3 == 0
    data = mdata if modality else convert_to_anndata(mdata)
    model = fit_model(
        data, {"batch_key": "batch", "gene_mask_key": "highly_variable"}, max_epochs=1
    )
    reordered = subset_mudata(
        mdata, range(239, -1, -1), slice(None, None, -1), slice(None, None, -1)
    )
    check = PosteriorPredictiveCheck(
        reordered if modality else reordered["rna"],
        {"totalvi": model},
        n_samples=2,
        indices=list(range(30)),
        modality=modality,
    )
    names = reordered.obs_names[:30]
    samples = model.posterior_predictive_sample(indices=names, n_samples=2)[modality or "rna"]
    actual_samples = check.samples_dataset["totalvi"].data
    expected_samples = samples[:, ::-1]
    assert actual_samples.shape == expected_samples.shape
    np.testing.assert_array_equal(actual_samples.data, expected_samples[expected_samples != 0])
    features = model.schema.proteins if modality == "prot" else model.schema.genes
    expected_counts = reordered[modality or "rna"][names].to_df()[features[::-1]]
    np.testing.assert_array_equal(check.raw_counts.to_scipy_sparse().toarray(), expected_counts)
    assert reordered["rna"].n_vars == 60
