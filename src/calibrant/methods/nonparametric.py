"""Histogram binning, Bayesian binning into quantiles, isotonic regression and Venn-Abers."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import numpy as np
from scipy.special import betaln, softmax

from calibrant.maps import (
    CalibrationMap,
    HistogramMap,
    IntervalStepFunction,
    PiecewiseLinear,
    StepFunction,
)
from calibrant.methods.base import CalibrationMethod, has_decreasing_trend
from calibrant.numerics.arrays import MAX_FINITE_SCORE
from calibrant.numerics.bins import compute_bin_edges, compute_midpoint_edges, sum_by_bin
from calibrant.numerics.blocks import map_blocks, reduce_blocks
from calibrant.numerics.isotonic import (
    compute_venn_abers_upper,
    fit_isotonic_blocks,
    group_tied_scores,
)
from calibrant.validation.constants import MAX_BINS
from calibrant.validation.errors import check_binning_options, check_choice, check_integer_range
from calibrant.validation.options import BinningStrategy
from calibrant.validation.sample import Sample

BBQ_PRIOR_SAMPLE_SIZE = 2.0  # N′ in the paper: the prior's equivalent sample size over all bins
MAX_BBQ_MODELS = 128  # larger bin counts give similar models, so only a geometric grid is fitted


@dataclass(eq=False, repr=False)
class HistogramMethod(CalibrationMethod):
    """Histogram binning: the event rate in each bin of predicted probability."""

    name = "histogram"
    maps = (HistogramMap,)
    requires_probabilities = True

    n_bins: int = 10
    strategy: BinningStrategy = "uniform"

    def _check_options(self) -> None:
        check_binning_options(self.n_bins, self.strategy)

    def _fit_binary(self, sample: Sample) -> HistogramMap:
        p = _to_probabilities(sample, sample.scale.edge_tolerance)
        exact_p = p if self.strategy == "uniform" else _to_probabilities(sample, 0.0)
        edges = compute_bin_edges(exact_p, sample.weights.values, self.n_bins, self.strategy)

        def sum_block(p: np.ndarray, y: np.ndarray, weight: np.ndarray | None) -> np.ndarray:
            return sum_by_bin(p, edges, weight, y if weight is None else weight * y)

        weight_sums, event_sums = reduce_blocks(sum_block, p, sample.y, sample.weights.values)
        midpoints = (edges + np.append(edges[1:], 1)) / 2
        rates = np.divide(event_sums, weight_sums, out=midpoints, where=weight_sums > 0)
        if p.dtype == np.float32:
            # A float32 0.7 is below 0.7. It must stay in its bin when SQL casts it to a double.
            edges = np.minimum(edges, edges.astype(np.float32))
        return HistogramMap(sample.scale, edges, rates.clip(0, 1))


def _to_probabilities(sample: Sample, edge_tolerance: float) -> np.ndarray:
    """Convert the scores of `sample` to probabilities."""
    if sample.scale.is_probability:  # keep the dtype, because the bin edges are rounded to it
        return sample.scores
    return map_blocks(
        partial(sample.scale.to_probabilities, edge_tolerance=edge_tolerance), sample.scores, float
    )


@dataclass(eq=False, repr=False)
class BayesianBinningMethod(CalibrationMethod):
    """Bayesian binning into quantiles: equal-frequency binnings averaged by marginal likelihood."""

    name = "bbq"
    maps = (StepFunction,)

    max_bins: int | None = None

    def _check_options(self) -> None:
        if self.max_bins is not None:
            check_integer_range("max_bins", self.max_bins, 1, MAX_BINS)

    def _fit_binary(self, sample: Sample) -> StepFunction:
        x, counts, rates = _aggregate_tied_scores(sample)
        cumulative_counts = np.append(0, counts.cumsum())
        cumulative_events = np.append(0, (counts * rates).cumsum())
        max_bins = self.max_bins or int(min(10 * cumulative_counts[-1] ** (1 / 3) + 1e-6, MAX_BINS))
        model_ids, starts, stops = _list_quantile_bins(cumulative_counts, max(max_bins, 1))

        def compute_edges(indices: np.ndarray) -> np.ndarray:
            """Compute the midpoint between each of ``x[indices]`` and the previous score."""
            midpoints = compute_midpoint_edges(
                x.take(indices - 1, mode="clip"), x.take(indices, mode="clip")
            )
            return np.select([indices == 0, indices == len(x)], sample.scale.bounds, midpoints)

        # Each bin has a Beta(a, b) prior whose mean is the bin's midpoint, or else the prevalence.
        prior_mean = np.full(len(model_ids), cumulative_events[-1] / cumulative_counts[-1])
        if not sample.scale.is_ranking_only:
            bin_bounds = np.array([compute_edges(starts), compute_edges(stops)])
            prior_mean = sample.scale.to_probabilities(bin_bounds).mean(axis=0)
        prior_mean = prior_mean.clip(1e-9, 1 - 1e-9)
        prior_count = BBQ_PRIOR_SAMPLE_SIZE / np.bincount(model_ids)[model_ids]
        a, b = prior_count * prior_mean, prior_count * (1 - prior_mean)
        positives = (cumulative_events[stops] - cumulative_events[starts]).clip(0)
        negatives = (cumulative_counts[stops] - cumulative_counts[starts] - positives).clip(0)
        posterior = softmax(
            np.bincount(model_ids, betaln(a + positives, b + negatives) - betaln(a, b))
        )
        bin_means = (a + positives) / (prior_count + positives + negatives)

        active_ids = np.flatnonzero(posterior > 1e-9)
        step_starts, values = np.unique(starts[np.isin(model_ids, active_ids)]), 0.0
        for model_id in active_ids:
            bins = slice(*model_ids.searchsorted([model_id, model_id + 1]))
            indices = starts[bins].searchsorted(step_starts, side="right") - 1
            values += posterior[model_id] / posterior[active_ids].sum() * bin_means[bins][indices]
        return StepFunction(sample.scale, compute_edges(step_starts), np.clip(values, 0, 1))


def _aggregate_tied_scores(sample: Sample) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the sorted distinct scores, clipped, with their effective counts and event rates."""
    x, _, weight, rates = group_tied_scores(sample.scores, sample.y, sample.weights.values)
    return (
        x.astype(float).clip(-MAX_FINITE_SCORE, MAX_FINITE_SCORE),
        weight * sample.compute_null_information_ratio(),
        rates,
    )


def _list_quantile_bins(
    cumulative_counts: np.ndarray, max_bins: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """List the bins of all equal-frequency binnings with up to `max_bins` bins.

    Return each bin's model index, and its start and stop indices into the distinct scores.
    """
    bin_counts = np.arange(1, max_bins + 1)
    if max_bins > MAX_BBQ_MODELS:
        bin_counts = np.unique(np.geomspace(1, max_bins, MAX_BBQ_MODELS).round().astype(int))
    model_ids = np.arange(len(bin_counts)).repeat(bin_counts)
    model_offsets = bin_counts.cumsum() - bin_counts
    quantiles = (np.arange(len(model_ids)) - model_offsets[model_ids]) / bin_counts[model_ids]
    starts = cumulative_counts.searchsorted(quantiles * cumulative_counts[-1] * (1 - 1e-12))
    score_count = len(cumulative_counts) - 1
    # Ties can leave a bin empty.
    is_nonempty = (starts < score_count) & ((quantiles == 0) | (np.diff(starts, prepend=-1) > 0))
    stops = np.append(starts[is_nonempty][1:], 0)
    return model_ids[is_nonempty], starts[is_nonempty], np.where(stops == 0, score_count, stops)


@dataclass(eq=False, repr=False)
class IsotonicMethod(CalibrationMethod):
    """Isotonic regression: the monotone least-squares fit, by pool adjacent violators."""

    name = "isotonic"
    maps = (PiecewiseLinear,)

    out_of_bounds: Literal["clip", "nan"] = "clip"

    def _check_options(self) -> None:
        check_choice("out_of_bounds", self.out_of_bounds, ("clip", "nan"))

    @property
    def _is_bounded(self) -> bool:
        return self.out_of_bounds == "nan"

    def _fit_with_description(self, sample: Sample) -> tuple[CalibrationMap, str | None]:
        if not has_decreasing_trend(sample):
            return super()._fit_with_description(sample)
        complement = self._fit_binary(replace(sample, y=1.0 - sample.y))
        return replace(complement, values=1 - complement.values), None

    def _fit_binary(self, sample: Sample) -> PiecewiseLinear:
        x, (min_score, max_score) = sample.scores, sample.score_range
        if max(-min_score, max_score) > MAX_FINITE_SCORE:
            x = x.astype(float).clip(-MAX_FINITE_SCORE, MAX_FINITE_SCORE)
        blocks = fit_isotonic_blocks(x, sample.y, sample.weights.values)
        knots = np.array([blocks.min_score, blocks.max_score], dtype=float).T.ravel()
        # A summary's scores are bin means, so its score range extends beyond the outer knots.
        knots[0], knots[-1] = (
            min(knots[0], max(min_score, -MAX_FINITE_SCORE)),
            max(knots[-1], min(max_score, MAX_FINITE_SCORE)),
        )
        is_distinct = np.append(True, knots[1:] != knots[:-1])
        values = blocks.event_rate.repeat(2)
        return PiecewiseLinear(
            sample.scale, knots[is_distinct], values[is_distinct], self.out_of_bounds == "nan"
        )


class VennAbersMethod(CalibrationMethod):
    """Inductive Venn-Abers prediction.

    For every possible test score, p₀ and p₁ are the isotonic fits after adding that score with the
    label 0 and 1. The point prediction is p₁ / (1 − p₀ + p₁).
    """

    name = "venn-abers"
    maps = (IntervalStepFunction,)

    def _fit_with_description(self, sample: Sample) -> tuple[CalibrationMap, str | None]:
        if not has_decreasing_trend(sample):
            return super()._fit_with_description(sample)
        complement = self._fit_binary(replace(sample, y=1.0 - sample.y))
        lower, upper = 1 - complement.upper, 1 - complement.lower
        return replace(complement, values=1 - complement.values, lower=lower, upper=upper), None

    def _fit_binary(self, sample: Sample) -> IntervalStepFunction:
        x, counts, rates = _aggregate_tied_scores(sample)
        upper_indices, upper = compute_venn_abers_upper(rates, counts)
        reversed_indices, reversed_upper = compute_venn_abers_upper(1 - rates[::-1], counts[::-1])
        # p₀ steps up at a score, and p₁ just after one. A logit may be computed from several
        # columns, so logits that differ only by rounding error are treated as tied.
        lower_edges = x[len(x) - reversed_indices[:0:-1]] - sample.scale.edge_tolerance
        tie_limits = x[upper_indices[1:] - 1] + sample.scale.edge_tolerance
        upper_edges = np.maximum(np.nextafter(tie_limits, np.inf), tie_limits + 1e-307)
        min_score = sample.scale.bounds[0]
        edges = np.unique(np.concatenate([[min_score], lower_edges, upper_edges]).clip(min_score))
        edges = edges[edges <= MAX_FINITE_SCORE]
        lower = 1 - reversed_upper[::-1][lower_edges.searchsorted(edges, side="right")]
        upper = upper[upper_edges.searchsorted(edges, side="right")]
        return IntervalStepFunction(sample.scale, edges, upper / (1 - lower + upper), lower, upper)
