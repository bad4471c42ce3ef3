"""The base classes of calibration maps, and functions that apply a map to scores of any shape.

A map is a frozen dataclass. Its fields are float64 arrays, other maps, or settings that select a
formula. Its methods use only the array API, with no in-place writes and no data-dependent branches,
so the same code runs on NumPy, runs on torch and is traced into ONNX.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, Self

import numpy as np

from calibrant.exceptions import SavedFileError
from calibrant.numerics.arrays import (
    MAX_FINITE_SCORE,
    Array,
    as_float,
    clip,
    get_namespace,
    log_sigmoid,
    log_softmax,
    logit,
    sigmoid,
    softmax,
)
from calibrant.validation.errors import require_condition
from calibrant.validation.features import FeatureSetEncoder
from calibrant.validation.scales import Scale
from calibrant.validation.segments import SegmentEncoder

type ContextEncoder = SegmentEncoder | FeatureSetEncoder
"""The encoder of per-row inputs other than scores. Its `parameter_name` is their keyword."""

type ParameterArray = Array
"""A field of fitted parameters: a float64 array, on any device."""


@dataclass(frozen=True, eq=False)
class CalibrationMap:
    """A function from (n, k) scores on `scale` to (n, k) calibrated probabilities."""

    kind: ClassVar[str]
    """The value of the key "kind" in saved files."""
    is_interior: ClassVar[bool] = False
    """Whether outputs lie strictly inside (0, 1), even after rounding to float32."""

    is_binary: ClassVar[bool] = False
    """Whether it maps one score per row to the probability of the positive class."""
    is_multilabel: ClassVar[bool] = False
    """Whether the columns are independent labels, rather than mutually exclusive classes."""
    is_lookup_table: ClassVar[bool] = False
    """Whether it stores probabilities rather than logits, and so can return exactly 0 or 1."""

    scale: Scale

    @property
    def base_map(self) -> CalibrationMap:
        """The innermost map, or stack of maps: which the method fitted."""
        return self

    def replace_base_map(self, base_map: CalibrationMap) -> CalibrationMap:
        """Return a copy with the same wrappers around `base_map`."""
        return base_map

    @property
    def bounds(self) -> tuple[Array, Array] | None:
        """The minimum and maximum score, if scores outside that range map to NaN."""
        return None

    @property
    def monotonicity_grid(self) -> np.ndarray:
        """Ascending scores such that a binary map is monotone between adjacent ones."""
        return np.empty(0)

    @property
    def context(self) -> ContextEncoder | None:
        """The encoder of the segments or features that the map requires, if any."""
        return None

    @property
    def default_map(self) -> CalibrationMap:
        """The map for a row without a segment or features."""
        return self

    def get_segment_map(self, code: int) -> CalibrationMap:
        """Return the map for the segment whose code in `context` is `code`."""
        return self

    def apply_with_context(
        self, compute: Callable[[CalibrationMap, Array], Array], x: Array, codes: Array
    ) -> Array:
        """Return ``compute(map, x)``, with each row's map selected by its `codes` in `context`."""
        return compute(self, x)

    def compute_logits(self, x: Array) -> Array:
        """Compute the calibrated logits of the scores `x`."""
        raise NotImplementedError

    def compute_probabilities(self, x: Array) -> Array:
        """Compute the calibrated probabilities of the scores `x`."""
        return softmax(self.compute_logits(x))

    def compute_negative_probabilities(self, x: Array) -> Array:
        """Compute a binary map's negative-class probability, without the cancellation in 1 − p."""
        return sigmoid(-self.compute_logits(x))

    def validate(self, n_classes: int) -> None:
        """Raise ValueError unless the decoded, finite fields form a valid map for `n_classes`."""
        raise NotImplementedError

    def transform_arrays(
        self,
        transform: Callable[[str, Array], Array],
        get_keys: Callable[[CalibrationMap], Sequence[str]] | None = None,
        prefix: str = "",
    ) -> Self:
        """Copy the map and its nested maps, replacing each array by ``transform(path, array)``.

        A path joins attribute names or, for a path that users see, the keys from `get_keys`.
        """
        replacements: dict[str, Any] = {}
        names = [field.name for field in fields(self)]
        for name, key in zip(names, names if get_keys is None else get_keys(self), strict=True):
            value = getattr(self, name)
            if isinstance(value, CalibrationMap):
                replacements[name] = value.transform_arrays(transform, get_keys, f"{prefix}{key}_")
            elif isinstance(value, tuple) and value and isinstance(value[0], CalibrationMap):
                replacements[name] = tuple(
                    nested_map.transform_arrays(transform, get_keys, f"{prefix}{key}_{index}_")
                    for index, nested_map in enumerate(value)
                )
            elif hasattr(value, "shape"):
                replacements[name] = transform(prefix + key, value)
        return replace(self, **replacements)


class BinaryMap(CalibrationMap):
    """A function from each score to the probability of the positive class.

    The arrays of a stacked map have a leading axis, with one entry per column of (n, k) scores.
    """

    is_binary: ClassVar[bool] = True

    def compute_probabilities(self, x: Array) -> Array:
        return sigmoid(self.compute_logits(x))

    def validate(self, n_classes: int) -> None:
        require_condition(
            n_classes == 2, f"a map of kind {self.kind!r} requires 2 classes, got {n_classes}"
        )
        self.validate_stack(())

    def validate_stack(self, shape: tuple[int, ...]) -> None:
        """Run the checks of `validate` on arrays whose leading axes have `shape`."""
        raise NotImplementedError

    @classmethod
    def stack(cls, maps: Sequence[Self]) -> Self:
        """Stack one map per column. Shorter tables are padded with their last entry."""

        def stack_field(name: str, _: np.ndarray) -> np.ndarray:
            arrays = [getattr(column_map, name) for column_map in maps]
            if np.ndim(arrays[0]) == 0:
                return np.array(arrays)
            indices = np.arange(max(map(len, arrays)))
            return np.array([array.take(indices, mode="clip") for array in arrays])

        return maps[0].transform_arrays(stack_field)

    def get_column(self, index: int) -> Self:
        """Return the map of column `index` of a stacked map."""
        return self.transform_arrays(lambda _, array: array[index])


class LookupTableMap(BinaryMap):
    """A binary map that stores probabilities rather than logits."""

    is_lookup_table: ClassVar[bool] = True

    def compute_logits(self, x: Array) -> Array:
        return logit(self.compute_probabilities(x))

    def compute_negative_probabilities(self, x: Array) -> Array:
        return 1 - self.compute_probabilities(x)


def compute_calibrated_probabilities(
    calibration_map: CalibrationMap, x: Array, dtype: object, *, all_classes: bool = False
) -> Array:
    """Compute calibrated probabilities of type `dtype`, in the shape of `x`.

    With `all_classes`, a binary map returns two columns even for one score per row.
    """
    xp = get_namespace(x)
    if calibration_map.is_binary:
        score = calibration_map.scale.to_positive_score(x)
        p = calibration_map.compute_probabilities(score)
        if all_classes or (x.ndim == 2 and x.shape[1] == 2):
            p = xp.stack([calibration_map.compute_negative_probabilities(score), p], axis=1)
        elif x.ndim == 2:
            p = p[:, None]
    else:
        p = calibration_map.compute_probabilities(x)
    p = p if xp is np and p.dtype == dtype else xp.astype(p, dtype, copy=False)
    if calibration_map.is_interior:
        float_info = xp.finfo(dtype)
        p = clip(p, float(float_info.smallest_normal), 1 - float(float_info.eps) / 2)
    return p


def compute_calibrated_logits(
    calibration_map: CalibrationMap, x: Array, eps: float | None = None
) -> Array:
    """Compute calibrated logits for one score per row, or log probabilities for several classes.

    With `eps`, the probabilities are first clipped to [eps, 1 − eps].
    """
    xp = get_namespace(x)
    is_single_score = x.ndim == 1 or x.shape[1] == 1 or calibration_map.is_multilabel
    if eps is not None:
        dtype = (
            xp.float64 if is_single_score or eps < 1e-30 else as_float(x, use_float32=True).dtype
        )
        p = clip(compute_calibrated_probabilities(calibration_map, x, dtype), eps, 1 - eps)
        return xp.log(p / (1 - p) if is_single_score else p)
    if not calibration_map.is_binary:
        return (
            calibration_map.compute_logits(x)
            if is_single_score
            else log_softmax(calibration_map.compute_logits(x))
        )
    z = calibration_map.compute_logits(calibration_map.scale.to_positive_score(x))
    if is_single_score:
        return z if x.ndim == 1 else z[:, None]
    return xp.stack([log_sigmoid(-z), log_sigmoid(z)], axis=1)


def check_shape(key: str, array: np.ndarray | None, *expected_shapes: tuple[int, ...]) -> None:
    """Raise SavedFileError unless the saved `array` has one of `expected_shapes`."""
    shape = getattr(array, "shape", None)
    if shape not in expected_shapes:
        raise SavedFileError(
            f"{key} must have shape {' or '.join(map(str, expected_shapes))}, got {shape}"
        )


def check_range(
    key: str, array: np.ndarray, low: float = -MAX_FINITE_SCORE, high: float = MAX_FINITE_SCORE
) -> None:
    """Raise SavedFileError unless every value of the saved `array` is in [low, high]."""
    invalid_values = array[~((array >= low) & (array <= high))]
    if invalid_values.size:
        raise SavedFileError(f"{key} must be in [{low:g}, {high:g}], got {invalid_values[0]}")


def check_same_scale(key: str, nested_map: CalibrationMap, scale: Scale) -> None:
    """Raise ValueError unless `nested_map` is on `scale`."""
    require_condition(
        nested_map.scale is scale,
        f"{key} must have the scale {scale.name!r}, got {nested_map.scale.name!r}",
    )
