"""Piecewise-linear and piecewise-constant binary maps, which are stored as lookup tables."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from calibrant.maps.base import BinaryMap, LookupTableMap, ParameterArray, check_range, check_shape
from calibrant.numerics.arrays import (
    MAX_FINITE_SCORE,
    Array,
    as_float,
    cast_like,
    clip,
    gather,
    get_namespace,
    logit,
)
from calibrant.numerics.bins import find_bin_indices
from calibrant.validation.errors import require_condition

# Two knots in this range may be so close that the slope overflows, unless the width is clipped.
_TINY_KNOT_RANGE = np.array([-1e-280, 1e-280])


def _validate_table(
    key: str,
    points: np.ndarray,
    values: np.ndarray,
    shape: tuple[int, ...],
    value_range: tuple[float, float] = (0, 1),
) -> None:
    """Check that `points`, saved as `key`, ascend, and that each has a value in `value_range`.

    `shape` is the expected shape of the leading axes.
    """
    require_condition(
        points.ndim == len(shape) + 1 and points.shape[:-1] == shape and points.size > 0,
        f"{key} must have the leading shape {shape} and one more, non-empty axis, "
        f"got shape {points.shape}",
    )
    check_shape("values", values, points.shape)
    check_range(key, points)
    check_range("values", values, *value_range)
    require_condition(np.diff(points) >= 0, f"{key} must be in ascending order")


def interpolate_linear(x: Array, knots: Array, values: Array) -> Array:
    """Interpolate linearly between `knots`, and extrapolate with the first and last of `values`."""
    xp = get_namespace(x)
    if xp is np and knots.ndim == 1 and x.size < 2**14:  # one call has a fraction of the overhead
        start, stop = knots.searchsorted(_TINY_KNOT_RANGE).tolist()
        if stop - start < 2:
            return np.interp(x, knots, values)
    knots, values = cast_like(knots, x), cast_like(values, x)
    width = xp.concat([knots[..., 1:], knots[..., -1:]], axis=-1) - knots
    increment = xp.concat([values[..., 1:], values[..., -1:]], axis=-1) - values
    x = clip(x, knots[..., 0], knots[..., -1])
    index = find_bin_indices(knots, x)
    slope = gather(increment / clip(width, 1e-300), index)
    return gather(values, index) + slope * (x - gather(knots, index))


@dataclass(frozen=True, eq=False)
class PiecewiseLinear(LookupTableMap):
    """Linear interpolation of probabilities. Outside `knots`: constant, or NaN if `is_bounded`."""

    kind: ClassVar[str] = "knots"

    knots: ParameterArray
    values: ParameterArray
    is_bounded: bool = False

    @property
    def bounds(self) -> tuple[Array, Array] | None:
        return (self.knots[..., 0], self.knots[..., -1]) if self.is_bounded else None

    def compute_probabilities(self, x: Array) -> Array:
        x = as_float(x)
        p = clip(interpolate_linear(x, self.knots, self.values), 0.0, 1.0)
        if self.bounds is None:
            return p
        (low, high), x = self.bounds, clip(x, -MAX_FINITE_SCORE, MAX_FINITE_SCORE)
        return get_namespace(x).where((x < cast_like(low, x)) | (x > cast_like(high, x)), np.nan, p)

    def validate_stack(self, shape: tuple[int, ...]) -> None:
        _validate_table("knots", self.knots, self.values, shape)


@dataclass(frozen=True, eq=False)
class HistogramMap(LookupTableMap):
    """A step function of the probability. Bin i is [starts[i], starts[i + 1])."""

    kind: ClassVar[str] = "steps"

    starts: ParameterArray
    values: ParameterArray

    @property
    def monotonicity_grid(self) -> np.ndarray:
        return np.asarray(self.scale.from_logits(logit((self.starts[:-1] + self.starts[1:]) / 2)))

    def compute_probabilities(self, x: Array) -> Array:
        p = self.scale.to_probabilities(x, self.scale.edge_tolerance)
        # Round the edges to the dtype of the scores, so that a float32 0.7 lies in [0.7, 0.8).
        index = find_bin_indices(cast_like(self.starts, p), p)
        p = as_float(p)
        return gather(cast_like(self.values, p), index) + 0 * p  # propagates NaN

    def validate_stack(self, shape: tuple[int, ...]) -> None:
        _validate_table("starts", self.starts, self.values, shape)
        require_condition(
            not self.scale.is_ranking_only,
            f"a histogram requires probabilities or logits, got scale {self.scale.name!r}",
        )
        require_condition(self.starts[..., 0] == 0, "the first value of starts must be 0")
        check_range("starts", self.starts, 0, 1)


@dataclass(frozen=True, eq=False)
class StepFunction(LookupTableMap):
    """A step function of the raw score, on any scale. Step i is [starts[i], starts[i + 1])."""

    kind: ClassVar[str] = "stairs"

    starts: ParameterArray
    values: ParameterArray

    @property
    def monotonicity_grid(self) -> np.ndarray:
        return np.asarray(self.starts[:-1] + self.starts[1:]) / 2

    def compute_probabilities(self, x: Array) -> Array:
        x = clip(as_float(x), -MAX_FINITE_SCORE, MAX_FINITE_SCORE)
        index = find_bin_indices(cast_like(self.starts, x), x)
        return gather(cast_like(self.values, x), index) + 0 * x  # propagates NaN

    def validate_stack(self, shape: tuple[int, ...]) -> None:
        _validate_table("starts", self.starts, self.values, shape)
        min_score = self.scale.bounds[0]
        require_condition(
            self.starts[..., 0] == min_score, f"the first value of starts must be {min_score}"
        )


@dataclass(frozen=True, eq=False)
class IntervalStepFunction(StepFunction):
    """A step function with a lower and an upper probability for each step."""

    kind: ClassVar[str] = "intervals"

    lower: ParameterArray
    upper: ParameterArray

    def build_bound_maps(self) -> list[StepFunction]:
        """Build the step functions of the lower and the upper probability."""
        return [StepFunction(self.scale, self.starts, bound) for bound in (self.lower, self.upper)]

    def validate_stack(self, shape: tuple[int, ...]) -> None:
        super().validate_stack(shape)
        for bound_map in self.build_bound_maps():
            bound_map.validate_stack(shape)


@dataclass(frozen=True, eq=False)
class LogitSpline(BinaryMap):
    """The binary map of `AutoCalibration`: a linear spline from input logit to calibrated logit.

    For ``scale="score"``, the input is the raw score.
    """

    kind: ClassVar[str] = "curve"
    is_interior: ClassVar[bool] = True

    knots: ParameterArray
    values: ParameterArray

    def compute_logits(self, x: Array) -> Array:
        return interpolate_linear(self.scale.to_logits(x), self.knots, self.values)

    def validate_stack(self, shape: tuple[int, ...]) -> None:
        _validate_table(
            "knots", self.knots, self.values, shape, (-MAX_FINITE_SCORE, MAX_FINITE_SCORE)
        )
