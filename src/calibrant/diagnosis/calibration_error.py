"""The integrated calibration index (ICI), and quantiles of the absolute calibration error.

They are computed from the smooth calibration curve, unless a lack-of-fit test rejects it. Outlying
bins, such as a miscalibrated tail, and overdispersion around the curve are then included.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc, erf

from calibrant.diagnosis.bins import ProbabilityBins
from calibrant.diagnosis.curve import MAX_ERROR_COMPONENTS, CalibrationCurve
from calibrant.diagnosis.significance import Stretch
from calibrant.stats.intervals import Z_CRITICAL_95, Estimate
from calibrant.stats.tolerance import SIGNIFICANCE_LEVEL

_LACK_OF_FIT_LEVEL = 0.001  # the significance level of the curve's lack-of-fit test
_OUTLIER_Z_SCORE = 4.5  # a bin more standard errors than this from the curve uses its observed rate
_SIMULATION_BIN_COUNT = 48  # the curve's errors are smooth, so simulation can use coarser bins


class CalibrationErrors(NamedTuple):
    """The mean, median, 90th percentile and maximum over the rows of |true rate − probability|."""

    ici: Estimate
    """The mean: Austin and Steyerberg (2019), doi:10.1002/sim.8281."""
    e50: float
    e90: float
    emax: float
    smooth_ici: float
    """The ICI of the smooth curve, without the correction for lack of fit."""
    p_value: float = 1.0
    """The lack-of-fit p-value, rescaled for comparison with `SIGNIFICANCE_LEVEL`; else 1."""
    residual_std: float = 0.0
    """The standard deviation of the true log odds around the curve, if it is significant."""


class _CurveResiduals(NamedTuple):
    """The residuals of `bins` from a calibration curve."""

    bins: ProbabilityBins
    fitted_rate: np.ndarray
    sums: np.ndarray
    """Σ w (y − `fitted_rate`) in each bin."""
    variance: np.ndarray
    """The sandwich variance of `sums`, or `binomial_variance` if that has the larger total."""
    binomial_variance: np.ndarray

    @classmethod
    def from_curve(cls, bins: ProbabilityBins, curve: CalibrationCurve) -> _CurveResiduals:
        rate = np.interp(bins.p, curve.bins.p, curve.rate)
        if bins.groups is None:
            variance = bins.squared_weight[0] * rate**2 + bins.squared_weight[1] * (1 - rate) ** 2
        else:
            variance = bins.groups.compute_residuals(rate).power(2).sum(axis=0)
        binomial_variance = bins.weight * bins.compute_design_effect(rate) * rate * (1 - rate)
        variance = max(variance, binomial_variance, key=np.sum)
        return cls(bins, rate, bins.weight * (bins.rate - rate), variance, binomial_variance)

    def find_outliers(self, stretch: Stretch | None) -> np.ndarray:
        """Return the mask of bins that are far from the curve, or overlap a narrow `stretch`."""
        is_outlier = self.sums**2 > _OUTLIER_Z_SCORE**2 * np.maximum(
            self.variance, self.binomial_variance
        )
        if stretch is None or not stretch.narrow:
            return is_outlier
        return is_outlier | ((self.bins.high >= stretch.low) & (self.bins.low <= stretch.high))

    def estimate_overdispersion(self, mask: np.ndarray | slice) -> tuple[float, float]:
        """Estimate the variance of true log odds around the curve, by the method of moments.

        Return the estimate for the bins in `mask` and its upper confidence bound. Both are 0 unless
        the lack of fit is significant.
        """
        sums, variance = self.sums[mask], self.variance[mask]
        if _compute_lack_of_fit_p_value(sums, variance) >= _LACK_OF_FIT_LEVEL:
            return 0.0, 0.0
        bins, rate = self.bins, self.fitted_rate
        squared_weight = (
            bins.squared_weight if bins.groups is None else bins.groups.weight.power(2)
        ).sum(axis=0)
        pair_weight = (bins.weight**2 - squared_weight).clip(0)  # Σ wᵢ wⱼ over independent pairs
        exposure = (pair_weight * (rate * (1 - rate)) ** 2)[mask]
        total_exposure = max(float(exposure.sum()), 1e-100)
        estimate = float((sums**2 - variance).sum()) / total_exposure
        numerator_std = float(np.sqrt(2 * ((variance + estimate * exposure) ** 2).sum()))
        return estimate, estimate + Z_CRITICAL_95 * numerator_std / total_exposure


def estimate_calibration_errors(
    curve: CalibrationCurve, bins: ProbabilityBins, stretch: Stretch | None
) -> CalibrationErrors:
    """Estimate the ICI, E50, E90 and Emax. `bins` are the bins of `curve`, or a refinement."""
    smooth_ici, residuals = _estimate_smooth_ici(curve), _CurveResiduals.from_curve(bins, curve)
    p_value = _compute_lack_of_fit_p_value(residuals.sums, residuals.variance)
    if p_value >= _LACK_OF_FIT_LEVEL:
        quantiles = _compute_quantiles(np.abs(curve.rate - curve.bins.p), curve.bins.proportion)
        return CalibrationErrors(smooth_ici, *quantiles, smooth_ici.value)
    residual_std = float(np.sqrt(residuals.estimate_overdispersion(slice(None))[0]))
    is_outlier = residuals.find_outliers(stretch)
    if is_outlier.any() and not is_outlier.all():  # refit, since outliers bias the whole curve
        curve = CalibrationCurve.from_bins(bins.take(~is_outlier))
        residuals = _CurveResiduals.from_curve(bins, curve)
        is_outlier = residuals.find_outliers(stretch)
    ici, errors = _estimate_overdispersed_ici(residuals, is_outlier, _estimate_smooth_ici(curve))
    return CalibrationErrors(
        ici,
        *_compute_quantiles(errors, bins.proportion),
        smooth_ici=smooth_ici.value,
        p_value=p_value * SIGNIFICANCE_LEVEL / _LACK_OF_FIT_LEVEL,
        residual_std=residual_std,
    )


def _estimate_smooth_ici(curve: CalibrationCurve) -> Estimate:
    """Estimate the ICI of `curve`, with an interval from simulated errors of the curve.

    Noise biases a mean absolute error upward, so both bounds are conservative.
    """
    bins, bin_count = curve.bins, len(curve.rate)
    weighted_errors = (curve.rate - bins.p) * bins.proportion
    ici = float(np.abs(weighted_errors).sum())
    # The first and last bins are not merged, because they may have p = 0 and p = 1.
    starts = np.unique(
        [0, *range(1, bin_count, bin_count // _SIMULATION_BIN_COUNT + 1), bin_count - 1]
    )
    loadings = np.add.reduceat(curve.error_loadings * bins.proportion, starts, axis=1)
    noise = _draw_antithetic_normals()[:, : len(loadings)] @ loadings
    ones = np.ones(len(starts))  # a product with it is faster than a sum along rows
    quantile_index = -len(noise) // 40  # the 97.5% quantile
    noise_bound = np.sort(np.abs(noise) @ ones)[quantile_index]
    simulated_icis = np.abs(np.add.reduceat(weighted_errors, starts) + noise) @ ones
    rule_of_three_bound = 3 / bins.effective_size.sum()  # for outcomes that were never observed
    high = max(np.sort(simulated_icis)[quantile_index], ici, rule_of_three_bound)
    max_ici = np.maximum(bins.p, 1 - bins.p) @ bins.proportion
    return Estimate(ici, float(max(ici - noise_bound, 0)), float(min(high, max_ici)))


@cache
def _draw_antithetic_normals() -> np.ndarray:
    draws = np.random.default_rng(0).standard_normal((200, MAX_ERROR_COMPONENTS))
    return np.vstack([draws, -draws])


def _estimate_overdispersed_ici(
    residuals: _CurveResiduals, is_outlier: np.ndarray, smooth_ici: Estimate
) -> tuple[Estimate, np.ndarray]:
    """Estimate the ICI and each bin's absolute error, for a curve with significant lack of fit.

    Outliers use their observed rates. The other true rates are modeled as normal around the curve.
    """
    bins, rate, proportion = residuals.bins, residuals.fitted_rate, residuals.bins.proportion
    observed_errors = np.abs(bins.rate - bins.p)
    mean_errors = np.where(is_outlier, observed_errors, np.abs(rate - bins.p))
    derivative = ~is_outlier * rate * (1 - rate)  # converts log odds to probability
    dispersion, max_dispersion = residuals.estimate_overdispersion(~is_outlier)
    errors = _compute_folded_normal_mean(mean_errors, np.sqrt(dispersion) * derivative)

    # Noise biases a bin's observed absolute error upward, by at most its standard error.
    standard_errors = np.sqrt(residuals.variance) / bins.weight
    margin, observed_ici = smooth_ici.high - smooth_ici.value, float(observed_errors @ proportion)
    ici = min(float(errors @ proportion), observed_ici)
    outlier_bounds = ((observed_errors - Z_CRITICAL_95 * standard_errors) * is_outlier).clip(0)
    low = max(
        float((observed_errors - standard_errors) @ proportion) - margin,
        float(outlier_bounds @ proportion),
        smooth_ici.low * float(proportion @ ~is_outlier),
    )
    rms_errors = np.sqrt(mean_errors**2 + max_dispersion * derivative**2)
    high = min(float(rms_errors @ proportion), observed_ici) + margin
    return Estimate(ici, min(low, ici), min(max(high, ici), 1.0)), errors


def _compute_lack_of_fit_p_value(residuals: np.ndarray, variance: np.ndarray) -> float:
    """Test Σ `residuals`² against Σ `variance`, by Satterthwaite's χ² approximation."""
    total_variance = variance.sum()
    if not total_variance > 1e-100:
        return 1.0
    fractions = variance / total_variance
    degrees_of_freedom = 1 / (fractions @ fractions)
    return float(
        chdtrc(degrees_of_freedom, degrees_of_freedom * (residuals @ residuals) / total_variance)
    )


def _compute_folded_normal_mean(mean: np.ndarray, std: np.ndarray) -> np.ndarray:
    """Compute E|X| for a normal X with a non-negative `mean` and standard deviation `std`."""
    ratio = (mean / np.maximum(std, 1e-150)).clip(0, 30) / np.sqrt(2)
    return mean * erf(ratio) + std * np.sqrt(2 / np.pi) * np.exp(-(ratio**2))


def _compute_quantiles(errors: np.ndarray, proportion: np.ndarray) -> tuple[float, float, float]:
    """Compute the median, 90th percentile and maximum of `errors`, weighted by `proportion`."""
    order = errors.argsort()
    e50, e90 = errors[order[proportion[order].cumsum().searchsorted([0.5, 0.9])]].tolist()
    return e50, e90, float(errors[order[-1]])
