"""Conversion to a `TimedSample` of one summary per time, or of a summary with time in ``by=``."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TypeIs, cast

import numpy as np

from calibrant.exceptions import (
    InvalidInputError,
    InvalidParameterError,
    RowError,
    ScaleMismatchError,
)
from calibrant.frames.summary.result import Summary
from calibrant.timeseries.periods import encode_times
from calibrant.timeseries.timed_sample import TimedSample, convert_unlabeled_scores
from calibrant.validation.categories import CategoricalColumn
from calibrant.validation.date_parsing import DATE_ORDERS
from calibrant.validation.errors import format_list, format_value
from calibrant.validation.options import DateOrder, Label
from calibrant.validation.sample import Sample, Weights
from calibrant.validation.validators import AggregatedInput, InputOptions, validate_input


def contains_summaries(
    data: object,
) -> TypeIs[AggregatedInput | Sequence[AggregatedInput] | Mapping[Label, AggregatedInput]]:
    """Return whether `data` is a summary, or a list, tuple or dict of summaries."""
    items = list(data.values()) if isinstance(data, Mapping) else data
    first_item = items[0] if isinstance(items, list | tuple) and items else items
    return isinstance(first_item, AggregatedInput)


def convert_summaries_to_timed_sample(
    data: object,
    time: object,
    period: str | None,
    options: InputOptions,
    row_arguments: Sequence[object],
    date_orders: Sequence[DateOrder] = DATE_ORDERS,
) -> TimedSample:
    """Convert `data`, for which `contains_summaries` is true, to a `TimedSample`.

    `row_arguments` are the caller's arguments that apply only to individual rows, and must be None.
    """
    if any(argument is not None for argument in row_arguments):
        raise InvalidParameterError(
            "summaries already contain the scores, labels, weights and segments; omit those "
            "arguments"
        )
    if isinstance(data, Mapping):
        if time is not None:
            raise InvalidParameterError(
                "time conflicts with a dict of summaries, whose keys are the times; omit time="
            )
        data, time = list(data.values()), list(data)
    parts = [] if isinstance(data, AggregatedInput) else cast(Sequence[Summary], data)
    summary = data if isinstance(data, AggregatedInput) else _stack_summaries(parts)
    sample, is_unlabeled = _to_sample_with_unlabeled(summary, options)
    weight_unit = 1.0
    if isinstance(summary, Summary):
        labeled_weight = sample.weights.to_array()[~is_unlabeled].sum()
        weight_unit = float(summary.cells.sums[1].sum() / labeled_weight)
    if (segments := sample.segments) is None:  # all rows are in one period
        encoded_times = None if time is None else encode_times([time], period, date_orders)
        history = TimedSample.from_sample(sample, encoded_times, is_unlabeled, weight_unit)
        return replace(history, last_times=history.times)
    time_index = 0 if parts else _find_time_column(segments, time)
    time_values = [key[time_index] for key in segments.categories]
    if parts:
        encoding, times = encode_times(
            np.arange(len(parts)) if time is None else time, period, date_orders
        )
        if len(times) != len(parts):
            raise InvalidInputError(
                f"time has {len(times)} values for {len(parts)} summaries; pass one value "
                "per summary"
            )
        times = times[np.array(time_values)]
    else:
        try:
            encoding, times = encode_times(time_values, period, date_orders)
        except RowError as error:
            raise InvalidInputError(
                f"the summary's column {format_value(segments.names[time_index])}: {error.reason}"
            ) from None
    history = TimedSample.from_sample(
        replace(sample, segments=_drop_column(segments, time_index)),
        (encoding, times[segments.codes]),
        is_unlabeled,
        weight_unit,
    )
    return replace(history, last_times=history.times)


def _stack_summaries(parts: Sequence[Summary]) -> Summary:
    """Merge `parts`, with the index of each part as a new first segment column."""
    if other_types := [type(part).__name__ for part in parts if not isinstance(part, Summary)]:
        raise InvalidInputError(
            f"each item must be a Summary of one score column, got {other_types[0]}"
        )
    if len({part._infer_scale() for part in parts} - {None}) > 1:
        raise ScaleMismatchError(
            "the summaries are inferred to have different scales; pass scale= to summarize"
        )

    def add_index_column(index: int, part: Summary) -> Summary:
        def extend_key(prefix: Label, key: Label) -> Label:
            if part.by is None:
                return prefix
            return (prefix, *key) if isinstance(key, tuple) else (prefix, key)

        cells, unlabeled_cells = (
            replace(table, segments=[extend_key(index, key) for key in table.segments])
            for table in (part.cells, part.unlabelled)
        )
        by = cast(str | tuple[str, ...], extend_key("time", part.by))
        return replace(part, by=by, cells=cells, unlabelled=unlabeled_cells)

    return Summary.of_parts([add_index_column(index, part) for index, part in enumerate(parts)])


def _to_sample_with_unlabeled(
    summary: AggregatedInput, options: InputOptions
) -> tuple[Sample, np.ndarray]:
    """Return a sample that includes the unlabeled rows of `summary`, and a mask of those rows."""
    if not isinstance(summary, Summary) or not len(unlabeled_cells := summary.unlabelled):
        sample = validate_input(summary, None, options=options)
        return sample, np.zeros(len(sample), bool)
    invalid = {role: count for role, count in summary.invalid.items() if role != "label"}
    sample = validate_input(replace(summary, invalid=invalid), None, options=options)
    counts, weight_sum, squared_weight_sum, *_ = np.hstack(
        [summary.cells.sums, unlabeled_cells.sums]
    )
    segments = sample.segments
    unlabeled_segments = replace(summary, cells=unlabeled_cells)._build_segment_column()
    if segments is not None and unlabeled_segments is not None:
        segments = replace(
            segments,
            categories=segments.categories + unlabeled_segments.categories,
            codes=np.append(segments.codes, unlabeled_segments.codes + len(segments.categories)),
        )
    factor = counts.sum() / weight_sum.sum()
    is_weighted = not np.array_equal([weight_sum, squared_weight_sum], [counts, counts])
    squares = squared_weight_sum * factor**2 if is_weighted else None
    scores = convert_unlabeled_scores(sample, unlabeled_cells.compute_score_statistics()[1])
    full_sample = replace(
        sample,
        scores=np.append(sample.scores, scores),
        y=np.append(sample.y, np.zeros(len(unlabeled_cells))),
        weights=Weights(len(counts), weight_sum * factor, squares, counts),
        segments=segments,
    )
    return full_sample.take(slice(None)), np.arange(len(full_sample)) >= len(sample)


def _find_time_column(segments: CategoricalColumn, time: object) -> int:
    """Return the index of the column `time`, which may be None if there is only one column."""
    if time is None and len(segments.names) == 1:
        return 0
    if not isinstance(time, str) or time not in segments.names:
        raise InvalidParameterError(
            f"time must name one of the summary's by= columns ({format_list(segments.names)}), "
            f"got {format_value(time)}"
        )
    return segments.names.index(time)


def _drop_column(segments: CategoricalColumn, index: int) -> CategoricalColumn | None:
    """Remove the crossed column at `index`. Returns None if it is the only one."""
    if not (names := segments.names[:index] + segments.names[index + 1 :]):
        return None
    code_by_key: dict[tuple[object, ...], int] = {}
    new_codes = [
        code_by_key.setdefault(key[:index] + key[index + 1 :], len(code_by_key))
        for key in segments.categories
    ]
    return CategoricalColumn(names, list(code_by_key), np.array(new_codes)[segments.codes])
