"""Multicalibration: a correction of the default method's curve as a function of features."""
