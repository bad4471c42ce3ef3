"""Binary methods based on logistic regression: Platt scaling, intercept-only and beta."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from calibrant.exceptions import NotApplicableError
from calibrant.maps import BetaMap, LogisticMap
from calibrant.methods.base import CalibrationMethod
from calibrant.numerics.arrays import log_sigmoid
from calibrant.numerics.optimization import make_bounded_logistic_objective, minimize_newton
from calibrant.stats.regression import fit_logistic_intercept, fit_logistic_regression
from calibrant.validation.constants import MAX_ITERATIONS
from calibrant.validation.errors import check_choice, check_integer_range, format_option
from calibrant.validation.logit_sample import LogitSample
from calibrant.validation.sample import Sample

_MAX_ABS_LOGIT = 700.0  # the sigmoid is saturated here, and larger logits would dominate the loss
# With free asymptotes, the maximum likelihood curve of a small sample is often a step. This ridge
# penalty on the mean loss, towards the three-parameter fit, only keeps the slopes finite.
_BETA_RIDGE_PENALTY = 1e-6


@dataclass(eq=False, repr=False)
class PlattMethod(CalibrationMethod):
    """Platt scaling: a logistic regression on the logit of the score."""

    name = "platt"
    maps = (LogisticMap,)
    max_device_columns = 2
    is_parametric = True

    prior_correction: bool = True
    max_iter: int = 100

    def _check_options(self) -> None:
        check_choice("prior_correction", self.prior_correction, (True, False))
        check_integer_range("max_iter", self.max_iter, 1, MAX_ITERATIONS)

    def _fit_binary(self, sample: Sample) -> LogisticMap:
        logits = LogitSample.from_sample(sample)
        use_platt_targets = self.prior_correction or logits.detect_separation()
        y = logits.sample.compute_platt_targets() if use_platt_targets else logits.sample.y
        (slope,), intercept = fit_logistic_regression(
            logits.sample.scores[None], y, logits.sample.weights.to_array(), max_iter=self.max_iter
        )
        return LogisticMap(
            sample.scale, logits.min_logit, logits.max_logit, np.array(intercept), np.array(slope)
        )


@dataclass(eq=False, repr=False)
class InterceptMethod(CalibrationMethod):
    """Intercept-only recalibration: a logistic regression with the score's logit as an offset."""

    name = "intercept"
    maps = (LogisticMap,)
    is_parametric = True

    def _fit_binary(self, sample: Sample) -> LogisticMap:
        if sample.scale.is_ranking_only:
            raise NotApplicableError(
                "the method 'intercept' needs probabilities or logits, but the scores have "
                f"{format_option('scale', 'score')}; pass {format_option('scale', 'logit')} or "
                "'percent' if they are logits or percentages, or use 'platt'"
            )
        logits = LogitSample.from_sample(sample)
        z = logits.sample.scores.clip(-_MAX_ABS_LOGIT, _MAX_ABS_LOGIT)
        intercept = fit_logistic_intercept(z, logits.sample.y, logits.sample.weights.to_array())
        return LogisticMap(
            sample.scale, logits.min_logit, logits.max_logit, np.array(intercept), np.array(1.0)
        )


@dataclass(eq=False, repr=False)
class BetaMethod(CalibrationMethod):
    """Beta calibration: a logistic regression on ln p and −ln(1 − p), with non-negative slopes."""

    name = "beta"
    maps = (BetaMap,)
    requires_probabilities = True
    max_device_columns = 2
    is_parametric = True

    parameters: Literal["abm", "full"] = "abm"

    def _check_options(self) -> None:
        check_choice("parameters", self.parameters, ("abm", "full"))

    def _fit_binary(self, sample: Sample) -> BetaMap:
        logits = LogitSample.from_sample(sample)
        is_separable = logits.detect_separation() > 0
        y = logits.sample.compute_platt_targets() if is_separable else logits.sample.y
        z, weight = logits.sample.scores, logits.sample.weights.to_array()
        log_p = log_sigmoid(z)
        features = np.array([log_p, z - log_p])
        slopes, intercept = fit_logistic_regression(features, y, weight, nonnegative_slopes=True)
        theta = np.array([*slopes, intercept, 0, 1])
        if self.parameters == "full" and not is_separable and slopes.any():
            theta = _fit_beta_asymptotes(theta, features, y, weight / weight.sum())
        a, b, c, floor, ceiling = map(np.array, theta)
        return BetaMap(sample.scale, logits.min_logit, logits.max_logit, c, a, b, floor, ceiling)


def _fit_beta_asymptotes(
    abm_theta: np.ndarray, features: np.ndarray, y: np.ndarray, normalized_weight: np.ndarray
) -> np.ndarray:
    """Fit the two slopes, the intercept, and the lower and upper asymptotes of a beta curve.

    The loss is not convex, so Newton's method runs from two starting points: the three-parameter
    fit `abm_theta`, which bounds the loss of the result, and a steeper curve.
    """
    design = np.vstack([features, np.ones(len(y))])
    compute_loss = make_bounded_logistic_objective(design, y, normalized_weight)
    rate = float(normalized_weight @ y)
    relative_penalty = np.array([*(1 + abm_theta[:3] ** 2) ** -1.0, 0, 0])
    penalty = relative_penalty * _BETA_RIDGE_PENALTY * rate * (1 - rate)

    def compute_objective(theta: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        loss, gradient, hessian = compute_loss(theta)
        penalty_gradient = penalty * (theta - abm_theta)
        return (
            loss + penalty_gradient @ (theta - abm_theta) / 2,
            gradient + penalty_gradient,
            hessian + np.diag(penalty),
        )

    lower, upper = np.array([0, 0, -np.inf, 0, rate]), np.array([*[np.inf] * 3, rate, 1])
    steep_theta = np.array([*(2 * abm_theta[:3]), rate / 4, 1 - (1 - rate) / 4])
    abm_result, steep_result = (
        minimize_newton(compute_objective, start, lower=lower, upper=upper)
        for start in (abm_theta, steep_theta)
    )
    return (steep_result if steep_result.loss < abm_result.loss * (1 - 1e-9) else abm_result).theta
