"""`monitor` on time-to-event outcomes, whose recent cohorts are immature."""

import json

import numpy as np
import pytest
from cohort_quality import find_alarm_month, simulate_portfolio
from matplotlib.figure import Figure
from scipy.special import expit
from scipy.stats import binom

import calibrant as cb
from calibrant.exceptions import InvalidParameterError
from calibrant.monitoring import api
from calibrant.monitoring.exposure import Exposure
from calibrant.plot.axes import get_series_lines
from calibrant.validation.follow_up import CENSORED, EVENT, FollowUp
from calibrant.validation.sample import Weights


def simulate_loans(
    seed, sizes, *, shift=0.0, onset=0, speed=1.0, mean_logit=-3.5, prepayment=0.0, loss=0.0
):
    """Return (outcome, risk, start) after one month per cohort, under proportional hazards.

    From cohort `onset`, the log odds are higher by `shift` and events are `speed` times as early.
    """
    rng = np.random.default_rng(seed)
    start = np.arange(len(sizes)).repeat(sizes)
    z, is_drifted = rng.normal(mean_logit, 1, len(start)), start >= onset
    fraction = rng.exponential(size=len(z)) / np.logaddexp(0, z + shift * is_drifted)
    has_event = fraction <= 1
    event_time = np.where(has_event, 12 * fraction**0.7 / speed**is_drifted, np.inf)
    prepayment_time, loss_time = (
        rng.exponential(1 / max(rate, 1e-12), len(z)) for rate in (prepayment, loss)
    )
    times = np.ceil([event_time, np.where(has_event, np.inf, prepayment_time), loss_time])
    times[2] = times[2].clip(max=len(sizes) - start)
    codes = np.array([1, 2, 0])[times.argmin(axis=0)]
    return cb.TimeToEvent(times.min(axis=0), codes, 12, censored=0), expit(z), start


def get_evidence(result):
    return [period.evidence for period in result.periods]


@pytest.fixture(scope="module")
def drifted_loans():
    return simulate_loans(0, [2000] * 24, shift=np.log(3), onset=18, prepayment=0.02, loss=0.01)


@pytest.fixture(scope="module")
def drifted_result(drifted_loans):
    return cb.monitor(*drifted_loans)


def test_tripled_odds_raise_the_alarm_within_six_months(drifted_result):
    alarm = drifted_result.alarm
    assert alarm.since in (17, 18) and alarm.until is None and alarm.advice == "shift"
    assert alarm.shift.low < np.log(3) < alarm.shift.high and alarm.slope.low < 1 < alarm.slope.high
    assert alarm.depends_on_timing
    assert "earlier events rather than more" in drifted_result.verdict


def test_cohort_counts_add_up_to_the_subjects(drifted_result):
    cohorts = [period.cohort for period in drifted_result.periods]
    assert [cohort.age for cohort in cohorts] == [12] * 13 + list(range(11, 0, -1))
    for period, cohort in zip(drifted_result.periods, cohorts, strict=True):
        assert period.events + cohort.competing + cohort.censored + cohort.at_risk == period.rows
        assert period.waiting == cohort.censored + cohort.at_risk * (cohort.age < 12)
        assert period.observed_expected.value == pytest.approx(period.events / cohort.expected)
    document = json.loads(json.dumps(drifted_result.to_dict(), allow_nan=False))
    curves = {key: np.array(document["vintages"][key])[:, -1] for key in ("observed", "expected")}
    assert curves["observed"].tolist() == [period["events"] for period in document["periods"]]
    assert curves["expected"] == pytest.approx(
        [x["cohort"]["expected"] for x in document["periods"]]
    )


def test_events_beyond_the_horizon_total_raise_the_alarm_without_a_mature_cohort():
    has_event = np.arange(2000) < 150
    outcome = cb.TimeToEvent(np.where(has_event, 1 + np.arange(2000) % 6, 6), has_event, 12)
    result = cb.monitor(outcome, np.full(2000, 0.032), time=["2024-03"] * 2000)
    assert not result.alarm.depends_on_timing and result.alarm.shift is None
    assert "150 events so far, against 64 expected by the horizon" in result.verdict
    assert result.periods[0].events == 150 and result.periods[0].cohort.expected is None


def test_status_is_waiting_without_a_mature_cohort_or_an_excess():
    result = cb.monitor(*simulate_loans(0, [2000] * 6))
    assert result.status == "waiting" and "no mature cohort" in result.verdict


def test_earlier_events_raise_an_alarm_that_clears_at_maturity():
    outcome, risk, start = simulate_loans(0, [2000] * 20, speed=3, onset=15)
    assert cb.monitor(outcome, risk, start).alarm.depends_on_timing
    outcome, risk, start = simulate_loans(0, [2000] * 20 + [0] * 12, speed=3, onset=15)
    assert cb.monitor(outcome, risk, start).alarm is None


def test_lower_odds_may_mean_later_events():
    result = cb.monitor(*simulate_loans(0, [2000] * 24, shift=-1.5, onset=16))
    assert result.alarm.shift.high < 0 and "later events rather than fewer" in result.verdict


def test_shift_is_at_the_horizon_for_high_risks():
    shift = cb.monitor(
        *simulate_loans(0, [3000] * 20, shift=-1, onset=11, mean_logit=0)
    ).alarm.shift
    # Proportional hazards also delay the events of a lower risk, so the estimate is near −1.
    assert shift.value == pytest.approx(-1, abs=0.15)


@pytest.mark.parametrize(
    "sizes, options",
    [
        ([2000] * 18, {}),
        ([100] * 3 + [0] * 9 + [10_000] * 6, {}),
        ([3000] * 16, {"mean_logit": -0.5}),
        ([3000] * 16, {"mean_logit": -2, "prepayment": 0.05, "loss": 0.05}),
    ],
    ids=["steady", "few mature events", "high risks", "prepayment and loss"],
)
def test_calibrated_portfolios_have_no_evidence(sizes, options):
    assert max(get_evidence(cb.monitor(*simulate_loans(0, sizes, **options), tolerance=0))) < 1


@pytest.mark.parametrize(
    "options",
    [{"prepayment": 0.06, "loss": 0.05}, {"risk_dependence": 0.3, "logit_trend": 0.04}],
    ids=["prepayment and loss", "earlier events at rising risks"],
)
def test_large_calibrated_portfolios_raise_no_alarm(options):
    portfolio = simulate_portfolio(
        np.random.default_rng(0), [50_000] * 24, mean_logit=-1, **options
    )
    assert find_alarm_month(portfolio, [15, 23], tolerance=0) == np.inf


def test_monthly_calls_alarm_only_after_the_onset():
    portfolio = simulate_portfolio(np.random.default_rng(0), [2000] * 24, odds_ratio=3, onset=16)
    assert 16 <= find_alarm_month(portfolio, range(24)) < 22


@pytest.mark.parametrize("cost", [-300, -5, 5, 300])
@pytest.mark.parametrize("event_count", [1, 20])
def test_exposure_bounds_limit_the_expected_e_value_to_one(cost, event_count):
    """The expectation is exact: the number of mature events by age 1 is binomial."""
    bounds = []
    for early_count in range(event_count + 1):
        duration = np.array([1.0] * early_count + [2.0] * (event_count - early_count) + [1.0])
        follow_up = FollowUp(duration, np.array([EVENT] * event_count + [CENSORED]), 2.0)
        ages, z = np.array([2.0] * event_count + [1.0]), np.zeros(event_count + 1)
        exposure = Exposure.from_follow_up(follow_up, ages, z, Weights(len(z)))
        bounds.append(exposure.take(np.array([-1])).compute_bounds(np.array([float(cost)]))[0])
    for proportion in (0.02, 0.3, 0.9):
        probabilities = binom.pmf(np.arange(event_count + 1), event_count, proportion)
        # Maximizing over the timing costs a small factor, which the prior on the onset covers.
        assert probabilities @ np.exp(cost * (proportion - np.array(bounds))) < 2


@pytest.mark.parametrize("keyword", [None, "sample_weight", "by", "groups"])
def test_complete_follow_up_equals_plain_labels(keyword):
    rng = np.random.default_rng(0)
    start, risk = np.arange(8).repeat(500), rng.uniform(0.05, 0.4, 4000)
    y = rng.random(4000) < risk * np.where(start > 4, 2, 1)
    codes = np.where(y, 1, 2 * (rng.random(4000) < 0.2))
    outcome = cb.TimeToEvent(np.where(codes, 12 * rng.random(4000), 12), codes, 12)
    options = {keyword: rng.integers(1, 900 if keyword == "groups" else 3, 4000)} if keyword else {}
    actual, expected = (cb.monitor(x, risk, start, **options) for x in (outcome, y))
    assert actual.alarm == expected.alarm is not None
    for period, plain_period in zip(actual.periods, expected.periods, strict=True):
        assert period.to_dict() | {"cohort": None} == plain_period.to_dict()


def test_only_the_order_of_times_matters(drifted_loans, drifted_result):
    outcome, risk, start = drifted_loans
    months = (np.datetime64("2022-01") + start.astype("m8[M]")).astype(str)
    assert get_evidence(cb.monitor(outcome, risk, months)) == get_evidence(drifted_result)
    assert str(cb.monitor(outcome, risk, months, "quarter").alarm.since) == "2023-07-01"


def test_aggregated_rows_give_the_result_of_all_rows(drifted_loans, drifted_result, monkeypatch):
    monkeypatch.setattr(api, "_MAX_UNAGGREGATED_ROWS", 0)
    result = cb.monitor(*drifted_loans)
    assert result.alarm.shift == pytest.approx(drifted_result.alarm.shift, abs=0.02)
    assert np.array_equal(result.vintages.observed, drifted_result.vintages.observed)
    assert [x.cohort.at_risk for x in result.periods] == [
        x.cohort.at_risk for x in drifted_result.periods
    ]


def test_downsampled_non_events_keep_the_expected_events(drifted_loans, drifted_result):
    outcome, risk, start = drifted_loans
    has_event = outcome._follow_up.status == EVENT
    rows = has_event | (np.arange(len(risk)) % 4 == 0)
    weight = np.where(has_event, 1, 4)[rows]
    result = cb.monitor(outcome[rows], risk[rows], start[rows], sample_weight=weight)
    assert result.alarm.shift.low < np.log(3) < result.alarm.shift.high
    assert result.vintages.expected.sum() == pytest.approx(
        drifted_result.vintages.expected.sum(), rel=0.05
    )


def test_segments_have_separate_timings():
    parts = [
        simulate_loans(0, [1500] * 20, speed=3),
        simulate_loans(1, [1500] * 20, shift=1.3, onset=14),
    ]
    follow_ups = [part[0]._follow_up for part in parts]
    outcome = cb.TimeToEvent(
        np.concatenate([x.duration for x in follow_ups]),
        np.concatenate([x.status == EVENT for x in follow_ups]),
        12,
    )
    risk, start = (np.concatenate([part[i] for part in parts]) for i in (1, 2))
    result = cb.monitor(outcome, risk, start, by=np.repeat(["early", "drifted"], 30_000))
    assert result.alarm.segments == ("drifted",)


def test_monthly_groups_raise_the_alarm(drifted_loans):
    assert cb.monitor(*drifted_loans, groups=drifted_loans[2]).alarm.shift.value > 0.5


def test_vintage_curves_end_at_each_cohort_age(drifted_result):
    lines = get_series_lines(cb.plot.vintage_curves(drifted_result, Figure().subplots()))
    assert [line.get_xydata()[-1].tolist() for line in lines] == [
        pytest.approx([x.cohort.age, x.events / x.cohort.expected_at_horizon])
        for x in drifted_result.periods
    ]


def test_vintage_curves_merge_many_cohorts():
    result = cb.monitor(*simulate_loans(0, [20] * 300))
    assert len(get_series_lines(cb.plot.vintage_curves(result, Figure().subplots()))) == 30


def test_vintage_curves_require_event_times():
    with pytest.raises(InvalidParameterError, match="TimeToEvent"):
        cb.plot.vintage_curves(cb.monitor([0, 1], [0.5, 0.5], [1, 2]), Figure().subplots())


def test_report_has_vintage_curves_and_cohorts(drifted_result, tmp_path):
    drifted_result.to_html(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert all(text in page for text in ("Vintage curves", "At risk", "earlier events rather"))


def test_cohort_with_almost_no_exposure_has_no_ratio():
    duration, event = [1, *[5] * 200, *[12] * 799, *[1] * 1000], np.zeros(2000)
    event[[*range(201), 1000]] = 1
    result = cb.monitor(cb.TimeToEvent(duration, event, 12), [0.2] * 2000, np.arange(2000) // 1000)
    mature, young = result.periods
    assert mature.observed_expected.value == pytest.approx(1.005)
    assert (young.events, young.observed_expected) == (1, None)
    assert young.cohort.expected == pytest.approx(200 / 201)


@pytest.mark.parametrize("is_datetime", [False, True])
def test_continuous_start_times_form_daily_cohorts(is_datetime):
    rng = np.random.default_rng(0)
    start, risk = rng.uniform(0, 40, 4000), rng.uniform(0.1, 0.3, 4000)
    delay = np.where(rng.random(4000) < risk, rng.uniform(0, 10, 4000), np.inf)
    outcome = cb.TimeToEvent(np.minimum(delay, 40 - start), delay <= 40 - start, 10)
    days = start.astype(int)
    if is_datetime:
        start, days = (start * 86_400).astype("datetime64[s]"), days.astype("datetime64[D]")
    actual, expected = (cb.monitor(outcome, risk, time) for time in (start, days))
    assert len(actual.periods) == 40 and get_evidence(actual) == get_evidence(expected)
    actual, expected = (cb.OnlineCalibration().fit(risk, outcome, time=x) for x in (start, days))
    assert actual.transform(risk) == pytest.approx(expected.transform(risk))
