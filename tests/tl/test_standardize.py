import numpy as np
from helpers import fit_model, make_mudata

import totalvi as tv


def test_negative_cells_are_standard_and_one_threshold_serves_two_staining_depths():
    mdata, rng = tv.datasets.simulate(400, 60, 8, cell_types=4), np.random.default_rng(0)
    is_positive = np.tile(np.eye(4), 2)[mdata["rna"].obs["cell_type"].cat.codes].astype(bool)
    is_deep = (mdata["rna"].obs["batch"] == "batch2").to_numpy()
    means = np.where(is_positive, 90, 5) * np.where(is_deep, 10, 1)[:, None]
    mdata["prot"].X = rng.poisson(means * rng.gamma(20, 0.05, means.shape))
    model = fit_model(make_mudata(mdata["rna"], mdata["prot"]), max_epochs=None)
    tv.tl.standardize(model)
    # The last antibody is a declared isotype control.
    scores, is_positive = model.adata["prot"].layers["standardized"][:, :7], is_positive[:, :7]
    for rows in (is_deep, ~is_deep):
        negative = scores[rows][~is_positive[rows]]
        np.testing.assert_allclose([negative.mean(), negative.std()], [0, 1], atol=0.2)
        assert ((scores[rows] > 3.5) == is_positive[rows]).mean() > 0.99
