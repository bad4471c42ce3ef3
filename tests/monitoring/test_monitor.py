"""Tests of `monitor`: period statistics, false alarm rate, detection delay and input handling."""

import json

import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.api as sm
from matplotlib.figure import Figure
from monitor_quality import (
    DRIFTS,
    ONSET_PERIOD,
    SCENARIOS,
    simulate_calibrated_history,
    simulate_history,
    simulate_weighted_history,
)
from scipy.special import expit, logit
from support import make_multiclass_data

import calibrant as cb
from calibrant.exceptions import InvalidInputError, InvalidParameterError, RowError
from calibrant.monitoring import api


def simulate_stream(period_count=8, rows_per_period=400, true_logit=lambda z, time: z, seed=0):
    rng = np.random.default_rng(seed)
    time = np.arange(period_count).repeat(rows_per_period)
    z = rng.normal(-1, 1.2, len(time))
    return (rng.random(len(z)) < expit(true_logit(z, time))).astype(int), expit(z), time


def get_period_statistics(result):
    return [
        (*period.observed_expected, *period.slope, period.evidence)
        for period in result.periods
        if period.complete
    ]


@pytest.mark.parametrize("weighted", [False, True])
def test_period_statistics_match_diagnose(weighted):
    y, p, time = simulate_stream(3)
    weight = np.random.default_rng(1).exponential(size=len(y)) if weighted else np.ones(len(y))
    result = cb.monitor(y[::-1], p[::-1], time[::-1], sample_weight=weight[::-1])
    for index, period in enumerate(result.periods):
        expected = cb.diagnose(*(array[time == index] for array in (y, p, weight)))
        assert (period.start, period.rows, period.events) == (index, expected.rows, expected.events)
        np.testing.assert_allclose(period.slope, expected.slope, rtol=1e-5)
        np.testing.assert_allclose(period.observed_expected, expected.observed_expected, rtol=1e-5)


def test_cluster_robust_slope_interval_matches_statsmodels():
    y, p, time = (array.repeat(3) for array in simulate_stream(1, 2000))
    groups = np.arange(len(y)) // 3
    reference_fit = sm.Logit(y, sm.add_constant(logit(p))).fit(
        disp=0, cov_type="cluster", cov_kwds={"groups": groups}
    )
    slope = cb.monitor(y, p, time, groups=groups).periods[0].slope
    np.testing.assert_allclose(slope, cb.diagnose(y, p, groups=groups).slope, rtol=1e-6)
    # statsmodels has no leverage correction and no t quantile, which only widen the interval.
    assert 1 < (slope.high - slope.low) / np.ptp(reference_fit.conf_int()[1]) < 1.005


def test_counts_match_repeated_rows_and_grouped_duplicates_match_unique_rows():
    y, p, time = simulate_stream()
    repeated_rows = [array.repeat(3) for array in (y, p, time)]
    count_result = cb.monitor(y, p, time, counts=np.full(len(y), 3))
    np.testing.assert_allclose(
        get_period_statistics(count_result),
        get_period_statistics(cb.monitor(*repeated_rows)),
        rtol=1e-6,
    )
    grouped_result = cb.monitor(*repeated_rows, groups=np.arange(len(y)).repeat(3))
    np.testing.assert_allclose(
        *(
            [period.evidence for period in result.periods]
            for result in (grouped_result, cb.monitor(y, p, time))
        )
    )


def test_expected_e_value_is_bounded_by_prior_at_tolerance_boundary():
    p, time = np.array([0.2, 0.7, 0.4, 0.9, 0.05, 0.5]), [0, 0, 1, 1, 2, 2]
    outcomes = (np.arange(64)[:, None] >> np.arange(6)) & 1
    e_values = [cb.monitor(y, p, time, pos_label=1).periods[-1].evidence for y in outcomes]
    for error_signs in ([1] * 6, [-1] * 6, [1, -1, 1, -1, 1, -1], [0] * 6):
        true_probability = expit(logit(p) + np.log(1.1) * np.array(error_signs))
        # 3 / 1003 is the prior probability of an onset in the first 3 periods.
        assert (
            np.where(outcomes, true_probability, 1 - true_probability).prod(axis=1) @ e_values
            <= 3 / 1003
        )


@pytest.mark.parametrize("argument", ["none", "sample_weight", "groups", "by"])
def test_appending_periods_preserves_earlier_e_values(argument):
    y, p, time = simulate_stream(12, true_logit=lambda z, time: z + 0.3 * (time > 3))
    argument_values = np.random.default_rng(1).integers(
        1, 900 if argument == "groups" else time + 3, len(y)
    )

    def compute_e_values(row_count):
        options = {} if argument == "none" else {argument: argument_values[:row_count]}
        result = cb.monitor(y[:row_count], p[:row_count], time[:row_count], **options)
        candidate = next(
            candidate for candidate in [*result.segments, result] if candidate.name in (1, None)
        )
        return [period.evidence for period in candidate.periods[:7]]

    np.testing.assert_allclose(compute_e_values(2800), compute_e_values(None), rtol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_false_alarm_rate_is_controlled_with_zero_tolerance(scenario):
    histories = (
        simulate_calibrated_history(np.random.default_rng(seed), scenario, period_count=40)
        for seed in range(20)
    )
    assert sum(cb.monitor(**history, tolerance=0).alarm is not None for history in histories) <= 1


@pytest.mark.parametrize(
    "scenario", ["tens share an outcome", "rows share an outcome across 20 periods"]
)
def test_correlated_outcomes_raise_false_alarm_if_stated_to_be_independent(scenario):
    history = simulate_calibrated_history(np.random.default_rng(0), scenario, period_count=100)
    row_ids = np.arange(len(history["y"]))
    assert cb.monitor(**history | {"groups": row_ids}, tolerance=0).alarm is not None
    assert cb.monitor(**history | {"groups": None}, tolerance=0).alarm is None  # duplicates


@pytest.mark.slow
@pytest.mark.parametrize("scenario", ["negatives downsampled, rare events", "stratified by score"])
def test_sampling_weights_raise_no_false_alarm_in_long_histories(scenario):
    histories = (
        simulate_calibrated_history(np.random.default_rng(seed), scenario, period_count=2000)
        for seed in range(4)
    )
    assert [cb.monitor(**history, tolerance=0).alarm for history in histories] == [None] * 4


@pytest.mark.slow
@pytest.mark.parametrize("distribution", ["log-normal, sigma 2", "Pareto(1.2)"])
def test_heavy_weights_with_rare_events_raise_no_false_alarm(distribution):
    for rng in map(np.random.default_rng, range(10)):
        assert cb.monitor(**simulate_weighted_history(rng, distribution, 24, 500)).alarm is None


def test_drift_is_detected_when_groups_recur_in_every_period():
    y, p, time = simulate_stream(40, true_logit=lambda z, time: z + 0.6 * (time >= 30))
    alarm = cb.monitor(y, p, time, groups=np.arange(len(y)) % 400).alarm
    assert alarm.since == 30 and alarm.period <= 35


def test_drift_is_detected_with_downsampled_negatives():
    y, p, time = simulate_stream(30, 3000, lambda z, time: z - 3 + 0.6 * (time >= 20))
    is_sampled = (y == 1) | (np.arange(len(y)) % 20 == 0)
    data = y[is_sampled], expit(logit(p) - 3)[is_sampled], time[is_sampled]
    assert 20 <= cb.monitor(*data, sample_weight=np.where(y, 1, 20)[is_sampled]).alarm.period <= 24


@pytest.mark.parametrize(
    ("odds_ratio", "expect_alarm"), [(1.03, False), (1 / 1.09, False), (1.13, True)]
)
def test_large_sample_raises_alarm_only_for_error_above_tolerance(odds_ratio, expect_alarm):
    p, time = np.tile(np.linspace(0.02, 0.9, 10), 200), np.arange(200).repeat(10)
    events = np.random.default_rng(0).binomial(10**5, expit(logit(p) + np.log(odds_ratio)))
    y, counts = np.repeat([1, 0], len(p)), np.append(events, 10**5 - events)
    result = cb.monitor(y, np.tile(p, 2), np.tile(time, 2), counts=counts)
    assert (result.alarm is not None) == expect_alarm


@pytest.mark.slow
@pytest.mark.parametrize(("drift_name", "max_delay"), [*zip(DRIFTS, [9, 2, 5], strict=True)])
def test_late_drift_has_bounded_delay_and_accurate_onset(drift_name, max_delay):
    histories = (
        simulate_history(np.random.default_rng(seed), ONSET_PERIOD + 30, *DRIFTS[drift_name])
        for seed in range(9)
    )
    alarms = [cb.monitor(*history).alarm for history in histories]
    assert np.median([alarm.period - ONSET_PERIOD + 1 for alarm in alarms]) <= max_delay
    assert np.median([abs(alarm.since - ONSET_PERIOD) for alarm in alarms]) <= 1
    assert {alarm.advice for alarm in alarms} == {"shift" if "shift" in drift_name else "refit"}


def test_alarm_advises_refit_for_nonlinear_error_and_reports_end_of_transient_shift():
    nonlinear_result = cb.monitor(
        *simulate_stream(20, true_logit=lambda z, time: z + 0.7 * (np.abs(z + 1) - 0.85))
    )
    assert nonlinear_result.alarm.advice == "refit"
    alarm = cb.monitor(
        *simulate_stream(40, true_logit=lambda z, time: z - ((time >= 5) & (time <= 9)))
    ).alarm
    assert (alarm.since, alarm.until, alarm.advice) == (5, 9, "shift")
    assert not alarm.shift.excludes(-1)


@pytest.mark.parametrize("shift", [lambda t: t / 20, lambda t: np.where(t < 20, 0.8, -0.8)])
def test_alarm_advises_refit_for_time_varying_shift(shift):
    alarm = cb.monitor(*simulate_stream(40, true_logit=lambda z, time: z + shift(time))).alarm
    assert (alarm.advice, alarm.varies, alarm.until) == ("refit", "time", None)


@pytest.mark.parametrize("segment_b_shift", [0, -1])
def test_alarm_identifies_segments_with_different_or_opposite_shifts(segment_b_shift):
    by = np.tile(["a", "b", "<c>"], 4000)
    shift = np.select([by == "a", by == "b"], [1, segment_b_shift])
    result = cb.monitor(
        *simulate_stream(30, true_logit=lambda z, time: z + shift * (time >= 20)), by=by
    )
    assert set(result.alarm.segments) == ({"a", "b"} if segment_b_shift else {"a"})
    assert (result.alarm.overall, result.alarm.varies) == (
        (False, None) if segment_b_shift else (True, "segments")
    )
    assert result.segments[-1].alarm is None


@pytest.mark.parametrize("missing_value", [None, np.nan, pd.NA, ""])
def test_incomplete_periods_are_set_aside_and_report_score_shift(missing_value):
    y, p, time = simulate_stream()
    p[time == 7] = p[time == 7] ** 0.5
    is_unlabeled = (time >= 6) & (y == 0)  # only positive labels have arrived
    result = cb.monitor(
        [
            missing_value if is_missing else label
            for label, is_missing in zip(y, is_unlabeled, strict=True)
        ],
        p,
        time,
        by=np.arange(len(y)) % 2,
    )
    assert result.alarm is None and "not calibration" in " ".join(repr(result).split())
    assert [period.waiting for period in result.set_aside] == np.bincount(time, is_unlabeled)[
        6:
    ].tolist()
    assert result.set_aside[0].score_shift < 0.1 and result.set_aside[1].score_shift > 0.25
    assert result.set_aside[1].predicted == pytest.approx(p[time == 7].mean())
    complete_result = cb.monitor(y[:2400], p[:2400], time[:2400], by=np.arange(2400) % 2)
    np.testing.assert_allclose(
        get_period_statistics(result), get_period_statistics(complete_result)
    )


def test_status_is_waiting_without_complete_periods():
    result = cb.monitor([1, None, 0, None], [0.5] * 4, [1, 1, 2, 2])
    assert (result.status, result.alarm) == ("waiting", None)


def test_unlabeled_rows_use_same_column_mapping_as_labeled_rows():
    y, p, time = simulate_stream(2)
    labels = pd.Series(np.where(y, "yes", "no")).mask(time == 1)
    result = cb.monitor(labels, pd.DataFrame({"yes": p, "no": 1 - p}), time)
    assert [period.predicted for period in result.periods] == pytest.approx(
        p.reshape(2, -1).mean(axis=1)
    )


def test_multiclass_monitor_uses_top_label():
    p, y = make_multiclass_data()
    time = np.arange(len(y)) % 3
    top_label_result = cb.monitor(p.argmax(axis=1) == y, p.max(axis=1), time)
    np.testing.assert_allclose(
        get_period_statistics(cb.monitor(y, p, time)), get_period_statistics(top_label_result)
    )
    np.testing.assert_allclose(
        get_period_statistics(
            cb.monitor(np.where(time == 2, None, y), np.log(p), time, scale="logit")
        ),
        get_period_statistics(top_label_result)[:2],
    )


def test_summaries_and_aggregated_rows_match_unaggregated_rows(monkeypatch, tmp_path):
    y, p, time = simulate_stream(true_logit=lambda z, time: z + (time >= 4))
    frame = pl.DataFrame({"y": y, "p": p, "t": time, "s": np.arange(len(y)) % 2, "w": 1 + p})
    frame = frame.with_columns(y=pl.when((pl.col.t < 7) | (pl.col.p < 0.5)).then("y"))
    options = {"time": time, "by": frame["s"], "sample_weight": frame["w"]}
    expected = cb.monitor(frame["y"], p, **options)
    cb.summarize(frame, "p", "y", "w", by=["s", "t"]).save(tmp_path / "all.json")
    period_summaries = {
        t: cb.summarize(period_frame, "p", "y", "w", by="s")
        for (t,), period_frame in frame.group_by("t")
    }
    monkeypatch.setattr(api, "_MAX_UNAGGREGATED_ROWS", 10)
    for result in (
        cb.monitor(cb.Summary.load(tmp_path / "all.json"), time="t"),
        cb.monitor(period_summaries),
        cb.monitor([period_summaries[t] for t in range(8)]),
        cb.monitor(frame["y"], p, **options),
    ):
        assert (result.alarm.period, result.alarm.segments) == (
            expected.alarm.period,
            expected.alarm.segments,
        )
        assert [(period.rows, period.waiting) for period in result.periods] == [
            (period.rows, period.waiting) for period in expected.periods
        ]
        np.testing.assert_allclose(
            np.array(get_period_statistics(result))[:, :6],
            np.array(get_period_statistics(expected))[:, :6],
            atol=3e-3,
        )


def test_degenerate_periods_have_none_for_undefined_statistics(tmp_path):
    y, p, time = [1, 0, 0, 0, 1, 1, 0], [0.3, 0.2, 0.4, 0.2, 0.9, 0.0, 0.0], [1, 2, 2, 3, 3, 4, 4]
    for options in ({}, {"groups": [0] * 7}, {"sample_weight": range(1, 8)}):
        result = cb.monitor(y, p, time, **options)
        assert [period.slope for period in result.periods] == [None] * 4
        assert result.periods[3].observed_expected is None
        json.dumps(result.to_dict(), allow_nan=False)
        cb.plot.timeline(result, "slope", Figure().subplots())


def test_html_report_and_repr_escape_names(tmp_path):
    y, p, time = simulate_stream(true_logit=lambda z, time: z + 1)
    result = cb.monitor(
        y,
        p,
        np.datetime64("2024-01-01") + time.astype("timedelta64[D]"),
        by=["<img src=x>"] * len(y),
    )
    result.to_html(tmp_path / "r.html", title="<script>")
    for html in ((tmp_path / "r.html").read_text(), result._repr_html_()):
        assert "&lt;img src=x&gt;" in html and "<img src=x" not in html and "<script" not in html
    repr(result).encode("cp1252")
    assert result.to_dict()["alarm"]["since"] == "2024-01-01"


@pytest.mark.parametrize(
    ("options", "error_class", "pattern"),
    [
        ({"time": None}, InvalidParameterError, "time is missing"),
        ({"time": [1, 2]}, InvalidInputError, "2 values for 3 rows"),
        ({"time": "day"}, RowError, "not a date"),
        ({"tolerance": 10}, InvalidParameterError, "from 0 to 1"),
        ({"p": [0.1, 0.2, 7], "y": [0, 1, None]}, RowError, "row 2.*not a probability"),
        ({"y": [None] * 3}, InvalidInputError, "every label in y is missing"),
    ],
)
def test_monitor_rejects_invalid_arguments(options, error_class, pattern):
    with pytest.raises(error_class, match=pattern):
        cb.monitor(**{"y": [0, 1, 1], "p": [0.1, 0.2, 0.3], "time": [1, 1, 2]} | options)


@pytest.mark.parametrize(
    ("stream_name", "period", "expect_alarm"),
    [
        ("mlb_538", "week", False),
        ("nfl_elo", "month", False),
        ("bank_marketing", "month", True),
        ("electricity", "week", True),
    ],
)
def test_alarm_on_real_streams_matches_expected_status(shared, stream_name, period, expect_alarm):
    frame = pl.read_parquet(shared / "arena" / "streams" / f"{stream_name}.parquet")
    assert (
        cb.monitor(frame["y"], frame["score"], frame["time"], period).alarm is not None
    ) == expect_alarm
