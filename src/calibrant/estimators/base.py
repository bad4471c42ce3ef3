"""`Calibrator`, the base class of all public calibrators.

A calibrator stores its parameters and, after `fit`, a `CalibrationModel`. It delegates fitting to
a `CalibrationMethod` and prediction to the model. A subclass names its method class, and declares
that method's parameters as dataclass fields::

    @dataclass(eq=False, repr=False)
    class BayesianBinning(Calibrator, method_class=BayesianBinningMethod):
        max_bins: int | None = None
"""

import copy
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Protocol, Self, overload

import numpy as np
from sklearn.exceptions import NotFittedError
from sklearn.utils import Tags
from sklearn.utils.metadata_routing import UNUSED

from calibrant.estimators.sklearn_compat import (
    AutoRequestMixin,
    BaseEstimator,
    ClassifierMixin,
    TransformerMixin,
    wrap_transform_output,
)
from calibrant.exceptions import ExportError
from calibrant.export.onnx.api import to_onnx
from calibrant.export.sql.api import to_sql
from calibrant.formatting.docstrings import fill_docstring
from calibrant.formatting.tables import TextTable, render_html
from calibrant.maps import (
    CalibrationMap,
)
from calibrant.maps.wrappers import (
    build_shifted_base_map,
)
from calibrant.methods import prior_shift
from calibrant.methods.base import CalibrationMethod, build_input_options, fit_method
from calibrant.methods.cutoffs import find_cutoffs
from calibrant.numerics.arrays import Array
from calibrant.runtime import document
from calibrant.runtime.document import FilePath
from calibrant.runtime.model import CalibrationModel, check_in_bounds
from calibrant.validation.alignment import IndexAlignment
from calibrant.validation.containers import ArrayLike, as_array, as_float_parameter
from calibrant.validation.errors import import_extra
from calibrant.validation.features import FeaturesLike
from calibrant.validation.labels import is_one_vs_rest
from calibrant.validation.options import Label, ScaleName, ScaleOption
from calibrant.validation.sample import Sample, validate_weights
from calibrant.validation.validators import AggregatedInput, validate_input

if TYPE_CHECKING:
    from onnx import ModelProto
    from torch import nn

_PROBABILITY_METHODS = ("transform", "predict_proba")
_PREDICTION_METHODS = (*_PROBABILITY_METHODS, "predict", "predict_interval")
_MAX_DISPLAYED_CLASSES = 12


class _TensorLike(Protocol):
    requires_grad: bool


@fill_docstring
@dataclass(eq=False, repr=False, kw_only=True)
class Calibrator(
    ClassifierMixin, TransformerMixin, AutoRequestMixin, BaseEstimator, auto_wrap_output_keys=None
):
    """The base class of calibrators: scikit-learn estimators from scores to probabilities.

    Attributes
    ----------
    {fitted}

    Examples
    --------
    >>> import calibrant as cb
    >>> isinstance(cb.PerGroup(cb.PlattScaling()), Calibrator)
    True
    """

    # Without these, scikit-learn would treat the named parameters as metadata to route.
    __metadata_request__fit: ClassVar = {"scores": UNUSED}
    __metadata_request__transform: ClassVar = dict.fromkeys(
        ["scores", "groups", "features", "scale"], UNUSED
    )
    __metadata_request__predict: ClassVar = __metadata_request__transform
    __metadata_request__predict_proba: ClassVar = __metadata_request__transform

    # `__init_subclass__` sets these from `method_class`.
    name: ClassVar[str]
    requires_probabilities: ClassVar[bool]
    _method_class: ClassVar[type[CalibrationMethod]]

    scale: ScaleOption = "auto"
    pos_label: Label = None
    classes: ArrayLike | None = None

    def __init_subclass__(
        cls, method_class: type[CalibrationMethod] | None = None, **kwargs: object
    ) -> None:
        """Bind the subclass to `method_class`, and apply ``set_output`` to its overrides."""
        overrides = {
            name: vars(cls)[name] for name in ("transform", "fit_transform") if name in vars(cls)
        }
        super().__init_subclass__(**kwargs)  # installs scikit-learn's wrappers, replaced below
        for name, function in overrides.items():
            setattr(cls, name, wrap_transform_output(function))
        if method_class is not None:
            cls._method_class, cls.name = method_class, method_class.name
            cls.requires_probabilities = method_class.requires_probabilities

    @property
    def _base_calibrator(self) -> Calibrator:
        """This calibrator or, for a wrapper, a clone of the calibrator that it wraps."""
        return self

    def _build_method(self) -> CalibrationMethod:
        """Build the method object from the current parameters of `_base_calibrator`."""
        calibrator = self._base_calibrator
        method_class = calibrator._method_class
        return method_class(
            **{field.name: getattr(calibrator, field.name) for field in fields(method_class)}
        )

    @fill_docstring
    def fit(
        self,
        scores: ArrayLike | AggregatedInput,
        y: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        *,
        counts: ArrayLike | None = None,
    ) -> Self:
        """Fit the calibrator to held-out scores and their observed outcomes.

        Parameters
        ----------
        {scores, y}
        {sample_weight}
        {counts}

        Returns
        -------
        self
        """
        sample = validate_input(
            scores, y, sample_weight, counts, build_input_options(self._build_method())
        )
        return self._set_model(self._fit_sample(sample))

    def _fit_sample(self, sample: Sample) -> CalibrationModel:
        """Fit a model to the validated `sample`, without modifying the calibrator."""
        return fit_method(self._build_method(), sample)

    @overload
    def transform[Tensor: _TensorLike](
        self,
        scores: Tensor,
        groups: ArrayLike | None = None,
        *,
        features: FeaturesLike | None = None,
        scale: ScaleOption | None = None,
    ) -> Tensor: ...
    @overload
    def transform(
        self,
        scores: ArrayLike,
        groups: ArrayLike | None = None,
        *,
        features: FeaturesLike | None = None,
        scale: ScaleOption | None = None,
    ) -> np.ndarray: ...
    @wrap_transform_output
    @fill_docstring
    def transform(
        self,
        scores: object,
        groups: ArrayLike | None = None,
        *,
        features: FeaturesLike | None = None,
        scale: ScaleOption | None = None,
    ) -> Array:
        """Calibrate scores.

        Parameters
        ----------
        {scores}
        {groups}
        {features}
        {explicit scale}

        Returns
        -------
        ndarray, or a tensor for a tensor
            Probabilities in the shape of `scores`, with a column for each of ``score_classes_``.
            For one score per row, they are those of the positive class.
        """
        return self.fitted_.predict_probabilities(scores, groups, scale, features=features)

    @wrap_transform_output
    def fit_transform(
        self,
        scores: ArrayLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        *,
        counts: ArrayLike | None = None,
    ) -> np.ndarray:
        """Fit, then transform the same scores.

        Parameters
        ----------
        scores, y, sample_weight, counts
            As in `fit`.

        Returns
        -------
        ndarray
            The output of `transform`.
        """
        return self.fit(scores, y, sample_weight, counts=counts).transform(scores)

    @overload
    def predict_proba[Tensor: _TensorLike](
        self,
        scores: Tensor,
        groups: ArrayLike | None = None,
        *,
        features: FeaturesLike | None = None,
        scale: ScaleOption | None = None,
    ) -> Tensor: ...
    @overload
    def predict_proba(
        self,
        scores: ArrayLike,
        groups: ArrayLike | None = None,
        *,
        features: FeaturesLike | None = None,
        scale: ScaleOption | None = None,
    ) -> np.ndarray: ...
    @fill_docstring
    def predict_proba(
        self,
        scores: object,
        groups: ArrayLike | None = None,
        *,
        features: FeaturesLike | None = None,
        scale: ScaleOption | None = None,
    ) -> Array:
        """Compute the calibrated probability of each class.

        Parameters
        ----------
        {scores}
        {groups}
        {features}
        {explicit scale}

        Returns
        -------
        ndarray of shape (n, k), or a tensor for a tensor
            A column for each of ``classes_``, which are sorted. The positive class may be first.
        """
        return self.fitted_.predict_sorted_probabilities(scores, groups, scale, features=features)

    @fill_docstring
    def predict(
        self,
        scores: ArrayLike,
        groups: ArrayLike | None = None,
        *,
        features: FeaturesLike | None = None,
        scale: ScaleOption | None = None,
    ) -> np.ndarray:
        """Predict the most probable class of each row.

        Parameters
        ----------
        {scores}
        {groups}
        {features}
        {explicit scale}

        Returns
        -------
        ndarray of shape (n,)
            For a `PerLabel` the shape is (n, k), with 1 where the probability exceeds 0.5.
        """
        return self.fitted_.predict_classes(scores, groups, scale, features=features)

    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Compute the accuracy of `predict`, as scikit-learn's classifiers do.

        Parameters
        ----------
        X : array-like
            The scores.
        y : array-like
            The labels. After a fit to one class against the rest, all others count as negative.
        sample_weight : array-like of shape (n,), optional

        Returns
        -------
        float
        """
        if not is_one_vs_rest(classes := self.score_classes_.tolist()):
            return super().score(X, y, sample_weight)
        is_predicted = self.predict(X) == classes[1]
        is_correct = is_predicted == (as_array(y, "y").ravel() == classes[1])
        weights = validate_weights(sample_weight, "sample_weight", len(is_correct))
        return float(np.average(is_correct, weights=weights))

    @overload
    def inverse_transform(self, p: float, groups: ArrayLike | None = None) -> float: ...
    @overload
    def inverse_transform(self, p: ArrayLike, groups: ArrayLike | None = None) -> np.ndarray: ...
    def inverse_transform(
        self, p: float | ArrayLike, groups: ArrayLike | None = None
    ) -> float | np.ndarray:
        """Find the cut-off: the score at which a binary calibrator's probability reaches `p`.

        `transform` returns at least `p` at and above that score, and less than `p` below it. For
        a decreasing curve, the two sides are swapped.

        Parameters
        ----------
        p : float or array-like of shape (n,)
            Probabilities of the positive class.
        groups : array-like of shape (n,) or (n, c), optional
            The segment of each probability. Required by `PerGroup`, and invalid otherwise.

        Returns
        -------
        float or ndarray
            Scores on ``scale_``, in the shape of `p`. After a fit to two logits, their difference.

        Raises
        ------
        ValueError
            If a value of `p` is outside the range of the curve, or the curve crosses it twice.

        Examples
        --------
        >>> import calibrant as cb
        >>> cal = cb.PlattScaling().fit([500] * 4 + [700] * 4, [1, 1, 1, 0, 1, 0, 0, 0])
        >>> round(cal.inverse_transform(0.5), 6)
        600.0
        """
        IndexAlignment(p, "p").check_arguments(groups=groups)
        scores = find_cutoffs(self._get_exportable_model("inverse_transform"), p, groups).scores
        return float(scores) if scores.ndim == 0 else scores

    def get_feature_names_out(self, input_features: Iterable[str] | None = None) -> np.ndarray:
        """Return the names of the output columns of `transform`.

        Parameters
        ----------
        input_features : sequence of str, optional
            The names of the score columns. The default is the names passed to `fit`.

        Returns
        -------
        ndarray
            Each name with the suffix ``_calibrated``.
        """
        fitted_names = self.fitted_.column_names or [f"x{i}" for i in range(self.n_features_in_)]
        names = fitted_names if input_features is None else input_features
        return np.array([f"{name}_calibrated" for name in names], dtype=object)

    def with_prior(self, prior: prior_shift.PriorLike) -> Self:
        """Return a copy that is corrected for prior shift: p′ ∝ p × prior / ``prior_``.

        Parameters
        ----------
        prior : float, array-like or dict
            The proportion of each of ``score_classes_`` or, for two classes, of the positive class.

        Returns
        -------
        Calibrator
            A copy whose fitted attributes include the shift.

        Examples
        --------
        >>> import calibrant as cb
        >>> cal = cb.IsotonicCalibration().fit([0.2, 0.2, 0.8, 0.8], [0, 1, 0, 1])
        >>> cal.with_prior(0.1).transform([0.2]).round(3)
        array([0.1])
        """
        if not hasattr(prior, "keys"):
            expected = "a proportion for each class or, for two classes, one such as 0.05"
            prior = as_float_parameter(prior, "prior", expected)
            if prior.size == 1:
                self.fitted_.require_second_class_positive("a scalar prior")
        return copy.copy(self)._set_model(prior_shift.shift_to_prior(self.fitted_, prior))

    @fill_docstring
    def estimate_prior(
        self,
        scores: ArrayLike,
        groups: ArrayLike | None = None,
        *,
        features: FeaturesLike | None = None,
        scale: ScaleOption | None = None,
    ) -> np.ndarray:
        """Estimate the class prior of unlabeled rows by expectation-maximization.

        Parameters
        ----------
        {scores}
        {groups}
        {features}
        {explicit scale}

        Returns
        -------
        ndarray of shape (k,)
            The proportion of each of ``score_classes_`` over all segments, for `with_prior`.

        Raises
        ------
        ValueError
            If `scores` is too uninformative, or is inconsistent with any prior shift.

        Examples
        --------
        >>> import calibrant as cb
        >>> cal = cb.IsotonicCalibration().fit([0.1] * 4 + [0.9] * 4, [0, 0, 0, 1, 0, 1, 1, 1])
        >>> cal.estimate_prior([0.1] * 7 + [0.9] * 3).round(3)
        array([0.9, 0.1])
        """
        p = self.fitted_.predict_probabilities(
            scores, groups, scale, features=features, all_classes=True
        )
        return prior_shift.estimate_prior(self.fitted_, check_in_bounds(p))

    @fill_docstring
    def with_mean(
        self,
        mean: float,
        scores: ArrayLike,
        sample_weight: ArrayLike | None = None,
        *,
        counts: ArrayLike | None = None,
        groups: ArrayLike | None = None,
        features: FeaturesLike | None = None,
        scale: ScaleOption | None = None,
    ) -> Self:
        """Return a copy with shifted log odds, so that the mean probability of `scores` is `mean`.

        This requires two classes. `with_prior` does not match a given mean, since it assumes that
        the distribution of the scores changes with the prior.

        Parameters
        ----------
        mean : float
            The target mean, such as a portfolio's long-run default rate.
        {scores}
        {sample_weight}
        {counts}
        {groups}
        {features}
        {explicit scale}

        Returns
        -------
        Calibrator
            A copy whose fitted attributes include the shift, and whose ``prior_`` is the target.

        Examples
        --------
        >>> import calibrant as cb
        >>> cal = cb.PlattScaling().fit([0.1] * 4 + [0.9] * 4, [0, 0, 0, 1, 0, 1, 1, 1])
        >>> portfolio = [0.1, 0.2, 0.9]
        >>> round(float(cal.with_mean(0.03, portfolio).transform(portfolio).mean()), 6)
        0.03
        """
        model = self._get_exportable_model("with_mean")
        model.require_binary("a target mean")
        p = check_in_bounds(
            model.predict_probabilities(scores, groups, scale, features=features, all_classes=True)
        )
        IndexAlignment(scores).check_arguments(
            sample_weight=sample_weight, counts=counts, groups=groups, features=features
        )
        weight = np.ones(len(p))
        for name, values in (("sample_weight", sample_weight), ("counts", counts)):
            if (factor := validate_weights(values, name, len(p))) is not None:
                weight = weight * factor
        return copy.copy(self)._set_model(prior_shift.shift_to_mean(model, mean, p, weight))

    def _set_model(self, model: CalibrationModel) -> Self:
        """Store `model`, which marks the calibrator as fitted."""
        self._model = model
        return self

    def __sklearn_is_fitted__(self) -> bool:
        return "_model" in vars(self)

    @property
    def fitted_(self) -> CalibrationModel:
        """The immutable result of the fit: the calibration map and its metadata."""
        if not self.__sklearn_is_fitted__():
            raise NotFittedError(f"this {type(self).__name__} is not fitted yet; call fit first")
        return self._model

    @property
    def map_(self) -> CalibrationMap:
        """The fitted calibration map."""
        return self.fitted_.map

    @property
    def scale_(self) -> ScaleName:
        """The scale of the scores, as passed or as inferred in `fit`."""
        return self.fitted_.scale.name

    @property
    def classes_(self) -> np.ndarray:
        """The class of each column of `predict_proba`, sorted as scikit-learn requires."""
        return self.fitted_.sorted_classes

    @property
    def score_classes_(self) -> np.ndarray:
        """The class of each column of the scores and of `transform`; else [negative, positive]."""
        return self.fitted_.classes

    @property
    def prior_(self) -> np.ndarray:
        """The weighted proportion of each of ``score_classes_``, or the prior of `with_prior`."""
        return self.fitted_.prior

    @property
    def n_masked_labels_(self) -> int:
        """The number of rows that `fit` excluded because their true class was masked."""
        return self.fitted_.score_schema.mask_rule.masked_label_count

    @property
    def n_features_in_(self) -> int:
        """The number of score columns passed to `fit`."""
        return self.fitted_.column_count

    @property
    def feature_names_in_(self) -> np.ndarray:
        """The names of the score columns passed to `fit`, if they had names."""
        if self.fitted_.column_names is None:
            raise AttributeError("feature_names_in_ requires a fit to scores with column names")
        return np.fromiter(self.fitted_.column_names, dtype=object)

    @property
    def _shifted_base_map(self) -> Any:
        """The base map, of the method's map class, with any prior shift in its parameters."""
        return build_shifted_base_map(self.map_)

    def _extract_per_class[T](self, extract: Callable[[Any], T]) -> T | list[T]:
        """Apply `extract` to the binary map or, for more classes, to each one-vs-rest map."""
        base_map = self._shifted_base_map
        if self.map_.is_binary:
            return extract(base_map)
        return [extract(base_map.get_column(column)) for column in range(len(self.classes_))]

    def _get_exportable_model(self, operation: str) -> CalibrationModel:
        """Return the model for `operation`, unless a subclass overrides its probabilities."""
        _check_no_overrides(self, _PROBABILITY_METHODS, operation)
        return self.fitted_

    def to_bytes(self) -> bytes:
        """Return the content of the file that `save` writes.

        Returns
        -------
        bytes
            A JSON document, which `calibrant.load` and `calibrant.runtime.load` accept.
        """
        _check_no_overrides(self, _PREDICTION_METHODS, "a saved file")
        return _to_builtin_method_model(
            self.fitted_, self._base_calibrator._method_class
        ).to_bytes()

    def save(self, path: FilePath) -> None:
        """Atomically write a JSON file from which `calibrant.load` restores the exact calibrator.

        A subclass is saved as its built-in base class. The file contains no code, so a subclass
        that overrides `transform`, `predict_proba` or `predict` raises a ValueError.

        Parameters
        ----------
        path : str or path
            The output file.
        """
        document.write(path, self.to_bytes())

    def transform_frame[Frame](
        self,
        frame: Frame,
        score: str | Sequence[str] | None = None,
        *,
        groups: str | Sequence[str] | None = None,
        suffix: str = "_calibrated",
        scale: ScaleOption | None = None,
    ) -> Frame:
        """Add calibrated columns to a data frame, using the frame's engine.

        Parameters
        ----------
        frame : table
            A pandas, Polars, Arrow, DuckDB, Dask or Spark table.
        score : str or list of str, optional
            The score columns, if their names differ from those in `fit`. A list column with one
            score per class produces a list column.
        groups : str or list of str, optional
            The segment columns of a `PerGroup`, if their names differ from those in `fit`. A
            `Multicalibration` selects its features by name.
        suffix : str, default "_calibrated"
            The suffix of the new column names.
        scale : str, optional
            As in `transform`. The batch-level scale check applies only to in-memory tables.

        Returns
        -------
        table
            A table of the same engine, lazy if `frame` is. A missing score produces nulls.

        Examples
        --------
        >>> import polars as pl
        >>> import calibrant as cb
        >>> cal = cb.IsotonicCalibration().fit([0.1] * 4 + [0.9] * 4, [0, 0, 0, 1, 0, 1, 1, 1])
        >>> cal.transform_frame(pl.LazyFrame({"p": [0.9, None]}), score="p").collect().rows()
        [(0.9, 0.75), (None, None)]
        """
        from calibrant.frames.transform import add_calibrated_columns

        return add_calibrated_columns(
            frame, self._get_exportable_model("transform_frame"), score, groups, suffix, scale
        )

    def to_sql(
        self,
        column: str,
        dialect: str = "duckdb",
        *,
        by: str | Sequence[str] | None = None,
        quote: bool = True,
    ) -> str:
        """Export `transform` of a binary calibrator as an SQL expression.

        Parameters
        ----------
        column : str
            The name of the score column.
        dialect : str, default "duckdb"
            "clickhouse", "duckdb", "mysql" (or "mariadb"), "postgres", "spark" and "sqlite" are
            tested. Other sqlglot dialects emit a warning, and some of them do not support
            segments or features.
        by : str or list of str, optional
            The segment columns of a `PerGroup`, if their names differ from those in `fit`.
        quote : bool, default True
            If False, identifiers are unquoted, so "score" matches SCORE in Oracle or Snowflake.

        Returns
        -------
        str
            The positive class's probability; NULL where the score is NULL or invalid.
        """
        return to_sql(self._get_exportable_model("to_sql"), column, dialect, by, quote)

    def to_onnx(
        self,
        dtype: Literal["float64", "float32"] | type | np.dtype | None = None,
        columns: int | None = None,
        *,
        after: object = None,
        opset: int | None = None,
    ) -> "ModelProto":  # noqa: UP037 (inspect.signature would raise NameError)
        """Export `transform` as an ONNX model.

        Parameters
        ----------
        dtype : {"float64", "float32"}, optional
            The dtype of the scores and the probabilities: by default float64, or that of `after`.
        columns : int, optional
            For two classes, 1 or 2: accept (n, 1) or (n, 2) scores, regardless of the fitted shape.
        after : onnx.ModelProto, torch.onnx.ONNXProgram, bytes or path, optional
            The model that outputs the scores. The result is one graph, with that model's inputs.
        opset : int, optional
            From 17 to 28: by default 21, or that of `after`.

        Returns
        -------
        onnx.ModelProto
            A graph from "scores" to "probabilities", of shape (n,) for one score per row and
            (n, k) otherwise. A `PerGroup` adds the input "groups", and a `Multicalibration` adds
            each of ``features_``. An invalid row produces NaN. The metadata contains the classes
            and the scale of the scores.
        """
        return to_onnx(self._get_exportable_model("to_onnx"), dtype, columns, after, opset)

    def to_torch(self) -> "nn.Module":  # noqa: UP037 (inspect.signature would raise NameError)
        """Export `transform` as a differentiable torch module.

        Returns
        -------
        torch.nn.Module
            For a `PerGroup`, its second argument is the segments. An invalid row produces NaN.
        """
        self.fitted_.require_no_features("torch module; use to_onnx, or calibrant.runtime")
        import_extra("torch", "torch")
        from calibrant.export.torch_module import CalibratorModule

        return CalibratorModule(self._get_exportable_model("to_torch"))

    def _repr_html_(self) -> str:
        if not self.__sklearn_is_fitted__():
            return render_html([f"{self!r}, not fitted yet"], [])
        class_priors = zip(self.score_classes_[:_MAX_DISPLAYED_CLASSES], self.prior_, strict=False)
        table = TextTable(
            ["Class", "Share"], [[str(label), f"{prior:.3g}"] for label, prior in class_priors]
        )
        sentences = [f"{self!r}: {self.fitted_.format_summary()}", self.fitted_.description]
        return render_html(
            [text[0].upper() + text[1:] + "." for text in sentences if text], [table]
        )

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        return {"text/plain": repr(self), "text/html": self._repr_html_()}

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        tags.input_tags.one_d_array = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


def to_scalar_or_array(values: float | np.ndarray) -> float | np.ndarray:
    """Convert a fitted parameter to a float if it is a scalar, and copy it otherwise."""
    return float(values) if np.ndim(values) == 0 else np.array(values)


def _check_no_overrides(calibrator: Calibrator, names: Sequence[str], operation: str) -> None:
    """Raise ExportError if user code overrides a method in `names`, which `operation` omits."""
    calibrator_class = type(calibrator)
    for name in names:
        owner = next((base for base in calibrator_class.__mro__ if name in vars(base)), None)
        if name in vars(calibrator) or (owner is not None and not _is_builtin(owner)):
            raise ExportError(
                f"{calibrator_class.__name__} overrides {name}, which {operation} cannot include; "
                f"pickle the calibrator and call {name}, or fit its base class"
            )


def _to_builtin_method_model(
    model: CalibrationModel, method_class: type[CalibrationMethod]
) -> CalibrationModel:
    """Return `model` with the name and the options of the built-in base of `method_class`."""
    if _is_builtin(method_class):
        return model
    builtin_class = next(
        base
        for base in method_class.__mro__
        if issubclass(base, CalibrationMethod) and _is_builtin(base)
    )
    if not isinstance(model.map.base_map, getattr(builtin_class, "maps", ())):
        raise ExportError(
            f"{method_class.__name__} fitted a {type(model.map.base_map).__name__}, a kind of map "
            f"that {builtin_class.__name__} does not support, so the file could not be loaded; "
            "pickle the calibrator"
        )
    option_names = {field.name for field in fields(builtin_class)}
    options = {name: value for name, value in model.options.items() if name in option_names}
    return replace(model, method=builtin_class.name, options=options)


def _is_builtin(cls: type) -> bool:
    """Return whether `cls` is defined in calibrant."""
    return cls.__module__.startswith("calibrant.")
