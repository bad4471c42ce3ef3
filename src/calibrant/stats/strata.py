"""A sample divided into strata, such as periods or grades, that are each estimated separately."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from calibrant.numerics.quantiles import assign_quantile_blocks
from calibrant.stats.clusters import MAX_TIME_STEPS, Clusters
from calibrant.stats.partition import Partition
from calibrant.stats.weight_model import CensoredWeightModel, WeightModel, compute_censoring_ratio
from calibrant.validation.censoring import remove_censoring_weights
from calibrant.validation.sample import Sample

_BIN_COUNT = 5


@dataclass(frozen=True, eq=False)
class StratifiedSample:
    """A sample and its `strata`, with the weights, groups and times that its variances depend on.

    The estimates of a stratum depend on its own rows only, so they equal those of the same rows in
    any other analysis. The exception is the weight of an outcome that the stratum lacks.
    """

    sample: Sample
    strata: Partition = field(default=Partition())
    parent: StratifiedSample | None = None
    """The sample from which these rows were selected, for the weight of an absent outcome."""
    source: StratifiedSample | None = None
    """The sample whose rows were aggregated to these, which has their weight model."""

    @cached_property
    def y(self) -> np.ndarray:
        """The binary outcomes, as float64."""
        return self.sample.y.astype(float, copy=False)

    @cached_property
    def weight(self) -> np.ndarray:
        return self.sample.weights.to_array()

    @property
    def is_independent(self) -> bool:
        """Whether the sample has neither groups nor times."""
        return self.sample.groups is None and self.sample.times is None

    @property
    def is_iid(self) -> bool:
        """Whether the observations are independent and equally weighted."""
        return self.is_independent and not self.sample.weights.has_importance

    @property
    def has_heavy_weights(self) -> bool:
        """Whether a few weights dominate in any stratum, so that `weight_model` is needed."""
        if self.sample.censoring is not None and not self.uncensored.has_heavy_weights:
            return False
        return self.sample.weights.has_importance and bool(self.weight_model.strength.any())

    @property
    def uncensored(self) -> StratifiedSample:
        """The same rows with only the user's weights."""
        return self if self.sample.censoring is None else self._uncensored

    @cached_property
    def _uncensored(self) -> StratifiedSample:
        sample = remove_censoring_weights(self.sample)
        return StratifiedSample(sample, self.strata, self.parent and self.parent.uncensored)

    def sum_weighted(self, values: np.ndarray) -> np.ndarray:
        """Compute the weighted sum of the rows' `values` in each stratum."""
        return self.strata.sum(values, self.sample.weights.values)

    @cached_property
    def total_weight(self) -> np.ndarray:
        """The sum of the weights in each stratum."""
        if self.strata.codes is None:
            return np.array([self.sample.total_weight])
        sums = np.bincount(self.strata.codes, self.sample.weights.values, self.strata.size)
        return sums.astype(float)

    @cached_property
    def event_rate(self) -> np.ndarray:
        """The weighted mean of the binary outcomes in each stratum."""
        return (self.sum_weighted(self.y) / self.total_weight).clip(0, 1)

    @cached_property
    def group_clusters(self) -> Clusters | None:
        """The intersections of the groups with the strata. None without groups."""
        groups = self.sample.groups
        return None if groups is None else Clusters.from_groups(groups, self.strata)

    @cached_property
    def time_steps(self) -> np.ndarray | None:
        """The rank of each row's time, with dense times merged. None without times."""
        if (times := self.sample.times) is None:
            return None
        return assign_quantile_blocks(times, self.sample.weights.to_count_array(), MAX_TIME_STEPS)

    @property
    def max_burst_fraction(self) -> np.ndarray:
        """The fraction of a cluster's rows that may have an outcome at once, if none has had it.

        A group may be copies of one case. A time may have its expected number of events at once.
        """
        if self.sample.groups is not None:
            return np.ones(self.strata.size)
        p = self.sample.scores
        return (self.sum_weighted(p * (1 - p)) / self.total_weight).clip(1e-12)

    @cached_property
    def score_bins(self) -> Partition:
        """Up to five bins of rows with similar scores. A multiclass sample has one."""
        if not self.sample.is_binary:
            return Partition()
        counts = self.sample.weights.to_count_array()
        return Partition(assign_quantile_blocks(self.sample.scores, counts, _BIN_COUNT), _BIN_COUNT)

    @cached_property
    def weight_model(self) -> WeightModel:
        """The model of the importance weights."""
        if self.source is not None:
            return self.source.weight_model
        if (censoring := self.sample.censoring) is not None:
            base = self.uncensored.weight_model
            return CensoredWeightModel(
                self.y,
                base.p,
                self.sample.weights,
                self.strata,
                base.get_default_ratio,
                base,
                censoring,
            )
        return self._fit_weight_model(self.strata, lambda: self.weight_ratio)

    @cached_property
    def weight_ratio(self) -> float:
        """The weight of an event divided by that of a non-event, over all rows of the parent."""
        if (censoring := self.sample.censoring) is not None:
            base = self.uncensored
            ratio = compute_censoring_ratio(self.y, base.sample.weights, censoring, Partition())
            return base.weight_ratio * float(ratio.item())
        if self.parent is not None:
            return self.parent.uncensored.weight_ratio
        return float(self._fit_weight_model(Partition(), lambda: 1.0).ratio.item())

    def _fit_weight_model(self, strata: Partition, get_ratio: Callable[[], float]) -> WeightModel:
        """Fit the model. Multiclass weights are assumed not to depend on the class."""
        sample = self.sample
        y = self.y if sample.is_binary else np.full(len(sample), 0.5)
        if sample.is_binary and sample.scale.is_probability:
            p = sample.scores.astype(float, copy=False)
        else:
            p = np.full(len(y), np.average(y, weights=self.weight))
        return WeightModel(y, p, sample.weights, strata, get_ratio)

    def take(self, rows: np.ndarray | slice) -> StratifiedSample:
        """Select `rows`, keeping the numbering of the strata."""
        return StratifiedSample(self.sample.take(rows), self.strata.take(rows), self)
