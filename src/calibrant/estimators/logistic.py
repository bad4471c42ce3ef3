"""Parametric calibrators: temperature, Platt, intercept and beta calibration."""

from dataclasses import dataclass
from typing import Literal, cast

import numpy as np

from calibrant.estimators.base import Calibrator, to_scalar_or_array
from calibrant.formatting.docstrings import fill_docstring
from calibrant.maps import LogisticMap, SoftmaxMap
from calibrant.maps.wrappers import get_prior_shift
from calibrant.methods.logistic import BetaMethod, InterceptMethod, PlattMethod
from calibrant.methods.temperature import TemperatureMethod


@fill_docstring
@dataclass(eq=False, repr=False)
class TemperatureScaling(Calibrator, method_class=TemperatureMethod):
    """Temperature scaling: softmax(z / T) with T > 0, which preserves each row's top class.

    z is ln p for probabilities, and the raw score for other scales. Guo, Pleiss, Sun and Weinberger
    (2017), "On calibration of modern neural networks", PMLR 70. If every label has its row's top
    score, the likelihood has no maximum, so 1 / (n + 2) of each label is moved to the runner-up.

    Parameters
    ----------
    method : {"nll", "ece"}, default "nll"
        Minimize log loss, or the 10-bin expected calibration error. "ece" searches within a factor
        of 4 of the "nll" temperature, because a constant forecast can have zero calibration error.
    max_iter : int, default 100
        The maximum number of Newton iterations.
    {scale}
    {pos_label, classes}

    Attributes
    ----------
    temperature_ : float
        The temperature T.
    intercept_ : float or ndarray
        The offset that `with_prior` adds to z / T, or 0.
    {fitted}

    Examples
    --------
    >>> cal = TemperatureScaling().fit([0.9] * 4 + [0.1] * 4, [1, 1, 1, 0, 0, 0, 0, 1])
    >>> round(cal.temperature_, 6)
    2.0
    """

    method: Literal["nll", "ece"] = "nll"
    max_iter: int = 100

    @property
    def temperature_(self) -> float:
        """The temperature T, which is above 1 if the scores were overconfident."""
        return 1 / float(cast(LogisticMap | SoftmaxMap, self.map_.base_map).slope)

    @property
    def intercept_(self) -> float | np.ndarray:
        """The offset that `with_prior` adds to z / T; one per class for more than two classes."""
        shift = get_prior_shift(self.map_)
        if shift is None:
            return 0.0 if self.map_.is_binary else np.zeros(len(self.classes_))
        return to_scalar_or_array(shift)


@fill_docstring
@dataclass(eq=False, repr=False)
class PlattScaling(Calibrator, method_class=PlattMethod):
    """Platt scaling: sigmoid(A z + B).

    z is the logit of a probability, and the raw score for other scales. Platt (1999),
    "Probabilistic outputs for support vector machines".

    Parameters
    ----------
    prior_correction : bool, default True
        Use the targets (n₊ + 1) / (n₊ + 2) and 1 / (n₋ + 2) instead of 1 and 0. Separable classes
        always use these targets, since the maximum likelihood estimate is otherwise infinite.
    max_iter : int, default 100
        The maximum number of Newton iterations.
    {scale}
    {pos_label, classes}

    Attributes
    ----------
    A_, B_ : float or ndarray
        The slope and the intercept.
    {fitted}

    Examples
    --------
    >>> cal = PlattScaling().fit([0.1] * 4 + [0.9] * 4, [0, 0, 0, 1, 0, 1, 1, 1])
    >>> cal.transform([0.1, 0.9]).round(3)
    array([0.333, 0.667])
    """

    prior_correction: bool = True
    max_iter: int = 100

    @property
    def A_(self) -> float | np.ndarray:
        """The slope; one per class for more than two classes."""
        return to_scalar_or_array(self._shifted_base_map.slope)

    @property
    def B_(self) -> float | np.ndarray:
        """The intercept; one per class for more than two classes."""
        return to_scalar_or_array(self._shifted_base_map.intercept)


@fill_docstring
class InterceptShift(Calibrator, method_class=InterceptMethod):
    """Intercept-only logistic recalibration: sigmoid(z + b), where z is the logit.

    This is recalibration in the large (Steyerberg et al., 2004, doi:10.1002/sim.1844). The mean
    calibrated probability of the calibration set equals its event rate.

    Parameters
    ----------
    {scale}
        This method does not support "score".
    {pos_label, classes}

    Attributes
    ----------
    intercept_ : float or ndarray
        The intercept b.
    {fitted}

    Examples
    --------
    >>> cal = InterceptShift().fit([0.5] * 4, [0, 0, 0, 1])
    >>> cal.transform([0.5, 0.75]).round(3)
    array([0.25, 0.5 ])
    """

    @property
    def intercept_(self) -> float | np.ndarray:
        """The intercept b; one per class for more than two classes."""
        return to_scalar_or_array(self._shifted_base_map.intercept)


@fill_docstring
@dataclass(eq=False, repr=False)
class BetaCalibration(Calibrator, method_class=BetaMethod):
    """Beta calibration: sigmoid(a (m ln p − (1 − m) ln(1 − p)) + b), with a ≥ 0 and m in [0, 1].

    Kull, Silva Filho and Flach (2017), "Beta calibration", PMLR 54. Separable classes are fitted to
    Platt's corrected targets, since the maximum likelihood estimate is otherwise infinite.

    Parameters
    ----------
    parameters : {"abm", "full"}, default "abm"
        "full" rescales the curve to a fitted range [``floor_``, ``ceiling_``], to model label noise
        that persists at extreme scores.
    {scale}
        This method accepts logits only with an explicit ``scale="logit"``.
    {pos_label, classes}

    Attributes
    ----------
    a_, b_, m_, floor_, ceiling_ : float or ndarray
        The fitted parameters, with one value per class for more than two classes.
    {fitted}

    Examples
    --------
    >>> cal = BetaCalibration().fit([0.1] * 4 + [0.9] * 4, [0, 0, 0, 1, 0, 1, 1, 1])
    >>> cal.transform([0.1, 0.9]).round(3)
    array([0.25, 0.75])
    """

    parameters: Literal["abm", "full"] = "abm"

    @property
    def a_(self) -> float | np.ndarray:
        """The total slope a; one per class for more than two classes."""
        return to_scalar_or_array(
            self._shifted_base_map.left_slope + self._shifted_base_map.right_slope
        )

    @property
    def b_(self) -> float | np.ndarray:
        """The intercept b."""
        return to_scalar_or_array(self._shifted_base_map.intercept)

    @property
    def m_(self) -> float | np.ndarray:
        """The proportion m of the slope that applies to ln p, or 0.5 if the slope is 0."""
        is_constant = self.a_ == 0
        return to_scalar_or_array(
            (self._shifted_base_map.left_slope + 0.5 * is_constant) / (self.a_ + is_constant)
        )

    @property
    def floor_(self) -> float | np.ndarray:
        """The minimum probability; 0 for "abm"."""
        return to_scalar_or_array(self._shifted_base_map.floor)

    @property
    def ceiling_(self) -> float | np.ndarray:
        """The maximum probability; 1 for "abm"."""
        return to_scalar_or_array(self._shifted_base_map.ceiling)
