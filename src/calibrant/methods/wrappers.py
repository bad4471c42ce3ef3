"""Fit a method separately to each label of multilabel scores, or to each segment with shrinkage."""

from dataclasses import replace
from typing import cast

import numpy as np
from scipy.special import chdtri

from calibrant.exceptions import InvalidInputError
from calibrant.maps import (
    BinaryMap,
    CalibrationMap,
    PerLabelMap,
    PerSegmentMap,
    compute_calibrated_logits,
)
from calibrant.methods.base import (
    CalibrationMethod,
    check_method_scale,
    fit_method,
    get_method_options,
    stack_binary_maps,
)
from calibrant.numerics.arrays import as_float
from calibrant.numerics.shrinkage import fit_segment_logit_transforms
from calibrant.runtime.model import CalibrationModel, predict_sample
from calibrant.validation.categories import CategoricalColumn
from calibrant.validation.censoring import weight_within_segments
from calibrant.validation.containers import as_label_array
from calibrant.validation.masks import apply_class_mask
from calibrant.validation.sample import Sample
from calibrant.validation.segments import SegmentEncoder, split_rows_by_code
from calibrant.validation.validators import MultilabelSample

_CHI_SQUARE_BINS = 12
_CHI_SQUARE_THRESHOLD = float(chdtri(_CHI_SQUARE_BINS, 1e-4))  # 1 false positive in 10,000 segments


def fit_per_label(method: CalibrationMethod, multilabel: MultilabelSample) -> CalibrationModel:
    """Fit a binary map of `method` to each label of `multilabel` that has both outcomes."""
    check_method_scale(method, multilabel.score_schema.scale)
    label_count = len(multilabel.labels)
    maps_by_column: dict[int, BinaryMap] = {}
    rates = np.zeros(label_count)
    for column, sample in enumerate(multilabel.samples):
        if sample is not None:
            rates[column] = sample.class_totals[1] / sample.class_totals.sum()
            if sample.get_single_class() is None:
                maps_by_column[column] = cast(BinaryMap, fit_method(method, sample).map)

    is_fitted = np.isin(range(label_count), list(maps_by_column))
    if not maps_by_column or (multilabel.scale.is_ranking_only and not is_fitted.all()):
        raise InvalidInputError(
            f"y, column {is_fitted.argmin()}: the label has only one class, but calibration needs "
            "two; add rows of the other class, or drop the column"
        )
    return CalibrationModel(
        method=method.name,
        options=get_method_options(method),
        classes=as_label_array(multilabel.labels),
        prior=rates,
        column_count=label_count,
        column_names=multilabel.score_names,
        description=None,
        map=PerLabelMap(multilabel.scale, *stack_binary_maps(maps_by_column, label_count)),
        score_schema=multilabel.score_schema,
    )


def fit_per_segment(method: CalibrationMethod, sample: Sample) -> CalibrationModel:
    """Fit a shared map of `method`, and a shrunken affine transform of its logits per segment.

    A segment that then fails a goodness-of-fit test gets a separate map.
    """
    if sample.segments is None:
        raise InvalidInputError(
            "groups is missing; pass each row's segment as groups= in fit, or as by= in compare "
            "or summarize"
        )
    encoder = SegmentEncoder.from_column(sample.segments)
    codes = encoder.encode(sample.segments)
    if sample.censoring is not None:
        sample = weight_within_segments(sample, split_rows_by_code(codes, len(encoder) + 1))
    model = fit_method(method, sample)
    if sample.class_mask is not None:
        sample = sample.select_fit_rows()
        codes = encoder.encode(cast(CategoricalColumn, sample.segments))
    with np.errstate(over="ignore", under="ignore"):
        slopes, intercepts = _fit_logit_transforms(method, model.map, sample, codes, len(encoder))
        shrunken_map = PerSegmentMap(sample.scale, model.map, encoder, slopes, intercepts, ())
        p = shrunken_map.apply_with_context(
            lambda segment_map, x: segment_map.compute_probabilities(x),
            as_float(sample.scores),
            codes,
        )
        if sample.class_mask is not None:
            p = apply_class_mask(p, sample.class_mask)
        separate_maps = _fit_separate_maps(method, p, sample, codes, len(encoder))

    # PerSegmentMap expects the segments with separate maps first.
    order = [*separate_maps, *(i for i in range(len(encoder) + 1) if i not in separate_maps)]
    calibration_map = PerSegmentMap(
        sample.scale,
        model.map,
        replace(encoder, names=tuple(encoder.names[code] for code in order[:-1])),
        slopes[order],
        intercepts[order],
        tuple(separate_maps.values()),
    )
    return replace(model, map=calibration_map, description=None)


def _fit_logit_transforms(
    method: CalibrationMethod,
    shared_map: CalibrationMap,
    sample: Sample,
    codes: np.ndarray,
    segment_count: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Fit each segment's slope and intercepts on the logits of `shared_map`.

    The last entry, for unknown segments, is the identity transform.
    """
    k = 1 if sample.is_binary else len(sample.classes)
    slopes, intercepts = np.ones(segment_count + 1), np.zeros((segment_count + 1, k))
    if (is_known := codes < segment_count).any():
        sample = sample if is_known.all() else sample.take(np.flatnonzero(is_known))
        z = compute_calibrated_logits(shared_map, as_float(sample.scores)).reshape(-1, k)
        z = z if sample.is_binary else sample.mask_logits(z, sample.scores)
        y = sample.y.reshape(len(z), -1)
        y = (y if y.shape == z.shape else y == np.arange(k)).astype(float)
        segment_slopes, intercepts[:-1] = fit_segment_logit_transforms(
            z,
            y,
            codes[is_known],
            sample.weights.to_array(),
            sample.weights.squares,
            fit_intercepts=not method._is_top_class_preserved,
        )
        slopes[:-1] = segment_slopes[:, 0]
    return slopes, intercepts[:, 0] if sample.is_binary else intercepts


def _fit_separate_maps(
    method: CalibrationMethod, p: np.ndarray, sample: Sample, codes: np.ndarray, segment_count: int
) -> dict[int, CalibrationMap]:
    """Fit `method` to each segment where `p` fails the χ² test; return the maps that halve χ²."""
    segment_rows = split_rows_by_code(codes, segment_count + 1)
    row_counts = np.bincount(codes, sample.weights.counts, segment_count + 1)[:-1]
    maps_by_code = {}
    # The test has no power in a smaller segment.
    for code in np.flatnonzero(row_counts >= 2 * _CHI_SQUARE_THRESHOLD).tolist():
        subset = sample.take(segment_rows[code])
        chi_square = _compute_chi_square(subset, p[segment_rows[code]])
        if chi_square > _CHI_SQUARE_THRESHOLD and subset.get_single_class() is None:
            segment_map = fit_method(method, subset).map
            segment_p = predict_sample(segment_map, subset)
            if _compute_chi_square(subset, segment_p) < chi_square / 2:
                maps_by_code[code] = segment_map
    return maps_by_code


def _compute_chi_square(sample: Sample, p: np.ndarray) -> float:
    """Compute the Hosmer-Lemeshow χ² statistic of `p`, in equal-frequency bins of the score.

    With more than two classes, use each row's top class, and bin by its probability in `p`.
    """
    sort_key, y, weight = sample.scores, sample.y, sample.weights.to_array()
    if not sample.is_binary:
        rows, top_class = np.arange(len(p)), sample.scores.argmax(axis=1)
        sort_key = p = p[rows, top_class]
        y = y == top_class if y.ndim == 1 else y[rows, top_class]
    inverse = np.unique(sort_key, return_inverse=True)[1]
    weight_sums = np.bincount(inverse, weight)
    midranks = weight_sums.cumsum() - weight_sums / 2
    bins = (midranks * (_CHI_SQUARE_BINS / weight_sums.sum())).astype(int)[inverse]
    # Weights may depend on the outcome, so weighted samples use the sandwich variance.
    squares = sample.weights.squares
    variance = weight * p * (1 - p) if squares is None else squares * (y - p) ** 2
    residual_sums = np.bincount(bins, weight * (y - p))
    # Adding 1 keeps one event in a bin with an expected count near 0 from being significant.
    return float((residual_sums**2 / (np.bincount(bins, variance) + 1)).sum())
