import numpy as np
import statsmodels.api as sm
from scipy import stats

from totalvi._utils.statistics import compute_pvalues, moderate_variances
from totalvi.tl._common.design import Design
from totalvi.tl._common.linear_models import fit_count_models, solve_least_squares

MATRIX = np.column_stack([np.ones(12), np.arange(12) < 6, np.arange(12) % 3])


def test_least_squares_matches_statsmodels():
    rng = np.random.default_rng(0)
    values, weights = rng.normal(size=(12, 4)), rng.uniform(0.5, 3, (12, 4))
    actual = solve_least_squares(values, weights, MATRIX)
    for column in range(4):
        expected = sm.WLS(values[:, column], MATRIX, weights[:, column]).fit()
        np.testing.assert_allclose(actual.effect[column], expected.params[1])
        np.testing.assert_allclose(
            actual.unscaled_variance[column], expected.normalized_cov_params[1, 1]
        )


def test_count_model_intervals_cover_simulated_effects():
    rng = np.random.default_rng(0)
    sizes, lfc = rng.lognormal(0, 0.7, 12), rng.normal(0, 1, 2_000)
    mean = sizes[:, None] * rng.lognormal(4, 1.2, 2_000) * 2 ** np.outer(MATRIX[:, 1], lfc)
    shape = 1 / rng.lognormal(-2.3, 0.6, 2_000)
    counts = rng.negative_binomial(shape, shape / (shape + mean)).astype(float)
    effects = fit_count_models(counts, sizes, Design(MATRIX, 6, 6, None, False))
    table = effects.to_table(None, delta=0)
    assert 0.94 < ((table["lfc_lower"] < lfc) & (lfc < table["lfc_upper"])).mean() < 0.985


def test_moderation_recovers_the_prior_degrees_of_freedom():
    rng = np.random.default_rng(0)
    variances = 2 * 8 / rng.chisquare(8, 20_000) * rng.chisquare(4, 20_000) / 4
    moderated, dof = moderate_variances(variances, 4)
    np.testing.assert_allclose(dof, 12, rtol=0.06)
    np.testing.assert_allclose(moderated, (8 * 2 + 4 * variances) / 12, rtol=0.08)


def test_pvalues_without_a_threshold_are_those_of_the_t_test():
    effect = np.array([-3.0, 0.0, 1.0])
    np.testing.assert_allclose(
        compute_pvalues(effect, np.ones(3), 7), 2 * stats.t.sf(abs(effect), 7)
    )
