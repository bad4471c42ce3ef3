"""A `Scaler` subclass for each calibration method."""

from typing import ClassVar, Literal, TypedDict, Unpack, cast

import numpy as np
import torch
from torch import Tensor, nn

from calibrant.estimators.affine import DirichletCalibration, MatrixScaling, VectorScaling
from calibrant.estimators.auto import AutoCalibration
from calibrant.estimators.base import Calibrator
from calibrant.estimators.logistic import TemperatureScaling
from calibrant.estimators.nonparametric import (
    BayesianBinning,
    HistogramBinning,
    IsotonicCalibration,
)
from calibrant.exceptions import InvalidParameterError
from calibrant.formatting.docstrings import fill_docstring
from calibrant.torch.base import DEFAULT_TABULAR_EPS, Scaler
from calibrant.torch.input_checks import TensorScale
from calibrant.torch.shapes import ClassAxis

Device = torch.device | str | None


class RowOptions(TypedDict, total=False):
    """The keyword arguments of `Scaler` that control how batches are converted to rows."""

    class_axis: ClassAxis
    ignore_index: int
    multilabel: bool | None
    max_rows: int | None
    scale: TensorScale


class ScalerOptions(RowOptions, total=False):
    """All keyword arguments of `Scaler`."""

    eps: float | None
    device: Device


@fill_docstring
class AutoScaler(Scaler):
    """Apply `AutoCalibration` to a model's logits.

    Parameters
    ----------
    {model}
    keep_top_class : bool, default False
        If True, calibration never changes the predicted class.
    {scaler options}

    Examples
    --------
    >>> AutoScaler(nn.Linear(8, 3)).calibrator
    AutoCalibration()
    """

    def __init__(
        self,
        model: nn.Module | None = None,
        *,
        keep_top_class: bool = False,
        **options: Unpack[ScalerOptions],
    ) -> None:
        super().__init__(AutoCalibration(keep_top_class=keep_top_class), model, **options)


@fill_docstring
class TemperatureScaler(Scaler):
    """Apply `TemperatureScaling` to a model's logits: z / T.

    Parameters
    ----------
    {model}
    method : {"nll", "ece"}, default "nll"
        The objective to minimize: log loss, or expected calibration error.
    max_iter : int, default 100
        The maximum number of Newton iterations.
    {scaler options}

    Examples
    --------
    >>> batch = torch.tensor([[0.0, 2.0]] * 4), torch.tensor([1, 1, 1, 0])
    >>> TemperatureScaler().fit([batch]).temperature
    [tensor([1.8205])]
    """

    def __init__(
        self,
        model: nn.Module | None = None,
        *,
        method: Literal["nll", "ece"] = "nll",
        max_iter: int = 100,
        **options: Unpack[ScalerOptions],
    ) -> None:
        super().__init__(TemperatureScaling(method, max_iter), model, **options)

    @property
    def inv_temperature(self) -> list[Tensor]:
        """The inverse temperature 1 / T, as a list of one tensor."""
        slope = self.calibrator_._shifted_base_map.slope
        return [
            torch.tensor(slope, device=self._device_buffer.device, dtype=torch.float32).reshape(-1)
        ]

    @property
    def temperature(self) -> list[Tensor]:
        """The temperature T, as a list of one tensor, with one entry per label if multilabel."""
        return [1 / self.inv_temperature[0]]


@fill_docstring
class IsotonicRegressionScaler(Scaler):
    """Apply `IsotonicCalibration` to each class's log odds, clipped to [eps, 1 − eps].

    Parameters
    ----------
    {model}
    {eps, device}
    {scaler options}

    Examples
    --------
    >>> batch = torch.tensor([1.0, 1.0, 4.0, 4.0, 4.0]), torch.tensor([0, 1, 0, 1, 1])
    >>> IsotonicRegressionScaler().fit([batch])(torch.tensor([1.0, 4.0])).sigmoid()
    tensor([0.5000, 0.6667])
    """

    def __init__(
        self,
        model: nn.Module | None = None,
        eps: float = DEFAULT_TABULAR_EPS,
        device: Device = None,
        **options: Unpack[RowOptions],
    ) -> None:
        super().__init__(IsotonicCalibration(), model, eps, device, **options)


@fill_docstring
class HistogramBinningScaler(Scaler):
    """Apply `HistogramBinning` to each class's probability, clipped to [eps, 1 − eps].

    Parameters
    ----------
    {model}
    num_bins : int, default 15
        The number of equal-width bins.
    {eps, device}
    {scaler options}

    Examples
    --------
    >>> batch = torch.tensor([-2.0, -1.0, 1.0, 2.0]), torch.tensor([0, 1, 1, 1])
    >>> HistogramBinningScaler(num_bins=2).fit([batch])(torch.tensor([-3.0])).sigmoid()
    tensor([0.5000])
    """

    def __init__(
        self,
        model: nn.Module | None = None,
        num_bins: int = 15,
        eps: float = DEFAULT_TABULAR_EPS,
        device: Device = None,
        **options: Unpack[RowOptions],
    ) -> None:
        super().__init__(HistogramBinning(num_bins), model, eps, device, **options)
        self.num_bins = num_bins


@fill_docstring
class BBQScaler(Scaler):
    """Apply `BayesianBinning` to each class's probability, clipped to [eps, 1 − eps].

    Parameters
    ----------
    {model}
    max_bins : int, default 15
        The maximum number of bins among the averaged binnings.
    {eps, device}
    {scaler options}

    Examples
    --------
    >>> BBQScaler(max_bins=10).calibrator.max_bins
    10
    """

    def __init__(
        self,
        model: nn.Module | None = None,
        max_bins: int = 15,
        *,
        eps: float = DEFAULT_TABULAR_EPS,
        device: Device = None,
        **options: Unpack[RowOptions],
    ) -> None:
        super().__init__(BayesianBinning(max_bins=max_bins), model, eps, device, **options)
        self.max_bins = max_bins


class _PerClassScaler(Scaler):
    """Base class of scalers whose first argument is either `num_classes` or the model."""

    _calibrator_class: ClassVar[type[VectorScaling | MatrixScaling | DirichletCalibration]]

    def __init__(
        self,
        num_classes: int | nn.Module | None = None,
        model: nn.Module | None = None,
        *,
        penalty: float | Literal["auto"] = "auto",
        **options: Unpack[ScalerOptions],
    ) -> None:
        if callable(num_classes):
            num_classes, model = None, num_classes
        super().__init__(self._calibrator_class(penalty=penalty), model, **options)
        self._expected_class_count = cast(int | None, num_classes)

    def _fit_calibrator(
        self, logits: np.ndarray, labels: np.ndarray, has_ignored_rows: bool
    ) -> Calibrator:
        expected_count = self._expected_class_count
        if expected_count is not None and max(expected_count, 2) != max(logits.shape[1], 2):
            raise InvalidParameterError(
                f"num_classes={expected_count}, but the logits have {logits.shape[1]} classes; "
                "correct or omit num_classes"
            )
        return super()._fit_calibrator(logits, labels, has_ignored_rows)


@fill_docstring
class VectorScaler(_PerClassScaler):
    """Apply `VectorScaling` to a model's logits: a slope and a bias for each class.

    Parameters
    ----------
    num_classes : int, optional
        Validated against the logits. The model may be passed in this position instead.
    {model}
    penalty : "auto" or float, default "auto"
        The strength of the shrinkage towards temperature scaling.
    {scaler options}

    Examples
    --------
    >>> VectorScaler(num_classes=3, model=nn.Linear(8, 3)).calibrator
    VectorScaling()
    """

    _calibrator_class = VectorScaling


@fill_docstring
class MatrixScaler(_PerClassScaler):
    """Apply `MatrixScaling` to a model's logits: W z + b.

    Parameters
    ----------
    num_classes : int, optional
        Validated against the logits. The model may be passed in this position instead.
    {model}
    penalty : "auto" or float, default "auto"
        The strength of the shrinkage towards temperature scaling.
    {scaler options}

    Examples
    --------
    >>> MatrixScaler(num_classes=3, model=nn.Linear(8, 3)).calibrator
    MatrixScaling()
    """

    _calibrator_class = MatrixScaling


@fill_docstring
class DirichletScaler(_PerClassScaler):
    """Apply `DirichletCalibration` to a model's logits: W ln softmax(z) + b.

    Parameters
    ----------
    num_classes : int, optional
        Validated against the logits. The model may be passed in this position instead.
    {model}
    penalty : "auto" or float, default "auto"
        The strength of the shrinkage towards temperature scaling.
    {scaler options}

    Examples
    --------
    >>> DirichletScaler(num_classes=3, model=nn.Linear(8, 3)).calibrator
    DirichletCalibration()
    """

    _calibrator_class = DirichletCalibration
