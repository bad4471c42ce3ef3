"""Reading label, segment and event-count columns.

A label may be a number, a boolean word such as Yes or TRUE, or a class name, in any letter case.
With `--events`, each row of events and cases expands to a positive and a negative row with counts.
"""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np
import polars as pl

from calibrant.io.cells import (
    check_unparsed_cells,
    normalize_text,
    parse_numbers,
    read_numeric_column,
    read_text_column,
)
from calibrant.io.dataset import ColumnSpec
from calibrant.io.table import Batch, quote_value
from calibrant.validation.categories import CategoricalColumn
from calibrant.validation.column_names import strip_common_affixes
from calibrant.validation.constants import BOOLEAN_WORDS
from calibrant.validation.labels import find_missing_label_markers, normalize_class_label
from calibrant.validation.number_parsing import MISSING_NUMBER_MARKERS, MISSING_TEXT_MARKERS

INVALID_COUNT_MESSAGE = "is not a valid count; expected a non-negative integer"


class LabelReader:
    """Parses the label columns of `columns` consistently across batches and files.

    The first non-missing labels determine whether labels are numbers or names. A class that is
    passed explicitly, or that a score column is named after, is never a missing value, even if it
    is NA. A marker such as "?" is missing once the other names account for every class.
    """

    def __init__(self, columns: ColumnSpec) -> None:
        score_names, is_one_hot = columns.score, len(columns.label) > 1
        self._class_count = max(len(score_names), 2)
        # With one label column and several score columns, yes and no are ordinary class names.
        self._parse_booleans = is_one_hot or len(score_names) == 1
        spec = columns.follow_up
        event_codes = [] if spec is None else [spec.event_of_interest, *(spec.censored or ())]
        text_codes = [code for code in event_codes if code and not code.lstrip("-").isdigit()]
        explicit_classes = [
            name
            for name in (*columns.classes, columns.pos_label, *text_codes)
            # One-hot classes name columns, so they do not affect which cells are missing.
            if name is not None and not (is_one_hot and name.lower() in MISSING_NUMBER_MARKERS)
        ]
        self._has_explicit_classes = bool(explicit_classes)
        # There may be any number of event codes, so only a rare name among numbers is a typo.
        self._max_typo_ratio = 1 if spec is None else 0.02
        implied_classes = (
            _list_implied_classes(score_names)
            if len(score_names) > 1 and not is_one_hot and not columns.classes
            else []
        )
        explicit_keys = {name.strip().lower() for name in explicit_classes}
        class_keys = (explicit_keys | {name.strip().lower() for name in implied_classes}) - {""}
        self._missing_markers = [word for word in MISSING_TEXT_MARKERS if word not in class_keys]
        self._class_keys, self._seen_keys = class_keys, explicit_keys
        # The classes, such as NA, that would otherwise be parsed as missing numbers.
        self._na_like_classes = [word for word in MISSING_NUMBER_MARKERS if word in class_keys]
        self._force_names = not explicit_keys.isdisjoint(self._na_like_classes)
        # None until it is inferred. The outcomes of event counts are 0 and 1, and are not parsed.
        self._is_numeric: bool | None = (
            True if columns.has_event_counts and not is_one_hot else None
        )
        self._canonical_names: dict[str, str] = {}
        self._is_case_sensitive = self._fold_case = False
        self.binary_label_names: dict[float, str] = {}
        """The boolean words that were parsed as 0 and 1, if any."""

    def read_column(self, batch: Batch, name: str) -> pl.Series:
        """Return the column `name` as numbers or as class names, null where missing."""
        cells = batch.cells[name]
        if cells.null_count() == len(cells):
            return pl.Series(name, dtype=pl.Null).extend_constant(None, len(cells))
        is_boolean = cells.dtype == pl.Boolean
        if self._is_numeric is not False and (cells.dtype.is_numeric() or is_boolean):
            self._is_numeric = True
            if cells.dtype.is_integer() or is_boolean:
                return cells.cast(pl.Int64, strict=False)
            return read_numeric_column(batch, name)
        cells = read_text_column(batch, name)
        if self._is_numeric is None:
            self._infer_label_type(cells, batch.table.decimal)
        if self._is_numeric is False:
            return self._read_names(batch, cells)
        return self._read_numbers(batch, cells)

    def parse_label_option(self, text: str) -> str | float:
        """Convert `text`, a label from the command line, in the same way as the label cells."""
        if not self._is_numeric:
            name = normalize_text(pl.Series([text]))[0]
            if name in ("0", "1") and name not in self._canonical_names:
                # A fit to only yes and no saves the classes 0 and 1, which an update passes here.
                words = (
                    word for word in self._canonical_names if normalize_class_label(word) == name
                )
                name = next(words, name)
            return self._get_canonical_name(name)
        number = self._parse_numeric_labels(pl.Series([text]), ".")[0][0]
        return text if number is None else int(number) if number.is_integer() else number

    def _read_names(self, batch: Batch, cells: pl.Series) -> pl.Series:
        _check_decoded_text(batch, cells)
        unique_cells = cells.drop_nulls().unique().sort()
        texts = normalize_text(unique_cells)
        self._seen_keys |= set(texts.str.to_lowercase())
        markers = set(find_missing_label_markers(self._seen_keys)) - self._class_keys
        if len(self._seen_keys - markers) < self._class_count:
            markers = set(self._missing_markers)
        names = [
            None if name.lower() in markers else self._get_canonical_name(name) for name in texts
        ]
        return cells.replace_strict(unique_cells, pl.Series(names, dtype=pl.String))

    def _read_numbers(self, batch: Batch, cells: pl.Series) -> pl.Series:
        if (integers := cells.cast(pl.Int64, strict=False)).null_count() == 0:
            return integers
        unique_cells = cells.drop_nulls().unique().sort()
        values, is_invalid = self._parse_numeric_labels(unique_cells, batch.table.decimal)
        if (is_class_name := self._mark_na_like_classes(unique_cells)).any():
            batch.raise_if_invalid(
                cells.is_in(unique_cells.filter(is_class_name).to_list()),
                "is a class name, but earlier labels are numbers; list all classes with --classes",
            )
        if is_invalid.any():
            check_unparsed_cells(
                batch,
                cells.is_in(unique_cells.filter(is_invalid).to_list()),
                "is not a numeric or boolean label, unlike the other labels; correct it, or leave "
                "the cell empty",
            )
        for word in normalize_text(unique_cells).str.to_lowercase().filter(values.is_not_null()):
            if word in BOOLEAN_WORDS:
                self.binary_label_names.setdefault(BOOLEAN_WORDS[word], word)
        return cells.replace_strict(unique_cells, values)

    def _infer_label_type(self, cells: pl.Series, decimal: str | None) -> None:
        """Infer from `cells` whether the labels are numbers or names, and how to treat case.

        A minority of non-numeric cells are treated as typos, unless they could be a class.
        """
        unique_cells, counts = cells.drop_nulls().rename("text").value_counts()
        values, is_invalid = self._parse_numeric_labels(unique_cells, decimal)
        has_class_names = self._force_names or self._mark_na_like_classes(unique_cells).any()
        if not has_class_names and not (is_invalid | values.is_not_null()).any():
            return  # all cells are missing
        names = normalize_text(unique_cells)
        names = names.filter(~names.str.to_lowercase().is_in(self._missing_markers))
        lowercase_names = names.str.to_lowercase()
        has_typos = (
            counts.filter(is_invalid).sum()
            < self._max_typo_ratio * float(counts.filter(values.is_not_null()).sum())
            and not self._has_explicit_classes
            and lowercase_names.n_unique() > self._class_count
        )
        self._is_numeric = not has_class_names and (not is_invalid.any() or has_typos)
        # "a" and "A" are distinct classes, as in handwriting, if each has a score column.
        self._is_case_sensitive = self._class_count > 2 and names.n_unique() == self._class_count
        # Score columns follow the sorted order of the classes. If case is not significant, it must
        # not sort "Yes" before "no".
        self._fold_case = (
            lowercase_names.is_in(list(BOOLEAN_WORDS)).all()
            or lowercase_names.n_unique() < names.n_unique()
        )

    def _mark_na_like_classes(self, cells: pl.Series) -> pl.Series:
        """Mark the `cells` that are both a class name and a missing-value marker."""
        return (
            normalize_text(cells)
            .str.to_lowercase()
            .is_in(pl.Series(self._na_like_classes, dtype=pl.String).implode())
        )

    def _parse_numeric_labels(
        self, cells: pl.Series, decimal: str | None
    ) -> tuple[pl.Series, pl.Series]:
        """Apply `parse_numbers`, and parse boolean words as 0 and 1 where they are allowed."""
        values, is_invalid = parse_numbers(cells, decimal)
        if not self._parse_booleans or not is_invalid.any():
            return values, is_invalid
        words = normalize_text(cells).str.to_lowercase()
        booleans = words.replace_strict(BOOLEAN_WORDS, default=None, return_dtype=pl.Float64)
        return values.fill_null(booleans), is_invalid & booleans.is_null()

    def _get_canonical_name(self, name: str) -> str:
        if self._is_case_sensitive:
            return name
        key = name.casefold()
        return self._canonical_names.setdefault(key, key if self._fold_case else name)


def _list_implied_classes(score_names: Sequence[str]) -> list[str]:
    """List the class names that the score columns may be named after."""
    # A word in several column names, such as "na" in na_cat and na_dog, is not a class.
    word_counts = Counter(
        word for name in score_names for word in set(re.split(r"[\W_]+", name.lower()))
    )
    unique_words = [word for word, count in word_counts.items() if count == 1]
    return [*score_names, *strip_common_affixes(score_names), *unique_words]


def read_categorical_cells(batch: Batch, name: str) -> pl.Series:
    """Return a column of categories as strings. `calibrant.validation` normalizes them."""
    cells = read_text_column(batch, name)
    _check_decoded_text(batch, cells)
    return cells


def read_id_cells(batch: Batch, name: str) -> pl.Series:
    """Return a column of ids as strings. They are never output, so they need only stay distinct."""
    cells = read_text_column(batch, name)
    _check_decoded_text(batch, cells, pattern="\ufffd")
    return cells


def build_crossed_column(cells: pl.DataFrame, names: Sequence[str]) -> CategoricalColumn:
    """Combine the string columns `names` into one column whose categories are tuples."""
    columns = []
    for name in names:
        values = cells[name].unique(maintain_order=True)
        codes = cells[name].replace_strict(values, pl.int_range(len(values), eager=True)).to_numpy()
        columns.append(CategoricalColumn((name,), [(value,) for value in values.to_list()], codes))
    return CategoricalColumn.from_columns(columns)


def _check_decoded_text(batch: Batch, cells: pl.Series, pattern: str | None = None) -> None:
    """Raise for a cell that may be decoded wrongly. `pattern` narrows the cells that are."""
    if risk := batch.table.get_decoding_risk(cells.name):
        batch.raise_if_invalid(cells.str.contains(pattern or risk.pattern), risk.reason)


def is_valid_count(values: np.ndarray) -> np.ndarray:
    """Return a mask of the `values` that are integers from 0 to 2**53."""
    return (values >= 0) & (values <= 2.0**53) & (values == np.floor(values))


def expand_event_counts(
    events: np.ndarray, cases: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Split each row into a positive and a negative row. Return `(row_indices, y, counts)`."""
    counts = np.column_stack([events, cases - events]).ravel()
    return np.arange(len(events)).repeat(2), np.tile([1, 0], len(events)), counts


def expand_event_batch(batch: Batch, events_name: str, counts_name: str) -> Batch:
    """Apply `expand_event_counts`. `events_name` becomes the outcome, `counts_name` its count."""
    events, cases = (
        batch.cells[name].to_numpy().astype(float) for name in (events_name, counts_name)
    )
    batch.raise_if_invalid(pl.Series(counts_name, ~is_valid_count(cases)), INVALID_COUNT_MESSAGE)
    batch.raise_if_invalid(
        pl.Series(events_name, ~is_valid_count(events)),
        f"{INVALID_COUNT_MESSAGE}, or use --label for a rate",
    )
    batch.raise_if_invalid(
        pl.Series(events_name, events > cases),
        f"exceeds the number of cases in {quote_value(counts_name)}; --counts must be the total of "
        "a row's events and non-events",
    )
    row_indices, y, counts = expand_event_counts(events, cases)
    cells = batch.cells[row_indices].with_columns(
        pl.Series(events_name, y), pl.Series(counts_name, counts)
    )
    return Batch(batch.table, cells, batch.line_numbers[row_indices], batch.progress)
