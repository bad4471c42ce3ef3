"""Reshape logits to one row per prediction, and subsample those rows in bounded memory."""

from typing import Literal

import numpy as np
import torch
from torch import Tensor

from calibrant.exceptions import AmbiguousInputError, InvalidInputError, InvalidParameterError
from calibrant.validation.containers import as_array
from calibrant.validation.errors import format_value
from calibrant.validation.subsampling import ReservoirSampler

DEFAULT_MAX_LOGITS = 2**26  # 256 MB of float32, enough for ImageNet's 50,000 × 1,000 logits
DEFAULT_MAX_ROWS = 2**22

type ClassAxis = int | Literal["auto"] | None


def check_class_axis(axis: object) -> None:
    """Raise an error unless `axis` is a valid value of ``class_axis``."""
    if axis not in ("auto", None) and type(axis) is not int:
        raise InvalidParameterError(
            f"class_axis={format_value(axis)} must be an integer, None or 'auto'"
        )


def infer_class_axis_from_labels(logits: Tensor, labels: Tensor) -> int | None:
    """Return the axis of `logits` (3-D or more) that `labels` lacks or has with length 1."""
    shape, label_shape = tuple(logits.shape), tuple(labels.shape)
    axes = [
        axis
        for axis in range(1, len(shape))
        if label_shape in (shape[:axis] + shape[axis + 1 :], (*shape[:axis], 1, *shape[axis + 1 :]))
    ]
    # The class axis is usually second or last: (n, k, k) is ambiguous but not (n, k, k, w).
    axes = [axis for axis in axes if axis in (1, len(shape) - 1)] or axes
    if not axes and label_shape != shape:
        raise _build_shape_error(shape, label_shape)
    if len(axes) != 1:
        raise AmbiguousInputError(
            f"cannot infer the class axis from logits of shape {shape} and labels of shape "
            f"{label_shape}; pass its index as class_axis"
            + ("" if axes else ", or class_axis=None if each element is a binary logit")
        )
    return -1 if axes[0] == len(shape) - 1 else axes[0]


def infer_class_axis_from_size(logits: Tensor, column_count: int) -> int | None:
    """Return the class axis of `logits`, for a scaler fitted to shape (n, `column_count`)."""
    if logits.ndim < 3 or column_count == 1:
        return -1 if logits.ndim == 2 else None
    axes = [axis for axis in (1, -1) if logits.shape[axis] == column_count]
    if len(axes) > 1:
        raise AmbiguousInputError(
            f"cannot infer which axis of logits of shape {tuple(logits.shape)} has the "
            f"{column_count} classes; set the scaler's class_axis to its index"
        )
    return axes[0] if axes else -1  # the caller reports the wrong number of classes


def move_class_axis_last(logits: Tensor, axis: int | None) -> Tensor:
    """Move `axis` to the end, or append an axis of length 1 if there is no class axis."""
    if axis is None or logits.ndim == 1:
        return logits[..., None]
    if not -logits.ndim <= axis < logits.ndim:
        raise InvalidParameterError(
            f"class_axis={axis} is out of range for logits of shape {tuple(logits.shape)}; "
            f"expected {-logits.ndim} to {logits.ndim - 1}"
        )
    return logits.movedim(axis, -1)


def flatten_to_rows(logits: Tensor, labels: Tensor, axis: int | None) -> tuple[Tensor, Tensor]:
    """Reshape `logits` to (n, k), and `labels` to (n, 1) or, with one per logit, (n, k)."""
    z = move_class_axis_last(logits, axis)
    if axis is None and labels.squeeze().shape == logits.squeeze().shape:
        labels = labels.reshape(logits.shape)  # only one of them may have a channel axis
    y = move_class_axis_last(labels, axis) if labels.ndim == logits.ndim else labels[..., None]
    if y.shape[:-1] != z.shape[:-1] and logits.ndim == 1:
        y = labels
    if y.shape[:-1] != z.shape[:-1] or y.shape[-1] not in (1, z.shape[-1]):
        raise _build_shape_error(tuple(logits.shape), tuple(labels.shape))
    return z.reshape(-1, z.shape[-1]), y.reshape(-1, y.shape[-1])


def _build_shape_error(shape: tuple[int, ...], label_shape: tuple[int, ...]) -> InvalidInputError:
    """Build the error for labels of `label_shape` that do not match logits of `shape`."""
    advice = "pass one label per row of logits, or one per logit"
    size = label_shape[2 - len(shape) :]
    if (
        len(shape) in (4, 5)
        and label_shape[: -len(size)] in (shape[:1], (shape[0], 1), shape[:2])
        and size not in (shape[2:], shape[1:-1])
    ):
        mode = "bilinear" if len(shape) == 4 else "trilinear"
        advice = (
            "make the model resize its output to the resolution of the labels, with "
            f"torch.nn.functional.interpolate(logits, size={size}, mode={mode!r})"
        )
    return InvalidInputError(
        f"labels of shape {label_shape} do not match logits of shape {shape}; {advice}"
    )


class LogitReservoir:
    """A reservoir sample of at most `max_rows` rows of logits and labels."""

    def __init__(self, max_rows: int | None) -> None:
        self._max_rows, self._column_count = max_rows, 0
        self.has_ignored_rows = False
        self._sampler: ReservoirSampler[list[np.ndarray]] | None = None

    def add(self, logits: Tensor, labels: Tensor, row_indices: Tensor) -> None:
        """Add the rows at `row_indices`. Only sampled rows are copied from the device."""
        self.has_ignored_rows |= len(row_indices) < len(logits)
        if self._sampler is None:
            self._column_count = logits.shape[1]
            self._sampler = ReservoirSampler(
                self._max_rows
                or max(1, min(DEFAULT_MAX_LOGITS // self._column_count, DEFAULT_MAX_ROWS)),
                lambda chunk, selection: [array[selection] for array in chunk],
            )
        if logits.shape[1] != self._column_count:
            raise InvalidInputError(
                f"dataloader yields logits with {self._column_count} and then {logits.shape[1]} "
                "columns; all batches must have the same number of classes"
            )

        def fetch_rows(selection: np.ndarray) -> list[np.ndarray]:
            # Indexing makes a copy, which matters because a model or loader may reuse its buffers.
            z, y = logits[row_indices[selection]], labels[row_indices[selection]]
            z = z.to(torch.promote_types(z.dtype, torch.float32))
            return [as_array(z, "logits"), as_array(y, "labels")]

        self._sampler.add(len(row_indices), fetch_rows)

    def to_arrays(self) -> tuple[np.ndarray, np.ndarray, int]:
        """Return the sampled logits and labels, and the total number of rows added."""
        if self._sampler is None or not (chunks := self._sampler.get_chunks()):
            raise InvalidInputError("dataloader yielded 0 labelled rows; at least 1 is required")
        logits, labels = (np.concatenate(arrays) for arrays in zip(*chunks, strict=True))
        return logits, labels, self._sampler.seen_row_count
