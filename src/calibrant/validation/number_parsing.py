"""The syntax of numbers in text: decimal marks, thousands separators, percent and currency signs.

Scores, weights, features and segments share it. It needs no data frame library, so that
`calibrant.runtime` can use it.
"""

import math
import re
from collections.abc import Iterable

from calibrant.validation.constants import STRIP_CHARACTERS

MISSING_TEXT_MARKERS = ["", "na", "n/a", "#n/a", "<na>", "nan", "null", "\\n"]
MISSING_NUMBER_MARKERS = [*MISSING_TEXT_MARKERS, "none", "n.a.", "-", "–", "—", ".", "?"]
PLAIN_NUMBER_PATTERN = r"[+-]?([0-9]+[.]?[0-9]*|[.][0-9]+)([eE][+-]?[0-9]+)?"
"""A number with no formatting, which every database can parse."""

_DIGITS, _FIRST_GROUP, _SUFFIX = "[0-9]+", "[1-9][0-9]{0,2}", "(e[+-]?[0-9]+|%)?"
PATTERN_BY_MARK = {
    ".": f"^[+-]?(({_DIGITS}|{_FIRST_GROUP}([, '][0-9]{{3}})+)([.][0-9]*)?|[.]{_DIGITS}){_SUFFIX}$",
    ",": f"^[+-]?(({_DIGITS}|{_FIRST_GROUP}([. '][0-9]{{3}})+)(,{_DIGITS})?|,{_DIGITS}){_SUFFIX}$",
}
"""A number with each decimal mark and no currency sign, in the syntax of Python and of Polars."""
REPLACEMENTS_BY_MARK = {
    mark: dict.fromkeys(",. '", "") | {mark: ".", "%": "e-2"} for mark in PATTERN_BY_MARK
}
"""The replacements that convert a match of `PATTERN_BY_MARK` to a plain number."""

_TRANSLATION_BY_MARK = {mark: str.maketrans(table) for mark, table in REPLACEMENTS_BY_MARK.items()}
_CURRENCY_CODES = (
    "aud|brl|cad|chf|cny|czk|dkk|eur|gbp|hkd|inr|jpy|kr|mxn|nok|nzd|pln|sek|sgd|usd|zł"
)
_CURRENCY_PATTERN = rf"(?:[a-z]{{0,2}}\$|[£¥₠-₿]|(?<![a-z])(?:{_CURRENCY_CODES})(?![a-z]))"
_AMOUNT_PATTERN = rf"([+-]?) ?(?:{_CURRENCY_PATTERN} ?(.+)|(.+?) ?{_CURRENCY_PATTERN})"
_INFINITY_PATTERN = r"[+-]?inf(inity)?"


def parse_number_candidates(text: str) -> dict[str, float]:
    """Parse `text` under each decimal mark, and omit the marks under which it is invalid.

    A missing value is NaN under both.

    >>> parse_number_candidates("1,200"), parse_number_candidates("($1,200.50)")
    ({'.': 1200.0, ',': 1.2}, {'.': -1200.5})
    """
    if not text.isascii():
        import unicodedata

        text = unicodedata.normalize("NFKC", text).replace("−", "-").replace("’", "'")
    text = text.strip(STRIP_CHARACTERS).replace(" %", "%").lower()
    if text in MISSING_NUMBER_MARKERS:
        return dict.fromkeys(PATTERN_BY_MARK, math.nan)
    if candidates := _parse_digits(text):
        return candidates
    if re.fullmatch(_INFINITY_PATTERN, text):
        return dict.fromkeys(PATTERN_BY_MARK, float(text))
    if text[0] + text[-1] == "()" and not text[1:-1].isdigit():  # a negative amount, in accounting
        text = f"-{text[1:-1]}"
    if (amount := re.fullmatch(_AMOUNT_PATTERN, text)) is None:
        return _parse_digits(text)
    candidates = _parse_digits(amount[1] + (amount[2] or amount[3]))
    if "." in candidates and "," in text and re.search("[$£]|usd|gbp", text):
        return {".": candidates["."]}  # $1,200 is not $1.20
    return candidates


def _parse_digits(text: str) -> dict[str, float]:
    return {
        mark: float(text.translate(_TRANSLATION_BY_MARK[mark]))
        for mark, pattern in PATTERN_BY_MARK.items()
        if re.fullmatch(pattern, text)
    }


def is_ambiguous_number(candidates: dict[str, float]) -> bool:
    """Return whether the result of `parse_number_candidates` depends on the decimal mark."""
    return len(candidates) == 2 and abs(candidates["."] - candidates[","]) > 0


def parse_number(text: str, decimal: str | None = None) -> float | None:
    """Parse `text`. Return NaN if it is missing, and None if it is invalid.

    `decimal` applies only to ambiguous text such as 1,234. If it is None, 1.234 has a decimal
    point and 1,234 is invalid.
    """
    candidates = parse_number_candidates(text)
    if not is_ambiguous_number(candidates):
        return next(iter(candidates.values()), None)
    return None if decimal is None and "," in text else candidates[decimal or "."]


def select_decimal_mark(candidates: Iterable[dict[str, float]]) -> str | None:
    """Return the decimal mark that some of `candidates` require, if none requires the other.

    >>> select_decimal_mark(map(parse_number_candidates, ["1.234", "0,5"]))
    ','
    """
    marks = {mark for by_mark in candidates if len(by_mark) == 1 for mark in by_mark}
    return marks.pop() if len(marks) == 1 else None
