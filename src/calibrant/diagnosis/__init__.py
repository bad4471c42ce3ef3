"""Calibration diagnostics: estimates of miscalibration, confidence intervals and tests."""
