"""Import probmetrics 1.3.0 on the current torch, scikit-learn and NumPy.

The patches do not change the computation of any benchmarked calibrator.
"""

import sys
from importlib import import_module
from types import SimpleNamespace
from unittest.mock import patch

import torch
from sklearn import linear_model
from sklearn.linear_model import LogisticRegression


def make_njit_stub(function=None, **options):
    """Replace numba.njit. Only the SAGA solvers use it, and no default calibrator calls them."""

    def raise_error(*args, **kwargs):
        raise RuntimeError("this probmetrics solver needs numba, which requires NumPy < 2.6")

    return raise_error if function else make_njit_stub


def create_logistic_regression(*, penalty="l2", **options):
    """Translate penalty=None to alpha=0, its equivalent in scikit-learn 1.10."""
    return LogisticRegression(**options, **({"alpha": 0} if penalty is None else {}))


# torch 2.16 has no torch.jit.script. pytorch-minimize applies it to code that BFGS does not run.
sys.modules["numba"] = SimpleNamespace(njit=make_njit_stub)
with patch.object(torch.jit, "script", lambda function: function, create=True):
    calibrators = import_module("probmetrics.calibrators")
del sys.modules["numba"]
linear_model.LogisticRegression = create_logistic_regression  # probmetrics imports it in each fit

get_calibrator = calibrators.get_calibrator
ETSCalibrator = calibrators.temperature_scaling.ETSCalibrator
VectorScalingCalibrator = calibrators.logistic.VectorScalingCalibrator
