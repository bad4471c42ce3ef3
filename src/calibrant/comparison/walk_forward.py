"""Temporal validation of a calibrator: each period is predicted from earlier periods only."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from calibrant.formatting.tables import ProgressCallback
from calibrant.maps import CalibrationMap
from calibrant.methods.online.learner import OnlineMethod, fit_online
from calibrant.methods.online.selection import UpdateCounts, UpdateOptions, find_complete_periods
from calibrant.methods.online.state import OnlineState
from calibrant.metrics.scoring_rules import compute_row_log_losses
from calibrant.runtime.model import CalibrationModel, predict_sample
from calibrant.stats.intervals import Estimate
from calibrant.stats.paired import estimate_mean_difference
from calibrant.timeseries.periods import factorize_periods
from calibrant.timeseries.timed_sample import TimedSample
from calibrant.validation.censoring import find_max_horizon, weight_for_censoring
from calibrant.validation.sample import Sample


class WalkForwardResult(NamedTuple):
    """The out-of-sample predictions of a temporal validation, and their log loss."""

    timed_sample: TimedSample
    """The predicted rows, with calibrated probabilities as their scores."""
    log_loss_after: float
    log_loss_change: Estimate | None
    """Calibrated minus uncalibrated log loss, clustered by period. None for ranking scores."""


def fit_online_walk_forward(
    method: OnlineMethod,
    timed_sample: TimedSample,
    previous_model: CalibrationModel | None,
    update_options: UpdateOptions,
    progress: ProgressCallback,
) -> tuple[CalibrationModel, UpdateCounts, WalkForwardResult | None]:
    """Run `fit_online`, and evaluate its one-period-ahead predictions, if there are any.

    Immature cohorts are not evaluated, since their outcomes are not final.
    """
    predictions: list[tuple[np.ndarray, np.ndarray]] = []
    processed_row_count = 0

    def predict_period(state: OnlineState, indices: np.ndarray) -> None:
        nonlocal processed_row_count
        if state.period_count:
            predictions.append(
                (indices, _predict_rows(state.build_map(), timed_sample.sample, indices))
            )
        processed_row_count += len(indices)
        progress(processed_row_count / len(timed_sample.period_ids))

    model, counts = fit_online(method, timed_sample, previous_model, update_options, predict_period)
    if not predictions:
        return model, counts, None
    indices, p = map(np.concatenate, zip(*predictions, strict=True))
    evaluated = timed_sample.take(indices)
    follow_up = evaluated.sample.follow_up
    if follow_up and find_max_horizon(follow_up, evaluated.sample.weights.counts) is not None:
        return model, counts, None
    return model, counts, _evaluate_predictions(evaluated, p)


def fit_with_temporal_holdout(
    fit: Callable[[Sample], CalibrationModel], timed_sample: TimedSample
) -> tuple[CalibrationModel, WalkForwardResult | None]:
    """Fit to all complete periods, and evaluate a fit to their first half on their second half.

    The evaluation is None for a single period, or if the first half has a single class.
    """
    periods = find_complete_periods(timed_sample)
    model = fit(timed_sample.sample.take(np.concatenate(periods)))
    if len(periods) < 2:
        return model, None
    split_index = (len(periods) + 1) // 2
    train_sample = timed_sample.sample.take(np.concatenate(periods[:split_index]))
    if train_sample.get_single_class() is not None:
        return model, None
    test_indices = np.concatenate(periods[split_index:])
    p = _predict_rows(fit(train_sample).map, timed_sample.sample, test_indices)
    return model, _evaluate_predictions(timed_sample.take(test_indices), p)


def _predict_rows(
    calibration_map: CalibrationMap, sample: Sample, indices: np.ndarray
) -> np.ndarray:
    """Apply `calibration_map` to the rows of `sample` at `indices`."""
    return predict_sample(calibration_map, sample.take(indices))


def _evaluate_predictions(timed_sample: TimedSample, p: np.ndarray) -> WalkForwardResult:
    """Compare the log loss of `p` with that of the uncalibrated scores in `timed_sample`."""
    # Each period is predicted from the earlier ones, so its noise is uncorrelated with theirs.
    sample = weight_for_censoring(timed_sample.sample)
    sample = replace(sample, groups=factorize_periods(timed_sample.period_ids)[1])
    losses, loss_change = compute_row_log_losses(p, sample.y), None
    if not sample.scale.is_ranking_only:
        baseline_losses = compute_row_log_losses(sample.to_probabilities().scores, sample.y)
        loss_change = estimate_mean_difference(losses - baseline_losses, sample)
    return WalkForwardResult(
        replace(timed_sample, sample=timed_sample.sample.with_probabilities(p)),
        float(np.average(losses, weights=sample.weights.values)),
        loss_change,
    )
