"""Reliability diagrams, their small multiples by segment or class, and the forest plot."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from calibrant.diagnosis.analysis import fit_calibration_curve
from calibrant.diagnosis.bins import ProbabilityBins, sort_by_probability
from calibrant.diagnosis.curve import CalibrationCurve
from calibrant.diagnosis.result import Diagnosis
from calibrant.diagnosis.side_by_side.result import SideBySide
from calibrant.diagnosis.significance import Stretch
from calibrant.diagnosis.thresholds import select_most_severe
from calibrant.exceptions import InvalidInputError, InvalidParameterError
from calibrant.formatting.docstrings import fill_docstring
from calibrant.formatting.values import (
    abbreviate_labels,
    format_estimate,
    format_label,
    format_p_value_statement,
)
from calibrant.metrics.binary_views import to_top_label_sample
from calibrant.numerics import arrays
from calibrant.plot.axes import (
    BLUE_STYLE,
    REFERENCE_COLOR,
    VERMILION_STYLE,
    ProbabilityAxis,
    SeriesStyle,
    get_next_style,
    get_or_create_axes,
    get_series_lines,
    prefers_logit_axis,
    register_series,
    set_series_label,
)
from calibrant.validation.alignment import IndexAlignment
from calibrant.validation.containers import ArrayLike
from calibrant.validation.missing_scores import validate_scored_rows
from calibrant.validation.options import Label
from calibrant.validation.sample import Sample
from calibrant.validation.validators import (
    AggregatedInput,
    validate_evaluation_input,
    validate_model_inputs,
)

_MAX_BAND_WIDTH_LOGITS = 8.0
_HISTOGRAM_HEIGHT = 0.06  # of each outcome's histogram, as a fraction of the Axes' height
_MAX_DETAILED_CURVES = 4  # the bands and histograms of more models would hide their curves
_MAX_PANELS = 12
_MAX_FOREST_SEGMENTS = 40
_MAX_FOREST_RATIO = 20.0  # the axis of observed / expected is limited to [1 / this, this]


@fill_docstring
def reliability(
    y: ArrayLike | AggregatedInput | Diagnosis | SideBySide,
    p: ArrayLike | Mapping[str, ArrayLike] | None = None,
    ax: Axes | None = None,
    *,
    label: str | None = None,
    color: str | None = None,
    logit: bool | None = None,
    sample_weight: ArrayLike | None = None,
    counts: ArrayLike | None = None,
    pos_label: Label = None,
    classes: ArrayLike | None = None,
) -> Axes:
    """Plot a reliability diagram: observed against predicted rates.

    The plot shows the smooth calibration curve of `calibrant.diagnose` with its 95% band, binned
    rates with Wilson intervals, and histograms of `p` for events and non-events. Multiclass data
    is reduced to the top label. To account for groups, pass the result of `diagnose` as `y`. To
    plot several models, pass a dict as `p`; more than four have no intervals or histograms.

    Parameters
    ----------
    {y, p}
    {ax}
    {label, color}
    {logit}
    {sample_weight}
    {counts}
    {pos_label, classes}

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> ax = reliability([0, 0, 1, 1], [0.2, 0.6, 0.4, 0.8], Figure().subplots())
    >>> ax.get_xlabel()
    'Predicted probability'
    """
    check_series_arguments(y, p, label, color)
    models: dict[str | None, tuple[CalibrationCurve, bool, Stretch | None]] = {}
    if isinstance(y, Diagnosis | SideBySide):
        for name, diagnosis in y.models.items() if isinstance(y, SideBySide) else [(label, y)]:
            models[name] = diagnosis.curve, diagnosis.n_classes > 2, diagnosis.stretch
    else:
        samples = validate_plot_inputs(y, p, label, sample_weight, counts, pos_label, classes)
        models = {name: (*_fit_curve(sample), None) for name, sample in samples.items()}

    labels = abbreviate_labels(models, 40 if len(models) == 1 else 24)
    is_detailed = len(models) <= _MAX_DETAILED_CURVES
    ax = get_or_create_axes(ax, (5, 5) if is_detailed else (8, 5.5))
    axis = _extend_probability_axis(ax, [curve for curve, _, _ in models.values()], logit)
    for name, (curve, is_top_label, worst_range) in models.items():
        legend_label = None if name is None else labels[name]
        style = get_next_style(ax, color)
        _draw_calibration_curve(
            ax, curve, axis, is_top_label, legend_label, style, worst_range, is_detailed
        )
    return ax


@fill_docstring
def before_after(
    y: ArrayLike,
    before: ArrayLike,
    after: ArrayLike,
    ax: Axes | None = None,
    *,
    logit: bool | None = None,
    sample_weight: ArrayLike | None = None,
    counts: ArrayLike | None = None,
    pos_label: Label = None,
    classes: ArrayLike | None = None,
) -> Axes:
    """Plot the reliability diagram before and after calibration.

    Use rows that the calibrator was not fitted to.

    Parameters
    ----------
    y : array-like of shape (n,) or (n, k)
        The outcomes.
    before, after : array-like of shape (n,) or (n, k)
        The uncalibrated and the calibrated probabilities.
    {ax}
    {logit}
    {sample_weight}
    {counts}
    {pos_label, classes}

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> ax = before_after([0, 1, 1], [0.1, 0.1, 0.9], [0.5, 0.5, 0.9], Figure().subplots())
    >>> [text.get_text() for text in ax.get_legend().get_texts()]
    ['Before', 'After']
    """
    IndexAlignment(y, "y").check_dependent_arguments(before=before, after=after)
    (curve_before, is_top_label), (curve_after, _) = (
        _fit_curve(validate_evaluation_input(y, p, sample_weight, counts, pos_label, classes))
        for p in (before, after)
    )
    return draw_before_after(get_or_create_axes(ax), curve_before, curve_after, is_top_label, logit)


@fill_docstring
def by_segment(
    diagnosis: Diagnosis,
    axes: Sequence[Axes] | np.ndarray | None = None,
    *,
    logit: bool | None = None,
) -> np.ndarray:
    """Plot a reliability diagram for each of the worst segments: 12, or one per item of `axes`.

    Parameters
    ----------
    diagnosis : Diagnosis
        The result of ``diagnose(..., by=...)``.
    axes : sequence of matplotlib.axes.Axes, optional
        The Axes to draw on. By default, a new figure is created.
    {logit}

    Returns
    -------
    ndarray of matplotlib.axes.Axes

    Examples
    --------
    >>> import calibrant as cb
    >>> from matplotlib.figure import Figure
    >>> by = ["a"] * 50 + ["b"] * 50
    >>> diagnosis = cb.diagnose([0, 1] * 50, [0.5] * 50 + [0.9] * 50, by=by)
    >>> [ax.get_title() for ax in by_segment(diagnosis, Figure().subplots(1, 2))]
    ['b: off', 'a: too little data']
    """
    return _draw_small_multiples(_get_segments(diagnosis), axes, logit)


@fill_docstring
def by_class(
    diagnosis: Diagnosis,
    axes: Sequence[Axes] | np.ndarray | None = None,
    *,
    logit: bool | None = None,
) -> np.ndarray:
    """Plot a one-vs-rest reliability diagram for the worst classes: 12, or one per item of `axes`.

    Parameters
    ----------
    diagnosis : Diagnosis
        The result of `diagnose` for three or more classes.
    axes : sequence of matplotlib.axes.Axes, optional
        The Axes to draw on. By default, a new figure is created.
    {logit}

    Returns
    -------
    ndarray of matplotlib.axes.Axes

    Examples
    --------
    >>> import calibrant as cb
    >>> from matplotlib.figure import Figure
    >>> diagnosis = cb.diagnose([0, 1, 2], [[0.6, 0.3, 0.1]] * 3)
    >>> len(by_class(diagnosis, Figure().subplots(1, 3)))
    3
    """
    if not getattr(diagnosis, "classes", ()):
        raise InvalidParameterError(
            "diagnosis has no per-class results; pass the result of diagnose for three or more "
            "classes"
        )
    return _draw_small_multiples(diagnosis.classes, axes, logit)


@fill_docstring
def forest(diagnosis: Diagnosis, ax: Axes | None = None, *, color: str | None = None) -> Axes:
    """Plot the observed/expected ratio of each segment, or of the worst 40, as a forest plot.

    A square marks a segment whose status is "off". The last rows show the random-effects pooled
    ratio, and the prediction interval for a new segment.

    Parameters
    ----------
    diagnosis : Diagnosis
        The result of ``diagnose(..., by=...)``.
    {ax}
    color : str, optional
        The colour of the segments whose status is not "off".

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> import calibrant as cb
    >>> from matplotlib.figure import Figure
    >>> by = ["Mar", "Jan", "Feb"]
    >>> diagnosis = cb.diagnose([0.1, 0.2, 0.3], [0.2] * 3, counts=[90] * 3, by=by)
    >>> [name.get_text() for name in forest(diagnosis, Figure().subplots()).get_yticklabels()]
    ['Jan', 'Feb', 'Mar', 'Pooled', 'A new segment']
    """
    segments = _get_segments(diagnosis)
    ax = get_or_create_axes(ax, (7, compute_forest_height(diagnosis)))
    default_style = BLUE_STYLE._replace(color=color or BLUE_STYLE.color)
    rows = []
    for segment in select_most_severe(segments, _MAX_FOREST_SEGMENTS):
        style = VERMILION_STYLE if segment.status == "off" else default_style
        name = format_label(segment.name, 30)
        rows.append((name, segment.observed_expected, style.color, style.marker))
    y_positions = list(map(float, range(len(rows))))
    if (pooled := diagnosis.pooled) is not None:
        rows.append(("Pooled", pooled.observed_expected, "black", "D"))
        if pooled.prediction is not None:
            rows.append(("A new segment", pooled.prediction, REFERENCE_COLOR, ""))
        y_positions += [index + 0.5 for index in range(len(y_positions), len(rows))]
        ax.set_title(
            f"Heterogeneity: I² = {pooled.i_squared:.0%}, τ = {pooled.tau:.2f}, "
            f"{format_p_value_statement(pooled.p_value)}",
            size="medium",
        )

    x_values = np.clip(
        [1.0, *(value for _, ratio, _, _ in rows for value in ratio or ())],
        1 / _MAX_FOREST_RATIO,
        _MAX_FOREST_RATIO,
    )
    low, high = x_values.min() / 1.05, x_values.max() * 1.05
    for y, (_, ratio, row_color, marker) in zip(y_positions, rows, strict=True):
        if ratio is not None:
            value, *interval = np.clip(ratio, low, high)
            ax.plot(interval, [y, y], color=row_color, linewidth=1.4)
            ax.plot(value, y, marker=marker, color=row_color, markersize=5.5, clip_on=False)
        text = format_estimate(ratio)
        ax.text(1.02, y, text, transform=ax.get_yaxis_transform(), va="center", size="small")
    ax.axvline(1, color=REFERENCE_COLOR, linewidth=1, linestyle=":")
    x_label = "Observed / expected, with its 95% interval"
    if any(segment.status == "off" for segment in segments):
        x_label += "\nA square marks a segment that is off, in its level or its shape"
    ax.set(xscale="log", xlim=(low, high), ylim=(y_positions[-1] + 0.7, -0.7), xlabel=x_label)
    ax.set_yticks(y_positions, [row[0] for row in rows], parse_math=False, usetex=False)
    ax.xaxis.set_major_locator(MaxNLocator(6) if high / low < 5 else LogLocator(subs=(1, 2, 5)))
    ax.xaxis.set_minor_locator(NullLocator())
    ax.xaxis.set_major_formatter(FuncFormatter(lambda tick, _: f"{tick:.3g}"))
    ax.spines[["top", "right", "left"]].set_visible(False)
    ax.tick_params(axis="y", length=0)
    return ax


def check_series_arguments(y: object, p: object, label: str | None, color: str | None) -> None:
    """Check that `p` does not accompany a diagnosis, nor `label` or `color` several models."""
    has_several_models = isinstance(y, SideBySide) or isinstance(p, Mapping)
    if has_several_models and (label is not None or color is not None):
        raise InvalidParameterError(
            "label and color apply to a single model, but several were passed; plot each model "
            "separately with the same ax"
        )
    if isinstance(y, Diagnosis | SideBySide) and p is not None:
        raise InvalidParameterError(
            f"p must be None if y is a diagnosis, but got {type(p).__name__}; pass the Axes as ax="
        )


def validate_plot_inputs(
    y: ArrayLike | AggregatedInput,
    p: ArrayLike | Mapping[str, ArrayLike] | None,
    label: str | None,
    sample_weight: ArrayLike | None,
    counts: ArrayLike | None,
    pos_label: Label,
    classes: ArrayLike | None,
) -> dict[str | None, Sample]:
    """Validate one model, or each model of a dict on the rows that it has a forecast for."""

    def validate(scores: ArrayLike | None, weight: ArrayLike | None) -> Sample:
        return validate_evaluation_input(y, scores, weight, counts, pos_label, classes)

    if not isinstance(p, Mapping):
        return {label: validate(p, sample_weight)}
    samples = validate_model_inputs(
        y, p, lambda scores: validate_scored_rows(scores, sample_weight, validate)
    )
    if not any(samples.values()):
        raise InvalidInputError("p has no forecast; pass at least one model with probabilities")
    return {name: sample for name, sample in samples.items() if sample is not None}


def compute_forest_height(diagnosis: Diagnosis) -> float:
    """Compute the height in inches of the forest plot of `diagnosis`."""
    return 1.25 + 0.24 * (min(len(diagnosis.segments), _MAX_FOREST_SEGMENTS) + 2)


def choose_probability_axis(
    curves: Sequence[CalibrationCurve], logit: bool | None = None
) -> ProbabilityAxis:
    """Choose one axis for all `curves`. If `logit` is None, `prefers_logit_axis` decides."""
    if logit is None:
        p, weight, rate = np.hstack(
            [(curve.bins.p, curve.bins.proportion, curve.bins.rate) for curve in curves]
        )
        logit = prefers_logit_axis(p, weight, float(weight @ rate) / len(curves))
    if not logit:
        return ProbabilityAxis()
    probabilities, rates = [], []
    for curve in curves:
        # Exclude tails with neither expected nor observed events, which would dominate the axis.
        bins, display_bins = curve.bins, curve.build_display_bins()
        has_both_outcomes = (display_bins.rate > 0) & (display_bins.rate < 1)
        rates += display_bins.rate[has_both_outcomes].tolist()
        probabilities += [
            display_bins.p[has_both_outcomes],
            bins.p[_mask_central_bins(bins, bins.variance)],
        ]
    axis = ProbabilityAxis.from_probabilities(np.concatenate([*probabilities, rates]))
    # Leave room for the histograms below the lowest observed rate.
    lowest_rate, high = arrays.logit(np.array([min(rates, default=axis.high), axis.high]))
    low = arrays.sigmoid(np.array(lowest_rate - 3 * _HISTOGRAM_HEIGHT * (high - lowest_rate)))
    return axis._replace(low=min(axis.low, float(low)))


def draw_diagnoses[Name: str | None](
    ax: Axes, diagnoses: Mapping[Name, Diagnosis], axis: ProbabilityAxis | None = None
) -> None:
    """Draw the calibration curve of each of `diagnoses`, with its key as the legend label."""
    axis = axis or choose_probability_axis([diagnosis.curve for diagnosis in diagnoses.values()])
    for name, diagnosis in diagnoses.items():
        _draw_calibration_curve(
            ax,
            diagnosis.curve,
            axis,
            diagnosis.n_classes > 2,
            name,
            get_next_style(ax),
            diagnosis.stretch,
        )


def draw_before_after(
    ax: Axes,
    before: CalibrationCurve,
    after: CalibrationCurve,
    is_top_label: bool,
    logit: bool | None = None,
) -> Axes:
    """Draw the calibration curves `before` and `after` on a common axis."""
    axis = choose_probability_axis([before, after], logit)
    _draw_calibration_curve(ax, before, axis, is_top_label, "Before", VERMILION_STYLE)
    _draw_calibration_curve(ax, after, axis, is_top_label, "After", BLUE_STYLE)
    return ax


def _get_segments(diagnosis: Diagnosis) -> Sequence[Diagnosis]:
    """Return the segments of `diagnosis`, and raise an error if it has none."""
    if not getattr(diagnosis, "segments", ()):
        raise InvalidParameterError(
            "diagnosis has no segments; pass the result of diagnose(y, p, by=...)"
        )
    return diagnosis.segments


def _fit_curve(sample: Sample) -> tuple[CalibrationCurve, bool]:
    """Return the calibration curve of `sample`, and whether it is a top-label curve."""
    with np.errstate(under="ignore"):
        bins = ProbabilityBins.from_sample(sort_by_probability(to_top_label_sample(sample)))
        return fit_calibration_curve(bins), not sample.is_binary


def _extend_probability_axis(
    ax: Axes, curves: Sequence[CalibrationCurve], logit: bool | None
) -> ProbabilityAxis:
    """Choose an axis for `curves` that keeps the scale and the range of earlier series on `ax`."""
    if not get_series_lines(ax):
        return choose_probability_axis(curves, logit)
    low, high = ax.get_xlim()
    axis = choose_probability_axis(curves, ax.get_xscale() == "logit")
    return axis._replace(low=min(axis.low, low), high=max(axis.high, high))


def _mask_central_bins(bins: ProbabilityBins, weights: np.ndarray) -> np.ndarray:
    """Select the bins within the central 99% of `weights`, except probabilities of 0 and 1."""
    cumulative_weights = weights.cumsum()
    return (
        (cumulative_weights > 0.005 * cumulative_weights[-1])
        & (cumulative_weights - weights < 0.995 * cumulative_weights[-1])
        & ~bins.is_zero_or_one
    )


def _draw_small_multiples(
    diagnoses: Sequence[Diagnosis], axes: Sequence[Axes] | np.ndarray | None, logit: bool | None
) -> np.ndarray:
    """Draw the most severe of `diagnoses`, one per Axes, on a common probability axis."""
    if axes is None:
        from matplotlib import pyplot

        panel_count = min(len(diagnoses), _MAX_PANELS)
        column_count = panel_count if panel_count <= 4 else 3 if panel_count in (5, 6, 9) else 4
        row_count = -(-panel_count // column_count)
        figure = pyplot.figure(figsize=(3.3 * column_count, 3.3 * row_count), layout="constrained")
        axes = [figure.add_subplot(row_count, column_count, i + 1) for i in range(panel_count)]
    panels = np.asarray(axes).ravel()[: len(diagnoses)]
    diagnoses = select_most_severe(diagnoses, len(panels))
    axis = choose_probability_axis([diagnosis.curve for diagnosis in diagnoses], logit)
    for ax, diagnosis in zip(panels, diagnoses, strict=True):
        draw_diagnoses(ax, {None: diagnosis}, axis)
        title = f"{format_label(diagnosis.name, 24)}: {diagnosis.status}"
        ax.set_title(title, fontsize="medium", parse_math=False, usetex=False)
    return panels


def _draw_calibration_curve(
    ax: Axes,
    curve: CalibrationCurve,
    axis: ProbabilityAxis,
    is_top_label: bool,
    label: str | None,
    style: SeriesStyle,
    worst_range: Stretch | None = None,
    is_detailed: bool = True,
) -> None:
    """Add `curve` to `ax` as a series, with its binned rates.

    If `is_detailed`, it also has intervals and histograms, and a cross at a narrow `worst_range`.
    """
    axis.configure_axes(ax)
    scale_suffix = " (logit scale)" if axis.is_logit else ""
    ax.set(
        xlabel=("Confidence" if is_top_label else "Predicted probability") + scale_suffix,
        ylabel="Accuracy" if is_top_label else "Observed rate",
    )
    if is_detailed and not get_series_lines(ax):
        outcome_names = ("right", "wrong") if is_top_label else ("events", "others")
        for name, offset in zip(outcome_names, (1.5, 0.5), strict=True):
            y = offset * _HISTOGRAM_HEIGHT
            ax.text(1.01, y, name, transform=ax.transAxes, size="x-small", va="center")
    # An empty line is the legend handle, because it can combine the line style and the marker.
    register_series(ax, ax.plot([], [])[0]).set(**style._asdict())
    set_series_label(ax, label)
    _draw_smooth_curve(ax, curve, axis, style, is_detailed)
    _draw_binned_rates(ax, curve.build_display_bins(), axis, style, is_detailed)
    if not is_detailed:
        return
    _draw_histograms(ax, curve.bins, axis, style.color)
    # Probabilities of exactly 0 and 1 already have their own markers.
    if worst_range is not None and worst_range.narrow and 0 < worst_range.predicted < 1:
        point = axis.clip(np.array([worst_range.predicted, worst_range.observed]))
        ax.plot(*point, "x", color=style.color, ms=9, markeredgewidth=2, clip_on=False)


def _draw_smooth_curve(
    ax: Axes, curve: CalibrationCurve, axis: ProbabilityAxis, style: SeriesStyle, has_band: bool
) -> None:
    """Draw the fitted rate of `curve` and its confidence band, without the unreliable tails."""
    bins = curve.bins.remove_rounding_correction()
    is_visible = (
        _mask_central_bins(bins, bins.balanced_weight)
        & (bins.p >= axis.low)
        & (bins.p <= axis.high)
    )
    p, band = bins.p[is_visible], curve.band[:, is_visible]
    if curve.information > 10 or axis.is_logit:
        # The Wald band diverges over a range with a single outcome, so show only the bins there.
        p = np.where(np.ptp(arrays.logit(band), axis=0) < _MAX_BAND_WIDTH_LOGITS, p, np.nan)
    if has_band:
        low, high = axis.clip(band)
        ax.fill_between(p, low, high, color=style.color, alpha=0.17, linewidth=0)
    ax.plot(p, curve.rate[is_visible], color=style.color, linestyle=style.linestyle, linewidth=1.8)


def _draw_binned_rates(
    ax: Axes, bins: ProbabilityBins, axis: ProbabilityAxis, style: SeriesStyle, has_intervals: bool
) -> None:
    """Draw each bin's observed rate and interval. A marker clipped to the limits is hollow."""
    p, rate, color = axis.clip(bins.p), axis.clip(bins.rate), style.color
    if has_intervals:
        low, high = axis.clip(bins.compute_rate_interval())
        ax.vlines(p, low, high, color=color, linewidth=0.9, alpha=0.8, clip_on=False)
    is_inside = (p == bins.p) & (rate == bins.rate)
    for mask, face_color in ((is_inside, color), (~is_inside, "white")):
        if mask.any():
            ax.plot(p[mask], rate[mask], style.marker, zorder=3)[0].set(
                color=color, markerfacecolor=face_color, markersize=4.5, clip_on=False
            )


def _draw_histograms(ax: Axes, bins: ProbabilityBins, axis: ProbabilityAxis, color: str) -> None:
    """Draw mirrored histograms of the events (up) and non-events (down), scaled separately.

    A bar's height is the square root of its weight, so that a spike does not flatten the others.
    """
    edges, bin_bounds = axis.compute_bin_edges(41), np.ravel([bins.low, bins.high], "F")
    for outcome_rate, direction in ((bins.rate, 1), (1 - bins.rate, -1)):
        weights = bins.proportion * outcome_rate
        cumulative_weights = weights.cumsum()
        if cumulative_weights[-1] > 0:
            # Interpolate the CDF, assuming that rows are uniformly distributed within each bin.
            cdf_at_bounds = np.ravel([cumulative_weights - weights, cumulative_weights], "F")
            cdf_at_edges = np.interp(edges[1:-1] * (1 - 1e-9), bin_bounds, cdf_at_bounds)
            heights = np.diff(cdf_at_edges, prepend=0, append=cumulative_weights[-1])
            bar_tops = _HISTOGRAM_HEIGHT * (
                1 + direction * np.sqrt(heights.clip(0) / heights.max())
            )
            ax.stairs(bar_tops, edges, baseline=_HISTOGRAM_HEIGHT, fill=True).set(
                color=color,
                alpha=0.2 + 0.12 * (direction > 0),
                linewidth=0,
                transform=ax.get_xaxis_transform(),
            )
