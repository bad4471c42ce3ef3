"""`ColumnSpec`, the columns that a command requests, and `Dataset`, the rows read from them."""

import shlex
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from calibrant.exceptions import DataFileError, RowError
from calibrant.io.table import Batch, build_batch_error, quote_value
from calibrant.validation.categories import CategoricalColumn
from calibrant.validation.containers import ArrayLike
from calibrant.validation.dropped_rows import DroppedRows
from calibrant.validation.missing_scores import (
    mark_missing_scores,
    record_missing_scores,
    validate_scored_rows,
)
from calibrant.validation.options import Label, ScaleOption
from calibrant.validation.sample import Sample
from calibrant.validation.scales import MIN_ROUNDED_PROBABILITY
from calibrant.validation.time_to_event import TimeToEvent
from calibrant.validation.unlabeled import validate_unlabeled_input
from calibrant.validation.validators import (
    InputOptions,
    MultilabelSample,
    validate_input,
    validate_multilabel_inputs,
)

if TYPE_CHECKING:
    from calibrant.frames.summary.result import Summary
    from calibrant.io.follow_up import FollowUpMetadata, FollowUpSpec

LABEL_FILE_SUFFIX = " (labels)"
"""Appended to the name of a label file's column if a score file's requested column has it too."""

# Labels are inferred to be multilabel only if the rows that are not one-hot exceed both limits.
# Fewer such rows are treated as errors.
_MAX_NON_ONE_HOT_PROPORTION, _MAX_NON_ONE_HOT_ROWS = 0.1, 5
_ROW_SUM_TOLERANCE = 0.15  # allows for rounded probabilities


@dataclass(frozen=True)
class ColumnSpec:
    """The role of each requested column, and the options for interpreting scores and labels."""

    score: Sequence[str]
    label: Sequence[str]
    weight: str | None = None
    counts: str | None = None
    by: Sequence[str] = ()
    groups: str | None = None
    scale: ScaleOption = "auto"
    has_percent_units: bool = False
    """If True, the score 50% is 50 rather than 0.5."""
    pos_label: str | None = None
    classes: Sequence[str] = ()
    predicted: str | None = None
    has_event_counts: bool = False
    """If True, the label column has the number of positives among each row's `counts`."""
    multilabel: bool = False
    evaluation_only: bool = False
    labeled: bool = True
    """If False, the command reads no outcomes, and `label` is empty."""
    extra_columns: Sequence[str] = ()
    """Other columns that the command needs, such as a rating grade or features."""
    baseline_scores: Sequence[str] = ()
    """The score columns of other models for the same outcome."""
    allow_summary: bool = True
    """If False, the command needs each row's exact score, however large the files are."""
    follow_up: FollowUpSpec | None = None
    """If set, the outcome is a time to an event, and `label` has its event codes or is empty."""

    @property
    def duration_names(self) -> list[str]:
        """The name of the duration column, if there is one."""
        return [name] if self.follow_up and (name := self.follow_up.duration) else []

    @property
    def event_time_names(self) -> list[str]:
        """The name of the event time column, if there is one."""
        return [name] if self.follow_up and (name := self.follow_up.event_time) else []

    @property
    def label_names(self) -> list[str]:
        """The label columns' names, without `LABEL_FILE_SUFFIX`."""
        return [name.removesuffix(LABEL_FILE_SUFFIX) for name in self.label]

    @property
    def weight_names(self) -> list[str]:
        """The names of the weight column and the count column, if they are requested."""
        return [name for name in (self.weight, self.counts) if name is not None]

    @property
    def categorical_names(self) -> list[str]:
        """The distinct columns that are read as strings, other than `predicted`."""
        names = (*self.by, self.groups, *self.extra_columns, *self.event_time_names)
        return list(dict.fromkeys(name for name in names if name is not None))

    @property
    def all_names(self) -> list[str]:
        """The names of all the columns to read."""
        # The predicted class may also be a segment column.
        text_names = dict.fromkeys(
            name for name in (*self.categorical_names, self.predicted) if name is not None
        )
        outcome_names = [*self.label, *self.duration_names]
        return [*self.score, *self.baseline_scores, *outcome_names, *self.weight_names, *text_names]


@contextmanager
def locate_row_errors(
    batches: Sequence[Batch], columns: ColumnSpec, file_name: str = "", time_name: str | None = None
) -> Iterator[None]:
    """Re-raise a `RowError` with the file, line and column of the invalid value.

    The error's row indexes the concatenation of `batches`, or the `.npy` array `file_name`.
    """
    try:
        yield
    except RowError as error:
        names = {
            "y": columns.label,
            "sample_weight": [columns.weight],
            "counts": [columns.counts],
            "time": [time_name],
        }.get(error.parameter_name, columns.score)
        if not columns.score:  # .npy input: the names are file paths, and rows are indexed from 0
            raise RowError(str(names[0]) if names else file_name, *error.args[1:]) from None
        name = names[error.column or 0] if len(names) == 1 or error.column is not None else None
        if not batches:
            raise
        raise build_batch_error(batches, error.row, name, error.reason) from None


@dataclass(frozen=True)
class Dataset:
    """The rows read from data files, in the form that `calibrant.validation` accepts.

    The arrays have every complete row, or a seeded subsample that `dropped_rows` records. For a
    large binary problem, `summary` aggregates every row instead: `scores` is then empty, and the
    other arrays are None.
    """

    name: str
    columns: ColumnSpec
    scores: np.ndarray | pl.DataFrame
    y: ArrayLike | TimeToEvent | None
    row_count: int
    """The number of rows in the files that have a score and a label."""
    dropped_rows: DroppedRows = field(default_factory=DroppedRows)
    sample_weight: np.ndarray | None = None
    counts: np.ndarray | None = None
    segments: CategoricalColumn | None = None
    groups: ArrayLike | CategoricalColumn | None = None
    extra_columns: pl.DataFrame = field(default_factory=pl.DataFrame)
    """`columns.baseline_scores` as floats, and `columns.extra_columns` as strings."""
    pos_label: Label = None
    classes: list[Label] | None = None
    binary_label_names: dict[float, str] = field(default_factory=dict)
    """The boolean words that were parsed as the labels 0 and 1, if any."""
    source_batches: Sequence[Batch] = ()
    """The batches that the rows came from, without their cells, for locating errors."""
    summary: Summary | None = None
    follow_up_metadata: FollowUpMetadata | None = None
    file_hashes: Sequence[tuple[str, str]] = ()
    """The result of `compute_file_hashes`, for a report."""

    @property
    def input_options(self) -> InputOptions:
        """The user's options, with `pos_label` and `classes` parsed like the label cells."""
        options = InputOptions(self.columns.scale, self.pos_label, self.classes)
        return (
            options._replace(purpose="evaluate_scores") if self.columns.evaluation_only else options
        )

    @property
    def is_multilabel(self) -> bool:
        """Whether each score column has a separate binary outcome, as passed or as inferred."""
        return self.columns.multilabel or self._non_one_hot_row_count > max(
            _MAX_NON_ONE_HOT_ROWS, _MAX_NON_ONE_HOT_PROPORTION * len(self.scores)
        )

    @cached_property
    def _non_one_hot_row_count(self) -> int:
        """The number of label rows that do not sum to 1, or 0 if all score rows sum to 1."""
        shape: tuple[int, ...] = getattr(self.y, "shape", ())
        if len(shape) != 2 or shape[1] < 2 or shape != self.scores.shape:
            return 0
        y = np.asarray(self.y)
        if y.dtype.kind not in "biuf" or not 0 <= y.min() <= y.max() <= 1:
            return 0
        count = np.count_nonzero(np.abs(y.sum(axis=1, dtype=float) - 1) > _ROW_SUM_TOLERANCE)
        if not count or (x := np.asarray(self.scores)).dtype.kind not in "biuf":
            return 0
        is_distribution = (
            x.min() >= MIN_ROUNDED_PROBABILITY
            and (np.abs(x.sum(axis=1, dtype=float) - 1) <= _ROW_SUM_TOLERANCE).all()
        )
        return 0 if is_distribution else int(count)

    def to_sample(self, *, move_positive_column_last: bool = True) -> Sample:
        """Validate the rows, and return them with their scale, classes, segments and groups."""
        if self.columns.baseline_scores:
            if (sample := self.to_model_sample(name := self.columns.score[0])) is None:
                raise DataFileError(
                    f"{self.name}: the --score column {quote_value(name)} has no value in any "
                    "labeled row; pass another model as --score"
                )
            return sample
        options = self.input_options._replace(move_positive_column_last=move_positive_column_last)
        scores = self.scores if self.summary is None else self.summary
        try:
            with self.locate_row_errors():
                sample = (
                    validate_input(scores, self.y, self.sample_weight, self.counts, options)
                    if self.columns.labeled
                    else validate_unlabeled_input(scores, self.sample_weight, self.counts, options)
                )
        except ValueError as error:
            if (advice := self._find_label_advice()) is None:
                raise
            raise DataFileError(f"{error}; {advice}") from None
        return self.attach_row_context(sample)

    def restore_column_order(self, sample: Sample) -> Sample:
        """Return `sample` with its classes in the order of the file's score columns.

        A calibrator is saved in that order, since arrays and ONNX inputs are matched by position.
        The result is `sample` itself if it is already in that order.
        """
        if not sample.metadata.columns_swapped:
            return sample
        return replace(
            self.to_sample(move_positive_column_last=False),
            features=sample.features,
            times=sample.times,
        )

    def get_model_scores(self, name: str) -> np.ndarray | pl.DataFrame:
        """Return the column `name`: the score column, or one of `columns.baseline_scores`."""
        return self.extra_columns[[name]] if name in self.columns.baseline_scores else self.scores

    def to_model_sample(self, name: str) -> Sample | None:
        """Apply `to_sample` to the rows with a score in `name`, or return None if there is none."""
        scores = self.get_model_scores(name)
        columns = replace(self.columns, score=[name], baseline_scores=())
        dataset = replace(self, columns=columns, scores=scores)
        with dataset.locate_row_errors():
            sample = validate_scored_rows(
                scores,
                self.sample_weight,
                lambda _, weight: replace(dataset, sample_weight=weight).to_sample(),
            )
        return sample and sample.with_dropped_rows(
            self.count_dropped_rows(mark_missing_scores(scores))
        )

    def count_dropped_rows(self, is_missing: np.ndarray) -> DroppedRows:
        """Return `dropped_rows`, with the rows of the mask `is_missing` as missing scores."""
        if self.columns.has_event_counts:  # each line of a file is then up to two rows
            line_starts = [np.diff(batch.line_numbers, prepend=-1) for batch in self.source_batches]
            is_missing = is_missing[np.concatenate(line_starts) != 0]
        return record_missing_scores(self.dropped_rows, int(is_missing.sum()))

    def to_label_columns(self) -> MultilabelSample:
        """Return one sample per label of multilabel rows. Each is validated during iteration."""
        if self.classes is not None:
            raise DataFileError(
                f"{self.name} is multilabel, so --classes does not apply; remove --classes"
            )
        with self.locate_row_errors():
            result = validate_multilabel_inputs(
                self.scores, self.y, self.sample_weight, self.counts, self.input_options
            )

        def iter_samples() -> Iterator[Sample | None]:
            with self.locate_row_errors():
                for sample in result.samples:
                    yield None if sample is None else self.attach_row_context(sample)

        return result._replace(samples=iter_samples())

    def validate_rows(self) -> None:
        """Raise for the first invalid row."""
        if not self.is_multilabel:
            self.to_sample()
            return
        for _ in self.to_label_columns().samples:
            pass

    def locate_row_errors(self) -> AbstractContextManager[None]:
        """Re-raise a `RowError` about this dataset's arrays with the file, line and column."""
        return locate_row_errors(self.source_batches, self.columns, self.name)

    def attach_row_context(self, sample: Sample) -> Sample:
        """Return `sample` with this dataset's segments, groups and dropped rows."""
        sample = sample.with_segments(self.segments, "--by").with_groups(self.groups)
        return sample.with_dropped_rows(self.dropped_rows)

    def _find_label_advice(self) -> str | None:
        """Return advice that names an option under which the labels could be valid, if any."""
        if self._non_one_hot_row_count:
            return "if a row may have several labels or none, pass --multilabel"
        y = self.y
        if (
            isinstance(y, np.ndarray)
            and y.ndim == 1
            and y.dtype.kind in "iu"
            and self.scores.shape[1:] in ((), (1,))
            and self.counts is not None
            and y.shape == self.counts.shape
            and len(np.unique(y[:100_000])) > 2
            and (y <= self.counts).all()
        ):
            name = shlex.quote(self.columns.label_names[0])
            return f"if the labels are counts of positives, pass --events {name} instead of --label"
        return None
