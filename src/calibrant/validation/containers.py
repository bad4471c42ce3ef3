"""Conversion of lists and of NumPy, pandas, Polars, Arrow and torch data to NumPy arrays.

Data is copied only where necessary, and none of the optional libraries is imported.
"""

import sys
from collections.abc import Sequence
from itertools import chain
from numbers import Number
from typing import TYPE_CHECKING, Protocol, TypeGuard

import numpy as np

from calibrant.exceptions import InvalidInputError, InvalidParameterError
from calibrant.numerics.arrays import Array
from calibrant.validation.errors import build_row_error, format_value
from calibrant.validation.options import Label

if TYPE_CHECKING:
    import pandas as pd
    import polars as pl
    import pyarrow as pa
    import torch

FIT_DEVICE_TYPES = ("cuda",)  # fitting needs float64, which Apple's GPUs do not support


class _SupportsArray(Protocol):
    def __array__(self) -> np.ndarray: ...


type ArrayLike = _SupportsArray | Sequence[object]
"""A list, or an array, series or data frame of NumPy, pandas, Polars, Arrow or torch."""
type Column = np.ndarray | pd.Series | pl.Series | pa.Array | pa.ChunkedArray
"""One column of any supported library."""


class Table(Protocol):
    """An in-memory data frame of any supported library."""

    shape: tuple[int, ...]
    columns: Sequence[Column]

    def __getitem__(self, names: Label | list[Label]) -> ArrayLike: ...


def is_tensor(data: object) -> TypeGuard[torch.Tensor]:
    """Return whether `data` is a torch tensor, without importing torch."""
    return "torch" in sys.modules and isinstance(data, sys.modules["torch"].Tensor)


def is_pandas(data: object) -> TypeGuard[pd.Series | pd.DataFrame]:
    """Return whether `data` is a pandas series or data frame, without importing pandas."""
    return hasattr(data, "iloc")


def get_column_names(data: object) -> list[Label] | None:
    """Return the column names of a data frame or the name of a series.

    Return None if `data` has no names, or only the default names 0, 1, 2, ... of pandas.
    """
    if isinstance(data, np.ndarray | list):
        return None
    if len(getattr(data, "shape", ())) == 1:
        name = getattr(data, "name", None)
        return [name] if isinstance(name, str) and name else None
    names = list(getattr(data, "columns" if is_pandas(data) else "column_names", ()))
    names = names or list(getattr(data, "columns", ()))
    return None if names == list(range(len(names))) else names


def get_score_column_names(scores: object) -> list[Label] | None:
    """Return the names that select the score columns of later batches.

    Unlike `get_column_names`, keep the default names of a pandas frame with several columns.
    """
    if is_pandas(scores) and scores.ndim == 2 and scores.shape[1] > 1:
        return list(scores.columns)
    return get_column_names(scores)


def get_category_order(data: object) -> list[Label] | None:
    """Return the categories of an ordered pandas Categorical or a Polars Enum; otherwise None."""
    dtype = getattr(data, "dtype", None)
    if type(dtype).__name__ == "Enum" or getattr(dtype, "ordered", False):
        return list(getattr(dtype, "categories", ())) or None
    return None


def as_array(data: object, parameter_name: str) -> np.ndarray:
    """Convert `data` to a 1-D or 2-D array of any dtype. A pandas index is ignored."""
    if type(data) is np.ndarray and data.ndim in (1, 2) and data.dtype.kind in "biuf":
        return data
    if is_tensor(data):
        tensor = data.detach().cpu()
        data = tensor.float() if tensor.dtype == sys.modules["torch"].bfloat16 else tensor
    elif (
        "numpy.ma" in sys.modules and isinstance(data, np.ma.MaskedArray) and np.ma.is_masked(data)
    ):
        raise build_row_error(
            parameter_name,
            data.data,
            np.ma.getmaskarray(data),
            "the value is masked; fill it in or drop the row",
        )
    elif type(data).__module__.startswith("polars.") and _has_128_bit_integers(data):
        data = np.array(data.rows() if hasattr(data, "rows") else data.to_list(), object)
    try:
        array = np.asarray(data, dtype=object if _contains_strings(data) else None)
        if array.dtype == object and array.ndim == 1 and len(array) and np.ndim(array[0]):
            array = np.array(array.tolist())  # a column of lists
    except InvalidInputError:  # from the data's own `__array__`
        raise
    except RuntimeError:
        raise InvalidInputError(
            f"{parameter_name} must be one tensor, got a list of tensors; concatenate them with "
            "torch.cat"
        ) from None
    except ValueError:
        raise InvalidInputError(
            f"{parameter_name} has rows of different lengths; pass the same number of values in "
            "every row"
        ) from None
    if array.ndim not in (1, 2):
        actual = f"shape {array.shape}" if array.ndim else f"type {type(data).__name__}"
        advice = "; move any class axis last, and flatten the others" if array.ndim else ""
        raise InvalidInputError(
            f"{parameter_name} must be an array of shape (n,) or (n, k), got {actual}{advice}"
        )
    return array


def as_float_array(data: object, parameter_name: str) -> np.ndarray:
    """Convert `data` to a 1-D or 2-D float array, with NaN for missing values.

    float16 and float32 keep their dtype.
    """
    array = as_array(data, parameter_name)
    if array.dtype in (np.float64, np.float32, np.float16):
        return array
    if array.dtype.name == "bfloat16":
        return array.astype(np.float32)
    if array.dtype == object and hasattr(data, "columns") and is_pandas(data):
        dtype_names = {str(dtype) for dtype in data.dtypes}
        if all(dtype.kind in "biuf" for dtype in data.dtypes):  # pandas' nullable numeric dtypes
            return data.to_numpy(
                np.float32 if dtype_names == {"Float32"} else float, na_value=np.nan
            )
    if array.dtype.kind not in "biufOUST":
        raise InvalidInputError(
            f"{parameter_name} must contain real numbers, got dtype {array.dtype}"
        )
    try:
        return array.astype(float)
    except TypeError, ValueError, OverflowError:
        is_invalid = ~np.frompyfunc(_is_float_convertible, 1, 1)(array).astype(bool)
        raise build_row_error(
            parameter_name,
            array,
            is_invalid,
            "{} is not a number; correct the value or drop the row",
        ) from None


def as_float_parameter(value: object, parameter_name: str, expected: str) -> np.ndarray:
    """Convert an option that is a number or an array of numbers to float64, with at least 1 axis.

    For any other value, raise InvalidParameterError with the description `expected`.
    """
    is_scalar = isinstance(value, Number) or getattr(value, "ndim", None) == 0
    try:
        return as_float_array([value] if is_scalar else value, parameter_name).astype(float)
    except InvalidInputError:
        raise InvalidParameterError(
            f"{parameter_name}={format_value(value)} is invalid; expected {expected}"
        ) from None


def as_score_array(data: object, parameter_name: str, max_device_columns: int) -> Array:
    """Convert `data` as `as_float_array` does, unless it can be fitted on its GPU.

    A float tensor with at most `max_device_columns` columns stays on its device.
    """
    if (
        is_tensor(data)
        and data.device.type in FIT_DEVICE_TYPES
        and data.ndim in (1, 2)
        and data.is_floating_point()
        and (1 if data.ndim == 1 else data.shape[1]) <= max_device_columns
        # CUDA's weighted bincount is nondeterministic, so torch raises in deterministic mode.
        and not sys.modules["torch"].are_deterministic_algorithms_enabled()
    ):
        return data.detach().float() if str(data.dtype) == "torch.bfloat16" else data.detach()
    return as_float_array(data, parameter_name)


def as_label_array(labels: Sequence[object]) -> np.ndarray:
    """Convert `labels` to an array, with dtype object if NumPy would coerce or heavily pad them."""
    strings = [label for label in labels if isinstance(label, str)]
    if (
        0 < len(strings) < len(labels)
        or any(isinstance(label, tuple) for label in labels)
        or max(map(len, strings), default=0) > 100
    ):
        return np.fromiter(labels, object, len(labels))
    return np.array(labels)


def squeeze_column(array: np.ndarray) -> np.ndarray:
    """Reshape an array of shape (n, 1) to (n,). Any other shape is unchanged."""
    return array[:, 0] if array.ndim == 2 and array.shape[1] == 1 else array


def as_2d_array(array: Array) -> Array:
    """Reshape an array or a tensor of shape (n,) to (n, 1). Any other shape is unchanged."""
    return array[:, None] if array.ndim == 1 else array


def _has_128_bit_integers(data: object) -> TypeGuard[pl.Series | pl.DataFrame]:
    """Return whether a Polars series or eager frame has integers that NumPy has no dtype for."""
    polars = sys.modules["polars"]
    dtypes = data.dtypes if isinstance(data, polars.DataFrame) else [getattr(data, "dtype", None)]
    element_types = (getattr(dtype, "inner", dtype) for dtype in dtypes)
    return any(isinstance(dtype, polars.Int128 | polars.UInt128) for dtype in element_types)


def _contains_strings(data: object) -> bool:
    """Return whether `data` has strings, and so must be converted with dtype object.

    NumPy's fixed-width strings would pad every row to the longest, and convert NaN to "nan".
    """
    if not isinstance(data, list | tuple):
        return type(getattr(data, "dtype", None)).__name__ in ("String", "Categorical", "Enum")
    element_types = set(map(type, data))
    if element_types and element_types <= {list, tuple}:
        element_types = set(map(type, chain.from_iterable(data)))
    return any(issubclass(element_type, str) for element_type in element_types)


def _is_float_convertible(value: str | float) -> bool:
    try:
        float(value)
    except TypeError, ValueError, OverflowError:
        return False
    return True
