"""Calibration maps: fitted parameter arrays and the function that applies them to scores.

`calibrant.runtime.schema` defines their saved keys.
"""

from calibrant.maps.adjusted_softmax import AdjustedSoftmaxMap
from calibrant.maps.affine import AffineSoftmaxMap, BinaryAffineMap
from calibrant.maps.base import (
    BinaryMap,
    CalibrationMap,
    compute_calibrated_logits,
    compute_calibrated_probabilities,
)
from calibrant.maps.logistic import BetaMap, LogisticMap
from calibrant.maps.multiclass import OneVsRestMap, SoftmaxMap
from calibrant.maps.piecewise import (
    HistogramMap,
    IntervalStepFunction,
    LogitSpline,
    PiecewiseLinear,
    StepFunction,
)
from calibrant.maps.wrappers import FeatureCorrectionMap, PerLabelMap, PerSegmentMap

__all__ = [
    "AdjustedSoftmaxMap",
    "AffineSoftmaxMap",
    "BetaMap",
    "BinaryAffineMap",
    "BinaryMap",
    "CalibrationMap",
    "FeatureCorrectionMap",
    "HistogramMap",
    "IntervalStepFunction",
    "LogisticMap",
    "LogitSpline",
    "OneVsRestMap",
    "PerLabelMap",
    "PerSegmentMap",
    "PiecewiseLinear",
    "SoftmaxMap",
    "StepFunction",
    "compute_calibrated_logits",
    "compute_calibrated_probabilities",
]
