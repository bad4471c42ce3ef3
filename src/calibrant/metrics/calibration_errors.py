"""Binned calibration errors (ECE and MCE), and the kernel-smoothed calibration error (smECE)."""

import numpy as np
from scipy.fft import dct

from calibrant.formatting.docstrings import fill_docstring
from calibrant.metrics.binary_views import evaluate_binary_views
from calibrant.numerics.bins import compute_bin_edges, sum_by_bin
from calibrant.numerics.blocks import reduce_blocks
from calibrant.validation.containers import ArrayLike
from calibrant.validation.errors import check_binning_options
from calibrant.validation.options import BinningStrategy, Label, MetricKind, ScaleOption
from calibrant.validation.sample import Sample
from calibrant.validation.validators import AggregatedInput, validate_evaluation_input

_GRID_STEPS = 4096  # intervals into which the smooth calibration error discretizes [0, 1]
_MIN_BANDWIDTH = 2 / _GRID_STEPS  # the grid cannot resolve a narrower kernel


@fill_docstring
def expected_calibration_error(
    y: ArrayLike | AggregatedInput,
    p: ArrayLike | None = None,
    n_bins: int = 10,
    strategy: BinningStrategy = "uniform",
    *,
    kind: MetricKind | None = None,
    sample_weight: ArrayLike | None = None,
    counts: ArrayLike | None = None,
    scale: ScaleOption = "probability",
    pos_label: Label = None,
    classes: ArrayLike | None = None,
) -> float:
    """Compute the expected calibration error (ECE).

    It is the mean over bins of |observed rate − mean probability|, weighted by each bin's
    proportion of the rows. With ``kind="classwise"``, it is averaged over the classes.
    Naeini, Cooper and Hauskrecht (2015), doi:10.1609/aaai.v29i1.9602.

    Parameters
    ----------
    {y, p}
    {bins}
    {kind}
    {sample_weight}
    {counts}
    {scale of p}
    {pos_label, classes}

    Returns
    -------
    float

    Examples
    --------
    >>> round(expected_calibration_error([0, 1], [0.3, 0.35]), 3)
    0.175
    """
    check_binning_options(n_bins, strategy)
    sample = validate_evaluation_input(y, p, sample_weight, counts, pos_label, classes, scale)
    errors = evaluate_binary_views(
        lambda view: compute_binary_ece(view, n_bins, strategy), sample, kind
    )
    return sum(errors) / len(errors)


@fill_docstring
def maximum_calibration_error(
    y: ArrayLike | AggregatedInput,
    p: ArrayLike | None = None,
    n_bins: int = 10,
    strategy: BinningStrategy = "uniform",
    *,
    kind: MetricKind | None = None,
    sample_weight: ArrayLike | None = None,
    counts: ArrayLike | None = None,
    scale: ScaleOption = "probability",
    pos_label: Label = None,
    classes: ArrayLike | None = None,
) -> float:
    """Compute the maximum calibration error (MCE).

    It is the maximum over non-empty bins of |observed rate − mean probability|, and with
    ``kind="classwise"`` also over the classes. A bin with a single row can determine it, so
    ``strategy="quantile"`` gives a lower variance.

    Parameters
    ----------
    {y, p}
    {bins}
    {kind}
    {sample_weight}
    {counts}
    {scale of p}
    {pos_label, classes}

    Returns
    -------
    float

    Examples
    --------
    >>> round(maximum_calibration_error([0, 1, 1], [0.2, 0.6, 0.6]), 3)
    0.4
    """
    check_binning_options(n_bins, strategy)
    sample = validate_evaluation_input(y, p, sample_weight, counts, pos_label, classes, scale)
    return max(
        evaluate_binary_views(
            lambda view: _compute_binary_mce(view, n_bins, strategy), sample, kind
        )
    )


@fill_docstring
def smooth_calibration_error(
    y: ArrayLike | AggregatedInput,
    p: ArrayLike | None = None,
    sample_weight: ArrayLike | None = None,
    *,
    kind: MetricKind | None = None,
    counts: ArrayLike | None = None,
    scale: ScaleOption = "probability",
    pos_label: Label = None,
    classes: ArrayLike | None = None,
) -> float:
    """Compute the smooth calibration error (smECE), which requires no bins.

    It is ∫ |mean of (y − p) K(t, p)| dt, at the bandwidth σ that equals the result. K is a Gaussian
    kernel with standard deviation σ (at least 0.0005), reflected at 0 and 1.
    Błasiok and Nakkiran (2024), arXiv:2309.12236.

    Parameters
    ----------
    {y, p}
    {sample_weight}
    {kind}
    {counts}
    {scale of p}
    {pos_label, classes}

    Returns
    -------
    float

    Examples
    --------
    >>> round(smooth_calibration_error([0, 0, 0, 1], [0.5] * 4), 3)
    0.25
    """
    sample = validate_evaluation_input(y, p, sample_weight, counts, pos_label, classes, scale)
    errors = evaluate_binary_views(_compute_binary_smooth_error, sample, kind)
    return sum(errors) / len(errors)


def compute_binary_ece(
    sample: Sample, n_bins: int = 10, strategy: BinningStrategy = "uniform"
) -> float:
    """Compute the expected calibration error of a binary `sample`."""
    edges = compute_bin_edges(sample.scores, sample.weights.values, n_bins, strategy)

    def sum_block(p: np.ndarray, y: np.ndarray, weight: np.ndarray | None) -> np.ndarray:
        return sum_by_bin(p, edges, _compute_weighted_residuals(p, y, weight))[0]

    residual_sums = reduce_blocks(sum_block, sample.scores, sample.y, sample.weights.values)
    return float(np.abs(residual_sums).sum() / sample.total_weight)


def _compute_binary_mce(sample: Sample, n_bins: int, strategy: BinningStrategy) -> float:
    """Compute the maximum calibration error of a binary `sample`."""
    edges = compute_bin_edges(sample.scores, sample.weights.values, n_bins, strategy)

    def sum_block(p: np.ndarray, y: np.ndarray, weight: np.ndarray | None) -> np.ndarray:
        return sum_by_bin(p, edges, _compute_weighted_residuals(p, y, weight), weight)

    residual_sums, weight_sums = reduce_blocks(
        sum_block, sample.scores, sample.y, sample.weights.values
    )
    return float(np.abs(residual_sums[weight_sums > 0] / weight_sums[weight_sums > 0]).max())


def _compute_binary_smooth_error(sample: Sample) -> float:
    """Compute the smooth calibration error of a binary `sample`, as a fixed point."""
    from scipy.optimize import brentq

    grid_residuals = (
        reduce_blocks(_sum_residuals_on_grid, sample.scores, sample.y, sample.weights.values)
        / sample.total_weight
    )
    grid_residuals[[0, -1]] *= 2  # the endpoints coincide with their reflections
    # Convolution with a reflected Gaussian is diagonal in the cosine basis, so one DCT suffices for
    # every bandwidth.
    spectrum = dct(grid_residuals, 1)

    def compute_error(bandwidth: float) -> float:
        steps = min(_GRID_STEPS, 2 ** int(np.log2(64 / bandwidth)))  # coarser for a wide kernel
        smoothed_spectrum = spectrum[: steps + 1] * np.exp(
            -np.minimum((np.pi * bandwidth * np.arange(steps + 1)) ** 2 / 2, 200)
        )
        return float(np.trapezoid(np.abs(dct(smoothed_spectrum, 1))) / (2 * steps))

    # The error decreases as the bandwidth increases, so this bounds the fixed point from above.
    max_error = compute_error(_MIN_BANDWIDTH)
    if max_error <= _MIN_BANDWIDTH or compute_error(max_error) >= max_error:
        return min(max_error, 1.0)
    return float(
        brentq(lambda sigma: compute_error(sigma) - sigma, _MIN_BANDWIDTH, max_error, xtol=1e-9)
    )


def _sum_residuals_on_grid(p: np.ndarray, y: np.ndarray, weight: np.ndarray | None) -> np.ndarray:
    """Compute Σ w (y − p) at each grid point, by linear binning."""
    residuals = _compute_weighted_residuals(p, y, weight)
    positions = np.multiply(p, _GRID_STEPS, dtype=float)
    lower_indices = positions.astype(np.intp)
    # In place, for speed: `positions` becomes the part of each residual for the upper neighbor.
    positions -= lower_indices
    positions *= residuals
    upper_sums = np.bincount(lower_indices, positions, _GRID_STEPS + 1)
    grid_sums = np.bincount(lower_indices, residuals, _GRID_STEPS + 1) - upper_sums
    grid_sums[1:] += upper_sums[:-1]
    return grid_sums


def _compute_weighted_residuals(
    p: np.ndarray, y: np.ndarray, weight: np.ndarray | None
) -> np.ndarray:
    """Compute w (y − p) in float64."""
    residuals = np.subtract(y, p, dtype=float)
    return residuals if weight is None else np.multiply(residuals, weight, out=residuals)
