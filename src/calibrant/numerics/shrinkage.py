"""Empirical Bayes estimation of an affine logit transform for each of many small segments.

A segment's logits z become z + a (z − center) + b. The slope offsets a share one prior and the
intercepts b share another. Each prior is a scale mixture of zero-mean normals with a point mass at
0, fitted to all segments jointly (adaptive shrinkage: Stephens 2017,
doi:10.1093/biostatistics/kxw041). Segments that do not differ are shrunk to the identity, while a
single outlying segment is not.
"""

import numpy as np
from scipy.sparse import csr_array

from calibrant.numerics.arrays import sigmoid, softmax, to_column_major

_PRIOR_STDS = np.array([0, 1 / 16, 1 / 8, 1 / 4, 1 / 2, 1, 2, 4])  # in logits; halved for slopes
_MIXTURE_PSEUDOCOUNTS = np.array([2.0, *[0.03] * 7])  # favor the point mass if segments are few
_MIN_SLOPE = 0.05  # positive, to preserve the ranking within a segment
_MAX_ITERATIONS = 60
_CONVERGENCE_TOLERANCE = 0.02  # on the sum of an iteration's squared steps, in standard errors


def fit_segment_logit_transforms(
    logits: np.ndarray,
    y: np.ndarray,
    codes: np.ndarray,
    weight: np.ndarray,
    squared_weight: np.ndarray | None,
    *,
    fit_intercepts: bool = True,
) -> tuple[np.ndarray, np.ndarray]:
    """Fit slopes of shape (g, 1) and intercepts of shape (g, k) to `logits` of shape (n, k).

    A single column is a binary logit. `y` has the shape of `logits`, and `squared_weight` is
    `Weights.squares`. Intercept and slope updates alternate until both converge.
    """
    inverse_link = sigmoid if logits.shape[1] == 1 else softmax
    z, y = to_column_major(logits.clip(-1e3, 1e3)), to_column_major(y)
    p = inverse_link(z)
    membership = _build_membership_matrix(codes, weight, squared_weight, y - p)
    a, b = np.zeros((membership.shape[0], 1)), np.zeros((membership.shape[0], z.shape[1]))
    center = np.zeros_like(b)
    if fit_intercepts:  # centering makes a segment's slope and intercepts nearly orthogonal
        center = (membership @ (p * (1 - p) * z)) / (membership @ (p * (1 - p))).clip(1e-300)
    centered_z = z - center[codes]

    for iteration in range(_MAX_ITERATIONS):
        max_step = 0.9**iteration  # damps the large steps that occur where p is near 0 or 1
        intercept_change = 0.0
        if fit_intercepts:
            b, intercept_change = _update_intercepts(b, membership, p, y, max_step)
            p = inverse_link(z + a[codes] * centered_z + b[codes])
        a, slope_change = _update_slopes(a, membership, p, y, centered_z, max_step)
        if intercept_change + slope_change < _CONVERGENCE_TOLERANCE:
            break
        p = inverse_link(z + a[codes] * centered_z + b[codes])
    return 1 + a, b - a * center


def _build_membership_matrix(
    codes: np.ndarray, weight: np.ndarray, squared_weight: np.ndarray | None, residual: np.ndarray
) -> csr_array:
    """Build the matrix that sums rows by segment, with weights scaled to the effective size."""
    coordinates = codes, np.arange(len(codes))
    membership = csr_array((weight, coordinates))
    if squared_weight is None:
        return membership
    squared_error = (residual**2).sum(axis=1) + 1e-12
    score_variance = np.bincount(codes, squared_weight * squared_error).clip(1e-300)
    inverse_design_effect = (membership @ squared_error) / score_variance
    return csr_array((weight * inverse_design_effect[codes], coordinates))


def _update_intercepts(
    b: np.ndarray, membership: csr_array, p: np.ndarray, y: np.ndarray, max_step: float
) -> tuple[np.ndarray, float]:
    """Return the updated intercepts `b`, and the squared step length in standard errors."""
    variance = p * (1 - p)
    curvature = membership @ variance
    skew = 1 - 2 * (membership @ (variance * p)) / curvature.clip(1e-300)
    target = _compute_posterior_mean(b, membership @ (y - p), curvature, skew, _PRIOR_STDS)
    # All classes are updated together, so two that exchange probability would overshoot by 2×.
    damping = 1.0 if p.shape[1] == 1 else 0.5
    step = (damping * (target - b)).clip(-max_step, max_step)
    return b + step, (curvature * step**2).sum()


def _update_slopes(
    a: np.ndarray,
    membership: csr_array,
    p: np.ndarray,
    y: np.ndarray,
    z: np.ndarray,
    max_step: float,
) -> tuple[np.ndarray, float]:
    """Return the updated `a` (slope − 1) for centered logits `z`, and the squared step length."""
    mean = (p * z).sum(axis=1, keepdims=True)
    curvature = membership @ ((p * z * z).sum(axis=1, keepdims=True) - mean**2).clip(0)
    gradient = membership @ ((y * z).sum(axis=1, keepdims=True) - mean)
    target = _compute_posterior_mean(a, gradient, curvature, np.zeros_like(a), _PRIOR_STDS / 2)
    step_bound = max_step * (1 + a) / 2
    step = (target.clip(_MIN_SLOPE - 1) - a).clip(-step_bound, step_bound)
    return a + step, (curvature * step**2).sum()


def _compute_posterior_mean(
    theta: np.ndarray,
    gradient: np.ndarray,
    curvature: np.ndarray,
    skew: np.ndarray,
    prior_stds: np.ndarray,
) -> np.ndarray:
    """Average each parameter's posterior modes under `prior_stds`, weighted by Laplace evidence.

    The curvature of the log likelihood at θ + δ is modeled as `curvature` × exp(`skew` δ). This is
    exact for rare events, where a quadratic approximation overstates the evidence of one event.
    """
    shape = theta.shape
    theta, gradient, curvature, skew = map(np.ravel, (theta, gradient, curvature, skew))
    skew, variance = np.where(np.abs(skew) < 1e-3, 1e-3, skew), prior_stds[:, None] ** 2
    modes = np.where(variance > 0, theta, 0.0)
    for _ in range(5):
        growth = np.expm1(skew * (modes - theta))
        precision_ratio = 1 + variance * curvature * (1 + growth)  # posterior over prior
        step = (variance * (gradient - curvature * growth / skew) - modes) / precision_ratio
        modes = modes + step.clip(-1.5, 1.5)
    delta = modes - theta
    log_likelihood = gradient * delta - curvature * (np.expm1(skew * delta) / skew - delta) / skew
    penalty = (modes**2 / variance.clip(1e-300) + np.log(precision_ratio)) / 2
    evidence = softmax((log_likelihood - penalty).T).clip(1e-200)
    proportions = np.full(len(prior_stds), 1 / len(prior_stds))
    for _ in range(200):  # EM for the mixture proportions
        proportions = (
            proportions * ((1 / (evidence @ proportions)) @ evidence) + _MIXTURE_PSEUDOCOUNTS
        )
        proportions /= proportions.sum()
    return ((evidence * modes.T) @ proportions / (evidence @ proportions)).reshape(shape)
