"""Tests of score, label and weight validation."""

from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from support import make_binary_data, make_multiclass_data, read_sample

import calibrant as cb
from calibrant.exceptions import (
    AmbiguousInputError,
    ExportError,
    InvalidInputError,
    InvalidParameterError,
    RowError,
)

PROBABILITY_GRID = np.linspace(0, 1, 300)
UNIFORM_SCORES = np.full((4, 3), 1 / 3)


def make_alternating_labels(n):
    return np.arange(n) % 2


@pytest.mark.parametrize(
    ("scores", "scale"),
    [
        ([0, 1], "probability"),
        ([0.2, 1.00005], "probability"),
        ([[0.33, 0.66], [0.5, 0.5]], "probability"),
        ([0, 3, 7], "score"),
        ([0.5, 20.5], "score"),
        ([0.5, 3.2], "logit"),
        ([-3, 700], "logit"),
        ([[0, 30], [2, 1]], "logit"),
        ([*PROBABILITY_GRID, -1.5, -2, -3, -4], "logit"),
        ([0.1, 0.2, -1, -1], "logit"),
    ],
)
def test_scale_is_inferred_from_scores(scores, scale):
    assert read_sample(scores, make_alternating_labels(len(scores))).scale.name == scale


@pytest.mark.parametrize(
    ("scores", "message"),
    [
        ([*PROBABILITY_GRID, 1.2, 35], "row 300: 1.2"),
        ([*PROBABILITY_GRID, *[-7, -8, -9] * 10], "row 300: -7"),
        ([*PROBABILITY_GRID, *[-1] * 200], "row 300: -1"),
        ([*[99] * 200, *PROBABILITY_GRID], "row 0: 99"),
        ([*range(300, 850), -999, -999], "row 550: -999"),
        ([[0.9, 0.8], [0.1, 0.3]], "row 0: the row sums to 1.7"),
    ],
)
def test_ambiguous_scale_requires_explicit_scale(scores, message):
    y = make_alternating_labels(len(scores))
    with pytest.raises(RowError, match=f"{message}.*scale="):
        read_sample(scores, y)
    assert read_sample(scores, y, scale="logit").scale.name == "logit"


@pytest.mark.parametrize(
    ("y", "options", "outcomes", "classes"),
    [
        ([0, 0.5, 1], {}, [0, 0.5, 1], [0, 1]),
        ([7, 3, 7], {}, [1, 0, 1], [3, 7]),
        ([0, 1, 1], {"pos_label": 0}, [1, 0, 0], [1, 0]),
        (["Yes", "no", "YES "], {}, [1, 0, 1], ["no", "Yes"]),
        (["yes", "no", "no"], {"pos_label": "no"}, [0, 1, 1], ["yes", "no"]),
        (["ok", "fraud", "ok"], {"pos_label": "fraud"}, [0, 1, 0], ["ok", "fraud"]),
        (["ok", "fraud", "ok"], {"classes": ["ok", "fraud"]}, [0, 1, 0], ["ok", "fraud"]),
        (pd.Series([True, False, True], dtype="boolean"), {}, [1, 0, 1], [False, True]),
        (pd.Categorical(["y", "n", "y"]), {}, [1, 0, 1], ["n", "y"]),
        (pl.Series(["y", "n", "y"], dtype=pl.Categorical), {}, [1, 0, 1], ["n", "y"]),
    ],
)
def test_labels_are_encoded_for_single_score_column(y, options, outcomes, classes):
    sample = read_sample([0.1, 0.5, 0.9], y, **options)
    assert_array_equal(sample.y, outcomes)
    assert sample.classes.tolist() == classes


@pytest.mark.parametrize(
    ("names", "y", "options", "columns"),
    [
        (None, [30, 10, 20, 10], {}, [2, 0, 1, 0]),
        (None, [0, 2, 2, 0], {}, [0, 2, 2, 0]),
        (None, [3, 2, 2, 3], {}, [2, 1, 1, 2]),
        (None, [1.0, 2.0, 3.0, 1.0], {}, [0, 1, 2, 0]),
        (None, list("bbaa"), {"classes": list("cba")}, [1, 1, 2, 2]),
        (list("cba"), list("bbaa"), {}, [1, 1, 2, 2]),
        (["p_win", "p_draw", "p_loss"], ["Win", "Loss", "Draw", "Win"], {}, [0, 2, 1, 0]),
        (["p1", "p2", "p3"], [0, 1, 2, 0], {}, [0, 1, 2, 0]),
        ([2, 0, 1], [0, 1, 2, 0], {}, [1, 2, 0, 1]),
        (list("cba"), pd.get_dummies(list("abca")), {}, [2, 1, 0, 2]),
        (["p_c", "p_b", "p_a"], pd.get_dummies(list("abca"), prefix="is"), {}, [2, 1, 0, 2]),
    ],
)
def test_labels_are_encoded_for_multiple_score_columns(names, y, options, columns):
    sample = read_sample(pd.DataFrame(UNIFORM_SCORES, columns=names), y, **options)
    assert_array_equal(sample.y, columns)


@pytest.mark.parametrize(
    ("scores", "y", "options", "message", "error_class"),
    [
        (UNIFORM_SCORES, [1, 2, 2, 1], {}, "classes=", AmbiguousInputError),
        (UNIFORM_SCORES, [0, 3, 3, 0], {}, "classes=", AmbiguousInputError),
        (UNIFORM_SCORES, list("abab"), {}, "classes=", AmbiguousInputError),
        (UNIFORM_SCORES, [0, 1, 2, 3], {}, "4 labels", RowError),
        (UNIFORM_SCORES, list("abcz"), {"classes": list("abc")}, "row 3: 'z'", RowError),
        (UNIFORM_SCORES, np.ones((4, 3)), {}, "y, row 0: the row sums to 3", RowError),
        ([0.5] * 4, [0, 1, 1, 2], {}, "row 3: 2", RowError),
        (
            [0.5] * 4,
            ["a", None, "b", "b"],
            {"pos_label": "a"},
            "row 1: the label is missing",
            RowError,
        ),
        ([0.5] * 4, ["yes", "no", np.nan, "no"], {}, "row 2: the label is missing", RowError),
        (
            [0.5] * 2,
            pd.Series([1, None], dtype="Int64"),
            {},
            "row 1: the label is missing",
            RowError,
        ),
        (
            [0.5] * 2,
            ["a", "b"],
            {"pos_label": "c"},
            "pos_label='c' is not in y",
            InvalidParameterError,
        ),
        (
            [[0.5, 0.5]] * 2,
            ["fraud", "ok"],
            {"pos_label": "fraud"},
            "classes=",
            AmbiguousInputError,
        ),
        (np.ma.array([0.1, 0.2], mask=[0, 1]), [0, 1], {}, "row 1: the value is masked", RowError),
        ([[-np.inf] * 3, [0, 1, 2]], [0, 1], {}, "row 0: every logit", RowError),
    ],
)
def test_invalid_scores_or_labels_are_rejected(scores, y, options, message, error_class):
    with pytest.raises(error_class, match=message):
        read_sample(scores, y, **options)


@pytest.mark.parametrize("first_label", [0, 1])
def test_absent_first_or_last_class_is_inferred_from_scores(first_label):
    columns = np.arange(90) % 3 + 1 - first_label
    scores = np.eye(4)[columns]
    assert_array_equal(read_sample(scores, columns + first_label).y, columns)
    with pytest.raises(AmbiguousInputError, match="classes="):
        read_sample(scores[:9], columns[:9] + first_label)


OUTCOMES = np.array([1, 0, 1])
P = np.array([0.9, 0.2, 0.6])


@pytest.mark.parametrize("y", [OUTCOMES, OUTCOMES == 1, np.array(["no", "yes"])[OUTCOMES]])
@pytest.mark.parametrize(
    "names", [(1, 0), (True, False), ("yes", "no"), ("p1", "p0"), ("p_true", "p_false")]
)
def test_boolean_column_names_determine_positive_column(y, names):
    frame = pd.DataFrame(np.column_stack([P, 1 - P]), columns=list(names))
    assert cb.metrics.log_loss(y, frame) == pytest.approx(cb.metrics.log_loss(OUTCOMES, P))


def test_single_score_matches_named_one_hot_labels():
    for names in (["yes", "no"], [1, 0], ["is_1", "is_0"]):
        one_hot = pd.DataFrame(np.column_stack([OUTCOMES, 1 - OUTCOMES]), columns=names)
        assert_array_equal(read_sample(P, one_hot).y, OUTCOMES)
    one_hot.columns = ["fraud", "ok"]
    with pytest.raises(AmbiguousInputError, match="pos_label"):
        read_sample(P, one_hot)
    assert_array_equal(read_sample(P, one_hot, pos_label="fraud").y, OUTCOMES)


def test_classes_conflicting_with_column_names_are_rejected():
    with pytest.raises(
        InvalidParameterError, match="conflicts with the order of the score columns"
    ):
        read_sample(
            pd.DataFrame(UNIFORM_SCORES, columns=list("cab")), list("abca"), classes=list("abc")
        )


def test_rows_summing_to_100_are_not_inferred_as_logits():
    with pytest.raises(AmbiguousInputError, match="sum to 100"):
        read_sample(
            100 * np.column_stack([PROBABILITY_GRID, 1 - PROBABILITY_GRID]),
            make_alternating_labels(300),
        )


def test_integer_column_names_are_matched_by_value():
    p, y = make_multiclass_data(n_classes=3)
    frame = pd.DataFrame(p)
    expected = cb.PlattScaling().fit_transform(p, y)
    assert_allclose(cb.PlattScaling().fit(frame, y).transform(frame[[2, 0, 1]]), expected)
    permuted_calibrator = cb.PlattScaling().fit(frame[[2, 0, 1]], y)
    assert_allclose(permuted_calibrator.transform(frame), expected[:, [2, 0, 1]])


def test_decimal_soft_nullable_and_rounded_inputs_are_accepted():
    assert_array_equal(read_sample(P, [Decimal(1), Decimal(0), Decimal(1)]).y, OUTCOMES)
    assert read_sample(P, [1, 0.5, 0], classes=[0, 1]).y[1] == 0.5
    nullable_scores = pd.DataFrame({"a": [0.1, None, 0.4], "b": [0.9, None, 0.6]}, dtype="Float32")
    assert read_sample(nullable_scores, [1, 0, 0], [1, 0, 1]).scores.dtype == np.float32
    p, y = make_multiclass_data(n_classes=30)
    assert read_sample(p.round(2), y).scale.name == "probability"


def test_intervals_periods_and_dates_are_valid_segments():
    p, y = make_binary_data()
    days = pd.Series(pd.date_range("2020-01-01", periods=2).repeat(200))
    for groups in (pd.qcut(p, 2), days.dt.to_period("D"), days, days.dt.date):
        assert len(cb.PerGroup(cb.PlattScaling()).fit(p, y, groups=groups).groups_) == 2
        assert len(cb.diagnose(y, p, by=groups).to_dict()["segments"]) == 2


def test_single_column_usage_rejects_first_class_column():
    p, y = make_binary_data()
    frame = pd.DataFrame({"fraud": 1 - p, "ok": p})
    cal = cb.PlattScaling().fit(frame, np.array(["fraud", "ok"])[y])
    for call in (lambda: cal.to_sql("fraud"), lambda: cal.transform_frame(frame, "fraud")):
        with pytest.raises(InvalidInputError, match="first class's score"):
            call()


def test_compare_rejects_scale_conflict_and_ignores_pandas_output_config():
    p, y = make_binary_data()
    with pytest.raises(InvalidParameterError, match="scale='score'"):
        cb.compare(p, y, methods=[cb.PlattScaling(scale="score")])
    with sklearn.config_context(transform_output="pandas"):
        assert cb.compare(np.column_stack([1 - p, p]), y, methods="platt").best.A_ < 1


def test_save_rejects_tuple_column_names(tmp_path):
    frame = pd.DataFrame({("model", "p"): P})
    with pytest.raises(ExportError, match="cannot be saved"):
        cb.PlattScaling().fit(frame, OUTCOMES).save(tmp_path / "cal.json")


def test_unweighted_sample_allocates_no_weight_arrays():
    weights = read_sample(P, OUTCOMES, [2, 2, 2]).take(slice(2)).weights
    assert weights.values is weights.effective_squares is weights.counts is None
    assert not weights.has_importance
    assert_array_equal(weights.to_squared_array(), [1, 1])


def test_take_normalizes_mean_observation_weight_to_one():
    weights = read_sample(P, OUTCOMES, [1, 4, 8], [2, 1, 1]).take(slice(2)).weights
    assert weights.observation_count == 3
    assert weights.values == pytest.approx([1, 2])
    assert weights.squares == pytest.approx([0.5, 4])
