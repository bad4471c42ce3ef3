"""Horizons in text, and the durations between two columns of times, in calendar units."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from calibrant.exceptions import AmbiguousInputError, InvalidParameterError
from calibrant.timeseries.periods import PeriodEncoding, encode_times
from calibrant.validation.errors import format_option
from calibrant.validation.follow_up import DAYS_PER_UNIT, FollowUp
from calibrant.validation.number_parsing import parse_number
from calibrant.validation.options import DateOrder, PeriodName

if TYPE_CHECKING:
    import polars as pl

MICROSECONDS_PER_DAY = 86_400_000_000
_MONTHS_PER_UNIT = {"month": 1, "quarter": 3, "year": 12}
_UNIT_ABBREVIATIONS: dict[PeriodName, str] = {
    "hour": "h hr",
    "day": "d",
    "week": "w wk",
    "month": "mo mon mth",
    "quarter": "q qtr",
    "year": "y yr",
}
_UTC_OFFSET_PATTERN = r"(?i)\s*(Z|UTC|GMT|[+-]\d\d:?(?:\d\d)?)(?: UTC)?$"


class Horizon(NamedTuple):
    """A positive time, and its unit if one was written."""

    value: float
    unit: PeriodName | None

    @classmethod
    def from_text(cls, text: str) -> Horizon:
        """Parse a number, optionally followed by a unit.

        >>> Horizon.from_text("12 months"), Horizon.from_text("2.5")
        (Horizon(value=12.0, unit='month'), Horizon(value=2.5, unit=None))
        """
        match = re.fullmatch(r"(.*[\d.])[\s_-]*([a-z]*)", text.strip().lower())
        value, word = (parse_number(match[1]), match[2]) if match else (None, "")
        if match and word == "m":
            raise AmbiguousInputError(
                f"{format_option('horizon', text)} could be months or minutes; pass "
                f"{format_option('horizon', match[1] + 'months')}, or a number of hours"
            )
        unit = find_unit(word)
        if value is None or not 0 < value < np.inf or (word and unit is None):
            raise InvalidParameterError(
                f"{format_option('horizon', text)} is invalid; expected a positive number, alone "
                "or with a unit, such as 48h, 30d, 6weeks, 12months, 4quarters or 5y"
            )
        return cls(value, unit)


def find_unit(word: str) -> PeriodName | None:
    """Return the unit that the lower-case `word` names or abbreviates, if any."""
    for unit, abbreviations in _UNIT_ABBREVIATIONS.items():
        if word.removesuffix("s") in (unit, *abbreviations.split()):
            return unit
    return None


class LocalTimes(NamedTuple):
    """Numbers, or dates as microseconds since 1970 in local time."""

    values: np.ndarray
    is_datetime: bool
    utc_offsets: np.ndarray
    """In microseconds. NaN for a time that has no UTC offset."""

    @classmethod
    def from_text(cls, text: pl.Series, orders: Sequence[DateOrder], has_unit: bool) -> LocalTimes:
        """Parse `text`. If `has_unit`, spreadsheet serial dates and Unix times are dates too."""
        offsets = np.full(len(text), np.nan)
        has_offset = text.str.contains(":", literal=True) & text.str.contains(_UTC_OFFSET_PATTERN)
        if has_offset.any():  # parsed separately, since ISO timestamps without one have a fast path
            local_text = text.str.replace(_UTC_OFFSET_PATTERN, "")
            suffixes = text.str.slice(local_text.str.len_chars()).filter(has_offset)
            offsets[has_offset.to_numpy()] = -encode_times("1970-01-01 00:00" + suffixes, None)[1]
            text = local_text.zip_with(has_offset, text)
        encoded_times: tuple[PeriodEncoding, np.ndarray] | None = None
        if has_unit:
            with suppress(InvalidParameterError):  # the numbers are not dates
                encoded_times = encode_times(text, "month", orders)
        encoding, values = encoded_times or encode_times(text, None, orders)
        return cls(values, bool(encoding.is_datetime), offsets)

    def take(self, rows: np.ndarray) -> LocalTimes:
        """Select `rows`."""
        return self._replace(values=self.values[rows], utc_offsets=self.utc_offsets[rows])

    def to_offsets(self, utc_offsets: np.ndarray | float) -> np.ndarray:
        """Return the local times at `utc_offsets`. A time is unchanged if either offset is NaN."""
        shifts = np.nan_to_num(utc_offsets - self.utc_offsets).astype(np.int64)
        return np.asarray(self.values + shifts)


def round_start_times(
    encoding: PeriodEncoding, times: np.ndarray, follow_up: FollowUp
) -> np.ndarray:
    """Round continuous start `times` down, so that each subject is not a cohort of its own.

    The step is a day for dates, or an hour if the horizon is at most 4 days. For numbers it is 1 if
    the horizon is from 10 to 400, and otherwise a power of 10.

    >>> follow_up = FollowUp(np.empty(0), np.empty(0), horizon=30)
    >>> round_start_times(PeriodEncoding(None, False), np.array([0.2, 0.9, 1.5]), follow_up)
    array([0, 0, 1])
    """
    horizon = follow_up.horizon
    if encoding.is_datetime:
        is_short = follow_up.unit and horizon * DAYS_PER_UNIT[follow_up.unit] <= 4
        return times - times % (MICROSECONDS_PER_DAY // (24 if is_short else 1))
    if horizon >= 10:
        step = 10 ** max(math.ceil(math.log10(horizon / 400)), 0)
        return np.asarray(times // step * step).astype(np.int64)
    decimals = 1 - math.floor(math.log10(horizon))
    return (
        times if times.dtype.kind != "f" else np.floor(times * 10**decimals + 1e-6) / 10**decimals
    )


def compute_durations(start: np.ndarray, end: np.ndarray, unit: PeriodName) -> np.ndarray:
    """Compute `end` − `start`, both in microseconds since 1970, as multiples of `unit`.

    A month ends on the same day of the next month or, if that month is shorter, on its last day.
    """
    if unit not in _MONTHS_PER_UNIT:
        return np.asarray((end - start) / MICROSECONDS_PER_DAY / DAYS_PER_UNIT[unit])
    start_days, time_of_day = np.divmod(start, MICROSECONDS_PER_DAY)
    start_months, end_months = (
        times.view("datetime64[us]").astype("datetime64[M]").view(np.int64)
        for times in (start, end)
    )
    # A table of each month's first day avoids more calendar conversions of every row.
    first_month = min(start_months.min(), end_months.min()) - 1
    months = np.arange(first_month, max(start_months.max(), end_months.max()) + 3)
    first_days = months.view("datetime64[M]").astype("datetime64[D]").view(np.int64)
    start_indices, end_indices = start_months - first_month, end_months - first_month
    day_indices = start_days - first_days[start_indices]

    def compute_anniversaries(month_indices: np.ndarray) -> np.ndarray:
        days = np.minimum(
            first_days[month_indices] + day_indices, first_days[month_indices + 1] - 1
        )
        return np.asarray(days * MICROSECONDS_PER_DAY + time_of_day)

    end_indices -= compute_anniversaries(end_indices) > end
    previous, following = compute_anniversaries(end_indices), compute_anniversaries(end_indices + 1)
    elapsed_months = end_indices - start_indices + (end - previous) / (following - previous)
    return np.asarray(elapsed_months / _MONTHS_PER_UNIT[unit])
