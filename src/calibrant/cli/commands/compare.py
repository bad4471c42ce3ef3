"""The ``calibrant compare`` command."""

from typing import Annotated

from typer import Option

from calibrant.cli.evaluation import (
    build_command_report_content,
    check_method_names,
    emit_result,
    run_method_comparison,
)
from calibrant.cli.options import (
    DataOptions,
    JsonOption,
    ReportOptions,
    TimeOptions,
    build_column_option,
    build_gate_option,
    expand_options,
    parse_comma_separated,
)
from calibrant.exceptions import InvalidInputError, InvalidParameterError
from calibrant.numerics.progress import track_progress


@expand_options(
    leading_options=["data", "score", "label", "methods", "cv", "groups", "by", "features"],
    exclude=["allow_gaps"],
    overrides={
        "by": Annotated[
            list[str] | None,
            build_column_option("Also try a curve for each segment in this column."),
        ]
    },
)
def compare(
    *,
    methods: Annotated[
        list[str] | None,
        Option(
            "--method",
            metavar="NAME[,NAME...]",
            description="The methods.  [default: all that apply]",
        ),
    ] = None,
    cv: Annotated[int, Option(metavar="N", ge=2, le=1000, description="The number of folds.")] = 5,
    json: JsonOption = False,
    report_options: ReportOptions,
    max_gain: Annotated[
        float | None,
        build_gate_option(
            "Exit with 1 if a method significantly lowers log loss, by more than this proportion."
        ),
    ] = None,
    data_options: DataOptions,
    time_options: TimeOptions,
) -> None:
    """Cross-validate each method against the uncalibrated scores."""
    from calibrant.cli.loading import (
        attach_feature_columns,
        attach_time_column,
        describe_data,
        load_data,
    )
    from calibrant.comparison.cross_validation import CrossValidationFolds

    method_names = parse_comma_separated(methods)
    check_method_names(method_names)
    report_options.validate(is_stdout_in_use=json)
    time_options.validate(has_features=bool(data_options.features))
    dataset, sample = load_data(data_options, report_options, time_options=time_options)
    if sample is None:
        raise InvalidInputError(
            f"compare needs one outcome per row, but {dataset.name} is multilabel; pass one "
            "--score and its --label, or use check or fit"
        )
    sample = attach_feature_columns(dataset, sample, data_options, time_options.date_order)
    sample = attach_time_column(dataset, sample, time_options)
    if max_gain is not None and sample.scale.is_ranking_only:
        raise InvalidParameterError(
            "--max-gain needs the log loss before calibration, which is undefined for --scale "
            "score; remove --max-gain"
        )
    folds = CrossValidationFolds.from_sample(sample, cv)
    comparison = run_method_comparison(
        dataset, sample, folds, method_names, by_segment=bool(data_options.by)
    )
    metadata = describe_data(dataset, sample)
    if report_options.report is not None:
        from calibrant.report.diagnosis import write_diagnosis_report

        content = build_command_report_content(report_options, dataset, metadata)
        with track_progress("Writing the report"):
            write_diagnosis_report(report_options.report, None, comparison, content)
    change, loss_before = comparison.held_out.log_loss_change, comparison.held_out.log_loss_before
    failures = None
    if max_gain is not None and change is not None and loss_before is not None:
        failures = []
        if change.high < 0 and (gain := -change.value / loss_before) > max_gain:
            failures = [
                f"{comparison.winner.method} saves {gain:.3g} of the log loss, above {max_gain:g}"
            ]
    emit_result(comparison, metadata, report_options.report, json, failures)
