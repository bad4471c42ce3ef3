"""Calibration plots, drawn with Matplotlib.

Each function draws on the Axes that is passed, or on a new figure, and changes no global setting.
Series differ in line style and marker as well as in colour.
"""

from calibrant.plot.calibration_map import fitted_map
from calibrant.plot.decisions import backtest, decision_curve, risk_coverage
from calibrant.plot.diagnosis import before_after, by_class, by_segment, forest, reliability
from calibrant.plot.monitoring import timeline, vintage_curves
from calibrant.plot.murphy_diagram import murphy

__all__ = [
    "backtest",
    "before_after",
    "by_class",
    "by_segment",
    "decision_curve",
    "fitted_map",
    "forest",
    "murphy",
    "reliability",
    "risk_coverage",
    "timeline",
    "vintage_curves",
]
