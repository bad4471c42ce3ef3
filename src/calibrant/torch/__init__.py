"""Scalers: torch modules that run a model and return calibrated logits."""

from calibrant.validation.errors import import_extra

import_extra("torch", "torch")

from calibrant.torch.base import Scaler  # noqa: E402
from calibrant.torch.metric import CalibrationError  # noqa: E402
from calibrant.torch.scalers import (  # noqa: E402
    AutoScaler,
    BBQScaler,
    DirichletScaler,
    HistogramBinningScaler,
    IsotonicRegressionScaler,
    MatrixScaler,
    TemperatureScaler,
    VectorScaler,
)

__all__ = [
    "AutoScaler",
    "BBQScaler",
    "CalibrationError",
    "DirichletScaler",
    "HistogramBinningScaler",
    "IsotonicRegressionScaler",
    "MatrixScaler",
    "Scaler",
    "TemperatureScaler",
    "VectorScaler",
]
