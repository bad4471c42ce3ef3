"""The plot of a fitted calibration map."""

from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes

from calibrant.exceptions import InvalidParameterError
from calibrant.formatting.docstrings import fill_docstring
from calibrant.plot.axes import (
    ProbabilityAxis,
    get_next_style,
    get_or_create_axes,
    prefers_logit_axis,
    register_series,
    set_series_label,
)
from calibrant.runtime.model import CalibrationModel, apply_map
from calibrant.validation.containers import ArrayLike, as_2d_array, as_float_array
from calibrant.validation.scales import LOGIT, PROBABILITY, Scale

if TYPE_CHECKING:
    from calibrant.estimators.base import Calibrator

_POINT_COUNT = 1000  # the size of a curve's grid, and the maximum size of a scatter plot


@fill_docstring
def fitted_map(
    calibrator: "Calibrator",  # noqa: UP037 (inspect.signature would raise NameError)
    scores: ArrayLike | None = None,
    ax: Axes | None = None,
    *,
    label: str | None = None,
    color: str | None = None,
    logit: bool | None = None,
) -> Axes:
    """Plot the calibrated probability against the score.

    For multiclass data, each point is the probability of one row's top class before and after
    calibration. For a `PerGroup`, the plot shows the curve that the segments share.

    Parameters
    ----------
    calibrator : Calibrator
        A fitted calibrator.
    scores : array-like, optional
        Representative scores, which set the range of the plot. They are required for multiclass
        data, and for the scale "score", which is unbounded.
    {ax}
    {label, color}
    logit : bool, optional
        Use a logit scale for probabilities. The default is True if the calibrated probabilities of
        `scores` are mostly near 0 or 1.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> import calibrant as cb
    >>> from matplotlib.figure import Figure
    >>> calibrator = cb.PlattScaling().fit([0.2, 0.4, 0.6, 0.8], [0, 1, 0, 1])
    >>> fitted_map(calibrator, ax=Figure().subplots()).get_ylabel()
    'Calibrated probability'
    """
    model, base_scores = calibrator.fitted_, None
    if scores is not None:
        values = as_float_array(model.read_scores(scores), "scores")
        base_scores = model.scale.to_base(values, multiclass=as_2d_array(values).shape[1] > 1)
    ax = draw_calibration_map(model, base_scores, ax, logit=logit, color=color)
    set_series_label(ax, label)
    return ax


def draw_calibration_map(
    model: CalibrationModel,
    scores: np.ndarray | None,
    ax: Axes | None,
    *,
    logit: bool | None,
    color: str | None = None,
) -> Axes:
    """Draw the shared map of `model` over validated `scores` that are on the scale of that map."""
    scale, is_multiclass = model.map.scale, len(model.classes) > 2
    if (scale.is_ranking_only or is_multiclass) if scores is None else len(scores) == 0:
        raise InvalidParameterError(
            "scores is None or empty, but it is needed to set the range of this plot; pass "
            "representative scores as scores="
        )

    rows = None
    if scores is not None:
        rows = scores[np.linspace(0, len(scores) - 1, min(len(scores), _POINT_COUNT)).astype(int)]
        if logit is None:
            p = as_2d_array(apply_map(model.map.default_map, rows))
            p = p.max(axis=1) if is_multiclass else p[:, -1]
            logit = prefers_logit_axis(p, np.ones(len(p)), float(p.mean()))

    if rows is not None and is_multiclass:
        top_class_indices = np.arange(len(rows)), rows.argmax(axis=1)
        inputs = PROBABILITY.from_logits(rows, multiclass=True) if scale is LOGIT else rows
        x, p = inputs[top_class_indices], apply_map(model.map.default_map, rows)[top_class_indices]
    else:
        x = None if scores is None else scale.to_positive_score(scores)
        if x is not None and logit and scale.is_probability:
            x = x[(x > 0) & (x < 1)]
        x = _build_score_grid(x, scale)
        p = apply_map(model.map.default_map, x)

    is_x_probability = scale.is_probability or (not scale.is_ranking_only and is_multiclass)
    axis = (
        ProbabilityAxis.from_probabilities(np.append(p, x) if is_x_probability else p)
        if logit
        else ProbabilityAxis()
    )
    ax = get_or_create_axes(ax)
    axis.configure_axes(ax, square=is_x_probability)
    x, p = axis.clip(x) if is_x_probability else x, axis.clip(p)
    style = get_next_style(ax, color)
    if is_multiclass:
        (line,) = ax.plot(x, p, ".", color=style.color, markersize=3, alpha=0.4, markeredgewidth=0)
    else:
        (line,) = ax.plot(x, p, style.linestyle, color=style.color, linewidth=1.8, clip_on=False)
    register_series(ax, line)
    x_label = "Probability as given" if is_x_probability else scale.name.capitalize()
    ax.set(
        xlabel=f"{x_label} (top class)" if is_multiclass else x_label,
        ylabel="Calibrated probability",
    )
    return ax


def _build_score_grid(scores: np.ndarray | None, scale: Scale) -> np.ndarray:
    """Combine a uniform grid with the quantiles of `scores`, or with a logit grid if it is None."""
    if scores is None:
        x = scale.from_logits(np.linspace(-8, 8, _POINT_COUNT))
        return np.union1d(x, np.linspace(0, 1, _POINT_COUNT)) if scale.is_probability else x
    subsample = scores[:: len(scores) // 100_000 + 1].astype(float)
    subsample = subsample[np.isfinite(subsample)]
    quantiles = np.quantile(
        subsample if len(subsample) else [0.0], np.linspace(0.001, 0.999, _POINT_COUNT)
    )
    return np.union1d(quantiles, np.linspace(quantiles[0], quantiles[-1], _POINT_COUNT))
