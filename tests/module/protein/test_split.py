"""Tests of the split into background and foreground, with SciPy as the reference."""

import numpy as np
import pytest
import torch
from scipy import integrate, stats

from totalvi.module.protein._split import ProteinMixture, transfer_update

LOW, HIGH, DISPERSION, LOW_WEIGHT = 6.0, 120.0, 8.0, 0.7


def create_mixture(threshold=None, depth=1.0, outlier_probability=1e-12, low_weight=LOW_WEIGHT):
    def create_column(value):
        return torch.full((200, 1), float(value), dtype=torch.float64)

    bounds = [] if threshold is None else [np.log(depth * LOW), np.log(depth * threshold)]
    parameters = [depth * LOW, HIGH / LOW, np.log(low_weight / (1 - low_weight)), DISPERSION]
    return ProteinMixture(
        *map(create_column, parameters),
        create_column(outlier_probability)[:2],
        *map(create_column, bounds),
    )


def integrate_component(count, mean, power):
    """Return the integral of rate ** power * Poisson(count; rate) * Gamma(rate)."""
    rates = np.linspace(1e-6, 600, 60_001)
    density = stats.gamma.pdf(rates, DISPERSION, scale=mean / DISPERSION)
    return integrate.simpson(rates**power * stats.poisson.pmf(count, rates) * density, x=rates)


COUNTS = torch.arange(200, dtype=torch.float64)[:, None]


@pytest.mark.parametrize("threshold", [None, 25])
@pytest.mark.parametrize("count", [10, 24, 30, 150])
def test_split_posterior_follows_bayes_rule(threshold, count):
    split = create_mixture(threshold).split_posterior(COUNTS)
    evidence = LOW_WEIGHT * integrate_component(count, LOW, 0)
    evidence += (1 - LOW_WEIGHT) * integrate_component(count, HIGH, 0)
    probability, level = (
        (1 - LOW_WEIGHT) * integrate_component(count, HIGH, power) / evidence for power in (0, 1)
    )
    assert split.probability[count].item() == pytest.approx(probability, abs=1e-4)
    assert split.get_level()[count].item() == pytest.approx(level, rel=1e-3, abs=1e-3)


@pytest.mark.parametrize(("threshold", "expected"), [(1, 1), (25, 1 - LOW_WEIGHT), (900, 0)])
def test_split_prior_classifies_components_by_threshold(threshold, expected):
    mixture = create_mixture(threshold)
    split = mixture.split_prior()
    np.testing.assert_allclose(split.probability, expected, atol=1e-4)
    np.testing.assert_allclose(split.get_level(with_background=True), mixture.mean, rtol=2e-3)


@pytest.mark.parametrize("low_weight", [1e-9, 0.5, 1 - 1e-9])
def test_split_posterior_overrides_prior_for_extreme_counts(low_weight):
    mixture = create_mixture(25, outlier_probability=0.003, low_weight=low_weight)
    probability = mixture.split_posterior(COUNTS).probability
    assert probability[3] < 0.02
    assert probability[150] > 0.98


def test_transfer_update_scales_level_and_preserves_probability():
    source, target = create_mixture(25), create_mixture(25, depth=4)
    posterior = source.split_posterior(COUNTS)
    transferred = transfer_update(source.split_prior(), posterior, target.split_prior())
    np.testing.assert_allclose(transferred.probability, posterior.probability, atol=1e-3)
    np.testing.assert_allclose(
        transferred.get_level(), 4 * posterior.get_level(), rtol=2e-3, atol=1e-2
    )
