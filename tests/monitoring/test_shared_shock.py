"""Tests of `monitor` with large groups whose rows share a shock."""

import numpy as np
import pytest
from monitor_quality import simulate_shocked_history
from scipy.special import expit

import calibrant as cb


def find_alarms(run_count, *arguments, **options):
    return [
        cb.monitor(**simulate_shocked_history(rng, *arguments, **options)).alarm
        for rng in map(np.random.default_rng, range(run_count))
    ]


@pytest.mark.parametrize(
    ("base_rate", "correlation", "odds_ratio", "onset", "regions"),
    [
        (0.02, 0, 3, 0, 1),
        (0.02, 0.03, 3, 0, 1),
        (0.2, 0.03, 3, 24, 1),
        (0.02, 0, 1 / 3, 12, 1),
        (0.2, 0.03, 1 / 3, 0, 1),
        (0.02, 0.03, 1 / 3, 12, 4),
    ],
)
def test_drift_is_detected_within_12_months(base_rate, correlation, odds_ratio, onset, regions):
    options = {"odds_ratio": odds_ratio, "onset": onset, "regions": regions}
    for alarm in find_alarms(3, base_rate, correlation, 48, **options):
        assert onset <= alarm.period < onset + 12
        assert abs(alarm.since - onset) <= 2
        assert alarm.shift.value == pytest.approx(np.log(odds_ratio), abs=0.25)


@pytest.mark.slow
@pytest.mark.parametrize(("correlation", "regions"), [(0.03, 1), (0.2, 1), (0.2, 4)])
def test_shocks_that_average_out_rarely_raise_alarm(correlation, regions):
    assert sum(map(bool, find_alarms(20, 0.02, correlation, 36, regions=regions))) <= 1


@pytest.mark.parametrize("max_groups_per_period", [1, 50])
def test_large_groups_of_identical_rows_rarely_raise_alarm(max_groups_per_period):
    alarm_count = 0
    for rng in map(np.random.default_rng, range(20)):
        time = np.arange(24).repeat(rng.integers(1, max_groups_per_period + 1, 24))
        p = expit(rng.normal(-3, 1, len(time)))
        options = {"groups": np.arange(len(p)), "counts": np.full(len(p), 200), "pos_label": 1}
        alarm_count += cb.monitor(rng.random(len(p)) < p, p, time, **options).status == "alarm"
    assert alarm_count <= 1


def test_identical_rows_in_very_unequal_groups_rarely_raise_alarm():
    time, alarm_count = np.arange(100).repeat(100), 0
    for rng in map(np.random.default_rng, range(15)):
        p, counts = expit(rng.normal(-4, 1.2, len(time))), 20 * rng.zipf(2, len(time)).clip(1, 300)
        y, groups = rng.random(len(p)) < p, np.arange(len(p))
        alarm_count += cb.monitor(y, p, time, groups=groups, counts=counts).status == "alarm"
    assert alarm_count <= 1


def test_groups_may_span_several_periods():
    rng, day = np.random.default_rng(0), np.arange(360).repeat(30)
    z = rng.normal(-3, 1, len(day))
    y = rng.random(len(z)) < expit(z + np.log(3))
    assert cb.monitor(y, expit(z), day // 7, groups=day // 30).alarm.period < 26


def test_groups_that_end_with_an_event_raise_no_alarm():
    durations = np.random.default_rng(0).geometric(0.02, 500)
    loan = np.arange(500).repeat(durations.clip(None, 80))
    month = np.arange(len(loan)) - loan.searchsorted(loan)
    y = month + 1 == durations[loan]
    assert cb.monitor(y, np.full(len(y), 0.02), month, groups=loan).alarm is None


def test_appending_months_preserves_earlier_evidence():
    history = simulate_shocked_history(np.random.default_rng(0), 0.02, 0.03, 24, odds_ratio=2)
    first_year = {name: values[history["time"] < 12] for name, values in history.items()}
    np.testing.assert_allclose(
        [period.evidence for period in cb.monitor(**history).periods[:12]],
        [period.evidence for period in cb.monitor(**first_year).periods],
    )
