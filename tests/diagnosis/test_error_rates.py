"""Tests of the size, coverage and power of `diagnose`, on benchmarks/diagnosis_size.py designs."""

import numpy as np
import pytest
from diagnosis_size import (
    CALIBRATED_DESIGNS,
    GROUPED_DESIGNS,
    MISCALIBRATED_DESIGNS,
    simulate_rates,
)
from scipy.special import expit, softmax
from scipy.stats import binom

import calibrant as cb

pytestmark = pytest.mark.slow

RUN_COUNT = 400


@pytest.mark.parametrize("design", CALIBRATED_DESIGNS)
def test_type_i_error_rate_and_coverage_are_nominal(design):
    rates = simulate_rates(CALIBRATED_DESIGNS[design], RUN_COUNT)
    min_rate, max_rate = np.array(binom.interval(0.999, RUN_COUNT, 0.05)) / RUN_COUNT
    # With few groups, the test and the intervals are conservative.
    min_rate = 0 if design in GROUPED_DESIGNS else min_rate
    assert min_rate <= rates["p < 0.05"] <= max_rate
    for statistic in ("slope", "intercept", "O/E", "band"):
        assert min_rate <= 1 - rates[statistic] <= max_rate, statistic
    assert 1 - rates["ICI"] <= max_rate


@pytest.mark.parametrize("design", MISCALIBRATED_DESIGNS)
def test_power_reaches_80_percent(design):
    assert simulate_rates(MISCALIBRATED_DESIGNS[design], 100)["p < 0.05"] >= 0.8


def test_small_segments_with_rare_events_are_not_significant():
    """One event at an expected count of 0.05 has a z-score of 4, but occurs in 5% of segments."""
    rng = np.random.default_rng(0)
    p = expit(rng.normal(-5.5, 1, 4000))
    diagnosis = cb.diagnose(rng.random(4000) < p, p, by=np.arange(4000) // 10)
    assert min(segment.adjusted_p_value for segment in diagnosis.segments) > 0.05
    assert {segment.status for segment in diagnosis.segments} == {"too little data"}


def test_calibrated_multiclass_scores_do_not_have_status_off():
    rng = np.random.default_rng(0)
    z = rng.normal(0, 4, (2000, 60))
    y = (z + rng.gumbel(size=z.shape)).argmax(axis=1)
    assert "off" not in cb.diagnose(y, softmax(z, axis=1)).status
