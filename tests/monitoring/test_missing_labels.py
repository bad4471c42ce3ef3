"""Tests that an alarm of `monitor` holds for every value of the missing labels."""

from itertools import product

import numpy as np
import polars as pl
import pytest
from matplotlib.figure import Figure
from scipy.special import expit

import calibrant as cb
from calibrant.monitoring import api


def simulate_log(period_count, rows_per_period, shift, onset=0, seed=0):
    rng, time = np.random.default_rng(seed), np.arange(period_count).repeat(rows_per_period)
    z = rng.normal(-1.5, 1, len(time))
    return (rng.random(len(z)) < expit(z + shift * (time >= onset))).astype(float), expit(z), time


@pytest.mark.parametrize("form", ["rows", "counts", "weights", "groups", "by", "summary", "binned"])
def test_periods_with_one_missing_label_raise_alarm(form, monkeypatch):
    y, p, time = simulate_log(4, 2000, np.log(3), onset=2)
    index = np.arange(len(y))
    options = {
        "counts": {"counts": 1 + index % 2},
        "weights": {"sample_weight": 1 + index % 5},
        "groups": {"groups": index // 4},
        "by": {"by": index % 3},
    }.get(form, {})
    expected_shift = cb.monitor(y, p, time, **options).alarm.shift.value
    y[[4000, 6000]] = np.nan
    if form == "binned":
        monkeypatch.setattr(api, "_MAX_UNAGGREGATED_ROWS", 10)
    if form == "summary":
        frame = pl.DataFrame({"y": y, "p": p, "t": time}).fill_nan(None)
        result = cb.monitor(cb.summarize(frame, "p", "y", by="t"))
    else:
        result = cb.monitor(y, p, time, **options)
    alarm = result.alarm
    assert (alarm.period, alarm.since, alarm.advice, alarm.missing_labels) == (2, 2, "shift", 2)
    assert alarm.shift.value == pytest.approx(expected_shift, abs=0.005)
    assert not result.set_aside and result.to_dict()["missing_labels"] == 2
    assert [period.complete for period in result.periods] == [True, True, False, False]
    assert "2 labels are missing" in result.verdict and "No label" in repr(result)
    assert (
        "2 missing labels"
        in (cb.plot.timeline(result, ax=Figure().subplots()).get_legend_handles_labels()[1])
    )


def test_multiclass_periods_with_one_missing_label_raise_alarm():
    y = np.tile([0, 1, 2, None] + [0, 1, 2] * 100, 2)
    alarm = cb.monitor(y, np.tile([0.8, 0.1, 0.1], (len(y), 1)), np.arange(2).repeat(304)).alarm
    assert (alarm.period, alarm.missing_labels) == (0, 2)


@pytest.mark.parametrize("shift", [0.6, -0.6])
def test_evidence_and_intervals_hold_for_every_value_of_missing_labels(shift):
    y, p, time = simulate_log(3, 500, shift)
    y[rows := [0, 500, 501, 1000]] = np.nan
    result = cb.monitor(y, p, time)
    for labels in product([0, 1], repeat=len(rows)):
        y[rows] = labels
        filled_result = cb.monitor(y, p, time)
        for period, filled_period in zip(result.periods, filled_result.periods, strict=True):
            assert period.evidence <= filled_period.evidence
            assert period.observed_expected.low <= filled_period.observed_expected.low + 1e-3
            assert period.observed_expected.high >= filled_period.observed_expected.high - 1e-3
        assert not result.alarm.shift.excludes(filled_result.alarm.shift.value)


@pytest.mark.parametrize("late_outcome", [0, 1])
def test_outcome_dependent_delay_with_one_row_per_period_raises_no_alarm(late_outcome):
    for seed in range(3):
        y, p, time = simulate_log(700, 1, 0, seed=seed)
        y[(y == late_outcome) & (time > 300)] = np.nan
        assert cb.monitor(y, p, time).status == "no alarm"


@pytest.mark.parametrize(("period_count", "rows_per_period"), [(30, 500), (1500, 1)])
@pytest.mark.parametrize(("late_outcome", "shift"), [(0, 1.1), (1, 1.1), (0, -1.1)])
def test_immature_tail_does_not_change_alarm(period_count, rows_per_period, late_outcome, shift):
    y, p, time = simulate_log(period_count, rows_per_period, shift, onset=period_count // 5)
    is_mature = time < period_count * 2 // 3
    expected = cb.monitor(y[is_mature], p[is_mature], time[is_mature]).alarm
    y[~is_mature & (y == late_outcome)] = np.nan
    alarm = cb.monitor(y, p, time).alarm
    assert (alarm.period, alarm.since) == (expected.period, expected.since)
    assert (alarm.until, alarm.advice) == (None, "shift")
    assert alarm.shift.value == pytest.approx(expected.shift.value, abs=0.05)


def test_evidence_accumulates_across_large_periods_without_labels():
    y, p, time = simulate_log(60, 300, 0.4)
    is_labeled = time % 2 == 1
    result = cb.monitor(np.where(is_labeled, y, np.nan), p, time)
    expected = cb.monitor(y[is_labeled], p[is_labeled], time[is_labeled]).alarm
    assert result.alarm.period == expected.period > 3
    assert len(result.set_aside) == 30 and "skips large periods" in result.verdict


def test_alarm_is_raised_if_early_events_alone_exceed_the_prediction():
    y, p, time = simulate_log(3, 1000, 1.1)
    result = cb.monitor(np.where(y, 1, np.nan), p, time, pos_label=1)
    assert (result.status, result.alarm.shift, len(result.set_aside)) == ("alarm", None, 3)
    assert result.periods[0].evidence >= 20 and "not yet known" in result.verdict


def test_half_labeled_month_does_not_hide_later_drift_in_large_groups():
    y, p, time = simulate_log(20, 1000, -1.1, onset=10)
    y[3000:3500] = np.nan
    assert cb.monitor(y, p, time, groups=time).alarm.period <= 13
