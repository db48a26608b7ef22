import numpy as np
import pytest
from scipy import special, stats

import totalvi as tv


@pytest.mark.parametrize("dof", [None, 3])
def test_densities_match_scipy(model, mdata, dof):
    table = model.differential_abundance(mdata, sample_key="donor", dof=dof)
    mean, variance = model.get_latent_representation(mdata, return_dist=True)
    distribution = (
        stats.norm(mean, variance**0.5) if dof is None else stats.t(dof, mean, variance**0.5)
    )
    for donor in table:
        others = (mdata["rna"].obs["donor"] == donor).to_numpy() & (np.arange(240) != 5)
        expected = special.logsumexp(
            distribution.logpdf(mean[5]).sum(1)[others], b=1 / others.sum()
        )
        np.testing.assert_allclose(table[donor].iloc[5], expected, rtol=1e-4)
    assert mdata.obsm["da_log_probs"].equals(table)


def test_plot_shows_a_depleted_cell_type(model, mdata):
    obs = mdata["rna"].obs
    mdata = mdata[(obs["condition"] != "case") | (obs["cell_type"] != "type1")].copy()
    model.differential_abundance(mdata, sample_key="donor")
    is_depleted = (mdata["rna"].obs["cell_type"] == "type1").to_numpy()
    mdata.obsm["X_umap"] = np.column_stack([is_depleted, np.arange(mdata.n_obs)])
    ax = tv.pl.neighborhood_abundance(
        mdata, condition_key="condition", sample_key="donor", case="case"
    )
    ratios, x = ax.collections[0].get_array(), ax.collections[0].get_offsets()[:, 0]
    assert ratios[x == 1].mean() < -1 < ratios[x == 0].mean()
