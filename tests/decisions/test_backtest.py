"""Tests of `backtest` against SciPy and probcal, and by simulation."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import expit
from support import make_binary_data, make_multiclass_data

import calibrant as cb
from calibrant.exceptions import AmbiguousInputError, InvalidInputError, InvalidParameterError


def get_grade_attributes(result, *names):
    return np.array([[getattr(grade, name) for name in names] for grade in result.grades])


GRADE_STATISTICS = "rows", "events", "predicted", "jeffreys", "binomial"


def test_p_values_match_beta_and_binomial_tail_probabilities():
    p, y = make_binary_data(3000)
    grade_codes = np.digitize(p, [0.05, 0.2, 0.6])
    for index, grade in enumerate(cb.backtest(y, p, [0.05, 0.2, 0.6]).grades):
        grade_probabilities = p[grade_codes == index]
        n, k = len(grade_probabilities), y[grade_codes == index].sum()
        assert (grade.rows, grade.events, grade.probability_range) == (
            n,
            k,
            (grade_probabilities.min(), grade_probabilities.max()),
        )
        assert grade.jeffreys == pytest.approx(
            stats.beta.cdf(grade_probabilities.mean(), k + 0.5, n - k + 0.5)
        )
        assert grade.binomial == pytest.approx(stats.binom.sf(k - 1, n, grade_probabilities.mean()))


@pytest.mark.slow
def test_backtest_matches_probcal():
    from probcal.metrics import grade as probcal_grade

    rng = np.random.default_rng(0)
    p = expit(rng.normal(-3, 1.2, 5000))
    y, grade_names = (
        rng.random(5000) < 1.15 * p,
        np.array([*"ABCDE"])[np.digitize(p, [0.01, 0.03, 0.1, 0.3])],
    )
    result, jeffreys = (
        cb.backtest(y, p, grade_names),
        probcal_grade.jeffreys_grade_test(y, p, grade_names),
    )
    binomial = probcal_grade.binomial_grade_test(y, p, grade_names)
    expected = np.array([jeffreys.n, jeffreys.k, jeffreys.pd, jeffreys.p_value, binomial.p_exact])
    np.testing.assert_allclose(
        get_grade_attributes(result, *GRADE_STATISTICS), expected.T, rtol=1e-9
    )
    assert tuple(grade.light for grade in result.grades) == jeffreys.light


def test_quantile_grades_do_not_split_ties():
    p = np.repeat([0.01, 0.02, 0.3], [70, 20, 10])
    result = cb.backtest(np.arange(100) > 95, p, 10)
    assert [(grade.name, grade.rows) for grade in result.grades] == [(1, 70), (2, 20), (3, 10)]


@pytest.mark.parametrize("edges", [[0.1, 0.5], [0, 0.1, 0.5, 1], [1, 0.5, 0.1], (0, 0.1, 0.5)])
@pytest.mark.parametrize("dtype", [np.float32, float])
def test_edges_are_inclusive_lower_bounds_and_cover_all_rows(edges, dtype):
    result = cb.backtest([0, 0, 1, 0, 1], np.array([0, 0.1, 0.3, 0.5, 1], dtype), edges)
    grade_sizes = [(grade.name, grade.rows) for grade in result.grades]
    assert grade_sizes == [("under 10%", 1), ("10% to under 50%", 2), ("50% or more", 2)]


def test_edges_are_exact_for_percentages_and_low_precision():
    y, edges = np.arange(1000) % 2, np.arange(1, 1000) / 1000
    assert len(cb.backtest(y, np.arange(1000) / 10, edges, scale="percent").grades) == 1000
    assert len(cb.backtest([0, 1], np.float16([0, 0.5]), [1e-9]).grades) == 2


def test_grade_column_is_sorted_by_risk_and_retains_missing_grades():
    grades = pd.Series(["B", "AAA", None, "AA", "B", "AAA "])
    result = cb.backtest([1, 0, 0, 0, 0, 0], [0.3, 0.01, 0.001, 0.05, 0.2, 0.02], grades)
    assert get_grade_attributes(result, "name", "rows").tolist() == [
        ["AAA", 2],
        ["AA", 1],
        ["B", 2],
        [None, 1],
    ]
    assert result.total.rows == 6 and "(missing)" in str(result)


def test_edges_and_ranges_use_original_scores():
    credit_scores = np.array([700, 650, 640, 600, 590, 0])
    p, y = expit((550 - credit_scores) / 35), [0, 0, 1, 0, 1, 1]
    result = cb.backtest(y, p, [600, 650], scores=credit_scores, counts=[1, 1, 1, 1, 1, 0])
    assert [(grade.name, grade.score_range) for grade in result.grades] == [
        ("650 or more", (650, 700)),
        ("600 to under 650", (600, 640)),
        ("under 600", (590, 590)),
    ]


def test_grades_list_is_rejected_only_if_interpretations_differ():
    y, p, counts = [0.01, 0.02, 0.1], [0.01, 0.03, 0.08], [100, 100, 100]
    for column in (p, [1, 2, 3]):
        assert [grade.name for grade in cb.backtest(y, p, column, counts=counts).grades] == column
    with pytest.raises(AmbiguousInputError, match="edges or one grade per row"):
        cb.backtest(y, p, [0.05, 0.1, 0.2], counts=counts)
    assert len(cb.backtest(y, p, [0, 0.05, 0.1, 0.2], counts=counts).grades) == 2


@pytest.mark.parametrize(
    ("grades", "error_class"),
    [
        (0, InvalidParameterError),
        (2.5, InvalidParameterError),
        (True, InvalidParameterError),
        ("grade", InvalidParameterError),
        ([], InvalidParameterError),
        ([1, 5, 10], InvalidParameterError),
        ([0, 1, 1, 0], InvalidParameterError),
        (["A"], InvalidParameterError),
        (None, InvalidParameterError),
    ],
)
def test_backtest_rejects_invalid_grades(grades, error_class):
    p, y = make_binary_data()
    with pytest.raises(error_class, match=r"^grades"):
        cb.backtest(y, p, grades)


def test_backtest_rejects_multiclass_scores():
    p, y = make_multiclass_data()
    with pytest.raises(InvalidInputError, match="needs a binary"):
        cb.backtest(y, p)


def test_backtest_rejects_single_group():
    with pytest.raises(InvalidInputError, match="groups has 1 distinct value"):
        cb.backtest([0, 1], [0.2, 0.4], groups=["bank", "bank"])


def test_grade_without_events_is_green():
    (grade,) = cb.backtest([0] * 10, [0.0001] * 10, 1).grades
    assert grade.jeffreys < 0.05 and (grade.binomial, grade.light) == (1, "green")


def test_counts_and_summary_match_expanded_rows():
    p, y = make_binary_data()
    counts = np.random.default_rng(0).integers(0, 4, 400)
    repeated_rows = y.repeat(counts), p.repeat(counts)
    np.testing.assert_allclose(
        get_grade_attributes(cb.backtest(y, p, 5, counts=counts), *GRADE_STATISTICS),
        get_grade_attributes(cb.backtest(*repeated_rows, 5), *GRADE_STATISTICS),
    )
    summary = cb.summarize(pd.DataFrame({"p": p, "y": y}), "p", "y")
    np.testing.assert_allclose(
        get_grade_attributes(cb.backtest(summary, grades=[0.1, 0.5]), *GRADE_STATISTICS),
        get_grade_attributes(cb.backtest(y, p, [0.1, 0.5]), *GRADE_STATISTICS),
    )


def test_duplicating_rows_within_groups_preserves_p_values():
    p, y = make_binary_data()
    expected = get_grade_attributes(cb.backtest(y, p, 4), "jeffreys", "binomial")
    for repeat_count in (1, 3):
        result = cb.backtest(
            y.repeat(repeat_count),
            p.repeat(repeat_count),
            4,
            groups=np.arange(400).repeat(repeat_count),
        )
        np.testing.assert_allclose(get_grade_attributes(result, "jeffreys", "binomial"), expected)


@pytest.mark.slow
@pytest.mark.parametrize("design", ["customers", "centres", "downsampled"])
def test_type_i_error_is_controlled_with_groups_or_weights(design):
    rng, rejections = np.random.default_rng(0), []
    for _ in range(400):
        if design == "downsampled":
            p = expit(rng.normal(-3, 1, 10_000))
            y = rng.random(10_000) < p
            is_sampled = y | (rng.random(10_000) < 0.1)
            result = cb.backtest(
                y[is_sampled], p[is_sampled], 5, sample_weight=np.where(y, 1, 10)[is_sampled]
            )
        else:
            group_sizes = (
                [3] * 1000 if design == "customers" else np.geomspace(30, 600, 16).astype(int)
            )
            groups = np.arange(len(group_sizes)).repeat(group_sizes)
            correlation = 0.8 if design == "customers" else 0.05
            p = expit(rng.normal(-2.5, 1, len(groups)))
            p = p[groups] if design == "customers" else p
            latent = correlation**0.5 * rng.normal(size=len(group_sizes))[groups]
            latent += (1 - correlation) ** 0.5 * rng.normal(size=len(groups))
            result = cb.backtest(latent < stats.norm.ppf(p), p, 5, groups=groups)
        rejections += [grade.light != "green" for grade in result.grades]
    assert 0.01 < np.mean(rejections) <= 0.06


@pytest.mark.parametrize("alternative", ["greater", "less", "two-sided"])
@pytest.mark.parametrize("k", [0, 3, 14, 50])
def test_alternative_selects_tail_probabilities(alternative, k):
    (grade,) = cb.backtest(
        [0, 1], [0.1, 0.1], 1, counts=[50 - k, k], alternative=alternative
    ).grades
    posterior, binomial = stats.beta(k + 0.5, 50.5 - k), stats.binom(50, 0.1)
    greater = np.array([posterior.cdf(0.1), binomial.sf(k - 1)])
    less = np.array([posterior.sf(0.1), binomial.cdf(k)])
    expected = {"greater": greater, "less": less, "two-sided": 2 * np.minimum(greater, less)}
    np.testing.assert_allclose([grade.jeffreys, grade.binomial], expected[alternative])


@pytest.mark.parametrize("alternative", ["less", "two-sided"])
@pytest.mark.parametrize("label", [0, 1])
def test_small_grade_with_one_expected_outcome_is_green(alternative, label):
    p = [abs(label - 1e-5)] * 10
    assert cb.backtest([label] * 10, p, 1, alternative=alternative).total.light == "green"


def run_portfolio_backtest(default_ratio, *, is_p_good, **options):
    pd_values = np.array([0.01, 0.05, 0.2])
    defaults = np.round(1000 * pd_values * default_ratio)
    y, p = np.repeat([1, 0], 3), np.tile(pd_values, 2)
    y, p = (1 - y, 1 - p) if is_p_good else (y, p)
    return cb.backtest(y, p, [*"ABCABC"], counts=[*defaults, *(1000 - defaults)], **options)


@pytest.mark.parametrize(
    ("default_ratio", "is_p_good", "alternative", "light", "phrase"),
    [
        (2.5, False, "auto", "red", "tested for too many events"),
        (0.2, False, "auto", "green", "tested for too many events"),
        (0.2, False, "two-sided", "red", "A: too few"),
        (2.5, True, "auto", "red", "A: too few"),
        (0.2, True, "auto", "red", "A: too many"),
        (0.2, True, "less", "green", "tested for too few events"),
        (2.5, True, "greater", "green", "tested for too many events"),
    ],
)
def test_default_alternative_detects_excess_defaults_in_either_coding(
    default_ratio, is_p_good, alternative, light, phrase
):
    result = run_portfolio_backtest(default_ratio, is_p_good=is_p_good, alternative=alternative)
    assert {grade.light for grade in (*result.grades, result.total)} == {light}
    assert phrase in result.verdict


@pytest.mark.parametrize("correlation", [0, 0.03])
def test_less_on_complement_matches_greater(correlation):
    expected = run_portfolio_backtest(1.5, is_p_good=False, asset_correlation=correlation)
    actual = run_portfolio_backtest(
        1.5, is_p_good=True, alternative="less", asset_correlation=correlation
    )
    np.testing.assert_allclose(
        get_grade_attributes(actual, "jeffreys", "binomial")[::-1],
        get_grade_attributes(expected, "jeffreys", "binomial"),
    )


@pytest.mark.parametrize(
    "options",
    [{"asset_correlation": value} for value in (-0.1, 1, 3, np.nan, "0.03", None, [0.1])]
    + [{"alternative": "both"}],
)
def test_backtest_rejects_invalid_hypotheses(options):
    with pytest.raises(InvalidParameterError, match=f"^{next(iter(options))}="):
        cb.backtest([0, 1], [0.2, 0.4], **options)


def test_result_renders_escaped_html_ascii_text_and_valid_json():
    result = cb.backtest([0, 1], [0.0, 0.0], ["<b>", "x"], scores=[1, np.inf])
    assert "<b>" not in result._repr_html_() and str(result).isascii()
    assert json.loads(json.dumps(result.to_dict(), allow_nan=False))["grades"][1]["light"] == "red"
