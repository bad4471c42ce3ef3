"""Metrics that evaluate predicted probabilities against observed outcomes.

Each takes ``(y, p)``: labels in any form that a calibrator accepts, and probabilities of shape
(n,), (n, 1), (n, 2) or (n, k). ``sample_weight``, ``counts``, ``pos_label`` and ``classes`` have
the same meaning as in ``fit``.
"""

# CONTRIBUTING.md has the steps to add a metric.

from calibrant.metrics.calibration_errors import (
    expected_calibration_error,
    maximum_calibration_error,
    smooth_calibration_error,
)
from calibrant.metrics.decomposition import Decomposition, decompose
from calibrant.metrics.scoring_rules import brier_score, log_loss

__all__ = [
    "Decomposition",
    "brier_score",
    "decompose",
    "expected_calibration_error",
    "log_loss",
    "maximum_calibration_error",
    "smooth_calibration_error",
]
