"""Multicalibration: a calibration curve plus a cross-validated correction by features.

In each fold, an additive model is fitted, followed by boosted trees. Their stacking weights are
fitted to the out-of-fold predictions. The map is the mean of the folds' models, with no refit.

With times, each fold is predicted from the earlier ones. The weights then follow the trend of the
correction's benefit over the folds, and the map is fitted to the most recent rows too.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np
from scipy.special import expit

from calibrant.exceptions import NotApplicableError
from calibrant.maps import BinaryMap, FeatureCorrectionMap
from calibrant.maps.trees import FeatureCorrection
from calibrant.methods.base import CalibrationMethod, fit_method
from calibrant.methods.features.additive_model import (
    FOLD_COUNT,
    AdditiveModel,
    TrainingRows,
    assign_folds,
    fit_additive_model,
)
from calibrant.methods.features.binning import (
    MAX_EXTRA_CODES,
    BinnedFeatures,
    bin_features,
    compute_bin_edges,
)
from calibrant.methods.features.boosting import fit_boosted_trees
from calibrant.numerics.arrays import as_float
from calibrant.numerics.blas import limit_blas_threads
from calibrant.numerics.blocks import map_parallel
from calibrant.numerics.optimization import minimize_newton
from calibrant.numerics.quantiles import assign_quantile_blocks
from calibrant.runtime.model import CalibrationModel
from calibrant.validation.constants import get_max_in_memory_rows
from calibrant.validation.errors import format_list, import_extra
from calibrant.validation.features import FeatureEncoder, validate_features
from calibrant.validation.sample import Sample
from calibrant.validation.subsampling import subsample_rows

MULTICALIBRATION_TITLE = "auto by features"
"""The name of this method in the results of `compare`."""

_BIN_COUNT_RANGE = 12, 60  # per numeric feature; the maximum unless that exceeds _MAX_TOTAL_CODES
_COEFFICIENT_DECIMALS = 5  # rounding keeps the saved file and the SQL short
_MAX_TOTAL_CODES = 2_000  # over all features, which bounds the size of the SQL
_FEATURE_OVERHEAD_CODES = 12  # the size of the SQL that reads one feature, in codes
_TARGET_VALIDATION_ROWS = 10_000
# The trees start from this fraction of the additive model: on eight real tasks, better than 0 or 1.
_INITIAL_OFFSET_FRACTION = 0.5
_NULL_GAIN_THRESHOLD = 1.5  # out-of-fold nats that uninformative features gain in about 1 fit in 30
_MAX_STACKING_WEIGHT = 1.3  # above 1, since the mean of the folds' models has less variance

_FORECAST_HORIZON = 2.0  # in folds after the last: the middle of a further half of the rows
_REPORTED_FORWARD_FOLDS = 2  # earlier folds had less training data, and may predate a drift

_IMPORTANCE_SAMPLE_SIZE = 2_000
_MAX_REPORTED_FEATURES = 5
_MIN_REPORTED_IMPORTANCE = 0.1  # relative to the most important feature


class _CorrectionFit(NamedTuple):
    slope: float
    correction: FeatureCorrection
    gain: float
    """The relative decrease in out-of-fold log loss."""


def fit_with_features(method: CalibrationMethod, sample: Sample) -> CalibrationModel:
    """Fit the curve of `method` to `sample`, and a correction of it by ``sample.features``."""
    import_extra("lightgbm", "features")
    if not sample.is_binary:
        raise NotApplicableError(
            "calibration by features needs two classes, but the scores have "
            f"{len(sample.classes)}; fit one class against the rest, or one curve for each segment"
        )
    feature_count = len(validate_features(sample.features, len(sample)).columns)
    model = fit_method(method, sample)
    curve = cast(BinaryMap, model.map)
    subsample, _ = subsample_rows(sample.select_fit_rows(), get_max_in_memory_rows(feature_count))
    max_bins = _MAX_TOTAL_CODES // (feature_count + 1) - _FEATURE_OVERHEAD_CODES - MAX_EXTRA_CODES
    with np.errstate(under="ignore"), limit_blas_threads():
        scores = as_float(subsample.scores)
        logits, bin_count = curve.compute_logits(scores), int(np.clip(max_bins, *_BIN_COUNT_RANGE))
        binned_features = bin_features(subsample, bin_count, expit(logits))
        if sample.metadata.row_count is not None:  # a fold excludes more than the final fit does
            binned_features.warn_on_excluded_columns()
        score_encoder = FeatureEncoder(
            "score", "number", compute_bin_edges(scores, subsample.weights.counts, bin_count)
        )
        codes = np.column_stack([binned_features.codes, score_encoder.encode_numbers(scores)])
        all_encoders = [*binned_features.features.encoders, score_encoder]
        for window, indices in _iterate_training_windows(subsample, codes, all_encoders):
            rows = assign_folds(window, codes[indices], logits[indices])
            rows, encoders, folds = _select_features(rows, all_encoders)
            fit = _fit_correction(rows, encoders, folds) if len(encoders) > 1 and folds else None
            if fit is not None:
                break
        if fit is None:
            encoders = [FeatureEncoder("score", "number")]
            zero_correction = FeatureCorrection((np.zeros(encoders[0].code_count),), ())
            fit = _CorrectionFit(0.0, zero_correction, 0.0)
        description = _describe_correction(fit, rows, encoders, binned_features, model.description)
    if subsample is not sample:
        description += (
            f"; corrected on a random {subsample.weights.observation_count:,.0f} of the "
            f"{sample.weights.observation_count:,.0f} rows"
        )
    calibration_map = FeatureCorrectionMap(
        sample.scale,
        curve,
        replace(binned_features.features, encoders=tuple(encoders[:-1])),
        encoders[-1],
        np.array(1 + fit.slope),
        np.array(0.0),
        fit.correction,
    )
    return replace(model, map=calibration_map, description=description)


def warn_on_excluded_features(sample: Sample) -> None:
    """Warn about the feature columns that a fit to `sample` would exclude."""
    feature_count = len(validate_features(sample.features, len(sample)).columns)
    subsample, _ = subsample_rows(sample, get_max_in_memory_rows(feature_count))
    bin_features(subsample, _BIN_COUNT_RANGE[0]).warn_on_excluded_columns()


def _iterate_training_windows(
    sample: Sample, codes: np.ndarray, encoders: list[FeatureEncoder]
) -> Iterator[tuple[Sample, slice | np.ndarray]]:
    """Yield `sample`, and then its last time block if a level occurs only there, with row indices.

    No forward fold of all rows can validate such a level.
    """
    yield sample, slice(None)
    if sample.times is None:
        return
    blocks = assign_quantile_blocks(sample.times, sample.weights.to_count_array(), FOLD_COUNT + 1)
    is_last = blocks == blocks.max()
    if any(
        (np.setdiff1d(column[is_last], column[~is_last]) < len(encoder.levels)).any()
        for encoder, column in zip(encoders, codes.T, strict=True)
        if not encoder.is_ordered
    ):
        indices = np.flatnonzero(is_last)
        yield sample.take(indices), indices


def _select_features(
    rows: TrainingRows, encoders: list[FeatureEncoder]
) -> tuple[TrainingRows, list[FeatureEncoder], list[int]]:
    """Select the most informative features, up to `_MAX_TOTAL_CODES` codes.

    Return `rows` and `encoders` for those features, and the folds that can be used for validation.
    Folds that were used for the selection are excluded, because their loss is biased.
    """
    folds = np.unique(rows.fold).tolist()
    costs = np.array([encoder.code_count + _FEATURE_OVERHEAD_CODES for encoder in encoders])
    if len(folds) < 2:
        return rows, encoders, []
    if costs.sum() <= _MAX_TOTAL_CODES:
        return rows, encoders, folds[1:] if rows.is_forward else folds
    folds = folds[len(folds) // 2 :] if rows.is_forward else folds[: math.ceil(len(folds) / 2)]
    selection_rows = rows.take(~np.isin(rows.fold, folds))
    variances = [
        np.cov(table, aweights=weights, ddof=0)
        for table, weights in zip(
            fit_additive_model(selection_rows, encoders).tables[:-1],
            selection_rows.compute_code_weights(encoders)[:-1],
            strict=True,
        )
    ]
    order = np.argsort(np.negative(variances), kind="stable")
    is_selected = costs[order].cumsum() <= _MAX_TOTAL_CODES - costs[-1]
    columns = [*sorted(order[is_selected]), len(encoders) - 1]
    rows = replace(rows, codes=np.asfortranarray(rows.codes[:, columns]))
    return rows, [encoders[column] for column in columns], folds


def _fit_correction(
    rows: TrainingRows, encoders: list[FeatureEncoder], folds: list[int]
) -> _CorrectionFit | None:
    """Fit and stack the additive models and trees. Return None if their gain is not significant."""
    folds = folds if rows.is_forward else folds[: _compute_fold_count(rows)]
    splits = [rows.take_split(fold) for fold in folds]
    additive_models = map_parallel(
        lambda i: fit_additive_model(splits[i].take(splits[i].fold != folds[i]), encoders),
        range(len(folds)),
    )
    fold_offsets = list(
        map(AdditiveModel.predict_logit_offsets, additive_models, splits, strict=True)
    )
    ensembles = fit_boosted_trees(
        splits, encoders, folds, [_INITIAL_OFFSET_FRACTION * offsets for offsets in fold_offsets]
    )

    validation_rows = rows.take(np.isin(rows.fold, folds))
    predictions = np.zeros((2, len(validation_rows.y)))
    zero_tables = tuple(np.zeros(encoder.code_count) for encoder in encoders)
    for fold, split, offsets, trees in zip(folds, splits, fold_offsets, ensembles, strict=True):
        mask = validation_rows.fold == fold
        validation_rows.logits[mask] = split.logits[split.fold == fold]
        predictions[0, mask] = offsets[split.fold == fold]
        predictions[1, mask] = FeatureCorrection(zero_tables, tuple(trees)).compute_logit_offsets(
            list(validation_rows.codes[mask].T), validation_rows.logits
        )
    weights = _fit_stacking_weights(validation_rows, predictions)
    if rows.is_forward and weights.any():
        weights *= _predict_multiplier(validation_rows, weights @ predictions)
        is_recent = validation_rows.fold >= folds[-_REPORTED_FORWARD_FOLDS:][0]
        validation_rows, predictions = validation_rows.take(is_recent), predictions[:, is_recent]
        additive_models, ensembles = [fit_additive_model(rows, encoders)], ensembles[-1:]
    loss = validation_rows.compute_log_loss(weights @ predictions)
    if (gain := 1 - loss / validation_rows.compute_log_loss(0.0)) <= 0:
        return None
    table_weight, tree_weight = weights / len(additive_models)
    correction = FeatureCorrection(
        tuple(
            (table_weight * np.sum(tables, axis=0)).round(_COEFFICIENT_DECIMALS)
            for tables in zip(*(model.tables for model in additive_models), strict=True)
        ),
        tuple(
            replace(tree, leaf_values=(tree_weight * tree.leaf_values).round(_COEFFICIENT_DECIMALS))
            for trees in (ensembles if tree_weight else ())
            for tree in trees
        ),
    )
    slope = float(table_weight * sum(model.slope for model in additive_models))
    return _CorrectionFit(round(slope, _COEFFICIENT_DECIMALS), correction, gain)


def _sum_multiplier_derivatives(
    rows: TrainingRows, clusters: np.ndarray, offsets: np.ndarray, multiplier: float
) -> tuple[np.ndarray, np.ndarray]:
    """Sum by cluster the log likelihood's gradient and curvature in a `multiplier` of `offsets`."""
    p = expit(rows.logits + multiplier * offsets)
    return (
        np.bincount(clusters, rows.weight * (rows.y - p) * offsets),
        np.bincount(clusters, rows.weight * p * (1 - p) * offsets**2),
    )


def _predict_multiplier(rows: TrainingRows, offsets: np.ndarray) -> float:
    """Forecast the factor in [0, 1] by which `offsets` are best multiplied after the last fold.

    One Newton step from 1 estimates each fold's best factor. Their linear trend is shrunk by its
    standard error (James-Stein), and extrapolated.
    """
    gradients, curvatures = _sum_multiplier_derivatives(rows, rows.fold, offsets, 1.0)
    positions = np.arange(len(curvatures), dtype=float)
    positions -= positions @ curvatures / curvatures.sum()
    trend_gradient, trend_curvature = positions @ gradients, positions**2 @ curvatures
    if trend_gradient >= -math.sqrt(trend_curvature) or trend_curvature < 1e-9:
        return 1.0
    trend = trend_gradient / trend_curvature - 1 / trend_gradient
    return max(0.0, float(1 + trend * (positions[-1] + _FORECAST_HORIZON)))


def _compute_fold_count(rows: TrainingRows) -> int:
    """Compute the number of folds that contain `_TARGET_VALIDATION_ROWS` effective observations.

    Few events or few groups reduce the effective sample size, to at least a fifth of the rows.
    """
    p = expit(rows.logits)
    effective_size = 4 * float(rows.weight @ (p * (1 - p)))  # in rows with p = 0.5
    if rows.groups is not None:
        effective_size = min(effective_size, int(rows.groups.max()) + 1)
    return math.ceil(FOLD_COUNT * _TARGET_VALIDATION_ROWS / max(effective_size, len(p) / 5))


def _fit_stacking_weights(rows: TrainingRows, predictions: np.ndarray) -> np.ndarray:
    """Fit a non-negative ridge weight to each of the two rows of out-of-fold `predictions`.

    The weights are then shrunk, to 0 if their gain is at most `_NULL_GAIN_THRESHOLD`.
    """

    def compute_objective(theta: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        p = expit(rows.logits + theta @ predictions)
        gradient = predictions @ (rows.weight * (p - rows.y)) + 2 * theta
        hessian = (predictions * (rows.weight * p * (1 - p))) @ predictions.T + 2 * np.eye(2)
        return rows.compute_log_loss(theta @ predictions) + theta @ theta, gradient, hessian

    result = minimize_newton(
        compute_objective, np.zeros(2), lower=np.zeros(2), upper=np.full(2, _MAX_STACKING_WEIGHT)
    )
    gain, offsets = rows.compute_log_loss(0.0) - result.loss, result.theta @ predictions
    design_effect = 1.0
    if rows.groups is not None and gain > 0:
        gradients, curvatures = _sum_multiplier_derivatives(rows, rows.groups, offsets, 0.0)
        design_effect = max(design_effect, gradients @ gradients / curvatures.sum())
    if rows.is_forward and gain > 0:  # a gain that varies between the folds may not last
        gradients, curvatures = _sum_multiplier_derivatives(rows, rows.fold, offsets, 1.0)
        variance = (
            gradients @ gradients / max(1 - ((curvatures / curvatures.sum()) ** 2).sum(), 0.5)
        )
        design_effect = max(design_effect, variance / curvatures.sum())
    gain /= design_effect
    return result.theta * (1 - _NULL_GAIN_THRESHOLD / max(_NULL_GAIN_THRESHOLD, gain))


def _describe_correction(
    fit: _CorrectionFit,
    rows: TrainingRows,
    encoders: list[FeatureEncoder],
    binned_features: BinnedFeatures,
    curve_description: str | None,
) -> str:
    """Describe which features `fit` uses and omits. The last of `encoders` is the score's."""
    if len(encoders) == 1:
        suffix = f": {curve_description}" if curve_description else ""
        clauses = [f"the features add nothing, so it is the default's curve{suffix}"]
    else:
        names = [encoders[j].name for j in _rank_features(fit.correction, rows)]
        clauses = [
            f"corrects the default's curve, mostly by {format_list(names, style='sentence')}, "
            f"which saved {100 * fit.gain:.2g}% of the log loss on "
            + (
                "the latest rows, predicted from earlier ones"
                if rows.is_forward
                else "held-out rows"
            )
        ]
        if unused_count := len(binned_features.features) - len(encoders) + 1:
            clauses.append(f"left out the {unused_count:,} features that said least")
    if excluded_columns := binned_features.describe_excluded_columns():
        clauses.append(f"left out {excluded_columns}")
    return "; ".join(clauses)


def _rank_features(correction: FeatureCorrection, rows: TrainingRows) -> list[int]:
    """Return the indices of the top features of `correction`, by permutation importance."""
    subsample = rows.take(
        np.random.default_rng(0).choice(
            len(rows.y), _IMPORTANCE_SAMPLE_SIZE, p=rows.weight / rows.weight.sum()
        )
    )
    columns = list(subsample.codes.T)
    baseline = correction.compute_logit_offsets(columns, subsample.logits)
    importances = np.zeros(len(columns) - 1)
    for j in range(len(importances)):
        permuted_columns = [*columns[:j], columns[j][::-1], *columns[j + 1 :]]
        offsets = correction.compute_logit_offsets(permuted_columns, subsample.logits)
        importances[j] = ((offsets - baseline) ** 2).sum()
    order = np.argsort(-importances, kind="stable")[:_MAX_REPORTED_FEATURES].tolist()
    return [j for j in order if importances[j] >= _MIN_REPORTED_IMPORTANCE * importances.max()]
