"""The online method, and its update loop over periods."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from calibrant.exceptions import (
    AmbiguousInputError,
    InputWarning,
    InvalidInputError,
    InvalidParameterError,
    emit_warning,
)
from calibrant.maps import AffineSoftmaxMap, CalibrationMap, LogitSpline
from calibrant.methods.base import CalibrationMethod, check_method_scale, get_method_options
from calibrant.methods.online.cohorts import (
    check_outcome_type,
    fit_final_period,
    fit_immature_rows,
    has_equal_cells,
    split_cohorts,
)
from calibrant.methods.online.follow_up import NO_TIMING_CELLS
from calibrant.methods.online.ledger import UNBOUNDED_TIME
from calibrant.methods.online.selection import (
    RowSelection,
    UpdateCounts,
    UpdateOptions,
    select_rows,
    split_rows_by_period,
)
from calibrant.methods.online.state import STATE_SCHEMA, OnlineState
from calibrant.numerics.blas import limit_blas_threads
from calibrant.runtime.model import CalibrationModel, apply_map
from calibrant.timeseries.periods import PeriodEncoding, check_period
from calibrant.timeseries.timed_sample import TimedSample
from calibrant.validation.errors import (
    format_flag,
    format_list,
    format_option,
    format_value,
    require_condition,
)
from calibrant.validation.evidence import (
    EVIDENCE_THRESHOLD,
    compute_decreasing_evidence,
    compute_increasing_evidence,
)
from calibrant.validation.labels import is_one_vs_rest, normalize_class_label
from calibrant.validation.options import PeriodName
from calibrant.validation.sample import Sample

type PeriodCallback = Callable[[OnlineState, np.ndarray], None]

# The slope of the outcomes on the forecasts is 1 if calibrated, 0 if uninformative, −1 if inverted.
_MIN_SLOPE = -0.25


@dataclass(eq=False, repr=False)
class OnlineMethod(CalibrationMethod):
    """Kalman filters with different drift rates, averaged by their discounted forecast losses."""

    name = "online"
    maps = (LogitSpline, AffineSoftmaxMap)

    period: PeriodName | None = None

    def _check_options(self) -> None:
        check_period(self.period)

    def _fit_with_description(self, sample: Sample) -> tuple[CalibrationMap, str | None]:
        """Fit `sample` as one period, for wrappers that pass no times."""
        history = TimedSample.from_sample(sample)
        return OnlineState.initialize(history).update(history).build_map(), None


def fit_online(
    method: OnlineMethod,
    history: TimedSample,
    previous_model: CalibrationModel | None,
    update_options: UpdateOptions,
    on_period: PeriodCallback | None = None,
) -> tuple[CalibrationModel, UpdateCounts]:
    """Update `previous_model`, or a new model, with the rows of `history` that it has not learnt.

    `on_period` is called before each period that is later than all the learnt ones, with the
    current state and the period's row indices.
    """
    options, sample = get_method_options(method), history.sample
    check_method_scale(method, sample.input_scale)
    if previous_model is None:
        state, classes = OnlineState.initialize(history), sample.classes
    else:
        state, classes = get_online_state(previous_model), _resolve_classes(previous_model, sample)
        _check_period_unchanged(method, previous_model)
        check_outcome_type(state, history)
    with np.errstate(under="ignore"), limit_blas_threads(True):
        update = _Update(method, previous_model, update_options, on_period)
        if sample.follow_up is None:
            new_state, counts = update.fit_final_rows(state, history, None)
            served_state = new_state
        else:
            new_state, served_state, counts = update.fit_cohorts(state, history)
        if previous_model is not None and new_state is state:
            return previous_model, counts
        state, calibration_map = new_state, served_state.build_map()
    if date_order := history.period_encoding.date_order:
        state = replace(state, source_columns={"date_order": date_order} | state.source_columns)
    column_source = previous_model or sample.metadata
    model = CalibrationModel(
        method=method.name,
        options=options,
        classes=classes,
        prior=state.class_prior,
        column_count=column_source.column_count,
        column_names=column_source.column_names,
        description=_describe_state(state, method.period),
        map=calibration_map,
        score_schema=served_state.score_schema,
        state=state,
    )
    return model, counts


@dataclass(frozen=True)
class _Update:
    """The arguments of `fit_online`. Its methods return the same state if nothing is new."""

    method: OnlineMethod
    previous_model: CalibrationModel | None
    options: UpdateOptions
    on_period: PeriodCallback | None

    def fit_final_rows(
        self, state: OnlineState, history: TimedSample, ages: np.ndarray | None
    ) -> tuple[OnlineState, UpdateCounts]:
        """Learn the new rows of `history`. `ages` is as in `CohortSplit`, or None for labels."""
        sample, model = history.sample, self.previous_model
        selection = select_rows(state, history, self.options)
        new_rows = np.flatnonzero(selection.new_fractions)
        if model is not None:
            if not selection.counts.learnt and not selection.needs_refit:
                return state, selection.counts
            if selection.needs_refit:
                _check_direction(model, sample.take(np.flatnonzero(~selection.is_pending)))
            if len(new_rows):
                new_sample = sample.take(new_rows)
                _check_scores(self.method, model, new_sample)
                if not self.options.append:
                    _check_direction(model, new_sample)
                    _check_positive_label_occurs(model, new_sample)
                state = state.extend_schema(new_sample, selection.counts.learnt)
        state = state.add_masked_labels(sample, new_rows)
        state = _learn_rows(state, history, ages, selection, self.method.period, self.on_period)
        return state, selection.counts

    def fit_cohorts(
        self, previous_state: OnlineState, history: TimedSample
    ) -> tuple[OnlineState, OnlineState, UpdateCounts]:
        """Learn time-to-event outcomes. Return the state to save, that to serve, and the counts."""
        history = replace(history, is_unlabeled=np.zeros_like(history.is_unlabeled))
        state, split = split_cohorts(previous_state, history, self.options)
        is_unchanged, counts = state.row_count == previous_state.row_count, split.counts
        if len(rows := split.final_rows):
            callback = self.on_period
            update = replace(
                self,
                options=replace(self.options, allow_gaps=True),  # checked with the immature rows
                on_period=callback and (lambda state, indices: callback(state, rows[indices])),
            )
            new_state, counts = update.fit_final_rows(state, history.take(rows), split.ages[rows])
            is_unchanged, state = is_unchanged and new_state is state, new_state
            counts = split.counts._replace(
                learnt=counts.learnt,
                late=counts.late,
                repeated=counts.repeated,
                unmatched=counts.unmatched + split.counts.unmatched,
            )
        state, served_state, counts = fit_immature_rows(
            state, history, split._replace(counts=counts)
        )
        if self.previous_model is None:
            return state, served_state, counts
        immature_count = counts.provisional or 0
        if is_unchanged and has_equal_cells(state, previous_state):
            counts = counts._replace(repeated=counts.repeated + immature_count, provisional=0)
            return previous_state, served_state, counts
        if immature_count:
            sample = history.sample.take(split.immature_rows)
            _check_scores(self.method, self.previous_model, sample)
            served_state = served_state.extend_schema(sample, immature_count)
        return state, served_state, counts


def _learn_rows(
    state: OnlineState,
    history: TimedSample,
    ages: np.ndarray | None,
    selection: RowSelection,
    period: str | None,
    on_period: PeriodCallback | None,
) -> OnlineState:
    """Update `state` with the selected rows of `history` by period, and add them to its ledger."""
    fractions = selection.new_fractions
    if selection.needs_refit:
        fractions = (~selection.is_pending).astype(float)
        state = replace(
            OnlineState.initialize(history),
            score_schema=state.score_schema,
            source_columns=state.source_columns,
            follow_up=state.follow_up and replace(state.follow_up, timing=NO_TIMING_CELLS),
        )
    for rows in split_rows_by_period(history, np.flatnonzero(fractions)):
        if on_period is not None and selection.is_later[rows[0]]:
            state = state.fill_cache()
            on_period(state, rows)
        new_rows = _scale_counts(history.take(rows), fractions[rows])
        if ages is None:
            state = state.update(new_rows)
        else:
            state = fit_final_period(state, new_rows, ages[rows])
    ledger, spacing = state.ledger, state.period_spacing
    if history.times is not None:
        indices = np.flatnonzero((fractions > 0) | selection.is_recounted)
        ledger = ledger.add_rows(history.take(indices), selection.is_recounted[indices])
    elif spacing.is_datetime is not None:
        encoding = PeriodEncoding(period, spacing.is_datetime)
        bucket_range = encoding.to_bucket_range(spacing.last_period_id)
        ledger = ledger.add_range(*bucket_range, selection.counts.learnt)
    return replace(state.fill_cache(), ledger=ledger)


def _scale_counts(period: TimedSample, fractions: np.ndarray) -> TimedSample:
    """Count each row of `period` as a fraction of its observations."""
    if (fractions == 1).all():
        return period
    weights = period.sample.weights
    scaled_weights = replace(
        weights,
        values=weights.to_array() * fractions,
        squares=None if weights.squares is None else weights.squares * fractions,
        counts=weights.to_count_array() * fractions,
    )
    return replace(period, sample=replace(period.sample, weights=scaled_weights))


def decode_online_state(model: CalibrationModel) -> CalibrationModel:
    """Return a loaded `model` with its JSON state, if it has one, decoded and validated."""
    if model.state is None:
        return model
    require_condition(
        model.method == OnlineMethod.name,
        f"state requires the method {OnlineMethod.name!r}, but the method is {model.method!r}",
    )
    state = STATE_SCHEMA.decode(model.state, "state")
    state.validate(len(model.classes), model.score_schema)
    spacing = state.period_spacing
    if spacing.is_datetime is not None and not state.ledger.row_count:
        # Format version 2 had no ledger: its rows are somewhere in the periods up to the last one.
        check_period(period := model.options.get("period"))
        encoding = PeriodEncoding(cast("str | None", period), spacing.is_datetime)
        _, last_bucket = encoding.to_bucket_range(spacing.last_period_id)
        ledger = state.ledger.add_range(-UNBOUNDED_TIME, last_bucket, state.row_count)
        state = replace(state, ledger=ledger)
    return replace(model, state=state)


def get_online_state(model: CalibrationModel) -> OnlineState:
    """Return the state of `model`, or raise InvalidParameterError if it cannot be updated."""
    if not isinstance(model.state, OnlineState):
        raise InvalidParameterError(
            f"this {model.method} calibrator has no online state, so it cannot be updated; fit one "
            "with OnlineCalibration, or with calibrant fit --time"
        )
    if not np.array_equal(model.prior, model.state.class_prior):
        raise InvalidParameterError(
            "this calibrator was shifted to another prior or mean, which an update would undo; "
            "update the original calibrator, and shift the result"
        )
    return model.state


def _check_period_unchanged(method: OnlineMethod, model: CalibrationModel) -> None:
    """Raise InvalidParameterError if ``method.period`` is not the period of `model`."""
    if method.period != (period := model.options.get("period")):
        raise InvalidParameterError(
            f"{format_option('period', method.period)} differs from the fitted period, "
            f"{format_value(period)}; pass the fitted period, or refit"
        )


def _check_scores(method: OnlineMethod, model: CalibrationModel, sample: Sample) -> None:
    """Raise an error if the scores of `sample` do not match the schema of `model`."""
    if sample.metadata.column_count != 2:  # `sample` has only the difference of two columns
        model, x = model.with_scale_option(method.scale), sample.scores
        model.score_schema.check_missing_codes(x, sample.score_range)
        model.check_batch_scale(x)


def _check_direction(model: CalibrationModel, sample: Sample) -> None:
    """Raise AmbiguousInputError if the outcomes of `sample` decisively contradict a binary fit."""
    if not isinstance(model.map, LogitSpline):
        return
    is_increasing = model.map.values[-1] >= model.map.values[0]
    compute_evidence = compute_decreasing_evidence if is_increasing else compute_increasing_evidence
    if compute_evidence(sample) <= EVIDENCE_THRESHOLD:
        return
    if sample.scale.is_ranking_only or not is_increasing:  # this direction may be a coincidence
        learnt_sample = get_online_state(model).to_binary_sample()
        if compute_evidence(replace(learnt_sample, y=1 - learnt_sample.y)) <= EVIDENCE_THRESHOLD:
            return
    p, weights = apply_map(model.map, sample.scores.astype(float)), sample.weights.to_array()
    deviations = p - np.average(p, weights=weights)
    if (weights * deviations) @ (sample.y - _MIN_SLOPE * p) < 0:
        raise AmbiguousInputError(
            f"class {format_value(model.classes.tolist()[1])} "
            f"{'decreases' if is_increasing else 'increases'} with the score in these rows, unlike "
            "in the learnt ones, so the labels or the scores appear to be inverted; correct them "
            f"or, if the change is real, pass only the new rows, with {format_flag('append')} and "
            f"without {format_flag('new_only')}"
        )


def _check_positive_label_occurs(model: CalibrationModel, sample: Sample) -> None:
    """Raise if `sample` lacks the events that a one-vs-rest `model` expects.

    Such a model counts any other label as negative, including a new spelling of the positive one.
    """
    if not is_one_vs_rest(classes := model.classes.tolist()) or sample.y.any():
        return
    p = apply_map(model.map, sample.scores.astype(float))
    if (expected_count := sample.weights.to_count_array() @ p) > 2 * EVIDENCE_THRESHOLD:
        raise AmbiguousInputError(
            f"no row has the positive label {format_value(classes[1])}, although "
            f"{expected_count:,.0f} are expected; write the labels as in the fit or, if all rows "
            f"are negative, pass only the new rows, with {format_flag('append')} and without "
            + format_flag("new_only")
        )


def _resolve_classes(model: CalibrationModel, sample: Sample) -> np.ndarray:
    """Return the classes of `model`, or those of `sample` if it adds to the negative labels.

    Raise InvalidInputError if `sample` replaces the negative label, or adds one without pos_label.
    """
    old_classes, new_classes = model.classes.tolist(), sample.classes.tolist()
    if sample.metadata.column_count > 1 or new_classes[0] is None or is_one_vs_rest(old_classes):
        return model.classes
    has_other_labels = is_one_vs_rest(new_classes)
    if old_classes[0] is None:
        return sample.classes
    if has_other_labels and model.options.get("pos_label") is not None:
        emit_warning(
            f"the labels contain a class other than {format_list(old_classes)}, which "
            f"{format_option('pos_label', old_classes[1])} counts as negative; if it marks pending "
            "outcomes, make those labels missing, and fit again to all rows",
            InputWarning,
        )
        return sample.classes
    if normalize_class_label(old_classes[0]) != normalize_class_label(new_classes[0]):
        actual = "a third class" if has_other_labels else format_value(new_classes[0])
        raise InvalidInputError(
            f"the labels contain {actual}, but the calibrator's classes are "
            f"{format_list(old_classes)}; correct the labels or, to count all other labels as "
            f"negative, fit again to all rows with {format_option('pos_label', old_classes[1])}"
        )
    return model.classes


def _describe_state(state: OnlineState, period: str | None) -> str:
    """Describe the number of fitted periods and, if they had times, the last one."""
    period_count, spacing = state.period_count, state.period_spacing
    text = f"learnt from {period_count:,} period{'' if period_count == 1 else 's'}"
    if spacing.is_datetime is None:
        return text
    encoding = PeriodEncoding(period, spacing.is_datetime)
    text = f"{text}, up to {encoding.format_period_id(spacing.last_period_id)}"
    if state.follow_up is None or not len((cells := state.follow_up.provisional).y):
        return text
    last_period_id = encoding.to_period_ids(cells.get_times(encoding)).max().item()
    row_count = round(cells.row_count.sum())
    return (
        f"{text}, and provisionally from {row_count:,} immature row{'s' * (row_count != 1)}, up to "
        + encoding.format_period_id(last_period_id)
    )
