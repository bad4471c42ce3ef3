"""The `--predicted` option, for a score that is the confidence in a predicted class.

The outcome of such a score is whether the predicted class equals the label. Interpreted as the
probability of one class, the score is uninformative, and a calibrator would map it to a constant.
So `check_not_confidence_scores` detects such scores if `--predicted` is omitted.
"""

import math
import re
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np
import polars as pl

from calibrant.exceptions import DataFileError
from calibrant.io.cells import (
    is_non_text_dtype,
    read_numeric_column,
    read_text_column,
)
from calibrant.io.dataset import ColumnSpec
from calibrant.io.header import normalize_name
from calibrant.io.join import TableSource
from calibrant.io.table import Batch, quote_value
from calibrant.validation.categories import normalize_key, parse_numeric_key
from calibrant.validation.constants import MAX_SEGMENTS, parse_boolean_word
from calibrant.validation.errors import format_list
from calibrant.validation.labels import find_missing_label_markers
from calibrant.validation.subsampling import ReservoirSampler

# A class with this many rows in one column and none in the other indicates a naming mismatch.
_MIN_UNMATCHED_CLASS_ROWS = 20
_MAX_DETECTION_ROWS = 20_000
_Z_SCORE_THRESHOLD = 3.0
# The range of the larger of two class probabilities: as a proportion, a percentage and a logarithm.
_BINARY_CONFIDENCE_RANGES = (0.5, 1.0), (50.0, 100.0), (math.log(0.495), 0.0)
_PREDICTION_NAME_HINTS = ("pred", "label", "class", "hat", "guess")


class PredictionMatcher:
    """Compares labels with predicted classes, where 1.0 equals 1, TRUE yes, and Cat cat.

    `classes` are the class names that the user passed, if any.
    """

    def __init__(self, classes: Sequence[str] = ()) -> None:
        self._explicit_classes = {str(normalize_key(name)) for name in classes}
        self._casefold_counts = Counter(name.casefold() for name in self._explicit_classes)
        self._is_boolean = True
        self._predicted_letters: set[str] = set()
        self._label_counts, self._prediction_counts = Counter[str](), Counter[str]()

    def normalize_classes(
        self, labels: pl.Series, predictions: pl.Series
    ) -> tuple[pl.Series, pl.Series]:
        """Map two string columns to one canonical key per class, null where missing."""
        unique_cells = pl.concat([labels, predictions]).drop_nulls().unique()
        if unique_cells.is_empty():
            return labels, predictions
        self._predicted_letters.update(
            predictions.filter(predictions.str.len_chars() == 1).unique()
        )
        # A marker such as "?" is a class only if it is predicted, or was passed as one.
        markers = set(find_missing_label_markers(unique_cells.to_list()))
        markers -= self._predicted_letters
        names = [self._parse_class_name(cell, cell in markers) for cell in unique_cells]
        # If the classes are letters, t and y are not both "yes", and a and A may be distinct.
        self._is_boolean &= all(
            name in (None, "0", "1") or parse_boolean_word(name) is not None for name in names
        )
        keys = pl.Series(
            [None if name is None else self._to_class_key(name) for name in names], dtype=pl.String
        )
        return (
            labels.replace_strict(unique_cells, keys),
            predictions.replace_strict(unique_cells, keys),
        )

    def compute_correctness(self, labels: pl.Series, predictions: pl.Series) -> pl.Series:
        """Return 1 where the prediction equals the label, else 0, or null if either is missing."""
        labels, predictions = self.normalize_classes(labels, predictions)
        for counts, column in (self._label_counts, labels), (self._prediction_counts, predictions):
            if len(counts) < MAX_SEGMENTS:  # bounds the memory for free-text columns
                counts.update(dict(column.drop_nulls().rename("class").value_counts().rows()))
        return (labels == predictions).cast(pl.Int64)

    def check_class_overlap(self, file_name: str, label_name: str, prediction_name: str) -> None:
        """Raise if the columns appear to encode classes differently, such as from 0 and from 1."""
        explicit_keys = {
            self._to_class_key(self._parse_class_name(name) or name)
            for name in self._explicit_classes
        }
        common_keys = self._label_counts.keys() & self._prediction_counts.keys()
        excluded_keys = common_keys | explicit_keys
        unmatched_labels, unmatched_predictions = unmatched_counts = [
            {key: count for key, count in counts.most_common() if key not in excluded_keys}
            for counts in (self._label_counts, self._prediction_counts)
        ]
        if all(unmatched_counts) and (
            not common_keys
            or all(max(counts.values()) >= _MIN_UNMATCHED_CLASS_ROWS for counts in unmatched_counts)
        ):
            raise DataFileError(
                f"{file_name}: only {quote_value(label_name)} contains "
                f"{format_list(list(unmatched_labels))}, and only {quote_value(prediction_name)} "
                f"contains {format_list(list(unmatched_predictions))}; use the same class names in "
                "both or, if these are distinct classes, list them in --classes"
            )

    def _parse_class_name(self, cell: str, is_marker: bool = False) -> str | None:
        """Return the class name in `cell`, or None if it is a marker and not an explicit class."""
        name = str(normalize_key(cell) or "")
        if (is_marker or not name) and name.casefold() not in self._casefold_counts:
            return None
        # Hugging Face models name their classes LABEL_0, LABEL_1 and so on by default.
        return re.sub(r"^LABEL_(?=\d+$)", "", name)

    def _to_class_key(self, name: str) -> str:
        if self._is_boolean and (boolean := parse_boolean_word(name)) is not None:
            return str(boolean)
        if (number := parse_numeric_key(name)) is not None:
            return str(number)
        is_case_sensitive = (
            self._casefold_counts[name.casefold()] > 1
            or {name, name.swapcase()} <= self._predicted_letters
        )
        return name if is_case_sensitive else name.casefold()


def is_binary_confidence_range(min_score: float, max_score: float) -> bool:
    """Return whether scores in this range could all be for the more probable of two classes."""
    return any(
        lower <= min_score and max_score <= upper for lower, upper in _BINARY_CONFIDENCE_RANGES
    )


def check_not_confidence_scores(files: TableSource, columns: ColumnSpec) -> None:
    """Raise if the score column appears to be the confidence in a class in another column."""
    frame = None
    # An unreadable column that the user did not request is not an error.
    with suppress(DataFileError, pl.exceptions.PolarsError):
        frame = _sample_candidate_columns(files, columns)
    if frame is None:
        return
    scores, labels, *candidates = frame.get_columns()
    accuracies = {
        candidate.name: accuracy
        for candidate in candidates
        if (accuracy := _compute_candidate_accuracy(scores, labels, candidate)) is not None
    }
    if accuracies:
        name = max(accuracies, key=accuracies.__getitem__)
        raise DataFileError(
            f"{files.name}: {quote_value(scores.name)} looks like the confidence in the class that "
            f"{quote_value(name)} predicts, not the probability of one class; pass --predicted "
            f"{shlex.quote(name)} (or, if it is not, --predicted none)"
        )


def _sample_candidate_columns(files: TableSource, columns: ColumnSpec) -> pl.DataFrame | None:
    """Subsample the scores, the labels and the candidate columns, or return None if there are none.

    A candidate is an unrequested column that has a class in common with the first batch of labels.
    """
    score_name, label_name = columns.score[0], columns.label[0]
    header = next(files.iter_tables([score_name, label_name])).columns
    name_counts = Counter(map(normalize_name, [*header, *columns.all_names]))
    names = [name for name in header if name and name_counts[normalize_name(name)] == 1]
    first_batch = next(_iter_nonempty_batches(files, [score_name, label_name, *names]), None)
    if first_batch is None:
        return None
    classes = read_text_column(first_batch, label_name).unique()
    names = [name for name in names if _has_common_classes(classes, first_batch.cells[name])]
    if not names:
        return None
    reservoir = ReservoirSampler(_MAX_DETECTION_ROWS, Batch.take)
    for batch in _iter_nonempty_batches(files, [score_name, label_name, *names]):
        reservoir.add(batch.row_count, batch.take)
    return pl.concat(
        pl.DataFrame(
            [read_numeric_column(batch, score_name).cast(pl.Float64)]
            + [read_text_column(batch, name) for name in [label_name, *names]]
        )
        for batch in reservoir.get_chunks()
    )


def _iter_nonempty_batches(files: TableSource, names: list[str]) -> Iterator[Batch]:
    return (
        batch
        for table in files.iter_tables(names)
        for batch in table.iter_batches()
        if batch.row_count
    )


def _has_common_classes(classes: pl.Series, column: pl.Series) -> bool:
    if is_non_text_dtype(column.dtype):
        return False
    values = column.unique()
    if len(values) > max(2 * len(classes) + 2, len(column) / 2):
        return False  # ids or measurements, which would be slow to normalize
    class_keys, value_keys = PredictionMatcher().normalize_classes(classes, values.cast(pl.String))
    return not set(class_keys.drop_nulls()).isdisjoint(value_keys)


def _compute_candidate_accuracy(
    scores: pl.Series, labels: pl.Series, candidate: pl.Series
) -> float | None:
    """Return the accuracy of `candidate`, or None if `scores` are not plausibly its confidences."""
    frame = pl.DataFrame([scores, *PredictionMatcher().normalize_classes(labels, candidate)])
    x, y, y_pred = (column.to_numpy() for column in frame.drop_nulls())
    classes, predicted_classes, is_correct = set(y), set(y_pred), y == y_pred
    has_soft_labels = any(name.startswith("0.") for name in classes)
    if len(predicted_classes) < 2 or is_correct.all() or not is_correct.any() or has_soft_labels:
        return None
    accuracy = float(is_correct.mean())
    has_name_hint = any(hint in candidate.name.casefold() for hint in _PREDICTION_NAME_HINTS)
    if len(classes) > 2 and len(predicted_classes) > 2:
        # Compare with the number of correct rows that is expected under independence.
        class_counts = Counter(y)
        expected_count = sum(class_counts[name] for name in y_pred) / len(y)
        critical_count = expected_count + _Z_SCORE_THRESHOLD * math.sqrt(expected_count)
        is_significant = is_correct.sum() > critical_count
        return (
            accuracy if is_significant or (has_name_hint and predicted_classes <= classes) else None
        )
    if predicted_classes != classes or not is_binary_confidence_range(x.min(), x.max()):
        return None
    predicts_first = y_pred == min(classes)
    first_scores, second_scores = x[predicts_first], x[~predicts_first]
    if x.min() < x.max() and (
        first_scores.max() <= second_scores.min() or second_scores.max() <= first_scores.min()
    ):
        return None  # the candidate thresholds the score; rounding may cause ties at the threshold
    z_scores = [
        _compute_correlation_z_score(x[mask], is_correct[mask])
        for mask in (predicts_first, ~predicts_first)
    ]
    if min(z_scores) < -_Z_SCORE_THRESHOLD:
        return None  # the score increases with one class, regardless of the prediction
    # Any flag column contains 0 and 1, so it needs a name hint or a correlation with the labels.
    if (
        classes == {"0", "1"}
        and not has_name_hint
        and _compute_correlation_z_score(predicts_first, y == min(classes)) < _Z_SCORE_THRESHOLD
    ):
        return None
    return accuracy


def _compute_correlation_z_score(x: np.ndarray, y: np.ndarray) -> float:
    """Return the Pearson correlation of `x` and `y` times sqrt(n), or 0 if either is constant."""
    if x.min() == x.max() or y.min() == y.max():
        return 0.0
    return float(np.corrcoef(x, y)[0, 1]) * math.sqrt(len(x))
