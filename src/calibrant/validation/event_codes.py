"""The codes that say how each follow-up ended: with the event, another event or censoring."""

from collections.abc import Collection
from numbers import Real
from typing import cast

import numpy as np

from calibrant.exceptions import (
    AmbiguousInputError,
    InputWarning,
    InvalidInputError,
    InvalidParameterError,
    emit_warning,
)
from calibrant.validation.categories import factorize_column, parse_numeric_key
from calibrant.validation.errors import (
    build_row_error,
    format_list,
    format_option,
    format_value,
)
from calibrant.validation.follow_up import (
    CENSORED,
    COMPETING_EVENT,
    EVENT,
)
from calibrant.validation.labels import is_missing
from calibrant.validation.options import Label

_MAX_EVENT_CODES = 100
_CENSORED_KEYS = frozenset(
    {0, "no", "n", "none", "no event", "censored", "censor", "censoring"}
    | {"lost to follow-up", "lost to follow up", "lost to followup", "ltfu"}
)
_EVENT_KEYS = frozenset({1, "event", "yes", "y"})


def _normalize_code(code: object) -> Label:
    """Return a key that is equal for 1, 1.0, "1" and True, and for text in any case."""
    if isinstance(code, bytes):
        code = code.decode(errors="replace")
    if is_missing(code):
        return None
    if not isinstance(code, str):
        return code
    text = code.strip().casefold()
    return text if (number := parse_numeric_key(text)) is None else number


def encode_event_codes(
    codes: np.ndarray,
    is_before_horizon: np.ndarray,
    event_of_interest: Label,
    censored: Label | Collection[Label],
) -> np.ndarray:
    """Convert the user's `codes` to `CENSORED`, `EVENT` or `COMPETING_EVENT`.

    If no code denotes censoring, the rows in `is_before_horizon` are ambiguous.
    """
    column = factorize_column(codes, None)
    labels = [label for (label,) in column.categories]
    keys = list(map(_normalize_code, labels))

    def mark_rows(selected_keys: Collection[Label]) -> np.ndarray:
        return np.array([key in selected_keys for key in keys], bool)[column.codes]

    fractions = {key for key in keys if isinstance(key, float) and not key.is_integer()}
    if fractions or len(set(keys)) > _MAX_EVENT_CODES:
        raise InvalidInputError(
            f"event has the values {format_list(labels)}, but must have at most {_MAX_EVENT_CODES} "
            "boolean, integer or text codes; check that duration and event are not swapped"
        )
    event_key = _normalize_code(event_of_interest)
    event_keys = _EVENT_KEYS if event_key == 1 else {event_key}
    has_text = any(isinstance(key, str) for key in keys)
    explicit_keys: set[Label] = set()
    if censored is not None:
        is_single = isinstance(censored, str | bytes) or not isinstance(censored, Collection)
        explicit_codes = [censored] if is_single else cast(Collection[Label], censored)
        explicit_keys = set(map(_normalize_code, explicit_codes))
    elif has_text and _CENSORED_KEYS.isdisjoint(keys):
        explicit_keys = {None}
    if event_key in (_CENSORED_KEYS if censored is None else explicit_keys):
        raise InvalidParameterError(
            f"{format_option('event_of_interest', event_of_interest)} is a code for censoring; "
            f"pass the code of the predicted event, or the codes for censoring as "
            f"{format_option('censored')}"
        )
    censored_keys = explicit_keys | (_CENSORED_KEYS - {event_key})
    if None in keys and None not in censored_keys:
        raise build_row_error(
            "event",
            codes,
            mark_rows({None}),
            "{} is missing; use 0 if follow-up ended without an event, or drop the row",
        )
    is_censored = mark_rows(censored_keys)
    is_event = mark_rows(event_keys) & ~is_censored
    is_competing = ~(is_censored | is_event)
    if is_competing.any() and not is_event.any():
        message = (
            f"event has the codes {format_list(labels)}, and none is "
            f"{format_value(event_of_interest)}; pass the code of the predicted event as "
            f"{format_option('event_of_interest')}"
        )
        if censored is None:
            raise InvalidInputError(
                f"{message} or, if it has not occurred yet, pass {format_option('censored')} too"
            )
        emit_warning(f"{message}, unless it has not occurred yet", InputWarning)
    if (
        0 not in explicit_keys
        and not is_censored.any()
        and (is_competing & is_before_horizon).any()
    ):
        message = (
            f"event has the codes {format_list(labels)}, and none is known to mean censoring, so "
            f"all but {format_value(event_of_interest)} would be competing events; pass the codes "
            f"for censoring as {format_option('censored')}, or {format_option('censored', 0)} if "
            "no subject is censored"
        )
        if has_text or censored is not None or any(isinstance(x, Real) and x < 0 for x in keys):
            raise AmbiguousInputError(message)
        if set(keys) == {1, 2}:  # R's survival package reads these as censored and event
            emit_warning(message.replace("would be", "are"), InputWarning)
    return np.select([is_event, is_competing], [EVENT, COMPETING_EVENT], CENSORED).astype(np.int8)
