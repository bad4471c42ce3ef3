"""Vector scaling, matrix scaling and Dirichlet calibration: softmax(W z + b) with an L2 penalty.

The three methods differ only in whether W is diagonal, and whether z is a logit or ln p.
"""

from dataclasses import dataclass, replace
from numbers import Real
from typing import ClassVar, Literal

import numpy as np

from calibrant.exceptions import InvalidParameterError, NotApplicableError
from calibrant.maps import AffineSoftmaxMap, BinaryAffineMap, BinaryMap, LogisticMap
from calibrant.maps.adjusted_softmax import DesignTerms
from calibrant.methods.base import CalibrationMethod
from calibrant.methods.multiclass.empirical_bayes import (
    CLASS_BIAS_GROUP,
    CLASS_SLOPE_GROUP,
    CoefficientGroup,
    compute_principal_axes,
    fit_empirical_bayes,
    fit_with_fixed_priors,
)
from calibrant.methods.multiclass.likelihood import MulticlassLikelihood
from calibrant.methods.multiclass.pilot_fit import PilotFit
from calibrant.methods.temperature import to_two_column_logits
from calibrant.numerics.arrays import softmax, subtract_row_max
from calibrant.numerics.blocks import reduce_blocks
from calibrant.validation.errors import format_value
from calibrant.validation.logit_sample import LogitSample
from calibrant.validation.sample import Sample

MAX_FULL_MATRIX_CLASSES = 4096  # a larger matrix would exceed the size limit of a saved file
MAX_HESSIAN_ENTRIES = 2**22  # over all class Hessians; allows a full-rank matrix to 161 classes
MATRIX_PRIOR_STD = 0.6  # of the full matrix's total contribution to one class's logit
MIN_PENALTY = 1e-6  # keeps the coefficients finite when the classes are separable


@dataclass(eq=False, repr=False)
class PenalizedAffineMethod(CalibrationMethod):
    """Multinomial logistic regression softmax(W z + b), shrunk towards temperature scaling."""

    maps = (AffineSoftmaxMap, BinaryAffineMap, LogisticMap)
    use_full_matrix: ClassVar[bool]
    """If False, W is diagonal."""
    use_log_softmax: ClassVar[bool] = False
    """If True, z is ln p even if the scores are logits."""

    penalty: float | Literal["auto"] = "auto"

    def _check_options(self) -> None:
        penalty = self.penalty
        is_number = isinstance(penalty, Real) and not isinstance(penalty, bool)
        if not (is_number and 0 <= float(penalty) < np.inf) and format_value(penalty) != "'auto'":
            raise InvalidParameterError(
                f"penalty={format_value(penalty)} must be 'auto' or a finite non-negative number"
            )

    def _fit_binary(self, sample: Sample) -> BinaryMap:
        logit_sample = LogitSample.from_sample(sample)
        softmax_map = self._fit_multiclass(to_two_column_logits(logit_sample.sample))
        matrix = softmax_map.weights if self.use_full_matrix else np.diag(softmax_map.weights)
        negative_slope, positive_slope = matrix[1] - matrix[0]
        intercept = np.array(softmax_map.biases[1] - softmax_map.biases[0])
        common_args = sample.scale, logit_sample.min_logit, logit_sample.max_logit, intercept
        if self.use_log_softmax:
            return BinaryAffineMap(
                *common_args,
                left_slope=np.array(positive_slope),
                right_slope=np.array(-negative_slope),
            )
        return LogisticMap(*common_args, slope=np.array(positive_slope))

    def _fit_multiclass(self, sample: Sample) -> AffineSoftmaxMap:
        if self.use_full_matrix and len(sample.classes) > MAX_FULL_MATRIX_CLASSES:
            raise NotApplicableError(
                f"scores has {len(sample.classes):,} columns, but the method {self.name!r} "
                f"supports up to {MAX_FULL_MATRIX_CLASSES:,}; use VectorScaling or the default"
            )
        penalty = None if self.penalty == "auto" else max(float(self.penalty), MIN_PENALTY)
        pilot = PilotFit.from_sample(sample, exact=penalty is not None)
        return _fit_affine_softmax(pilot, self.use_full_matrix, self.use_log_softmax, penalty)


class VectorMethod(PenalizedAffineMethod):
    """Vector scaling: a slope and a bias for each class."""

    name = "vector"
    use_full_matrix = False


class MatrixMethod(PenalizedAffineMethod):
    """Matrix scaling: a full matrix applied to the logits."""

    name = "matrix"
    use_full_matrix = True


class DirichletMethod(MatrixMethod):
    """Dirichlet calibration: a full matrix applied to the log probabilities."""

    name = "dirichlet"
    use_log_softmax = True


def _fit_affine_softmax(
    pilot: PilotFit, use_full_matrix: bool, use_log_softmax: bool, penalty: float | None
) -> AffineSoftmaxMap:
    """Fit W and b with the L2 `penalty` or, if it is None, with empirical Bayes priors."""
    sample, class_count, slope = pilot.sample, len(pilot.sample.classes), pilot.slope
    unfitted_map = AffineSoftmaxMap(
        sample.scale, pilot.max_logit_range, pilot.clip_bound, use_log_softmax, None, None
    )
    dtype = np.float32 if pilot.use_float32 else np.float64

    def compute_moments(x: np.ndarray, weight: np.ndarray) -> np.ndarray:
        z = slope * unfitted_map.compute_input_logits(x)
        p = softmax(z)
        variance = p * (1 - p) + 1e-9
        return np.array(
            [weight / sample.total_weight @ values for values in (variance, variance * z, z)]
        )

    mean_variance, weighted_logit_mean, logit_mean = reduce_blocks(
        compute_moments, sample.scores, sample.weights.values
    )
    # Centering on the variance-weighted mean makes a class's slope orthogonal to its bias.
    class_center = weighted_logit_mean / mean_variance
    axes, groups = np.empty((class_count, 0)), [CLASS_SLOPE_GROUP, CLASS_BIAS_GROUP]
    if use_full_matrix:
        covariance = np.zeros((class_count, class_count))
        # Each partial sum is a k × k matrix, so the blocks are larger than in `reduce_blocks`.
        for rows in np.array_split(np.arange(len(sample)), 1 + sample.score_count // 2**20):
            centered = slope * unfitted_map.compute_input_logits(sample.scores[rows]) - logit_mean
            normalized_weight = sample.weights.to_array()[rows] / sample.total_weight
            covariance += (centered.T * normalized_weight) @ centered
        axes, variances = compute_principal_axes(
            covariance, int(np.sqrt(MAX_HESSIAN_ENTRIES / class_count))
        )
        groups.append(CoefficientGroup(len(variances), MATRIX_PRIOR_STD / np.sqrt(variances.sum())))

    def compute_terms(x: np.ndarray) -> DesignTerms:
        z = slope * unfitted_map.compute_input_logits(x)
        inputs = np.ones((len(z), 1), dtype)
        if use_full_matrix:
            inputs = np.hstack([inputs, (z - logit_mean) @ axes], dtype=dtype)
        return DesignTerms(
            [subtract_row_max(z).astype(dtype)], (z - class_center).astype(dtype), inputs
        )

    likelihood = MulticlassLikelihood(pilot, compute_terms)
    if penalty is None:
        shared_weights, class_weights = fit_empirical_bayes(likelihood, [], groups)
    else:
        shared_weights, class_weights = fit_with_fixed_priors(
            likelihood,
            class_groups=[CoefficientGroup(group.size, penalty**-0.5) for group in groups],
            temperature_group=CoefficientGroup(1, MIN_PENALTY**-0.5),
        )
    diagonal = shared_weights[0] + class_weights[0]
    biases = class_weights[1] - class_weights[0] * class_center
    if not use_full_matrix:
        return replace(unfitted_map, weights=slope * diagonal, biases=biases)
    matrix = (axes @ class_weights[2:]).T
    return replace(
        unfitted_map,
        weights=slope * (np.diag(diagonal) + matrix),
        biases=biases - matrix @ logit_mean,
    )
