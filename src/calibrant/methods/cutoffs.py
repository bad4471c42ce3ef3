"""Invert a binary calibration map by bisection, to the precision of one float64 ULP."""

from collections.abc import Callable
from numbers import Number
from typing import NamedTuple

import numpy as np

from calibrant.exceptions import InvalidParameterError
from calibrant.maps import CalibrationMap, compute_calibrated_probabilities
from calibrant.numerics.arrays import MAX_FINITE_SCORE
from calibrant.runtime.model import CalibrationModel
from calibrant.validation.categories import CategoricalColumn
from calibrant.validation.containers import ArrayLike, as_float_parameter
from calibrant.validation.errors import format_value
from calibrant.validation.scales import Scale

_SIGN_BIT = np.int64(-(2**63))


class Cutoffs(NamedTuple):
    """The cut-off for each target probability. If all scores reach it, the bound of the scale."""

    scores: np.ndarray
    is_increasing: np.ndarray
    """True if scores at or above the cut-off reach the target; False if those at or below do."""


def find_cutoffs(
    model: CalibrationModel,
    p: float | ArrayLike,
    groups: ArrayLike | CategoricalColumn | None = None,
) -> Cutoffs:
    """Find the scores at which `model` reaches `p`. See `Calibrator.inverse_transform`."""
    model.require_binary("a cut-off")
    model.require_no_features("cut-off; compare its probabilities with the threshold")
    targets = as_float_parameter(p, "p", "probabilities, such as 0.05 for 5%")
    if targets.shape[1:] not in ((), (1,)):
        raise InvalidParameterError(
            f"p has shape {targets.shape}, but must have one column; pass only the probabilities "
            "of the positive class"
        )
    targets = targets.ravel()
    if (is_invalid := ~((targets >= 0) & (targets <= 1))).any():
        raise InvalidParameterError(
            f"{targets[is_invalid][0]:g} is not a probability; p must be in [0, 1], such as 0.05 "
            "for 5%"
        )

    if isinstance(groups, str | Number):  # broadcast one segment to all targets
        groups = [groups] * len(targets)
    codes = model.encode_context(groups, len(targets))
    codes = np.zeros(len(targets), int) if codes is None else codes
    scores, is_increasing = np.empty(len(targets)), np.empty(len(targets), bool)
    for code in np.unique(codes).tolist():
        mask = codes == code
        with np.errstate(over="ignore", under="ignore"):
            scores[mask], is_increasing[mask] = _invert_map(
                model.map.get_segment_map(code), model.scale, targets[mask]
            )
    shape = np.shape(p)  # type: ignore[arg-type]
    return Cutoffs(scores.reshape(shape), is_increasing.reshape(shape))


def find_min_scores(scale: Scale, p: np.ndarray) -> np.ndarray:
    """Find the lowest float64 scores on `scale` whose uncalibrated probabilities reach `p`.

    Unlike the inverse formula, this is exact: no rounding error moves a score across the result.
    """
    min_score, max_score = scale.from_logits(np.array([-MAX_FINITE_SCORE, MAX_FINITE_SCORE]))
    with np.errstate(over="ignore", under="ignore"):
        scores = _solve_by_bisection(
            lambda x: scale.base.to_probabilities(scale.to_base(x)),
            p,
            np.full(len(p), min(min_score, 0.0)),
            np.full(len(p), max_score),
        )
    return np.where(p > 0, scores, -np.inf if min_score < 0 else 0.0)


def _invert_map(
    calibration_map: CalibrationMap, scale: Scale, targets: np.ndarray
) -> tuple[np.ndarray, bool]:
    """Return the cut-offs of `targets` on `scale`, and whether `calibration_map` is increasing."""

    def compute_probabilities(scores: np.ndarray) -> np.ndarray:
        x = scale.to_base(scores)
        if (bounds := calibration_map.base_map.bounds) is not None:
            x = x.clip(*bounds)
        return compute_calibrated_probabilities(calibration_map, x, np.float64)

    breakpoints = calibration_map.base_map.monotonicity_grid
    if scale is not calibration_map.scale:
        breakpoints = scale.from_logits(calibration_map.scale.to_logits(breakpoints))
    min_score, max_score = scale.from_logits(np.array([-MAX_FINITE_SCORE, MAX_FINITE_SCORE]))
    # The sigmoid of the lowest logit is slightly above 0, which is also a valid score.
    grid = np.concatenate([[min(min_score, 0.0)], breakpoints, [max_score]])
    values = compute_probabilities(grid)
    is_increasing = bool(values[-1] >= values[0])
    if not is_increasing:
        grid, values = grid[::-1], values[::-1]

    if (is_out_of_range := (targets < values.min()) | (targets > values.max())).any():
        raise InvalidParameterError(
            f"no score has a probability of {format_value(targets[is_out_of_range][0])}; p must be "
            f"in the calibrator's output range, from "
            f"{format_value(values.min())} to {format_value(values.max())}"
        )
    crossings = np.maximum.accumulate(values).searchsorted(targets)
    suffix_min = np.minimum.accumulate(values[::-1])[::-1]
    if (is_ambiguous := suffix_min[crossings] < targets).any():
        raise InvalidParameterError(
            f"the calibration map crosses p={targets[is_ambiguous][0]:g} more than once, so the "
            "cut-off is not unique; fit a monotone method, such as the default"
        )
    scores = _solve_by_bisection(
        compute_probabilities, targets, grid[(crossings - 1).clip(0)], grid[crossings]
    )
    is_finite = np.abs(scores) < MAX_FINITE_SCORE
    return np.where(is_finite, scores, np.copysign(np.inf, scores)), is_increasing


def _solve_by_bisection(
    compute_probabilities: Callable[[np.ndarray], np.ndarray],
    targets: np.ndarray,
    start_scores: np.ndarray,
    end_scores: np.ndarray,
) -> np.ndarray:
    """Find the first float from `start_scores` to `end_scores` whose probability reaches `targets`.

    The bisection is over the floats' ordinals, so 64 iterations give an exact result.
    """
    start = _convert_ordinals(start_scores.view(np.int64))
    end = _convert_ordinals(end_scores.view(np.int64))
    for _ in range(64):
        midpoint = (start >> 1) + (end >> 1) + (start & end & 1)
        is_reached = compute_probabilities(_convert_ordinals(midpoint).view(np.float64)) >= targets
        start, end = np.where(is_reached, start, midpoint), np.where(is_reached, midpoint, end)
    return _convert_ordinals(end).view(np.float64)


def _convert_ordinals(bits: np.ndarray) -> np.ndarray:
    """Convert float64 bit patterns to integers with the same order. This is its own inverse."""
    return np.where(bits < 0, _SIGN_BIT - bits, bits)
