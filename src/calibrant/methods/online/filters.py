"""A bank of Kalman filters, one per drift model, and the discounted losses that weight them.

The constants were tuned on six real streams and twelve simulated ones. A saved state has an entry
for each filter, so changing the set of filters requires a migration.
"""

from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from calibrant.maps.base import ParameterArray
from calibrant.validation.errors import require_condition

_DRIFT_STD_GRID = (0.01, 0.03, 0.1, 0.3)  # of persistent change, in logits per period
_DECAY_GRID = (1.0, 0.9)  # the AR(1) coefficient of the drift
_TRANSIENT_STD_GRID = (0.0, 0.3)  # of change that lasts one period (weather, say), in logits
_NARROW_PRIOR_SCALE = 0.02  # scales the initial std of the filters that assume calibrated scores
_DRIFT_STD, _DECAY, _TRANSIENT_STD, _PRIOR_SCALE = np.array(
    [
        *product(_DRIFT_STD_GRID, _DECAY_GRID, _TRANSIENT_STD_GRID, [1]),
        *product([0], [1], _TRANSIENT_STD_GRID, [1, _NARROW_PRIOR_SCALE]),
    ]
).T[:, :, None, None]
FILTER_COUNT = len(_DRIFT_STD)
FILTER_LOG_PRIOR = np.select([_PRIOR_SCALE < 1, _DRIFT_STD == 0], [6.0, 5.0]).ravel()
"""In nats. It favors the filters without drift, so the others need evidence of drift."""
IS_STATIC_FILTER = ((_DRIFT_STD == 0) & (_TRANSIENT_STD == 0)).ravel()

_LOSS_DISCOUNT = 0.98  # per period, because the best drift model can change
_FULL_DISCOUNT_ROWS = 100  # a smaller period discounts earlier losses proportionally less
_MAX_ELAPSED_PERIODS = 1000  # after this many, any drift has made the earlier state uninformative
_MAX_ABS_COEFFICIENT = 1e4


class PeriodOffset(NamedTuple):
    """The position of some rows relative to the last period that a forecaster has learnt."""

    elapsed_periods: float
    """Negative for an earlier period."""
    row_fraction: float = 1.0
    """The rows' fraction of their period. It is below 1 if other rows of it were learnt."""

    @property
    def is_late(self) -> bool:
        """Whether the rows are an out-of-sequence measurement."""
        return self.elapsed_periods < 0 or self.row_fraction < 1


NEXT_PERIOD = PeriodOffset(1)


@dataclass(frozen=True, eq=False)
class KalmanFilterBank:
    """Gaussian state estimates of independent blocks of d coefficients, after the last period.

    Each coefficient is a constant plus a drift component, so `mean` has shape (filters, blocks,
    2d). A `noise_scale` argument is the relative process noise of each coefficient.
    """

    mean: ParameterArray
    covariance: ParameterArray
    late_offset: PeriodOffset | None = None
    """The offset of the next observation, if it is late. Only `predict` sets it."""

    @classmethod
    def initialize(cls, prior_std: np.ndarray) -> KalmanFilterBank:
        """Create filters with mean 0 and standard deviations `prior_std`, of shape (blocks, d)."""
        std = _PRIOR_SCALE * prior_std
        variances = np.concatenate([std**2, 0 * std], axis=-1)
        return cls(np.zeros(variances.shape), _to_diagonal_matrices(variances))

    def predict(self, offset: PeriodOffset, noise_scale: np.ndarray) -> KalmanFilterBank:
        """Apply the Kalman prediction step for the rows at `offset`.

        For late rows the state stays at its period, and the drift since them is observation noise.
        """
        t = min(abs(offset.elapsed_periods), _MAX_ELAPSED_PERIODS)
        if offset.is_late:
            return replace(self, late_offset=PeriodOffset(-t, offset.row_fraction))
        ones = np.ones_like(_DECAY * noise_scale)
        transition = np.concatenate([ones, ones * _DECAY**t], axis=-1)
        noise = np.concatenate([0 * ones, _compute_drift_variance(t, noise_scale)], axis=-1)
        covariance = self.covariance * transition[..., None] * transition[..., None, :]
        return KalmanFilterBank(self.mean * transition, covariance + _to_diagonal_matrices(noise))

    def predict_coefficients(self, noise_scale: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Compute the mean and covariance of one period's coefficients, with transient noise."""
        matrix = self._observation_matrix
        variances = (_TRANSIENT_STD * noise_scale) ** 2 + 1e-12
        if (offset := self.late_offset) is not None:
            # The rows move their period's coefficients only in proportion to `row_fraction`.
            drift_variances = _compute_drift_variance(-offset.elapsed_periods, noise_scale)
            variances = (variances + drift_variances) / max(offset.row_fraction, 1e-6)
        mean = (matrix @ self.mean[..., None])[..., 0]
        return mean, matrix @ self.covariance @ matrix.mT + _to_diagonal_matrices(variances)

    def update(
        self, posterior_mean: np.ndarray, posterior_covariance: np.ndarray, noise_scale: np.ndarray
    ) -> KalmanFilterBank:
        """Condition the state on the posterior of one period's coefficients.

        The prior of that posterior must be the result of `predict_coefficients`.
        """
        prior_mean, prior_covariance = self.predict_coefficients(noise_scale)
        gain = np.linalg.solve(prior_covariance, self._observation_matrix @ self.covariance).mT
        covariance = self.covariance - gain @ (prior_covariance - posterior_covariance) @ gain.mT
        mean = self.mean + (gain @ (posterior_mean - prior_mean)[..., None])[..., 0]
        return KalmanFilterBank(
            mean.clip(-_MAX_ABS_COEFFICIENT, _MAX_ABS_COEFFICIENT), (covariance + covariance.mT) / 2
        )

    @property
    def _observation_matrix(self) -> np.ndarray:
        """The matrix [I, decay^lag I], which adds each coefficient's constant and drift."""
        identity = np.eye(self.mean.shape[-1] // 2)
        if self.late_offset is None:
            return np.tile(identity, 2)
        lag = -self.late_offset.elapsed_periods
        return np.concatenate([identity * _DECAY[..., None] ** x for x in (0, lag)], axis=-1)

    def validate(self, block_count: int, block_size: int) -> None:
        """Check the fields loaded from a file, for `block_count` blocks of `block_size`."""
        shape = (FILTER_COUNT, block_count, 2 * block_size)
        covariance_shape = (*shape, 2 * block_size)
        require_condition(
            self.mean.shape == shape and self.covariance.shape == covariance_shape,
            f"filters.mean and filters.covariance must have shapes {shape} and {covariance_shape}",
        )
        require_condition(
            np.abs(self.mean) <= _MAX_ABS_COEFFICIENT,
            f"filters.mean must be within ±{_MAX_ABS_COEFFICIENT:g}",
        )
        require_condition(
            np.array_equal(self.covariance, self.covariance.mT)
            and np.abs(self.covariance).max() < 1e12
            and np.linalg.eigvalsh(self.covariance) > -1e-6,
            "filters.covariance must be symmetric, positive semidefinite and within ±1e12",
        )


def _compute_drift_variance(period_count: float, noise_scale: np.ndarray) -> np.ndarray:
    """Compute the variance that an AR(1) drift gains in `period_count` periods: a geometric sum."""
    geometric_sum = (1 - _DECAY ** (2 * period_count)) / (1 - _DECAY**2).clip(1e-9)
    return np.where(_DECAY < 1, geometric_sum, period_count) * (_DRIFT_STD * noise_scale) ** 2


def _to_diagonal_matrices(values: np.ndarray) -> np.ndarray:
    return values[..., None] * np.eye(values.shape[-1])


@dataclass(frozen=True, eq=False)
class ForecasterLosses:
    """Each forecaster's exponentially discounted log loss, and the variance of those losses."""

    log_prior: ParameterArray
    losses: ParameterArray
    variance: float = 1.0

    @property
    def weights(self) -> np.ndarray:
        """Exponential weights, tempered by `variance` because a period's rows may be correlated."""
        return np.asarray(softmax((self.log_prior - self.losses) / max(np.sqrt(self.variance), 1)))

    @property
    def is_uninformative(self) -> bool:
        """Whether all forecasts have been equal so far, as they are in the first period."""
        return bool(np.abs(self.losses).max() < 1e-6)

    def compute_losses(self, likelihoods: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """Compute a period's losses, from each forecaster's row of `likelihoods` of the outcomes.

        Each forecast is mixed equally with the weighted average before it is scored, so that its
        loss measures what it contributes to the average.
        """
        mixtures = (likelihoods + self.weights @ likelihoods) / 2
        return np.asarray(-2 * np.log(mixtures.clip(1e-300)) @ counts)

    def update(self, loss: np.ndarray, row_count: float) -> ForecasterLosses:
        """Add each forecaster's `loss` on a period of `row_count` rows."""
        weights = self.weights
        loss = loss - weights @ loss
        discount = _LOSS_DISCOUNT ** min(1, row_count / _FULL_DISCOUNT_ROWS)
        return ForecasterLosses(
            self.log_prior,
            discount * self.losses + loss,
            discount * self.variance + weights @ loss**2,
        )

    def validate(self, forecaster_count: int) -> None:
        """Check the fields loaded from a file, for `forecaster_count` forecasters."""
        require_condition(
            self.losses.shape == self.log_prior.shape == (forecaster_count,)
            and np.abs([self.log_prior, self.losses]) < 1e100,
            f"record.head_start and record.losses must each be {forecaster_count} numbers within "
            "±1e100",
        )
        require_condition(0 <= self.variance < 1e200, "record.variance must be in [0, 1e200)")
