"""Layout of segments in a diagnosis: numeric columns cut into bands, and natural sort order."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple, cast

import numpy as np

from calibrant.exceptions import InvalidInputError, InvalidParameterError
from calibrant.validation.categories import (
    CategoricalColumn,
    CategoryValue,
    format_category,
    normalize_key,
    to_category_value,
)
from calibrant.validation.column_types import ColumnType, format_epoch_day, infer_column_type
from calibrant.validation.constants import MONTH_NAMES, STRIP_CHARACTERS, WEEKDAY_NAMES
from calibrant.validation.errors import format_option
from calibrant.validation.options import Label
from calibrant.validation.sample import Sample
from calibrant.validation.segments import split_rows_by_segment

_DEFAULT_BAND_COUNT = 5
_MAX_UNBANDED_VALUES = 20  # by default, each of up to this many distinct numbers is a segment
_MIN_ROWS_PER_IDENTIFIER = 20  # the mean number of rows at which values count as repeated

_ORDINAL_LEVELS = ["very low", "low", "medium", "moderate", "high", "very high"]
_RATING_SCALES: list[list[str]] = [
    ["AAA", "AA", "A", "BBB", "BB", "B", "CCC", "CC", "C", "D"],
    ["Aaa", "Aa", "A", "Baa", "Ba", "B", "Caa", "Ca", "C"],
    list("ABCDEFGHIJKLMNOPQRSTUVWXYZ"),
]
_NOTCH_OFFSETS = {"+": -1, "": 0, "-": 1}
_NAMES_SORTED_LAST = {
    "nr",
    "wr",
    "unrated",
    "not rated",
    "default",
    "unknown",
    "other",
    "missing",
    "n/a",
    "na",
}
_RANGE_BOUND_PATTERN = r"(?:(?<![\w.])-)?\d+(?:\.\d+)?"
_RANGE_SYNTAX_PATTERN = r"[\s\-–+<>=≤≥()\[\],%]|to|under|over|below|above|and|or|more|less|inf"

SortKey = tuple[float, ...]
type _Bands = tuple[tuple[object, ...], list[Label]]
"""The band label of each value, and all the labels in order."""


class SegmentLayout(NamedTuple):
    """The row indices of each segment, keyed by its label, in display order."""

    row_indices: dict[Label, np.ndarray]
    is_ordered: bool = False
    is_banded: bool = False
    alternatives: Sequence[CategoricalColumn] = ()
    """The partitions that were not chosen: the values that the bands merge, or the reverse."""


class _OrderedColumn(NamedTuple):
    """A column of numbers or dates."""

    column_type: ColumnType
    numbers: np.ndarray
    """Each value as a float, with NaN if it is missing."""


def _parse_ordered_column(values: Sequence[object]) -> _OrderedColumn | None:
    """Parse `values` as numbers or dates. Return None if they are neither, or are ambiguous."""
    try:
        column_type = infer_column_type(values, "by")
        if column_type.kind in ("number", "date"):
            return _OrderedColumn(column_type, column_type.parse_values(values, "by"))
    except InvalidInputError:
        pass
    return None


def build_segment_layout(
    sample: Sample, bands: int | None, *, has_typed_columns: bool = True
) -> SegmentLayout:
    """Split the rows of `sample` by segment, cutting numbers and dates into `bands` quantile bands.

    If `bands` is None, cut only columns with many distinct values that are not identifiers. If it
    is 0, cut none. With `has_typed_columns`, integers that are stored as text are identifiers.
    """
    if (column := sample.segments) is None:
        if bands:
            raise InvalidParameterError(
                f"{format_option('bands')} requires a numeric column to cut; pass one with "
                + format_option("by")
            )
        return SegmentLayout({})
    column = column.remove_unused_categories()
    column = replace(column, category_orders=column.category_orders or (None,) * len(column.names))
    band_count, max_unbanded_count = bands or _DEFAULT_BAND_COUNT, bands or _MAX_UNBANDED_VALUES
    min_value_count = 1 + (bands or 2 * band_count)  # for bands that are worth testing
    if bands == 0 or len(column.categories) < min_value_count:
        return _sort_segments(column, is_banded=False)
    counts = np.bincount(column.codes, sample.weights.counts)
    bands_by_index, banded_indices = {}, set()
    for i, values in enumerate(zip(*column.categories, strict=True)):
        parsed = _parse_ordered_column(values) if column.category_orders[i] is None else None
        if parsed is None:
            continue
        unique_numbers = np.unique(parsed.numbers[~np.isnan(parsed.numbers)])
        if len(unique_numbers) < min_value_count:
            continue
        bands_by_index[i] = _bin_by_quantile(values, parsed, counts, band_count)
        is_text_id = has_typed_columns and all(
            value.isdigit() if isinstance(value, str) else np.isnan(number)
            for value, number in zip(values, parsed.numbers, strict=True)
        )
        if len(unique_numbers) > max_unbanded_count and (
            bands
            or not (is_text_id or _is_identifier_column(unique_numbers, parsed, column, sample))
        ):
            banded_indices.add(i)
    alternatives = [
        _apply_bands(column, bands_by_index, indices)
        for indices in ([] if bands else [set(), set(bands_by_index)])
        if indices != banded_indices
    ]
    banded_column = _apply_bands(column, bands_by_index, banded_indices)
    return _sort_segments(banded_column, bool(banded_indices))._replace(alternatives=alternatives)


def _apply_bands(
    column: CategoricalColumn, bands_by_index: Mapping[int, _Bands], indices: Collection[int]
) -> CategoricalColumn:
    """Replace the values of the columns at `indices` by the labels of their bands."""
    if not indices:
        return column
    column_values, orders = list(zip(*column.categories, strict=True)), list(column.category_orders)
    for i in indices:
        column_values[i], orders[i] = bands_by_index[i]
    code_by_category: dict[tuple[object, ...], int] = {}
    codes = [
        code_by_category.setdefault(category, len(code_by_category))
        for category in zip(*column_values, strict=True)
    ]
    return replace(
        column,
        categories=list(code_by_category),
        codes=np.array(codes)[column.codes],
        category_orders=tuple(orders),
    )


def _sort_segments(column: CategoricalColumn, is_banded: bool) -> SegmentLayout:
    """Split the rows by the categories of `column`, in their natural order if they have one."""
    row_indices = split_rows_by_segment(column)
    labels = [label for label in row_indices if label is not None]
    segments = [label if isinstance(label, tuple) else (label,) for label in labels]
    column_keys = [
        _compute_column_sort_keys([segment[i] for segment in segments], order)
        for i, order in enumerate(column.category_orders)
    ]
    # Two segments cannot show a trend, so they stay unordered, and the worse one is listed first.
    if (len(labels) < 3 and not is_banded) or None in column_keys:
        return SegmentLayout(row_indices, False, is_banded)
    segment_keys = zip(*cast(list[list[SortKey]], column_keys), strict=True)
    key_by_label = dict(zip(labels, segment_keys, strict=True))
    sorted_labels = [*sorted(labels, key=key_by_label.__getitem__), None]
    return SegmentLayout(
        {label: row_indices[label] for label in sorted_labels if label in row_indices},
        True,
        is_banded,
    )


def _is_identifier_column(
    unique_numbers: np.ndarray, parsed: _OrderedColumn, column: CategoricalColumn, sample: Sample
) -> bool:
    """Return whether numbers are identifiers, such as sites, years or days, not measurements.

    This only selects the segments to list. The other partition is searched too.
    """
    unique_count = len(unique_numbers)
    is_repeated = sample.weights.observation_count >= _MIN_ROWS_PER_IDENTIFIER * unique_count
    if parsed.column_type.kind == "date":
        return is_repeated or not (unique_numbers % 1).any()
    if (unique_numbers != unique_numbers.round()).any() or np.abs(unique_numbers).max() > 2**53:
        return False
    low, high = unique_numbers[[0, -1]]
    if low % 100 in (0, 1) and high - low == unique_count - 1:  # 1, 2, 3 or 101, 102, 103
        return True
    if is_repeated:
        # Frequently repeated measurements are densely spaced, and are not one-to-one with groups.
        steps = np.diff(unique_numbers).astype(np.int64)
        if np.median(steps) > 2 * np.gcd.reduce(steps):
            return True
        if (groups := sample.groups) is not None:
            value_codes = unique_numbers.searchsorted(parsed.numbers)[column.codes]
            pairs = np.unique(groups * (unique_count + 1) + value_codes)
            if len(pairs) == len(np.unique(groups)) <= unique_count + 1:
                return True
    if low >= 1900 and high <= 2100:  # years
        return True
    year_months = unique_numbers // 100 if low >= 19_000_000 else unique_numbers  # as YYYYMM
    months = year_months % 100
    return bool(
        ((year_months >= 190_000) & (year_months <= 210_000) & (months >= 1) & (months <= 12)).all()
    )


def _bin_by_quantile(
    input_values: Sequence[object], parsed: _OrderedColumn, counts: np.ndarray, band_count: int
) -> _Bands:
    """Cut `input_values` into bands of about equal total `counts`. A missing value has none."""
    column_type, numbers = parsed
    valid_indices = np.flatnonzero(~np.isnan(numbers))
    order = valid_indices[numbers[valid_indices].argsort()]
    values, cdf = numbers[order], np.append(0, counts[order].cumsum()) / counts[order].sum()
    edges = np.unique(values[cdf[1:].searchsorted(np.arange(1, band_count) / band_count, "right")])
    # A frequent minimum, such as 0, gets its own band.
    if len(edges) and edges[0] == values[0]:
        edges = np.union1d(edges[1:], values[values > values[0]][:1])

    def round_edge(edge: float) -> float:
        """Round `edge` to the fewest digits that split the rows at nearly the same quantile."""
        for digit_count in range(2, 17):
            candidate = float(f"{edge:.{digit_count}g}")
            actual_quantile, expected_quantile = cdf[values.searchsorted([candidate, edge])]
            if abs(actual_quantile - expected_quantile) <= 0.1 / band_count and (
                0 < actual_quantile < 1
            ):
                return candidate
        return edge

    if column_type.kind == "date":
        rounded_edges = edges.tolist()
        labels = format_band_labels(list(map(format_epoch_day, rounded_edges)), "before", "later")
    else:
        rounded_edges = sorted({round_edge(edge) for edge in edges.tolist()})
        labels = format_band_labels([f"{edge:,.15g}" for edge in rounded_edges])
    band_indices = np.where(
        np.isnan(numbers), len(labels), np.searchsorted(rounded_edges, numbers, "right")
    )
    value_labels = np.array([*labels, None], object)[band_indices]
    for index in np.flatnonzero(np.isnan(numbers)).tolist() if column_type.words else ():
        if str(input_values[index]).strip(STRIP_CHARACTERS) in column_type.words:
            value_labels[index] = input_values[index]
    return tuple(value_labels), labels


def format_band_labels(
    edges: Sequence[str], lower_word: str = "under", upper_word: str = "more"
) -> list[Label]:
    """Return the labels of the ``len(edges) + 1`` left-closed bands that `edges` delimit."""
    if not edges:
        return ["all"]
    interior_labels = (f"{low} to {lower_word} {high}" for low, high in pairwise(edges))
    return [f"{lower_word} {edges[0]}", *interior_labels, f"{edges[-1]} or {upper_word}"]


def _compute_column_sort_keys(
    categories: list[CategoryValue], order: Sequence[object] | None
) -> list[SortKey] | None:
    """Compute sort keys from the declared `order`, or natural sort keys if it is None."""
    if order is None:
        return compute_natural_sort_keys(categories)
    index_by_text = {
        format_category(category): index
        for index, value in enumerate(order)
        if (category := normalize_key(to_category_value(value))) is not None
    }
    return [(index_by_text.get(format_category(category), len(order)),) for category in categories]


def compute_natural_sort_keys(categories: Sequence[CategoryValue]) -> list[SortKey] | None:
    """Compute sort keys for numbers, dates, months, weekdays, ratings, ranges or numbered names.

    Return None if `categories` have no natural order.

    >>> compute_natural_sort_keys(["Mar", "Jan"]), compute_natural_sort_keys(["AA-", "BBB+"])
    ([(2,), (0,)], [(1, 1), (3, -1)])
    >>> compute_natural_sort_keys(["UK", "FR"]) is None
    True
    """
    texts = [format_category(category) for category in categories]
    ordinal_texts = [text for text in texts if text.lower() not in _NAMES_SORTED_LAST]
    if not ordinal_texts or (keys := _parse_sort_keys(ordinal_texts)) is None:
        return None
    key_by_text = dict(zip(ordinal_texts, keys, strict=True))
    return [key_by_text.get(text, (math.inf,)) for text in texts]


def _parse_sort_keys(texts: list[str]) -> list[SortKey] | None:
    """Return the keys from the first parser that accepts all `texts`."""
    parsed = _parse_ordered_column(texts)
    if parsed is not None and not np.isnan(parsed.numbers).any():
        return [(number,) for number in parsed.numbers.tolist()]
    for parse in (_parse_ordinal_word, _parse_period, _parse_range):
        keys = [key for text in texts if (key := parse(text)) is not None]
        if len(keys) == len(texts):
            return keys
    return _parse_ratings(texts) or _parse_numbered_names(texts)


def _parse_ordinal_word(text: str) -> SortKey | None:
    """Parse a month, a weekday or a level such as "low", any of which may be abbreviated."""
    text = text.lower().removesuffix(".")
    for words in (MONTH_NAMES.split(), WEEKDAY_NAMES.split(), _ORDINAL_LEVELS):
        for index, word in enumerate(words):
            if len(text) >= 3 and word.startswith(text):
                return (index,)
    return None


def _parse_period(text: str) -> SortKey | None:
    """Parse a period that is not a date, such as "Mar 24", "Q1-24" or "H1 2024"."""
    match = re.fullmatch(r"([A-Za-z]{3,9}\.?)[ /-](\d\d|\d{4})", text)
    if match and (month := _parse_ordinal_word(match[1])):
        return int(match[2]), *month
    match = re.fullmatch(r"[QH](\d)[ /-](\d\d|\d{4})", text)
    return (int(match[2]), int(match[1])) if match else None


def _parse_range(text: str) -> SortKey | None:
    """Parse a numeric range, such as "18-25", "(0.1, 0.2]", "under 18" or "65+"."""
    text = re.sub(r"(?<=\d),(?=\d{3}\b)|[$€£]", "", text)
    bounds = [float(bound) for bound in re.findall(_RANGE_BOUND_PATTERN, text)]
    if not 1 <= len(bounds) <= 2 or re.sub(
        f"{_RANGE_BOUND_PATTERN}|{_RANGE_SYNTAX_PATTERN}", "", text.lower()
    ):
        return None
    if len(bounds) == 1 and re.search("[<≤]|under|below|less|-inf", text.lower()):
        return bounds[0], -math.inf
    return bounds[0], bounds[-1]


def _parse_ratings(texts: list[str]) -> list[SortKey] | None:
    """Parse credit ratings that share one rating scale, such as "BBB-", "Baa2" or "C4"."""
    matches = [re.fullmatch(r"([A-Za-z]{1,3})([+-]?|\d)", text) for text in texts]
    for ratings in _RATING_SCALES:
        if all(match and match[1] in ratings for match in matches):
            return [
                (ratings.index(rating), int(notch) if notch.isdigit() else _NOTCH_OFFSETS[notch])
                for rating, notch in (match.groups() for match in matches if match)
            ]
    return None


def _parse_numbered_names(texts: list[str]) -> list[SortKey] | None:
    """Parse names that differ only in their numbers, such as "week 9" and "week 10"."""
    if len({re.sub(r"\d+", "0", text) for text in texts}) > 1:
        return None
    keys: list[SortKey] = [tuple(map(float, re.findall(r"\d+", text))) for text in texts]
    # Several numbers must start with a year, as in 2024Q3: the order of 03/04/2024 is ambiguous.
    return keys if all(len(key) == 1 or (key and key[0] > 1000) for key in keys) else None
