"""`Scaler`, a torch module that applies any calibrator to the logits of a model."""

import json
import sys
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Self, get_args

import numpy as np
import torch
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from torch import Tensor, nn
from torch.autograd.forward_ad import unpack_dual

from calibrant.estimators.base import Calibrator
from calibrant.estimators.multicalibration import Multicalibration
from calibrant.estimators.registry import load
from calibrant.estimators.wrappers import PerGroup, PerLabel
from calibrant.exceptions import (
    InputWarning,
    InvalidInputError,
    InvalidParameterError,
    SavedFileError,
    emit_warning,
)
from calibrant.export.torch_module import MapBuffers, get_float64_device, set_full_precision
from calibrant.formatting.docstrings import fill_docstring
from calibrant.maps import CalibrationMap, compute_calibrated_logits
from calibrant.methods.base import get_method_options
from calibrant.numerics.arrays import Array, clip, get_namespace, log_softmax, to_column_major
from calibrant.numerics.blocks import map_blocks
from calibrant.torch.batches import collect_logits, to_batches
from calibrant.torch.input_checks import (
    TensorScale,
    build_label_error,
    check_logit_batch,
    check_logit_scale,
    check_probability_batch,
    compute_scale_statistics,
    find_invalid_labels,
)
from calibrant.torch.language_models import find_generative_model, prepare_decoder_labels
from calibrant.torch.model_io import LABEL_KEYS, compute_model_logits
from calibrant.torch.shapes import (
    ClassAxis,
    LogitReservoir,
    check_class_axis,
    infer_class_axis_from_size,
    move_class_axis_last,
)
from calibrant.validation.constants import MISSING_VALUE_CODES
from calibrant.validation.errors import check_choice, check_integer_range, format_value
from calibrant.validation.scales import PROBABILITY, ROW_SUM_TOLERANCE
from calibrant.validation.schema import ScoreSchema

DEFAULT_TABULAR_EPS = 1e-6  # keeps the logits finite where a lookup table outputs 0 or 1


@fill_docstring
class Scaler(nn.Module):
    """Run `model`, if any, and return calibrated logits of the same shape and dtype.

    The output is the logit (binary or multilabel) or the logarithm (multiclass) of the calibrated
    probability, so a sigmoid or a softmax recovers that probability.

    Parameters
    ----------
    calibrator : Calibrator
        The calibration method. `fit` fits a clone, and stores it as ``calibrator_``. A fitted
        calibrator can be used without calling `fit`.
    {model}
    {eps, device}
    class_axis : int, None or "auto"
        The class axis of the logits, or None if each element is a binary logit. "auto" selects the
        axis that is absent from the labels.
    ignore_index : int
        Rows with this label are excluded from the fit.
    multilabel : bool or None
        Whether each column is an independent binary label. None infers True if the labels have the
        shape of the logits and their rows do not sum to 1.
    max_rows : int or None
        The number of rows above which `fit` subsamples. None allows 256 MB of logits, and at most
        4,194,304 rows.
    scale : {"auto", "logit", "probability"}, default "auto"
        The scale of the model's output. "auto" expects logits, and raises an error if all values in
        `fit` are valid probabilities, unless the outcomes show that they are logits. The scaler
        returns logits on every scale.

    Attributes
    ----------
    calibrator_ : Calibrator
        The fitted calibrator.
    num_classes : int
        The number of logit columns seen during the fit.

    Examples
    --------
    >>> import calibrant as cb
    >>> logits, labels = torch.tensor([[0.0, 9.0]] * 4), torch.tensor([1, 1, 1, 0])
    >>> scaler = Scaler(cb.TemperatureScaling()).fit([(logits, labels)])
    >>> scaler(logits[:1]).softmax(dim=1)
    tensor([[0.2500, 0.7500]])
    """

    _device_buffer: Tensor
    """An empty buffer that tracks the device of the module."""

    def __init__(
        self,
        calibrator: Calibrator,
        model: nn.Module | None = None,
        eps: float | None = None,
        device: torch.device | str | None = None,
        *,
        class_axis: ClassAxis = "auto",
        ignore_index: int = -100,
        multilabel: bool | None = None,
        max_rows: int | None = None,
        scale: TensorScale = "auto",
    ) -> None:
        super().__init__()
        if not isinstance(calibrator, Calibrator) or isinstance(
            calibrator, PerGroup | Multicalibration
        ):
            raise InvalidParameterError(
                f"calibrator is a {type(calibrator).__name__}; expected a calibrator instance that "
                "needs only scores, such as calibrant.TemperatureScaling()"
            )
        get_method_options(calibrator._build_method())  # validates the options
        _check_settings(eps, class_axis, scale)
        if max_rows is not None:
            check_integer_range("max_rows", max_rows, 2, sys.maxsize)
        is_fitted = calibrator.__sklearn_is_fitted__()
        if scale == "auto" and not is_fitted and calibrator._base_calibrator.scale == "logit":
            scale = "logit"
        self.calibrator, self.model, self.eps = calibrator, model, eps
        self.class_axis, self.ignore_index = class_axis, ignore_index
        self.multilabel, self.max_rows, self.scale = multilabel, max_rows, scale
        self.map: MapBuffers | None = None
        self.register_buffer("_device_buffer", torch.empty(0, dtype=torch.uint8), persistent=False)
        if is_fitted:
            self._set_calibrator(calibrator)
        if device is not None:
            self.to(device)

    @property
    def trained(self) -> bool:
        """Whether the scaler has been fitted or loaded."""
        return self.map is not None

    @property
    def _resolved_class_axis(self) -> ClassAxis:
        return self._fitted_axis if self.class_axis == "auto" else self.class_axis

    def _check_fitted(self) -> MapBuffers:
        if self.map is None:
            raise NotFittedError(f"this {type(self).__name__} is not fitted yet; call fit first")
        return self.map

    def set_model(self, model: nn.Module | None) -> None:
        """Replace the model, and keep the fitted calibration.

        Parameters
        ----------
        model : torch.nn.Module or None
            If None, the inputs of the scaler are the logits.
        """
        self.model = model

    def fit(self, dataloader: object, labels: object = None, progress: bool = True) -> Self:
        """Fit the calibrator to held-out data. The model runs in eval mode and is not modified.

        Parameters
        ----------
        dataloader : iterable
            Batches, as tuples whose last item is the labels or as dicts with a "labels" key. If
            `labels` is passed, this is instead the input of a single batch.
        labels : tensor, optional
            The labels of that single batch.
        progress : bool, default True
            Whether to show a progress bar in a terminal or a notebook.

        Returns
        -------
        self
        """
        self._fit(to_batches(dataloader, labels, progress))
        return self

    def _fit(self, batches: Iterable[object], outputs: list[Tensor] | None = None) -> None:
        reservoir = LogitReservoir(self.max_rows)
        device = next(self.parameters(), self._device_buffer).device
        axis = collect_logits(
            self.model, batches, device, reservoir, self.class_axis, self.ignore_index, outputs
        )
        logits, labels, row_count = reservoir.to_arrays()
        if row_count > len(logits):
            emit_warning(
                f"fitted to a uniform sample of {len(logits):,} of the {row_count:,} rows, to "
                "bound memory; increase max_rows to use more",
                InputWarning,
            )
        calibrator = self._fit_calibrator(logits, labels, reservoir.has_ignored_rows)
        # The user passed no scale, so `calibrator_.transform` checks its batches.
        model = calibrator.fitted_
        schema = replace(model.score_schema, is_scale_inferred=self.scale == "auto")
        self._set_calibrator(calibrator._set_model(replace(model, score_schema=schema)), axis)

    def _fit_calibrator(
        self, logits: np.ndarray, labels: np.ndarray, has_ignored_rows: bool
    ) -> Calibrator:
        calibrator = clone(self.calibrator._base_calibrator)
        calibrator.set_params(scale="probability" if self.scale == "probability" else "logit")
        is_multilabel = isinstance(self.calibrator, PerLabel) or self.multilabel
        if is_multilabel is None and labels.shape[1] > 1:
            is_multilabel = np.abs(labels.sum(axis=1, dtype=float) - 1).max() > ROW_SUM_TOLERANCE
        x, y, mask = logits, labels, None
        if is_multilabel:
            if labels.shape != logits.shape:
                raise InvalidInputError(
                    "a multilabel fit needs one label per logit, but each row has 1 label and "
                    f"{logits.shape[1]} logits; for class indices, use neither multilabel=True nor "
                    "PerLabel"
                )
            mask = labels.astype(float) != self.ignore_index
            x, y, has_ignored_rows = (
                logits[mask][:, None],
                labels[mask],
                has_ignored_rows or not mask.all(),
            )
        class_count = max(x.shape[1], 2)
        if calibrator.classes is None and calibrator.pos_label is None:
            # In torch, labels are column indices, even if some classes do not occur.
            classes = list(range(class_count))
            if y.size == len(x) and (invalid_labels := find_invalid_labels(y, class_count)):
                if class_count > 2 or not _is_class_pair(y):
                    raise build_label_error(
                        invalid_labels, class_count, self.ignore_index, has_ignored_rows
                    )
                classes = np.unique(y).tolist()
                y = y == classes[1]
            calibrator.set_params(classes=classes)
        if self.scale == "probability":
            check_probability_batch(torch.from_numpy(x))
        elif self.scale == "auto":
            check_logit_scale(
                compute_scale_statistics(torch.from_numpy(x), torch.from_numpy(y.ravel()))
            )
        if mask is None:
            return calibrator.fit(logits, labels)
        return PerLabel(calibrator).fit(logits, labels * mask, None if mask.all() else mask)

    def _set_calibrator(self, calibrator: Calibrator, axis: ClassAxis = "auto") -> None:
        self.calibrator_, self.num_classes = calibrator, calibrator.n_features_in_
        self._fitted_axis = axis
        self._score_schema = calibrator.fitted_.score_schema
        self.map = MapBuffers(calibrator.map_, persistent=False).to(self._device_buffer.device)

    def get_extra_state(self) -> Tensor:
        """Serialize the fitted state to bytes, which dtype casts do not affect.

        Returns
        -------
        torch.Tensor
            A uint8 tensor that an unfitted scaler can load. It is empty if `trained` is False.
        """
        data = b""
        if self.trained:
            data = (
                json.dumps([self.eps, self._resolved_class_axis, self.scale]).encode()
                + b"\n"
                + self.calibrator_.to_bytes()
            )
        device = "cpu" if self._device_buffer.is_meta else self._device_buffer.device
        return torch.tensor(np.frombuffer(data, np.uint8), device=device)

    def set_extra_state(self, state: Tensor) -> None:
        """Restore the fitted state.

        Parameters
        ----------
        state : torch.Tensor
            The result of `get_extra_state`.
        """
        data = state.to(torch.uint8).numpy(force=True).tobytes()
        if self._device_buffer.is_meta:  # load_state_dict(assign=True) skips this buffer
            self._device_buffer = state.new_empty(0, dtype=torch.uint8)
        if not data:
            self.map = None
            vars(self).pop("calibrator_", None)
            return
        settings, _, content = data.partition(b"\n")
        calibrator = load(content)
        saved_name = calibrator._build_method().name
        if saved_name != (expected_name := self.calibrator._build_method().name):
            raise SavedFileError(
                f"the state was saved with method {saved_name!r}, but this scaler uses "
                f"{expected_name!r}; load it into a scaler of the same method"
            )
        eps, axis, *saved_scale = json.loads(settings)
        scale = saved_scale[0] if saved_scale else self.scale  # an older state has none
        _check_settings(eps, axis, scale)
        self.eps = eps
        if scale != "auto" or self.scale == "probability":  # keep an explicit scale="logit"
            self.scale = scale
        self._set_calibrator(calibrator, axis)

    def forward(self, inputs: object = None, *args: object, **kwargs: object) -> Tensor:
        """Run the model, and calibrate its logits.

        Parameters
        ----------
        inputs, *args, **kwargs
            The arguments of the model: tensors, a dict or keyword arguments.

        Returns
        -------
        torch.Tensor
            Calibrated logits, with the shape and dtype of the model's logits.
        """
        self._check_fitted()
        if inputs is None:
            inputs, kwargs = kwargs, {}
        if kwargs and self.model is not None:
            output = self.model(inputs, *args, **kwargs)
            return self._calibrate_logits(compute_model_logits(None, (output,)))
        decoder_labels = None
        if isinstance(inputs, Mapping) and (keys := [key for key in LABEL_KEYS if key in inputs]):
            decoder_labels = prepare_decoder_labels(
                find_generative_model(self.model), inputs[keys[0]], self.ignore_index
            )
        return self._calibrate_logits(
            compute_model_logits(self.model, (inputs, *args), decoder_labels)
        )

    def _calibrate_logits(self, logits: Tensor) -> Tensor:
        buffers, axis = self._check_fitted(), self._resolved_class_axis
        if axis == "auto":
            axis = infer_class_axis_from_size(logits, self.num_classes)
        z = move_class_axis_last(logits, axis)
        if z.shape[-1] not in ((1, 2) if buffers.host_map.is_binary else (self.num_classes,)):
            raise InvalidInputError(
                f"the logits have shape {tuple(logits.shape)}, but this scaler was fitted to "
                f"{self.num_classes} columns; pass one row of that length per case"
            )
        rows = z.reshape(-1, z.shape[-1])
        if self.scale != "logit" and _is_eager_cpu_tensor(rows):
            self._check_batch_scale(rows.detach() if rows.requires_grad else rows)
        output = _calibrate_logit_rows(
            buffers, self._score_schema, rows, self.eps, self.scale == "probability"
        ).reshape(z.shape)
        return output[..., 0] if axis is None or logits.ndim == 1 else output.movedim(-1, axis)

    def _check_batch_scale(self, rows: Tensor) -> None:
        """Raise ScaleMismatchError if `rows`, of shape (n, k), is not on the fitted scale."""
        if self.scale == "probability":  # NaN propagates, and a row of padding need not sum to 1
            check_probability_batch(rows.nan_to_num().reshape(-1, 1))
        elif 0 <= rows[0, 0].item() <= 1:
            is_multilabel = self._check_fitted().host_map.is_multilabel
            check_logit_batch(rows.reshape(-1, 1) if is_multilabel else rows, self._score_schema)

    def fit_predict(
        self, dataloader: object, labels: object = None, progress: bool = True
    ) -> Tensor:
        """Call `fit`, and return the calibrated logits of all batches. The model runs once.

        Parameters
        ----------
        dataloader, labels, progress
            As in `fit`.

        Returns
        -------
        torch.Tensor
        """
        outputs: list[Tensor] = []
        self._fit(to_batches(dataloader, labels, progress), outputs)
        return torch.cat([self._calibrate_logits(logits.detach()) for logits in outputs])


def _check_settings(eps: object, class_axis: object, scale: object) -> None:
    if eps is not None and not (isinstance(eps, int | float) and 1e-16 <= eps < 0.5):
        raise InvalidParameterError(f"eps={format_value(eps)} must be a number in [1e-16, 0.5)")
    check_class_axis(class_axis)
    check_choice("scale", scale, get_args(TensorScale))


def _is_class_pair(labels: np.ndarray) -> bool:
    """Return whether `labels` has two distinct values, of which neither marks unlabeled rows."""
    values = np.unique(labels).tolist()
    return values in ([-1, 1], [0, 255]) or (
        len(values) == 2
        and bool(np.isfinite(values).all())
        and {*MISSING_VALUE_CODES, 255}.isdisjoint(values)
    )


def _calibrate_logit_rows(
    buffers: MapBuffers,
    score_schema: ScoreSchema,
    z: Tensor,
    eps: float | None,
    is_probability: bool,
) -> Tensor:
    """Calibrate `z` of shape (n, k), clipping the logits to the finite range of its dtype.

    Eager CPU tensors are processed by NumPy in cache-sized blocks, which is several times faster.
    """
    dtype = z.dtype if z.is_floating_point() else torch.get_default_dtype()
    x = z.to(get_float64_device(z.device), torch.promote_types(dtype, torch.float32))
    max_value = torch.finfo(dtype).max
    if is_probability and not buffers.host_map.scale.is_probability:
        is_elementwise = x.shape[1] == 1 or buffers.host_map.is_multilabel
        x = PROBABILITY.clip_scores(x)
        x, is_probability = x.logit() if is_elementwise else x.log(), False
    if eps is None and buffers.host_map.base_map.is_lookup_table:
        eps = DEFAULT_TABULAR_EPS

    def apply_map(calibration_map: CalibrationMap, x: Array) -> Array:
        is_multiclass = x.shape[1] > 1 and not calibration_map.is_multilabel
        if is_multiclass:
            x = score_schema.mask_rule.replace_sentinels(x, score_schema.scale)
        # A calibrator that was fitted outside the scaler may expect probabilities.
        scale = calibration_map.scale
        scores = (
            scale.clip_scores(x)
            if is_probability
            else scale.from_logits(x, multiclass=is_multiclass)
        )
        output = compute_calibrated_logits(calibration_map, scores, eps)
        if is_multiclass and score_schema.mask_rule.is_enabled:
            xp = get_namespace(x)
            has_logit_masks = score_schema.scale.supports_masking and not is_probability
            mask = x == -np.inf if has_logit_masks else scores <= 0
            if xp is not np or mask.any():
                logits = xp.where(mask, -np.inf, clip(output, -max_value))
                if is_probability:  # a row of zeros becomes uniform
                    logits = xp.where(xp.all(mask, axis=1, keepdims=True), 0.0, logits)
                output = xp.where(xp.any(mask, axis=1, keepdims=True), log_softmax(logits), output)
        return clip(output, -max_value, max_value)

    if not _is_eager_cpu_tensor(x) or x.requires_grad:
        with set_full_precision(x):
            return apply_map(buffers.get_device_map(), x).to(z.device, dtype)
    array = x.numpy(force=True)
    with np.errstate(all="ignore"):
        result = map_blocks(
            lambda block: apply_map(buffers.host_map, to_column_major(block)), array, array.dtype
        )
    return torch.from_numpy(result).to(z.device, dtype)


def _is_eager_cpu_tensor(x: Tensor) -> bool:
    """Return whether `x` is a non-empty CPU tensor outside tracing, forward-mode AD and vmap."""
    return (
        not (torch.compiler.is_compiling() or torch.jit.is_tracing())
        and type(x) is Tensor
        and x.device.type == "cpu"
        and len(x) > 0
        and not torch._C._functorch.is_functorch_wrapped_tensor(x)
        and unpack_dual(x).tangent is None
    )
