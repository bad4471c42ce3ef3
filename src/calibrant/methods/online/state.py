"""The state of an online fit, its update with the rows of one period, and its saved format."""

import math
from bisect import bisect_left
from dataclasses import dataclass, field, replace

import numpy as np

from calibrant.maps import CalibrationMap, LogitSpline
from calibrant.maps.base import ParameterArray
from calibrant.methods.base import record_masked_labels
from calibrant.methods.online.filters import ForecasterLosses, KalmanFilterBank, PeriodOffset
from calibrant.methods.online.follow_up import FollowUpState, ProvisionalCells, TimingCells
from calibrant.methods.online.forecasters import BinaryForecaster, MulticlassForecaster
from calibrant.methods.online.ledger import UNBOUNDED_TIME, Ledger
from calibrant.runtime import schema
from calibrant.runtime.document import JsonValue
from calibrant.timeseries.periods import PeriodEncoding
from calibrant.timeseries.timed_sample import TimedSample
from calibrant.validation.errors import require_condition
from calibrant.validation.inference import merge_distribution
from calibrant.validation.sample import Sample, Weights
from calibrant.validation.scales import SCORE
from calibrant.validation.schema import ScoreSchema

type Forecaster = BinaryForecaster | MulticlassForecaster

_MICROSECONDS_PER_DAY = 86_400e6
_OPEN_PERIOD_COUNT = 6  # each adds about 10 kB to a binary file, and one update to its first use
_SMALL_PERIOD_FRACTION = 0.1  # a period with less than this fraction of the mean row count is small
CLASS_PRIOR_WINDOW_ROWS = 200  # the class prior of small periods is averaged over this many rows


@dataclass(frozen=True)
class PeriodSpacing:
    """The last period and the typical interval between periods.

    Calendar periods are 1 apart. Other intervals are measured relative to `mean_interval`.
    """

    is_datetime: bool | None = None
    """As in `PeriodEncoding`: None until a time has been passed."""
    last_period_id: int | float = 0
    interval_count: int = 0
    mean_interval: float = 1.0
    """The geometric mean of the differences between period ids; initially 1, or one day."""

    def update(
        self, encoding: PeriodEncoding, period_id: int | float
    ) -> tuple[PeriodSpacing, float]:
        """Return the spacing after `period_id`, and the number of periods since the last one."""
        last_id = self.last_period_id
        if encoding.is_datetime is None:
            step = round(self.mean_interval) if isinstance(last_id, int) else self.mean_interval
            return replace(self, last_period_id=last_id + step), 1.0
        if self.is_datetime is None:
            is_timestamp = encoding.is_datetime and encoding.period is None
            mean_interval = _MICROSECONDS_PER_DAY if is_timestamp else 1.0
            return PeriodSpacing(encoding.is_datetime, period_id, 0, mean_interval), 1.0
        interval = float(period_id - last_id)
        if encoding.period is not None:
            return replace(self, last_period_id=period_id), interval
        ratio = interval / self.mean_interval
        mean_interval = self.mean_interval * ratio ** (1 / (self.interval_count + 1))
        return (
            PeriodSpacing(self.is_datetime, period_id, self.interval_count + 1, mean_interval),
            ratio if self.interval_count else 1.0,
        )

    def validate(self) -> None:
        """Check the fields loaded from a file."""
        require_condition(
            abs(float(self.last_period_id)) < (2**62 if self.is_datetime else math.inf),
            "pace.last must be finite, and within ±2**62 for dates",
        )
        require_condition(
            self.interval_count >= 0 and self.mean_interval > 0,
            "pace.gaps must be non-negative and pace.usual_gap must be positive",
        )


@dataclass(frozen=True, eq=False)
class OpenPeriod:
    """A recent period, which is kept apart from the forecaster so that it can receive more rows."""

    period_id: int | float
    elapsed_periods: float
    """The number of periods since the previous one."""
    usual_row_count: float
    """The mean row count of a period, when this one was opened."""
    row_count: float = 0.0
    statistics: ParameterArray = field(default_factory=lambda: np.empty(0))
    """The result of the forecaster's `summarize`."""

    @property
    def offset(self) -> PeriodOffset:
        """`elapsed_periods`, shrunk towards 1 while the period is small.

        Otherwise a few rows after a gap, which may have a wrong date, would override the state.
        """
        min_row_count = _SMALL_PERIOD_FRACTION * self.usual_row_count
        if self.row_count >= min_row_count or self.elapsed_periods <= 1:
            return PeriodOffset(self.elapsed_periods)
        return PeriodOffset(1 + (self.elapsed_periods - 1) * self.row_count / min_row_count)


@dataclass(frozen=True, eq=False)
class OnlineState:
    """The state that an online fit keeps between periods. Its size is bounded.

    It is saved under the key "state", with the keys of `STATE_SCHEMA`. The saved forecaster has
    learnt the closed periods, and is None if there are none. Other fields include the open periods.
    """

    binary_forecaster: BinaryForecaster | None
    multiclass_forecaster: MulticlassForecaster | None
    score_schema: ScoreSchema
    class_prior: ParameterArray
    """The forecast class proportions for scores distributed like the recent ones."""
    class_weight_sums: ParameterArray
    """Each class's sum of weights and sum of squared weights, in units of `weight_unit`."""
    weight_unit: float
    period_spacing: PeriodSpacing = field(default_factory=PeriodSpacing)
    period_count: int = 0
    row_count: float = 0.0
    source_columns: dict = field(default_factory=dict)
    """The names of the input columns, by the saved keys of `_SOURCE_CODECS`."""
    open_periods: tuple[OpenPeriod, ...] = ()
    ledger: Ledger = field(default_factory=Ledger.initialize)
    follow_up: FollowUpState | None = None
    """None for plain labels. The other fields, but `class_prior`, exclude its provisional rows."""
    cached_forecasters: tuple[Forecaster, ...] = ()
    """The forecaster after each of the first few open periods. They are not saved."""

    @classmethod
    def initialize(cls, history: TimedSample) -> OnlineState:
        """Create the state before the first period, for the classes and scale of `history`."""
        sample, class_count = history.sample, len(history.sample.classes)
        follow_up = sample.follow_up
        return cls(
            None,
            None,
            score_schema=sample.metadata.schema or ScoreSchema(sample.scale),
            class_prior=np.zeros(class_count),
            class_weight_sums=np.zeros((2, class_count)),
            weight_unit=0.0,
            follow_up=None
            if follow_up is None
            else FollowUpState(follow_up.horizon, follow_up.unit),
        )

    @property
    def mean_row_count(self) -> float:
        """The mean number of observations in a learnt period."""
        return self.row_count / max(self.period_count, 1)

    @property
    def _has_closed_periods(self) -> bool:
        return (self.binary_forecaster or self.multiclass_forecaster) is not None

    @property
    def _closed_forecaster(self) -> Forecaster:
        """The forecaster that has learnt all periods but the open ones."""
        if forecaster := self.binary_forecaster or self.multiclass_forecaster:
            return forecaster
        if len(self.class_prior) == 2:
            return BinaryForecaster.initialize()
        return MulticlassForecaster.initialize(len(self.class_prior))

    def _with_closed_forecaster(self, forecaster: Forecaster) -> OnlineState:
        return replace(
            self,
            binary_forecaster=forecaster if isinstance(forecaster, BinaryForecaster) else None,
            multiclass_forecaster=None if isinstance(forecaster, BinaryForecaster) else forecaster,
        )

    def _compute_forecasters(self, open_count: int) -> tuple[Forecaster, ...]:
        """Return the closed forecaster, and one after each of the first `open_count` periods."""
        forecasters = [self._closed_forecaster, *self.cached_forecasters[:open_count]]
        for period in self.open_periods[len(forecasters) - 1 : open_count]:
            scale = self.score_schema.scale.base
            forecasters.append(forecasters[-1].update(period.statistics, period.offset, scale))
        return tuple(forecasters)

    @property
    def _forecaster(self) -> Forecaster:
        """The forecaster that has learnt all periods."""
        return self._compute_forecasters(len(self.open_periods))[-1]

    def fill_cache(self) -> OnlineState:
        """Return a copy in which `cached_forecasters` covers all open periods."""
        forecasters = self._compute_forecasters(len(self.open_periods))
        return replace(self, cached_forecasters=forecasters[1:])

    def _close_periods(self, max_open_count: int) -> OnlineState:
        """Close the earliest open periods, until at most `max_open_count` remain."""
        if (count := len(self.open_periods) - max_open_count) <= 0:
            return self
        return replace(
            self._with_closed_forecaster(self._compute_forecasters(count)[-1]),
            open_periods=self.open_periods[count:],
            cached_forecasters=self.cached_forecasters[count:],
        )

    def assign_times(self, history: TimedSample) -> OnlineState:
        """Date the learnt periods, which had no times, as ending one period before `history`."""
        encoding, first_period_id = history.period_encoding, history.period_ids.min().item()
        spacing, _ = self.period_spacing.update(encoding, first_period_id)
        last_period_id = first_period_id - round(spacing.mean_interval)
        _, last_bucket = encoding.to_bucket_range(last_period_id)
        return replace(
            self._close_periods(0),
            period_spacing=replace(spacing, last_period_id=last_period_id),
            ledger=self.ledger.add_range(-UNBOUNDED_TIME, last_bucket, self.row_count),
        )

    def update(self, period: TimedSample) -> OnlineState:
        """Return the state after more rows of any one period, which must all have labels.

        The caller adds the rows to the ledger.
        """
        weight_unit = self.weight_unit or period.weight_unit
        sample, weight_sums = self._rescale_weights(
            period.sample, np.clip(period.weight_unit / weight_unit, 1e-50, 1e50)
        )
        encoding, period_id = period.period_encoding, period.period_ids[0].item()
        spacing, state, row_count = self.period_spacing, self, sample.weights.observation_count
        sample = sample.with_mask_rule(self.score_schema.mask_rule)
        sample = sample.select_fit_rows(allow_single_class=True)
        if (
            None in (spacing.is_datetime, encoding.is_datetime)
            or period_id > spacing.last_period_id
        ):
            if spacing.is_datetime is None and encoding.is_datetime is not None:
                state = state._close_periods(0)  # their ids are not times
            spacing, elapsed_periods = spacing.update(encoding, period_id)
            is_new_period, index = True, len(state.open_periods)
            new_period = OpenPeriod(
                spacing.last_period_id,
                elapsed_periods if self.period_count else 0.0,
                self.mean_row_count,
            )
            state = state._extend_open_period((*state.open_periods, new_period), index, sample)
            period_prior = state._predict_class_prior(sample)
            window = row_count + min(self.row_count, CLASS_PRIOR_WINDOW_ROWS)
            class_prior = self.class_prior + (period_prior - self.class_prior) * row_count / window
        else:
            is_new_period = not self.ledger.overlaps(*encoding.to_bucket_range(period_id))
            previous_state = self.fill_cache()
            state = previous_state._add_earlier_rows(sample, period_id, is_new_period).fill_cache()
            class_prior = self.class_prior
            if self.open_periods:  # the prior is a forecast, so it changes as the forecasts do
                before, after = (x._predict_class_prior(sample) for x in (previous_state, state))
                class_prior = (class_prior + 1e-100) * (after + 1e-100) / (before + 1e-100)
                class_prior /= class_prior.sum()
        return replace(
            state._close_periods(_OPEN_PERIOD_COUNT),
            class_prior=class_prior,
            class_weight_sums=weight_sums,
            weight_unit=weight_unit,
            period_spacing=spacing,
            period_count=self.period_count + is_new_period,
            row_count=self.row_count + row_count,
        )

    def _add_earlier_rows(
        self, sample: Sample, period_id: int | float, is_new_period: bool
    ) -> OnlineState:
        """Learn `sample`, whose period is not after the last one.

        Rows that are after all closed periods join the open ones, and are learnt in order.
        """
        periods, spacing = self.open_periods, self.period_spacing
        index = bisect_left(periods, period_id, key=lambda period: period.period_id)
        following = periods[index] if periods else OpenPeriod(spacing.last_period_id, 0.0, 0.0)
        lag = (following.period_id - period_id) / spacing.mean_interval
        if periods and not lag:
            return self._extend_open_period(periods, index, sample)
        elapsed_periods = following.elapsed_periods - lag
        if index or elapsed_periods > 0 or not self._has_closed_periods:
            new_period = OpenPeriod(period_id, max(elapsed_periods, 0.0), self.mean_row_count)
            following = replace(following, elapsed_periods=lag)
            periods = (*periods[:index], new_period, following, *periods[index + 1 :])
            return self._extend_open_period(periods, index, sample)
        row_count = sample.weights.observation_count
        learnt_count = 0 if is_new_period else self.mean_row_count
        offset = PeriodOffset(elapsed_periods, row_count / (row_count + learnt_count))
        forecaster = self._closed_forecaster
        statistics = forecaster.summarize(sample, offset, None)
        forecaster = forecaster.update(statistics, offset, sample.scale)
        return replace(self._with_closed_forecaster(forecaster), cached_forecasters=())

    def _predict_class_prior(self, sample: Sample) -> np.ndarray:
        return self._forecaster.predict_class_prior(sample, self.open_periods[-1].statistics)

    def _extend_open_period(
        self, periods: tuple[OpenPeriod, ...], index: int, sample: Sample
    ) -> OnlineState:
        """Return a copy with the open `periods`, and with `sample` added to the one at `index`."""
        period, forecasters = periods[index], self._compute_forecasters(index)
        earlier_statistics = period.statistics if period.row_count else None
        period = replace(period, row_count=period.row_count + sample.weights.observation_count)
        statistics = forecasters[-1].summarize(sample, period.offset, earlier_statistics)
        forecaster = forecasters[-1].update(statistics, period.offset, sample.scale)
        period = replace(period, statistics=statistics)
        return replace(
            self,
            open_periods=(*periods[:index], period, *periods[index + 1 :]),
            cached_forecasters=(*forecasters[1:], forecaster),
        )

    def _rescale_weights(self, sample: Sample, unit_ratio: float) -> tuple[Sample, np.ndarray]:
        """Return `sample` with weights in effective observations, and the new `class_weight_sums`.

        The factor is `Sample.compute_information_ratio` over all periods, because one small period
        cannot estimate it. `unit_ratio` converts the weights of `sample` to `weight_unit`.
        """
        weight, squares = sample.weights.to_array() * unit_ratio, sample.weights.squares
        squares = weight * unit_ratio if squares is None else squares * unit_ratio**2
        weight_sums = self.class_weight_sums + [
            sample.compute_class_totals(values) for values in (weight, squares)
        ]
        squared_error = (1 + 1e-6 - weight_sums[0] / weight_sums[0].sum()) ** 2
        information_ratio = (weight_sums[0] @ squared_error) / (weight_sums[1] @ squared_error)
        weights = replace(sample.weights, values=weight * information_ratio, squares=None)
        return replace(sample, weights=weights), weight_sums

    def extend_schema(self, sample: Sample, new_row_count: int) -> OnlineState:
        """Return a copy whose `score_schema` accepts the scores of `sample` as well.

        The schema of `sample` describes the whole input, of which `new_row_count` rows are new.
        """
        old_schema, new_schema = self.score_schema, sample.metadata.schema
        if not self.row_count or new_schema is None:
            return self
        distribution = new_schema.distribution
        if distribution is not None:
            distribution = replace(distribution, row_count=float(new_row_count))
        score_schema = replace(
            merge_distribution(old_schema, distribution),
            mask_rule=old_schema.mask_rule.merge(new_schema.mask_rule),
        )
        return replace(self, score_schema=score_schema)

    def add_masked_labels(self, sample: Sample, rows: np.ndarray) -> OnlineState:
        """Return a copy that counts the new `rows` of `sample` whose true class is masked."""
        mask_rule, row_count = self.score_schema.mask_rule, 0
        if len(rows) and (sample := sample.with_mask_rule(mask_rule)).class_mask is not None:
            row_count = sample.take(rows).count_masked_labels()
        previous_count = mask_rule.masked_label_count if self.row_count else 0
        return replace(
            self, score_schema=record_masked_labels(self.score_schema, row_count, previous_count)
        )

    def to_binary_sample(self) -> Sample:
        """Return all learnt rows of a binary fit, aggregated into bins of logits."""
        forecaster = self._forecaster
        assert isinstance(forecaster, BinaryForecaster)
        z, counts, rates = forecaster.aggregated_rows
        weights = Weights(len(z), counts, counts=counts)
        return Sample(z, rates, SCORE, np.arange(2), (z[0], z[-1]), weights)

    def build_map(self) -> CalibrationMap:
        """Build the calibration map for the next period."""
        return self._forecaster.build_map(self.score_schema.scale.base)

    def validate(self, class_count: int, score_schema: ScoreSchema) -> None:
        """Check the fields loaded from a file, against its `class_count` and `score_schema`."""
        is_null = self.binary_forecaster is None, self.multiclass_forecaster is None
        require_condition(
            is_null == (class_count > 2, class_count == 2)
            or (all(is_null) and len(self.open_periods) > 0),
            "state must have only the forecaster for its number of classes: 'two' for 2, or "
            "'many' for more",
        )
        require_condition(
            self.score_schema.scale is score_schema.scale,
            f"state.intake must have the calibrator's scale, {score_schema.scale.name!r}",
        )
        if self.binary_forecaster is not None:
            self.binary_forecaster.validate(score_schema.scale.base)
        if self.multiclass_forecaster is not None:
            self.multiclass_forecaster.validate(class_count)
        self.period_spacing.validate()
        require_condition(
            self.class_prior.shape == (class_count,)
            and (self.class_prior >= 0) & (self.class_prior <= 1 + 1e-9),
            f"state.shares must be {class_count} proportions in [0, 1]",
        )
        require_condition(
            self.class_weight_sums.shape == (2, class_count)
            and (self.class_weight_sums >= 0) & (self.class_weight_sums < 1e200),
            f"state.totals must have shape (2, {class_count}) and values in [0, 1e200)",
        )
        require_condition(
            self.weight_unit > 0 and self.period_count > 0 and 0 < self.row_count < 1e100,
            "state.unit and state.periods must be positive, and state.rows must be in (0, 1e100)",
        )
        self.ledger.validate()
        if self.follow_up is not None:
            require_condition(class_count == 2, "state.follow_up requires 2 classes")
            self.follow_up.validate(score_schema.scale.base.bounds)
        period_ids = [period.period_id for period in self.open_periods]
        require_condition(
            period_ids == sorted(period_ids)
            and period_ids[-1:] in ([], [self.period_spacing.last_period_id])
            and all(abs(period_id) <= UNBOUNDED_TIME for period_id in period_ids),
            "state.open must be sorted by period, and end with pace.last",
        )
        for period in self.open_periods:
            require_condition(
                period.elapsed_periods >= 0 and 0 < period.row_count < 1e100,
                "open.elapsed must be non-negative, and open.rows must be in (0, 1e100)",
            )
            self._closed_forecaster.validate_statistics(period.statistics)

    def to_dict(self) -> dict[str, object]:
        """Convert the state to the JSON object of a saved file."""
        return STATE_SCHEMA.encode(self)


def _decode_source(value: JsonValue, key: str) -> object:
    """Check each entry of the saved object `value` with `_SOURCE_CODECS`, and return `value`."""
    for source_key, column in schema.OBJECT.decode(value, key).items():
        _SOURCE_CODECS.get(source_key, schema.STRING).decode(column, source_key)
    return value


def _build_cells_codec(cells_type: type[TimingCells | ProvisionalCells]) -> schema.Codec:
    """Build the codec of a table that is saved as a list of its columns."""

    def decode(value: JsonValue, key: str) -> object:
        columns, column_count = schema.ARRAY.decode(value, key), len(cells_type._fields)
        require_condition(
            columns.ndim == 2 and len(columns) == column_count,
            f"{key} must be {column_count} lists of equal length, but has shape {columns.shape}",
        )
        return cells_type(*columns)

    return schema.Codec(decode)


_SOURCE_CODECS = {
    "label": schema.build_list_codec(schema.STRING),
    "events": schema.STRING,
    "predicted": schema.STRING,
    "weight": schema.STRING,
    "counts": schema.STRING,
    "time": schema.STRING,
    "date_order": schema.STRING,
    "duration": schema.STRING,
    "event_time": schema.STRING,
    "event_of_interest": schema.STRING,
    "censored": schema.build_list_codec(schema.STRING),
}
_FILTERS_SCHEMA = schema.RecordSchema(
    KalmanFilterBank,
    ("mean", lambda x: x.mean, schema.ARRAY),
    ("covariance", lambda x: x.covariance, schema.ARRAY),
)
_LOSSES_SCHEMA = schema.RecordSchema(
    ForecasterLosses,
    ("head_start", lambda x: x.log_prior, schema.ARRAY),
    ("losses", lambda x: x.losses, schema.ARRAY),
    ("variance", lambda x: x.variance, schema.FLOAT),
)
_BINARY_SCHEMA = schema.RecordSchema(
    BinaryForecaster,
    ("filters", lambda x: x.filters, _FILTERS_SCHEMA),
    ("record", lambda x: x.forecaster_losses, _LOSSES_SCHEMA),
    ("pools", lambda x: x.aggregated_rows, schema.ARRAY),
    ("span", lambda x: x.logit_range, schema.ARRAY),
    ("curve", lambda x: x.curve, schema.build_optional_codec(schema.build_map_codec(LogitSpline))),
    ("rows_in_curve", lambda x: x.curve_row_count, schema.FLOAT),
)
_MULTICLASS_SCHEMA = schema.RecordSchema(
    MulticlassForecaster,
    ("filters", lambda x: x.filters, _FILTERS_SCHEMA),
    ("record", lambda x: x.forecaster_losses, _LOSSES_SCHEMA),
    ("floor", lambda x: x.floor, schema.FLOAT),
)
_SPACING_SCHEMA = schema.RecordSchema(
    PeriodSpacing,
    ("dated", lambda x: x.is_datetime, schema.build_optional_codec(schema.BOOLEAN)),
    ("last", lambda x: x.last_period_id, schema.build_type_codec(int, float)),
    ("gaps", lambda x: x.interval_count, schema.INTEGER),
    ("usual_gap", lambda x: x.mean_interval, schema.FLOAT),
)
_OPEN_PERIOD_SCHEMA = schema.RecordSchema(
    OpenPeriod,
    ("period", lambda x: x.period_id, schema.build_type_codec(int, float)),
    ("elapsed", lambda x: x.elapsed_periods, schema.FLOAT),
    ("usual_rows", lambda x: x.usual_row_count, schema.FLOAT),
    ("rows", lambda x: x.row_count, schema.FLOAT),
    ("statistics", lambda x: x.statistics, schema.ARRAY),
)
_LEDGER_CODEC = schema.Codec(
    lambda value, key: (
        Ledger.initialize() if value == [] else Ledger(schema.ARRAY.decode(value, key))
    ),
    lambda ledger: ledger.entries,
)
_FOLLOW_UP_SCHEMA = schema.RecordSchema(
    FollowUpState,
    ("horizon", lambda x: x.horizon, schema.FLOAT),
    ("unit", lambda x: x.unit, schema.build_optional_codec(schema.STRING)),
    ("edges", lambda x: x.stratum_edges, schema.ARRAY),
    ("timing", lambda x: x.timing, _build_cells_codec(TimingCells)),
    ("provisional", lambda x: x.provisional, _build_cells_codec(ProvisionalCells)),
    ("ledger", lambda x: x.provisional_ledger, _LEDGER_CODEC),
)
STATE_SCHEMA = schema.RecordSchema(
    OnlineState,
    ("two", lambda x: x.binary_forecaster, schema.build_optional_codec(_BINARY_SCHEMA)),
    ("many", lambda x: x.multiclass_forecaster, schema.build_optional_codec(_MULTICLASS_SCHEMA)),
    ("intake", lambda x: x.score_schema, schema.SCORE_SCHEMA),
    ("shares", lambda x: x.class_prior, schema.ARRAY),
    ("totals", lambda x: x.class_weight_sums, schema.ARRAY),
    ("unit", lambda x: x.weight_unit, schema.FLOAT),
    ("pace", lambda x: x.period_spacing, _SPACING_SCHEMA),
    ("periods", lambda x: x.period_count, schema.INTEGER),
    ("rows", lambda x: x.row_count, schema.FLOAT),
    ("source", lambda x: x.source_columns, schema.Codec(_decode_source)),
    ("open", lambda x: x.open_periods, schema.build_list_codec(_OPEN_PERIOD_SCHEMA)),
    ("ledger", lambda x: x.ledger, _LEDGER_CODEC),
    ("follow_up", lambda x: x.follow_up, schema.build_optional_codec(_FOLLOW_UP_SCHEMA)),
)
