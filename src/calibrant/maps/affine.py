"""The maps of vector scaling, matrix scaling and Dirichlet calibration."""

from dataclasses import dataclass
from typing import ClassVar

from calibrant.maps.base import CalibrationMap, ParameterArray, check_range, check_shape
from calibrant.maps.logistic import TwoSlopeLogisticMap
from calibrant.numerics.arrays import MAX_FINITE_SCORE, Array, cast_like, get_namespace, log_softmax
from calibrant.validation.errors import require_condition


@dataclass(frozen=True, eq=False)
class AffineSoftmaxMap(CalibrationMap):
    """softmax(W z + b), where `weights` is W or its diagonal, and z is ln p if `use_log_softmax`.

    A logit at least `max_logit_range` below its row's maximum represents a probability of 0. Its
    difference from that maximum is replaced by `floor`.
    """

    kind: ClassVar[str] = "affine-softmax"

    max_logit_range: float
    floor: float
    use_log_softmax: bool
    weights: ParameterArray
    biases: ParameterArray

    def compute_input_logits(self, x: Array) -> Array:
        """Compute z, the input of the affine transformation, from the scores `x`."""
        xp = get_namespace(x)
        z = self.scale.to_finite_logits(x)
        row_max = xp.max(z, axis=1, keepdims=True)
        relative_logits = xp.where(row_max - z < self.max_logit_range, z - row_max, self.floor)
        if self.use_log_softmax:
            return log_softmax(relative_logits)
        # A maximum of 1e30 or more is a clipped infinity.
        return relative_logits + xp.where(xp.abs(row_max) < 1e30, row_max, 0.0)

    def compute_logits(self, x: Array) -> Array:
        z = self.compute_input_logits(x)
        weights = cast_like(self.weights, z)
        return (z * weights if weights.ndim == 1 else z @ weights.T) + cast_like(self.biases, z)

    def validate(self, n_classes: int) -> None:
        check_shape("weights", self.weights, (n_classes,), (n_classes, n_classes))
        check_shape("biases", self.biases, (n_classes,))
        check_range("weights", self.weights)
        check_range("biases", self.biases)
        require_condition(
            -MAX_FINITE_SCORE <= self.floor < 0 < self.max_logit_range,
            f"floor must be in [{-MAX_FINITE_SCORE:g}, 0) and max_gap must be positive, "
            f"got {self.floor} and {self.max_logit_range}",
        )


@dataclass(frozen=True, eq=False)
class BinaryAffineMap(TwoSlopeLogisticMap):
    """sigmoid(left_slope ln p − right_slope ln(1 − p) + intercept), with slopes of either sign."""

    kind: ClassVar[str] = "affine-curve"

    def compute_logits(self, x: Array) -> Array:
        return self._compute_linear_predictor(x)
