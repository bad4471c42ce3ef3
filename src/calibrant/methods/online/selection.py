"""Selection of the rows that an online fit learns, and the counts of those that it skips."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from calibrant.exceptions import (
    AmbiguousInputError,
    InputWarning,
    InvalidInputError,
    InvalidParameterError,
    StalePeriodError,
    emit_warning,
)
from calibrant.methods.online.gaps import find_unconfirmed_gap
from calibrant.methods.online.ledger import Ledger
from calibrant.methods.online.state import OnlineState
from calibrant.timeseries.periods import PeriodEncoding, factorize_periods
from calibrant.timeseries.timed_sample import TimedSample
from calibrant.validation.errors import format_flag, format_list
from calibrant.validation.segments import split_rows_by_code


@dataclass(frozen=True)
class UpdateOptions:
    """What the caller states about the rows of one fit or update."""

    new_only: bool = False
    """The rows are a log that may include learnt rows."""
    append: bool = False
    """None of the rows has been learnt."""
    allow_gaps: bool = False
    """The times are correct, however long the gaps between them."""

    def __post_init__(self) -> None:
        if self.new_only and self.append:
            raise InvalidParameterError(
                f"{format_flag('new_only')} and {format_flag('append')} cannot be combined; remove "
                "one of them"
            )


class UpdateCounts(NamedTuple):
    """The number of observations of one fit or update, by what was done with them."""

    learnt: int = 0
    late: int = 0
    """Those of `learnt` that are in periods before the last one of the previous state."""
    repeated: int = 0
    """Skipped, because they had been learnt."""
    pending: int = 0
    """Skipped, because labels of their period are missing."""
    unmatched: int = 0
    """Skipped, because they cannot be matched with the learnt rows of their times."""
    provisional: int | None = None
    """Immature, and so learnt only until they are passed again. None for plain labels."""
    omitted: int | None = None
    """Provisional at an earlier call, and absent from this one. None for plain labels."""

    def to_dict(self) -> dict[str, int]:
        """Return the counts that apply to the kind of outcome, by name."""
        return {name: count for name, count in self._asdict().items() if count is not None}


class RowSelection(NamedTuple):
    """The result of `select_rows`. Each array has one value per row."""

    new_fractions: np.ndarray
    """As in `LedgerMatch`, and 0 for a pending row."""
    is_recounted: np.ndarray
    """As in `LedgerMatch`."""
    is_pending: np.ndarray
    is_later: np.ndarray
    """A mask of the rows after the last learnt period."""
    needs_refit: bool
    """Whether the rows change learnt periods and include all learnt rows, so a refit is exact."""
    counts: UpdateCounts


def select_rows(state: OnlineState, history: TimedSample, options: UpdateOptions) -> RowSelection:
    """Find the rows of `history` that `state` should learn, and report those that are skipped."""
    spacing = state.period_spacing
    row_counts, period_ids = history.sample.weights.to_count_array(), history.period_ids
    is_later, is_late = np.ones(len(period_ids), bool), np.zeros(len(period_ids), bool)
    if check_times_comparable(state, history, options):
        is_later, is_late = period_ids > spacing.last_period_id, period_ids < spacing.last_period_id
    is_pending = _find_pending_rows(history, state.ledger)
    if is_pending.all() and not (options.new_only and state.period_count):
        raise _build_pending_error(history)
    if not options.allow_gaps and history.times is not None:
        check_gaps(state, history, is_pending)

    fractions, is_unmatched = (~is_pending).astype(float), np.zeros(len(period_ids), bool)
    is_recounted = np.zeros(len(period_ids), bool)
    indices, needs_refit = np.flatnonzero(~is_pending & ~is_later), False
    if (
        len(indices)
        and not options.append
        and (match := state.ledger.match(history.take(indices), options.new_only)) is not None
    ):
        if not options.new_only:
            raise build_repeat_error(history, indices[match.new_fractions < 1])
        fractions[indices], is_unmatched[indices] = match.new_fractions, match.is_unmatched
        is_recounted[indices] = match.is_recounted
        needs_refit = bool(
            match.is_complete
            and (match.new_fractions.any() or match.is_unmatched.any())
            and np.isclose(state.ledger.row_count, state.row_count, rtol=1e-9)
            and len(np.unique(period_ids[indices])) >= state.period_count
        )
        is_unmatched &= not needs_refit
    learnt, late, pending, unmatched = (
        round(row_counts @ x)
        for x in (fractions, fractions * is_late, is_pending, is_unmatched * (1 - fractions))
    )
    repeated = round(row_counts.sum()) - learnt - pending - unmatched
    _warn_pending_rows(history, is_pending)
    warn_unmatched_rows(history, is_unmatched, unmatched)
    counts = UpdateCounts(learnt, late, repeated, pending, unmatched)
    return RowSelection(fractions, is_recounted, is_pending, is_later, needs_refit, counts)


def check_times_comparable(
    state: OnlineState, history: TimedSample, options: UpdateOptions
) -> bool:
    """Return whether `state` and `history` both have times, or raise if `options` needs them to."""
    encoding, is_datetime = history.period_encoding, state.period_spacing.is_datetime
    if None not in (encoding.is_datetime, is_datetime):
        PeriodEncoding(encoding.period, is_datetime).check_compatible(encoding)
        return True
    if options.new_only and state.period_count:
        raise InvalidParameterError(
            f"{format_flag('new_only')} compares times, but "
            f"{'these rows have' if history.times is None else 'the fitted rows had'} none; remove "
            "it, and pass only the new rows"
        )
    return False


def find_complete_periods(history: TimedSample) -> list[np.ndarray]:
    """Return the row indices of each period that has all its labels, and report the others."""
    is_pending = _find_pending_rows(history, Ledger.initialize())
    if is_pending.all():
        raise _build_pending_error(history)
    _warn_pending_rows(history, is_pending)
    return split_rows_by_period(history, np.flatnonzero(~is_pending))


def split_rows_by_period(history: TimedSample, indices: np.ndarray) -> list[np.ndarray]:
    """Split the row `indices` of `history` by period, in chronological order."""
    period_ids, codes = factorize_periods(history.period_ids[indices])
    return [indices[rows] for rows in split_rows_by_code(codes, len(period_ids))]


def _find_pending_rows(history: TimedSample, ledger: Ledger) -> np.ndarray:
    """Return a mask of the rows of periods with missing labels.

    A bucket that was learnt before its period received unlabeled rows is not pending.
    """
    is_unlabeled, period_ids = history.is_unlabeled, history.period_ids
    if not is_unlabeled.any():
        return is_unlabeled
    is_pending = np.isin(period_ids, period_ids[is_unlabeled])
    if history.times is None:
        return is_pending
    buckets = history.period_encoding.to_bucket_ids(history.times)
    return is_pending & (
        np.isin(buckets, buckets[is_unlabeled]) | ~ledger.contains_buckets(buckets)
    )


def describe_rows(history: TimedSample, rows: np.ndarray, row_count: float = 0) -> str:
    """Describe the number and the periods of `rows`, a mask or indices.

    `row_count` overrides their number, if they are counted in part.
    """
    row_count = row_count or history.sample.weights.to_count_array()[rows].sum()
    text = f"{row_count:,.0f} row{'' if row_count == 1 else 's'}"
    if history.times is None:
        return text
    period_ids = np.unique(history.period_ids[rows])
    names = format_list(period_ids, history.period_encoding.format_period_id, style="count")
    return f"{text} of the period{'' if len(period_ids) == 1 else 's'} {names}"


def _build_pending_error(history: TimedSample) -> InvalidInputError:
    return InvalidInputError(
        f"no period has all its labels: they are missing in "
        f"{describe_rows(history, history.is_unlabeled)}, and labels that arrive early are "
        "usually a biased sample; wait for the missing labels or, if they will never arrive, drop "
        "their rows"
    )


def _warn_pending_rows(history: TimedSample, is_pending: np.ndarray) -> None:
    if is_pending.any():
        emit_warning(
            f"skipped {describe_rows(history, is_pending)} because of missing labels; pass those "
            "rows again when all of their labels are available or, if some never will be, without "
            "the unlabeled rows",
            InputWarning,
        )


def warn_unmatched_rows(history: TimedSample, is_unmatched: np.ndarray, row_count: int) -> None:
    """Warn if `row_count` of the rows in the mask `is_unmatched` are skipped."""
    if row_count:
        emit_warning(
            f"skipped {describe_rows(history, is_unmatched, row_count)}, which cannot be matched "
            "with the rows learnt for their times; pass the whole log, or pass only new rows with "
            f"{format_flag('append')} instead of {format_flag('new_only')}",
            InputWarning,
        )


def build_repeat_error(history: TimedSample, indices: np.ndarray) -> StalePeriodError:
    """Build the error for the rows at `indices`, which match learnt ones."""
    return StalePeriodError(
        f"{describe_rows(history, indices)} may have been learnt already; pass "
        f"{format_flag('new_only')} to skip the learnt rows, or {format_flag('append')} if every "
        "row is new"
    )


def check_gaps(state: OnlineState, history: TimedSample, is_pending: np.ndarray) -> None:
    """Raise AmbiguousInputError if the last times of `history` may be mistyped."""
    is_later = np.ones(len(is_pending), bool)
    if state.period_spacing.is_datetime is not None:
        is_later = history.period_ids > state.period_spacing.last_period_id
    if not (is_later & ~is_pending).any():
        return
    encoding = history.period_encoding
    new_ids, codes = factorize_periods(history.period_ids[is_later])
    new_counts = np.bincount(codes, history.sample.weights.to_count_array()[is_later])
    ledger = state.ledger
    learnt_ids, codes = np.unique(
        encoding.convert_bucket_ids(ledger.last_buckets), return_inverse=True
    )
    # An entry that merges periods stands for one period of the mean size.
    learnt_counts = np.bincount(codes, ledger.entry_row_counts).clip(None, state.mean_row_count)
    period_ids = np.append(learnt_ids, new_ids).astype(float)
    is_interval_known = encoding.period is not None or state.period_spacing.interval_count > 0
    index = find_unconfirmed_gap(
        period_ids,
        np.append(learnt_counts, new_counts),
        len(learnt_ids) - 1,
        state.period_spacing.mean_interval if is_interval_known else None,
        encoding.days_per_id,
    )
    if index is None or is_pending[is_after := history.period_ids > period_ids[index]].all():
        return
    raise AmbiguousInputError(
        f"there are only {describe_rows(history, is_after)} after a long gap that follows "
        f"{encoding.format_period_id(period_ids[index])}; correct any mistyped time or, if the gap "
        f"is real, pass {format_flag('allow_gaps')}"
    )
