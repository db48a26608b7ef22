import numpy as np
import pytest
import torch
from scipy import stats

from totalvi.model.posterior import _sampler
from totalvi.model.posterior._samples import PosteriorSamples
from totalvi.model.queries._predictive import _sample_negative_binomial


@pytest.mark.parametrize("transform_batch", [None, ["batch1", "batch2"]])
def test_predictive_samples_are_independent_of_subset_and_chunk_size(
    model, transform_batch, monkeypatch
):
    options = {"n_samples": 40, "transform_batch": transform_batch}
    expected = model.posterior_predictive_sample(**options)
    monkeypatch.setattr(_sampler, "_CHUNK_VALUE_COUNT", 2**12)  # Less than one cell's draws.
    rows = np.random.default_rng(0).permutation(240)[:50]
    for batch_size in (None, 7):
        actual = model.posterior_predictive_sample(indices=rows, batch_size=batch_size, **options)
        for modality, counts in expected.items():
            np.testing.assert_array_equal(actual[modality], counts[rows])


@pytest.mark.parametrize("transform_batch", [None, "batch2", ["batch1", "batch2"]])
def test_predictive_counts_average_to_normalized_expression(model, transform_batch):
    options = {"indices": range(6), "transform_batch": transform_batch}
    counts = model.posterior_predictive_sample(n_samples=4_000, **options)
    means = model.get_normalized_expression(
        library_size="latent",
        include_protein_background=True,
        given_counts=False,
        n_samples=8_192,
        **options,
    )
    for samples, mean in zip(counts.values(), means, strict=True):
        assert (samples == samples.round()).all()
        z_scores = (samples.mean(-1) - mean.to_numpy()) / stats.sem(samples, axis=-1)
        assert np.abs(z_scores).max() < 5


def test_predictive_counts_match_model_variance(model):
    options = {"indices": [0], "n_samples": 20_000}
    parameters = model.get_likelihood_parameters(give_mean=False, **options)
    mean = parameters["mean"][:, 0]
    variance = mean.var(0) + (mean + mean**2 / parameters["dispersions"][:, 0]).mean(0)
    np.testing.assert_allclose(
        model.posterior_predictive_sample(**options)["rna"][0].var(-1), variance, rtol=0.12
    )


@pytest.mark.parametrize(("mean", "dispersion"), [(0.05, 2), (3, 0.3), (4, 500), (300, 8)])
def test_sample_negative_binomial_matches_scipy(mean, dispersion):
    samples = PosteriorSamples(None, None, None, None, [np.random.default_rng(0)])
    samples.z = torch.zeros(())
    counts = _sample_negative_binomial(
        samples, torch.full((200, 1, 200), float(mean)), torch.tensor(float(dispersion))
    )
    values = np.arange(int(counts.max()) + 1)
    observed = np.searchsorted(np.sort(counts.numpy(), axis=None), values, side="right") / 40_000
    np.testing.assert_allclose(
        observed, stats.nbinom.cdf(values, dispersion, dispersion / (dispersion + mean)), atol=0.008
    )
