"""Tests of `diagnose(time=)`."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from error_rates import Design, simulate_rates
from scipy.signal import lfilter
from scipy.special import expit, logit, ndtr
from support import make_multiclass_data

import calibrant as cb
from calibrant.exceptions import InvalidInputError, InvalidParameterError


def draw_autoregressive(rng, size, correlation):
    return lfilter([np.sqrt(1 - correlation**2)], [1, -correlation], rng.normal(size=size))


def make_daily_forecasts(seed, day_count=1500):
    rng = np.random.default_rng(seed)
    p = expit(draw_autoregressive(rng, day_count, 0.7) - 0.5)
    return ndtr(draw_autoregressive(rng, day_count, 0.7)) < p, p, np.arange(day_count)


def get_width(estimate):
    return estimate.high - estimate.low


@pytest.mark.parametrize("seed", range(4))
def test_intervals_are_within_15_percent_of_statsmodels_hac(seed):
    y, p, day = make_daily_forecasts(seed)
    diagnosis, options = (
        cb.diagnose(y, p, time=day),
        {"cov_type": "HAC", "cov_kwds": {"maxlags": 20}},
    )

    def compute_width(features, **model_options):
        model = sm.GLM(y.astype(float), features, sm.families.Binomial(), **model_options)
        return np.ptp(model.fit(**options).conf_int()[-1])

    assert [get_width(diagnosis.intercept), get_width(diagnosis.slope)] == pytest.approx(
        [compute_width(np.ones(len(y)), offset=logit(p)), compute_width(sm.add_constant(logit(p)))],
        rel=0.15,
    )


@pytest.mark.slow
def test_false_alarm_rate_and_coverage_are_nominal():
    rates = simulate_rates("diagnose", Design("common", "no", "AR(0.7)"), 150)
    assert rates["alarm"] <= 0.07 and min(rates["O/E"], rates["intercept"]) >= 0.93


def test_result_does_not_depend_on_row_order_or_time_format():
    y, p, day = make_daily_forecasts(0, 700)
    order = np.random.default_rng(0).permutation(len(y))
    dates = pd.date_range("2020-01-01", periods=len(y)).strftime("%Y-%m-%d")
    actual, expected = (
        cb.diagnose(y[order], p[order], time=dates[order]),
        cb.diagnose(y, p, time=day),
    )
    assert [actual.p_value, *actual.intercept] == pytest.approx(
        [expected.p_value, *expected.intercept]
    )
    assert actual.n_times == 700 and actual.n_groups is None
    assert "serial correlation" in " ".join(str(actual).split())


def test_independent_rows_have_nearly_unchanged_intervals():
    rng = np.random.default_rng(0)
    p = rng.random(20_000)
    y = rng.random(20_000) < p
    timed_width = get_width(cb.diagnose(y, p, time=np.arange(20_000)).intercept)
    assert timed_width == pytest.approx(get_width(cb.diagnose(y, p).intercept), rel=0.2)


def test_daily_shock_is_found_from_distinct_timestamps():
    rng = np.random.default_rng(0)
    day, p = np.arange(40_000) // 400, rng.uniform(0.2, 0.4, 40_000)
    y = rng.random(len(p)) < p + rng.normal(0, 0.06, 100)[day]
    timed_width = get_width(cb.diagnose(y, p, time=np.arange(len(p))).intercept)
    assert timed_width == pytest.approx(get_width(cb.diagnose(y, p, groups=day).intercept), rel=0.3)


def test_groups_and_times_add_their_variances():
    rng = np.random.default_rng(0)
    customer, day = (x.ravel() for x in np.indices((200, 200)))
    p = rng.uniform(0.3, 0.5, len(day))
    y = rng.random(len(p)) < p + rng.normal(0, 0.1, 200)[customer] + rng.normal(0, 0.1, 200)[day]
    by_group, by_time, by_both = (
        get_width(cb.diagnose(y, p, **options).intercept)
        for options in ({"groups": customer}, {"time": day}, {"groups": customer, "time": day})
    )
    assert by_both == pytest.approx(np.hypot(by_group, by_time), rel=0.1)
    nested_width = get_width(cb.diagnose(y, p, groups=day, time=day).intercept)
    assert nested_width == pytest.approx(by_time)


def test_segments_and_classes_use_the_times():
    p, y = make_multiclass_data()
    diagnosis = cb.diagnose(y, p, by=np.arange(len(y)) % 2, time=np.arange(len(y)) * 50 // len(y))
    assert {part.n_times for part in (*diagnosis.segments, *diagnosis.classes)} == {50}


def test_few_times_are_reported_and_one_is_refused():
    y, p, day = make_daily_forecasts(0, 600)
    assert "only 6 distinct times" in cb.diagnose(y, p, time=day // 100).verdict
    with pytest.raises(InvalidInputError, match="one distinct value"):
        cb.diagnose(y, p, time=np.zeros(600))


def test_report_requires_a_comparison_with_times(tmp_path):
    y, p, day = make_daily_forecasts(0, 300)
    with pytest.raises(InvalidParameterError, match="pass the same time"):
        cb.diagnose(y, p, time=day).to_html(tmp_path / "r.html", cb.compare(p, y, methods="platt"))


@pytest.mark.parametrize("time_count", [12, 365])
def test_missing_events_are_off(time_count):
    p = expit(np.random.default_rng(0).normal(-4, 1, 24_000))
    diagnosis = cb.diagnose(np.zeros(len(p)), p, time=np.arange(len(p)) % time_count)
    assert diagnosis.status == "off" and diagnosis.observed_expected.high < 0.5


def test_missing_events_in_groups_are_reported():
    p, month = np.full(2400, 0.03), np.arange(2400) // 200
    y = np.zeros(2400)
    for result in cb.diagnose(y, p, groups=month), cb.monitor(y, p, month, groups=month):
        assert "No row is an event, although about 72 were expected" in result.verdict


def test_model_with_forecasts_for_one_time_is_diagnosed():
    y, p, day = make_daily_forecasts(0, 600)
    month = day // 50
    result = cb.diagnose(y, {"old": p, "new": np.where(month == 11, p, np.nan)}, time=month)
    assert (result["new"].rows, result["new"].n_times) == (50, 1)
