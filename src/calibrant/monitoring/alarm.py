"""Detect the alarm of an e-process, estimate the change point, and recommend a correction."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from scipy.special import ndtri

from calibrant.formatting.result import Serializable, to_jsonable
from calibrant.monitoring.e_process import EProcess, compute_e_process
from calibrant.monitoring.missing_labels import (
    estimate_with_missing_labels,
    find_estimation_periods,
)
from calibrant.monitoring.statistics import (
    MAX_ABS_LOGIT,
    PeriodSample,
    estimate_period_slopes,
    fit_exposed_regressions,
    select_rows,
)
from calibrant.numerics.arrays import sigmoid
from calibrant.runtime.document import JsonValue
from calibrant.stats.calibration import (
    CalibrationRegression,
    compute_effective_cluster_count,
    is_one_cluster,
)
from calibrant.stats.intervals import Estimate
from calibrant.stats.partition import Partition
from calibrant.stats.sandwich import EstimatingEquation
from calibrant.stats.strata import StratifiedSample
from calibrant.timeseries.periods import TimeValue
from calibrant.validation.options import Label
from calibrant.validation.segments import SegmentEncoder

ALARM_THRESHOLD = 20.0
"""Under the null hypothesis, the e-process ever reaches this value with probability at most 5%."""
_RECOVERY_LOG_RATIO = np.log(1000)  # the drop from the peak at which miscalibration has ended
_SHAPE_TEST_CRITICAL_VALUE = 9.21  # the 99th percentile of χ² with 2 degrees of freedom

type VariationSource = Literal["segments", "time"] | None


@dataclass(frozen=True)
class Alarm(Serializable):
    """Miscalibration beyond the tolerance, as detected by `monitor`.

    Attributes
    ----------
    period : numpy.datetime64 or number
        The start of the period in which the alarm was raised. For a `TimeToEvent`, periods are
        cohorts: this is the first whose events so far, with those of earlier ones, raise it.
    since : numpy.datetime64 or number
        The start of the period in which the miscalibration most probably began.
    until : numpy.datetime64, number or None
        The start of the last miscalibrated period, if later periods contradict this miscalibration
        and show no other.
    advice : {"shift", "refit"}
        Whether a constant shift of the log odds is sufficient, or a new calibrator is needed.
    shift, slope : Estimate or None
        The required shift in log odds and the calibration slope, over the miscalibrated periods.
    varies : {"segments", "time"} or None
        The variable with which the required shift varies significantly, if any.
    overall : bool
        Whether the test on all rows raised the alarm. If False, the attributes above describe the
        first of `segments`.
    segments : tuple of labels
        The segments that raised an alarm, earliest first.
    latest : numpy.datetime64, number or None
        The most recent change point, if the miscalibration has changed over time. `shift` and
        `slope` are then estimated from that period onward.
    impossible : int
        The number of outcomes in the miscalibrated periods that had a predicted probability of
        exactly 0, unless rounding explains them.
    missing_labels : int
        The number of missing labels in the periods that `shift` and `slope` describe. These are
        estimated from the labeled rows, and the interval of `shift` covers any values of the rest.
    depends_on_timing : bool
        For a `TimeToEvent`, whether the alarm needs the immature cohorts to have the timing of
        events of the mature ones. If so, events may be earlier or later rather than more or fewer.

    Examples
    --------
    >>> import calibrant as cb
    >>> alarm = cb.monitor([0, 1] * 2, [0.5] * 4, [1, 1, 2, 2], counts=[500, 500, 300, 700]).alarm
    >>> alarm.period, alarm.since, alarm.advice, round(alarm.shift.value, 2)
    (2, 2, 'shift', 0.85)
    """

    period: TimeValue
    since: TimeValue
    until: TimeValue | None
    advice: Literal["shift", "refit"]
    shift: Estimate | None
    slope: Estimate | None
    varies: VariationSource = None
    overall: bool = True
    segments: tuple[Label, ...] = ()
    latest: TimeValue | None = None
    impossible: int = 0
    missing_labels: int = 0
    depends_on_timing: bool = False

    def to_dict(self) -> dict[str, JsonValue]:
        return to_jsonable(
            {
                "period": self.period,
                "since": self.since,
                "until": self.until,
                "advice": self.advice,
                "shift": self.shift,
                "slope": self.slope,
                "varies": self.varies,
                "overall": self.overall,
                "segments": self.segments,
                "latest": self.latest,
                "impossible": self.impossible,
                "missing_labels": self.missing_labels,
                "depends_on_timing": self.depends_on_timing,
            }
        )


def detect_alarm(
    data: PeriodSample,
    is_unlabeled: np.ndarray,
    e_process: EProcess,
    onset_prior: np.ndarray,
    alpha_proportion: np.ndarray,
    start_times: list[TimeValue],
    tolerance: float,
) -> Alarm | None:
    """Return the alarm, or None if `e_process` never reaches `ALARM_THRESHOLD`."""
    if not (is_significant := e_process.log_e_values >= np.log(ALARM_THRESHOLD)).any():
        return None
    alarm_index = int(is_significant.argmax())
    if not is_unlabeled.any():
        prior, depends_on_timing = onset_prior * alpha_proportion, False
        if (exposure := data.exposure) is not None and exposure.is_pending.any():
            # Exposures that oppose the alarm would resemble a recovery, so estimates omit them.
            e_process, timing_free_process = (
                compute_e_process(
                    replace(data, exposure=x),
                    is_unlabeled,
                    onset_prior,
                    alpha_proportion,
                    tolerance,
                )
                for x in (exposure.with_exact_timing(), exposure.with_unknown_timing())
            )
            depends_on_timing = timing_free_process.log_e_values.max() < np.log(ALARM_THRESHOLD)
        alarm = _estimate_alarm(data, e_process, prior, start_times, alarm_index, tolerance)
        return replace(alarm, depends_on_timing=bool(depends_on_timing))

    # The worst-case labels would resemble a recovery, so the estimates use the labeled rows.
    is_used = find_estimation_periods(data, is_unlabeled, alarm_index)[data.period]
    labeled_data, indices = select_rows(data, is_used & ~is_unlabeled)
    if not (indices <= alarm_index).any():
        labeled_data, indices = select_rows(data, ~is_unlabeled)
    onset_prior, alpha_proportion = onset_prior[indices], alpha_proportion[indices]
    no_rows = np.zeros(len(labeled_data.period), bool)
    alarm = _estimate_alarm(
        labeled_data,
        compute_e_process(labeled_data, no_rows, onset_prior, alpha_proportion, tolerance),
        onset_prior * alpha_proportion,
        [start_times[index] for index in indices],
        int(indices.searchsorted(alarm_index, side="right")) - 1,
        tolerance,
    )
    first = start_times.index(alarm.since if alarm.latest is None else alarm.latest)
    last = data.period_count if alarm.until is None else start_times.index(alarm.until)
    is_in_episode = np.isin(data.period, indices[(indices >= first) & (indices <= last)])
    rows = np.flatnonzero(is_in_episode)
    (shift,) = estimate_with_missing_labels(
        lambda episode: [_estimate_shift(episode, tolerance)[0]],
        data.select_rows(rows),
        is_unlabeled[rows],
    )
    missing_count = int(data.sample.weights.to_count_array() @ (is_in_episode & is_unlabeled))
    return replace(
        alarm, period=start_times[alarm_index], shift=shift, missing_labels=missing_count
    )


def _estimate_alarm(
    data: PeriodSample,
    e_process: EProcess,
    onset_prior: np.ndarray,
    start_times: list[TimeValue],
    alarm_index: int,
    tolerance: float,
) -> Alarm:
    """Estimate the range and the size of the miscalibration that was detected at `alarm_index`."""
    log_threshold, log_ratios = np.log(ALARM_THRESHOLD), e_process.cumulative_log_ratios
    onset_log_likelihood = np.logaddexp.reduce(
        log_ratios[alarm_index + 1] - log_ratios[: alarm_index + 1] + e_process.log_weights, axis=1
    )
    onset = int((onset_log_likelihood + np.log(onset_prior[: alarm_index + 1])).argmax())
    end_log_likelihood = (log_ratios[alarm_index + 1 :] - log_ratios[onset]).max(axis=1)
    end, until = data.period_count - 1, None
    varies: VariationSource = None
    if end_log_likelihood.max() - end_log_likelihood[-1] > _RECOVERY_LOG_RATIO:
        peak = alarm_index + int(end_log_likelihood.argmax())
        if e_process.compute_log_e_values_from(peak + 1, onset_prior).max() >= log_threshold:
            varies = "time"
        else:
            end, until = peak, start_times[peak]

    row_indices, episode = _merge_periods(data, onset, end)
    impossible_count = _count_impossible_outcomes(episode)
    shift, is_shift_sufficient = _estimate_shift(episode, tolerance)
    if shift is not None:
        quarters = 4 * (data.period[row_indices] - onset) // (end - onset + 1)
        if _is_heterogeneous(episode, quarters, shift.value, tolerance):
            varies = "time"
        if (column := episode.sample.segments) is not None:
            codes = SegmentEncoder.from_column(column).encode(column)
            if _is_heterogeneous(episode, codes, shift.value, tolerance):
                varies = "segments"
    # Errors of opposite sign would cancel, so report the estimates since the last change point.
    change_point = int((log_ratios[end + 1] - log_ratios[: end + 1]).max(axis=1).argmax())
    latest = None
    if varies == "time" and change_point > onset:
        latest, episode = start_times[change_point], _merge_periods(data, change_point, end)[1]
        shift = _estimate_shift(episode, tolerance)[0]
    return Alarm(
        period=start_times[alarm_index],
        since=start_times[onset],
        until=until,
        # A shift cannot change a probability of 0 or 1.
        advice="shift" if is_shift_sufficient and not (varies or impossible_count) else "refit",
        shift=shift,
        slope=estimate_period_slopes(episode)[0],
        varies=varies,
        latest=latest,
        impossible=impossible_count,
    )


def _count_impossible_outcomes(data: PeriodSample) -> int:
    """Count the outcomes with a predicted probability of 0, unless rounding explains them."""
    is_certain, counts = np.abs(data.z) >= MAX_ABS_LOGIT, data.sample.weights.counts
    if data.exposure is not None:
        is_certain &= ~data.exposure.is_pending
    errors = np.abs(data.y - data.p.round()) * is_certain
    if data.weight @ errors <= 2 * data.max_rounding_error * (data.weight @ is_certain):
        return 0
    return int(np.ceil(errors.sum() if counts is None else counts @ errors))


def _merge_periods(data: PeriodSample, first: int, last: int) -> tuple[np.ndarray, PeriodSample]:
    """Return the row indices of periods `first` to `last`, and those rows as a single period."""
    row_indices = np.flatnonzero((data.period >= first) & (data.period <= last))
    return row_indices, data.select_rows(row_indices)


def _estimate_design_effects(data: PeriodSample, terms: np.ndarray, p: np.ndarray) -> np.ndarray:
    """Estimate the design effect of the score Σ w x (y − `p`), for each period and x in `terms`.

    It is at least 1, and infinite for a period that is one group, whose shock could be any size.
    """
    effects = np.ones((data.period_count, len(terms)))
    if data.is_iid:
        return effects
    for index, term in enumerate(terms):
        variance = EstimatingEquation.from_rates(data, term[None], p).estimate_variance()
        effects[:, index] = variance.inflate()[:, 0] * data.sum_weighted(term**2 * p * (1 - p))
    if not data.is_independent:
        effects[is_one_cluster(compute_effective_cluster_count(data))] = np.inf
    return effects.clip(1)


def _is_heterogeneous(
    episode: PeriodSample, strata: np.ndarray, shift: float, tolerance: float
) -> bool:
    """Test whether any of the `strata` is miscalibrated beyond `tolerance` after a common `shift`.

    This is a two-sided score test at the 5% level, with a Bonferroni correction.
    """
    unique_strata, codes = np.unique(strata, return_inverse=True)
    data = replace(episode, strata=Partition(codes, len(unique_strata)))
    p = data.apply_exposure(risk := sigmoid(data.z + shift))
    information = data.sum_weighted(p * (1 - p))
    variance = information * _estimate_design_effects(data, np.ones((1, len(p))), p)[:, 0]
    variance += data.compute_timing_covariance(risk[None])[:, 0, 0]
    excess = np.abs(data.sum_weighted(data.y - p)) - tolerance * information
    return bool((excess > ndtri(1 - 0.025 / len(unique_strata)) * np.sqrt(variance + 1)).any())


def _estimate_shift(episode: PeriodSample, tolerance: float) -> tuple[Estimate | None, bool]:
    """Fit a logistic intercept to a single-period sample, and test whether it is sufficient.

    It is insufficient if a score test for a slope and a nonlinear term is significant, and either
    the remaining error exceeds `tolerance` or the shift itself does not.
    """
    has_logit = np.abs(episode.z) < MAX_ABS_LOGIT
    if not (episode.y[has_logit].any() and (episode.y[has_logit] < 1).any()):
        return None, True
    if episode.has_partial_exposure.any():
        (shift,) = fit_exposed_regressions(episode, 1)
    else:
        (shift,) = CalibrationRegression(StratifiedSample(episode.sample)).estimate_intercepts()
    if shift is None:
        return None, True

    # Centering makes both terms orthogonal to the shift.
    p = episode.apply_exposure(risk := sigmoid(episode.z + shift.value))
    variance = episode.weight * p * (1 - p) * has_logit
    z = episode.z - variance @ episode.z / variance.sum()
    if variance @ z**2 < 1e-12 * variance.sum():  # constant scores
        return shift, True
    terms = np.array([z, np.abs(z) - variance @ np.abs(z) / variance.sum()]) * has_logit
    information, score = (terms * variance) @ terms.T, terms @ (episode.weight * (episode.y - p))
    information += episode.compute_timing_covariance(terms * risk)[0]
    statistic = score @ np.linalg.pinv(information, 1e-9, hermitian=True) @ score
    design_effect = _estimate_design_effects(episode, terms, p).mean()  # Rao and Scott (1984)
    is_significant = statistic > _SHAPE_TEST_CRITICAL_VALUE * design_effect
    is_material = statistic / variance.sum() > tolerance**2 or not abs(shift.value) > tolerance
    return shift, not (is_significant and is_material)
