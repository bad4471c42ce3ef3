"""Array-API helpers for NumPy, torch, ndonnx and SQL values, and link functions built on them.

The link functions are accurate in both tails, and have a finite gradient for every finite input.
"""

import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import numpy as np

type Array = Any
"""An array of any library that implements the array API."""

MAX_FINITE_SCORE = 1e150
"""Scores of this magnitude are treated as infinite. Its square does not overflow a float64."""

MIN_POSITIVE_FLOAT64 = 5e-324
"""The smallest positive subnormal float64."""


def get_namespace(x: Array) -> ModuleType:
    """Return the array API namespace of `x`. NumPy is not wrapped, to reduce call overhead."""
    if isinstance(x, (np.ndarray, np.generic)):  # torch.compile cannot trace a union type
        return np
    if hasattr(x, "__array_namespace__"):
        return x.__array_namespace__()
    import array_api_compat.torch

    return array_api_compat.torch


def as_float(x: Array, *, use_float32: bool = False) -> Array:
    """Cast `x` to float64, or to float32 if `use_float32` is True and `x` is not float64."""
    xp = get_namespace(x)
    if x.dtype == xp.float64:
        return x
    return xp.astype(x, xp.float32 if use_float32 else xp.float64, copy=False)


def cast_like(parameter: Array, x: Array) -> Array:
    """Convert a fitted `parameter` to the array library, dtype and device of `x`."""
    if isinstance(x, (np.ndarray, np.generic)):
        return np.asarray(parameter, x.dtype)
    xp = get_namespace(x)
    if hasattr(x, "new_tensor"):
        return xp.as_tensor(parameter, dtype=x.dtype, device=x.device)
    return xp.astype(xp.asarray(parameter), x.dtype)


def to_numpy(x: Array) -> np.ndarray:
    """Convert a tensor to a NumPy array. A NumPy array is returned unchanged."""
    return x if isinstance(x, np.ndarray) else x.cpu().numpy()


def move_to_device_of(values: Array, x: Array) -> Array:
    """Copy NumPy `values` to the device of `x`. None and tensors are returned unchanged."""
    if isinstance(x, np.ndarray) or not isinstance(values, np.ndarray):
        return values
    copy = values.astype(float if values.dtype.kind == "f" else np.int64, order="C")
    return get_namespace(x).as_tensor(copy, device=x.device)


def is_onnx_export_tensor(x: Array) -> bool:
    """Return whether `x` is a tensor that torch's ONNX exporter is tracing."""
    return hasattr(x, "new_tensor") and sys.modules["torch"].onnx.is_in_onnx_export()


def clip(x: Array, low: Array = None, high: Array = None) -> Array:
    """Clip `x` to [`low`, `high`]. An array's `clip` method is several times faster than xp's."""
    if low is None and high is None:  # torch raises an error without a bound
        return x
    if isinstance(x, np.ndarray):
        if x.size > 4096:  # ndarray.clip is vectorized with two bounds, but has a high overhead
            return x.clip(-np.inf if low is None else low, np.inf if high is None else high)
        x = x if low is None else np.maximum(x, low)
        return x if high is None else np.minimum(x, high)
    if is_onnx_export_tensor(x):  # torch's exporter fuses consecutive clips into an invalid graph
        x = x if low is None else x.where(~(x < cast_like(low, x)), cast_like(low, x))
        return x if high is None else x.where(~(x > cast_like(high, x)), cast_like(high, x))
    return x.clip(low, high) if hasattr(x, "clip") else get_namespace(x).clip(x, low, high)


def gather(table: Array, index: Array) -> Array:
    """Return the entries of the flattened `table` at `index`, in the shape of `index`."""
    if hasattr(index, "pick"):  # SQL
        return index.pick(table)
    if isinstance(table, np.ndarray):
        return table.take(index, mode="wrap")  # the fastest mode; every index is in range
    if hasattr(table, "take"):
        return table.take(index)
    xp = get_namespace(index)
    flat_values = xp.take(xp.reshape(table, (-1,)), xp.reshape(index, (-1,)))
    return xp.reshape(flat_values, (-1, *index.shape[1:]))


def to_column_major(x: Array) -> Array:
    """Convert a narrow NumPy matrix to Fortran order, since reductions over short rows are slow."""
    if isinstance(x, np.ndarray) and x.ndim == 2 and x.shape[1] < 64:
        return np.asfortranarray(x)
    return x


def apply_branches(
    codes: Array, x: Array, branches: Sequence[Callable[[Array], Array]], output: Array
) -> Array:
    """Replace the rows of `output` whose code has a branch with ``branches[code](x)``.

    Return the result. A NumPy `output` is modified in place.
    """
    if hasattr(codes, "switch"):  # SQL
        return codes.switch([branch(x) for branch in branches], output)
    if isinstance(x, np.ndarray):  # not traced, so each branch can run on its rows only
        for code in set(codes[codes < len(branches)].tolist()):
            output[codes == code] = branches[code](x[codes == code])
        return output
    codes = codes if output.ndim == 1 else codes[:, None]
    for code, branch in enumerate(branches):
        output = get_namespace(x).where(codes == code, branch(x), output)
    return output


def sigmoid(z: Array) -> Array:
    """Compute 1 / (1 + exp(−z)) for float64 `z`."""
    return 1 / (1 + get_namespace(z).exp(-clip(z, -708.0)))


def compute_logistic_variance(z: np.ndarray) -> np.ndarray:
    """Compute sigmoid(z) sigmoid(−z), which stays accurate where p (1 − p) would round to 0."""
    odds = np.exp(-np.minimum(np.abs(z), 708.0))
    return np.asarray(odds / (1 + odds) ** 2)


def log_sigmoid(z: Array) -> Array:
    """Compute ln sigmoid(z) without overflow."""
    xp = get_namespace(z)
    negative_part = clip(z, None, 0.0)
    return negative_part - xp.log1p(xp.exp(2 * negative_part - z))


def logit(p: Array) -> Array:
    """Compute ln(p / (1 − p)) for float64 `p`. 0 and 1 map to about −744 and 37, not infinity."""
    return get_namespace(p).log(clip(p, MIN_POSITIVE_FLOAT64) / clip(1 - p, 2.0**-54))


def subtract_row_max(z: Array) -> Array:
    """Subtract the maximum along the last axis of `z`."""
    return z - get_namespace(z).max(z, axis=-1, keepdims=True)


def softmax(z: Array) -> Array:
    """Compute exp(z) / Σ exp(z) along the last axis."""
    xp = get_namespace(z)
    exponentials = xp.exp(subtract_row_max(z))
    return exponentials / xp.sum(exponentials, axis=-1, keepdims=True)


def log_softmax(z: Array) -> Array:
    """Compute ln softmax(z) along the last axis, without overflow."""
    xp = get_namespace(z)
    shifted_logits = subtract_row_max(z)
    return shifted_logits - xp.log(xp.sum(xp.exp(shifted_logits), axis=-1, keepdims=True))


def compute_one_vs_rest_logits(z: Array) -> Array:
    """Compute logit(softmax(z)) for float64 `z`, without rounding the top probability to 1."""
    xp = get_namespace(z)
    shifted_logits = clip(subtract_row_max(z), -MAX_FINITE_SCORE)
    exponentials = xp.exp(shifted_logits)
    is_max = xp.astype(shifted_logits == 0, shifted_logits.dtype)
    tie_count = xp.sum(is_max, axis=-1, keepdims=True) - 1
    sum_minus_one = xp.sum(exponentials - is_max, axis=-1, keepdims=True) + tie_count
    return shifted_logits - xp.log(clip(sum_minus_one + (1 - exponentials), 1e-300))
