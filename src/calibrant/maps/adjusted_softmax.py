"""The multiclass map of `AutoCalibration`: temperature scaling, then a weighted sum of terms."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from calibrant.maps.base import CalibrationMap, ParameterArray, check_range, check_shape
from calibrant.numerics.arrays import (
    MAX_FINITE_SCORE,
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

LOG_P_RANGES = ((-1.0, 0.0), (-3.0, -1.0), (-7.0, -3.0), (None, -7.0))
"""The ranges of ln p that each have a separate slope."""
MAX_ABS_COMPRESSED_LOG_P = 40.0
"""The bound on the magnitude of the output of `compress_log_probabilities`."""
MIN_TOP_CLASS_RATIO = 1.01
"""The ratio of a preserved top class to the runner-up, large enough for rounding to float16."""


class DesignTerms(NamedTuple):
    """The design terms of a block of rows. The calibrated logits are linear in them."""

    shared: list[Array]
    """Terms that broadcast to (n, k), each with one weight for all classes."""
    diagonal: Array
    """An (n, k) term. Each class has a weight for its column only."""
    inputs: Array
    """An (n, d) term. Each class has a weight for every column. Column 0 is 1, for the bias."""

    def compute_logits(self, shared_weights: Array, class_weights: Array) -> Array:
        """Compute the logits.

        `class_weights` has shape (1 + d, k): the weights of `diagonal`, then those of `inputs`.
        """
        is_bias_only = class_weights.shape[0] == 2
        z = (
            class_weights[1, :]
            if is_bias_only
            else compute_matrix_product(self.inputs, class_weights[1:, :])
        )
        z = self.diagonal * class_weights[0, :] + z
        for index, term in enumerate(self.shared):
            z = z + shared_weights[index] * term
        return z


def compute_matrix_product(a: Array, b: Array) -> Array:
    """Compute ``a @ b``. A narrow NumPy result is column-major, without a copy."""
    return (b.T @ a.T).T if isinstance(a, np.ndarray) and b.shape[1] < 64 else a @ b


def compute_relative_logits(
    x: Array, scale: Scale, floor: float, use_float32: bool = False
) -> Array:
    """Subtract each row's maximum from its logits, and clip the differences below at `floor`."""
    relative_logits = clip(subtract_row_max(scale.to_finite_logits(x)), floor)
    return relative_logits.astype(np.float32) if use_float32 else relative_logits


def apply_temperature(relative_logits: Array, slope: Array) -> Array:
    """Compute ln p after temperature scaling with `slope` = 1 / T."""
    xp = get_namespace(relative_logits)
    z = relative_logits * cast_like(slope, relative_logits)
    return z - xp.log(xp.sum(compute_clipped_exp(z), axis=1, keepdims=True))


def compute_clipped_exp(log_p: Array) -> Array:
    """Compute exp(`log_p`), clipped below to avoid subnormal numbers, which are very slow."""
    xp = get_namespace(log_p)
    return xp.exp(clip(log_p, -100.0 if log_p.dtype == xp.float64 else -40.0))


def compress_log_probabilities(log_p: Array) -> Array:
    """Compress `log_p` towards a lower bound, so that improbable classes do not dominate a sum."""
    return log_p / (1 - log_p * (1 / MAX_ABS_COMPRESSED_LOG_P))


@dataclass(frozen=True, eq=False)
class AdjustedSoftmaxMap(CalibrationMap):
    """The softmax of a weighted sum of `DesignTerms`, mixed with the uniform distribution."""

    kind: ClassVar[str] = "adjusted-softmax"
    is_interior: ClassVar[bool] = True

    floor: float
    """The clip bound of a logit relative to its row's maximum. It replaces a probability of 0."""
    slope: ParameterArray
    """The inverse temperature, 1 / T."""
    min_log_probability: float
    """The minimum ln p in the calibration set. Below it, only the temperature applies."""
    class_mean_probabilities: ParameterArray
    """The mean probability of each class."""
    class_center: ParameterArray
    """The compressed ln p at which each class's diagonal term is centered."""
    row_mean_center: ParameterArray
    row_mean_scale: ParameterArray
    """The center and the multiplier that standardize a row's mean compressed ln p."""
    pca_center: ParameterArray | None
    principal_axes: ParameterArray | None
    """The (k, r) principal axes of the compressed ln p. None if there are too many classes."""
    interaction_limits: ParameterArray | None
    """Clip bounds (±) of the leading principal components, which are multiplied in pairs."""
    shared_weights: ParameterArray
    class_weights: ParameterArray
    """The arguments of `DesignTerms.compute_logits`."""
    smoothing: float
    """The mixture weight of the uniform distribution."""
    keep_top_class: bool

    def compute_terms(self, log_p: Array) -> DesignTerms:
        """Compute the design terms from `log_p`, the output of temperature scaling."""
        xp = get_namespace(log_p)
        log_p = clip(log_p, self.min_log_probability)
        compressed_log_p = compress_log_probabilities(log_p)
        row_mean = xp.sum(compressed_log_p, axis=1, keepdims=True) / log_p.shape[1] - cast_like(
            self.row_mean_center, log_p
        )
        range_terms = [clip(log_p, low, high) for low, high in LOG_P_RANGES]
        row_temperature = compressed_log_p * clip(
            row_mean * cast_like(self.row_mean_scale, log_p), -3.0, 3.0
        )
        # This term removes or restores a class imbalance.
        log_class_prior = xp.log(cast_like(self.class_mean_probabilities, log_p))
        return DesignTerms(
            [log_p, *range_terms, row_temperature, log_class_prior],
            compressed_log_p - cast_like(self.class_center, log_p),
            self._compute_inputs(compressed_log_p),
        )

    def _compute_inputs(self, compressed_log_p: Array) -> Array:
        """Compute `DesignTerms.inputs`: 1, the principal components and their pairwise products."""
        xp = get_namespace(compressed_log_p)
        ones = xp.ones_like(compressed_log_p[:, :1])
        if self.interaction_limits is None:
            return ones
        components = compute_matrix_product(
            compressed_log_p - cast_like(self.pca_center, compressed_log_p),
            cast_like(self.principal_axes, compressed_log_p),
        )
        limits = cast_like(self.interaction_limits, compressed_log_p)
        top_components = xp.maximum(xp.minimum(components[:, : limits.shape[0]], limits), -limits)
        interactions = [
            top_components[:, i : i + 1] * top_components[:, i:] for i in range(limits.shape[0])
        ]
        return xp.concat([ones, components, *interactions], axis=1)

    def compute_probabilities(self, x: Array, use_float32: bool = False) -> Array:
        log_p = apply_temperature(
            compute_relative_logits(x, self.scale, self.floor, use_float32), self.slope
        )
        z = self.compute_terms(log_p).compute_logits(
            cast_like(self.shared_weights, log_p), cast_like(self.class_weights, log_p)
        )
        tail_offset = clip(log_p - self.min_log_probability, None, 0.0)
        q = softmax(z + tail_offset) * (1 - self.smoothing) + self.smoothing / x.shape[1]
        return _restore_top_class(x, q) if self.keep_top_class else q

    def compute_logits(self, x: Array) -> Array:
        return get_namespace(x).log(self.compute_probabilities(x))

    def validate(self, n_classes: int) -> None:
        input_count = 1
        expected: list[tuple[str, ParameterArray, tuple[int, ...]]] = [
            ("shared", self.shared_weights, (len(LOG_P_RANGES) + 3,)),
            ("slope", self.slope, ()),
            ("depth_centre", self.row_mean_center, ()),
            ("depth_unit", self.row_mean_scale, ()),
            ("shares", self.class_mean_probabilities, (n_classes,)),
            ("own_centre", self.class_center, (n_classes,)),
        ]
        if self.interaction_limits is not None:
            axis_count = np.asarray(self.principal_axes).size // n_classes
            limit_count = np.size(self.interaction_limits)
            require_condition(
                0 < limit_count <= axis_count,
                f"pair_limits must have from 1 to {axis_count} values, the number of axes, "
                f"got {limit_count}",
            )
            input_count += axis_count + limit_count * (limit_count + 1) // 2
            expected += [
                ("centre", self.pca_center, (n_classes,)),
                ("axes", self.principal_axes, (n_classes, axis_count)),
                ("pair_limits", self.interaction_limits, (limit_count,)),
            ]
        expected.append(("per_class", self.class_weights, (1 + input_count, n_classes)))
        for saved_key, array, shape in expected:
            check_shape(saved_key, array, shape)
            check_range(saved_key, array)
        require_condition(self.slope > 0, f"slope must be positive, got {self.slope}")
        min_probability = self.class_mean_probabilities.min()
        require_condition(min_probability > 0, f"shares must be positive, got {min_probability}")
        require_condition(
            all(-MAX_FINITE_SCORE <= bound < 0 for bound in (self.floor, self.min_log_probability)),
            f"floor and lowest must be in [{-MAX_FINITE_SCORE:g}, 0), "
            f"got {self.floor} and {self.min_log_probability}",
        )
        require_condition(
            0 < self.smoothing < 1, f"smoothing must be in (0, 1), got {self.smoothing}"
        )


def _restore_top_class(x: Array, q: Array) -> Array:
    """Adjust the probabilities `q` so that each row has the same top class as in `x`.

    If another class exceeds it, both move to about their mean, at `MIN_TOP_CLASS_RATIO`.
    """
    xp = get_namespace(q)
    columns = cast_like(np.arange(q.shape[1], dtype=float), q)
    is_top = columns == xp.astype(xp.argmax(as_float(x), axis=1, keepdims=True), q.dtype)
    top_q = xp.sum(xp.where(is_top, q, 0.0), axis=1, keepdims=True)
    max_other_q = xp.max(xp.where(is_top, 0.0, q), axis=1, keepdims=True)
    new_top_q = xp.maximum(top_q, (top_q + MIN_TOP_CLASS_RATIO * max_other_q) / 2)
    new_q = xp.where(is_top, new_top_q, xp.minimum(q, new_top_q / MIN_TOP_CLASS_RATIO))
    return new_q / xp.sum(new_q, axis=1, keepdims=True)
