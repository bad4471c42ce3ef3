"""Tests of the numerical kernels against finite differences, NumPy and SciPy."""

import multiprocessing
import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import minimize
from support import make_binary_data

import calibrant as cb
from calibrant.numerics import arrays, bins, blocks, optimization

rng = np.random.default_rng(0)
FEATURES = rng.normal(size=(3, 500))
SOFT_LABELS = rng.random(500)
WEIGHTS = rng.exponential(size=500)


def compute_finite_differences(function, theta, step=1e-6):
    offsets = step * np.eye(len(theta))
    return np.array([(function(theta + h) - function(theta - h)) / (2 * step) for h in offsets])


def make_bounded_targets():
    return 0.2 + 0.7 * arrays.sigmoid(np.array([1.0, -2, 0.5]) @ FEATURES)


@pytest.mark.parametrize(
    ("objective", "theta"),
    [
        (
            optimization.make_logistic_objective(
                FEATURES, SOFT_LABELS, WEIGHTS, np.array([1.0, 2, 3]), 0.5
            ),
            [0.3, -1, 2],
        ),
        (
            optimization.make_bounded_logistic_objective(FEATURES, make_bounded_targets(), WEIGHTS),
            [1, -2, 0.4, 0.2, 0.88],
        ),
    ],
)
def test_gradient_and_hessian_match_finite_differences(objective, theta):
    theta = np.array(theta, dtype=float)
    _, gradient, hessian = objective(theta)
    assert_allclose(
        gradient, compute_finite_differences(lambda t: objective(t)[0], theta), rtol=1e-5, atol=1e-6
    )
    assert_allclose(
        hessian, compute_finite_differences(lambda t: objective(t)[1], theta), rtol=1e-5, atol=1e-6
    )


def test_temperature_derivatives_match_finite_differences():
    shifted_logits, y = arrays.subtract_row_max(FEATURES.T), np.arange(500) % 3

    def compute_derivatives(beta):
        scaled_derivatives = optimization.compute_temperature_derivatives(
            beta[0], shifted_logits, y, WEIGHTS
        )
        return scaled_derivatives / beta[0] ** np.arange(5)

    beta = np.array([0.7])
    assert_allclose(
        compute_derivatives(beta)[1:],
        compute_finite_differences(compute_derivatives, beta)[0, :-1],
        rtol=1e-6,
    )


@pytest.mark.parametrize("seed", range(10))
def test_bounded_newton_matches_scipy(seed):
    correlated_features = np.random.default_rng(seed).normal(size=(3, 3)) @ FEATURES
    objective = optimization.make_logistic_objective(
        correlated_features, make_bounded_targets(), WEIGHTS
    )
    actual = optimization.minimize_newton(
        objective, np.zeros(3), lower=np.zeros(3), upper=np.full(3, 0.4)
    )
    expected = minimize(
        lambda t: objective(t)[:2], np.zeros(3), jac=True, bounds=[(0, 0.4)] * 3, tol=1e-14
    )
    assert_allclose(actual.theta, expected.x, atol=1e-5)


@given(st.lists(st.floats(-1e150, 1e150) | st.floats(0, 1), min_size=2, max_size=30))
def test_find_bin_indices_matches_searchsorted(values):
    lower_edges = np.sort(values)
    boundary_values = np.concatenate(
        [lower_edges, np.nextafter(lower_edges, np.inf), np.nextafter(lower_edges, -np.inf)]
    )
    x = np.resize(
        np.append(boundary_values, np.linspace(lower_edges[0], lower_edges[-1], 99)).clip(
            lower_edges[0]
        ),
        2**14,
    )
    expected = np.searchsorted(lower_edges, x, side="right") - 1
    assert_array_equal(bins.find_bin_indices(lower_edges, x), expected)
    assert_array_equal(bins.find_bin_indices(lower_edges[None], x[:, None])[:, 0], expected)


def test_one_vs_rest_logits_are_accurate_for_extreme_inputs():
    assert_allclose(
        arrays.compute_one_vs_rest_logits(np.array([[50.0, 0, 0]])), [[50 - np.log(2), -50, -50]]
    )
    assert_allclose(
        arrays.compute_one_vs_rest_logits(np.array([[3.0, 3, -np.inf]]))[0, :2], 0, atol=1e-15
    )


def test_get_thread_count_respects_omp_num_threads_and_affinity(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert blocks.get_thread_count() == 1
    monkeypatch.setenv("OMP_NUM_THREADS", "4096")
    assert blocks.get_thread_count() <= os.cpu_count()
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0}, raising=False)
    assert blocks.get_thread_count() == 1


def fit_large_sample():
    return cb.PlattScaling().fit(*make_binary_data(400_000)).A_


@pytest.mark.skipif(not hasattr(os, "fork"), reason="os.fork is unavailable")
@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_thread_pool_works_after_fork(monkeypatch):
    monkeypatch.setattr(blocks, "get_thread_count", lambda: 2)
    expected = fit_large_sample()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(fit_large_sample).get(120) == expected


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16])
@pytest.mark.parametrize("layout", [np.ascontiguousarray, np.asfortranarray])
@pytest.mark.parametrize("bin_count", [1, 2, 40])
def test_find_bin_indices_of_stacked_edges_matches_searchsorted(bin_count, layout, dtype):
    rng = np.random.default_rng(0)
    lower_edges = np.sort(rng.normal(size=(9, bin_count)).round(2)).astype(dtype)
    lower_edges[0] = lower_edges[0, 0]
    x = np.maximum(rng.normal(size=(4000, 9)).round(2).astype(dtype), lower_edges[:, 0])
    x[0] = np.inf
    expected = [
        row.searchsorted(column, "right") - 1 for row, column in zip(lower_edges, x.T, strict=True)
    ]
    assert_array_equal(
        bins.find_bin_indices(lower_edges, layout(x)),
        np.transpose(expected) + bin_count * np.arange(9),
    )
