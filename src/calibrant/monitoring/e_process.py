"""A mixture e-process that tests sequentially for miscalibration beyond a tolerance.

Each alternative is an error in the log odds, such as a constant shift. In each row it is tested
against the nearest probability within the tolerance, so its likelihood ratio has an expectation of
at most 1 under the null hypothesis. A test starts in every period, and the tests are averaged under
a prior, as in the Shiryaev change-point procedure. By Ville's inequality, the probability that this
average ever reaches 1 / α is at most α.

A missing label takes the value that opposes each alternative. The result is a lower bound on the
e-process of the true labels, so it is valid whatever decides which labels are missing.

A time-to-event row without an event so far has the likelihood ratio of that observation, at an
exposure that opposes the alternative. At an exposure of 1 it is the ratio of an ordinary non-event.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from calibrant.monitoring.exposure import Exposure
from calibrant.monitoring.shared_shock import compute_shock_test
from calibrant.monitoring.statistics import PeriodSample
from calibrant.stats.partition import Partition

# The alternatives. Each is about twice the previous one, so the nearest attains about 90% of the
# log e-value of the true error.
_SHIFTS = (0.025, 0.05, 0.1, 0.2, 0.4, 0.8, 1.6, 3.2)  # in logits, beyond the tolerance
_CENTERED_SLOPES = (0.1, 0.5, 0.7, 0.85, 0.93, 1.08, 1.2, 1.5, 2.2)  # pivot at the mean logit
_INVERSE_TEMPERATURES = (0.5, 0.7, 0.85, 1.2, 1.5)  # slopes that pivot at p = 0.5
_NONLINEAR_COEFFICIENTS = (0.2, -0.2, 0.6, -0.6)  # of the absolute centered logit
# The prior over alternatives, tuned on simulated streams. Larger errors need little prior weight,
# because their evidence accumulates quickly.
_PRIOR_MODE = 0.2  # the error with the highest weight, in logits
_SHAPE_PRIOR_FACTOR = 0.25  # the weight of a slope or nonlinear term, relative to a shift
_DESIGN_EFFECT_DECAY = 0.95  # per block, in the exponential moving average


class EProcess(NamedTuple):
    """The natural logarithms of an e-process and of its components."""

    log_e_values: np.ndarray
    """The value after each period, summed over the tests that have started."""
    cumulative_log_ratios: np.ndarray
    """Each alternative's log likelihood ratio, summed over the first 0, 1, 2, ... periods."""
    log_weights: np.ndarray
    """The log prior probability of each alternative."""

    def compute_log_e_values_from(self, start: int, onset_prior: np.ndarray) -> np.ndarray:
        """Compute the log e-values of only the tests that start in period `start` or later."""
        return _compute_mixture(
            self.cumulative_log_ratios[start:], onset_prior[start:], self.log_weights
        )


def compute_e_process(
    data: PeriodSample,
    is_unlabeled: np.ndarray,
    onset_prior: np.ndarray,
    alpha_proportion: np.ndarray,
    tolerance: float,
) -> EProcess:
    """Compute the e-process for a `tolerance` in log odds.

    The test that starts in each period has the weight `onset_prior` times `alpha_proportion`.
    """
    onset_prior = onset_prior * alpha_proportion
    period_test, window_tests = _BlockTest(data, data.period), _WindowTests(data, onset_prior)
    log_ratios, weights, has_missing_labels = [], [], is_unlabeled.any()
    pending_rows = np.flatnonzero(data.exposure.is_pending if data.exposure else [])
    pending_exposure = data.exposure and data.exposure.take(pending_rows)
    for weight, logit_error in _iter_alternatives(data, tolerance):
        y = np.where(is_unlabeled, logit_error < 0, data.y) if has_missing_labels else data.y
        null_error = np.clip(logit_error, -tolerance, tolerance)
        p = data.apply_rounding_correction(logit_error)
        negative_log_ratio = np.log(
            (1 + p * np.expm1(null_error)) / (1 + p * np.expm1(logit_error))
        )
        positive_log_ratio = negative_log_ratio + (logit_error - null_error)
        if pending_exposure is not None and len(pending_rows):
            null_p = p * np.exp(null_error) / (1 + p * np.expm1(null_error))
            row_values = data.weight, null_p, positive_log_ratio, negative_log_ratio
            negative_log_ratio[pending_rows] = _compute_pending_log_ratios(
                pending_exposure, *(values[pending_rows] for values in row_values)
            )
        weights.append(weight)
        log_ratios.append(period_test.compute_log_ratios(y, positive_log_ratio, negative_log_ratio))
        window_tests.add_alternative(y, positive_log_ratio, negative_log_ratio, np.log(weight))
    cumulative_log_ratios = _accumulate_log_ratios(log_ratios)
    log_weights = np.log(np.array(weights) / np.sum(weights))
    log_e_values = _compute_mixture(cumulative_log_ratios, onset_prior, log_weights)
    log_e_values = window_tests.combine_e_values(log_e_values, sum(weights))
    if shock_test := compute_shock_test(data, is_unlabeled, alpha_proportion, tolerance):
        log_e_values = np.logaddexp(log_e_values, shock_test.log_e_values) - np.log(2)
        log_weights = np.append(log_weights, shock_test.log_weights) - np.log(2)
        cumulative_log_ratios = _accumulate_log_ratios([*log_ratios, *shock_test.log_ratios])
    return EProcess(log_e_values, cumulative_log_ratios, log_weights)


def _compute_pending_log_ratios(
    exposure: Exposure,
    weight: np.ndarray,
    null_p: np.ndarray,
    positive: np.ndarray,
    negative: np.ndarray,
) -> np.ndarray:
    """Compute the log ratios of "no event so far" from those for y = 1 and y = 0 at the horizon."""
    p = null_p * np.exp(positive)
    survival_product = (1 - p * exposure.values) * (1 - null_p * exposure.values)
    bounds = exposure.compute_bounds(weight * (p - null_p) / survival_product.clip(1e-6))
    later_event, no_event = null_p * (1 - bounds), (1 - null_p).clip(1e-300)
    likelihood = later_event * np.exp(positive) + no_event * np.exp(negative)
    return np.asarray(np.log(likelihood / (later_event + no_event)))


def _accumulate_log_ratios(log_ratios: list[np.ndarray]) -> np.ndarray:
    return np.vstack([np.zeros(len(log_ratios)), np.cumsum(log_ratios, axis=1).T])


def _compute_mixture(
    cumulative_log_ratios: np.ndarray, onset_prior: np.ndarray, log_weights: np.ndarray
) -> np.ndarray:
    """Compute ln Σ_{s ≤ t} onset_prior[s] exp(L[t + 1] − L[s]) for all t, mixed over alternatives.

    L is `cumulative_log_ratios`.
    """
    log_e_values = cumulative_log_ratios[1:] + np.logaddexp.accumulate(
        np.log(onset_prior)[:, None] - cumulative_log_ratios[:-1]
    )
    return np.asarray(np.logaddexp.reduce(log_e_values + log_weights, axis=1))


def _iter_alternatives(
    data: PeriodSample, tolerance: float
) -> Iterator[tuple[float, np.ndarray | float]]:
    """Yield each alternative's prior weight and its error in each row's log odds.

    An error never depends on later periods.
    """
    variance = data.p * (1 - data.p)

    def subtract_running_mean(values: np.ndarray) -> np.ndarray:
        running_sum = data.sum_weighted(variance * values).cumsum()
        return values - (running_sum / data.sum_weighted(variance).cumsum())[data.period]

    z = data.z.clip(-15, 15)
    centered_z = subtract_running_mean(z)
    nonlinear_term = subtract_running_mean(np.abs(centered_z))
    for shift in _SHIFTS:
        yield from ((_compute_prior_weight(shift), sign * (tolerance + shift)) for sign in (1, -1))
    terms = [
        *((slope - 1, centered_z) for slope in _CENTERED_SLOPES),
        *((slope - 1, z) for slope in _INVERSE_TEMPERATURES),
        *((coefficient, nonlinear_term) for coefficient in _NONLINEAR_COEFFICIENTS),
    ]
    for coefficient, term in terms:
        yield _SHAPE_PRIOR_FACTOR * _compute_prior_weight(abs(coefficient)), coefficient * term


def _compute_prior_weight(magnitude: float) -> float:
    return min(magnitude / _PRIOR_MODE, (_PRIOR_MODE / magnitude) ** 3)


class _BlockTest:
    """A likelihood ratio test for each block of consecutive periods.

    The rows of a group count as one observation with the mean of their likelihood ratios, which is
    an e-value under any dependence. With unequal weights or group sizes, the log ratio is divided
    by the design effect, so that its variance is at most that of an unweighted one.
    """

    def __init__(self, data: PeriodSample, block_ids: np.ndarray) -> None:
        self._data, self._block_ids, self._weight = data, block_ids, data.weight
        self._squared_weight = data.sample.weights.squares
        if data.sample.groups is not None:
            clusters, blocks = Partition(block_ids, int(block_ids.max()) + 1).intersect(
                data.sample.groups
            )
            assert clusters.codes is not None and blocks.codes is not None
            self._clusters, self._block_ids = clusters.codes, blocks.codes
            self._weight = np.bincount(self._clusters, data.weight)
            self._squared_weight = self._weight**2
            self._proportions = data.weight / self._weight[self._clusters]

    def compute_log_ratios(
        self, y: np.ndarray, positive: np.ndarray, negative: np.ndarray
    ) -> np.ndarray:
        """Compute each block's log ratio from the rows' log ratios for y = 1 and for y = 0."""
        if self._data.sample.groups is not None:
            return self.compute_grouped_log_ratios(
                y * np.exp(positive) + (1 - y) * np.exp(negative)
            )
        log_ratios = negative + y * (positive - negative)
        if self._data.is_iid:
            return np.bincount(self._block_ids, self._weight * log_ratios)
        return self._divide_by_design_effect(log_ratios, y * positive**2 + (1 - y) * negative**2)

    def compute_grouped_log_ratios(self, ratios: np.ndarray) -> np.ndarray:
        """Compute each block's log ratio from the likelihood `ratios` of grouped rows."""
        log_ratios = np.log(np.bincount(self._clusters, self._proportions * ratios))
        return self._divide_by_design_effect(log_ratios, log_ratios**2)

    def _divide_by_design_effect(self, log_ratios: np.ndarray, squares: np.ndarray) -> np.ndarray:
        """Sum `log_ratios` by block, and divide by the design effect implied by their `squares`.

        The design effect is specific to the alternative, and is estimated from earlier blocks. An
        estimate from the current block would shrink negative sums more than positive ones, and
        this bias would eventually raise a false alarm. It is used only to shrink a positive sum.
        """
        from scipy.signal import lfilter  # slow to import, and needed only for weights and groups

        squares = squares + 1e-30
        current_sums = np.array(
            [
                np.bincount(self._block_ids, squares * weight)
                for weight in (self._squared_weight, self._weight)
            ]
        )
        smoothed_sums = lfilter([1], [1, -_DESIGN_EFFECT_DECAY], current_sums)
        design_effect = np.divide(*np.hstack([current_sums[:, :1], smoothed_sums[:, :-1]]))
        max_design_effect = np.maximum(design_effect, np.divide(*current_sums))
        total = np.bincount(self._block_ids, self._weight * log_ratios)
        return np.asarray(total / np.where(total > 0, max_design_effect, design_effect))


class _WindowTests:
    """Tests on dyadic windows, which replace the product over periods once a group recurs.

    A recurring group makes periods dependent, so their likelihood ratios cannot be multiplied.
    Instead, each window of 1, 2, 4, ... periods is tested once, at its end, with each group as one
    observation. The windows share the remaining prior mass, so Markov's inequality preserves α.
    """

    def __init__(self, data: PeriodSample, onset_prior: np.ndarray) -> None:
        self._first_recurrence = _find_first_recurrence(data)
        self._tests: list[tuple[_BlockTest, np.ndarray, np.ndarray]] = []
        self._log_e_values = np.full(data.period_count, -np.inf)
        if self._first_recurrence == data.period_count:
            return
        is_independent = np.arange(data.period_count) < self._first_recurrence
        cumulative_prior = np.append(0, np.where(is_independent, 0, onset_prior).cumsum())
        for level in range(data.period_count.bit_length() + 1):
            length, stride = 2**level, max(2**level // 2, 1)
            for offset in range(0, length, stride):  # windows overlap by half
                stops = np.arange(length - offset, data.period_count + 1, length)
                prior_mass = cumulative_prior[stops] - cumulative_prior[stops - stride]
                weight = prior_mass * 3 / ((level + 3) * (level + 4))
                if weight.any():
                    test = _BlockTest(data, (data.period + offset) // length)
                    with np.errstate(divide="ignore"):
                        self._tests.append((test, stops - 1, np.log(weight)))

    def add_alternative(
        self, y: np.ndarray, positive: np.ndarray, negative: np.ndarray, log_prior: float
    ) -> None:
        """Add the e-values of an alternative, given its rows' log ratios for y = 1 and y = 0."""
        if self._tests:
            ratios = y * np.exp(positive) + (1 - y) * np.exp(negative)
        for test, last_periods, log_weight in self._tests:
            log_ratios = test.compute_grouped_log_ratios(ratios)[: len(last_periods)]
            self._log_e_values[last_periods] = np.logaddexp(
                self._log_e_values[last_periods], log_prior + log_weight + log_ratios
            )

    def combine_e_values(self, log_e_values: np.ndarray, total_weight: float) -> np.ndarray:
        """Stop the process `log_e_values` at the first recurrence, and add the window e-values."""
        indices = np.minimum(np.arange(len(log_e_values)), self._first_recurrence - 1)
        return np.logaddexp(
            log_e_values[indices],
            np.logaddexp.accumulate(self._log_e_values) - np.log(total_weight),
        )


def _find_first_recurrence(data: PeriodSample) -> int:
    """Return the first period that contains a group of an earlier one, or else `period_count`."""
    if (groups := data.sample.groups) is None:
        return data.period_count
    first_period = np.full(groups.max() + 1, data.period_count)
    np.minimum.at(first_period, groups, data.period)
    return int(data.period.min(where=data.period > first_period[groups], initial=data.period_count))
