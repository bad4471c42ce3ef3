"""Load the files that `DataOptions` describes, and summarize how they were interpreted."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from calibrant.cli.evaluation import check_probability_scale
from calibrant.cli.follow_up import build_follow_up_spec, describe_follow_up
from calibrant.cli.options import DataOptions, ReportOptions, TimeOptions, parse_comma_separated
from calibrant.cli.output import check_output_paths
from calibrant.exceptions import AmbiguousInputError, InvalidInputError, InvalidParameterError
from calibrant.formatting.dropped_rows import format_dropped_row_clauses
from calibrant.io.arrays import is_npy_file, load_npy_dataset
from calibrant.io.compression import check_uncompressed_outputs
from calibrant.io.dataset import ColumnSpec, Dataset, locate_row_errors
from calibrant.io.features import read_training_features
from calibrant.io.header import normalize_name
from calibrant.io.join import JoinedFileSet, TableSource
from calibrant.io.loader import load_dataset
from calibrant.io.predicted_class import check_not_confidence_scores, is_binary_confidence_range
from calibrant.io.sources import FileSet, compute_file_hashes, find_files
from calibrant.io.table import SourceFile, quote_value
from calibrant.numerics.progress import track_progress
from calibrant.validation import constants
from calibrant.validation.errors import format_list
from calibrant.validation.options import DateOrder
from calibrant.validation.sample import Sample

if TYPE_CHECKING:
    from calibrant.io.timed_loader import TimedDataset
    from calibrant.report.rendering import ReportMetadata
    from calibrant.timeseries.timed_sample import TimedSample

type TableLoader = Callable[[TableSource, ColumnSpec, bool], tuple[Dataset, Sample | None]]
"""A function with the signature of `_load_tables`."""

_format_names = partial(format_list, formatter=str, style="count")


def load_data(
    data_options: DataOptions,
    report_options: ReportOptions,
    output: Path | None = None,
    *,
    time_options: TimeOptions | None = None,
    evaluation_only: bool = False,
    labeled: bool = True,
    extra_columns: Sequence[str] = (),
    baseline_scores: Sequence[str] = (),
    allow_summary: bool = True,
    table_loader: TableLoader | None = None,
) -> tuple[Dataset, Sample | None]:
    """Load the dataset of `data_options`, and its sample, which is None for multilabel data.

    `output` and the report must not overwrite an input file. The files are hashed only for a
    report. `table_loader` replaces `_load_tables`, and is called while the files are open. The
    column of `time_options` is read as an extra column. The other keywords are passed to
    `ColumnSpec`.
    """
    time_options = time_options or TimeOptions()
    follow_up = build_follow_up_spec(data_options, time_options)
    feature_names = _parse_feature_columns(data_options)
    columns = replace(
        _build_column_spec(data_options),
        evaluation_only=evaluation_only,
        labeled=labeled,
        extra_columns=[*extra_columns, *time_options.column_names, *feature_names],
        baseline_scores=baseline_scores,
        allow_summary=allow_summary,
        follow_up=follow_up,
    )
    output_paths = [output, report_options.report]
    check_uncompressed_outputs(*output_paths)
    with ExitStack() as stack:
        sources: list[SourceFile] = []

        def open_files(paths: Sequence[str]) -> FileSet:
            files = stack.enter_context(
                find_files(
                    paths,
                    data_options.sheet,
                    data_options.decimal,
                    data_options.no_header,
                    data_options.encoding,
                    check_totals=not data_options.no_totals,
                )
            )
            check_output_paths(output_paths, [source.path for source in files.sources])
            sources.extend(files.sources)
            return files

        dataset, sample = _read_files(
            data_options, columns, open_files, output_paths, table_loader or _load_tables
        )
        if report_options.report is not None:
            dataset = replace(dataset, file_hashes=compute_file_hashes(sources))
    if feature_names and sample is None:
        raise InvalidParameterError(
            f"--features needs one outcome per row, but {dataset.name} is multilabel; pass one "
            "--score and its --label"
        )
    if feature_names and not dataset.columns.score:
        raise InvalidParameterError(
            f"--features needs named columns, but {dataset.name} has none; pass a table"
        )
    return dataset, sample


def load_timed_data(
    data_options: DataOptions,
    time_options: TimeOptions,
    report_options: ReportOptions,
    output: Path | None = None,
    *,
    preprocess: Callable[[TimedSample], TimedSample] = lambda timed_sample: timed_sample,
    evaluation_only: bool = False,
    has_percent_units: bool = False,
) -> tuple[Sample, TimedDataset, ReportMetadata, ReportMetadata]:
    """Load the data as `load_data` does, then read the files again with their times.

    Return the sample of the first pass, the timed rows after `preprocess`, the metadata that
    describes them, and the files' hashes. `has_percent_units` is that of an earlier fit.
    """
    from calibrant.io.timed_loader import (
        TimeColumnSpec,
        build_follow_up_timed_dataset,
        load_timed_dataset,
    )

    time_column, period = time_options.time, time_options.period
    time_spec = TimeColumnSpec(time_column, period, time_options.date_order)
    timed_dataset: TimedDataset | None = None

    def load_timed_tables(
        files: TableSource, columns: ColumnSpec, reject_confidences: bool
    ) -> tuple[Dataset, Sample]:
        nonlocal timed_dataset
        columns = replace(columns, has_percent_units=columns.has_percent_units or has_percent_units)
        if columns.follow_up is not None:
            dataset = load_dataset(files, columns, partial(track_progress, "Reading"))
            timed_dataset = build_follow_up_timed_dataset(dataset, time_spec)
            rows = timed_dataset.timed_sample
            if evaluation_only:
                check_probability_scale(rows.sample.scale)
            timed_dataset = timed_dataset._replace(timed_sample=preprocess(rows))
            return dataset, rows.sample
        # This pass only validates the rows and infers their options. The next uses every row.
        max_rows = constants.get_max_in_memory_rows(len(columns.score))
        dataset, sample = _validate_tables(
            files, replace(columns, extra_columns=()), reject_confidences, max_rows
        )
        if sample is None:
            raise InvalidParameterError(
                f"--time needs one outcome per row, but {dataset.name} is multilabel; pass one "
                "--score and one --label at a time"
            )
        if evaluation_only:
            check_probability_scale(sample.scale)
        else:
            sample = dataset.restore_column_order(sample)
        progress_factory = partial(track_progress, "Reading the times")
        timed_dataset = load_timed_dataset(
            files, columns, sample, time_spec, preprocess, progress_factory
        )
        return dataset, sample

    dataset, sample = load_data(
        data_options,
        report_options,
        output,
        time_options=time_options,
        evaluation_only=evaluation_only,
        table_loader=load_timed_tables,
    )
    if timed_dataset is None or sample is None:
        raise InvalidInputError(
            f"--time needs named columns, but {dataset.name} has none; save the arrays as a table "
            "or an .npz file"
        )
    unlabeled_count = timed_dataset.missing_label_count
    rows_text = f"{dataset.row_count + unlabeled_count:,} rows of {dataset.name}"
    if unlabeled_count:
        rows_text += f", of which {unlabeled_count:,} have no label yet"
    dropped_rows = timed_dataset.timed_sample.sample.metadata.dropped_rows
    rows_text = "; ".join([rows_text, *format_dropped_row_clauses(dropped_rows)])
    if time_column is None:
        times_text = "none named, so these rows are the next period"
    else:
        times_text = f"{time_column}, {f'by {period}' if period else 'each of which is a period'}"
    metadata = dict(describe_data(dataset, sample)) | {"Read": rows_text, "Times": times_text}
    return sample, timed_dataset, list(metadata.items()), dataset.file_hashes


def attach_feature_columns(
    dataset: Dataset, sample: Sample, data_options: DataOptions, date_order: DateOrder | None
) -> Sample:
    """Return `sample` with the ``--features`` columns of `dataset`, if there are any."""
    names = _parse_feature_columns(data_options)
    features = read_training_features(dataset, names, date_order) if names else None
    name_by_key = {normalize_name(name): name for name in names}
    trusted_names = [
        name_by_key.get(normalize_name(name), name)
        for name in parse_comma_separated(data_options.trusted_features)
    ]
    return sample.with_features(features, trusted_names or None)


def attach_time_column(dataset: Dataset, sample: Sample, time_options: TimeOptions) -> Sample:
    """Return `sample` with the ``--time`` column of `dataset`, if any.

    With ``--event-time``, that column is only the start of follow-up, unless ``--period`` is set.
    """
    name, period = time_options.time, time_options.period
    if name is None or (dataset.columns.event_time_names and period is None):
        return sample
    from calibrant.io.timed_loader import TimeColumnSpec, get_row_times
    from calibrant.timeseries.periods import encode_periods
    from calibrant.timeseries.timed_sample import attach_times
    from calibrant.validation.date_parsing import DATE_ORDERS

    if not dataset.columns.score:
        raise InvalidInputError(
            f"--time needs named columns, but {dataset.name} has none; pass a table"
        )
    times, order = get_row_times(dataset, TimeColumnSpec(name, period, time_options.date_order))
    with locate_row_errors(dataset.source_batches, dataset.columns, time_name=name):
        _, period_ids = encode_periods(times, period, [order] if order else DATE_ORDERS)
    return attach_times(sample, period_ids)


def describe_data(dataset: Dataset, sample: Sample | None) -> list[tuple[str, str]]:
    """Return (title, text) pairs for the rows, the columns, and the inferred scale and classes."""
    columns = dataset.columns
    if sample is None:
        label_columns = dataset.to_label_columns()
        scale = label_columns.score_schema.scale
        pairs_text = _format_class_columns([str(label) for label in label_columns.labels], columns)
        labels_text = f"{pairs_text}; multilabel, each with its own outcome"
    else:
        scale = sample.input_scale
        has_classes = columns.labeled and columns.follow_up is None
        labels_text = _describe_labels(dataset, sample) if has_classes else ""
    scores_text = f"{_format_names(columns.score)}, " if columns.score else ""
    metadata = [
        ("Read", _describe_rows(dataset)),
        ("Scores", f"{scores_text}on the {scale.name} scale"),
        ("Labels", labels_text),
        *describe_follow_up(dataset),
        ("Weights", columns.weight),
        ("Counts", columns.counts),
        ("Segments", " by ".join(columns.by)),
        ("Groups", columns.groups),
    ]
    return [(title, text) for title, text in metadata if text]


def _parse_feature_columns(data_options: DataOptions) -> list[str]:
    """Return the distinct columns of ``--features``, and check that none has another role."""
    features = {normalize_name(name): name for name in parse_comma_separated(data_options.features)}
    if data_options.features and not features:
        raise InvalidParameterError("--features is empty; pass at least one column name")
    columns_by_option: dict[str, Sequence[str | None]] = {
        "--label": parse_comma_separated(data_options.label),
        "--events": [data_options.events],
        "--duration": [data_options.duration],
        "--event-time": [data_options.event_time],
        "--score": parse_comma_separated(data_options.score),
        "--weight": [data_options.weight],
        "--counts": [data_options.counts],
    }
    for option, columns in columns_by_option.items():
        for normalized_name, name in features.items():
            if any(column and normalize_name(column) == normalized_name for column in columns):
                is_outcome = option not in ("--score", "--weight", "--counts")
                reason = ", which leaks the outcome" if is_outcome else ""
                raise InvalidParameterError(
                    f"the feature {quote_value(name)} is also the {option} column{reason}; remove "
                    "it from --features"
                )
    return list(features.values())


def _build_column_spec(options: DataOptions) -> ColumnSpec:
    """Check that `options` are consistent, and convert them to a `ColumnSpec`."""
    events, predicted = options.events, options.predicted_column
    if options.on is not None and options.labels is None:
        raise InvalidParameterError(
            f"--on {options.on} needs a second file to join; pass it with --labels FILE"
        )
    if events is not None and options.counts is None:
        raise InvalidParameterError(
            "--events needs --counts, the column of each row's number of observations"
        )
    if events is not None and (options.label or predicted is not None):
        raise InvalidParameterError(
            "--events already specifies the outcomes; remove --label and --predicted"
        )
    if options.multilabel and (events is not None or predicted is not None):
        raise InvalidParameterError(
            "--multilabel cannot be combined with --events or --predicted; pass one --label "
            "column for each score"
        )
    return ColumnSpec(
        score=parse_comma_separated(options.score),
        label=parse_comma_separated(options.label) if events is None else [events],
        weight=options.weight,
        counts=options.counts,
        by=options.by or [],
        groups=options.groups,
        scale=options.scale,
        has_percent_units=options.scale == "percent",
        pos_label=options.pos_label,
        classes=parse_comma_separated(options.classes),
        predicted=predicted,
        has_event_counts=events is not None,
        multilabel=options.multilabel,
    )


def _read_files(
    options: DataOptions,
    columns: ColumnSpec,
    open_files: Callable[[Sequence[str]], FileSet],
    output_paths: Sequence[Path | None],
    table_loader: TableLoader,
) -> tuple[Dataset, Sample | None]:
    """Read .npy arrays, or tables that are joined to the ``--labels`` file if there is one."""
    files = open_files(options.data)
    if is_npy_file(files):
        if columns.baseline_scores:
            raise InvalidParameterError(
                f"--versus needs named columns, but {files.name} has none; pass a table"
            )
        if options.labels is not None:
            if columns.label or options.on is not None:
                raise InvalidParameterError(
                    f"{files.name} has no named columns, so --labels cannot be combined with "
                    "--label or --on; pass only --label LABELS.npy"
                )
            columns = replace(columns, label=[options.labels])
        check_output_paths(output_paths, [Path(name) for name in columns.all_names])
        dataset = load_npy_dataset(files, columns)
        return dataset, _build_sample(dataset)
    needs_label = columns.labeled and not columns.event_time_names
    if not columns.score or (needs_label and not columns.label):
        required = "--score and --label are" if needs_label else "--score is"
        raise InvalidParameterError(
            f"{required} required for a table; pass the names of the columns to read"
        )
    label_files = files if options.labels is None else open_files([options.labels])
    columns = replace(
        columns,
        score=files.expand_column_names(columns.score),
        label=label_files.expand_column_names(columns.label),
    )
    _check_column_counts(columns)
    # Any value of --predicted, including "none", declares what the scores are.
    reject_confidences = options.predicted is None and not (
        columns.has_event_counts or columns.multilabel or columns.follow_up
    )
    if label_files is files:
        return table_loader(files, columns, reject_confidences)
    joined_files = JoinedFileSet(files, label_files, columns, options.on)
    return table_loader(joined_files, joined_files.columns, reject_confidences)


def _check_column_counts(columns: ColumnSpec) -> None:
    """Check that the other options support the numbers of score and label columns."""
    score_count, label_count = len(columns.score), len(columns.label)
    actual = f"got {score_count} --score and {label_count} --label columns"
    if columns.predicted is not None and max(score_count, label_count) > 1:
        raise InvalidParameterError(
            f"--predicted needs one --score (the confidence) and one --label, but {actual}"
        )
    if columns.follow_up is not None and max(score_count, label_count) > 1:
        raise InvalidParameterError(
            f"--horizon needs one --score, the risk of the event, and one --label, but {actual}"
        )
    if columns.has_event_counts and (score_count > 2 or label_count > 1):
        raise InvalidParameterError(
            f"--events needs a binary outcome, but got {score_count} --score and {label_count} "
            "--events columns; pass one --score, for the outcome that is counted"
        )
    if columns.baseline_scores:
        if score_count > 1 or label_count > 1 or columns.predicted is not None:
            raise InvalidParameterError(
                "--versus needs one --score, one --label and no --predicted; for other inputs, "
                "use the Python API"
            )
        model_columns = [*columns.score, *columns.baseline_scores]
        if len(set(model_columns)) < len(model_columns):
            raise InvalidParameterError(
                f"--score and --versus repeat a column ({_format_names(model_columns)}); "
                "pass each model's column once"
            )
    if columns.multilabel and score_count != label_count:
        raise InvalidParameterError(f"--multilabel needs one --label for each score, but {actual}")


def _load_tables(
    files: TableSource, columns: ColumnSpec, reject_confidences: bool
) -> tuple[Dataset, Sample | None]:
    """Apply `_validate_tables`, with every row for an evaluation, and a memory limit for a fit."""
    column_count = len(columns.score) + len(columns.extra_columns)
    max_rows = None if columns.evaluation_only else constants.MAX_IN_MEMORY_SCORES // column_count
    dataset, sample = _validate_tables(files, columns, reject_confidences, max_rows)
    unlabeled_count = sum(
        dataset.dropped_rows.get(reason, 0) for reason in ("missing_label", "unmatched_id")
    )
    if (
        sample is not None
        and unlabeled_count > max(10, dataset.row_count / 10)
        and sample.get_single_class() is not None
    ):
        raise AmbiguousInputError(
            f"{dataset.name}: {unlabeled_count:,} rows have no label, and all other rows have the "
            "same outcome; if no label denotes the other outcome, fill it in, and otherwise remove "
            "those rows"
        )
    return dataset, sample


def _validate_tables(
    files: TableSource, columns: ColumnSpec, reject_confidences: bool, max_rows: int | None
) -> tuple[Dataset, Sample | None]:
    """Load the dataset and the sample from `files`. `max_rows` is passed to `load_dataset`.

    If `reject_confidences` is True, raise an error for a single score column that appears to be
    the confidence in a predicted class.
    """
    reject_confidences = reject_confidences and len(columns.score) == len(columns.label) == 1
    try:
        dataset = load_dataset(files, columns, partial(track_progress, "Reading"), max_rows)
        sample = _build_sample(dataset)
    except ValueError:
        if reject_confidences:  # the original error would wrongly blame the labels
            check_not_confidence_scores(files, columns)
        raise
    if (
        reject_confidences
        and sample is not None
        and is_binary_confidence_range(*sample.score_range)
    ):
        check_not_confidence_scores(files, columns)
    return dataset, sample


def _build_sample(dataset: Dataset) -> Sample | None:
    """Convert `dataset` to a sample, or return None if it is multilabel."""
    return None if dataset.is_multilabel else dataset.to_sample()


def _describe_rows(dataset: Dataset) -> str:
    """Describe how many rows were read, dropped, subsampled or summarized."""
    clauses = [f"{dataset.row_count:,} rows of {dataset.name}"]
    clauses += format_dropped_row_clauses(dataset.dropped_rows)
    if dataset.summary is not None:
        clauses.append(f"all summarized in {len(dataset.summary.cells):,} cells")
    return "; ".join(clauses)


def _describe_labels(dataset: Dataset, sample: Sample) -> str:
    """Describe the label columns, and how their classes map to the score columns."""
    columns, label_names = dataset.columns, _format_names(dataset.columns.label_names)
    classes = sample.input_classes if len(columns.score) > 1 else sample.classes
    class_names = [
        str(dataset.binary_label_names.get(label, label)).removesuffix(".0")
        for label in classes.tolist()
    ]
    if columns.predicted is not None:
        return (
            f"{label_names}; the outcome is whether it equals the predicted class, "
            f"{columns.predicted}"
        )
    if columns.has_event_counts and len(columns.score) < 2 and class_names[1] == "1":
        return f"{label_names}: how many of each row's cases were positive"
    if len(columns.score) > 1:
        pairs_text = _format_class_columns(class_names, columns)
        return pairs_text if len(columns.label) > 1 else f"{label_names}: {pairs_text}"
    if len(class_names) > 2:
        return f"{label_names}: the columns' classes are {_format_names(class_names)}"
    return f"{label_names}; the positive class is {class_names[1]}"


def _format_class_columns(class_names: list[str], columns: ColumnSpec) -> str:
    """Format each class with its score column, or only their count if the columns are unnamed."""
    if not columns.score:
        return f"{columns.label[0]}, {len(class_names):,} columns"
    pairs = zip(class_names, columns.score, strict=True)
    return _format_names([f"{class_name} for {column}" for class_name, column in pairs])
