"""Weights that turn censored follow-up into a binary sample of outcomes at the horizon.

Every subject stays in the sample. A censored one is a non-event with a partial weight, its
exposure e = 1 − m / q. Here q is its risk at the start, and m its risk given that it had no event
until it was censored. The weighted residual e (0 − q) then equals m − q, the expectation of the
unknown one, so sums of residuals are unbiased whatever the censoring depends on. The ratio m / q
depends on the timing of events, which is estimated in each stratum of the score.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from calibrant.exceptions import InvalidInputError
from calibrant.numerics.blas import limit_blas_threads
from calibrant.numerics.blocks import BLOCK_SIZE, map_parallel
from calibrant.numerics.quantiles import assign_quantile_blocks, compute_midquantiles
from calibrant.validation.errors import format_option
from calibrant.validation.follow_up import (
    CENSORED,
    EVENT,
    EVENT_FREE,
    CensoringWeights,
    FollowUp,
    IncidenceCurve,
    format_duration,
)
from calibrant.validation.sample import Sample, Weights
from calibrant.validation.segments import split_rows_by_code
from calibrant.validation.timing_model import TimingModel

_MAX_STRATUM_COUNT = 50
# Of events, and also of subjects who are followed to the horizon. In simulations, smaller strata
# had more variance, and larger ones more bias if the hazards were not proportional.
_MEAN_STRATUM_OUTCOMES, _MIN_STRATUM_OUTCOMES = 64, 5
_MIN_BAND_SIZE = 200  # subjects who share one Kaplan-Meier curve of the censoring
_ROBUST_ESTIMATE_WEIGHT = 2 / 3  # in simulations, 1 had more variance and 1 / 2 more bias
_MIN_SEGMENT_AT_RISK = 20  # with fewer, a segment's own timing of events is too noisy
_MAX_IMMATURE_PROPORTION = 0.05
_MIN_EXPOSURE = 1e-6  # a sample's weights are positive
_NEUTRAL_WEIGHTS = (1.0, 1.0, 1.0, 1.0, False)  # the `CensoringWeights` of an uncensored row
_NEWTON_STEP_COUNT = 3
_MAX_LOG_RAKING_FACTOR = 2.0  # bounds the weight of a few uncensored subjects with extreme scores


def weight_for_censoring(sample: Sample) -> Sample:
    """Estimate the censoring weights of `sample` from its own rows, replacing any that it has.

    Too little follow-up raises an error, unless `sample` is a subset of a weighted sample. It then
    keeps the timing of events that was estimated from all rows.
    """
    if (follow_up := sample.follow_up) is None:
        return sample
    previous, sample = follow_up.weights, remove_censoring_weights(sample)
    if not (follow_up.status == CENSORED).any():
        return sample
    if (max_horizon := find_max_horizon(follow_up, sample.weights.counts)) is None:
        with np.errstate(under="ignore"), limit_blas_threads(len(sample) > 5000):
            return _match_mean_probability(sample, _estimate_weights(sample, follow_up))
    if previous is None:
        raise _build_follow_up_error(follow_up, sample.weights, max_horizon)
    return _match_mean_probability(sample, _borrow_weights(sample, follow_up.status, previous))


def _borrow_weights(
    sample: Sample, status: np.ndarray, common: CensoringWeights
) -> CensoringWeights:
    """Adapt the weights `common` of a larger sample to a `sample` of probabilities."""
    offset = _offset_negative_exposures(common.exposure, status, sample.weights)
    exposure = common.exposure.clip(_MIN_EXPOSURE) * offset
    squares = sample.weights.to_squared_array() * ((status == EVENT) - sample.scores) ** 2
    # The offset lowers the sandwich variance, but not the true one.
    variance_ratio = squares @ common.exposure**2 / max(squares @ exposure**2, 1e-30)
    return common._replace(
        factor=common.event_factor * exposure,
        design_effect=common.design_effect * max(variance_ratio, 1),
        is_borrowed=np.ones(len(sample), bool),
    )


def remove_censoring_weights(sample: Sample) -> Sample:
    """Return `sample` with only the user's weights, and the events that were observed."""
    if sample.follow_up is None or (censoring := sample.follow_up.weights) is None:
        return sample
    importance = sample.weights.to_array() / (censoring.factor * sample.weights.to_count_array())
    is_constant = np.ptp(importance) < 1e-9 * importance[0]
    return replace(
        sample,
        y=(sample.follow_up.status == EVENT).view(np.int8),
        weights=Weights.from_importance(
            len(sample), None if is_constant else importance, sample.weights.counts
        ),
        follow_up=replace(sample.follow_up, weights=None),
    )


def weight_subsets_for_censoring(sample: Sample, subsets: Iterable[np.ndarray]) -> Sample:
    """Apply `weight_for_censoring` to each of the disjoint row indices `subsets`."""
    if sample.censoring is None:
        return sample
    y, columns = sample.y.copy(), CensoringWeights(*map(np.copy, sample.censoring))
    for rows in subsets:
        subset = weight_for_censoring(replace(sample, features=None).take(rows))
        y[rows] = subset.y
        for column, values in zip(columns, subset.censoring or _NEUTRAL_WEIGHTS, strict=True):
            column[rows] = values
    return _attach_weights(remove_censoring_weights(sample), y, columns)


def weight_within_segments(sample: Sample, segments: Iterable[np.ndarray]) -> Sample:
    """Weight each large segment by its own rows, for estimates over all of `sample`.

    They are then unbiased if both the censoring and the events depend on the segment. If many
    rows are in segments with too little follow-up, all keep their common weights.
    """
    if (follow_up := sample.follow_up) is None or sample.censoring is None:
        return sample
    counts = sample.weights.to_count_array()

    def has_follow_up(rows: np.ndarray) -> bool:
        return counts[rows] @ (follow_up.status[rows] == EVENT_FREE) >= _MIN_SEGMENT_AT_RISK and (
            find_max_horizon(follow_up.take(rows), counts[rows]) is None
        )

    subsets, is_remaining = list(filter(has_follow_up, segments)), np.ones(len(sample), bool)
    for rows in subsets:
        is_remaining[rows] = False
    if has_follow_up(remainder := np.flatnonzero(is_remaining)):
        subsets.append(remainder)
    elif counts @ is_remaining > _MAX_IMMATURE_PROPORTION * counts.sum():
        return sample
    censoring = weight_subsets_for_censoring(sample, subsets).censoring
    assert censoring is not None
    return _match_mean_probability(remove_censoring_weights(sample), censoring)


def weight_for_models(sample: Sample, scores: Sequence[np.ndarray]) -> Sample:
    """Weight `sample` by the mean of several models' `scores`, so that none is favored."""
    if sample.censoring is None:
        return sample
    weighted = weight_for_censoring(sample.with_probabilities(np.mean(scores, axis=0)))
    return replace(sample, y=weighted.y, weights=weighted.weights, follow_up=weighted.follow_up)


def find_max_horizon(follow_up: FollowUp, counts: np.ndarray | None) -> float | None:
    """Return the longest horizon that has enough follow-up, or None if the actual one has.

    After each censoring, the subjects who remain stand for 1 / G times as many, where G is the
    Kaplan-Meier probability of not being censored. At least 1 / G subjects must remain.
    """
    totals = follow_up.sum_by_status(counts)
    if totals[EVENT_FREE] ** 2 >= totals.sum():  # G is at least their proportion
        return None
    curve = IncidenceCurve.from_follow_up(follow_up, counts)
    censored = curve.status_weights[CENSORED]
    remaining = np.append(curve.at_risk[1:], 0)
    uncensored_probability = (1 - censored / (censored + remaining).clip(1)).cumprod()
    is_insufficient = (censored > 0) & (remaining * uncensored_probability < 1)
    return float(curve.times[is_insufficient.argmax()]) if is_insufficient.any() else None


def _build_follow_up_error(
    follow_up: FollowUp, weights: Weights, max_horizon: float
) -> InvalidInputError:
    totals = follow_up.sum_by_status(weights.counts)
    return InvalidInputError(
        f"too little follow-up for a horizon of {follow_up.format_horizon()}: of "
        f"{totals.sum():,.0f} subjects, {totals[CENSORED]:,.0f} are censored before it and "
        f"{totals[EVENT_FREE]:,.0f} are at risk at it; pass risks for a "
        f"{format_option('horizon').removesuffix('=')} of at most "
        f"{format_duration(max_horizon, follow_up.unit)} (in the unit of the durations), or use "
        "monitor, which accepts immature cohorts"
    )


def _assign_strata(
    quantiles: np.ndarray, status: np.ndarray, counts: np.ndarray | None
) -> np.ndarray:
    """Merge equal bands of `quantiles` until each has enough events and subjects at risk."""
    weights = [(status == x) * (1 if counts is None else counts) for x in (EVENT, EVENT_FREE)]
    totals = np.array([weight.sum() for weight in weights])
    band_count = int(np.clip(totals.min() // _MEAN_STRATUM_OUTCOMES, 1, _MAX_STRATUM_COUNT))
    bands = (quantiles * band_count).astype(np.intp)
    band_totals = np.column_stack([np.bincount(bands, weight, band_count) for weight in weights])
    strata, stratum, start = np.empty(band_count, np.int8), 0, np.zeros(len(totals))
    for band, stop in enumerate(band_totals.cumsum(axis=0)):
        strata[band] = stratum
        if min(*(stop - start), *(totals - stop)) >= _MIN_STRATUM_OUTCOMES:
            stratum, start = stratum + 1, stop
    return strata[bands]


def _estimate_weights(sample: Sample, follow_up: FollowUp) -> CensoringWeights:
    """Estimate the weights in each stratum. They depend on the scores only through their ranks."""
    from scipy.special import ndtri  # applying a calibrator imports this module, but not SciPy

    counts = sample.weights.counts
    columns = CensoringWeights(*(np.full(len(sample), value) for value in _NEUTRAL_WEIGHTS))
    quantiles = compute_midquantiles(sample.scores, counts)
    strata = _assign_strata(quantiles, follow_up.status, counts)
    band_size = max(_MIN_BAND_SIZE, sample.weights.observation_count / _MAX_STRATUM_COUNT)

    def fill_stratum(rows: np.ndarray) -> None:
        stratum, weights = follow_up.take(rows), sample.weights.take(rows, len(rows))
        if (stratum.status == CENSORED).any():
            fields = _estimate_stratum_weights(stratum, weights, ndtri(quantiles[rows]), band_size)
            for column, values in zip(columns, fields, strict=False):
                column[rows] = values

    row_sets = split_rows_by_code(strata, int(strata.max()) + 1)
    if len(sample) > BLOCK_SIZE:
        map_parallel(fill_stratum, row_sets)
    else:
        for rows in row_sets:
            fill_stratum(rows)
    return columns


def _estimate_stratum_weights(
    follow_up: FollowUp, weights: Weights, z: np.ndarray, band_size: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray | float]:
    """Compute the first four fields of `CensoringWeights` for a stratum with normal scores `z`."""
    status, weight = follow_up.status, weights.to_array()
    z = z - np.average(z, weights=weight)
    model = TimingModel(follow_up, weights, z) if (status == EVENT).any() else None
    if model is None:  # nothing is known of the timing, so the hazard is taken to be constant
        exposure = np.where(status == CENSORED, follow_up.duration / follow_up.horizon, 1.0)
    else:
        exposure = model.compute_exposures()
    factor = exposure.clip(_MIN_EXPOSURE) * _offset_negative_exposures(exposure, status, weights)
    event_factor = _compute_raking_factors(np.array([z, z * z]), weight, weight * factor)
    factor *= event_factor
    if model is None:
        return factor, event_factor, exposure, 1.0
    # In a wide stratum the model extrapolates, so its estimate is averaged with a second one.
    shift = 0.0
    if (band_count := round(weights.observation_count / band_size)) > 1:
        bands = assign_quantile_blocks(z, weights.counts, band_count)
        rate = np.average(status == EVENT, weights=weight * factor)
        robust_rate = _estimate_doubly_robust_risk(follow_up, weight, model.risk, bands)
        shift = np.clip(_ROBUST_ESTIMATE_WEIGHT * (robust_rate - rate), -rate / 2, (1 - rate) / 2)
        factor *= np.where(status == EVENT, 1 + shift / rate, 1 - shift / max(1 - rate, 1e-300))
        event_factor *= 1 + shift / rate
    # A sandwich variance treats the factors as known. The most censored scores get the rest.
    variances = weights.to_squared_array() * (factor * ((status == EVENT) - model.risk)) ** 2
    totals, variance = follow_up.sum_by_status(weight), max(variances.sum(), 1e-9)
    max_excess = totals[CENSORED] / max(totals[EVENT_FREE], 1e-9)  # that of dropping those rows
    true_variance = model.compute_variance() + (shift * totals.sum()) ** 2
    excess = np.clip(true_variance / variance - 1, 0, max_excess)
    proportions = (event_factor - 1).clip(0.01) ** 2
    proportions *= variance / max(variances @ proportions, 1e-13)
    return factor, event_factor, exposure, 1 + excess * proportions


def _estimate_doubly_robust_risk(
    follow_up: FollowUp, weight: np.ndarray, risk: np.ndarray, bands: np.ndarray
) -> float:
    """Add to the mean `risk` its mean residual, under inverse probability of censoring weights.

    These are estimated in each of the `bands`, and assume nothing about the timing of events.
    """
    residual = weight * ((follow_up.status == EVENT) - risk) * (follow_up.status != CENSORED)
    total = weight @ risk
    for rows in split_rows_by_code(bands, int(bands.max()) + 1):
        curve = IncidenceCurve.from_follow_up(follow_up.take(rows), weight[rows])
        ipcw = curve.at_risk[0] * curve.previous_survival / curve.at_risk
        total += residual[rows] @ ipcw[curve.time_indices]
    return float(total / weight.sum())


def _offset_negative_exposures(
    exposure: np.ndarray, status: np.ndarray, weights: Weights
) -> np.ndarray:
    """Compute factors that restore the total `exposure` of the non-events after it is clipped.

    An exposure is negative if competing events precede the events, so that risk rises with time.
    """
    weight = weights.to_array() * (status != EVENT)
    ratio = weight @ exposure / (weight @ exposure.clip(_MIN_EXPOSURE))
    return np.where(status == EVENT, 1.0, max(ratio, _MIN_EXPOSURE))


def _compute_raking_factors(
    features: np.ndarray, weight: np.ndarray, new_weight: np.ndarray
) -> np.ndarray:
    """Compute factors exp(a + b · x) that give `new_weight` the sum and the means of `weight`.

    Censoring lowers the weights of some scores more than others. A factor that depends only on the
    score restores their distribution, and changes no event rate given the score.
    """
    total, log_factor = weight.sum(), np.zeros(len(weight))
    x = features - (features @ weight / total)[:, None]
    x /= np.sqrt(x**2 @ weight / total).clip(1e-9)[:, None]
    for _ in range(_NEWTON_STEP_COUNT):
        proportion = new_weight * np.exp(log_factor)
        proportion /= proportion.sum()
        mean = x @ proportion
        covariance = (x * proportion) @ x.T - np.outer(mean, mean)
        step = np.linalg.solve(covariance + 1e-6 * np.eye(len(x)), mean) @ x
        log_factor = (log_factor - step).clip(-_MAX_LOG_RAKING_FACTOR, _MAX_LOG_RAKING_FACTOR)
    factor = np.exp(log_factor)
    return np.asarray(factor * (total / (new_weight @ factor)))


def _match_mean_probability(sample: Sample, censoring: CensoringWeights) -> Sample:
    """Attach `censoring`, after raking it to the total weight and the mean risk of `sample`."""
    assert sample.follow_up is not None
    weight, y = sample.weights.to_array(), sample.y
    p = np.zeros(len(sample))
    if not sample.scale.is_ranking_only:
        p = sample.scale.to_probabilities(sample.scores.astype(float))
    # Subjects who are censored do not contradict a risk of 1: their Kaplan-Meier estimate is 1.
    if np.isin(sample.follow_up.status[p == 1], (CENSORED, EVENT)).all():
        y = y | (p == 1)
    raking = _compute_raking_factors(p[None], weight, weight * censoring.factor)
    censoring = censoring._replace(
        factor=censoring.factor * raking, event_factor=censoring.event_factor * raking
    )
    return _attach_weights(sample, y, censoring)


def _attach_weights(sample: Sample, y: np.ndarray, censoring: CensoringWeights) -> Sample:
    assert sample.follow_up is not None
    weights = sample.weights.multiply(censoring.factor)
    return replace(
        sample,
        y=y,
        weights=replace(weights, squares=weights.to_squared_array() * censoring.design_effect),
        follow_up=replace(sample.follow_up, weights=censoring),
    )
