"""Conversion of each row's time to the id of its period."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeGuard, get_args

import numpy as np

from calibrant.exceptions import InvalidInputError, InvalidParameterError, RowError
from calibrant.numerics.arrays import MAX_FINITE_SCORE
from calibrant.timeseries.dates import TextColumn, factorize_text, match_text, parse_dates
from calibrant.validation.constants import MAX_PERIODS, STRIP_CHARACTERS
from calibrant.validation.containers import as_array, get_column_names, squeeze_column
from calibrant.validation.date_parsing import DATE_ORDERS, DOTTED_MONTH_PATTERN
from calibrant.validation.errors import build_row_error, check_choice, format_option, format_value
from calibrant.validation.labels import is_missing
from calibrant.validation.number_parsing import PLAIN_NUMBER_PATTERN
from calibrant.validation.options import DateOrder, PeriodName

if TYPE_CHECKING:
    import polars as pl

type TimeValue = np.datetime64 | int | float

# The datetime64 unit, the period's length in that unit, and the offset of period 0 before 1970.
_PERIOD_UNITS = {
    "hour": ("h", 1, 0),
    "day": ("D", 1, 0),
    "week": ("D", 7, 3),  # weeks start on Monday
    "month": ("M", 1, 0),
    "quarter": ("M", 3, 0),
    "year": ("Y", 1, 0),
    None: ("us", 1, 0),
}
_COMPACT_DATE_LENGTHS = (6, 8, 10, 12, 14)  # from YYYYMM to YYYYMMDDhhmmss
_POLARS_TEXT_TYPES = ("String", "Categorical", "Enum")
_NUMBER_PATTERN = f"^{PLAIN_NUMBER_PATTERN}$"
_INTEGER_PATTERN = r"^[+-]?[0-8]?[0-9]{1,18}$"  # fits in int64
_MISSING_TIME_MESSAGE = "the time is missing ({}); fill it in, or drop the row"


@dataclass(frozen=True)
class PeriodEncoding:
    """The mapping between periods and their ids.

    Calendar periods have consecutive ids. If `period` is None, the id is the time itself: a number
    or, if `is_datetime`, microseconds since 1970.
    """

    period: str | None
    is_datetime: bool | None
    """None if no time was passed, so that all rows are in one period."""
    date_order: DateOrder | None = field(default=None, compare=False)
    """The order in which text was parsed, if it allowed only one."""

    @property
    def days_per_id(self) -> float | None:
        """The mean number of days from one id to the next, or None if the times are numbers."""
        unit, length, _ = _PERIOD_UNITS[self.period]
        seconds = (
            1e-6 if unit == "us" else np.array(length, f"m8[{unit}]").astype("m8[s]").view(int)
        )
        return float(seconds / 86_400) if self.is_datetime else None

    def to_period_ids(self, times: np.ndarray) -> np.ndarray:
        """Convert the `times` of `encode_times` to the ids of their periods."""
        if not self.is_datetime or self.period is None:
            return times
        unit, length, offset = _PERIOD_UNITS[self.period]
        elapsed_units = times.view("datetime64[us]").astype(f"datetime64[{unit}]").view(np.int64)
        return elapsed_units if length == 1 else (elapsed_units + offset) // length

    @property
    def _bucket_encoding(self) -> PeriodEncoding:
        return self if self.period in (None, "hour") else PeriodEncoding("day", self.is_datetime)

    def to_bucket_ids(self, times: np.ndarray) -> np.ndarray:
        """Convert `times` to the ids of their buckets: days, or periods if those are shorter."""
        return self._bucket_encoding.to_period_ids(times)

    def to_bucket_range(self, period_id: int | float) -> tuple[float, float]:
        """Return the ids of the first and the last bucket of a period."""
        if not self.is_datetime or self._bucket_encoding == self:
            return float(period_id), float(period_id)
        start, end = np.array(self.to_start_times(np.array([0, 1]) + period_id)).astype(float)
        return start, end - 1

    def convert_bucket_ids(self, bucket_ids: np.ndarray) -> np.ndarray:
        """Convert `bucket_ids` to the ids of their periods."""
        if not self.is_datetime or self._bucket_encoding == self:
            return bucket_ids
        return self.to_period_ids(bucket_ids.astype(np.int64) * 86_400_000_000)

    def to_start_times(self, period_ids: np.ndarray) -> list[TimeValue]:
        """Return the start of each period, in the coarsest exact unit of days, seconds or µs."""
        if not self.is_datetime:
            return list(period_ids.tolist())
        unit, length, offset = _PERIOD_UNITS[self.period]
        times = (period_ids.astype(np.int64) * length - offset).astype(f"datetime64[{unit}]")
        candidates = (times.astype(f"datetime64[{new_unit}]") for new_unit in ("D", "s", "us"))
        return list(next(candidate for candidate in candidates if (candidate == times).all()))

    def format_period(self, start: TimeValue) -> str:
        """Format the period that begins at `start`, such as "2024-Q1" or "2024-03"."""
        if not isinstance(start, np.datetime64):
            return format_value(start)
        text = str(start).replace("T", " ")
        if self.period == "quarter":
            return f"{text[:4]}-Q{(int(text[5:7]) + 2) // 3}"
        return text[: {"year": 4, "month": 7, "hour": 16}.get(str(self.period))]

    def format_period_id(self, period_id: int | float) -> str:
        """Format the period `period_id`, as `format_period` does."""
        return self.format_period(self.to_start_times(np.array([period_id]))[0])

    def check_compatible(self, other: PeriodEncoding) -> None:
        """Raise InvalidInputError if one encoding has dates and the other has numbers."""
        if self.is_datetime != other.is_datetime:
            expected, actual = ("dates", "numbers") if self.is_datetime else ("numbers", "dates")
            raise InvalidInputError(
                f"time contains {actual}, but the earlier times are {expected}; pass {expected}"
            )


SINGLE_PERIOD_ENCODING = PeriodEncoding(None, None)


def check_period(period: object) -> None:
    """Check that `period` is None or the name of a calendar period."""
    if period is not None:
        check_choice("period", period, get_args(PeriodName))


def encode_periods(
    time: object, period: str | None, orders: Sequence[DateOrder] = DATE_ORDERS
) -> tuple[PeriodEncoding, np.ndarray]:
    """Return the period encoding, and the period id of each value of the array-like `time`."""
    encoding, times = encode_times(time, period, orders)
    return encoding, encoding.to_period_ids(times)


def encode_times(
    time: object, period: str | None, orders: Sequence[DateOrder] = DATE_ORDERS
) -> tuple[PeriodEncoding, np.ndarray]:
    """Return the period encoding, and `time` as numbers or as microseconds since 1970.

    Days and longer periods use local time. Hours and unaggregated timestamps use UTC.
    """
    check_period(period)
    times, date_order = _parse_times(time, orders, use_local_time=period not in (None, "hour"))
    if times.dtype.kind != "M":
        times = _convert_numeric_dates(times, period)
    if times.dtype.kind != "M":
        return PeriodEncoding(None, False), times
    return PeriodEncoding(period, True, date_order), times.astype("datetime64[us]").view(np.int64)


def factorize_periods(period_ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted distinct `period_ids`, and each row's index among them."""
    unique_ids = np.unique(period_ids)
    if len(unique_ids) > MAX_PERIODS:
        raise InvalidInputError(
            f"time has {len(unique_ids):,} periods, but the limit is {MAX_PERIODS:,}; use longer "
            f"periods, such as {format_option('period', 'week')}"
        )
    return unique_ids, unique_ids.searchsorted(period_ids)


def _parse_times(
    time: object, orders: Sequence[DateOrder], use_local_time: bool
) -> tuple[np.ndarray, DateOrder | None]:
    """Convert `time` to finite numbers or naive ``datetime64`` values, with its date order."""
    column = _unwrap_and_drop_time_zone(time, use_local_time)
    if _is_polars_series(column) and type(column.dtype).__name__ in _POLARS_TEXT_TYPES:
        text = column.cast(str).fill_null("").str.strip_chars(STRIP_CHARACTERS)
        return _parse_text_times(text, orders, use_local_time)
    values = squeeze_column(as_array(column, "time"))
    if values.ndim > 1 or values.dtype.kind in "bmc":
        raise InvalidInputError(
            f"time must have one date or number per row, got dtype {values.dtype} and shape "
            f"{values.shape}"
        )
    if values.dtype.kind not in "iufM":
        unique_text, codes = factorize_text(list(map(_to_text, values.tolist())))
        try:
            times, date_order = _parse_text_times(unique_text, orders, use_local_time)
            return times[codes], date_order
        except RowError as error:
            raise RowError("time", int((codes == error.row).argmax()), None, error.reason) from None
    is_valid = (
        np.abs(values) < np.float64(MAX_FINITE_SCORE)
        if values.dtype.kind == "f"
        else values == values
    )
    if not is_valid.all():
        raise build_row_error("time", values, ~is_valid, _MISSING_TIME_MESSAGE)
    return values, None


def _parse_text_times(
    text: TextColumn, orders: Sequence[DateOrder], use_local_time: bool
) -> tuple[np.ndarray, DateOrder | None]:
    """Parse `text` as numbers if all of it is numeric, and otherwise as dates."""
    if "" in text:
        is_empty = match_text(text, "^$")
        raise build_row_error("time", np.asarray(text, object), is_empty, _MISSING_TIME_MESSAGE)
    is_number = match_text(text, _NUMBER_PATTERN)
    if is_number.all() and not match_text(text, DOTTED_MONTH_PATTERN).all():
        dtype = int if match_text(text, _INTEGER_PATTERN).all() else float
        numbers = (
            np.array(text, object).astype(dtype) if isinstance(text, list) else text.cast(dtype)
        )
        return _parse_times(numbers, orders, use_local_time)
    if 0.5 < is_number.mean() < 1:
        message = "{} is not a number, but most times are numbers; correct it"
        raise build_row_error("time", np.asarray(text, object), ~is_number, message)
    return parse_dates(text, orders, use_local_time=use_local_time)


def _is_polars_series(data: object) -> TypeGuard[pl.Series]:
    return "polars" in sys.modules and isinstance(data, sys.modules["polars"].Series)


def _unwrap_and_drop_time_zone(time: Any, use_local_time: bool) -> Any:
    """Unwrap a narwhals object or a one-column frame, and make time-zone-aware values naive.

    NumPy would convert aware times to objects for pandas, and to UTC for Polars and Arrow. `time`
    is duck-typed, so that pandas and Arrow need not be imported.
    """
    time = time.to_native() if hasattr(type(time), "to_native") else time
    if (names := get_column_names(time)) and time.shape[1:] == (1,):
        time = time.iloc[:, 0] if hasattr(time, "iloc") else time[names[0]]
    if getattr(getattr(time, "dtype", None), "tz", None) is not None:
        accessor = time.dt if hasattr(time, "dt") else time
        return accessor.tz_localize(None) if use_local_time else accessor.tz_convert(None)
    if hasattr(getattr(time, "dtype", None), "pyarrow_dtype"):  # pandas, backed by Arrow
        time = (time.array if hasattr(time, "array") else time).__arrow_array__()
        time = time.cast(time.type.value_type) if hasattr(time.type, "index_type") else time
        if not use_local_time or getattr(time.type, "tz", None) is None:
            return time
        return _unwrap_and_drop_time_zone(time.to_pandas(), use_local_time)
    if type(time).__module__.startswith("pyarrow") and hasattr(time, "type"):
        from calibrant.validation.arrow import convert_arrow_column

        time = convert_arrow_column(time, "time")
    if use_local_time and _is_polars_series(time) and getattr(time.dtype, "time_zone", None):
        return time.dt.replace_time_zone(None)
    return time


def _to_text(value: object) -> str:
    """Convert a time to a string, or to "" if it is missing. A pandas Period gives its start."""
    if isinstance(value, str):
        return value.strip(STRIP_CHARACTERS)
    return "" if is_missing(value) else str(getattr(value, "start_time", value))


def _convert_compact_dates(numbers: np.ndarray, digit_count: int) -> np.ndarray | None:
    """Convert integers from YYYYMM to YYYYMMDDhhmmss. Return None if a field is out of range."""
    numbers = numbers * 10 ** (14 - digit_count) + (digit_count == 6) * 10**6  # the first day
    month, day, hour, minute, second = (numbers // 10**power % 100 for power in (8, 6, 4, 2, 0))
    months = (12 * (numbers // 10**10 - 1970) + month - 1).astype("datetime64[M]")
    days = months.astype("datetime64[D]") + (day - 1).astype("timedelta64[D]")
    is_valid_date = (month >= 1) & (month <= 12) & (days.astype("datetime64[M]") == months)
    if not (is_valid_date & (hour < 24) & (minute < 60) & (second <= 60)).all():
        return None
    seconds = (3600 * hour + 60 * minute + second).astype("timedelta64[s]")
    return np.asarray(days + seconds, "datetime64[us]")


def _convert_numeric_dates(numbers: np.ndarray, period: str | None) -> np.ndarray:
    """Convert compact dates such as 20240131 to ``datetime64``, and return other numbers as is.

    If `period` is set, years, spreadsheet serial dates and Unix times are converted too, and other
    numbers are an error.
    """
    low, high = float(numbers.min()), float(numbers.max())
    is_integer = numbers.dtype.kind != "f" or (max(-low, high) < 2**63 and not (numbers % 1).any())
    numbers = numbers.astype(np.int64 if is_integer else float, copy=False)
    digit_count = len(str(int(high)))
    year_unit = 10 ** (digit_count - 4)
    if (
        is_integer
        and digit_count in _COMPACT_DATE_LENGTHS
        and (digit_count > 6 or period not in ("hour", "day", "week"))  # 202405 may be a week
        and 1900 * year_unit <= low <= high < 2100 * year_unit
    ):
        unique_numbers, codes = np.unique(numbers, return_inverse=True)
        if (dates := _convert_compact_dates(unique_numbers, digit_count)) is not None:
            return np.asarray(dates[codes])
    if period is None:
        return numbers
    if period == "year" and is_integer and 1000 <= low <= high <= 9999:
        return (numbers - 1970).astype("datetime64[Y]")
    if 29_221 <= low <= high < 73_051:  # spreadsheet serial dates from 1980 to 2099
        return np.datetime64("1899-12-30") + (numbers * 86_400.0).round().astype("timedelta64[s]")
    for units_per_second in (1, 10**3, 10**6, 10**9):
        if 3e8 <= low / units_per_second <= high / units_per_second < 4e9:  # 1979 to 2096
            return (numbers // units_per_second).astype(np.int64).astype("datetime64[s]")
    raise InvalidParameterError(
        f"{format_option('period', period)} requires dates, but the times are numbers such as "
        f"{format_value(low)}; convert them to dates, or omit it to make each number a period"
    )
