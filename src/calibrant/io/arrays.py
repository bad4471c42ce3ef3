"""Reading and writing NumPy's `.npy` files, which are memory-mapped rather than loaded.

A `.npy` file has no named columns, so it is not a `Table`: each column option is instead the path
of another `.npy` file.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from io import BytesIO
from pathlib import Path

import numpy as np
import polars as pl

from calibrant.exceptions import DataFileError, RowError
from calibrant.formatting.tables import ProgressCallback
from calibrant.io.dataset import ColumnSpec, Dataset
from calibrant.io.follow_up import FollowUpSpec
from calibrant.io.formats import detect_file_format
from calibrant.io.labels import INVALID_COUNT_MESSAGE, expand_event_counts, is_valid_count
from calibrant.io.predicted_class import PredictionMatcher
from calibrant.io.sources import FileSet
from calibrant.io.table import MAX_BATCH_CELLS
from calibrant.runtime.model import CalibrationModel
from calibrant.validation.categories import CategoricalColumn, validate_categorical_column
from calibrant.validation.errors import build_row_error
from calibrant.validation.time_to_event import TimeToEvent


def is_npy_file(files: FileSet) -> bool:
    """Return whether `files` is a single `.npy` file."""
    return len(files.sources) == 1 and detect_file_format(files.sources[0]) == "npy"


def load_npy_dataset(files: FileSet, columns: ColumnSpec) -> Dataset:
    """Load the scores from `files`, and the other arrays from the `.npy` paths in `columns`."""
    if columns.score or (columns.labeled and len(columns.label) != 1):
        advice = "pass only --label LABELS.npy" if columns.labeled else "remove --score"
        raise DataFileError(f"{files.name} has no named columns; {advice}")
    scores = _load_array(files.name, files.sources[0].path)
    y = _load_array(columns.label[0]) if columns.labeled else np.empty(0)
    weights, counts, groups = (
        None if name is None else _load_array(name)
        for name in (columns.weight, columns.counts, columns.groups)
    )
    pos_label, *classes = (
        text if text is None or y.dtype.kind == "U" else _parse_label(text)
        for text in (columns.pos_label, *columns.classes)
    )
    dataset = Dataset(
        files.name,
        columns,
        scores,
        y,
        row_count=len(scores),
        sample_weight=weights,
        counts=counts,
        segments=_load_segments(columns.by, len(scores)),
        groups=groups,
        pos_label=pos_label,
        classes=[*classes] or None,
    )
    if (spec := columns.follow_up) is not None:
        return _convert_to_time_to_event(dataset, y, spec)
    if columns.predicted is not None:
        return _convert_to_correctness(dataset, columns.predicted)
    if columns.has_event_counts and columns.counts:
        return _expand_events(dataset, columns.label[0], columns.counts)
    return dataset


def _convert_to_time_to_event(dataset: Dataset, codes: np.ndarray, spec: FollowUpSpec) -> Dataset:
    """Replace the labels with the outcome of the event `codes` and the array `spec.duration`."""
    if spec.duration is None:
        raise DataFileError(
            f"--event-time needs named columns, but {dataset.name} has none; pass a table, or "
            "--duration DURATIONS.npy"
        )
    durations = _load_column(spec.duration, dataset.row_count)
    (horizon, unit), (event_of_interest, censored) = spec.horizon, spec.parse_codes(str)
    try:
        y = TimeToEvent(durations, codes, horizon, event_of_interest, censored=censored, unit=unit)
    except RowError as error:
        path = spec.duration if error.parameter_name == "duration" else dataset.columns.label[0]
        raise RowError(path, *error.args[1:]) from None
    return replace(dataset, y=y)


def _convert_to_correctness(dataset: Dataset, prediction_path: str) -> Dataset:
    """Replace each label with whether it equals the predicted class in `prediction_path`."""
    label_path, matcher = dataset.columns.label[0], PredictionMatcher(dataset.columns.classes)
    _check_single_column(dataset.scores.shape, dataset.name, dataset.row_count)
    labels, predictions = (
        pl.Series(_load_column(path, dataset.row_count).astype(str).tolist())
        for path in (label_path, prediction_path)
    )
    is_correct = matcher.compute_correctness(labels, predictions)
    for row in is_correct.is_null().arg_true().head(1):
        raise RowError(
            f"{label_path} and {prediction_path}", row, None, "a class is missing; remove the row"
        )
    matcher.check_class_overlap(dataset.name, label_path, prediction_path)
    return replace(dataset, y=is_correct.to_numpy(), pos_label=1, classes=None)


def _expand_events(dataset: Dataset, events_path: str, counts_path: str) -> Dataset:
    """Split each row into a positive and a negative row, with the counts of events and others."""
    events, cases = (
        _load_column(path, dataset.row_count).astype(float) for path in (events_path, counts_path)
    )
    for path, values in ((counts_path, cases), (events_path, events)):
        if (is_invalid := ~is_valid_count(values)).any():
            raise build_row_error(path, values, is_invalid, "{} " + INVALID_COUNT_MESSAGE)
    if (is_invalid := events > cases).any():
        raise build_row_error(
            events_path, events, is_invalid, f"{{}} exceeds the number of cases in {counts_path}"
        )
    # Validate as rates before the expansion, so that an error has the row index in the files.
    replace(dataset, y=events / cases.clip(1)).validate_rows()
    row_indices, y, counts = expand_event_counts(events, cases)
    return replace(
        dataset,
        scores=dataset.scores[row_indices],
        y=y,
        counts=counts,
        sample_weight=None if dataset.sample_weight is None else dataset.sample_weight[row_indices],
        segments=None if dataset.segments is None else dataset.segments.take(row_indices),
        groups=None if dataset.groups is None else np.asarray(dataset.groups)[row_indices],
    )


def iter_calibrated_npy_blocks(
    files: FileSet,
    by: Sequence[str],
    model: CalibrationModel,
    progress: ProgressCallback,
) -> Iterator[bytes]:
    """Yield the bytes of a `.npy` file of calibrated probabilities, one block of rows at a time.

    `by` has the paths of the segment arrays, if `model` needs them.
    """
    scores = _load_array(files.name, files.sources[0].path)
    segments = _load_segments(by, len(scores))
    block_size = max(MAX_BATCH_CELLS * len(scores) // scores.size, 1)
    for start in range(0, len(scores), block_size):
        rows = slice(start, start + block_size)
        try:
            block_segments = None if segments is None else segments.take(rows)
            block = model.predict_probabilities(scores[rows], block_segments)
        except RowError as error:
            raise RowError(files.name, start + error.row, error.column, error.reason) from None
        if start == 0:
            header = BytesIO()
            np.lib.format.write_array_header_1_0(
                header, {"descr": block.dtype.str, "fortran_order": False, "shape": scores.shape}
            )
            yield header.getvalue()
        yield block.tobytes()
        progress(start / len(scores))
    model.check_batch_scale(scores)  # each block of sorted scores passes as a slice


def _load_array(name: str, path: Path | None = None) -> np.ndarray:
    """Memory-map the file `name`. `path` is its location if that differs, as for a pipe."""
    try:
        array = np.lib.format.open_memmap(path or Path(name), mode="r")
    except ValueError as error:
        raise DataFileError(f"{name} cannot be read as a .npy array: {error}") from None
    if array.ndim not in (1, 2) or not array.size:
        raise DataFileError(
            f"{name} has shape {array.shape}; expected a non-empty 1-D or 2-D array with one row "
            "per observation"
        )
    return array


def _load_column(path: str, row_count: int) -> np.ndarray:
    array = _load_array(path)
    _check_single_column(array.shape, path, row_count)
    return array.ravel()


def _check_single_column(shape: tuple[int, ...], name: str, row_count: int) -> None:
    if shape not in ((row_count,), (row_count, 1)):
        raise DataFileError(
            f"{name} has shape {shape}; expected one value in each of {row_count:,} rows"
        )


def _load_segments(paths: Sequence[str], row_count: int) -> CategoricalColumn | None:
    columns = [validate_categorical_column(_load_array(path), path, row_count) for path in paths]
    return CategoricalColumn.from_columns(columns) if columns else None


def _parse_label(text: str) -> float | str:
    """Parse `text` as an integer or a float if possible, and otherwise return it unchanged."""
    try:
        return int(text) if text.lstrip("-").isdigit() else float(text)
    except ValueError:
        return text
