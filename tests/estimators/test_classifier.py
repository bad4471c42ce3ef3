"""Tests of `CalibratedClassifier`: cross-validation, metadata routing and nested estimators."""

import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMClassifier
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import config_context
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.datasets import make_classification
from sklearn.ensemble import StackingClassifier, VotingClassifier
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import (
    GridSearchCV,
    GroupKFold,
    KFold,
    StratifiedGroupKFold,
    TimeSeriesSplit,
    cross_val_predict,
)
from sklearn.naive_bayes import GaussianNB, MultinomialNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import SVC, LinearSVC
from sklearn.utils.estimator_checks import parametrize_with_checks
from xgboost import XGBClassifier

import calibrant as cb
from calibrant.exceptions import FitWarning, InvalidParameterError

PLATT = cb.PlattScaling()
MODELS = [
    LGBMClassifier(n_estimators=30, learning_rate=0.8, n_jobs=1, verbose=-1),
    XGBClassifier(n_estimators=30, learning_rate=1.0, n_jobs=1),
    LinearSVC(),
]
parametrize_models = pytest.mark.parametrize(
    "model", MODELS, ids=lambda model: type(model).__name__
)


def make_dataset(n=300, k=2):
    return make_classification(n, 8, n_informative=4, n_classes=k, flip_y=0.1, random_state=0)


def get_expected_failures(estimator):
    reason = "sample_weight is not a frequency weight, and repeated rows change the folds"
    return {
        f"check_sample_weight_equivalence_on_{kind}_data": reason for kind in ("dense", "sparse")
    }


@parametrize_with_checks(
    [cb.CalibratedClassifier(LogisticRegression(), cv=3)],
    expected_failed_checks=get_expected_failures,
)
def test_passes_sklearn_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("k", [2, 3])
def test_isotonic_matches_sklearn_calibrated_classifier_cv(k):
    X, y = make_dataset(k=k)
    cal = cb.CalibratedClassifier(GaussianNB(), cb.IsotonicCalibration()).fit(X, y)
    reference = CalibratedClassifierCV(GaussianNB(), method="isotonic", ensemble=False).fit(X, y)
    assert_allclose(cal.predict_proba(X), reference.predict_proba(X), atol=1e-9)


@parametrize_models
@pytest.mark.parametrize("k", [2, 3])
def test_calibration_reduces_log_loss(model, k):
    X, y = make_dataset(4000, k)
    cal = cb.CalibratedClassifier(model).fit(X[:1000], y[:1000])
    baseline = cal.estimator_ if hasattr(model, "predict_proba") else None
    baseline = baseline or CalibratedClassifierCV(model).fit(X[:1000], y[:1000])
    loss, baseline_loss = (
        log_loss(y[1000:], classifier.predict_proba(X[1000:])) for classifier in (cal, baseline)
    )
    assert loss < baseline_loss * (0.9 if baseline is cal.estimator_ else 1.01)


@parametrize_models
@pytest.mark.parametrize("k", [2, 3])
def test_fit_handles_class_missing_from_fold(model, k):
    X, y = make_dataset(k=k)
    y = np.where(y > 0, y + 1, 0)
    y[:3] = 1
    if "learning_rate" in model.get_params():
        model = clone(model).set_params(learning_rate=0.1)  # higher rates diverge on a rare class
    p = cb.CalibratedClassifier(model, cv=KFold(3)).fit(X, y).predict_proba(X)
    assert_allclose(p.sum(axis=1), 1)
    assert (p > 0).all()
    assert (p.argmax(axis=1) == y).mean() > 0.5


def test_frozen_estimator_is_not_refitted_and_allows_absent_class():
    X, y = make_dataset(k=3)
    y = np.array(["c", "a", "b"])[y]
    model, mask = GaussianNB().fit(X[:100], y[:100]), y != "b"
    cal = cb.CalibratedClassifier(FrozenEstimator(model), PLATT).fit(X[mask], y[mask])
    reference = cb.PlattScaling(classes=model.classes_).fit(model.predict_proba(X[mask]), y[mask])
    assert_allclose(cal.predict_proba(X), reference.transform(model.predict_proba(X)))


def test_time_series_split_calibrates_on_test_folds_only():
    X, y = make_dataset()
    splits = list(TimeSeriesSplit(3).split(X))
    scores = np.vstack(
        [GaussianNB().fit(X[train], y[train]).predict_proba(X[test]) for train, test in splits]
    )
    expected = clone(PLATT).fit(scores, y[75:])
    for cv in (TimeSeriesSplit(3), iter(splits)):
        cal = cb.CalibratedClassifier(GaussianNB(), PLATT, cv).fit(X, y)
        assert pytest.approx(expected.A_) == cal.calibrator_.A_


@pytest.mark.parametrize("enable_routing", [False, True])
def test_fit_routes_sample_weight_and_groups(enable_routing):
    X, y = make_dataset()
    weights, groups = np.random.default_rng(0).random(len(y)), np.arange(len(y)) % 11
    options = {"groups": groups, "params": {"sample_weight": weights}, "method": "predict_proba"}
    scores = cross_val_predict(GaussianNB(), X, y, cv=GroupKFold(3), **options)
    with config_context(enable_metadata_routing=enable_routing):
        model = GaussianNB().set_fit_request(sample_weight=True) if enable_routing else GaussianNB()
        cal = cb.CalibratedClassifier(make_pipeline(model), PLATT, GroupKFold(3), n_jobs=1)
        cal.fit(X, y, sample_weight=weights, groups=groups)
    expected = clone(PLATT).fit(scores, y, weights)
    final_model = GaussianNB().fit(X, y, weights)
    assert_allclose(cal.predict_proba(X), expected.transform(final_model.predict_proba(X)))


def test_integer_cv_with_groups_matches_parallel_stratified_group_kfold():
    X, y = make_dataset()
    groups = np.arange(len(y)) % 11
    serial_cal, parallel_cal = (
        cb.CalibratedClassifier(GaussianNB(), PLATT, cv, n_jobs=n_jobs).fit(X, y, groups=groups)
        for cv, n_jobs in ((3, None), (StratifiedGroupKFold(3), 2))
    )
    assert_array_equal(serial_cal.predict_proba(X), parallel_cal.predict_proba(X))


def test_counts_match_repeated_rows():
    X, y = make_dataset()
    counts, model = np.arange(len(y)) % 3, FrozenEstimator(GaussianNB().fit(X, y))
    counts_cal = cb.CalibratedClassifier(model, PLATT).fit(X, y, counts=counts)
    repeated_rows_cal = cb.CalibratedClassifier(model, PLATT).fit(
        X.repeat(counts, 0), y.repeat(counts)
    )
    assert_allclose(counts_cal.predict_proba(X), repeated_rows_cal.predict_proba(X))


def test_fit_passes_x_to_estimator_unchanged():
    X, y = make_dataset()
    frame = pd.DataFrame({"kind": pd.Categorical(np.where(X[:, 0] > 0, "a", "b")), "x": X[:, 1]})
    preprocessor = make_column_transformer((OneHotEncoder(), ["kind"]), (StandardScaler(), ["x"]))
    texts = [f"word{int(a)} other{int(b)}" for a, b in X[:, :2]]
    for model, data in [
        (make_pipeline(preprocessor, LogisticRegression()), frame),
        (MODELS[0], frame.assign(x=np.where(y, np.nan, X[:, 1]))),
        (make_pipeline(CountVectorizer(), MultinomialNB()), texts),
        (SVC(kernel="precomputed"), X @ X.T),
    ]:
        assert cb.CalibratedClassifier(model, PLATT).fit(data, y).predict_proba(data).shape == (
            300,
            2,
        )


def test_grid_search_selects_calibrator():
    grid = {"calibrator": [PLATT, cb.HistogramBinning(1)], "estimator__C": [1.0]}
    search = GridSearchCV(cb.CalibratedClassifier(LinearSVC(), cv=2), grid, scoring="neg_log_loss")
    assert search.fit(*make_dataset()).best_params_["calibrator"] is PLATT


def test_fit_rejects_invalid_parameters_and_warns_on_unsupported_weights():
    X, y = make_dataset(k=3)
    with pytest.raises(InvalidParameterError, match="has neither"):
        cb.CalibratedClassifier(LinearRegression()).fit(X, y)
    with pytest.raises(InvalidParameterError, match="ovr"):
        cb.CalibratedClassifier(SVC(decision_function_shape="ovo")).fit(X, y)
    with pytest.raises(InvalidParameterError, match="got calibrator='isotonic'"):
        cb.CalibratedClassifier(GaussianNB(), "isotonic").fit(X, y)
    with pytest.warns(FitWarning, match="takes no sample_weight"):
        cb.CalibratedClassifier(KNeighborsClassifier(), PLATT).fit(X, y, sample_weight=y + 1)


@pytest.mark.parametrize("k", [3, 4])
def test_fit_rejects_nested_one_vs_one_estimator(k):
    X, y = make_dataset(k=k)
    ovo_model = SVC(decision_function_shape="ovo")
    search = GridSearchCV(SVC(), {"decision_function_shape": ["ovo"]}, cv=2)
    for model in (ovo_model, make_pipeline(StandardScaler(), ovo_model), search):
        for estimator in (model, FrozenEstimator(clone(model).fit(X, y))):
            with pytest.raises(InvalidParameterError, match="decision_function_shape='ovr'"):
                cb.CalibratedClassifier(estimator, PLATT, cv=2).fit(X, y)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("model", "keyword"),
    [
        (GridSearchCV(make_pipeline(GaussianNB()), {}, cv=2), "gaussiannb__sample_weight"),
        (make_pipeline(GridSearchCV(GaussianNB(), {}, cv=2)), "gridsearchcv__sample_weight"),
        (VotingClassifier([("a", GaussianNB()), ("b", "drop")], voting="soft"), "sample_weight"),
        (StackingClassifier([("a", GaussianNB())], cv=2), "sample_weight"),
    ],
)
def test_sample_weight_reaches_nested_estimator(model, keyword):
    X, y = make_dataset()
    weights = 1.0 + 9 * (X[:, 0] > 0) * y
    cal = cb.CalibratedClassifier(model, PLATT, cv=2).fit(X, y, sample_weight=weights)
    expected = clone(model).fit(X, y, **{keyword: weights}).predict_proba(X)
    assert_allclose(cal.estimator_.predict_proba(X), expected)
    assert not np.allclose(clone(model).fit(X, y).predict_proba(X), expected)


def test_fit_rejects_ensemble_member_without_sample_weight():
    model = VotingClassifier([("a", GaussianNB()), ("b", KNeighborsClassifier())], voting="soft")
    with pytest.raises(TypeError, match="KNeighborsClassifier"):
        cb.CalibratedClassifier(model).fit(*make_dataset(), sample_weight=np.ones(300))


@pytest.mark.parametrize("enable_routing", [False, True])
def test_fit_rejects_unknown_keyword(enable_routing):
    X, y = make_dataset()
    for model in (GaussianNB(), FrozenEstimator(GaussianNB().fit(X, y))):
        raises_type_error = pytest.raises(TypeError, match="sample_weights")
        with config_context(enable_metadata_routing=enable_routing), raises_type_error:
            cb.CalibratedClassifier(model).fit(X, y, sample_weights=y + 1)


def test_set_params_configures_default_calibrator():
    grid = {"calibrator__keep_top_class": [True]}
    model = cb.CalibratedClassifier(GaussianNB(), cv=2)
    assert (
        GridSearchCV(model, grid, cv=2)
        .fit(*make_dataset())
        .best_estimator_.calibrator_.keep_top_class
    )
    assert model.calibrator is None
    for wrapper in (cb.PerGroup(), cb.PerLabel()):
        assert wrapper.set_params(calibrator__scale="logit").calibrator.scale == "logit"
