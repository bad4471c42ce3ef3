"""The sample size for validating a model's probabilities, by the criteria of Riley et al."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real

import numpy as np
from scipy.special import logit

from calibrant.decisions.common import check_binary_sample
from calibrant.exceptions import InvalidInputError, InvalidParameterError
from calibrant.formatting.docstrings import fill_docstring
from calibrant.formatting.result import Serializable, TableResult, to_jsonable
from calibrant.formatting.tables import TextTable
from calibrant.formatting.values import format_count, format_percent, format_significant
from calibrant.runtime.document import JsonValue
from calibrant.stats.intervals import Z_CRITICAL_95
from calibrant.validation.containers import ArrayLike
from calibrant.validation.errors import format_option, format_value
from calibrant.validation.options import CLI_MODE, ScaleOption
from calibrant.validation.sample import Sample
from calibrant.validation.unlabeled import validate_unlabeled_input
from calibrant.validation.validators import (
    AggregatedInput,
    InputOptions,
    require_probabilistic_scale,
)

_CRITERION_TITLES = {"oe": "Observed / expected", "slope": "Calibration slope", "auc": "AUC"}
_CRITERION_PHRASES = {"oe": "observed / expected", "slope": "the slope", "auc": "the AUC"}


@dataclass(frozen=True)
class SampleSizeCriterion(Serializable):
    """The sample size at which one statistic of a `SampleSizePlan` reaches its precision.

    Attributes
    ----------
    expected_value : float
        The value of the statistic if the model is calibrated.
    width : float
        The target width of its 95% interval.
    row_count : int
        The minimum number of rows.
    event_count : float
        The expected number of events in those rows.

    Examples
    --------
    >>> criterion = plan_sample_size([0.1, 0.3, 0.5]).criteria["oe"]
    >>> criterion.row_count, round(criterion.event_count)
    (900, 270)
    """

    expected_value: float
    width: float
    row_count: int
    event_count: float

    def to_dict(self) -> dict[str, JsonValue]:
        return to_jsonable(
            {
                "expected_value": self.expected_value,
                "width": self.width,
                "row_count": self.row_count,
                "event_count": self.event_count,
            }
        )


@dataclass(frozen=True, repr=False)
class SampleSizePlan(TableResult):
    """The result of `plan_sample_size`.

    Attributes
    ----------
    row_count : int
        The minimum number of rows that meets every criterion.
    event_count : float
        The expected number of events in those rows.
    binding_criterion : {"oe", "slope", "auc"}
        The criterion that needs the most rows.
    criteria : mapping of str to SampleSizeCriterion
        The criteria whose width is not None, by those names.
    input_row_count : int
        The number of observations in the input.
    weighted : bool
        Whether the sample sizes account for importance weights.
    verdict : str
    table : TextTable
    dropped_rows : mapping
        The number of input rows that were left out, by reason.

    Examples
    --------
    >>> plan = plan_sample_size([0.1, 0.3, 0.5], slope_width=None)
    >>> plan.binding_criterion, list(plan.criteria)
    ('oe', ['oe', 'auc'])
    """

    criteria: Mapping[str, SampleSizeCriterion]
    input_row_count: int
    weighted: bool

    @property
    def binding_criterion(self) -> str:
        """The name of the criterion that needs the most rows."""
        return max(self.criteria, key=lambda name: self.criteria[name].row_count)

    @property
    def row_count(self) -> int:
        """The minimum number of rows that meets every criterion."""
        return self.criteria[self.binding_criterion].row_count

    @property
    def event_count(self) -> float:
        """The expected number of events in `row_count` rows."""
        return self.criteria[self.binding_criterion].event_count

    def _format_conclusion(self) -> str:
        name, deficit = self.binding_criterion, self.row_count - self.input_row_count
        comparison = f"{format_count(deficit)} too few" if deficit > 0 else "enough"
        return (
            f"Validation needs at least {format_count(self.row_count, 'row')} with outcomes, with "
            f"about {format_count(round(self.event_count), 'event')} "
            f"({format_percent(self.event_count / self.row_count)}), to estimate "
            f"{_CRITERION_PHRASES[name]} with a 95% interval of width "
            f"{self.criteria[name].width:g}. The input has "
            f"{format_count(self.input_row_count, 'row')}, which is {comparison}."
        )

    @property
    def table(self) -> TextTable:
        """One row per criterion."""
        rows = [
            [
                _CRITERION_TITLES[name],
                format_significant(criterion.expected_value),
                f"{criterion.width:g}",
                format_count(criterion.row_count),
                format_count(round(criterion.event_count)),
            ]
            for name, criterion in self.criteria.items()
        ]
        note = (
            "The sizes are for a calibrated model, and for independent rows whose probabilities "
            f"{'and weights ' if self.weighted else ''}are distributed as in the input."
        )
        return TextTable(["Statistic", "Expected", "Interval width", "Rows", "Events"], rows, note)

    def to_dict(self) -> dict[str, JsonValue]:
        return to_jsonable(
            {
                "verdict": self.verdict,
                "dropped_rows": self.dropped_rows,
                "row_count": self.row_count,
                "event_count": self.event_count,
                "binding_criterion": self.binding_criterion,
                "criteria": self.criteria,
                "input_row_count": self.input_row_count,
                "weighted": self.weighted,
            }
        )


@fill_docstring
def plan_sample_size(
    p: ArrayLike | AggregatedInput,
    *,
    oe_width: float | None = 0.2,
    slope_width: float | None = 0.2,
    auc_width: float | None = 0.1,
    sample_weight: ArrayLike | None = None,
    counts: ArrayLike | None = None,
    scale: ScaleOption = "probability",
) -> SampleSizePlan:
    """Compute the number of rows needed to validate a model, before any outcome is known.

    The criteria are those of Riley et al. (2021), Statistics in Medicine 40:4230. The event rate
    and the AUC are their expected values if `p` is calibrated.

    Parameters
    ----------
    p : array-like of shape (n,) or (n, 2), or Summary
        The predicted probability of the event, for cases like those of the validation study. Of
        two unnamed columns, the second is for the event.
    oe_width, slope_width, auc_width : float or None, default 0.2, 0.2 and 0.1
        The target widths of the 95% intervals of observed / expected, the calibration slope and
        the AUC. None omits a criterion.
    sample_weight : array-like of shape (n,), optional
        Importance weights like those that the study will use, such as exposures.
    {counts}
    {scale of p}

    Returns
    -------
    SampleSizePlan

    Examples
    --------
    >>> plan = plan_sample_size([0.02, 0.1, 0.4], counts=[700, 200, 100])
    >>> plan.row_count, plan.binding_criterion
    (4824, 'oe')
    """
    widths = validate_widths(oe=oe_width, slope=slope_width, auc=auc_width)
    options = InputOptions(scale, purpose="evaluate_probabilities")
    sample = validate_unlabeled_input(p, sample_weight, counts, options)
    require_probabilistic_scale(sample)
    return compute_sample_size_plan(sample.to_probabilities(), widths)


def validate_widths(**widths: object) -> dict[str, float]:
    """Return the `widths` that are not None, by criterion name, as positive finite floats."""
    valid_widths = {}
    for name, width in widths.items():
        if isinstance(width, Real) and not isinstance(width, bool) and 0 < float(width) < math.inf:
            valid_widths[name] = float(width)
        elif width is not None:
            raise InvalidParameterError(
                f"{format_option(f'{name}_width', width)} must be a positive finite number: the "
                "width of a 95% interval, such as 0.2 for 0.9 to 1.1"
            )
    if not valid_widths:
        raise InvalidParameterError(
            f"every criterion is omitted; pass a width, such as {format_option('oe_width', 0.2)}"
        )
    return valid_widths


def compute_sample_size_plan(sample: Sample, widths: Mapping[str, float]) -> SampleSizePlan:
    """Compute the result of `plan_sample_size` for validated probabilities and `widths`."""
    check_binary_sample(sample, "a sample size")
    p, observation_count = sample.scores.astype(float), sample.weights.observation_count
    unweighted_rate = float(np.average(p, weights=sample.weights.counts))
    order = slice(None) if sample.weights.values is None else p.argsort()
    p.sort()
    _check_estimable(p[(p > 0) & (p < 1)], widths)
    # With a mean weight of 1, products with these are means per observation.
    weights = sample.weights.normalize()
    weight = weights.to_array()[order] / observation_count
    squared_weight = weights.to_squared_array()[order] / observation_count

    criteria = {}
    for name, width in widths.items():
        with np.errstate(all="ignore"):  # an overflow is reported below
            value, size = _SIZE_FUNCTIONS[name](p, weight, squared_weight, np.float64(width))
        if not size < 2**63:
            raise InvalidParameterError(
                f"{format_option(f'{name}_width', width)} needs more than 2**63 rows, for p from "
                f"{format_value(p[0])} to {format_value(p[-1])}; pass a larger width"
            )
        row_count = max(math.ceil(size), 1)
        criteria[name] = SampleSizeCriterion(value, width, row_count, row_count * unweighted_rate)
    return SampleSizePlan(
        criteria,
        round(observation_count),
        weights.has_importance,
        dropped_rows=sample.metadata.dropped_rows,
    )


def _check_estimable(interior_p: np.ndarray, widths: Mapping[str, float]) -> None:
    """Raise if the sorted probabilities in (0, 1) cannot identify a requested statistic."""
    if len(interior_p) == 0:
        raise InvalidInputError(
            "p is 0 or 1 in every row; pass predicted probabilities, not labels or outcomes"
        )
    if "slope" in widths and interior_p[0] == interior_p[-1]:
        option = "--slope-width none" if CLI_MODE.get() else "slope_width=None"
        raise InvalidInputError(
            f"p has only the value {format_value(interior_p[0])} between 0 and 1, so no sample "
            f"size can estimate a calibration slope; pass each case's probability, or {option}"
        )


def _compute_oe_size(
    p: np.ndarray, weight: np.ndarray, squared_weight: np.ndarray, width: np.float64
) -> tuple[float, float]:
    """Return the expected O/E and its sample size, for a Wald interval of the log of O/E.

    Without importance weights, the variance per row is (1 − φ) / φ, for the event rate φ.
    """
    event_rate = weight @ p
    variance = squared_weight @ (p * (1 - p) + (p - event_rate) ** 2) / event_rate**2
    return 1.0, float(variance * (Z_CRITICAL_95 / np.arcsinh(width / 2)) ** 2)


def _compute_slope_size(
    p: np.ndarray, weight: np.ndarray, squared_weight: np.ndarray, width: np.float64
) -> tuple[float, float]:
    """Return the expected slope and its sample size, from the logistic regression's information."""
    outcome_variance = p * (1 - p)
    z = logit(np.where(outcome_variance > 0, p, 0.5))  # 0 and 1 have no information
    information = outcome_variance * (z - np.average(z, weights=weight * outcome_variance)) ** 2
    variance = squared_weight @ information / (weight @ information) ** 2
    return 1.0, float(variance * (2 * Z_CRITICAL_95 / width) ** 2)


def _compute_auc_size(
    p: np.ndarray, weight: np.ndarray, squared_weight: np.ndarray, width: np.float64
) -> tuple[float, float]:
    """Return the expected AUC of the sorted `p` and its sample size, from Newcombe's variance.

    For an AUC of C and n rows, that is C (1 − C) (1 + a (n / 2 − 1)) / (n² φ (1 − φ)), with
    a = (1 − C) / (2 − C) + C / (1 + C). Setting it to the target gives a quadratic in n.
    """
    events, non_events = weight * p, weight * (1 - p)
    event_rate, non_event_rate = events.sum(), non_events.sum()
    # Tied rows need no correction, since exactly half of their pairs are in ascending order.
    auc = min(events @ (non_events.cumsum() - non_events / 2) / (event_rate * non_event_rate), 1)
    # Without importance weights, this is 1 / (φ (1 − φ)).
    class_factor = squared_weight @ (p / event_rate**2 + (1 - p) / non_event_rate**2)
    a = (1 - auc) / (2 - auc) + auc / (1 + auc)
    b = auc * (1 - auc) * class_factor * (2 * Z_CRITICAL_95 / width) ** 2
    return float(auc), float(a * b / 4 + np.sqrt((a * b / 4) ** 2 + (1 - a) * b))


_SIZE_FUNCTIONS = {"oe": _compute_oe_size, "slope": _compute_slope_size, "auc": _compute_auc_size}
