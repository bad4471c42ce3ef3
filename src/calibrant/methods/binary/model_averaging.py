"""Bayesian model averaging of small logistic models, followed by a product partition model.

The candidate models are weighted by their tempered marginal likelihood (evidence). They and their
priors were tuned on part of the benchmark's tasks and on simulations; docs/default.md gives the
results on the held-out task families.

A smooth model cannot fit a discontinuity, and its bias does not vanish as n grows. Isotonic
regression is consistent for any monotone curve, but has high variance. So each run of isotonic
blocks may be replaced by a constant step, with a penalty, and the forward-backward algorithm
averages over all such partitions.

Probabilities on the grid have shape (2, len(bins.grid)): the negative class, then the positive.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.linalg.lapack import dpotrf
from scipy.optimize import brentq
from scipy.special import expit, log_expit, logit

from calibrant.methods.binary.aggregation import AggregatedScores
from calibrant.numerics.arrays import sigmoid, softmax
from calibrant.numerics.optimization import make_logistic_objective, minimize_newton

EVIDENCE_TEMPERING = 1 / 3  # scales the log evidence, because every candidate is misspecified
MAX_ABS_LOGIT = 1e6  # clip, so that the square of an extreme logit does not dominate the Hessian
PRIOR_MEAN_SLOPE = 1.15  # logits per standard deviation of the score: an AUC of about 0.77
LINEAR_PRIOR_STD = np.array([1.0, 0.6])  # of the intercept and the slope
DIFFUSE_PRIOR_STD = 12.0  # negligible shrinkage, unless a small sample is separable
MAX_MEAN_SHIFT = 25.0  # logits by which a curve may be shifted to match the mean score
LABEL_NOISE_RATE = 0.2  # the "noisy" transform assumes that this proportion of outcomes is random
IDENTITY_LOG_PRIOR = 1.0  # before tempering, of the identity and of temperature scaling
# The identity's log prior also gains the bonus divided by the offset plus n p (1 − p), the variance
# of the event count. A fitted parameter costs about 0.5 nats at any n, which is a large part of the
# log loss of a sample with few rows or few events.
IDENTITY_BONUS, IDENTITY_BONUS_OFFSET = 80.0, 5.0

# The log likelihood penalty of a step, in addition to the log of the number of possible starts. At
# this value, steps add almost no loss on the tuning tasks and on simulated smooth curves.
STEP_PENALTY = 5.0
MIN_STEP_GAIN = -3.0  # a step with less net gain has under 5% posterior weight, and only adds knots
STEP_PSEUDO_COUNT = 0.5  # of each outcome in a step: Jeffreys' prior


class CandidateSpec(NamedTuple):
    """A model that is linear in a transform of the score, plus an optional Gaussian process."""

    kernel_std: float = 0.0
    """The prior standard deviation of the Gaussian process, in logits, or 0 for none."""
    length_scale: float = 1.5
    """The kernel's length scale, in standard deviations of the transformed score."""
    preserves_mean: bool = False
    """If True, the curve is shifted to keep the mean input probability, unless scores only rank."""


CANDIDATE_SPECS = {
    "logit": (CandidateSpec(), CandidateSpec(kernel_std=1.0), CandidateSpec(kernel_std=2.5)),
    "noisy": (CandidateSpec(kernel_std=1.0),),
    "probability": (CandidateSpec(kernel_std=1.0, preserves_mean=True),),
    "rank": (CandidateSpec(preserves_mean=True), CandidateSpec(kernel_std=1.5, length_scale=0.6)),
}
"""The candidates for each transform of the score."""


class CandidateFit(NamedTuple):
    """A fitted candidate: its logit at each grid point, its log evidence and its coefficients."""

    logits: np.ndarray
    log_evidence: float
    theta: np.ndarray


def compute_model_average(bins: AggregatedScores) -> np.ndarray:
    """Compute the posterior mean probabilities of both classes on ``bins.grid``."""
    fits, log_priors = zip(
        *_fit_near_identity_candidates(bins), *_fit_flexible_candidates(bins), strict=True
    )
    log_posterior = np.array([fit.log_evidence for fit in fits]) + log_priors
    weights = softmax(EVIDENCE_TEMPERING * log_posterior)
    smooth_p = weights @ _to_class_probabilities(np.array([fit.logits for fit in fits]))
    identity_weight = 0.0 if bins.scale.is_ranking_only else weights[0]
    return _apply_laplace_smoothing(bins, _add_step_components(bins, smooth_p), identity_weight)


def _to_class_probabilities(logits: np.ndarray) -> np.ndarray:
    return sigmoid(np.array([-logits, logits]))


def _apply_laplace_smoothing(
    bins: AggregatedScores, p: np.ndarray, identity_weight: float
) -> np.ndarray:
    """Mix `p` with two pseudo-observations: one at the prevalence and one at the input probability.

    By Laplace's rule of succession, n separable rows then give odds of at most about n to 1. The
    identity does not depend on the data, so its posterior weight `identity_weight` moves the first
    pseudo-observation to the input probability too.
    """
    prior, n = np.array([[1 - bins.prevalence], [bins.prevalence]]), bins.counts.sum()
    use_scores = bins.direction > 0 and not bins.scale.is_ranking_only
    input_p = _to_class_probabilities(bins.grid) if use_scores else prior
    return (n * p + (1 - identity_weight) * prior + (1 + identity_weight) * input_p) / (n + 2)


def _fit_near_identity_candidates(bins: AggregatedScores) -> Iterator[tuple[CandidateFit, float]]:
    """Yield the identity and two temperature scaling fits, each with its log prior."""
    if bins.scale.is_ranking_only:
        return
    z = bins.grid.clip(-MAX_ABS_LOGIT, MAX_ABS_LOGIT)
    # p is observed or predicted, whichever is nearer 0.5: a lack of events is informative if the
    # scores predicted many.
    p = np.array([bins.prevalence, bins.proportion @ expit(bins.z)])
    bonus = IDENTITY_BONUS / (IDENTITY_BONUS_OFFSET + bins.counts.sum() * (p * (1 - p)).max())
    yield CandidateFit(z, _compute_log_likelihood(bins, z), np.empty(0)), IDENTITY_LOG_PRIOR + bonus
    yield _fit_candidate(bins, [z], prior_mean=[0.8], prior_std=[0.5]), IDENTITY_LOG_PRIOR
    yield _fit_candidate(bins, [bins.compress(z)], prior_mean=[1.0], prior_std=[0.6]), 0.0


def _fit_flexible_candidates(bins: AggregatedScores) -> Iterator[tuple[CandidateFit, float]]:
    """Yield the fit of each of `CANDIDATE_SPECS`, with a log prior of 0.

    These candidates use only the order and the spacing of the scores.
    """
    ones = np.ones(len(bins.grid))
    prior_mean = np.array([logit(bins.prevalence), bins.direction * PRIOR_MEAN_SLOPE])
    for transform, (u, theta) in _fit_linear_models(bins, prior_mean).items():
        # Widen the prior to cover the diffuse fit, so that well separated classes are not shrunk.
        excess_distance = (np.abs(theta - prior_mean) - LINEAR_PRIOR_STD).clip(0)
        prior_std = np.hypot(LINEAR_PRIOR_STD, 2 * excess_distance)
        specs = CANDIDATE_SPECS[transform]
        bases = {
            length_scale: _build_matern_basis(u, bins, length_scale)
            for length_scale in {spec.length_scale for spec in specs if spec.kernel_std}
        }
        for spec in specs:
            basis = bases[spec.length_scale] if spec.kernel_std else np.empty(0)
            zeros = np.zeros(len(basis))
            fit = _fit_candidate(
                bins,
                [ones, u, *basis],
                prior_mean=np.append(prior_mean, zeros),
                prior_std=np.append(prior_std, zeros + spec.kernel_std),
                start=np.append(theta, zeros),
            )
            needs_shift = spec.preserves_mean and not bins.scale.is_ranking_only
            yield _match_mean_probability(bins, fit) if needs_shift else fit, 0.0


def _fit_linear_models(
    bins: AggregatedScores, prior_mean: np.ndarray
) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Fit a logistic regression with a diffuse prior to each transform in `CANDIDATE_SPECS`.

    Return, by transform, its standardized values on the grid, and the intercept and slope.
    """

    def fit_linear(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        u = _standardize_feature(values, bins)
        fit = _fit_candidate(bins, [np.ones(len(u)), u], prior_mean, [DIFFUSE_PRIOR_STD] * 2)
        return u, fit.theta

    z = bins.standardize(bins.grid)
    knots = bins.quantile_rank.searchsorted(np.r_[0, 0.01, 0.05:0.96:0.05, 0.99, 1] + 1e-9)
    knots = np.unique(knots.clip(0, len(bins.z) - 1))
    rank_logits = np.interp(
        bins.grid, bins.z[knots], logit(bins.quantile_rank[knots].clip(0.002, 0.998))
    )
    u, theta = fit_linear(z)
    linear_p = expit(theta[0] + theta[1] * u)
    noisy_p = LABEL_NOISE_RATE * bins.prevalence + (1 - LABEL_NOISE_RATE) * linear_p
    return {
        "logit": (u, theta),
        "noisy": fit_linear(bins.direction * logit(noisy_p)),
        "probability": fit_linear(expit(z if bins.scale.is_probability else rank_logits)),
        "rank": fit_linear(rank_logits),
    }


def _match_mean_probability(bins: AggregatedScores, fit: CandidateFit) -> CandidateFit:
    """Shift the logits of `fit` so that its mean probability equals that of the input scores.

    Most classifiers estimate the prevalence from far more rows than the calibration sample has.
    The evidence loses the decrease in log likelihood, and regains the intercept's Occam penalty.
    """
    bin_logits = fit.logits[bins.grid_indices]
    target_mean = bins.proportion @ expit(bins.z)

    def compute_error(shift: float) -> float:
        return float(bins.proportion @ expit(bin_logits + shift) - target_mean)

    if not compute_error(-MAX_MEAN_SHIFT) < 0 < compute_error(MAX_MEAN_SHIFT):
        return fit._replace(log_evidence=-np.inf)
    logits = fit.logits + brentq(compute_error, -MAX_MEAN_SHIFT, MAX_MEAN_SHIFT)
    loss = _compute_log_likelihood(bins, fit.logits) - _compute_log_likelihood(bins, logits)
    occam_penalty = np.log1p(4 * bins.counts @ (expit(bin_logits) * expit(-bin_logits))) / 2
    return CandidateFit(logits, fit.log_evidence - loss + occam_penalty, fit.theta)


def _compute_log_likelihood(bins: AggregatedScores, grid_logits: np.ndarray) -> float:
    z, rates = grid_logits[bins.grid_indices], bins.event_rates
    return float(bins.counts @ (rates * log_expit(z) + (1 - rates) * log_expit(-z)))


def _standardize_feature(values: np.ndarray, bins: AggregatedScores) -> np.ndarray:
    """Scale `values` on the grid to mean 0 and variance 1 over the observations in `bins`."""
    u = values - values[bins.grid_indices[0]]
    u -= bins.proportion @ u[bins.grid_indices]
    std = np.sqrt(bins.proportion @ u[bins.grid_indices] ** 2)
    return (u / std).clip(-MAX_ABS_LOGIT, MAX_ABS_LOGIT) if std > 1e-150 else np.zeros(len(u))


def _build_matern_basis(u: np.ndarray, bins: AggregatedScores, length_scale: float) -> np.ndarray:
    """Build Nyström features of a Matérn 3/2 kernel in `u`, constant outside the observed range.

    With standard normal coefficients, their sum approximates the Gaussian process.
    """

    def compute_kernel(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        r = np.abs(a[:, None] - b) * (3**0.5 / length_scale)
        return (1 + r) * np.exp(-r)

    bin_u, quantiles = u[bins.grid_indices], np.linspace(0, 1, round(10 / length_scale))
    centers = np.append(
        np.interp(quantiles, bins.quantile_rank, bin_u), bin_u[0] + quantiles * np.ptp(bin_u)
    )
    eigenvalues, eigenvectors = np.linalg.eigh(compute_kernel(centers, centers))
    mask = eigenvalues > 1e-4
    whitening = eigenvectors[:, mask] / np.sqrt(eigenvalues[mask])
    return whitening.T @ compute_kernel(centers, u.clip(bin_u[0], bin_u[-1]))


def _fit_candidate(
    bins: AggregatedScores,
    features: list[np.ndarray],
    prior_mean: np.ndarray | list[float],
    prior_std: np.ndarray | list[float],
    start: np.ndarray | None = None,
) -> CandidateFit:
    """Fit a logistic regression on `features` with a normal prior, by Laplace's approximation."""
    design, mean, std = np.array(features), np.asarray(prior_mean), np.asarray(prior_std)
    objective = make_logistic_objective(
        design[:, bins.grid_indices], bins.event_rates, bins.counts, std**-2.0, mean
    )
    if start is None:  # temperature scaling starts from 0, where no sigmoid is saturated
        start = mean if len(mean) > 1 else np.zeros(1)
    mode = minimize_newton(objective, start, tolerance=1e-6)
    # The prior makes each Cholesky pivot at least 1, so a smaller one is rounding error.
    pivots = dpotrf(mode.hessian * std * std[:, None])[0].diagonal().clip(1)
    return CandidateFit(mode.theta @ design, -mode.loss - np.log(pivots).sum(), mode.theta)


def _add_step_components(bins: AggregatedScores, smooth_p: np.ndarray) -> np.ndarray:
    """Compute the posterior mean of the product partition model whose baseline is `smooth_p`."""
    step_p, gain = _compute_step_gains(bins, smooth_p)
    if gain.max() == -np.inf:
        return smooth_p
    forward, backward = _run_forward_pass(gain), _run_forward_pass(gain.T[::-1, ::-1])[::-1]
    posterior = np.exp((forward[:, None] + gain + backward - forward[-1]).clip(-700, 0))
    # Block b is covered by the steps from an edge i <= b to an edge j > b.
    block_p = np.triu((posterior * step_p).cumsum(axis=1), 1).sum(axis=2)[:, :-1]
    grid_p = np.array([np.interp(bins.grid, bins.block_bounds, p.repeat(2)) for p in block_p])
    return grid_p + (1 - grid_p.sum(axis=0)).clip(0) * smooth_p


def _compute_step_gains(
    bins: AggregatedScores, smooth_p: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Compute the class probabilities and the gain of a step from each block edge i to each j.

    The gain is the penalized log likelihood ratio against `smooth_p`, or −inf for an excluded step.
    """
    # The mean of a merged bin would hide the error of a curve that rises steeply before a jump.
    fine_bins = bins.unmerged
    positives = fine_bins.counts * fine_bins.event_rates
    negatives = fine_bins.counts - positives
    log_p = [np.interp(fine_bins.z, bins.grid, np.log(p.clip(1e-300))) for p in smooth_p]
    smooth_log_likelihood = negatives * log_p[0] + positives * log_p[1]

    cumulative_sums = np.zeros((3, len(bins.block_starts) + 1))
    cumulative_sums[:, 1:] = [
        np.add.reduceat(values, bins.block_starts).cumsum()
        for values in (negatives, positives, smooth_log_likelihood)
    ]
    step_sums = cumulative_sums[:, None, :] - cumulative_sums[:, :, None]
    step_p = step_sums[:2].clip(0) + STEP_PSEUDO_COUNT
    step_p /= step_p.sum(axis=0)
    gain = (step_sums[:2] * np.log(step_p)).sum(axis=0) - step_sums[2]
    gain -= STEP_PENALTY + np.log(len(gain))
    gain[np.tri(len(gain), dtype=bool) | (gain < MIN_STEP_GAIN)] = -np.inf
    return step_p, gain


def _run_forward_pass(gain: np.ndarray) -> np.ndarray:
    """Compute, for each edge, the log of the total weight of all partitions that end at it."""
    log_totals = np.zeros(len(gain))
    for j in range(1, len(gain)):
        log_totals[j] = np.logaddexp.reduce(log_totals[:j] + gain[:j, j], initial=log_totals[j - 1])
    return log_totals
