"""`Sample`, the validated scores, outcomes and weights, which higher layers use without checks.

There are two kinds of weight. Importance weights (``sample_weight``) are relative, so their scale
has no effect. Frequency weights (``counts``) are numbers of identical observations.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np

from calibrant.exceptions import InvalidInputError, InvalidParameterError
from calibrant.numerics.arrays import Array, get_namespace, to_column_major, to_numpy
from calibrant.numerics.blocks import compute_value_range, map_blocks, reduce_blocks
from calibrant.validation.alignment import IndexAlignment
from calibrant.validation.categories import CategoricalColumn, validate_categorical_column
from calibrant.validation.containers import ArrayLike, as_float_array, squeeze_column
from calibrant.validation.dropped_rows import DroppedRows
from calibrant.validation.errors import build_row_error, format_option, format_value
from calibrant.validation.features import FeaturesLike, FeatureTable, validate_features
from calibrant.validation.follow_up import CensoringWeights, FollowUp
from calibrant.validation.masks import NO_MASKS, MaskRule, compute_masked_label_mass
from calibrant.validation.options import Label
from calibrant.validation.scales import PROBABILITY, Scale
from calibrant.validation.schema import ScoreSchema
from calibrant.validation.segments import encode_groups


@dataclass(frozen=True, eq=False, slots=True)
class Weights:
    """The importance weights and counts of a sample's rows.

    An array that would add no information is None, so unweighted rows allocate nothing. Kernels
    accept None for unit weights; the `to_*_array` methods allocate the ones for other callers.
    """

    row_count: int
    values: np.ndarray | None = None
    """Importance times count, for each row. None if every row has weight 1."""
    squares: np.ndarray | None = None
    """Squared importance times count. None without importance weights, when it equals `values`."""
    counts: np.ndarray | None = None
    """The number of observations in each row. None if every row is one observation."""

    @classmethod
    def from_importance(
        cls, row_count: int, importance: np.ndarray | None, counts: np.ndarray | None
    ) -> Weights:
        """Combine `importance` and `counts`, scaled so that the mean observation has weight 1."""
        if importance is None or (bounds := compute_value_range(importance))[0] == bounds[1]:
            return cls(row_count, counts, None, counts)
        if counts is None:
            values = importance / importance.mean()
            return cls(row_count, values, values**2)
        importance = importance * (counts.sum() / (importance @ counts))
        values = importance * counts
        return cls(row_count, values, values * importance, counts)

    @property
    def has_importance(self) -> bool:
        """Whether observations differ in weight, so that variances need a design effect."""
        return self.squares is not None

    @property
    def effective_squares(self) -> np.ndarray | None:
        """Each row's sum of squared observation weights. None if every row has weight 1."""
        return self.values if self.squares is None else self.squares

    @property
    def observation_count(self) -> float:
        """The sum of the counts."""
        return float(self.row_count if self.counts is None else self.counts.sum())

    def to_array(self) -> np.ndarray:
        """Return `values`, or ones in place of None."""
        return np.ones(self.row_count) if self.values is None else self.values

    def to_squared_array(self) -> np.ndarray:
        """Return `effective_squares`, or ones in place of None."""
        return self.to_array() if self.squares is None else self.squares

    def to_count_array(self) -> np.ndarray:
        """Return `counts`, or ones in place of None."""
        return np.ones(self.row_count) if self.counts is None else self.counts

    def take(self, rows: np.ndarray | slice, row_count: int) -> Weights:
        """Select the `row_count` rows that `rows` indexes, without normalizing their weights."""
        arrays = self.values, self.squares, self.counts
        return Weights(row_count, *[None if array is None else array[rows] for array in arrays])

    def multiply(self, factor: np.ndarray | float) -> Weights:
        """Multiply the importance of every observation by `factor`, a scalar or one per row."""
        squares = self.to_squared_array() * factor**2
        return Weights(self.row_count, self.to_array() * factor, squares, self.counts)

    def normalize(self) -> Weights:
        """Rescale the importance weights so that the mean observation has weight 1."""
        if self.squares is None:
            return self
        return self.multiply(self.observation_count / self.to_array().sum())


def validate_weights(
    data: ArrayLike | None, parameter_name: str, row_count: int
) -> np.ndarray | None:
    """Convert ``sample_weight`` or ``counts`` to nonnegative float64 values, one per row.

    Counts must be integers. Importance weights are scaled to a maximum of 1.
    """
    if data is None:
        return None
    values = squeeze_column(as_float_array(data, parameter_name)).astype(float, copy=False)
    if values.shape != (row_count,):
        raise InvalidInputError(
            f"{parameter_name} has shape {values.shape}, but there are {row_count} rows; the "
            "lengths must be equal"
        )
    low, high = compute_value_range(values)
    if not 0 <= low <= high < np.inf:
        raise build_row_error(
            parameter_name,
            values,
            ~(np.isfinite(values) & (values >= 0)),
            "{} is negative, missing or infinite; use 0 to exclude a row",
        )
    if parameter_name == "counts":
        is_invalid = (values != np.floor(values)) | (values > 2.0**53)
        if is_invalid.any():
            raise build_row_error(
                parameter_name,
                values,
                is_invalid,
                "{} is not an integer number of observations up to 2**53; use "
                f"{format_option('sample_weight')} instead",
            )
        return values
    if high == 0:
        return values
    values = values / high
    values[values < 1e-150] = 0  # such a row changes no sum, and its square would underflow
    return values


def find_nonzero_weight_rows(
    importance: np.ndarray | None, counts: np.ndarray | None
) -> np.ndarray | None:
    """Return the indices of rows with nonzero weight and count, or None for all rows."""
    masks = [array > 0 for array in (importance, counts) if array is not None]
    if all(mask.all() for mask in masks):
        return None
    row_indices = np.flatnonzero(masks[0] & masks[-1])
    if len(row_indices) == 0:
        raise InvalidInputError(
            "sample_weight or counts is zero in every row; at least one weight must be positive"
        )
    return row_indices


@dataclass(frozen=True, eq=False, slots=True)
class InputMetadata:
    """How the user's input was converted to the rows of a `Sample`."""

    column_count: int = 1
    """The number of score columns in the input."""
    column_names: list[Label] | None = None
    schema: ScoreSchema | None = None
    """The scale and distribution of the input scores. None for a sample built internally."""
    columns_swapped: bool = False
    """Whether two score columns were swapped, to put the positive class second."""
    row_count: int | None = None
    """The number of input rows. None for a summary or a subset, which have no row mapping."""
    row_indices: np.ndarray | None = None
    """The input row of each sample row. None if no row was dropped for a weight of 0."""
    alignment: IndexAlignment | None = None
    """None if the rows do not correspond to the input's rows."""
    dropped_rows: DroppedRows = field(default_factory=DroppedRows)
    """The rows that were dropped before validation, by a file reader or a summary."""
    has_inferred_groups: bool = False
    """Whether the sample's groups are its duplicated rows, rather than the user's."""

    def check_alignment(self, **arguments: object) -> None:
        """Raise if the rows of a pandas argument may not be in the order of the input's rows."""
        if self.alignment is not None:
            self.alignment.check_arguments(**arguments)

    def reorder_columns(self, values: np.ndarray) -> np.ndarray:
        """Convert the last axis from the input's class order to the sample's, or the reverse."""
        return values[..., ::-1] if self.columns_swapped else values

    def drop_row_mapping(self) -> InputMetadata:
        """Return the metadata for rows that no longer correspond to the input's rows."""
        return InputMetadata(
            self.column_count,
            self.column_names,
            self.schema,
            self.columns_swapped,
            dropped_rows=self.dropped_rows,
        )


@dataclass(frozen=True, eq=False)
class Sample:
    """Validated rows of nonzero weight. Never modify the arrays, which may alias the input."""

    scores: np.ndarray
    """(n,) for two classes, else (n, k); float16, float32 or float64, as in the input.

    A GPU tensor if `InputOptions.max_device_columns` allows it.
    """
    y: np.ndarray
    """Binary: outcomes in [0, 1] of any dtype. Multiclass: class indices or (n, k) soft labels."""
    scale: Scale
    classes: np.ndarray
    score_range: tuple[float, float]
    """The minimum and the maximum score."""
    weights: Weights
    metadata: InputMetadata = InputMetadata()
    segments: CategoricalColumn | None = None
    groups: np.ndarray | None = None
    """Each row's group code. Rows in the same group may be dependent."""
    float64_probabilities: np.ndarray | None = None
    """Probabilities near 1 that were recovered in float64 from two low-precision columns."""
    features: FeatureTable | None = None
    times: np.ndarray | None = None
    """Each row's time as a number, for forward folds and for serial correlation."""
    follow_up: FollowUp | None = None
    """For time-to-event outcomes. `y` is then whether the event was observed by the horizon."""

    def __len__(self) -> int:
        return len(self.scores)

    @property
    def censoring(self) -> CensoringWeights | None:
        """How `weights` accounts for censoring. None if it does not."""
        return None if self.follow_up is None else self.follow_up.weights

    @property
    def input_scale(self) -> Scale:
        """The scale of the user's scores."""
        return self.scale if self.metadata.schema is None else self.metadata.schema.scale

    @property
    def mask_rule(self) -> MaskRule:
        """The rule that was inferred for the user's scores."""
        return NO_MASKS if self.metadata.schema is None else self.metadata.schema.mask_rule

    @cached_property
    def class_mask(self) -> np.ndarray | None:
        """Whether each class of each row is masked, with shape (n, k). None if no class is."""
        if not self.mask_rule.is_enabled:
            return None
        low, high = self.scale.bounds if self.scale.is_probability else (-math.inf, math.inf)
        if self.score_range[0] > low and not (self.is_binary and self.score_range[1] >= high):
            return None
        x = to_numpy(self.scores)
        return np.column_stack([x >= high, x <= low]) if self.is_binary else x <= low

    def mask_logits(self, logits: Array, x: Array) -> Array:
        """Set the multiclass `logits` of the rows `x` of `scores` to −inf for masked classes."""
        if self.class_mask is None:
            return logits
        mask = to_column_major(x <= (0 if self.scale.is_probability else -math.inf))
        return get_namespace(x).where(mask, -math.inf, logits)

    def with_mask_rule(self, mask_rule: MaskRule) -> Sample:
        """Return a copy whose schema has `mask_rule`."""
        schema = replace(self.metadata.schema or ScoreSchema(self.scale), mask_rule=mask_rule)
        return replace(self, metadata=replace(self.metadata, schema=schema))

    def count_masked_labels(self) -> int:
        """Count the observations whose true class is masked."""
        if self.class_mask is None:
            return 0
        mass = compute_masked_label_mass(self.class_mask, self.y)
        return round(self.weights.to_count_array() @ mass)

    def select_fit_rows(self, *, allow_single_class: bool = False) -> Sample:
        """Select the rows whose likelihood depends on the calibration map.

        It is 0 under every map if the true class is masked, and 1 if all other classes are. If the
        remaining rows cannot be fitted, return all rows with masking disabled.
        """
        if (mask := self.class_mask) is None:
            return self
        label_mass = 1 - compute_masked_label_mass(mask, self.y)
        rows = np.flatnonzero((label_mass > 1e-6) & ((~mask).sum(axis=1) > 1))
        if len(rows) == 0:
            return self.with_mask_rule(NO_MASKS)
        subset = self if len(rows) == len(self) else self.take(rows)
        if self.y.ndim == 2:  # soft labels are conditioned on the classes that are not masked
            subset = replace(subset, y=subset.y * ~mask[rows] / label_mass[rows, None])
        can_fit = allow_single_class or subset.get_single_class() is None
        return subset if can_fit else self.with_mask_rule(NO_MASKS)

    @property
    def input_classes(self) -> np.ndarray:
        """The classes, in the order of the input's score columns."""
        return self.metadata.reorder_columns(self.classes)

    @property
    def is_binary(self) -> bool:
        """Whether there are two classes, and so one score per row."""
        return self.scores.ndim == 1

    @property
    def score_count(self) -> int:
        """The number of elements in `scores`."""
        return math.prod(self.scores.shape)

    @cached_property
    def total_weight(self) -> float:
        """The sum of the weights."""
        return float(len(self) if self.weights.values is None else self.weights.values.sum())

    @cached_property
    def class_totals(self) -> np.ndarray:
        """The total weight of each class."""
        return self.compute_class_totals(self.weights.values)

    def compute_class_totals(self, row_weights: np.ndarray | None) -> np.ndarray:
        """Sum `row_weights` by class. None gives every row weight 1."""

        def sum_block(y: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
            if y.ndim == 2:
                return y.sum(axis=0) if weights is None else weights @ y
            if not self.is_binary:
                return np.bincount(y, weights, len(self.classes)).astype(float)
            if weights is not None:
                return np.array([(weights * (1.0 - y)).sum(), (weights * y).sum()])
            events = y.sum(dtype=float) if y.dtype.kind == "f" else np.count_nonzero(y)
            return np.array([len(y) - events, events], dtype=float)

        return reduce_blocks(sum_block, self.y, row_weights)

    def get_single_class(self) -> int | None:
        """Return the class index if all rows have the same hard label; otherwise None."""
        for labels in (self.y[:64], self.y):  # the first rows nearly always have two classes
            if (labels != self.y[0]).any():
                return None
        if self.y.ndim == 2:
            return int(self.y[0].argmax()) if self.y[0].max() == 1 else None
        return int(self.y[0]) if self.y[0] == int(self.y[0]) else None

    def require_two_classes(self) -> None:
        """Raise InvalidInputError if all rows have the same class."""
        if (class_index := self.get_single_class()) is not None:
            raise InvalidInputError(
                f"y has only one class, {format_value(self.classes[class_index])}, but calibration "
                "requires at least two; add rows of another class"
            )

    def compute_information_ratio(self, squared_error: np.ndarray) -> float:
        """Compute the effective number of observations per unit of weight, Σ w e² / Σ w² e².

        Multiply a log likelihood by it before adding a prior. Unlike Kish's effective size, it
        keeps the information of rare positives when negatives were downsampled and reweighted.
        """
        squares = self.weights.squares
        if squares is None or not (denominator := squares @ squared_error) > 0:
            return 1.0
        return float(self.weights.to_array() @ squared_error / denominator)

    def compute_null_information_ratio(self) -> float:
        """Compute the information ratio of a binary sample under the intercept-only model."""
        if not self.weights.has_importance:
            return 1.0
        rate = self.class_totals[1] / self.total_weight
        return self.compute_information_ratio(self.y * (1 - rate) ** 2 + (1.0 - self.y) * rate**2)

    def compute_platt_targets(self) -> np.ndarray:
        """Compute Platt's smoothed targets: (n₊ + 1) / (n₊ + 2) for 1, and 1 / (n₋ + 2) for 0."""
        negatives, positives = self.class_totals * self.compute_null_information_ratio()
        low, high = 1 / (negatives + 2), (positives + 1) / (positives + 2)
        return low + (high - low) * self.y

    def with_dropped_rows(self, dropped_rows: DroppedRows) -> Sample:
        """Record the input rows that this sample lacks, so that its results report them."""
        return replace(self, metadata=replace(self.metadata, dropped_rows=dropped_rows))

    def with_segments(
        self, data: ArrayLike | CategoricalColumn | None, parameter_name: str = "by"
    ) -> Sample:
        """Attach the segments `data`, which has one value per input row. None has no effect."""
        return (
            self
            if data is None
            else replace(self, segments=self._validate_categorical(data, parameter_name))
        )

    def with_groups(self, data: ArrayLike | CategoricalColumn | None) -> Sample:
        """Attach the groups `data`, which has one value per input row. None has no effect."""
        return (
            self
            if data is None
            else replace(self, groups=encode_groups(self._validate_categorical(data, "groups")))
        )

    def with_features(
        self,
        data: FeaturesLike | FeatureTable | None,
        trusted_names: str | Iterable[str] | None = None,
    ) -> Sample:
        """Attach the features `data`, which has one row per input row. None has no effect.

        A fit does not check the columns `trusted_names` for target leakage.
        """
        if data is None:
            if trusted_names is not None:
                raise InvalidParameterError(
                    f"{format_option('trusted_features')} requires {format_option('features')}; "
                    "pass both, or neither"
                )
            return self
        row_count, row_indices = self.metadata.row_count, self.metadata.row_indices
        if row_count is None:
            raise InvalidParameterError(
                "features cannot be used with a summary, which has no individual rows; pass the "
                "rows instead"
            )
        self.metadata.check_alignment(features=data)
        table = validate_features(data, row_count).with_trusted_names(trusted_names)
        table = table if row_indices is None else table.take(row_indices)
        return replace(self, features=table.with_column_types())

    def _validate_categorical(
        self, data: ArrayLike | CategoricalColumn, parameter_name: str
    ) -> CategoricalColumn:
        """Validate `data` against the input rows, and select the rows of this sample."""
        row_count, row_indices = self.metadata.row_count, self.metadata.row_indices
        if row_count is None:
            raise InvalidParameterError(
                f"{parameter_name} cannot be used with a summary, which has no individual rows; "
                "for segments, pass by= to summarize"
            )
        self.metadata.check_alignment(**{parameter_name: data})
        column = validate_categorical_column(data, parameter_name, row_count)
        return column if row_indices is None else column.take(row_indices)

    def take(self, rows: np.ndarray | slice) -> Sample:
        """Select `rows` and renormalize their weights, keeping the scale and the classes."""
        scores = self.scores[rows]
        return replace(
            self,
            scores=scores,
            y=self.y[rows],
            score_range=compute_value_range(scores),
            weights=self.weights.take(rows, len(scores)).normalize(),
            metadata=self.metadata.drop_row_mapping(),
            segments=None if self.segments is None else self.segments.take(rows),
            groups=None if self.groups is None else self.groups[rows],
            features=None if self.features is None else self.features.take(rows),
            times=None if self.times is None else self.times[rows],
            follow_up=None if self.follow_up is None else self.follow_up.take(rows),
            float64_probabilities=None
            if self.float64_probabilities is None
            else self.float64_probabilities[rows],
        )

    def with_probabilities(self, p: np.ndarray) -> Sample:
        """Return a copy whose scores are the probabilities `p`."""
        return replace(
            self,
            scores=p,
            scale=PROBABILITY,
            score_range=compute_value_range(p),
            float64_probabilities=None,
        )

    def to_probabilities(self) -> Sample:
        """Return the sample with its scores converted to probabilities."""
        if self.scale.is_probability:
            return (
                self
                if self.float64_probabilities is None
                else self.with_probabilities(self.float64_probabilities)
            )
        inverse_link = partial(PROBABILITY.from_logits, multiclass=not self.is_binary)
        with np.errstate(under="ignore"):
            return self.with_probabilities(map_blocks(inverse_link, self.scores, float))

    def get_class_indicator(self, column: int) -> np.ndarray:
        """Return the one-vs-rest outcomes of class `column` in a multiclass sample."""
        return self.y == column if self.y.ndim == 1 else self.y[:, column]

    def as_binary(self, scores: np.ndarray, y: np.ndarray) -> Sample:
        """Return a copy with binary `scores` and outcomes `y`, keeping scale and weights."""
        return replace(
            self, scores=scores, y=y, classes=np.arange(2), score_range=compute_value_range(scores)
        )
