"""The syntax of dates and times in text, and the inference of the day-month order.

Times, features and segments share it. It needs no data frame library, so that `calibrant.runtime`
can use it.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from datetime import date
from functools import lru_cache
from typing import get_args

import numpy as np

from calibrant.exceptions import InvalidInputError
from calibrant.validation.constants import MONTH_NAMES, WEEKDAY_NAMES, find_name_by_prefix
from calibrant.validation.options import CLI_MODE, DateOrder

type DateCandidates = dict[DateOrder, date]
"""A date under each order in which its text is valid."""

DATE_ORDERS: tuple[DateOrder, ...] = get_args(DateOrder)
DATETIME_PATTERN = (
    r"(?is)^(?P<date>.*?)(?:(?:T|:|,?\s+)(?P<hour>[0-9]{1,2}):(?P<minute>[0-5][0-9])"
    r"(?::(?P<second>[0-5][0-9](?:[.,][0-9]+)?))?\s*(?P<meridiem>[AP]M)?\s*(?:Z|UTC|GMT)?"
    r"(?:(?P<offset_hours>[+-][0-9]{2}):?(?P<offset_minutes>[0-9]{2})?)?(?: UTC)?)?$"
)
"""Splits any text into its date and the fields of its time of day, in Python and in Polars."""
DOTTED_MONTH_PATTERN = r"^((0?[1-9]|1[0-2])\.(19|20)\d\d|(19|20)\d\d\.(0[1-9]|1[0-2]))$"
"""A month such as 11.2023. A column is not numeric if all its values have this form."""
TIME_FIELD_REPLACEMENTS = {",": ".", "am": "0", "pm": "12"}
"""The replacements that make each lower-case time field of `DATETIME_PATTERN` a number."""
AMBIGUOUS_CENTURY_REASON = (
    "has a two-digit year that could be in the 1900s or the 2000s; write years with four digits"
)

_MIN_AMBIGUOUS_YEAR = 2040  # as two digits, it is as likely to be a past date, such as a birth date
_MAX_DATE_LENGTH = 100  # bounds the backtracking of DATETIME_PATTERN
_IGNORED_WORDS = {"st", "nd", "rd", "th", "of", "m", "年", "月", "日"}


def extract_date_fields(text: str) -> dict[str, str]:
    """Return the lower-case groups of `DATETIME_PATTERN`, which are empty where absent."""
    match = re.match(DATETIME_PATTERN, text.lower()) if len(text) <= _MAX_DATE_LENGTH else None
    return match.groupdict("") if match else {"date": ""}


def read_time_field(fields: Sequence[dict[str, str]], name: str) -> np.ndarray:
    """Convert the group `name` of each result of `extract_date_fields` to a float, or to NaN."""
    texts = [row.get(name) or "nan" for row in fields]
    number_by_text = {}
    for text in set(texts):
        number = text
        for old, new in TIME_FIELD_REPLACEMENTS.items():
            number = number.replace(old, new)
        number_by_text[text] = float(number)
    return np.fromiter(map(number_by_text.__getitem__, texts), float, len(texts))


def compute_time_of_day(
    read_field: Callable[[str], np.ndarray], *, use_local_time: bool
) -> np.ndarray:
    """Compute the time since midnight, minus the UTC offset unless `use_local_time`.

    `read_field` returns a group of `DATETIME_PATTERN` as floats, with NaN where it is absent. The
    result is NaT for an invalid hour.
    """

    def read_or_zero(name: str) -> np.ndarray:
        return np.nan_to_num(read_field(name))

    hour, meridiem = read_or_zero("hour"), read_field("meridiem")
    has_meridiem = ~np.isnan(meridiem)
    minutes = 60 * np.where(has_meridiem, hour % 12 + meridiem, hour) + read_or_zero("minute")
    if not use_local_time:
        offset_hours = read_or_zero("offset_hours")
        minutes -= 60 * offset_hours + np.copysign(read_or_zero("offset_minutes"), offset_hours)
    nanoseconds = ((60 * minutes + read_or_zero("second")) * 1e9).round().astype(np.int64)
    times = (nanoseconds // 1000).astype("timedelta64[us]")
    times[hour > np.where(has_meridiem, 12, 24)] = np.timedelta64("NaT", "us")
    return times


def filter_date_orders(
    candidates: Iterable[DateCandidates], orders: Sequence[DateOrder]
) -> list[DateOrder]:
    """Return the `orders` under which the dates are valid.

    A date that contradicts the earlier ones eliminates no order, so that the error reports it.
    """
    valid_orders = list(orders)
    for date_by_order in candidates:
        valid_orders = [order for order in valid_orders if order in date_by_order] or valid_orders
    return valid_orders


def is_ambiguous_date(date_by_order: DateCandidates, orders: Sequence[DateOrder]) -> bool:
    """Return whether the date differs between `orders`."""
    return len({date_by_order[order] for order in orders if order in date_by_order}) > 1


def has_ambiguous_century(text: str, parsed_date: date | None) -> bool:
    """Return whether `text`, which was read as `parsed_date`, has a two-digit year of 40 to 68."""
    year = parsed_date.year if parsed_date else 0
    return _MIN_AMBIGUOUS_YEAR <= year <= _expand_year(68) and str(year) not in text


def format_date_ambiguity(
    date_by_order: DateCandidates, orders: Sequence[DateOrder], *, has_option: bool = True
) -> str:
    """Format the reason and the advice that follow an ambiguous date in an error message.

    `has_option` is False for a command that does not take ``--date-order``.
    """
    dates = " or ".join(dict.fromkeys(str(date_by_order[order]) for order in orders))
    hint = (
        f"pass --date-order {' or '.join(orders)}"
        if CLI_MODE.get() and has_option
        else "convert the column to dates, or write them year first"
    )
    return f"could be {dates}, and no other date determines the order; {hint}"


@lru_cache(maxsize=2**14)  # the batches of a file contain mostly the same dates
def parse_date_candidates(text: str) -> DateCandidates:
    """Parse `text` under each date order, and omit the orders under which it is invalid."""
    date_by_order = {}
    for order in DATE_ORDERS:
        with suppress(ValueError, OverflowError):
            date_by_order[order] = _parse_date(text.lower(), order)
    return date_by_order


def _parse_date(text: str, order: DateOrder) -> date:
    """Return the first day of the day, week, month or quarter in the lower-case `text`."""
    numbers = re.findall(r"[0-9]+", text)
    words = [
        word
        for word in re.findall(r"[^\W\d_]+", text)
        if word not in _IGNORED_WORDS and find_name_by_prefix(word, WEEKDAY_NAMES) is None
    ]
    years = [int(number) for number in numbers if len(number) == 4]
    other_numbers = [int(number) for number in numbers if len(number) != 4]
    month = find_name_by_prefix(words[0], MONTH_NAMES) if len(words) == 1 else None
    match words, years, other_numbers:
        case ["q"], [year], [quarter]:
            return date(year, 3 * quarter - 2, 1)
        case ["w" | "week"], [year], [week]:
            return date.fromisocalendar(year, week, 1)
        case [_], [year], [] if month:
            return date(year, month, 1)
        case [word], [], [year] if month and text == f"{word}-{year:02}":  # Excel's mmm-yy
            return date(_expand_year(year), month, 1)
        case [_], [year], [day] if month:
            return date(year, month, day)
        case [_], [], [day, year] if month:
            return date(_expand_year(year), month, day)
        case [], [year], [month_number]:
            return date(year, month_number, 1)
        case [], [], [_] if len(numbers[0]) == 8:
            return date.fromisoformat(numbers[0])
        case [], [year], [month_number, day] if len(numbers[0]) == 4:
            return date(year, month_number, day)
        case [], _, _ if len(numbers) == 3 and len(numbers[order.index("y")]) in (2, 4):
            year, month_number, day = (int(numbers[order.index(field)]) for field in "ymd")
            return date(_expand_year(year), month_number, day)
    raise InvalidInputError(f"{text!r} is not a date in the order {order!r}")


def _expand_year(year: int) -> int:
    """Map a two-digit `year` to the range 1969 to 2068, as POSIX does."""
    return year if year >= 100 else year + (1900 if year >= 69 else 2000)
