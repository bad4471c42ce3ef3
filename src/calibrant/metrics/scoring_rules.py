"""Proper scoring rules: the log loss and the Brier score."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from calibrant.formatting.docstrings import fill_docstring
from calibrant.numerics.blocks import reduce_blocks
from calibrant.validation.containers import ArrayLike
from calibrant.validation.options import Label, ScaleOption
from calibrant.validation.sample import Sample
from calibrant.validation.validators import AggregatedInput, validate_evaluation_input

LOG_LOSS_EPSILON = 2.0**-52
"""The lower clip bound of probabilities in the log loss."""


def compute_row_log_losses(p: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Compute each row's log loss. `p` and `y` are shaped like the scores and `y` of a `Sample`."""
    if p.ndim == 2:
        return (
            (y * _compute_negative_log(p)).sum(axis=1)
            if y.ndim == 2
            else _compute_negative_log(p[np.arange(len(y)), y])
        )
    p = p.astype(float, copy=False)
    if y.dtype.kind != "f" or ((y == 0) | (y == 1)).all():
        return _compute_negative_log(np.abs((y == 0) - p))
    y = y.astype(float, copy=False)
    return y * _compute_negative_log(p) + (1 - y) * _compute_negative_log(1 - p)


def _compute_negative_log(p: np.ndarray) -> np.ndarray:
    return -np.log(np.maximum(p, LOG_LOSS_EPSILON, dtype=float))


def compute_row_brier_losses(p: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Compute each row's squared error, summed over the classes if there are more than two."""
    if p.ndim == 1:
        return np.subtract(p, y, dtype=float) ** 2
    error = p.astype(float)
    if y.ndim == 2:
        error -= y
    else:
        error[np.arange(len(y)), y] -= 1
    return np.einsum("ij,ij->i", error, error)


def compute_mean_loss(
    row_loss: Callable[[np.ndarray, np.ndarray], np.ndarray], sample: Sample
) -> float:
    """Compute the weighted mean of ``row_loss(p, y)`` over a `sample` of probabilities."""

    def sum_block(p: np.ndarray, y: np.ndarray, weight: np.ndarray | None) -> float:
        return float((row_loss(p, y) if weight is None else row_loss(p, y) * weight).sum())

    return (
        reduce_blocks(sum_block, sample.scores, sample.y, sample.weights.values)
        / sample.total_weight
    )


def compute_label_variance(sample: Sample, row_mask: np.ndarray | None = None) -> float:
    """Compute the weighted mean of y (1 − y). Rows outside `row_mask` contribute 0.

    It is the Brier score of 0/1 outcomes with mean y, minus that of the soft labels y.
    """
    if sample.y.dtype.kind != "f":
        return 0.0
    labels = sample.y if row_mask is None else (sample.y.T * row_mask).T
    return compute_mean_loss(
        lambda _, y: (y * (1.0 - y)).reshape(len(y), -1).sum(axis=1), replace(sample, y=labels)
    )


def compute_counted_label_variance(sample: Sample) -> float:
    """Compute the label variance of rows with a count above 1, whose labels are event rates."""
    counts = sample.weights.counts
    return 0.0 if counts is None else compute_label_variance(sample, counts > 1)


def compute_brier_score(sample: Sample) -> float:
    """Compute the Brier score of a `sample` of probabilities."""
    squared_error = compute_mean_loss(compute_row_brier_losses, sample)
    return squared_error + compute_counted_label_variance(sample)


@fill_docstring
def log_loss(
    y: ArrayLike | AggregatedInput,
    p: ArrayLike | None = None,
    sample_weight: ArrayLike | None = None,
    *,
    counts: ArrayLike | None = None,
    scale: ScaleOption = "probability",
    pos_label: Label = None,
    classes: ArrayLike | None = None,
) -> float:
    """Compute the log loss: the mean of −ln(probability of the observed class), in nats.

    Probabilities are clipped below at 2⁻⁵², so the loss of one row is at most 36.04.

    Parameters
    ----------
    {y, p}
    {sample_weight}
    {counts}
    {scale of p}
    {pos_label, classes}

    Returns
    -------
    float

    Examples
    --------
    >>> round(log_loss([1, 0], [0.5, 0.5]), 4)
    0.6931
    """
    sample = validate_evaluation_input(y, p, sample_weight, counts, pos_label, classes, scale)
    return compute_mean_loss(compute_row_log_losses, sample)


@fill_docstring
def brier_score(
    y: ArrayLike | AggregatedInput,
    p: ArrayLike | None = None,
    sample_weight: ArrayLike | None = None,
    *,
    counts: ArrayLike | None = None,
    scale: ScaleOption = "probability",
    pos_label: Label = None,
    classes: ArrayLike | None = None,
) -> float:
    """Compute the Brier score: the mean of (p − y)².

    It is that of the positive class for two classes, and the sum over the classes for more. A
    fractional label with a count is scored as the equivalent rows of 0s and 1s.
    Brier (1950), doi:10.1175/1520-0493(1950)078<0001:VOFEIT>2.0.CO;2.

    Parameters
    ----------
    {y, p}
    {sample_weight}
    {counts}
    {scale of p}
    {pos_label, classes}

    Returns
    -------
    float

    Examples
    --------
    >>> brier_score([1, 0], [0.75, 0.25])
    0.0625
    """
    sample = validate_evaluation_input(y, p, sample_weight, counts, pos_label, classes, scale)
    return compute_brier_score(sample)
