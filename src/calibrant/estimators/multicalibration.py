"""`Multicalibration`, which corrects the default calibration curve using features."""

from collections.abc import Sequence
from typing import ClassVar, Self, cast

import numpy as np

from calibrant.estimators.auto import AutoCalibration
from calibrant.estimators.base import Calibrator
from calibrant.formatting.docstrings import fill_docstring
from calibrant.methods.base import build_input_options
from calibrant.methods.features.multicalibration import fit_with_features
from calibrant.runtime.model import CalibrationModel
from calibrant.timeseries.timed_sample import attach_times
from calibrant.validation.containers import ArrayLike
from calibrant.validation.features import FeatureSetEncoder, FeaturesLike
from calibrant.validation.sample import Sample
from calibrant.validation.validators import AggregatedInput, validate_input


@fill_docstring
class Multicalibration(Calibrator):
    """`AutoCalibration` with a feature-dependent correction. It has no hyperparameters to tune.

    It requires two classes, and fitting requires the extra ``[features]``. Unlike
    `AutoCalibration`, it changes the ranking of the rows, so do not pass features that the decision
    may not legally use. If the features do not reduce the held-out loss, the result equals that of
    `AutoCalibration`. See docs/features.md.

    Parameters
    ----------
    {scale}
    {pos_label, classes}

    Attributes
    ----------
    description_ : str
        A one-sentence description of the most important features.
    features_ : list of str
        The feature columns that `transform` requires. Empty if no feature improved the fit.
    {fitted}

    Examples
    --------
    >>> y = [1, 1, 1, 0] * 250 + [1, 0, 0, 0] * 250
    >>> shop = ["web"] * 1000 + ["store"] * 1000
    >>> cal = Multicalibration().fit([0.5] * 2000, y, features={"shop": shop})
    >>> cal.transform([0.5] * 2, features={"shop": ["web", "store"]}).round(2)
    array([0.75, 0.25])
    """

    __metadata_request__transform: ClassVar = {"features": None}
    __metadata_request__predict: ClassVar = __metadata_request__transform
    __metadata_request__predict_proba: ClassVar = __metadata_request__transform

    @property
    def _base_calibrator(self) -> Calibrator:
        return AutoCalibration(scale=self.scale, pos_label=self.pos_label, classes=self.classes)

    @fill_docstring
    def fit(
        self,
        scores: ArrayLike | AggregatedInput,
        y: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        *,
        counts: ArrayLike | None = None,
        features: FeaturesLike | None = None,
        groups: ArrayLike | None = None,
        time: ArrayLike | None = None,
        trusted_features: Sequence[str] | None = None,
    ) -> Self:
        """Fit the calibrator to held-out scores, observed outcomes and features.

        Parameters
        ----------
        scores : array-like of shape (n,) or (n, 2)
            A model's scores on rows that it was not trained on.
        y : array-like of shape (n,) or (n, 2)
            The outcomes: labels, event proportions in [0, 1], or one-hot rows.
        {sample_weight}
        {counts}
        features : data frame or dict of columns
            String, categorical, numeric, boolean or date columns, which may have missing values.
            Identifier and constant columns are ignored, with a warning.
        groups : array-like of shape (n,), optional
            Group labels, such as customer IDs. Without `time`, each group is in one fold.
        time : array-like of shape (n,), optional
            The date, date string or number of each row, in any order. Each fold is then predicted
            from earlier rows only, so that an effect that drifts is reduced or left out.
        trusted_features : list of str, optional
            Columns of `features` that are known at prediction time, and so are not rejected as
            target leakage however well they predict the outcome.

        Returns
        -------
        self

        Raises
        ------
        ValueError
            If a feature that is not in `trusted_features` appears to leak the outcome.
        """
        input_options = build_input_options(self._build_method())._replace(
            max_device_columns=0, split_by_outcome=False
        )
        sample = validate_input(scores, y, sample_weight, counts, input_options)
        sample = attach_times(
            sample.with_groups(groups).with_features(features, trusted_features), time
        )
        return self._set_model(self._fit_sample(sample))

    def _fit_sample(self, sample: Sample) -> CalibrationModel:
        return fit_with_features(self._build_method(), sample)

    def fit_transform(
        self,
        scores: ArrayLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        *,
        counts: ArrayLike | None = None,
        features: FeaturesLike | None = None,
        groups: ArrayLike | None = None,
        time: ArrayLike | None = None,
        trusted_features: Sequence[str] | None = None,
    ) -> np.ndarray:
        """Fit, then transform the same rows. The in-sample result is optimistically biased.

        Parameters
        ----------
        scores, y, sample_weight, counts, features, groups, time, trusted_features
            As in `fit`.

        Returns
        -------
        ndarray
            The output of `transform`.
        """
        self.fit(
            scores,
            y,
            sample_weight,
            counts=counts,
            features=features,
            groups=groups,
            trusted_features=trusted_features,
            time=time,
        )
        return self.transform(scores, features=features)

    @property
    def description_(self) -> str:
        """A one-sentence description of the most important features."""
        return self.fitted_.description or ""

    @property
    def features_(self) -> list[str]:
        """The feature columns that `transform` requires."""
        return cast(FeatureSetEncoder, self.map_.context).names
