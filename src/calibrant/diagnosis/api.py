"""The public `diagnose` function."""

from collections.abc import Mapping
from typing import overload

from calibrant.diagnosis.analysis import DiagnosisOptions, compute_diagnosis
from calibrant.diagnosis.result import Diagnosis
from calibrant.diagnosis.side_by_side.analysis import diagnose_models
from calibrant.diagnosis.side_by_side.result import SideBySide
from calibrant.formatting.docstrings import fill_docstring
from calibrant.stats.tolerance import DEFAULT_TOLERANCE
from calibrant.timeseries.timed_sample import attach_times
from calibrant.validation.containers import ArrayLike
from calibrant.validation.options import Label, ScaleOption
from calibrant.validation.sample import Sample
from calibrant.validation.validators import (
    AggregatedInput,
    validate_evaluation_input,
)


@overload
def diagnose(
    y: ArrayLike,
    p: Mapping[str, ArrayLike],
    sample_weight: ArrayLike | None = ...,
    by: ArrayLike | None = ...,
    *,
    groups: ArrayLike | None = ...,
    time: ArrayLike | None = ...,
    tolerance: float = ...,
    bands: int | None = ...,
    counts: ArrayLike | None = ...,
    scale: ScaleOption = ...,
    pos_label: Label = ...,
    classes: ArrayLike | None = ...,
) -> SideBySide: ...
@overload
def diagnose(
    y: ArrayLike | AggregatedInput,
    p: ArrayLike | None = ...,
    sample_weight: ArrayLike | None = ...,
    by: ArrayLike | None = ...,
    *,
    groups: ArrayLike | None = ...,
    time: ArrayLike | None = ...,
    tolerance: float = ...,
    bands: int | None = ...,
    counts: ArrayLike | None = ...,
    scale: ScaleOption = ...,
    pos_label: Label = ...,
    classes: ArrayLike | None = ...,
) -> Diagnosis: ...
@fill_docstring
def diagnose(
    y: ArrayLike | AggregatedInput,
    p: ArrayLike | Mapping[str, ArrayLike] | None = None,
    sample_weight: ArrayLike | None = None,
    by: ArrayLike | None = None,
    *,
    groups: ArrayLike | None = None,
    time: ArrayLike | None = None,
    tolerance: float = DEFAULT_TOLERANCE,
    bands: int | None = None,
    counts: ArrayLike | None = None,
    scale: ScaleOption = "probability",
    pos_label: Label = None,
    classes: ArrayLike | None = None,
) -> Diagnosis | SideBySide:
    """Estimate and test the miscalibration of predicted probabilities.

    The statistics are those that Van Calster et al. (2019), doi:10.1186/s12916-019-1466-7,
    recommend for validation. To compare up to 50 models, pass `p` as a dict, such as
    ``{"old": p, "new": q}``. A missing forecast may then be NaN or None.

    Parameters
    ----------
    {y, p}
    {sample_weight}
    by : array-like of shape (n,) or (n, c), optional
        Each row's segment. Segments are also diagnosed separately. With several columns, each
        combination of values is a segment.
    {dependent groups}
    time : array-like of shape (n,), optional
        Each row's date or period number, in any order. Intervals and tests then allow for errors
        that are shared by rows at the same time, and at nearby times (serial correlation).
    tolerance : float, default 0.1
        The largest acceptable relative error in the odds.
    bands : int, optional
        The number of quantile bands for a numeric `by`; 0 makes each value a segment. By default,
        a quantity with more than 20 distinct values is split into five bands.
    {counts}
    {scale of p}
    {pos_label, classes}

    Returns
    -------
    Diagnosis or SideBySide
        A `SideBySide` if `p` is a dict.

    Examples
    --------
    >>> diagnosis = diagnose([0, 1, 0, 1], [0.1, 0.1, 0.9, 0.9], counts=[300, 100, 100, 300])
    >>> diagnosis.status, round(diagnosis.slope.value, 3), round(diagnosis.ici.value, 3)
    ('off', 0.5, 0.15)
    """
    options = DiagnosisOptions(tolerance, bands)

    def validate_model(scores: ArrayLike | None, weight: ArrayLike | None) -> Sample:
        return validate_evaluation_input(y, scores, weight, counts, pos_label, classes, scale)

    def attach_context(sample: Sample) -> Sample:
        return attach_times(sample.with_segments(by).with_groups(groups), time)

    if isinstance(p, Mapping):
        return diagnose_models(y, p, sample_weight, validate_model, attach_context, options)
    return compute_diagnosis(attach_context(validate_model(p, sample_weight)), options)
