"""Hypothesis tests of calibration.

The global test combines likelihood ratio tests against linear, spline and binned alternatives. A
scan test finds a range of probabilities with a large error, even if it contains few rows.
"""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc, fdtrc, rel_entr, stdtr

from calibrant.diagnosis.bins import MAX_ABS_LOGIT, ProbabilityBins, SortedSample
from calibrant.diagnosis.curve import CalibrationCurve, NestedFit
from calibrant.diagnosis.group_sums import GroupSums
from calibrant.formatting.result import Serializable, to_jsonable
from calibrant.numerics.arrays import clip, compute_logistic_variance, sigmoid
from calibrant.numerics.optimization import make_logistic_objective, minimize_newton
from calibrant.runtime.document import JsonValue
from calibrant.stats.regression import fit_logistic_intercept
from calibrant.stats.tolerance import compute_probability_bounds

_ALPHA_FRACTIONS = (0.6, 0.25, 0.15)  # of the significance level: linear, spline and binned tests
_MIN_EVENTS_PER_BIN = 8
_MAX_CURVE_ERROR = 3.0  # in log odds; a curve that is fitted to separable classes has larger ones
_SCAN_SIGNIFICANCE_LEVEL = 0.01  # family-wise, over all scanned ranges


class ChiSquaredTest(NamedTuple):
    """A statistic that has a χ² distribution if the rows are independent."""

    deviance: float
    degrees_of_freedom: int
    alpha_fraction: float = 1.0
    """Its fraction of the significance level, as a component of the global test."""
    design_effects: np.ndarray | None = None
    """With groups, the covariance of the scores relative to that for independent rows."""
    design_degrees_of_freedom: float = 1e9
    """The degrees of freedom of the estimate of `design_effects`."""

    @property
    def excess_deviance(self) -> float:
        """The deviance minus its expectation under the null hypothesis."""
        clustered_mean = 0.0 if self.design_effects is None else float(self.design_effects.trace())
        return self.deviance - max(clustered_mean, self.degrees_of_freedom)

    def compute_p_value(self, information: float = np.inf) -> float:
        """Compute the p-value. With groups, it is never below that for independent rows."""
        # A Williams-type correction, for a small number of events per parameter.
        deviance = max(self.deviance, 0) / (1 + self.degrees_of_freedom / (4 * information + 1))
        p_value = float(chdtrc(self.degrees_of_freedom, deviance))
        if self.design_effects is None or not (trace := self.design_effects.trace()) > 1e-100:
            return p_value
        # Rao and Scott's (1984) second-order correction, doi:10.1214/aos/1176346391.
        numerator_df = 1 / ((self.design_effects / trace) ** 2).sum()
        denominator_df = numerator_df * self.design_degrees_of_freedom
        return max(p_value, float(fdtrc(numerator_df, denominator_df, deviance / trace)))


def run_calibration_test(
    curve: CalibrationCurve, data: SortedSample, row_counts: np.ndarray
) -> tuple[float, float]:
    """Test the null hypothesis of calibration, and return (p-value, RMS log-odds error).

    Likelihood ratio tests are combined by a weighted Šidák correction. Unlike score tests, they
    have accurate tail probabilities when few events are expected, which multiple testing of small
    segments requires. The root mean square error is corrected for sampling noise. `row_counts` is
    the number of rows of `data` in each bin of `curve`.
    """
    has_known_null = (
        data.is_independent and data.has_heavy_weights and data.weight_model.ratio.item() == 1
    )
    if not has_known_null and curve.bins.has_outcome_dependent_weights:
        curve = CalibrationCurve.from_bins(curve.bins.remove_sampling_weights())
    bins, is_boundary = curve.bins, curve.bins.is_zero_or_one
    tests, excess_deviance = [], 0.0
    if curve.fits:
        nested_tests = _build_nested_tests(bins.interior, curve.fits)
        binned_test = _build_binned_test(bins.interior)
        tests = [*nested_tests, binned_test]
        excess_deviance = max(
            sum(test.excess_deviance for test in nested_tests), binned_test.excess_deviance, 0
        )
        if has_known_null:
            tests = [*_build_exposure_tests(curve, data, row_counts), binned_test]

    # A single outcome that had a probability of 0 rejects the null hypothesis.
    impossible_count = bins.effective_size[is_boundary] @ np.abs(bins.rate - bins.p)[is_boundary]
    excess_deviance += 2 * MAX_ABS_LOGIT * float(impossible_count)
    p_value = 0.0 if impossible_count else 1.0
    total_fraction = sum(test.alpha_fraction for test in tests)
    for test in tests:
        if (raw_p_value := test.compute_p_value(curve.information)) < 1:
            p_value = min(
                p_value, -np.expm1(np.log1p(-raw_p_value) * total_fraction / test.alpha_fraction)
            )
    variance = 0.0
    if excess_deviance and curve.fits:
        # The deviance of an error e is about e² times the variance at the logit z + 2e / 3. At z
        # itself, an excess of rare events would look larger than an equal deficit.
        z = bins.interior.logits
        z = z + clip(curve.fits[-1].logits - z, -_MAX_CURVE_ERROR, _MAX_CURVE_ERROR) * (2 / 3)
        variance = float(bins.interior.effective_size @ compute_logistic_variance(z))
    return float(p_value), float(np.sqrt(excess_deviance / max(variance, 1e-100)))


def _build_nested_tests(bins: ProbabilityBins, fits: list[NestedFit]) -> list[ChiSquaredTest]:
    """Build the tests of the line against the identity, and of the spline against the line."""
    weighted_fits = list(zip(_ALPHA_FRACTIONS, fits, strict=False))
    if bins.groups is None:
        return [
            ChiSquaredTest(fit.deviance, fit.added_parameter_count, fraction)
            for fraction, fit in weighted_fits
        ]
    # Clustering often inflates the intercept's variance far more than the slope's, so the two are
    # tested separately.
    (fraction, line), rate, size = weighted_fits[0], bins.rate, bins.effective_size
    if line.added_parameter_count == 2 and size @ rate > 0 and size @ (1 - rate) > 0:
        z = bins.logits + fit_logistic_intercept(bins.logits, rate, size)
        deviance = (
            compute_deviances(rate, bins.p, size).sum()
            - compute_deviances(rate, sigmoid(z), size).sum()
        )
        intercept_fit = NestedFit(line.basis[:1], z, min(float(deviance), line.deviance), 1)
        slope_fit = NestedFit(line.basis, line.logits, line.deviance - intercept_fit.deviance, 1)
        weighted_fits[:1] = (fraction / 2, intercept_fit), (fraction / 2, slope_fit)
    groups = bins.groups.rescale(size)
    return [_build_clustered_test(fraction, fit, groups) for fraction, fit in weighted_fits]


def _build_exposure_tests(
    curve: CalibrationCurve, data: SortedSample, row_counts: np.ndarray
) -> list[ChiSquaredTest]:
    """Build the tests of the line and the spline from the exact null distribution of their scores.

    Given the weights, the score Σ w x (y − p) is the sufficient statistic of an unweighted logistic
    regression on the features w x. The deviance of that regression is the saddlepoint approximation
    of the score's tail probability, which holds however skewed the weights are.
    """
    # The rows of a bin whose weights are within a factor of √2 form one binomial cell.
    classes = np.floor(2 * np.log2(data.weight_model.outcome_weights[0])).astype(np.intp)
    classes -= classes.min()
    class_count = int(classes.max()) + 1
    keys = np.arange(len(row_counts)).repeat(row_counts) * class_count + classes
    weight = np.bincount(keys, data.weight)
    cells = np.flatnonzero(weight)
    cells = cells[~curve.bins.is_zero_or_one[cells // class_count]]
    events, squares = (
        np.bincount(keys, x)[cells] for x in (data.weight * data.y, data.sample.weights.squares)
    )
    bins, weight = curve.bins.interior, weight[cells]
    bin_indices = (np.cumsum(~curve.bins.is_zero_or_one) - 1)[cells // class_count]
    rate, size, offset = (events / weight).clip(0, 1), weight**2 / squares, bins.logits[bin_indices]
    cell_weight = squares / weight / bins.compute_design_effect(bins.p)[bin_indices]

    theta, tests = np.zeros(0), []
    for fraction, fit in zip(_ALPHA_FRACTIONS, curve.fits, strict=False):
        features = fit.basis[:, bin_indices] * cell_weight
        objective = make_logistic_objective(features, rate, size, offset=offset)
        theta = np.append(theta, np.zeros(fit.added_parameter_count))
        result = minimize_newton(objective, theta, max_iter=30, tolerance=1e-7)
        deviance = 2 * float(objective(theta)[0] - result.loss)
        theta = result.theta
        tests.append(ChiSquaredTest(deviance, fit.added_parameter_count, fraction))
    return tests


def _build_clustered_test(
    alpha_fraction: float, fit: NestedFit, groups: GroupSums
) -> ChiSquaredTest:
    """Build the test of the parameters that `fit` adds, with their generalized design effects."""
    inverse_information = fit.compute_inverse_information(groups.totals)
    sandwich = groups.compute_regression_covariance(
        fit.basis, sigmoid(fit.logits), inverse_information
    )
    indices = slice(-fit.added_parameter_count, None)
    eigenvalues, eigenvectors = np.linalg.eigh(inverse_information[indices, indices])
    whitening = eigenvectors / np.sqrt(eigenvalues.clip(eigenvalues[-1] * 1e-15))
    return ChiSquaredTest(
        fit.deviance,
        fit.added_parameter_count,
        alpha_fraction,
        design_effects=whitening.T @ sandwich.covariance[indices, indices] @ whitening,
        design_degrees_of_freedom=float(sandwich.degrees_of_freedom[indices].min()),
    )


def _build_binned_test(bins: ProbabilityBins) -> ChiSquaredTest:
    """Build a G-test of observed rates against probabilities, in up to 50 equal-variance bins."""
    variance = float(bins.variance.sum())
    bin_count = min(max(min(variance / _MIN_EVENTS_PER_BIN, 4 * variance**0.25), 1), 50)
    bins = bins.merge(bins.variance, int(bin_count), bins.effective_size)
    deviance = float(compute_deviances(bins.rate, bins.p, bins.weight).sum())
    test = ChiSquaredTest(deviance, len(bins.p), _ALPHA_FRACTIONS[-1])
    return correct_binned_test(test, bins, bins.weight * bins.p * (1 - bins.p))


def correct_binned_test(
    test: ChiSquaredTest, bins: ProbabilityBins, variance: np.ndarray
) -> ChiSquaredTest:
    """Add any design effects to `test`, whose `bins` have `variance` if rows are independent."""
    if bins.groups is None:
        return test
    # The residuals of a sample with too few events understate the variance under the null.
    observed, expected = bins.proportion @ bins.rate, bins.proportion @ bins.p
    ratio = np.clip(observed * (1 - observed) / (expected * (1 - expected) + 1e-300), 0.01, 1)
    residuals, std = bins.groups.compute_residuals(bins.p), np.sqrt(ratio * variance).clip(1e-50)
    return test._replace(
        design_effects=(residuals.T @ residuals).toarray() / np.outer(std, std),
        design_degrees_of_freedom=bins.groups.compute_effective_count(),
    )


def compute_deviances(rate: np.ndarray, p: np.ndarray, size: np.ndarray) -> np.ndarray:
    """Compute the binomial deviance of `p`, for each observed `rate` among `size` observations."""
    p = p.clip(2.0**-52, 1 - 2.0**-52)
    return 2 * size * (rel_entr(rate, p) + rel_entr(1 - rate, 1 - p))


def apply_holm_correction(p_values: np.ndarray) -> np.ndarray:
    """Adjust `p_values` by Holm's step-down method, which controls the family-wise error rate."""
    order = p_values.argsort()
    adjusted_p_values = np.empty(len(order))
    adjusted_p_values[order] = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1))
    return adjusted_p_values.clip(max=1)


@dataclass(frozen=True)
class Stretch(Serializable):
    """A range of probabilities whose calibration error is significantly above the tolerance.

    Attributes
    ----------
    low, high : float
        The minimum and maximum probability in the range.
    share : float
        The weighted proportion of the rows that are in the range.
    predicted, observed : float
        The mean probability and the event rate of those rows.
    p_value : float
        For the null hypothesis that the error is within its limit, adjusted for all ranges.

    Examples
    --------
    >>> import calibrant as cb
    >>> diagnosis = cb.diagnose([0.1, 0.0], [0.1, 0.9], counts=[100_000, 50])
    >>> diagnosis.stretch.predicted, diagnosis.stretch.observed
    (0.9, 0.0)
    """

    low: float
    high: float
    share: float
    predicted: float
    observed: float
    p_value: float

    @property
    def narrow(self) -> bool:
        """Whether `share` is below 5%, which is too small for the smooth curve to resolve."""
        return self.share < 0.05

    def to_dict(self) -> dict[str, JsonValue]:
        return to_jsonable(
            {
                "low": self.low,
                "high": self.high,
                "share": self.share,
                "predicted": self.predicted,
                "observed": self.observed,
                "p_value": self.p_value,
            }
        )


def find_worst_probability_range(bins: ProbabilityBins, max_logit_error: float) -> Stretch | None:
    """Find the range of `bins` whose error most significantly exceeds `max_logit_error`, if any.

    The p-value is the Chernoff-Hoeffding bound exp(−deviance / 2), which holds at any sample size,
    with a Bonferroni correction for the number of ranges.
    """
    starts, stops = _build_dyadic_ranges(len(bins.p))
    lower, upper = compute_probability_bounds(bins.logits, max_logit_error)
    lower, upper = np.minimum(lower, bins.p), np.maximum(upper, bins.p)  # for 0 and 1

    def sum_ranges(bin_sums: np.ndarray, ranges: np.ndarray | slice) -> np.ndarray:
        sums = np.zeros((len(bin_sums), len(bins.p) + 1))
        np.cumsum(bin_sums, axis=1, out=sums[:, 1:])
        return sums.take(stops[ranges], axis=1) - sums.take(starts[ranges], axis=1)

    range_sums = sum_ranges(
        bins.weight * [np.ones_like(lower), bins.rate, lower, upper], slice(None)
    )
    weight, events, min_events, max_events = range_sums
    candidates = np.flatnonzero(((events < min_events) | (events > max_events)) & (weight > 0))
    if len(candidates) == 0:
        return None
    size = weight = weight[candidates]
    rate, lower, upper = (range_sums[1:].take(candidates, axis=1) / weight).clip(0, 1)
    null_rate = np.minimum(np.maximum(rate, lower), upper)
    if (bins.mean_weight != 1).any():
        # Smoothing hides a single large weight, so each range's own mean weights are lower bounds.
        non_event_weight, event_weight = (
            np.maximum(
                sum_ranges(bins.weight * bins.mean_weight, candidates),
                sum_ranges(bins.squared_weight, candidates) / np.array([1 - rate, rate]).clip(1e-9),
            )
            / weight
        )
        # A range may have no rows of the more heavily weighted outcome due to sampling noise, so
        # use the larger of the design effects at the observed rate and at the null rate.
        design_effect = np.maximum(
            *(p * non_event_weight + (1 - p) * event_weight for p in (rate, null_rate))
        )
        size = weight / design_effect.clip(1e-100)
    deviance = compute_deviances(rate, null_rate, size)
    index = deviance.argmax()
    p_value = len(starts) * np.exp(-deviance[index] / 2)
    if p_value >= _SCAN_SIGNIFICANCE_LEVEL:
        return None

    range_bins = bins.take(np.arange(starts[candidates[index]], stops[candidates[index]]))
    if range_bins.groups is not None:
        group_totals = range_bins.groups.merge_bins(np.zeros(1, int))
        (clustered_size,), (degrees_of_freedom,) = group_totals.compute_effective_sizes()
        t = np.sqrt(deviance[index] * min(clustered_size / size[index], 1))
        p_value = max(p_value, len(starts) * 2 * stdtr(degrees_of_freedom, -t))
        if p_value >= _SCAN_SIGNIFICANCE_LEVEL:
            return None
    return Stretch(
        low=float(range_bins.low[0]),
        high=float(range_bins.high[-1]),
        share=float(range_bins.weight.sum() / bins.weight.sum()),
        predicted=float(range_bins.proportion @ range_bins.remove_rounding_correction().p),
        observed=float(range_bins.proportion @ range_bins.rate),
        p_value=float(p_value),
    )


@cache
def _build_dyadic_ranges(bin_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the start and stop indices of ranges of 1, 2, 4, ... bins that overlap by half."""
    starts, stops = [], []
    for power in range(bin_count.bit_length() + 1):
        length = min(2**power, bin_count)
        last_start = bin_count - length
        starts.append(np.append(np.arange(0, last_start, max(length // 2, 1)), last_start))
        stops.append(starts[-1] + length)
    return np.concatenate(starts), np.concatenate(stops)
