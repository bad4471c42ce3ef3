"""Plots of decision analyses: the decision curve, the risk-coverage curve and the backtest."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, PercentFormatter

from calibrant.decisions import backtests, decision_curves
from calibrant.decisions.abstention import Abstention, abstention
from calibrant.decisions.backtests import Backtest
from calibrant.decisions.common import format_exact_percent
from calibrant.decisions.decision_curves import DecisionCurve, DecisionCurves
from calibrant.exceptions import InvalidParameterError
from calibrant.formatting.docstrings import fill_docstring
from calibrant.formatting.values import format_label
from calibrant.plot.axes import (
    REFERENCE_COLOR,
    LegendLocation,
    ProbabilityAxis,
    apply_grid_style,
    draw_legend,
    get_next_style,
    get_or_create_axes,
    get_series_lines,
    register_series,
)
from calibrant.validation.containers import ArrayLike
from calibrant.validation.validators import AggregatedInput

_TRAFFIC_LIGHT_STYLES = {
    "green": ("#009E73", "o"),
    "amber": ("#E69F00", "s"),
    "red": ("#C1272D", "^"),
}
_MAX_TICK_LABELS = 30


@fill_docstring
def decision_curve(
    y: ArrayLike | AggregatedInput | DecisionCurve | DecisionCurves,
    p: ArrayLike | None = None,
    ax: Axes | None = None,
    *,
    label: str | None = None,
    color: str | None = None,
) -> Axes:
    """Plot the net benefit with its 95% band, and the treat-all and treat-none baselines.

    To set thresholds, weights or groups, pass the result of `calibrant.decision_curve` as `y`.

    Parameters
    ----------
    {y, p}
    {ax}
    {label, color}

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> ax = decision_curve([0, 0, 1, 1], [0.2, 0.6, 0.4, 0.8], Figure().subplots(), label="New")
    >>> [text.get_text() for text in ax.get_legend().get_texts()]
    ['New', 'Treat all', 'Treat none']
    """
    if isinstance(y, DecisionCurve | DecisionCurves):
        result, ax = y, _resolve_axes(p, ax)
    else:
        result, ax = decision_curves.decision_curve(y, p), get_or_create_axes(ax)
    if isinstance(result, DecisionCurve):
        curves = [(label or "Model", result)]
    elif label is None and color is None:
        curves = [(format_label(name), curve) for name, curve in result.models.items()]
    else:
        raise InvalidParameterError(
            "label and color apply to a single model, but y has several; call decision_curve once "
            "per y[name] with the same ax"
        )

    first_curve, is_first_call = curves[0][1], not get_series_lines(ax)
    thresholds, order = np.unique(first_curve.thresholds, return_index=True)
    for name, curve in curves:
        line = _draw_model(ax, thresholds, curve.net_benefit[order], name, color)
        band = curve.low[order], curve.high[order]
        if len(thresholds) > 1:
            ax.fill_between(thresholds, *band, color=line.get_color(), alpha=0.15, linewidth=0)
        else:
            ax.vlines(thresholds, *band, color=line.get_color())
    if is_first_call:
        marker = "_" if len(thresholds) == 1 else ""
        ax.plot(
            thresholds,
            first_curve.treat_all[order],
            "--",
            c=REFERENCE_COLOR,
            marker=marker,
            label="Treat all",
        )
        ax.axhline(0, color=REFERENCE_COLOR, linewidth=1, linestyle=":", label="Treat none")

    # The treat-all curve is unbounded below, so only the models set the lower limit.
    benefits = np.concatenate([np.asarray(line.get_ydata()) for line in get_series_lines(ax)])
    y_max = max(benefits.max(), first_curve.treat_all.max()) * 1.15
    y_max = y_max if y_max > 0 else max(-benefits.min(), 0.01)
    ax.set_ylim(np.clip(1.1 * benefits.min(), -0.6 * y_max, -0.12 * y_max), y_max)
    ax.yaxis.set_major_formatter(FuncFormatter(lambda benefit, _: f"{100 * benefit:z.6g}"))
    return _format_axes(ax, "Threshold probability", "Net benefit per 100 cases", "upper right")


@fill_docstring
def risk_coverage(
    y: ArrayLike | AggregatedInput | Abstention,
    p: ArrayLike | None = None,
    ax: Axes | None = None,
    *,
    label: str | None = None,
    color: str | None = None,
) -> Axes:
    """Plot the error rate of the most confident rows against coverage, and mark the threshold.

    To set the target error rate, pass the result of `calibrant.abstention` as `y`.

    Parameters
    ----------
    {y, p}
    {ax}
    {label, color}

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> risk_coverage([0, 0, 1, 1], [0.2, 0.6, 0.4, 0.9], Figure().subplots()).get_xlabel()
    'Share of cases answered'
    """
    if isinstance(y, Abstention):
        result, ax = y, _resolve_axes(p, ax)
    else:
        result, ax = abstention(y, p), get_or_create_axes(ax)
    _, coverage, risk = result.curve
    # The error rate of very few rows is noisy, and would dominate the y axis.
    is_stable = coverage * result.rows >= min(30, result.rows / 10)
    model_line = _draw_model(ax, coverage[is_stable], risk[is_stable], label or "Model", color)
    target_label = f"Target of {format_exact_percent(result.error)}"
    if target_label not in [line.get_label() for line in ax.lines]:
        ax.axhline(
            result.error, color=REFERENCE_COLOR, linewidth=1, linestyle="--", label=target_label
        )
    if result.risk is not None:
        unit = "" if result.scale == "probability" else f" ({result.scale})"
        threshold_label = (
            f"Threshold {result.threshold!r}{unit}" if result.coverage < 1 else "Answer all"
        )
        ax.plot(
            result.coverage,
            result.risk,
            "o",
            c=model_line.get_color(),
            label=threshold_label,
            clip_on=False,
        )
    max_risk = max(np.asarray(line.get_ydata()).max() for line in ax.lines)
    ax.set(xlim=(0, 1), ylim=(0, 1.25 * max_risk))
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    return _format_axes(ax, "Share of cases answered", "Error rate among them", "best")


@fill_docstring
def backtest(
    y: ArrayLike | AggregatedInput | Backtest, p: ArrayLike | None = None, ax: Axes | None = None
) -> Axes:
    """Plot each grade's predicted and observed rates, with the 95% interval and traffic light.

    To set the grades, pass the result of `calibrant.backtest` as `y`. A rate outside the logit
    axis, such as 0, is clipped to its limits. With an asset correlation, a bar shows the range of
    the predicted rate over 95% of the values of the common factor.

    Parameters
    ----------
    {y, p}
    {ax}

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> backtest([0, 0, 1, 1], [0.2, 0.6, 0.4, 0.8], Figure().subplots()).get_xlabel()
    'Grade'
    """
    if isinstance(y, Backtest):
        result, ax = y, _resolve_axes(p, ax)
    else:
        result, ax = backtests.backtest(y, p), get_or_create_axes(ax)
    grades = result.grades
    x = np.arange(len(grades))
    rates = np.array([(grade.predicted, grade.observed, *grade.interval) for grade in grades])
    factor_ranges = np.array([x.predicted_interval or [x.predicted] * 2 for x in grades])
    axis = ProbabilityAxis.from_probabilities(np.c_[rates[:, [0, 1, 3]], factor_ranges])
    axis.configure_axes(ax, square=False)
    predicted, observed, low, high = axis.clip(rates).T
    ax.plot(x, predicted, "_", color="black", markersize=14, label="Predicted", zorder=3)
    if result.asset_correlation:
        bottom, top = axis.clip(factor_ranges).T
        name = "95% range from the factor"
        ax.bar(x, top - bottom, 0.4, bottom, color=REFERENCE_COLOR, alpha=0.25, label=name)
    for traffic_light, (color, marker) in _TRAFFIC_LIGHT_STYLES.items():
        if (mask := np.array([grade.light == traffic_light for grade in grades])).any():
            ax.vlines(x[mask], low[mask], high[mask], color=color)
            name = f"Observed, {traffic_light}"
            ax.plot(x[mask], observed[mask], marker, color=color, label=name, clip_on=False)
    step = -(-len(grades) // _MAX_TICK_LABELS)
    names = [format_label(grade.name, 24) for grade in grades[::step]]
    is_crowded = len(names) * max(map(len, names)) > 36
    ax.set_xticks(x[::step], names, rotation=90 if is_crowded else 0, parse_math=False)
    ax.set(xlim=(-0.6, len(grades) - 0.4), xlabel="Grade", ylabel="Rate of events")
    ax.set_box_aspect(None)
    ax.set_title(f"Tested {result.test_description}".replace(", ", ",\n"), fontsize="medium")
    ax.legend(frameon=False, loc="lower right")
    return ax


def _resolve_axes(p: object, ax: Axes | None) -> Axes:
    """Return the Axes of a call whose `y` is a result, in which `p` may be the Axes."""
    if p is not None and not isinstance(p, Axes):
        raise InvalidParameterError(
            f"p must be omitted if y is a result, but got {type(p).__name__}; remove p"
        )
    return get_or_create_axes(ax if p is None else p)


def _draw_model(ax: Axes, x: np.ndarray, y: np.ndarray, label: str, color: str | None) -> Line2D:
    """Draw one model's curve as a new series, with markers if it has fewer than 8 points."""
    style = get_next_style(ax, color)
    (line,) = ax.plot(x, y, color=style.color, linestyle=style.linestyle, label=label)
    line.set_marker(style.marker if len(x) < 8 else "")
    return register_series(ax, line)


def _format_axes(ax: Axes, x_label: str, y_label: str, legend_location: LegendLocation) -> Axes:
    """Label the axes, format x as a percentage, and draw a legend that lists the models first."""
    ax.set(xlabel=x_label, ylabel=y_label)
    ax.xaxis.set_major_formatter(
        FuncFormatter(lambda tick, _: format_exact_percent(round(tick, 12)))
    )
    apply_grid_style(ax)
    model_lines, (handles, _) = get_series_lines(ax), ax.get_legend_handles_labels()
    draw_legend(
        ax, [*model_lines, *(line for line in handles if line not in model_lines)], legend_location
    )
    return ax
