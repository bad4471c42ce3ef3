"""`FollowUp`, the validated times and statuses of subjects, and their cumulative incidence."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from calibrant.validation.options import PeriodName

CENSORED, EVENT, COMPETING_EVENT, EVENT_FREE = range(4)
"""The statuses at the horizon. Only that of a `CENSORED` subject is unknown."""

DAYS_PER_UNIT: dict[PeriodName, float] = {
    "hour": 1 / 24,
    "day": 1.0,
    "week": 7.0,
    "month": 365.25 / 12,
    "quarter": 365.25 / 4,
    "year": 365.25,
}
_HORIZON_TOLERANCE = 1e-6  # relative; covers float32 and the division of days by a year's length


class CensoringWeights(NamedTuple):
    """How `validation.censoring` changed the weight of each row."""

    factor: np.ndarray
    """The multiplier of the user's weight."""
    event_factor: np.ndarray
    """The multiplier that the row would have as an event."""
    exposure: np.ndarray
    """1 for a known outcome, and less for a censored one."""
    design_effect: np.ndarray
    """The multiplier of the squared weight that accounts for estimating the exposures."""
    is_borrowed: np.ndarray
    """Whether the exposure was estimated from a larger sample, for lack of follow-up."""


@dataclass(frozen=True, eq=False)
class FollowUp:
    """How long each row was followed, up to the horizon, and how its follow-up ended."""

    duration: np.ndarray
    """float64, in [0, `horizon`]."""
    status: np.ndarray
    """`CENSORED` before the horizon, `EVENT` or `COMPETING_EVENT` by it, or `EVENT_FREE` at it."""
    horizon: float
    unit: PeriodName | None = None
    """The unit of `duration` and `horizon`, if it is known."""
    weights: CensoringWeights | None = None
    """None unless the sample's weights account for censoring."""

    @classmethod
    def from_end_times(
        cls, duration: np.ndarray, status: np.ndarray, horizon: float, unit: PeriodName | None
    ) -> FollowUp:
        """Truncate follow-up at `horizon`. `status` says how it ended, after `duration`."""
        is_before = duration < horizon * (1 - _HORIZON_TOLERANCE)
        is_after = duration > horizon * (1 + _HORIZON_TOLERANCE)
        status = np.where(is_after | (~is_before & (status == CENSORED)), EVENT_FREE, status)
        return cls(np.where(is_before, duration, horizon), status.astype(np.int8), horizon, unit)

    def take(self, rows: np.ndarray | slice) -> FollowUp:
        """Select `rows`."""
        weights = self.weights and CensoringWeights(*(array[rows] for array in self.weights))
        return FollowUp(self.duration[rows], self.status[rows], self.horizon, self.unit, weights)

    @property
    def has_borrowed_timing(self) -> bool:
        """Whether any row's weight is from the timing of events in a larger sample."""
        return self.weights is not None and bool(self.weights.is_borrowed.any())

    def sum_by_status(self, weight: np.ndarray | None) -> np.ndarray:
        """Sum `weight` over the rows of each status. None counts the rows."""
        return np.bincount(self.status, weight, 4)

    def format_horizon(self) -> str:
        """Format the horizon, with its unit if that is known."""
        return format_duration(self.horizon, self.unit)


def format_duration(value: float, unit: PeriodName | None) -> str:
    """Format `value`, with its `unit` if that is known."""
    return f"{value:,.6g}" + ("" if unit is None else f" {unit}{'s' * (value != 1)}")


@dataclass(frozen=True, eq=False)
class IncidenceCurve:
    """The Aalen-Johansen estimate, which is 1 − Kaplan-Meier if there are no competing events.

    Each array has one value per distinct duration. At a tie, events precede censoring.
    """

    times: np.ndarray
    time_indices: np.ndarray
    """Each row's index in `times`."""
    status_weights: np.ndarray
    """The weight of the rows that end at each time, with shape (4, n_times): a row per status."""
    event_hazard_ratio: np.ndarray | None = None
    """At each time, the cumulative hazard of a reference subject over that of all at risk."""

    @classmethod
    def from_follow_up(cls, follow_up: FollowUp, weight: np.ndarray | None) -> IncidenceCurve:
        """Estimate the curve from rows with positive `weight`. None gives every row weight 1."""
        times, indices = np.unique(follow_up.duration, return_inverse=True)
        keys = follow_up.status * np.intp(len(times)) + indices
        weights = np.bincount(keys, weight, 4 * len(times)).astype(float, copy=False)
        return cls(times, indices, weights.reshape(4, -1))

    @cached_property
    def at_risk(self) -> np.ndarray:
        """The weight of the rows that are followed to at least each time."""
        return self.status_weights.sum(axis=0)[::-1].cumsum()[::-1]

    @cached_property
    def hazards(self) -> np.ndarray:
        """The hazards of the event and of competing events, with shape (2, n_times)."""
        hazards = (self.status_weights[EVENT : COMPETING_EVENT + 1] / self.at_risk).clip(max=1)
        if self.event_hazard_ratio is not None:
            hazards[0] = 1 - (1 - hazards[0]) ** self.event_hazard_ratio
        return hazards

    @cached_property
    def survival(self) -> np.ndarray:
        """The probability of no event of any kind by each time."""
        return (1 - self.hazards.sum(axis=0)).clip(0).cumprod()

    @cached_property
    def previous_survival(self) -> np.ndarray:
        """`survival` just before each time."""
        return np.append(1.0, self.survival[:-1])

    @cached_property
    def incidence(self) -> np.ndarray:
        """The probability of the event by each time."""
        return (self.previous_survival * self.hazards[0]).cumsum().clip(max=1)

    def sum_at_risk(self, values: np.ndarray) -> np.ndarray:
        """Sum the rows' `values` over the rows that are followed to at least each time."""
        return np.bincount(self.time_indices, values)[::-1].cumsum()[::-1]
