"""Calibration statistics for each period, vectorized over the periods."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from calibrant.diagnosis.ties import detect_rounding_step
from calibrant.monitoring.exposure import Exposure
from calibrant.numerics.arrays import logit, sigmoid
from calibrant.stats.calibration import CalibrationRegression, estimate_event_rates
from calibrant.stats.intervals import Estimate, compute_wald_interval
from calibrant.stats.partition import Partition
from calibrant.stats.sandwich import EstimatingEquation, invert_information
from calibrant.stats.strata import StratifiedSample
from calibrant.validation.sample import Sample

MAX_ABS_LOGIT = 30.0  # a logit of this magnitude is treated as a probability of 0 or 1
_ROUNDING_SAMPLE_SIZE = 10  # the number of distinct probabilities used to detect rounding
# In periods. Large, so that the test has almost the same power in period 100 as in period 1.
_MEDIAN_ONSET = 1000
_MIN_MEAN_EXPOSURE = 0.01  # in a younger cohort, one early event would give a huge O/E ratio
_MAX_SCORING_STEPS, _SCORING_TOLERANCE = 25, 1e-4


@dataclass(frozen=True, eq=False)
class PeriodSample(StratifiedSample):
    """A binary sample of probabilities, whose strata are non-empty periods."""

    exposure: Exposure | None = None
    """For time-to-event outcomes. `y` is then whether the event has occurred so far."""

    @classmethod
    def from_periods(cls, sample: Sample, period: np.ndarray) -> PeriodSample:
        """Stratify `sample` by `period`, which has all the values from 0 to its maximum."""
        return cls(sample, Partition(period, int(period.max()) + 1))

    def select_rows(self, rows: np.ndarray, period: np.ndarray | None = None) -> PeriodSample:
        """Select the rows at the indices `rows`, in the new `period` or else in a single one."""
        period = np.zeros(len(rows), int) if period is None else period
        subset = self.from_periods(self.sample.take(rows), period)
        return replace(subset, exposure=self.exposure and self.exposure.take(rows))

    @property
    def period(self) -> np.ndarray:
        assert self.strata.codes is not None
        return self.strata.codes

    @property
    def period_count(self) -> int:
        return self.strata.size

    @cached_property
    def z(self) -> np.ndarray:
        return logit(self.sample.scores.astype(float)).clip(-MAX_ABS_LOGIT, MAX_ABS_LOGIT)

    @cached_property
    def p(self) -> np.ndarray:
        return sigmoid(self.z)

    @cached_property
    def max_rounding_error(self) -> float:
        """Half the rounding step, which bounds the error of a probability rounded to 0 or 1."""
        scores = self.sample.scores
        if (np.abs(self.z) < MAX_ABS_LOGIT).all():
            return 0.0
        # Aggregation preserves the original probabilities only near 0 and 1.
        margins = np.unique(np.minimum(scores, 1 - scores).round(7))[1 : 1 + _ROUNDING_SAMPLE_SIZE]
        return detect_rounding_step(margins) / 2 if len(margins) >= 3 else 0.0

    def apply_rounding_correction(self, logit_error: np.ndarray | float) -> np.ndarray:
        """Return `p` with 0 and 1 shifted by the rounding error in the sign of `logit_error`."""
        if not (margin := self.max_rounding_error):
            return self.p
        return np.where(
            np.greater(logit_error, 0), np.maximum(self.p, margin), np.minimum(self.p, 1 - margin)
        )

    @cached_property
    def has_partial_exposure(self) -> np.ndarray:
        """Whether each period has an exposure that is estimated, rather than known to be 1."""
        if self.exposure is None:
            return np.zeros(self.period_count, bool)
        return self.strata.sum(self.exposure.std) > 0

    @property
    def has_known_exposure(self) -> np.ndarray:
        """Whether each period's exposures are all 1, or there is a timing to estimate them from."""
        return ~self.has_partial_exposure | bool(self.exposure and self.exposure.timings)

    def apply_exposure(self, risk: np.ndarray) -> np.ndarray:
        """Convert each row's `risk` to its probability of an event so far."""
        return risk if self.exposure is None else risk * self.exposure.values

    def compute_timing_covariance(self, terms: np.ndarray) -> np.ndarray:
        """Compute each period's covariance of Σ w x e due to the exposures e, for x in `terms`."""
        if self.exposure is None:
            return np.zeros((self.period_count, len(terms), len(terms)))
        return self.exposure.compute_covariance(self.strata, terms * self.weight)


def compute_onset_prior(period_count: int, median_onset: int = _MEDIAN_ONSET) -> np.ndarray:
    """Return the prior probability that miscalibration starts in each period.

    The probabilities sum to 1 as `period_count` tends to infinity.
    """
    return -np.diff(median_onset / (median_onset + np.arange(period_count + 1)))


def select_rows(data: PeriodSample, mask: np.ndarray) -> tuple[PeriodSample, np.ndarray]:
    """Return the rows in `mask`, with their periods renumbered, and those periods' old indices."""
    if mask.all():
        return data, np.arange(data.period_count)
    indices, period = np.unique(data.period[mask], return_inverse=True)
    return data.select_rows(np.flatnonzero(mask), period), indices


def estimate_period_observed_expected(data: PeriodSample) -> list[Estimate | None]:
    """Estimate each period's O/E ratio, or None if almost no events are expected so far."""
    if not data.has_partial_exposure.any():
        return estimate_event_rates(data).compute_ratios()
    sample = data.sample.with_probabilities(data.apply_exposure(data.sample.scores))
    rates = estimate_event_rates(StratifiedSample(sample, data.strata))
    # The relative variance of the expected rate is added to that of the observed rate.
    variance = data.compute_timing_covariance(data.p[None])[:, 0, 0] / data.total_weight**2
    rate = np.maximum(rates.observed, rates.expected)
    excess = variance / rates.expected.clip(1e-100) ** 2 * rate / (1 - rate).clip(1e-3)
    size = rates.effective_size / (1 + rates.effective_size * excess)
    is_exposed = rates.expected * data.total_weight >= _MIN_MEAN_EXPOSURE * data.sum_weighted(
        data.p
    )
    return rates._replace(
        effective_size=size, expected=rates.expected * is_exposed
    ).compute_ratios()


def estimate_period_slopes(data: PeriodSample) -> list[Estimate | None]:
    """Estimate Cox's calibration slope in each period, or None if the classes are separated."""
    slopes = CalibrationRegression(data).estimate_slopes()[0]
    is_partial = data.has_partial_exposure & np.array([slope is not None for slope in slopes])
    if is_partial.any():
        subset, indices = select_rows(data, is_partial[data.period])
        for index, slope in zip(indices, fit_exposed_regressions(subset, 2), strict=True):
            slopes[index] = slope
    return slopes


def fit_exposed_regressions(data: PeriodSample, coefficient_count: int) -> list[Estimate | None]:
    """Fit P(y = 1) = exposure × sigmoid(a + b z) in each period, by Fisher scoring.

    Return a with b fixed at 1 if `coefficient_count` is 1, and b if it is 2. An estimate is None if
    it does not converge. Its interval includes the error of the exposures.
    """
    strata, has_logit = data.strata, np.abs(data.z) < MAX_ABS_LOGIT
    centered_z = data.z - strata.expand(strata.compute_mean(data.z, data.weight * has_logit))
    features = np.array([has_logit, centered_z * has_logit][:coefficient_count], float)
    theta = np.zeros((data.period_count, coefficient_count))
    for _ in range(_MAX_SCORING_STEPS):
        risk = sigmoid(data.z + np.einsum("ji,ij->i", features, strata.expand(theta)))
        rate = data.apply_exposure(risk)
        terms = features * (1 - risk) / (1 - rate).clip(1e-300)
        information = strata.sum_outer_products(terms, data.weight * rate * (1 - rate))
        inverse = invert_information(information)
        step = np.matvec(inverse, strata.sum(terms.T, data.weight * (data.y - rate)))
        step_size = np.abs(step).max(axis=1)
        if (is_converged := step_size < _SCORING_TOLERANCE).all():
            break
        theta += step / step_size.clip(1)[:, None]
    variance = (inverse @ data.compute_timing_covariance(terms * risk) @ inverse)[:, -1, -1]
    if data.is_iid:
        variance += inverse[:, -1, -1]
    else:
        equation = EstimatingEquation.from_rates(data, terms, rate)
        variance += equation.estimate_variance().inflate()[:, -1]
    is_valid = is_converged & data.has_known_exposure & (variance < MAX_ABS_LOGIT**2)
    return [
        compute_wald_interval(theta[i, -1] + coefficient_count - 1, variance[i]) if valid else None
        for i, valid in enumerate(is_valid)
    ]


def compute_population_stability(data: PeriodSample, is_reference: np.ndarray) -> np.ndarray:
    """Compute each period's population stability index, on the deciles of the reference rows."""
    logits = data.z.round(9)  # aggregation must not split a tied score between two deciles
    z, weight = logits[is_reference], data.weight[is_reference]
    order = z.argsort()
    cumulative_weight = weight[order].cumsum()
    deciles = cumulative_weight.searchsorted(cumulative_weight[-1] * np.arange(1, 10) / 10)
    bins = z[order[deciles]].searchsorted(logits)
    flat_counts = np.bincount(data.period * 10 + bins, data.weight, data.period_count * 10)
    counts = flat_counts.reshape(-1, 10)
    expected = np.bincount(bins[is_reference], weight, 10) + 0.5
    expected /= expected.sum()
    # One pseudo-observation with the reference distribution keeps log(actual) finite.
    actual = (counts + expected) / (counts.sum(axis=1, keepdims=True) + 1)
    return np.asarray(((actual - expected) * np.log(actual / expected)).sum(axis=1))
