"""The scikit-learn meta-estimator, `CalibratedClassifier`."""

from calibrant.estimators.classifier import CalibratedClassifier

__all__ = ["CalibratedClassifier"]
