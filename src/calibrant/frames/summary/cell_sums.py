"""The score grid of a summary, and the sums for each segment, grid cell and label.

The cell of a score is computed with arithmetic that every engine supports. The grid is independent
of the data and of the scale, so any two summaries can be merged. Cell indices increase with the
score, and are symmetric about 0.

- In (0, 1), there is an edge at each step of the logit, which resolves both tails, and at each
  multiple of ``1 / UNIFORM_BIN_COUNT``. A score that equals such a multiple has a separate cell.
- Above 1, there is an edge at each step of the logarithm.
- 0, 1 and the infinities have separate cells.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Real

import narwhals as nw
import numpy as np
from narwhals.typing import Frame

from calibrant.exceptions import InvalidInputError
from calibrant.numerics.arrays import MAX_FINITE_SCORE
from calibrant.runtime import schema
from calibrant.runtime.document import JsonValue
from calibrant.validation.constants import MAX_SEGMENTS, MAX_SUMMARY_BINS
from calibrant.validation.errors import require_condition
from calibrant.validation.labels import is_missing
from calibrant.validation.options import Label

# With this count, no cell straddles an edge of 10, 12, 15, 16, 20, 25, 50 or 100 equal-width bins.
UNIFORM_BIN_COUNT = 1200
STEPS_PER_LOGIT = 256
STEPS_PER_LOG_UNIT = 1024  # no two integers up to this value share a cell

_FRACTION_CELL_OFFSET, _ONE_CELL, INFINITE_CELL = 2**19, 2**20, 2**21
MISSING_CELL = INFINITE_CELL + 1

SUM_NAMES = ("count", "weight_sum", "squared_weight_sum", "score_sum", "event_sum")
"""Σ c, Σ c w, Σ c w², Σ c w score, and Σ c w label over soft labels, for counts c and weights w."""


def assign_cells(frame: Frame, is_float32: bool) -> Frame:
    """Add the grid `cell` of each `score`, and replace missing and infinite scores with 0.

    If `is_float32`, the edges are rounded to float32, as the scores were. Engines differ in how NaN
    compares and clips, and some raise on log(0), so every value is masked before use. Intermediate
    values are columns, because Polars would otherwise recompute them at each use.
    """
    score, magnitude, fraction, edge_index, edge = map(
        nw.col, ("score", "magnitude", "fraction", "edge_index", "edge")
    )
    frame = frame.with_columns(magnitude=score.abs())
    frame = frame.with_columns(fraction=nw.when(magnitude < 1).then(magnitude).otherwise(0.0))
    frame = frame.with_columns(edge_index=(fraction * UNIFORM_BIN_COUNT + 0.5).floor())
    # The division must be correctly rounded, but Polars multiplies by a constant's reciprocal.
    quotient = edge_index / (edge_index * 0.0 + UNIFORM_BIN_COUNT)
    frame = frame.with_columns(
        edge=quotient.cast(nw.Float32).cast(nw.Float64) if is_float32 else quotient
    )

    is_finite = magnitude < MAX_FINITE_SCORE
    odds = nw.when(magnitude > 0, is_finite).then(magnitude).otherwise(1.0) / (1 - fraction)
    steps = nw.when(magnitude < 1).then(float(STEPS_PER_LOGIT)).otherwise(float(STEPS_PER_LOG_UNIT))
    # Adding 0.5 keeps round numbers off the edges, where the engines' logarithms round differently.
    step_index = (odds.log() * steps + 0.5).floor()
    offset = build_case_expression(
        (magnitude == 0, 0.0),
        (fraction > edge, _FRACTION_CELL_OFFSET + 1.0),
        (fraction < edge, _FRACTION_CELL_OFFSET - 1.0),
        (magnitude < 1, float(_FRACTION_CELL_OFFSET)),
        (magnitude == 1, float(_ONE_CELL)),
        (is_finite, _ONE_CELL + 1.0),
        (magnitude <= float("inf"), float(INFINITE_CELL)),
        default=float(MISSING_CELL),
    )
    sign = nw.when(score < 0).then(-1.0).otherwise(1.0)
    return frame.with_columns(
        cell=(sign * (offset + 2 * (edge_index + step_index))).cast(nw.Int32),
        score=nw.when(is_finite).then(score).otherwise(0.0),
    )


def build_case_expression(*cases: tuple[nw.Expr, float], default: nw.Expr | float) -> nw.Expr:
    """Select the value of the first true condition in `cases`. A null condition is false."""
    (condition, value), *other_cases = cases
    if other_cases:
        default = build_case_expression(*other_cases, default=default)
    return nw.when(condition).then(value).otherwise(default)


@dataclass(frozen=True, eq=False)
class CellSums:
    """A table with one entry per `segment`, `cell` and `label`, sorted in that order by a merge."""

    segments: list[Label]
    labels: list[Label]
    segment: np.ndarray
    """Each entry's index in `segments`."""
    cell: np.ndarray
    label: np.ndarray
    """Each entry's index in `labels`."""
    sums: np.ndarray
    """One row for each of `SUM_NAMES`, and one column for each entry."""
    low: np.ndarray
    """Each entry's minimum score."""
    high: np.ndarray
    """Each entry's maximum score."""

    def __len__(self) -> int:
        return len(self.cell)

    @classmethod
    def create_empty(cls) -> CellSums:
        """Create a table with no entries."""
        codes, sums = np.empty(0, np.int64), np.empty((len(SUM_NAMES), 0))
        return cls([], [], codes, codes, codes, sums, np.empty(0), np.empty(0))

    @classmethod
    def from_parts(cls, parts: Sequence[CellSums]) -> CellSums:
        """Merge `parts` into one sorted table. Sums are accumulated in the order of `parts`."""
        segments, segment = _merge_categories([(part.segments, part.segment) for part in parts])
        labels, label = _merge_categories([(part.labels, part.label) for part in parts])
        cell, sums, low, high = (
            np.concatenate([getattr(part, name) for part in parts], axis=-1)
            for name in ("cell", "sums", "low", "high")
        )
        keys = (segment * 4 * INFINITE_CELL + cell) * len(labels) + label
        order = keys.argsort(kind="stable")
        starts = _find_run_starts(keys[order])
        first_indices = order[starts]
        cells = cls(
            segments,
            labels,
            segment[first_indices],
            cell[first_indices],
            label[first_indices],
            np.add.reduceat(sums.take(order, axis=1), starts, axis=1),
            np.minimum.reduceat(low[order], starts),
            np.maximum.reduceat(high[order], starts),
        )
        cells.check_size()
        return cells

    def check_size(self) -> None:
        """Raise InvalidInputError if there are too many entries, segments or labels."""
        if len(self) > MAX_SUMMARY_BINS or max(len(self.segments), len(self.labels)) > MAX_SEGMENTS:
            raise InvalidInputError(
                f"the summary would exceed its limit of {MAX_SUMMARY_BINS:,} cells, or of "
                f"{MAX_SEGMENTS:,} segments or labels; use fewer segments in by=, and binary labels"
            )

    def take(self, rows: np.ndarray | slice) -> CellSums:
        """Select the entries at `rows`, and drop the segments and labels that become unused."""
        segments, segment = _drop_unused_categories(self.segments, self.segment[rows])
        labels, label = _drop_unused_categories(self.labels, self.label[rows])
        bounds = self.low[rows], self.high[rows]
        return CellSums(
            segments, labels, segment, self.cell[rows], label, self.sums[:, rows], *bounds
        )

    def scale_weights(self, factor: float) -> CellSums:
        """Multiply each row's weight by `factor`, and drop the entries that approach underflow."""
        weight_exponents = np.array([0, 1, 2, 1, 1])[:, None]  # for each of `SUM_NAMES`
        with np.errstate(under="ignore"):
            cells = replace(self, sums=self.sums * factor**weight_exponents)
        return cells.take(cells.sums[SUM_NAMES.index("squared_weight_sum")] > 1e-290)

    def drop_labels(self) -> CellSums:
        """Set every label to 0, and merge the entries that then have equal keys."""
        cells = replace(self, labels=[0] if len(self) else [], label=np.zeros_like(self.label))
        return CellSums.from_parts([cells])

    def to_float64(self) -> CellSums:
        """Move scores that equal a float32 edge to the float64 edge, for a mixed-dtype merge."""
        edge = np.round(self.low.clip(-1, 1) * UNIFORM_BIN_COUNT) / UNIFORM_BIN_COUNT
        is_on_edge = (self.low == self.high) & (self.low == edge.astype(np.float32))
        sums = self.sums.copy()
        edge_sums = sums[SUM_NAMES.index("weight_sum")] * edge
        sums[SUM_NAMES.index("score_sum"), is_on_edge] = edge_sums[is_on_edge]
        low, high = np.where(is_on_edge, edge, [self.low, self.high])
        return replace(self, sums=sums, low=low, high=high)

    def compute_score_statistics(self, by_outcome: bool = False) -> np.ndarray:
        """Compute the minimum, mean and maximum score of each entry's cell, over all its labels.

        With `by_outcome`, they are computed per entry. That is more accurate for a parametric fit,
        but leaks the label to a method that uses the order of the scores.
        """
        keys = np.arange(len(self)) if by_outcome else self.segment * 4 * INFINITE_CELL + self.cell
        starts = _find_run_starts(keys)
        _, weight_sum, _, score_sum, _ = np.add.reduceat(self.sums, starts, axis=1)
        low, high = np.minimum.reduceat(self.low, starts), np.maximum.reduceat(self.high, starts)
        mean = (score_sum / weight_sum).clip(low, high)  # tied scores keep their exact value
        scores = np.array([low, mean, high]).repeat(np.diff(starts, append=len(self)), axis=1)
        return np.where(np.abs(self.cell) == INFINITE_CELL, np.copysign(np.inf, self.cell), scores)

    def validate_decoded(self, column_count: int) -> CellSums:
        """Validate a table from a file, with `column_count` segment columns, and sort it."""
        segment, cell, label, low, high = self.segment, self.cell, self.label, self.low, self.high
        for key in self.segments:
            require_condition(
                len(key) == column_count > 1 if type(key) is tuple else column_count == 1,
                "each item of segments must have one value per column in by",
            )
        require_condition(
            cell.ndim == 1 and all(a.shape == cell.shape for a in (segment, label, low, high)),
            "segment, cell, label, low and high must be 1-D arrays of equal length",
        )
        require_condition(
            self.sums.shape == (len(SUM_NAMES), len(cell)),
            f"sums must have {len(SUM_NAMES)} rows and one column per cell",
        )
        require_condition(
            np.isin(segment, range(len(self.segments))), "segment must contain indices of segments"
        )
        require_condition(
            np.isin(label, range(len(self.labels))), "label must contain indices of labels"
        )
        require_condition(
            (np.abs(cell) <= INFINITE_CELL) & (cell % 1 == 0),
            f"cell must contain integers from {-INFINITE_CELL} to {INFINITE_CELL}",
        )
        require_condition(
            (low > -MAX_FINITE_SCORE) & (low <= high) & (high < MAX_FINITE_SCORE),
            "low and high must be finite, with low <= high",
        )
        count, weight_sum, squared_weight_sum, _, event_sum = self.sums
        require_condition(
            (count >= 1)
            & (count % 1 == 0)
            & (weight_sum > 0)
            & (squared_weight_sum >= 0)
            & (event_sum >= 0),
            "sums must have positive integer counts, positive weights, and non-negative squared "
            "weights and events",
        )
        segment, cell, label = (a.astype(np.int64) for a in (segment, cell, label))
        return self.from_parts([replace(self, segment=segment, cell=cell, label=label)])


def factorize_values(values: Sequence[Label]) -> tuple[list[Label], np.ndarray]:
    """Return the sorted distinct `values` in JSON-compatible form, and the code of each value."""
    category_by_value = {value: _to_jsonable(value) for value in set(values)}
    categories = sorted(
        set(category_by_value.values()),
        key=lambda category: (0, category) if isinstance(category, Real) else (1, str(category)),
    )
    code_by_category = {category: code for code, category in enumerate(categories)}
    codes = {value: code_by_category[category] for value, category in category_by_value.items()}
    return categories, np.fromiter(map(codes.__getitem__, values), np.int64, len(values))


def _to_jsonable(value: Label | list[Label]) -> Label:
    """Convert a label or a segment to a string, a number, or None if it is missing."""
    if isinstance(value, str):
        return value
    if isinstance(value, tuple | list):  # crossed segments
        return tuple(map(_to_jsonable, value))
    value = value.item() if isinstance(value, np.number | np.bool_) else value
    is_number = isinstance(value, Real)
    return None if is_missing(value) else value if is_number else str(value)


def _find_run_starts(keys: np.ndarray) -> np.ndarray:
    """Return the index at which each run of equal `keys` starts."""
    return np.flatnonzero(np.diff(keys, prepend=keys[:1] - 1))


def _drop_unused_categories(
    categories: list[Label], codes: np.ndarray
) -> tuple[list[Label], np.ndarray]:
    """Return the `categories` that occur in `codes`, and the renumbered codes."""
    is_used = np.bincount(codes, minlength=len(categories)) > 0
    return [categories[code] for code in np.flatnonzero(is_used)], (is_used.cumsum() - 1)[codes]


def _merge_categories(
    parts: list[tuple[list[Label], np.ndarray]],
) -> tuple[list[Label], np.ndarray]:
    """Concatenate (categories, codes) pairs into one pair with the union of the categories."""
    all_categories, new_codes = factorize_values(
        [category for categories, _ in parts for category in categories]
    )
    offsets = np.cumsum([0, *(len(categories) for categories, _ in parts)])
    return all_categories, np.concatenate(
        [new_codes[offset + codes] for offset, (_, codes) in zip(offsets, parts, strict=False)]
    )


def _decode_segment(value: JsonValue, key: str) -> object:
    if isinstance(value, list):  # crossed columns
        return tuple(_SEGMENT_VALUE_CODEC.decode(item, key) for item in value)
    return _SEGMENT_VALUE_CODEC.decode(value, key)


_SEGMENT_VALUE_CODEC = schema.build_optional_codec(schema.LABEL)
CELL_SUMS_SCHEMA = schema.RecordSchema(
    CellSums,
    (
        "segments",
        lambda x: x.segments,
        schema.build_list_codec(schema.Codec(_decode_segment), list),
    ),
    ("labels", lambda x: x.labels, schema.build_list_codec(schema.LABEL, list)),
    ("segment", lambda x: x.segment, schema.ARRAY),
    ("cell", lambda x: x.cell, schema.ARRAY),
    ("label", lambda x: x.label, schema.ARRAY),
    ("sums", lambda x: x.sums, schema.ARRAY),
    ("low", lambda x: x.low, schema.ARRAY),
    ("high", lambda x: x.high, schema.ARRAY),
)
