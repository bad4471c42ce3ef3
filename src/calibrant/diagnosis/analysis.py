"""Computation of a `Diagnosis` from a validated sample, including its segments and classes."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from calibrant.diagnosis.bins import ProbabilityBins, sort_by_probability
from calibrant.diagnosis.calibration_error import estimate_calibration_errors
from calibrant.diagnosis.classical_tests import run_hosmer_lemeshow_test, run_spiegelhalter_test
from calibrant.diagnosis.concordance import estimate_concordance
from calibrant.diagnosis.curve import CalibrationCurve
from calibrant.diagnosis.hidden_segments import find_hidden_segments
from calibrant.diagnosis.result import Diagnosis
from calibrant.diagnosis.significance import (
    apply_holm_correction,
    find_worst_probability_range,
    run_calibration_test,
)
from calibrant.diagnosis.statistics import (
    Pooled,
    compute_null_ece,
    estimate_auc,
    fit_random_effects,
)
from calibrant.diagnosis.thresholds import (
    LARGE_ERROR_FACTOR,
    sort_by_severity,
)
from calibrant.diagnosis.ties import TiedRuns, apply_rounding_correction
from calibrant.exceptions import InvalidInputError
from calibrant.formatting.follow_up import summarize_follow_up
from calibrant.formatting.tables import ProgressCallback
from calibrant.metrics.binary_views import map_one_vs_rest, to_top_label_sample
from calibrant.metrics.calibration_errors import compute_binary_ece
from calibrant.metrics.decomposition import compute_score_decomposition, fit_isotonic_per_class
from calibrant.numerics.blocks import BLOCK_SIZE, map_parallel
from calibrant.stats.calibration import CalibrationRegression, estimate_event_rates
from calibrant.stats.duplicates import group_duplicate_rows
from calibrant.stats.strata import StratifiedSample
from calibrant.stats.tolerance import (
    DEFAULT_TOLERANCE,
    SIGNIFICANCE_LEVEL,
    compute_max_logit_error,
    compute_probability_bounds,
)
from calibrant.validation.censoring import weight_for_censoring, weight_within_segments
from calibrant.validation.errors import check_integer_range, check_tolerance, format_option
from calibrant.validation.options import Label
from calibrant.validation.sample import Sample
from calibrant.validation.segment_layout import build_segment_layout

MAX_BANDS = 100


class DiagnosisOptions(NamedTuple):
    """The options of `diagnose` that do not describe the input."""

    tolerance: float = DEFAULT_TOLERANCE
    bands: int | None = None
    has_typed_columns: bool = True
    """False if every segment column is text, as in a file, so that its type says nothing."""

    def validate(self) -> None:
        """Raise an error if `tolerance` or `bands` is out of range."""
        check_tolerance(self.tolerance, allow_zero=False)
        if self.bands is not None:
            check_integer_range("bands", self.bands, 0, MAX_BANDS)


def compute_diagnosis(
    sample: Sample, options: DiagnosisOptions, progress: ProgressCallback = lambda fraction: None
) -> Diagnosis:
    """Diagnose a `sample` of probabilities overall, in each segment and for each class."""
    options.validate()
    if sample.groups is not None and sample.groups.min() == sample.groups.max():
        raise InvalidInputError(
            f"{format_option('groups')} assigns every row to one group, but cluster-robust "
            "intervals need at least two; pass each row's customer, patient or centre, or omit it"
        )
    layout = build_segment_layout(
        sample, options.bands, has_typed_columns=options.has_typed_columns
    )
    class_names = [] if sample.is_binary else sample.classes.tolist()
    completed_diagnoses = []  # a list, because append is thread-safe

    def diagnose_subset(subset: Sample, parent: StratifiedSample | None = None) -> Diagnosis:
        completed_diagnoses.append(
            result := _diagnose_binary_sample(subset, options.tolerance, parent)
        )
        progress(len(completed_diagnoses) / (len(layout.row_indices) + len(class_names)))
        return result

    top_label_sample = group_duplicate_rows(replace(to_top_label_sample(sample), segments=None))
    overall_sample = top_label_sample
    if layout.row_indices:
        overall_sample = weight_within_segments(top_label_sample, layout.row_indices.values())
    diagnosis = replace(
        _diagnose_binary_sample(overall_sample, options.tolerance),
        n_classes=len(sample.classes),
        sha256=hash_sample(sample),
        dropped_rows=sample.metadata.dropped_rows,
        repeats=top_label_sample.metadata.has_inferred_groups,
    )
    if layout.row_indices:
        parent = StratifiedSample(top_label_sample)
        segments = assign_adjusted_p_values(
            [
                diagnose_subset(top_label_sample.take(indices), parent)
                for indices in layout.row_indices.values()
            ],
            list(layout.row_indices),
        )
        pooled = _combine_segment_ratios(diagnosis, segments)
        disjoint_segments, hidden_segments = find_hidden_segments(
            top_label_sample,
            layout,
            diagnosis,
            segments,
            lambda subset: _diagnose_binary_sample(subset, options.tolerance, parent),
        )
        segments = [
            replace(segment, n_classes=diagnosis.n_classes)
            for segment in (*disjoint_segments, *hidden_segments)
        ]
        diagnosis = replace(
            diagnosis,
            segments=tuple(segments if layout.is_ordered else sort_by_severity(segments)),
            ordered=layout.is_ordered,
            banded=layout.is_banded,
            pooled=pooled,
        )
    if sample.is_binary:
        return diagnosis
    isotonic_fits = fit_isotonic_per_class(sample)
    class_diagnoses = map_one_vs_rest(
        diagnose_subset, replace(sample, groups=top_label_sample.groups)
    )
    classes = assign_adjusted_p_values(class_diagnoses, class_names)
    return replace(
        diagnosis,
        log_loss=compute_score_decomposition(sample, isotonic_fits, "log"),
        brier=compute_score_decomposition(sample, isotonic_fits, "brier"),
        classes=tuple(sort_by_severity(classes)),
    )


def assign_adjusted_p_values(
    diagnoses: Sequence[Diagnosis], names: Sequence[Label]
) -> list[Diagnosis]:
    """Return copies of `diagnoses` with their `names` and Holm-adjusted p-values set."""
    p_values = apply_holm_correction(np.array([result.p_value for result in diagnoses])).tolist()
    return [
        replace(diagnosis, name=name, adjusted_p_value=p_value)
        for diagnosis, name, p_value in zip(diagnoses, names, p_values, strict=True)
    ]


def _combine_segment_ratios(overall: Diagnosis, segments: Sequence[Diagnosis]) -> Pooled | None:
    """Run a random-effects meta-analysis of the O/E ratios of `segments`."""
    observed, expected, size = np.array(
        [[segment.observed, segment.predicted, segment.effective_rows] for segment in segments]
    ).T
    rate_variance = overall.observed * (1 - overall.observed) / overall.effective_rows
    return fit_random_effects(
        observed, expected, size, min_variance=rate_variance / max(overall.predicted**2, 1e-200)
    )


def _compute_ici_tolerance(
    bins: ProbabilityBins, tolerance: float, rate: np.ndarray | None = None
) -> float:
    """Compute the ICI of errors at the limit of `tolerance`, each in the direction of `rate`."""
    lower, upper = compute_probability_bounds(bins.logits, compute_max_logit_error(tolerance))
    gaps = (upper - lower) / 2 if rate is None else np.where(rate > bins.p, upper, lower) - bins.p
    return float(bins.proportion @ (np.abs(gaps) * ~bins.is_zero_or_one))


def _correct_rounding(bins: ProbabilityBins) -> ProbabilityBins:
    if not bins.has_impossible_outcome:
        return bins
    return apply_rounding_correction(bins, _compute_ici_tolerance(bins, DEFAULT_TOLERANCE))


def fit_calibration_curve(bins: ProbabilityBins) -> CalibrationCurve:
    """Fit the calibration curve of diagnoses and plots, after correcting `bins` for rounding."""
    return CalibrationCurve.from_bins(_correct_rounding(bins))


@np.errstate(under="ignore")
def _diagnose_binary_sample(
    sample: Sample, tolerance: float, parent: StratifiedSample | None = None
) -> Diagnosis:
    """Compute every statistic of a binary `sample`, which may be a segment of `parent`."""
    if parent is not None:  # a segment may have its own censoring and timing of events
        sample = weight_for_censoring(sample)
    data, follow_up = sort_by_probability(sample, parent), summarize_follow_up(sample)
    sorted_sample, bins = data.sample, ProbabilityBins.from_sample(data)
    ties = TiedRuns.from_sample(sorted_sample)
    isotonic_fits = fit_isotonic_per_class(sorted_sample)
    curve, max_logit_error = fit_calibration_curve(bins), compute_max_logit_error(tolerance)
    stretch = find_worst_probability_range(curve.bins, LARGE_ERROR_FACTOR * max_logit_error)
    refined_bins = _correct_rounding(bins if ties is None else ties.split_bins(data, bins))
    errors = estimate_calibration_errors(curve, refined_bins, stretch)
    global_p_value, log_odds_error = run_calibration_test(curve, data, bins.count_rows(data))
    p_value = min(global_p_value, errors.p_value, 1.0 if stretch is None else stretch.p_value)
    ici_tolerance = _compute_ici_tolerance(curve.bins, tolerance, curve.rate)
    if stretch is None and p_value < SIGNIFICANCE_LEVEL and errors.ici.value <= ici_tolerance:
        stretch = find_worst_probability_range(curve.bins, max_logit_error)
    regression, rates = CalibrationRegression(data), estimate_event_rates(data)
    (slope,), (joint_intercept,) = regression.estimate_slopes(
        curve.get_line_coefficients() if curve.fits else None
    )
    counts, groups, steps = sample.weights.counts, sample.groups, data.time_steps
    events = sorted_sample.y.sum() if counts is None else (counts * sample.y).sum()
    return Diagnosis(
        rows=int(sample.weights.observation_count),
        events=float(events if follow_up is None else follow_up.events),
        n_classes=2,
        n_groups=None if groups is None else int(np.count_nonzero(np.bincount(groups))),
        n_times=None if steps is None else int(steps.max()) + 1,
        effective_rows=rates.effective_size.item(),
        weighted=data.uncensored.sample.weights.has_importance,
        predicted=rates.expected.item(),
        observed=rates.observed.item(),
        log_loss=compute_score_decomposition(sorted_sample, isotonic_fits, "log"),
        brier=compute_score_decomposition(sorted_sample, isotonic_fits, "brier"),
        auc=estimate_auc(data, bins, ties),
        concordance=estimate_concordance(data),
        observed_expected=rates.compute_ratios()[0],
        intercept=regression.estimate_intercepts(curve.compute_mean_shift())[0],
        slope=slope,
        joint_intercept=joint_intercept,
        # The interval is asymptotic, so it may exclude 0 only if the test is significant.
        ici=errors.ici if p_value < SIGNIFICANCE_LEVEL else errors.ici._replace(low=0.0),
        smooth_ici=errors.smooth_ici,
        e50=errors.e50,
        e90=errors.e90,
        emax=max(
            errors.emax, 0.0 if stretch is None else abs(stretch.observed - stretch.predicted)
        ),
        ece=compute_binary_ece(sample),
        ece_by_chance=compute_null_ece(bins),
        p_value=p_value,
        spiegelhalter=run_spiegelhalter_test(data),
        hosmer_lemeshow=run_hosmer_lemeshow_test(data),
        log_odds_error=max(log_odds_error, errors.residual_std),
        stretch=stretch,
        tolerance=ici_tolerance,
        odds_tolerance=float(tolerance),
        impossible=bins.has_impossible_outcome,
        curve=curve,
        follow_up=follow_up,
    )


def hash_sample(sample: Sample) -> str:
    """Compute the SHA-256 of the scores, labels, weights, counts, groups, segments and times."""
    y = sample.y.astype(np.uint8) if sample.is_binary and sample.y.dtype.kind != "f" else sample.y
    codes = None if sample.segments is None else sample.segments.codes
    arrays = [sample.scores, y, sample.weights.values, sample.weights.counts, sample.groups, codes]
    arrays += [] if sample.times is None else [sample.times]
    if sample.follow_up is not None:
        arrays += [sample.follow_up.duration, sample.follow_up.status]

    def hash_array(array: np.ndarray | None) -> bytes:
        return hashlib.sha256(b"" if array is None else np.ascontiguousarray(array).data).digest()

    digests = (
        map_parallel(hash_array, arrays) if len(sample) > BLOCK_SIZE else map(hash_array, arrays)
    )
    return hashlib.sha256(b"".join(digests)).hexdigest()
