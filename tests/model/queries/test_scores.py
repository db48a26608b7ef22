import pytest


def test_likelihood_bounds_are_ordered(model):
    errors = model.get_reconstruction_error(indices=range(60))
    elbo, loose_bound, tight_bound = (
        model.get_elbo(indices=range(60), n_samples=50),
        model.get_marginal_ll(indices=range(60), n_mc_samples=10),
        model.get_marginal_ll(indices=range(60), n_mc_samples=200),
    )
    assert elbo < loose_bound < tight_bound < 0
    assert 0 < sum(errors.values()) < -elbo
    assert model.get_marginal_ll(n_mc_samples=1) == pytest.approx(float(model.get_elbo()), abs=1.5)
