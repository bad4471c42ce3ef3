"""Converting columns of durations or dates, and of event codes, to a `TimeToEvent`.

All rows are converted together, since the meaning of a code and the order of day and month may
depend on any of them.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import date
from typing import NamedTuple

import numpy as np
import polars as pl

from calibrant.exceptions import AmbiguousInputError, DataFileError, InvalidParameterError, RowError
from calibrant.io.cells import read_numeric_column
from calibrant.io.table import Batch, build_batch_error, quote_value
from calibrant.timeseries.dates import infer_date_orders
from calibrant.timeseries.durations import (
    MICROSECONDS_PER_DAY,
    Horizon,
    LocalTimes,
    compute_durations,
    find_unit,
)
from calibrant.validation.constants import STRIP_CHARACTERS
from calibrant.validation.date_parsing import DATE_ORDERS
from calibrant.validation.dropped_rows import NOT_STARTED
from calibrant.validation.errors import format_value
from calibrant.validation.event_codes import encode_event_codes
from calibrant.validation.follow_up import CENSORED, DAYS_PER_UNIT, EVENT, FollowUp
from calibrant.validation.number_parsing import MISSING_NUMBER_MARKERS
from calibrant.validation.options import DateOrder, Label
from calibrant.validation.time_to_event import TimeToEvent

_MISSING_STATUS = -1
_MISSING_TIME_MARKERS = [*MISSING_NUMBER_MARKERS, "nat"]
_NULL_DATE_PATTERN = r"^(9999\D12\D31|(31\D12|12\D31)\D9999|0000-00-00)"  # from databases
_ORDER_DEPENDENT_PATTERN = r"^\D*\d{1,2}\D+\d{1,2}\D+\d"
_TIMEDELTA_PATTERN = r"^(-?[\d.]+) days?(?:,? \+?(\d+):(\d\d):([\d.]+))?$"  # from pandas and R


@dataclass(frozen=True)
class FollowUpSpec:
    """The columns and the options of a time-to-event outcome, other than its column of codes.

    Either `duration` is set, or both `start_time` and `event_time` are.
    """

    horizon: Horizon
    duration: str | None = None
    start_time: str | None = None
    event_time: str | None = None
    as_of: str | None = None
    date_order: DateOrder | None = None
    event_of_interest: str = "1"
    censored: Sequence[str] | None = None
    """The empty string denotes a blank cell."""

    def parse_codes(self, parse_code: Callable[[str], Label]) -> tuple[Label, list[Label] | None]:
        """Return the `event_of_interest` and `censored` arguments of `TimeToEvent`."""
        censored = [parse_code(code) if code else None for code in self.censored or ()]
        return parse_code(self.event_of_interest), censored or None


class FollowUpMetadata(NamedTuple):
    """How the columns of a `FollowUpSpec` were interpreted."""

    statuses: dict[Label, int]
    """`CENSORED`, `EVENT` or `COMPETING_EVENT`, for each code in the files."""
    start_times: LocalTimes | None = None
    date_order: DateOrder | None = None
    """The order of day, month and year, if it was passed or could be inferred."""
    as_of: str | None = None
    latest_time: str | None = None
    """The latest start or event time in the files."""
    unmatched_row_count: int = 0
    """The number of rows that have no event because the label file does not list them."""


def has_timedeltas(cells: pl.Series) -> bool:
    """Return whether `cells` are durations with their own unit, such as "3 days 12:00:00"."""
    return cells.dtype == pl.Duration or (
        cells.dtype == pl.String and cells.str.contains(" day", literal=True).any()
    )


def read_duration_column(batch: Batch, name: str, horizon: Horizon) -> pl.Series:
    """Return the column `name` as floats in the unit of `horizon`, null where missing."""
    cells, unit = batch.cells[name], horizon.unit
    if not has_timedeltas(cells):
        _check_unit_in_name(batch, name, horizon)
        return read_numeric_column(batch, name).cast(pl.Float64)
    if unit is None:
        raise batch.table.build_error(
            f"the values are timedeltas, so --horizon {horizon.value:g} needs a unit; pass "
            f"--horizon {horizon.value:g}days, or another unit",
            name=name,
        )
    if cells.dtype == pl.Duration:
        return cells.dt.total_microseconds() / MICROSECONDS_PER_DAY / DAYS_PER_UNIT[unit]
    text = normalize_time_text(cells)
    fields = text.str.extract_groups(_TIMEDELTA_PATTERN).struct.unnest()
    days, *clock_fields = fields.cast(pl.Float64, strict=False)
    batch.raise_if_invalid(
        text.is_not_null() & days.is_null(), "is not a duration in days, unlike other values"
    )
    for values, count_per_day in zip(clock_fields, (24, 1440, 86_400), strict=True):
        days += values.fill_null(0) / count_per_day
    return (days / DAYS_PER_UNIT[unit]).rename(name)


def _check_unit_in_name(batch: Batch, name: str, horizon: Horizon) -> None:
    """Raise if the name of the duration column has a unit, and `horizon` has another one."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name)
    units = [unit for word in words if len(word) > 2 and (unit := find_unit(word.lower()))]
    if units and horizon.unit is not None and horizon.unit not in units:
        value = horizon.value * DAYS_PER_UNIT[horizon.unit] / DAYS_PER_UNIT[units[0]]
        raise batch.table.build_error(
            f"the name says {units[0]}s, but the unit of --horizon, {horizon.unit}s, is also that "
            f"of --duration; pass --horizon {value:.8g}{units[0]}s or, if the values are "
            f"{horizon.unit}s, --horizon {horizon.value:g}",
            name=name,
        )


def normalize_time_text(cells: pl.Series) -> pl.Series:
    """Strip `cells`, and replace the markers of a missing time by null."""
    text = cells.cast(pl.String).str.strip_chars(STRIP_CHARACTERS)
    is_marker = text.str.to_lowercase().is_in(_MISSING_TIME_MARKERS)
    return text.set((is_marker | text.str.contains(_NULL_DATE_PATTERN)).fill_null(False), None)


class FollowUpConverter:
    """Converts the rows of `batches`, whose concatenated cells are `cells`, to a `TimeToEvent`.

    After `convert`, `is_retained` marks the rows of the outcome, and `dropped_counts` has the
    number of other rows by reason.
    """

    def __init__(
        self,
        spec: FollowUpSpec,
        batches: Sequence[Batch],
        cells: pl.DataFrame,
        label_name: str | None,
        parse_code: Callable[[str], Label],
    ) -> None:
        self._spec, self._batches, self._cells = spec, batches, cells
        self._label_name, self._code_options = label_name, spec.parse_codes(parse_code)
        self.is_retained = np.ones(cells.height, bool)
        self.dropped_counts: dict[str, int] = {}

    def convert(self, has_unmatched_rows: bool) -> tuple[TimeToEvent, FollowUpMetadata]:
        """Return the outcome of the retained rows.

        `has_unmatched_rows` is True if the rows without an event time are those that have no match
        in a label file.
        """
        spec = self._spec
        if spec.duration is None:
            durations, status, metadata = self._convert_dates(has_unmatched_rows)
        else:
            durations, status, metadata = self._convert_durations(spec.duration)
        durations, status = durations[self.is_retained], status[self.is_retained]
        if not len(status):
            raise self._build_error("no row has both a valid time and an event code")
        missing_count = sum(
            self.dropped_counts.get(x, 0) for x in ("missing_label", "missing_time")
        )
        if missing_count > max(10, len(status) / 10) and (status != CENSORED).all():
            raise AmbiguousInputError(
                f"{self._batches[0].table.source.name}: {missing_count:,} rows have no time or no "
                "event code, and all other rows have an event; a row without an event needs the "
                "time to the end of its follow-up, and a code for censoring. If a blank is that "
                "code, pass --censored ''"
            )
        follow_up = FollowUp.from_end_times(durations, status, *spec.horizon)
        return TimeToEvent._from_follow_up(follow_up), metadata

    def _convert_durations(self, name: str) -> tuple[np.ndarray, np.ndarray, FollowUpMetadata]:
        durations = self._cells[name].to_numpy()
        self._drop_rows(np.isnan(durations), "missing_time")
        self._check_rows(
            durations < 0,
            name,
            "is negative; expected the time from the prediction to the event or, without an "
            "event, to the end of follow-up",
        )
        status, statuses = self._encode_codes(
            self.is_retained, durations < self._spec.horizon.value
        )
        return durations, status, FollowUpMetadata(statuses)

    def _convert_dates(
        self, has_unmatched_rows: bool
    ) -> tuple[np.ndarray, np.ndarray, FollowUpMetadata]:
        spec, unit = self._spec, self._spec.horizon.unit
        assert spec.start_time is not None and spec.event_time is not None
        start_text, event_text = map(
            normalize_time_text, self._cells[[spec.start_time, spec.event_time]]
        )
        self._drop_rows(start_text.is_null().to_numpy(), "missing_time")
        if not self.is_retained.any():
            raise self._build_error("every start time is missing", name=spec.start_time)
        has_time = event_text.is_not_null().to_numpy()
        text = pl.concat([start_text, event_text])
        orders, _ = infer_date_orders(
            text.filter(text.str.contains(_ORDER_DEPENDENT_PATTERN)),
            [spec.date_order] if spec.date_order else DATE_ORDERS,
        )
        start = self._parse_times(start_text, orders)
        if start.is_datetime and unit is None:
            raise InvalidParameterError(
                f"--horizon {spec.horizon.value:g} needs a unit, since --time has dates; pass "
                f"--horizon {spec.horizon.value:g}months, or days, years or another unit"
            )
        end = self._compute_end_times(event_text, start, orders) if has_time.any() else start.values
        status, statuses = self._encode_dated_codes(has_time)
        if has_unmatched_rows and (status[has_time & self.is_retained] == CENSORED).any():
            self._drop_rows(~has_time, "unmatched_id")  # the label file lists non-events too
        latest_time = _format_time(max(start.values.max(), end.max()), start.is_datetime)
        as_of_text = None
        if spec.as_of is not None:
            as_of = self._parse_as_of(spec.as_of, start, orders)
            as_of_text = _format_time(as_of.values[0], start.is_datetime)
            cutoff = as_of.to_offsets(start.utc_offsets)
            self._drop_rows(start.values > cutoff, NOT_STARTED)
            if not self.is_retained.any():
                raise InvalidParameterError(
                    f"--as-of {as_of_text} is before every start in --time; pass a later date"
                )
            is_pending = ~has_time | (end > cutoff)
            end, status[is_pending] = np.where(is_pending, cutoff, end), CENSORED
        elif (self.is_retained & ~has_time).any():
            raise InvalidParameterError(
                "--as-of is required, since rows without an --event-time were followed until "
                "then; pass the time up to which events are recorded, or --as-of today. The latest "
                f"time in the data is {latest_time}"
            )
        durations = (
            compute_durations(start.values, end, unit)
            if start.is_datetime and unit is not None
            else end - start.values
        )
        date_order = orders[0] if len(orders) == 1 else None
        unmatched_row_count = int((self.is_retained & ~has_time).sum()) * has_unmatched_rows
        start = start.take(self.is_retained)
        return (
            durations,
            status,
            FollowUpMetadata(
                statuses, start, date_order, as_of_text, latest_time, unmatched_row_count
            ),
        )

    def _parse_times(self, text: pl.Series, orders: Sequence[DateOrder]) -> LocalTimes:
        """Parse the column `text`. A null gets the first time in the column as a placeholder."""
        unique_text = text.drop_nulls().unique(maintain_order=True)
        plain_text = unique_text
        if any(batch.table.decimal == "," for batch in self._batches):
            plain_text = unique_text.str.replace(r"^(-?\d+),(\d+)$", "$1.$2")
        try:
            times = LocalTimes.from_text(plain_text, orders, self._spec.horizon.unit is not None)
        except RowError as error:
            row = text.index_of(unique_text[error.row])
            raise self._build_error(error.reason, row, text.name) from None
        codes = text.replace_strict(unique_text, np.arange(len(unique_text)), default=0)
        return times.take(codes.to_numpy())

    def _compute_end_times(
        self, text: pl.Series, start: LocalTimes, orders: Sequence[DateOrder]
    ) -> np.ndarray:
        """Return the event times in `text` in the time zone of `start`, which replaces a null."""
        times = self._parse_times(text, orders)
        _check_same_type(times, start, "--event-time")
        end = np.where(text.is_null().to_numpy(), start.values, times.to_offsets(start.utc_offsets))
        if start.is_datetime:  # a date without a time of day may be the day of the start
            start_days = start.values - start.values % MICROSECONDS_PER_DAY
            end = np.where(end == start_days, start.values, end)
        self._check_rows(
            end < start.values,
            text.name,
            f"is before the start in {quote_value(self._spec.start_time)}; correct it, leave it "
            "blank if there was no event, or remove the row if the event preceded the prediction",
        )
        return end

    def _parse_as_of(self, text: str, start: LocalTimes, orders: Sequence[DateOrder]) -> LocalTimes:
        if text.strip().lower() == "today":
            text = date.today().isoformat()
        try:
            as_of = LocalTimes.from_text(pl.Series([text.strip()]), orders, start.is_datetime)
        except RowError as error:
            raise InvalidParameterError(f"--as-of: {error.reason}") from None
        _check_same_type(as_of, start, "--as-of")
        return as_of

    def _encode_dated_codes(self, has_time: np.ndarray) -> tuple[np.ndarray, dict[Label, int]]:
        """Apply `_encode_codes`, and check that each event has a time."""
        if self._label_name is None:
            return np.where(has_time, EVENT, CENSORED), {}
        codes, (event_of_interest, censored) = self._cells[self._label_name], self._code_options
        undated_codes = codes.filter(~has_time).drop_nulls().unique().to_list()
        # One code that occurs only without a time, such as "active", denotes no event so far.
        has_pending_code = (
            censored is None
            and len(undated_codes) == 1
            and undated_codes[0] not in (event_of_interest, *codes.filter(has_time).unique())
        )
        is_coded = codes.is_not_null().to_numpy() & (not has_pending_code)
        # If some rows have no time, they are censored, and no code needs to denote that.
        status, statuses = self._encode_codes(has_time | is_coded, has_time & has_time.all())
        # Dropping only rows with a time, which may be events, would lower the observed risk.
        if self.dropped_counts["missing_label"] > max(10, np.count_nonzero(has_time) / 10):
            raise self._build_error(
                f"{self.dropped_counts['missing_label']:,} rows have an --event-time but no code; "
                "fill in their codes or, if a blank denotes censoring, pass --censored ''",
                name=self._label_name,
            )
        self._check_rows(
            ~has_time & (status != CENSORED),
            self._label_name,
            f"is the code of an event, but {quote_value(self._spec.event_time)} has no time; fill "
            "it in or, if the code does not denote an event, list it in --censored",
        )
        return status, statuses | dict.fromkeys(undated_codes, CENSORED)

    def _encode_codes(
        self, is_selected: np.ndarray, needs_censoring_code: np.ndarray
    ) -> tuple[np.ndarray, dict[Label, int]]:
        """Return the status of each row and of each code, and drop the rows with a missing code.

        Rows outside `is_selected` are `CENSORED`. `needs_censoring_code` marks the rows whose code
        is ambiguous if no code is known to denote censoring.
        """
        assert self._label_name is not None
        is_selected = is_selected & self.is_retained
        column = self._cells[self._label_name].filter(is_selected)
        codes = column.unique().sort().to_list()  # a null is first
        ambiguous_codes = set(column.filter(needs_censoring_code[is_selected]).unique())
        try:
            statuses = _encode_distinct_codes(codes, ambiguous_codes, *self._code_options)
        except ValueError as error:
            reason = str(error).replace("event has", "it has", 1)
            raise self._build_error(reason, name=self._label_name) from None
        status = np.full(len(is_selected), CENSORED)
        code_statuses = [statuses.get(code, _MISSING_STATUS) for code in codes]
        status[is_selected] = column.replace_strict(codes, code_statuses, return_dtype=pl.Int8)
        self._drop_rows(status == _MISSING_STATUS, "missing_label")
        return status, statuses

    def _drop_rows(self, mask: np.ndarray, reason: str) -> None:
        self.dropped_counts[reason] = int(np.count_nonzero(mask & self.is_retained))
        self.is_retained = self.is_retained & ~mask

    def _check_rows(self, is_invalid: np.ndarray, name: str, reason: str) -> None:
        """Raise for the first retained row in `is_invalid`, with its value in the column `name`."""
        for row in np.flatnonzero(is_invalid & self.is_retained)[:1].tolist():
            raise self._build_error(f"{format_value(self._cells[name][row])} {reason}", row, name)

    def _build_error(
        self, reason: str, row: int | None = None, name: str | None = None
    ) -> DataFileError:
        if row is None:
            return self._batches[0].table.build_error(reason, name=name)
        return build_batch_error(self._batches, row, name, reason)


def _encode_distinct_codes(
    codes: list[Label],
    ambiguous_codes: set[Label],
    event_of_interest: Label,
    censored: list[Label] | None,
) -> dict[Label, int]:
    """Return the status of each distinct code. None, if first, is omitted unless it is censored."""
    if not codes:
        return {}
    values, is_ambiguous = np.array(codes, object), np.array([x in ambiguous_codes for x in codes])
    try:
        status = encode_event_codes(values, is_ambiguous, event_of_interest, censored)
    except RowError:
        return _encode_distinct_codes(codes[1:], ambiguous_codes, event_of_interest, censored)
    return dict(zip(codes, status.tolist(), strict=True))


def _check_same_type(times: LocalTimes, start: LocalTimes, option: str) -> None:
    if times.is_datetime != start.is_datetime:
        actual, expected = ("a date", "numbers") if times.is_datetime else ("a number", "dates")
        raise InvalidParameterError(
            f"{option} is {actual}, but --time has {expected}; pass dates in both, with a unit in "
            "--horizon, or numbers in both"
        )


def _format_time(value: np.number, is_datetime: bool) -> str:
    if not is_datetime:
        return format_value(value)
    time = np.datetime64(int(value), "us").astype("datetime64[s]")
    return str(time).replace("T", " ").removesuffix(" 00:00:00")
