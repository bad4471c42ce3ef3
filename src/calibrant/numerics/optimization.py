"""Newton's method with step halving and optional bounds, and log-loss objectives for it."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.linalg.lapack import dposv

from calibrant.numerics.arrays import Array, as_float, clip, get_namespace

Objective = Callable[[np.ndarray], tuple[float, np.ndarray, np.ndarray]]
"""Maps parameters to the loss, gradient and Hessian (or a positive semi-definite approximation)."""

_MAX_STEP_HALVINGS = 60
_LOSS_RELATIVE_TOLERANCE = 1e-10  # a smaller increase is rounding error


class OptimizationResult(NamedTuple):
    """The final iterate. `hessian` is evaluated before the last step, which is negligible."""

    theta: np.ndarray
    loss: float
    hessian: np.ndarray
    converged: bool


def minimize_newton(
    objective: Objective,
    start: np.ndarray,
    *,
    lower: np.ndarray | None = None,
    upper: np.ndarray | None = None,
    max_iter: int = 100,
    tolerance: float = 1e-11,
) -> OptimizationResult:
    """Minimize `objective` within [`lower`, `upper`] by Newton's method with an Armijo line search.

    Iteration stops when the squared Newton decrement is at most `tolerance` times the loss. The
    last step is applied without evaluating `objective`, since it squares the remaining error.
    """
    theta = np.array(start, dtype=float)
    bounds = None
    if lower is not None or upper is not None:
        bounds = (-np.inf if lower is None else lower, np.inf if upper is None else upper)
        theta = theta.clip(*bounds)
    loss, gradient, hessian = objective(theta)
    for _ in range(max_iter):
        step, step_size = _solve_newton_step(hessian, gradient), 1.0
        # Most steps are far from the bounds, and skip the cost of handling them.
        active_bounds = None if bounds is None or _is_interior(theta, step, *bounds) else bounds
        if active_bounds is not None:
            step, step_size = _solve_bounded_step(theta, gradient, hessian, *active_bounds)
        decrement = float(gradient @ step)
        for _ in range(_MAX_STEP_HALVINGS):
            trial = theta - step_size * step
            if active_bounds is not None:
                trial = _project_onto_bounds(trial, theta, *active_bounds)
            if decrement <= tolerance * abs(loss):
                return OptimizationResult(trial, loss - step_size * decrement / 2, hessian, True)
            evaluation = objective(trial)
            if evaluation[0] <= loss - 1e-4 * step_size * decrement:
                break
            step_size /= 2
        else:  # no step decreases the loss, so only rounding error remains
            return OptimizationResult(theta, loss, hessian, True)
        theta, (loss, gradient, hessian) = trial, evaluation
    return OptimizationResult(theta, loss, hessian, False)


def minimize_batch[State](
    compute_loss: Callable[[np.ndarray], tuple[np.ndarray, State]],
    compute_derivatives: Callable[[State], tuple[np.ndarray, np.ndarray]],
    start: np.ndarray,
    *,
    has_converged: Callable[[np.ndarray, np.ndarray], bool],
    max_step: float | None = None,
    max_iter: int = 100,
) -> tuple[np.ndarray, np.ndarray, State]:
    """Minimize independent unconstrained problems together, with vectorized Newton steps.

    `start` has shape (..., d). `compute_loss` returns non-negative losses of shape (...) and
    intermediate values, from which `compute_derivatives` computes the gradients and the positive
    definite Hessians. Iteration stops once `has_converged(step, gradient)` is true. `max_step`
    bounds each step's maximum norm. Return the parameters, Hessians and intermediate values.
    """
    theta = start
    loss, state = compute_loss(theta)
    for _ in range(max_iter):
        gradient, hessian = compute_derivatives(state)
        step = np.linalg.solve(hessian, gradient[..., None])[..., 0]
        if has_converged(step, gradient):
            break
        if max_step is not None:
            step /= np.maximum(np.abs(step).max(axis=-1, keepdims=True) / max_step, 1)
        for _ in range(_MAX_STEP_HALVINGS):
            trial_loss, state = compute_loss(trial := theta - step)
            if not (has_increased := trial_loss > loss * (1 + _LOSS_RELATIVE_TOLERANCE)).any():
                break
            step[has_increased] /= 2
        theta, loss = trial, trial_loss
    return theta, hessian, state


def _solve_newton_step(hessian: np.ndarray, gradient: np.ndarray) -> np.ndarray:
    """Solve for the Newton step by Cholesky, or by a pseudoinverse if `hessian` is singular."""
    if hessian.size == 1 and hessian.item() > 1e-300:
        return gradient / hessian.item()
    diagonal = hessian.diagonal()
    cholesky_factor, step, error_code = dposv(hessian, gradient)
    if not error_code and (cholesky_factor.diagonal() ** 2 > 1e-12 * diagonal).all():
        return step
    scale = 1 / np.sqrt(np.where(diagonal > 1e-300, diagonal, np.inf))
    eigenvalues, eigenvectors = np.linalg.eigh(hessian * scale * scale[:, None])
    is_positive = eigenvalues > 1e-12
    basis = eigenvectors[:, is_positive]
    return scale * (basis @ ((scale * gradient) @ basis / eigenvalues[is_positive]))


def _is_interior(
    theta: np.ndarray, step: np.ndarray, lower: np.ndarray | float, upper: np.ndarray | float
) -> bool:
    """Return whether both `theta` and ``theta - step`` are clearly inside the bounds."""
    extended_trial = theta - 1.001 * step
    is_inside = (np.minimum(theta, extended_trial) > lower) & (
        np.maximum(theta, extended_trial) < upper
    )
    return all(is_inside.tolist())


def _solve_bounded_step(
    theta: np.ndarray,
    gradient: np.ndarray,
    hessian: np.ndarray,
    lower: np.ndarray | float,
    upper: np.ndarray | float,
) -> tuple[np.ndarray, float]:
    """Return the active-set Newton step, and the largest feasible step size up to 1."""
    at_lower, at_upper = theta <= lower, theta >= upper
    is_free = ~(at_lower & (gradient > 0) | at_upper & (gradient < 0))
    while is_free.any():
        step = np.zeros(len(theta))
        step[is_free] = _solve_newton_step(hessian[is_free][:, is_free], gradient[is_free])
        is_blocked = at_lower & (step > 0) | at_upper & (step < 0)
        if not is_blocked.any():
            slack = np.where(step > 0, theta - lower, upper - theta)
            is_binding = slack < np.abs(step)
            return step, float((slack[is_binding] / np.abs(step[is_binding])).min(initial=1.0))
        is_free &= ~is_blocked
    return np.zeros(len(theta)), 1.0


def _project_onto_bounds(
    trial: np.ndarray, theta: np.ndarray, lower: np.ndarray | float, upper: np.ndarray | float
) -> np.ndarray:
    """Clip `trial`, and set values within rounding error of a bound exactly to that bound."""
    margin = 1e-12 * np.abs(trial - theta)
    return np.where(trial <= lower + margin, lower, np.where(trial >= upper - margin, upper, trial))


def make_logistic_objective(
    features: np.ndarray,
    y: np.ndarray,
    weight: np.ndarray,
    precision: np.ndarray | None = None,
    mean: np.ndarray | float = 0.0,
    offset: np.ndarray | None = None,
) -> Objective:
    """Build the logistic regression objective, with an optional Gaussian prior.

    The loss is Σ weight ℓ(y, sigmoid(θ · features + offset)) + Σ precision (θ − mean)² / 2.
    `features` has one row per parameter.
    """
    penalty = np.zeros((len(features),) * 2) if precision is None else np.diag(precision)
    weighted_features = features * weight

    def evaluate_objective(theta: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        eta = theta @ features if offset is None else theta @ features + offset
        odds = np.exp(-np.abs(eta))  # of the less probable outcome, to avoid cancellation
        p_max = 1 / (1 + odds)
        p_min = odds * p_max
        hard_residual = (eta >= 0) - y
        prior_gradient = penalty @ (theta - mean)
        loss = weight @ (hard_residual * eta - np.log(p_max)) + (theta - mean) @ prior_gradient / 2
        gradient = weighted_features @ (hard_residual - np.copysign(p_min, eta + 0.0))
        hessian = (weighted_features * (p_min * p_max)) @ features.T + penalty
        return loss, gradient + prior_gradient, hessian

    return evaluate_objective


def make_bounded_logistic_objective(
    features: np.ndarray, y: np.ndarray, weight: np.ndarray
) -> Objective:
    """Build the log-loss objective of floor + (ceiling − floor) sigmoid(θ · features).

    The last two parameters are the floor and the ceiling. The loss is not convex, so the Fisher
    information replaces the Hessian wherever the Hessian is not positive definite.
    """

    def evaluate_objective(theta: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        floor, ceiling = theta[-2:]
        amplitude, eta = ceiling - floor, (theta[:-2] @ features).clip(-100, 100)
        sigma, complement = 1 / (1 + np.exp(-eta)), 1 / (1 + np.exp(eta))
        p = floor * complement + ceiling * sigma
        q = (1 - floor) * complement + (1 - ceiling) * sigma
        dloss_dp = weight * ((1 - y) / q - y / p)
        dsigma_dtheta = features * (sigma * complement)
        jacobian = np.vstack([amplitude * dsigma_dtheta, complement, sigma])
        hessian = (jacobian * (weight * (y / p**2 + (1 - y) / q**2))) @ jacobian.T
        hessian[:-2, :-2] += (
            dsigma_dtheta * (amplitude * dloss_dp * (complement - sigma))
        ) @ features.T
        hessian[:-2, -2:] += np.outer(dsigma_dtheta @ dloss_dp, [-1, 1])
        hessian[-2:, :-2] = hessian[:-2, -2:].T
        if np.linalg.eigvalsh(hessian)[0] <= 0:
            hessian = (jacobian * (weight / (p * q))) @ jacobian.T
        return -weight @ (y * np.log(p) + (1 - y) * np.log(q)), jacobian @ dloss_dp, hessian

    return evaluate_objective


def get_label_logits(logits: Array, y: Array) -> Array:
    """Return the logit of each row's class index in `y`, or the mean under its soft label."""
    xp = get_namespace(logits)
    if y.ndim == 1:
        return as_float(logits[xp.arange(len(y), device=y.device), y])
    return xp.sum(xp.where(y > 0, logits, 0) * as_float(y), axis=1)


def compute_temperature_derivatives(
    beta: float, logits: Array, y: Array, weight: Array
) -> np.ndarray:
    """Compute the log loss of softmax(β (1 + δ) logits) and four derivatives in δ, at δ = 0.

    Each row of `logits` must have a maximum of 0. The second to fourth derivatives are cumulants
    of β `logits` under the softmax. Rows whose label has a logit of −inf are excluded, because
    their loss does not depend on the temperature.
    """
    xp = get_namespace(logits)
    label_logits = beta * get_label_logits(logits, y)
    # Lower logits contribute nothing, and their exponentials would be slow subnormal numbers.
    z = clip(logits * beta, -60.0)
    exponentials = xp.exp(z)
    normalizer, moments = exponentials.sum(1), []
    inverse_normalizer = 1 / normalizer
    for _ in range(4):
        exponentials *= z
        moments.append(exponentials.sum(1) * inverse_normalizer)
    mean, moment2, moment3, moment4 = moments
    variance = moment2 - mean * mean
    cumulant3 = moment3 - mean * (moment2 + 2 * variance)
    cumulant4 = moment4 - mean * (moment3 + 3 * cumulant3) - 3 * variance * moment2
    terms = [xp.log(normalizer) - label_logits, mean - label_logits, variance, cumulant3, cumulant4]
    table = xp.concat(terms).reshape(len(terms), -1)  # faster than stack
    if float(label_logits.min()) == -np.inf:
        table = xp.where(label_logits == -np.inf, 0, table)
    return np.array((table if weight is None else table * weight).sum(1).tolist())
