"""`SideBySide`, the result of `diagnose` for several models."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from calibrant.diagnosis.result import Diagnosis
from calibrant.diagnosis.side_by_side import text
from calibrant.diagnosis.side_by_side.differences import Difference, reverse_difference
from calibrant.exceptions import InvalidParameterError
from calibrant.formatting.docstrings import fill_docstring
from calibrant.formatting.result import Result, TableResult, to_jsonable
from calibrant.formatting.tables import TextTable
from calibrant.runtime.document import FilePath, JsonValue
from calibrant.validation.errors import format_list, format_value
from calibrant.validation.sample import Sample


@dataclass(frozen=True, eq=False, repr=False)
class SideBySide(Result):
    """The result of `diagnose` for several models of the same outcomes.

    ``result[name]`` is the `Diagnosis` of one model, on the rows that it has a forecast for.

    Attributes
    ----------
    verdict : str
        The comparison by log loss as text, followed by each model's verdict or, for more than
        three models, its status.
    models : dict
        The `Diagnosis` of each model, by name.
    differences : tuple of Difference
        The difference of each subsequent model from the first.
    pairs : tuple of Difference
        The difference of each model from each earlier one.
    ranking : tuple of str
        The names, best first: by the number of models that have a higher log loss on common rows,
        minus the number that have a lower one. An "unclear" pair is weighted by its proportion of
        common rows.
    skipped : tuple of str
        The models whose forecasts are all missing. They are not in `models`.
    dropped_rows : mapping
        The number of input rows that were left out for every model, by reason.

    Examples
    --------
    >>> import calibrant as cb
    >>> result = cb.diagnose([0, 1] * 50, {"old": [0.9] * 100, "new": [0.2, 0.8] * 49 + [None] * 2})
    >>> result["old"].status, result.ranking, result.differences[0].rows
    ('off', ('new', 'old'), 98)
    """

    models: Mapping[str, Diagnosis]
    pairs: tuple[Difference, ...]
    skipped: tuple[str, ...]
    samples: Mapping[str, Sample]

    def __getitem__(self, name: str) -> Diagnosis:
        return self.models[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.models)

    @property
    def differences(self) -> tuple[Difference, ...]:
        """The difference of each subsequent model from the first."""
        return self.pairs[: len(self.models) - 1]

    @cached_property
    def ranking(self) -> tuple[str, ...]:
        """The names of the models, best first."""
        net_losses = dict.fromkeys(self.models, 0.0)
        for pair in self.pairs:
            sign = 0.0 if pair.log_loss is None else np.sign(pair.log_loss.value)
            if pair.conclusion == "unclear":  # so that a few lucky rows cannot rank first
                sign *= pair.rows / max(self[pair.model].rows, self[pair.against].rows)
            net_losses[pair.model] += sign
            net_losses[pair.against] -= sign
        return tuple(sorted(net_losses, key=net_losses.__getitem__))

    def get_differences(self, against: str) -> dict[str, Difference]:
        """Return the difference of each other model from the model `against`.

        Parameters
        ----------
        against : str
            The name of one of `models`.

        Returns
        -------
        dict of Difference
            By name, in the order of `ranking`.
        """
        if against not in self.models:
            raise InvalidParameterError(
                f"against={format_value(against)} is not a model; expected one of "
                f"{format_list(list(self.models))}"
            )
        differences = {
            pair.against: reverse_difference(pair) for pair in self.pairs if pair.model == against
        } | {pair.model: pair for pair in self.pairs if pair.against == against}
        return {name: differences[name] for name in self.ranking if name != against}

    def _format_paragraphs(self) -> list[str]:
        return text.format_paragraphs(self)

    def _format_tables(self) -> list[TextTable]:
        return text.build_tables(self)

    def to_dict(self) -> dict[str, JsonValue]:
        return to_jsonable(
            {
                "verdict": self.verdict,
                "dropped_rows": self.dropped_rows,
                "ranking": self.ranking,
                "skipped": self.skipped,
                "models": self.models,
                "differences": self.differences,
                "pairs": self.pairs,
            }
        )

    @fill_docstring
    def to_html(
        self,
        path: FilePath,
        *,
        title: str | None = None,
        notes: str | None = None,
        include: Iterable[TableResult] = (),
    ) -> None:
        """Write a self-contained HTML report.

        Parameters
        ----------
        path : str or path-like
            The output file.
        {report options}
        """
        from calibrant.report.diagnosis import build_report_content
        from calibrant.report.side_by_side import write_side_by_side_report

        write_side_by_side_report(path, self, build_report_content(title, notes, include))
