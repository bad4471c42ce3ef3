"""Tests of the multiple testing correction, small-sample correction and default tolerance."""

import numpy as np
import pytest
from scipy.special import expit
from statsmodels.stats.multitest import multipletests

import calibrant as cb


def test_segment_p_values_use_holm_and_not_bonferroni():
    rng = np.random.default_rng(0)
    z, segment_ids = rng.normal(size=4000), np.arange(4000) % 8
    diagnosis = cb.diagnose(
        rng.random(4000) < expit(z + 0.06 * segment_ids), expit(z), by=segment_ids
    )
    p_values = [segment.p_value for segment in diagnosis.segments]
    adjusted_p_values = [segment.adjusted_p_value for segment in diagnosis.segments]
    np.testing.assert_allclose(adjusted_p_values, multipletests(p_values, method="holm")[1])
    assert not np.allclose(adjusted_p_values, multipletests(p_values, method="bonferroni")[1])


@pytest.mark.slow
def test_type_i_error_is_below_significance_level_with_eight_rows():
    """Without Williams' correction, the likelihood ratio test has a type I error rate of 6.6%."""
    rng, p = np.random.default_rng(0), np.linspace(0.2, 0.8, 8)
    assert np.mean([cb.diagnose(rng.random(8) < p, p).p_value < 0.05 for _ in range(1000)]) < 0.05


@pytest.mark.parametrize(("logit_error", "status"), [(0.09, "fine"), (0.11, "off"), (-0.11, "off")])
def test_default_tolerance_is_ten_percent_of_odds(logit_error, status):
    z = np.linspace(-2, 2, 21)
    assert cb.diagnose(expit(z + logit_error), expit(z), counts=[10**6] * 21).status == status
