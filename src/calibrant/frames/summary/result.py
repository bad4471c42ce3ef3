"""`Summary`: mergeable sums of binary scores and labels, and their conversion to a `Sample`.

The conversion applies the same validation as for rows in memory.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import cast

import numpy as np

from calibrant.exceptions import (
    InvalidInputError,
    InvalidParameterError,
    RowError,
    ScaleMismatchError,
)
from calibrant.formatting.dropped_rows import format_dropped_row_clauses
from calibrant.frames.summary.cell_sums import CELL_SUMS_SCHEMA, CellSums
from calibrant.numerics.blocks import compute_value_range
from calibrant.runtime import document, schema
from calibrant.runtime.document import FilePath, JsonValue
from calibrant.validation.categories import CategoricalColumn
from calibrant.validation.containers import as_label_array
from calibrant.validation.dropped_rows import EXCLUSION_REASONS, DroppedRows
from calibrant.validation.errors import (
    check_choice,
    format_list,
    format_option,
    format_value,
    require_condition,
)
from calibrant.validation.inference import LabelMapping
from calibrant.validation.options import SCALE_OPTIONS, Label, ScaleName, ScaleOption
from calibrant.validation.sample import Sample, Weights
from calibrant.validation.scales import PROBABILITY, Scale
from calibrant.validation.segments import split_rows_by_segment
from calibrant.validation.validators import AggregatedInput, InputOptions, validate_arrays

# With fewer cells across the central scores, a fitted slope has a relative error of 0.1% or more.
_MIN_CENTRAL_CELL_COUNT = 20
_MAX_WEIGHT_FACTOR = 1e100  # its square must be finite
_MIN_ROWS_TO_INFER_SCALE = 8  # fewer logits could all lie in [0, 1] by chance
_INVALID_ROW_DESCRIPTIONS = {
    "score": "a missing score (null or NaN)",
    "label": "a missing label",
    "weight": "a weight that is negative, missing or infinite",
    "counts": "counts that are not integers from 0 to 2**53",
}
_DROP_REASONS = {
    "score": "missing_score",
    "label": "missing_label",
    "weight": "invalid_weight",
    "counts": "invalid_counts",
}


@dataclass(frozen=True, eq=False, repr=False)
class Summary(AggregatedInput):
    """Sums over a fine grid of scores, as returned by `summarize`.

    It replaces both the scores and the labels in ``fit``, ``diagnose``, the metrics and the plots.
    ``a + b`` is the summary of the rows of both tables. ``0.9 * a`` multiplies each row's weight by
    0.9, so ``0.9 * a + b`` applies exponential decay to the older rows.

    Attributes
    ----------
    score : str
        The name of the score column.
    by : str, tuple of str or None
        The name of the segment column, or the names of the crossed columns.
    scale : str
        The scale that was passed to `summarize`, or "auto".
    invalid : dict
        The number of rows with an invalid "score", "label", "weight" or "counts". These rows are
        excluded from every fit.

    Examples
    --------
    >>> import polars as pl
    >>> import calibrant as cb
    >>> monday = cb.summarize(pl.DataFrame({"p": [0.2, 0.7], "y": [0, 1]}), "p", "y")
    >>> tuesday = cb.summarize(pl.DataFrame({"p": [0.2, None], "y": [0, 1]}), "p", "y")
    >>> monday + tuesday
    Summary of 'p': 3 rows in 2 cells; 1 more with a missing score (null or NaN)
    """

    score: str
    by: str | tuple[str, ...] | None
    scale: ScaleOption
    single: bool
    """True if the scores were float32. Bin edges are then rounded to float32."""
    cells: CellSums
    invalid: dict[str, int]
    unlabelled: CellSums
    """The rows that are valid except for a missing label, which `monitor` treats as pending."""
    dropped: dict[str, int] = field(default_factory=dict)
    """The number of rows that `drop_invalid` discarded, by their key in `EXCLUSION_REASONS`."""

    __array_ufunc__ = None  # makes NumPy scalars defer to `__rmul__`

    @property
    def rows(self) -> int:
        """The number of valid rows, or the sum of their counts."""
        return int(self.cells.sums[0].sum())

    def __repr__(self) -> str:
        size = f"{self.rows:,} rows in {len(self.cells):,} cells"
        if self.by is not None:
            size += f", {len(self.cells.segments):,} segments of {format_value(self.by)}"
        invalid_descriptions = (
            f"{row_count:,} more with {_INVALID_ROW_DESCRIPTIONS[role]}"
            for role, row_count in self.invalid.items()
        )
        clauses = format_dropped_row_clauses(DroppedRows(self.dropped))
        return "; ".join(
            [f"Summary of {format_value(self.score)}: {size}", *invalid_descriptions, *clauses]
        )

    def __add__(self, other: Summary) -> Summary:
        if not isinstance(other, Summary):
            return NotImplemented
        result = self.of_parts([self, other])
        scale, other_scale = self._infer_scale(), other._infer_scale()
        if scale and other_scale and scale != other_scale:
            raise ScaleMismatchError(
                f"cannot merge summaries that are inferred as scale={scale!r} and "
                f"scale={other_scale!r}; if they have one scale, pass it to summarize as scale="
            )
        return result

    def __radd__(self, other: object) -> Summary:
        return self if isinstance(other, int) and other == 0 else NotImplemented  # for sum()

    def __mul__(self, factor: float) -> Summary:
        if not isinstance(factor, Real):
            return NotImplemented
        if not 0 <= factor <= _MAX_WEIGHT_FACTOR:
            raise InvalidParameterError(
                f"cannot multiply a summary by {format_value(factor)}; to decay its weights, use "
                "a factor from 0 to 1"
            )
        return replace(
            self,
            cells=self.cells.scale_weights(float(factor)),
            unlabelled=self.unlabelled.scale_weights(float(factor)),
        )

    __rmul__ = __mul__

    @staticmethod
    def of_parts(parts: Sequence[Summary]) -> Summary:
        """Merge the summaries of one table's partitions, without comparing their inferred scales.

        Parameters
        ----------
        parts : sequence of Summary
            The summaries, which must have the same ``by`` and no conflicting explicit scales.

        Returns
        -------
        Summary
        """
        explicit_scales = sorted({part.scale for part in parts} - {"auto"})
        if len(explicit_scales) > 1:
            raise ScaleMismatchError(
                f"cannot merge summaries with scale={explicit_scales[0]!r} and "
                f"scale={explicit_scales[1]!r}; convert the scores to one scale"
            )
        if len(by_values := list(dict.fromkeys(part.by for part in parts))) > 1:
            raise InvalidInputError(
                f"cannot merge summaries with by={by_values[0]!r} and by={by_values[1]!r}; pass "
                "the same by= to summarize"
            )
        invalid = sum((Counter(part.invalid) for part in parts), Counter[str]())
        nonempty_parts = [part for part in parts if len(part.cells)]
        is_float32 = all(part.single for part in nonempty_parts or parts)
        cells = [
            part.cells.to_float64() if part.single and not is_float32 else part.cells
            for part in parts
        ]
        return replace(
            parts[0],
            scale=explicit_scales[0] if explicit_scales else "auto",
            single=is_float32,
            cells=CellSums.from_parts(cells),
            invalid={role: invalid[role] for role in _INVALID_ROW_DESCRIPTIONS if role in invalid},
            unlabelled=CellSums.from_parts([part.unlabelled for part in parts]),
            dropped=dict(sum((Counter(part.dropped) for part in parts), Counter[str]())),
        )

    def drop_invalid(self) -> Summary:
        """Discard the invalid rows. Using a summary that has any raises an error.

        Returns
        -------
        Summary
            The summary of the valid rows. Its results report the others in ``dropped_rows``.
        """
        counts = Counter({_DROP_REASONS[role]: count for role, count in self.invalid.items()})
        # Like `rows`, an unlabeled row counts once for each of its observations.
        counts |= Counter(missing_label=int(self.unlabelled.sums[0].sum()))
        dropped = dict(counts + Counter(self.dropped))
        return replace(self, invalid={}, unlabelled=CellSums.create_empty(), dropped=dropped)

    def segments(self) -> dict[Label, Summary]:
        """Split the summary by the segments of ``by=``.

        Returns
        -------
        dict
            The summary of each segment. Rows with a missing segment are under the key None.
        """
        if (column := self._build_segment_column()) is None:
            raise InvalidParameterError("this summary has no segments; pass by= to summarize")
        self._check_rows_valid()
        cells = replace(self.cells, segments=[None], segment=np.zeros_like(self.cells.segment))
        return {
            name: replace(self, by=None, dropped={}, cells=CellSums.from_parts([cells.take(rows)]))
            for name, rows in split_rows_by_segment(column).items()
        }

    def save(self, path: FilePath) -> None:
        """Atomically write a JSON file that `Summary.load` restores exactly.

        Parameters
        ----------
        path : str or path
            The output file.
        """
        document.write(path, document.dumps(SUMMARY_SCHEMA.encode(self), "summary"))

    @classmethod
    def load(cls, path: FilePath | bytes) -> Summary:
        """Load a summary that `save` wrote. The file is validated, and no code in it is executed.

        Parameters
        ----------
        path : str, path or bytes
            The file, or its content.

        Returns
        -------
        Summary
        """
        return document.load(path, _decode_summary, "summary")

    def _build_segment_column(self) -> CategoricalColumn | None:
        """Return the segment of each entry of `cells`, or None if there are no segments."""
        if self.by is None:
            return None
        if isinstance(self.by, tuple):
            return CategoricalColumn(self.by, cast(list, self.cells.segments), self.cells.segment)
        return CategoricalColumn(
            (str(self.by),), [(key,) for key in self.cells.segments], self.cells.segment
        )

    def _infer_scale(self) -> ScaleName | None:
        """Return the explicit or inferred scale, or None if the scores do not determine one."""
        if self.scale != "auto":
            return self.scale
        if self.rows < _MIN_ROWS_TO_INFER_SCALE:
            return None
        try:
            return _validate_scale(self.cells, InputOptions()).name
        except ValueError:
            return None  # the error is raised when the summary is used

    def _check_rows_valid(self) -> None:
        if self.invalid:
            description = " and ".join(
                f"{count:,} row{'' if count == 1 else 's'} with {_INVALID_ROW_DESCRIPTIONS[role]}"
                for role, count in self.invalid.items()
            )
            raise InvalidInputError(
                f"the summary counted {description}; correct the table, or exclude those rows "
                "with the summary's drop_invalid()"
            )

    def _to_sample(self, options: InputOptions) -> Sample:
        self._check_rows_valid()
        if len(self.cells) == 0:
            raise InvalidInputError("the summary is empty; expected at least one row")
        resolved_options = options.with_resolved_scale(
            _validate_scale(self.cells, options).name
        )._replace(column_names=[self.score])
        if not options.requires_probabilities:  # a metric needs a resolution of only 0.001
            _check_grid_resolution(self.cells, self.single)
        sample, mapping = _convert_cells_to_sample(self.cells, self.single, resolved_options)
        if self.dropped:
            sample = sample.with_dropped_rows(DroppedRows(self.dropped, self.rows))
        return options.validate_inferred_options(
            replace(sample, segments=self._build_segment_column()), mapping
        )


def _validate_scale(cells: CellSums, options: InputOptions) -> Scale:
    """Infer or check the scale on each cell's extremes, as a mean could hide an invalid score."""
    low, _, high = cells.compute_score_statistics()
    bounds, counts = np.append(low, high), cells.sums[0]
    try:
        return options.validate_scores(bounds, compute_value_range(bounds), np.tile(counts, 2))[1]
    except RowError as error:
        outside_count = counts[~(PROBABILITY.is_valid(low) & PROBABILITY.is_valid(high))].sum()
        raise InvalidInputError(
            f"the summary's scores ({outside_count:,.0f} of {counts.sum():,.0f} rows lie outside "
            f"[0, 1]): {error.reason}"
        ) from None


def _check_grid_resolution(cells: CellSums, is_float32: bool) -> None:
    """Raise InvalidInputError if the scores span too few cells, as 1,000,000 ± 1 does."""
    low, mean, high = cells.compute_score_statistics()
    finite_indices = np.flatnonzero(np.isfinite(mean))
    if len(finite_indices) == 0:
        return
    order = finite_indices[mean[finite_indices].argsort()]
    low, high, weights = low[order], high[order], cells.sums[1, order]
    # Trim 0.1% of the weight from each tail, so that one outlier does not widen the range.
    start, end = weights.cumsum().searchsorted(weights.sum() * np.array([0.001, 0.999]))
    low, high, weights = (values[start : end + 1] for values in (low, high, weights))
    min_score, max_score = low.min(), high.max()
    cell_width = np.average(high - low, weights=weights)
    tolerance = (5e-7 if is_float32 else 1e-12) * abs(max_score)  # rounding error of a constant
    if cell_width * _MIN_CENTRAL_CELL_COUNT > max_score - min_score > tolerance:
        raise InvalidInputError(
            f"the summary's scores lie between {format_value(min_score)} and "
            f"{format_value(max_score)}, a range too narrow for its grid to resolve; subtract "
            "their mean, divide by their standard deviation, and summarize the result with "
            f"{format_option('scale', 'score')}"
        )


def _convert_cells_to_sample(
    cells: CellSums, is_float32: bool, options: InputOptions
) -> tuple[Sample, LabelMapping]:
    """Build a sample with one row per entry, at its cell's mean score.

    The scale in `options` must already be validated.
    """
    counts, weight_sum, squared_weight_sum, _, event_sum = cells.sums
    low, mean, high = cells.compute_score_statistics(options.split_by_outcome)
    y = as_label_array(cells.labels)[cells.label]
    if event_sum.any():
        y = np.where(event_sum > 0, (event_sum / weight_sum).clip(0, 1).astype(y.dtype), y)
    scores = mean.astype(np.float32 if is_float32 else float)
    try:
        sample, mapping = validate_arrays(scores, y, None, counts, options)
    except RowError as error:
        row_count = counts[cells.label == cells.label[error.row]].sum()
        raise InvalidInputError(
            f"the summary's labels, in {row_count:,.0f} rows: {error.reason}"
        ) from None
    bounds = sample.input_scale.to_base(np.array([low.min(), high.max()]))
    sample = replace(sample, score_range=compute_value_range(sample.scale.clip_scores(bounds)))
    if np.array_equal(weight_sum, counts) and np.array_equal(squared_weight_sum, counts):
        return sample, mapping
    factor = counts.sum() / weight_sum.sum()
    if not 1e-140 < factor < 1e140 or not np.isfinite(squared_weight_sum).all():
        raise InvalidInputError(
            "the summary's weights overflow or underflow when squared; rescale the weight column"
        )
    weights = Weights(
        len(sample), weight_sum * factor, squared_weight_sum * factor**2, sample.weights.counts
    )
    return replace(sample, weights=weights), mapping


def _decode_summary(content: dict[str, JsonValue]) -> Summary:
    """Decode and validate the JSON object of a saved summary."""
    summary = SUMMARY_SCHEMA.decode(content, "the summary")
    check_choice("scale", summary.scale, SCALE_OPTIONS)
    for key, counts, names in (
        ("invalid", summary.invalid, _INVALID_ROW_DESCRIPTIONS),
        ("dropped", summary.dropped, EXCLUSION_REASONS),
    ):
        require_condition(
            all(
                name in names and type(count) is int and count > 0 for name, count in counts.items()
            ),
            f"{key} must map any of {format_list(list(names))} to a positive integer",
        )
    column_count = len(summary.by) if isinstance(summary.by, tuple) else 1
    return replace(
        summary,
        cells=summary.cells.validate_decoded(column_count),
        unlabelled=summary.unlabelled.validate_decoded(column_count),
    )


def _decode_segment_columns(value: JsonValue, key: str) -> object:
    if isinstance(value, list) and len(value) > 1:  # crossed columns
        return schema.build_list_codec(schema.STRING).decode(value, key)
    return _COLUMN_NAME_CODEC.decode(value, key)


_COLUMN_NAME_CODEC = schema.build_type_codec(str, int, bool)
SUMMARY_SCHEMA = schema.RecordSchema(
    Summary,
    ("score", lambda x: x.score, _COLUMN_NAME_CODEC),
    ("by", lambda x: x.by, schema.build_optional_codec(schema.Codec(_decode_segment_columns))),
    ("scale", lambda x: x.scale, schema.STRING),
    ("single", lambda x: x.single, schema.BOOLEAN),
    ("cells", lambda x: x.cells, CELL_SUMS_SCHEMA),
    ("invalid", lambda x: x.invalid, schema.OBJECT),
    ("unlabelled", lambda x: x.unlabelled, CELL_SUMS_SCHEMA),
    ("dropped", lambda x: x.dropped, schema.OBJECT),
)
