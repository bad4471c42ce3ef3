"""Several models of the same outcomes, each of which may lack a score for some rows."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from calibrant.exceptions import InvalidInputError
from calibrant.validation.containers import ArrayLike, as_2d_array, as_float_array
from calibrant.validation.dropped_rows import DroppedRows
from calibrant.validation.errors import format_value
from calibrant.validation.sample import Sample, validate_weights


def mark_missing_scores(scores: ArrayLike) -> np.ndarray:
    """Return a mask of the rows whose `scores` are all missing."""
    return np.asarray(np.isnan(as_2d_array(as_float_array(scores, "p"))).all(axis=1))


def validate_scored_rows[Weight: ArrayLike | None](
    scores: ArrayLike,
    sample_weight: Weight,
    validate: Callable[[ArrayLike, Weight | np.ndarray], Sample],
) -> Sample | None:
    """Validate the rows whose `scores` are not all missing, or return None if there is none.

    `validate` receives `sample_weight` with 0 for the other rows, so that the sample and any error
    still refer to the rows of the input. The sample's `dropped_rows` counts them.
    """
    is_missing = mark_missing_scores(scores)
    if not is_missing.any():
        return validate(scores, sample_weight)
    weight = validate_weights(sample_weight, "sample_weight", len(is_missing))
    weight = np.where(is_missing, 0.0, 1.0 if weight is None else weight)
    if not weight.any():
        return None
    sample = validate(scores, weight)
    sample.metadata.check_alignment(sample_weight=sample_weight)
    return sample.with_dropped_rows(count_missing_scores(is_missing))


def count_missing_scores(is_missing: np.ndarray) -> DroppedRows:
    """Convert the mask `is_missing` over the input rows to counts."""
    return record_missing_scores(DroppedRows({}, len(is_missing)), int(is_missing.sum()))


def record_missing_scores(dropped_rows: DroppedRows, row_count: int) -> DroppedRows:
    """Return `dropped_rows` after `row_count` of the used rows are dropped for a missing score."""
    counts = {**dropped_rows, "missing_score": dropped_rows.get("missing_score", 0) + row_count}
    return DroppedRows(counts, dropped_rows.used_row_count - row_count)


def check_same_classes[Name](samples: Mapping[Name, Sample]) -> None:
    """Raise InvalidInputError unless all `samples` have the same classes and positive class."""
    (baseline_name, baseline), *others = samples.items()
    for name, sample in others:
        if (
            sample.scores.ndim != baseline.scores.ndim
            or {*sample.classes} != {*baseline.classes}
            or (sample.is_binary and sample.classes[1] != baseline.classes[1])
        ):
            raise InvalidInputError(
                f"models {format_value(name)} and {format_value(baseline_name)} do not have the "
                "same classes and positive class; pass probabilities of the same outcome for both"
            )


def find_common_rows(samples: Sequence[Sample]) -> list[np.ndarray | slice]:
    """Return an index into each of `samples` that selects the input rows that all of them have."""
    row_count = samples[0].metadata.row_count or 0
    is_common = np.ones(row_count, bool)
    for sample in samples:
        if (indices := sample.metadata.row_indices) is not None:
            is_common &= np.bincount(indices, minlength=row_count) > 0
    masks = [
        is_common if (indices := sample.metadata.row_indices) is None else is_common[indices]
        for sample in samples
    ]
    return [slice(None) if mask.all() else np.flatnonzero(mask) for mask in masks]


def select_common_rows[Name](samples: Mapping[Name, Sample]) -> dict[Name, Sample] | None:
    """Restrict `samples` to the rows that all of them have, or return None if there is none."""
    subsets = {}
    for (name, sample), rows in zip(
        samples.items(), find_common_rows(list(samples.values())), strict=True
    ):
        if isinstance(rows, np.ndarray):
            if len(rows) == 0:
                return None
            sample = sample.take(rows)
        subsets[name] = sample
    return subsets
