"""Entry points that validate scores, labels and weights, and convert them to a `Sample`."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Literal, NamedTuple, cast

import numpy as np

from calibrant.exceptions import (
    AmbiguousInputError,
    InvalidInputError,
    InvalidParameterError,
    RowError,
    ScaleMismatchError,
)
from calibrant.numerics.arrays import Array
from calibrant.numerics.blocks import compute_value_range, map_blocks
from calibrant.validation.alignment import IndexAlignment, check_row_alignment
from calibrant.validation.censoring import find_max_horizon, weight_for_censoring
from calibrant.validation.column_names import match_label_columns
from calibrant.validation.constants import MAX_CLASSES
from calibrant.validation.containers import (
    ArrayLike,
    as_2d_array,
    as_array,
    as_float_array,
    as_score_array,
    get_category_order,
    get_column_names,
    get_score_column_names,
    is_tensor,
    squeeze_column,
)
from calibrant.validation.errors import check_choice, format_list, format_option, format_value
from calibrant.validation.evidence import find_label_permutation
from calibrant.validation.follow_up import EVENT
from calibrant.validation.inference import (
    LabelMapping,
    add_distribution,
    check_columns_are_classes,
    check_no_zero_padding,
    check_not_survival_probabilities,
    resolve_scale,
    validate_inferred_options,
)
from calibrant.validation.label_inference import encode_labels
from calibrant.validation.labels import LabelSpec, is_first_class_positive, is_one_vs_rest
from calibrant.validation.masks import NO_MASKS, MaskRule
from calibrant.validation.options import SCALE_OPTIONS, Label, ScaleOption
from calibrant.validation.sample import (
    InputMetadata,
    Sample,
    Weights,
    find_nonzero_weight_rows,
    validate_weights,
)
from calibrant.validation.scales import (
    PROBABILITY,
    Scale,
    check_row_sums,
    check_scores,
)
from calibrant.validation.schema import ScoreSchema
from calibrant.validation.time_to_event import TimeToEvent

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

_MAX_ASSIGNMENT_LABELS = 512  # the assignment problem is too slow for more labels


class InputOptions(NamedTuple):
    """The user's options for interpreting the input, and the purpose of the sample."""

    scale: ScaleOption = "auto"
    pos_label: Label = None
    classes: ArrayLike | None = None
    purpose: Literal["fit", "evaluate_scores", "evaluate_probabilities"] = "fit"
    """How the sample is used.

    With "evaluate_probabilities", the scores are the `p` of a metric, and each row of
    probabilities must already sum to 1. With "evaluate_scores", they are validated as for a fit.
    """
    move_positive_column_last: bool = False
    """If True, two columns are swapped when the first is positive. Evaluation always does so."""
    column_names: list[Label] | None = None
    """The names of the score columns, for scores that have none."""
    max_device_columns: int = 0
    """Scores with up to this many columns stay on their GPU. All other data moves to the CPU."""
    split_by_outcome: bool = False
    """Whether each label in a bin of a summary has its own mean score."""
    was_scale_inferred: bool = False
    """Whether `scale` is the result of an earlier inference, and so was not passed by the user."""
    mask_rule: MaskRule | None = None
    """The rule for masked classes, if it was already inferred from other rows."""
    allows_immature_rows: bool = False
    """If True, the rows of a `TimeToEvent` are not weighted for censoring, however many are."""

    @property
    def is_evaluation(self) -> bool:
        """Whether the sample is only evaluated, so that no score distribution is saved."""
        return self.purpose != "fit"

    @property
    def requires_probabilities(self) -> bool:
        """Whether the scores are the `p` of a metric."""
        return self.purpose == "evaluate_probabilities"

    @property
    def scores_parameter_name(self) -> str:
        """The name of the scores parameter in error messages."""
        return "p" if self.requires_probabilities else "scores"

    @property
    def is_scale_inferred(self) -> bool:
        """Whether the user passed no scale."""
        return self.scale == "auto" or self.was_scale_inferred

    def with_resolved_scale(self, scale: ScaleOption) -> InputOptions:
        """Return options that validate more rows with `scale`, instead of inferring it again."""
        return self._replace(scale=scale, was_scale_inferred=self.is_scale_inferred)

    def with_fixed_encoding(
        self, scale: ScaleOption, classes: np.ndarray, column_count: int
    ) -> InputOptions:
        """Return options that validate more rows with an already resolved `scale` and `classes`."""
        options = self.with_resolved_scale(scale)
        if column_count == 1 and not is_one_vs_rest(classes.tolist()):
            return options._replace(pos_label=classes.tolist()[1], classes=None)
        return options._replace(classes=classes.tolist())

    def match_sample(self, sample: Sample) -> InputOptions:
        """Return options that validate more rows with the scale and class order of `sample`."""
        options = self._replace(
            move_positive_column_last=sample.metadata.columns_swapped, mask_rule=sample.mask_rule
        )
        return options.with_fixed_encoding(
            sample.input_scale.name, sample.input_classes, sample.metadata.column_count
        )

    def validate_scores(
        self, x: Array, score_range: tuple[float, float], counts: np.ndarray | None
    ) -> tuple[Array, Scale]:
        """Resolve the scale of `x`, and return the checked scores and that scale."""
        scale = resolve_scale(self.scale, x, score_range, counts)
        if not self.requires_probabilities or scale is not PROBABILITY:
            return check_scores(x, score_range, scale, self.scores_parameter_name), scale
        error_template = (
            "{} is not a probability in [0, 1]; apply a calibrator first, or pass "
            f"{format_option('scale', 'logit')}, 'percent' or 'logprob'"
        )
        x = check_scores(x, score_range, scale, "p", error_template)
        if x.ndim == 2:
            check_row_sums(
                x, "p", "pass one distribution over the classes in each row, or one model at a time"
            )
        return x, scale

    def validate_inferred_options(self, sample: Sample, mapping: LabelMapping) -> Sample:
        """Return `sample`, or raise if its outcomes contradict the inferred scale or labels."""
        return validate_inferred_options(
            sample, mapping, scale_inferred=self.scale == "auto", evaluation_only=self.is_evaluation
        )


DEFAULT_INPUT_OPTIONS = InputOptions()


class AggregatedInput:
    """Base class of aggregated rows, which are passed in place of scores, labels and weights."""

    scale: ScaleOption
    """The scale option that was passed when the rows were aggregated."""

    def _to_sample(self, options: InputOptions) -> Sample:
        """Validate the aggregated rows as `validate_input` would validate the original rows."""
        raise NotImplementedError


class MultilabelSample(NamedTuple):
    """One binary `Sample` per label, all on the same scale."""

    scale: Scale
    """The scale of `samples`."""
    labels: list[Label]
    score_names: list[Label] | None
    samples: Iterator[Sample | None]
    """Validated lazily. A label whose rows all have weight 0 yields None."""
    score_schema: ScoreSchema


def validate_input(
    scores: ArrayLike | AggregatedInput | None,
    y: ArrayLike | AggregatedInput | None,
    sample_weight: ArrayLike | None = None,
    counts: ArrayLike | None = None,
    options: InputOptions = DEFAULT_INPUT_OPTIONS,
) -> Sample:
    """Validate arrays or a summary, and resolve the scale and the classes.

    Rows of weight 0 are dropped before their scores and labels are checked.
    """
    check_choice("scale", options.scale, SCALE_OPTIONS)
    summary = next((data for data in (scores, y) if isinstance(data, AggregatedInput)), None)
    if summary is None:
        sample, mapping = validate_arrays(scores, y, sample_weight, counts, options)
        if sample.follow_up is not None:
            return _validate_time_to_event(sample, mapping, options)
        return options.validate_inferred_options(sample, mapping)
    if sum(data is not None for data in (scores, y, sample_weight, counts)) > 1:
        raise InvalidParameterError(
            "a summary already contains the scores, y, sample_weight and counts; pass it alone"
        )
    if options.scale == "auto":
        options = options._replace(scale=summary.scale)
    elif summary.scale not in ("auto", options.scale):
        raise ScaleMismatchError(
            f"the summary has scale={summary.scale!r}, but scale={options.scale!r} is required"
        )
    sample = summary._to_sample(options)
    return replace(sample, metadata=sample.metadata.drop_row_mapping())


def _validate_time_to_event(sample: Sample, mapping: LabelMapping, options: InputOptions) -> Sample:
    """Check that the scores are risks of the event of `sample`, and weight it for censoring."""
    assert sample.follow_up is not None
    if sample.classes.tolist() != [0, 1]:
        raise InvalidParameterError(
            "the scores must be the risk of the event, since y is a TimeToEvent; select the event "
            f"with {format_option('event_of_interest')}, not with {format_option('pos_label')} or "
            f"{format_option('classes')}"
        )
    if options.allows_immature_rows and (
        find_max_horizon(sample.follow_up, sample.weights.counts) is not None
    ):
        check_not_survival_probabilities(sample, mapping)  # the other checks need the event rate
        return sample
    weighted_sample = weight_for_censoring(sample)
    check_not_survival_probabilities(weighted_sample, mapping)
    options.validate_inferred_options(weighted_sample, mapping)
    return sample if options.allows_immature_rows else weighted_sample


def validate_evaluation_input(
    y: ArrayLike | AggregatedInput,
    p: ArrayLike | None,
    sample_weight: ArrayLike | None,
    counts: ArrayLike | None,
    pos_label: Label,
    classes: ArrayLike | None,
    scale: ScaleOption = "probability",
) -> Sample:
    """Validate the input of a metric, and convert `p` to probabilities. One class is allowed."""
    options = InputOptions(scale, pos_label, classes, purpose="evaluate_probabilities")
    sample = validate_input(p, y, sample_weight, counts, options)
    require_probabilistic_scale(sample)
    return sample.to_probabilities()


def validate_model_inputs[Name, Validated](
    y: object, p: Mapping[Name, ArrayLike], validate_model: Callable[[ArrayLike], Validated]
) -> dict[Name, Validated]:
    """Apply `validate_model` to each model in `p`, and check that all have the rows of `y`."""
    IndexAlignment(y, "y").check_dependent_arguments(p=dict(p))
    samples = {}
    for name, probabilities in p.items():
        try:
            samples[name] = validate_model(probabilities)
        except ValueError as error:
            error_class = (
                type(error) if isinstance(error, AmbiguousInputError) else InvalidInputError
            )
            raise error_class(f"model {format_value(name)}: {error}") from None
    return samples


def require_probabilistic_scale(sample: Sample) -> None:
    """Raise ScaleMismatchError if the scores of `sample` cannot be converted to probabilities."""
    if sample.scale.is_ranking_only:
        raise ScaleMismatchError(
            f"p has the ranking scale {sample.scale.name!r}, but measuring calibration requires "
            f"probabilities; apply a calibrator first, or pass {format_option('scale', 'percent')} "
            f"or {format_option('scale', 'logit')} if p is on that scale"
        )


def validate_arrays(
    scores: object,
    y: object,
    sample_weight: ArrayLike | None,
    counts: ArrayLike | None,
    options: InputOptions,
) -> tuple[Sample, LabelMapping]:
    """Validate arrays like `validate_input`, without checking the inferred options."""
    follow_up = y._follow_up if isinstance(y, TimeToEvent) else None
    if follow_up is None:
        x, input_labels = _convert_arrays(scores, y, options)
    else:  # censoring weights are computed on the CPU
        is_event = (follow_up.status == EVENT).view(np.int8)
        x, input_labels = _convert_arrays(scores, is_event, options._replace(max_device_columns=0))
    input_row_count = len(x)
    importance = validate_weights(sample_weight, "sample_weight", input_row_count)
    row_counts = validate_weights(counts, "counts", input_row_count)
    alignment = check_row_alignment(scores, y, sample_weight, counts, options.scores_parameter_name)
    if follow_up is not None and x.ndim == 2 and x.shape[1] > 2:
        raise InvalidInputError(
            f"{options.scores_parameter_name} has {x.shape[1]} columns, but y is a TimeToEvent; "
            "pass one column, the risk of its event by its horizon"
        )
    if (row_indices := find_nonzero_weight_rows(importance, row_counts)) is not None:
        x, input_labels = x[row_indices], input_labels[row_indices]
        follow_up = follow_up and follow_up.take(row_indices)
        importance, row_counts = (
            None if array is None else array[row_indices] for array in (importance, row_counts)
        )

    spec = LabelSpec(
        options.pos_label,
        options.classes,
        score_names=options.column_names or get_column_names(scores),
        label_names=get_column_names(y),
        category_order=get_category_order(y),
        allow_missing_classes=options.requires_probabilities,
    )
    score_range = compute_value_range(x)
    try:
        # A label matrix comes first: if it is multilabel, that is why the scores don't sum to 1.
        labels = encode_labels(input_labels, x, spec) if input_labels.ndim == 2 else None
        x, scale = options.validate_scores(x, score_range, row_counts)
        labels = labels or encode_labels(input_labels, x, spec)
    except RowError as error:
        row = error.row if row_indices is None else int(row_indices[error.row])
        raise RowError(error.parameter_name, row, error.column, error.reason) from None

    mask_rule = options.mask_rule or NO_MASKS
    if x.ndim == 2 and not options.requires_probabilities:
        if options.mask_rule is None:
            order = labels.alternative_order
            y_candidates = [labels.y] if order is None else [labels.y, np.take(order, labels.y)]
            mask_rule = MaskRule.from_scores(x, score_range[0], scale, y_candidates, row_counts)
        if scale.supports_masking and mask_rule.is_in_mask_range(score_range[0], scale):
            x = _apply_rowwise(partial(mask_rule.replace_sentinels, scale=scale), x, x.dtype)
            score_range = compute_value_range(x)
    input_scores, schema = x, ScoreSchema(scale, mask_rule)
    if not options.is_evaluation:
        schema = add_distribution(
            schema,
            x,
            score_range,
            row_counts,
            is_scale_inferred=options.is_scale_inferred,
        )
    metadata = InputMetadata(
        column_count=1 if x.ndim == 1 else x.shape[1],
        column_names=options.column_names or get_score_column_names(scores),
        schema=schema,
        row_count=input_row_count,
        row_indices=row_indices,
        alignment=alignment,
    )
    if scale.base is not scale:
        x = _apply_rowwise(partial(mask_rule.to_base, scale=scale), x, float)
    min_score, max_score = scale.bounds
    if scale.base is not scale or not min_score <= score_range[0] <= score_range[1] <= max_score:
        score_range = compute_value_range(x)
    weights = Weights.from_importance(len(x), importance, row_counts)
    sample = Sample(
        x, labels.y, scale.base, labels.classes, score_range, weights, metadata, follow_up=follow_up
    )
    mapping = LabelMapping(
        labels.source, labels.alternative_order, is_one_hot=input_labels.ndim == 2
    )
    if metadata.column_count == 2:
        sample = _reduce_to_positive_score(sample, options)
    if metadata.column_count > 2 and scale.supports_masking:
        check_no_zero_padding(sample, input_scores)
    if metadata.column_count > 1 and options.classes is None:
        check_columns_are_classes(sample, input_scores, are_named=mapping.source == "explicit")
    return sample, mapping


def _convert_arrays(scores: object, y: object, options: InputOptions) -> tuple[Array, np.ndarray]:
    """Convert `scores` and `y` to arrays of equal length. A single column becomes 1-D."""
    if y is None:
        raise InvalidInputError("y is required, got None; pass the observed outcome of each row")
    name = options.scores_parameter_name
    x = squeeze_column(as_score_array(scores, name, options.max_device_columns))
    labels = squeeze_column(as_array(y, "y"))
    if labels.dtype.names:
        raise InvalidInputError(
            "y is a structured array; if it has survival data, pass TimeToEvent(y, horizon=...)"
        )
    if 0 in x.shape:
        raise InvalidInputError(
            f"{name} is empty, with shape {tuple(x.shape)}; at least one score is required"
        )
    if len(labels) != len(x):
        raise InvalidInputError(
            f"{name} has {len(x)} rows and y has {len(labels)}; the lengths must be equal"
        )
    if x.ndim == 2 and x.shape[1] > MAX_CLASSES:
        raise InvalidInputError(f"{name} has {x.shape[1]:,} columns; the limit is {MAX_CLASSES:,}")
    return x, labels


def _reduce_to_positive_score(sample: Sample, options: InputOptions) -> Sample:
    """Reduce the two score columns of `sample` to the score of the positive class."""
    columns, scale = sample.scores, sample.scale
    if (options.is_evaluation or options.move_positive_column_last) and is_first_class_positive(
        sample.classes, options.pos_label
    ):
        columns, names = columns[:, [1, 0]], sample.metadata.column_names
        metadata = replace(
            sample.metadata, column_names=names and names[::-1], columns_swapped=True
        )
        sample = replace(sample, y=1.0 - sample.y, classes=sample.classes[::-1], metadata=metadata)
    x = _apply_rowwise(
        scale.to_positive_score, columns, columns.dtype if scale.is_probability else float
    )
    sample = replace(sample, scores=x, score_range=compute_value_range(x))
    if (
        scale.is_probability
        and not is_tensor(x)
        and x.itemsize < 8
        and sample.score_range[1] > 0.999
    ):
        return replace(
            sample, float64_probabilities=_compute_float64_probabilities(columns[:, 0], x)
        )
    return sample


def _compute_float64_probabilities(negative: np.ndarray, positive: np.ndarray) -> np.ndarray:
    """Recover the float64 probabilities of the positive class from two low-precision columns.

    Near 1, the `negative` column has the digits that `positive` lost. Elsewhere, a value that is
    the rounding of a four-decimal number is restored to that number.
    """
    p = positive.astype(float)
    rounded_p = p.round(4)
    p = np.where(rounded_p.astype(positive.dtype) == positive, rounded_p, p)
    return np.where(
        positive > 0.999, positive / np.add(negative, positive, dtype=float).clip(1e-300), p
    )


def _apply_rowwise(function: Callable[[Array], Array], x: Array, dtype: DTypeLike) -> Array:
    """Apply a row-wise `function` to a whole tensor, or to a NumPy array in blocks."""
    with np.errstate(under="ignore"):
        return function(x) if is_tensor(x) else map_blocks(function, x, dtype)


def validate_multilabel_inputs(
    scores: ArrayLike,
    y: ArrayLike | None,
    sample_weight: ArrayLike | None,
    counts: ArrayLike | None,
    options: InputOptions,
) -> MultilabelSample:
    """Validate multilabel `scores` and `y`, both of shape (n, k).

    `sample_weight` has shape (n,) or (n, k). A weight of 0 marks an unknown label.
    """
    check_choice("scale", options.scale, SCALE_OPTIONS)
    x, outcomes = as_2d_array(as_float_array(scores, "scores")), as_2d_array(as_array(y, "y"))
    if outcomes.shape != x.shape or x.size == 0:
        raise InvalidInputError(
            f"scores has shape {x.shape} and y has shape {outcomes.shape}; both must be nonempty, "
            "with one row per observation and one column per label"
        )
    check_row_alignment(scores, y, sample_weight, counts)
    label_count = x.shape[1]
    score_names, labels = get_column_names(scores), get_column_names(y)
    order = (
        None if score_names is None or labels is None else match_label_columns(score_names, labels)
    )
    if order and labels:
        outcomes, labels = outcomes[:, order], [labels[index] for index in order]
    weights = _validate_multilabel_weights(sample_weight, x.shape, labels, score_names)
    flat_sample = _validate_flattened(x, outcomes, weights, counts, options)
    if not order and 1 < label_count <= _MAX_ASSIGNMENT_LABELS:
        _check_label_order(x, flat_sample, labels or list(range(label_count)))
    # The positive class is inferred from all columns, since one column may have only one class.
    options = options._replace(
        scale=flat_sample.input_scale.name, classes=flat_sample.classes, pos_label=None
    )

    def validate_column(column: int) -> Sample | None:
        column_weights = None if weights is None else weights[:, column]
        if column_weights is not None and not column_weights.any():
            return None
        try:
            return validate_input(
                np.ascontiguousarray(x[:, column]),
                outcomes[:, column],
                column_weights,
                counts,
                options,
            )
        except RowError as error:
            error_column = column if error.parameter_name in ("scores", "y") else None
            raise RowError(error.parameter_name, error.row, error_column, error.reason) from None

    labels = labels or score_names or []
    return MultilabelSample(
        flat_sample.scale,
        labels if len(set(labels)) == label_count else list(range(label_count)),
        score_names,
        map(validate_column, range(label_count)),
        cast(ScoreSchema, flat_sample.metadata.schema),
    )


def _validate_multilabel_weights(
    sample_weight: ArrayLike | None,
    shape: tuple[int, ...],
    labels: list[Label] | None,
    score_names: list[Label] | None,
) -> np.ndarray | None:
    """Broadcast `sample_weight` to `shape`, matching its columns by name to labels or scores."""
    if sample_weight is None:
        return None
    weights = as_2d_array(as_float_array(sample_weight, "sample_weight"))
    if weights.shape not in (shape, (shape[0], 1)):
        raise InvalidInputError(
            f"sample_weight has shape {weights.shape}; expected ({shape[0]},) for one weight per "
            f"row, or {shape} for one per score"
        )
    weights, weight_names = np.broadcast_to(weights, shape), get_column_names(sample_weight)
    for names in (labels, score_names):
        if (
            weight_names
            and names
            and len(weight_names) == len(names)
            and (order := match_label_columns(names, weight_names))
        ):
            return weights[:, order]
    return weights


def _validate_flattened(
    x: np.ndarray,
    y: np.ndarray,
    weights: np.ndarray | None,
    counts: ArrayLike | None,
    options: InputOptions,
) -> Sample:
    """Validate all multilabel scores of nonzero weight as a single binary sample."""
    row_counts = validate_weights(counts, "counts", len(x))
    try:
        sample, _ = validate_arrays(
            x.ravel(),
            y.ravel(),
            None if weights is None else weights.ravel(),
            None if row_counts is None else row_counts.repeat(x.shape[1]),
            options,
        )
    except RowError as error:
        row, column = divmod(error.row, x.shape[1])
        raise RowError(error.parameter_name, row, column, error.reason) from None
    # "explicit" skips the direction test. Labels differ in bias, so the combined outcomes may
    # decrease with the score although each label's outcomes increase (Simpson's paradox).
    return validate_inferred_options(
        sample,
        LabelMapping("explicit"),
        scale_inferred=options.scale == "auto",
        evaluation_only=False,
    )


def _check_label_order(x: np.ndarray, flat_sample: Sample, labels: list[Label]) -> None:
    """Raise if score columns that were matched by position predict each other's labels."""
    y, weights = flat_sample.y, flat_sample.weights.values
    if (rows := flat_sample.metadata.row_indices) is not None:
        y, weights = np.zeros(x.size), np.zeros(x.size)
        y[rows], weights[rows] = flat_sample.y, flat_sample.weights.to_array()
    weights = None if weights is None else weights.reshape(x.shape)
    if (order := find_label_permutation(x, y.reshape(x.shape), weights)) is not None:
        raise AmbiguousInputError(
            f"the score columns were matched by position to the labels {format_list(labels)}, but "
            f"they predict {format_list([labels[index] for index in order])}; reorder the labels "
            "accordingly. If the model really confuses these labels, name each score column after "
            "its label"
        )
