"""Tests of cluster-robust inference in `diagnose`. test_error_rates.py tests size and coverage."""

import json

import numpy as np
import pytest
import statsmodels.api as sm
from diagnosis_size import CENTRE_SIZES, make_grouped_design
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.special import expit, logit
from support import make_multiclass_data

import calibrant as cb
from calibrant.exceptions import InvalidInputError
from calibrant.stats.means import estimate_mean
from calibrant.stats.strata import StratifiedSample
from calibrant.validation.validators import validate_evaluation_input


def compute_interval_widths(diagnosis):
    estimates = diagnosis.slope, diagnosis.intercept, diagnosis.observed_expected, diagnosis.auc
    return np.array([estimate.high - estimate.low for estimate in estimates])


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.filterwarnings("ignore:cov_type not fully supported")
def test_cluster_robust_intervals_match_statsmodels(weighted):
    rng = np.random.default_rng(0)
    data = make_grouped_design(rng.integers(1, 8, 3000), 0.6, 0.6)(rng)
    y, z = data["y"].astype(float), logit(data["p"])
    weight = rng.uniform(1, 3, len(y)) if weighted else None
    diagnosis = cb.diagnose(**data, sample_weight=weight)

    def fit_glm(features, **options):
        model = sm.GLM(y, features, sm.families.Binomial(), var_weights=weight, **options)
        result = model.fit(cov_type="cluster", cov_kwds={"groups": data["groups"]}, tol=1e-12)
        return np.column_stack([result.params, result.conf_int()])

    actual = np.array([diagnosis.joint_intercept, diagnosis.slope, diagnosis.intercept])
    expected = np.vstack([fit_glm(sm.add_constant(z)), fit_glm(np.ones(len(y)), offset=z)])
    np.testing.assert_allclose(actual[:, 0], expected[:, 0], atol=1e-6)
    np.testing.assert_allclose(np.diff(actual[:, 1:]), np.diff(expected[:, 1:]), rtol=0.005)


def test_intercept_interval_for_equal_size_groups_matches_t_interval():
    rates = np.random.default_rng(0).uniform(0.3, 0.5, 10)
    diagnosis = cb.diagnose(rates, [0.4] * 10, counts=[500] * 10, groups=range(10))
    low, high = stats.ttest_1samp(rates, 0).confidence_interval()
    sigmoid_derivative = rates.mean() * (1 - rates.mean())
    assert diagnosis.intercept.high - diagnosis.intercept.low == pytest.approx(
        (high - low) / sigmoid_derivative
    )


def test_duplicating_rows_within_groups_preserves_interval_widths():
    rng = np.random.default_rng(0)
    p = expit(rng.normal(-1, 1, 3000))
    y, case_ids = rng.random(3000) < p, np.arange(3000).repeat(5)
    original_result, duplicated_result = (
        cb.diagnose(y, p),
        cb.diagnose(y[case_ids], p[case_ids], groups=case_ids),
    )
    np.testing.assert_allclose(
        compute_interval_widths(duplicated_result),
        compute_interval_widths(original_result),
        rtol=0.04,
    )
    assert duplicated_result.n_groups == 3000
    band_widths = [
        np.ptp(diagnosis.curve.band, axis=0) @ diagnosis.curve.bins.proportion
        for diagnosis in (original_result, duplicated_result)
    ]
    assert band_widths[1] == pytest.approx(band_widths[0], rel=0.2)
    bin_interval_widths = [
        np.ptp(diagnosis.curve.build_display_bins().compute_rate_interval(), axis=0).mean()
        for diagnosis in (original_result, duplicated_result)
    ]
    assert bin_interval_widths[1] == pytest.approx(bin_interval_widths[0], rel=0.1)


def test_type_i_error_is_controlled_when_few_groups_have_events():
    generate_data, rng = make_grouped_design([20] * 100, 1, 1, mean=-4), np.random.default_rng(0)
    assert sum(cb.diagnose(**generate_data(rng)).detected for _ in range(60)) <= 4


def test_single_miscalibrated_group_in_tail_has_status_fine():
    rng = np.random.default_rng(0)
    p = np.append(expit(rng.normal(-3, 1, 100_000)), [0.9] * 40)
    y, groups = (rng.random(len(p)) < p) & (p < 0.9), np.arange(len(p)).clip(max=100_000)
    assert cb.diagnose(y, p).stretch is not None
    assert cb.diagnose(y, p, groups=groups).status == "fine"


def test_diagnosis_is_invariant_to_row_order_and_group_labels():
    rng = np.random.default_rng(0)
    data = make_grouped_design([30] * 40, 0.3, 0.3)(rng)
    permutation = rng.permutation(1200)
    group_labels = [f"c{group}" for group in data["groups"][permutation]]
    diagnosis, expected = (
        cb.diagnose(data["y"][permutation], data["p"][permutation], groups=group_labels),
        cb.diagnose(**data),
    )
    assert [diagnosis.p_value, *compute_interval_widths(diagnosis)] == pytest.approx(
        [expected.p_value, *compute_interval_widths(expected)]
    )


def test_single_group_segment_treats_rows_as_independent():
    data = make_grouped_design([300] * 12, 0.05, 0.1)(np.random.default_rng(0))
    diagnosis = cb.diagnose(**data, by=data["groups"])
    ungrouped_result = cb.diagnose(data["y"][:300], data["p"][:300])
    assert diagnosis.segments[0].slope == pytest.approx(ungrouped_result.slope)
    assert "rows are taken to be independent" in " ".join(str(diagnosis).split())


def test_groups_propagate_to_class_diagnoses():
    p, y = make_multiclass_data()
    diagnosis = cb.diagnose(y, p, groups=np.arange(len(y)) // 4)
    assert {class_result.n_groups for class_result in diagnosis.classes} == {len(y) // 4}


def test_diagnose_rejects_single_group():
    with pytest.raises(InvalidInputError, match="every row to one group"):
        cb.diagnose([0, 1], [0.2, 0.8], groups=["a", "a"])


BOUNDARY_PROBABILITIES = st.sampled_from([0.0, 5e-324, 1e-300, 1e-17, 0.5, 1 - 2**-53, 1.0])
ROW_STRATEGY = st.tuples(
    st.sampled_from([0, 1, 0.5]),
    BOUNDARY_PROBABILITIES | st.floats(0, 1),
    st.floats(1e-6, 1e6),
    st.integers(0, 12),
)


@given(
    st.lists(ROW_STRATEGY, min_size=2, max_size=30),
    st.booleans(),
    st.sampled_from([1, 1000, 10**12]),
)
def test_statistics_are_finite_and_bounded_for_arbitrary_grouped_input(rows, weighted, count):
    y, p, weight, groups = zip(*rows, strict=True)
    options = {"counts": [count] * len(y), "groups": [-1, *groups[1:]], "by": np.arange(len(y)) % 3}
    diagnosis = cb.diagnose(y, p, weight if weighted else None, **options)
    json.dumps(diagnosis.to_dict(), allow_nan=False)
    assert "nan" not in str(diagnosis).replace("discriminan", "")
    assert 0 <= diagnosis.p_value <= 1
    assert 0 <= diagnosis.ici.low <= diagnosis.ici.value <= diagnosis.ici.high <= 1 + 1e-12


def test_paired_difference_interval_has_nominal_coverage_with_unequal_groups():
    """Two models with equal and opposite bias have the same expected Brier score."""
    rng, centre_ids, covered_count = np.random.default_rng(0), np.arange(16).repeat(CENTRE_SIZES), 0
    for _ in range(300):
        y = rng.random(len(centre_ids)) < rng.normal(0.5, 0.1, 16)[centre_ids]
        sample = validate_evaluation_input(y, np.full(len(y), 0.5), None, None, None, None)
        covered_count += not estimate_mean(
            (0.4 - y) ** 2 - (0.6 - y) ** 2, StratifiedSample(sample.with_groups(centre_ids))
        ).excludes(0)
    assert covered_count >= 0.93 * 300


@pytest.mark.parametrize("missing_value", [None, np.nan, ""])
def test_missing_group_ids_become_singletons_or_raise_if_frequent(missing_value):
    y, p, groups = [0, 1] * 100, [0.5] * 200, [row // 2 for row in range(200)]
    assert (
        cb.diagnose(y, p, groups=np.array([missing_value] * 4 + groups[4:], object)).n_groups == 102
    )
    with pytest.raises(InvalidInputError, match="missing in 80 of 200 rows"):
        cb.diagnose(y, p, groups=np.array([missing_value] * 80 + groups[80:], object))
