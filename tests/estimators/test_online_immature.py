"""Tests of `OnlineCalibration` on time-to-event outcomes, whose latest cohorts are immature."""

import json
from datetime import timedelta

import numpy as np
import pytest
from scipy.special import expit

import calibrant as cb
from calibrant.exceptions import (
    AmbiguousInputError,
    InputWarning,
    InvalidInputError,
    InvalidParameterError,
    SavedFileError,
    StalePeriodError,
)
from calibrant.methods.online import cohorts

MONDAY = np.datetime64("2024-01-01")


class ClickLog:
    """Clicks whose conversions take 7/30 of the horizon on average. The scores are too high."""

    def __init__(
        self,
        day_count=16,
        horizon=5,
        daily_rows=300,
        mean_logit=-1.5,
        last_shift=0.0,
        delay_slope=0.0,
        exit_rate=1e-12,
    ):
        rng, size = np.random.default_rng(0), day_count * daily_rows
        self.day_count, self.horizon = day_count, horizon
        self.start, noise = np.sort(rng.uniform(0, day_count, size)), rng.normal(size=size)
        self.day, self.z = self.start.astype(int), mean_logit + noise
        self.scores, self.time = expit(self.z + 0.4), MONDAY + self.day.astype("m8[D]")
        self.risk = expit(self.z + last_shift)
        is_shifted = self.start > day_count - 0.7 * horizon
        converts = rng.random(size) < np.where(is_shifted, self.risk, expit(self.z))
        mean_delay = horizon * 7 / 30 * np.exp(-delay_slope * noise)
        delay = -mean_delay * np.log1p(rng.random(size) * np.expm1(-horizon / mean_delay))
        competing_time, self.loss_time = rng.exponential(1 / exit_rate, (2, size))
        self.event_time, self.code = np.where(converts, delay, competing_time), 2 - converts

    def get_follow_up(self, as_of=None):
        """Return the durations and the event codes that are known at the start of day `as_of`."""
        age = np.minimum((as_of or self.day_count) - self.start, self.loss_time).clip(0)
        return np.minimum(self.event_time, age), self.code * (self.event_time <= age)

    def update(self, cal, as_of=None, rows=True, **options):
        rows = rows & (self.day < (as_of or self.day_count))
        outcome = cb.TimeToEvent(*self.get_follow_up(as_of), self.horizon)
        return cal.partial_fit(self.scores[rows], outcome[rows], time=self.time[rows], **options)

    def fit(self, as_of=None, rows=True, period=None, **options):
        return self.update(cb.OnlineCalibration(period), as_of, rows, **options)

    def compute_rate_ratio(self, cal, rows=slice(None)):
        return cal.transform(self.scores[rows]).mean() / self.risk[rows].mean()

    def compute_distance(self, first, second):
        return np.abs(first.transform(self.scores) - second.transform(self.scores)).mean()


def count_saved_rows(cal):
    state = json.loads(cal.to_bytes())["state"]
    return round(state["rows"] + sum(state["follow_up"]["provisional"][-1]))


def test_fit_to_a_30_day_log_is_within_10_percent_of_the_true_rate():
    log = ClickLog(45, 30, 1000, mean_logit=-3)
    cal = log.fit()
    assert log.compute_rate_ratio(cal) == pytest.approx(1, abs=0.1)
    assert cal.prior_[1] == pytest.approx(log.risk.mean(), rel=0.1)
    mature_count = (log.day < 15).sum()
    assert cal.row_counts_["learnt"] == mature_count
    assert cal.row_counts_["provisional"] == 45_000 - mature_count
    assert cal.description_ == (
        "learnt from 15 periods, up to 2024-01-15, and provisionally from "
        f"{45_000 - mature_count:,} immature rows, up to 2024-02-14"
    )


def test_fit_follows_a_shift_in_the_immature_cohorts():
    log = ClickLog(horizon=8, daily_rows=5000, last_shift=0.6)
    assert log.compute_rate_ratio(log.fit()) == pytest.approx(1, abs=0.1)
    assert log.compute_rate_ratio(log.fit(rows=log.day < 8)) < 0.75


@pytest.mark.parametrize("scenario", [{"delay_slope": 0.8}, {"exit_rate": 0.15}, {"mean_logit": 1}])
def test_fit_is_unbiased_at_low_and_high_scores(scenario):
    log = ClickLog(8, daily_rows=20_000, **scenario)
    outcome = cb.TimeToEvent(*log.get_follow_up(), log.horizon)
    for cal in log.fit(), cb.OnlineCalibration().fit(log.scores, outcome):
        for rows in np.split(log.z.argsort(), 2):
            assert log.compute_rate_ratio(cal, rows) == pytest.approx(1, abs=0.05)


def test_fit_to_one_period_removes_a_large_bias():
    log = ClickLog(8)
    log.scores = expit(log.z + 1.5)
    for y in log.code == 1, cb.TimeToEvent(*log.get_follow_up(), log.horizon):
        cal = cb.OnlineCalibration().fit(log.scores, y)
        assert log.compute_rate_ratio(cal) == pytest.approx(1, abs=0.1)


def test_fit_to_mature_outcomes_equals_fit_to_their_labels():
    log = ClickLog(8)
    labels = log.code == 1
    expected = cb.OnlineCalibration().fit(log.scores, labels, time=log.time)
    assert log.compute_distance(log.fit(as_of=20), expected) < 1e-12


def test_fit_does_not_depend_on_the_form_of_its_input():
    log = ClickLog(9)
    expected = log.fit().transform(log.scores)
    duration, code = log.get_follow_up()
    outcome = cb.TimeToEvent((duration * 86_400e6).astype("m8[us]"), code, timedelta(days=5))
    timestamps = MONDAY + (log.start * 86_400).astype("m8[s]")
    cal = cb.OnlineCalibration("day").fit(log.scores, outcome, time=timestamps)
    np.testing.assert_allclose(cal.transform(log.scores), expected, atol=1e-3)
    rows = np.random.default_rng(0).permutation(len(code))
    cal = cb.OnlineCalibration().fit(log.scores[rows], outcome[rows], time=log.day[rows])
    np.testing.assert_allclose(cal.transform(log.scores), expected, atol=1e-6)
    for scale, scores in ("logit", log.z + 0.4), ("score", 100 * log.z):
        cal = cb.OnlineCalibration(scale=scale).fit(scores, outcome, time=log.day)
        assert cal.transform(scores).mean() == pytest.approx(expected.mean(), rel=0.05)


def test_fit_accepts_integer_days_counts_and_downsampled_non_events():
    log = ClickLog(9, daily_rows=10_000)
    has_event = (log.code == 1) & (np.ceil(log.event_time) <= 9 - log.day)
    duration = np.where(has_event, np.ceil(log.event_time), 9 - log.day)
    columns = np.array([log.scores.round(2).clip(0.01, 0.99), duration, has_event, log.day])
    (scores, days, code, time), counts = np.unique(columns, axis=1, return_counts=True)
    cal = cb.OnlineCalibration().fit(
        scores, cb.TimeToEvent(days, code, 5), counts=counts, time=time
    )
    assert log.compute_rate_ratio(cal) == pytest.approx(1, abs=0.04)
    assert count_saved_rows(cal) == 90_000
    rows, weight = has_event | (np.arange(90_000) % 5 == 0), np.where(has_event, 1, 5)
    outcome = cb.TimeToEvent(duration, has_event, 5)[rows]
    cal = cb.OnlineCalibration().fit(log.scores[rows], outcome, weight[rows], time=log.day[rows])
    assert log.compute_rate_ratio(cal) == pytest.approx(1, abs=0.04)


def test_compare_scores_it_like_other_methods():
    log = ClickLog(9, daily_rows=1000)
    outcome = cb.TimeToEvent(*log.get_follow_up(), log.horizon)
    methods = {"online": cb.OnlineCalibration(), "platt": cb.PlattScaling()}
    rows = cb.compare(log.scores, outcome, methods=methods).to_dict()["results"]
    losses = {row["method"]: row["log_loss"] for row in rows}
    assert losses["online"] == pytest.approx(losses["platt"], abs=0.002)


@pytest.mark.parametrize(
    ("window", "period", "exit_rate"), [(99, None, 0.05), (7, None, 0.05), (7, "week", 1e-12)]
)
def test_daily_updates_equal_one_fit_to_the_final_log(window, period, exit_rate):
    log = ClickLog(12, exit_rate=exit_rate)
    cal = log.fit(9, period=period)
    learnt_count = cal.row_counts_["learnt"]
    for as_of in range(10, 13):
        cal = log.update(cb.load(cal.to_bytes()), as_of, log.day >= as_of - window, new_only=True)
        learnt_count += cal.row_counts_["learnt"]
    assert learnt_count + cal.row_counts_["provisional"] == count_saved_rows(cal) == len(log.day)
    expected = log.fit(period=period)
    assert cal.description_ == expected.description_
    assert log.compute_distance(cal, expected) < (0.002 if period else 1e-9)
    content = cal.to_bytes()
    assert log.update(cal, new_only=True).to_bytes() == content
    assert cal.row_counts_["repeated"] == len(log.day) and not cal.row_counts_["provisional"]


def test_update_learns_new_outcomes_without_new_rows():
    log = ClickLog(9)
    cal = log.fit()
    for as_of in (10, 20):
        log.update(cal, as_of, new_only=True)
        assert log.compute_distance(cal, log.fit(as_of)) < 1e-9
    assert cal.description_ == "learnt from 9 periods, up to 2024-01-09"


def test_updates_with_times_follow_a_fit_without_times():
    log = ClickLog(12, daily_rows=1000)
    rows = log.day < 4
    outcome = cb.TimeToEvent(*log.get_follow_up(), log.horizon)[rows]
    cal = log.update(cb.OnlineCalibration().fit(log.scores[rows], outcome), 8, ~rows)
    cal = log.update(cb.load(cal.to_bytes()), 12, ~rows, new_only=True)
    assert count_saved_rows(cal) == 12_000
    assert log.compute_rate_ratio(cal) == pytest.approx(1, abs=0.05)


def test_update_with_only_new_rows_keeps_the_omitted_ones():
    log = ClickLog(12, daily_rows=2000)
    cal = log.fit(11)
    omitted_count = cal.row_counts_["provisional"]
    with pytest.warns(InputWarning, match=f"omits {omitted_count:,} rows"):
        log.update(cal, 12, log.day == 11)
    assert cal.row_counts_["omitted"] == omitted_count and count_saved_rows(cal) == 24_000
    assert log.compute_rate_ratio(cal) == pytest.approx(1, abs=0.05)
    log.update(cal, 12, log.day >= 5, new_only=True)
    assert log.compute_distance(cal, log.fit()) < 1e-3


def test_omitted_rows_become_final_once_and_the_full_log_restores_their_outcomes():
    log = ClickLog()
    with pytest.warns(InputWarning, match="omits"):
        cal = log.update(log.fit(8), 16, log.day >= 6, new_only=True)
    assert cal.row_counts_["omitted"] == np.isin(log.day, (3, 4, 5)).sum()
    assert count_saved_rows(cal) == len(log.day)
    assert log.compute_distance(log.update(cal, new_only=True), log.fit()) < 1e-3


def test_state_is_bounded_if_rows_are_never_passed_again(monkeypatch):
    monkeypatch.setattr(cohorts, "_MAX_OMITTED_BUCKETS", 3)
    log = ClickLog(12)
    cal = log.fit(8)
    for as_of in range(9, 13):
        with pytest.warns(InputWarning, match="omits"):
            log.update(cal, as_of, log.day == as_of - 1)
    assert cal.description_.startswith("learnt from 8 periods")
    assert count_saved_rows(cal) == len(log.day)


def test_update_with_only_converted_rows_skips_them():
    log = ClickLog(9)
    cal = log.fit()
    expected = cal.transform(log.scores)
    is_converted = (log.get_follow_up(10)[1] == 1) & (log.day > 3)
    with pytest.warns(InputWarning, match="omits"), pytest.warns(InputWarning, match="matched"):
        log.update(cal, 10, is_converted, new_only=True)
    assert cal.row_counts_["unmatched"] == is_converted.sum()
    np.testing.assert_array_equal(cal.transform(log.scores), expected)


def test_update_accepts_a_log_with_a_few_deleted_rows():
    log = ClickLog(10)
    rows = (np.arange(3000) % 50 > 0) | (log.day < 5)
    with pytest.warns(InputWarning, match="omits"):
        cal = log.update(log.fit(9), 10, rows, new_only=True)
    assert log.compute_distance(cal, log.fit(rows=rows)) < 1e-3


def test_invalid_updates_raise_and_leave_the_state_unchanged():
    log = ClickLog(10)
    cal = log.fit()
    content, (duration, code) = cal.to_bytes(), log.get_follow_up()
    with pytest.raises(StalePeriodError, match="may have been learnt"):
        log.update(cal, 11, log.day > 7)
    with pytest.raises(StalePeriodError, match="out of date"):
        log.update(cal, 9, new_only=True)
    with pytest.raises(InvalidParameterError, match=r"horizon is 4, but .* with 5"):
        cal.partial_fit(log.scores, cb.TimeToEvent(duration, code, 4), time=log.time, new_only=True)
    with pytest.raises(InvalidInputError, match="these are plain labels"):
        cal.partial_fit(log.scores, code == 1, time=log.time, new_only=True)
    with pytest.raises(InvalidParameterError, match="pass time="):
        cal.partial_fit(log.scores, cb.TimeToEvent(duration, code, 5))
    log.time[-1] += np.timedelta64(3650, "D")
    with pytest.raises(AmbiguousInputError, match="long gap"):
        log.update(cal, new_only=True)
    assert cal.to_bytes() == content
    with pytest.raises(InvalidInputError, match="fitted to plain labels"):
        log.update(cb.OnlineCalibration().fit(log.scores, code == 1))


def test_fit_without_a_mature_cohort_raises():
    log = ClickLog(4)
    outcome = cb.TimeToEvent(*log.get_follow_up(), log.horizon)
    for time in log.time, None:
        with pytest.raises(InvalidInputError, match="no cohort has reached the horizon of 5"):
            cb.OnlineCalibration().fit(log.scores, outcome, time=time)


def test_fit_with_few_mature_events_skips_the_immature_rows():
    log = ClickLog(7, daily_rows=10)
    with pytest.warns(InputWarning, match="fewer than 10 events"):
        cal = log.fit()
    assert cal.row_counts_["learnt"] + cal.row_counts_["pending"] == 70


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("horizon", 0),
        ("unit", "minute"),
        ("edges", [2, 1]),
        ("timing", [[1]] * 4),
        ("timing", [[0.5], [7], [1], [1], [1]]),
        ("provisional", [[1], [1], [2], [1], [1], [1], [1]]),
    ],
)
def test_load_rejects_a_damaged_follow_up(key, value):
    content = json.loads(ClickLog(3, horizon=1).fit().to_bytes())
    content["state"]["follow_up"][key] = value
    with pytest.raises(SavedFileError, match=key):
        cb.load(json.dumps(content).encode())
