"""The calibration curve: a logistic regression of outcomes on a natural cubic spline of logits."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from calibrant.diagnosis.bins import ProbabilityBins
from calibrant.numerics.arrays import compute_logistic_variance, sigmoid
from calibrant.numerics.optimization import make_logistic_objective, minimize_newton
from calibrant.stats.intervals import Z_CRITICAL_95
from calibrant.stats.sandwich import compute_variance_inflation

_KNOT_COUNTS = {10: 3, 30: 4, 100: 5, 1000: 7, 10_000: 9}  # keyed by the minimum `information`
MAX_ERROR_COMPONENTS = max(_KNOT_COUNTS.values()) + 2
"""The maximum number of rows of `error_loadings`: one per knot, and one each for p = 0 and 1."""
_MIN_GROUPS_PER_KNOT = 3
_MAX_DISPLAY_LOGIT_RANGE = 4.0  # the mean of both tails would be near 0.5, where there are no rows
_PRIOR_EVENT_COUNT = 0.05  # shrinkage toward the identity, for a finite fit to separable classes


class NestedFit(NamedTuple):
    """One of a sequence of nested logistic regressions on the interior bins."""

    basis: np.ndarray
    logits: np.ndarray
    deviance: float
    """The likelihood ratio statistic against the previous fit or, for the first, the identity."""
    added_parameter_count: int
    """The degrees of freedom of `deviance`."""

    def compute_inverse_information(self, bin_sizes: np.ndarray) -> np.ndarray:
        """Invert the Fisher information, with small eigenvalues clipped for stability."""
        curvature = bin_sizes * compute_logistic_variance(self.logits)
        eigenvalues, eigenvectors = np.linalg.eigh((self.basis * curvature) @ self.basis.T)
        return (
            eigenvectors / eigenvalues.clip(max(eigenvalues[-1] * 1e-13, 1e-100))
        ) @ eigenvectors.T


@dataclass(frozen=True, eq=False)
class CalibrationCurve:
    """The smoothed event rate of each bin, with a pointwise 95% confidence band within [0, 1]."""

    bins: ProbabilityBins
    rate: np.ndarray
    band: np.ndarray
    error_loadings: np.ndarray
    """The loadings of `rate` on independent standard normal errors, one row per error."""
    information: float
    """The effective sum of outcome variances: about the number of events, if they are rare."""
    fits: list[NestedFit]
    """The linear fit, then the spline fit. Those that the bins cannot identify are omitted."""

    @classmethod
    def from_bins(cls, bins: ProbabilityBins) -> CalibrationCurve:
        """Fit the curve to `bins`."""
        p, rate, is_boundary = bins.p, bins.rate.copy(), bins.is_zero_or_one
        squared_error = bins.effective_size @ (rate * (1 - p) ** 2 + (1 - rate) * p**2)
        information = float(max(bins.variance.sum(), squared_error))

        band, loadings, fits = np.empty((2, len(p))), np.empty((0, len(p))), []
        if is_boundary.any():  # 0 and 1 have no finite logit, so their rates are not smoothed
            boundary_bins = bins.take(is_boundary)
            band[:, is_boundary] = boundary_bins.compute_rate_interval()
            variance = boundary_bins.rate * (1 - boundary_bins.rate)
            loadings = np.zeros((len(variance), len(p)))
            loadings[:, is_boundary] = np.diag(
                np.sqrt(variance / boundary_bins.compute_rate_effective_size())
            )
        if not is_boundary.all():
            fits = _fit_nested_models(bins.interior, information)
            z, logit_loadings = fits[-1].logits, _compute_logit_loadings(bins.interior, fits[-1])
            half_width = Z_CRITICAL_95 * np.sqrt((logit_loadings**2).sum(axis=0))
            rate[~is_boundary] = fitted_rate = sigmoid(z)
            band[:, ~is_boundary] = sigmoid(np.array([z - half_width, z + half_width]))
            spline_loadings = np.zeros((len(logit_loadings), len(p)))
            spline_loadings[:, ~is_boundary] = logit_loadings * (fitted_rate * (1 - fitted_rate))
            loadings = np.vstack([spline_loadings, loadings])
        return cls(bins, rate, band, loadings, information, fits)

    def compute_mean_shift(self) -> float:
        """Approximate the calibration intercept, by the curve's mean error in log odds."""
        if not self.fits:
            return 0.0
        bins, fitted_z = self.bins.interior, self.fits[0].logits
        variance = bins.weight * compute_logistic_variance(fitted_z) + 1e-100
        return float(variance @ (fitted_z - bins.logits) / variance.sum())

    def get_line_coefficients(self) -> tuple[np.ndarray, float] | None:
        """Return the slope and intercept of the linear fit, or None if it is ill-conditioned."""
        z, fitted_z = self.bins.interior.logits[[0, -1]], self.fits[0].logits[[0, -1]]
        if z[1] - z[0] < 0.01 or np.abs([z, fitted_z]).max() > 30:
            return None
        slope = np.diff(fitted_z) / np.diff(z)
        return slope, float(fitted_z[0] - slope[0] * z[0])

    def build_display_bins(self) -> ProbabilityBins:
        """Merge into 3 to 12 bins for a reliability diagram, unless the bins are few and large."""
        bins = self.bins.remove_rounding_correction()
        if len(bins.p) <= min(20, bins.effective_size.sum() / 10):
            return bins
        bin_count = int(np.clip(self.information / 6, 3, 12))
        return bins.merge(bins.balanced_weight, bin_count, bins.weight, _MAX_DISPLAY_LOGIT_RANGE)


def _fit_nested_models(bins: ProbabilityBins, information: float) -> list[NestedFit]:
    """Fit the linear model, then the spline with a knot count that depends on `information`."""
    knot_count = max(
        (count for threshold, count in _KNOT_COUNTS.items() if information >= threshold), default=2
    )
    if bins.groups is not None:
        knot_count = min(knot_count, len(bins.groups) // _MIN_GROUPS_PER_KNOT)
    z, basis = bins.logits, _build_spline_basis(bins.logits, bins.balanced_weight, knot_count)
    y = bins.rate + (sigmoid(z) - bins.rate) * (_PRIOR_EVENT_COUNT / (information + 1))
    loss = make_logistic_objective(z[None], y, bins.effective_size)(np.ones(1))[0]

    theta, fits = np.zeros(0), list[NestedFit]()
    for rank in sorted({min(2, len(basis)), len(basis)}):
        added_count = rank - len(theta)
        objective = make_logistic_objective(basis[:rank], y, bins.effective_size)
        start = np.append(theta, np.zeros(added_count))
        # The identity is a poor start under severe miscalibration, when it loses to p = 0.5.
        if not fits and loss < np.log(2) * bins.effective_size.sum():
            start = basis[:rank] @ (bins.balanced_weight * z)
        result = minimize_newton(objective, start, tolerance=1e-13)
        deviance = max(2 * float(loss - result.loss), 0.0)
        theta, loss = result.theta, result.loss
        fits.append(NestedFit(basis[:rank], theta @ basis[:rank], deviance, added_count))
    return fits


def _compute_logit_loadings(bins: ProbabilityBins, fit: NestedFit) -> np.ndarray:
    """Compute L such that LᵀL is the sandwich covariance of `fit.logits`."""
    rate = sigmoid(fit.logits)
    inverse_information = fit.compute_inverse_information(bins.effective_size)
    curvature = bins.effective_size * compute_logistic_variance(fit.logits)
    variance = curvature * bins.compute_design_effect(rate) / bins.compute_design_effect(bins.p)
    independent_loadings = (
        np.linalg.qr((fit.basis * np.sqrt(variance)).T, mode="r") @ inverse_information @ fit.basis
    )
    if bins.groups is None:
        return independent_loadings
    sandwich = bins.groups.rescale(bins.effective_size).compute_regression_covariance(
        fit.basis, rate, inverse_information
    )
    eigenvalues, eigenvectors = np.linalg.eigh(
        sandwich.covariance * compute_variance_inflation(sandwich.degrees_of_freedom[:2].min())
    )
    clustered_loadings = (eigenvectors * np.sqrt(eigenvalues.clip(0))).T @ fit.basis
    # The clustered variance is noisy where few groups have events, so it may only widen the band.
    is_wider = (clustered_loadings**2).sum(axis=0) > (independent_loadings**2).sum(axis=0)
    return np.where(is_wider, clustered_loadings, independent_loadings)


def _build_spline_basis(z: np.ndarray, weight: np.ndarray, knot_count: int) -> np.ndarray:
    """Build a natural cubic spline basis of `z`, with rows that are orthonormal under `weight`.

    Gram-Schmidt orthogonalization preserves the order: constant, linear, then nonlinear terms.
    """
    terms = [np.ones_like(z), z - weight @ z]
    if min(knot_count, len(z)) > 2:
        # Harrell's recommended quantiles for the outer knots.
        outer_quantile = 0.1 if knot_count == 3 else 0.05 if knot_count < 7 else 0.025
        quantiles = outer_quantile + np.arange(knot_count) * (
            (1 - 2 * outer_quantile) / (knot_count - 1)
        )
        knots = np.unique(np.interp(quantiles, weight.cumsum() - weight / 2, z))
        excess = np.maximum(z - knots[:, None], 0)
        cubes = excess * excess * excess  # faster than a power
        divided_differences = (cubes[:-1] - cubes[-1]) / (knots[-1] - knots[:-1, None])
        terms += list(divided_differences[:-1] - divided_differences[-1:])
    basis, rank = np.empty((len(terms), len(z))), 0
    for term in terms:
        weighted_term = weight * term
        residual = term - (basis[:rank] @ weighted_term) @ basis[:rank]
        squared_norm = float(weight @ (residual * residual))
        if squared_norm > max(1e-12 * float(weighted_term @ term), 1e-24):
            basis[rank], rank = residual / squared_norm**0.5, rank + 1
    return basis[:rank]
