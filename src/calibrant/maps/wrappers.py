"""Maps that wrap a fitted map: for prior shift, multilabel scores, segments and features."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar, cast

import numpy as np

from calibrant.maps.affine import AffineSoftmaxMap, BinaryAffineMap
from calibrant.maps.base import (
    BinaryMap,
    CalibrationMap,
    ParameterArray,
    check_range,
    check_same_scale,
    check_shape,
)
from calibrant.maps.logistic import BetaMap, LogisticMap
from calibrant.maps.piecewise import HistogramMap, PiecewiseLinear
from calibrant.maps.trees import FeatureCorrection
from calibrant.numerics.arrays import (
    MAX_FINITE_SCORE,
    Array,
    apply_branches,
    as_float,
    cast_like,
    gather,
    get_namespace,
)
from calibrant.validation.errors import require_condition
from calibrant.validation.features import FeatureEncoder, FeatureSetEncoder
from calibrant.validation.scales import Scale
from calibrant.validation.segments import SegmentEncoder

_MAX_ABS_COEFFICIENT = 1e6  # the bound on a saved slope or intercept
_SHIFT_TOLERANCE = 1e-12  # the rounding error of a shift followed by its inverse


@dataclass(frozen=True, eq=False)
class _WrapperMap(CalibrationMap):
    """A map that transforms the output of the `inner` map."""

    inner: CalibrationMap

    @property
    def base_map(self) -> CalibrationMap:
        return self.inner.base_map

    def replace_base_map(self, base_map: CalibrationMap) -> CalibrationMap:
        return replace(self, inner=self.inner.replace_base_map(base_map))

    @property
    def is_interior(self) -> bool:  # type: ignore[override]
        return self.inner.is_interior


def _validate_nested_map(
    key: str, nested_map: CalibrationMap, scale: Scale, n_classes: int, *, is_binary: bool
) -> None:
    """Validate a map inside a wrapper. It must not have labels, segments or features itself."""
    check_same_scale(key, nested_map, scale)
    require_condition(
        nested_map.is_binary == is_binary
        and not nested_map.is_multilabel
        and nested_map.context is None,
        f"{key} must be a {'binary' if is_binary else 'multiclass'} map without segments or "
        f"features, got kind {nested_map.kind!r}",
    )
    nested_map.validate(n_classes)


def _validate_coefficients(slope: np.ndarray, intercept: np.ndarray) -> None:
    """Raise ValueError unless `slope` is positive and both coefficients are bounded."""
    require_condition(
        (slope > 0) & (slope <= _MAX_ABS_COEFFICIENT),
        f"slope must be in (0, {_MAX_ABS_COEFFICIENT:g}]",
    )
    check_range("intercept", intercept, -_MAX_ABS_COEFFICIENT, _MAX_ABS_COEFFICIENT)


@dataclass(frozen=True, eq=False)
class _AffineLogitMap(_WrapperMap):
    """An affine transformation of the calibrated logits of the `inner` map."""

    slope: ParameterArray
    intercept: ParameterArray

    def compute_logits(self, x: Array) -> Array:
        z = self.inner.compute_logits(x)
        return cast_like(self.slope, z) * z + cast_like(self.intercept, z)

    def _validate_parameters(self, intercept_shape: tuple[int, ...]) -> None:
        check_shape("slope", self.slope, ())
        check_shape("intercept", self.intercept, intercept_shape)
        _validate_coefficients(self.slope, self.intercept)


@dataclass(frozen=True, eq=False)
class AffineLogitBinaryMap(_AffineLogitMap, BinaryMap):
    """sigmoid(slope s + intercept), where s is the inner map's calibrated logit."""

    kind: ClassVar[str] = "tilted-curve"

    inner: BinaryMap

    def validate_stack(self, shape: tuple[int, ...]) -> None:
        self._validate_parameters(shape)
        check_same_scale("inner", self.inner, self.scale)
        self.inner.validate_stack(shape)


class AffineLogitSoftmaxMap(_AffineLogitMap):
    """softmax(slope s + intercept), where s is the inner map's row of calibrated logits."""

    kind: ClassVar[str] = "tilted-softmax"

    def validate(self, n_classes: int) -> None:
        self._validate_parameters((n_classes,))
        _validate_nested_map("inner", self.inner, self.scale, n_classes, is_binary=False)


def transform_logits(inner: CalibrationMap, slope: Array, intercept: Array) -> CalibrationMap:
    """Wrap `inner` in a map that multiplies its logits by `slope` and adds `intercept`."""
    if isinstance(inner, BinaryMap):
        return AffineLogitBinaryMap(inner.scale, inner, slope, intercept)
    return AffineLogitSoftmaxMap(inner.scale, inner, slope, intercept)


@dataclass(frozen=True, eq=False)
class PerLabelMap(_WrapperMap):
    """A stack of binary maps, one per label. A label with 0 in `fitted_mask` is not calibrated."""

    kind: ClassVar[str] = "per-label"
    is_multilabel: ClassVar[bool] = True

    inner: BinaryMap
    fitted_mask: ParameterArray | None = None

    def compute_probabilities(self, x: Array) -> Array:
        p = self.inner.compute_probabilities(x)
        if self.fitted_mask is None:
            return p
        input_p = self.scale.to_probabilities(as_float(x))
        return get_namespace(x).where(cast_like(self.fitted_mask, p) > 0, p, input_p)

    def compute_logits(self, x: Array) -> Array:
        z = self.inner.compute_logits(x)
        if self.fitted_mask is None:
            return z
        return get_namespace(x).where(
            cast_like(self.fitted_mask, z) > 0,
            z,
            self.scale.to_logits(x, -MAX_FINITE_SCORE, MAX_FINITE_SCORE),
        )

    def validate(self, n_classes: int) -> None:
        check_same_scale("inner", self.inner, self.scale)
        if self.fitted_mask is not None:
            check_shape("seen", self.fitted_mask, (n_classes,))
            require_condition(
                not self.scale.is_ranking_only, f"seen must be null for scale {self.scale.name!r}"
            )
        self.inner.validate_stack((n_classes,))


@dataclass(frozen=True, eq=False)
class PerSegmentMap(_WrapperMap):
    """An affine transformation of the logits of the shared `inner` map for each segment.

    The last entry of `slopes` and `intercepts` is for unknown segments. The first
    ``len(segment_maps)`` segments use `segment_maps` instead.
    """

    kind: ClassVar[str] = "per-group"

    segments: SegmentEncoder
    slopes: ParameterArray
    intercepts: ParameterArray
    segment_maps: tuple[CalibrationMap, ...]

    @property
    def is_binary(self) -> bool:  # type: ignore[override]
        return self.inner.is_binary

    @property
    def context(self) -> SegmentEncoder:
        return self.segments

    @property
    def default_map(self) -> CalibrationMap:
        return self.get_segment_map(len(self.segments))

    def get_segment_map(self, code: int) -> CalibrationMap:
        if code < len(self.segment_maps):
            return self.segment_maps[code]
        return transform_logits(
            self.inner, np.array(self.slopes[code]), np.array(self.intercepts[code])
        )

    def apply_with_context(
        self, compute: Callable[[CalibrationMap, Array], Array], x: Array, codes: Array
    ) -> Array:
        float_x = as_float(x)
        slopes, intercepts = cast_like(self.slopes, float_x), cast_like(self.intercepts, float_x)
        if self.is_binary:
            shared_map = transform_logits(
                self.inner, gather(slopes, codes), gather(intercepts, codes)
            )
        else:
            row_intercepts = get_namespace(codes).take(intercepts, codes, axis=0)
            shared_map = transform_logits(
                self.inner, gather(slopes, codes)[:, None], row_intercepts
            )
        return apply_branches(
            codes,
            x,
            [partial(compute, segment_map) for segment_map in self.segment_maps],
            compute(shared_map, x),
        )

    def validate(self, n_classes: int) -> None:
        self.segments.validate()
        slope_count, is_binary = len(self.segments) + 1, n_classes == 2
        check_shape("slopes", self.slopes, (slope_count,))
        check_shape(
            "intercepts", self.intercepts, (slope_count,) if is_binary else (slope_count, n_classes)
        )
        require_condition(
            len(self.segment_maps) < slope_count,
            f"own must have at most {len(self.segments)} maps, got {len(self.segment_maps)}",
        )
        _validate_coefficients(self.slopes, self.intercepts)
        for nested_map in (self.inner, *self.segment_maps):
            _validate_nested_map(
                "a segment's map", nested_map, self.scale, n_classes, is_binary=is_binary
            )


@dataclass(frozen=True, eq=False)
class FeatureCorrectionMap(_WrapperMap):
    """sigmoid(slope s + intercept + c), where s is the `inner` map's calibrated logit.

    `correction` computes c from the codes of a row's `features`, followed by the bin of its score.
    """

    kind: ClassVar[str] = "by-features"
    is_binary: ClassVar[bool] = True

    features: FeatureSetEncoder
    score_encoder: FeatureEncoder
    slope: ParameterArray
    intercept: ParameterArray
    correction: FeatureCorrection

    @property
    def context(self) -> FeatureSetEncoder:
        return self.features

    @property
    def default_map(self) -> CalibrationMap:
        return transform_logits(self.inner, np.array(1.0), self.intercept)

    def apply_correction(self, offsets: Array) -> CalibrationMap:
        """Return the map for rows whose logit `offsets` have been computed."""
        return transform_logits(self.inner, self.slope, offsets + self.intercept)

    def apply_with_context(
        self, compute: Callable[[CalibrationMap, Array], Array], x: Array, codes: Array
    ) -> Array:
        score = as_float(self.scale.to_positive_score(x))
        columns = [codes[:, column] for column in range(len(self.features))]
        offsets = self.correction.compute_logit_offsets(
            [*columns, self.score_encoder.find_bins(score)], score
        )
        return compute(self.apply_correction(offsets), x)

    def validate(self, n_classes: int) -> None:
        _validate_nested_map("inner", self.inner, self.scale, n_classes, is_binary=True)
        self.features.validate()
        self.score_encoder.validate()
        require_condition(
            self.score_encoder.kind == "number",
            f"score must have kind 'number', got {self.score_encoder.kind!r}",
        )
        for key, coefficient in ("slope", self.slope), ("intercept", self.intercept):
            check_shape(key, coefficient, ())
            check_range(key, coefficient, -_MAX_ABS_COEFFICIENT, _MAX_ABS_COEFFICIENT)
        self.correction.validate(
            [encoder.code_count for encoder in (*self.features.encoders, self.score_encoder)]
        )


def shift_logits(calibration_map: CalibrationMap, shift: np.ndarray) -> CalibrationMap:
    """Return a copy of `calibration_map` that adds `shift` to its calibrated logits."""
    if isinstance(calibration_map, PerLabelMap):
        inner = cast(BinaryMap, shift_logits(calibration_map.inner, shift))
        return replace(calibration_map, inner=inner)
    if isinstance(calibration_map, PerSegmentMap):
        segment_maps = tuple(
            shift_logits(segment_map, shift) for segment_map in calibration_map.segment_maps
        )
        return replace(
            calibration_map,
            intercepts=calibration_map.intercepts + shift,
            segment_maps=segment_maps,
        )
    if isinstance(calibration_map, _AffineLogitMap | FeatureCorrectionMap):
        return replace(calibration_map, intercept=np.array(calibration_map.intercept + shift))
    return transform_logits(calibration_map, np.array(1.0), np.array(shift))


def get_prior_shift(calibration_map: CalibrationMap) -> np.ndarray | None:
    """Return the offset that `with_prior` added to the calibrated logits, or None if it is 0."""
    shift, layer = np.zeros(()), calibration_map
    while isinstance(layer, _WrapperMap):
        if isinstance(layer, _AffineLogitMap):
            shift = shift + layer.intercept
        layer = layer.inner
    return np.asarray(shift) if np.abs(shift).max() > _SHIFT_TOLERANCE else None


def build_shifted_base_map(calibration_map: CalibrationMap) -> CalibrationMap:
    """Return the base map, with the prior shift of `calibration_map` folded into its parameters.

    For an isotonic curve, the result is exact only at the knots.
    """
    base_map, shift = calibration_map.base_map, get_prior_shift(calibration_map)
    if shift is None:
        return base_map
    if isinstance(base_map, AffineSoftmaxMap):
        return replace(base_map, biases=base_map.biases + shift)
    if calibration_map.is_binary and isinstance(base_map, LogisticMap | BinaryAffineMap):
        return replace(base_map, intercept=base_map.intercept + shift)
    if calibration_map.is_binary and isinstance(base_map, PiecewiseLinear | HistogramMap):
        return replace(base_map, values=_shift_probabilities(base_map.values, shift))
    if calibration_map.is_binary and isinstance(base_map, BetaMap):
        # Bayes' rule shifts both bounds, and multiplies the odds between them by the ratio of the
        # bounds' normalizing constants.
        floor_weight, ceiling_weight = (
            1 - bound + bound * np.exp(shift) for bound in (base_map.floor, base_map.ceiling)
        )
        return replace(
            base_map,
            floor=_shift_probabilities(base_map.floor, shift),
            ceiling=_shift_probabilities(base_map.ceiling, shift),
            intercept=base_map.intercept + np.log(ceiling_weight) - np.log(floor_weight),
        )
    raise AttributeError(
        "one-vs-rest parameters are undefined after with_prior, since no such curves reproduce "
        "transform; read this attribute from the calibrator that with_prior was called on"
    )


def _shift_probabilities(p: np.ndarray, shift: np.ndarray) -> np.ndarray:
    """Compute sigmoid(logit(`p`) + `shift`), also for probabilities of 0 and 1."""
    weighted_p = p * np.exp(shift)
    return np.asarray(weighted_p / (weighted_p + (1 - p)))
