"""Binary maps that are a logistic function of z, the logit of the score.

z is clipped to [low, high], the finite logits that replace probabilities of 0 and 1.
"""

from dataclasses import dataclass, fields
from typing import ClassVar

import numpy as np

from calibrant.maps.base import BinaryMap, ParameterArray, check_range, check_shape
from calibrant.numerics.arrays import (
    Array,
    as_float,
    cast_like,
    clip,
    get_namespace,
    log_sigmoid,
    sigmoid,
)
from calibrant.validation.errors import require_condition


@dataclass(frozen=True, eq=False)
class _ClippedLogitMap(BinaryMap):
    """A binary map with an intercept, and clip bounds for the logit."""

    low: ParameterArray
    high: ParameterArray
    intercept: ParameterArray

    def _compute_clipped_logits(self, x: Array) -> Array:
        x = as_float(x)
        return self.scale.to_logits(x, cast_like(self.low, x), cast_like(self.high, x))

    def validate_stack(self, shape: tuple[int, ...]) -> None:
        for field in fields(self)[1:]:  # all but `scale`
            check_shape(field.name, getattr(self, field.name), shape)
        check_range("low and high", np.array([self.low, self.high]))
        require_condition(self.low <= self.high, "low must be less than or equal to high")


@dataclass(frozen=True, eq=False)
class LogisticMap(_ClippedLogitMap):
    """sigmoid(slope z + intercept): Platt scaling, and binary temperature scaling."""

    kind: ClassVar[str] = "line"

    slope: ParameterArray

    def compute_logits(self, x: Array) -> Array:
        z = self._compute_clipped_logits(x)
        return cast_like(self.slope, z) * z + cast_like(self.intercept, z)


@dataclass(frozen=True, eq=False)
class TwoSlopeLogisticMap(_ClippedLogitMap):
    """A map with the linear predictor left_slope ln p − right_slope ln(1 − p) + intercept."""

    left_slope: ParameterArray
    right_slope: ParameterArray

    def _compute_linear_predictor(self, x: Array) -> Array:
        z = self._compute_clipped_logits(x)
        if self.scale.is_probability:  # equivalent to log_sigmoid(z), and faster
            bounds = sigmoid(cast_like(self.low, z)), sigmoid(cast_like(self.high, z))
            log_p = get_namespace(z).log(clip(as_float(x), *bounds))
        else:
            log_p = log_sigmoid(z)
        slope_terms = cast_like(self.left_slope, z) * log_p + cast_like(self.right_slope, z) * (
            z - log_p
        )
        return slope_terms + cast_like(self.intercept, z)


@dataclass(frozen=True, eq=False)
class BetaMap(TwoSlopeLogisticMap):
    """floor + (ceiling − floor) sigmoid(left_slope ln p − right_slope ln(1 − p) + intercept)."""

    kind: ClassVar[str] = "beta"

    floor: ParameterArray
    ceiling: ParameterArray

    def compute_probabilities(self, x: Array) -> Array:
        return clip(
            _compute_scaled_sigmoid(self._compute_linear_predictor(x), self.floor, self.ceiling),
            None,
            1.0,
        )

    def compute_negative_probabilities(self, x: Array) -> Array:
        return clip(
            _compute_scaled_sigmoid(
                -self._compute_linear_predictor(x), 1 - self.ceiling, 1 - self.floor
            ),
            None,
            1.0,
        )

    def compute_logits(self, x: Array) -> Array:
        xp, eta = get_namespace(x), self._compute_linear_predictor(x)
        p = _compute_scaled_sigmoid(eta, self.floor, self.ceiling)
        return xp.log(p) - xp.log(_compute_scaled_sigmoid(-eta, 1 - self.ceiling, 1 - self.floor))

    def validate_stack(self, shape: tuple[int, ...]) -> None:
        super().validate_stack(shape)
        check_range("left and right", np.array([self.left_slope, self.right_slope]), low=0)
        require_condition(
            (self.floor >= 0) & (self.floor <= self.ceiling) & (self.ceiling <= 1),
            "floor and ceiling must satisfy 0 <= floor <= ceiling <= 1",
        )


def _compute_scaled_sigmoid(eta: Array, low: Array, high: Array) -> Array:
    """Compute sigmoid(`eta`), rescaled from [0, 1] to [low, high]."""
    return cast_like(low, eta) + cast_like(high - low, eta) * sigmoid(eta)
