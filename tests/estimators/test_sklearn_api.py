"""Tests of calibrators as scikit-learn classifiers and transformers."""

from unittest import SkipTest

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import config_context, metrics
from sklearn.base import clone, is_classifier
from sklearn.model_selection import (
    KFold,
    TunedThresholdClassifierCV,
    cross_val_predict,
    cross_val_score,
    cross_validate,
)
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils import estimator_checks
from support import CALIBRATOR_CLASSES, make_binary_data, make_multiclass_data

import calibrant as cb
from calibrant import runtime
from calibrant.exceptions import AmbiguousInputError

P, Y = make_binary_data()
X, STRING_LABELS = P[:, None], np.array(["ok", "fraud"])[Y]

EXPECTED_FAILURES = {
    "the input is rejected, but with a different message or as a ValueError": """
        complex_data dtype_object estimators_empty_data_messages estimator_sparse_tag
        estimator_sparse_array estimator_sparse_matrix classifiers_regression_target
        requires_y_none""",
    "the check needs more features than the one score column": """
        n_features_in_after_fitting estimators_nan_inf classifiers_train""",
    "scores may be 1D, and y may be a column vector": "fit1d fit2d_predict1d supervised_y_2d",
    "string labels require an explicit pos_label": "classifiers_classes",
    "sample_weight is not a frequency weight; counts is": "sample_weight_equivalence_on_dense_data",
    "n_iter_ is not stored": "non_transformer_estimators_n_iter transformer_n_iter",
}


@pytest.fixture
def patched_check_data(monkeypatch):
    """Reduce the data of scikit-learn's estimator checks to one score column and two classes."""

    def select_first_column(estimator, X, X_test=None, kernel=None):
        return X[:, :1] if X_test is None else (X[:, :1], X_test[:, :1])

    def to_binary_labels(estimator, y):
        return (y != y.min()).astype(y.dtype) if y.size else y

    monkeypatch.setattr(estimator_checks, "_enforce_estimator_tags_X", select_first_column)
    monkeypatch.setattr(estimator_checks, "_enforce_estimator_tags_y", to_binary_labels)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "calibrator_class", [*CALIBRATOR_CLASSES.values()], ids=[*CALIBRATOR_CLASSES]
)
def test_calibrator_passes_sklearn_estimator_checks(calibrator_class, patched_check_data):
    failures = {}
    for estimator, check in estimator_checks.estimator_checks_generator(
        calibrator_class(scale="logit")
    ):
        try:
            check(estimator)
        except SkipTest:
            pass
        except Exception as error:
            failures[check.func.__name__] = error
    expected = {f"check_{name}" for names in EXPECTED_FAILURES.values() for name in names.split()}
    assert {name: error for name, error in failures.items() if name not in expected} == {}


@pytest.mark.parametrize(
    "calibrator_class",
    [*CALIBRATOR_CLASSES.values(), cb.PerGroup, cb.Multicalibration, cb.OnlineCalibration],
)
def test_calibrator_is_classifier(calibrator_class):
    assert is_classifier(calibrator_class())


def test_cross_validation_stratifies_sorted_labels():
    order = np.argsort(Y)
    cal, options = cb.PlattScaling(), {"cv": 2, "error_score": "raise"}
    auc_scores = cross_val_score(cal, X[order], Y[order], scoring="roc_auc", **options)
    assert auc_scores.mean() == pytest.approx(metrics.roc_auc_score(Y, P), abs=0.01)
    accuracy = cross_val_score(cal, X[order], Y[order], **options).mean()
    predictions = cross_val_predict(cal, X[order], Y[order], cv=2)
    assert accuracy == pytest.approx(metrics.accuracy_score(Y[order], predictions))


@pytest.mark.parametrize("wrap", [lambda cal: cal, make_pipeline])
@pytest.mark.parametrize("label", ["fraud", "ok"])
def test_scorers_select_positive_column_of_unsorted_classes(wrap, label):
    model = wrap(cb.PlattScaling(pos_label="fraud")).fit(X, STRING_LABELS)
    assert model.classes_.tolist() == ["fraud", "ok"]
    p = model.transform(X)[:, 0]
    assert_array_equal(model.predict_proba(X)[:, 0], p)
    auc = metrics.get_scorer("roc_auc")(model, X, STRING_LABELS)
    assert auc == pytest.approx(metrics.roc_auc_score(Y, p))
    loss = metrics.get_scorer("neg_log_loss")(model, X, STRING_LABELS)
    assert loss == pytest.approx(-metrics.log_loss(Y, p))
    options = {"response_method": "predict_proba", "pos_label": label}
    brier_score = metrics.make_scorer(metrics.brier_score_loss, **options)(model, X, STRING_LABELS)
    assert brier_score == pytest.approx(metrics.brier_score_loss(Y, p))


def test_scorers_handle_unsorted_multiclass_labels():
    p, y = make_multiclass_data()
    names = np.array(["d", "a", "c", "b"])
    cal = cb.TemperatureScaling(classes=names).fit(p, names[y])
    loss = metrics.get_scorer("neg_log_loss")(cal, p, names[y])
    assert loss == pytest.approx(-metrics.log_loss(y, cal.transform(p)))


@pytest.mark.parametrize(
    ("calibrator", "metadata"),
    [
        (cb.IsotonicCalibration(pos_label="fraud"), {}),
        (cb.OnlineCalibration(pos_label="fraud"), {}),
        (cb.PerGroup(cb.PlattScaling(pos_label="fraud")), {"groups": np.arange(len(Y)) % 2}),
        (cb.Multicalibration(pos_label="fraud"), {"features": {"a": np.arange(len(Y)) % 2}}),
    ],
)
def test_only_classes_and_predict_proba_are_sorted(calibrator, metadata):
    calibrator = clone(calibrator).fit(P, STRING_LABELS, **metadata)
    parameter = "calibrator__pos_label" if "groups" in metadata else "pos_label"
    expected = clone(calibrator).set_params(**{parameter: 1}).fit(P, Y, **metadata)
    saved = calibrator.to_bytes()
    for model in (calibrator, cb.load(saved), runtime.load(saved)):
        assert model.classes_.tolist() == ["fraud", "ok"]
        assert model.score_classes_.tolist() == ["ok", "fraud"]
        p = model.transform(P, **metadata)
        assert_allclose(p, expected.transform(P, **metadata))
        loss = metrics.log_loss(STRING_LABELS, model.predict_proba(P, **metadata))
        assert loss == pytest.approx(metrics.log_loss(Y, p))
    assert_allclose(calibrator.prior_, expected.prior_)


def test_named_columns_are_sorted_only_by_predict_proba():
    p, y = make_multiclass_data()
    names = np.array(["d", "a", "c", "b"])
    frame = pd.DataFrame(p, columns=names)
    cal, expected = cb.VectorScaling().fit(frame, names[y]), cb.VectorScaling().fit(p, y)
    assert cal.classes_.tolist() == [*"abcd"] and cal.score_classes_.tolist() == [*"dacb"]
    assert_allclose(cal.predict_proba(frame), expected.predict_proba(p)[:, [1, 3, 2, 0]])
    assert_array_equal(cal.predict(frame), names[expected.predict(p)])
    assert_allclose(cal.transform(frame), expected.transform(p))
    assert_allclose(cal.intercept_, expected.intercept_)
    assert_allclose(cal.estimate_prior(frame), expected.estimate_prior(p))
    prior = [0.1, 0.2, 0.3, 0.4]
    assert_allclose(cal.with_prior(prior).transform(frame), expected.with_prior(prior).transform(p))
    assert cal.get_feature_names_out().tolist() == [f"{name}_calibrated" for name in names]


def test_calibrated_classifier_sorts_classes_of_its_estimator():
    class ReversedGaussianNB(GaussianNB):
        def fit(self, X, y):
            self.model_ = GaussianNB().fit(X, y)
            self.classes_ = self.model_.classes_[::-1]
            return self

        def predict_proba(self, X):
            return self.model_.predict_proba(X)[:, ::-1]

    model, expected = (
        cb.CalibratedClassifier(estimator, cb.PlattScaling()).fit(X, STRING_LABELS)
        for estimator in (ReversedGaussianNB(), GaussianNB())
    )
    assert model.classes_.tolist() == ["fraud", "ok"]
    assert_allclose(model.predict_proba(X), expected.predict_proba(X), atol=1e-6)


def test_tuned_threshold_is_invariant_to_label_encoding():
    integer_label_model, string_label_model = (
        TunedThresholdClassifierCV(cb.PlattScaling(pos_label=label), cv=KFold(3)).fit(X, y)
        for label, y in ((1, Y), ("fraud", STRING_LABELS))
    )
    # The threshold refers to the second of the sorted classes, "ok".
    expected_threshold = 1 - integer_label_model.best_threshold_
    assert string_label_model.best_threshold_ == pytest.approx(expected_threshold)
    assert_array_equal(string_label_model.predict(X) == "fraud", integer_label_model.predict(X))
    for scorer in map(metrics.get_scorer, ("accuracy", "roc_auc")):
        assert scorer(string_label_model, X, STRING_LABELS) == pytest.approx(
            scorer(integer_label_model, X, Y)
        )
    assert string_label_model.score(X, STRING_LABELS) > 0.65


def test_per_label_is_not_classifier_and_predicts_both_labels():
    p, y = np.column_stack([P, P[::-1]]), np.column_stack([Y, Y[::-1]])
    cal = cb.PerLabel(cb.PlattScaling()).fit(p, y)
    assert not is_classifier(cal)
    assert cal.predict_proba(p).shape == y.shape


def test_scores_can_be_passed_by_keyword():
    cal = cb.PlattScaling()
    assert_array_equal(cal.fit_transform(scores=P, y=Y), cal.transform(scores=P))
    per_group_cal = cb.PerGroup(cal).set_output(transform="pandas")
    assert per_group_cal.fit_transform(scores=P, y=Y, groups=P > 0.5).shape == (400, 1)


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_set_output_preserves_all_columns(library):
    two_column_scores = np.column_stack([1 - P, P])
    for train_scores in (P, X, two_column_scores):
        for scores in (P, X, two_column_scores):
            cal = cb.PlattScaling().fit(train_scores, Y)
            expected = cal.transform(scores).reshape(400, -1)
            with config_context(transform_output=library):
                assert_allclose(cal.transform(scores).to_numpy(), expected)
            result = cal.set_output(transform=library).transform(scores)
            assert isinstance(result, pd.DataFrame if library == "pandas" else pl.DataFrame)
            assert_allclose(result.to_numpy(), expected)


def test_pandas_output_preserves_index_and_column_names():
    frame = pd.DataFrame({"no": 1 - P, "yes": P}, index=range(5, 405))
    result = cb.PlattScaling().fit(P, Y).set_output(transform="pandas").transform(frame)
    assert result.index.equals(frame.index)
    assert result.columns.tolist() == ["no_calibrated", "yes_calibrated"]


@pytest.mark.parametrize("scoring", [None, "neg_log_loss"])
@pytest.mark.parametrize(
    ("model", "weight_keywords"),
    [
        (cb.PlattScaling(), ["sample_weight"]),
        (make_pipeline(FunctionTransformer(), cb.PlattScaling()), ["plattscaling__sample_weight"]),
        (
            make_pipeline(cb.PlattScaling(), GaussianNB()),
            ["plattscaling__sample_weight", "gaussiannb__sample_weight"],
        ),
        (cb.CalibratedClassifier(GaussianNB(), cb.PlattScaling(), cv=2), ["sample_weight"]),
    ],
)
def test_metadata_routing_passes_weights_without_request(model, weight_keywords, scoring):
    weights = np.random.default_rng(0).exponential(size=len(Y))
    train, test = np.arange(300), np.arange(300, 400)
    options = {"cv": [(train, test)], "scoring": scoring, "error_score": "raise"}
    with config_context(enable_metadata_routing=True):
        result = cross_validate(model, X, Y, params={"sample_weight": weights}, **options)
    fitted_model = clone(model).fit(
        X[train], Y[train], **dict.fromkeys(weight_keywords, weights[train])
    )
    scorer = metrics.get_scorer(scoring or "accuracy")
    expected = scorer(fitted_model, X[test], Y[test], sample_weight=weights[test])
    assert result["test_score"] == pytest.approx([expected])


def test_unnamed_columns_are_rejected_after_fit_to_one_score_of_the_first_class():
    fitted = cb.PlattScaling(pos_label="fraud").fit(P, STRING_LABELS)
    expected, frame = fitted.transform(P), pd.DataFrame({"fraud": P, "ok": 1 - P})
    for cal in (fitted, runtime.load(fitted.to_bytes())):
        for scores in (frame.to_numpy(), frame.to_numpy()[:1], frame.set_axis(["a", "b"], axis=1)):
            with pytest.raises(AmbiguousInputError, match="pass only the score for 'fraud'"):
                cal.predict_proba(scores)
        assert_allclose(cal.predict_proba(frame)[:, 0], expected)
    assert_allclose(fitted.transform_frame(frame, ["fraud", "ok"]).fraud_calibrated, expected)
