"""Finding a table's header: the first row that contains all the requested column names."""

import difflib
import fnmatch
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import NamedTuple

from calibrant.exceptions import DataFileError
from calibrant.io.table import quote_value
from calibrant.validation.errors import format_list
from calibrant.validation.number_parsing import MISSING_NUMBER_MARKERS

MAX_HEADER_SEARCH_ROWS = 1000
MAX_COLUMNS = 100_000

_NUMBER_PATTERN = re.compile(r"\s*([+-]?(?:\d+(?:[.,]\d*)?|[.,]\d+)(?:[eE][+-]?\d+)?)\s*%?\s*")
_NO_HEADER_ADVICE = "if the file has no header, add --no-header and name the columns 1, 2, 3, ..."
_format_column_names = partial(format_list, formatter=quote_value, max_items=12, style="count")


@dataclass(frozen=True)
class HeaderCandidate:
    """A row that may be the header. A line of delimited text has one candidate per separator."""

    cells: list[str]
    line_number: int | None = None
    separator: str = ""
    end_offset: int = 0


class Header(NamedTuple):
    """The header row, each requested name's column index, and a duplicated name's other indices."""

    row: HeaderCandidate
    column_indices: dict[str, int]
    duplicate_columns: dict[str, list[int]]


def normalize_name(name: str) -> str:
    """Normalize the Unicode form, case, whitespace and underscores of a column `name`.

    >>> normalize_name(" Prob1  Outcome") == normalize_name("prob1_outcome")
    True
    """
    text = unicodedata.normalize("NFKC", name).replace("\ufeff", "").replace("_", " ")
    return " ".join(text.casefold().split())


def parse_number(cell: str) -> float | None:
    """Parse `cell` as a number with either decimal mark, or return None."""
    match = _NUMBER_PATTERN.fullmatch(cell)
    return float(match[1].replace(",", ".")) if match else None


def is_glob_pattern(name: str) -> bool:
    return "*" in name or "?" in name


def match_column_names(rows: Sequence[HeaderCandidate], name: str) -> list[str]:
    """Return the cells of the header among `rows` that match the glob pattern `name`.

    The result is `[name]` if `name` is not a pattern, is itself a cell, or matches nothing. Names
    that differ only in their digits are sorted numerically. The calibrated copy of another match is
    excluded.

    >>> rows = [HeaderCandidate(["P results"]), HeaderCandidate(["p_10", "p_9", "y"])]
    >>> match_column_names(rows, "p_*")
    ['p_9', 'p_10']
    """
    if not is_glob_pattern(name) or any(
        normalize_name(name) in map(normalize_name, row.cells) for row in rows
    ):
        return [name]
    # Brackets are literal, as in probs[0], rather than a character class.
    pattern = re.compile(fnmatch.translate(normalize_name(name).replace("[", "[[]")))
    matches_by_row = [
        dict.fromkeys(
            cell.strip()
            for cell in row.cells
            if cell.strip() and pattern.match(normalize_name(cell))
        )
        for row in rows
    ]
    # A single match may be a title or an unsplit line, so a row with several takes precedence.
    multiple_matches = (matches for matches in matches_by_row if len(matches) > 1)
    names = list(next(chain(multiple_matches, filter(None, matches_by_row)), [name]))
    names = _drop_calibrated_copies(names, name)
    if len({re.sub(r"\d+", "0", name) for name in names}) > 1:
        return names
    return sorted(names, key=lambda name: [int(digits) for digits in re.findall(r"\d+", name)])


def _drop_calibrated_copies(names: list[str], pattern: str) -> list[str]:
    """Exclude the columns that `apply` derived from others in `names`, the matches of `pattern`.

    Raise if the second half of `names` repeats the first with another suffix, as from `--suffix`.
    """
    name_set = set(names)
    names = [
        name
        for name in names
        if not (match := re.fullmatch(r"((.+?)(\[\d+\])?)_calibrated", name))
        or name_set.isdisjoint(match.group(1, 2))
    ]
    originals, copies = (
        sorted(half, key=lambda name: (len(name), name))
        for half in (names[: len(names) // 2], names[len(names) // 2 :])
    )
    if len(originals) > 1:
        suffix = copies[0].removeprefix(originals[0])
        if copies == [name + suffix for name in originals]:
            raise DataFileError(
                f"{quote_value(pattern)} matches {_format_column_names(originals)}, and each again "
                f"with the suffix {quote_value(suffix)}, which may be its calibrated copy; list "
                "the columns by name, separated by commas"
            )
    return names


def find_header(
    rows: Iterable[HeaderCandidate], names: Sequence[str], file_name: str, is_declared: bool = False
) -> Header:
    """Return the first of `rows` that contains all `names`, after expanding glob patterns.

    Unless the user declared that there is a header, raise if that row looks like data.
    """
    if any(map(is_glob_pattern, names)):
        rows = list(rows)
        names = [match for name in names for match in match_column_names(rows, name)]
    required_names, remaining_rows = set(map(normalize_name, names)), iter(rows)
    skipped_rows: list[HeaderCandidate] = []
    for row in remaining_rows:
        if required_names <= set(map(normalize_name, row.cells)):
            line = row.line_number
            location = file_name if line is None else f"{file_name}, line {line}"
            header = _build_header(row, names, location)
            if not is_declared:
                _check_not_data_row(header, skipped_rows, remaining_rows, location)
            return header
        if any(map(normalize_name, row.cells)):
            skipped_rows.append(row)
    if not skipped_rows:
        raise DataFileError(f"{file_name} is empty")
    best_row = max(
        skipped_rows,
        key=lambda row: (
            len(required_names & set(map(normalize_name, row.cells))),
            sum(map(_is_word, row.cells)),
        ),
    )
    may_lack_header = all(map(str.isdigit, names)) or not any(map(_is_word, best_row.cells))
    advice = (
        f"; {_NO_HEADER_ADVICE}" if may_lack_header and best_row.line_number is not None else ""
    )
    raise DataFileError(f"{file_name} {_describe_missing_column(best_row.cells, names)}{advice}")


def build_numbered_header(
    first_row: HeaderCandidate, names: Sequence[str], file_name: str
) -> Header:
    """Build the header 1, 2, 3, ... for a headerless file whose data starts with `first_row`."""
    column_count = len(first_row.cells)
    row = replace(first_row, cells=[str(i + 1) for i in range(column_count)], line_number=None)
    for name in names:
        if not set(match_column_names([row], name)) <= set(row.cells):
            raise DataFileError(
                f"{file_name} has no column {quote_value(name)}; with --no-header, its columns are "
                f"1 to {column_count}"
            )
    return find_header([row], names, file_name)


def _is_word(cell: str) -> bool:
    return cell.strip()[:1].isalpha()


def _build_header(row: HeaderCandidate, names: Sequence[str], location: str) -> Header:
    """Locate `names` in `row`. An exact match takes precedence over a normalized match."""
    indices_by_name = defaultdict(list)
    for i, cell in enumerate(row.cells):
        indices_by_name[normalize_name(cell)].append(i)
    header = Header(row, {}, {})
    for name in names:
        indices = indices_by_name[normalize_name(name)]
        exact_indices = [i for i in indices if row.cells[i].strip() == name.strip()]
        header.column_indices[name], *duplicate_indices = exact_indices or indices
        if duplicate_indices:
            header.duplicate_columns[name] = duplicate_indices
    if len(set(header.column_indices.values())) < len(names):
        raise DataFileError(
            f"{location}: a column is selected more than once among {_format_column_names(names)}"
        )
    return header


def _describe_missing_column(cells: list[str], names: Sequence[str]) -> str:
    """Describe the first of `names` that is not in `cells`, as the predicate of a message."""
    if any("\0" in cell for cell in cells):
        return "is not text in a known encoding; pass --encoding, or save it as UTF-8"
    columns = {normalize_name(cell): cell.strip() for cell in cells if cell.strip()}
    missing_name = next(name for name in names if normalize_name(name) not in columns)
    prefix = f"has no column {quote_value(missing_name)}"
    # The candidates are limited, because difflib's time is quadratic in the string length.
    candidates = [name for name in columns if len(name) <= 200][:5000]
    if matches := difflib.get_close_matches(normalize_name(missing_name), candidates):
        suggestions = _format_column_names([columns[name] for name in matches])
        return f"{prefix}; similar names are: {suggestions}"
    return f"{prefix}; its columns are: {_format_column_names([*columns.values()])}"


def _check_not_data_row(
    header: Header,
    rows_above: Iterable[HeaderCandidate],
    rows_below: Iterable[HeaderCandidate],
    location: str,
) -> None:
    """Raise if numeric names matched a data row, since the rows up to it would be dropped."""
    row = header.row
    numeric_indices = [
        i for i in header.column_indices.values() if parse_number(row.cells[i]) is not None
    ]
    if not numeric_indices or row.line_number is None:
        return
    cells_above, cells_below = (
        [other.cells for other in rows if other.separator == row.separator and any(other.cells)]
        for rows in (rows_above, rows_below)
    )
    if not is_numeric_header(row.cells, numeric_indices, cells_above, cells_below):
        raise DataFileError(
            f"{location}: {_format_column_names(row.cells)} looks like a row of data; "
            f"{_NO_HEADER_ADVICE} If it is the header, add --header"
        )


def is_numeric_header(
    row: list[str],
    numeric_indices: Sequence[int],
    rows_above: list[list[str]],
    rows_below: list[list[str]],
) -> bool:
    """Return whether `row` is a header rather than data, by comparison with the other rows.

    `numeric_indices` are the indices in `row` of the requested names that are numbers.

    >>> is_numeric_header(["2023", "1"], [0], [], [["0.3", "0"], ["0.6", "1"]])
    True
    >>> is_numeric_header(["1", "0"], [0], [], [["0.3", "0"], ["0.6", "1"]])
    False
    """
    if any(
        len(cells) == len(row) and all(parse_number(cells[i]) is not None for i in numeric_indices)
        for cells in rows_above
    ):
        return False
    # Cells are aligned on the right, because R's rows start with a name that the header lacks.
    rows_below = [cells[-len(row) :] for cells in rows_below if len(cells) - len(row) in (0, 1)]
    columns = [list(filter(_has_value, column)) for column in zip(*rows_below, strict=True)]
    is_consecutive = any(row == [str(start + i) for i in range(len(row))] for start in (0, 1))
    if not columns:
        return is_consecutive
    if not row[0].strip() and len(columns[0]) == len(rows_below) == len(set(columns[0])):
        return True  # an unnamed pandas index
    if is_consecutive and row not in rows_below:
        # The row "0,1" could also be a label and a score, unless a column has no integer cell.
        return len(row) > 2 or any(not any(map(str.isdigit, column)) for column in columns)
    return any(
        _is_outlier(cell, column, i in numeric_indices)
        for i, (cell, column) in enumerate(zip(row, columns, strict=True))
    )


def _has_value(cell: str) -> bool:
    return cell.strip().lower() not in MISSING_NUMBER_MARKERS


def _is_outlier(cell: str, column: Sequence[str], check_range: bool) -> bool:
    """Return whether `cell` is implausible in `column`, by its type or, optionally, its range."""
    if not column or not _has_value(cell) or cell in column:
        return False
    value, values = parse_number(cell), [x for x in map(parse_number, column) if x is not None]
    if value is None:
        return len(values) == len(column) or 2 * len(set(column)) <= len(column)
    if not values:
        return True
    min_value, max_value = min(values), max(values)
    margin = max(max_value - min_value, 1)
    return check_range and not min_value - margin <= value <= max_value + margin
