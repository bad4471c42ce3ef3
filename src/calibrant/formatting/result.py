"""Base classes that give analysis results their text, notebook HTML and JSON forms."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from calibrant.formatting.dropped_rows import format_dropped_row_sentences
from calibrant.formatting.tables import TextTable, render_html, render_text
from calibrant.stats.intervals import Estimate
from calibrant.validation.dropped_rows import DroppedRows
from calibrant.validation.errors import format_option

if TYPE_CHECKING:
    from calibrant.formatting.follow_up import FollowUpSummary


class Serializable(ABC):
    """A record with a JSON form.

    The keys of `to_dict` are part of the ``--json`` format. Subclasses write them as literals, so
    that renaming a field does not change the format.
    """

    __slots__ = ()

    @abstractmethod
    def to_dict(self) -> dict[str, Any]:
        """Convert to a JSON-serializable dict.

        Dates become ISO 8601 strings, and non-finite floats become None.

        Returns
        -------
        dict
        """


@dataclass(frozen=True, eq=False, repr=False)
class Result(Serializable):
    """The result of an analysis, displayed as paragraphs followed by tables."""

    dropped_rows: DroppedRows = field(default_factory=DroppedRows, kw_only=True)
    """The input rows that were left out. The verdict and `to_dict` must report them."""
    repeats: bool = field(default=False, kw_only=True)
    """Whether rows with the same score were found to be duplicates, and treated as one group."""
    follow_up: FollowUpSummary | None = field(default=None, kw_only=True)
    """The subjects by status at the horizon, for time-to-event outcomes."""

    @property
    def verdict(self) -> str:
        """The conclusion of the analysis, as text."""
        return " ".join(self._format_paragraphs())

    @abstractmethod
    def _format_paragraphs(self) -> list[str]:
        """Return the paragraphs that are displayed above the tables."""

    @abstractmethod
    def _format_tables(self) -> list[TextTable]:
        """Return the tables to display."""

    def __repr__(self) -> str:
        return render_text(self._format_paragraphs(), self._format_tables())

    def _repr_html_(self) -> str:
        return render_html(self._format_paragraphs(), self._format_tables())


class TableResult(Result):
    """A result with a single table, which an HTML report can include as a section."""

    @property
    def verdict(self) -> str:
        """The conclusion of the analysis, as text."""
        sentences = [self._format_conclusion(), *format_sample_sentences(self)]
        return " ".join(sentences + format_duplicate_sentences(self))

    @abstractmethod
    def _format_conclusion(self) -> str:
        """Return the verdict for the rows that were used."""

    @property
    @abstractmethod
    def table(self) -> TextTable:
        """The statistics as a text table, with an explanatory note."""

    def _format_paragraphs(self) -> list[str]:
        return [self.verdict]

    def _format_tables(self) -> list[TextTable]:
        return [self.table]


def format_sample_sentences(result: Result) -> list[str]:
    """Format the sentences of a verdict that report any follow-up and dropped rows."""
    sentences = format_dropped_row_sentences(result.dropped_rows)
    return sentences if result.follow_up is None else [str(result.follow_up), *sentences]


def format_duplicate_sentences(result: Result) -> list[str]:
    """Format the sentence of a verdict that reports ``result.repeats``: none if it is False."""
    if not result.repeats:
        return []
    return [
        "Rows with the same probability nearly always have the same outcome, as repeats of one "
        "case would, so they count as one case. If they are separate cases, give each its own id "
        f"in {format_option('groups')}."
    ]


def to_jsonable(value: object) -> Any:
    """Recursively convert `value` to JSON types. Lists are returned unchanged.

    >>> to_jsonable({"slope": Estimate(1.0, 0.5, math.inf), "dates": (np.datetime64("2024-03"),)})
    {'slope': {'value': 1.0, 'low': 0.5, 'high': None}, 'dates': ['2024-03']}
    """
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, Estimate):
        value = {"value": value.value, "low": value.low, "high": value.high}
    if isinstance(value, dict | DroppedRows):
        return {key: to_jsonable(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return [to_jsonable(item) for item in value]
    if isinstance(value, np.ndarray):
        return [to_jsonable(item) for item in value.tolist()]
    if isinstance(value, Serializable):
        return value.to_dict()
    return str(value) if isinstance(value, np.datetime64) else value
