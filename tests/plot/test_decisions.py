"""Tests of the decision curve, risk-coverage and backtest plots."""

import io

import numpy as np
import pytest
from matplotlib.figure import Figure
from support import make_binary_data

import calibrant as cb
from calibrant.exceptions import InvalidParameterError


def render_legend_labels(ax):
    ax.figure.savefig(io.BytesIO(), format="svg")
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_overlaid_decision_curves_share_reference_lines():
    (p, y), ax = make_binary_data(), Figure().subplots()
    result = cb.decision_curve(y, p)
    cb.plot.decision_curve(result, ax, label="_old $\\x$")
    cb.plot.decision_curve(y, p**2, ax=ax, label="new", color="black")
    assert render_legend_labels(ax) == ["_old $\\x$", "new", "Treat all", "Treat none"]
    np.testing.assert_array_equal(ax.lines[0].get_ydata(), result.net_benefit)
    assert ax.lines[-1].get_color() == "black"


def test_decision_curve_labels_multiple_models_by_name():
    p, y = make_binary_data()
    result = cb.decision_curve(y, {"old": p, "new": p**2}, 0.2)
    assert render_legend_labels(cb.plot.decision_curve(result, Figure().subplots()))[:2] == [
        "old",
        "new",
    ]
    with pytest.raises(InvalidParameterError, match="apply to a single model"):
        cb.plot.decision_curve(result, Figure().subplots(), label="both")


def test_risk_coverage_marks_threshold():
    p, y = make_binary_data(3000)
    result = cb.abstention(y, p, error=0.2)
    ax = cb.plot.risk_coverage(result, Figure().subplots())
    assert render_legend_labels(ax) == ["Model", "Target of 20%", f"Threshold {result.threshold}"]
    assert ax.lines[-1].get_xydata().tolist() == [[result.coverage, result.risk]]


def test_backtest_labels_every_grade():
    result = cb.backtest([0, 0, 1], [0.0, 0.01, 0.01], ["$\\a$", "B", "B"], counts=[50, 90, 10])
    ax = cb.plot.backtest(result, Figure().subplots())
    assert render_legend_labels(ax) == ["Predicted", "Observed, green", "Observed, red"]
    assert [text.get_text() for text in ax.get_xticklabels()] == ["$\\a$", "B"]
