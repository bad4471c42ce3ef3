"""`CalibratedClassifier`, a meta-estimator that calibrates a classifier by cross-fitting."""

from numbers import Integral
from typing import Any, Self

import numpy as np
from sklearn import get_config
from sklearn.base import clone
from sklearn.ensemble import StackingClassifier, VotingClassifier
from sklearn.feature_selection import RFE
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import StratifiedGroupKFold, check_cv
from sklearn.pipeline import Pipeline
from sklearn.utils import Tags, _safe_indexing, assert_all_finite, column_or_1d, get_tags, indexable
from sklearn.utils.metadata_routing import MetadataRouter, MethodMapping, process_routing
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.parallel import Parallel, delayed
from sklearn.utils.validation import check_is_fitted, has_fit_parameter

from calibrant.estimators.base import Calibrator
from calibrant.estimators.sklearn_compat import (
    AutoRequestMixin,
    BaseEstimator,
    ClassifierMixin,
    MetaEstimatorMixin,
)
from calibrant.estimators.wrappers import add_default_calibrator, clone_base_calibrator
from calibrant.exceptions import FitWarning, InvalidInputError, InvalidParameterError, emit_warning
from calibrant.formatting.docstrings import fill_docstring
from calibrant.validation.alignment import IndexAlignment
from calibrant.validation.containers import ArrayLike
from calibrant.validation.errors import format_list, format_value
from calibrant.validation.options import ScaleName
from calibrant.validation.sample import validate_weights
from calibrant.validation.time_to_event import TimeToEvent

type Classifier = Any
"""A duck-typed scikit-learn classifier. scikit-learn provides no type for it."""


class CalibratedClassifier(ClassifierMixin, MetaEstimatorMixin, AutoRequestMixin, BaseEstimator):
    """A classifier with calibrated ``predict_proba``.

    One calibrator is fitted to the concatenated held-out scores of all folds. The classifier is
    then refitted to all rows.

    Parameters
    ----------
    estimator
        Any classifier or Pipeline with ``predict_proba`` (preferred) or ``decision_function``.
        Wrap a fitted classifier in ``FrozenEstimator`` to use all rows for calibration.
    calibrator : Calibrator or None
        The calibration method. None selects `AutoCalibration`.
    cv : int, splitter or iterable of splits
        The test folds need not cover all rows, so ``TimeSeriesSplit`` is supported. An integer
        selects stratified folds, which do not split the ``groups`` passed to `fit`.
    n_jobs : int or None
        The number of folds to fit in parallel.

    Attributes
    ----------
    estimator_
        The classifier, fitted to all rows.
    calibrator_ : Calibrator
        The fitted calibrator.
    classes_ : ndarray of shape (k,)
        The class of each column of `predict_proba`, sorted.

    Examples
    --------
    >>> import calibrant as cb
    >>> from sklearn.datasets import load_iris
    >>> from sklearn.svm import LinearSVC
    >>> X, y = load_iris(return_X_y=True)
    >>> model = CalibratedClassifier(LinearSVC(), cb.TemperatureScaling()).fit(X, y)
    >>> model.predict_proba(X[:1]).round(1)
    array([[1., 0., 0.]])
    """

    def __init__(
        self,
        estimator: Classifier,
        calibrator: Calibrator | None = None,
        cv: object = 5,
        *,
        n_jobs: int | None = None,
    ) -> None:
        self.estimator, self.calibrator, self.cv, self.n_jobs = estimator, calibrator, cv, n_jobs

    def set_params(self, **params: object) -> Self:
        """Set parameters. If `calibrator` is None, ``calibrator__*`` applies to the default one.

        Parameters
        ----------
        **params
            The new values, by parameter name.

        Returns
        -------
        self
        """
        return super().set_params(**add_default_calibrator(self, params))

    @fill_docstring
    def fit(
        self,
        X: object,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        *,
        counts: ArrayLike | None = None,
        **params: object,
    ) -> Self:
        """Fit the classifier and the calibrator.

        Parameters
        ----------
        X : array-like
            The features, which are passed to the classifier without conversion.
        y : array-like of shape (n,), or TimeToEvent
            The labels. A `TimeToEvent` requires a frozen classifier of the classes 0 and 1.
        {sample_weight}
        {counts}
        **params
            ``groups`` is passed to the splitter, and the others to the classifier. With metadata
            routing enabled, each receives the parameters that it requests.

        Returns
        -------
        self
        """
        calibrator = clone_base_calibrator(self.calibrator, self)
        if y is None:
            raise InvalidInputError(
                "CalibratedClassifier requires y to be passed, but the target y is None"
            )
        if not isinstance(y, TimeToEvent):
            labels = column_or_1d(y, warn=True)
            assert_all_finite(labels, input_name="y")
            check_classification_targets(labels)
        elif isinstance(self.estimator, FrozenEstimator):
            labels = y
        else:
            raise InvalidParameterError(
                "y is a TimeToEvent, to which a classifier cannot be fitted; pass a fitted "
                "classifier in a FrozenEstimator"
            )
        X, labels = indexable(X, labels)
        alignment = IndexAlignment(y, "y")
        alignment.check_dependent_arguments(X=X)
        alignment.check_arguments(sample_weight=sample_weight, counts=counts, **params)
        weights = validate_weights(sample_weight, "sample_weight", len(labels))
        counts = validate_weights(counts, "counts", len(labels))
        if any(values is not None and not values.any() for values in (weights, counts)):
            raise InvalidInputError(
                "sample_weight or counts is zero in every row; at least one value must be positive"
            )
        # The classifier receives unnormalized weights, since its penalty may depend on their scale.
        fit_weights = None if weights is None else np.asarray(sample_weight, float).ravel()
        if counts is not None:
            fit_weights = counts if fit_weights is None else counts * fit_weights

        indices: slice | np.ndarray = slice(None)
        if isinstance(self.estimator, FrozenEstimator):
            if unused_names := [name for name in params if name != "groups"]:
                raise TypeError(
                    f"fit got {format_list(unused_names)}, but a FrozenEstimator is not refitted; "
                    "pass only sample_weight and counts"
                )
            estimator, scores = self.estimator, _compute_scores(self.estimator, X)
        else:
            estimator, indices, scores = self._cross_fit(X, labels, fit_weights, params)
        classes, scale = np.asarray(estimator.classes_), _get_score_scale(estimator)
        if scale == "logit" and scores.shape[1] == 2:
            scores = scores[:, 1] - scores[:, 0]  # the binary decision function
        calibrator.set_params(scale=scale, classes=classes, pos_label=None)
        weights, counts = (
            None if values is None else values[indices] for values in (weights, counts)
        )
        self.calibrator_ = calibrator.fit(scores, labels[indices], weights, counts=counts)
        self.estimator_, self.classes_ = estimator, np.sort(classes)
        return self

    def _cross_fit(
        self, X: object, y: np.ndarray, sample_weight: np.ndarray | None, params: dict[str, object]
    ) -> tuple[Classifier, np.ndarray, np.ndarray]:
        """Return the classifier fitted to all rows, the held-out row indices, and their scores."""
        classes = np.unique(y)
        if len(classes) < 2:
            actual = f"only one class, {format_value(classes[0])}" if len(y) else "no rows"
            raise InvalidInputError(f"y has {actual}; calibration requires at least two classes")
        fit_params, split_params = self._split_params(sample_weight, params)
        cv = check_cv(self.cv, y, classifier=True)
        if split_params.get("groups") is not None and isinstance(self.cv, Integral | None):
            cv = StratifiedGroupKFold(cv.get_n_splits())
        splits = list(cv.split(X, y, **split_params))
        fold_results = Parallel(self.n_jobs)(
            delayed(_compute_held_out_scores)(self.estimator, X, y, classes, split, fit_params)
            for split in splits
        )
        if not any(len(indices) for indices, _ in fold_results):
            raise InvalidParameterError(
                f"cv={format_value(self.cv)} produces no training fold with two classes; use "
                "another splitter"
            )
        indices, scores = (np.concatenate(arrays) for arrays in zip(*fold_results, strict=True))
        estimator = clone(self.estimator).fit(X, y, **fit_params)
        return estimator, indices, scores[:, classes.searchsorted(estimator.classes_)]

    def _split_params(
        self, sample_weight: np.ndarray | None, params: dict[str, object]
    ) -> tuple[dict[str, object], dict[str, object]]:
        """Return the keywords for the classifier's ``fit`` and for the splitter's ``split``."""
        if get_config()["enable_metadata_routing"]:
            weight_params = {} if sample_weight is None else {"sample_weight": sample_weight}
            routed_params = process_routing(self, "fit", **weight_params, **params)
            return routed_params.estimator.fit, routed_params.splitter.split
        fit_params = dict(params)
        split_params = {"groups": fit_params.pop("groups")} if "groups" in params else {}
        if sample_weight is not None:
            name, consumer = _find_weight_parameter(self.estimator)
            # An ensemble does not declare the parameter. It forwards the weights to its members,
            # and raises an error that names any member that does not support them.
            is_ensemble = isinstance(consumer, VotingClassifier | StackingClassifier)
            if is_ensemble or has_fit_parameter(consumer, "sample_weight"):
                fit_params.setdefault(name, sample_weight)
            else:
                emit_warning(
                    f"{type(consumer).__name__}.fit takes no sample_weight, so the weights apply "
                    "only to the calibrator",
                    FitWarning,
                )
        return fit_params, split_params

    def predict_proba(self, X: object) -> np.ndarray:
        """Compute calibrated probabilities, with a column for each of ``classes_``.

        Parameters
        ----------
        X : array-like
            The features.

        Returns
        -------
        ndarray of shape (n, k)
        """
        check_is_fitted(self, "calibrator_")
        return self.calibrator_.predict_proba(
            _compute_scores(self.estimator_, X), scale=self.calibrator_.scale_
        )

    def predict(self, X: object) -> np.ndarray:
        """Predict the class with the highest calibrated probability for each row.

        Parameters
        ----------
        X : array-like
            The features.

        Returns
        -------
        ndarray of shape (n,)
        """
        check_is_fitted(self, "calibrator_")
        return self.calibrator_.predict(
            _compute_scores(self.estimator_, X), scale=self.calibrator_.scale_
        )

    @property
    def n_features_in_(self) -> int:
        """The number of features of the fitted classifier."""
        return self.estimator_.n_features_in_

    @property
    def feature_names_in_(self) -> np.ndarray:
        """The feature names of the fitted classifier."""
        return self.estimator_.feature_names_in_

    def get_metadata_routing(self) -> MetadataRouter:
        """Return the routing from `fit` to the classifier's ``fit`` and the splitter's ``split``.

        Returns
        -------
        sklearn.utils.metadata_routing.MetadataRouter
        """
        return (
            MetadataRouter(owner=self)
            .add_self_request(self)
            .add(
                estimator=self.estimator,
                method_mapping=MethodMapping().add(caller="fit", callee="fit"),
            )
            .add(splitter=self.cv, method_mapping=MethodMapping().add(caller="fit", callee="split"))
        )

    def __sklearn_tags__(self) -> Tags:
        tags, estimator_tags = super().__sklearn_tags__(), get_tags(self.estimator)
        tags.input_tags = estimator_tags.input_tags
        if estimator_tags.classifier_tags is not None:
            tags.classifier_tags.multi_class = estimator_tags.classifier_tags.multi_class
            tags.classifier_tags.poor_score = estimator_tags.classifier_tags.poor_score
        return tags


def _get_score_scale(estimator: Classifier) -> ScaleName:
    """Return "probability" if `estimator` has ``predict_proba``, and "logit" otherwise."""
    if hasattr(estimator, "predict_proba"):
        return "probability"
    if not hasattr(estimator, "decision_function"):
        raise InvalidParameterError(
            "estimator must be a classifier with predict_proba or decision_function, but "
            f"{type(estimator).__name__} has neither"
        )
    return "logit"


def _compute_scores(estimator: Classifier, X: object) -> np.ndarray:
    """Compute the (n, k) scores of a fitted `estimator`, with a column for each of its classes."""
    if _get_score_scale(estimator) == "probability":
        return np.asarray(estimator.predict_proba(X), dtype=float)
    scores = np.asarray(estimator.decision_function(X), dtype=float)
    if scores.ndim == 1 or scores.shape[1] == 1:
        return scores.reshape(-1, 1) * [-0.5, 0.5]
    is_one_vs_one = getattr(_unwrap_classifier(estimator), "decision_function_shape", None) == "ovo"
    if is_one_vs_one or scores.shape[1] != len(estimator.classes_):
        raise InvalidParameterError(
            "estimator.decision_function returns one-vs-one scores, but one score per class is "
            "required; use decision_function_shape='ovr'"
        )
    return scores


def _unwrap_classifier(estimator: Classifier) -> Classifier:
    """Return the innermost fitted classifier, which implements ``decision_function``."""
    if isinstance(estimator, Pipeline):
        return _unwrap_classifier(estimator[-1])
    if isinstance(estimator, FrozenEstimator):
        return _unwrap_classifier(estimator.estimator)
    for name in ("best_estimator_", "final_estimator_", "estimator_"):
        if hasattr(estimator, name):
            return _unwrap_classifier(getattr(estimator, name))
    return estimator


def _compute_held_out_scores(
    estimator: Classifier,
    X: object,
    y: np.ndarray,
    classes: np.ndarray,
    split: tuple[np.ndarray, np.ndarray],
    fit_params: dict[str, object],
) -> tuple[np.ndarray, np.ndarray]:
    """Fit a clone to the training rows of `split`, and return the test indices and their scores.

    The scores have a column for each of `classes`. Test rows of a class that is absent from the
    training rows are dropped, because the final model is trained on that class.
    """
    train_indices, test_indices = (np.arange(len(y))[indices] for indices in split)
    is_in_train = np.isin(classes, y[train_indices])
    test_indices = test_indices[np.isin(y[test_indices], classes[is_in_train])]
    if is_in_train.sum() < 2 or len(test_indices) == 0:
        return test_indices[:0], np.empty((0, len(classes)))

    def select_rows(indices: np.ndarray) -> object:
        X_subset = _safe_indexing(X, indices)
        return (
            _safe_indexing(X_subset, train_indices, axis=1)
            if get_tags(estimator).input_tags.pairwise
            else X_subset
        )

    y_train = y[train_indices]
    has_class_weight_dict = any(
        name.split("__")[-1] == "class_weight" and isinstance(value, dict)
        for name, value in estimator.get_params().items()
    )
    if (
        not is_in_train.all()
        and np.array_equal(classes, range(len(classes)))
        and not has_class_weight_dict
    ):
        y_train = classes[is_in_train].searchsorted(y_train)  # XGBoost requires consecutive labels
    train_params = {
        name: _safe_indexing(value, train_indices) if _has_row_count(value, len(y)) else value
        for name, value in fit_params.items()
    }
    model = clone(estimator).fit(select_rows(train_indices), y_train, **train_params)
    model_scores = _compute_scores(model, select_rows(test_indices))
    scores = np.zeros((len(test_indices), len(classes)))
    if not hasattr(model, "predict_proba"):
        scores += model_scores.min(axis=1, keepdims=True)
    scores[:, np.flatnonzero(is_in_train)[np.argsort(np.argsort(model.classes_))]] = model_scores
    return test_indices, scores


def _has_row_count(value: object, row_count: int) -> bool:
    """Return whether `value` is a list or an array with `row_count` rows."""
    shape = (len(value),) if isinstance(value, list) else getattr(value, "shape", ())
    return tuple(shape[:1]) == (row_count,)


def _find_weight_parameter(estimator: Classifier) -> tuple[str, Classifier]:
    """Return the ``fit`` keyword for sample weights, and the nested classifier that receives them.

    This applies when metadata routing is disabled.
    """
    if isinstance(estimator, Pipeline):
        step_name, final_step = estimator.steps[-1]
        name, consumer = _find_weight_parameter(final_step)
        return f"{step_name}__{name}", consumer
    # Searches and RFE forward all keywords. Search classes have no public base class to test for.
    is_search = any(base.__name__.endswith("SearchCV") for base in type(estimator).__mro__)
    if is_search or type(estimator) is RFE:
        return _find_weight_parameter(estimator.estimator)
    return "sample_weight", estimator
