"""The counts and the vintage curves of cohorts with time-to-event outcomes."""

from dataclasses import dataclass

import numpy as np

from calibrant.formatting.result import Serializable, to_jsonable
from calibrant.monitoring.statistics import PeriodSample
from calibrant.runtime.document import JsonValue
from calibrant.validation.follow_up import CENSORED, COMPETING_EVENT, EVENT, EVENT_FREE, FollowUp
from calibrant.validation.options import PeriodName

_MAX_CURVE_POINTS = 61


@dataclass(frozen=True, slots=True)
class Cohort(Serializable):
    """The follow-up of the subjects that started in one `Period`.

    The period's ``rows`` equal its ``events`` + `competing` + `censored` + `at_risk`.

    Attributes
    ----------
    age : float
        How long the cohort has been followed, up to the horizon, at which it is mature.
    competing : int
        The number of subjects that had a competing event.
    censored : int
        The number of subjects whose follow-up ended before `age`, without any event.
    at_risk : int
        The number of subjects that were followed to `age` without any event.
    expected : float or None
        The number of events expected so far. None if that needs a timing, and none is known.
    expected_at_horizon : float
        The number of events expected by the horizon, with complete follow-up.

    Examples
    --------
    >>> import calibrant as cb
    >>> outcome = cb.TimeToEvent([1, 2, 2, 2, 1, 1], [1, 1, 0, 0, 0, 0], horizon=2)
    >>> cohort = cb.monitor(outcome, [0.5] * 6, [0, 0, 0, 0, 1, 1]).periods[1].cohort
    >>> cohort.age, cohort.at_risk, cohort.expected, cohort.expected_at_horizon
    (1.0, 2, 0.5, 1.0)
    """

    age: float
    competing: int
    censored: int
    at_risk: int
    expected: float | None
    expected_at_horizon: float

    def to_dict(self) -> dict[str, JsonValue]:
        return to_jsonable(
            {
                "age": self.age,
                "competing": self.competing,
                "censored": self.censored,
                "at_risk": self.at_risk,
                "expected": self.expected,
                "expected_at_horizon": self.expected_at_horizon,
            }
        )


@dataclass(frozen=True, eq=False)
class VintageCurves(Serializable):
    """Each cohort's cumulative number of events by age, observed and expected.

    Attributes
    ----------
    ages : ndarray of shape (n_ages,)
        From 0 to the horizon.
    unit : str or None
        The unit of `ages`, if it is known.
    observed, expected : ndarray of shape (n_periods, n_ages)
        A curve is constant after its cohort's age. `expected` is None if no timing is known.

    Examples
    --------
    >>> import calibrant as cb
    >>> outcome = cb.TimeToEvent([1, 2, 2, 2, 1, 1], [1, 1, 0, 0, 0, 0], horizon=2)
    >>> cb.monitor(outcome, [0.5] * 6, [0, 0, 0, 0, 1, 1]).vintages.expected.tolist()
    [[0.0, 1.0, 2.0], [0.0, 0.5, 0.5]]
    """

    ages: np.ndarray
    unit: PeriodName | None
    observed: np.ndarray
    expected: np.ndarray | None

    def to_dict(self) -> dict[str, JsonValue]:
        return to_jsonable(
            {
                "ages": self.ages,
                "unit": self.unit,
                "observed": self.observed,
                "expected": self.expected,
            }
        )


def find_rows_at_risk(follow_up: FollowUp, ages: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Return a mask of the rows that were followed to their cohort's age without any event.

    `times` may be rounded down, so a row also counts if it exceeds the age of the next start time.
    """
    unique_times, indices = np.unique(times, return_inverse=True)
    next_ages = np.zeros(len(unique_times) + 1)
    next_ages[indices] = ages
    is_current = (follow_up.duration >= ages) | (follow_up.duration > next_ages[indices + 1])
    return np.asarray(is_current & np.isin(follow_up.status, (CENSORED, EVENT_FREE)))


def summarize_cohorts(
    data: PeriodSample, follow_up: FollowUp, ages: np.ndarray, is_at_risk: np.ndarray
) -> tuple[list[Cohort], VintageCurves]:
    """Compute each period's counts and curves. Weights are scaled so that the mean event has 1."""
    exposure = data.exposure
    assert exposure is not None
    counts, status = data.sample.weights.to_count_array(), follow_up.status
    weight = data.weight * (counts @ data.y / (data.weight @ data.y) if data.y.any() else 1)
    weighted_risk = weight * data.sample.scores

    curve_ages = np.union1d(follow_up.duration, [0, follow_up.horizon])
    if len(curve_ages) > _MAX_CURVE_POINTS:
        curve_ages = np.linspace(0, follow_up.horizon, _MAX_CURVE_POINTS)
    cells = data.period * len(curve_ages) + curve_ages.searchsorted(follow_up.duration)
    events = np.bincount(cells, weight * (status == EVENT), data.period_count * len(curve_ages))
    observed, expected = events.reshape(data.period_count, -1).cumsum(axis=1), None
    if exposure.timings:
        proportions = np.zeros((len(curve_ages), max(exposure.timings) + 1))
        for stratum, timing in exposure.timings.items():
            proportions[:, stratum] = timing.compute_proportions(curve_ages)
        expected = np.column_stack(
            [
                data.strata.sum(np.minimum(x[exposure.strata], exposure.values), weighted_risk)
                for x in proportions
            ]
        )

    masks = status == COMPETING_EVENT, (status == CENSORED) & ~is_at_risk, is_at_risk
    expected_counts = data.strata.sum(exposure.values, weighted_risk).astype(object)
    expected_counts[~data.has_known_exposure] = None
    columns = (
        data.strata.compute_max(ages),
        *(data.strata.sum(mask, counts).astype(int) for mask in masks),
        expected_counts,
        data.strata.sum(weighted_risk),
    )
    cohorts = list(map(Cohort, *(column.tolist() for column in columns), strict=True))
    return cohorts, VintageCurves(curve_ages, follow_up.unit, observed, expected)
