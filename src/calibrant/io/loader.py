"""Loading scores, labels, weights, segments and features from files.

`BatchReader` parses each batch, and counts the rows that it drops. A large binary problem is
aggregated by `BatchSummarizer`. Any other retains the requested columns of every row, unless the
command allows `BatchSampler` to subsample them.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from calibrant.exceptions import DataFileError
from calibrant.formatting.tables import ProgressCallback
from calibrant.io.cells import (
    read_numeric_column,
    read_score_columns,
)
from calibrant.io.dataset import ColumnSpec, Dataset
from calibrant.io.follow_up import FollowUpConverter, read_duration_column
from calibrant.io.join import JoinedFileSet, TableSource
from calibrant.io.labels import (
    LabelReader,
    build_crossed_column,
    expand_event_batch,
    read_categorical_cells,
    read_id_cells,
)
from calibrant.io.predicted_class import PredictionMatcher
from calibrant.io.table import Batch
from calibrant.validation.column_names import is_named_for_label
from calibrant.validation.constants import get_max_in_memory_rows
from calibrant.validation.containers import ArrayLike
from calibrant.validation.dropped_rows import NOT_SAMPLED, DroppedRows
from calibrant.validation.subsampling import ReservoirSampler

if TYPE_CHECKING:
    from calibrant.frames.summary.result import Summary

ProgressFactory = Callable[[], AbstractContextManager[ProgressCallback]]
"""Creates the progress context of one pass over the files."""


def _create_null_progress() -> AbstractContextManager[ProgressCallback]:
    return nullcontext(lambda fraction: None)


def load_dataset(
    files: TableSource,
    columns: ColumnSpec,
    progress_factory: ProgressFactory = _create_null_progress,
    max_rows: int | None = None,
) -> Dataset:
    """Read `columns` from `files`, dropping the rows whose score or label is missing.

    Rows that cannot be summarized are subsampled to `max_rows`, or all retained if it is None.
    The rows of a time-to-event outcome are always retained.
    """
    create_reader = partial(BatchReader, files, columns, progress_factory)
    if columns.follow_up is not None:
        return create_reader().load_follow_up_dataset()
    if (
        len(columns.score) == len(columns.label) == 1
        and columns.allow_summary
        and not columns.multilabel
        and columns.groups is None
        and not columns.extra_columns
        and not columns.baseline_scores
    ):
        try:
            return _load_summarized(create_reader())
        except DataFileError:
            raise
        except ValueError:
            # A summary cannot locate an invalid row, and does not support every scale or any number
            # of segments. A subsampling pass raises for an invalid row, in bounded memory.
            dataset = _load_subsampled(create_reader(), get_max_in_memory_rows(1))
        if NOT_SAMPLED not in dataset.dropped_rows:
            return dataset
    reader = create_reader()
    if max_rows is None:
        return reader.build_dataset(list(reader))
    return _load_subsampled(reader, max_rows)


def _load_subsampled(reader: BatchReader, max_rows: int) -> Dataset:
    """Load every row of `reader` or, above `max_rows`, a subsample of them."""
    sampler = BatchSampler(reader.columns, max_rows)
    for batch in reader:
        sampler.add_batch(batch)
    batches = sampler.reservoir.get_chunks()
    if not sampler.extreme_batches:
        return reader.build_dataset(batches)
    reader.build_dataset(sampler.extreme_batches + batches).validate_rows()
    dataset = reader.build_dataset(batches)
    counts, weights = sampler.reservoir.rescale_counts_and_weights(
        dataset.counts, dataset.sample_weight
    )
    # With event counts, each line of a file is two rows of the dataset.
    line_count = sum(1 + int(np.count_nonzero(np.diff(batch.line_numbers))) for batch in batches)
    dropped_rows = dataset.dropped_rows.record_subsample(line_count)
    return replace(dataset, counts=counts, sample_weight=weights, dropped_rows=dropped_rows)


def _load_summarized(reader: BatchReader) -> Dataset:
    """Load every row of `reader` or, above the row limit, a validated summary of them."""
    summarizer = BatchSummarizer(reader.columns)
    for batch in reader:
        summarizer.add_batch(batch)
    if (summary := summarizer.finalize()) is None:
        return reader.build_dataset(summarizer.batches)
    dataset = replace(reader.build_dataset_from_scores(pl.DataFrame(), None), summary=summary)
    dataset.to_sample()
    return dataset


class BatchReader:
    """One pass over the files, which yields the complete rows and counts the dropped rows."""

    def __init__(
        self, files: TableSource, columns: ColumnSpec, progress_factory: ProgressFactory
    ) -> None:
        self.columns, self._files, self._progress_factory = columns, files, progress_factory
        self._label_reader, self._matcher = LabelReader(columns), PredictionMatcher(columns.classes)
        self._row_count, self._dropped_counts = 0, Counter[str]()

    def __iter__(self) -> Iterator[Batch]:
        columns, files = self.columns, self._files
        tables = files.iter_tables(columns.all_names)
        with self._progress_factory() as report_progress:
            for raw_batch in (batch for table in tables for batch in table.iter_batches()):
                batch = self._parse_complete_rows(raw_batch)
                self._row_count += batch.row_count
                if columns.has_event_counts and columns.counts is not None:
                    batch = expand_event_batch(batch, columns.label[0], columns.counts)
                if batch.row_count:
                    yield batch
                report_progress(files.get_progress(raw_batch))
        if not self._row_count:
            needs_label = columns.labeled and columns.follow_up is None
            reason = (
                f"each of its {count:,} rows lacks a score{' or a label' * needs_label}"
                if (count := self.dropped_rows.excluded_row_count)
                else "no rows follow the header"
            )
            raise DataFileError(f"{files.name}: {reason}")
        if columns.predicted is not None:
            self._matcher.check_class_overlap(files.name, columns.label_names[0], columns.predicted)

    @property
    def dropped_rows(self) -> DroppedRows:
        """The rows that this pass has dropped, including those without a match in a join."""
        join_counts = self._files.unmatched_counts if isinstance(self._files, JoinedFileSet) else {}
        return DroppedRows(dict(self._dropped_counts + Counter(join_counts)), self._row_count)

    def _read_outcomes(self, batch: Batch, name: str) -> pl.Series:
        if self.columns.has_event_counts:
            return read_numeric_column(batch, name)
        if (prediction_name := self.columns.predicted) is not None:
            return self._matcher.compute_correctness(
                read_categorical_cells(batch, name), read_categorical_cells(batch, prediction_name)
            )
        return self._label_reader.read_column(batch, name)

    def _read_categorical(self, batch: Batch, name: str) -> pl.Series:
        is_output = name in self.columns.by or name in self.columns.extra_columns
        return read_categorical_cells(batch, name) if is_output else read_id_cells(batch, name)

    def _parse_complete_rows(self, batch: Batch) -> Batch:
        """Parse the cells of `batch`, and drop the rows that lack a score or a label."""
        columns = self.columns
        score_names = [*columns.score, *columns.baseline_scores]
        series = read_score_columns(batch, score_names, columns.has_percent_units).get_columns()
        scores = pl.DataFrame(series)
        is_scored = (
            scores.select(pl.any_horizontal(pl.all().is_not_null())).to_series()
            if columns.baseline_scores  # each model is evaluated on its own rows
            else mark_complete_rows(scores)
        )
        outcomes = [self._read_outcomes(batch, name) for name in columns.label]
        series += outcomes
        scored_count, is_complete = int(is_scored.sum()), is_scored
        if (spec := columns.follow_up) is not None:  # a blank event code may denote censoring
            series += [read_duration_column(batch, x, spec.horizon) for x in columns.duration_names]
        elif outcomes:
            is_complete = is_scored & mark_complete_rows(pl.DataFrame(outcomes))
        self._dropped_counts["missing_score"] += batch.row_count - scored_count
        label_reason = "missing_label" if columns.predicted is None else "missing_class"
        self._dropped_counts[label_reason] += scored_count - int(is_complete.sum())
        for name in columns.weight_names:
            series.append(read_numeric_column(batch, name))
            batch.raise_if_invalid(
                series[-1].is_null() & is_complete,
                "is a missing weight or count; use 0 to exclude a row",
            )
        series += [self._read_categorical(batch, name) for name in columns.categorical_names]
        return replace(batch, cells=pl.DataFrame(series)).filter_rows(is_complete)

    def load_follow_up_dataset(self) -> Dataset:
        """Read all rows, and build a dataset whose `y` is a `TimeToEvent`."""
        columns, files, batches = self.columns, self._files, list(self)
        assert columns.follow_up is not None
        converter = FollowUpConverter(
            columns.follow_up,
            batches,
            _concatenate_batches(batches),
            next(iter(columns.label), None),
            self._label_reader.parse_label_option,
        )
        outcome, metadata = converter.convert(
            has_unmatched_rows=isinstance(files, JoinedFileSet) and files.keep_unmatched_rows
        )
        self._dropped_counts.update(converter.dropped_counts)
        self._row_count = len(outcome)
        masks = np.split(
            converter.is_retained, np.cumsum([x.row_count for x in batches[:-1]], dtype=int)
        )
        batches = [x.take(np.flatnonzero(mask)) for x, mask in zip(batches, masks, strict=True)]
        return replace(
            self.build_dataset(batches), y=outcome, pos_label=None, follow_up_metadata=metadata
        )

    def build_dataset(self, batches: list[Batch]) -> Dataset:
        """Build a dataset from `batches`, which this reader yielded."""
        columns, frame = self.columns, _concatenate_batches(batches)
        y = pl.DataFrame([frame[name] for name in columns.label])
        y.columns = columns.label_names
        weights, counts = (
            None if name is None else frame[name].to_numpy()
            for name in (columns.weight, columns.counts)
        )
        return replace(
            self.build_dataset_from_scores(
                frame[list(columns.score)], _to_label_array(y.to_series()) if y.width == 1 else y
            ),
            sample_weight=weights,
            counts=counts,
            segments=build_crossed_column(frame, columns.by) if columns.by else None,
            groups=None
            if columns.groups is None
            else build_crossed_column(frame, [columns.groups]),
            extra_columns=frame[[*columns.baseline_scores, *dict.fromkeys(columns.extra_columns)]],
            source_batches=[replace(batch, cells=pl.DataFrame()) for batch in batches],
        )

    def build_dataset_from_scores(self, scores: pl.DataFrame, y: ArrayLike | None) -> Dataset:
        """Build a dataset of `scores` and `y`, with this pass's row counts and label options."""
        columns, parse_label = self.columns, self._label_reader.parse_label_option
        pos_label = None if columns.pos_label is None else parse_label(columns.pos_label)
        classes = [parse_label(name) for name in columns.classes]
        label_names = self._label_reader.binary_label_names
        if columns.predicted is not None:
            # For any classes, a confidence is the probability that the prediction is correct.
            pos_label, classes = 1, []
        elif (
            pos_label is None
            and not classes
            and len(columns.score) == 1
            and 0 in label_names
            and is_named_for_label(columns.score[0], label_names[0])
        ):
            # Validation receives 0 for "No", so it could not match the column name ".pred_No".
            pos_label = 0
        return Dataset(
            self._files.name,
            columns,
            scores,
            y,
            self._row_count,
            self.dropped_rows,
            pos_label=pos_label,
            classes=[*classes] or None,
            binary_label_names=label_names,
        )


class BatchSampler:
    """Retains every row up to `max_rows`, and above it a weighted reservoir sample.

    `extreme_batches` has the rows that are most likely to be invalid, so that validation detects an
    invalid row even if it is not sampled. It is empty until the limit is exceeded.
    """

    def __init__(self, columns: ColumnSpec, max_rows: int) -> None:
        self.extreme_batches: list[Batch] = []
        self.reservoir = ReservoirSampler(max_rows, Batch.take)
        self._columns = columns

    def add_batch(self, batch: Batch) -> None:
        if self.reservoir.seen_row_count + batch.row_count > self.reservoir.max_rows:
            batches = [batch] if self.extreme_batches else [*self.reservoir.get_chunks(), batch]
            self.extreme_batches += map(self._select_extreme_rows, batches)
        counts, weights = (
            _read_sampling_weights(batch, name)
            for name in (self._columns.counts, self._columns.weight)
        )
        self.reservoir.add(batch.row_count, batch.take, counts, weights)

    def _select_extreme_rows(self, batch: Batch) -> Batch:
        """Select the rows with the extreme values of each column, and the first distinct labels."""
        columns, cells = self._columns, batch.cells
        keys = [cells[name] for name in columns.weight_names]
        if columns.counts is not None:
            keys.append(cells[columns.counts] % 1)
        for frame in (cells[list(columns.score)], cells[list(columns.label)]):
            if frame.width > 1:
                keys += [frame.min_horizontal(), frame.max_horizontal(), frame.sum_horizontal()]
            else:
                keys.append(frame.to_series())
        row_indices = [row for key in keys for row in (key.arg_min(), key.arg_max())]
        row_indices += cells[columns.label[0]].arg_unique().head(len(columns.score) + 2).to_list()
        return batch.take(np.unique(np.array(row_indices)))


def _read_sampling_weights(batch: Batch, name: str | None) -> np.ndarray | None:
    """Return the column `name`, if any. An invalid value is 0 here, and is reported later."""
    if name is None:
        return None
    values = batch.cells[name].to_numpy().astype(float)
    return np.where(np.isfinite(values) & (values > 0), values, 0.0)


class BatchSummarizer:
    """Retains every row in `batches` up to the row limit, and above it aggregates all the rows."""

    def __init__(self, columns: ColumnSpec) -> None:
        self.batches: list[Batch] = []
        self._columns, self._buffered_row_count = columns, 0
        self._summaries: list[Summary] = []

    def add_batch(self, batch: Batch) -> None:
        self.batches.append(batch)
        self._buffered_row_count += batch.row_count
        # Later flushes are larger, since building a query takes as long as running it on half a
        # million rows.
        if self._buffered_row_count > (2 if self._summaries else 1) * get_max_in_memory_rows(1):
            self._flush_batches()

    def finalize(self) -> Summary | None:
        """Return the summary of all the rows, or None if they are within the row limit."""
        if not self._summaries:
            return None
        self._flush_batches()
        return self._summaries[0].of_parts(self._summaries)

    def _flush_batches(self) -> None:
        from calibrant.frames.summary.api import summarize

        if self.batches:
            columns = self._columns
            self._summaries.append(
                summarize(
                    _concatenate_batches(self.batches),
                    columns.score[0],
                    columns.label[0],
                    columns.weight,
                    counts=columns.counts,
                    by=columns.by or None,
                )
            )
            self.batches, self._buffered_row_count = [], 0
        # Merging only when the new bins outnumber the merged bins keeps the total cost linear.
        bin_counts = [len(summary.cells) for summary in self._summaries]
        if sum(bin_counts[1:]) > bin_counts[0] + 200_000:
            self._summaries = [self._summaries[0].of_parts(self._summaries)]


def _concatenate_batches(batches: list[Batch]) -> pl.DataFrame:
    """Concatenate the cells of `batches`, casting each column to a common supertype."""
    return pl.concat([batch.cells for batch in batches], how="vertical_relaxed")


def _to_label_array(column: pl.Series) -> np.ndarray:
    """Convert `column` to NumPy, as integers if all are integral, so that 1.0 is the class 1."""
    if column.dtype.is_float():
        integers = column.cast(pl.Int64, strict=False)
        column = integers if integers.eq_missing(column).all() else column
    return column.to_numpy()


def mark_complete_rows(frame: pl.DataFrame) -> pl.Series:
    """Return a mask of the rows of `frame` that have no null."""
    if not any(column.has_nulls() for column in frame):
        return pl.repeat(True, frame.height, eager=True)
    return frame.select(pl.all_horizontal(pl.all().is_not_null())).to_series()
