"""Detecting rows of totals, which would otherwise be accepted as observations.

For example, a row of averages is indistinguishable from a score with a soft label.
`check_no_totals_row` checks the last row of a table, and `check_no_subtotal_rows` checks every row
of a table of counts.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import permutations

import numpy as np
import polars as pl

from calibrant.exceptions import DataFileError
from calibrant.io.cells import is_non_text_dtype, parse_numbers
from calibrant.io.table import Batch, quote_value

# Bounds on the cost of the subtotal search.
MAX_SUBTOTAL_SEARCH_ROWS = 1 << 16
_MAX_REQUESTED_COLUMNS, _MAX_MARKER_COLUMNS, _MAX_CANDIDATE_ROWS = 8, 30, 20

_MIN_ROWS_ABOVE_TOTAL = 10  # with fewer, the last row too often equals their mean by coincidence
_MIN_COUNT_FOR_RATES = 10  # with fewer cases, rates too often agree by coincidence

_OVERRIDE_ADVICE = " or, if every row is an observation, pass --no-totals"
_TOTAL_MARKER_PATTERN = re.compile(
    r"\W*((grand|overall) )?(totals?|totale|totaal|sum|summe|somme|gesamt|average|avg|mean)\W*",
    re.IGNORECASE,
)
_SUBTOTAL_MARKER_PATTERN = (
    r"(?i)\b(sub|grand)?tota(l|ls|le|les|al|lt|ux)\b|summe|gesamt|合计|总计|小计|合計|小計|итого|всего"
    r"|^\W*(all|alle|overall|sum|somme|tous|todos|combined|average|mean)(\b|_)|__all__|_total\b"
)
_BLANK_PATTERN = r"(?i)^(|na|nan|null|none|\\n|[-*.])$"


def check_no_totals_row(
    batch: Batch, last_row: Sequence[str], read_column: Callable[[int], pl.Series]
) -> None:
    """Raise if the table's last row, whose cells are `last_row`, aggregates the other rows.

    A marker word is not sufficient, since Total is also a company name. The word must be unique in
    `read_column(column_index)`, and the row must have an empty cell or a column's sum or mean.
    Without a marker word, each of two or more requested columns must end in its sum or mean.
    """
    table = batch.table
    marker_indices = (i for i, cell in enumerate(last_row) if _TOTAL_MARKER_PATTERN.fullmatch(cell))
    index = next(marker_indices, None)
    if (
        index is not None
        and (read_column(index) == last_row[index]).sum() == 1
        and (
            not all(map(str.strip, last_row))
            or any(_is_column_total(cells, table.decimal) for cells in batch.cells)
        )
    ):
        reason = "marks a row of totals"
    elif (
        batch.cells.width > 1
        and batch.cells.height > _MIN_ROWS_ABOVE_TOTAL
        and all(_is_column_total(cells, table.decimal) for cells in batch.cells)
    ):
        index, reason = next(iter(table.column_indices.values())), "aggregates the rows above"
    else:
        return
    raise DataFileError(
        f"{table.format_location(batch.line_numbers[-1])}, column "
        f"{quote_value(table.columns[index])}: {quote_value(last_row[index])} {reason}, and is not "
        f"an observation; delete that row{_OVERRIDE_ADVICE}"
    )


def _is_column_total(cells: pl.Series, decimal: str | None) -> bool:
    """Return whether the last cell is unique, and is the rounded sum or mean of the other cells."""
    values = parse_numbers(cells, decimal)[0]
    other_values, last_value = values[:-1].drop_nulls(), values[-1]
    if last_value is None or len(other_values) < 2 or last_value in other_values:
        return False
    total = float(other_values.sum())
    decimals = next((n for n in range(9) if round(last_value, n) == last_value), 9)
    return any(
        abs(last_value - aggregate) <= 0.5 * 10.0**-decimals
        for aggregate in (total, total / len(other_values))
    )


def check_no_subtotal_rows(batch: Batch, read_all_columns: Callable[[], pl.DataFrame]) -> None:
    """Raise if a row of `batch`, which must be an entire table, aggregates other rows.

    To avoid false positives, three conditions must hold: a word or a blank cell marks the row, its
    count is the sum of other rows' counts, and its events are the sum of the same rows' events.
    """
    if (
        not 3 <= batch.cells.width <= _MAX_REQUESTED_COLUMNS
        or not 3 <= batch.cells.height <= MAX_SUBTOTAL_SEARCH_ROWS
    ):
        return
    scores, *other_columns = batch.cells
    numeric_columns = [_to_finite_floats(column, batch.table.decimal) for column in other_columns]
    pairs = [pair for pair in permutations(numeric_columns, 2) if _is_count_event_pair(*pair)]
    if not pairs:
        return
    # A row without a score is dropped later, so it is not a candidate.
    has_score = ~np.isnan(_to_finite_floats(scores, batch.table.decimal))
    text_columns = [
        column.cast(pl.String).str.strip_chars().fill_null("")
        for column in read_all_columns().get_columns()[:_MAX_MARKER_COLUMNS]
        if not is_non_text_dtype(column.dtype)
    ]
    column_codes = [column.rank("dense").to_numpy() for column in text_columns]
    for column in text_columns:
        for is_marked in _iter_marker_masks(column):
            candidate_rows = np.flatnonzero(is_marked & has_score)[:_MAX_CANDIDATE_ROWS].tolist()
            subtotal_rows = [
                row
                for row in candidate_rows
                if any(
                    _is_subtotal_row(row, group_mask, *pair)
                    for group_mask in _iter_group_masks(row, is_marked, column_codes)
                    for pair in pairs
                )
            ]
            # If most of the marked rows are not subtotals, the marker has another meaning.
            if subtotal_rows and 2 * len(subtotal_rows) >= len(candidate_rows):
                marker = column[subtotal_rows[0]]
                raise batch.table.build_error(
                    f"{quote_value(marker) if marker else 'an empty cell'} marks a row of totals, "
                    "whose count and events are sums of other rows; delete each such row"
                    f"{_OVERRIDE_ADVICE}",
                    batch.line_numbers[subtotal_rows[0]],
                )


def _to_finite_floats(column: pl.Series, decimal: str | None) -> np.ndarray:
    """Parse `column`, with NaN for each cell that is not a finite number."""
    if is_non_text_dtype(column.dtype):
        return np.full(len(column), np.nan)
    values = parse_numbers(column.cast(pl.String), decimal)[0].to_numpy()
    return np.where(np.isfinite(values), values, np.nan)


def _is_count_event_pair(counts: np.ndarray, events: np.ndarray) -> bool:
    """Return whether `events` could be event counts or rates for `counts`, excluding 0/1 labels."""
    if (counts < 0).any() or (events < 0).any() or (events > np.fmax(counts, 1)).any():
        return False
    is_rate = ((events > 0) & (events < 1)).any() and (counts >= _MIN_COUNT_FOR_RATES).any()
    return bool(is_rate or (events > 1).any())


def _iter_marker_masks(column: pl.Series) -> Iterator[np.ndarray]:
    """Yield masks of the marker words, the blanks and the non-numeric cells, if at most half."""
    is_blank = column.str.contains(_BLANK_PATTERN)
    for mask in (
        column.str.contains(_SUBTOTAL_MARKER_PATTERN),
        is_blank,
        ~is_blank & ~column.str.contains(r"\d"),
    ):
        if 0 < mask.sum() <= len(column) / 2:
            yield mask.to_numpy()


def _iter_group_masks(
    row: int, is_marked: np.ndarray, column_codes: list[np.ndarray]
) -> Iterator[np.ndarray]:
    """Yield masks of the groups of unmarked rows that `row` may aggregate.

    The groups are all such rows, the run directly above, the run directly below, the rows that
    equal `row` in one column, and the intersection of the latter.
    """
    is_unmarked, run_ids = ~is_marked, np.cumsum(is_marked)
    yield is_unmarked
    yield from (is_unmarked & (run_ids == run_ids[row] + offset) for offset in (-1, 0))
    masks = [mask for codes in column_codes if (mask := is_unmarked & (codes == codes[row])).any()]
    yield from masks
    if len(masks) > 1:
        yield np.logical_and.reduce(masks)


def _is_subtotal_row(
    row: int, group_mask: np.ndarray, counts: np.ndarray, events: np.ndarray
) -> bool:
    """Return whether the count and the events of `row` aggregate the rows in `group_mask`."""
    group_counts, total = counts[group_mask], counts[row]
    if (group_counts > 0).sum() < 2 or not np.isclose(np.nansum(group_counts), total, rtol=1e-9):
        return False
    if (events > 1).any():
        return bool(np.isclose(np.nansum(events[group_mask]), events[row], rtol=1e-9))
    # The tolerance is one unit in the last decimal, since the group's rates are rounded too.
    decimals = next((n for n in range(2, 9) if round(events[row], n) == events[row]), 9)
    rate = np.nansum(events[group_mask] * group_counts) / total
    return bool(total >= _MIN_COUNT_FOR_RATES and abs(rate - events[row]) <= 10.0**-decimals)
