"""The public `monitor` function."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from calibrant.exceptions import InvalidInputError, InvalidParameterError
from calibrant.formatting.docstrings import fill_docstring
from calibrant.frames.summary.timed_sample import (
    contains_summaries,
    convert_summaries_to_timed_sample,
)
from calibrant.metrics.binary_views import to_top_label_sample
from calibrant.monitoring import statistics
from calibrant.monitoring.alarm import ALARM_THRESHOLD, Alarm, detect_alarm
from calibrant.monitoring.cohorts import Cohort, find_rows_at_risk, summarize_cohorts
from calibrant.monitoring.e_process import compute_e_process
from calibrant.monitoring.exposure import Exposure
from calibrant.monitoring.missing_labels import (
    estimate_with_missing_labels,
    find_evaluated_periods,
    find_skipped_periods,
)
from calibrant.monitoring.result import Monitor, Period
from calibrant.monitoring.statistics import PeriodSample, compute_onset_prior, select_rows
from calibrant.stats.duplicates import group_duplicate_rows
from calibrant.stats.tolerance import DEFAULT_TOLERANCE, compute_max_logit_error
from calibrant.timeseries.event_timing import compute_cohort_ages
from calibrant.timeseries.periods import TimeValue, factorize_periods
from calibrant.timeseries.timed_sample import TimedSample, validate_timed_sample
from calibrant.validation.constants import MAX_PERIODS
from calibrant.validation.containers import ArrayLike
from calibrant.validation.errors import check_tolerance
from calibrant.validation.options import Label, PeriodName, ScaleOption
from calibrant.validation.segments import split_rows_by_segment
from calibrant.validation.validators import (
    AggregatedInput,
    InputOptions,
    require_probabilistic_scale,
)

_MAX_UNAGGREGATED_ROWS = 200_000
_MAX_SEGMENT_PERIOD_PAIRS = 10 * MAX_PERIODS


class _PeriodTable(NamedTuple):
    """The properties of each period that all segments share."""

    start_times: list[TimeValue]
    onset_prior: np.ndarray
    is_complete: np.ndarray
    is_evaluated: np.ndarray
    is_skipped: np.ndarray

    def take(self, indices: np.ndarray) -> _PeriodTable:
        """Select the periods at `indices`."""
        start_times, *arrays = self
        return _PeriodTable(
            [start_times[i] for i in indices], *(array[indices] for array in arrays)
        )


@fill_docstring
def monitor(
    y: ArrayLike | AggregatedInput | Sequence[AggregatedInput] | Mapping[Label, AggregatedInput],
    p: ArrayLike | None = None,
    time: ArrayLike | str | None = None,
    period: PeriodName | None = None,
    *,
    sample_weight: ArrayLike | None = None,
    counts: ArrayLike | None = None,
    by: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    tolerance: float = DEFAULT_TOLERANCE,
    scale: ScaleOption = "probability",
    pos_label: Label = None,
    classes: ArrayLike | None = None,
) -> Monitor:
    """Monitor calibration over time, with an anytime-valid alarm.

    The test is a mixture e-process. If the odds of every prediction are within `tolerance` of the
    truth, the probability that the alarm is ever raised is at most 5%, however often it is checked.
    Pass the full history on each call. See docs/monitoring.md for the method.

    Parameters
    ----------
    y : array-like of shape (n,) or (n, k), TimeToEvent, or summaries
        The outcomes. None or NaN marks a missing label; an alarm must hold for every value of such
        labels. Summaries replace `p` and the weights too: pass a dict keyed by time, a list, or one
        summary whose ``by=`` includes the time column. With a `TimeToEvent`, each period is a
        cohort, whose events so far are compared with those expected at its age.
    p : array-like of shape (n,) or (n, k)
        The probability of the positive class, or one column per class.
    time : array-like of shape (n,), or str
        Each row's time, as a date, a string or a number. For a list of summaries, the time of each
        summary. For one summary, the name of its time column. For a `TimeToEvent`, the time at
        which each subject's follow-up started.
    {period}
    {sample_weight}
    {counts}
    by : array-like of shape (n,) or (n, c), optional
        Each row's segment. Segments are also tested separately, within the same overall 5% level.
    {dependent groups}
    tolerance : float, default 0.1
        The largest relative error in the odds that is considered calibrated.
    {scale of p}
    {pos_label, classes}

    Returns
    -------
    Monitor

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> p, week = rng.random(20_000), np.arange(20_000) // 1000
    >>> y = rng.random(20_000) < np.where(week < 15, p, p**2)
    >>> alarm = monitor(y, p, time=week).alarm
    >>> alarm.period, alarm.since
    (15, 15)
    """
    check_tolerance(tolerance)
    options = InputOptions(scale, pos_label, classes, purpose="evaluate_probabilities")
    if contains_summaries(y):
        row_arguments = p, sample_weight, counts, by, groups
        history = convert_summaries_to_timed_sample(y, time, period, options, row_arguments)
    else:
        history = validate_timed_sample(p, y, sample_weight, counts, options, time, period)
        history = replace(history, sample=history.sample.with_segments(by).with_groups(groups))
    if history.period_encoding.is_datetime is None:
        raise InvalidParameterError(
            "time is missing, but monitor needs it; pass each row's date or period as time= or, "
            "for a summary, pass the time column as by= to summarize"
        )
    require_probabilistic_scale(history.sample)
    return compute_monitor(
        to_top_label_probabilities(history), tolerance, len(history.sample.classes)
    )


def to_top_label_probabilities(history: TimedSample) -> TimedSample:
    """Convert the scores to probabilities, and reduce a multiclass sample to its top label."""
    sample = to_top_label_sample(history.sample.to_probabilities())
    if sample.follow_up is not None:  # the ages of cohorts need the times
        return replace(history, sample=sample)
    # Without times, `aggregate` merges all the days of a period.
    return replace(history, sample=sample, times=None, last_times=None)


@np.errstate(under="ignore")
def compute_monitor(history: TimedSample, tolerance: float, n_classes: int) -> Monitor:
    """Compute the result of `monitor` from the output of `to_top_label_probabilities`."""
    history = replace(history, sample=group_duplicate_rows(history.sample))
    dropped_rows, repeats = (
        history.sample.metadata.dropped_rows,
        history.sample.metadata.has_inferred_groups,
    )
    if len(history.sample) > _MAX_UNAGGREGATED_ROWS and history.sample.groups is None:
        history = history.aggregate()
    period_ids, period = factorize_periods(history.period_ids)
    is_complete = np.bincount(period, history.is_unlabeled) == 0
    is_evaluated, is_skipped = is_complete, ~is_complete
    if (follow_up := history.sample.follow_up) is not None:
        times = history.period_ids if history.times is None else history.times
        ages = compute_cohort_ages(times, follow_up)
        is_at_risk, is_skipped = (
            find_rows_at_risk(follow_up, ages, times),
            np.zeros_like(is_skipped),
        )
    elif not is_complete.all():
        # The masks are shared by all segments: a small one may happen to have only early labels.
        data = PeriodSample.from_periods(history.sample, period)
        is_evaluated = find_evaluated_periods(data, history.is_unlabeled)
        is_skipped = find_skipped_periods(data, history.is_unlabeled)
    start_times = history.period_encoding.to_start_times(period_ids)
    table = _PeriodTable(
        start_times, compute_onset_prior(len(period_ids)), is_complete, is_evaluated, is_skipped
    )

    def build_monitor(
        alpha_proportion: np.ndarray, row_indices: np.ndarray | None = None
    ) -> Monitor:
        subset = history if row_indices is None else history.take(row_indices)
        rows = slice(None) if row_indices is None else row_indices
        indices, subset_period = factorize_periods(period[rows])
        # Exposures account for censoring here, so the shared estimators must not.
        data = PeriodSample.from_periods(replace(subset.sample, follow_up=None), subset_period)
        subset_table, is_unlabeled = table.take(indices), subset.is_unlabeled
        if (follow_up := subset.sample.follow_up) is not None:
            exposure = Exposure.from_follow_up(follow_up, ages[rows], data.z, data.sample.weights)
            data, is_unlabeled = replace(data, exposure=exposure), np.zeros_like(is_unlabeled)
        e_values, alarm = _test_periods(
            data,
            is_unlabeled,
            subset_table,
            alpha_proportion[indices],
            compute_max_logit_error(tolerance),
        )
        periods, vintages = _build_periods(subset, data, subset_table, e_values), None
        if follow_up is None:
            periods = _add_label_statistics(periods, data, is_unlabeled, subset_table)
        else:
            cohorts, vintages = summarize_cohorts(data, follow_up, ages[rows], is_at_risk[rows])
            periods = _add_cohort_statistics(periods, data, cohorts)
        encoding = history.period_encoding
        return Monitor(tuple(periods), alarm, tolerance, n_classes, encoding, vintages=vintages)

    ones = np.ones(len(period_ids))
    if (column := history.sample.segments) is None:
        return replace(build_monitor(ones), dropped_rows=dropped_rows, repeats=repeats)
    segments = split_rows_by_segment(column)
    pair_count = len(np.unique(column.codes * len(period_ids) + period))
    if pair_count > _MAX_SEGMENT_PERIOD_PAIRS:
        raise InvalidInputError(
            f"by and time define {pair_count:,} (segment, period) pairs, but the limit is "
            f"{_MAX_SEGMENT_PERIOD_PAIRS:,}; use fewer segments or longer periods"
        )
    # Half of α goes to the overall test, and half is divided among the segments observed so far.
    first_periods = [period[row_indices].min() for row_indices in segments.values()]
    proportion = 0.5 / np.bincount(first_periods, minlength=len(period_ids)).cumsum()
    segment_results = [
        replace(build_monitor(proportion, row_indices), name=name)
        for name, row_indices in segments.items()
    ]
    overall = replace(build_monitor(ones / 2), dropped_rows=dropped_rows, repeats=repeats)
    return _attach_segments(overall, segment_results)


def _test_periods(
    data: PeriodSample,
    is_unlabeled: np.ndarray,
    table: _PeriodTable,
    alpha_proportion: np.ndarray,
    tolerance: float,
) -> tuple[np.ndarray, Alarm | None]:
    """Return each period's e-value, NaN if skipped, and the alarm. `tolerance` is in logits."""
    e_values = np.full(data.period_count, np.nan)
    if not (is_tested := ~table.is_skipped[data.period]).any():
        return e_values, None
    data, indices = select_rows(data, is_tested)
    is_unlabeled, table = is_unlabeled[is_tested], table.take(indices)
    priors = table.onset_prior, alpha_proportion[indices]
    e_process = compute_e_process(data, is_unlabeled, *priors, tolerance)
    e_values[indices] = np.exp(e_process.log_e_values.clip(None, np.log(1e300)))
    alarm = detect_alarm(data, is_unlabeled, e_process, *priors, table.start_times, tolerance)
    return e_values, alarm


def _build_periods(
    history: TimedSample, data: PeriodSample, table: _PeriodTable, e_values: np.ndarray
) -> list[Period]:
    """Describe each period of `data`, which holds the rows of `history`, without its outcomes."""
    counts = data.sample.weights.to_count_array()
    row_counts, unlabeled_counts = (data.strata.sum(counts * x) for x in (1, history.is_unlabeled))
    mean_probabilities = data.sum_weighted(data.sample.scores) / data.total_weight
    return [
        Period(
            start=start,
            name=history.period_encoding.format_period(start),
            rows=int(row_counts[i]),
            waiting=int(unlabeled_counts[i]),
            complete=bool(table.is_complete[i]),
            predicted=float(mean_probabilities[i]),
            evidence=float(e_value),
        )
        for i, (start, e_value) in enumerate(zip(table.start_times, e_values, strict=True))
    ]


def _add_label_statistics(
    periods: list[Period], data: PeriodSample, is_unlabeled: np.ndarray, table: _PeriodTable
) -> list[Period]:
    """Add the statistics of the periods that have enough labels, and set the others aside."""
    is_evaluated = table.is_evaluated & find_evaluated_periods(data, is_unlabeled)
    periods = [
        x if has_labels or (x.evidence or 0) >= ALARM_THRESHOLD else replace(x, evidence=None)
        for x, has_labels in zip(periods, is_evaluated, strict=True)
    ]
    if not (mask := is_evaluated[data.period]).any():
        return periods
    if not table.is_complete.all():
        psi = statistics.compute_population_stability(data, mask)
        for i in np.flatnonzero(~table.is_complete):
            periods[i] = replace(periods[i], score_shift=float(psi[i]))
    event_counts = data.strata.sum(data.y * ~is_unlabeled, data.sample.weights.counts)
    labeled_data, indices = select_rows(data, mask & ~is_unlabeled)
    for i, event_rate, ratio, slope in zip(
        indices,
        labeled_data.event_rate,
        estimate_with_missing_labels(
            statistics.estimate_period_observed_expected,
            select_rows(data, mask)[0],
            is_unlabeled[mask],
        ),
        statistics.estimate_period_slopes(labeled_data),
        strict=True,
    ):
        periods[i] = replace(
            periods[i],
            events=float(event_counts[i]),
            observed=float(event_rate),
            observed_expected=ratio,
            slope=slope,
        )
    return periods


def _add_cohort_statistics(
    periods: list[Period], data: PeriodSample, cohorts: list[Cohort]
) -> list[Period]:
    """Add the statistics of time-to-event outcomes, which compare events so far with expected."""
    event_counts = data.strata.sum(data.y, data.sample.weights.counts)
    ratios = statistics.estimate_period_observed_expected(data)
    slopes, results = statistics.estimate_period_slopes(data), []
    psi = np.full(len(periods), None)
    if data.has_partial_exposure.any() and data.exposure and data.exposure.is_mature.any():
        psi = statistics.compute_population_stability(data, data.exposure.is_mature)
    for i, (period, cohort) in enumerate(zip(periods, cohorts, strict=True)):
        ratio = None if cohort.expected is None else ratios[i]
        projected_rate = None if ratio is None else min(ratio.value * period.predicted, 1.0)
        results.append(
            replace(
                period,
                events=float(event_counts[i]),
                observed=projected_rate
                if data.has_partial_exposure[i]
                else data.event_rate.item(i),
                observed_expected=ratio,
                slope=slopes[i],
                score_shift=None if period.complete else psi.item(i),
                cohort=cohort,
            )
        )
    return results


def _attach_segments(overall: Monitor, segments: list[Monitor]) -> Monitor:
    """Merge the results of `segments` into `overall`.

    The merged alarm has the earliest period of any alarm. Its estimates come from the overall
    alarm if there is one, and otherwise from the earliest segment.
    """
    alarms = [(segment.alarm, segment) for segment in segments if segment.alarm is not None]
    if not alarms:
        return replace(overall, segments=tuple(segments))
    alarms.sort(key=lambda pair: pair[0].period)
    first_alarm, names = alarms[0][0], tuple(segment.name for _, segment in alarms)
    alarm = replace(overall.alarm or first_alarm, overall=overall.alarm is not None, segments=names)
    if first_alarm.period < alarm.period:
        alarm = replace(alarm, period=first_alarm.period, since=min(first_alarm.since, alarm.since))
    sorted_segments = (
        *(segment for _, segment in alarms),
        *(segment for segment in segments if segment.alarm is None),
    )
    return replace(overall, alarm=alarm, segments=sorted_segments)
