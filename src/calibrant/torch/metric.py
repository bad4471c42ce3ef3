"""The expected calibration error (ECE) as a streaming torch metric."""

import math
from functools import reduce
from typing import get_args

import numpy as np
import torch
from torch import Tensor, distributed, nn

from calibrant.exceptions import InvalidInputError
from calibrant.export.torch_module import get_float64_device
from calibrant.formatting.docstrings import fill_docstring
from calibrant.torch.input_checks import (
    TensorScale,
    build_label_error,
    check_logit_scale,
    check_probability_batch,
    check_softmax_input,
    compute_scale_statistics,
    compute_softmax_statistics,
    find_invalid_labels,
)
from calibrant.torch.model_io import to_label_tensor
from calibrant.torch.shapes import (
    ClassAxis,
    check_class_axis,
    flatten_to_rows,
    infer_class_axis_from_labels,
)
from calibrant.validation.errors import check_binning_options, check_choice
from calibrant.validation.options import MetricKind

# Torch's CPU kernels vectorize along contiguous memory, so shorter rows are faster transposed.
_MIN_CONTIGUOUS_CLASSES = 32
# The following sizes are numbers of logits.
_MAX_BUFFERED_BATCH_SIZE = 2**13  # for smaller batches, torch's per-call overhead dominates
_BUFFER_CAPACITY = 2**15
_CPU_BLOCK_SIZE = 2**18  # keeps a block's probabilities in the cache
_DEVICE_BLOCK_SIZE = 2**26  # only bounds the memory use


@fill_docstring
class CalibrationError(nn.Module):
    """Accumulate `calibrant.metrics.expected_calibration_error` over batches of logits.

    The state is one sum per bin, on the device of the logits, so memory use is constant.

    Parameters
    ----------
    n_bins : int, default 10
        The number of equal-width bins.
    {kind}
    ignore_index : int or None, default -100
        Rows with this label are excluded.
    class_axis : int, None or "auto"
        As in `Scaler`. None treats each element as a binary logit, which pools multilabel columns.
    across_processes : bool, default True
        Under ``torch.distributed``, `compute` sums over all processes, so each must call it.
    scale : {"auto", "logit", "probability"}, default "auto"
        The scale of the input. "auto" expects logits, and raises an error if all values since the
        last `reset` are valid probabilities, unless the outcomes show that they are logits.

    Examples
    --------
    >>> error = CalibrationError()
    >>> error.update(torch.zeros(4), torch.tensor([1, 1, 1, 0]))
    >>> error.compute()
    tensor(0.2500)
    """

    def __init__(
        self,
        n_bins: int = 10,
        *,
        kind: MetricKind | None = None,
        ignore_index: int | None = -100,
        class_axis: ClassAxis = "auto",
        across_processes: bool = True,
        scale: TensorScale = "auto",
    ) -> None:
        super().__init__()
        check_binning_options(n_bins, "uniform")
        if kind is not None:
            check_choice("kind", kind, get_args(MetricKind))
        check_class_axis(class_axis)
        check_choice("scale", scale, get_args(TensorScale))
        self.n_bins, self.kind, self.ignore_index = n_bins, kind, ignore_index
        self.class_axis, self.across_processes, self.scale = class_axis, across_processes, scale
        self.reset()

    def reset(self) -> None:
        """Discard the accumulated state."""
        # These are not registered buffers: DDP would overwrite them with those of rank 0, and
        # .half() would round them.
        self._residual_sums: Tensor | None = None
        self._row_count = 0
        self._class_count: int | None = None
        self._batch_buffer: SmallBatchBuffer | None = None
        self._scale_statistics: np.ndarray | None = None
        self._softmax_statistics: np.ndarray | None = None
        if self.scale == "auto":  # they become None once a value proves that the input is logits
            self._scale_statistics = compute_scale_statistics(torch.empty(0, 1), None)
            self._softmax_statistics = np.zeros(2)

    def update(self, logits: Tensor, labels: Tensor) -> None:
        """Add a batch. An invalid batch raises an error and leaves the state unchanged.

        Parameters
        ----------
        logits : tensor
            Any shape that `Scaler` accepts or returns.
        labels : tensor
            Class indices or, with one logit per row, outcomes in [0, 1].
        """
        logits, labels = torch.as_tensor(logits), to_label_tensor(labels)
        if self._batch_buffer is not None and self._batch_buffer.try_append(logits, labels):
            if self._batch_buffer.is_full():
                self._flush_buffer()
            return
        self._accumulate_batch(logits.detach(), labels.detach())
        is_logit = self._scale_statistics is None and self.scale != "probability"
        if (
            self._batch_buffer is None
            and is_logit
            and SmallBatchBuffer.supports_batch(logits, labels)
        ):
            self._batch_buffer = SmallBatchBuffer(logits, self.ignore_index)

    def _flush_buffer(self) -> None:
        if self._batch_buffer is not None and self._batch_buffer.labels:
            self._accumulate_batch(*self._batch_buffer.concatenate_batches())
            self._batch_buffer.clear()

    def _accumulate_batch(self, logits: Tensor, labels: Tensor) -> None:
        if logits.numel() == 0:
            return
        z, y = self._flatten_batch(logits, labels)
        class_count = max(z.shape[1], 2)
        if self._class_count not in (None, class_count):
            raise InvalidInputError(
                f"logits has {class_count} classes, but earlier batches had {self._class_count}; "
                "call reset first"
            )
        block_length = 1 + (_CPU_BLOCK_SIZE if z.is_cpu else _DEVICE_BLOCK_SIZE) // class_count
        sums, row_count, statistics = self._residual_sums, self._row_count, self._scale_statistics
        softmax_statistics = self._softmax_statistics
        for start in range(0, len(z), block_length):
            block = slice(start, start + block_length)
            scores, outcomes = _select_labeled_rows(z[block], y[block], self.ignore_index)
            scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
            if self.scale == "probability" and len(scores):
                check_probability_batch(scores)
            elif statistics is not None:
                statistics = _add_statistics(statistics, compute_scale_statistics(scores, outcomes))
            if softmax_statistics is not None:
                block_statistics = compute_softmax_statistics(scores, outcomes)
                softmax_statistics = _add_statistics(softmax_statistics, block_statistics)
            block_sums = _sum_residuals_by_bin(
                *_to_binary_outcomes(scores, outcomes, self.kind, self.scale == "probability"),
                self.n_bins,
            )
            sums = block_sums if sums is None else block_sums + sums.to(block_sums.device)
            row_count += len(outcomes)
        if z.shape[1] > 1:  # logits do not sum to 1 by chance, so later batches cannot settle this
            check_logit_scale(statistics)
            check_softmax_input(softmax_statistics)
        self._residual_sums, self._row_count, self._class_count = sums, row_count, class_count
        self._scale_statistics, self._softmax_statistics = statistics, softmax_statistics

    def _flatten_batch(self, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Reshape to (n, k) logits and (n,) labels, on a device that supports float64."""
        axis = self.class_axis
        if axis == "auto":
            is_inferable = logits.ndim > 2 and (
                labels.shape != logits.shape or 1 in logits.shape[1:]
            )
            axis = infer_class_axis_from_labels(logits, labels) if is_inferable else -1
        z, y = flatten_to_rows(logits, labels, axis)
        if y.shape[1] > 1:
            raise InvalidInputError(
                f"labels has the shape of logits, {tuple(logits.shape)}, but expected one class "
                "index per row; pass class_axis=None if each element is a binary or multilabel "
                "logit, or convert one-hot labels to indices with argmax over the class axis"
            )
        device = get_float64_device(z.device)
        return z.to(device), y[:, 0].to(device)

    def compute(self) -> Tensor:
        """Compute the ECE of all rows since the last `reset`, without clearing the state.

        Returns
        -------
        torch.Tensor
            A scalar, which is NaN if there were no labeled rows.
        """
        self._flush_buffer()
        local_sums = self._residual_sums
        host_sums = None if local_sums is None else local_sums.cpu()
        local_state = host_sums, self._row_count, self._scale_statistics
        states = [local_state]
        if self.across_processes and distributed.is_available() and distributed.is_initialized():
            # Gather objects, not tensors: a process with no batch does not know the tensor's shape.
            states *= distributed.get_world_size()
            distributed.all_gather_object(states, local_state)
        check_logit_scale(reduce(_add_statistics, (statistics for _, _, statistics in states)))
        all_sums = [sums for sums, _, _ in states if sums is not None]
        if not all_sums:
            return torch.tensor(torch.nan)
        row_count = sum(count for _, count, _ in states)
        error = torch.stack(all_sums).sum(dim=0).abs().sum(dim=1).mean() / row_count
        return error.float().to("cpu" if local_sums is None else local_sums.device)

    def forward(self, logits: Tensor, labels: Tensor) -> None:
        """Call `update`. No per-batch ECE is returned, because their mean would be biased.

        Parameters
        ----------
        logits, labels
            As in `update`.
        """
        self.update(logits, labels)


class SmallBatchBuffer:
    """Copies of small CPU batches, which are binned together to amortize torch's overhead.

    Only batches that pass a fast validity check are buffered, so an invalid batch still raises an
    error in the `update` call that passes it.
    """

    def __init__(self, template: Tensor, ignore_index: int | None) -> None:
        self._row_shape, self._dtype = template.shape[1:], template.dtype
        self._column_count = template[0].numel()
        self._valid_labels = {*range(max(self._column_count, 2)), ignore_index}
        self.clear()

    @staticmethod
    def supports_batch(logits: Tensor, labels: Tensor) -> bool:
        """Return whether `logits` is a small 1-D or 2-D CPU tensor with one label per row."""
        return (
            logits.is_cpu
            and logits.dtype in (torch.float32, torch.float64)
            and 0 < logits.numel() <= _MAX_BUFFERED_BATCH_SIZE
            and logits.ndim <= 2
            and labels.shape == logits.shape[:1]
        )

    def try_append(self, logits: Tensor, labels: Tensor) -> bool:
        """Buffer a batch and return True, if it is valid and matches the dtype and row shape."""
        is_compatible = logits.dtype == self._dtype and logits.shape[1:] == self._row_shape
        if not (is_compatible and self.supports_batch(logits, labels)):
            return False
        z, y = (logits.detach() if logits.requires_grad else logits).numpy(), labels.tolist()
        if not (self._valid_labels.issuperset(y) and math.isfinite(np.vdot(z, z))):
            return False
        self.logits.append(z.copy())
        self.labels += y
        return True

    def is_full(self) -> bool:
        return len(self.labels) * self._column_count >= _BUFFER_CAPACITY

    def concatenate_batches(self) -> tuple[Tensor, Tensor]:
        """Return the buffered logits and labels as one batch."""
        labels = np.fromiter(self.labels, np.int64, len(self.labels))
        return torch.from_numpy(np.concatenate(self.logits)), torch.from_numpy(labels)

    def clear(self) -> None:
        self.logits: list[np.ndarray] = []
        self.labels: list[int] = []


def _add_statistics(left: np.ndarray | None, right: np.ndarray | None) -> np.ndarray | None:
    """Add the statistics of two batches. If either is None, for logits, so is the result."""
    return None if left is None or right is None else left + right


def _sum_residuals_by_bin(p: Tensor, outcome: Tensor, n_bins: int) -> Tensor:
    """Return Σ (outcome − probability) by evaluated class and bin."""
    residuals = outcome - p.double()
    bins = (p * n_bins).long().clamp_(0, n_bins - 1)
    sums = residuals.new_zeros(len(p), n_bins).scatter_add_(1, bins, residuals)
    if sums.sum().isnan():
        raise InvalidInputError(
            "logits contains NaN, or a row whose maximum is infinite; drop those rows"
        )
    return sums


def _select_labeled_rows(z: Tensor, y: Tensor, ignore_index: int | None) -> tuple[Tensor, Tensor]:
    """Drop the rows labeled `ignore_index`, and validate the remaining labels."""
    max_label, row_count = max(z.shape[1] - 1, 1), len(y)
    y = y.double() if y.is_floating_point() else y.long()  # in uint8, −100 wraps to 156
    low, high = (bound.item() for bound in y.aminmax())
    if ignore_index is not None and low <= ignore_index <= high:
        row_indices = (y != ignore_index).nonzero()[:, 0]
        z, y = z.index_select(0, row_indices), y.index_select(0, row_indices)
        low, high = (bound.item() for bound in y.aminmax()) if len(y) else (0, 0)
    has_fractional_indices = z.shape[1] > 2 and y.is_floating_point() and bool(y.frac().any())
    if has_fractional_indices or not 0 <= low <= high <= max_label:
        invalid_labels = find_invalid_labels(y.numpy(force=True), max_label + 1)
        raise build_label_error(invalid_labels, max_label + 1, ignore_index, len(y) < row_count)
    return z, y


def _to_binary_outcomes(
    z: Tensor, y: Tensor, kind: MetricKind | None, is_probability: bool
) -> tuple[Tensor, Tensor]:
    """Return probabilities and binary outcomes, of shape (k, n) if classwise and else (1, n)."""
    k = z.shape[1]
    if k <= 2:
        p = z[:, -1] if is_probability else (z[:, 0] if k == 1 else z[:, 1] - z[:, 0]).sigmoid()
        if kind == "top-label":
            p, y = torch.maximum(p, 1 - p), torch.where(p > 0.5, y, 1 - y)
        return p[None], y[None]
    y = y.long()
    if is_probability:
        p = z.T
    else:
        p = z.T.contiguous().softmax(dim=0) if k < _MIN_CONTIGUOUS_CLASSES else z.softmax(dim=1).T
    if kind == "classwise":
        return p, (torch.arange(k, device=y.device)[:, None] == y).double()
    # On a CPU, NumPy's argmax is many times faster than torch's.
    prediction = torch.from_numpy(z.numpy().argmax(axis=1)) if z.is_cpu else z.argmax(dim=1)
    return p.amax(dim=0)[None], (prediction == y).double()[None]
