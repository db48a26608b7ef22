import numpy as np
import pytest


@pytest.mark.parametrize("mode", ["paper", "change", "vanilla"])
def test_pair_test_matches_equations(model, mode):
    cell_types, rng = model.adata["rna"].obs["cell_type"], np.random.default_rng(0)

    def sample_levels(name):
        modality_samples = model.get_normalized_expression(
            indices=cell_types == name,
            n_samples=200,
            return_mean=False,
            transform_batch="batch1",
            sample_protein_mixing=mode == "paper",
            given_counts=False,
            seed=1,
        )
        levels = np.concatenate([modality_samples[0], modality_samples[1] + 0.5], axis=1)
        return rng.choice(np.moveaxis(levels, 1, 2).reshape(-1, 68), 6_000)

    levels1, levels2 = sample_levels("type1"), sample_levels("type2")
    lfc = np.log2(levels1 / levels2)
    pseudocount_lfc = np.log2((levels1 + 1e-5) / (levels2 + 1e-5))
    expected = {
        "paper": (abs(lfc) >= 0.2).mean(0),
        "change": np.maximum((pseudocount_lfc >= 0.2).mean(0), (pseudocount_lfc <= -0.2).mean(0)),
        "vanilla": (lfc > 0).mean(0) + (lfc == 0).mean(0) / 2,
    }[mode]
    table = model.differential_expression(
        None, "cell_type", "type1", "type2", mode=mode, transform_batch="batch1", interval=0.5
    ).loc[model.schema.features.index]
    actual = table["proba_m1" if mode == "vanilla" else "proba_de"]
    np.testing.assert_allclose(actual, expected, atol=0.04)
    quantiles = table[["lfc_lower", "lfc_median", "lfc_upper"]][:60].T
    np.testing.assert_allclose(quantiles, np.quantile(lfc[:, :60], [0.25, 0.5, 0.75], 0), atol=0.1)
