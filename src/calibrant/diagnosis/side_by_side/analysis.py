"""Computation of a `SideBySide` from the forecasts of several models."""

from collections.abc import Callable, Mapping

import numpy as np

from calibrant.diagnosis.analysis import DiagnosisOptions, compute_diagnosis
from calibrant.diagnosis.side_by_side.differences import compute_differences
from calibrant.diagnosis.side_by_side.result import SideBySide
from calibrant.exceptions import InvalidInputError, InvalidParameterError
from calibrant.metrics.binary_views import group_duplicate_cases
from calibrant.validation.containers import ArrayLike
from calibrant.validation.dropped_rows import DroppedRows
from calibrant.validation.errors import format_list, format_option, format_value
from calibrant.validation.missing_scores import (
    check_same_classes,
    count_missing_scores,
    mark_missing_scores,
    validate_scored_rows,
)
from calibrant.validation.sample import Sample
from calibrant.validation.validators import validate_model_inputs

MAX_MODELS = 50  # the time and the output grow with the number of pairs


def check_model_count(count: int) -> None:
    """Raise InvalidParameterError unless `count` is between 2 and `MAX_MODELS`."""
    if not 2 <= count <= MAX_MODELS:
        raise InvalidParameterError(
            f"a side-by-side diagnosis needs scores from 2 to {MAX_MODELS} models, but got "
            f"{count:,}; pass that many, or diagnose each model separately"
        )


def diagnose_models(
    y: object,
    p: Mapping[str, ArrayLike],
    sample_weight: ArrayLike | None,
    validate_model: Callable[[ArrayLike, ArrayLike | None], Sample],
    attach_context: Callable[[Sample], Sample],
    options: DiagnosisOptions,
) -> SideBySide:
    """Run `diagnose` for the dict `p`. `attach_context` adds the segments, groups and times."""
    check_model_count(len(p))
    samples = validate_model_inputs(
        y, p, lambda scores: validate_scored_rows(scores, sample_weight, validate_model)
    )
    masks = [mark_missing_scores(p[name]) for name, sample in samples.items() if sample is not None]
    return compute_side_by_side(
        {name: sample and attach_context(sample) for name, sample in samples.items()},
        options,
        count_missing_scores(np.all(np.atleast_2d(masks), axis=0)),
    )


def compute_side_by_side(
    model_samples: Mapping[str, Sample | None],
    options: DiagnosisOptions,
    dropped_rows: DroppedRows,
) -> SideBySide:
    """Diagnose each model on its own rows, and compare each pair on their common rows.

    A model without any score has the sample None. `dropped_rows` are those that no model has.
    """
    check_model_count(len(model_samples))
    samples = {name: sample for name, sample in model_samples.items() if sample is not None}
    skipped = tuple(name for name in model_samples if name not in samples)
    if len(samples) < 2:
        raise InvalidInputError(
            f"every score of {format_list(skipped)} is missing, which leaves fewer than two "
            "models; pass at least two that have scores"
        )
    check_same_classes(samples)
    for name, sample in samples.items():
        if sample.groups is not None and np.ptp(sample.groups) == 0:
            raise InvalidInputError(
                f"model {format_value(name)} has scores in only one of the "
                f"{format_option('groups')}, but cluster-robust intervals need at least two; omit "
                "that model, or the groups"
            )
    diagnoses = {name: compute_diagnosis(sample, options) for name, sample in samples.items()}
    pairs = compute_differences(
        {
            name: group_duplicate_cases(x) if diagnoses[name].repeats else x
            for name, x in samples.items()
        }
    )
    return SideBySide(diagnoses, pairs, skipped, samples, dropped_rows=dropped_rows)
