"""The ``calibrant export`` command."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from calibrant.cli.options import (
    CalibratorArgument,
    SegmentsOverrideOption,
    build_choice_option,
    build_column_option,
)
from calibrant.cli.output import check_output_paths, is_stdout, open_output
from calibrant.exceptions import InvalidParameterError

if TYPE_CHECKING:
    from calibrant.runtime.model import CalibrationModel


def export(
    calibrator: CalibratorArgument,
    to: Annotated[
        str, build_choice_option(("sql", "onnx"), "An SQL expression, or an ONNX model.")
    ],
    output: Annotated[
        Path | None,
        Option(
            "--output", "-o", metavar="OUT", description="The file to write, or standard output."
        ),
    ] = None,
    dialect: Annotated[
        str,
        Option(
            metavar="NAME",
            description="SQL: clickhouse, duckdb, mariadb, mysql, postgres, spark or sqlite. "
            "sqlglot's other dialects are untested.",
        ),
    ] = "duckdb",
    score: Annotated[
        str | None, build_column_option("SQL: the column of scores, if not named as in the fit.")
    ] = None,
    by: SegmentsOverrideOption = None,
    no_quote: Annotated[
        bool,
        Option(
            "--no-quote", description="SQL: do not quote names, so that they are case-insensitive."
        ),
    ] = False,
    dtype: Annotated[
        str | None,
        build_choice_option(
            ("float64", "float32"), "ONNX: the data type. By default float64, or that of --after."
        ),
    ] = None,
    after: Annotated[
        Path | None,
        Option(
            metavar="MODEL.onnx",
            description="ONNX: the model that computes the scores, to merge into the same file.",
        ),
    ] = None,
    opset: Annotated[
        int | None,
        Option(metavar="N", description="ONNX: 17 to 28. By default 21, or that of --after."),
    ] = None,
) -> None:
    """Write a calibrator as SQL or ONNX, to run where calibrant is not installed."""
    from calibrant.export.onnx.api import to_onnx
    from calibrant.export.sql.api import to_sql
    from calibrant.io.compression import check_uncompressed_outputs
    from calibrant.runtime import document
    from calibrant.runtime.model import CalibrationModel

    output = None if is_stdout(output) else output
    check_output_paths([output], [calibrator, *filter(None, [after])])
    if to == "sql" and (after or opset):
        raise InvalidParameterError(
            "--after and --opset need --to onnx, but got --to sql; remove them"
        )
    check_uncompressed_outputs(output)
    model = document.load(calibrator, CalibrationModel.from_dict)
    if to == "sql":
        column = _get_default_score_column(model) if score is None else score
        content = f"{to_sql(model, column, dialect, by or None, not no_quote)}\n".encode()
    elif output is None and sys.stdout.isatty():
        raise InvalidParameterError(
            "an ONNX model is binary, but standard output is a terminal; pass a file name with -o"
        )
    else:
        content = to_onnx(model, dtype, None, after, opset).SerializeToString()
    with open_output(output) as file:
        file.write(content)


def _get_default_score_column(model: CalibrationModel) -> str:
    """Return the saved name of the score column. A binary `model` must have exactly one."""
    names = model.column_names
    if model.map.is_binary and (names is None or len(names) > 1):
        expected = "the positive class's probability"
        if not model.map.scale.is_probability:
            expected = (
                "the scores" if model.column_count == 1 else "the second score minus the first"
            )
        raise InvalidParameterError(
            "the calibrator has no single named score column; pass --score with the column of "
            f"{expected}"
        )
    return str(names[0]) if names else "score"
