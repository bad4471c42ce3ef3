"""A second pass over the files, which reads each row's time and includes the unlabeled rows.

The first pass, `load_dataset`, has validated the rows and inferred their scale and classes. Above a
million rows, a binary problem is aggregated while it is streamed, so memory grows with the number
of periods rather than rows.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import polars as pl

from calibrant.exceptions import RowError
from calibrant.io.cells import read_numeric_column, read_score_columns
from calibrant.io.dataset import ColumnSpec, Dataset, locate_row_errors
from calibrant.io.join import JoinedFileSet, TableSource
from calibrant.io.labels import build_crossed_column, read_categorical_cells, read_id_cells
from calibrant.io.loader import BatchReader, ProgressFactory, mark_complete_rows
from calibrant.io.table import Batch
from calibrant.numerics.blocks import compute_value_range
from calibrant.timeseries.dates import infer_date_orders
from calibrant.timeseries.periods import PeriodEncoding, encode_times
from calibrant.timeseries.timed_sample import (
    TimedSample,
    convert_unlabeled_scores,
    validate_timed_sample,
)
from calibrant.validation.categories import CategoricalColumn
from calibrant.validation.constants import get_max_in_memory_rows
from calibrant.validation.containers import squeeze_column
from calibrant.validation.date_parsing import DATE_ORDERS
from calibrant.validation.dropped_rows import UNMATCHED_LABEL, DroppedRows
from calibrant.validation.options import DateOrder
from calibrant.validation.sample import Sample, Weights
from calibrant.validation.segments import encode_groups
from calibrant.validation.validators import validate_arrays


class TimeColumnSpec(NamedTuple):
    """The time column, and the options for parsing it."""

    column: str | None
    """None if all the rows belong to one period."""
    period: str | None = None
    date_order: DateOrder | None = None


class TimedDataset(NamedTuple):
    """The result of `load_timed_dataset`."""

    timed_sample: TimedSample
    missing_label_count: int
    """The number of rows that have a score but no label."""
    date_order: DateOrder | None
    """The order of day, month and year, if it was passed or could be inferred."""


def load_timed_dataset(
    files: TableSource,
    columns: ColumnSpec,
    reference_sample: Sample,
    time_spec: TimeColumnSpec,
    prepare: Callable[[TimedSample], TimedSample],
    progress_factory: ProgressFactory,
) -> TimedDataset:
    """Load every row that has a score, applying `prepare` to each batch.

    `reference_sample` is the result of the first pass, and provides the scale and the classes.
    """
    if isinstance(files, JoinedFileSet):
        files.keep_unmatched_rows = True  # these are the rows that are not labeled yet
    date_orders = (
        [time_spec.date_order]
        if time_spec.date_order
        else _scan_date_orders(files, columns, time_spec.column)
    )
    reader = _TimedBatchReader(
        files, columns, progress_factory, reference_sample, time_spec, date_orders
    )
    chunks: list[TimedSample] = []
    is_aggregated = False
    for chunk in map(prepare, reader.iter_timed_samples()):
        (chunks or [chunk])[0].period_encoding.check_compatible(chunk.period_encoding)
        chunks.append(chunk.aggregate() if is_aggregated else chunk)
        # Merging only when the new rows outnumber the aggregated rows keeps the total cost linear.
        new_row_count = sum(len(item.period_ids) for item in chunks[int(is_aggregated) :])
        max_new_rows = (
            len(chunks[0].period_ids) + 100_000 if is_aggregated else get_max_in_memory_rows(1)
        )
        if (
            chunk.sample.is_binary
            and columns.groups is None
            and not chunk.sample.scale.is_ranking_only
            and new_row_count > max_new_rows
        ):
            chunks, is_aggregated = [TimedSample.concatenate(chunks).aggregate()], True
    timed_sample = TimedSample.concatenate(chunks)
    if columns.weight:  # `take` normalizes the weights to a mean of 1
        timed_sample = timed_sample.take(np.arange(len(timed_sample.period_ids)))
    sample = timed_sample.sample
    if sample.groups is not None:
        sample = replace(
            sample, groups=encode_groups(reader.group_encoder.to_column(sample.groups))
        )
    if sample.segments is not None:
        sample = replace(sample, segments=reader.segment_encoder.to_column(sample.segments.codes))
    # A row without a label is pending rather than dropped.
    dropped_rows = DroppedRows(
        {
            reason: reader.dropped_rows.get(reason, 0)
            for reason in ("missing_score", UNMATCHED_LABEL)
        },
        reader.dropped_rows.used_row_count + reader.missing_label_count,
    )
    return TimedDataset(
        replace(timed_sample, sample=sample.with_dropped_rows(dropped_rows)),
        reader.missing_label_count,
        date_orders[0] if len(date_orders) == 1 else None,
    )


def build_follow_up_timed_dataset(dataset: Dataset, time_spec: TimeColumnSpec) -> TimedDataset:
    """Attach the times to a `dataset` of a time-to-event outcome, which already has every row."""
    times, date_order = get_row_times(dataset, time_spec)
    with locate_row_errors(dataset.source_batches, dataset.columns, time_name=time_spec.column):
        timed_sample = validate_timed_sample(
            dataset.scores,
            dataset.y,
            dataset.sample_weight,
            dataset.counts,
            dataset.input_options,
            times,
            time_spec.period,
            [date_order] if date_order else DATE_ORDERS,
        )
    sample = dataset.attach_row_context(timed_sample.sample)
    date_order = date_order or timed_sample.period_encoding.date_order
    return TimedDataset(replace(timed_sample, sample=sample), 0, date_order)


def get_row_times(
    dataset: Dataset, time_spec: TimeColumnSpec
) -> tuple[pl.Series | np.ndarray | None, DateOrder | None]:
    """Return the time column of `dataset` and its date order, as parsed for the outcome, if so."""
    metadata = dataset.follow_up_metadata
    if metadata is None or (start := metadata.start_times) is None:
        name = time_spec.column
        return None if name is None else dataset.extra_columns[name], time_spec.date_order
    # As in `encode_times`, only days and longer periods use local time.
    times = start.to_offsets(0) if time_spec.period in (None, "hour") else start.values
    return times.view("datetime64[us]") if start.is_datetime else times, metadata.date_order


def _scan_date_orders(
    files: TableSource, columns: ColumnSpec, name: str | None
) -> Sequence[DateOrder]:
    """Return the date orders consistent with the column `name`, reading until it is unambiguous."""
    orders: Sequence[DateOrder] = DATE_ORDERS
    if name is None:
        return orders
    for table in files.iter_tables(columns.all_names):
        for batch in table.iter_batches():
            if _is_temporal_or_numeric(batch.cells[name]):
                return orders
            orders, is_ambiguous = infer_date_orders(read_categorical_cells(batch, name), orders)
            # 01/01/2024 is unambiguous, but is still consistent with two orders.
            if batch.row_count and not is_ambiguous and len(orders) != 2:
                return orders
    return orders


def _is_temporal_or_numeric(cells: pl.Series) -> bool:
    return cells.dtype.is_temporal() or cells.dtype.is_numeric()


class _CategoryEncoder:
    """Assigns integer codes to the value tuples of the columns `names`, stable across batches."""

    def __init__(self, names: Sequence[str], read_cells: Callable[[Batch, str], pl.Series]) -> None:
        self._names, self._read_cells = tuple(names), read_cells
        self._codes: dict[tuple[object, ...], int] = {}

    def encode_batch(self, batch: Batch) -> np.ndarray:
        cells = pl.DataFrame([self._read_cells(batch, name) for name in dict.fromkeys(self._names)])
        column = build_crossed_column(cells, self._names)
        codes = [self._codes.setdefault(values, len(self._codes)) for values in column.categories]
        return np.asarray(np.array(codes)[column.codes])

    def to_column(self, codes: np.ndarray) -> CategoricalColumn:
        return CategoricalColumn(self._names, list(self._codes), codes, "--by")


class _TimedBatchReader(BatchReader):
    """A `BatchReader` that also yields unlabeled rows, and preserves the time column's dtype."""

    def __init__(
        self,
        files: TableSource,
        columns: ColumnSpec,
        progress_factory: ProgressFactory,
        reference_sample: Sample,
        time_spec: TimeColumnSpec,
        date_orders: Sequence[DateOrder],
    ) -> None:
        super().__init__(files, columns, progress_factory)
        self._reference_sample = reference_sample
        self._time_spec, self._date_orders = time_spec, date_orders
        self._incomplete_batches: list[Batch] = []
        self._weight_unit: float | None = None
        self.missing_label_count = 0
        self.segment_encoder = _CategoryEncoder(columns.by, read_categorical_cells)
        self.group_encoder = _CategoryEncoder([columns.groups or ""], read_id_cells)

    def iter_timed_samples(self) -> Iterator[TimedSample]:
        """Yield the unlabeled rows and the labeled rows of each batch, as separate samples."""
        for batch in self:
            yield from self._iter_unlabeled_samples()
            if (batch := self._drop_zero_weight_rows(batch)).row_count:
                sample = self._build_labeled_sample(batch)
                yield self._build_timed_sample(batch, sample, is_unlabeled=False)
        yield from self._iter_unlabeled_samples()

    def _read_categorical(self, batch: Batch, name: str) -> pl.Series:
        if name == self._time_spec.column and _is_temporal_or_numeric(batch.cells[name]):
            return batch.cells[name]
        return super()._read_categorical(batch, name)

    def _parse_complete_rows(self, batch: Batch) -> Batch:
        complete_batch = super()._parse_complete_rows(batch)
        if complete_batch.row_count < batch.row_count:
            is_complete = np.isin(batch.line_numbers, complete_batch.line_numbers)
            self._incomplete_batches.append(batch.take(np.flatnonzero(~is_complete)))
        return complete_batch

    def _build_labeled_sample(self, batch: Batch) -> Sample:
        dataset = self.build_dataset([batch])
        options = dataset.input_options.match_sample(self._reference_sample)
        with dataset.locate_row_errors():
            sample, _ = validate_arrays(dataset.scores, dataset.y, None, None, options)
        return replace(
            self._reference_sample,
            scores=sample.scores,
            y=sample.y,
            score_range=sample.score_range,
            weights=sample.weights,
            float64_probabilities=None,
        )

    def _iter_unlabeled_samples(self) -> Iterator[TimedSample]:
        """Consume `_incomplete_batches`, and yield the rows that have a score, with `y` as 0."""
        columns, reference = self.columns, self._reference_sample
        while self._incomplete_batches:
            batch = self._incomplete_batches.pop()
            scores = read_score_columns(batch, columns.score, columns.has_percent_units)
            weights = [
                read_numeric_column(batch, name).fill_null(1)
                for name in filter(None, columns.weight_names)
            ]
            batch = replace(batch, cells=batch.cells.with_columns(*scores, *weights))
            batch = batch.filter_rows(mark_complete_rows(scores))
            self.missing_label_count += batch.row_count
            if not (batch := self._drop_zero_weight_rows(batch)).row_count:
                continue
            with locate_row_errors([batch], columns):
                x = convert_unlabeled_scores(
                    reference, squeeze_column(batch.cells[list(columns.score)].to_numpy())
                )
            sample = replace(
                reference,
                scores=x,
                y=np.zeros((len(x), *reference.y.shape[1:]), reference.y.dtype),
                score_range=compute_value_range(x),
                weights=Weights(len(x)),
                float64_probabilities=None,
            )
            yield self._build_timed_sample(batch, sample, is_unlabeled=True)

    def _drop_zero_weight_rows(self, batch: Batch) -> Batch:
        for name in filter(None, self.columns.weight_names):
            batch = batch.filter_rows(batch.cells[name] > 0)
        return batch

    def _encode_times(self, batch: Batch) -> tuple[PeriodEncoding, np.ndarray] | None:
        if (name := self._time_spec.column) is None:
            return None
        try:
            return encode_times(batch.cells[name], self._time_spec.period, self._date_orders)
        except RowError as error:
            line = batch.line_numbers[error.row]
            raise batch.table.build_error(error.reason, line, name) from None
        except ValueError as error:
            raise batch.table.build_error(str(error), name=name) from None

    def _build_timed_sample(self, batch: Batch, sample: Sample, is_unlabeled: bool) -> TimedSample:
        """Combine `sample` with the periods, weights, segments and groups of `batch`."""
        columns, times = self.columns, self._encode_times(batch)
        importance, counts = (
            None if name is None else batch.cells[name].to_numpy().astype(float)
            for name in (columns.weight, columns.counts)
        )
        weight, squared_weight = counts, None
        if importance is not None:
            self._weight_unit = self._weight_unit or float(importance.max())
            if self._reference_sample.weights.has_importance:
                importance = (importance / self._weight_unit).clip(1e-150)
                weight = importance if counts is None else importance * counts
                squared_weight = weight * importance
        sample = replace(
            sample,
            weights=Weights(len(sample), weight, squared_weight, counts),
            segments=self.segment_encoder.to_column(self.segment_encoder.encode_batch(batch))
            if columns.by
            else None,
            groups=None if columns.groups is None else self.group_encoder.encode_batch(batch),
        )
        return TimedSample.from_sample(sample, times, is_unlabeled, self._weight_unit or 1.0)
