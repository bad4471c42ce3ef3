"""The ``calibrant update`` command."""

from contextlib import nullcontext
from dataclasses import replace
from json import dumps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, cast

from typer import Argument, Option, echo

from calibrant.cli.locking import lock_file
from calibrant.cli.options import DataOptions, ReportOptions, TimeOptions, expand_options
from calibrant.cli.output import is_stdout, open_output, print_metadata
from calibrant.exceptions import InvalidParameterError, SavedFileError
from calibrant.numerics.progress import track_progress

if TYPE_CHECKING:
    from calibrant.comparison.walk_forward import WalkForwardResult
    from calibrant.methods.online.selection import UpdateCounts, UpdateOptions
    from calibrant.report.rendering import ReportMetadata
    from calibrant.runtime.model import CalibrationModel
    from calibrant.validation.dropped_rows import DroppedRows
    from calibrant.validation.options import PeriodName


@expand_options(
    leading_options=[
        "calibrator",
        "data",
        "output",
        "new_only",
        "append",
        "score",
        "label",
        "time",
        "period",
    ],
    exclude=["pos_label", "classes", "multilabel", "by", "groups", "features", "trusted_features"],
)
def update(
    *,
    calibrator: Annotated[
        Path, Argument(metavar="CAL.json", description="A file that fit --time saved.")
    ],
    output: Annotated[
        Path | None,
        Option(
            "--output",
            "-o",
            metavar="NEW.json",
            description="Write this file instead of replacing CAL.json.",
        ),
    ] = None,
    new_only: Annotated[
        bool,
        Option("--new-only", description="For a growing log: skip the rows already learnt."),
    ] = False,
    append: Annotated[
        bool,
        Option("--append", description="Learn every row, even if it looks learnt or inverted."),
    ] = False,
    json: Annotated[bool, Option("--json", description="Print the row counts as JSON.")] = False,
    data_options: DataOptions,
    time_options: TimeOptions,
) -> None:
    """Update a calibrator with more rows, and replace its file atomically.

    The columns, the horizon and the event codes default to those of the fit. With --time none, the
    rows are the next period.
    """
    from calibrant.cli.online import describe_timed_fit, describe_update_counts
    from calibrant.methods.online.learner import decode_online_state
    from calibrant.methods.online.selection import UpdateOptions
    from calibrant.runtime import document
    from calibrant.runtime.model import CalibrationModel

    update_options = UpdateOptions(new_only, append, time_options.allow_gaps)
    output_path = None if is_stdout(output) else output or calibrator
    if json and output_path is None:
        raise InvalidParameterError(
            "--json and --output both use standard output; pass a file name to --output"
        )
    is_in_place = output_path is not None and output_path.resolve() == calibrator.resolve()
    with lock_file(calibrator) if is_in_place else nullcontext():
        file_version = _get_file_version(calibrator)
        previous_model = document.load(
            calibrator, lambda content: decode_online_state(CalibrationModel.from_dict(content))
        )
        model, counts, evaluation, metadata, dropped_rows = _update_model(
            previous_model, data_options, time_options, update_options, output_path
        )
        is_saved = not (is_in_place and model is previous_model)
        if is_saved:
            with open_output(output_path) as file:
                file.write(replace(model, options=previous_model.options).to_bytes())
                # Only `update` takes the lock, so `fit` or `save` may have replaced the file.
                if is_in_place and _get_file_version(calibrator) != file_version:
                    raise SavedFileError(
                        f"{calibrator} was modified during the update, so it was not replaced; "
                        "run the command again"
                    )
    destination = str(output_path or "to standard output")
    print_metadata(
        [
            *metadata,
            describe_update_counts(counts),
            *describe_timed_fit(model, evaluation),
            ("Saved", destination if is_saved else f"nothing; {calibrator} is unchanged"),
        ],
        use_stderr=json or output_path is None,
    )
    if json:
        content = {"rows": counts.to_dict(), "dropped_rows": dict(dropped_rows), "saved": is_saved}
        echo(dumps(content, indent=2))


def _update_model(
    previous_model: CalibrationModel,
    data_options: DataOptions,
    time_options: TimeOptions,
    update_options: UpdateOptions,
    output_path: Path | None,
) -> tuple[CalibrationModel, UpdateCounts, WalkForwardResult | None, ReportMetadata, DroppedRows]:
    """Load the data, and return the result of `fit_online_walk_forward` and what was read."""
    from calibrant.cli.loading import load_timed_data
    from calibrant.comparison.walk_forward import fit_online_walk_forward
    from calibrant.methods.online.learner import OnlineMethod

    score_schema = previous_model.with_scale_option(data_options.scale).score_schema
    data_options, time_options = _fill_saved_options(data_options, time_options, previous_model)
    _, timed_dataset, metadata, _ = load_timed_data(
        data_options,
        time_options,
        ReportOptions(),
        output_path,
        has_percent_units=score_schema.has_percent_units,
    )
    method = OnlineMethod(
        time_options.period,
        scale="auto" if score_schema.is_scale_inferred else score_schema.scale.name,
    )
    with track_progress("Updating") as progress:
        result = fit_online_walk_forward(
            method, timed_dataset.timed_sample, previous_model, update_options, progress
        )
    return *result, metadata, timed_dataset.timed_sample.sample.metadata.dropped_rows


def _get_file_version(path: Path) -> tuple[int, int]:
    """Return the inode and the modification time of `path`, to detect a concurrent write."""
    file_stat = path.stat()
    return file_stat.st_ino, file_stat.st_mtime_ns


def _fill_saved_options(
    data_options: DataOptions, time_options: TimeOptions, model: CalibrationModel
) -> tuple[DataOptions, TimeOptions]:
    """Fill omitted options from those saved in `model`, and use its scale and its classes."""
    from calibrant.methods.online.learner import get_online_state
    from calibrant.validation.labels import is_one_vs_rest

    state, classes = get_online_state(model), model.classes.tolist()
    source = state.source_columns
    uses_pos_label = model.column_count == 1 and not is_one_vs_rest(classes)
    if not (data_options.label or data_options.events):
        data_options = replace(data_options, label=source.get("label"), events=source.get("events"))
    data_options = replace(
        data_options,
        score=data_options.score or list(map(_quote_csv_field, model.column_names or ())),
        events=data_options.events or None,
        predicted=data_options.predicted or source.get("predicted"),
        weight=data_options.weight or source.get("weight"),
        counts=data_options.counts or source.get("counts"),
        scale=model.scale.name,
        pos_label=str(classes[1]) if uses_pos_label else None,
        classes=None if uses_pos_label else list(map(_quote_csv_field, classes)),
    )
    if (follow_up := state.follow_up) is not None:
        if not (data_options.duration or data_options.event_time):
            data_options = replace(
                data_options, duration=source.get("duration"), event_time=source.get("event_time")
            )
        data_options = replace(
            data_options,
            horizon=data_options.horizon or f"{follow_up.horizon:.15g}{follow_up.unit or ''}",
            event_of_interest=data_options.event_of_interest or source.get("event_of_interest"),
            censored=data_options.censored or source.get("censored"),
        )
    if data_options.horizon is not None:  # the labels are event codes
        data_options = replace(data_options, pos_label=None, classes=None)
    return data_options, TimeOptions(
        time=None if time_options.time == "none" else time_options.time or source.get("time"),
        period=time_options.period or cast("PeriodName | None", model.options.get("period")),
        date_order=time_options.date_order or source.get("date_order"),
    )


def _quote_csv_field(value: object) -> str:
    """Quote `value`, so that `parse_comma_separated` reads it as one name."""
    return '"' + str(value).replace('"', '""') + '"'
