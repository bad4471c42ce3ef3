"""`OnlineCalibration`, which is updated incrementally as labels arrive."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date
from typing import ClassVar, Self, cast

from sklearn.utils.metadata_routing import UNUSED

from calibrant.estimators.base import Calibrator
from calibrant.exceptions import InvalidInputError
from calibrant.formatting.docstrings import fill_docstring
from calibrant.frames.summary.timed_sample import (
    contains_summaries,
    convert_summaries_to_timed_sample,
)
from calibrant.methods.base import build_input_options
from calibrant.methods.online.learner import OnlineMethod, fit_online, get_online_state
from calibrant.methods.online.selection import UpdateOptions
from calibrant.runtime.model import CalibrationModel
from calibrant.timeseries.periods import TimeValue
from calibrant.timeseries.timed_sample import validate_timed_sample
from calibrant.validation.alignment import check_row_alignment
from calibrant.validation.containers import ArrayLike, as_array, get_column_names
from calibrant.validation.date_parsing import DATE_ORDERS
from calibrant.validation.options import DateOrder, Label, PeriodName
from calibrant.validation.time_to_event import TimeToEvent
from calibrant.validation.validators import AggregatedInput

type OnlineScores = (
    ArrayLike | AggregatedInput | Sequence[AggregatedInput] | Mapping[Label, AggregatedInput]
)
type TimeLike = ArrayLike | TimeValue | date | str | None


@fill_docstring
@dataclass(eq=False, repr=False)
class OnlineCalibration(Calibrator, method_class=OnlineMethod):
    """An online calibrator that adapts to drift. It has no hyperparameters to tune.

    Kalman filters with several drift rates, including zero, track the calibration, and are weighted
    by their predictive performance. For two classes they adjust a monotone curve; for more, a
    temperature and per-class biases. `transform` applies to the period after the last fitted one.
    The state has a bounded size, and is saved. See docs/monitoring.md.

    Parameters
    ----------
    {period}
    {scale}
    {pos_label, classes}

    Attributes
    ----------
    description_ : str
        A description of the number of fitted periods and the last period.
    row_counts_ : dict of str to int
        The observations of the last call of `fit` or `partial_fit`: those "learnt", of which some
        may be "late" for earlier periods, and those skipped as "repeated", "pending" (for missing
        labels) or "unmatched". For a `TimeToEvent`, only mature rows are "learnt"; immature ones
        are "provisional", and "omitted" counts the provisional rows of earlier calls that this one
        lacks. It is not saved.
    classes_ : ndarray of shape (k,)
        The class of each column of `predict_proba`, sorted as in scikit-learn.
    score_classes_ : ndarray of shape (k,)
        The class of each column of the scores and of `transform`, and the order of ``prior_``.
    prior_ : ndarray of shape (k,)
        The expected class proportions, for rows distributed like the most recent ones.
    scale_ : str
        The scale of the scores, as passed or as inferred.

    Examples
    --------
    >>> online = OnlineCalibration("month")
    >>> for month, events in [("2024-01", 500), ("2024-02", 600), ("2024-03", 700)]:
    ...     _ = online.partial_fit([0.5, 0.5], [1, 0], counts=[events, 1000 - events], time=month)
    >>> online.description_, online.transform([0.5]).round(1)
    ('learnt from 3 periods, up to 2024-03', array([0.7]))
    """

    period: PeriodName | None = None

    __metadata_request__partial_fit: ClassVar = {"scores": UNUSED}

    @fill_docstring
    def fit(
        self,
        scores: OnlineScores,
        y: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        *,
        counts: ArrayLike | None = None,
        time: TimeLike = None,
        allow_gaps: bool = False,
    ) -> Self:
        """Reset the state, then fit the periods in order, as repeated `partial_fit` calls would.

        Periods with missing labels (None or NaN) are skipped with a warning, and can be passed
        to `partial_fit` later. If `y` is a `TimeToEvent`, immature rows count by their follow-up so
        far, which requires some rows that have reached the horizon.

        Parameters
        ----------
        {scores, y}
        {sample_weight}
        {counts}
        time : array-like of shape (n,), or one time, optional
            The date, date string or number of each row, in any order. By default, all rows form
            one period. The times of summaries are passed as in `calibrant.monitor`.
        allow_gaps : bool, default False
            If False, a long gap that few rows follow raises an error, as a mistyped time.

        Returns
        -------
        self
        """
        options = UpdateOptions(allow_gaps=allow_gaps)
        return self._fit_periods(None, scores, y, sample_weight, counts, time, options)

    @fill_docstring
    def partial_fit(
        self,
        scores: OnlineScores,
        y: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        *,
        counts: ArrayLike | None = None,
        time: TimeLike = None,
        new_only: bool = False,
        append: bool = False,
        allow_gaps: bool = False,
    ) -> Self:
        """Update the state with more rows, which may be a single row or have a single class.

        If the call raises an error, the state is unchanged. Immature rows of a `TimeToEvent` are
        learnt provisionally: pass them again, with `new_only`, as they gain outcomes.

        Parameters
        ----------
        {scores, y}
        sample_weight : array-like of shape (n,), optional
            Importance weights, in the same unit in every period.
        {counts}
        time : one time, or array-like of shape (n,), optional
            The time of the rows, which may be in new periods, in the last fitted one or in earlier
            ones. By default, the rows form the next period.
        new_only : bool, default False
            If True, skip the rows that were learnt, as for a growing log. If False, they raise
            `calibrant.exceptions.StalePeriodError`.
        append : bool, default False
            If True, learn every row, even if it appears to have been learnt, or to be inverted.
        allow_gaps : bool, default False
            As in `fit`.

        Returns
        -------
        self
        """
        previous_model = self.fitted_ if self.__sklearn_is_fitted__() else None
        options = UpdateOptions(new_only, append, allow_gaps)
        return self._fit_periods(previous_model, scores, y, sample_weight, counts, time, options)

    def _fit_periods(
        self,
        previous_model: CalibrationModel | None,
        scores: OnlineScores,
        y: ArrayLike | None,
        sample_weight: ArrayLike | None,
        counts: ArrayLike | None,
        time: TimeLike,
        update_options: UpdateOptions,
    ) -> Self:
        """Fit the periods of the input, starting from the state of `previous_model`, if any."""
        method = cast(OnlineMethod, self._build_method())
        input_options = build_input_options(method)
        date_orders: Sequence[DateOrder] = DATE_ORDERS
        if previous_model is not None:
            previous_model.with_scale_option(self.scale)
            if date_order := get_online_state(previous_model).source_columns.get("date_order"):
                date_orders = [date_order]
            input_options = input_options.with_fixed_encoding(
                previous_model.scale.name, previous_model.classes, previous_model.column_count
            )
        elif self.classes is None:
            input_options = input_options._replace(classes=_infer_index_classes(scores, y))
        if contains_summaries(scores):
            timed_sample = convert_summaries_to_timed_sample(
                scores, time, self.period, input_options, (y, sample_weight, counts), date_orders
            )
            if timed_sample.sample.segments is not None:
                raise InvalidInputError(
                    "scores is a summary with segments, but OnlineCalibration fits one curve; "
                    "summarize the rows by their time column only"
                )
        else:
            x = scores
            if previous_model is not None:  # the converted scores have no index
                x = previous_model.read_scores(scores)
                check_row_alignment(scores, y, sample_weight, counts).check_arguments(time=time)
            timed_sample = validate_timed_sample(
                x, y, sample_weight, counts, input_options, time, self.period, date_orders
            )
        model, update_counts = fit_online(method, timed_sample, previous_model, update_options)
        if (
            previous_model is None
        ):  # save the column names, so that `calibrant update` reads the same ones
            columns = {"time": time, "weight": sample_weight, "counts": counts}
            source: dict[str, str | list[str]] = {
                key: str(names[0])
                for key, column in columns.items()
                if (names := get_column_names(column))
            }
            if names := get_column_names(y):
                source["label"] = list(map(str, names))
            source |= get_online_state(model).source_columns
            model = replace(model, state=replace(model.state, source_columns=source))
        self._set_model(model)
        self.row_counts_ = update_counts.to_dict()
        return self

    @property
    def description_(self) -> str:
        """A description of the number of fitted periods and the last period."""
        return self.fitted_.description or ""


def _infer_index_classes(scores: OnlineScores, y: ArrayLike | None) -> range | None:
    """Return ``range(k)`` as the classes of a first period that is too small to contain them all.

    This requires integer labels that are valid column indices. If the labels start at 1, a later
    update raises an error at the first occurrence of the last class.
    """
    if y is None or isinstance(y, TimeToEvent):
        return None
    if contains_summaries(scores) or get_column_names(scores):
        return None
    x, labels = as_array(scores, "scores"), as_array(y, "y")
    k = x.shape[1] if x.ndim == 2 else 1
    is_small_multiclass = (
        labels.ndim == 1 and len(labels) < 10 * k and k > 2 and labels.dtype.kind in "iu"
    )
    return range(k) if is_small_multiclass and set(labels.tolist()) < set(range(k)) else None
