"""Dynamic logistic regression forecasters, whose coefficients follow Kalman filters.

For two classes, the filters track an intercept, a slope and two nonlinear terms, on each of two
offsets: the input logits, which suit a nearly calibrated model, and the default method's curve
fitted to all periods, which suits any other. The forecasts are weighted by their past losses.

For more classes, the filters track the log of a slope and a bias per class. Each coefficient is
filtered independently, so the state is linear in the number of classes. Each filter forecasts both
with and without its biases, because with many classes their estimates may be mostly noise.

A forecaster learns a period in two steps. `summarize` reduces rows to statistics of a bounded size,
to which later rows of the period can be added, and `update` learns the statistics. Late rows were
not forecast, so they add no loss.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, log_expit, softmax

from calibrant.maps import AffineSoftmaxMap, LogitSpline
from calibrant.maps.base import ParameterArray
from calibrant.methods.binary.aggregation import AggregatedScores
from calibrant.methods.binary.model_averaging import compute_model_average
from calibrant.methods.binary.monotone_curve import build_monotone_curve
from calibrant.methods.online.filters import (
    FILTER_COUNT,
    FILTER_LOG_PRIOR,
    IS_STATIC_FILTER,
    NEXT_PERIOD,
    ForecasterLosses,
    KalmanFilterBank,
    PeriodOffset,
)
from calibrant.numerics.arrays import MAX_FINITE_SCORE, log_softmax, subtract_row_max
from calibrant.numerics.blocks import compute_value_range
from calibrant.numerics.optimization import minimize_batch
from calibrant.validation.errors import require_condition
from calibrant.validation.sample import Sample, Weights
from calibrant.validation.scales import LOGIT, SCORE, Scale

_BINARY_PRIOR_STD = np.array([[0.7, 0.5, 0.3, 0.3]] * 2)  # by offset, and term of `_build_design`
_BINARY_NOISE_SCALE = np.array([1.0, 0.5, 0.2, 0.2])
_HESSIAN_DAMPING = 1 + 1e-12 * np.eye(len(_BINARY_NOISE_SCALE))  # stays invertible at large counts
_BINARY_FORECASTER_COUNT = 2 * FILTER_COUNT + 1  # the last forecaster is the uncorrected curve
_MAX_ABS_OFFSET = 14.0  # a larger logit adds no information
_MIN_GRID_LOGIT_RANGE = 8.0  # the map follows the forecasts to ± this logit, even if unobserved
_REFIT_GROWTH_FACTOR = 1.05  # the curve is refitted when the row count has grown by this factor

_SLOPE_PRIOR_STD, _BIAS_PRIOR_STD = 0.7, 0.4
_SLOPE_NOISE_SCALE = 0.25  # relative to a bias, as for two classes
_MAX_LOGIT_RANGE = 1e6  # a logit this far below its row's maximum is a probability of 0
_MAX_ABS_LOG_SLOPE = 12.0


@dataclass(frozen=True, eq=False)
class BinaryForecaster:
    """The state of a binary online fit."""

    filters: KalmanFilterBank
    forecaster_losses: ForecasterLosses
    aggregated_rows: ParameterArray
    """The logits, counts and event rates of a few hundred bins that aggregate all past rows."""
    logit_range: ParameterArray
    curve: LogitSpline | None = None
    curve_row_count: float = 0.0

    @classmethod
    def initialize(cls) -> BinaryForecaster:
        """Create the state before the first period."""
        log_prior = np.append(FILTER_LOG_PRIOR.repeat(2), FILTER_LOG_PRIOR.max())
        return cls(
            KalmanFilterBank.initialize(_BINARY_PRIOR_STD),
            ForecasterLosses(log_prior, np.zeros(_BINARY_FORECASTER_COUNT)),
            np.empty((3, 0)),
            np.array([MAX_FINITE_SCORE, -MAX_FINITE_SCORE]),
        )

    def summarize(
        self, period: Sample, offset: PeriodOffset, earlier_statistics: np.ndarray | None
    ) -> np.ndarray:
        """Aggregate `period` and its `earlier_statistics`, in the format of `aggregated_rows`.

        The first two columns have a count of 0, and hold the minimum and the maximum logit.
        """
        scale, x = period.scale, period.scores.astype(float)
        z = _encode_bounds(x, scale.bounds, scale.to_logits(x))
        rows = np.array([z, period.weights.to_array(), period.y])
        if earlier_statistics is not None:
            rows = np.hstack([earlier_statistics[:, 2:], rows])
            z = np.append(z, earlier_statistics[0, :2])
        bounds = [compute_value_range(z), (0, 0), (0, 0)]
        return np.hstack([bounds, _to_array(_aggregate(rows, scale))])

    def update(
        self, statistics: np.ndarray, offset: PeriodOffset, scale: Scale
    ) -> BinaryForecaster:
        """Return the state after the period that `summarize` reduced to `statistics`."""
        period_rows, period_range = statistics[:, 2:], statistics[0, :2]
        bins = _aggregate(np.hstack([self.aggregated_rows, period_rows]), scale)
        observed_logits = np.append(
            period_range.clip(*bins.clip_bounds),
            self.logit_range if self.aggregated_rows.size else [],
        )
        state = replace(
            self,
            aggregated_rows=_to_array(bins),
            logit_range=np.array(compute_value_range(observed_logits)),
        )
        bins = state._to_bins(scale)
        state = state._update_curve(bins)

        z, counts, rates = period_rows[0].clip(*bins.clip_bounds), period_rows[1], period_rows[2]
        filters = self.filters.predict(offset, _BINARY_NOISE_SCALE)
        losses = self.forecaster_losses
        if not offset.is_late:
            logits = self._predict_logits(filters, z, scale)
            outcome_counts = np.concatenate([counts * rates, counts * (1 - rates)])
            loss = losses.compute_losses(expit(np.hstack([logits, -logits])), outcome_counts)
            losses = losses.update(loss, counts.sum())
        # The first curve already fits this period, so the filters start from it as their offset.
        offsets = (state if self.curve is None else self)._compute_offsets(z, scale)
        posterior = _fit_laplace_posterior(
            offsets, counts, rates, *filters.predict_coefficients(_BINARY_NOISE_SCALE)
        )
        return replace(
            state, filters=filters.update(*posterior, _BINARY_NOISE_SCALE), forecaster_losses=losses
        )

    def predict_class_prior(self, period: Sample, statistics: np.ndarray) -> np.ndarray:
        """Forecast the class proportions for scores like those that `statistics` aggregates."""
        z, counts, _ = statistics[:, 2:]
        z = z.clip(*self._to_bins(period.scale).clip_bounds)
        return np.asarray(self._predict_next_period(z, period.scale) @ counts / counts.sum())

    def build_map(self, scale: Scale) -> LogitSpline:
        """Build a strictly monotone spline from the average forecast for the next period."""
        bins = self._to_bins(scale)
        if not scale.is_ranking_only:
            value_range = (
                min(bins.value_range[0], -_MIN_GRID_LOGIT_RANGE),
                max(bins.value_range[1], _MIN_GRID_LOGIT_RANGE),
            )
            bins = replace(bins, value_range=value_range)
        p = self._predict_next_period(bins.grid, scale)
        trend = bins.proportion @ ((bins.quantile_rank - 0.5) * p[1][bins.grid_indices])
        return build_monotone_curve(
            bins, p, keep_top_class=False, direction=-1 if trend < -1e-12 else 1
        )

    def _to_bins(self, scale: Scale) -> AggregatedScores:
        """Convert `aggregated_rows` to bins, with ±`MAX_FINITE_SCORE` clipped to `logit_range`."""
        z, counts, rates = self.aggregated_rows
        low, high = self.logit_range.tolist()
        clip_bounds = (
            low if z[0] == -MAX_FINITE_SCORE else scale.logit_clip_bounds[0],
            high if z[-1] == MAX_FINITE_SCORE else scale.logit_clip_bounds[1],
        )
        return AggregatedScores(scale, z.clip(low, high), counts, rates, (low, high), clip_bounds)

    def _update_curve(self, bins: AggregatedScores) -> BinaryForecaster:
        """Refit `curve` to `bins`, if they have both classes and enough new rows."""
        row_count = float(bins.counts.sum())
        has_both_classes = bins.event_rates.max() > 0 and bins.event_rates.min() < 1
        if not has_both_classes or row_count < _REFIT_GROWTH_FACTOR * self.curve_row_count:
            return self
        curve = build_monotone_curve(bins, compute_model_average(bins), keep_top_class=False)
        return replace(self, curve=curve, curve_row_count=row_count)

    def _compute_offsets(self, z: np.ndarray, scale: Scale) -> np.ndarray:
        """Compute both offsets: `z` and the curve's logits. Ranking scores use only the curve."""
        input_z = np.zeros(len(z)) if scale.is_ranking_only else z
        curve_z = (
            input_z if self.curve is None else np.interp(z, self.curve.knots, self.curve.values)
        )
        offsets = np.array([curve_z if scale.is_ranking_only else input_z, curve_z])
        return offsets.clip(-_MAX_ABS_OFFSET, _MAX_ABS_OFFSET)

    def _predict_logits(self, filters: KalmanFilterBank, z: np.ndarray, scale: Scale) -> np.ndarray:
        """Predict the calibrated logits of `z`, with one row per forecaster."""
        offsets = self._compute_offsets(z, scale)
        mean, _ = filters.predict_coefficients(_BINARY_NOISE_SCALE)
        logits = offsets + (mean[..., None, :] @ _build_design(offsets))[..., 0, :]
        return np.vstack([logits.reshape(-1, len(z)), offsets[1]])

    def _predict_next_period(self, z: np.ndarray, scale: Scale) -> np.ndarray:
        """Predict the average probabilities of both classes at `z`, with shape (2, len(z))."""
        logits = self._predict_logits(
            self.filters.predict(NEXT_PERIOD, _BINARY_NOISE_SCALE), z, scale
        )
        weights = self.forecaster_losses.weights
        if self.curve is not None and self.forecaster_losses.is_uninformative:
            # After one period no loss has yet refuted the filters that assume calibrated scores.
            weights = np.eye(_BINARY_FORECASTER_COUNT)[-1]
        return np.asarray(weights @ expit(np.array([-logits, logits])))

    def validate(self, scale: Scale) -> None:
        """Check the fields loaded from a file, for scores on `scale`."""
        self.filters.validate(*_BINARY_PRIOR_STD.shape)
        self.forecaster_losses.validate(_BINARY_FORECASTER_COUNT)
        _validate_aggregated_rows(self.aggregated_rows, "pools")
        require_condition(
            self.logit_range.shape == (2,)
            and -MAX_FINITE_SCORE <= self.logit_range[0] <= self.logit_range[1] <= MAX_FINITE_SCORE,
            f"span must be two sorted numbers within ±{MAX_FINITE_SCORE:g}",
        )
        if self.curve is not None:
            require_condition(self.curve.scale is scale, f"curve must have scale {scale.name!r}")
            self.curve.validate(2)

    def validate_statistics(self, statistics: np.ndarray) -> None:
        """Check a result of `summarize` that was loaded from a file."""
        _validate_aggregated_rows(np.atleast_2d(statistics)[..., 2:], "open.statistics")
        require_condition(
            -MAX_FINITE_SCORE <= statistics[0, 0] <= statistics[0, 1] <= MAX_FINITE_SCORE,
            f"open.statistics must start with two sorted logits within ±{MAX_FINITE_SCORE:g}",
        )


def _validate_aggregated_rows(rows: np.ndarray, key: str) -> None:
    """Check the saved logits, counts and event rates `rows`."""
    require_condition(
        rows.ndim == 2 and rows.shape[0] == 3 and rows.shape[1] > 0,
        f"{key} must have 3 rows and at least one bin, but has shape {rows.shape}",
    )
    z, counts, rates = rows
    require_condition(
        (np.abs(z) <= MAX_FINITE_SCORE).all() and (np.diff(z) >= 0).all(),
        f"the logits in {key} must be sorted and within ±{MAX_FINITE_SCORE:g}",
    )
    require_condition(
        (counts > 0) & (counts < 1e150) & (rates >= 0) & (rates <= 1),
        f"{key} must have counts in (0, 1e150) and event rates in [0, 1]",
    )


def _aggregate(rows: np.ndarray, scale: Scale) -> AggregatedScores:
    """Aggregate `rows` of logits, counts and event rates. ±`MAX_FINITE_SCORE` is infinite."""
    z, counts, rates = rows
    z_scale = SCORE if scale.is_ranking_only else LOGIT
    return AggregatedScores.from_sample(
        Sample(z, rates, z_scale, np.arange(2), compute_value_range(z), Weights(len(z), counts))
    )


def _to_array(bins: AggregatedScores) -> np.ndarray:
    """Convert `bins` to the input format of `_aggregate`."""
    return np.array(
        [_encode_bounds(bins.z, bins.clip_bounds, bins.z), bins.counts, bins.event_rates]
    )


def _encode_bounds(x: np.ndarray, bounds: tuple[float, float], z: np.ndarray) -> np.ndarray:
    """Replace `z` with ±`MAX_FINITE_SCORE` where `x` reaches `bounds`.

    Clip bounds change as more scores are observed, so they are not stored in the bins.
    """
    return np.select([x <= bounds[0], x >= bounds[1]], [-MAX_FINITE_SCORE, MAX_FINITE_SCORE], z)


def _build_design(z: np.ndarray) -> np.ndarray:
    """Build the terms for each row of `z`: constant, linear, S-shaped and U-shaped."""
    u = 4 * np.arcsinh(z / 4)
    return np.stack([np.ones_like(z), z / 2, np.tanh(z), np.hypot(1, u) / 2 - 0.8], axis=1)


def _fit_laplace_posterior(
    offsets: np.ndarray,
    counts: np.ndarray,
    rates: np.ndarray,
    prior_mean: np.ndarray,
    prior_covariance: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Compute each filter's posterior mode and covariance, by Newton's method with step halving."""
    design, precision = _build_design(offsets), np.linalg.inv(prior_covariance)

    def compute_loss(theta: np.ndarray) -> tuple[np.ndarray, tuple[np.ndarray, np.ndarray]]:
        eta = offsets + (theta[..., None, :] @ design)[..., 0, :]
        prior_gradient = (precision @ (theta - prior_mean)[..., None])[..., 0]
        prior_loss = ((theta - prior_mean) * prior_gradient).sum(-1) / 2
        return ((1 - rates) * eta - log_expit(eta)) @ counts + prior_loss, (eta, prior_gradient)

    def compute_derivatives(state: tuple[np.ndarray, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        p, prior_gradient = expit(state[0]), state[1]
        hessian = (design * (counts * p * (1 - p))[..., None, :]) @ design.mT + precision
        hessian *= _HESSIAN_DAMPING
        return (design @ (counts * (p - rates))[..., None])[..., 0] + prior_gradient, hessian

    theta, hessian, _ = minimize_batch(
        compute_loss,
        compute_derivatives,
        prior_mean,
        has_converged=lambda step, _: np.abs(step).max() < 1e-5,
        max_step=2,
    )
    return theta, np.linalg.inv(hessian)


class _MulticlassStatistics(NamedTuple):
    """A quadratic approximation of a period's log loss in θ, and the losses of its forecasts."""

    curvature: np.ndarray
    weighted_mode: np.ndarray
    """`curvature` times the θ at which the approximation is minimal."""
    losses: np.ndarray
    weight_sum: float
    floor: float

    @classmethod
    def from_array(cls, values: np.ndarray) -> _MulticlassStatistics:
        """Split `values`, which is the concatenation of the fields."""
        losses_start = len(values) - 2 * FILTER_COUNT - 2
        curvature, weighted_mode = np.split(values[:losses_start], 2)
        return cls(curvature, weighted_mode, values[losses_start:-2], values[-2], values[-1])


@dataclass(frozen=True, eq=False)
class MulticlassForecaster:
    """The state of a multiclass online fit."""

    filters: KalmanFilterBank
    forecaster_losses: ForecasterLosses
    floor: float = -4.0
    """The relative logit that replaces a probability of 0: 1 below the lowest observed one."""

    @classmethod
    def initialize(cls, class_count: int) -> MulticlassForecaster:
        """Create the state before the first period."""
        prior_std = np.append(_SLOPE_PRIOR_STD, np.full(class_count, _BIAS_PRIOR_STD))[:, None]
        return cls(
            KalmanFilterBank.initialize(prior_std),
            ForecasterLosses(np.tile(FILTER_LOG_PRIOR, 2), np.zeros(2 * FILTER_COUNT)),
        )

    @property
    def _noise_scale(self) -> np.ndarray:
        return np.append(_SLOPE_NOISE_SCALE, np.ones(self.filters.mean.shape[1] - 1))[:, None]

    def summarize(
        self, period: Sample, offset: PeriodOffset, earlier_statistics: np.ndarray | None
    ) -> np.ndarray:
        """Add `period` to its `earlier_statistics`: the fields of `_MulticlassStatistics`."""
        earlier = _MulticlassStatistics(np.zeros(1), np.zeros(1), np.zeros(1), 0.0, self.floor)
        if earlier_statistics is not None:
            earlier = _MulticlassStatistics.from_array(earlier_statistics)
        likelihood, floor = _build_likelihood(period, min(self.floor, earlier.floor))
        filters = self.filters.predict(offset, self._noise_scale)
        forecasts = self._predict_coefficients(filters)
        losses = self.forecaster_losses.compute_losses(
            np.array([likelihood.compute_likelihoods(theta) for theta in forecasts]),
            likelihood.counts,
        )

        # All filters share one quadratic approximation of the likelihood.
        mean = self.forecaster_losses.weights @ forecasts
        variance = filters.predict_coefficients(self._noise_scale)[1].max(axis=0).ravel()
        if offset.row_fraction < 1:  # the other rows keep the period's θ near the estimate
            curvature = likelihood.compute_derivatives(mean)[2]
            variance = 1 / (1 / variance + curvature * (1 / offset.row_fraction - 1))
        variance = variance / (1 + variance * earlier.curvature)
        mean = mean + variance * (earlier.weighted_mode - earlier.curvature * mean)
        mode = likelihood.find_posterior_mode(mean, variance)
        _, gradient, curvature = likelihood.compute_derivatives(mode)
        statistics = _MulticlassStatistics(
            earlier.curvature + curvature,
            earlier.weighted_mode + curvature * mode - gradient,
            earlier.losses + losses,
            earlier.weight_sum + likelihood.counts.sum(),
            floor,
        )
        return np.hstack(statistics)

    def update(
        self, statistics: np.ndarray, offset: PeriodOffset, scale: Scale
    ) -> MulticlassForecaster:
        """Return the state after the period that `summarize` reduced to `statistics`."""
        period, losses = _MulticlassStatistics.from_array(statistics), self.forecaster_losses
        if not offset.is_late:
            losses = losses.update(period.losses, period.weight_sum)
        filters = self.filters.predict(offset, self._noise_scale)
        prior_mean, prior_variance = (
            moment.reshape(FILTER_COUNT, -1)
            for moment in filters.predict_coefficients(self._noise_scale)
        )
        variance = 1 / (1 / prior_variance + period.curvature)
        mean = variance * (prior_mean / prior_variance + period.weighted_mode)
        filters = filters.update(mean[..., None], variance[..., None, None], self._noise_scale)
        return MulticlassForecaster(filters, losses, float(min(self.floor, period.floor)))

    def predict_class_prior(self, period: Sample, statistics: np.ndarray) -> np.ndarray:
        """Forecast the class proportions for scores like those of `period`."""
        likelihood, _ = _build_likelihood(period, self.floor)
        p = np.exp(likelihood.compute_log_probabilities(self._predict_next_period()))
        return np.asarray(likelihood.weight @ p / likelihood.weight.sum())

    def build_map(self, scale: Scale) -> AffineSoftmaxMap:
        """Build the map of the average forecast for the next period."""
        theta = self._predict_next_period()
        slopes = np.full(len(theta) - 1, _compute_slope(theta))
        return AffineSoftmaxMap(scale, _MAX_LOGIT_RANGE, self.floor, True, slopes, theta[1:])

    def _predict_coefficients(self, filters: KalmanFilterBank) -> np.ndarray:
        """Predict each forecaster's θ: every filter with its biases, then every filter without."""
        mean = filters.predict_coefficients(self._noise_scale)[0][..., 0]
        return np.vstack([mean, mean * (np.arange(mean.shape[1]) == 0)])

    def _predict_next_period(self) -> np.ndarray:
        """Predict the weighted average of the forecasters' θ."""
        forecasts = self._predict_coefficients(self.filters.predict(NEXT_PERIOD, self._noise_scale))
        losses = self.forecaster_losses
        weights = self._compute_posterior_weights() if losses.is_uninformative else losses.weights
        return np.asarray(weights @ forecasts)

    def _compute_posterior_weights(self) -> np.ndarray:
        """Weight the static forecasters by their evidence, which is the Savage-Dickey ratio."""
        initial_filters = self.initialize(self.filters.mean.shape[1] - 1).filters
        (_, prior_variance), (mean, variance) = (
            [x.reshape(FILTER_COUNT, -1) for x in filters.predict_coefficients(self._noise_scale)]
            for filters in (initial_filters, self.filters)
        )
        variance = variance.clip(1e-100)
        terms = (mean**2 / variance - np.log(prior_variance / variance)) / 2
        log_posterior = self.forecaster_losses.log_prior + np.append(terms.sum(axis=1), terms[:, 0])
        return np.asarray(softmax(np.where(np.tile(IS_STATIC_FILTER, 2), log_posterior, -np.inf)))

    def validate(self, class_count: int) -> None:
        """Check the fields loaded from a file, for `class_count` classes."""
        self.filters.validate(class_count + 1, 1)
        self.forecaster_losses.validate(2 * FILTER_COUNT)
        _validate_floor(self.floor)

    def validate_statistics(self, statistics: np.ndarray) -> None:
        """Check a result of `summarize` that was loaded from a file."""
        size = 2 * self.filters.mean.shape[1] + 2 * FILTER_COUNT + 2
        require_condition(
            statistics.shape == (size,) and np.abs(statistics) < 1e100,
            f"open.statistics must be {size} numbers within ±1e100",
        )
        period = _MulticlassStatistics.from_array(statistics)
        require_condition(
            period.weight_sum > 0 and period.curvature >= 0,
            "open.statistics must have a positive weight and non-negative curvatures",
        )
        _validate_floor(period.floor)


def _validate_floor(floor: float) -> None:
    require_condition(
        -2 * _MAX_LOGIT_RANGE < floor < 0,
        f"floor must be in ({-2 * _MAX_LOGIT_RANGE:g}, 0), but is {floor}",
    )


def _compute_slope(theta: np.ndarray) -> float:
    return float(np.exp(theta[0].clip(-_MAX_ABS_LOG_SLOPE, _MAX_ABS_LOG_SLOPE)))


def _build_likelihood(period: Sample, floor: float) -> tuple[_PeriodLikelihood, float]:
    """Return the likelihood of `period`, and `floor` lowered to below its unmasked logits."""
    z = subtract_row_max(period.scale.to_finite_logits(period.scores))
    is_in_range = z > -_MAX_LOGIT_RANGE
    floor = min(floor, z.min(where=is_in_range, initial=0) - 1)
    return _PeriodLikelihood(log_softmax(np.where(is_in_range, z, floor)), period), floor


class _PeriodLikelihood:
    """The likelihood of one period under softmax(exp(θ₀) z + θ₁, θ₂, ...), where `z` is ln p."""

    def __init__(self, z: np.ndarray, period: Sample) -> None:
        self._z, self.weight, y = z, period.weights.to_array(), period.y
        self._period = period
        self._outcomes = (np.arange(len(y)), y) if y.ndim == 1 else np.nonzero(y)
        self.counts = self.weight if y.ndim == 1 else (y * self.weight[:, None])[self._outcomes]

    def compute_log_probabilities(self, theta: np.ndarray) -> np.ndarray:
        """Compute the log probability of every class in every row."""
        logits = _compute_slope(theta) * self._z + theta[1:]
        return np.asarray(log_softmax(self._period.mask_logits(logits, self._period.scores)))

    def compute_likelihoods(self, theta: np.ndarray) -> np.ndarray:
        """Compute the probability of each observed outcome."""
        return np.asarray(np.exp(self.compute_log_probabilities(theta)[self._outcomes]))

    def compute_derivatives(self, theta: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        """Compute the log loss, its gradient and the diagonal of the Fisher information."""
        log_p, z, slope = self.compute_log_probabilities(theta), self._z, _compute_slope(theta)
        p = np.exp(log_p)
        mean = np.einsum("ij,ij->i", p, z)
        variance = np.einsum("ij,ij->i", p, (z - mean[:, None]) ** 2)
        class_totals = np.bincount(self._outcomes[1], self.counts, z.shape[1])
        slope_gradient = slope * (self.weight @ mean - self.counts @ z[self._outcomes])
        gradient = np.append(slope_gradient, self.weight @ p - class_totals)
        curvature = np.append(slope**2 * self.weight @ variance, self.weight @ (p * (1 - p)))
        return float(-self.counts @ log_p[self._outcomes]), gradient, curvature

    def find_posterior_mode(self, mean: np.ndarray, variance: np.ndarray) -> np.ndarray:
        """Find the mode under independent normal priors with `mean` and `variance`, by L-BFGS."""
        preconditioner = (self.compute_derivatives(mean)[2] + 1 / variance) ** -0.5

        def compute_objective(u: np.ndarray) -> tuple[float, np.ndarray]:
            deviation = u * preconditioner
            loss, gradient, _ = self.compute_derivatives(mean + deviation)
            return (
                loss + deviation @ (deviation / variance) / 2,
                (gradient + deviation / variance) * preconditioner,
            )

        result = minimize(
            compute_objective, 0 * mean, jac=True, method="L-BFGS-B", options={"gtol": 1e-4}
        )
        return np.asarray(mean + result.x * preconditioner)
