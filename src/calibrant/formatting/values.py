"""Format numbers and labels for display."""

import re
from collections.abc import Callable, Iterable
from itertools import takewhile

import numpy as np

from calibrant.stats.intervals import Estimate
from calibrant.validation.options import Label

NOT_AVAILABLE = "n/a"


def format_significant(value: float, digits: int = 3) -> str:
    """Format `value` to `digits` significant digits, with an exponent only outside [1e-6, 1e9).

    >>> format_significant(0.5), format_significant(1234.5)
    ('0.500', '1,234')
    >>> format_significant(0.000123456, 2), format_significant(0)
    ('0.00012', '0')
    """
    if not 1e-6 <= abs(value) < 1e9:
        return f"{value + 0.0:.{min(digits, 2)}g}"
    return f"{value:,.{max(digits - 1 - int(f'{value:.{digits - 1}e}'.split('e')[1]), 0)}f}"


def format_percent(proportion: float) -> str:
    """Format `proportion` as a percentage, with enough digits to distinguish it from 0 and 100.

    >>> format_percent(0.0712), format_percent(0.000234), format_percent(0.99971), format_percent(1)
    ('7.1%', '0.023%', '99.971%', '100%')
    """
    distance_to_bound = float(f"{100 * min(proportion, 1 - proportion):.2g}")
    if distance_to_bound < 1e-5:
        return f"{100 * proportion:.2g}%" if proportion < 0.5 else "100%"
    return f"{100 * proportion:.{max(1, 1 - int(np.floor(np.log10(distance_to_bound))))}f}%"


def format_percentage_points(difference: float) -> str:
    """Format a `difference` between probabilities in percentage points, without rounding error.

    >>> format_percentage_points(0.0314), format_percentage_points(0.1 + 0.2 - 0.3)
    ('3.1', '0')
    """
    return format_significant(round(100 * difference, 11), 2)


def format_fixed(value: float, decimals: int = 2) -> str:
    """Format `value` with `decimals` decimal places, or with an exponent from 10,000 upwards."""
    return f"{value:z.{decimals}f}" if abs(value) < 1e4 else f"{value:.1e}"


def format_estimate(
    estimate: Estimate | None, formatter: Callable[[float], str] = format_fixed
) -> str:
    """Format `estimate` as "value (low to high)", or None as "n/a"."""
    if estimate is None:
        return NOT_AVAILABLE
    return "{} ({} to {})".format(*map(formatter, estimate))


def format_p_value(p: float) -> str:
    """Format the p-value `p` with two or three decimal places, or as "<0.001"."""
    return "<0.001" if p < 0.001 else f"{p:.3f}" if p < 0.1 else f"{p:.2f}"


def format_p_value_statement(p: float) -> str:
    """Format the p-value `p` for a sentence, as "p = 0.12" or "p < 0.001"."""
    return f"p = {format_p_value(p)}".replace("= <", "< ")


def format_count(number: float, noun: str = "") -> str:
    """Format `number` with thousands separators, followed by `noun` in the singular or plural."""
    text = f"{number:,.1f}".removesuffix(".0")
    plural_suffix = "" if text == "1" else "es" if noun.endswith("s") else "s"
    return f"{text} {noun}{plural_suffix}" if noun else text


def format_label(label: Label, width: int = 40) -> str:
    """Format a segment or class `label` in at most `width` characters, escaping control codes."""
    names = label if isinstance(label, tuple) else [label]  # a tuple for crossed segments
    text = "(missing)" if label is None else " / ".join(map(str, names))
    text = text if text.isprintable() else repr(text)[1:-1]
    return text if len(text) <= width else f"{text[: width - 12]}...{text[-9:]}"


def abbreviate_labels[Name: Label](labels: Iterable[Name], width: int = 24) -> dict[Name, str]:
    """Format `labels` in about `width` characters, so that they remain distinct.

    If any is too long, the words that all of them start or end with are omitted.

    >>> list(abbreviate_labels(["boosted_trees_v1_2026", "boosted_trees_v2_2026"], 20).values())
    ['...v1...', '...v2...']
    """
    names = list(labels)
    texts = [format_label(name, 1000) for name in names]
    if len(texts) > 1 and max(map(len, texts)) > width:
        words = [re.split(r"([\W_]+)", text) for text in texts]
        prefix = _count_common_items(words)
        suffix = _count_common_items([items[prefix:][::-1] for items in words])
        start, end = "..." * bool(prefix), "..." * bool(suffix)
        texts = [start + "".join(items[prefix : -suffix or None]) + end for items in words]
    texts = [format_label(text, width) for text in texts]
    return {
        name: text if texts.count(text) == 1 else f"{text} #{index}"
        for index, (name, text) in enumerate(zip(names, texts, strict=True), 1)
    }


def _count_common_items(sequences: list[list[str]]) -> int:
    """Count the leading items that all `sequences` share."""
    columns = zip(*sequences, strict=False)
    return len(list(takewhile(lambda items: len(set(items)) == 1, columns)))
