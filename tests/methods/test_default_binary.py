"""Tests of `AutoCalibration` on simulated binary data."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import brentq
from scipy.special import expit, logit
from scipy.stats import norm
from sklearn.isotonic import IsotonicRegression
from support import make_binary_data

import calibrant as cb

TRUE_CURVES = {
    "calibrated": lambda z: expit(z),
    "overconfident": lambda z: expit(0.3 * z),
    "shifted": lambda z: expit(z - 2),
    "noisy labels": lambda z: 0.15 + 0.7 * expit(3 * z),
    "step function": lambda z: np.where(z > 0.5, 0.7, 0.2),
}


def simulate_logits(true_curve, n, seed=0, logit_mean=0):
    rng = np.random.default_rng(seed)
    z = rng.normal(logit_mean, 2, n)
    return z, rng.random(n) < true_curve(z)


def compute_excess_loss(true_p, p):
    return cb.metrics.log_loss(true_p, p) - cb.metrics.log_loss(true_p, true_p)


@pytest.mark.parametrize("true_curve", TRUE_CURVES.values(), ids=TRUE_CURVES)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_map_is_strictly_monotone_in_open_unit_interval_with_bounded_knot_count(true_curve, dtype):
    z, y = simulate_logits(true_curve, 2000)
    cal = cb.AutoCalibration().fit(expit(z).astype(dtype), y)
    scores = np.r_[0, 1e-30, 1e-12, expit(np.linspace(-12, 12, 500)), 1 - 1e-7, 1]
    assert (np.diff([0, *cal.transform(scores), 1]) > 0).all()
    assert (np.abs(cal.transform(scores.astype(np.float32)).astype(float) - 0.5) < 0.5).all()
    assert len(cal.map_.knots) <= 64


@pytest.mark.parametrize("true_curve", TRUE_CURVES.values(), ids=TRUE_CURVES)
def test_fit_converges_to_increasing_true_curve(true_curve):
    (z, y), (z_test, _) = (
        simulate_logits(true_curve, 200_000),
        simulate_logits(true_curve, 20_000, seed=1),
    )
    assert (
        compute_excess_loss(true_curve(z_test), cb.AutoCalibration().fit(z, y).transform(z_test))
        < 0.003
    )


def test_excess_loss_on_calibrated_scores_is_below_half_of_platt():
    z_test, _ = simulate_logits(expit, 2000, seed=99)
    excess_losses = {cb.AutoCalibration: 0.0, cb.PlattScaling: 0.0}
    for seed in range(20):
        for method in excess_losses:
            p = method().fit(*simulate_logits(expit, 300, seed)).transform(z_test)
            excess_losses[method] += compute_excess_loss(expit(z_test), p)
    assert excess_losses[cb.AutoCalibration] < 0.5 * excess_losses[cb.PlattScaling]


@pytest.mark.parametrize(("n", "logit_mean"), [(30, 0), (400, -6)], ids=["30 rows", "5 positives"])
def test_excess_loss_on_small_samples_is_below_platt(n, logit_mean):
    def compute_true_probability(z):
        return expit(0.7 * z + 0.2 * logit_mean)

    z_test, _ = simulate_logits(compute_true_probability, 2000, 99, logit_mean)
    samples = [simulate_logits(compute_true_probability, n, seed, logit_mean) for seed in range(20)]
    auto_loss, platt_loss = (
        sum(
            compute_excess_loss(
                compute_true_probability(z_test), method().fit(z, y).transform(z_test)
            )
            for z, y in samples
            if y.any()
        )
        for method in (cb.AutoCalibration, cb.PlattScaling)
    )
    assert auto_loss < platt_loss


def test_weights_correct_for_downsampled_negatives():
    def compute_true_probability(z):
        return expit(0.5 * z - 3)

    z, y = simulate_logits(compute_true_probability, 300_000, logit_mean=-7)
    is_sampled = y | (np.arange(len(y)) % 100 == 0)
    p = (
        cb.AutoCalibration()
        .fit(z[is_sampled], y[is_sampled], np.where(y, 1, 100)[is_sampled])
        .transform(z)
    )
    assert p.mean() == pytest.approx(y.mean(), rel=0.1)
    assert compute_excess_loss(compute_true_probability(z), p) < 0.003 * cb.metrics.log_loss(
        y, compute_true_probability(z)
    )


def test_fit_to_decreasing_scores_is_affine_invariant():
    z, y = simulate_logits(lambda z: expit(-z - 2), 3000)
    credit_scores, score_grid = (650 + 30 * z).round(), np.arange(0.0, 2000, 5)
    cal = cb.AutoCalibration().fit(credit_scores, y)
    assert (np.diff(cal.transform(score_grid)) < 0).all()
    assert "less likely" in cal.description_
    rescaled_calibrator = cb.AutoCalibration().fit(1e6 + credit_scores / 64, y)
    assert_allclose(
        rescaled_calibrator.transform(1e6 + credit_scores / 64),
        cal.transform(credit_scores),
        atol=1e-3,
    )


def test_transform_extrapolates_beyond_fitted_range():
    rng = np.random.default_rng(0)
    p = rng.uniform(0.3, 0.7, 20_000)
    actual = cb.AutoCalibration().fit(p, rng.random(len(p)) < p).transform([0.05, 0.95])
    assert_allclose(actual, [0.05, 0.95], atol=0.07)


@pytest.mark.parametrize("shift", [-2, 0, 2])
def test_keep_top_class_preserves_predicted_class(shift):
    z, y = simulate_logits(lambda z: expit(z + shift), 2000)
    z_test = np.linspace(-9, 9, 1001)
    actual = cb.AutoCalibration(keep_top_class=True).fit(z, y).transform(z_test)
    assert (np.sign(actual - 0.5) == np.sign(z_test)).all()
    assert (np.diff(actual) > 0).all()


def test_description_reports_type_of_miscalibration():
    def fit_description(true_curve):
        z, y = simulate_logits(true_curve, 20_000)
        return cb.AutoCalibration().fit(expit(z), y).description_

    assert "nearly as they were" in fit_description(TRUE_CURVES["calibrated"])
    assert "too high throughout" in fit_description(TRUE_CURVES["shifted"])
    description = fit_description(lambda z: expit(np.minimum(z, 1 + 0.3 * (z - 1))))
    assert description.startswith("the scores were overconfident from 0.7")
    assert ";" not in description


def test_fit_to_logits_matches_fit_to_probabilities():
    p, y = make_binary_data(3000)
    actual = cb.AutoCalibration().fit_transform(logit(p), y)
    assert_allclose(actual, cb.AutoCalibration().fit_transform(p, y), atol=0.02)


@pytest.mark.parametrize("score_bounds", [(0, 1), (0.1, 0.9), (-np.inf, np.inf)])
def test_fit_is_unbiased_at_extreme_scores(score_bounds):
    scores = np.repeat(score_bounds, 2)
    cal = cb.AutoCalibration().fit(scores, [0, 1, 0, 1], counts=[3e5, 1e5, 1e5, 3e5])
    assert_allclose(cal.transform(score_bounds), [0.25, 0.75], atol=2e-4)


def test_excess_loss_under_mild_miscalibration_is_near_parametric_rate():
    """The true logistic model has an excess log loss of 1 / n; untempered evidence has 2.2 / n."""
    rng, n = np.random.default_rng(0), 300
    z_test = np.random.default_rng(1).normal(0, 2, 4000)
    true_p, excess_losses = expit(0.8 * z_test + 0.25), []
    for _ in range(40):
        z = rng.normal(0, 2, n)
        cal = cb.AutoCalibration().fit(expit(z), rng.random(n) < expit(0.8 * z + 0.25))
        loss = cb.metrics.log_loss(true_p, cal.transform(expit(z_test)))
        excess_losses.append(loss - cb.metrics.log_loss(true_p, true_p))
    assert np.mean(excess_losses) < 1.6 / n


def compute_excess_loss_percent(true_p, p):
    return 100 * compute_excess_loss(true_p, p) / cb.metrics.log_loss(true_p, true_p)


@pytest.mark.parametrize(("scale", "sign"), [("logit", 1), ("score", 1), ("score", -1)])
def test_five_separable_events_give_regularized_probability(scale, sign):
    z, y = np.r_[np.linspace(-6, 2, 245), 2.5, 4, 5, 6, 7], np.arange(250) >= 245
    (p,) = cb.AutoCalibration(scale=scale).fit(sign * z, y).transform([0.0])
    assert 1e-4 < p < 0.02


def test_separable_events_with_extreme_logits_give_regularized_probability():
    z, y = np.r_[np.linspace(-6, 2, 245), 2.5, 4, 5, 6, 7], np.arange(250) >= 245
    assert cb.AutoCalibration().fit(5 * z - 20, y).transform([-20.0])[0] > 1e-4
    # The outcomes do not contradict these logits, so the identity has most of the weight.
    assert cb.AutoCalibration().fit(5 * z - 12, y).transform([-12.0])[0] > 5 * expit(-12)


def test_description_does_not_report_tail_shrinkage_as_miscalibration():
    rng = np.random.default_rng(0)
    z = rng.normal(0, 8, 20_000)
    cal = cb.AutoCalibration().fit(z, rng.random(len(z)) < expit(z))
    assert cal.transform([-20.0])[0] > 100 * expit(-20)
    assert "nearly as they were" in cal.description_


def test_correct_extreme_logits_keep_extreme_probabilities():
    rng = np.random.default_rng(0)
    y = np.arange(250) >= 245
    z = np.where(y, 40, -40) + rng.normal(0, 9, 250)
    assert cb.AutoCalibration().fit(z, y).transform([-40.0])[0] < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("left_rate", "right_rate", "threshold", "width"),
    [(0.1, 0.9, 0.5, 1), (0.001, 0.999, 0.73, 1), (0.001, 0.9, 999, 1000), (0.9, 0.02, 31, 1000)],
)
def test_excess_loss_on_step_function_is_comparable_to_isotonic(
    left_rate, right_rate, threshold, width
):
    rng = np.random.default_rng(0)
    x, x_test = width * rng.random((2, 1_000_000))
    y, true_p = (
        rng.random(len(x)) < np.where(x > threshold, right_rate, left_rate),
        np.where(x_test > threshold, right_rate, left_rate),
    )
    cal = cb.AutoCalibration().fit(x, y)
    reference = IsotonicRegression(increasing=right_rate > left_rate, y_min=1e-6, y_max=1 - 1e-6)
    isotonic_p = reference.fit(x, y).predict(x_test.clip(x.min(), x.max()))
    auto_loss, isotonic_loss = (
        compute_excess_loss_percent(true_p, p) for p in (cal.transform(x_test), isotonic_p)
    )
    assert auto_loss < 2 * isotonic_loss + 0.05
    assert cal.transform([threshold - width / 1000])[0] == pytest.approx(left_rate, rel=0.3)
    assert (np.diff(cal.transform(np.sort(x_test)[::100])) * (right_rate - left_rate) > 0).all()


@pytest.mark.parametrize("n", [50_000, 50_001, 300_000])
@pytest.mark.parametrize("width", [2e-4, 1e-7])
def test_fit_resolves_narrow_score_clusters(n, width):
    rng = np.random.default_rng(0)
    is_upper_cluster, cluster_offset = rng.random(n) < 0.5, rng.random(n)
    x, true_p = (
        np.where(is_upper_cluster, 0.8, 0.2) + width * cluster_offset,
        0.02 + 0.48 * (is_upper_cluster + cluster_offset),
    )
    p = cb.AutoCalibration().fit(x, rng.random(n) < true_p).transform(x)
    assert compute_excess_loss_percent(true_p, p) < 0.2


def test_step_fit_supports_weights_and_soft_labels():
    rng = np.random.default_rng(0)
    x, sample_weight = rng.random(200_000), rng.uniform(0.5, 2, 200_000)
    true_p = np.where(x > 0.7, 0.99, 0.01)
    for y in (true_p, rng.random(len(x)) < true_p):
        p = cb.AutoCalibration().fit(x, y, sample_weight).transform([0.6999, 0.7001])
        assert_allclose(p, [0.01, 0.99], atol=0.01)


def test_large_counts_resolve_forty_steps():
    rng = np.random.default_rng(0)
    x = (np.arange(1000) + 0.5) / 1000
    true_p = 0.02 + 0.024 * np.floor(40 * x)
    rates = rng.binomial(10**6, true_p) / 10**6
    cal = cb.AutoCalibration().fit(x, rates, counts=np.full(1000, 10**6))
    assert_allclose(cal.transform(x), true_p, atol=0.002)


@pytest.mark.slow
@pytest.mark.parametrize(("n", "sigma"), [(30, 0), (2000, 3)], ids=["30 rows", "uneven weights"])
def test_excess_loss_on_calibrated_scores_is_bounded_for_small_effective_sample(n, sigma):
    z_test, _ = simulate_logits(expit, 1000, seed=999)
    excess_percents = []
    for seed in range(200):
        sample_weight = np.random.default_rng([seed, 1]).lognormal(0, sigma, n)
        cal = cb.AutoCalibration().fit(*simulate_logits(expit, n, seed), sample_weight)
        excess_percents.append(compute_excess_loss_percent(expit(z_test), cal.transform(z_test)))
    assert np.mean(excess_percents) < 1.5
    assert max(excess_percents) < 17


def test_thirty_rows_correct_large_logit_shift():
    def compute_true_probability(z):
        return expit(z - 3)

    z_test, _ = simulate_logits(compute_true_probability, 1000, seed=99, logit_mean=2)
    calibrators = (
        cb.AutoCalibration().fit(*simulate_logits(compute_true_probability, 30, seed, logit_mean=2))
        for seed in range(20)
    )
    mean_excess_loss = np.mean(
        [
            compute_excess_loss(compute_true_probability(z_test), cal.transform(z_test))
            for cal in calibrators
        ]
    )
    assert mean_excess_loss < 0.1 * compute_excess_loss(
        compute_true_probability(z_test), expit(z_test)
    )


def simulate_relative_excess_loss(
    row_count, event_count, logit_std, *, distort=lambda z: z, weighting=None, repeat_count=100
):
    """Return the default's mean excess log loss, as a percentage of the prevalence's log loss."""
    quantiles, prevalence = norm.ppf((np.arange(200) + 0.5) / 200), event_count / row_count
    mean = brentq(lambda mean: expit(mean + logit_std * quantiles).mean() - prevalence, -20, 20)
    z_test, rng, excess_losses = mean + logit_std * quantiles, np.random.default_rng(0), []
    while len(excess_losses) < repeat_count:
        z, options = rng.normal(mean, logit_std, row_count), {}
        if weighting == "counts":
            z, options = z[::5], {"counts": np.full(row_count // 5, 5)}
        elif weighting == "exposures":
            options = {"sample_weight": rng.lognormal(0, 1, row_count)}
        elif weighting == "pareto":
            options = {"sample_weight": 1 + rng.pareto(1.5, row_count)}
        trial_count = options.get("counts", 1)
        y = rng.binomial(trial_count, expit(z)) / trial_count
        if 0 < y.mean() < 1:
            cal = cb.AutoCalibration().fit(expit(distort(z)), y, **options)
            p = cal.transform(expit(distort(z_test)))
            excess_losses.append(compute_excess_loss(expit(z_test), p))
    return 100 * np.mean(excess_losses) / cb.metrics.log_loss([prevalence], [prevalence])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("row_count", "event_count", "logit_std", "weighting"),
    [
        (250, 11, 1.2, None),
        (250, 239, 1.2, None),
        (100, 4, 0.5, None),
        (1000, 5, 2.5, None),
        (250, 11, 1.2, "counts"),
        (250, 11, 1.2, "exposures"),
        (250, 11, 1.2, "pareto"),
    ],
)
def test_excess_loss_on_calibrated_scores_is_bounded_for_rare_outcome(
    row_count, event_count, logit_std, weighting
):
    assert (
        simulate_relative_excess_loss(row_count, event_count, logit_std, weighting=weighting) < 0.7
    )


@pytest.mark.parametrize(
    "distort",
    [lambda z: z + 2.3, lambda z: z - 2.3, lambda z: 2 * z],
    ids=["odds x 10", "odds / 10", "overconfident"],
)
def test_eleven_events_correct_large_miscalibration(distort):
    # The uncalibrated scores have an excess loss of 30% to 100%.
    assert simulate_relative_excess_loss(250, 11, 1.2, distort=distort, repeat_count=30) < 5


def test_thirty_rows_with_two_events_correct_balanced_scores():
    # The uncalibrated scores have a mean near 0.5, and an excess loss of over 200%.
    assert simulate_relative_excess_loss(30, 2, 1.2, distort=lambda z: z + 3, repeat_count=30) < 30
