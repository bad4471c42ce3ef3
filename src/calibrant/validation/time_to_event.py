"""`TimeToEvent`, the user's form of outcomes that may be censored."""

from collections.abc import Collection
from datetime import timedelta
from numbers import Real
from typing import NoReturn, Self

import numpy as np

from calibrant.exceptions import (
    AmbiguousInputError,
    InvalidInputError,
    InvalidParameterError,
)
from calibrant.validation.containers import (
    ArrayLike,
    as_array,
    as_float_array,
    is_pandas,
    squeeze_column,
)
from calibrant.validation.errors import (
    build_row_error,
    check_choice,
    format_option,
    format_value,
)
from calibrant.validation.event_codes import encode_event_codes
from calibrant.validation.follow_up import (
    CENSORED,
    COMPETING_EVENT,
    DAYS_PER_UNIT,
    EVENT,
    EVENT_FREE,
    FollowUp,
)
from calibrant.validation.labels import is_missing
from calibrant.validation.options import Label, PeriodName


class TimeToEvent:
    """Whether an event occurs by a horizon, for subjects whose follow-up may end before it.

    Pass it in place of a binary `y`, with each subject's risk of the event by the horizon. Indexing
    selects subjects. See docs/time-to-event.md for the method.

    Parameters
    ----------
    duration : array-like of shape (n,)
        The time from the prediction to the first event or to the end of follow-up, as numbers or
        timedeltas. A structured array of scikit-survival also contains `event`.
    event : array-like of shape (n,)
        How each follow-up ended, as booleans, integers or text. A code that is neither `censored`
        nor `event_of_interest` is a competing event, after which the event cannot occur.
    horizon : float or timedelta
        The time that the risks refer to. An event at exactly this time counts.
    event_of_interest : label, default 1
        The code of the predicted event. 1 also matches True, "yes" and "event".
    censored : label or sequence of labels, optional
        The codes of a follow-up that ended without any event, besides 0, False, "no", "none",
        "censored" and "lost to follow-up". By default, a blank is one if text codes have no other.
    unit : {"hour", "day", "week", "month", "quarter", "year"}, optional
        The unit of a numeric `duration` or `horizon`. It is required only to relate them to dates
        or timedeltas.

    Examples
    --------
    >>> codes = ["relapse", "censored", "relapse", "death"]
    >>> TimeToEvent([2, 3, 6, 8], codes, horizon=5, event_of_interest="relapse")
    TimeToEvent(4 subjects, horizon 5: 1 event, 0 competing, 1 censored, 2 followed to the horizon)
    """

    def __init__(
        self,
        duration: ArrayLike,
        event: ArrayLike | None = None,
        horizon: float | timedelta | np.timedelta64 | None = None,
        event_of_interest: Label = 1,
        *,
        censored: Label | Collection[Label] = None,
        unit: PeriodName | None = None,
    ) -> None:
        if event is None:
            duration, event = _split_structured_array(duration)
        elif isinstance(event, Real | timedelta):
            raise InvalidParameterError(
                f"event={format_value(event)} is invalid; pass one code per subject, and the "
                "horizon as horizon="
            )
        durations, horizon, unit = _convert_times(duration, horizon, unit)
        codes = squeeze_column(as_array(event, "event"))
        if durations.ndim != 1 or codes.shape != durations.shape:
            raise InvalidInputError(
                f"duration has shape {durations.shape} and event has shape {codes.shape}; pass one "
                "value of each per subject"
            )
        if _count_distinct_values(codes) > max(_count_distinct_values(durations), 5):
            raise InvalidInputError(
                "event has more distinct values than duration, so the two appear to be swapped; "
                "pass TimeToEvent(duration, event, horizon=...)"
            )
        status = encode_event_codes(codes, durations < horizon, event_of_interest, censored)
        self._follow_up = FollowUp.from_end_times(durations, status, horizon, unit)
        arguments = {"duration": duration, "event": event}
        self._pandas_arguments = {name: x for name, x in arguments.items() if is_pandas(x)}

    @classmethod
    def _from_follow_up(cls, follow_up: FollowUp) -> Self:
        """Wrap `follow_up`, whose durations and codes are already validated."""
        outcome = cls.__new__(cls)
        outcome._follow_up, outcome._pandas_arguments = follow_up, {}
        return outcome

    @property
    def shape(self) -> tuple[int]:
        """The number of subjects, as the shape of a 1-D array."""
        return (len(self),)

    def __len__(self) -> int:
        return len(self._follow_up.status)

    def __getitem__(self, rows: ArrayLike | slice | tuple[object, ...]) -> Self:
        indices = np.arange(len(self))[rows]  # type: ignore[index]
        if indices.ndim != 1:
            raise TypeError("a TimeToEvent is indexed by a slice, a mask or an array of indices")
        subset = self._from_follow_up(self._follow_up.take(indices))
        subset._pandas_arguments = {
            name: column.iloc[indices] for name, column in self._pandas_arguments.items()
        }
        return subset

    def __array__(self, dtype: object = None, copy: object = None) -> NoReturn:
        raise InvalidInputError(
            "a TimeToEvent cannot be converted to an array of labels, since censored outcomes are "
            "unknown; evaluate one risk per subject with calibrant.metrics, diagnose or compare"
        )

    def __repr__(self) -> str:
        counts = self._follow_up.sum_by_status(None)
        return (
            f"TimeToEvent({len(self):,} subjects, horizon {self._follow_up.format_horizon()}: "
            f"{counts[EVENT]:,} event{'s' * int(counts[EVENT] != 1)}, "
            f"{counts[COMPETING_EVENT]:,} competing, {counts[CENSORED]:,} censored, "
            f"{counts[EVENT_FREE]:,} followed to the horizon)"
        )


def _count_distinct_values(values: np.ndarray) -> int:
    """Count the distinct values among about a thousand evenly spaced rows."""
    return len(set(values[:: len(values) // 1000 + 1].tolist()))


def _split_structured_array(data: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Return the duration and the event field of a structured array, in either order."""
    if isinstance(data, np.ndarray) and len(names := data.dtype.names or ()) == 2:
        event, duration = sorted(
            (data[name] for name in names),
            key=lambda x: (x.dtype.kind in "iufm", _count_distinct_values(x)),
        )
        return duration, event
    raise InvalidParameterError(
        "event is required, unless duration is a structured array with an event field and a time "
        "field; pass TimeToEvent(duration, event, horizon=...)"
    )


def _convert_times(
    duration: ArrayLike, horizon: object, unit: PeriodName | None
) -> tuple[np.ndarray, float, PeriodName | None]:
    """Convert `duration` and `horizon` to float64 values in the returned unit."""
    if unit is not None:
        check_choice("unit", unit, DAYS_PER_UNIT)
    values = squeeze_column(as_array(duration, "duration"))
    if values.dtype == object and any(isinstance(x, timedelta) for x in values.flat[:100]):
        values = np.array([None if is_missing(x) else x for x in values.flat], "m8[us]")
    if values.dtype.kind in "bM":
        raise InvalidInputError(
            f"duration has dtype {values.dtype}, but must be elapsed times; pass "
            "TimeToEvent(duration, event, ...), where duration is the end minus the start"
        )
    if isinstance(horizon, timedelta):
        horizon = np.timedelta64(horizon)
    if isinstance(horizon, bool) or not isinstance(horizon, Real | np.timedelta64):
        raise InvalidParameterError(
            f"horizon={format_value(horizon)} is invalid; expected the time that the risks refer "
            "to, as one number in the unit of duration or as a timedelta"
        )
    has_timedeltas = values.dtype.kind == "m"
    if unit is None and has_timedeltas != isinstance(horizon, np.timedelta64):
        raise AmbiguousInputError(
            "only one of duration and horizon is a timedelta, so the unit of the other is unknown; "
            f"pass both as timedeltas, or pass {format_option('unit', 'day')} or another unit"
        )
    if has_timedeltas:
        unit = unit or ("month" if np.datetime_data(values.dtype)[0] in "YM" else "day")
        values = _convert_timedeltas(values, unit)
    else:
        values = as_float_array(values, "duration").astype(float, copy=False)
    if isinstance(horizon, np.timedelta64):
        assert unit is not None
        horizon = _convert_timedeltas(np.array(horizon), unit).item()
    if not 0 < (horizon_value := float(horizon)) < np.inf:
        raise InvalidParameterError(
            f"{format_option('horizon', horizon_value)} is invalid; expected a positive time"
        )
    if not (values >= 0).all():
        raise build_row_error(
            "duration",
            values,
            ~(values >= 0),
            "{} is negative or missing; expected the time from the prediction to the event or, "
            "without an event, to the end of follow-up",
        )
    return values, horizon_value, unit


def _convert_timedeltas(values: np.ndarray, unit: PeriodName) -> np.ndarray:
    """Convert timedeltas to multiples of `unit`. NaT becomes NaN."""
    if np.datetime_data(values.dtype)[0] not in "YM":
        return np.asarray(values / np.timedelta64(1, "D") / DAYS_PER_UNIT[unit])
    days = values / np.timedelta64(1, "M") * DAYS_PER_UNIT["month"]
    # A year is 365 whole days, so that a subject who was followed for them reaches it.
    return np.asarray(np.floor(days) if unit == "day" else days / DAYS_PER_UNIT[unit])
