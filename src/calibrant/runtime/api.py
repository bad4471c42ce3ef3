"""`SavedCalibrator`, which applies a saved calibrator to a batch or to a single row."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, overload

import numpy as np

from calibrant.exceptions import InvalidInputError
from calibrant.numerics.blocks import disable_threading
from calibrant.runtime import document
from calibrant.runtime.document import FilePath
from calibrant.runtime.model import CalibrationModel
from calibrant.validation.containers import ArrayLike, as_float_array
from calibrant.validation.errors import format_list
from calibrant.validation.features import FeaturesLike
from calibrant.validation.options import Label, ScaleOption

type Scores = ArrayLike | float | Mapping[str, float]
type Groups = ArrayLike | Label | Mapping[str, Label]
type _Input = Any
"""A scalar, dict, list, array or Series of any library, which is inspected by duck typing."""


class SavedCalibrator:
    """A fitted calibrator that requires only NumPy. `load` returns it.

    Its input validation and its outputs equal those of the calibrator that was saved. It is
    immutable and starts no threads, so it is thread-safe.

    Each method accepts a batch or a single row. For a single row, the result has no batch axis.
    A row is a scalar, a dict of scores by column name or, after a fit to several columns, a flat
    list. Its segment is a scalar, or a tuple or a dict if the segments have several columns. Its
    features are a dict of scalars.

    Attributes
    ----------
    classes_ : ndarray of shape (k,)
        The class of each column of `predict_proba`, sorted as in scikit-learn.
    score_classes_ : ndarray of shape (k,)
        The class of each column of the scores and of `transform`. For one score per row, it is
        [negative, positive].
    scale_ : str
        The required scale of the scores, such as "probability" or "logit".

    Examples
    --------
    >>> import calibrant as cb
    >>> cal = cb.IsotonicCalibration().fit([0.1] * 4 + [0.9] * 4, [0, 0, 0, 1, 0, 1, 1, 1])
    >>> saved = load(cal.to_bytes())
    >>> saved
    <SavedCalibrator: isotonic on the probability scale, for 2 classes>
    >>> saved.transform(0.9), saved.transform([0.1, 0.9])
    (0.75, array([0.25, 0.75]))
    """

    def __init__(self, model: CalibrationModel) -> None:
        self._model = model
        self.classes_, self.score_classes_ = model.sorted_classes, model.classes
        self.scale_ = model.scale.name

    def __repr__(self) -> str:
        return f"<SavedCalibrator: {self._model.format_summary()}>"

    @overload
    def transform(
        self,
        scores: float,
        groups: Groups = None,
        *,
        features: FeaturesLike | None = None,
        scale: ScaleOption | None = None,
    ) -> float: ...
    @overload
    def transform(
        self,
        scores: ArrayLike,
        groups: Groups = None,
        *,
        features: FeaturesLike | None = None,
        scale: ScaleOption | None = None,
    ) -> np.ndarray: ...
    @overload
    def transform(
        self,
        scores: Mapping[str, float],
        groups: Groups = None,
        *,
        features: FeaturesLike | None = None,
        scale: ScaleOption | None = None,
    ) -> np.ndarray | float: ...
    def transform(
        self,
        scores: Scores,
        groups: Groups = None,
        *,
        features: FeaturesLike | None = None,
        scale: ScaleOption | None = None,
    ) -> np.ndarray | float:
        """Calibrate scores.

        Parameters
        ----------
        scores : array-like, float or dict
            A batch, or one row.
        groups : optional
            The segment of each row, if the calibrator is a `PerGroup`.
        features : data frame or dict, optional
            The feature columns by name, if the calibrator is a `Multicalibration`.
        scale : str, optional
            Pass ``scale_`` to skip the check for a batch that appears to be on another scale.

        Returns
        -------
        ndarray or float
            Probabilities in the shape of `scores`, with a column for each of ``score_classes_``.
            For one score per row, they are those of the positive class.
        """
        return self._apply(
            partial(self._model.predict_probabilities, scale=scale), scores, groups, features
        )

    def predict_proba(
        self,
        scores: Scores,
        groups: Groups = None,
        *,
        features: FeaturesLike | None = None,
        scale: ScaleOption | None = None,
    ) -> np.ndarray:
        """Compute the calibrated probability of each class.

        Parameters
        ----------
        scores, groups, features, scale
            As in `transform`.

        Returns
        -------
        ndarray of shape (n, k), or (k,) for one row
            A column for each of ``classes_``, which are sorted. The positive class may be first.
        """
        return self._apply(
            partial(self._model.predict_sorted_probabilities, scale=scale), scores, groups, features
        )

    def predict(
        self,
        scores: Scores,
        groups: Groups = None,
        *,
        features: FeaturesLike | None = None,
        scale: ScaleOption | None = None,
    ) -> np.ndarray | Label:
        """Predict the most probable class.

        Parameters
        ----------
        scores, groups, features, scale
            As in `transform`.

        Returns
        -------
        ndarray of shape (n,), or a label for one row
            For a `PerLabel`, 1 for each label whose probability exceeds 0.5.
        """
        return self._apply(
            partial(self._model.predict_classes, scale=scale), scores, groups, features
        )

    def _apply(
        self,
        predict: Callable[..., np.ndarray],
        scores: Scores,
        groups: Groups,
        features: FeaturesLike | None,
    ) -> Any:
        """Call `predict` on a batch, or on a single row that is converted to a batch and back."""
        row_batch = self._convert_row_scores(scores)
        with disable_threading():
            if row_batch is None:
                return predict(scores, groups, features=features)
            result = predict(
                row_batch,
                self._convert_row_groups(groups),
                features=_convert_row_features(features),
            )[0]
        return result.item() if isinstance(result, np.generic) else result

    def _convert_row_scores(self, scores: _Input) -> ArrayLike | None:
        """Convert a single row of `scores` to a batch of one row. Return None for a batch."""
        names, column_count = self._model.column_names, self._model.column_count
        is_flat_row = column_count > 1 and _count_dimensions(scores) == 1
        if is_flat_row and not names and _has_named_index(scores):
            names = self._model.sort_columns_by_class(list(scores.index))
        if isinstance(scores, Mapping) or (is_flat_row and names and _has_named_index(scores)):
            values = _select_by_name(scores, names or [None], "scores")
            return values if column_count == 1 else [values]
        if not is_flat_row:
            return np.reshape(scores, 1) if _count_dimensions(scores) == 0 else None
        if len(scores) != column_count:
            raise InvalidInputError(
                f"scores is one row of {len(scores)} values, but this calibrator was fitted to "
                f"{column_count} columns; pass a batch as a 2D array, such as [[0.2], [0.7]]"
            )
        return as_float_array(scores, "scores")[None]

    def _convert_row_groups(self, groups: Groups) -> Groups:
        """Convert the segment of a single row to a batch of one row, unless it already is one."""
        segments = self._model.segments
        if segments is None or groups is None:
            return groups
        if isinstance(groups, Mapping):
            return [_select_by_name(groups, segments.by, "groups")]
        return groups if len(segments.by) == 1 and _count_dimensions(groups) == 1 else [groups]


def _convert_row_features(features: _Input) -> FeaturesLike | None:
    """Convert the `features` of a single row to a table, unless they already are one."""
    if isinstance(features, Mapping) or (
        _count_dimensions(features) == 1 and _has_named_index(features)
    ):
        return {
            name: [value] if _count_dimensions(value) == 0 else value
            for name, value in features.items()
        }
    is_flat_row = _count_dimensions(features) == 1 and not any(
        isinstance(item, Mapping) for item in features
    )
    return [list(features)] if is_flat_row else features


def _count_dimensions(data: _Input) -> int:
    """Count the dimensions of `data` without converting a whole batch to an array."""
    if isinstance(data, list | tuple):
        return 1 + (_count_dimensions(data[0]) if data else 0)
    return len(data.shape) if hasattr(data, "shape") else np.ndim(data)


def _has_named_index(row: _Input) -> bool:
    """Return whether `row` is a pandas Series whose index is not 0, 1, 2, ..."""
    return hasattr(row, "iloc") and list(row.index) != list(range(len(row)))


def _select_by_name(row: _Input, names: Sequence[Label], parameter_name: str) -> list[object]:
    """Return the values of the dict or Series `row` in the order of `names`."""
    if None in names:
        raise InvalidInputError(
            f"{parameter_name} has named values, but the calibrator was fitted without column "
            "names; pass the values in the fitted order, without names"
        )
    if missing_names := [name for name in names if name not in row]:
        raise InvalidInputError(
            f"{parameter_name} lacks {format_list(missing_names)}; got the keys "
            f"{format_list(list(row.keys()))}"
        )
    return [row[name] for name in names]


def load(source: FilePath | bytes) -> SavedCalibrator:
    """Load any saved calibrator, importing only NumPy. The file is validated, and no code runs.

    Parameters
    ----------
    source : path or bytes
        A file that ``save`` or ``calibrant fit`` wrote, or its content.

    Returns
    -------
    SavedCalibrator

    Examples
    --------
    >>> import calibrant as cb
    >>> data = cb.PlattScaling().fit([0.1] * 4 + [0.9] * 4, [0, 0, 0, 1, 0, 1, 1, 1]).to_bytes()
    >>> round(load(data).transform(0.9), 3)
    0.667
    """
    return SavedCalibrator(document.load(source, CalibrationModel.from_dict))
