"""The timeline and the vintage curves of a `Monitor`."""

from typing import Literal, get_args

import numpy as np
from matplotlib import dates
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator, PercentFormatter

from calibrant.exceptions import InvalidParameterError
from calibrant.formatting.docstrings import fill_docstring
from calibrant.formatting.values import format_count
from calibrant.monitoring.alarm import ALARM_THRESHOLD
from calibrant.monitoring.result import Monitor
from calibrant.plot.axes import (
    BLUE_STYLE,
    REFERENCE_COLOR,
    VERMILION_STYLE,
    apply_grid_style,
    draw_legend,
    get_next_style,
    get_or_create_axes,
    register_series,
)
from calibrant.timeseries.periods import TimeValue
from calibrant.validation.errors import check_choice

TimelineStatistic = Literal["observed_expected", "slope", "evidence"]
_Y_LABELS = {"observed_expected": "Observed / expected", "slope": "Slope", "evidence": "Evidence"}
_EVIDENCE_LIMITS = 1e-3, 1e6
# With more periods, vector markers and intervals would overlap and inflate the SVG.
_MAX_VECTOR_PERIODS = 1000
_MAX_NAMED_CURVES, _MAX_CURVES = 6, 120


@fill_docstring
def timeline(
    watch: Monitor, show: TimelineStatistic = "observed_expected", ax: Axes | None = None
) -> Axes:
    """Plot a statistic per period with its interval, and mark the alarm and missing labels.

    Parameters
    ----------
    watch : Monitor
        The result of `calibrant.monitor`, or one of its segments.
    show : {"observed_expected", "slope", "evidence"}, default "observed_expected"
        The statistic to plot.
    {ax}

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> import calibrant as cb
    >>> from matplotlib.figure import Figure
    >>> monitor = cb.monitor([0, 1, 0, 1], [0.4, 0.6, 0.3, 0.7], time=[1, 1, 2, 2])
    >>> timeline(monitor, ax=Figure().subplots()).get_ylabel()
    'Observed / expected'
    """
    _check_monitor(watch)
    check_choice("show", show, get_args(TimelineStatistic))
    ax = get_or_create_axes(ax, (9, 3.5))
    x = _to_x_coordinates([period.start for period in watch.periods])
    values = [getattr(period, show) for period in watch.periods]
    if show == "evidence":
        _draw_evidence(ax, x, np.array(values, float))
    else:
        _draw_estimates(ax, x, np.array([estimate or (np.nan,) * 3 for estimate in values]).T)
    _draw_annotations(ax, x, watch)
    if watch.period_encoding.is_datetime:
        ax.xaxis.set_major_locator(locator := dates.AutoDateLocator())
        ax.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator))
    else:
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set_ylabel(_Y_LABELS[show])
    apply_grid_style(ax)
    if ax.get_legend_handles_labels()[0]:
        ax.legend(
            loc="lower left",
            bbox_to_anchor=(0, 1),
            ncols=5,
            columnspacing=1,
            frameon=False,
            borderaxespad=0,
        )
    return ax


@fill_docstring
def vintage_curves(watch: Monitor, ax: Axes | None = None) -> Axes:
    """Plot each cohort's cumulative events by age, against those expected.

    Events are shown as a percentage of the number that the cohort is expected to have by the
    horizon, so a curve above 100% has more events than predicted, whatever their timing. More than
    120 cohorts are merged with their neighbors.

    Parameters
    ----------
    watch : Monitor
        The result of `calibrant.monitor` for a `TimeToEvent`, or one of its segments.
    {ax}

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> import calibrant as cb
    >>> from matplotlib.figure import Figure
    >>> outcome = cb.TimeToEvent([1, 2, 2, 2, 1, 1], [1, 1, 0, 0, 0, 0], horizon=2, unit="year")
    >>> monitor = cb.monitor(outcome, [0.5] * 6, time=[0, 0, 0, 0, 1, 1])
    >>> vintage_curves(monitor, ax=Figure().subplots()).get_xlabel()
    'Age (years)'
    """
    _check_monitor(watch)
    if (vintages := watch.vintages) is None:
        raise InvalidParameterError(
            "watch has no event times; pass a TimeToEvent as y to calibrant.monitor"
        )
    ax, periods = get_or_create_axes(ax, (9, 4.5)), watch.periods
    step = 1 if len(periods) <= _MAX_CURVES else -(-len(periods) // (_MAX_CURVES // 4))
    starts = np.arange(0, len(periods), step)
    stops = np.append(starts[1:], len(periods))
    totals = np.add.reduceat([x.cohort.expected_at_horizon for x in periods if x.cohort], starts)
    cohort_ages, is_off = _get_cohort_ages(watch)[starts], np.zeros(len(starts), bool)
    if (alarm := watch.alarm) is not None:
        times = np.array([period.start for period in periods])
        end_time = times[-1] if alarm.until is None else alarm.until
        is_off = (times[stops - 1] >= alarm.since) & (times[starts] <= end_time)

    def draw_curve(values: np.ndarray, index: int, color: str, width: float) -> Line2D:
        count = vintages.ages.searchsorted(cohort_ages[index]) + 1
        x = vintages.ages[:count].clip(max=cohort_ages[index])
        y = values[starts[index] : stops[index], :count].sum(axis=0) / (totals[index] or np.nan)
        return ax.plot(x, y, color=color, linewidth=width, markevery=[-1], markersize=3.5)[0]

    handles: dict[str, Line2D] = {}
    for index, start in enumerate(starts):
        if len(starts) <= _MAX_NAMED_CURVES:
            style, width, alpha = get_next_style(ax), 1.8, 1.0
            label, expected_color = periods[start].name + " (off)" * int(is_off[index]), style.color
        else:
            style, width = VERMILION_STYLE if is_off[index] else BLUE_STYLE, 1.1
            alpha = 0.85 if is_off[index] else 0.15 + 0.55 * (index / len(starts)) ** 2
            label, expected_color = "Off" if is_off[index] else "Cohorts, darker if later", "black"
        line = register_series(ax, draw_curve(vintages.observed, index, style.color, width))
        line.set(marker=style.marker, alpha=alpha, label=label)
        handles[label] = line
        if vintages.expected is not None:
            line = draw_curve(vintages.expected, index, expected_color, 1)
            line.set(linestyle="--", zorder=3)
    if vintages.expected is not None:
        handles["Expected"] = Line2D([], [], color="black", linestyle="--", lw=1, label="Expected")
    label = "Expected by the horizon"
    handles[label] = ax.axhline(1, color=REFERENCE_COLOR, linewidth=1, linestyle=":", label=label)
    ax.set_xlabel("Age" if vintages.unit is None else f"Age ({vintages.unit}s)")
    ax.set_ylabel("Events, % of expected by the horizon")
    ax.set(xlim=(0, 1.02 * vintages.ages[-1]), ylim=(0, None))
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    apply_grid_style(ax)
    draw_legend(ax, list(handles.values()), "best")
    return ax


def _check_monitor(watch: object) -> None:
    if not isinstance(watch, Monitor):
        raise InvalidParameterError(
            f"watch must be the result of calibrant.monitor, but got {type(watch).__name__}"
        )


def _get_cohort_ages(monitor: Monitor) -> np.ndarray:
    return np.array([period.cohort.age for period in monitor.periods if period.cohort])


def _to_x_coordinates(times: list[TimeValue]) -> np.ndarray:
    """Convert dates or period numbers to Matplotlib's float coordinates."""
    values = np.array(times)
    return np.asarray(dates.date2num(values) if values.dtype.kind == "M" else values, float)


def _draw_estimates(ax: Axes, x: np.ndarray, estimates: np.ndarray) -> None:
    """Draw `estimates`, whose rows are the values and their lower and upper bounds."""
    values, low, high = estimates
    finite_estimates = estimates[np.isfinite(estimates)]
    # Percentiles set the limits, so that the wide intervals of small periods do not dominate them.
    limit_candidates = np.append(
        np.percentile(finite_estimates, [2, 98]) if len(finite_estimates) else [], [0.85, 1.15]
    )
    if np.isfinite(values).any():
        limit_candidates = np.append(
            limit_candidates, np.nanpercentile(values, [1, 99], method="nearest")
        )
    margin = np.ptp(limit_candidates) / 8
    bottom, top = limit_candidates.min() - margin, limit_candidates.max() + margin
    rasterize, color = len(x) > _MAX_VECTOR_PERIODS, BLUE_STYLE.color
    line_width, marker_size = (1.6, 5) if len(x) < 80 else (0.7, 2.5)
    if not rasterize:
        bounds = low.clip(2 * bottom - top), high.clip(None, 2 * top - bottom)
        ax.vlines(x, *bounds, color=color, alpha=0.4, linewidth=line_width)
    y = values.clip(bottom, top)
    for marker, mask in (("o", values == y), ("^", values > top), ("v", values < bottom)):
        ax.plot(x[mask], y[mask], marker, color=color, ms=marker_size, rasterized=rasterize)
    ax.axhline(1, color=REFERENCE_COLOR, linewidth=1, linestyle=":")
    ax.set_ylim(bottom - (top - bottom) / 50, top + (top - bottom) / 50)


def _draw_evidence(ax: Axes, x: np.ndarray, evidence: np.ndarray) -> None:
    """Draw `evidence` and the alarm threshold on a log scale."""
    marker = "o" if len(x) < 80 else None
    ax.plot(
        x, evidence.clip(*_EVIDENCE_LIMITS), color=BLUE_STYLE.color, marker=marker, markersize=4
    )
    ax.axhline(
        ALARM_THRESHOLD, color=REFERENCE_COLOR, linewidth=1, linestyle=":", label="Threshold"
    )
    ax.set(yscale="log", ylim=(_EVIDENCE_LIMITS[0] / 2, _EVIDENCE_LIMITS[1] * 2))
    ax.yaxis.set_major_locator(LogLocator(1000))
    ax.yaxis.set_minor_locator(NullLocator())
    ax.yaxis.set_major_formatter(FuncFormatter(lambda tick, _: f"{tick:,.7g}"))


def _draw_annotations(ax: Axes, x: np.ndarray, monitor: Monitor) -> None:
    """Mark the periods with missing labels, shade the range of the alarm, and set the x limits."""
    half_width = np.diff(x).min() / 2 if len(x) > 1 else 0.5
    is_set_aside = np.array([period.observed is None for period in monitor.periods])
    runs = np.flatnonzero(np.diff(is_set_aside, prepend=False, append=False)).reshape(-1, 2)
    if len(runs):
        x_ranges = [
            (x[start] - half_width, x[stop - 1] - x[start] + 2 * half_width) for start, stop in runs
        ]
        missing_count = sum(period.waiting for period in monitor.set_aside)
        label = f"Set aside ({missing_count:,} missing)"
        bars = ax.broken_barh(x_ranges, (0, 1), transform=ax.get_xaxis_transform(), label=label)
        bars.set(facecolor="none", edgecolor=REFERENCE_COLOR, hatch="///", linewidth=0, alpha=0.4)
    missing_counts = np.array([period.waiting for period in monitor.periods]) * ~is_set_aside
    if missing_counts.any() and monitor.vintages is None:
        marked_x = x[missing_counts > 0]
        ax.plot(
            marked_x,
            np.full(len(marked_x), 0.03),
            "x",
            color=REFERENCE_COLOR,
            markersize=4,
            transform=ax.get_xaxis_transform(),
            label=format_count(int(missing_counts.sum()), "missing label"),
        )
    if (vintages := monitor.vintages) is not None:
        immature_x = x[_get_cohort_ages(monitor) < vintages.ages[-1]]
        if len(immature_x):
            bounds = immature_x[0] - half_width, immature_x[-1] + half_width
            ax.axvspan(*bounds, ymax=0.03, color=REFERENCE_COLOR, linewidth=0, label="Immature")
    if (alarm := monitor.alarm) is not None:
        end_time = monitor.periods[-1].start if alarm.until is None else alarm.until
        start_x, alarm_x, end_x = _to_x_coordinates([alarm.since, alarm.period, end_time])
        color, linestyle, _ = VERMILION_STYLE
        ax.axvspan(
            start_x - half_width,
            end_x + half_width,
            color=color,
            alpha=0.08,
            linewidth=0,
            label="Off",
        )
        ax.axvline(alarm_x, color=color, linestyle=linestyle, linewidth=1.2, label="Alarm")
    margin = half_width + np.ptp(x) / 100
    ax.set_xlim(x[0] - margin, x[-1] + margin)
