"""The distribution of event times within the horizon, estimated from mature cohorts."""

from dataclasses import dataclass

import numpy as np

from calibrant.validation.follow_up import CENSORED, EVENT, FollowUp, IncidenceCurve


def compute_cohort_ages(times: np.ndarray, follow_up: FollowUp) -> np.ndarray:
    """Compute how long each row could have been followed. It is mature if that is the horizon.

    This is the longest duration of any row that started at the same time or later, so only the
    order of `times` matters, and not their unit. Without censored rows, every row is mature.
    """
    if not (follow_up.status == CENSORED).any():
        return np.full(len(times), follow_up.horizon)
    unique_times, indices = np.unique(times, return_inverse=True)
    max_durations = np.zeros(len(unique_times))
    np.maximum.at(max_durations, indices, follow_up.duration)
    return np.maximum.accumulate(max_durations[::-1])[::-1][indices]


@dataclass(frozen=True, eq=False)
class EventTiming:
    """F(a), the proportion of the events by the horizon that occur by age a.

    Each array is a step function: its first value applies before `times[0]`.
    """

    times: np.ndarray
    proportions: np.ndarray
    """F at each of `times`."""
    retention: np.ndarray
    """The probability of not being lost to follow-up before each of `times`."""
    event_weight: float
    """The total weight of the events from which F was estimated."""

    @classmethod
    def from_follow_up(cls, follow_up: FollowUp, weight: np.ndarray | None) -> EventTiming | None:
        """Estimate F from the rows of mature cohorts, or return None if they have no event."""
        if not (follow_up.status == EVENT).any():
            return None
        curve = IncidenceCurve.from_follow_up(follow_up, weight)
        return cls(
            curve.times,
            np.append(0.0, curve.incidence / curve.incidence[-1]),
            np.append(1.0, curve.at_risk / curve.at_risk[0] / curve.previous_survival),
            float(curve.status_weights[EVENT].sum()),
        )

    def compute_proportions(self, ages: np.ndarray) -> np.ndarray:
        """Compute F at each of `ages`."""
        return self.proportions[self.times.searchsorted(ages, side="right")]

    def compute_exposures(
        self, follow_up: FollowUp, ages: np.ndarray, risk: float = 0.0
    ) -> np.ndarray:
        """Compute the probability that an event by the horizon would have been observed by now.

        A row's risk times its exposure is its expected number of events so far. The exposure of a
        censored row is F at its duration. Any other row remains exposed until its cohort's age in
        `ages`, unless it would have been lost before, as in Fine and Gray's risk sets. The mean
        over loss times is that of F / (1 − `risk` F), in which a likelihood ratio is linear.
        """
        start, end = (self.times.searchsorted(x, side="right") for x in (follow_up.duration, ages))
        odds = self.proportions / (1 - risk * self.proportions)
        observable = odds - (np.diff(odds, prepend=0) * (1 - self.retention)).cumsum()
        remainder = (observable[end] - observable[start]) / self.retention[start]
        mean_odds = odds[start] + remainder * (follow_up.status != CENSORED)
        return (mean_odds / (1 + risk * mean_odds)).clip(0, 1)
