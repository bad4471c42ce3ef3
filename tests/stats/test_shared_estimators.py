"""Tests that `diagnose`, `monitor`, `audit` and `backtest` agree on the same rows."""

import numpy as np
import pytest
from scipy.special import expit

import calibrant as cb

ROW_COUNT = 4000


def make_data(design, logit_shift=0.0):
    """Return the shared arguments of the analyses, and the half that each row is in."""
    rng = np.random.default_rng(0)
    z, half = rng.normal(-1.5, 1, ROW_COUNT), np.arange(ROW_COUNT) % 2
    y = rng.random(ROW_COUNT) < expit(z + logit_shift * half)
    data = {"y": y, "p": expit(z)}
    if "groups" in design:
        data["groups"] = rng.geometric(0.01, ROW_COUNT) * 2 + half
    if "exposures" in design:
        data["sample_weight"] = rng.lognormal(0, 1.2, ROW_COUNT)
    if "downsampling" in design:
        data["sample_weight"] = np.where(y, 1, 1.25) * data.get("sample_weight", 1)
    return data, half


DESIGNS = ["iid", "groups", "exposures", "downsampling", "groups, exposures, downsampling"]


@pytest.mark.parametrize("design", DESIGNS)
def test_observed_expected_interval_is_the_same_in_every_analysis(design):
    data, half = make_data(design, logit_shift=2.5)
    expected = cb.diagnose(**{name: x[half == 1] for name, x in data.items()}).observed_expected
    (segment,) = (x for x in cb.diagnose(**data, by=half).segments if x.name == 1)
    (grade,) = (x for x in cb.backtest(**data, grades=half.astype(str)).grades if x.name == "1")
    audit_segment = cb.audit(**data, features={"second": half == 1}).segments[0]
    assert audit_segment.rule == "second is true"
    for actual in (
        segment.observed_expected,
        cb.monitor(**data, time=half).periods[1].observed_expected,
        np.array([grade.observed, *grade.interval]) / grade.predicted,
        audit_segment.observed_expected,
    ):
        np.testing.assert_allclose(actual, expected, rtol=1e-9)


@pytest.mark.parametrize("design", DESIGNS)
def test_monitor_has_the_slope_and_intercept_of_diagnose(design):
    data, half = make_data(design, logit_shift=2.5)
    expected = cb.diagnose(**{name: x[half == 1] for name, x in data.items()})
    result = cb.monitor(**data, time=half)
    np.testing.assert_allclose(result.periods[1].slope, expected.slope, rtol=1e-5)
    np.testing.assert_allclose(result.alarm.shift, expected.intercept, rtol=1e-5)


def test_few_unequal_groups_have_one_interval():
    data, _ = make_data("iid")
    data["groups"] = np.random.default_rng(0).choice(12, ROW_COUNT, p=np.arange(1, 13) / 78)
    (period,) = cb.monitor(**data, time=np.zeros(ROW_COUNT, int)).periods
    np.testing.assert_allclose(period.observed_expected, cb.diagnose(**data).observed_expected)


def test_period_that_is_one_group_has_the_intervals_of_its_segment():
    data, half = make_data("iid")
    period = cb.monitor(**data, time=half, groups=half).periods[0]
    (segment,) = (x for x in cb.diagnose(**data, by=half, groups=half).segments if x.name == 0)
    np.testing.assert_allclose(period.observed_expected, segment.observed_expected)
    np.testing.assert_allclose(period.slope, segment.slope, rtol=1e-5)


def find_alarms(y, p, **options):
    """Return whether `diagnose`, `monitor` and `audit` each report miscalibration."""
    features = {"parity": np.arange(len(p)) % 2}
    return [
        cb.diagnose(y, p, **options).status == "off",
        cb.monitor(y, p, np.zeros(len(p), int), **options).alarm is not None,
        bool(cb.audit(y, p, features, **options).segments),
    ]


@pytest.mark.parametrize("mean_logit", [-5, 0, 3])
@pytest.mark.parametrize("tolerance", [0.1, 0.5, 1])
@pytest.mark.parametrize("sign", [1, -1])
def test_tolerance_is_one_symmetric_limit_on_the_log_odds(mean_logit, tolerance, sign):
    z = np.linspace(-1, 1, 50) + mean_logit
    for multiple, is_expected in (0.9, False), (1.15, True):
        rates = expit(z + sign * multiple * np.log1p(tolerance))
        alarms = find_alarms(rates, expit(z), counts=[10**7] * 50, tolerance=tolerance)
        assert alarms == [is_expected] * 3


@pytest.mark.parametrize(("slope", "is_expected"), [(0.91, True), (0.99, False)])
def test_slope_error_beyond_the_tolerance_in_the_tails_is_reported(slope, is_expected):
    z = np.linspace(-4, 4, 200)
    counts = (10**5 * np.exp(-(z**2) / 2)).round()
    assert find_alarms(expit(slope * z), expit(z), counts=counts) == [is_expected] * 3


def test_backtest_does_not_count_predicted_differences_between_groups_as_noise():
    rng = np.random.default_rng(0)
    groups = np.arange(ROW_COUNT) // 100
    p = rng.uniform(0.02, 0.6, 40)[groups]
    total = cb.backtest(rng.random(ROW_COUNT) < 1.2 * p, p, groups=groups).total
    assert total.interval[0] > total.predicted and total.light == "red"
