"""Subgroup discovery: a beam search for rules whose rows are miscalibrated beyond a tolerance.

Each possible rule is allocated a fraction of the significance level. The fractions sum to at most 1
and do not depend on the outcomes, so a p-value divided by its rule's fraction is valid after any
search (a weighted Bonferroni correction). A rule's penalty is −ln of its fraction.

`BeamSearch` proposes rules by an approximate score, and `LogitShiftTest` tests them.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy.special import logit

from calibrant.auditing.result import Audit, AuditSegment
from calibrant.auditing.statistics import (
    MAX_ABS_LOGIT,
    MAX_ABS_SHIFT,
    LabeledLogits,
    LogitShiftTest,
)
from calibrant.formatting.follow_up import summarize_follow_up
from calibrant.formatting.values import format_label
from calibrant.methods.features.binning import BinnedFeatures, bin_features, compute_bin_edges
from calibrant.metrics.binary_views import to_top_label_sample
from calibrant.numerics.blas import limit_blas_threads
from calibrant.stats.calibration import estimate_event_rates
from calibrant.stats.duplicates import group_duplicate_rows
from calibrant.stats.intervals import Estimate
from calibrant.stats.strata import StratifiedSample
from calibrant.stats.tolerance import DEFAULT_TOLERANCE, SIGNIFICANCE_LEVEL, compute_max_logit_error
from calibrant.validation.censoring import weight_for_censoring
from calibrant.validation.errors import check_tolerance
from calibrant.validation.features import FeatureEncoder, validate_features
from calibrant.validation.sample import Sample
from calibrant.validation.subsampling import subsample_rows

type Rule = tuple[tuple[int, int], ...]
"""A conjunction of (feature index, condition index) pairs, in ascending order of feature index."""


class ValueRule(NamedTuple):
    """The rule that an integer feature has one value. It is not combined with other conditions."""

    feature: int
    code: int


MAX_SEGMENTS = 5
_FEATURE_BIN_COUNT = 16  # 8 to 16 bins had about the same power for simulated segments
_MAX_SEARCH_ROWS = 200_000  # more rows are subsampled for the search; tests use all rows
_ALPHA_FRACTIONS = (0.05, 0.2, 0.65, 0.1)  # for all rules with 0, 1, 2 and 3 conditions
_VALUE_ALPHA_FRACTION = 0.1  # for all `ValueRule`s, if there are any; taken from all other rules
_MIN_VALUE_COUNT = 10  # observations, as for a category's level
_MAX_LEVEL_SUBSETS = 130  # subsets of a category's levels, for each subset size
_MAX_PAIRED_FEATURES = 24  # searched exhaustively in pairs; other features can still extend a rule
_BEAM_WIDTH = 8  # rules of each length that are extended and proposed
# Scales the log likelihood ratio of a rule with three conditions. Without it, large samples would
# extend every rule for a negligible gain.
_THREE_CONDITION_DISCOUNT = 0.9


def compute_audit(sample: Sample, tolerance: float = DEFAULT_TOLERANCE) -> Audit:
    """Run `calibrant.audit` on a validated `sample` of probabilities with features."""
    check_tolerance(tolerance)
    sample = group_duplicate_rows(to_top_label_sample(sample))
    p = sample.scores.astype(float)
    with np.errstate(under="ignore"), limit_blas_threads():
        binned_features = bin_features(sample, _FEATURE_BIN_COUNT)
        auditor = _Auditor(
            LabeledLogits(sample, logit(p)), binned_features, compute_max_logit_error(tolerance)
        )
        segments = sorted(auditor.iter_segments(), key=lambda segment: segment.p_value)
        return Audit(
            p_value=segments[0].p_value if segments else auditor.min_p_value,
            segments=tuple(segments),
            rows=int(sample.weights.observation_count),
            tolerance=float(tolerance),
            detectable=auditor.compute_detectable_odds_ratio(),
            features=tuple(binned_features.features.names),
            left_out=binned_features.excluded_columns,
            search_rows=int(auditor.subsample.weights.observation_count),
            dropped_rows=sample.metadata.dropped_rows,
            follow_up=summarize_follow_up(sample),
            repeats=sample.metadata.has_inferred_groups,
        )


@dataclass(frozen=True, eq=False)
class FeatureConditions:
    """The conditions that a rule can impose on one feature."""

    feature: FeatureEncoder
    descriptions: list[str]
    masks: np.ndarray
    """Whether each condition is true for each feature code, with shape (n_conditions, n_codes)."""
    penalties: np.ndarray
    """−ln of each condition's fraction of the significance level that is allocated to `feature`."""

    @classmethod
    def from_feature(cls, feature: FeatureEncoder, is_present: np.ndarray) -> FeatureConditions:
        """Enumerate the distinct conditions that match some, but not all, of the present codes."""
        descriptions, masks, fractions = list[str](), [], list[float]()
        mask_keys = {is_present.tobytes(), np.zeros_like(is_present).tobytes()}
        for family_fraction, family in _list_condition_families(feature):
            for description, codes in family:
                mask = np.zeros(feature.code_count, bool)
                mask[list(codes)] = True
                if (key := (mask & is_present).tobytes()) not in mask_keys:
                    mask_keys.add(key)
                    descriptions.append(description)
                    masks.append(mask)
            family_size = len(masks) - len(fractions)
            fractions += [family_fraction / max(family_size, 1)] * family_size
        return cls(
            feature,
            descriptions,
            np.array(masks),
            penalties=np.log(sum(fractions)) - np.log(fractions),
        )


def _list_condition_families(
    feature: FeatureEncoder,
) -> list[tuple[float, Sequence[tuple[str, Sequence[int]]]]]:
    """List families of (description, matching codes), each with its fraction of the level.

    Simpler families get larger fractions of the significance level.
    """
    name, missing_code = format_label(feature.name), feature.missing_code
    is_missing = f"{name} is missing", [missing_code]
    is_not_missing = f"{name} is not missing", range(missing_code)
    if feature.kind == "boolean" and feature.edges:
        return [(1.0, [(f"{name} is false", [0]), (f"{name} is true", [1]), is_missing])]
    if not feature.is_ordered:
        levels = list(map(format_label, feature.levels))
        equalities = [(f"{name} is {level}", [code]) for code, level in enumerate(levels)]
        inequalities = [
            (f"{name} is not {level}", [*range(code), *range(code + 1, missing_code + 1)])
            for code, level in enumerate(levels)
        ]
        subsets = [
            (f"{name} in ({', '.join(levels[code] for code in codes)})", codes)
            for size in (2, 3, 4)
            if math.comb(len(levels), size) <= _MAX_LEVEL_SUBSETS
            for codes in combinations(range(len(levels)), size)
        ]
        return [
            (0.75, [*equalities, is_missing]),
            (0.15, [*inequalities, is_not_missing]),
            (0.1, subsets),
        ]
    edges = list(enumerate(map(feature.format_edge, range(len(feature.edges))), 1))
    upper_bounds = [(f"{name} < {edge}", range(code)) for code, edge in edges]
    lower_bounds = [(f"{name} >= {edge}", range(code, feature.bin_count)) for code, edge in edges]
    words = [
        (f"{name} is {format_label(level)}", [code])
        for code, level in enumerate(feature.levels, feature.bin_count)
    ]
    intervals = [
        (f"{low} <= {name} < {high}", range(start, stop))
        for (start, low), (stop, high) in combinations(edges, 2)
    ]
    return [
        (0.8, [is_missing, is_not_missing, *words, *upper_bounds, *lower_bounds]),
        (0.2, intervals),
    ]


class RepeatedValues(NamedTuple):
    """The repeated `values` of an integer feature, which may be ids rather than measurements."""

    values: np.ndarray
    codes: np.ndarray
    """Each row's index into `values`, or ``len(values)`` for any other value."""


def _find_repeated_values(x: np.ndarray, counts: np.ndarray | None) -> RepeatedValues | None:
    """Return None unless `x` is integer, with repeated values and too many for a bin each."""
    if (x > np.floor(x)).any():
        return None
    values, row_counts = np.unique(x, return_counts=True)  # NaN is last
    value_counts = row_counts if counts is None else np.bincount(values.searchsorted(x), counts)
    is_repeated = (value_counts >= _MIN_VALUE_COUNT) & ~np.isnan(values)
    if np.count_nonzero(~np.isnan(values)) <= _FEATURE_BIN_COUNT or not is_repeated.any():
        return None
    values = values[is_repeated]
    codes = values.searchsorted(x).astype(np.min_scalar_type(len(values)))
    codes[values.take(codes, mode="clip") != x] = len(values)
    return RepeatedValues(values, codes)


@dataclass(frozen=True, eq=False)
class RuleSpace:
    """All rules of up to three conditions on distinct features, and all `ValueRule`s."""

    conditions: list[FeatureConditions]
    repeated_values: dict[int, RepeatedValues] = field(default_factory=dict)
    """By feature index, for all rows of the sample."""

    def compute_base_penalty(self, length: int) -> float:
        """Compute the penalty for selecting one combination of `length` features."""
        fraction = _ALPHA_FRACTIONS[length] * (
            1 - _VALUE_ALPHA_FRACTION * bool(self.repeated_values)
        )
        return math.log(math.comb(len(self.conditions), length) / fraction)

    def compute_penalty(self, rule: Rule | ValueRule) -> float:
        """Compute −ln of the fraction of the significance level that is allocated to `rule`."""
        if isinstance(rule, ValueRule):
            value_count = len(self.repeated_values[rule.feature].values)
            return math.log(len(self.repeated_values) * value_count / _VALUE_ALPHA_FRACTION)
        penalty = sum(self.conditions[feature].penalties[index] for feature, index in rule)
        return self.compute_base_penalty(len(rule)) + float(penalty)

    def format_rule(self, rule: Rule | ValueRule) -> str:
        """Format `rule` as text, such as "age < 25 and country is FR"."""
        if isinstance(rule, ValueRule):
            name = format_label(self.conditions[rule.feature].feature.name)
            return f"{name} is {self.repeated_values[rule.feature].values[rule.code]:.15g}"
        descriptions = (self.conditions[feature].descriptions[index] for feature, index in rule)
        return " and ".join(descriptions) or "all rows"

    def find_matching_rows(self, rule: Rule | ValueRule, codes: np.ndarray) -> np.ndarray:
        """Return the indices of the rows of `codes` that satisfy `rule`.

        For a `ValueRule`, `codes` must have all rows of the sample.
        """
        if isinstance(rule, ValueRule):
            return np.flatnonzero(self.repeated_values[rule.feature].codes == rule.code)
        is_match = np.ones(len(codes), bool)
        for feature, index in rule:
            is_match &= self.conditions[feature].masks[index].take(codes[:, feature])
        return np.flatnonzero(is_match)


@dataclass(frozen=True, eq=False)
class BeamSearch:
    """A beam search over `rules`, scored by a penalized, approximate log likelihood ratio."""

    rules: RuleSpace
    codes: np.ndarray
    """The feature codes, with shape (n_rows, n_features)."""
    residual: np.ndarray
    """Each row's w (y − p)."""
    variance: np.ndarray
    """Each row's w p (1 − p)."""
    log_odds_tolerance: float

    def find_candidate_rules(self) -> list[Rule]:
        """Return the empty rule, and the highest-scoring rules of each length."""
        single_scores = self._score_extensions(())
        top_features = sorted(
            rule[0][0] for rule in _select_top_rules(single_scores, _MAX_PAIRED_FEATURES)
        )
        pair_scores = dict(self._find_best_pair(i, j) for i, j in combinations(top_features, 2))
        if len(top_features) < len(self.rules.conditions):
            for rule in _select_top_rules(single_scores):
                pair_scores |= self._score_extensions(rule)
        triple_scores: dict[Rule, float] = {}
        for rule in _select_top_rules(pair_scores):
            triple_scores |= self._score_extensions(rule)
        return [
            (),
            *_select_top_rules(single_scores),
            *_select_top_rules(pair_scores),
            *_select_top_rules(triple_scores),
        ]

    def find_candidate_values(self, row_indices: np.ndarray | slice) -> list[ValueRule]:
        """Return the highest-scoring value rules. `row_indices` are this search's sample rows."""
        rule_scores = {}
        for feature, (values, codes) in self.rules.repeated_values.items():
            residual, variance = (
                np.bincount(codes[row_indices], statistic, len(values) + 1)[:-1]
                for statistic in (self.residual, self.variance)
            )
            penalty = self.rules.compute_penalty(ValueRule(feature, 0))
            scores = self._compute_scores(residual, variance, np.asarray(penalty))
            for code in np.argsort(-scores)[:_BEAM_WIDTH].tolist():
                rule_scores[ValueRule(feature, code)] = float(scores[code])
        return _select_top_rules(rule_scores)

    def _compute_scores(
        self, residual: np.ndarray, variance: np.ndarray, penalty: np.ndarray
    ) -> np.ndarray:
        """Approximate the log likelihood ratio against the tolerance, minus `penalty`."""
        excess = (np.abs(residual) - self.log_odds_tolerance * variance).clip(0)
        # The Bernstein term, excess / 2, bounds the score of a few events at a variance near 0.
        return excess**2 / (2 * variance + excess / 2 + 1e-9) - penalty

    def _score_extensions(self, rule: Rule) -> dict[Rule, float]:
        """Extend `rule` by the best condition on each unused feature, and score the new rules."""
        indices = self.rules.find_matching_rows(rule, self.codes) if rule else slice(None)
        row_statistics, rule_scores = (self.residual[indices], self.variance[indices]), {}
        for feature, conditions in enumerate(self.rules.conditions):
            if feature in dict(rule):
                continue
            codes = self.codes[indices, feature].astype(np.intp)
            residual, variance = (
                conditions.masks @ np.bincount(codes, values, conditions.feature.code_count)
                for values in row_statistics
            )
            base_penalty = (
                self.rules.compute_penalty((*rule, (feature, 0))) - conditions.penalties[0]
            )
            scores = self._compute_scores(residual, variance, base_penalty + conditions.penalties)
            extended_rule = tuple(sorted([*rule, (feature, int(scores.argmax()))]))
            rule_scores[extended_rule] = float(scores.max())
        return rule_scores

    def _find_best_pair(self, feature_a: int, feature_b: int) -> tuple[Rule, float]:
        """Search all rules on `feature_a` and `feature_b`, and return the best with its score."""
        conditions_a, conditions_b = (self.rules.conditions[i] for i in (feature_a, feature_b))
        shape = conditions_a.feature.code_count, conditions_b.feature.code_count
        joint_codes = self.codes[:, feature_a].astype(np.intp) * shape[1] + self.codes[:, feature_b]
        residual, variance = (
            conditions_a.masks
            @ np.bincount(joint_codes, values, shape[0] * shape[1]).reshape(shape)
            @ conditions_b.masks.T
            for values in (self.residual, self.variance)
        )
        scores = self._compute_scores(
            residual,
            variance,
            self.rules.compute_base_penalty(2)
            + conditions_a.penalties[:, None]
            + conditions_b.penalties,
        )
        i, j = np.unravel_index(scores.argmax(), scores.shape)
        return ((feature_a, int(i)), (feature_b, int(j))), float(scores[i, j])


def _select_top_rules[RuleT](scores: dict[RuleT, float], count: int = _BEAM_WIDTH) -> list[RuleT]:
    return sorted(scores, key=lambda rule: -scores[rule])[:count]


class _Auditor:
    """Greedy selection: find the most significant segment, correct its logits, and repeat."""

    def __init__(
        self, data: LabeledLogits, binned_features: BinnedFeatures, log_odds_tolerance: float
    ) -> None:
        self.data, self.log_odds_tolerance, self.min_p_value = data, log_odds_tolerance, 1.0
        self.feature_names = binned_features.features.names
        encoders, columns = list(binned_features.features.encoders), list(binned_features.codes.T)
        table, repeated_values = validate_features(data.sample.features, len(data.p)), {}
        for index, encoder in enumerate(encoders):
            if encoder.kind == "number":
                x = table.get_column(encoder.name).to_float_array(encoder.column_type)
                if values := _find_repeated_values(x, data.sample.weights.counts):
                    repeated_values[index] = values
        # With the probability as a feature, constant shifts can also detect a wrong slope.
        probability_encoder = FeatureEncoder(
            "predicted probability" if "predicted" in self.feature_names else "predicted",
            "number",
            compute_bin_edges(data.p, data.sample.weights.counts, _FEATURE_BIN_COUNT // 2),
        )
        if probability_encoder.edges:
            encoders.append(probability_encoder)
            columns.append(probability_encoder.encode_numbers(data.p))
        self.codes = np.array(columns, np.uint8).reshape(len(columns), len(data.p)).T
        self.rules = RuleSpace(
            [
                FeatureConditions.from_feature(
                    encoder, np.bincount(column, minlength=encoder.code_count) > 0
                )
                for encoder, column in zip(encoders, columns, strict=True)
            ],
            repeated_values,
        )
        self.subsample, self.subsample_indices = subsample_rows(data.sample, _MAX_SEARCH_ROWS)

    def iter_segments(self) -> Iterator[AuditSegment]:
        """Yield segments that are significant both before and after correcting the earlier ones."""
        corrected_data, selected_rules = self.data, list[Rule | ValueRule]()
        while (
            len(selected_rules) < MAX_SEGMENTS
            and (rule := self._select_next_rule(corrected_data, selected_rules)) is not None
        ):
            selected_rules.append(rule)
            yield self._build_segment(rule)
            # Segments can overlap, so several of them need two backfitting passes.
            for selected_rule in selected_rules * min(len(selected_rules), 2):
                indices = self.rules.find_matching_rows(selected_rule, self.codes)
                logits = corrected_data.logits.copy()
                logits[indices] += corrected_data.build_shift_test(indices).shift
                corrected_data = LabeledLogits(corrected_data.sample, logits)

    def _compute_adjusted_p_value(self, rule: Rule | ValueRule, test: LogitShiftTest) -> float:
        """Apply the weighted Bonferroni correction for `rule` to the p-value of `test`."""
        p_value = test.compute_p_value(self.log_odds_tolerance)
        return min(p_value * float(np.exp(self.rules.compute_penalty(rule))), 1.0)

    def _select_next_rule(
        self, corrected_data: LabeledLogits, selected_rules: list[Rule | ValueRule]
    ) -> Rule | ValueRule | None:
        """Return the significant new rule with the highest penalized likelihood ratio, if any."""
        scores = {}
        for rule in self._find_candidate_rules(corrected_data):
            if rule in selected_rules or not len(
                indices := self.rules.find_matching_rows(rule, self.codes)
            ):
                continue
            test = corrected_data.build_shift_test(indices)
            p_value = self._compute_adjusted_p_value(rule, test)
            is_censored = self.data.sample.censoring is not None
            if p_value < SIGNIFICANCE_LEVEL and (selected_rules or is_censored):
                # The original probabilities must be miscalibrated too, in the same direction.
                data, rows = self._select_segment(indices)
                original_test = data.build_shift_test(rows)
                if original_test.shift * test.shift <= 0:
                    continue
                p_value = self._compute_adjusted_p_value(rule, original_test)
            if not selected_rules:
                self.min_p_value = min(self.min_p_value, p_value)
            if p_value < SIGNIFICANCE_LEVEL:
                discount = _THREE_CONDITION_DISCOUNT if len(rule) == 3 else 1
                log_likelihood_ratio = test.compute_log_likelihood_ratio(0.0)
                scores[rule] = log_likelihood_ratio * discount - self.rules.compute_penalty(rule)
        return max(scores, key=scores.__getitem__, default=None)

    def _select_segment(self, indices: np.ndarray) -> tuple[LabeledLogits, np.ndarray]:
        """Return the original data and the rows in it that test the segment at `indices`.

        With censoring, the segment is weighted by its own timing of events. Under the common
        weights, earlier events would look like more.
        """
        if self.data.sample.censoring is None:
            return self.data, indices
        segment = weight_for_censoring(self.data.sample.take(indices))
        return LabeledLogits(segment, self.data.logits[indices]), np.arange(len(indices))

    def _find_candidate_rules(self, corrected_data: LabeledLogits) -> list[Rule | ValueRule]:
        """Run the beam search on the subsample of `corrected_data`."""
        data = LabeledLogits(self.subsample, corrected_data.logits[self.subsample_indices])
        weight = data.weight / data.compute_overall_design_effect()
        search = BeamSearch(
            self.rules,
            codes=np.asfortranarray(self.codes[self.subsample_indices]),
            residual=weight * (data.y - data.p),
            variance=weight * data.p * (1 - data.p),
            log_odds_tolerance=self.log_odds_tolerance,
        )
        return [
            *search.find_candidate_rules(),
            *search.find_candidate_values(self.subsample_indices),
        ]

    def _build_segment(self, rule: Rule | ValueRule) -> AuditSegment:
        """Compute the statistics of `rule` for the original probabilities."""
        data, indices = self._select_segment(self.rules.find_matching_rows(rule, self.codes))
        test, counts = data.build_shift_test(indices), data.sample.weights.counts
        segment = StratifiedSample(replace(data.sample, features=None)).take(indices)
        rates = estimate_event_rates(segment)
        observed = rates.observed.item()
        low, high = test.compute_interval(
            SIGNIFICANCE_LEVEL * float(np.exp(-self.rules.compute_penalty(rule)))
        )
        shift = test.shift if abs(test.shift) < MAX_ABS_SHIFT else test.shift * np.inf
        features = [rule.feature] if isinstance(rule, ValueRule) else [i for i, _ in rule]
        return AuditSegment(
            rule=self.rules.format_rule(rule),
            features=tuple(self.feature_names[i] for i in features if i < len(self.feature_names)),
            rows=len(indices) if counts is None else int(counts[indices].sum()),
            predicted=rates.expected.item(),
            observed=observed,
            interval=(
                min(test.compute_mean_probability(low), observed),
                max(test.compute_mean_probability(high), observed),
            ),
            odds_ratio=Estimate(*np.exp([shift, low, high]).tolist()),
            p_value=self._compute_adjusted_p_value(rule, test),
            observed_expected=rates.compute_ratios()[0],
            follow_up=summarize_follow_up(segment.sample),
        )

    def compute_detectable_odds_ratio(self) -> float:
        """Approximate the minimum detectable odds ratio in a segment with 10% of the rows.

        A rule on two features must exceed the tolerance by about five standard errors.
        """
        p, design_effect = self.data.p, self.data.compute_overall_design_effect()
        information = self.data.weight @ (p * (1 - p)) / design_effect / 10
        return float(np.exp(min(self.log_odds_tolerance + 5 / np.sqrt(information), MAX_ABS_LOGIT)))
