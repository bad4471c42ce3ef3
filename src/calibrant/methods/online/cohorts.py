"""Online updates with time-to-event outcomes.

The saved forecaster learns only mature cohorts, whose outcomes are final. The served map continues
from it through the immature ones, which each call learns again from their follow-up so far.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from calibrant.exceptions import (
    InputWarning,
    InvalidInputError,
    InvalidParameterError,
    StalePeriodError,
    emit_warning,
)
from calibrant.methods.online.follow_up import FollowUpState, ProvisionalCells
from calibrant.methods.online.selection import (
    UpdateCounts,
    UpdateOptions,
    build_repeat_error,
    check_gaps,
    check_times_comparable,
    describe_rows,
    split_rows_by_period,
    warn_unmatched_rows,
)
from calibrant.methods.online.state import CLASS_PRIOR_WINDOW_ROWS, OnlineState
from calibrant.runtime.model import predict_sample
from calibrant.timeseries.event_timing import compute_cohort_ages
from calibrant.timeseries.periods import PeriodEncoding
from calibrant.timeseries.timed_sample import TimedSample
from calibrant.validation.errors import format_flag, format_option
from calibrant.validation.follow_up import CENSORED, COMPETING_EVENT, format_duration

_MIN_TIMING_EVENTS = 10  # with fewer, the error of the timing outweighs what immature rows add
_MIN_MATCHED_FRACTION = 0.9  # a bucket with fewer of its rows is a selection, not an edited log
_MAX_OMITTED_BUCKETS = 400  # earlier ones become final, so that the state is bounded
_MIN_WEIGHT_FACTOR = 1e-9  # a period needs a positive weight
_WEIGHT_TOLERANCE, _MAX_ITERATIONS = 0.01, 10


class CohortSplit(NamedTuple):
    """The result of `split_cohorts`."""

    ages: np.ndarray
    """The age of each row's cohort, as a fraction of the horizon."""
    final_rows: np.ndarray
    """The indices of the rows for the saved forecaster."""
    immature_rows: np.ndarray
    counts: UpdateCounts
    """Those of the rows that are in neither."""


def check_outcome_type(state: OnlineState, history: TimedSample) -> None:
    """Raise an error unless `history` has the kind of outcome and the horizon of `state`."""
    follow_up = history.sample.follow_up
    if state.follow_up is not None and follow_up is not None:
        state.follow_up.check_horizon(follow_up)
    elif state.follow_up is not None:
        raise InvalidInputError(
            "the calibrator was fitted to time-to-event outcomes, but these are plain labels, in "
            "which a pending event would count as none; pass a TimeToEvent with the same horizon"
        )
    elif follow_up is not None:
        raise InvalidInputError(
            "these are time-to-event outcomes, but the calibrator was fitted to plain labels, so "
            "it has no horizon and no timing of events; fit again to these outcomes"
        )


def _find_mature_rows(
    history: TimedSample, *, has_mature_rows: bool, has_immature_rows: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return the age of each row's cohort as a fraction of the horizon, and a mask of mature rows.

    The keywords describe earlier input. Raise InvalidInputError if there are no mature rows at all.
    """
    follow_up, times = history.sample.follow_up, history.times
    assert follow_up is not None
    times = np.zeros(len(history.period_ids)) if times is None else times
    is_censored = follow_up.status == CENSORED
    if has_immature_rows:  # recent events alone must not pass as mature
        follow_up = replace(follow_up, status=np.full_like(follow_up.status, CENSORED))
    ages = compute_cohort_ages(times, follow_up) / follow_up.horizon
    if ages.max() < 1:
        if has_mature_rows:
            return ages, np.zeros(len(ages), bool)
        longest = format_duration(follow_up.duration.max(), follow_up.unit)
        raise InvalidInputError(
            f"no cohort has reached the horizon of {follow_up.format_horizon()}: the longest "
            f"follow-up is {longest}, so the proportion of "
            f"events still to come is unknown; add older rows, or pass a shorter "
            + format_option("horizon")
        )
    buckets = history.period_encoding.to_bucket_ids(times)
    is_last = buckets == (last_bucket := buckets[ages == 1].max())
    is_mature = buckets <= last_bucket
    # The rows of a bucket may differ in age, so the last one to reach the horizon can gain events.
    if (is_censored & is_last).any() and not is_mature.all():
        is_mature &= ~is_last | (not has_mature_rows and last_bucket == buckets.min())
    return np.where(is_mature, 1.0, ages), is_mature


def split_cohorts(
    state: OnlineState, history: TimedSample, options: UpdateOptions
) -> tuple[OnlineState, CohortSplit]:
    """Split the rows of `history` into final and immature ones.

    The returned state has only the provisional rows that `history` omits, less those that can no
    longer change, which it has learnt.
    """
    saved = state.follow_up
    assert saved is not None
    check_times_comparable(state, history, options)
    has_immature_rows = len(saved.provisional.y) > 0
    if has_immature_rows and history.times is None:
        raise InvalidParameterError(
            "the calibrator has immature rows, which are recognized by their times, but these rows "
            f"have none; pass {format_option('time')}"
        )
    ages, is_mature = _find_mature_rows(
        history, has_mature_rows=state.period_count > 0, has_immature_rows=has_immature_rows
    )
    if history.times is None:  # such rows cannot be recognized later
        rows, counts = np.arange(len(ages)), UpdateCounts(provisional=0, omitted=0)
        return state, CohortSplit(ages, rows, rows[:0], counts)
    if state.period_spacing.is_datetime is None and not is_mature.any():
        state = state.assign_times(history)  # later calls must recognize the immature rows
    if not options.allow_gaps:
        check_gaps(_add_provisional_times(state, history), history, history.is_unlabeled)
    buckets = history.period_encoding.to_bucket_ids(history.times)
    is_retained, is_unmatched, omitted_count = _match_provisional_rows(
        saved, history, ages, options
    )
    is_final = is_mature | state.ledger.contains_buckets(buckets)
    last_mature_bucket = buckets.astype(float).max(where=is_mature, initial=-np.inf)
    unmatched_count = round(history.sample.weights.to_count_array() @ is_unmatched)
    warn_unmatched_rows(history, is_unmatched, unmatched_count)
    if omitted_count:
        emit_warning(
            f"the input omits {omitted_count:,} rows that were immature at an earlier call, so "
            "their later events are not learnt; pass the log from at least one horizon before the "
            f"last update, with {format_flag('new_only')}",
            InputWarning,
        )
    state = replace(
        state, follow_up=replace(saved, provisional=saved.provisional.take(is_retained))
    )
    state = _finalize_cells(state, history, last_mature_bucket)
    return state, CohortSplit(
        ages,
        np.flatnonzero(is_final & ~is_unmatched),
        np.flatnonzero(~is_final & ~is_unmatched),
        UpdateCounts(unmatched=unmatched_count, provisional=0, omitted=omitted_count),
    )


def _add_provisional_times(state: OnlineState, history: TimedSample) -> OnlineState:
    """Return `state` with the ledger and the last period that include its provisional rows."""
    if state.follow_up is None or not state.follow_up.provisional_ledger.row_count:
        return state
    ledger = state.ledger.merge(state.follow_up.provisional_ledger)
    last_period_id = history.period_encoding.convert_bucket_ids(ledger.last_buckets)[-1].item()
    spacing = replace(state.period_spacing, last_period_id=last_period_id)
    return replace(state, ledger=ledger, period_spacing=spacing)


def _match_provisional_rows(
    saved: FollowUpState, history: TimedSample, ages: np.ndarray, options: UpdateOptions
) -> tuple[np.ndarray, np.ndarray, int]:
    """Compare `history` with the provisional rows, which it replaces bucket by bucket.

    Return a mask of the cells that remain, a mask of the rows of `history` that may be among them,
    and the number of provisional rows that `history` omits.
    """
    cells, encoding, times = saved.provisional, history.period_encoding, history.times
    assert times is not None
    match = saved.provisional_ledger.match(_remove_labels(history), options.new_only)
    if options.append or match is None:
        return np.ones(len(cells.y), bool), np.zeros(len(ages), bool), round(cells.row_count.sum())
    if not options.new_only:
        raise build_repeat_error(history, np.flatnonzero(match.new_fractions < 1))
    all_buckets = encoding.to_bucket_ids(np.append(cells.get_times(encoding), times))
    buckets, codes = np.unique(all_buckets, return_inverse=True)
    cell_codes, row_codes = np.split(codes, [len(cells.y)])
    last_times, saved_ages, new_ages = np.full((3, len(buckets)), -np.inf)
    np.maximum.at(last_times, cell_codes, cells.last_time)
    np.maximum.at(saved_ages, cell_codes, cells.age)
    np.maximum.at(new_ages, row_codes, ages)
    is_earlier = times <= last_times[row_codes]
    expected = np.bincount(cell_codes, cells.row_count, len(buckets))
    actual = np.bincount(row_codes, history.sample.weights.to_count_array() * is_earlier)
    actual = np.pad(actual, (0, len(buckets) - len(actual)))
    is_replaced = (expected > 0) & (actual >= _MIN_MATCHED_FRACTION * expected)
    if (new_ages[is_replaced] - saved_ages[is_replaced]).sum() < -1e-6:
        raise StalePeriodError(
            f"{describe_rows(history, is_replaced[row_codes])} have a shorter follow-up than at an "
            "earlier call, so this log is out of date; pass the current one"
        )
    omitted_count = round((expected - actual * is_replaced).clip(0).sum())
    return ~is_replaced[cell_codes], is_earlier & ~is_replaced[row_codes], omitted_count


def _finalize_cells(state: OnlineState, template: TimedSample, last_bucket: float) -> OnlineState:
    """Learn the provisional cells up to `last_bucket`, and any beyond `_MAX_OMITTED_BUCKETS`."""
    saved = state.follow_up
    assert saved is not None
    encoding = template.period_encoding
    buckets = encoding.to_bucket_ids(saved.provisional.get_times(encoding))
    retained_buckets = np.unique(buckets[buckets > last_bucket])[-_MAX_OMITTED_BUCKETS:]
    is_retained = np.isin(buckets, retained_buckets)
    if not is_retained.all():
        rows = saved.provisional.take(~is_retained).to_timed_sample(template)
        for indices in split_rows_by_period(rows, np.arange(len(rows.period_ids))):
            state = state.update(rows.take(indices))
        state = replace(state, ledger=state.ledger.add_rows(rows, np.zeros_like(rows.is_unlabeled)))
    ledger = saved.provisional_ledger.select_buckets(retained_buckets)
    saved = replace(
        saved, provisional=saved.provisional.take(is_retained), provisional_ledger=ledger
    )
    return replace(state, follow_up=saved)


def _remove_labels(history: TimedSample) -> TimedSample:
    return replace(history, sample=replace(history.sample, y=np.zeros_like(history.sample.y)))


def fit_final_period(state: OnlineState, period: TimedSample, ages: np.ndarray) -> OnlineState:
    """Learn the rows of one period and, if they are mature, the timing of their events."""
    assert state.follow_up is not None
    if ages.min() == 1:
        state = replace(state, follow_up=state.follow_up.add_mature_rows(period))
    return _fit_period(state, period, ages)[0]


def _fit_period(
    state: OnlineState, period: TimedSample, ages: np.ndarray
) -> tuple[OnlineState, TimedSample]:
    """Learn the rows of one period by their follow-up, and return them as they were weighted.

    A row of risk p and exposure F has had no event with probability 1 − pF. In the logit of p, that
    likelihood has the gradient of a non-event of weight F (1 − p) / (1 − pF). The weights depend on
    the fitted risks, so they are iterated.
    """
    sample = period.sample
    assert state.follow_up is not None and sample.follow_up is not None
    exposures = np.ones(len(ages))
    if np.isin(sample.follow_up.status, (CENSORED, COMPETING_EVENT)).any():
        exposures = np.where(sample.y, 1, state.follow_up.compute_exposures(sample, ages))
    if exposures.min() > 1 - 1e-9:
        return state.update(period), period
    weights, weight = sample.weights, sample.weights.to_array()

    def compute_factors(fitted_state: OnlineState) -> np.ndarray:
        p = np.zeros(1)
        if fitted_state.period_count:
            p = predict_sample(fitted_state.build_map(), sample).clip(max=1 - 1e-9)
        return np.asarray(exposures * (1 - p) / (1 - p * exposures)).clip(_MIN_WEIGHT_FACTOR)

    factors = compute_factors(state)
    for _ in range(_MAX_ITERATIONS):
        squares = None if weights.squares is None else weights.squares * factors
        scaled_weights = replace(weights, values=weight * factors, squares=squares)
        period = replace(period, sample=replace(sample, weights=scaled_weights))
        new_state = state.update(period)
        previous_factors, factors = factors, compute_factors(new_state)
        if weight @ np.abs(factors - previous_factors) <= _WEIGHT_TOLERANCE * weight @ factors:
            break
    return new_state, period


def fit_immature_rows(
    state: OnlineState, history: TimedSample, split: CohortSplit
) -> tuple[OnlineState, OnlineState, UpdateCounts]:
    """Continue from `state` through its provisional cells and the immature rows of `history`.

    Return the state to save, which has all of them as cells, the state to serve, and the counts.
    """
    saved = state.follow_up
    assert saved is not None
    indices, encoding = split.immature_rows, history.period_encoding
    row_count = round(history.sample.weights.to_count_array()[indices].sum())
    counts = split.counts._replace(provisional=row_count)
    if row_count and saved.event_count < _MIN_TIMING_EVENTS:
        emit_warning(
            f"skipped {describe_rows(history, indices)} as immature, because the mature rows have "
            f"fewer than {_MIN_TIMING_EVENTS} events from which to estimate the timing; add older "
            "rows, or pass these again later",
            InputWarning,
        )
        indices, counts = indices[:0], split.counts._replace(pending=row_count)
    periods = [(history, rows) for rows in split_rows_by_period(history, indices) if len(rows)]
    if cell_count := len(saved.provisional.y):
        omitted = saved.provisional.to_timed_sample(history)
        periods += [(omitted, x) for x in split_rows_by_period(omitted, np.arange(cell_count))]
    served_state, new_cells = state, []
    for source, rows in sorted(periods, key=lambda item: item[0].period_ids[item[1][0]]):
        if source is history:
            served_state, period = _fit_period(served_state, history.take(rows), split.ages[rows])
            new_cells.append(_convert_to_cells(period, split.ages[rows]))
        else:
            served_state = served_state.update(source.take(rows))
    if not new_cells:
        return replace(state, class_prior=served_state.class_prior), served_state, counts
    immature = history.take(indices)
    saved = replace(
        saved,
        provisional=_merge_cells(saved.provisional, new_cells, encoding),
        provisional_ledger=saved.provisional_ledger.add_rows(
            _remove_labels(immature), np.zeros(len(indices), bool)
        ),
    )
    class_prior = _predict_class_prior(served_state, immature)
    return replace(state, follow_up=saved, class_prior=class_prior), served_state, counts


def has_equal_cells(state: OnlineState, other: OnlineState) -> bool:
    """Return whether two states have the same provisional cells, in any order, up to rounding."""
    assert state.follow_up is not None and other.follow_up is not None
    first, second = (np.sort(np.array(x.provisional)) for x in (state.follow_up, other.follow_up))
    return first.shape == second.shape and np.allclose(first, second, rtol=1e-9, atol=0)


def _convert_to_cells(period: TimedSample, ages: np.ndarray) -> ProvisionalCells:
    """Convert each row of `period` to a cell."""
    sample, unit = period.sample, period.weight_unit
    assert period.times is not None
    weights = sample.weights
    return ProvisionalCells(
        period.times,
        ages,
        sample.scores,
        sample.y,
        weights.to_array() * unit,
        weights.to_squared_array() * unit**2,
        weights.to_count_array(),
    )


def _merge_cells(
    cells: ProvisionalCells, new_cells: list[ProvisionalCells], encoding: PeriodEncoding
) -> ProvisionalCells:
    """Add `new_cells` to `cells`, and aggregate the buckets that they are in."""
    old_count = len(cells.y)
    cells = ProvisionalCells(*map(np.concatenate, zip(cells, *new_cells, strict=True)))
    buckets = encoding.to_bucket_ids(cells.get_times(encoding))
    is_changed = np.isin(buckets, buckets[old_count:])
    merged_cells = cells.take(is_changed).aggregate(encoding)
    return ProvisionalCells(*map(np.append, cells.take(~is_changed), merged_cells, strict=True))


def _predict_class_prior(state: OnlineState, history: TimedSample) -> np.ndarray:
    """Forecast the class proportions of the last periods, without the discounts of their rows."""
    first_period_id = np.sort(history.period_ids)[-CLASS_PRIOR_WINDOW_ROWS:][0]
    sample = history.sample.take(np.flatnonzero(history.period_ids >= first_period_id))
    rate = np.average(predict_sample(state.build_map(), sample), weights=sample.weights.values)
    return np.array([1 - rate, rate])
