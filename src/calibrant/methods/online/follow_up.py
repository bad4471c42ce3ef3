"""The saved state of an online fit to time-to-event outcomes, and its bounded tables."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from calibrant.exceptions import InvalidParameterError
from calibrant.maps.base import ParameterArray
from calibrant.methods.online.ledger import Ledger
from calibrant.numerics.arrays import MAX_FINITE_SCORE
from calibrant.numerics.blocks import compute_value_range
from calibrant.stats.partition import Partition
from calibrant.timeseries.event_timing import EventTiming
from calibrant.timeseries.periods import PeriodEncoding
from calibrant.timeseries.timed_sample import TimedSample
from calibrant.validation.errors import format_option, require_condition
from calibrant.validation.follow_up import (
    DAYS_PER_UNIT,
    EVENT,
    EVENT_FREE,
    FollowUp,
    format_duration,
)
from calibrant.validation.options import PeriodName
from calibrant.validation.sample import Sample, Weights

# Events of high risks often occur earlier, so the timing has strata between these quantiles of the
# events' scores. They are denser at low scores, which have many rows for each event.
_STRATUM_LEVELS = (np.arange(1, 8) / 8) ** 1.5
_STRATUM_PRIOR_EVENTS = 30  # the weight of the pooled timing in that of a stratum
_MAX_EVENTS_FOR_NEW_EDGES = 100  # the strata are fixed once they hold more events
_DURATION_BIN_COUNT = 128  # evenly spaced in the square root; whole days up to 64 stay apart
_TIMING_WINDOW_EVENTS = 20_000  # earlier rows are discounted by 1/e after this many events
_MIN_TIMING_DISCOUNT = 0.9  # per period, so that large periods still average over weekdays
_SCORE_BIN_COUNT = 10  # for each bucket of provisional rows
_HORIZON_TOLERANCE = 0.02  # relative, between units: 30 days is one month


class TimingCells(NamedTuple):
    """Mature rows, aggregated by stratum of the score, status and bin of the duration."""

    max_score: np.ndarray
    status: np.ndarray
    duration: np.ndarray
    """The mean, as a fraction of the horizon."""
    weight: np.ndarray
    row_count: np.ndarray


class ProvisionalCells(NamedTuple):
    """Immature rows, aggregated by time bucket, bin of the score and outcome so far.

    They are learnt in place of their rows if a later input omits those.
    """

    last_time: np.ndarray
    age: np.ndarray
    """That of the oldest cohort in the cell, as a fraction of the horizon."""
    score: np.ndarray
    y: np.ndarray
    weight: np.ndarray
    """In the unit of the input's weights, after the discount for a short follow-up."""
    squared_weight: np.ndarray
    row_count: np.ndarray

    def take(self, indices: np.ndarray) -> ProvisionalCells:
        """Select the cells at `indices`, which may be a mask."""
        return ProvisionalCells(*(column[indices] for column in self))

    def get_times(self, encoding: PeriodEncoding) -> np.ndarray:
        """Return `last_time` with the dtype that `encode_times` gives."""
        is_integer = encoding.is_datetime or (self.last_time % 1 == 0).all()
        return self.last_time.astype(np.int64) if is_integer else self.last_time

    def aggregate(self, encoding: PeriodEncoding) -> ProvisionalCells:
        """Merge the cells. Both outcomes of a bin get its mean score, so that it leaks neither."""
        finite_scores = self.score[np.abs(self.score) < MAX_FINITE_SCORE]
        x = self.score.clip(*compute_value_range(finite_scores) if len(finite_scores) else (0, 0))
        bucket_ids = encoding.to_bucket_ids(self.get_times(encoding))
        _, buckets = np.unique(bucket_ids, return_inverse=True)
        edges = _compute_quantiles(
            x, self.row_count, np.arange(1, _SCORE_BIN_COUNT) / _SCORE_BIN_COUNT
        )
        bins = buckets * _SCORE_BIN_COUNT + edges.searchsorted(x)
        keys, codes = np.unique(2 * bins + self.y.astype(int), return_inverse=True)
        score_sums, weight_sums = (np.bincount(bins, self.weight * v)[keys // 2] for v in (x, 1))
        cells = Partition(codes, len(keys))
        return ProvisionalCells(
            cells.compute_max(self.last_time),
            cells.compute_max(self.age),
            (score_sums / weight_sums).clip(x.min(), x.max()),
            keys % 2.0,
            *(np.bincount(codes, v) for v in (self.weight, self.squared_weight, self.row_count)),
        )

    def to_timed_sample(self, template: TimedSample) -> TimedSample:
        """Convert the cells to rows with the scale, classes and periods of `template`."""
        sample = Sample(
            self.score,
            self.y,
            template.sample.scale,
            template.sample.classes,
            compute_value_range(self.score),
            Weights(len(self.y), self.weight, self.squared_weight, self.row_count),
        )
        encoding = template.period_encoding
        times = self.get_times(encoding)
        return replace(TimedSample.from_sample(sample, (encoding, times)), last_times=times)


NO_TIMING_CELLS = TimingCells(*np.empty((len(TimingCells._fields), 0)))
_NO_PROVISIONAL_CELLS = ProvisionalCells(*np.empty((len(ProvisionalCells._fields), 0)))


@dataclass(frozen=True, eq=False)
class FollowUpState:
    """The horizon, the timing of events in mature rows, and the rows that were immature."""

    horizon: float
    unit: PeriodName | None
    stratum_edges: ParameterArray = field(default_factory=lambda: np.empty(0))
    timing: TimingCells = NO_TIMING_CELLS
    provisional: ProvisionalCells = _NO_PROVISIONAL_CELLS
    provisional_ledger: Ledger = field(default_factory=Ledger.initialize)
    """The ledger of the `provisional` rows, with labels of 0 since their outcomes may change."""

    @property
    def event_count(self) -> float:
        """The discounted number of events from which the timing is estimated."""
        return float(self.timing.row_count[self.timing.status == EVENT].sum())

    def check_horizon(self, follow_up: FollowUp) -> None:
        """Raise InvalidParameterError unless `follow_up` has this horizon, in any unit."""
        ratio, tolerance = follow_up.horizon / self.horizon, 1e-6
        if self.unit and follow_up.unit and self.unit != follow_up.unit:
            ratio *= DAYS_PER_UNIT[follow_up.unit] / DAYS_PER_UNIT[self.unit]
            tolerance = _HORIZON_TOLERANCE
        if abs(ratio - 1) > tolerance:
            raise InvalidParameterError(
                f"the horizon is {follow_up.format_horizon()}, but the calibrator was fitted with "
                f"{format_duration(self.horizon, self.unit)}; pass that as "
                f"{format_option('horizon')}, or fit again"
            )

    def add_mature_rows(self, period: TimedSample) -> FollowUpState:
        """Add the rows of `period` to `timing`, and discount the earlier ones."""
        sample, old = period.sample, self.timing
        assert sample.follow_up is not None
        counts = sample.weights.to_count_array()
        discount = max(np.exp(-(counts @ sample.y) / _TIMING_WINDOW_EVENTS), _MIN_TIMING_DISCOUNT)
        new = TimingCells(
            sample.scores.astype(float).clip(-MAX_FINITE_SCORE, MAX_FINITE_SCORE),
            sample.follow_up.status,
            sample.follow_up.duration / sample.follow_up.horizon,
            sample.weights.to_array() * period.weight_unit,
            counts,
        )
        old = old._replace(weight=old.weight * discount, row_count=old.row_count * discount)
        rows = TimingCells(*map(np.append, old, new, strict=True))
        edges, event_counts = self.stratum_edges, rows.row_count * (rows.status == EVENT)
        if self.event_count <= _MAX_EVENTS_FOR_NEW_EDGES and event_counts.any():
            edges = _compute_quantiles(rows.max_score, event_counts, _STRATUM_LEVELS)
        strata = edges.searchsorted(rows.max_score)
        bins = np.rint(_DURATION_BIN_COUNT * np.sqrt(rows.duration))
        keys = (strata * (EVENT_FREE + 1) + rows.status) * (_DURATION_BIN_COUNT + 1) + bins
        codes = np.unique(keys, return_inverse=True)[1]
        weight = np.bincount(codes, rows.weight.clip(1e-300))
        cells = Partition(codes, len(weight))
        timing = TimingCells(
            cells.compute_max(rows.max_score),
            cells.compute_max(rows.status),
            (np.bincount(codes, rows.weight * rows.duration) / weight).clip(0, 1),
            weight,
            np.bincount(codes, rows.row_count),
        )
        return replace(self, stratum_edges=edges, timing=timing)

    def compute_exposures(self, sample: Sample, ages: np.ndarray) -> np.ndarray:
        """Apply `EventTiming.compute_exposures`, with each stratum shrunk to the pooled timing.

        `ages` are fractions of the horizon. Before any event, the timing is taken to be uniform.
        """
        assert sample.follow_up is not None
        cells = self.timing
        # Rounding restores the ties between mean durations and whole days.
        mature = FollowUp(cells.duration.round(9), cells.status.astype(np.int8), 1.0)
        durations, ages = (sample.follow_up.duration / sample.follow_up.horizon), ages.round(9)
        follow_up = FollowUp(durations.round(9), sample.follow_up.status, 1.0)
        if (timing := EventTiming.from_follow_up(mature, cells.weight)) is None:
            return durations
        exposures = timing.compute_exposures(follow_up, ages)
        cell_strata, strata = map(self.stratum_edges.searchsorted, (cells.max_score, sample.scores))
        for stratum in np.unique(strata):
            indices, rows = np.flatnonzero(cell_strata == stratum), strata == stratum
            if timing := EventTiming.from_follow_up(mature.take(indices), cells.weight[indices]):
                event_count = cells.row_count[indices] @ (cells.status[indices] == EVENT)
                difference = timing.compute_exposures(follow_up.take(rows), ages[rows])
                difference -= exposures[rows]
                exposures[rows] += difference * event_count / (event_count + _STRATUM_PRIOR_EVENTS)
        return exposures

    def validate(self, score_bounds: tuple[float, float]) -> None:
        """Check the fields loaded from a file, for scores within `score_bounds`."""
        edges, timing, cells = self.stratum_edges, self.timing, self.provisional
        require_condition(
            self.horizon > 0 and self.unit in (None, *DAYS_PER_UNIT),
            "follow_up.horizon must be positive, and follow_up.unit must be null or a period",
        )
        require_condition(
            edges.ndim == 1 and np.diff(edges) >= 0, "follow_up.edges must be a sorted list"
        )
        require_condition(
            np.isin(timing.status, range(EVENT_FREE + 1))
            & (timing.duration == timing.duration.clip(0, 1))
            & (timing.weight > 0)
            & (timing.row_count >= 0),
            "follow_up.timing must have statuses from 0 to 3, durations in [0, 1] and positive "
            "weights",
        )
        require_condition(
            np.isin(cells.y, (0, 1))
            & (cells.score == cells.score.clip(*score_bounds))
            & (np.abs(cells.last_time) < 2**63)
            & (np.min([cells.weight, cells.squared_weight, cells.row_count], axis=0) > 0),
            "follow_up.provisional must have valid times and scores, outcomes of 0 or 1 and "
            "positive weights",
        )
        self.provisional_ledger.validate()


def _compute_quantiles(x: np.ndarray, weight: np.ndarray, levels: np.ndarray) -> np.ndarray:
    return np.asarray(np.quantile(x, levels, weights=weight, method="inverted_cdf"))
