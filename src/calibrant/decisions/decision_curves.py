"""Decision curve analysis: the net benefit of a model against treating all or no cases."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import groupby
from typing import overload

import numpy as np
from scipy.special import ndtri

from calibrant.decisions.common import (
    check_binary_sample,
    format_exact_percent,
    round_converted_percentages,
)
from calibrant.decisions.net_benefit import Band, NetBenefitEstimator
from calibrant.exceptions import InvalidInputError, InvalidParameterError
from calibrant.formatting.docstrings import fill_docstring
from calibrant.formatting.follow_up import summarize_follow_up
from calibrant.formatting.result import TableResult, to_jsonable
from calibrant.formatting.tables import TextTable
from calibrant.formatting.values import (
    format_estimate,
    format_fixed,
    format_label,
    format_percent,
    format_significant,
)
from calibrant.runtime.document import JsonValue
from calibrant.stats.intervals import Z_CRITICAL_95, Estimate
from calibrant.validation.censoring import remove_censoring_weights, weight_for_models
from calibrant.validation.containers import ArrayLike, as_float_parameter, squeeze_column
from calibrant.validation.errors import format_value
from calibrant.validation.options import Label, ScaleOption
from calibrant.validation.sample import Sample
from calibrant.validation.validators import (
    AggregatedInput,
    validate_evaluation_input,
    validate_model_inputs,
)

MAX_THRESHOLDS = 10_000
_MAX_TABLE_ROWS = 20
_UNIT_NOTE = "Net benefit is true positives per 100 cases, less false ones at the threshold's odds."

type Thresholds = float | ArrayLike | None


@dataclass(frozen=True, eq=False, repr=False)
class DecisionCurve(TableResult):
    """The result of `decision_curve`. Each array has one entry per threshold.

    Attributes
    ----------
    thresholds : ndarray
    net_benefit, low, high : ndarray
        The net benefit of treating the cases with p ≥ threshold, and its pointwise 95% interval.
    treat_all, treat_none : ndarray
        The net benefits of the two default strategies.
    gain : Band
        The net benefit minus that of the better default strategy, as arrays ``value``, ``low``
        and ``high``.
    treated : ndarray
        The proportion of the cases that the model treats.
    verdict : str
    table : TextTable
    follow_up : FollowUpSummary or None
        The numbers of subjects by status, if `y` is a `TimeToEvent`.
    dropped_rows : mapping
        The number of input rows that were left out, by reason.

    Examples
    --------
    >>> import calibrant as cb
    >>> curve = cb.decision_curve([0, 0, 1, 1], [0.1, 0.4, 0.35, 0.8], [0.2, 0.5])
    >>> curve.treat_all, curve.gain.value
    (array([0.375, 0.   ]), array([0.0625, 0.25  ]))
    """

    thresholds: np.ndarray
    net_benefit: np.ndarray
    low: np.ndarray
    high: np.ndarray
    treat_all: np.ndarray
    treat_none: np.ndarray
    gain: Band
    treated: np.ndarray

    def _format_conclusion(self) -> str:
        return self._format_verdict("the model")

    def _format_verdict(self, model_name: str) -> str:
        gain_ranges, loss_ranges = _format_significant_ranges(self.thresholds, self.gain)
        defaults = "both treating all and treating none"
        caveat = f" It does worse than one of them at {loss_ranges}." if loss_ranges else ""
        if not gain_ranges:
            return f"At no threshold is {model_name} shown to beat {defaults}.{caveat}"
        return f"Acting on {model_name} beats {defaults} at {gain_ranges}.{caveat}"

    @property
    def table(self) -> TextTable:
        """One row per threshold, subsampled if there are more than 20."""
        indices, note = _select_table_rows(self.thresholds)
        rows = [
            [
                format_exact_percent(self.thresholds[i]),
                format_percent(self.treated[i]),
                _format_band_entry(Band(self.net_benefit, self.low, self.high), i),
                _format_per_100(self.treat_all[i]),
                _format_band_entry(self.gain, i),
            ]
            for i in indices
        ]
        header = ["Threshold", "Treated", "Net benefit", "Treat all", "Gain"]
        gain_note = "The gain is over the better of treating all and treating none, which gives 0."
        return TextTable(header, rows, f"{_UNIT_NOTE} {gain_note} {note}")

    def to_dict(self) -> dict[str, JsonValue]:
        return to_jsonable(
            {
                "verdict": self.verdict,
                "dropped_rows": self.dropped_rows,
                "follow_up": self.follow_up,
                "thresholds": self.thresholds,
                "net_benefit": self.net_benefit,
                "low": self.low,
                "high": self.high,
                "treat_all": self.treat_all,
                "treat_none": self.treat_none,
                "gain": _to_band_dict(self.gain),
                "treated": self.treated,
            }
        )


@dataclass(frozen=True, eq=False, repr=False)
class DecisionCurves(TableResult):
    """The result of `decision_curve` for several models. Index it by model name.

    Attributes
    ----------
    models : dict of DecisionCurve
    differences : dict of Band
        Each model's net benefit minus that of the first model, with a paired 95% interval.
    thresholds : ndarray
    net_benefit : ndarray of shape (models, thresholds)
    verdict : str
    table : TextTable
    follow_up : FollowUpSummary or None
        The numbers of subjects by status, if `y` is a `TimeToEvent`.
    dropped_rows : mapping
        The number of input rows that were left out, by reason.

    Examples
    --------
    >>> import calibrant as cb
    >>> result = cb.decision_curve([0, 1], {"old": [0.3, 0.3], "new": [0.1, 0.9]}, [0.2])
    >>> result["new"].net_benefit, result.differences["new"].value
    (array([0.5]), array([0.125]))
    """

    models: dict[Label, DecisionCurve]
    differences: dict[Label, Band]

    def __getitem__(self, name: Label) -> DecisionCurve:
        return self.models[name]

    @property
    def thresholds(self) -> np.ndarray:
        """The thresholds, which all models share."""
        return next(iter(self.models.values())).thresholds

    @property
    def net_benefit(self) -> np.ndarray:
        """The net benefits, with one row per model."""
        return np.array([curve.net_benefit for curve in self.models.values()])

    def _format_conclusion(self) -> str:
        sentences = [
            curve._format_verdict(format_label(name)) for name, curve in self.models.items()
        ]
        baseline_name = format_label(next(iter(self.models)))
        for name, difference in self.differences.items():
            clauses = [
                f"{comparison} net benefit at {ranges}"
                for comparison, ranges in zip(
                    ("more", "less"),
                    _format_significant_ranges(self.thresholds, difference),
                    strict=True,
                )
                if ranges
            ]
            finding = ", and ".join(clauses) or "no clear difference at any threshold"
            sentences.append(f"Against {baseline_name}, {format_label(name)} gives {finding}.")
        return " ".join(sentences)

    @property
    def table(self) -> TextTable:
        """One row per threshold, subsampled if there are more than 20."""
        indices, note = _select_table_rows(self.thresholds)
        baseline_name, curve = next(iter(self.models.items()))
        header = ["Threshold", "Treat all", *map(format_label, self.models)]
        header += [
            f"{format_label(name)} - {format_label(baseline_name)}" for name in self.differences
        ]
        rows = [
            [
                format_exact_percent(self.thresholds[i]),
                *map(_format_per_100, [curve.treat_all[i], *self.net_benefit[:, i]]),
                *(_format_band_entry(difference, i) for difference in self.differences.values()),
            ]
            for i in indices
        ]
        return TextTable(header, rows, f"{_UNIT_NOTE} Treating none gives 0. {note}")

    def to_dict(self) -> dict[str, JsonValue]:
        return to_jsonable(
            {
                "verdict": self.verdict,
                "dropped_rows": self.dropped_rows,
                "follow_up": self.follow_up,
                "models": {str(name): curve for name, curve in self.models.items()},
                "differences": {
                    str(name): _to_band_dict(band) for name, band in self.differences.items()
                },
            }
        )


def _to_band_dict(band: Band) -> dict[str, np.ndarray]:
    return {"value": band.value, "low": band.low, "high": band.high}


def _format_per_100(net_benefit: float) -> str:
    """Format `net_benefit` per 100 cases."""
    value = 100 * net_benefit
    return format_significant(value, 2) if abs(net_benefit) < 1e-3 else format_fixed(value)


def _format_band_entry(band: Band, index: int) -> str:
    return format_estimate(Estimate(*(float(array[index]) for array in band)), _format_per_100)


def _select_table_rows(thresholds: np.ndarray) -> tuple[range, str]:
    """Return the indices of the `thresholds` to display, and the end of the table's note."""
    note = "Each 95% interval is for its own threshold; the verdict allows for them all."
    if len(thresholds) <= _MAX_TABLE_ROWS:
        return range(len(thresholds)), note
    step = 5 * -(-len(thresholds) // (5 * _MAX_TABLE_ROWS))
    return range(step - 1, len(thresholds), step), f"{note} One in {step} is shown."


def _format_significant_ranges(thresholds: np.ndarray, gain: Band) -> tuple[str, str]:
    """Format the threshold ranges where `gain` is significantly positive, and negative.

    The intervals are widened by a Bonferroni correction for the number of distinct thresholds.
    """
    unique_thresholds, indices = np.unique(thresholds, return_index=True)

    def format_ranges(mask: np.ndarray) -> str:
        pairs = zip(mask[indices], unique_thresholds, strict=True)
        runs = [
            [format_exact_percent(threshold) for _, threshold in run]
            for is_significant, run in groupby(pairs, lambda pair: pair[0])
            if is_significant
        ]
        ranges = [run[0] if len(run) == 1 else f"{run[0]} to {run[-1]}" for run in runs]
        noun = "a threshold" if mask[indices].sum() == 1 else "thresholds"
        return f"{noun} of {', '.join(ranges)}" if ranges else ""

    factor = -ndtri(0.025 / len(unique_thresholds)) / Z_CRITICAL_95
    low, high = (gain.value + factor * (bound - gain.value) for bound in (gain.low, gain.high))
    return format_ranges(low > 0), format_ranges(high < 0)


@overload
def decision_curve(
    y: ArrayLike | AggregatedInput,
    p: ArrayLike | None = ...,
    thresholds: Thresholds = ...,
    *,
    sample_weight: ArrayLike | None = ...,
    counts: ArrayLike | None = ...,
    groups: ArrayLike | None = ...,
    scale: ScaleOption = ...,
    pos_label: Label = ...,
    classes: ArrayLike | None = ...,
) -> DecisionCurve: ...


@overload
def decision_curve[Name: Label](
    y: ArrayLike,
    p: Mapping[Name, ArrayLike],
    thresholds: Thresholds = ...,
    *,
    sample_weight: ArrayLike | None = ...,
    counts: ArrayLike | None = ...,
    groups: ArrayLike | None = ...,
    scale: ScaleOption = ...,
    pos_label: Label = ...,
    classes: ArrayLike | None = ...,
) -> DecisionCurves: ...


@fill_docstring
def decision_curve[Name: Label](
    y: ArrayLike | AggregatedInput,
    p: ArrayLike | Mapping[Name, ArrayLike] | None = None,
    thresholds: Thresholds = None,
    *,
    sample_weight: ArrayLike | None = None,
    counts: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    scale: ScaleOption = "probability",
    pos_label: Label = None,
    classes: ArrayLike | None = None,
) -> DecisionCurve | DecisionCurves:
    """Compute the net benefit of a model, of treating all cases and of treating none.

    At a threshold t, the cases with p ≥ t are treated, and the net benefit is
    (true positives − false positives × t / (1 − t)) / n (decision curve analysis: Vickers and
    Elkin, 2006, doi:10.1177/0272989X06295361). To compare models, pass `p` as a dict that maps
    each model's name to its probabilities.

    Parameters
    ----------
    {y, p}
    thresholds : float or array-like, optional
        Threshold probabilities in [0, 1), regardless of `scale`. The default is a grid with a step
        of 1%, or a smaller step if the event is rare.
    {sample_weight}
    {counts}
    {dependent groups}
    {scale of p}
    {pos_label, classes}

    Returns
    -------
    DecisionCurve, or DecisionCurves for a dict

    Examples
    --------
    >>> decision_curve([0, 0, 1, 1], [0.1, 0.4, 0.35, 0.8], [0.2, 0.5]).net_benefit
    array([0.4375, 0.25  ])
    """

    def validate_model(p: ArrayLike | None) -> Sample:
        return validate_evaluation_input(y, p, sample_weight, counts, pos_label, classes, scale)

    if not isinstance(p, Mapping):
        return compute_decision_curve(validate_model(p).with_groups(groups), thresholds)
    if not p:
        raise InvalidInputError("p is an empty dict; pass a name and probabilities for each model")
    samples = validate_model_inputs(y, p, validate_model)
    baseline_name = next(iter(samples))
    samples[baseline_name] = samples[baseline_name].with_groups(groups)
    return compute_decision_curves(samples, thresholds)


def compute_decision_curve(sample: Sample, thresholds: Thresholds = None) -> DecisionCurve:
    """Compute the decision curve of a validated sample of probabilities."""
    check_binary_sample(sample, "a decision curve")
    p = round_converted_percentages(sample)
    return _build_curve(NetBenefitEstimator(sample, p, _validate_thresholds(thresholds, sample)))


def compute_decision_curves[Name: Label](
    samples: Mapping[Name, Sample], thresholds: Thresholds = None
) -> DecisionCurves:
    """Compute the decision curves of several models on the same rows.

    The first of `samples` is the baseline, and supplies the weights and the groups.
    """
    (baseline_name, baseline_sample), *_ = samples.items()
    for name, sample in samples.items():
        check_binary_sample(sample, "a decision curve")
        if sample.follow_up is None and not np.array_equal(sample.y, baseline_sample.y):
            raise InvalidInputError(
                f"models {format_value(baseline_name)} and {format_value(name)} have different "
                "positive classes; pass each model's probability of the same event"
            )
    baseline_sample = weight_for_models(baseline_sample, [x.scores for x in samples.values()])
    threshold_array = _validate_thresholds(thresholds, baseline_sample)
    estimators = {
        name: NetBenefitEstimator(
            baseline_sample, round_converted_percentages(sample), threshold_array
        )
        for name, sample in samples.items()
    }
    return DecisionCurves(
        models={name: _build_curve(estimator) for name, estimator in estimators.items()},
        differences={
            name: estimator.compare_to_policy(estimators[baseline_name].model_policy)
            for name, estimator in list(estimators.items())[1:]
        },
        dropped_rows=baseline_sample.metadata.dropped_rows,
        follow_up=summarize_follow_up(baseline_sample),
    )


def _build_curve(estimator: NetBenefitEstimator) -> DecisionCurve:
    net_benefit = estimator.compare_to_treat_none()
    policy = estimator.model_policy
    if estimator.sample.censoring is not None:  # who is treated is known, even if censored
        sample = remove_censoring_weights(estimator.sample)
        policy = NetBenefitEstimator(sample, policy.p, estimator.thresholds).model_policy
    treated_weight = policy.treated_weights[:2].sum(axis=0)
    return DecisionCurve(
        estimator.thresholds,
        *net_benefit,
        treat_all=estimator.compute_net_benefit(estimator.treat_all),
        treat_none=np.zeros(len(estimator.thresholds)),
        gain=Band(*np.minimum(net_benefit, estimator.compare_to_treat_all())),
        treated=(treated_weight / estimator.sample.total_weight).clip(0, 1),
        dropped_rows=estimator.sample.metadata.dropped_rows,
        follow_up=summarize_follow_up(estimator.sample),
    )


def _validate_thresholds(thresholds: Thresholds, sample: Sample) -> np.ndarray:
    """Convert `thresholds` to a 1-D float64 array in [0, 1), or return the default grid."""
    if thresholds is None:
        return _build_default_thresholds(sample.class_totals[1] / sample.total_weight)
    expected = "probabilities such as [0.05, 0.1], or None for the default grid"
    values = squeeze_column(as_float_parameter(thresholds, "thresholds", expected))
    if values.ndim != 1 or not 0 < len(values) <= MAX_THRESHOLDS:
        raise InvalidParameterError(
            f"thresholds has shape {values.shape}; pass a list of 1 to {MAX_THRESHOLDS:,} "
            "probabilities"
        )
    if (is_invalid := ~((values >= 0) & (values < 1))).any():
        raise InvalidParameterError(
            f"thresholds contains {format_value(values[is_invalid][0])}; expected probabilities "
            "in [0, 1), such as 0.05 for 5%"
        )
    return values


def _build_default_thresholds(event_rate: float) -> np.ndarray:
    """Build a grid with at least three round steps below `event_rate`, where the gain peaks."""
    denominators = (digit * 10**exponent for exponent in range(2, 10) for digit in (1, 2, 5))
    denominator = next((value for value in denominators if value * event_rate >= 3), 100)
    return np.arange(1, 51 if event_rate < 0.15 else 100) / denominator
