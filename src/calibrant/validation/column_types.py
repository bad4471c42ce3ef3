"""Inference of a column's type from its distinct values, and their conversion to floats.

Features and numeric segments are read here, with the syntax that scores and times have.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import partial
from itertools import islice
from typing import Literal

import numpy as np

from calibrant.exceptions import AmbiguousInputError, InvalidInputError
from calibrant.validation.categories import parse_iso_time
from calibrant.validation.constants import STRIP_CHARACTERS
from calibrant.validation.date_parsing import (
    AMBIGUOUS_CENTURY_REASON,
    DATE_ORDERS,
    DOTTED_MONTH_PATTERN,
    DateCandidates,
    compute_time_of_day,
    extract_date_fields,
    filter_date_orders,
    format_date_ambiguity,
    has_ambiguous_century,
    is_ambiguous_date,
    parse_date_candidates,
    read_time_field,
)
from calibrant.validation.errors import format_value
from calibrant.validation.number_parsing import (
    MISSING_NUMBER_MARKERS,
    PLAIN_NUMBER_PATTERN,
    is_ambiguous_number,
    parse_number_candidates,
    select_decimal_mark,
)
from calibrant.validation.options import CLI_MODE, DateOrder

ColumnKind = Literal["number", "boolean", "date", "duration", "category"]

NUMERIC_MISSING_TOKENS = (
    *MISSING_NUMBER_MARKERS,
    *("nat", "inf", "-inf", "+inf", "infinity", "-infinity"),
)
"""Lower-case strings that denote a missing value in a column of any kind but "category"."""
BOOLEAN_DIGITS = {"false": "0", "true": "1"}
LEADING_ZERO_PATTERN = r"(?m)^\s*0[0-9]+\s*$"
"""Digits with a leading zero, which indicate an identifier such as a postal code."""
PERCENT_SIGN_PATTERN = "[%％]"
UNIX_EPOCH = datetime(1970, 1, 1)

# A column keeps its kind despite a few words such as "unknown", if it has many other values.
_MAX_WORDS, _MIN_VALUES_WITH_WORDS = 3, 21
_MISSING_TOKEN_SET = frozenset(NUMERIC_MISSING_TOKENS)


@dataclass(frozen=True)
class ColumnType:
    """The kind of a column, and the format of its text. A fit infers it once, and saves it."""

    kind: str
    decimal: str | None = None
    """The decimal mark, if it was passed or the text shows it."""
    date_order: DateOrder | None = None
    """The order of day, month and year, if it was passed or the text shows it."""
    is_formatted: bool = False
    """Whether some text had more than a plain number, a decimal comma or an ISO 8601 time.

    If not, only those are accepted later, which is exactly what an SQL export parses.
    """
    words: tuple[str, ...] = ()
    """The few strings among the numbers or dates, such as "unknown". Each is a category."""
    has_percent_signs: bool = False
    """Whether some text had a percent sign, so that a number beyond ±1 needs one too."""

    def parse_values(self, values: Sequence[object], subject: str) -> np.ndarray:
        """Convert `values` to floats, with NaN if missing, infinite or one of `words`.

        Durations are in days, and dates in days since 1970-01-01, in UTC. Errors name `subject`.
        """
        x = np.full(len(values), np.nan)
        if self.kind == "duration":
            indices, texts = _extract_texts(values)
            for index, text in zip(indices, texts, strict=True):
                if not isinstance(value := values[index], timedelta):  # a number has no unit
                    raise self.build_kind_error(subject, text)
                x[index] = value / timedelta(days=1)
        elif self.kind == "date":
            indices, texts = _extract_texts(values, self.words)
            x[indices] = self._parse_dates(texts, subject)
        elif _has_only_typed_numbers(values):
            x[:] = values
            self.check_typed_numbers(x, subject)
        else:
            indices, texts = _extract_texts(values, self.words)
            x[indices] = self._parse_numbers(texts, subject)
        x[np.isinf(x)] = np.nan
        return x

    def check_typed_numbers(self, x: np.ndarray, subject: str) -> None:
        """Raise if the floats `x`, which were not parsed from text, may be percentages."""
        if self.has_percent_signs and (is_ambiguous := np.isfinite(x) & (np.abs(x) > 1)).any():
            raise self._build_percent_error(subject, x[is_ambiguous][0])

    def _build_percent_error(self, subject: str, number: float) -> AmbiguousInputError:
        return AmbiguousInputError(
            f"{subject} has {number:g} with no percent sign, unlike other values of the column, "
            "here or in fit; write each value as text with one, such as '12.5%' for 0.125"
        )

    def build_kind_error(self, subject: str, value: object) -> InvalidInputError:
        """Build the error for a `value` that is not of this kind."""
        order_clause = f" in the order {self.date_order}" if self.date_order else ""
        return InvalidInputError(
            f"{subject} must contain {self.kind}s{order_clause}, got {format_value(value)}; "
            "correct it, or replace it with a missing value"
        )

    def _build_format_error(self, subject: str, text: str) -> InvalidInputError:
        """Build the error for `text` in a column that had no formatting."""
        expected = "ISO 8601 dates" if self.kind == "date" else "plain numbers"
        return InvalidInputError(
            f"{subject} must contain {self.kind}s, got {format_value(text)}; write them as "
            f"{expected}, as in fit, or replace it with a missing value"
        )

    def _parse_numbers(self, texts: list[str], subject: str) -> list[float]:
        if self.is_formatted:
            return self._parse_formatted_numbers(texts, subject)
        if (numbers := _parse_plain_numbers(texts)) is not None:
            return numbers
        numbers = []
        for text in texts:
            digits = BOOLEAN_DIGITS.get(text.lower(), text).replace(self.decimal or ".", ".")
            if not re.fullmatch(PLAIN_NUMBER_PATTERN, digits):
                raise self._build_format_error(subject, text)
            numbers.append(float(digits))
        return numbers

    def _parse_formatted_numbers(self, texts: list[str], subject: str) -> list[float]:
        all_candidates = list(map(_parse_boolean_or_number, texts))
        numbers, observed_mark = [], select_decimal_mark(all_candidates)
        has_percent_signs = self.has_percent_signs or any(map(_has_percent_sign, texts))
        for text, candidates in zip(texts, all_candidates, strict=True):
            if not candidates:
                raise self.build_kind_error(subject, text)
            mark = next(iter(candidates))
            if is_ambiguous_number(candidates):
                mark = self.decimal or observed_mark or ""
                if not mark or observed_mark not in (None, mark):
                    raise AmbiguousInputError(
                        f"{subject} has {format_value(text)}, which could be "
                        f"{' or '.join(map(format_value, candidates.values()))}; "
                        + ("pass --decimal" if CLI_MODE.get() else "convert the column to numbers")
                    )
            if has_percent_signs and not _has_percent_sign(text) and abs(candidates[mark]) > 1:
                raise self._build_percent_error(subject, candidates[mark])
            numbers.append(candidates[mark])
        return numbers

    def _parse_dates(self, texts: list[str], subject: str) -> np.ndarray:
        days, other_indices = np.empty(len(texts)), []
        for index, text in enumerate(texts):
            if (time := parse_iso_time(text)) is not None:
                days[index] = (time - UNIX_EPOCH) / timedelta(days=1)
            elif self.is_formatted:
                other_indices.append(index)
            else:
                raise self._build_format_error(subject, text)
        if other_indices:
            other_texts = [texts[index] for index in other_indices]
            elapsed = self._parse_formatted_dates(other_texts, subject) - np.datetime64(UNIX_EPOCH)
            days[other_indices] = elapsed / np.timedelta64(1, "D")
        return days

    def _parse_formatted_dates(self, texts: list[str], subject: str) -> np.ndarray:
        fields = list(map(extract_date_fields, texts))
        candidates = [parse_date_candidates(row["date"]) for row in fields]
        orders = _infer_date_orders(texts, candidates, self.date_order, subject, has_option=False)
        parsed_dates = [dates.get(orders[0]) for dates in candidates]
        for text, parsed_date in zip(texts, parsed_dates, strict=True):
            if has_ambiguous_century(text, parsed_date):
                raise AmbiguousInputError(
                    f"{subject} has {format_value(text)}, which {AMBIGUOUS_CENTURY_REASON}"
                )
        times = np.array(parsed_dates, "datetime64[us]")
        times += compute_time_of_day(partial(read_time_field, fields), use_local_time=False)
        if (is_invalid := np.isnat(times)).any():
            column_type = replace(self, date_order=orders[0] if len(orders) == 1 else None)
            raise column_type.build_kind_error(subject, texts[is_invalid.argmax()])
        return times


def infer_column_type(
    values: Sequence[object],
    subject: str,
    *,
    is_categorical: bool = False,
    decimal: str | None = None,
    date_order: DateOrder | None = None,
) -> ColumnType:
    """Infer the type of a column from its distinct `values`. Errors name `subject`.

    `is_categorical`, `decimal` and `date_order` are what the input or the user declares.

    >>> column_type = infer_column_type(["13/01/2024", "02/01/1970", "NA"], "day")
    >>> column_type.date_order, column_type.parse_values(["03/01/1970"], "day")
    ('dmy', array([2.]))
    """
    if not is_categorical and _has_only_typed_numbers(values):
        return ColumnType("number")
    indices, texts = _extract_texts(values)
    if all(text.lower() in BOOLEAN_DIGITS for text in texts):
        return ColumnType("boolean")
    if is_categorical:
        return ColumnType("category")
    if all(isinstance(values[index], timedelta) for index in indices):
        return ColumnType("duration")
    has_months = all(re.match(DOTTED_MONTH_PATTERN, text) for text in texts)
    if not has_months and (number_type := infer_number_type(texts, decimal)) is not None:
        return number_type
    if all(map(parse_iso_time, texts)):
        return ColumnType("date")
    if re.fullmatch(r"[0-9\n]*", "\n".join(texts)) or (
        (words := _find_words(texts, _is_date)) is None
    ):
        return ColumnType("category")
    texts = [text for text in texts if text not in words and parse_iso_time(text) is None]
    candidates = [parse_date_candidates(extract_date_fields(text)["date"]) for text in texts]
    orders = _infer_date_orders(texts, candidates, date_order, subject, has_option=True)
    return ColumnType("date", None, orders[0] if len(orders) == 1 else None, bool(texts), words)


def infer_number_type(texts: Sequence[str], decimal: str | None) -> ColumnType | None:
    """Infer the format of distinct `texts`, or return None for words or codes such as 007."""
    texts = _extract_texts(texts)[1]
    if re.search(LEADING_ZERO_PATTERN, "\n".join(texts)):
        return None
    if decimal != "," and _parse_plain_numbers(texts) is not None:
        return ColumnType("number")
    if (words := _find_words(texts, _parse_boolean_or_number)) is None:
        return None
    texts = [text for text in texts if text not in words and text.lower() not in BOOLEAN_DIGITS]
    decimal = decimal or select_decimal_mark(map(parse_number_candidates, texts))
    # With a decimal comma, a point is a thousands separator, and so is formatting.
    swap_marks = str.maketrans(".,", ",.") if decimal == "," else {}
    is_plain = all(re.fullmatch(PLAIN_NUMBER_PATTERN, text.translate(swap_marks)) for text in texts)
    decimal = None if is_plain and not any("," in text for text in texts) else decimal
    if decimal is None and not is_plain and all("." in text and "," not in text for text in texts):
        decimal = "."  # if 1.200 € were 1200, some smaller amount would have no point
    return ColumnType(
        "number", decimal, None, not is_plain, words, any(map(_has_percent_sign, texts))
    )


def format_epoch_day(day: float) -> str:
    """Format a number of days since 1970-01-01 as an ISO 8601 date, with its time if it has one."""
    return str(UNIX_EPOCH + timedelta(days=day)).removesuffix(" 00:00:00")


def _has_percent_sign(text: str) -> bool:
    return re.search(PERCENT_SIGN_PATTERN, text) is not None


def _has_only_typed_numbers(values: Sequence[object]) -> bool:
    return bool(values) and set(map(type, values)) <= {int, float}


def _extract_texts(
    values: Sequence[object], words: Sequence[str] = ()
) -> tuple[list[int], list[str]]:
    """Return the indices and the stripped text of the `values` that are not missing."""
    texts = [
        # An exponent keeps the float 1.234 from being ambiguous.
        f"{value:.17e}" if _is_real_number(value) else str(value).strip(STRIP_CHARACTERS)
        for value in values
    ]
    indices = [
        index
        for index, text in enumerate(texts)
        if text.lower() not in _MISSING_TOKEN_SET and text not in words
    ]
    return indices, [texts[index] for index in indices]


def _is_real_number(value: object) -> bool:
    return type(value) is not str and (
        isinstance(value, float | np.floating) or type(value).__name__ == "Decimal"
    )


def _parse_plain_numbers(texts: list[str]) -> list[float] | None:
    """Parse `texts` if all match `PLAIN_NUMBER_PATTERN`, which is faster than matching each."""
    if re.fullmatch(r"[0-9.eE+-]*", "".join(texts)):
        with suppress(ValueError):
            return list(map(float, texts))
    return None


def _parse_boolean_or_number(text: str) -> dict[str, float]:
    return parse_number_candidates(BOOLEAN_DIGITS.get(text.lower(), text))


def _find_words(texts: list[str], is_valid: Callable[[str], object]) -> tuple[str, ...] | None:
    """Return the invalid `texts` if they are few enough to be exceptions, or else None."""
    max_count = _MAX_WORDS if len(texts) >= _MIN_VALUES_WITH_WORDS else 0
    words = sorted(islice((text for text in texts if not is_valid(text)), max_count + 1))
    return tuple(words) if len(words) <= max_count else None


def _is_date(text: str) -> bool:
    return bool(parse_iso_time(text) or parse_date_candidates(extract_date_fields(text)["date"]))


def _infer_date_orders(
    texts: Iterable[str],
    candidates: list[DateCandidates],
    date_order: DateOrder | None,
    subject: str,
    *,
    has_option: bool,
) -> list[DateOrder]:
    """Return the orders that `candidates` allow. Raise if they give one of `texts` two dates."""
    orders = filter_date_orders(candidates, [date_order] if date_order else DATE_ORDERS)
    for text, dates in zip(texts, candidates, strict=True):
        if len(orders) > 1 and is_ambiguous_date(dates, orders):
            reason = format_date_ambiguity(dates, orders, has_option=has_option)
            raise AmbiguousInputError(f"{subject} has {format_value(text)}, which {reason}")
    return orders
