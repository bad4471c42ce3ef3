"""Formatting of error messages, and the parameter checks that all packages share."""

from collections.abc import Callable, Collection, Sequence
from importlib import import_module
from numbers import Integral, Real
from types import ModuleType
from typing import Literal, get_args

import numpy as np

from calibrant.exceptions import InvalidParameterError, RowError, SavedFileError
from calibrant.validation.constants import MAX_BINS
from calibrant.validation.options import CLI_FLAGS, CLI_MODE, BinningStrategy


def format_value(value: object) -> str:
    """Format `value` as a Python literal without NumPy type names, truncated to 60 characters."""
    if isinstance(value, float | np.floating):
        return "NaN" if value != value else str(value).removesuffix(".0")
    text = repr(value.item() if isinstance(value, np.generic) else value)
    return text if len(text) <= 60 else text[:57] + "..."


def format_list[T](
    values: Sequence[T] | np.ndarray,
    formatter: Callable[[T], str] = format_value,
    *,
    max_items: int = 6,
    separator: str = ", ",
    style: Literal["ellipsis", "count", "sentence"] = "ellipsis",
) -> str:
    """Join the first `max_items` values, and mark omitted ones with an ellipsis or their count.

    The style "sentence" is "count" with "and" before the last item even if none is omitted.

    >>> format_list("abc", max_items=2), format_list("abc", str, max_items=2, style="count")
    ("'a', 'b', ...", 'a, b and 1 more')
    >>> format_list("abc", str, style="count"), format_list("abc", str, style="sentence")
    ('a, b, c', 'a, b and c')
    """
    items = list(map(formatter, values[:max_items]))
    if omitted_count := len(values) - len(items):
        items.append("..." if style == "ellipsis" else f"{omitted_count:,} more")
    if style == "sentence" or (style == "count" and omitted_count):
        items[-2:] = [" and ".join(items[-2:])]
    return separator.join(items)


def format_option(name: str, value: object = None) -> str:
    """Format an option as a keyword argument or, if `CLI_MODE` is set, as a CLI flag.

    >>> format_option("scale", "logit"), format_option("pos_label")
    ("scale='logit'", 'pos_label=')
    >>> format_option("classes", ["a", "b"])
    "classes=['a', 'b']"
    """
    if CLI_MODE.get() and name in CLI_FLAGS:
        import shlex

        if value is None:
            return CLI_FLAGS[name]
        items = value if isinstance(value, list) else [value]
        fields = [item if isinstance(item, str) else format_value(item) for item in items]
        if len(items) > 1:  # the CLI parses a list as a CSV record
            fields = [
                '"' + field.replace('"', '""') + '"' if "," in field or '"' in field else field
                for field in fields
            ]
        return f"{CLI_FLAGS[name]} {shlex.quote(','.join(fields))}"
    if isinstance(value, list):
        return f"{name}=[{', '.join(map(format_value, value))}]"
    return f"{name}=" if value is None else f"{name}={format_value(value)}"


def format_flag(name: str) -> str:
    """Format a boolean option as ``name=True`` or, if `CLI_MODE` is set, as a CLI flag."""
    return f"--{name.replace('_', '-')}" if CLI_MODE.get() else f"{name}=True"


def format_predicted_class_hint() -> str:
    """Return the advice for scores that are the confidence in a predicted class."""
    return "pass --predicted COL" if CLI_MODE.get() else "pass y == predicted as y"


def build_row_error(
    parameter_name: str, values: np.ndarray, is_invalid: np.ndarray, template: str
) -> RowError:
    """Build the error for the first of `values` where `is_invalid` is true.

    That value replaces the first ``{}`` in `template`, so any user-supplied text must follow it.
    """
    index = np.unravel_index(is_invalid.argmax(), is_invalid.shape)
    column = int(index[1]) if len(index) == 2 and is_invalid.shape[1] > 1 else None
    return RowError(
        parameter_name,
        int(index[0]),
        column,
        template.replace("{}", format_value(values[index]), 1),
    )


def require_condition(condition: object, message: str) -> None:
    """Raise SavedFileError with `message` unless every element of `condition` is true."""
    if not np.all(np.asarray(condition)):
        raise SavedFileError(message)


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    """Raise InvalidParameterError unless `value` is one of `choices`, and has a matching type."""
    scalar = value.item() if isinstance(value, np.generic) else value
    if not (
        isinstance(scalar, str | int) and scalar in choices and type(scalar) in map(type, choices)
    ):
        raise InvalidParameterError(
            f"{name}={format_value(value)} is invalid; expected {' or '.join(map(repr, choices))}"
        )


def check_integer_range(name: str, value: object, min_value: int, max_value: int) -> None:
    """Raise InvalidParameterError unless `value` is an integer in [`min_value`, `max_value`]."""
    if (
        isinstance(value, bool)
        or not isinstance(value, Integral)
        or not min_value <= int(value) <= max_value
    ):
        raise InvalidParameterError(
            f"{name}={format_value(value)} must be an integer from {min_value} to {max_value:,}"
        )


def check_tolerance(tolerance: object, *, allow_zero: bool = True) -> None:
    """Raise InvalidParameterError unless `tolerance` is in (0, 1], or is 0 with `allow_zero`."""
    if (
        isinstance(tolerance, bool)
        or not isinstance(tolerance, Real)
        or not 0 <= float(tolerance) <= 1
        or (tolerance == 0 and not allow_zero)
    ):
        expected_range = "from 0 to 1" if allow_zero else "above 0 and at most 1"
        raise InvalidParameterError(
            f"{format_option('tolerance', tolerance)} must be a relative error in the odds, "
            f"{expected_range}, such as {format_option('tolerance', 0.1)} for 10%"
        )


def check_binning_options(n_bins: object, strategy: object) -> None:
    """Raise InvalidParameterError if `n_bins` or `strategy` is invalid."""
    check_integer_range("n_bins", n_bins, 1, MAX_BINS)
    check_choice("strategy", strategy, get_args(BinningStrategy))


def import_extra(module_name: str, extra_name: str) -> ModuleType:
    """Import an optional dependency, or raise ImportError with the command that installs it."""
    try:
        return import_module(module_name)
    except ModuleNotFoundError as error:
        raise ImportError(
            f"this feature requires {module_name}, which is not installed; in a clone of "
            f'calibrant, run: pip install ".[{extra_name}]"'
        ) from error
