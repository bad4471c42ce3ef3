"""Calibration monitoring: per-period statistics and an anytime-valid alarm."""
