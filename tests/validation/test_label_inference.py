"""Tests that class and scale inference is correct, or raises an error with a valid suggestion."""

import ast
import re

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit, logit, softmax
from sklearn.model_selection import GridSearchCV, KFold
from support import read_sample

import calibrant as cb
from calibrant.exceptions import (
    AmbiguousInputError,
    InvalidInputError,
    RowError,
    ScaleMismatchError,
)
from calibrant.metrics import log_loss


def make_calibrated_data(n=600, k=3, seed=0):
    rng = np.random.default_rng(seed)
    z = rng.normal(0, 1.5, (n, k))
    return softmax(z, axis=1), (z + rng.gumbel(size=(n, k))).argmax(axis=1)


P, Y = make_calibrated_data(k=2)


def parse_suggested_option(error):
    """Return the first option that the error message suggests, as keyword arguments."""
    name, value = re.search(r"pass (\w+)=(\[.*?\]|'.*?'|[\w-]+)", str(error)).groups()
    return {name: ast.literal_eval(value)}


def run_with_suggestion(call, expect_error=True):
    """Return the result of `call`, retrying with the suggested option if it raises."""
    try:
        result = call()
    except InvalidInputError as error:
        return call(**parse_suggested_option(error))
    assert not expect_error
    return result


STRING_LABELS = ["home", "draw", "away", "Stage I", "Stage II", "x,y", "z"]
LABEL_SETS = [
    list(range(7)),
    list(range(1, 8)),
    STRING_LABELS,
    [str(5 * i) for i in range(7)],
    [*"HDAbcde"],
]
COLUMN_NAME_TEMPLATES = [None, "{label}", "p_{label}", "P({label})", "column {letter}"]


@given(
    st.integers(2, 7),
    st.sampled_from(LABEL_SETS),
    st.sampled_from(COLUMN_NAME_TEMPLATES),
    st.integers(0, 999),
    st.booleans(),
)
def test_permuted_classes_are_inferred_or_suggested(k, labels, name_template, seed, as_logits):
    p, y = make_calibrated_data(200 * k, k, seed)
    rng = np.random.default_rng(seed)
    labels = [labels[index] for index in rng.permutation(k)]
    scores = np.log(p) if as_logits else p
    if name_template is not None:
        names = [
            name_template.format(label=label, letter="qrstuvw"[i]) for i, label in enumerate(labels)
        ]
        scores = pd.DataFrame(scores, columns=names)
    y_labels, scale = [labels[code] for code in y], "logit" if as_logits else "probability"

    cal = run_with_suggestion(
        lambda **options: cb.TemperatureScaling(**options).fit(scores, y_labels), False
    )
    assert cal.score_classes_.tolist() == labels
    assert_allclose(cal.transform(scores), cb.TemperatureScaling().fit_transform(p, y), atol=1e-6)
    loss = run_with_suggestion(
        lambda **options: log_loss(y_labels, scores, scale=scale, **options), False
    )
    assert loss == pytest.approx(log_loss(y, p))


def test_soft_labels_for_first_column_get_valid_suggestion():
    soft_labels = np.where(np.arange(600) % 50, 1.0 - Y, 0.5)
    scores = pd.DataFrame(P, columns=["prob1", "prob2"])
    cal = run_with_suggestion(
        lambda **options: cb.AutoCalibration(**options).fit(scores, soft_labels)
    )
    assert np.abs(cal.transform(scores) - P).mean() < 0.03


def test_explicit_classes_and_column_names_override_outcomes():
    p, y = make_calibrated_data()
    permuted_y = np.array([*"bca"])[y]
    assert cb.AutoCalibration(classes=[*"abc"]).fit(p, permuted_y).score_classes_.tolist() == [
        *"abc"
    ]
    assert cb.diagnose(permuted_y, pd.DataFrame(p, columns=[*"abc"])).status == "off"
    assert cb.PlattScaling(pos_label=1).fit(P[:, 0], Y).A_ < 0


def test_permuted_one_hot_labels_get_valid_suggestion():
    p, y = make_calibrated_data()
    one_hot = np.eye(3)[y][:, [1, 2, 0]]
    with pytest.raises(AmbiguousInputError, match=r"columns of y as \[2, 0, 1\]"):
        log_loss(one_hot, p)
    assert log_loss(one_hot[:, [2, 0, 1]], p) == log_loss(y, p)
    one_hot_frame = pd.DataFrame(one_hot, columns=["u", "v", "w"])
    assert run_with_suggestion(lambda **options: log_loss(one_hot_frame, p, **options)) == log_loss(
        y, p
    )


@pytest.mark.parametrize("use_summary", [False, True])
@pytest.mark.parametrize("labels", [[1, 0], [2, 1], [True, False], ["yes", "no"]])
def test_single_score_for_negative_label_gets_valid_suggestion(labels, use_summary):
    frame = pl.DataFrame({"p": P[:, 1], "y": np.array(labels)[Y]})
    data = [cb.summarize(frame, "p", "y")] if use_summary else frame.get_columns()
    cal = run_with_suggestion(lambda **options: cb.PlattScaling(**options).fit(*data))
    assert pytest.approx(cb.PlattScaling().fit(P[:, 1], Y).A_, rel=1e-4) == cal.A_
    if labels == [2, 1]:
        assert (
            run_with_suggestion(lambda **options: cb.diagnose(*data[::-1], **options)).status
            != "off"
        )
    else:
        assert "point the wrong way" in cb.diagnose(*data[::-1]).verdict


def test_inversion_check_uses_counts():
    with pytest.raises(AmbiguousInputError, match="pos_label=0"):
        cb.PlattScaling().fit([0.2, 0.5, 0.8], [0.8, 0.5, 0.2], counts=[100] * 3)
    cb.PlattScaling().fit([0.2, 0.5, 0.8], [0.8, 0.5, 0.2])


@pytest.mark.parametrize("name", [".pred_No", "P(No)", "probNo", "no_probability"])
def test_single_score_name_determines_positive_class(name):
    y = np.array(["No", "Yes"])[Y]
    cal = cb.PlattScaling().fit(pd.Series(P[:, 0], name=name), y)
    assert cal.score_classes_.tolist() == ["Yes", "No"] and cal.A_ > 0
    assert cb.PlattScaling(pos_label="Yes").fit(pd.Series(P[:, 0], name=name), y).A_ < 0
    assert cb.PlattScaling().fit(pd.Series(P[:, 1], name="p_no_show"), y).score_classes_[1] == "Yes"


@pytest.mark.parametrize(
    "classes", [[1, 0, 2], [1, -1, 0], [0, 1, 2], [2.0, 1.0, 3.0], [999, 1, 2], ["A", "A+", "A-"]]
)
def test_pos_label_is_one_vs_rest(classes):
    p, y = make_calibrated_data()
    labels, score, is_event = np.array(classes)[y], p[:, 0], y == 0
    assert log_loss(labels, score, pos_label=classes[0]) == log_loss(is_event, score)
    cal = cb.PlattScaling(pos_label=classes[0]).fit(score, labels)
    expected = cb.PlattScaling().fit(score, is_event).transform(score)
    assert_allclose(cb.load(cal.to_bytes()).transform(score), expected)
    summary = cb.summarize(pd.DataFrame({"p": score, "y": labels}), "p", "y")
    assert cb.diagnose(summary, pos_label=classes[0]).observed == pytest.approx(is_event.mean())


def test_one_vs_rest_update_may_lack_any_class():
    p, y = make_calibrated_data()
    cal, expected = cb.OnlineCalibration(pos_label=1), cb.OnlineCalibration()
    for rows in (y >= 0, y != 1, y != 2, y == 2):
        cal.partial_fit(p[rows, 1], y[rows], append=True)
        expected.partial_fit(p[rows, 1], y[rows] == 1, append=True)
    assert_allclose(cal.transform(p[:, 1]), expected.transform(p[:, 1]))


@pytest.mark.parametrize(
    ("y", "pos_label", "message"),
    [
        (["low", "Low", "mid"], "low", "'Low' may be a variant"),
        ([0, 1, -999], 1, "-999 is a common missing-value code"),
        ([0.25, 1, 7], 1, "0.25 may be a proportion"),
        ([0, 1, 2], None, "confidence in a predicted class.*pos_label="),
    ],
)
def test_one_vs_rest_rejects_doubtful_negative_label(y, pos_label, message):
    with pytest.raises(RowError, match=message):
        log_loss(y, [0.5] * 3, pos_label=pos_label)


def test_outcomes_can_contradict_single_score_name():
    y = np.array(["p", "e"])[Y]
    cal = run_with_suggestion(
        lambda **options: cb.PlattScaling(**options).fit(pd.Series(P[:, 1], name="p"), y)
    )
    assert cal.score_classes_[1] == "e" and cal.A_ > 0


def test_column_names_match_normalized_labels_and_aliases():
    p, y = make_calibrated_data()
    frame = pd.DataFrame(p, columns=["prob_Stage_II", "prob_Healthy", "prob.Stage.I"])
    assert log_loss(np.array(["Stage II", "Healthy", "Stage I"])[y], frame) == log_loss(y, p)
    frame = pd.DataFrame(P[:20, ::-1], columns=["prob_positive", "prob_negative"])
    assert log_loss(Y[:20], frame) == pytest.approx(log_loss(Y[:20], P[:20]))


def test_positive_class_may_be_first_column():
    frame, y = pd.DataFrame(P, columns=[".pred_Yes", ".pred_No"]), np.array(["Yes", "No"])[Y]
    assert cb.diagnose(y, frame, pos_label="Yes").predicted == pytest.approx(P[:, 0].mean())
    cal = cb.PlattScaling(pos_label="Yes").fit(frame, y)
    assert_allclose(cal.transform(P), cb.PlattScaling().fit_transform(P, Y))
    for call in (
        lambda: cal.transform([0.3]),
        lambda: cal.with_prior(0.1),
        lambda: cal.to_sql("p"),
    ):
        with pytest.raises(InvalidInputError, match="but the positive class is 'Yes'"):
            call()
    array_calibrator = run_with_suggestion(
        lambda **options: cb.PlattScaling(pos_label="No", **options).fit(P[:, ::-1], y)
    )
    assert array_calibrator.score_classes_.tolist() == ["No", "Yes"]


@pytest.mark.parametrize("is_lexicographic", [False, True])
def test_class_order_is_inferred_for_numeric_strings_and_ordered_categories(is_lexicographic):
    numeric_strings, levels = [str(i) for i in range(12)], ["low", "mid", "high"]
    for labels, make_container in [
        (numeric_strings, list),
        (levels, lambda y: pd.Series(pd.Categorical(y, levels, ordered=True))),
        (levels, lambda y: pl.Series(y, dtype=pl.Enum(levels))),
    ]:
        order = sorted(labels) if is_lexicographic else labels
        p, y = make_calibrated_data(600, len(labels))
        assert (
            cb.TemperatureScaling()
            .fit(p, make_container([order[i] for i in y]))
            .score_classes_.tolist()
            == order
        )


@pytest.mark.parametrize(("code", "k"), [(-100, 3), (255, 3), (-999, 4), (-100, 2)])
def test_fit_rejects_missing_value_code_as_label(code, k):
    p, y = make_calibrated_data(k=k)
    with pytest.raises(RowError, match=f"{code} is a common missing-value code"):
        cb.AutoCalibration().fit(np.log(p), np.where(y == k - 1, code, y))


def test_minus_one_is_class_only_in_consecutive_or_signed_labels():
    p, y = make_calibrated_data()
    assert_array_equal(read_sample(p, y - 1).y, y)
    assert_array_equal(read_sample(P[:, 1], 2 * Y - 1).y, Y)
    for labels in (np.column_stack([Y - 1, Y]), np.column_stack([Y - 1, Y - 1])):
        with pytest.raises(RowError, match="column 0: -1 "):
            cb.PerLabel().fit(P[:, [1, 1]], labels)


def test_fit_rejects_two_models_as_two_classes():
    z = logit(P[:, 1:]) + np.random.default_rng(1).normal(0, 0.5, (600, 2))
    for scores, scale in ((expit(z), "auto"), (expit(z), "probability"), (z, "auto")):
        with pytest.raises(InvalidInputError, match="separate models"):
            cb.AutoCalibration(scale=scale).fit(scores, Y)


def test_grid_search_scores_positive_class_column():
    y = np.array(["ok", "fraud"])[Y]
    searches = [
        GridSearchCV(
            cb.PlattScaling(pos_label=label),
            {},
            scoring="neg_log_loss",
            cv=KFold(),
            error_score="raise",
        )
        for label in ("fraud", 1)
    ]
    best_score = searches[0].fit(P[:, 1:], y).best_score_
    assert best_score == pytest.approx(searches[1].fit(P[:, 1:], Y).best_score_)
    assert searches[0].best_estimator_.transform([0.9])[0] > 0.8


@pytest.mark.parametrize("call", [cb.diagnose, log_loss, lambda y, p: cb.PlattScaling().fit(p, y)])
def test_swapped_arguments_are_rejected(call):
    for p, y in (
        (P[:, 1], Y),
        (P, Y),
        (make_calibrated_data()[0], np.eye(3)[make_calibrated_data()[1]]),
    ):
        with pytest.raises(AmbiguousInputError, match="y contains probabilities"):
            call(p, y)


SCORES_BY_SCALE = {
    "logprob": np.log(P[:, 1]),
    "percent": np.random.default_rng(1).gamma(4, 0.8, 600).clip(max=19),
}


@pytest.mark.parametrize("scale", SCORES_BY_SCALE)
def test_logprob_and_small_percentages_are_not_inferred_as_logits(scale):
    x = SCORES_BY_SCALE[scale]
    p = np.exp(x) if scale == "logprob" else x / 100
    y = np.random.default_rng(2).random(600) < p
    cal = run_with_suggestion(lambda **options: cb.AutoCalibration(**options).fit(x, y))
    assert cal.scale_ == scale
    assert_allclose(cal.transform(x), cb.AutoCalibration().fit_transform(p, y))


def test_overconfident_logprobs_are_detected_by_upper_bound():
    rng = np.random.default_rng(0)
    z = rng.normal(4, 3, 500)
    with pytest.raises(ScaleMismatchError, match="scale='logprob'"):
        cb.AutoCalibration().fit(np.log(expit(z)), rng.random(500) < expit(z / 4 - 1))


@pytest.mark.parametrize("bias", [-2, 0, 0.3, 2])
def test_negative_logits_of_rare_events_are_inferred_as_logits(bias):
    rng = np.random.default_rng(0)
    z = rng.normal(-5.5, 1, 50_000)
    assert cb.PlattScaling().fit(z, rng.random(len(z)) < expit(z + bias)).scale_ == "logit"


def is_rejected(scores, y):
    """Return whether validation fails for a reason other than classes missing from `y`."""
    try:
        read_sample(scores, y, classes=None)
    except InvalidInputError as error:
        return "so their score columns cannot be inferred" not in str(error)
    return False


@pytest.mark.slow
def test_uninformative_scores_have_bounded_false_rejection_rate():
    rng, rejection_count = np.random.default_rng(0), 0
    for _ in range(6000):
        n, k = rng.choice([30, 200, 2000]), rng.choice([1, 1, 2, 3, 10])
        z = rng.standard_t(rng.choice([2, 30]), (n, k)) * rng.choice([0.3, 3])
        y = rng.choice(max(k, 2), n, p=rng.dirichlet([rng.choice([0.5, 20])] * max(k, 2)))
        rejection_count += is_rejected(
            z if rng.random() < 0.5 else expit(z) if k == 1 else softmax(z, axis=1), y
        )
    assert rejection_count <= 6


@pytest.mark.parametrize("seed", range(10))
def test_weak_or_biased_models_are_accepted(seed):
    rng = np.random.default_rng(seed)
    k = rng.choice([2, 3, 8])
    z = rng.normal(size=(20_000, k)) * rng.choice([0.05, 1]) + rng.normal(0, 1, k)
    y = (z + rng.gumbel(size=z.shape)).argmax(axis=1)
    assert not is_rejected(z * rng.choice([0.2, 1, 8]) + rng.normal(0, 5, k), y)


def test_real_tasks_are_accepted_and_rejected_after_label_swap(shared):
    for path in sorted(shared.glob("arena/tasks/*.npz")):
        with np.load(path) as task:
            scores, y = task["scores"], task["y"]
        read_sample(scores, y)
        if scores.ndim == 2 and scores.shape[1] <= 100:
            first_class, second_class = np.argsort(-np.bincount(y))[:2]
            assert is_rejected(
                scores,
                np.select([y == first_class, y == second_class], [second_class, first_class], y),
            ), path.name
