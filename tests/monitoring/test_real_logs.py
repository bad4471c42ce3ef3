"""Tests of monitoring with rounded scores and permuted indexes."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import calibrant as cb
from calibrant.exceptions import AmbiguousInputError


def simulate_prediction_log(shift=lambda time: 0, mean=-1.0, seed=0):
    rng, time = np.random.default_rng(seed), np.arange(20).repeat(700)
    z = rng.normal(mean, 1.2, len(time))
    return (rng.random(len(z)) < expit(z + shift(time))).astype(float), expit(z), time


def test_rounded_probabilities_raise_alarm_only_after_drift():
    for seed in range(10):
        y, p, time = simulate_prediction_log(mean=-4, seed=seed)
        assert cb.monitor(y, p.round(2), time).alarm is None
    y, p, time = simulate_prediction_log(lambda time: 1.0 * (time > 9), mean=-4)
    assert cb.monitor(y, p.round(2), time).alarm.since == 10


def test_alarm_counts_events_at_probability_zero():
    y, p, time = simulate_prediction_log()
    p[::50] = 0
    result = cb.monitor(y, p, time)
    assert result.alarm.impossible == y[::50].sum()
    assert "probability of exactly 0" in str(result)


def test_opposite_shifts_in_different_periods_do_not_cancel():
    alarm = cb.monitor(
        *simulate_prediction_log(lambda time: 1.0 * ((time > 5) & (time < 9)) - (time > 16))
    ).alarm
    assert (alarm.since, alarm.latest) == (6, 17)
    assert not alarm.shift.excludes(-1)


def test_alarm_shift_matches_diagnose_for_an_extreme_error():
    y, p = np.arange(600) % 10 > 0, np.full(600, 3e-4)
    shift = cb.monitor(y, p, np.zeros(600)).alarm.shift
    np.testing.assert_allclose(shift, cb.diagnose(y, p).intercept, rtol=1e-6)


def test_time_and_scores_with_permuted_index_are_rejected():
    y, p, time = map(pd.Series, simulate_prediction_log())
    with pytest.raises(AmbiguousInputError, match=r"time\.index is a permutation"):
        cb.monitor(y, p, time[::-1])
    with pytest.raises(AmbiguousInputError, match=r"time\.index is a permutation"):
        cb.OnlineCalibration().fit(p, y, time=time[::-1])
    with pytest.raises(AmbiguousInputError, match=r"scores\.index is a permutation"):
        cb.backtest(y, p, 5, scores=p[::-1])
