"""The exception and warning classes that calibrant raises.

Every error is a ``ValueError`` and every warning is a ``UserWarning``. This module imports only
the standard library.
"""

import os
import warnings
from contextvars import ContextVar

_PACKAGE_PREFIX = os.path.dirname(__file__) + os.sep
# `warnings.catch_warnings` changes the filters of all threads, and overlapping uses corrupt them.
SUPPRESS_WARNINGS = ContextVar("suppress_warnings", default=False)


class CalibrantError(ValueError):
    """Base class of the errors that calibrant raises."""


class InvalidParameterError(CalibrantError):
    """A parameter or command-line option has an invalid value, or conflicts with another."""


class InvalidInputError(CalibrantError):
    """Scores, labels, weights, segments, features or times are invalid or inconsistent."""


class AmbiguousInputError(InvalidInputError):
    """The input has several plausible interpretations. The message names the option to pass."""


class ScaleMismatchError(InvalidInputError):
    """The scores do not match the scale that was passed, inferred or saved."""


class StalePeriodError(InvalidInputError):
    """An online update has rows that may have been learnt already."""


class RowError(InvalidInputError):
    """One row has an invalid value.

    Callers that know the row's origin, such as a line of a file, raise it again with that location.

    Parameters
    ----------
    parameter_name : str
        The parameter that contains the value.
    row : int
        The row index, from 0.
    column : int or None
        The column index, or None if the input has one column.
    reason : str
        What was received and what was expected.
    """

    def __init__(self, parameter_name: str, row: int, column: int | None, reason: str) -> None:
        super().__init__(parameter_name, row, column, reason)
        self.parameter_name, self.row, self.column = parameter_name, row, column
        self.reason = reason

    def __str__(self) -> str:
        column = "" if self.column is None else f", column {self.column}"
        return f"{self.parameter_name}, row {self.row}{column}: {self.reason}"


class DataFileError(CalibrantError):
    """A data file cannot be read or written. The message gives the location and the cause."""


class SavedFileError(CalibrantError):
    """A saved calibrator or summary is malformed, or has an unsupported format version."""


class NotApplicableError(CalibrantError):
    """The input is valid, but the method does not support it. ``compare`` skips such a method."""


class ExportError(CalibrantError):
    """A calibrator cannot be saved or exported in the requested format."""


class CalibrantWarning(UserWarning):
    """Base class of the warnings that calibrant emits."""


class InputWarning(CalibrantWarning):
    """The input is accepted, but part of it is ignored, unknown or subsampled."""


class FitWarning(CalibrantWarning):
    """A fit completed, but its result may be degenerate or inaccurate."""


class ExportWarning(CalibrantWarning):
    """An export or an output file may differ from the original."""


def emit_warning(message: str, category: type[Warning]) -> None:
    """Emit a warning that is attributed to the first caller outside calibrant.

    Parameters
    ----------
    message : str
        The text of the warning.
    category : type
        The warning class.
    """
    if not SUPPRESS_WARNINGS.get():
        warnings.warn(message, category, skip_file_prefixes=(_PACKAGE_PREFIX,))
