"""Fit a multinomial logistic model, and estimate its prior variances by empirical Bayes.

Each group of coefficients has one normal prior. Its variance follows MacKay's (1992,
doi:10.1162/neco.1992.4.3.415) update: the group's sum of squared coefficients, divided by its
effective number of parameters.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg.lapack import dpotrf, dtrtri
from scipy.optimize import minimize

from calibrant.methods.multiclass.likelihood import (
    Coefficients,
    MulticlassLikelihood,
    QuadraticApproximation,
)
from calibrant.methods.multiclass.pilot_fit import MIN_SCORES_FOR_PROGRESS
from calibrant.numerics.arrays import softmax
from calibrant.numerics.progress import track_progress

# Tuned together with the constants of default_model.py.
HYPERPRIOR_PSEUDO_COUNT = 0.3  # a group's initial variance has the weight of this many coefficients
MAX_STD_GROWTH = 3.0  # factor per round, because the quadratic approximation is only local
MACKAY_UPDATES_PER_ROUND = 4
MAX_ROUNDS, MAX_STEPS_PER_ROUND = 5, 8
RELATIVE_LOSS_TOLERANCE = 1e-4  # × the uniform model's loss; a smaller decrease ends a round
FULL_MODEL_LOG_PRIOR = 2.0  # against temperature scaling, which is seldom enough for real scores
# A smaller sample can detect only gross miscalibration, which is rarer, so the full model's prior
# odds decrease in proportion to the sample size.
MIN_ROWS_FOR_FULL_PRIOR = 250
EVIDENCE_TEMPERING = 0.5  # scales the log evidence, which is approximate


class CoefficientGroup(NamedTuple):
    """Consecutive coefficients that share one prior."""

    size: int
    prior_std: float | np.ndarray
    """The initial standard deviation of the prior."""


TEMPERATURE_GROUP = CoefficientGroup(1, 1.0)
CLASS_SLOPE_GROUP = CoefficientGroup(1, 0.05)
CLASS_BIAS_GROUP = CoefficientGroup(1, 0.2)


def compute_principal_axes(covariance: np.ndarray, max_axes: int) -> tuple[np.ndarray, np.ndarray]:
    """Compute up to `max_axes` eigenvectors of `covariance`, as columns, and their eigenvalues.

    The largest is first. A zero `covariance` gives one zero axis, so callers need no special case.
    """
    variances, axes = np.linalg.eigh(covariance)
    is_nonzero = variances > 1e-9 * max(variances[-1], 0.1)  # smaller values are rounding error
    if not is_nonzero.any():
        return np.zeros((len(axes), 1)), np.ones(1)
    return axes[:, is_nonzero][:, ::-1][:, :max_axes], variances[is_nonzero][::-1][:max_axes]


def fit_with_fixed_priors(
    likelihood: MulticlassLikelihood,
    class_groups: list[CoefficientGroup],
    temperature_group: CoefficientGroup,
) -> Coefficients:
    """Find the posterior mode to high precision. The only shared term is the pilot's logits."""
    posterior = _Posterior(likelihood, [temperature_group], class_groups)
    coefficients = posterior.prior_mean
    for _ in range(30):
        quadratic = likelihood.compute_quadratic_approximation(coefficients)
        coefficients, old_loss, new_loss = posterior.minimize(quadratic, coefficients, 30, 1e-10)
        if old_loss - new_loss < 1e-9:
            break
    return coefficients


def fit_empirical_bayes(
    likelihood: MulticlassLikelihood,
    shared_groups: list[CoefficientGroup],
    class_groups: list[CoefficientGroup],
) -> Coefficients:
    """Fit the coefficients and each group's prior variance.

    The first shared term is the pilot's logits, and `shared_groups` covers the others. The result
    is averaged with temperature scaling and with the identity, weighted by their Laplace evidence,
    so that calibrated scores stay almost unchanged.
    """
    sample = likelihood.sample
    posterior = _Posterior(likelihood, [TEMPERATURE_GROUP, *shared_groups], class_groups)
    coefficients = pilot_coefficients = posterior.prior_mean
    tolerance = min(
        RELATIVE_LOSS_TOLERANCE * sample.total_weight * np.log(len(sample.classes)), 3.0
    )
    with track_progress(
        "Fitting the classes", enabled=sample.score_count > MIN_SCORES_FOR_PROGRESS
    ) as update_progress:
        # The denominator is an upper bound; most fits converge earlier.
        likelihood.on_pass = lambda pass_count: update_progress(
            pass_count / (MAX_ROUNDS * (MAX_STEPS_PER_ROUND + 2))
        )
        quadratic = pilot_quadratic = likelihood.compute_quadratic_approximation(coefficients)
        for remaining_rounds in reversed(range(MAX_ROUNDS)):
            posterior.update_priors(quadratic, coefficients)
            coefficients, old_loss, new_loss = posterior.minimize(
                quadratic, coefficients, MAX_STEPS_PER_ROUND, tolerance
            )
            if old_loss - new_loss < 10 * tolerance or not remaining_rounds:
                break
            quadratic = likelihood.compute_quadratic_approximation(coefficients)
    log_prior = FULL_MODEL_LOG_PRIOR + np.log(
        min(sample.total_weight / MIN_ROWS_FOR_FULL_PRIOR, 1.0)
    )
    log_evidence = [
        -new_loss - posterior.compute_occam_penalty(quadratic) + log_prior,
        -pilot_quadratic.loss
        - np.log1p(pilot_quadratic.shared_hessian[0, 0] * TEMPERATURE_GROUP.prior_std**2) / 2,
        -likelihood.pilot_fit.uncalibrated_loss,
    ]
    model_weights = softmax(EVIDENCE_TEMPERING * np.array(log_evidence))
    identity = pilot_coefficients.shared / likelihood.pilot_fit.slope
    return Coefficients(
        model_weights @ np.array([coefficients.shared, pilot_coefficients.shared, identity]),
        model_weights[0] * coefficients.per_class,
    )


class _GroupedPrior:
    """Independent normal priors on the coefficients of each block of a block-diagonal Hessian."""

    def __init__(self, groups: list[CoefficientGroup]) -> None:
        self.group_ids = np.repeat(np.arange(len(groups)), [size for size, _ in groups])
        self.initial_std = np.concatenate([np.broadcast_to(std, size) for size, std in groups])
        self.std_ratios = np.ones(len(groups))
        """Each group's current standard deviation, relative to its initial one."""

    @property
    def precision(self) -> np.ndarray:
        return (self.initial_std * self.std_ratios[self.group_ids]) ** -2.0

    def compute_covariance_factors(self, hessians: np.ndarray) -> np.ndarray:
        """Compute each block's upper triangular R such that R Rᵀ is its posterior covariance."""
        factors = hessians.copy()
        np.einsum("kii->ki", factors)[...] += self.precision
        if factors.shape[1] == 2:  # closed form, since there may be too many classes for a loop
            (a, b), (_, c) = factors.transpose(1, 2, 0)
            d = (c - b * b / a) ** -0.5
            return np.array([[a**-0.5, -b / a * d], [0 * a, d]]).transpose(2, 0, 1)
        for block in factors:
            block[...] = dtrtri(dpotrf(block)[0], overwrite_c=True)[0]
        return factors

    def compute_occam_penalty(self, hessians: np.ndarray) -> float:
        """Compute the negative log Occam factor: ln(prior volume / posterior volume)."""
        diagonals = np.einsum("kii->ki", self.compute_covariance_factors(hessians))
        return -float(np.log(diagonals * np.sqrt(self.precision)).sum())

    def update(self, hessians: np.ndarray, gradient: np.ndarray, coefficients: np.ndarray) -> None:
        """Apply MacKay's updates to `std_ratios`. The first axis of each argument is the block."""
        linear_term = np.einsum("kij,kj->ki", hessians, coefficients) - gradient
        max_ratios = self.std_ratios * MAX_STD_GROWTH
        for _ in range(MACKAY_UPDATES_PER_ROUND):
            factors = self.compute_covariance_factors(hessians)
            mode = np.einsum("kij,kj->ki", factors, np.einsum("kij,ki->kj", factors, linear_term))
            gamma = 1 - self.precision * np.einsum("kij,kij->ki", factors, factors)
            square_sums = np.bincount(self.group_ids, ((mode / self.initial_std) ** 2).sum(axis=0))
            effective_counts = np.bincount(self.group_ids, gamma.sum(axis=0))
            self.std_ratios = np.sqrt(
                (square_sums + HYPERPRIOR_PSEUDO_COUNT)
                / (effective_counts + HYPERPRIOR_PSEUDO_COUNT)
            ).clip(None, max_ratios)


class _Posterior:
    """A likelihood with one prior on the shared coefficients and one on those of each class."""

    def __init__(
        self,
        likelihood: MulticlassLikelihood,
        shared_groups: list[CoefficientGroup],
        class_groups: list[CoefficientGroup],
    ) -> None:
        self.likelihood = likelihood
        self.shared_prior, self.class_prior = map(_GroupedPrior, (shared_groups, class_groups))
        self.prior_mean = Coefficients(
            np.eye(len(self.shared_prior.initial_std))[0],
            np.zeros((len(self.class_prior.initial_std), len(likelihood.sample.classes))),
        )

    def update_priors(self, quadratic: QuadraticApproximation, coefficients: Coefficients) -> None:
        """Update the prior variances from `quadratic`, the approximation at `coefficients`."""
        deviation = coefficients.shared - self.prior_mean.shared
        self.shared_prior.update(
            quadratic.shared_hessian[None], quadratic.gradient.shared[None], deviation[None]
        )
        # The temperature is a single coefficient, so its variance cannot be estimated.
        self.shared_prior.std_ratios[0] = 1
        self.class_prior.update(
            quadratic.class_hessians, quadratic.gradient.per_class.T, coefficients.per_class.T
        )

    def compute_occam_penalty(self, quadratic: QuadraticApproximation) -> float:
        """Compute the negative log Occam factor of all coefficients."""
        shared_penalty = self.shared_prior.compute_occam_penalty(quadratic.shared_hessian[None])
        return shared_penalty + self.class_prior.compute_occam_penalty(quadratic.class_hessians)

    def minimize(
        self,
        quadratic: QuadraticApproximation,
        start: Coefficients,
        max_iter: int,
        tolerance: float,
    ) -> tuple[Coefficients, float, float]:
        """Minimize the penalized loss from `start`, until a step gains less than `tolerance`.

        Return the coefficients, and the initial and final losses. The full Hessian is too large
        for Newton's method, so this runs L-BFGS, preconditioned by the blocks of `quadratic`.
        """
        (shared_factor,) = self.shared_prior.compute_covariance_factors(
            quadratic.shared_hessian[None]
        )
        class_factors = self.class_prior.compute_covariance_factors(quadratic.class_hessians)

        def add_penalty(
            coefficients: Coefficients, loss: float, gradient: Coefficients
        ) -> tuple[float, np.ndarray]:
            """Add the priors to `loss` and `gradient`, and precondition the gradient."""
            deviation = coefficients.shared - self.prior_mean.shared
            shared_term = self.shared_prior.precision * deviation
            class_term = self.class_prior.precision[:, None] * coefficients.per_class
            loss += float(shared_term @ deviation + np.vdot(class_term, coefficients.per_class)) / 2
            class_gradient = np.einsum("kij,ik->kj", class_factors, gradient.per_class + class_term)
            return loss, np.append((gradient.shared + shared_term) @ shared_factor, class_gradient)

        initial_loss, initial_gradient = add_penalty(start, quadratic.loss, quadratic.gradient)
        # The first step of L-BFGS has length 1, so this scale makes it the Newton step.
        step_scale = float(np.linalg.norm(initial_gradient))
        predicted_decrease = step_scale**2 / 2
        if predicted_decrease < tolerance:
            return start, initial_loss, initial_loss

        def to_coefficients(u: np.ndarray) -> Coefficients:
            shared_u, class_u = np.split(step_scale * u, [len(shared_factor)])
            step = np.einsum("kij,kj->ik", class_factors, class_u.reshape(len(class_factors), -1))
            return Coefficients(start.shared + shared_factor @ shared_u, start.per_class + step)

        def compute_objective(u: np.ndarray) -> tuple[float, np.ndarray]:
            nonlocal predicted_decrease
            if not u.any():
                return initial_loss, step_scale * initial_gradient
            coefficients = to_coefficients(u)
            loss, gradient = add_penalty(
                coefficients, *self.likelihood.compute_loss_and_gradient(coefficients)
            )
            predicted_decrease = gradient @ gradient / 2
            return loss, step_scale * gradient

        def stop_if_converged(_: np.ndarray) -> None:
            """Stop without another pass, whose decrease could be only rounding error."""
            if predicted_decrease < tolerance:
                raise StopIteration

        result = minimize(
            compute_objective,
            0 * initial_gradient,
            jac=True,
            method="L-BFGS-B",
            callback=stop_if_converged,
            options={"maxiter": max_iter, "ftol": tolerance / max(initial_loss, 1.0), "gtol": 0.0},
        )
        return to_coefficients(result.x), initial_loss, float(result.fun)
