"""The default method, and the one-sentence description of the map that it fits."""

from dataclasses import dataclass
from itertools import groupby

import numpy as np
from scipy.special import expit

from calibrant.exceptions import NotApplicableError
from calibrant.maps import AdjustedSoftmaxMap, CalibrationMap, LogitSpline
from calibrant.maps.adjusted_softmax import compute_relative_logits
from calibrant.methods.base import CalibrationMethod
from calibrant.methods.binary.aggregation import AggregatedScores
from calibrant.methods.binary.model_averaging import compute_model_average
from calibrant.methods.binary.monotone_curve import build_monotone_curve
from calibrant.methods.multiclass.default_model import fit_multiclass_default
from calibrant.methods.multiclass.pilot_fit import PilotFit
from calibrant.numerics.arrays import cast_like, logit, softmax
from calibrant.numerics.blocks import add_tuples, reduce_blocks
from calibrant.validation.errors import check_choice, format_option, format_value
from calibrant.validation.masks import apply_class_mask
from calibrant.validation.sample import Sample

# A description omits changes below these thresholds.
MIN_REPORTED_LOGIT_CHANGE = 0.15  # 0.5 to 0.54, or 0.010 to 0.0116
MIN_REPORTED_ROW_PROPORTION = 0.05  # for a range of binary scores
MIN_REPORTED_CLASS_SHIFT = 0.02  # proportion of probability, or of rows, that changes class
UNCHANGED_DESCRIPTION = "the scores show little miscalibration, and are left nearly as they were"


@dataclass(eq=False, repr=False)
class AutoMethod(CalibrationMethod):
    """The default method, which docs/default.md describes.

    Two classes use Bayesian model averaging of logistic models. More classes use temperature
    scaling plus terms that are shrunk by empirical Bayes.
    """

    name = "auto"
    maps = (LogitSpline, AdjustedSoftmaxMap)
    max_device_columns = 2

    keep_top_class: bool = False

    def _check_options(self) -> None:
        check_choice("keep_top_class", self.keep_top_class, (True, False))

    def _fit_with_description(self, sample: Sample) -> tuple[CalibrationMap, str]:
        if not sample.is_binary:
            pilot = PilotFit.from_sample(sample)
            softmax_map = fit_multiclass_default(pilot, self.keep_top_class)
            return softmax_map, describe_multiclass_map(softmax_map, pilot)
        if self.keep_top_class and sample.scale.is_ranking_only:
            raise NotApplicableError(
                "keep_top_class=True needs probabilities or logits, but the scores have "
                f"{format_option('scale', 'score')}; pass {format_option('scale', 'logit')} if "
                "they are logits"
            )
        bins = AggregatedScores.from_sample(sample)
        curve = build_monotone_curve(
            bins, compute_model_average(bins), keep_top_class=self.keep_top_class
        )
        return curve, describe_binary_map(curve, bins)

    @property
    def _is_top_class_preserved(self) -> bool:
        return self.keep_top_class


def describe_binary_map(curve: LogitSpline, bins: AggregatedScores) -> str:
    """Describe how `curve` changes the scores in `bins`.

    For example: "the scores were overconfident from 0.8 up (0.95 becomes 0.86)".
    """
    output_logits = np.interp(bins.z, curve.knots, curve.values)
    input_p = np.select([bins.z == bound for bound in bins.clip_bounds], [0, 1], expit(bins.z))
    is_decreasing = curve.values[-1] < curve.values[0]

    def format_example(index: int) -> str:
        is_ranking = bins.scale.is_ranking_only
        score = f"{bins.z[index]:.6g}" if is_ranking else _format_probability(input_p[index])
        return f"{score} becomes {_format_probability(expit(output_logits[index]))}"

    if bins.scale.is_ranking_only or is_decreasing:
        indices = bins.quantile_rank.searchsorted([0.05, 0.95]).clip(0, len(bins.z) - 1).tolist()
        trend = "less" if is_decreasing else "more"
        examples = " and ".join(dict.fromkeys(map(format_example, indices)))
        return f"higher scores make the positive class {trend} likely: {examples}"

    logit_change = output_logits - bins.z
    change_sign = np.sign(logit_change) * (np.abs(logit_change) > MIN_REPORTED_LOGIT_CHANGE)
    # Laplace smoothing shrinks extreme scores by about this much even if they are calibrated.
    smoothing = np.where(logit_change > 0, bins.prevalence, 1 - bins.prevalence) / bins.counts.sum()
    is_within_smoothing = np.abs(expit(output_logits) - input_p) < 2 * smoothing
    change_sign[is_within_smoothing & (logit_change * bins.z < 0)] = 0
    runs = [list(run) for sign, run in groupby(range(len(bins.z)), change_sign.__getitem__) if sign]
    phrases = []
    for run in (run for run in runs if bins.proportion[run].sum() >= MIN_REPORTED_ROW_PROPORTION):
        ranks = bins.quantile_rank[run]
        median_index = run[int(ranks.searchsorted(ranks[[0, -1]].mean()))]
        error_type = "too high" if logit_change[median_index] < 0 else "too low"
        # Over- and underconfidence are defined only for a range on one side of p = 0.5.
        if (bins.z[run[0]] > 0 or bins.z[run[-1]] < 0) and len(run) < len(bins.z):
            error_type = _format_confidence(logit_change[median_index] * bins.z[median_index] < 0)
        low, high = _format_probability(input_p[run[0]]), _format_probability(input_p[run[-1]])
        score_range = {
            (True, True): "throughout",
            (True, False): f"up to {high}",
            (False, True): f"from {low} up",
            (False, False): f"from {low} to {high}",
        }[run[0] == 0, run[-1] == len(bins.z) - 1]
        phrases.append(
            f"{error_type} {f'at {low}' if low == high else score_range} "
            f"({format_example(median_index)})"
        )
    return "the scores were " + "; ".join(phrases) if phrases else UNCHANGED_DESCRIPTION


def describe_multiclass_map(softmax_map: AdjustedSoftmaxMap, pilot: PilotFit) -> str:
    """Describe how `softmax_map` changes the confidence, class proportions and predicted classes.

    For example: "the scores were overconfident (the top class's mean probability of 0.93 becomes
    0.81)". The means are over ``pilot.sample``.
    """
    sample = pilot.sample

    def compute_means(x: np.ndarray, weight: np.ndarray) -> tuple[np.ndarray, ...]:
        input_p = softmax(compute_relative_logits(x, sample.scale, -60.0, pilot.use_float32))
        output_p = softmax_map.compute_probabilities(x, pilot.use_float32)
        if sample.class_mask is not None:
            output_p = apply_class_mask(output_p, sample.mask_rule.find_masked(x, sample.scale))
        normalized_weight = cast_like(weight / sample.total_weight, output_p)
        max_p = input_p.max(axis=1)
        is_top = input_p == max_p[:, None]
        confidence = np.column_stack([max_p, (output_p * is_top).sum(axis=1) / is_top.sum(axis=1)])
        total_variation = np.abs(output_p - input_p).sum(axis=1) / 2
        is_top_changed = ~is_top[np.arange(len(x)), output_p.argmax(axis=1)]
        statistics = confidence, input_p, output_p, total_variation, is_top_changed
        return tuple(normalized_weight @ values for values in statistics)

    confidence, input_mean, output_mean, total_variation, top_change_rate = reduce_blocks(
        compute_means, sample.scores, sample.weights.values, combine=add_tuples
    )
    phrases = []
    if (
        abs(np.diff(logit(confidence))[0]) > MIN_REPORTED_LOGIT_CHANGE
        and np.ptp(confidence) > MIN_REPORTED_CLASS_SHIFT / 2
    ):
        phrases.append(
            f"the scores were {_format_confidence(confidence[1] < confidence[0])} (the top class's "
            f"mean probability of {confidence[0]:.2f} becomes {confidence[1]:.2f})"
        )
    class_index = int(np.abs(output_mean - input_mean).argmax())
    old_mean, new_mean = input_mean[class_index], output_mean[class_index]
    if (
        abs(new_mean - old_mean) > MIN_REPORTED_CLASS_SHIFT
        and abs(logit(new_mean) - logit(old_mean)) > MIN_REPORTED_LOGIT_CHANGE
    ):
        phrases.append(
            f"class {format_value(sample.classes[class_index])} was given too "
            f"{'little' if new_mean > old_mean else 'much'} "
            f"(its share of {old_mean:.1%} becomes {new_mean:.1%})"
        )
    if not phrases and total_variation < 2 * MIN_REPORTED_CLASS_SHIFT:
        return UNCHANGED_DESCRIPTION
    phrases = phrases or [f"{total_variation:.0%} of the probability moves between classes"]
    if top_change_rate >= MIN_REPORTED_CLASS_SHIFT:
        phrases.append(f"the predicted class changes in {top_change_rate:.0%} of the rows")
    return "; ".join(phrases)


def _format_confidence(is_overconfident: bool) -> str:
    return "overconfident" if is_overconfident else "underconfident"


def _format_probability(p: float) -> str:
    """Format `p` with two significant digits of `p` or, above 0.99, of 1 − `p`."""
    if p <= 0.99:
        return f"{p:.2g}"
    decimals = min(12, 1 - int(np.floor(np.log10(max(1 - p, 1e-13)))))
    return f"{p:.{decimals}f}".rstrip("0").rstrip(".")
