"""The ``calibrant monitor`` command."""

from calibrant.cli.evaluation import emit_result
from calibrant.cli.options import (
    DataOptions,
    JsonOption,
    ReportOptions,
    TimeOptions,
    ToleranceOption,
    expand_options,
)
from calibrant.exceptions import InvalidInputError
from calibrant.numerics.progress import track_progress


@expand_options(
    leading_options=["data", "time", "score", "label", "period", "by", "groups"],
    exclude=["multilabel", "features", "trusted_features", "allow_gaps"],
    required=["time"],
)
def monitor(
    *,
    tolerance: ToleranceOption = 0.1,
    json: JsonOption = False,
    report_options: ReportOptions,
    data_options: DataOptions,
    time_options: TimeOptions,
) -> None:
    """Monitor calibration over time, and exit with 1 if it has drifted beyond the tolerance."""
    from calibrant.cli.loading import load_timed_data
    from calibrant.monitoring.api import compute_monitor, to_top_label_probabilities
    from calibrant.monitoring.text import format_headline
    from calibrant.validation.errors import check_tolerance

    check_tolerance(tolerance)
    report_options.validate(is_stdout_in_use=json)
    sample, timed_dataset, metadata, file_hashes = load_timed_data(
        data_options,
        time_options,
        report_options,
        preprocess=to_top_label_probabilities,
        evaluation_only=True,
    )
    result = compute_monitor(timed_dataset.timed_sample, tolerance, len(sample.classes))
    if (report_path := report_options.report) is not None:
        from calibrant.report.monitoring import write_monitor_report

        with track_progress("Writing the report"):
            write_monitor_report(
                report_path,
                result,
                [*metadata, *file_hashes],
                report_options.title,
                report_options.notes,
            )
    # Unevaluated periods are an error, so that a scheduler does not interpret them as no drift.
    if result.status == "waiting":
        emit_result(result, metadata, report_path, json, None)
        raise InvalidInputError(
            "every period lacks over 5% of its labels, so none was evaluated; if those labels will "
            "never arrive, drop their rows"
            if result.vintages is None
            else "no cohort that reached the horizon has an event, so only a large excess of "
            "events could be tested; add older cohorts"
        )
    failures = [] if result.alarm is None else [format_headline(result).removesuffix(".")]
    emit_result(result, metadata, report_path, json, failures)
