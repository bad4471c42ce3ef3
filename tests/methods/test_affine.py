"""Tests of vector scaling, matrix scaling and Dirichlet calibration against reference solvers."""

import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.special import log_softmax, logit, softmax
from sklearn.linear_model import LogisticRegression
from support import make_binary_data, make_multiclass_data

import calibrant as cb
from calibrant.exceptions import InvalidParameterError, NotApplicableError
from calibrant.methods import affine

parametrize_affine_methods = pytest.mark.parametrize(
    "method", [cb.VectorScaling, cb.MatrixScaling, cb.DirichletCalibration]
)


def predict_logistic_regression(features, y):
    model = LogisticRegression(alpha=0, solver="newton-cg", tol=1e-10).fit(features, y)
    return model.predict_proba(features)


def make_correlated_logits(n=600, k=4, seed=0):
    """Return logits, labels and true logits, which are linear in two adjacent logit columns."""
    rng = np.random.default_rng(seed)
    z = rng.normal(1, 2, (n, k))
    true_logits = 0.5 * z + 0.3 * np.roll(z, 1, axis=1) + np.linspace(0, 1, k)
    return z, (true_logits + rng.gumbel(size=z.shape)).argmax(axis=1), true_logits


def test_unpenalized_matrix_scaling_matches_logistic_regression_on_logits():
    z, y, _ = make_correlated_logits()
    cal = cb.MatrixScaling(0).fit(z, y)
    np.testing.assert_allclose(cal.transform(z), predict_logistic_regression(z, y), atol=1e-5)
    np.testing.assert_allclose(cal.transform(z), softmax(z @ cal.coef_.T + cal.intercept_, axis=1))


def test_unpenalized_dirichlet_matches_logistic_regression_on_log_probabilities():
    z, y, _ = make_correlated_logits()
    expected = predict_logistic_regression(log_softmax(z, axis=1), y)
    for scores in (z, softmax(z, axis=1)):
        actual = cb.DirichletCalibration(0).fit(scores, y).transform(scores)
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_unpenalized_vector_scaling_minimizes_log_loss():
    z, y, _ = make_correlated_logits()

    def compute_log_probabilities(theta):
        return log_softmax(z * theta[:4] + theta[4:], axis=1)

    optimum = minimize(
        lambda theta: -compute_log_probabilities(theta)[np.arange(len(y)), y].mean(),
        np.ones(8),
        tol=1e-9,
    )
    np.testing.assert_allclose(
        cb.VectorScaling(0).fit(z, y).transform(z),
        np.exp(compute_log_probabilities(optimum.x)),
        atol=1e-5,
    )


@parametrize_affine_methods
def test_binary_fit_matches_platt_scaling_or_beta_calibration(method):
    p, y = make_binary_data()
    features = np.log([p, 1 - p]).T if method is cb.DirichletCalibration else logit(p)[:, None]
    cal = method(0).fit(p, y)
    np.testing.assert_allclose(
        cal.predict_proba(p), predict_logistic_regression(features, y), atol=1e-5
    )
    actual_logits = features @ np.atleast_1d(cal.coef_)[::-1] + cal.intercept_
    np.testing.assert_allclose(actual_logits, logit(cal.transform(p)), atol=1e-9)


@parametrize_affine_methods
@pytest.mark.parametrize("make_data", [make_binary_data, make_multiclass_data])
def test_large_penalty_reduces_to_temperature_scaling(method, make_data):
    p, y = make_data()
    expected = cb.TemperatureScaling().fit(p, y).transform(p)
    np.testing.assert_allclose(method(1e12).fit(p, y).transform(p), expected, atol=1e-5)


@parametrize_affine_methods
def test_auto_penalty_has_lower_loss_than_zero_and_large_penalty(method):
    (z, y, _), (z_test, _, true_logits) = (
        make_correlated_logits(500, 12),
        make_correlated_logits(2000, 12, seed=1),
    )

    def compute_log_loss(penalty):
        q = method(penalty).fit(z, y).transform(z_test)
        return -(softmax(true_logits, axis=1) * np.log(q)).sum(axis=1).mean()

    assert compute_log_loss("auto") < min(compute_log_loss(0), compute_log_loss(1e9))


def test_matrix_scaling_is_diagonal_plus_low_rank_above_hessian_limit(monkeypatch):
    monkeypatch.setattr(affine, "MAX_HESSIAN_ENTRIES", 12 * 2**2)
    z, y, _ = make_correlated_logits(500, 12)
    assert np.linalg.matrix_rank(cb.MatrixScaling(1).fit(z, y).coef_[:6, 6:]) == 2


def test_matrix_scaling_rejects_too_many_classes():
    with pytest.raises(NotApplicableError, match=r"5,000 columns.*VectorScaling"):
        cb.MatrixScaling(scale="logit").fit(np.eye(2, 5000), [0, 1])


@pytest.mark.parametrize("penalty", [-1, np.nan, np.inf, "l2", None, True, [1.0]])
def test_fit_rejects_invalid_penalty(penalty):
    with pytest.raises(InvalidParameterError, match="penalty="):
        cb.VectorScaling(penalty).fit(*make_multiclass_data())
