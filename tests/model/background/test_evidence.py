"""The lowest population and the decision on it, for simulated log expected counts."""

import numpy as np
import pytest

from totalvi.model.background._evidence import Evidence, decide_background
from totalvi.model.background._lowest_population import (
    find_lowest_population,
    fit_nonspecific_binding,
)

CELL_COUNT = 1_000
PANEL_LEVELS = np.array([4, 6, 8, 10, 15, 20])


def simulate_panel(rng):
    """Return log rates of proteins that are 30 times their background in a third of the cells."""
    is_positive = rng.random((CELL_COUNT, len(PANEL_LEVELS))) < 1 / 3
    return np.log(PANEL_LEVELS * np.where(is_positive, 30, 1)) + rng.normal(
        0, 0.12, is_positive.shape
    )


def has_negative_cells(rates, gene_counts=np.nan, ambient=np.nan, *, is_pan_leukocyte=False):
    rng = np.random.default_rng(0)
    adjusted = np.column_stack(
        [simulate_panel(rng), np.log(rates) + rng.normal(0, 0.12, CELL_COUNT)]
    )
    is_last = np.arange(adjusted.shape[1]) == len(PANEL_LEVELS)
    genes = np.full(adjusted.shape, np.nan)
    genes[:, -1] = gene_counts
    log_ambient = np.where(is_last, np.log(ambient), np.nan)
    evidence = Evidence(adjusted, genes, log_ambient, is_last & False, is_last & is_pan_leukocyte)
    return decide_background(find_lowest_population(adjusted), evidence).has_negative_cells[-1]


def test_fit_nonspecific_binding_recovers_binding_and_levels():
    rng = np.random.default_rng(0)
    binding = rng.normal(0, 0.4, CELL_COUNT)
    log_rates = simulate_panel(rng) + binding[:, None]
    estimate, loading = fit_nonspecific_binding(log_rates, np.zeros(len(PANEL_LEVELS), bool))
    assert np.corrcoef(estimate, binding)[0, 1] > 0.9
    population = find_lowest_population(log_rates - np.outer(estimate, loading))
    np.testing.assert_allclose(np.exp(population.level), PANEL_LEVELS, rtol=0.1)


@pytest.mark.parametrize(
    ("level", "evidence", "expected"),
    [
        (6, {}, True),
        (900, {}, False),
        (12, {"gene_counts": 2}, False),
        (6, {"is_pan_leukocyte": True}, False),
        (900, {"ambient": 800}, True),
        (12, {"ambient": 0.5}, False),
    ],
)
def test_decide_background_classifies_single_population_by_evidence(level, evidence, expected):
    assert has_negative_cells(level, **evidence) == expected


def test_decide_background_detects_high_background_from_rare_marker_gene():
    is_rare = np.arange(CELL_COUNT) < 0.04 * CELL_COUNT
    rates = np.where(is_rare, 240, 85)
    assert not has_negative_cells(rates)
    assert has_negative_cells(rates, gene_counts=np.where(is_rare, 1, 0.005))
