"""Tests of `backtest` with an asset correlation, against other integrals and by simulation."""

import numpy as np
import pytest
from scipy import integrate, stats
from scipy.special import betaincinv, expit, ndtr, ndtri

import calibrant as cb


def compute_conditional_probabilities(p, correlation, factor):
    return ndtr((ndtri(p) + correlation**0.5 * factor) / (1 - correlation) ** 0.5)


def integrate_over_beta(a, b, p, correlation):
    """Compute P(Beta(a, b) <= conditional rate) as a mean of Vasicek's closed-form distribution."""
    step_quantile = ndtri(np.clip(stats.beta.cdf(p, a, b), 1e-12, 1 - 1e-12))

    def compute_integrand(z):
        rate = betaincinv(a, b, ndtr(z))
        factor = (ndtri(rate) * (1 - correlation) ** 0.5 - ndtri(p)) / correlation**0.5
        return ndtr(-factor) * np.exp(-(z**2) / 2) / (2 * np.pi) ** 0.5

    points = step_quantile + np.array([-0.3, -0.03, -0.003, 0, 0.003, 0.03, 0.3])
    return integrate.quad(compute_integrand, -12, 8, points=points, epsabs=0, epsrel=1e-7)[0]


@pytest.mark.parametrize("correlation", [1e-6, 0.03, 0.24, 0.99])
@pytest.mark.parametrize(
    ("n", "k", "p"),
    [
        (10, 2, 0.05),
        (1000, 20, 0.01),
        (10**6, 4, 1e-6),
        (10**9, 20_050_000, 0.02),
        (10**9, 9, 3e-9),
    ],
)
def test_p_values_match_integral_over_beta_distribution(n, k, p, correlation):
    total = cb.backtest([0, 1], [p, p], 1, counts=[n - k, k], asset_correlation=correlation).total
    expected = [
        integrate_over_beta(a, b, p, correlation)
        for a, b in [(k + 0.5, n - k + 0.5), (k, n - k + 1)]
    ]
    np.testing.assert_allclose([total.jeffreys, total.binomial], expected, rtol=1e-5)


@pytest.mark.parametrize("correlation", [0.03, 0.9])
def test_unequal_probabilities_match_integral_over_all_rows(correlation):
    rng = np.random.default_rng(0)
    p = expit(rng.normal(-4, 2, 2000))
    y, factor = rng.random(2000) < 1.5 * p, np.linspace(-8, 8, 2001)
    rates = compute_conditional_probabilities(p, correlation, factor[:, None]).mean(axis=1)
    expected = np.trapezoid(
        stats.binom.sf(y.sum() - 1, 2000, rates) * stats.norm.pdf(factor), factor
    )
    total = cb.backtest(y, p, asset_correlation=correlation).total
    assert total.binomial == pytest.approx(expected, rel=1e-4)
    assert total.predicted_interval == pytest.approx(
        np.interp(ndtri([0.025, 0.975]), factor, rates), rel=1e-3
    )


def test_vanishing_correlation_matches_independent_rows():
    y, p = [0, 1, 0, 0, 1, 1], [0, 0.02, 0.02, 0.3, 0.3, 1]
    options = {"counts": [5, 6, 94, 60, 40, 5], "alternative": "two-sided"}
    expected = cb.backtest(y, p, [*"ABBCCD"], **options)
    actual = cb.backtest(y, p, [*"ABBCCD"], asset_correlation=1e-12, **options)
    for a, b in zip(
        (*actual.grades, actual.total), (*expected.grades, expected.total), strict=True
    ):
        assert (a.jeffreys, a.binomial) == pytest.approx((b.jeffreys, b.binomial))


def test_type_i_error_is_controlled_under_common_factor():
    rng = np.random.default_rng(0)
    p, counts = np.array([0.002, 0.02, 0.3]), np.array([20_000, 5000, 1000])
    rejections = {0.0: [], 0.03: []}
    for factor in ndtri((np.arange(100) + 0.5) / 100):
        events = rng.binomial(counts, compute_conditional_probabilities(p, 0.03, factor))
        for correlation, values in rejections.items():
            result = cb.backtest(
                events / counts, p, [*"ABC"], counts=counts, asset_correlation=correlation
            )
            values.append([grade.light != "green" for grade in (*result.grades, result.total)])
    assert np.mean(rejections[0.0]) > 0.2
    np.testing.assert_allclose(np.mean(rejections[0.03], axis=0), 0.05, atol=0.021)
