"""Backtest rating grades with Jeffreys and binomial tests, optionally under Vasicek's model."""

from dataclasses import dataclass, replace
from numbers import Real
from typing import Literal, get_args

import numpy as np
from scipy.special import betainc, ndtri

from calibrant.decisions.common import check_binary_sample, format_exact_percent
from calibrant.decisions.grades import GradeAssignment, resolve_grades, validate_original_scores
from calibrant.decisions.vasicek import VasicekModel
from calibrant.exceptions import InvalidParameterError
from calibrant.formatting.docstrings import fill_docstring
from calibrant.formatting.follow_up import (
    FollowUpSummary,
    format_borrowed_timing_sentences,
    summarize_follow_up,
)
from calibrant.formatting.result import Serializable, TableResult, to_jsonable
from calibrant.formatting.tables import TextTable
from calibrant.formatting.values import format_count, format_label, format_p_value, format_percent
from calibrant.runtime.document import JsonValue
from calibrant.stats.calibration import (
    EventRates,
    compute_effective_cluster_count,
    compute_proportion_size,
    estimate_event_rates,
    is_one_cluster,
)
from calibrant.stats.duplicates import group_duplicate_rows
from calibrant.stats.partition import Partition
from calibrant.stats.strata import StratifiedSample
from calibrant.validation.censoring import weight_subsets_for_censoring
from calibrant.validation.containers import ArrayLike
from calibrant.validation.errors import check_choice, format_list, format_option, format_value
from calibrant.validation.follow_up import EVENT
from calibrant.validation.options import Alternative, Label, ScaleOption
from calibrant.validation.sample import Sample
from calibrant.validation.segments import split_rows_by_code
from calibrant.validation.validators import AggregatedInput, validate_evaluation_input

_RED_ALPHA, _AMBER_ALPHA = 0.01, 0.05  # the significance levels of the traffic lights
# Above this mean probability, the event may be the favourable outcome, as with P(good). It exceeds
# 0.5 so that the choice is stable for balanced classes.
_MAX_ONE_SIDED_MEAN = 0.6
_DIRECTION_PHRASES = {"greater": "too many", "less": "too few", "two-sided": "too many or too few"}


@dataclass(frozen=True)
class BacktestOptions:
    """The null and alternative hypotheses of `backtest`, validated on construction."""

    asset_correlation: float = 0.0
    alternative: Alternative = "auto"

    def __post_init__(self) -> None:
        check_choice("alternative", self.alternative, get_args(Alternative))
        correlation: object = self.asset_correlation
        if not isinstance(correlation, Real) or not 0 <= float(correlation) < 1:
            raise InvalidParameterError(
                f"{format_option('asset_correlation', correlation)} must be a number that is at "
                "least 0 and below 1, such as 0.03 for 3%"
            )


@dataclass(frozen=True)
class Grade(Serializable):
    """The statistics and tests of one grade of a `Backtest`.

    Attributes
    ----------
    name : label or None
        None denotes the rows with a missing grade.
    rows, events : number
        The unweighted numbers of observations and events.
    predicted, observed : float
        The mean probability and the event rate.
    interval : (float, float)
        The 95% Wilson interval for the event rate, given the probabilities. Divided by
        `predicted`, it is the O/E interval of `diagnose` for the same rows.
    jeffreys, binomial : float
        The p-values for the backtest's `alternative` and `asset_correlation`.
    light : {"green", "amber", "red"}
        The traffic light, which is based on `jeffreys`.
    effective_rows : float
        The effective sample size of the tests. It equals `rows` without weights or groups.
    probability_range, score_range : (float, float)
        The minimum and maximum in the grade. `score_range` is None if no scores were passed.
    predicted_interval : (float, float) or None
        The central 95% range of the grade's mean probability over the values of the common factor.
        None if `asset_correlation` is 0.
    follow_up : FollowUpSummary or None
        The numbers of subjects by status, if `y` is a `TimeToEvent`.

    Examples
    --------
    >>> (grade,) = backtest([0, 1], [0.01, 0.01], 1, counts=[97, 3]).grades
    >>> round(grade.jeffreys, 3), round(grade.binomial, 3), grade.light
    (0.039, 0.079, 'amber')
    """

    name: Label
    rows: int
    events: float
    predicted: float
    observed: float
    interval: tuple[float, float]
    jeffreys: float
    binomial: float
    effective_rows: float
    probability_range: tuple[float, float]
    score_range: tuple[float, float] | None
    light: Literal["green", "amber", "red"]
    predicted_interval: tuple[float, float] | None = None
    follow_up: FollowUpSummary | None = None

    def to_dict(self) -> dict[str, JsonValue]:
        return to_jsonable(
            {
                "name": self.name,
                "rows": self.rows,
                "events": self.events,
                "predicted": self.predicted,
                "observed": self.observed,
                "interval": self.interval,
                "jeffreys": self.jeffreys,
                "binomial": self.binomial,
                "effective_rows": self.effective_rows,
                "probability_range": self.probability_range,
                "score_range": self.score_range,
                "light": self.light,
                "predicted_interval": self.predicted_interval,
                "follow_up": self.follow_up,
            }
        )


@dataclass(frozen=True, repr=False)
class Backtest(TableResult):
    """The result of `backtest`.

    Attributes
    ----------
    grades : tuple of Grade
        The non-empty grades by ascending mean probability, then the rows with a missing grade.
    total : Grade
        All rows, tested as one grade.
    weighted, grouped : bool
        Whether the tests account for importance weights, and for groups.
    repeats : bool
        Whether rows with the same probability were found to be duplicates, and form the groups.
    alternative : {"greater", "less", "two-sided"}
        The alternative that was tested.
    asset_correlation : float
    verdict : str
    table : TextTable
    follow_up : FollowUpSummary or None
        The numbers of subjects by status, if `y` is a `TimeToEvent`.
    dropped_rows : mapping
        The number of input rows that were left out, by reason.

    Examples
    --------
    >>> result = backtest([0, 1, 0, 1], [0.01, 0.01, 0.1, 0.1], 2, counts=[99, 1, 80, 20])
    >>> result.total.events, result.total.light
    (21, 'red')
    """

    grades: tuple[Grade, ...]
    total: Grade
    weighted: bool
    grouped: bool
    alternative: Alternative = "greater"
    asset_correlation: float = 0.0

    @property
    def test_description(self) -> str:
        """The direction of the test and any asset correlation, as a phrase."""
        phrase = f"for {_DIRECTION_PHRASES[self.alternative]} events"
        if self.asset_correlation:
            correlation = format_exact_percent(self.asset_correlation)
            phrase += f", with an asset correlation of {correlation}"
        return phrase

    @property
    def _is_censored(self) -> bool:
        return self.follow_up is not None and self.follow_up.censored > 0

    def _format_conclusion(self) -> str:
        """Name the test and the red and amber grades, and give the result for all rows."""
        total = self.total
        clauses = [
            f"{len(names)} {'is' if len(names) == 1 else 'are'} {light} "
            f"({format_list(names, str, separator='; ')})"
            for light in ("red", "amber")
            if (names := [self._format_name(x) for x in self.grades if x.light == light])
        ]
        sentences = [
            f"Of {format_count(len(self.grades), 'grade')} tested {self.test_description}, "
            f"{' and '.join(clauses) or 'none is amber or red'}."
        ]
        if clauses:
            sentences.append(
                f"Chance alone makes about 1 grade in {1 / _AMBER_ALPHA:.0f} amber or red, and 1 "
                f"in {1 / _RED_ALPHA:.0f} red."
            )
        sentences.append(
            f"All the rows together are {total.light}, with {format_percent(total.observed)} "
            f"observed against {format_percent(total.predicted)} predicted."
        )
        names = [
            format_label(x.name) for x in self.grades if x.follow_up and x.follow_up.borrowed_timing
        ]
        return " ".join(sentences + format_borrowed_timing_sentences("grade", names))

    def _format_name(self, grade: Grade) -> str:
        """Format the name of a flagged grade, with its direction if the test is two-sided."""
        if self.alternative != "two-sided":
            return format_label(grade.name)
        direction = "greater" if grade.observed > grade.predicted else "less"
        return f"{format_label(grade.name)}: {_DIRECTION_PHRASES[direction]}"

    @property
    def table(self) -> TextTable:
        """One row per grade, and a row for the total."""
        rows = [self._format_row(grade) for grade in (*self.grades, self.total)]
        note = {
            "greater": "The p-values are one-sided, so too few events never show.",
            "less": "The p-values are one-sided, so too many events never show.",
            "two-sided": "The p-values are two-sided.",
        }[self.alternative]
        outcomes = "events" if self.alternative == "greater" else "both outcomes"
        note += (
            f" A grade with {outcomes} is red if its Jeffreys p-value is at most {_RED_ALPHA}, and "
            f"amber if it is at most {_AMBER_ALPHA}."
        )
        if self.alternative != "greater":
            note += " Other grades use the binomial p-value."
        if self.weighted:
            note += " The rates are weighted."
        if self._is_censored:
            note += " The observed rates allow for censoring."
        if self.weighted or self.grouped or self._is_censored:
            note += " The tests use the effective rows: so many independent ones would say as much."
        elif not self.asset_correlation:
            note += " The tests take the rows to be independent."
        if self.asset_correlation:
            note += " All rows share one draw of the common factor of Vasicek's model."
        return TextTable(list(rows[0]), [list(row.values()) for row in rows], note)

    def _format_row(self, grade: Grade) -> dict[str, str]:
        cells = {"Grade": format_label(grade.name)}
        if grade.score_range is None:
            cells["Range"] = _format_range(*map(format_percent, grade.probability_range))
        else:
            cells["Scores"] = _format_range(
                *(format_value(float(f"{bound:.6g}")) for bound in grade.score_range)
            )
        cells["Rows"] = format_count(grade.rows)
        if self._is_censored and grade.follow_up is not None:
            cells["Censored"] = format_count(grade.follow_up.censored)
        if self.weighted or self.grouped or self._is_censored:
            cells["Effective"] = format_count(round(grade.effective_rows))
        return cells | {
            "Events": format_count(grade.events),
            "Predicted": format_percent(grade.predicted),
            "Observed": format_percent(grade.observed),
            "Jeffreys": format_p_value(grade.jeffreys),
            "Binomial": format_p_value(grade.binomial),
            "Light": grade.light,
        }

    def to_dict(self) -> dict[str, JsonValue]:
        return to_jsonable(
            {
                "verdict": self.verdict,
                "dropped_rows": self.dropped_rows,
                "follow_up": self.follow_up,
                "grades": self.grades,
                "total": self.total,
                "weighted": self.weighted,
                "grouped": self.grouped,
                "repeats": self.repeats,
                "alternative": self.alternative,
                "asset_correlation": self.asset_correlation,
            }
        )


def _format_range(low: str, high: str) -> str:
    return low if low == high else f"{low} to {high}"


@fill_docstring
def backtest(
    y: ArrayLike | AggregatedInput,
    p: ArrayLike | None = None,
    grades: int | ArrayLike = 10,
    *,
    asset_correlation: float = 0.0,
    alternative: Alternative = "auto",
    scores: ArrayLike | None = None,
    sample_weight: ArrayLike | None = None,
    counts: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    scale: ScaleOption = "probability",
    pos_label: Label = None,
    classes: ArrayLike | None = None,
) -> Backtest:
    """Test whether each rating grade has the number of events that its probabilities predict.

    For k events in n rows with a mean probability of π, the binomial p-value is P(X ≥ k), and the
    Jeffreys p-value is the CDF of Beta(k + ½, n − k + ½) at π. A grade with at least one event is
    red if the Jeffreys p-value is at most 0.01, and amber if it is at most 0.05. With weights or
    groups, n is the effective sample size, and k is n times the observed event rate.

    Parameters
    ----------
    {y, p}
    grades : int, or array-like of edges, or array-like of shape (n,), default 10
        The number of quantile bins, which ties can reduce; or the lower edges of the grades, as
        probabilities or, if outside [0, 1], as values of `scores`; or the grade of each row.
    asset_correlation : float in [0, 1), default 0
        The correlation of Vasicek's one-factor model, for rows that share a shock, such as one
        year's economy. Both p-values are averaged over the factor, with π conditional on it.
    alternative : {"auto", "greater", "less", "two-sided"}, default "auto"
        Whether to test for too many events, too few, or both. "auto" is "greater", unless the mean
        of `p` exceeds 0.6. The non-event may then be the adverse outcome, as with a probability of
        repayment, so it is "two-sided".
    scores : array-like of shape (n,), optional
        The scores from which `p` was computed, such as credit points. Used for `score_range`.
    {sample_weight}
    {counts}
    {dependent groups}
    {scale of p}
    {pos_label, classes}

    Returns
    -------
    Backtest

    Examples
    --------
    >>> y, p = [0, 1, 0, 1], [0.01, 0.01, 0.1, 0.1]
    >>> result = backtest(y, p, ["A", "A", "B", "B"], counts=[99, 1, 80, 20])
    >>> [(grade.name, grade.events, grade.light) for grade in result.grades]
    [('A', 1, 'green'), ('B', 20, 'red')]
    """
    options = BacktestOptions(asset_correlation, alternative)
    sample = validate_evaluation_input(y, p, sample_weight, counts, pos_label, classes, scale)
    return compute_backtest(
        sample.with_groups(groups), grades, options, validate_original_scores(scores, sample)
    )


def compute_backtest(
    sample: Sample,
    grades: int | ArrayLike | GradeAssignment,
    options: BacktestOptions,
    scores: np.ndarray | None = None,
) -> Backtest:
    """Compute the result of `backtest` for a validated sample, with `scores` for its rows."""
    check_binary_sample(sample, "a backtest")
    codes, names = (
        grades if isinstance(grades, GradeAssignment) else resolve_grades(grades, sample, scores)
    )
    is_nonempty = np.bincount(codes) > 0
    if not is_nonempty.all():
        codes = (np.cumsum(is_nonempty) - 1)[codes]
    indices = np.flatnonzero(is_nonempty)
    labels: list[Label] = (
        [*range(1, len(indices) + 1)] if names is None else [names[i] for i in indices]
    )

    sample = group_duplicate_rows(sample)
    overall = StratifiedSample(sample)
    by_grade = StratifiedSample(sample, Partition(codes, len(labels)))
    if sample.censoring is not None:
        by_grade = replace(
            by_grade, sample=weight_subsets_for_censoring(sample, _split_rows(by_grade))
        )
    overall_rates = estimate_event_rates(overall)
    ranges = [
        _compute_ranges(x, codes, len(labels)) for x in (sample.scores, scores) if x is not None
    ]
    if options.alternative == "auto":
        is_majority = round(overall_rates.expected.item(), 6) > _MAX_ONE_SIDED_MEAN
        options = replace(options, alternative="two-sided" if is_majority else "greater")
    results = _test_grades(by_grade, estimate_event_rates(by_grade), labels, ranges, options)
    results.sort(key=lambda grade: (grade.name is None, grade.predicted))
    (total,) = _test_grades(
        overall,
        overall_rates,
        ["All"],
        [np.array([[bounds[:, 0].min(), bounds[:, 1].max()]]) for bounds in ranges],
        options,
    )
    return Backtest(
        tuple(results),
        total,
        weighted=overall.uncensored.sample.weights.has_importance,
        grouped=not overall.is_independent,
        alternative=options.alternative,
        asset_correlation=float(options.asset_correlation),
        dropped_rows=sample.metadata.dropped_rows,
        follow_up=summarize_follow_up(sample),
        repeats=sample.metadata.has_inferred_groups,
    )


def _compute_ranges(x: np.ndarray, codes: np.ndarray, grade_count: int) -> np.ndarray:
    """Compute the minimum and maximum of `x` in each grade, with shape (`grade_count`, 2)."""
    low, high = np.full(grade_count, np.inf, x.dtype), np.full(grade_count, -np.inf, x.dtype)
    np.minimum.at(low, codes, x)
    np.maximum.at(high, codes, x)
    return np.array([low, high], float).T


def _test_grades(
    data: StratifiedSample,
    rates: EventRates,
    names: list[Label],
    ranges: list[np.ndarray],
    options: BacktestOptions,
) -> list[Grade]:
    """Test each grade. `ranges` has the probability ranges and, optionally, the score ranges."""
    sample, strata = data.sample, data.strata
    row_counts, event_counts = data.total_weight, rates.observed * data.total_weight
    if sample.weights.has_importance:
        counts = sample.weights.to_count_array()
        y = data.y if sample.follow_up is None else (sample.follow_up.status == EVENT) * 1.0
        row_counts, event_counts = strata.sum(counts), strata.sum(y, counts)
    event_rate, mean_probability = rates.observed, rates.expected.clip(*ranges[0].T)
    n = compute_proportion_size(data, rates)
    if sample.groups is not None:  # a grade that is one group may be copies of one case
        n = np.where(is_one_cluster(compute_effective_cluster_count(data)), np.minimum(n, 1), n)
    k = event_rate * n
    predicted_intervals: list[tuple[float, ...] | None] = [None] * len(names)
    if options.asset_correlation:
        tails = np.empty((2, 2, len(names)))
        for i, model in enumerate(_build_vasicek_models(data, options.asset_correlation)):
            nodes, quadrature_weights = model.build_quadrature((k[i] + 0.5) / (n[i] + 1))
            tails[..., i] = _compute_tails(k[i], n[i], nodes) @ quadrature_weights
            bounds = model.compute_conditional_rates(ndtri(np.array([0.025, 0.975])))
            predicted_intervals[i] = tuple(bounds.tolist())
    else:
        tails = _compute_tails(k, n, mean_probability)
    tails_by_alternative = {"greater": tails[0], "less": tails[1], "two-sided": 2 * tails.min(0)}
    jeffreys, binomial = np.minimum(tails_by_alternative[options.alternative], 1)
    # The Jeffreys prior adds half a row of each outcome, which could flag a small grade that has
    # only one outcome.
    use_binomial = (k == 0) | ((k == n) & (options.alternative != "greater"))
    p_values = np.where(use_binomial, binomial, jeffreys)
    lights = np.where(
        p_values <= _RED_ALPHA, "red", np.where(p_values <= _AMBER_ALPHA, "amber", "green")
    )
    range_tuples = [list(map(tuple, bounds.tolist())) for bounds in ranges]
    columns = (
        names,
        [round(count) for count in row_counts.tolist()],
        [
            round(count) if abs(count - round(count)) < 1e-6 else count
            for count in event_counts.tolist()
        ],
        mean_probability.tolist(),
        event_rate.tolist(),
        list(map(tuple, rates.compute_rate_intervals().T.tolist())),
        jeffreys.tolist(),
        binomial.tolist(),
        n.tolist(),
        range_tuples[0],
        range_tuples[1] if len(ranges) > 1 else [None] * len(names),
        lights.tolist(),
        predicted_intervals,
        [None] * len(names)
        if sample.follow_up is None
        else [summarize_follow_up(sample.take(rows)) for rows in _split_rows(data)],
    )
    return [Grade(*fields) for fields in zip(*columns, strict=True)]


def _compute_tails(k: np.ndarray, n: np.ndarray, rate: np.ndarray) -> np.ndarray:
    """Compute one-sided p-values, indexed by (greater, less) and then by (Jeffreys, binomial)."""
    return np.array(
        [
            [betainc(a + 0.5, b + 0.5, x), np.where(a > 0, betainc(a, b + 1, x), 1)]
            for a, b, x in [(k, n - k, rate), (n - k, k, 1 - rate)]
        ]
    )


def _build_vasicek_models(data: StratifiedSample, correlation: float) -> list[VasicekModel]:
    """Build the model of each grade's rows."""
    return [
        VasicekModel.from_probabilities(data.sample.scores[rows], data.weight[rows], correlation)
        for rows in _split_rows(data)
    ]


def _split_rows(data: StratifiedSample) -> list[np.ndarray]:
    """Return the row indices of each grade."""
    codes = np.zeros(len(data.sample), int) if data.strata.codes is None else data.strata.codes
    return split_rows_by_code(codes, data.strata.size)
