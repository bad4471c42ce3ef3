"""Tests of the power, false positive rate and input handling of `audit`."""

import json

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import statsmodels.api as sm
from feature_data import make_feature_data, make_rapid_test_data, make_special_code_table
from scipy.special import expit, logit, ndtr
from support import make_multiclass_data

import calibrant as cb
from calibrant.auditing.search import FeatureConditions, RepeatedValues, RuleSpace, ValueRule
from calibrant.exceptions import InvalidInputError, InvalidParameterError
from calibrant.validation.features import FeatureEncoder


def make_miscalibrated_data(n=20_000, seed=0, shift=0.7):
    """Return labels, probabilities and features; `shift` is added to 5% of the true logits."""
    p, _, frame = make_feature_data(n, seed)
    is_in_segment = ((frame.age < 28) & (frame.country == "FR")).to_numpy()
    y = np.random.default_rng([seed, 1]).random(n) < expit(logit(p) + shift * is_in_segment)
    return y, p, frame


def test_segment_statistics_match_rows_selected_by_rule():
    y, p, frame = make_miscalibrated_data(shift=1.2)
    (segment,) = cb.audit(y, p, frame).segments
    assert segment.rule == "age < 28 and country is FR" and segment.features == ("age", "country")
    mask = ((frame.age < 28) & (frame.country == "FR")).to_numpy()
    assert (segment.rows, segment.predicted, segment.observed) == pytest.approx(
        (mask.sum(), p[mask].mean(), y[mask].mean())
    )
    reference = sm.GLM(
        y[mask], np.ones(mask.sum()), sm.families.Binomial(), offset=logit(p[mask])
    ).fit()
    assert np.log(segment.odds_ratio.value) == pytest.approx(reference.params[0], abs=1e-4)
    low, high = np.exp(reference.conf_int()[0])
    assert segment.odds_ratio.low < low < high < segment.odds_ratio.high


@pytest.mark.slow
def test_audit_detects_two_feature_segment_with_nominal_coverage():
    detection_count = coverage_count = 0
    for seed in range(30):
        y, p, frame = make_miscalibrated_data(seed=seed)
        for segment in cb.audit(y, p, frame).segments[:1]:
            detection_count += segment.features == ("age", "country")
            coverage_count += not segment.odds_ratio.excludes(np.exp(0.7))
    assert detection_count >= 27 and coverage_count >= 27


def make_calibrated_data(design, seed, n=2000):
    """Return labels, calibrated probabilities, features and the `audit` options for `design`."""
    rng = np.random.default_rng([seed, 2])
    p, _, frame = make_feature_data(n, seed)
    uniforms, options = rng.random(n), {}
    if design == "rare":
        p = p / 50
    elif design == "uneven weights":
        options = {"sample_weight": rng.lognormal(0, 1.5, n)}
    elif design == "counts":
        counts = rng.integers(1, 300, n)
        return rng.binomial(counts, p) / counts, p, frame, {"counts": counts}
    elif design.endswith("sampled"):
        is_downsampled_class = (uniforms < p) == design.startswith("events")
        mask = ~is_downsampled_class | (rng.random(n) < 0.1)
        return (
            (uniforms < p)[mask],
            p[mask],
            frame[mask],
            {"sample_weight": 1 + 9.0 * is_downsampled_class[mask]},
        )
    elif design.endswith("groups"):
        groups = rng.integers(0, 40 if design == "large groups" else 400, n)
        frame, options = frame.iloc[groups], {"groups": groups}
        uniforms = ndtr(0.8 * rng.normal(size=n)[groups] + 0.6 * rng.normal(size=n))
    return uniforms < p, p, frame, options


@pytest.mark.slow
@pytest.mark.parametrize(
    "design",
    [
        *("unweighted", "rare", "uneven weights", "counts"),
        *("events sampled", "non-events sampled", "large groups", "small groups"),
    ],
)
def test_false_positive_rate_is_controlled_at_zero_tolerance(design):
    datasets = (make_calibrated_data(design, seed) for seed in range(100))
    p_values = [cb.audit(*args, **options, tolerance=0).p_value for *args, options in datasets]
    assert np.mean(np.less(p_values, 0.05)) <= 0.06


def test_ignoring_correlated_groups_gives_false_positive():
    *args, options = make_calibrated_data("large groups", 0)
    assert cb.audit(*args).p_value < 0.001 and cb.audit(*args, **options).p_value > 0.05


def test_audit_detects_large_shift_with_weights_and_groups():
    y, p, frame = make_miscalibrated_data(shift=1.5)
    rng = np.random.default_rng(0)
    result = cb.audit(
        y, p, frame, rng.exponential(size=len(y)), groups=rng.integers(0, 900, len(y))
    )
    assert result.segments[0].features == ("age", "country")


def test_shift_within_tolerance_is_not_significant_in_large_sample():
    p, _, frame = make_feature_data(500)
    y = expit(logit(p) + 0.08 * frame.new.to_numpy())
    counts = np.full(500, 10**6)
    assert cb.audit(y, p, frame, counts=counts).p_value == 1
    assert cb.audit(y, p, frame, counts=counts, tolerance=0.05).segments[0].rule == "new is true"


def test_rule_priors_sum_to_one():
    features = [
        FeatureEncoder("a", "number", (1.0, 2.0, 5.0)),
        FeatureEncoder("b", "category", levels=("x", "y", "z")),
        FeatureEncoder("c", "boolean", (1.0,)),
        FeatureEncoder("d", "date", (0.0,)),
    ]
    rule_space = RuleSpace(
        [
            FeatureConditions.from_feature(encoder, np.ones(encoder.code_count, bool))
            for encoder in features
        ]
    )
    all_rules = [()]
    for feature_index, conditions in enumerate(rule_space.conditions):
        condition_indices = range(len(conditions.descriptions))
        all_rules += [
            (*rule, (feature_index, index))
            for rule in all_rules
            if len(rule) < 3
            for index in condition_indices
        ]
    assert sum(np.exp(-rule_space.compute_penalty(rule)) for rule in all_rules) == pytest.approx(1)


def test_counts_match_repeated_rows_in_any_row_and_column_order():
    p, y, frame = make_feature_data(1500)
    counts = np.random.default_rng(0).integers(0, 4, 1500)
    row_indices = np.random.default_rng(1).permutation(np.arange(1500).repeat(counts))
    result = cb.audit(y, p, frame, counts=counts)
    assert result.segments
    assert str(result) == str(
        cb.audit(y[row_indices], p[row_indices], frame.iloc[row_indices, ::-1])
    )


def test_audit_is_invariant_to_feature_container():
    p, y, frame = make_feature_data()
    frame["day"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(frame.age * 3, unit="D")
    expected = cb.audit(y, p, frame).to_dict()
    for features in (
        pl.from_pandas(frame),
        pa.table(frame),
        frame.astype(str),
        frame.convert_dtypes(),
        frame.astype({"ratio": "float32", "country": "category", "age": float}),
        frame.to_dict("list"),
        frame.to_dict("records"),
    ):
        assert cb.audit(y, p, features).to_dict() == expected


def test_rule_describes_date_missing_value_set_and_slope_conditions():
    rng = np.random.default_rng(0)
    z, days = rng.normal(0, 1.5, 20_000), rng.integers(0, 10, 20_000)
    frame = {
        "day": np.datetime64("2024-03-01") + days.astype("m8[D]"),
        "x": np.where(days % 2, np.nan, z % 1),
    }
    shop = frame["shop"] = rng.choice(list("abcdefg"), 20_000)
    for logits, expected_fragments in [
        (z + (days >= 7), ["day >= 2024-03-08"]),
        (z - days % 2, ["x is missing"]),
        (z + np.isin(shop, ["a", "c", "d"]), ["shop in (a, c, d)"]),
        (z + 1, ["all rows"]),
        (np.where(days >= 7, z / 4, z), ["day >= 2024-03-08 and ", "predicted"]),
    ]:
        result = cb.audit(rng.random(20_000) < expit(logits), expit(z), frame)
        assert all(fragment in result.segments[0].rule for fragment in expected_fragments)


def test_id_and_constant_features_are_excluded_in_rows_sorted_by_outcome():
    p, y, frame = make_feature_data(effect_size=0)
    order = y.argsort()
    frame = frame.assign(row=range(4000), code=[f"c{i}" for i in range(4000)], version="v1")
    result = cb.audit(y[order], p[order], frame)
    assert result.left_out == {"code": "an id", "row": "an id", "version": "one value"}
    assert not result.segments and "row (an id)" in result.verdict


def test_multiclass_audit_evaluates_top_label():
    p, y = make_multiclass_data(4000)
    result = cb.audit(y, p, {"side": np.arange(4000) % 2})
    assert result.segments[0].predicted > result.segments[0].observed


def test_subsampled_search_evaluates_segments_on_all_rows(monkeypatch):
    y, p, frame = make_miscalibrated_data(shift=2)
    expected = cb.audit(y, p, frame).to_dict()
    monkeypatch.setattr("calibrant.auditing.search._MAX_SEARCH_ROWS", 8000)
    result = cb.audit(y, p, frame).to_dict()
    assert result.pop("search_rows") < expected.pop("search_rows") == len(y)
    assert "with tests on all 20,000" in result.pop("verdict")
    del expected["verdict"]
    assert result == expected


def test_output_escapes_html_and_control_characters():
    categories = ["<b>\x1b[2J"] * 400 + ["ok"] * 400
    result = cb.audit([1] * 300 + [0] * 400 + [1] * 100, [0.25] * 800, {"<i>": categories})
    assert "<b>" in str(result) and "\x1b" not in str(result)
    assert "<b>" not in result._repr_html_() and "<i>" not in result._repr_html_()
    assert json.loads(json.dumps(result.to_dict(), allow_nan=False))["segments"][0]["rows"] == 400


@pytest.mark.parametrize(
    ("y", "p"), [([0], [0.5]), ([0] * 50, [0.0] * 50), ([1] * 50, [0.0] * 50), ([1, 0], [1, 0.2])]
)
def test_degenerate_input_gives_finite_result(y, p):
    result = cb.audit(y, p, {"x": [None] * len(y), "z": np.arange(len(y)) % 2 * 1e300})
    assert bool(result.segments) == (y == [1] * 50)
    json.dumps(result.to_dict(), allow_nan=False)


@pytest.mark.parametrize(
    ("features", "message"),
    [
        ({"x": [1, 2]}, "'x' has 2 rows and the scores have 3"),
        ({}, "columns, got 0"),
        (None, "features is required"),
        ({"x": [[1], [2], [3, 4]]}, "'x' has rows of different lengths"),
        (pl.DataFrame({"x": [[1], [2], [3]]}), "'x' .* got type List"),
        (pd.DataFrame({"x": [{}, {}, {}]}), "'x' .* got several values"),
        (pd.DataFrame(np.eye(3), columns=["a", "b", "a"]), "two columns named 'a'"),
        (pl.LazyFrame({"x": [1, 2, 3]}), "LazyFrame; collect"),
        ("age", "data frame .* got type str"),
    ],
)
def test_audit_rejects_invalid_features(features, message):
    with pytest.raises(InvalidInputError, match=message):
        cb.audit([0, 1, 1], [0.2, 0.5, 0.7], features)


def test_audit_rejects_negative_tolerance():
    with pytest.raises(InvalidParameterError, match="tolerance=-1"):
        cb.audit([0, 1], [0.2, 0.5], {"x": [1, 2]}, tolerance=-1)


@pytest.mark.parametrize("is_expanded", [False, True])
def test_frequent_codes_are_separate_segments(is_expanded):
    table = make_special_code_table()
    if is_expanded:
        y = np.concatenate([np.arange(n) < bad for n, bad in zip(table.n, table.bad, strict=True)])
        result = cb.audit(y, np.full(len(y), 0.2), {"months": table.months.repeat(table.n)})
    else:
        result = cb.audit(table.rate, table.p, table[["months"]], counts=table.n)
    actual = sorted((segment.rows, round(segment.observed, 9)) for segment in result.segments)
    assert actual == [(900, 0.05), (900, 0.5), (900, 0.5)]


@pytest.mark.parametrize("code", [-1, 500, 999_999])
def test_code_in_one_percent_of_continuous_rows_has_its_own_bin(code):
    rng = np.random.default_rng(0)
    x = np.where(np.arange(20_000) < 200, code, rng.uniform(0, 1000, 20_000))
    y = rng.random(20_000) < np.where(x == code, 0.6, 0.1)
    assert cb.audit(y, np.full(20_000, 0.1), {"x": x}).segments[0].rows == 200


def test_distinct_integers_are_not_ids_in_aggregated_rows():
    table = make_special_code_table().rename(columns={"months": "store_id"})
    for y, counts in [(table.rate, None), (table.rate > 0.3, table.n)]:
        assert cb.audit(y, table.p, table[["store_id"]], counts=counts).features == ("store_id",)


def test_audit_accepts_features_that_determine_the_outcome():
    p, y, result = make_rapid_test_data()
    assert "result is" in cb.audit(y, p, {"result": result}).segments[0].rule
    assert cb.audit(y, p, {"copy": y}).segments[0].observed in (0, 1)


@pytest.mark.parametrize(("store_count", "repeat_count"), [(120, 1), (600, 1), (120, 3)])
def test_single_values_of_integer_feature_are_found(store_count, repeat_count):
    rng = np.random.default_rng(0)
    store = rng.integers(1, store_count + 1, 50 * store_count) * 7.0 + 1000
    store[::50] = np.nan
    p = rng.beta(2, 3, len(store))
    y = rng.random(len(p)) < expit(logit(p) + 3 * np.isin(store, [1070, 1350, 1700]))
    counts = None if repeat_count == 1 else np.where(np.isnan(store), repeat_count, 1)
    result = cb.audit(y, p, {"store": store}, counts=counts)
    assert {(segment.rule, segment.features, segment.rows) for segment in result.segments} == {
        (f"store is {value}", ("store",), np.count_nonzero(store == value))
        for value in (1070, 1350, 1700)
    }


def test_value_rules_share_the_significance_level():
    encoder = FeatureEncoder("a", "number", (1.0, 2.0))
    conditions = [FeatureConditions.from_feature(encoder, np.ones(4, bool))] * 3
    values = RepeatedValues(np.arange(20.0), np.arange(20))
    rule_space = RuleSpace(conditions, {0: values, 2: values})
    value_fraction = 40 * np.exp(-rule_space.compute_penalty(ValueRule(0, 0)))
    other_fractions = np.exp([-rule_space.compute_base_penalty(length) for length in range(4)])
    assert value_fraction + other_fractions @ [1, 3, 3, 1] == pytest.approx(1)
