"""Turn a classifier's scores into probabilities that can be trusted.

Public names are imported on first use, so that ``import calibrant`` imports no array library.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from calibrant import exceptions as exceptions
    from calibrant import metrics as metrics
    from calibrant import plot as plot
    from calibrant import runtime as runtime
    from calibrant import torch as torch
    from calibrant.auditing.api import audit as audit
    from calibrant.auditing.result import Audit as Audit
    from calibrant.auditing.result import AuditSegment as AuditSegment
    from calibrant.comparison.api import compare as compare
    from calibrant.comparison.result import Comparison as Comparison
    from calibrant.comparison.result import MethodResult as MethodResult
    from calibrant.decisions.abstention import Abstention as Abstention
    from calibrant.decisions.abstention import abstention as abstention
    from calibrant.decisions.backtests import Backtest as Backtest
    from calibrant.decisions.backtests import Grade as Grade
    from calibrant.decisions.backtests import backtest as backtest
    from calibrant.decisions.decision_curves import DecisionCurve as DecisionCurve
    from calibrant.decisions.decision_curves import DecisionCurves as DecisionCurves
    from calibrant.decisions.decision_curves import decision_curve as decision_curve
    from calibrant.decisions.sample_size import SampleSizeCriterion as SampleSizeCriterion
    from calibrant.decisions.sample_size import SampleSizePlan as SampleSizePlan
    from calibrant.decisions.sample_size import plan_sample_size as plan_sample_size
    from calibrant.diagnosis.api import diagnose as diagnose
    from calibrant.diagnosis.classical_tests import HypothesisTest as HypothesisTest
    from calibrant.diagnosis.result import Diagnosis as Diagnosis
    from calibrant.diagnosis.side_by_side.differences import Difference as Difference
    from calibrant.diagnosis.side_by_side.result import SideBySide as SideBySide
    from calibrant.diagnosis.significance import Stretch as Stretch
    from calibrant.diagnosis.statistics import Pooled as Pooled
    from calibrant.estimators.affine import DirichletCalibration as DirichletCalibration
    from calibrant.estimators.affine import MatrixScaling as MatrixScaling
    from calibrant.estimators.affine import VectorScaling as VectorScaling
    from calibrant.estimators.auto import AutoCalibration as AutoCalibration
    from calibrant.estimators.base import Calibrator as Calibrator
    from calibrant.estimators.logistic import BetaCalibration as BetaCalibration
    from calibrant.estimators.logistic import InterceptShift as InterceptShift
    from calibrant.estimators.logistic import PlattScaling as PlattScaling
    from calibrant.estimators.logistic import TemperatureScaling as TemperatureScaling
    from calibrant.estimators.multicalibration import Multicalibration as Multicalibration
    from calibrant.estimators.nonparametric import BayesianBinning as BayesianBinning
    from calibrant.estimators.nonparametric import HistogramBinning as HistogramBinning
    from calibrant.estimators.nonparametric import IsotonicCalibration as IsotonicCalibration
    from calibrant.estimators.nonparametric import IsotonicCurve as IsotonicCurve
    from calibrant.estimators.nonparametric import VennAbers as VennAbers
    from calibrant.estimators.online import OnlineCalibration as OnlineCalibration
    from calibrant.estimators.registry import load as load
    from calibrant.estimators.wrappers import PerGroup as PerGroup
    from calibrant.estimators.wrappers import PerLabel as PerLabel
    from calibrant.formatting.follow_up import FollowUpSummary as FollowUpSummary
    from calibrant.frames.summary.api import summarize as summarize
    from calibrant.frames.summary.result import Summary as Summary
    from calibrant.frames.summary.row_sample import RowSample as RowSample
    from calibrant.metrics import Decomposition as Decomposition
    from calibrant.monitoring.alarm import Alarm as Alarm
    from calibrant.monitoring.api import monitor as monitor
    from calibrant.monitoring.cohorts import Cohort as Cohort
    from calibrant.monitoring.cohorts import VintageCurves as VintageCurves
    from calibrant.monitoring.result import Monitor as Monitor
    from calibrant.monitoring.result import Period as Period
    from calibrant.sklearn import CalibratedClassifier as CalibratedClassifier
    from calibrant.stats.intervals import Estimate as Estimate
    from calibrant.validation.time_to_event import TimeToEvent as TimeToEvent

__version__ = "0.1.0"

_SUBMODULES = ("metrics", "plot", "runtime")
_NAMES_BY_MODULE = {
    "auditing.api": ["audit"],
    "auditing.result": ["Audit", "AuditSegment"],
    "comparison.api": ["compare"],
    "comparison.result": ["Comparison", "MethodResult"],
    "decisions.abstention": ["Abstention", "abstention"],
    "decisions.backtests": ["Backtest", "Grade", "backtest"],
    "decisions.decision_curves": ["DecisionCurve", "DecisionCurves", "decision_curve"],
    "decisions.sample_size": ["SampleSizeCriterion", "SampleSizePlan", "plan_sample_size"],
    "diagnosis.api": ["diagnose"],
    "diagnosis.result": ["Diagnosis"],
    "diagnosis.classical_tests": ["HypothesisTest"],
    "diagnosis.side_by_side.differences": ["Difference"],
    "diagnosis.side_by_side.result": ["SideBySide"],
    "diagnosis.significance": ["Stretch"],
    "diagnosis.statistics": ["Pooled"],
    "estimators.affine": ["DirichletCalibration", "MatrixScaling", "VectorScaling"],
    "estimators.auto": ["AutoCalibration"],
    "estimators.base": ["Calibrator"],
    "estimators.logistic": [
        "BetaCalibration",
        "InterceptShift",
        "PlattScaling",
        "TemperatureScaling",
    ],
    "estimators.multicalibration": ["Multicalibration"],
    "estimators.nonparametric": [
        "BayesianBinning",
        "HistogramBinning",
        "IsotonicCalibration",
        "IsotonicCurve",
        "VennAbers",
    ],
    "estimators.online": ["OnlineCalibration"],
    "estimators.registry": ["load"],
    "estimators.wrappers": ["PerGroup", "PerLabel"],
    "formatting.follow_up": ["FollowUpSummary"],
    "frames.summary.api": ["summarize"],
    "frames.summary.result": ["Summary"],
    "frames.summary.row_sample": ["RowSample"],
    "metrics": ["Decomposition"],
    "monitoring.alarm": ["Alarm"],
    "monitoring.api": ["monitor"],
    "monitoring.cohorts": ["Cohort", "VintageCurves"],
    "monitoring.result": ["Monitor", "Period"],
    "sklearn": ["CalibratedClassifier"],
    "stats.intervals": ["Estimate"],
    "validation.time_to_event": ["TimeToEvent"],
}
_MODULE_BY_NAME = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}

if not TYPE_CHECKING:  # a type checker would accept any attribute if it saw __getattr__
    __all__ = sorted([*_MODULE_BY_NAME, *_SUBMODULES])

    def __getattr__(name: str) -> object:
        if name in (*_SUBMODULES, "exceptions", "torch"):
            return import_module(f"{__name__}.{name}")
        if name not in _MODULE_BY_NAME:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = getattr(import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return __all__
