"""Nonparametric calibrators: isotonic regression, histogram binning, BBQ and Venn-Abers."""

from dataclasses import dataclass, replace
from typing import Literal, cast

import numpy as np

from calibrant.estimators.base import Calibrator
from calibrant.exceptions import InvalidInputError, InvalidParameterError
from calibrant.formatting.docstrings import fill_docstring
from calibrant.maps import (
    CalibrationMap,
    HistogramMap,
    IntervalStepFunction,
    PiecewiseLinear,
    StepFunction,
)
from calibrant.maps.wrappers import build_shifted_base_map, get_prior_shift, shift_logits
from calibrant.methods.cutoffs import find_min_scores
from calibrant.methods.nonparametric import (
    BayesianBinningMethod,
    HistogramMethod,
    IsotonicMethod,
    VennAbersMethod,
)
from calibrant.numerics.arrays import Array, get_namespace
from calibrant.runtime.model import apply_map, to_input_array_type
from calibrant.validation.containers import ArrayLike, squeeze_column
from calibrant.validation.options import BinningStrategy
from calibrant.validation.scales import LOGIT, Scale
from calibrant.validation.schema import prepare_score_batch


@dataclass(frozen=True)
class IsotonicCurve:
    """A fitted isotonic curve, with the attribute names of scikit-learn's ``IsotonicRegression``.

    Examples
    --------
    >>> curve = IsotonicCalibration().fit([1, 2, 3, 4], [0, 1, 0, 1]).isotonic_
    >>> curve.X_thresholds_, curve.y_thresholds_
    (array([1., 2., 3., 4.]), array([0. , 0.5, 0.5, 1. ]))
    """

    curve: PiecewiseLinear
    shift: float
    """The offset that `with_prior` adds to the calibrated logit."""
    input_scale: Scale
    """The scale of the user's scores, which are converted to its base before `curve` is applied."""

    @property
    def X_thresholds_(self) -> np.ndarray:
        """The scores at the knots, on the scale of the fitted scores."""
        knots, scale = np.unique(self.curve.knots), self.input_scale
        return knots if scale is scale.base else find_min_scores(scale, knots.astype(float))

    @property
    def y_thresholds_(self) -> np.ndarray:
        """The calibrated probability at each of `X_thresholds_`."""
        return (
            cast(PiecewiseLinear, build_shifted_base_map(self._map))
            .values[: len(self.X_thresholds_)]
            .copy()
        )

    @property
    def _map(self) -> CalibrationMap:
        curve = replace(self.curve, scale=LOGIT)
        return shift_logits(curve, np.array(self.shift)) if self.shift else curve

    def predict(self, scores: ArrayLike) -> np.ndarray:
        """Evaluate the curve.

        Parameters
        ----------
        scores : array-like of shape (n,)
            Real numbers, on the scale of `X_thresholds_`.

        Returns
        -------
        ndarray of shape (n,)
        """
        x = squeeze_column(prepare_score_batch(scores, None))
        if x.ndim != 1:
            raise InvalidInputError(f"scores must have one column, got {x.shape[1]} columns")
        return apply_map(self._map, self.input_scale.to_base(x))


@fill_docstring
@dataclass(eq=False, repr=False)
class IsotonicCalibration(Calibrator, method_class=IsotonicMethod):
    """Isotonic regression of outcomes on scores, with linear interpolation between thresholds.

    Zadrozny and Elkan (2002), doi:10.1145/775047.775151. The curve is increasing, unless the
    outcomes have a significant decreasing trend.

    Parameters
    ----------
    out_of_bounds : {"clip", "nan"}, default "clip"
        The output for a score outside the fitted range: the value at the nearest bound, or NaN.
    {scale}
    {pos_label, classes}

    Attributes
    ----------
    isotonic_ : IsotonicCurve or list of them
        The fitted curve.
    {fitted}

    Examples
    --------
    >>> IsotonicCalibration().fit([1, 1, 4, 4, 4], [0, 1, 0, 1, 1]).transform([1, 4]).round(3)
    array([0.5  , 0.667])
    """

    out_of_bounds: Literal["clip", "nan"] = "clip"

    @property
    def isotonic_(self) -> IsotonicCurve | list[IsotonicCurve]:
        """The fitted `IsotonicCurve`; a list with one per class for more than two classes."""
        scale = self.fitted_.scale
        if self.map_.is_binary and (shift := get_prior_shift(self.map_)) is not None:
            return IsotonicCurve(cast(PiecewiseLinear, self.map_.base_map), float(shift), scale)
        return self._extract_per_class(lambda curve: IsotonicCurve(curve, 0.0, scale))


@fill_docstring
@dataclass(eq=False, repr=False)
class HistogramBinning(Calibrator, method_class=HistogramMethod):
    """Histogram binning: the mean label of each probability bin, or the midpoint of an empty bin.

    Zadrozny and Elkan (2001), "Obtaining calibrated probability estimates from decision trees
    and naive Bayesian classifiers".

    Parameters
    ----------
    {bins}
    {scale}
        This method accepts logits only with an explicit ``scale="logit"``.
    {pos_label, classes}

    Attributes
    ----------
    bin_edges_, bin_calibrations_ : ndarray or list of them
        The bin edges, which are probabilities on every scale, and the calibrated probability of
        each bin.
    {fitted}

    Examples
    --------
    >>> HistogramBinning(2).fit([0.1, 0.2, 0.6, 0.9], [0, 1, 1, 1]).bin_calibrations_
    array([0.5, 1. ])
    """

    n_bins: int = 10
    strategy: BinningStrategy = "uniform"

    @property
    def bin_edges_(self) -> np.ndarray | list[np.ndarray]:
        """The bin edges from 0 to 1; a list with one array per class for multiclass scores."""
        starts = np.atleast_2d(cast(HistogramMap, self.map_.base_map).starts)
        edges = [np.append(np.unique(class_starts), 1.0) for class_starts in starts]
        return edges[0] if self.map_.is_binary else edges

    @property
    def bin_calibrations_(self) -> np.ndarray | list[np.ndarray]:
        """The probability of each bin; a list with one array per class for multiclass scores."""
        return self._extract_per_class(
            lambda histogram: histogram.values[: len(np.unique(histogram.starts))].copy()
        )


@fill_docstring
@dataclass(eq=False, repr=False)
class BayesianBinning(Calibrator, method_class=BayesianBinningMethod):
    """Bayesian binning into quantiles (BBQ).

    It averages equal-frequency binnings, weighted by their marginal likelihoods. Naeini, Cooper and
    Hauskrecht (2015), doi:10.1609/aaai.v29i1.9602. Each bin has a beta prior centered on its
    midpoint or, for ``scale="score"``, on the overall event rate.

    Parameters
    ----------
    max_bins : int, optional
        The maximum number of bins. The default is the paper's 10 ∛n.
    {scale}
    {pos_label, classes}

    Attributes
    ----------
    {fitted}

    Examples
    --------
    >>> cal = BayesianBinning().fit([0.1] * 40 + [0.9] * 40, [0, 0, 0, 1] * 10 + [0, 1, 1, 1] * 10)
    >>> cal.transform([0.1, 0.9]).round(2)
    array([0.25, 0.75])
    """

    max_bins: int | None = None


@dataclass(frozen=True, eq=False)
class _UnnormalizedOneVsRestMap(CalibrationMap):
    """One-vs-rest probabilities that are not normalized to sum to 1."""

    class_maps: StepFunction

    def compute_probabilities(self, x: Array) -> Array:
        return self.class_maps.compute_probabilities(self.scale.to_one_vs_rest(x))


@fill_docstring
class VennAbers(Calibrator, method_class=VennAbersMethod):
    """The inductive Venn-Abers predictor: p₁ / (1 − p₀ + p₁).

    p₀ and p₁ are the isotonic fits with the new observation added with label 0 and with label 1.
    Vovk, Petej and Fedorova (2015), "Large-scale probabilistic predictors with and without
    guarantees of validity", arXiv:1511.00213. The fit takes O(n log n).

    Parameters
    ----------
    {scale}
    {pos_label, classes}

    Attributes
    ----------
    {fitted}

    Examples
    --------
    >>> cal = VennAbers().fit([1, 2, 3, 4], [0, 1, 0, 1])
    >>> cal.predict_interval([2.5]).round(3), cal.transform([2.5])
    (array([[0.333, 0.667]]), array([0.5]))
    """

    @fill_docstring
    def predict_interval(self, scores: ArrayLike) -> np.ndarray:
        """Compute the interval [p₀, p₁], which contains the calibrated probability.

        Parameters
        ----------
        {scores}

        Returns
        -------
        ndarray of shape (n, 2), or (n, k, 2) for more than two classes
            Multiclass intervals are one-vs-rest and are not normalized. They raise a ValueError
            after `with_prior`.
        """
        calibration_map, x = self.map_, self.fitted_.read_scores(scores)
        if not calibration_map.is_binary and get_prior_shift(calibration_map) is not None:
            raise InvalidParameterError(
                "one-vs-rest intervals are undefined after with_prior; call predict_interval on "
                "the calibrator that with_prior was called on"
            )
        score_schema = self.fitted_.score_schema
        mask_rule = score_schema.mask_rule
        if not calibration_map.is_binary:  # a mask would normalize the one-vs-rest bounds
            score_schema = replace(score_schema, mask_rule=replace(mask_rule, is_enabled=False))
        bounds = []
        for bound_map in cast(IntervalStepFunction, calibration_map.base_map).build_bound_maps():
            if calibration_map.is_binary:
                shifted_map = calibration_map.replace_base_map(bound_map)
                bounds.append(apply_map(shifted_map, x, None, score_schema, all_classes=True)[:, 1])
            else:
                one_vs_rest_map = _UnnormalizedOneVsRestMap(bound_map.scale, bound_map)
                p = apply_map(one_vs_rest_map, x, None, score_schema)
                if mask_rule.is_enabled:
                    p = get_namespace(p).where(mask_rule.find_masked(x, score_schema.scale), 0.0, p)
                bounds.append(p)
        return to_input_array_type(get_namespace(x).stack(bounds, axis=-1), scores)
