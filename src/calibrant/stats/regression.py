"""Unpenalized logistic regression by Newton's method, for features of any magnitude."""

import sys

import numpy as np

from calibrant.exceptions import FitWarning, emit_warning
from calibrant.numerics.arrays import log_sigmoid, sigmoid
from calibrant.numerics.optimization import (
    OptimizationResult,
    make_logistic_objective,
    minimize_batch,
    minimize_newton,
)
from calibrant.stats.partition import Partition

_MAX_STRATIFIED_ITERATIONS = 60


def fit_logistic_regression(
    features: np.ndarray,
    y: np.ndarray,
    weight: np.ndarray,
    *,
    nonnegative_slopes: bool = False,
    max_iter: int = 1000,
    warm_start: tuple[np.ndarray, float] | None = None,
) -> tuple[np.ndarray, float]:
    """Fit a weighted logistic regression by maximum likelihood, and return (slopes, intercept).

    `features` has shape (n_features, n_rows). A `warm_start` of approximate slopes and intercept
    reduces the number of iterations.
    """
    median_index = features.shape[1] // 2
    center = np.partition(features, median_index, axis=1)[:, median_index]
    centered_features = features - center[:, None]
    deviations = np.abs(centered_features)
    scale = deviations.max(axis=1)
    scale[scale < 1e-290] = np.inf  # constant, or so nearly constant that the slope would overflow
    design = np.ones((len(features) + 1, len(y)))
    np.divide(centered_features, scale[:, None], out=design[:-1])
    lower = np.append(np.zeros(len(features)), -np.inf) if nonnegative_slopes else None
    objective = make_logistic_objective(design, y, weight)

    if warm_start is not None:
        initial_theta = np.append(warm_start[0] * scale, warm_start[1] + warm_start[0] @ center)
    else:
        initial_theta = np.zeros(len(design))
        initial_theta[-1] = np.log(weight @ y) - np.log(weight @ (1 - y))
        # From zero slopes, Newton's method converges slowly while an outlier dominates the Hessian.
        # A preliminary fit to winsorized features avoids that.
        bound = (
            np.minimum([1e3 * _compute_nonzero_median(row) for row in deviations], scale) / scale
        )
        if ((bound > 0) & (bound < 1)).any():
            winsorized_design = design.copy()
            winsorized_design[:-1] = design[:-1].clip(-bound[:, None], bound[:, None])
            winsorized_theta = minimize_newton(
                make_logistic_objective(winsorized_design, y, weight), initial_theta, lower=lower
            ).theta
            initial_theta = min(initial_theta, winsorized_theta, key=lambda x: objective(x)[0])

    theta = check_convergence(
        minimize_newton(objective, initial_theta, lower=lower, max_iter=max_iter), max_iter
    )
    slopes = theta[:-1] / scale
    return slopes, float(theta[-1] - slopes @ center)


def _compute_nonzero_median(values: np.ndarray) -> float:
    """Return the lower median of the positive entries of non-negative `values`, or 0 if none."""
    zero_count = len(values) - np.count_nonzero(values)
    median_index = (zero_count + len(values) - 1) // 2
    return float(np.partition(values, median_index)[median_index])


def fit_logistic_intercept(
    z: np.ndarray, y: np.ndarray, weight: np.ndarray, start: float = 0.0
) -> float:
    """Fit the intercept of a logistic regression that has the finite logits `z` as its offset.

    Adding it to `z` makes the weighted mean probability equal the weighted mean of `y`.
    """
    objective = make_logistic_objective(np.ones((1, len(z))), y, weight, offset=z)
    # The solution is between the intercepts that map max(z) and min(z) to the mean of y.
    lower, upper = np.log(weight @ y) - np.log(weight @ (1 - y)) - np.array([[z.max()], [z.min()]])
    return float(minimize_newton(objective, np.array([start]), lower=lower, upper=upper).theta[0])


def fit_stratified_regressions(
    features: np.ndarray, offset: np.ndarray, y: np.ndarray, weight: np.ndarray, strata: Partition
) -> np.ndarray:
    """Fit a logistic regression in each of `strata` at once, and return a row of coefficients each.

    The `features` of a stratum whose maximum likelihood estimate is infinite must be 0.
    """

    def compute_loss(theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        eta = offset + sum(x * strata.expand(b) for x, b in zip(features, theta.T, strict=True))
        return strata.sum((1 - y) * eta - log_sigmoid(eta), weight), eta

    def compute_derivatives(eta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        p = sigmoid(eta)
        hessian = strata.sum_outer_products(features, weight * p * (1 - p))
        gradient = np.array([strata.sum((p - y) * x, weight) for x in features]).T
        return gradient, hessian + np.eye(len(features)) * (1e-13 * hessian + 1e-100)

    return minimize_batch(
        compute_loss,
        compute_derivatives,
        np.zeros((strata.size, len(features))),
        has_converged=lambda step, gradient: np.vecdot(step, gradient).max() < 1e-10,
        max_iter=_MAX_STRATIFIED_ITERATIONS,
    )[0]


def check_convergence(result: OptimizationResult, max_iter: int) -> np.ndarray:
    """Return `result.theta`, and warn if the solver reached `max_iter` before converging."""
    if not result.converged:
        # A caller that filters ConvergenceWarning has imported it. The CLI must not import sklearn.
        category = getattr(sys.modules.get("sklearn.exceptions"), "ConvergenceWarning", FitWarning)
        emit_warning(
            f"the fit did not converge within max_iter={max_iter} iterations; increase max_iter",
            category,
        )
    return result.theta
