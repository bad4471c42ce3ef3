"""The registry of calibration methods. ``--help`` reads it, so each method is imported lazily."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from calibrant.methods.base import CalibrationMethod

METHOD_REGISTRY = {
    "auto": "auto.AutoMethod",
    "temperature": "temperature.TemperatureMethod",
    "platt": "logistic.PlattMethod",
    "intercept": "logistic.InterceptMethod",
    "beta": "logistic.BetaMethod",
    "isotonic": "nonparametric.IsotonicMethod",
    "histogram": "nonparametric.HistogramMethod",
    "bbq": "nonparametric.BayesianBinningMethod",
    "venn-abers": "nonparametric.VennAbersMethod",
    "vector": "affine.VectorMethod",
    "matrix": "affine.MatrixMethod",
    "dirichlet": "affine.DirichletMethod",
}
"""The module and class of each method, by its name in saved files and on the command line."""


def get_method_class(name: str) -> type[CalibrationMethod]:
    """Import and return the class that is registered as `name` in `METHOD_REGISTRY`."""
    module_name, _, class_name = METHOD_REGISTRY[name].rpartition(".")
    return getattr(import_module(f"calibrant.methods.{module_name}"), class_name)
