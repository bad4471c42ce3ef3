"""Tests of `AutoCalibration` on simulated data with three or more classes."""

import json
from dataclasses import replace
from io import StringIO

import numpy as np
import pytest
from scipy.optimize import approx_fprime
from scipy.special import log_softmax, softmax
from support import read_sample
from threadpoolctl import threadpool_info, threadpool_limits

import calibrant as cb
from calibrant.exceptions import SavedFileError
from calibrant.maps.adjusted_softmax import DesignTerms
from calibrant.methods.multiclass import empirical_bayes, likelihood, pilot_fit
from calibrant.numerics.blas import limit_blas_threads


def make_logits(n, k, seed=0):
    return np.random.default_rng(seed).normal(0, 2, (n, k))


def sample_labels(z, seed=1):
    return (z + np.random.default_rng(seed).gumbel(size=z.shape)).argmax(axis=1)


def fit_auto(z, y, *fit_args, keep_top_class=False, **fit_options):
    return cb.AutoCalibration(keep_top_class, classes=range(z.shape[1])).fit(
        z, y, *fit_args, **fit_options
    )


def compute_kl_divergence(true_logits, q):
    """Return the mean KL divergence of `q` from the softmax of `true_logits`."""
    true_log_p = log_softmax(true_logits, axis=1)
    return (np.exp(true_log_p) * (true_log_p - np.log(q))).sum(axis=1).mean()


def compute_log_probabilities(z):
    return log_softmax(z, axis=1)


DISTORTIONS = {
    "class biases": lambda z: z + np.linspace(-1.5, 1.5, z.shape[1]),
    "heavy tail": lambda z: (
        np.maximum(compute_log_probabilities(z), -3) + 0.1 * compute_log_probabilities(z)
    ),
    "confused classes": lambda z: z + 0.7 * np.roll(z, 1, axis=1),
    "swapped classes": lambda z: z[:, ::-1],
    "reversed scores": lambda z: -z,
    "interaction": lambda z: z + 0.2 * (z[:, :1] - z[:, 1:2]) ** 2 * np.eye(z.shape[1])[2],
}


@pytest.mark.filterwarnings("ignore:scores is uninformative:calibrant.exceptions.FitWarning")
@pytest.mark.parametrize("distort_logits", DISTORTIONS.values(), ids=DISTORTIONS)
def test_divergence_is_below_third_of_temperature_scaling(distort_logits):
    z, z_test = make_logits(4000, 5), make_logits(2000, 5, seed=2)
    y = sample_labels(distort_logits(z))
    auto_divergence, temperature_divergence = (
        compute_kl_divergence(
            distort_logits(z_test), calibrator_class(classes=range(5)).fit(z, y).transform(z_test)
        )
        for calibrator_class in (cb.AutoCalibration, cb.TemperatureScaling)
    )
    assert auto_divergence < temperature_divergence / 3


@pytest.mark.parametrize(("n", "k"), [(30, 3), (30, 10), (300, 10), (2000, 4), (1000, 60)])
def test_excess_loss_on_calibrated_scores_is_bounded(n, k):
    """Each unpenalized parameter adds 1 / (2n) to the log loss; the bound allows for three."""
    z_test, divergences = make_logits(500, k, seed=99), []
    for seed in range(6):
        z = make_logits(n, k, seed)
        divergences.append(
            compute_kl_divergence(
                z_test, fit_auto(z, sample_labels(z, seed + 50)).transform(z_test)
            )
        )
    assert np.mean(divergences) < 3 / (2 * n)


def test_separable_sample_gives_laplace_smoothed_probabilities():
    z = make_logits(30, 4)
    q = fit_auto(z, z.argmax(axis=1)).transform(make_logits(500, 4, seed=3))
    assert q.min() >= 1 / (31 * 4) - 1e-12


def test_fit_corrects_overconfidence_when_classes_are_unobserved():
    z, z_test = make_logits(400, 1000), make_logits(100, 1000, seed=2)
    q = fit_auto(3 * z, sample_labels(z)).transform(3 * z_test)
    assert compute_kl_divergence(z_test, q) < 0.02


@pytest.mark.parametrize(("n", "k"), [(100, 1000), (30, 200), (20, 10_000)])
def test_excess_loss_is_bounded_when_classes_outnumber_rows(n, k):
    """The bound is the expected excess log loss of two unpenalized parameters."""
    z_test, divergences = make_logits(100, k, seed=99) / 2, []
    for seed in range(3):
        z = make_logits(n, k, seed) / 2
        divergences.append(
            compute_kl_divergence(
                z_test, fit_auto(z, sample_labels(z, seed + 50)).transform(z_test)
            )
        )
    assert np.mean(divergences) < 1 / n


def compute_max_relative_excess_loss(n, k, weight_sigma, seed_count):
    """Return the maximum over seeds of the relative excess log loss on calibrated scores."""
    z_test, divergences = make_logits(500, k, seed=999), []
    for seed in range(seed_count):
        z = make_logits(n, k, seed)
        weights = np.random.default_rng([seed, 1]).lognormal(0, weight_sigma, n)
        divergences.append(
            compute_kl_divergence(
                z_test, fit_auto(z, sample_labels(z, [seed, 2]), weights).transform(z_test)
            )
        )
    return (
        max(divergences)
        / -(softmax(z_test, axis=1) * compute_log_probabilities(z_test)).sum(axis=1).mean()
    )


@pytest.mark.slow
@pytest.mark.parametrize("k", [3, 10])
def test_excess_loss_is_bounded_with_heavy_tailed_weights(k):
    assert compute_max_relative_excess_loss(2000, k, weight_sigma=3, seed_count=60) < 0.17


@pytest.mark.parametrize("k", [3, 10])
@pytest.mark.slow
def test_excess_loss_is_bounded_with_thirty_rows(k):
    assert compute_max_relative_excess_loss(30, k, weight_sigma=0, seed_count=100) < 0.33


def test_dominant_weight_gives_effective_sample_size_of_one():
    z = make_logits(2000, 10)
    y, weights = sample_labels(z), np.ones(2000)
    y[0], weights[0] = z[0].argmin(), 1e5
    assert pilot_fit.PilotFit.from_sample(read_sample(z, y, weights)).sample.total_weight < 1.5


SCORE_CONVERSIONS = {
    "logits": lambda z: z,
    "float16, Fortran order": lambda z: np.asfortranarray(z, np.float16),
    "rounded probabilities": lambda z: softmax(z, axis=1).round(4),
    "masked logits": lambda z: np.where(z < -3, np.finfo(np.float32).min, z).astype(np.float32),
    "large offset": lambda z: z + 1e5,
    "large logits": lambda z: z * 1e40,
}


@pytest.mark.parametrize("method", [cb.AutoCalibration, cb.VectorScaling, cb.MatrixScaling])
@pytest.mark.parametrize("convert_scores", SCORE_CONVERSIONS.values(), ids=SCORE_CONVERSIONS)
def test_float32_fit_matches_float64_fit(method, convert_scores, monkeypatch):
    z = make_logits(2000, 12)
    scores, y = convert_scores(z), sample_labels(DISTORTIONS["class biases"](z))
    weights = np.random.default_rng(3).exponential(size=len(y))
    expected = method().fit(scores, y, weights).transform(scores)
    monkeypatch.setattr(pilot_fit, "MIN_SCORES_FOR_FLOAT32", 0)
    np.testing.assert_allclose(
        method().fit(scores, y, weights).transform(scores), expected, atol=1e-3
    )


@pytest.mark.parametrize("is_terminal", [True, False])
def test_large_fit_shows_progress_only_on_terminal(is_terminal, monkeypatch):
    stderr = StringIO()
    stderr.isatty = lambda: is_terminal
    monkeypatch.setattr("sys.stderr", stderr)
    monkeypatch.setenv("TERM", "xterm")
    z = make_logits(200, 4)
    fit_auto(z, sample_labels(z))
    assert not stderr.getvalue()
    monkeypatch.setattr(empirical_bayes, "MIN_SCORES_FOR_PROGRESS", 0)
    fit_auto(z, sample_labels(z))
    assert ("Fitting the classes" in stderr.getvalue()) == is_terminal


def test_zero_probability_maps_to_observed_rate():
    one_hot_scores = np.eye(3)[np.arange(3000) % 3]
    q = fit_auto(one_hot_scores, sample_labels(np.log(0.7 * one_hot_scores + 0.1))).transform(
        np.eye(3)
    )
    np.testing.assert_allclose(q, 0.7 * np.eye(3) + 0.1, atol=0.02)


def test_extrapolation_preserves_top_class():
    z = make_logits(2000, 4) / 4
    cal = fit_auto(z, sample_labels(DISTORTIONS["confused classes"](z)))
    assert cal.predict(200 * np.eye(4)).tolist() == [0, 1, 2, 3]


def test_fit_is_invariant_to_logit_offset_and_softmax():
    z = make_logits(500, 4)
    y = sample_labels(DISTORTIONS["confused classes"](z))
    expected = fit_auto(z, y).transform(z)
    for scores in (z + 10 * make_logits(500, 1, seed=5), softmax(z, axis=1)):
        np.testing.assert_allclose(fit_auto(scores, y).transform(scores), expected, atol=1e-8)


def test_fit_is_equivariant_to_class_permutation():
    z, permutation = make_logits(500, 4), np.array([2, 0, 3, 1])
    y = sample_labels(DISTORTIONS["confused classes"](z))
    actual = fit_auto(z[:, permutation], permutation.argsort()[y]).transform(z[:, permutation])
    np.testing.assert_allclose(actual, fit_auto(z, y).transform(z)[:, permutation], atol=1e-8)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("distortion_name", ["class biases", "swapped classes"])
def test_keep_top_class_alters_only_rows_whose_argmax_would_change(distortion_name, dtype):
    z = make_logits(1000, 5)
    y = sample_labels(DISTORTIONS[distortion_name](z))
    z_test = np.vstack(
        [make_logits(2000, 5, 2), make_logits(500, 5, 3).round(), 1e-6 * make_logits(500, 5, 4)]
    )
    z_test = z_test.astype(dtype)
    unconstrained_p, constrained_p = (
        fit_auto(z, y, keep_top_class=keep_top_class).transform(z_test)
        for keep_top_class in (False, True)
    )
    top_class = z_test.argmax(axis=1)
    assert (unconstrained_p.argmax(axis=1) != top_class).mean() > 0.1
    assert (constrained_p.argmax(axis=1) == top_class).all()
    is_unaffected = unconstrained_p[np.arange(len(z_test)), top_class] > 0.51
    np.testing.assert_allclose(
        constrained_p[is_unaffected], unconstrained_p[is_unaffected], rtol=1e-5
    )


def test_weights_correct_for_downsampled_class():
    shift = np.array([6.0, 0, 0])
    z, z_test = make_logits(60_000, 3), make_logits(2000, 3, seed=2)
    y = sample_labels(0.6 * z + shift)
    is_sampled = (y > 0) | (np.arange(len(y)) % 100 == 0)
    q = fit_auto(z[is_sampled], y[is_sampled], np.where(y[is_sampled] == 0, 100, 1)).transform(
        z_test
    )
    np.testing.assert_allclose(
        q.mean(axis=0), softmax(0.6 * z_test + shift, axis=1).mean(axis=0), rtol=0.15
    )


@pytest.mark.parametrize(("float32_threshold", "tolerance"), [(np.inf, 1e-7), (0, 1e-5)])
def test_subsampled_fit_is_accurate_and_invariant_to_row_order(
    float32_threshold, tolerance, monkeypatch
):
    monkeypatch.setattr(pilot_fit, "MIN_SCORES_FOR_FLOAT32", float32_threshold)
    monkeypatch.setattr(pilot_fit, "MAX_FIT_ROWS", 4000)
    z, distort_logits = make_logits(20_000, 3).round(1), DISTORTIONS["confused classes"]
    y = sample_labels(distort_logits(z))
    assert len(pilot_fit.PilotFit.from_sample(read_sample(z, y)).sample) <= 4000
    q = fit_auto(z, y).transform(z)
    assert compute_kl_divergence(distort_logits(z), q) < 0.003
    np.testing.assert_allclose(fit_auto(z[::-1], y[::-1]).transform(z), q, atol=tolerance)


def test_uncached_design_terms_give_identical_fit(monkeypatch):
    z = make_logits(3000, 30)
    y = sample_labels(DISTORTIONS["class biases"](z))
    expected = fit_auto(z, y).transform(z)
    monkeypatch.setattr(pilot_fit, "MAX_CACHED_SCORES", 0)
    np.testing.assert_array_equal(fit_auto(z, y).transform(z), expected)


def test_derivatives_match_finite_differences():
    z = make_logits(50, 3)
    sample = read_sample(z, softmax(make_logits(50, 3, 1), axis=1), np.arange(1, 51))
    pilot = replace(pilot_fit.PilotFit.from_sample(sample), brier_score=0.0)
    model = likelihood.MulticlassLikelihood(
        pilot,
        lambda x: DesignTerms([x, np.tanh(x)], np.sin(x), np.column_stack([np.ones(50), x[:, 0]])),
    )

    def unpack_coefficients(theta):
        return likelihood.Coefficients(theta[:2], theta[2:].reshape(3, 3).T)

    def compute_gradient(theta):
        shared_gradient, class_gradient = model.compute_loss_and_gradient(
            unpack_coefficients(theta)
        )[1]
        return np.append(shared_gradient, class_gradient.T)

    theta = make_logits(1, 11)[0] / 8
    numerical_gradient = approx_fprime(
        theta, lambda theta: model.compute_loss_and_gradient(unpack_coefficients(theta))[0]
    )
    np.testing.assert_allclose(compute_gradient(theta), numerical_gradient, atol=1e-4)
    approximation, hessian = (
        model.compute_quadratic_approximation(unpack_coefficients(theta)),
        approx_fprime(theta, compute_gradient),
    )
    np.testing.assert_allclose(approximation.shared_hessian, hessian[:2, :2], atol=1e-4)
    for column, start in enumerate((2, 5, 8)):
        block = hessian[start : start + 3, start : start + 3]
        np.testing.assert_allclose(approximation.class_hessians[column], block, atol=1e-4)


@pytest.mark.parametrize(
    ("distort_logits", "expected_text"),
    [
        (lambda z: z, "left nearly as they were"),
        (lambda z: z / 2, "overconfident"),
        (lambda z: z * 2, "underconfident"),
        (lambda z: z + 1.5 * np.eye(4)[2], "class 2 was given too little"),
        (lambda z: z[:, ::-1], "the predicted class changes in"),
    ],
)
def test_description_reports_type_of_miscalibration(distort_logits, expected_text):
    z = make_logits(3000, 4)
    assert expected_text in fit_auto(z, sample_labels(distort_logits(z))).description_


@pytest.mark.parametrize("key", ["shared", "per_class", "axes", "centre", "pair_limits", "shares"])
def test_load_rejects_map_array_with_invalid_shape(key):
    z = make_logits(100, 4)
    document = json.loads(fit_auto(z, sample_labels(z)).to_bytes())
    document["map"][key].pop()
    with pytest.raises(SavedFileError, match=r"must have (shape|from 1 to 2 values)"):
        cb.load(json.dumps(document).encode())


def test_overlapping_blas_limits_restore_thread_count():
    with threadpool_limits(2, "blas"):
        initial_info = threadpool_info()
        first_limit, second_limit = limit_blas_threads(), limit_blas_threads()
        first_limit.__enter__()
        second_limit.__enter__()
        first_limit.__exit__(None, None, None)
        assert {
            library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"
        } == {1}
        second_limit.__exit__(None, None, None)
        assert threadpool_info() == initial_info
