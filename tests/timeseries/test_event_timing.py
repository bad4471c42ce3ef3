"""Cohort ages, and the distribution of event times within the horizon."""

import numpy as np
import pytest

from calibrant.timeseries.event_timing import EventTiming, compute_cohort_ages
from calibrant.validation.follow_up import CENSORED, COMPETING_EVENT, EVENT, EVENT_FREE, FollowUp


def test_cohort_age_is_the_longest_duration_of_the_same_or_a_later_start():
    status = np.array([EVENT, EVENT_FREE, CENSORED, EVENT, CENSORED])
    follow_up = FollowUp(np.array([1.0, 12, 3, 2, 5]), status, 12.0)
    assert compute_cohort_ages(np.array([0, 1, 1, 8, 8]), follow_up).tolist() == [12, 12, 12, 5, 5]


def test_cohorts_without_censored_rows_are_mature():
    follow_up = FollowUp(np.array([12.0, 1]), np.array([EVENT_FREE, EVENT]), 12.0)
    assert compute_cohort_ages(np.array([0, 1]), follow_up).tolist() == [12, 12]


def test_timing_is_none_without_events():
    follow_up = FollowUp(np.array([12.0]), np.array([EVENT_FREE]), 12.0)
    assert EventTiming.from_follow_up(follow_up, None) is None


def test_exposures_give_the_expected_events_under_loss_and_competing_events():
    rng, row_count = np.random.default_rng(0), 200_000

    def simulate_follow_up(age):
        has_event = rng.random(row_count) < 0.2
        event_time = np.where(has_event, 12 * rng.random(row_count) ** 0.5, np.inf)
        competing_time = np.where(has_event, np.inf, rng.exponential(15, row_count))
        censoring_time = rng.exponential(15, row_count).clip(max=age)
        times = np.array([censoring_time, event_time, competing_time])
        status = np.array([CENSORED, EVENT, COMPETING_EVENT])[times.argmin(axis=0)]
        return FollowUp(times.min(axis=0), np.where(times.min(0) == 12, EVENT_FREE, status), 12.0)

    timing = EventTiming.from_follow_up(simulate_follow_up(12), None)
    assert timing.compute_proportions(np.array([0, 6, 12])) == pytest.approx([0, 0.25, 1], abs=0.01)
    for age in (6, 12):
        follow_up = simulate_follow_up(age)
        exposures = timing.compute_exposures(follow_up, np.full(row_count, age))
        assert 0.2 * exposures.mean() == pytest.approx((follow_up.status == EVENT).mean(), rel=0.03)
