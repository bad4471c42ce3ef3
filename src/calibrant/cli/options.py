"""Command-line options that several commands share.

Where to add a CLI option
-------------------------
- An option of one command is a parameter of that command's function in ``cli/commands/``.
- An option of all commands that read labelled data is a field of `DataOptions`, `TimeOptions` or
  `ReportOptions` below. `expand_options` adds it to each command that takes that object.
  ``loading.py`` passes column options to the readers in a `ColumnSpec`, and file options, such as
  ``sheet``, to `find_files`.
- Any other shared option is an ``Annotated`` alias below. ``apply`` does not take `DataOptions`, so
  it declares its file options with aliases such as `SheetOption`.

The name of the parameter or field is the name of the flag: ``pos_label`` is ``--pos-label``.
``--help`` imports this module, so it must not import an array library.
"""

import csv
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, is_dataclass
from functools import wraps
from pathlib import Path
from typing import Annotated, get_args

from typer import Argument, BadParameter, Option

from calibrant.cli.output import is_stdout
from calibrant.exceptions import InvalidParameterError
from calibrant.validation.options import SCALE_OPTIONS, DateOrder, PeriodName, ScaleOption

type Command = Callable[..., None]


def build_choice_option(choices: Sequence[str], description: str) -> object:
    """Build an option whose value must be one of `choices`."""

    def validate_choice(value: str) -> str:
        if value not in choices:
            raise BadParameter(f"{value!r} is not one of {', '.join(map(repr, choices))}.")
        return value

    return Option(metavar=f"[{'|'.join(choices)}]", parser=validate_choice, description=description)


def build_gate_option(description: str) -> object:
    """Build an option for a limit in [0, 1] above which the command exits with status 1."""

    def validate_limit(value: float | None) -> float | None:
        if value is not None and not 0 <= value <= 1:  # also rejects NaN, which passes every gate
            raise BadParameter(f"expected a proportion from 0 to 1, as 0.02 for 2%, got {value:g}")
        return value

    return Option(metavar="X", callback=validate_limit, description=description)


def build_column_option(description: str) -> object:
    """Build an option whose value is a column name."""
    return Option(metavar="COL", description=description)


def build_column_list_option(description: str) -> object:
    """Build an option whose value is a comma-separated list of column names."""
    return Option(metavar="COL[,COL...]", description=description)


def _validate_encoding(name: str | None) -> str | None:
    try:
        "a".encode("utf-8" if name is None else name)
    except LookupError:
        raise BadParameter(
            f"expected the name of a text encoding, such as cp1252 or shift_jis, got {name!r}"
        ) from None
    return name


CalibratorArgument = Annotated[
    Path, Argument(metavar="CAL.json", description="A file that fit saved.")
]
DataArgument = Annotated[
    list[str],
    Argument(
        metavar="DATA",
        description="CSV, Parquet, xlsx, JSON, .npy or .npz: files, directories, glob patterns, "
        "or - for standard input.",
    ),
]
SegmentsOverrideOption = Annotated[
    list[str] | None, build_column_option("The column of segments, if not named as in the fit.")
]
NoHeaderOption = Annotated[
    bool | None,
    Option(
        "--no-header/--header",
        description="The first row is data, and the columns are 1, 2, 3, ...; or the file has a "
        "header, even if it looks like data.",
    ),
]
EncodingOption = Annotated[
    str | None,
    Option(
        metavar="NAME",
        callback=_validate_encoding,
        description="The encoding of text that is not UTF-8 or UTF-16, such as cp1252.",
    ),
]
SheetOption = Annotated[str | None, Option(metavar="NAME", description="The sheet of a workbook.")]
DecimalMarkOption = Annotated[
    str | None,
    build_choice_option((".", ","), "The decimal mark, if numbers such as 1,234 are ambiguous."),
]
DateOrderOption = Annotated[
    DateOrder | None,
    build_choice_option(
        get_args(DateOrder), "The order of day, month and year, if 01/02/03 is ambiguous."
    ),
]
JsonOption = Annotated[bool, Option("--json", description="Print JSON instead of tables.")]
ToleranceOption = Annotated[
    float, Option(metavar="X", description="The acceptable relative error in the odds.")
]


@dataclass(frozen=True)
class DataOptions:
    """The options that select the input files and assign roles to their columns."""

    data: DataArgument
    score: Annotated[
        list[str] | None, build_column_list_option("The column of scores, or one for each class.")
    ] = None
    label: Annotated[
        list[str] | None, build_column_list_option("The column of outcomes, or one for each score.")
    ] = None
    scale: Annotated[
        ScaleOption,
        build_choice_option(
            SCALE_OPTIONS, "The scale of the scores. Use score if they only rank, as points do."
        ),
    ] = "auto"
    pos_label: Annotated[
        str | None,
        Option(metavar="LABEL", description="The positive class of a single column of scores."),
    ] = None
    classes: Annotated[
        list[str] | None,
        Option(metavar="A,B[,C...]", description="The label of each column of scores, in order."),
    ] = None
    weight: Annotated[str | None, build_column_option("The column of importance weights.")] = None
    counts: Annotated[
        str | None, build_column_option("The column of each row's number of observations.")
    ] = None
    events: Annotated[
        str | None,
        build_column_option("Instead of --label: how many of a row's --counts were positive."),
    ] = None
    predicted: Annotated[
        str | None, build_column_option("The score is the confidence in this column's class.")
    ] = None
    horizon: Annotated[
        str | None,
        Option(
            metavar="X",
            description="The score is the risk of an event by this time, such as 5, 30d or "
            "12months. --label then has the event codes.",
        ),
    ] = None
    duration: Annotated[
        str | None,
        build_column_option(
            "The time to the event or to the end of follow-up, in the unit of --horizon."
        ),
    ] = None
    event_time: Annotated[
        str | None,
        build_column_option(
            "Instead of --duration: the date of the event, or blank. --time is the start date."
        ),
    ] = None
    as_of: Annotated[
        str | None,
        Option(
            metavar="DATE",
            description="With --event-time: the date up to which events are known, or today.",
        ),
    ] = None
    event_of_interest: Annotated[
        str | None,
        Option(
            metavar="CODE",
            description="The code of the predicted event. Other events compete.  [default: 1]",
        ),
    ] = None
    censored: Annotated[
        list[str] | None,
        Option(
            metavar="CODE[,CODE...]",
            description="The codes of a follow-up that ended without an event.  [default: 0]",
        ),
    ] = None
    labels: Annotated[
        str | None,
        Option(metavar="FILE", description="The file that has the labels, if DATA does not."),
    ] = None
    on: Annotated[
        str | None,
        build_column_option(
            "The key on which to join --labels. By default, rows join by position."
        ),
    ] = None
    multilabel: Annotated[
        bool,
        Option(
            "--multilabel", description="Each score has its own label, even if they look one-hot."
        ),
    ] = False
    by: Annotated[
        list[str] | None,
        build_column_option("The column of each row's segment. Repeat it to cross several."),
    ] = None
    groups: Annotated[
        str | None,
        build_column_option("The column that identifies dependent rows, such as a customer id."),
    ] = None
    features: Annotated[
        list[str] | None, build_column_list_option("Other columns, with which the error may vary.")
    ] = None
    trusted_features: Annotated[
        list[str] | None,
        build_column_list_option("Features that predict the outcome well, but do not leak it."),
    ] = None
    no_header: NoHeaderOption = None
    no_totals: Annotated[
        bool,
        Option(
            "--no-totals", description="Every row is an observation, even if it looks like a total."
        ),
    ] = False
    sheet: SheetOption = None
    decimal: DecimalMarkOption = None
    encoding: EncodingOption = None

    @property
    def predicted_column(self) -> str | None:
        """The column of predicted classes. ``--predicted none`` declares that there is none."""
        return None if self.predicted == "none" else self.predicted


@dataclass(frozen=True)
class TimeOptions:
    """The options that assign rows to periods."""

    time: Annotated[str | None, build_column_option("The column of dates or period numbers.")] = (
        None
    )
    period: Annotated[
        PeriodName | None,
        build_choice_option(
            get_args(PeriodName), "The unit for grouping dates. By default, each time is a period."
        ),
    ] = None
    date_order: DateOrderOption = None
    allow_gaps: Annotated[
        bool,
        Option("--allow-gaps", description="Accept a long gap in the times as real, not a typo."),
    ] = False

    @property
    def column_names(self) -> list[str]:
        """The time column, if there is one."""
        return [] if self.time is None else [self.time]

    def validate(self, *, has_features: bool = False) -> None:
        """Check that each option has a column to apply to: ``--time`` or, for dates, a feature."""
        date_order = self.date_order if has_features else None
        if self.time is None and self != TimeOptions(date_order=date_order):
            raise InvalidParameterError(
                "--period, --date-order and --allow-gaps need --time, the column of dates"
            )


@dataclass(frozen=True)
class ReportOptions:
    """The options of the HTML report."""

    report: Annotated[
        Path | None,
        Option(metavar="R.html", description="Also write a self-contained HTML report."),
    ] = None
    title: Annotated[str | None, Option(metavar="TEXT", description="The report's heading.")] = None
    notes: Annotated[
        str | None, Option(metavar="TEXT", description="Text to show under that heading.")
    ] = None

    def validate(self, *, is_stdout_in_use: bool) -> None:
        """Check the options. `is_stdout_in_use` is True if JSON or a calibrator is printed."""
        if is_stdout_in_use and is_stdout(self.report):
            raise InvalidParameterError(
                f"--report {self.report} is standard output, which --json or --output already "
                "uses; pass a file name to --report"
            )
        if self.report is None and (self.title or self.notes):
            raise InvalidParameterError("--title and --notes require a report; add --report FILE")


def expand_options(
    *,
    leading_options: Sequence[str] = (),
    trailing_options: Sequence[str] = (),
    exclude: Sequence[str] = (),
    required: Sequence[str] = (),
    overrides: Mapping[str, object] | None = None,
) -> Callable[[Command], Command]:
    """Build a decorator that exposes the fields of a command's dataclass parameters as options.

    Typer sees one parameter per field, and the command receives the constructed objects.

    Parameters
    ----------
    leading_options, trailing_options : sequence of str
        The parameters that ``--help`` lists first and last. The others are in declaration order.
    exclude : sequence of str
        Fields that this command does not accept. They keep their defaults.
    required : sequence of str
        Fields that have no default in this command.
    overrides : mapping, optional
        Replacement annotations by field name, for help text that is specific to this command.
    """

    def wrap_command(command: Command) -> Command:
        parameters: dict[str, inspect.Parameter] = {}
        option_groups: dict[str, tuple[type, list[str]]] = {}
        for name, parameter in inspect.signature(command).parameters.items():
            if isinstance(parameter.annotation, type) and is_dataclass(parameter.annotation):
                fields = inspect.signature(parameter.annotation).parameters
                field_names = [field_name for field_name in fields if field_name not in exclude]
                parameters |= {field_name: fields[field_name] for field_name in field_names}
                option_groups[name] = parameter.annotation, field_names
            else:
                parameters[name] = parameter
        for name in required:
            parameters[name] = parameters[name].replace(default=inspect.Parameter.empty)
        for name, annotation in (overrides or {}).items():
            parameters[name] = parameters[name].replace(annotation=annotation)
        positioned = (*leading_options, *trailing_options)
        remaining = (name for name in parameters if name not in positioned)
        order = [*leading_options, *remaining, *trailing_options]

        @wraps(command)
        def run_with_options(**arguments: object) -> None:
            for name, (options_class, field_names) in option_groups.items():
                arguments[name] = options_class(**{key: arguments.pop(key) for key in field_names})
            command(**arguments)

        # Typer reads both the signature and the annotations.
        run_with_options.__annotations__ = {name: parameters[name].annotation for name in order}
        run_with_options.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
            [parameters[name].replace(kind=inspect.Parameter.KEYWORD_ONLY) for name in order]
        )
        return run_with_options

    return wrap_command


def parse_comma_separated(values: list[str] | None) -> list[str]:
    """Split the values of a repeatable option at commas, with CSV quoting.

    >>> parse_comma_separated(['a, "b,c"', "d"])
    ['a', 'b,c', 'd']
    """
    lines = (" ".join(value.splitlines()) for value in values or [])
    rows = csv.reader(lines, skipinitialspace=True)
    return [name.strip() for row in rows for name in row if name.strip()]
