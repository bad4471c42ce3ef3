"""The Murphy diagram: the mean elementary score of forecasts at each decision threshold."""

from collections.abc import Iterable, Mapping

import numpy as np
from matplotlib.axes import Axes

from calibrant.diagnosis.side_by_side.result import SideBySide
from calibrant.exceptions import InvalidInputError
from calibrant.formatting.docstrings import fill_docstring
from calibrant.formatting.values import abbreviate_labels, format_count
from calibrant.metrics.binary_views import to_top_label_sample
from calibrant.plot.axes import (
    ProbabilityAxis,
    apply_grid_style,
    get_next_style,
    get_or_create_axes,
    get_series_lines,
    prefers_logit_axis,
    register_series,
    set_series_label,
)
from calibrant.plot.diagnosis import check_series_arguments, validate_plot_inputs
from calibrant.validation.containers import ArrayLike
from calibrant.validation.missing_scores import check_same_classes, select_common_rows
from calibrant.validation.options import Label
from calibrant.validation.sample import Sample
from calibrant.validation.validators import AggregatedInput

_LOGIT_GRID_SIZE = 200  # additional vertices, since a line segment is curved on a logit axis
_VISIBLE_SCORE_RATIO = 0.03  # a logit axis omits tails with a lower proportion of the peak score


@fill_docstring
def murphy(
    y: ArrayLike | AggregatedInput | SideBySide,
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
    """Plot a Murphy diagram: the mean elementary score against the decision threshold.

    At a threshold θ, a non-event with p > θ costs θ, and an event with p ≤ θ costs 1 − θ. A model
    whose curve is nowhere above another's is at least as good by every proper scoring rule. The
    curve is exact, and its area is half the Brier score. With more than two classes, it is the sum
    of the one-vs-rest curves. Ehm et al. (2016), doi:10.1111/rssb.12154.

    To plot several models, pass a dict as `p`, or the result of `diagnose` for one as `y`. They
    are scored on the rows that all of them have a forecast for.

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
    >>> ax = murphy([0, 0, 1, 1], [0.2, 0.6, 0.4, 0.8], Figure().subplots())
    >>> round(2 * float(np.trapezoid(*ax.lines[0].get_data()[::-1])), 3)  # the Brier score
    0.2
    """
    check_series_arguments(y, p, label, color)
    samples: Mapping[str | None, Sample]
    if isinstance(y, SideBySide):
        samples = dict(y.samples.items())
    else:
        samples = validate_plot_inputs(y, p, label, sample_weight, counts, pos_label, classes)
    check_same_classes(samples)
    if (common_samples := select_common_rows(samples)) is None:
        raise InvalidInputError(
            "no row has a forecast from every model, but a Murphy diagram compares them on the "
            "same rows; pass fewer models"
        )
    ax = draw_murphy_diagram(get_or_create_axes(ax, (7, 4.5)), common_samples, logit, color)
    first_sample = next(iter(common_samples.values()))
    if any(len(sample) > len(first_sample) for sample in samples.values()):
        row_count = format_count(first_sample.weights.observation_count, "common row")
        ax.set_title(f"On {row_count}", size="medium")
    return ax


def draw_murphy_diagram[Name: Label](
    ax: Axes, samples: Mapping[Name, Sample], logit: bool | None = None, color: str | None = None
) -> Axes:
    """Draw the curve of each of `samples`, which have the same rows, labelled with its key."""
    curves = [compute_murphy_curve(sample) for sample in samples.values()]
    if get_series_lines(ax):
        logit = ax.get_xscale() == "logit"
    elif logit is None:
        logit = _needs_logit_axis(samples.values())
    axis = ProbabilityAxis()
    if logit:
        limits = [np.array(ax.get_xlim())] if get_series_lines(ax) else []
        axis = ProbabilityAxis.from_probabilities(
            np.concatenate(limits + [x[s > _VISIBLE_SCORE_RATIO * s.max()] for x, s in curves])
        )
    labels = abbreviate_labels(samples, 40 if len(samples) == 1 else 28)
    for name, (thresholds, scores) in zip(samples, curves, strict=True):
        if logit:
            grid = np.setdiff1d(axis.compute_bin_edges(_LOGIT_GRID_SIZE), thresholds)
            indices = thresholds.searchsorted(grid)
            scores = np.insert(scores, indices, np.interp(grid, thresholds, scores))
            thresholds = np.insert(thresholds, indices, grid)
        style = get_next_style(ax, color)
        (line,) = ax.plot(thresholds, scores, color=style.color, linestyle=style.linestyle)
        register_series(ax, line).set_linewidth(1.4)
        set_series_label(ax, None if name is None else labels[name], "upper right")
    axis.configure_x_axis(ax)
    peak_score = max(np.asarray(line.get_ydata()).max() for line in get_series_lines(ax))
    ax.set(
        xlabel="Threshold" + (" (logit scale)" if logit else ""),
        ylabel="Mean elementary score",
        ylim=(0, (1.05 if ax.get_legend() is None else 1.3) * peak_score or 1),
    )
    apply_grid_style(ax)
    return ax


def compute_murphy_curve(sample: Sample) -> tuple[np.ndarray, np.ndarray]:
    """Compute the vertices of the piecewise linear mean elementary score, in O(n log n) time.

    Each distinct probability has two vertices: the limit from the left, then the value there.
    """
    weight = sample.weights.to_array() / sample.total_weight
    y = sample.y
    if not sample.is_binary:
        weight = weight[:, None]
        y = y[:, None] == np.arange(len(sample.classes)) if y.ndim == 1 else y
    breakpoints, codes = np.unique(sample.scores.ravel(), return_inverse=True)
    events = np.bincount(codes, (weight * y).ravel())
    non_events = np.bincount(codes, (weight * (1.0 - y)).ravel())
    # The weights of misses and of false alarms are constant between breakpoints.
    misses = np.append(0, events.cumsum()).repeat(2)
    false_alarms = np.append(non_events[::-1].cumsum()[::-1], 0).repeat(2)
    thresholds = np.concatenate([[0.0], breakpoints.repeat(2), [1.0]])
    return thresholds, (1 - thresholds) * misses + thresholds * false_alarms


def _needs_logit_axis(samples: Iterable[Sample]) -> bool:
    """Apply `prefers_logit_axis` to the pooled `samples`, or to their top labels."""
    p, weight, y = np.hstack(
        [(top.scores, top.weights.to_array(), top.y) for top in map(to_top_label_sample, samples)]
    )
    return prefers_logit_axis(p, weight, float(np.average(y, weights=weight)))
