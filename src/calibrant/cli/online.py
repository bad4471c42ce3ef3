"""``calibrant fit --time``, and the status lines that it shares with ``calibrant update``."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from calibrant.cli.evaluation import build_fitter, describe_method
from calibrant.cli.loading import load_timed_data
from calibrant.cli.options import DataOptions, ReportOptions, TimeOptions
from calibrant.cli.output import open_output, print_metadata
from calibrant.comparison.walk_forward import (
    WalkForwardResult,
    fit_online_walk_forward,
    fit_with_temporal_holdout,
)
from calibrant.exceptions import InvalidParameterError
from calibrant.methods.online.learner import OnlineMethod
from calibrant.methods.online.selection import UpdateCounts, UpdateOptions
from calibrant.numerics.progress import track_progress
from calibrant.runtime.model import CalibrationModel
from calibrant.stats.tolerance import DEFAULT_TOLERANCE
from calibrant.validation.labels import normalize_class_label
from calibrant.validation.validators import InputOptions


def run_timed_fit(
    method_name: str,
    data_options: DataOptions,
    time_options: TimeOptions,
    report_options: ReportOptions,
    output: Path | None,
) -> None:
    """Fit and save a calibrator, and evaluate it only on periods later than its training rows.

    The method "auto" selects the online calibrator.
    """
    sample, timed_dataset, metadata, file_hashes = load_timed_data(
        data_options, time_options, report_options, output
    )
    classes, pos_label = sample.classes.tolist(), None
    if data_options.pos_label is not None:  # a string, whereas the classes may be numbers
        is_first = normalize_class_label(data_options.pos_label) == normalize_class_label(
            classes[0]
        )
        pos_label = classes[0 if is_first else 1]
    input_options = InputOptions(
        data_options.scale, pos_label, classes if data_options.classes else None
    )
    with track_progress("Fitting") as progress:
        if method_name == "auto":
            method = OnlineMethod(
                time_options.period,
                scale=input_options.scale,
                pos_label=input_options.pos_label,
                classes=input_options.classes,
            )
            model, counts, evaluation = fit_online_walk_forward(
                method,
                timed_dataset.timed_sample,
                None,
                UpdateOptions(allow_gaps=time_options.allow_gaps),
                progress,
            )
            if counts.pending or counts.provisional is not None:
                metadata = [*metadata, describe_update_counts(counts)]
            model = _attach_source_options(
                model, data_options, replace(time_options, date_order=timed_dataset.date_order)
            )
        else:
            model, evaluation = fit_with_temporal_holdout(
                build_fitter(method_name, input_options), timed_dataset.timed_sample
            )
    metadata = [*metadata, *describe_timed_fit(model, evaluation)]
    if report_options.report is not None:
        _write_report(report_options.report, report_options, evaluation, [*metadata, *file_hashes])
    with open_output(output) as file:
        file.write(model.to_bytes())
    metadata.append(("Saved", str(output or "to standard output")))
    print_metadata(metadata, report_options.report, use_stderr=output is None)


def describe_update_counts(counts: UpdateCounts) -> tuple[str, str]:
    """Return the (title, text) pair for the rows that were learnt, and those that were skipped."""
    is_time_to_event = counts.provisional is not None
    parts = [f"{counts.learnt:,} {'mature and ' * is_time_to_event}learnt"]
    if not (counts.learnt or counts.provisional):
        parts = ["nothing new"]
    if counts.late:
        parts[0] += f", of which {counts.late:,} are late for earlier periods"
    pending_reason = "they mature" if is_time_to_event else "their periods have all labels"
    for count, text in (
        (counts.provisional, "immature and learnt provisionally"),
        (counts.repeated, "skipped as learnt before"),
        (counts.pending, f"skipped until {pending_reason}"),
        (counts.unmatched, "skipped as unmatched with the rows learnt for their times"),
        (counts.omitted, "immature at an earlier call, and omitted now"),
    ):
        if count:
            parts.append(f"{count:,} {text}")
    return "Rows", "; ".join(parts)


def describe_timed_fit(
    model: CalibrationModel, evaluation: WalkForwardResult | None
) -> list[tuple[str, str]]:
    """Return (title, text) pairs for the method of `model` and its walk-forward log loss."""
    is_time_to_event = getattr(model.state, "follow_up", None) is not None
    log_loss_text = _describe_log_loss(evaluation, is_time_to_event)
    return [("Method", describe_method(model)), ("Log loss", log_loss_text)]


def _describe_log_loss(evaluation: WalkForwardResult | None, is_time_to_event: bool) -> str:
    noun = "later mature period" if is_time_to_event else "later period"
    if evaluation is None:
        return f"not measured, for want of a {noun}"
    period_count = len(np.unique(evaluation.timed_sample.period_ids))
    periods_text = f"{period_count:,} {noun}{'s' * (period_count != 1)}"
    loss_after = evaluation.log_loss_after
    text = f"{loss_after:#.4g} after, on {periods_text}, predicted from earlier ones alone"
    if (change := evaluation.log_loss_change) is None:
        return f"{text}; plain scores have none before"
    text = f"{loss_after - change.value:#.4g} before, {text}"
    if period_count <= 1:
        return text
    if change.excludes(0):
        return f"{text}: {'better' if change.value < 0 else 'worse'}"
    return f"{text}: no clear change (95% interval {change.low:.2g} to {change.high:.2g})"


def _attach_source_options(
    model: CalibrationModel, data_options: DataOptions, time_options: TimeOptions
) -> CalibrationModel:
    """Store in the online `model` the options that ``calibrant update`` uses as its defaults."""
    options = {  # these keys are part of the saved format
        "label": data_options.label,
        "events": data_options.events,
        "predicted": data_options.predicted,
        "weight": data_options.weight,
        "counts": data_options.counts,
        "time": time_options.time,
        "date_order": time_options.date_order,
        "duration": data_options.duration,
        "event_time": data_options.event_time,
        "event_of_interest": data_options.event_of_interest,
        "censored": data_options.censored,
    }
    source = {key: value for key, value in options.items() if value}
    return replace(model, state=replace(model.state, source_columns=source))


def _write_report(
    path: Path,
    report_options: ReportOptions,
    evaluation: WalkForwardResult | None,
    metadata: list[tuple[str, str]],
) -> None:
    """Write a monitoring report on the calibrated probabilities of the evaluation periods."""
    from calibrant.monitoring.api import compute_monitor, to_top_label_probabilities
    from calibrant.report.monitoring import write_monitor_report

    if evaluation is None:
        raise InvalidParameterError(
            "--report needs at least 2 periods with final outcomes, but the data has only one; "
            "remove --report"
        )
    timed_sample = evaluation.timed_sample
    class_count = len(timed_sample.sample.classes)
    monitor = compute_monitor(
        to_top_label_probabilities(timed_sample), DEFAULT_TOLERANCE, class_count
    )
    title = report_options.title or "Calibration over time, after the fit"
    log_loss_text = _describe_log_loss(evaluation, timed_sample.sample.follow_up is not None)
    summary = f"These are the calibrated probabilities. Log loss: {log_loss_text}."
    notes = "\n".join(filter(None, [report_options.notes, summary]))
    with track_progress("Writing the report"):
        write_monitor_report(path, monitor, metadata, title, notes)
