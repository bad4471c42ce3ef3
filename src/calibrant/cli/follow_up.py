"""The options of a time-to-event outcome, and the status lines that describe it."""

from calibrant.cli.options import DataOptions, TimeOptions, parse_comma_separated
from calibrant.exceptions import InvalidParameterError
from calibrant.formatting.values import format_count
from calibrant.io.dataset import Dataset
from calibrant.io.follow_up import FollowUpSpec
from calibrant.timeseries.durations import Horizon
from calibrant.validation.errors import format_list
from calibrant.validation.follow_up import CENSORED, COMPETING_EVENT, EVENT
from calibrant.validation.options import Label
from calibrant.validation.time_to_event import TimeToEvent

_STATUS_NAMES = {EVENT: "event", COMPETING_EVENT: "competing", CENSORED: "censored"}


def build_follow_up_spec(options: DataOptions, time_options: TimeOptions) -> FollowUpSpec | None:
    """Check the time-to-event options, and return them. Return None if there are none."""

    def find_flags(*names: str) -> list[str]:
        values = {name: getattr(options, name) for name in names}
        return [f"--{x.replace('_', '-')}" for x in names if values[x] not in (None, False, [])]

    time_flags = find_flags("duration", "event_time")
    code_flags = find_flags("event_of_interest", "censored")
    if not time_flags:
        for flag in find_flags("horizon", "as_of") + code_flags:
            raise InvalidParameterError(
                f"{flag} applies to a time-to-event outcome; pass --duration COL, or --time COL "
                "with --event-time COL"
            )
        return None
    if options.horizon is None:
        raise InvalidParameterError(
            f"{time_flags[0]} needs --horizon, the time by which the score predicts the event, "
            "such as --horizon 12months"
        )
    for flag in time_flags[1:] + find_flags("events", "predicted", "multilabel"):
        raise InvalidParameterError(
            f"{time_flags[0]} cannot be combined with {flag}; remove one of them"
        )
    for flag in find_flags("pos_label", "classes"):
        raise InvalidParameterError(
            f"{flag} does not apply to event codes; pass --event-of-interest CODE and, if 0 is not "
            "the code for censoring, --censored CODE"
        )
    if options.duration is not None and options.as_of is not None:
        raise InvalidParameterError(
            "--as-of applies to --event-time, whereas each --duration already ends with its "
            "follow-up; remove --as-of"
        )
    if options.event_time is not None and time_options.time in (None, options.event_time):
        raise InvalidParameterError(
            "--event-time needs --time, another column with the time at which each follow-up starts"
        )
    for flag in find_flags("duration") + code_flags:
        if not options.label:
            raise InvalidParameterError(f"{flag} needs --label, the column of event codes")
    censored = parse_comma_separated(options.censored)
    if any(not code.strip() for value in options.censored or () for code in value.split(",")):
        censored.append("")
    return FollowUpSpec(
        Horizon.from_text(options.horizon),
        options.duration,
        None if options.event_time is None else time_options.time,
        options.event_time,
        options.as_of,
        time_options.date_order,
        "1" if options.event_of_interest is None else options.event_of_interest,
        censored or None,
    )


def describe_follow_up(dataset: Dataset) -> list[tuple[str, str]]:
    """Return (title, text) pairs for the event codes and the times of a time-to-event outcome."""
    spec, metadata = dataset.columns.follow_up, dataset.follow_up_metadata
    if spec is None or not isinstance(dataset.y, TimeToEvent):
        return []
    clauses = dataset.columns.label_names
    code_names: dict[Label, str] = dict([(None, "blank"), *dataset.binary_label_names.items()])
    for status, status_name in _STATUS_NAMES.items():
        codes = [
            code_names.get(code) or str(code).removesuffix(".0")
            for code, code_status in (metadata.statuses if metadata else {}).items()
            if code_status == status
        ]
        if codes:
            clauses.append(f"{status_name}: {format_list(codes, str, style='count')}")
    if metadata is not None and (row_count := metadata.unmatched_row_count):
        clauses.append(f"no event in {format_count(row_count, 'row')} absent from the label file")
    unit = spec.horizon.unit
    times_text = f"{spec.duration}{f', in {unit}s' if unit else ''}"
    if metadata is not None and spec.duration is None:
        times_text = f"from {spec.start_time} to {spec.event_time}"
        if metadata.as_of is not None:
            times_text += f", as of {metadata.as_of} (the data ends at {metadata.latest_time})"
    horizon_text = dataset.y._follow_up.format_horizon()
    return [("Labels", "; ".join(clauses)), ("Follow-up", f"{times_text}; horizon {horizon_text}")]
