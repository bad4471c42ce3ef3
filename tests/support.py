"""Synthetic data, calibrator factories and parametrization marks that many tests use."""

import sys
from importlib import import_module
from importlib.util import find_spec

import numpy as np
import pytest
from scipy.special import expit, softmax

import calibrant as cb
from calibrant.estimators.registry import CALIBRATOR_REGISTRY
from calibrant.methods.registry import METHOD_REGISTRY
from calibrant.validation import validators

# METHOD_REGISTRY omits OnlineCalibration, which has its own tests.
CALIBRATOR_CLASSES = {name: CALIBRATOR_REGISTRY[name] for name in METHOD_REGISTRY}


def import_onnxruntime():
    """Return onnxruntime. Skip only on a Python version for which it has no build."""
    if sys.version_info >= (3, 15) and find_spec("onnxruntime") is None:
        pytest.skip("onnxruntime has no build for this Python version", allow_module_level=True)
    return import_module("onnxruntime")


def read_sample(scores, y, sample_weight=None, counts=None, **options):
    """Validate the inputs, and return them as a `Sample`."""
    return validators.validate_input(
        scores, y, sample_weight, counts, validators.InputOptions(**options)
    )


def make_binary_data(n_rows=400, seed=0):
    """Return overconfident probabilities and binary labels."""
    rng = np.random.default_rng(seed)
    z = rng.normal(-0.3, 2, n_rows)
    return expit(z), (rng.random(n_rows) < expit(0.6 * z + 0.3)).astype(int)


def make_multiclass_data(n_rows=400, n_classes=4, seed=0):
    """Return overconfident probabilities of shape (n_rows, n_classes), and class indices."""
    rng = np.random.default_rng(seed)
    z = rng.normal(0, 2, (n_rows, n_classes))
    return softmax(z, axis=1), (0.6 * z + rng.gumbel(size=(n_rows, n_classes))).argmax(axis=1)


_VARIANT_FACTORIES = {
    "temperature-ece": lambda **options: cb.TemperatureScaling("ece", **options),
    "platt-no-prior-correction": lambda **options: cb.PlattScaling(False, **options),
    "beta-full": lambda **options: cb.BetaCalibration("full", **options),
    "histogram-quantile": lambda **options: cb.HistogramBinning(7, "quantile", **options),
}
CALIBRATOR_FACTORIES = CALIBRATOR_CLASSES | _VARIANT_FACTORIES

parametrize_methods = pytest.mark.parametrize(
    "make_calibrator", CALIBRATOR_FACTORIES.values(), ids=CALIBRATOR_FACTORIES
)
parametrize_tasks = pytest.mark.parametrize("make_data", [make_binary_data, make_multiclass_data])
