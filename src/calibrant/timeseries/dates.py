"""Parsing of a column of times in text, with the syntax of `validation.date_parsing`.

A Polars column is parsed by Polars. Other input is a list and never reaches Polars, whose thread
pool deadlocks in a forked process.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from calibrant.exceptions import RowError
from calibrant.validation.constants import STRIP_CHARACTERS
from calibrant.validation.date_parsing import (
    AMBIGUOUS_CENTURY_REASON,
    DATETIME_PATTERN,
    TIME_FIELD_REPLACEMENTS,
    compute_time_of_day,
    extract_date_fields,
    filter_date_orders,
    format_date_ambiguity,
    has_ambiguous_century,
    is_ambiguous_date,
    parse_date_candidates,
    read_time_field,
)
from calibrant.validation.errors import build_row_error
from calibrant.validation.options import DateOrder

if TYPE_CHECKING:
    import polars as pl

type TextColumn = list[str] | pl.Series
"""Strings without padding or nulls."""

_ISO_PATTERN = r"^\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(\.\d+)?Z?$"
_INVALID_DATE_MESSAGE = (
    "{} is not a date; use a format such as 2024-01-31 or 2024-01-31 17:30, or number the periods"
)


def match_text(text: TextColumn, pattern: str) -> np.ndarray:
    """Return whether each string matches `pattern`, which is anchored at both ends."""
    if isinstance(text, list):
        return np.fromiter(map(bool, map(re.compile(pattern).match, text)), bool, len(text))
    return text.str.contains(pattern).to_numpy()


def factorize_text(text: TextColumn) -> tuple[TextColumn, np.ndarray]:
    """Return the distinct values of `text` in order of appearance, and each row's code."""
    if isinstance(text, list):
        code_by_text = {value: code for code, value in enumerate(dict.fromkeys(text))}
        return list(code_by_text), np.fromiter(map(code_by_text.get, text), np.intp, len(text))
    unique_text = text.unique(maintain_order=True)
    codes = text.replace_strict(unique_text, np.arange(len(unique_text)))
    return unique_text, codes.to_numpy()


def infer_date_orders(text: pl.Series, orders: Sequence[DateOrder]) -> tuple[list[DateOrder], bool]:
    """Return the `orders` that are consistent with `text`, and whether any date is ambiguous."""
    text = text.filter(~text.str.contains(_ISO_PATTERN)).drop_nulls().unique()
    date_texts, _ = _extract_fields(text.str.strip_chars(STRIP_CHARACTERS))
    candidates = list(map(parse_date_candidates, factorize_text(date_texts)[0]))
    orders = filter_date_orders(candidates, orders)
    return orders, any(is_ambiguous_date(date_by_order, orders) for date_by_order in candidates)


def parse_dates(
    text: TextColumn, orders: Sequence[DateOrder], *, use_local_time: bool
) -> tuple[np.ndarray, DateOrder | None]:
    """Parse `text` as ``datetime64[us]`` in UTC, and return its date order if only one is valid.

    With `use_local_time`, ignore UTC offsets.
    """
    # A fast path for ISO timestamps, which are often all distinct in a large log.
    if match_text(text, _ISO_PATTERN).all() and (times := _parse_iso_times(text)) is not None:
        return times, None
    unique_text, codes = factorize_text(text)
    try:
        times, order = _parse_unique_times(unique_text, orders, use_local_time)
        return times[codes], order
    except RowError as error:
        raise RowError("time", int((codes == error.row).argmax()), None, error.reason) from None


def _parse_iso_times(text: TextColumn) -> np.ndarray | None:
    """Parse timestamps that match `_ISO_PATTERN`. Return None if a field is out of range."""
    if isinstance(text, list):
        with suppress(ValueError):
            return np.array([value.removesuffix("Z")[:26] for value in text], "datetime64[us]")
        return None
    times = (
        text.str.strip_suffix("Z")
        .str.replace("T", " ", literal=True)
        .str.to_datetime("%Y-%m-%d %H:%M:%S%.f", time_unit="us", strict=False, cache=False)
    )
    return None if times.has_nulls() else times.to_numpy()


def _parse_unique_times(
    text: TextColumn, orders: Sequence[DateOrder], use_local_time: bool
) -> tuple[np.ndarray, DateOrder | None]:
    """Parse `text` with one date order. Raises RowError for an invalid or ambiguous date."""
    date_texts, read_field = _extract_fields(text)
    date_texts, codes = factorize_text(date_texts)
    candidates = [parse_date_candidates(date_text) for date_text in date_texts]
    orders = filter_date_orders(candidates, orders)

    def build_error(is_invalid: Iterable[bool], message: str) -> RowError:
        mask = np.fromiter(is_invalid, bool)[codes]
        return build_row_error("time", np.asarray(text, object), mask, message)

    if not all(candidates):
        raise build_error((not dates for dates in candidates), _INVALID_DATE_MESSAGE)
    if any(is_inconsistent := [orders[0] not in dates for dates in candidates]):
        raise build_error(
            is_inconsistent,
            "{} has a different day-month order than the other dates; use one date format",
        )
    if any(is_ambiguous := [is_ambiguous_date(dates, orders) for dates in candidates]):
        reason = format_date_ambiguity(candidates[is_ambiguous.index(True)], orders)
        raise build_error(is_ambiguous, f"{{}} {reason}")
    parsed_dates = [dates[orders[0]] for dates in candidates]
    if any(is_ambiguous := list(map(has_ambiguous_century, date_texts, parsed_dates, strict=True))):
        raise build_error(is_ambiguous, f"{{}} {AMBIGUOUS_CENTURY_REASON}")
    days = np.array(parsed_dates, "datetime64[us]")
    times = days[codes] + compute_time_of_day(read_field, use_local_time=use_local_time)
    if (is_invalid := np.isnat(times)).any():
        raise build_row_error("time", np.asarray(text, object), is_invalid, _INVALID_DATE_MESSAGE)
    return times, orders[0] if len(orders) == 1 else None


def _extract_fields(text: TextColumn) -> tuple[TextColumn, Callable[[str], np.ndarray]]:
    """Return the date of each string, and a function that reads a field of its time of day."""
    if isinstance(text, list):
        rows = list(map(extract_date_fields, text))
        return [row["date"] for row in rows], partial(read_time_field, rows)
    fields = text.str.extract_groups(DATETIME_PATTERN).struct.unnest()

    def read_field(name: str) -> np.ndarray:
        values = fields[name].str.to_lowercase().str.replace_many(TIME_FIELD_REPLACEMENTS)
        return values.cast(float).to_numpy()

    return fields["date"], read_field
