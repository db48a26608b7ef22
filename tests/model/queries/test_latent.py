import numpy as np
from scipy import special


def test_latent_representation_is_mean_of_softmax(model):
    mean, variance = model.get_latent_representation(indices=range(20), return_dist=True)
    delta = np.random.default_rng(0).normal(mean, np.sqrt(variance), (20_000, *mean.shape))
    np.testing.assert_allclose(
        model.get_latent_representation(indices=range(20)),
        special.softmax(delta, -1).mean(0),
        atol=0.003,
    )
