"""Vector scaling, matrix scaling and Dirichlet calibration."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from calibrant.estimators.base import Calibrator, to_scalar_or_array
from calibrant.formatting.docstrings import fill_docstring
from calibrant.maps import BinaryAffineMap
from calibrant.methods.affine import DirichletMethod, MatrixMethod, VectorMethod


@dataclass(eq=False, repr=False)
class _AffineCalibrator(Calibrator):
    """The parameter and the fitted attributes of the calibrators that fit softmax(W z + b)."""

    penalty: float | Literal["auto"] = "auto"

    @property
    def coef_(self) -> float | np.ndarray:
        """The weights W, or their diagonal for vector scaling. For two classes, the slope(s)."""
        base_map = self._shifted_base_map
        if isinstance(base_map, BinaryAffineMap):
            return np.array([-base_map.right_slope, base_map.left_slope])
        return to_scalar_or_array(base_map.slope if self.map_.is_binary else base_map.weights)

    @property
    def intercept_(self) -> float | np.ndarray:
        """The biases b. For two classes, the intercept of the logit."""
        return to_scalar_or_array(
            self._shifted_base_map.intercept
            if self.map_.is_binary
            else self._shifted_base_map.biases
        )


@fill_docstring
class VectorScaling(_AffineCalibrator, method_class=VectorMethod):
    """Vector scaling: softmax(w ⊙ z + b), regularized towards temperature scaling.

    z is ln p for probabilities, and the raw score for other scales. Guo, Pleiss, Sun and Weinberger
    (2017), "On calibration of modern neural networks", PMLR 70.

    Parameters
    ----------
    penalty : "auto" or float, default "auto"
        The L2 penalty. "auto" estimates one for the slopes and one for the biases from the data.
        A number λ adds λ / 2 times the squared coefficients of the centered z / T to the summed
        log loss. 0 is the paper's method, and a large λ approaches temperature scaling.
    {scale}
    {pos_label, classes}

    Attributes
    ----------
    coef_, intercept_ : ndarray or float
        The weights and the biases.
    {fitted}

    Examples
    --------
    >>> cal = VectorScaling(penalty=0).fit([[0.5, 0.3, 0.2]] * 4, [0, 1, 2, 2])
    >>> cal.transform([[0.5, 0.3, 0.2]]).round(3)
    array([[0.25, 0.25, 0.5 ]])
    """


@fill_docstring
class MatrixScaling(_AffineCalibrator, method_class=MatrixMethod):
    """Matrix scaling: softmax(W z + b), regularized towards temperature scaling.

    z is ln p for probabilities, and the raw score for other scales. Guo, Pleiss, Sun and Weinberger
    (2017), "On calibration of modern neural networks", PMLR 70. Above 161 classes, W is a diagonal
    plus a matrix on the leading principal axes of z (64 axes for 1,000 classes).

    Parameters
    ----------
    penalty : "auto" or float, default "auto"
        As in `VectorScaling`. "auto" estimates a third penalty, for the matrix.
    {scale}
    {pos_label, classes}

    Attributes
    ----------
    coef_, intercept_ : ndarray or float
        The weights and the biases.
    {fitted}

    Examples
    --------
    The model confuses its second and third classes:

    >>> logits = [[2, 0, 0], [0, 2, 0], [0, 0, 2]]
    >>> MatrixScaling(classes=[0, 1, 2]).fit(logits * 20, [0, 2, 1] * 20).predict(logits)
    array([0, 2, 1])
    """


@fill_docstring
class DirichletCalibration(_AffineCalibrator, method_class=DirichletMethod):
    """Dirichlet calibration: softmax(W ln p + b), regularized towards temperature scaling.

    This is `MatrixScaling` of log probabilities, so it is invariant to adding a constant to a row
    of logits. For two classes it is beta calibration, with slopes of either sign. Kull et al.
    (2019), "Beyond temperature scaling: obtaining well-calibrated multiclass probabilities with
    Dirichlet calibration", NeurIPS 32.

    Parameters
    ----------
    penalty : "auto" or float, default "auto"
        As in `MatrixScaling`.
    {scale}
    {pos_label, classes}

    Attributes
    ----------
    coef_, intercept_ : ndarray or float
        The weights and the biases.
    {fitted}

    Examples
    --------
    >>> p = [[0.8, 0.1, 0.1]] * 4 + [[0.1, 0.8, 0.1]] * 4
    >>> cal = DirichletCalibration(penalty=0).fit(p, [0, 0, 1, 2, 0, 1, 2, 2])
    >>> cal.transform([[0.1, 0.8, 0.1]]).round(3)
    array([[0.25, 0.25, 0.5 ]])
    """
