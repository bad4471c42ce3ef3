"""Tests of the checks that detect scores of the wrong class or scale."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, log_expit, log_softmax, logit, softmax

import calibrant as cb
from calibrant.exceptions import (
    AmbiguousInputError,
    InvalidInputError,
    RowError,
    ScaleMismatchError,
)

rng = np.random.default_rng(0)
Z = rng.normal(-1, 1.5, 3000)
P = expit(Z)
Y = (rng.random(3000) < P).astype(int)
CREDIT_SCORES = np.round(600 - 40 * Z)


@pytest.mark.parametrize(
    ("names", "y"), [(["p_1", "p_0"], Y), (["p_yes", "p_no"], np.array(["no", "yes"])[Y])]
)
def test_positive_class_in_first_column_rejects_single_column_usage(names, y):
    scores = pd.DataFrame(np.column_stack([P, 1 - P]), columns=names)
    assert cb.diagnose(y, scores).observed == pytest.approx(Y.mean())
    cal = cb.PlattScaling().fit(scores, y)
    for call in (lambda: cal.with_prior(0.05), lambda: cal.transform(P), lambda: cal.to_sql("p")):
        with pytest.raises(InvalidInputError, match=r"second column's class, .* but the positive"):
            call()
    probabilities = cal.transform(scores)
    table = cal.transform_frame(scores, names[1])
    np.testing.assert_allclose(table[f"{names[1]}_calibrated"], probabilities[:, 1])


def test_two_logit_calibrator_requires_logit_difference():
    scores = pd.DataFrame({"logit_0": -Z / 2, "logit_1": Z / 2})
    cal = cb.PlattScaling().fit(scores, Y)
    for name in scores:
        with pytest.raises(InvalidInputError, match="'logit_1' minus 'logit_0'"):
            cal.to_sql(name)
        with pytest.raises(InvalidInputError, match="uses their difference"):
            cal.transform_frame(scores, name)
    difference = scores["logit_1"] - scores["logit_0"]
    np.testing.assert_allclose(cal.transform(difference), cal.transform(scores)[:, 1])


def test_transform_rejects_column_named_for_negative_class():
    with pytest.raises(InvalidInputError, match="named for the class 0"):
        cb.PlattScaling().fit(pd.Series(P, name="p_1"), Y).transform(pd.Series(P, name="p_0"))
    cal = cb.PlattScaling().fit(pd.Series(P, name="fold_1"), Y)
    np.testing.assert_array_equal(cal.transform(pd.Series(P, name="fold_0")), cal.transform(P))


@pytest.mark.parametrize(
    ("scores", "code"),
    [(Z, -999), (Z, 9999), (CREDIT_SCORES, 9999), (np.round(650 - 25 * Z), 999), (100 * P, 999)],
)
def test_fit_rejects_missing_value_code(scores, code):
    scores = np.where(np.arange(3000) % 100 == 7, code, scores)
    with pytest.raises(RowError, match=f"row 7: {code} is far from the other scores"):
        cb.PlattScaling().fit(scores, Y)
    assert cb.IsotonicCalibration(scale="score").fit(scores, Y).scale_ == "score"


@pytest.mark.parametrize(
    ("other_scores", "share"), [(100 * P, 0.2), (100 * P, 0.5), (100 * P, 0.8), (Z, 0.5), (Z, 0.8)]
)
def test_fit_rejects_probabilities_among_scores_on_another_scale(other_scores, share):
    scores = np.where(np.arange(3000) < share * 3000, P, other_scores)
    with pytest.raises(ScaleMismatchError, match=r"mix two scales.*scale='score'"):
        cb.AutoCalibration().fit(scores, Y)
    assert cb.AutoCalibration(scale="score").fit(scores, Y).scale_ == "score"


def test_fit_rejects_rows_of_probabilities_among_rows_of_percentages():
    scores = np.column_stack([1 - P, P]) * np.where(np.arange(3000) % 2, 1, 100)[:, None]
    with pytest.raises(RowError, match="row 1: the row sums to 1, but others sum to 100"):
        cb.AutoCalibration().fit(scores, Y)


@pytest.mark.parametrize(
    "scores",
    [100 * P**8, 100 * (1 - P) ** 8, 100 * expit(9 * Z), 0.5 + Z / 4, np.exp(Z)],
    ids=["skewed", "decreasing", "saturated", "narrow", "odds"],
)
def test_fit_accepts_one_scale_with_many_scores_in_unit_interval(scores):
    assert cb.IsotonicCalibration().fit(scores, Y).scale_ in ("score", "logit")


@pytest.mark.filterwarnings("ignore:scores is uninformative")
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    ("scale", "convert"),
    [("logprob", log_expit), ("probability", expit), ("logit", np.copy), ("auto", np.copy)],
)
@pytest.mark.parametrize("noise", [(1, 1.2), (0, 4), (1, 1, 1)])
def test_fit_rejects_separate_signals_as_classes(noise, scale, convert, sign):
    errors = np.random.default_rng(0).normal(0, noise, (3000, len(noise)))
    scores = convert(sign * (Z[:, None] + errors))
    classes = list(range(len(noise)))
    with pytest.raises(AmbiguousInputError, match=r"separate models.*classes=\[0, 1"):
        cb.TemperatureScaling(scale=scale).fit(scores, Y)
    cal = cb.TemperatureScaling(scale=scale, classes=classes).fit(scores, Y)
    assert cal.classes_.tolist() == classes


@pytest.mark.parametrize("order", [[0, 1, 2], [1, 0, 2], [2, 1, 0]])
@pytest.mark.parametrize("box_size", [1, 640])
@pytest.mark.parametrize("scale", ["auto", "logit"])
def test_fit_rejects_features_as_classes(order, box_size, scale):
    scores = np.column_stack([P, box_size * np.random.default_rng(0).random((3000, 2))])
    with pytest.raises(InvalidInputError, match="features="):
        cb.AutoCalibration(scale=scale).fit(scores[:, order], Y)


@pytest.mark.parametrize("convert", [np.copy, lambda z: softmax(z, axis=1)], ids=["logits", "p"])
def test_fit_accepts_class_scores_with_only_two_labels(convert):
    z = np.random.default_rng(0).normal(size=(3000, 5)) + 2 * np.eye(5)[Y]
    assert len(cb.TemperatureScaling().fit(convert(z), Y).classes_) == 5


def test_fit_rejects_amount_among_class_logits():
    rng = np.random.default_rng(0)
    z = rng.normal(0, 1.5, (2000, 3))
    y = (z + rng.gumbel(size=z.shape)).argmax(axis=1)
    with pytest.raises(AmbiguousInputError, match=r"only the labels 0, 1, 2.*features="):
        cb.AutoCalibration().fit(np.column_stack([rng.gamma(2, 50, 2000), z]), y)


def make_class_logits():
    rng = np.random.default_rng(0)
    z = rng.normal(0, 2, (2000, 4))
    return z, rng.gumbel(size=z.shape)


def test_fit_rejects_named_column_that_matches_no_label():
    z, noise = make_class_logits()
    y = np.array([*"abcd"])[(z + noise).argmax(axis=1)]
    scores = pd.DataFrame(z, columns=[f"logit_{name}" for name in "abcd"])
    with pytest.raises(AmbiguousInputError, match="the column 'logit_max' gets"):
        cb.AutoCalibration().fit(scores.assign(logit_max=z.max(axis=1)), y)
    assert len(cb.AutoCalibration().fit(scores[y != "d"], y[y != "d"]).classes_) == 4


@pytest.mark.parametrize("scale", ["auto", "logit", "logprob"])
def test_fit_rejects_zero_padding_of_log_probabilities(scale):
    z, noise = make_class_logits()
    z[::2, 3] = -np.inf
    y, log_probabilities = (z + noise).argmax(axis=1), log_softmax(z, axis=1)
    with pytest.raises(InvalidInputError, match="replace the padding with -inf"):
        cb.TemperatureScaling(scale=scale).fit(np.nan_to_num(log_probabilities, neginf=0), y)
    cal = cb.TemperatureScaling(scale=scale).fit(log_probabilities, y)
    assert cal.temperature_ == pytest.approx(1, abs=0.1)


def test_diagnose_rejects_linear_probabilities_as_logits():
    rng = np.random.default_rng(0)
    scores = rng.normal(0.3, 0.2, 4000)
    y = rng.random(4000) < scores
    with pytest.raises(ScaleMismatchError, match=r"clip them to \[0, 1\]"):
        cb.diagnose(y, scores, scale="auto")
    assert cb.diagnose(y, scores.clip(0, 1), scale="auto").status != "off"


def test_fit_advises_pos_label_for_negated_logits_of_rare_event():
    rng = np.random.default_rng(0)
    z = rng.normal(-3.9, 0.9, 5000)
    y = (rng.random(5000) < expit(z)).astype(int)
    with pytest.raises(AmbiguousInputError, match="pass pos_label=0"):
        cb.PlattScaling().fit(-z, y)
    assert cb.PlattScaling(pos_label=0).fit(-z, y).transform(-z).mean() > 0.9


def test_transform_rejects_points_after_percentages_and_small_batch_of_probabilities():
    z = Z / 1.5 - 2.5
    with pytest.raises(ScaleMismatchError, match="another scale"):
        cb.PlattScaling().fit(100 * expit(z), Y).transform(CREDIT_SCORES)
    cal = cb.PlattScaling().fit(z, Y)
    for batch in expit(z[:400]).reshape(-1, 40):
        with pytest.raises(ScaleMismatchError, match="look like probabilities"):
            cal.transform(batch)


@pytest.mark.parametrize("dtype", [int, bool])
def test_transform_rejects_other_numbered_column(dtype):
    cal = cb.PlattScaling().fit(pd.DataFrame({"p_1": P}), Y.astype(dtype))
    with pytest.raises(InvalidInputError, match="'p_0' is named for the class"):
        cal.transform(pd.DataFrame({"p_0": 1 - P}))


def test_fit_rejects_permuted_index_with_duplicates():
    frame = pd.DataFrame({"p": P, "y": Y}, index=np.arange(3000) % 1500)
    with pytest.raises(AmbiguousInputError, match="same data frame"):
        cb.PlattScaling().fit(frame.p, frame.sample(frac=1, random_state=0).y)


@pytest.mark.parametrize("labels", [[0, 1, 2], ["a", "b", "c"]])
def test_score_counts_all_other_labels_as_negative(labels):
    y = np.array(labels)[np.where(Y, 1, 2 * (np.arange(3000) % 2))]
    cal = cb.PlattScaling(pos_label=labels[1]).fit(P, y)
    assert cal.score(P, y) == pytest.approx(cb.PlattScaling().fit(P, Y).score(P, Y))


def test_fit_accepts_maximum_score_of_999():
    assert cb.PlattScaling().fit(np.minimum(CREDIT_SCORES + 300, 999), Y).scale_ == "score"


@pytest.mark.parametrize(
    ("fit_scores", "batch"),
    [(CREDIT_SCORES, 100 * P), (100 * P, Z), (Z, np.where(np.arange(3000) % 50, P, -1))],
    ids=["percentages after scores", "logits after percentages", "probabilities with codes"],
)
def test_transform_rejects_batch_on_different_scale(fit_scores, batch):
    with pytest.raises(ScaleMismatchError, match="but the calibrator was fitted on"):
        cb.PlattScaling().fit(fit_scores, Y).transform(batch)


def test_transform_distinguishes_log_probabilities_from_negative_logits():
    z = np.random.default_rng(0).normal(-0.8, 1.2, 3000)
    cal = cb.PlattScaling().fit(z, np.random.default_rng(1).random(3000) < expit(z))
    with pytest.raises(ScaleMismatchError, match="look like log probabilities"):
        cal.transform(np.log(expit(z)))
    assert cal.transform(z[z < 0]).max() == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize("extra_column", [np.arange(3000), Y], ids=["ids", "labels"])
def test_fit_rejects_id_or_label_column_among_logits(extra_column):
    with pytest.raises(RowError, match="IDs or labels, drop the column"):
        cb.AutoCalibration().fit(np.column_stack([extra_column, Z]), Y)


def test_fit_accepts_reference_class_with_zero_logit():
    assert cb.PlattScaling().fit(np.column_stack([0 * Z, Z]), Y).scale_ == "logit"


def test_fit_detects_predicted_class_confidence():
    with pytest.raises(AmbiguousInputError, match="pass y == predicted"):
        cb.PlattScaling().fit(np.maximum(P, 1 - P), Y)


@pytest.mark.parametrize("step", [1, -1])
def test_fit_rejects_row_sorted_scores(step):
    rng = np.random.default_rng(1)
    z = rng.normal(0, 1.5, (500, 3))
    y = (z + rng.gumbel(size=z.shape)).argmax(axis=1)
    with pytest.raises(AmbiguousInputError, match="every row of scores is sorted"):
        cb.TemperatureScaling().fit(np.sort(softmax(z, axis=1))[:, ::step], y)


def test_fit_accepts_constant_class_ranking():
    rng = np.random.default_rng(1)
    z = rng.normal([3, 1.5, 0], 0.25, (3000, 3))
    y = (z + rng.gumbel(size=z.shape)).argmax(axis=1)
    assert (np.diff(z) < 0).all()
    assert cb.TemperatureScaling().fit(z, y).temperature_ == pytest.approx(1, abs=0.1)


def test_fit_rejects_small_percentages_with_percent_column_name():
    rare_outcomes = np.random.default_rng(1).random(3000) < P / 100
    with pytest.raises(ScaleMismatchError, match="pass scale='percent'"):
        cb.PlattScaling().fit(pd.Series(P, name="pd_pct"), rare_outcomes)
    assert cb.PlattScaling().fit(pd.Series(P, name="pd"), rare_outcomes).scale_ == "probability"


def make_multilabel_frames(seed, shared_noise_std=0.0):
    rng = np.random.default_rng(seed)
    z = rng.normal(-1, 1.5, (2000, 3)) + shared_noise_std * rng.normal(size=(2000, 1))
    p = pd.DataFrame(expit(z), columns=["cat", "dog", "cow"])
    return p, (p > rng.random(p.shape)).astype(int)


def test_per_label_matches_weight_columns_by_name():
    p, y = make_multilabel_frames(0)
    weights, expected_prior = 0 * p + 1, y["cat"][1000:].mean()
    weights.loc[:999, "cat"] = y.loc[:999, "cat"] = 0
    order = ["dog", "cow", "cat"]
    assert cb.PerLabel().fit(p, y[order], weights[order]).prior_[0] == pytest.approx(expected_prior)


@pytest.mark.parametrize("shared_noise_std", [0, 1])
def test_per_label_rejects_permuted_labels_and_reports_order(shared_noise_std):
    p, y = (frame.to_numpy() for frame in make_multilabel_frames(0, shared_noise_std))
    with pytest.raises(AmbiguousInputError, match="they predict 2, 0, 1"):
        cb.PerLabel().fit(p, y[:, [1, 2, 0]])
    np.testing.assert_allclose(cb.PerLabel().fit(p, y).transform(p), p, atol=0.1)


def test_per_label_accepts_uninformative_scores():
    for seed in range(20):
        scores, y = (
            logit(make_multilabel_frames(seed)[0].to_numpy()),
            make_multilabel_frames(seed + 100)[1].to_numpy(),
        )
        assert cb.PerLabel(cb.PlattScaling()).fit(scores, y).transform(scores).std() < 0.03


def test_transform_matches_column_names_to_classes_after_array_fit():
    rng = np.random.default_rng(1)
    z, names = rng.normal(0, 1.5, (500, 3)), ["low", "mid", "high"]
    y = (z + rng.gumbel(size=z.shape)).argmax(axis=1)
    cal = cb.VectorScaling(classes=names).fit(z, np.take(names, y))
    frame, expected = pd.DataFrame(z, columns=names)[sorted(names)], cal.transform(z)
    np.testing.assert_allclose(cal.transform(frame), expected)
    np.testing.assert_allclose(
        cb.runtime.load(cal.to_bytes()).transform(frame.iloc[0]), expected[0]
    )
    table = cal.transform_frame(frame, sorted(names))
    np.testing.assert_allclose(table["low_calibrated"], expected[:, 0])
    integer_class_calibrator = cb.VectorScaling(classes=[2, 0, 1]).fit(z, np.take([2, 0, 1], y))
    np.testing.assert_allclose(
        integer_class_calibrator.transform(pd.DataFrame(z, columns=["p0", "p1", "p2"])),
        expected,
        rtol=1e-6,
    )


@pytest.mark.parametrize("names", [["p_1", "p_0"], ["yes", "no"]])
def test_predict_proba_infers_positive_column_from_names(names):
    cal = cb.PlattScaling().fit(P, Y)
    frame = pd.DataFrame(np.column_stack([P, 1 - P]), columns=names)
    np.testing.assert_allclose(cal.predict_proba(frame), cal.predict_proba(P))


@pytest.mark.parametrize(
    ("name", "negative_label"), [("prob_0", 0), ("p_not_churn", 0), ("p_1", 1)]
)
@pytest.mark.parametrize("seed", range(3))
def test_fit_rejects_weak_score_named_for_negative_class(name, negative_label, seed):
    rng = np.random.default_rng(seed)
    p = expit(rng.normal(-3, 0.3, 600))
    y = negative_label + (rng.random(600) < p)
    with pytest.raises(AmbiguousInputError, match=f"pass pos_label={negative_label}"):
        cb.PlattScaling().fit(pd.Series(1 - p, name=name), y)
    cal = cb.PlattScaling(pos_label=negative_label).fit(pd.Series(1 - p, name=name), y)
    assert cal.transform(1 - p).mean() > 0.9
    assert cb.PlattScaling().fit(pd.Series(p, name=name), y).transform(p).mean() < 0.1
