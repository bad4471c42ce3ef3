"""Tests of the cross-validated comparison of methods in `compare`."""

import json

import numpy as np
import pandas as pd
import pytest
from feature_data import make_drifting_feature_data, make_feature_data
from scipy import stats
from scipy.special import expit, logit
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import (
    GroupKFold,
    KFold,
    RepeatedKFold,
    StratifiedKFold,
    TimeSeriesSplit,
    cross_val_predict,
)
from support import CALIBRATOR_CLASSES, make_binary_data, make_multiclass_data, parametrize_tasks

import calibrant as cb
from calibrant.comparison import cross_validation
from calibrant.exceptions import InvalidInputError, InvalidParameterError
from calibrant.methods.logistic import BetaMethod

TWO_METHODS = {"methods": ["platt", "isotonic"]}


def list_statistics(comparison):
    return [
        value
        for result in comparison.results
        for value in (result.log_loss, result.brier, result.ece, *result.change)
    ]


@parametrize_tasks
def test_compare_ranks_all_methods_and_refits_best_on_all_rows(make_data):
    p, y = make_data()
    comparison = cb.compare(p, y)
    assert {result.method for result in comparison.results} | set(comparison.skipped) == {
        "none",
        *CALIBRATOR_CLASSES,
    }
    losses = [result.log_loss for result in comparison.results]
    assert losses == sorted(losses)
    assert np.isfinite(list_statistics(comparison)).all()
    reference = CALIBRATOR_CLASSES[comparison.results[0].method]().fit(p, y)
    np.testing.assert_array_equal(comparison.best.transform(p), reference.transform(p))
    assert json.loads(json.dumps(comparison.to_dict(), allow_nan=False))["best"] == reference.name
    assert str(comparison).startswith(f"Use {reference.name}.")


def test_losses_and_intervals_match_scikit_learn_and_paired_t_test():
    p, y = make_binary_data()
    cv, model = StratifiedKFold(4), LogisticRegression(alpha=0, tol=1e-10)
    q = cross_val_predict(model, logit(p)[:, None], y, cv=cv, method="predict_proba")[:, 1]
    calibrated_losses, raw_losses = (
        -stats.bernoulli.logpmf(y, probabilities) for probabilities in (q, p)
    )
    result = cb.compare(p, y, cv=cv, methods={"line": cb.PlattScaling(False)}).results[0]
    assert (result.method, result.log_loss) == ("line", pytest.approx(calibrated_losses.mean()))
    assert result.change[1:] == pytest.approx(
        stats.ttest_rel(calibrated_losses, raw_losses).confidence_interval()
    )


def test_false_recommendation_rate_is_low_on_calibrated_scores():
    rng, recommendation_count = np.random.default_rng(0), 0
    for _ in range(40):
        p = expit(rng.normal(-1, 1.5, 300))
        recommendation_count += cb.compare(
            p, rng.random(300) < p, **TWO_METHODS
        ).verdict.startswith("Use")
    assert recommendation_count <= 2


@parametrize_tasks
def test_counts_match_repeated_rows_and_weights_are_scale_invariant(make_data):
    p, y = make_data()
    counts, sample_weight = np.arange(len(y)) % 4, np.random.default_rng(1).uniform(1, 3, len(y))
    repeated_rows = p.repeat(counts, axis=0), y.repeat(counts)
    expected = list_statistics(
        cb.compare(*repeated_rows, sample_weight.repeat(counts), **TWO_METHODS)
    )
    assert list_statistics(
        cb.compare(p, y, sample_weight * 1e6, counts=counts, **TWO_METHODS)
    ) == pytest.approx(expected)


@pytest.mark.parametrize("cv", [5, GroupKFold(5)])
def test_duplicate_rows_within_group_do_not_change_statistics(cv):
    p, y = make_binary_data(300)
    groups = np.arange(300).astype(str).astype(object)
    original_comparison = cb.compare(p, y, cv=cv, groups=groups, methods=["isotonic"])
    duplicated_comparison = cb.compare(
        p.repeat(9), y.repeat(9), cv=cv, groups=groups.repeat(9), methods="isotonic"
    )
    assert list_statistics(duplicated_comparison) == pytest.approx(
        list_statistics(original_comparison)
    )


def test_aggregated_rates_do_not_leak_across_folds():
    p = np.linspace(0.1, 0.9, 40)
    rates = np.random.default_rng(0).binomial(30, p) / 30
    comparison = cb.compare(p, rates, counts=[30] * 40, methods=["isotonic"])
    assert comparison.results[0].method == "none"
    assert comparison.results[0].log_loss == pytest.approx(cb.metrics.log_loss(rates, p))
    rounded_comparison = cb.compare(p, rates.round(2), counts=[30] * 40, methods=["isotonic"])
    assert rounded_comparison.results[0].log_loss == pytest.approx(
        cb.metrics.log_loss(rates.round(2), p)
    )


def test_repeated_splits_do_not_narrow_interval():
    p, y = make_binary_data()
    splitters = (RepeatedKFold(n_repeats=repeat_count, random_state=0) for repeat_count in (1, 5))
    single_change, repeated_change = (
        cb.compare(p, y, cv=cv, methods=["platt"]).winner.change for cv in splitters
    )
    assert repeated_change.high - repeated_change.low == pytest.approx(
        single_change.high - single_change.low, rel=0.1
    )


def test_splitter_indices_include_zero_weight_rows():
    p, y = make_binary_data()
    sample_weight = np.arange(400) % 3 > 0
    comparison = cb.compare(p, y, sample_weight, cv=TimeSeriesSplit(3), **TWO_METHODS)
    baseline = next(result for result in comparison.results if result.method == "none")
    assert baseline.log_loss == pytest.approx(
        cb.metrics.log_loss(y[100:], p[100:], sample_weight[100:])
    )


def test_ranking_scores_have_no_baseline():
    p, y = make_binary_data()
    credit_scores = pd.Series(600 + 50 * logit(p), name="points")
    comparison = cb.compare(credit_scores, np.where(y, "good", "bad"), pos_label="good")
    assert all(result.method != "none" and result.change is None for result in comparison.results)
    assert "beta" in comparison.skipped
    assert comparison.best.predict(credit_scores.iloc[[p.argmax()]]).tolist() == ["good"]


def test_losses_are_finite_for_tiny_samples_and_classes_missing_from_fold():
    for scores in ([0.2, 0.7], [0.2, 0.3, 0.7], [300, 500, 700]):
        comparison = cb.compare(scores, np.equal(scores, max(scores)))
        assert np.isfinite([result.log_loss for result in comparison.results]).all()
    p, _ = make_multiclass_data(12)
    assert np.isfinite(list_statistics(cb.compare(p, [0] * 10 + [1, 3]))).all()


def test_subsampling_retains_all_rare_events(monkeypatch):
    monkeypatch.setattr(cross_validation, "MAX_CV_ROWS", 5000)
    rng = np.random.default_rng(0)
    p = expit(rng.normal(-5, 1, 100_000))
    y = rng.random(len(p)) < p / 2
    held_out = cb.compare(p, y, methods=["platt"]).held_out
    assert len(held_out.calibrated_sample) < 5500
    assert held_out.calibrated_sample.y.sum() == y.sum()
    assert held_out.log_loss_before == pytest.approx(cb.metrics.log_loss(y, p), rel=0.03)
    assert held_out.log_loss_change.high < 0


@pytest.mark.parametrize(
    ("options", "error_class", "message"),
    [
        ({"cv": 1}, InvalidParameterError, "cv=1"),
        ({"cv": "loo"}, InvalidParameterError, "cv='loo'"),
        ({"cv": [([0, 1, 2], [2, 3])]}, InvalidParameterError, "both the train and test set"),
        ({"cv": [([0], [400])]}, InvalidParameterError, "row indices below 400"),
        ({"groups": [1] * 400}, InvalidInputError, "different groups"),
        ({"groups": [1, 2]}, InvalidInputError, "groups has shape"),
        ({"methods": ["magic"]}, InvalidParameterError, "methods='magic'"),
        ({"methods": []}, InvalidParameterError, "at least one"),
    ],
)
def test_compare_rejects_invalid_options(options, error_class, message):
    with pytest.raises(error_class, match=message):
        cb.compare(*make_binary_data(), **options)


def test_compare_propagates_unexpected_method_error(monkeypatch):
    def raise_broadcast_error(self, sample):
        return np.ones(2) + np.ones(3)

    monkeypatch.setattr(BetaMethod, "_fit_binary", raise_broadcast_error)
    with pytest.raises(ValueError, match="broadcast"):
        cb.compare(*make_binary_data())


@pytest.mark.parametrize("make_data", [make_binary_data, make_multiclass_data])
def test_subsampling_retains_rows_with_large_counts(make_data, monkeypatch):
    monkeypatch.setattr(cross_validation, "MAX_CV_ROWS", 2000)
    p, y = make_data(40_000)
    counts = np.where(np.arange(len(y)) < 3, 20_000, 1)
    held_out = cb.compare(p, y, counts=counts, methods=["temperature"]).held_out
    assert held_out.log_loss_before == pytest.approx(
        cb.metrics.log_loss(y, p, counts=counts), rel=0.03
    )


@pytest.mark.parametrize(
    ("methods", "expected"),
    [
        (["platt"], {"platt", "platt by segment", "auto by features"}),
        ({"a": cb.PerGroup(), "b": cb.Multicalibration()}, {"a", "b"}),
        ({"b": cb.Multicalibration()}, {"b", "auto by segment"}),
    ],
)
def test_segments_and_features_are_used_with_any_methods(methods, expected):
    p, y, frame = make_feature_data(1000)
    comparison = cb.compare(p, y, cv=2, by=frame.country, features=frame, methods=methods)
    assert {result.method for result in comparison.results} == expected | {"none"}


@pytest.mark.parametrize("options", [{"pos_label": 0}, {"classes": [1, 0]}])
def test_labels_of_a_method_must_match_those_of_compare(options):
    p, y = make_binary_data()
    methods = [cb.PlattScaling(**options)]
    with pytest.raises(InvalidParameterError, match=f"pass the same {next(iter(options))}="):
        cb.compare(p, y, methods=methods)
    best = cb.compare(p, y, methods=methods, **options).best
    assert best.transform(p).tolist() == methods[0].fit_transform(p, y).tolist()


def test_time_gives_forward_folds():
    frame = make_drifting_feature_data(lambda time: 1.5 - 3 * time, 2400)
    actual = cb.compare(frame.p, frame.y, time=frame.day, cv=3, **TWO_METHODS)
    expected = cb.compare(frame.p, frame.y, cv=TimeSeriesSplit(3), **TWO_METHODS)
    assert [result.log_loss for result in actual.results] == pytest.approx(
        [result.log_loss for result in expected.results]
    )
    assert "each predicted from earlier rows" in str(actual.held_out.folds)
    with pytest.raises(InvalidParameterError, match="would ignore time"):
        cb.compare(frame.p, frame.y, time=frame.day, methods=[cb.OnlineCalibration()])


def test_folds_that_split_groups_do_not_claim_to_keep_them():
    p, y = make_binary_data()
    groups, splits = np.arange(len(y)) % 7, list(KFold(2).split(p))
    for cv, is_disjoint in ((splits, False), (2, True)):
        folds = cb.compare(p, y, cv=cv, groups=groups, methods="platt").held_out.folds
        assert ("each group in one fold" in str(folds)) == is_disjoint


def test_impossible_outcome_does_not_hide_that_calibration_helps():
    rng = np.random.default_rng(0)
    z = rng.normal(size=1000)
    p, y = expit(2 * z), rng.random(1000) < expit(z)
    p[0] = 1 - y[0]
    comparison = cb.compare(p, y, methods=["platt"])
    assert comparison.helps
    assert (comparison.results[1].method, comparison.results[1].conclusion) == ("none", "worse")


def test_methods_are_not_tied_for_lack_of_power():
    p, y = make_binary_data(40)
    comparison = cb.compare(p, y, methods=["platt", "beta", "temperature"])
    assert {result.conclusion for result in comparison.results[1:]} <= {"unclear", "worse"}
    assert "Tied" not in comparison.verdict
