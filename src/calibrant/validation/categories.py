"""Categorical columns, and the matching of their values across files, engines and types.

A value's key is its normalized text: " UK" becomes "UK", 7.0 becomes "7", TRUE becomes "true",
and a timestamp is converted to UTC. A value whose key is unknown still matches a category if it
is numerically equal to exactly one.
"""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, date, datetime
from numbers import Real
from typing import cast

import numpy as np

from calibrant.exceptions import InvalidInputError
from calibrant.validation.constants import STRIP_CHARACTERS
from calibrant.validation.containers import (
    Table,
    as_array,
    get_category_order,
    get_column_names,
)
from calibrant.validation.errors import format_value
from calibrant.validation.labels import is_missing
from calibrant.validation.options import Label

CategoryValue = str | int | float
"""A category in the form in which it is saved. A boolean counts as an int."""

NUMBER_PATTERN = r"[+-]?([0-9]{1,40}[.]?[0-9]{0,40}|[.][0-9]{1,40})([eE][+-]?[0-9]{1,2})?"
ISO_TIME_PATTERN = r"[0-9]{4}-[0-9]{2}-[0-9]{2}([T ][0-9]{2}:[0-9]{2}(:[0-9]{2}([.][0-9]+)?)?)?"
TIME_ZONE_PATTERN = r"(Z|[+-][0-9]{2}(:?[0-9]{2})?)"
_BOOLEAN_KEYS = {text: key for key in ("false", "true") for text in (key, key.title(), key.upper())}
_STRINGIFIED_TYPE_NAMES = ("Interval", "Period", "time", "UUID")  # the first two are from pandas


def to_category_value(value: object) -> CategoryValue | None:
    """Convert `value` to a number or an unnormalized string. Return None if it is missing."""
    if isinstance(value, np.timedelta64) or type(value).__name__.lower() == "timedelta":
        raise InvalidInputError(
            f"segment values must be strings, numbers or dates, got the duration {value}"
        )
    if is_missing(value):
        return None
    if isinstance(value, np.datetime64):
        return str(np.datetime_as_string(value, "auto"))
    if isinstance(value, date):
        return _normalize_text(value.isoformat())
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, str | int):
        return value
    if type(value).__name__ in _STRINGIFIED_TYPE_NAMES:
        return str(value)
    if isinstance(value, Real) or type(value).__name__ == "Decimal":
        number = cast(float, value)
        if math.isfinite(number):
            return int(number) if number == int(number) else float(number)
    raise InvalidInputError(
        f"segment values must be strings, finite numbers or dates, got {format_value(value)}"
    )


def normalize_key(category: CategoryValue | None) -> CategoryValue | None:
    """Return the form of `category` that a fit saves: a string's key, or a number unchanged."""
    return _normalize_text(category) if isinstance(category, str) else category


def format_category(category: CategoryValue) -> str:
    """Format `category` as it appears in a text file, with booleans in lower case."""
    return str(category).lower() if isinstance(category, bool) else str(category)


def _normalize_text(text: str) -> str | None:
    """Return the key of `text`, or None if it denotes a missing value."""
    text = text.strip(STRIP_CHARACTERS)
    if not text.isascii():
        import unicodedata

        return unicodedata.normalize("NFC", text)
    if text[:1] not in "-0123456789":
        return None if text == "NaN" else _BOOLEAN_KEYS.get(text, text)
    if match := re.fullmatch(r"(-?\d+|\d\d:\d\d:\d\d)\.0+", text):
        return match[1]
    if (time := parse_iso_time(text)) is not None:
        return str(np.datetime_as_string(np.datetime64(time), "auto"))
    return text or None


def parse_iso_time(text: str) -> datetime | None:
    """Parse ISO 8601 `text` as a naive UTC datetime with microsecond precision, or return None.

    A timestamp without a time zone is interpreted as UTC.
    """
    if not re.fullmatch(f"{ISO_TIME_PATTERN}{TIME_ZONE_PATTERN}?", text):
        return None
    try:
        time = datetime.fromisoformat(text)
        return time.astimezone(UTC).replace(tzinfo=None) if time.tzinfo else time
    except ValueError, OverflowError:
        return None


def parse_numeric_key(key: str) -> float | None:
    """Parse `key` as an exact integer or a float32-rounded float. Return None for a non-number."""
    if key in _BOOLEAN_KEYS:
        return int(key == "true")
    if not re.fullmatch(NUMBER_PATTERN, key):
        return None
    if key.lstrip("+-").isdigit():
        return int(key)
    return int(number) if (number := float(key)).is_integer() else float(np.float32(number))


class CategoryIndex:
    """A lookup table of one column's fitted categories, each identified by its formatted text."""

    def __init__(self, categories: Iterable[CategoryValue]) -> None:
        self.categories = dict.fromkeys(map(format_category, categories))
        keys = {text: _normalize_text(text) or "" for text in self.categories}
        self._category_by_key = {key: text for text, key in keys.items()}
        numbers = {text: parse_numeric_key(key) for text, key in keys.items()}
        number_counts = Counter(numbers.values())
        # "007" and "7", or the versions "1.1" and "1.10", stay distinct if both were fitted.
        self.category_by_number = {
            number: text
            for text, number in numbers.items()
            if number is not None and number_counts[number] == 1
        }

    def find_category(self, value: CategoryValue) -> str | None:
        """Return the category that matches `value` by text, key or number, tried in that order."""
        if (text := format_category(value)) in self.categories:
            return text
        if (key := _normalize_text(text)) is None:
            return None
        if key in self.categories:
            return key
        number = parse_numeric_key(key)
        return self._category_by_key.get(key) or (
            None if number is None else self.category_by_number.get(number)
        )

    def build_alias_map(self, observed_aliases: Iterable[str]) -> dict[str, str]:
        """Map common and observed aliases to categories, for exports that cannot normalize keys."""
        common_aliases = (alias for key in self._category_by_key for alias in _iter_aliases(key))
        return {
            alias: category
            for alias in (*self.categories, *observed_aliases, *common_aliases)
            if (category := self.find_category(alias)) is not None
        }


def _iter_aliases(key: str) -> Iterator[str]:
    """Yield the strings that Python, pandas and databases write for the value with `key`."""
    yield key
    if (time := parse_iso_time(key)) is not None:
        yield from (str(time), time.isoformat(), f"{time}+00:00", f"{time.isoformat()}Z")
    elif re.fullmatch(r"\d\d:\d\d:\d\d", key):
        yield from (f"{key}.000", f"{key}.000000")
    elif isinstance(number := parse_numeric_key(key), float):
        yield from (str(float(key)), str(number), str(np.float32(number)))
    elif number is not None:
        yield from (str(number), f"{number}.0")
        yield from (
            text for text in _BOOLEAN_KEYS if parse_numeric_key(_BOOLEAN_KEYS[text]) == number
        )


@dataclass(frozen=True, eq=False)
class CategoricalColumn:
    """A dictionary-encoded column, or the combinations of the values of several columns."""

    names: tuple[str | None, ...]
    categories: list[tuple[object, ...]]
    """The distinct input values, with one entry per column. Some may be unused."""
    codes: np.ndarray
    """Each row's index in `categories`."""
    parameter_name: str = "by"
    """The parameter that error messages refer to."""
    category_orders: tuple[list[Label] | None, ...] = ()
    """The category order of each column, or None where its dtype declares none."""

    @classmethod
    def from_columns(cls, columns: Sequence[CategoricalColumn]) -> CategoricalColumn:
        """Combine `columns` into one whose categories are the observed combinations."""
        result = columns[0]
        for column in columns[1:]:
            size = len(column.categories)
            pair_codes, codes = np.unique(result.codes * size + column.codes, return_inverse=True)
            categories = [
                result.categories[pair_code // size] + column.categories[pair_code % size]
                for pair_code in pair_codes.tolist()
            ]
            result = cls(result.names + column.names, categories, codes)
        return result

    def take(self, rows: np.ndarray | slice) -> CategoricalColumn:
        """Select `rows`, keeping all categories."""
        return replace(self, codes=self.codes[rows])

    def remove_unused_categories(self) -> CategoricalColumn:
        """Return a copy without the categories that occur in no row."""
        is_used = np.bincount(self.codes, minlength=len(self.categories)) > 0
        categories = [self.categories[code] for code in np.flatnonzero(is_used)]
        return replace(self, categories=categories, codes=(is_used.cumsum() - 1)[self.codes])


def factorize_column(values: np.ndarray, name: str | None) -> CategoricalColumn:
    """Dictionary-encode `values`. Numbers and times are sorted; others keep first-seen order."""
    if values.dtype.kind in "biufmM":
        unique_values = np.unique(values)
        items = list(unique_values) if values.dtype.kind in "mM" else unique_values.tolist()
        return CategoricalColumn(
            (name,), [(item,) for item in items], unique_values.searchsorted(values)
        )
    items = values.tolist()
    code_by_item = {item: code for code, item in enumerate(dict.fromkeys(items))}
    codes = np.fromiter(map(code_by_item.__getitem__, items), np.intp, len(items))
    return CategoricalColumn((name,), [(item,) for item in code_by_item], codes)


def validate_categorical_column(
    data: object, parameter_name: str, row_count: int
) -> CategoricalColumn:
    """Encode `data`, a column or a table of columns to combine, and check its `row_count`."""
    if data is None:
        raise InvalidInputError(
            f"{parameter_name} is required, got None; pass each row's segment as {parameter_name}="
        )
    column = data if isinstance(data, CategoricalColumn) else _factorize_table(data, parameter_name)
    if len(column.codes) != row_count:
        raise InvalidInputError(
            f"{parameter_name} has shape {column.codes.shape}, but there are {row_count} rows; "
            "pass one value per row"
        )
    return replace(column, parameter_name=parameter_name)


def _factorize_table(data: object, parameter_name: str) -> CategoricalColumn:
    """Dictionary-encode each column of `data`, and combine the columns."""
    names, table = get_column_names(data), cast(Table, data)
    if names and len(table.shape) == 2:  # a single array would coerce the columns to one dtype
        arrays = [_as_exact_array(table[name], parameter_name) for name in names]
        orders = tuple(_get_declared_order(table[name]) for name in names)
    else:
        values = _as_exact_array(data, parameter_name)
        arrays = [values] if values.ndim == 1 else list(values.T)
        orders = (_get_declared_order(data),) * len(arrays)
    if not arrays or arrays[0].ndim != 1:
        raise InvalidInputError(
            f"{parameter_name} must have at least one column, with one scalar value per row"
        )
    column_names = [None] * len(arrays) if names is None else list(map(str, names))
    columns = list(map(factorize_column, arrays, column_names, strict=True))
    return replace(CategoricalColumn.from_columns(columns), category_orders=orders)


def _get_declared_order(data: object) -> list[Label] | None:
    """Return the category order of `data`.

    A numeric pandas Categorical always has one, which prevents it from being cut into bands.
    """
    categories = getattr(getattr(data, "dtype", None), "categories", ())
    is_numeric = getattr(getattr(categories, "dtype", None), "kind", "O") in "iuf"
    return get_category_order(data) or (sorted(categories) if is_numeric else None)


def _as_exact_array(data: object, parameter_name: str) -> np.ndarray:
    """Convert `data` to an array without rounding large integers."""
    values = as_array(data, parameter_name)
    if values.dtype.kind == "f" and (np.abs(values) >= np.float64(2**53)).any():
        # Integers with missing values were converted to floats, which rounds long identifiers.
        to_list = getattr(data, "to_list", None) or getattr(data, "to_pylist", None)
        return np.array(to_list() if to_list else data, object)
    return values
