"""The multiclass maps of temperature scaling and of one-vs-rest calibration."""

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from calibrant.maps.base import (
    BinaryMap,
    CalibrationMap,
    ParameterArray,
    check_same_scale,
    check_shape,
)
from calibrant.numerics.arrays import (
    MIN_POSITIVE_FLOAT64,
    Array,
    as_float,
    cast_like,
    clip,
    get_namespace,
    softmax,
    subtract_row_max,
)
from calibrant.validation.errors import require_condition
from calibrant.validation.scales import Scale


def compute_floored_logits(x: Array, scale: Scale, floor: float) -> Array:
    """Compute logits minus their row's maximum, with probabilities clipped below at `floor`.

    For logits, `floor` is relative to the probability of the row's top class.
    """
    logits = subtract_row_max(scale.to_class_logits(x, floor))
    return logits if scale.is_probability or not floor else clip(logits, math.log(floor))


@dataclass(frozen=True, eq=False)
class SoftmaxMap(CalibrationMap):
    """softmax(slope z): temperature scaling. `floor` replaces a probability of 0."""

    kind: ClassVar[str] = "softmax"

    slope: ParameterArray
    floor: float

    def compute_logits(self, x: Array) -> Array:
        relative_logits = compute_floored_logits(x, self.scale, self.floor)
        slope = cast_like(self.slope, relative_logits)
        float_info = get_namespace(relative_logits).finfo(relative_logits.dtype)
        return relative_logits * clip(
            slope, float(float_info.smallest_normal), float(float_info.max)
        )

    def compute_probabilities(self, x: Array) -> Array:
        xp = get_namespace(x)
        exp_logits = xp.exp(self.compute_logits(x))
        return exp_logits / xp.sum(exp_logits, axis=-1, keepdims=True)

    def validate(self, n_classes: int) -> None:
        require_condition(
            np.ndim(self.slope) == 0 and self.slope > 0,
            f"slope must be a positive scalar, got {self.slope}",
        )
        require_condition(0 <= self.floor < 1, f"floor must be in [0, 1), got {self.floor}")


@dataclass(frozen=True, eq=False)
class OneVsRestMap(CalibrationMap):
    """A stack of one-vs-rest binary maps, whose outputs are normalized to sum to 1.

    A class with 0 in `fitted_mask` keeps its input probability. So does a row that maps to zeros.
    """

    kind: ClassVar[str] = "one-vs-rest"

    class_maps: BinaryMap
    fitted_mask: ParameterArray | None = None

    @property
    def base_map(self) -> CalibrationMap:
        return self.class_maps

    def compute_probabilities(self, x: Array) -> Array:
        xp = get_namespace(x)
        p = self.class_maps.compute_probabilities(self.scale.to_one_vs_rest(x))
        row_sum = xp.sum(p, axis=-1, keepdims=True)
        # NumPy code is not traced, so it may branch on the data to skip the softmax.
        if xp is np and self.fitted_mask is None and row_sum.all():
            return p / row_sum
        input_p = softmax(as_float(self.scale.to_class_logits(x, 0.0)))
        if self.fitted_mask is not None:
            p = xp.where(cast_like(self.fitted_mask, p) > 0, p, input_p)
            row_sum = xp.sum(p, axis=-1, keepdims=True)
        return xp.where(row_sum == 0, input_p, p / xp.where(row_sum == 0, 1.0, row_sum))

    def compute_logits(self, x: Array) -> Array:
        return get_namespace(x).log(clip(self.compute_probabilities(x), MIN_POSITIVE_FLOAT64))

    def validate(self, n_classes: int) -> None:
        check_same_scale("curves", self.class_maps, self.scale)
        if self.fitted_mask is not None:
            check_shape("seen", self.fitted_mask, (n_classes,))
        self.class_maps.validate_stack((n_classes,))
