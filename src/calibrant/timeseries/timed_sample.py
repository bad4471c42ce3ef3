"""`TimedSample`: a sample with a period for each row, including rows with pending labels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from operator import attrgetter

import numpy as np

from calibrant.exceptions import InvalidInputError, InvalidParameterError, RowError
from calibrant.numerics.blocks import compute_value_range
from calibrant.timeseries.durations import round_start_times
from calibrant.timeseries.periods import (
    SINGLE_PERIOD_ENCODING,
    PeriodEncoding,
    encode_times,
    factorize_periods,
)
from calibrant.validation.containers import (
    ArrayLike,
    as_2d_array,
    as_array,
    as_float_array,
    squeeze_column,
)
from calibrant.validation.date_parsing import DATE_ORDERS
from calibrant.validation.errors import format_option
from calibrant.validation.follow_up import CENSORED
from calibrant.validation.labels import is_missing
from calibrant.validation.options import DateOrder
from calibrant.validation.sample import Sample, Weights, find_nonzero_weight_rows, validate_weights
from calibrant.validation.scales import check_scores
from calibrant.validation.time_to_event import TimeToEvent
from calibrant.validation.validators import InputOptions, validate_input

# The resolution of `aggregate` near a logit of 0. It changes a period's calibration slope by about
# 1% of its standard error.
_BINS_PER_LOGIT = 32
_MAX_EXACT_START_TIMES = 200
_BIN_COUNT = 4096  # covers logits up to ±1e6


@dataclass(frozen=True, eq=False)
class TimedSample:
    """A sample, and the period of each of its rows."""

    sample: Sample
    period_encoding: PeriodEncoding
    period_ids: np.ndarray
    is_unlabeled: np.ndarray
    """A mask of the rows that have no label yet. Their outcomes in `sample` are placeholders."""
    weight_unit: float = 1.0
    """The input weight that corresponds to a weight of 1 in `sample`."""
    times: np.ndarray | None = None
    """Each row's time, as in `encode_times`. None if there is none, or only periods are needed."""
    last_times: np.ndarray | None = None
    """For aggregated rows, the latest time in each; `times` is then the earliest."""

    @classmethod
    def from_sample(
        cls,
        sample: Sample,
        encoded_times: tuple[PeriodEncoding, np.ndarray] | None = None,
        is_unlabeled: np.ndarray | bool = False,
        weight_unit: float = 1.0,
    ) -> TimedSample:
        """Attach periods to `sample`. Without `encoded_times`, all rows are one undated period.

        A single time, or a scalar `is_unlabeled`, is broadcast to all rows.
        """
        is_unlabeled = np.full(len(sample), is_unlabeled)
        if encoded_times is None:
            period_ids = np.zeros(len(sample), np.int64)
            return cls(sample, SINGLE_PERIOD_ENCODING, period_ids, is_unlabeled, weight_unit)
        encoding, times = encoded_times
        if len(times) == 1:
            times = times.repeat(len(sample))
        period_ids = encoding.to_period_ids(times)
        return cls(sample, encoding, period_ids, is_unlabeled, weight_unit, times)

    def take(self, rows: np.ndarray) -> TimedSample:
        """Select the rows at the indices `rows`."""
        sample, weight_unit = self.sample.take(rows), self.weight_unit
        if self.sample.weights.values is not None and len(rows):  # `Sample.take` rescales weights
            weight_unit *= self.sample.weights.values[rows].sum() / sample.total_weight
        return TimedSample(
            sample,
            self.period_encoding,
            self.period_ids[rows],
            self.is_unlabeled[rows],
            weight_unit,
            None if self.times is None else self.times[rows],
            None if self.last_times is None else self.last_times[rows],
        )

    @classmethod
    def concatenate(cls, parts: Sequence[TimedSample]) -> TimedSample:
        """Concatenate `parts`, which must have the same `weight_unit`.

        The segment categories of each part must be a prefix of those of the next.
        """
        samples = [part.sample for part in parts]

        def concatenate_optional(attribute: str) -> np.ndarray | None:
            arrays = list(map(attrgetter(attribute), parts))
            return None if arrays[0] is None else np.concatenate(arrays)

        scores = np.concatenate([sample.scores for sample in samples])
        weight_arrays = map(
            concatenate_optional,
            ("sample.weights.values", "sample.weights.squares", "sample.weights.counts"),
        )
        segments = samples[-1].segments and replace(
            samples[-1].segments,
            codes=np.concatenate([sample.segments.codes for sample in samples if sample.segments]),
        )
        follow_up = samples[-1].follow_up and replace(
            samples[-1].follow_up,
            duration=np.concatenate([x.follow_up.duration for x in samples if x.follow_up]),
            status=np.concatenate([x.follow_up.status for x in samples if x.follow_up]),
        )
        return cls(
            replace(
                samples[-1],
                scores=scores,
                y=np.concatenate([sample.y for sample in samples]),
                weights=Weights(len(scores), *weight_arrays),
                metadata=samples[-1].metadata.drop_row_mapping(),
                groups=concatenate_optional("sample.groups"),
                segments=segments,
                follow_up=follow_up,
                score_range=compute_value_range(scores),
                float64_probabilities=None,
            ),
            parts[0].period_encoding,
            np.concatenate([part.period_ids for part in parts]),
            np.concatenate([part.is_unlabeled for part in parts]),
            parts[0].weight_unit,
            concatenate_optional("times"),
            concatenate_optional("last_times"),
        )

    def aggregate(self) -> TimedSample:
        """Aggregate binary rows by period, segment, outcome and narrow bin of the logit.

        All outcomes in a bin get the bin's mean score, so that the score does not leak the outcome.
        Rows with `times` are aggregated by time bucket instead of period. The outcome of a row
        with a follow-up is its duration and status.
        """
        sample = self.sample
        z = sample.scale.to_logits(sample.scores).clip(-1e6, 1e6)
        bins = np.rint(4 * _BINS_PER_LOGIT * np.arcsinh(z / 4)).astype(np.int64) + _BIN_COUNT // 2
        times = self.times
        strata = factorize_periods(
            self.period_ids if times is None else self.period_encoding.to_bucket_ids(times)
        )[1]
        if sample.segments is not None:
            strata = strata * len(sample.segments.categories) + sample.segments.codes
        bins += strata * _BIN_COUNT
        if (follow_up := sample.follow_up) is None:  # negative, positive or soft labels
            bins, outcomes = bins * 2 + self.is_unlabeled, (sample.y > 0) + 2 * (sample.y < 1)
        else:
            bins = np.unique(bins, return_inverse=True)[1]  # prevents overflow of the keys
            outcomes = 4 * np.unique(follow_up.duration, return_inverse=True)[1] + follow_up.status
        keys = bins * (outcomes.max() + 1) + outcomes
        order = keys.argsort()
        keys = keys[order]
        starts = np.flatnonzero(np.diff(keys, prepend=-1))
        first_rows = order[starts]
        bin_codes = np.diff(bins[first_rows], prepend=-1).astype(bool).cumsum() - 1

        def sum_by_key(values: np.ndarray | None) -> np.ndarray:
            if values is None:
                return np.diff(starts, append=len(keys)).astype(float)
            return np.add.reduceat(values[order], starts)

        last_times = times if self.last_times is None else self.last_times
        weights = sample.weights
        row_weights, weight_sums = weights.to_array(), sum_by_key(weights.values)
        squares = sum_by_key(weights.squares) if weights.has_importance else None
        counts = weight_sums if weights.values is weights.counts else sum_by_key(weights.counts)
        score_sums = np.bincount(bin_codes, sum_by_key(row_weights * sample.scores))
        mean_scores = score_sums / np.bincount(bin_codes, weight_sums)
        return replace(
            self,
            sample=replace(
                sample,
                scores=mean_scores.clip(*sample.score_range)[bin_codes],
                y=(sum_by_key(row_weights * sample.y) / weight_sums).clip(0, 1),
                weights=Weights(len(weight_sums), weight_sums, squares, counts),
                segments=sample.segments and sample.segments.take(first_rows),
                follow_up=follow_up and follow_up.take(first_rows),
                metadata=sample.metadata.drop_row_mapping(),
                float64_probabilities=None,
            ),
            period_ids=self.period_ids[first_rows],
            is_unlabeled=self.is_unlabeled[first_rows],
            times=None if times is None else np.minimum.reduceat(times[order], starts),
            last_times=None
            if last_times is None
            else np.maximum.reduceat(last_times[order], starts),
        )


def validate_timed_sample(
    scores: ArrayLike | None,
    y: ArrayLike | None,
    sample_weight: ArrayLike | None,
    counts: ArrayLike | None,
    options: InputOptions,
    time: object,
    period: str | None,
    date_orders: Sequence[DateOrder] = DATE_ORDERS,
) -> TimedSample:
    """Validate the input like `validate_input`, with a `time` per row. Labels may be missing.

    A scalar `time`, or None, applies to all rows. The censored rows of a `TimeToEvent` are
    unlabeled.
    """
    has_array = y is not None and not isinstance(y, TimeToEvent)
    is_unlabeled = _find_unlabeled_rows(as_array(y, "y")) if has_array else None
    if is_unlabeled is None or not is_unlabeled.any():
        options = options._replace(allows_immature_rows=True)
        sample = validate_input(scores, y, sample_weight, counts, options)
        encoded_times = _encode_row_times(sample, time, period, date_orders)
        if encoded_times is not None and sample.follow_up is not None and period is None:
            encoding, times = encoded_times
            # The calls of an online fit must all round alike, however many rows they have.
            if not options.is_evaluation or len(np.unique(times)) > _MAX_EXACT_START_TIMES:
                encoded_times = encoding, round_start_times(encoding, times, sample.follow_up)
        return TimedSample.from_sample(
            sample,
            encoded_times,
            sample.follow_up is not None and sample.follow_up.status == CENSORED,
            _compute_weight_unit(sample, sample_weight),
        )
    if is_unlabeled.all():
        raise InvalidInputError("every label in y is missing; expected at least one labeled row")
    row_count, scores_name = len(is_unlabeled), options.scores_parameter_name
    count_array = validate_weights(counts, "counts", row_count)
    labeled_counts = ~is_unlabeled if count_array is None else ~is_unlabeled * count_array
    labeled_sample = validate_input(scores, y, sample_weight, labeled_counts.astype(float), options)
    labeled_sample.metadata.check_alignment(counts=counts)

    weight_array = validate_weights(sample_weight, "sample_weight", row_count)
    nonzero_rows = find_nonzero_weight_rows(weight_array, count_array)
    rows = np.arange(row_count) if nonzero_rows is None else nonzero_rows
    weight_array, count_array = (
        None if array is None else array[rows] for array in (weight_array, count_array)
    )
    try:
        x = convert_unlabeled_scores(
            labeled_sample, squeeze_column(as_float_array(scores, scores_name))[rows], scores_name
        )
    except RowError as error:
        raise RowError(error.parameter_name, int(rows[error.row]), *error.args[2:]) from None
    outcomes = np.zeros((len(rows), *labeled_sample.y.shape[1:]), labeled_sample.y.dtype)
    outcomes[~is_unlabeled[rows]] = labeled_sample.y
    sample = replace(
        labeled_sample,
        scores=x,
        y=outcomes,
        score_range=compute_value_range(x),
        weights=Weights.from_importance(len(x), weight_array, count_array),
        metadata=replace(labeled_sample.metadata, row_indices=nonzero_rows),
        float64_probabilities=None,
    )
    return TimedSample.from_sample(
        sample,
        _encode_row_times(sample, time, period, date_orders),
        is_unlabeled[rows],
        _compute_weight_unit(sample, sample_weight),
    )


def attach_times(sample: Sample, time: object) -> Sample:
    """Attach `time`, one value per input row. None has no effect."""
    if time is None:
        return sample
    if sample.metadata.row_count is None:
        raise InvalidParameterError(
            "time cannot be used with a summary, which has no individual rows; pass the rows"
        )
    # All input rows are checked, since a model may have forecasts for only one of several times.
    metadata = sample.metadata
    all_rows = replace(sample, metadata=replace(metadata, row_indices=None))
    _, times = _encode_row_times(all_rows, time, None) or (None, np.zeros(1))
    if times.min() == times.max():
        raise InvalidInputError(
            f"{format_option('time')} has one distinct value, so it cannot order the rows; omit it"
        )
    return replace(
        sample, times=times if metadata.row_indices is None else times[metadata.row_indices]
    )


def convert_unlabeled_scores(
    sample: Sample, x: np.ndarray, parameter_name: str = "scores"
) -> np.ndarray:
    """Validate the unlabeled scores `x`, and convert them as the scores of `sample` were."""
    scale = sample.input_scale
    x = check_scores(x, compute_value_range(x), scale, parameter_name)
    x = sample.mask_rule.to_base(sample.mask_rule.replace_sentinels(x, scale), scale)
    if sample.metadata.column_count == 2:
        return np.asarray(scale.base.to_positive_score(sample.metadata.reorder_columns(x)))
    return x


def _encode_row_times(
    sample: Sample, time: object, period: str | None, date_orders: Sequence[DateOrder] = DATE_ORDERS
) -> tuple[PeriodEncoding, np.ndarray] | None:
    """Return the period encoding and the times of `sample`'s rows; one time for a scalar."""
    if time is None:
        return None
    if isinstance(time, str) or not hasattr(time, "__len__") or getattr(time, "ndim", 1) == 0:
        return encode_times(
            [time[()] if isinstance(time, np.ndarray) else time], period, date_orders
        )
    sample.metadata.check_alignment(time=time)
    encoding, times = encode_times(time, period, date_orders)
    if len(times) != (row_count := sample.metadata.row_count):
        raise InvalidInputError(
            f"time has {len(times)} values for {row_count} rows; pass one value per row"
        )
    rows = sample.metadata.row_indices
    return encoding, times if rows is None else times[rows]


def _compute_weight_unit(sample: Sample, sample_weight: ArrayLike | None) -> float:
    """Compute the ratio of `sample_weight` to the normalized weights of `sample`."""
    if sample_weight is None:
        return 1.0
    rows, weights = sample.metadata.row_indices, sample.weights
    input_weights = squeeze_column(as_float_array(sample_weight, "sample_weight"))
    first_weight = float(input_weights[0 if rows is None else rows[0]])
    return first_weight * weights.to_count_array()[0] / weights.to_array()[0]


def _find_unlabeled_rows(y: np.ndarray) -> np.ndarray:
    """Return a mask of the rows of `y` that contain a missing value."""
    if y.dtype.kind in "biu":
        return np.zeros(len(y), bool)
    with np.errstate(invalid="ignore"):  # comparing a Python NaN can set the invalid flag
        mask = np.isnan(y) if y.dtype.kind == "f" else np.frompyfunc(is_missing, 1, 1)(y)
    return np.asarray(as_2d_array(mask.astype(bool)).any(axis=1))
