"""The public `compare` function."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Protocol

import numpy as np
from sklearn.base import clone

from calibrant.comparison.cross_validation import CrossValidationFolds, TrainTestSplit
from calibrant.comparison.result import ALL_METHOD_NAMES, BASELINE_TITLE, Comparison, rank_methods
from calibrant.estimators.base import Calibrator
from calibrant.estimators.multicalibration import Multicalibration
from calibrant.estimators.online import OnlineCalibration
from calibrant.estimators.registry import CALIBRATOR_REGISTRY
from calibrant.estimators.wrappers import PerGroup, PerLabel
from calibrant.exceptions import InvalidParameterError
from calibrant.formatting.docstrings import fill_docstring
from calibrant.methods.features.multicalibration import MULTICALIBRATION_TITLE
from calibrant.methods.registry import METHOD_REGISTRY
from calibrant.timeseries.timed_sample import attach_times
from calibrant.validation.containers import ArrayLike
from calibrant.validation.errors import (
    check_choice,
    check_integer_range,
    format_list,
    format_option,
)
from calibrant.validation.features import FeaturesLike
from calibrant.validation.options import Label, ScaleOption
from calibrant.validation.sample import Sample
from calibrant.validation.time_to_event import TimeToEvent
from calibrant.validation.validators import AggregatedInput, InputOptions, validate_input

MAX_FOLDS = 1000


class Splitter(Protocol):
    """The interface of a scikit-learn cross-validation splitter."""

    def split(
        self, X: ArrayLike | AggregatedInput, y: ArrayLike | None, groups: ArrayLike | None
    ) -> Iterable[tuple[ArrayLike, ArrayLike]]: ...


type Methods = str | Calibrator | Iterable[str | Calibrator] | Mapping[str, Calibrator]


@fill_docstring
def compare(
    scores: ArrayLike | AggregatedInput,
    y: ArrayLike | None = None,
    sample_weight: ArrayLike | None = None,
    *,
    counts: ArrayLike | None = None,
    cv: int | Splitter | Iterable[tuple[ArrayLike, ArrayLike]] = 5,
    groups: ArrayLike | None = None,
    by: ArrayLike | None = None,
    features: FeaturesLike | None = None,
    trusted_features: Sequence[str] | None = None,
    time: ArrayLike | None = None,
    methods: Methods | None = None,
    scale: ScaleOption = "auto",
    pos_label: Label = None,
    classes: ArrayLike | None = None,
) -> Comparison:
    """Rank calibration methods and the uncalibrated scores by cross-validated log loss.

    All methods use the same folds. The scale and the labels are inferred once, before splitting.

    Parameters
    ----------
    {scores, y}
    {sample_weight}
    {counts}
    cv : int, splitter or iterable of (train, test) row indices, default 5
        An integer gives that many shuffled, stratified folds or, with `time`, forward folds.
    groups : array-like of shape (n,), optional
        The rows of a group, such as a patient, are assigned to the same fold. Confidence intervals
        are clustered by group.
    by : array-like of shape (n,) or (n, c), optional
        Each row's segment, for any `PerGroup` in `methods`. If there is none, a `PerGroup` of each
        of `methods`, or of the default method, is added.
    features : data frame or dict of columns, optional
        The features for any `Multicalibration` in `methods`. If there is none, one is added.
    trusted_features : list of str, optional
        Columns of `features` that are known at prediction time, and so are not rejected as
        target leakage however well they predict the outcome.
    time : array-like of shape (n,), optional
        The date, date string or number of each row. Each fold, including those within a
        `Multicalibration`, is then predicted from earlier rows only, regardless of `groups`.
    methods : list or dict, optional
        Method names or unfitted calibrators, or a dict of calibrators by title. The default is
        every applicable method.
    {scale}
    {pos_label, classes}

    Returns
    -------
    Comparison

    Examples
    --------
    >>> scores, y = [0.1, 0.1, 0.9, 0.9], [0, 1, 0, 1]
    >>> comparison = compare(scores, y, counts=[300, 100, 100, 300], methods=["temperature"])
    >>> [result.method for result in comparison.results], round(comparison.best.temperature_, 3)
    (['temperature', 'none'], 2.0)
    """
    options = InputOptions(scale, pos_label, classes)
    sample = validate_input(scores, y, sample_weight, counts, options)
    sample = attach_times(
        sample.with_groups(groups).with_segments(by).with_features(features, trusted_features), time
    )
    if sample.metadata.row_count is None and not isinstance(cv, Integral):
        raise InvalidParameterError(
            f"cv is a {type(cv).__name__}, but scores is a summary, which has no rows to index; "
            "pass the number of folds as cv"
        )
    if hasattr(cv, "split") and not isinstance(cv, str):
        cv = cv.split(scores, y._follow_up.status if isinstance(y, TimeToEvent) else y, groups)
    if isinstance(cv, Iterable) and not isinstance(cv, str):
        folds = CrossValidationFolds.from_sample(
            sample, [_validate_split(split, sample) for split in cv]
        )
    else:
        check_integer_range("cv", cv, 2, MAX_FOLDS)
        folds = CrossValidationFolds.from_sample(sample, int(cv))

    candidates = _build_candidates(methods, sample, options)
    candidates |= _build_context_candidates(candidates, sample, options, methods is None)
    fit_functions = {title: calibrator._fit_sample for title, calibrator in candidates.items()}
    comparison = rank_methods(sample, folds, fit_functions, skip_inapplicable=methods is None)
    best_calibrator = clone(candidates[comparison.held_out.title])
    return replace(comparison, best=best_calibrator._set_model(comparison.held_out.fit(sample)))


def _build_candidates(
    methods: Methods | None, sample: Sample, options: InputOptions
) -> dict[str, Calibrator]:
    """Build unfitted calibrators by title, with the scale and the labels of `sample`."""
    methods = ALL_METHOD_NAMES if methods is None else methods
    methods = [methods] if isinstance(methods, str | Calibrator) else methods
    items = methods.items() if isinstance(methods, Mapping) else ((None, item) for item in methods)
    candidates = {}
    for title, method in items:
        if isinstance(method, Calibrator):
            title, calibrator = title or repr(method), clone(method)
        else:
            check_choice("methods", method, METHOD_REGISTRY)
            title, calibrator = title or method, CALIBRATOR_REGISTRY[method]()
        candidates[str(title)] = _apply_input_options(calibrator, sample, options)
    if not candidates or BASELINE_TITLE in candidates:
        raise InvalidParameterError(
            f"methods has the titles [{format_list(list(candidates))}]; pass at least one "
            "calibrator, and do not use the title 'none': that baseline is always included"
        )
    return candidates


def _build_context_candidates(
    candidates: dict[str, Calibrator], sample: Sample, options: InputOptions, is_default: bool
) -> dict[str, Calibrator]:
    """Build calibrators for the segments and the features, if none of `candidates` uses them."""
    titles = {
        calibrator_class: [
            title for title, item in candidates.items() if isinstance(item, calibrator_class)
        ]
        for calibrator_class in (PerGroup, Multicalibration, OnlineCalibration)
    }
    if sample.times is not None and titles[OnlineCalibration]:
        raise InvalidParameterError(
            "methods has an OnlineCalibration, but compare fits each fold as one period, which "
            "would ignore time; remove it, and evaluate it with calibrant fit --time"
        )
    additions: dict[str, Calibrator] = {}
    if sample.segments is not None and not titles[PerGroup]:
        bases = {
            title: calibrator
            for title, calibrator in candidates.items()
            if not is_default and title not in titles[Multicalibration]
        }
        for title, calibrator in (bases or _build_candidates("auto", sample, options)).items():
            additions[f"{title} by segment"] = PerGroup(calibrator)
    if sample.features is not None and not titles[Multicalibration]:
        additions[MULTICALIBRATION_TITLE] = _apply_input_options(
            Multicalibration(), sample, options
        )
    return additions


def _apply_input_options(
    calibrator: Calibrator, sample: Sample, options: InputOptions
) -> Calibrator:
    """Set the input options that `calibrator` omits. Raise if it states other labels."""
    base = calibrator._base_calibrator
    is_single_score, classes = sample.metadata.column_count == 1, sample.classes.tolist()
    for name, is_consistent in {
        "pos_label": base.pos_label in (None, options.pos_label)
        or (is_single_score and base.pos_label == classes[1]),
        "classes": base.classes is None or np.asarray(base.classes, object).tolist() == classes,
    }.items():
        if not is_consistent:
            raise InvalidParameterError(
                f"methods has {calibrator!r}, but compare reads the labels once for all methods; "
                f"pass the same {format_option(name)} to compare"
            )
    prefix = "calibrator__" if isinstance(calibrator, PerGroup | PerLabel) else ""
    params = {
        "scale": sample.input_scale.name if base.scale == "auto" else base.scale,
        "pos_label": options.pos_label if base.pos_label is None else base.pos_label,
        "classes": options.classes if base.classes is None else base.classes,
    }
    return calibrator.set_params(**{prefix + name: value for name, value in params.items()})


def _validate_split(split: tuple[ArrayLike, ArrayLike], sample: Sample) -> TrainTestSplit:
    """Convert a (train, test) pair of input row indices or masks to row indices of `sample`."""
    row_count, row_indices = sample.metadata.row_count or 0, sample.metadata.row_indices
    try:
        train, test = (np.arange(row_count)[np.asarray(indices)] for indices in split)
    except TypeError, ValueError, IndexError:
        raise InvalidParameterError(
            "cv yields an invalid split; pass (train, test) pairs of boolean masks, or of row "
            f"indices below {row_count}"
        ) from None
    if (is_shared := np.isin(test, train)).any():
        raise InvalidParameterError(
            f"cv has row {test[is_shared][0]} in both the train and test set of a split; "
            "pass disjoint sets"
        )
    if row_indices is not None:  # rows of weight 0 were dropped from the sample
        train, test = (
            row_indices.searchsorted(indices[np.isin(indices, row_indices)])
            for indices in (train, test)
        )
    return train, test
