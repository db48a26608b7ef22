import numpy as np
import scvi


def test_query_seed_defaults_to_scvi_settings_seed(model, monkeypatch):
    def sample_latent(**options):
        return model.get_latent_representation(give_mean=False, **options)

    expected, unseeded = sample_latent(seed=3), sample_latent()
    monkeypatch.setattr(scvi.settings, "_seed", 3)
    np.testing.assert_array_equal(sample_latent(), expected)
    np.testing.assert_array_equal(sample_latent(seed=0), unseeded)
    assert not np.allclose(expected, unseeded)


def test_mean_is_more_accurate_than_n_independent_samples(model):
    def compute_rms_error(actual, reference_samples):
        return np.sqrt(np.mean((np.log1p(actual) - np.log1p(reference_samples.mean(-1))) ** 2))

    options = {"indices": range(40), "library_size": 1e4, "return_numpy": True}
    samples = model.get_normalized_expression(n_samples=2_000, return_mean=False, **options)
    means = model.get_normalized_expression(n_samples=25, **options)
    for reference_samples, mean in zip(samples, means, strict=True):
        assert compute_rms_error(mean, reference_samples) < compute_rms_error(
            reference_samples[..., :25].mean(-1), reference_samples
        )


def test_samples_are_independent_between_cells_and_seeds(model):
    def sample_background(seed):
        return model.get_likelihood_parameters(
            indices=range(8), n_samples=1_000, give_mean=False, seed=seed
        )["background_mean"][..., 0]

    correlation = np.corrcoef(np.hstack([sample_background(0), sample_background(1)]).T)
    assert np.abs(correlation - np.eye(16)).max() < 0.15
