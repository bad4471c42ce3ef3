"""The `--labels` option: joining labels from other files to the scores, by id or by position.

The labels are loaded into memory, and the scores are streamed. Ids are normalized in the same way
as segment keys, but are never rounded.
"""

import re
import shlex
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from decimal import Context, Decimal
from functools import cached_property
from typing import NoReturn

import numpy as np
import polars as pl

from calibrant.exceptions import DataFileError
from calibrant.io.cells import is_non_text_dtype, read_numeric_column
from calibrant.io.dataset import LABEL_FILE_SUFFIX, ColumnSpec
from calibrant.io.follow_up import has_timedeltas, normalize_time_text
from calibrant.io.header import normalize_name
from calibrant.io.labels import read_id_cells
from calibrant.io.sources import FileSet
from calibrant.io.table import Batch, DecodingRisk, Table, quote_value
from calibrant.validation.categories import NUMBER_PATTERN, normalize_key
from calibrant.validation.dropped_rows import UNMATCHED_LABEL

# Most ids are already normalized, and skip the per-row Python call: those that match the first
# pattern and not the second.
_NORMALIZED_ID_PATTERN = r"^(0|[1-9][0-9]*|[A-Za-z_][!-~]*|[0-9a-f]{8}-[0-9a-f-]{27})$"
_KEYWORD_PATTERN = r"(?i)^(nan|true|false)$"
_DUPLICATE_ID_MESSAGE = (
    "is a duplicate id; keep one row per id, or pass --on with a column of unique ids"
)

type TableSource = FileSet | JoinedFileSet


class JoinedFileSet:
    """Score files and label files that are read as one table.

    `columns` has the names under which to request its cells. A column that is not part of the
    outcome is read from the score files, unless only the label files have it. If `on` is None, rows
    are matched by position.
    """

    keep_unmatched_rows = False
    """If True, a score row without a label row is kept, with nulls, as in a left join."""

    def __init__(
        self, scores: FileSet, labels: FileSet, columns: ColumnSpec, on: str | None
    ) -> None:
        self.name, self._score_files, self._label_files, self._on = scores.name, scores, labels, on
        id_names = [] if on is None else [on]
        score_header = _read_header(scores, [*columns.score, *id_names])
        label_header = _read_header(
            labels, [*(columns.label or columns.event_time_names), *id_names]
        )
        outcome_names = [*columns.duration_names, *columns.event_time_names]
        other_names = replace(columns, label=()).all_names
        # A submission file and its solution file often use the same names for scores and labels.
        label_names = [
            name + LABEL_FILE_SUFFIX if name in other_names else name for name in columns.label
        ]
        self.columns = replace(columns, label=label_names)
        self.label_file_columns = dict(zip(label_names, columns.label, strict=True)) | {
            name: name
            for name in other_names
            if normalize_name(name) in label_header
            and (name in outcome_names or normalize_name(name) not in score_header)
        }
        """Maps each requested name that is read from the label files to its name there."""
        if on is None:
            _check_unambiguous_file_order(scores, labels)
            self._id_columns = _find_candidate_id_columns(score_header, label_header, columns)
        else:
            self._id_columns = {on: on}

        names = list(dict.fromkeys([*self.label_file_columns.values(), *self._id_columns.values()]))
        batches = [batch for table in labels.iter_tables(names) for batch in table.iter_batches()]
        if not any(batch.row_count for batch in batches):
            raise DataFileError(f"{labels.name}: no rows follow the header")
        risks = (batch.table.get_decoding_risk(names[0]) for batch in batches)
        self.label_decoding_risk = next(filter(None, risks), None)
        self._label_cells = pl.concat(
            map(self._read_label_cells, batches), how="vertical_relaxed", rechunk=True
        )
        self._id_indexes = {
            score_name: index
            for score_name, label_name in self._id_columns.items()
            if (index := self._build_id_index(batches, label_name)) is not None
        }
        self._reset_matches()
        # A label file that has an event time in every row lists only the rows with an event.
        self.keep_unmatched_rows = any(
            name in self.label_file_columns
            and not normalize_time_text(self._label_cells[name]).has_nulls()
            for name in columns.event_time_names
        )

    def _reset_matches(self) -> None:
        self._is_matched = np.zeros(self._label_cells.height, bool)
        self._score_row_count = self._dropped_score_count = 0

    def _read_label_cells(self, batch: Batch) -> pl.DataFrame:
        """Select `label_file_columns`, and parse numbers with the label file's decimal mark."""
        event_names = self.columns.label if self.columns.has_event_counts else ()
        numeric_names = [self.columns.weight, self.columns.counts, *event_names]
        numeric_names += [
            name
            for name in self.columns.duration_names
            if name in self.label_file_columns and not has_timedeltas(batch.cells[name])
        ]
        return pl.DataFrame(
            {
                alias: read_numeric_column(batch, name)
                if alias in numeric_names
                else batch.cells[name]
                for alias, name in self.label_file_columns.items()
            }
        )

    def _build_id_index(self, batches: list[Batch], name: str) -> IdIndex | None:
        """Index the column `name`. Without `--on`, return None unless it has unique scalars."""
        if self._on is None and is_non_text_dtype(batches[0].cells[name].dtype):
            return None
        keys = pl.concat([_read_id_keys(batch, name) for batch in batches])
        is_duplicate = keys.is_not_null() & ~keys.is_first_distinct()
        if self._on is None and is_duplicate.any():
            return None
        for batch in batches:
            batch.raise_if_invalid(is_duplicate.head(batch.row_count), _DUPLICATE_ID_MESSAGE)
            is_duplicate = is_duplicate.slice(batch.row_count)
        return IdIndex(keys)

    def get_progress(self, batch: Batch) -> float:
        """Return the fraction of the score files that has been read, up to the end of `batch`."""
        return self._score_files.get_progress(batch)

    def iter_tables(self, names: Sequence[str]) -> Iterator[Table]:
        """Yield each score file as a table whose batches include the label columns."""
        label_row_count, label_file_name = self._label_cells.height, self._label_files.name
        self._reset_matches()
        names = [name for name in names if name not in self.label_file_columns]
        for table in self._score_files.iter_tables(
            list(dict.fromkeys([*names, *self._id_indexes]))
        ):
            yield _JoinedTable(table, self, label_file_name)
        if self._on is None and self._score_row_count != label_row_count:
            raise DataFileError(
                f"{self.name} has {self._score_row_count:,} rows and {label_file_name} has "
                f"{label_row_count:,}, so they cannot be matched by position; pass an id column of "
                "both files with --on COL"
            )
        if self._score_row_count and not self._is_matched.any():
            raise DataFileError(
                f"no {quote_value(self._on)} of {self.name} is in {label_file_name}; pass --on "
                "with a column whose ids are in both files"
            )

    @property
    def unmatched_counts(self) -> dict[str, int]:
        """The numbers of score rows and label rows that the latest pass dropped, by reason."""
        return {
            "unmatched_id": self._dropped_score_count,
            UNMATCHED_LABEL: int(np.count_nonzero(~self._is_matched)),
        }

    def join_batch(self, batch: Batch) -> Batch:
        """Join a `batch` of a score file to the matching rows of the label files."""
        label_rows = (
            self._match_by_position(batch)
            if self._on is None
            else self._match_by_id(batch, self._on)
        )
        self._score_row_count += len(label_rows)
        has_match = label_rows >= 0
        self._is_matched[label_rows[has_match]] = True
        if not self.keep_unmatched_rows:
            self._dropped_score_count += int(np.count_nonzero(~has_match))
            batch, label_rows = batch.take(np.flatnonzero(has_match)), label_rows[has_match]
        label_cells = self._label_cells[pl.Series(label_rows).replace(-1, None)]
        return replace(batch, cells=batch.cells.with_columns(label_cells.get_columns()))

    def _match_by_id(self, batch: Batch, name: str) -> np.ndarray:
        """Return the index of the label row for each row of `batch`, or -1."""
        rows = self._id_indexes[name].find_rows(_read_id_keys(batch, name))
        if self.columns.groups is None:  # rows that share a label are not independent
            is_duplicate = self._is_matched[rows] | ~pl.Series(rows).is_first_distinct().to_numpy()
            batch.raise_if_invalid(
                pl.Series(name, is_duplicate & (rows >= 0)),
                f"{_DUPLICATE_ID_MESSAGE}; if several scores share one label, pass --groups "
                f"{shlex.quote(name)}",
            )
        return rows

    def _match_by_position(self, batch: Batch) -> np.ndarray:
        """Return the index of each label row, or -1. Raise if an id column contradicts it."""
        rows = self._score_row_count + np.arange(batch.row_count)
        for name, index in self._id_indexes.items():
            if is_non_text_dtype(batch.cells[name].dtype):
                continue
            rows_by_id = index.find_rows(_read_id_keys(batch, name))
            if 2 * np.count_nonzero(rows_by_id >= 0) > len(rows):
                advice = f"join them with --on {shlex.quote(name)}"
                if normalize_name(label_name := self._id_columns[name]) != normalize_name(name):
                    advice = f"drop its column {quote_value(label_name)}, or rename it and {advice}"
                batch.raise_if_invalid(
                    pl.Series(name, (rows_by_id >= 0) & (rows_by_id != rows)),
                    f"is in another row of {self._label_files.name}; {advice}",
                )
        return np.where(rows < len(self._is_matched), rows, -1)


class _JoinedTable(Table):
    """A score file whose batches include the columns from the label files."""

    def __init__(self, score_table: Table, files: JoinedFileSet, label_file_name: str) -> None:
        super().__init__(score_table.source)
        self._score_table, self._files, self._label_file_name = score_table, files, label_file_name
        self.columns, self.column_indices = score_table.columns, score_table.column_indices
        self.decimal = score_table.decimal
        self.has_ambiguous_decimal_point = score_table.has_ambiguous_decimal_point

    def iter_batches(self) -> Iterator[Batch]:
        return (
            replace(self._files.join_batch(batch), table=self)
            for batch in self._score_table.iter_batches()
        )

    def iter_full_batches(self) -> NoReturn:
        raise NotImplementedError("commands that write a table do not accept --labels")

    def get_decoding_risk(self, name: str) -> DecodingRisk | None:
        if name in self._files.label_file_columns:
            return self._files.label_decoding_risk
        return self._score_table.get_decoding_risk(name)

    def format_location(self, line: int | None = None, name: str | None = None) -> str:
        if name is None or name not in self._files.label_file_columns:
            return self._score_table.format_location(line, name)
        column = quote_value(self._files.label_file_columns[name])
        row = "" if line is None else f", in the row for {self._score_table.format_location(line)}"
        return f"{self._label_file_name}, column {column}{row}"


def _read_header(files: FileSet, names: list[str]) -> dict[str, str]:
    """Map the first file's normalized column names to the original ones, or to "" if duplicated."""
    columns = next(files.iter_tables(names)).columns
    counts = Counter(map(normalize_name, columns))
    return {
        normalize_name(name): name if counts[normalize_name(name)] == 1 else "" for name in columns
    }


def _find_candidate_id_columns(
    score_header: dict[str, str], label_header: dict[str, str], columns: ColumnSpec
) -> dict[str, str]:
    """Map unused columns of the score files to label-file columns that may have the same ids.

    Columns are paired by name or, if the files have no name in common, the first with the first.
    """
    requested_keys = set(map(normalize_name, columns.all_names))
    pairs = [(key, key) for key in label_header if key in score_header]
    pairs = pairs or [(next(iter(score_header), ""), next(iter(label_header), ""))]
    return {
        score_header[score_key]: label_header[label_key]
        for score_key, label_key in pairs
        if score_header.get(score_key)
        and label_header.get(label_key)
        and requested_keys.isdisjoint([score_key, label_key])
    }


def _check_unambiguous_file_order(scores: FileSet, labels: FileSet) -> None:
    """Raise if the files' lexicographic and numeric orders differ, as for part 10 and part 2.

    The rows of the other file set could be in either order.
    """
    if len(scores.sources) == len(labels.sources):
        return
    for files in (scores, labels):
        names = [source.name for source in files.sources]
        padded_names = [re.sub(r"\d+", lambda digits: digits[0].zfill(20), name) for name in names]
        if names == sorted(names) and padded_names != sorted(padded_names):
            raise DataFileError(
                f"the files of {files.name} sort differently by name and by number, so their rows "
                "cannot be matched by position; pass an id column with --on COL, or pad the "
                "numbers with zeros"
            )


class IdIndex:
    """Maps id keys to row indices, by exact match and then by numeric value."""

    def __init__(self, keys: pl.Series) -> None:
        self._keys, self._exact_index = keys, _SortedKeyIndex(keys)

    @cached_property
    def _numeric_index(self) -> _SortedKeyIndex:
        return _SortedKeyIndex(_normalize_ids(self._keys, _normalize_number))

    def find_rows(self, keys: pl.Series) -> np.ndarray:
        """Return the index of the only row that matches each of `keys`, or -1."""
        rows = self._exact_index.find_rows(keys)
        if len(unmatched_indices := np.flatnonzero(rows < 0)):
            numeric_keys = _normalize_ids(keys.gather(unmatched_indices), _normalize_number)
            rows[unmatched_indices] = self._numeric_index.find_rows(numeric_keys)
        return rows


class _SortedKeyIndex:
    """Binary search on the keys that occur once. A join would hash them again for every batch."""

    def __init__(self, keys: pl.Series) -> None:
        frame = keys.rename("key").to_frame().with_row_index("row")
        frame = frame.filter(keys.is_not_null() & keys.is_unique()).sort("key").rechunk()
        self._keys, self._rows = frame["key"], frame["row"].to_numpy().astype(np.int64)

    def find_rows(self, keys: pl.Series) -> np.ndarray:
        if self._keys.is_empty() or keys.is_empty():
            return np.full(len(keys), -1)
        indices = self._keys.search_sorted(keys.fill_null("")).clip(0, len(self._keys) - 1)
        has_match = (self._keys.gather(indices) == keys).fill_null(False).to_numpy()
        return np.where(has_match, self._rows[indices.to_numpy()], -1)


def _read_id_keys(batch: Batch, name: str) -> pl.Series:
    """Return the normalized ids in the column `name`, null where missing."""
    cells = batch.cells[name]
    if cells.dtype.is_float():
        batch.raise_if_invalid(
            cells.fill_nan(None).abs() >= 2.0 ** (53 if cells.dtype == pl.Float64 else 24),
            "is too large for an exact floating-point id; store ids as integers or text",
        )
    return _normalize_ids(read_id_cells(batch, name), normalize_key)


def _normalize_ids(ids: pl.Series, normalize: Callable[[str], object]) -> pl.Series:
    """Apply `normalize` to those `ids` that it could change."""
    indices = (
        ~ids.str.contains(_NORMALIZED_ID_PATTERN) | ids.str.contains(_KEYWORD_PATTERN)
    ).arg_true()
    if indices.is_empty():
        return ids
    keys = pl.Series([normalize(text) for text in ids.gather(indices)], dtype=pl.String)
    return ids.clone().scatter(indices, keys)


def _normalize_number(key: str) -> str:
    """Return the canonical decimal form of a numeric `key`, unrounded: 007 and 7e0 become 7."""
    if not re.fullmatch(NUMBER_PATTERN, key):
        return {"false": "0", "true": "1"}.get(key, key)
    return format(Decimal(key).normalize(Context(prec=100)), "f")
