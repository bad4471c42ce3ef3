"""Tests of the statistics, status and serialization of the result of `diagnose`."""

import json
import pickle

import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, logit, softmax
from sklearn.metrics import roc_auc_score
from statsmodels.stats.multitest import multipletests
from statsmodels.stats.proportion import proportion_confint
from support import make_binary_data, make_multiclass_data, parametrize_tasks

import calibrant as cb
from calibrant.exceptions import InvalidInputError
from calibrant.validation.constants import MAX_SEGMENTS


def simulate_data(n, true_logit=lambda z: z, mean=-1.0, seed=0):
    """Return (y, p) for `n` rows, where the true log odds are `true_logit(logit(p))`."""
    rng = np.random.default_rng(seed)
    z = rng.normal(mean, 1.5, n)
    return rng.random(n) < expit(true_logit(z)), expit(z)


def get_statistics(diagnosis):
    scalars = [
        diagnosis.rows,
        diagnosis.events,
        diagnosis.p_value,
        diagnosis.ece,
        diagnosis.ece_by_chance,
        diagnosis.e90,
    ]
    estimates = (
        diagnosis.slope,
        diagnosis.intercept,
        diagnosis.observed_expected,
        diagnosis.auc,
        diagnosis.ici,
    )
    return [*scalars, diagnosis.log_loss.miscalibration, *np.ravel(estimates)]


@pytest.mark.parametrize("n", [300, 80_000])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.filterwarnings("ignore:cov_type not fully supported")
def test_slope_and_intercept_match_statsmodels(n, weighted):
    p, y = make_binary_data(n)
    weight = np.where(y, 1, 30) * np.random.default_rng(1).uniform(1, 2, n) if weighted else None
    diagnosis = cb.diagnose(y, p, weight)

    def fit_glm(features, **options):
        model = sm.GLM(y, features, sm.families.Binomial(), var_weights=weight, **options)
        result = model.fit(cov_type="HC0" if weighted else "nonrobust", tol=1e-12)
        return np.column_stack([result.params, result.conf_int()])

    expected_coefficients = fit_glm(sm.add_constant(logit(p)))
    np.testing.assert_allclose(
        [diagnosis.joint_intercept, diagnosis.slope], expected_coefficients, atol=1e-6
    )
    np.testing.assert_allclose(
        [diagnosis.intercept], fit_glm(np.ones(n), offset=logit(p)), atol=1e-6
    )


def test_auc_matches_sklearn_and_interval_matches_delong():
    p, y = make_binary_data(200)
    p, weight = p.round(2), np.random.default_rng(1).random(200)
    assert cb.diagnose(y, p, weight).auc.value == pytest.approx(
        roc_auc_score(y, p, sample_weight=weight)
    )
    concordance = (1 + np.sign(p[y == 1, None] - p[y == 0])) / 2
    auc = concordance.mean()
    standard_error = np.sqrt(
        sum(concordance.mean(axis).var() / concordance.shape[1 - axis] for axis in (0, 1))
    )
    expected = expit(
        logit(auc) + np.array([0, -1.959964, 1.959964]) * standard_error / (auc * (1 - auc))
    )
    np.testing.assert_allclose(cb.diagnose(y, p).auc, expected, rtol=1e-6)


@pytest.mark.parametrize("events", [0, 7, 50])
def test_constant_score_gives_wilson_interval_and_no_slope(events):
    diagnosis = cb.diagnose(np.arange(50) < events, np.full(50, 0.2))
    expected = [events / 50, *proportion_confint(events, 50, method="wilson")]
    np.testing.assert_allclose(diagnosis.observed_expected, np.divide(expected, 0.2), atol=1e-12)
    assert diagnosis.slope is None
    assert diagnosis.ici.value == pytest.approx(abs(events / 50 - 0.2), rel=0.01)


def test_ici_and_error_quantiles_converge_to_true_values():
    def compute_true_logit(z):
        return 0.7 * z + 0.4 * np.tanh(z) ** 2

    y, p = simulate_data(400_000, compute_true_logit)
    true_errors, diagnosis = np.abs(expit(compute_true_logit(logit(p))) - p), cb.diagnose(y, p)
    expected = true_errors.mean(), *np.quantile(true_errors, [0.5, 0.9])
    assert (diagnosis.ici.value, diagnosis.e50, diagnosis.e90) == pytest.approx(expected, abs=0.003)
    assert not diagnosis.ici.excludes(true_errors.mean())


@pytest.mark.parametrize("mean", [0, -6])
def test_null_ece_matches_simulated_mean(mean):
    rng, p = np.random.default_rng(1), simulate_data(1000, mean=mean)[1]
    ece_values = [
        cb.metrics.expected_calibration_error(rng.random(1000) < p, p) for _ in range(500)
    ]
    assert cb.diagnose(p > 0.1, p).ece_by_chance == pytest.approx(np.mean(ece_values), rel=0.06)


@parametrize_tasks
def test_counts_match_repeated_rows_and_weights_are_scale_invariant(make_data):
    p, y = make_data()
    counts, weight = np.arange(len(y)) % 4, np.random.default_rng(1).uniform(1, 3, len(y))
    repeated_rows = y.repeat(counts), p.repeat(counts, axis=0)
    assert get_statistics(cb.diagnose(y, p, counts=counts)) == pytest.approx(
        get_statistics(cb.diagnose(*repeated_rows))
    )
    weighted_statistics = get_statistics(cb.diagnose(y, p, weight * 1e6, counts=counts))
    assert weighted_statistics == pytest.approx(
        get_statistics(cb.diagnose(*repeated_rows, weight.repeat(counts)))
    )


@pytest.mark.parametrize(
    ("n", "true_logit", "status", "verdict_fragment"),
    [
        (5000, lambda z: z, "fine", "within chance"),
        (40, lambda z: z, "too little data", "rows to tell"),
        (5000, lambda z: z + 0.5, "off", "too low"),
        (5000, lambda z: z - 0.5, "off", "too high"),
        (5000, lambda z: 0.6 * z, "off", "too extreme"),
        (5000, lambda z: 1.5 * z, "off", "vary too little"),
        (5000, lambda z: -z, "off", "wrong way"),
        (200_000, lambda z: z + 1.5 * (abs(z) < 0.06), "off", "Off in places"),
    ],
)
def test_status_and_verdict_identify_miscalibration_type(n, true_logit, status, verdict_fragment):
    diagnosis = cb.diagnose(*simulate_data(n, true_logit))
    assert diagnosis.status == status
    assert verdict_fragment in diagnosis.verdict


def test_significant_error_below_tolerance_has_status_fine():
    p = np.linspace(0.05, 0.95, 1000)
    events = np.random.default_rng(0).binomial(10_000, p + 0.002)
    diagnosis = cb.diagnose([1] * 1000 + [0] * 1000, [*p, *p], counts=[*events, *(10_000 - events)])
    assert (diagnosis.rows, diagnosis.status) == (10**7, "fine")
    assert diagnosis.p_value < 1e-10
    assert "detectable" in diagnosis.verdict


def test_event_rates_with_counts_match_binary_labels():
    p, events = [0.01, 0.05, 0.2], np.array([14, 40, 260])
    rate_diagnosis = cb.diagnose(events / 1000, p, counts=[1000] * 3)
    binary_diagnosis = cb.diagnose([1, 1, 1, 0, 0, 0], p * 2, counts=[*events, *(1000 - events)])
    assert get_statistics(rate_diagnosis) == pytest.approx(get_statistics(binary_diagnosis))


def test_small_absolute_error_with_rare_events_has_status_off():
    diagnosis = cb.diagnose(*simulate_data(200_000, lambda z: z + 0.7, mean=-8))
    assert diagnosis.ici.value < 0.002
    assert diagnosis.status == "off"


def test_event_at_probability_zero_gives_zero_p_value():
    y, p = simulate_data(1000)
    diagnosis = cb.diagnose([*y, True], [*p, 0.0])
    assert (diagnosis.p_value, diagnosis.status) == (0, "off")
    assert diagnosis.slope == pytest.approx(cb.diagnose(y, p).slope)
    assert cb.diagnose(y, y * 1.0).status == "too little data"
    assert cb.diagnose(y, y * 1.0, counts=[10] * 1000).status == "fine"


def test_segments_are_sorted_by_severity_with_holm_adjusted_p_values():
    by = np.array(["fine", "low", "high", None] * 3000, dtype=object)
    y, p = simulate_data(12_000, lambda z: z + 0.4 * (by == "low") - 0.6 * (by == "high"))
    weight = np.arange(12_000) % 7 > 0
    diagnosis = cb.diagnose(y, p, weight, by)
    assert diagnosis.status == "partly off"
    assert [segment.name for segment in diagnosis.segments[:2]] == ["high", "low"]
    assert [segment.status for segment in diagnosis.segments] == ["off", "off", "fine", "fine"]
    for segment in diagnosis.segments:
        mask = weight & (by == segment.name)
        assert get_statistics(segment) == pytest.approx(
            get_statistics(cb.diagnose(y[mask], p[mask]))
        )
    expected = multipletests([segment.p_value for segment in diagnosis.segments], method="holm")[1]
    assert [segment.adjusted_p_value for segment in diagnosis.segments] == pytest.approx(expected)


def test_diagnose_rejects_by_with_wrong_length_or_too_many_values():
    with pytest.raises(InvalidInputError, match="by has shape"):
        cb.diagnose([0, 1], [0.2, 0.8], by=["a"])
    row_indices = np.arange(MAX_SEGMENTS + 1)
    with pytest.raises(InvalidInputError, match="by has 100,001 distinct values"):
        cb.diagnose(row_indices % 2, row_indices / len(row_indices), by=row_indices)


def test_multiclass_diagnosis_uses_top_label_and_sorts_classes_by_severity():
    rng = np.random.default_rng(0)
    z = rng.normal(0, 2, (20_000, 5))
    y = (z + 0.5 * (np.arange(5) == 3) + rng.gumbel(size=z.shape)).argmax(axis=1)
    p = softmax(z, axis=1)
    diagnosis = cb.diagnose(np.array(list("abcde"))[y], p)
    assert diagnosis.slope == cb.diagnose(p.argmax(axis=1) == y, p.max(axis=1)).slope
    assert diagnosis.log_loss.score == cb.metrics.log_loss(y, p)
    assert (diagnosis.classes[0].name, diagnosis.classes[0].status) == ("d", "off")
    assert diagnosis.status == "partly off"


def test_diagnosis_of_summary_matches_diagnosis_of_rows():
    y, p = simulate_data(50_000, lambda z: 0.9 * z)
    by, weight = np.arange(50_000) % 2, np.where(y, 1.0, 3.0)
    frame = pl.DataFrame({"p": p, "y": y, "w": weight, "g": by})
    diagnosis = cb.diagnose(cb.summarize(frame, score="p", label="y", weight="w", by="g"))
    expected = cb.diagnose(y, p, weight, by)
    for summary_result, row_result in zip(
        (diagnosis, *diagnosis.segments), (expected, *expected.segments), strict=True
    ):
        assert (summary_result.name, summary_result.rows, summary_result.events) == (
            row_result.name,
            row_result.rows,
            row_result.events,
        )
        assert [*summary_result.slope, *summary_result.ici] == pytest.approx(
            [*row_result.slope, *row_result.ici], abs=1e-3
        )


def test_diagnosis_supports_str_pickle_and_json():
    p, y = make_multiclass_data()
    diagnosis = cb.diagnose(y, p, by=["a\x1b[31m", "b"] * 200)
    assert "\x1b" not in str(diagnosis)
    assert "Calibration slope" in repr(diagnosis)
    assert str(pickle.loads(pickle.dumps(diagnosis))) == str(diagnosis)
    assert json.loads(json.dumps(diagnosis.to_dict()))["slope"]["low"] == diagnosis.slope.low


BOUNDARY_PROBABILITIES = st.sampled_from([0.0, -0.0, 5e-324, 1e-300, 1e-17, 0.5, 1 - 2**-53, 1.0])
ROW_STRATEGY = st.tuples(
    st.sampled_from([0, 1, 0.5]), BOUNDARY_PROBABILITIES | st.floats(0, 1), st.floats(1e-6, 1e6)
)


@given(
    st.lists(ROW_STRATEGY, min_size=1, max_size=30),
    st.booleans(),
    st.sampled_from([1, 1000, 10**12]),
)
def test_statistics_are_finite_and_bounded_for_arbitrary_input(rows, weighted, count):
    y, p, weight = zip(*rows, strict=True)
    diagnosis = cb.diagnose(y, p, weight if weighted else None, counts=[count] * len(y))
    json.dumps(diagnosis.to_dict(), allow_nan=False)
    assert "nan" not in str(diagnosis).replace("discriminan", "")
    assert 0 <= diagnosis.p_value <= 1
    assert 0 <= diagnosis.ici.low <= diagnosis.ici.value <= diagnosis.ici.high <= 1 + 1e-12
    low, high = diagnosis.curve.band
    assert (
        (low >= 0) & (low <= diagnosis.curve.rate) & (diagnosis.curve.rate <= high) & (high <= 1)
    ).all()


def test_display_bins_keep_the_tails_of_a_separable_sample_apart():
    y = np.arange(2000) % 2
    p = expit(np.random.default_rng(0).normal(16 * y - 8, 1))
    bins = cb.diagnose(y, p).curve.build_display_bins()
    assert set(bins.rate) == {0, 1}
