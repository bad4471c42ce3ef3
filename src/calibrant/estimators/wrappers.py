"""`PerGroup` and `PerLabel`, which fit a wrapped calibrator per segment or per label."""

from typing import ClassVar, Never, Self, cast

import numpy as np
from sklearn.base import clone
from sklearn.utils import Tags
from sklearn.utils.metadata_routing import UNUSED

from calibrant.estimators.auto import AutoCalibration
from calibrant.estimators.base import Calibrator
from calibrant.estimators.multicalibration import Multicalibration
from calibrant.exceptions import InvalidInputError, InvalidParameterError
from calibrant.formatting.docstrings import fill_docstring
from calibrant.methods.base import build_input_options
from calibrant.methods.wrappers import fit_per_label, fit_per_segment
from calibrant.runtime.model import CalibrationModel
from calibrant.validation.containers import ArrayLike, as_label_array
from calibrant.validation.errors import format_value
from calibrant.validation.sample import Sample
from calibrant.validation.segments import SegmentEncoder
from calibrant.validation.validators import (
    AggregatedInput,
    validate_input,
    validate_multilabel_inputs,
)


def clone_base_calibrator(calibrator: object, owner: object) -> Calibrator:
    """Clone the `calibrator` parameter of `owner`. None selects `AutoCalibration`."""
    if calibrator is None:
        return AutoCalibration()
    if not isinstance(calibrator, Calibrator) or isinstance(
        calibrator, _MetaCalibrator | Multicalibration
    ):
        raise InvalidParameterError(
            f"{type(owner).__name__} got calibrator={format_value(calibrator)}; expected a "
            "calibrator without segments, labels or features, such as PlattScaling()"
        )
    return clone(calibrator)


def add_default_calibrator(owner: object, params: dict[str, object]) -> dict[str, object]:
    """Add the default calibrator to `params` if they set ``calibrator__*`` while it is None."""
    has_nested_params = any(name.startswith("calibrator__") for name in params)
    if has_nested_params and params.get("calibrator", vars(owner)["calibrator"]) is None:
        return params | {"calibrator": AutoCalibration()}
    return params


class _WrappedParameter:
    """A descriptor that hides the inherited default of a parameter that wrappers do not have."""

    def __get__(self, instance: object, owner: type) -> Never:
        raise AttributeError(
            f"{owner.__name__} has no scale, pos_label or classes; read them from its calibrator"
        )


class _MetaCalibrator(Calibrator):
    """A calibrator that takes its method and its parameters from another `calibrator`."""

    scale = pos_label = classes = _WrappedParameter()

    def __init__(self, calibrator: Calibrator | None = None) -> None:
        self.calibrator = calibrator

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

    @property
    def name(self) -> str:  # type: ignore[override]
        """The name of the wrapped calibrator's method."""
        return self._base_calibrator.name

    @property
    def _base_calibrator(self) -> Calibrator:
        return clone_base_calibrator(self.calibrator, self)


@fill_docstring
class PerGroup(_MetaCalibrator):
    """Per-segment calibration, with shrinkage towards a shared curve.

    The method is fitted to all rows. A slope and intercepts on that curve's logits are then fitted
    for each segment, with empirical Bayes shrinkage based on the segment's size and the variance
    between segments. If a segment has a significant lack of fit, the method is fitted to its rows
    separately. A missing segment uses the shared curve. So does an unknown one, with a warning.

    Parameters
    ----------
    calibrator : Calibrator, optional
        The method and its parameters; by default `AutoCalibration`. No intercepts are fitted for a
        method that preserves the top class.

    Attributes
    ----------
    groups_ : ndarray
        The segments passed to `fit`.
    by_ : str, tuple of str or None
        The name of the segment column.
    {fitted}

    Examples
    --------
    >>> import calibrant as cb
    >>> y = [1] * 90 + [0] * 10 + [1] * 10 + [0] * 90
    >>> cal = PerGroup(cb.PlattScaling()).fit([0.5] * 200, y, groups=["a"] * 100 + ["b"] * 100)
    >>> cal.transform([0.5] * 3, groups=["a", "b", "new"]).round(1)
    array([0.9, 0.1, 0.5])
    """

    __metadata_request__transform: ClassVar = {"scores": UNUSED, "groups": None, "scale": UNUSED}
    __metadata_request__predict: ClassVar = __metadata_request__transform
    __metadata_request__predict_proba: ClassVar = __metadata_request__transform

    @fill_docstring
    def fit(
        self,
        scores: ArrayLike | AggregatedInput,
        y: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        *,
        counts: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> Self:
        """Fit the calibrator to held-out scores, outcomes and segments.

        Parameters
        ----------
        {scores, y}
        {sample_weight}
        {counts}
        groups : array-like of shape (n,) or (n, c)
            The segment of each row: a string, number, boolean, date or time. With several columns,
            each combination is a segment. Omit it for a summary, which includes its segments.

        Returns
        -------
        self
        """
        input_options = build_input_options(self._build_method())._replace(
            max_device_columns=0, split_by_outcome=False
        )
        sample = validate_input(scores, y, sample_weight, counts, input_options)
        return self._set_model(self._fit_sample(sample.with_segments(groups, "groups")))

    def _fit_sample(self, sample: Sample) -> CalibrationModel:
        return fit_per_segment(self._build_method(), sample)

    def fit_transform(
        self,
        scores: ArrayLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        *,
        counts: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> np.ndarray:
        """Fit, then transform the same scores.

        Parameters
        ----------
        scores, y, sample_weight, counts, groups
            As in `fit`.

        Returns
        -------
        ndarray
            The output of `transform`.
        """
        self.fit(scores, y, sample_weight, counts=counts, groups=groups)
        return self.transform(scores, groups=groups)

    @property
    def groups_(self) -> np.ndarray:
        """The sorted segments passed to `fit`; tuples, for several segment columns."""
        return as_label_array(sorted(cast(SegmentEncoder, self.map_.context).labels))

    @property
    def by_(self) -> str | tuple[str | None, ...] | None:
        """The name of the segment column, or None; a tuple, for several segment columns."""
        by = cast(SegmentEncoder, self.map_.context).by
        return by if len(by) > 1 else by[0]


@fill_docstring
class PerLabel(_MetaCalibrator):
    """Multilabel calibration, with one binary curve per column. Rows need not sum to 1.

    `y` has a column for each label. The scale is inferred once, from all columns. A label that is
    constant in the calibration set keeps its input probability.

    Parameters
    ----------
    calibrator : Calibrator, optional
        The method for each label, and its parameters; by default `AutoCalibration`.

    Attributes
    ----------
    classes_, score_classes_ : ndarray of shape (k,)
        The name or the column index of each label, in the order of the score columns.
    prior_ : ndarray of shape (k,)
        The rate of each label. `with_prior` and `estimate_prior` also use one rate per label.
    scale_ : str
        The scale of the scores, as passed or as inferred.

    Examples
    --------
    >>> import calibrant as cb
    >>> scores = [[0.9, 0.8], [0.9, 0.8], [0.2, 0.8], [0.2, 0.1]]
    >>> cal = PerLabel(cb.IsotonicCalibration()).fit(scores, [[1, 1], [0, 1], [0, 1], [0, 0]])
    >>> cal.transform([[0.9, 0.8]])
    array([[0.5, 1. ]])
    """

    @fill_docstring
    def fit(
        self,
        scores: ArrayLike | AggregatedInput,
        y: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        *,
        counts: ArrayLike | None = None,
    ) -> Self:
        """Fit a binary curve to each column of `scores`.

        Parameters
        ----------
        scores, y : array-like of shape (n, k)
            A column for each label. Named columns are matched by name.
        sample_weight : array-like of shape (n,) or (n, k), optional
            Importance weights, per row or per score. Use 0 where a label is unknown.
        {counts}

        Returns
        -------
        self
        """
        input_options = build_input_options(self._build_method())._replace(max_device_columns=0)
        label_samples = validate_multilabel_inputs(
            cast(ArrayLike, scores), y, sample_weight, counts, input_options
        )
        return self._set_model(fit_per_label(self._build_method(), label_samples))

    def _fit_sample(self, sample: Sample) -> CalibrationModel:
        raise InvalidInputError(
            "PerLabel requires y with a column for each label; call its fit method directly"
        )

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        # For a classifier, a scorer would treat two labels as two classes and drop one column.
        tags.estimator_type = None
        return tags
