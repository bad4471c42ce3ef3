"""The verdict sentences and tables of a `SideBySide`, for the terminal and the HTML report."""

from collections import Counter
from collections.abc import Iterable, Mapping
from functools import partial
from itertools import accumulate
from typing import TYPE_CHECKING

from calibrant.diagnosis import text
from calibrant.diagnosis.side_by_side.differences import Difference
from calibrant.formatting.dropped_rows import format_dropped_row_sentences
from calibrant.formatting.tables import TextTable
from calibrant.formatting.values import (
    NOT_AVAILABLE,
    abbreviate_labels,
    format_count,
    format_estimate,
    format_fixed,
    format_label,
    format_percentage_points,
    format_significant,
)
from calibrant.stats.paired import TIE_MARGIN, Conclusion
from calibrant.validation.errors import format_list

if TYPE_CHECKING:
    from calibrant.diagnosis.side_by_side.result import SideBySide

MAX_MODEL_COLUMNS = 3
"""More models do not fit side by side, so tables then have a row for each."""
_SENTENCE_NAME_WIDTH = 40
_MAX_LIST_LENGTH = 130  # in characters; further names are only counted
_CONCLUSION_TEMPLATES: dict[Conclusion, str] = {
    "better": "{models} {are} better than {against}",
    "worse": "{models} {are} worse than {against}",
    "tied": f"{{models}} {{tie}} with {{against}}, to within {TIE_MARGIN:.0%}",
    "unclear": "the rows can't tell {models} from {against}",
}


def format_paragraphs(result: SideBySide) -> list[str]:
    """Format the comparison, followed by the verdicts of the models."""
    labels = abbreviate_labels(result, _SENTENCE_NAME_WIDTH)
    comparison = " ".join([format_headline(result), *format_details(result)])
    if len(result.models) > MAX_MODEL_COLUMNS:
        return [comparison, " ".join(format_statuses(result))]
    return [comparison] + [
        " ".join([f"{labels[name]}:", diagnosis.headline, *text.format_findings(diagnosis)])
        for name, diagnosis in result.models.items()
    ]


def format_headline(result: SideBySide) -> str:
    """Format the comparison of two models, or name the first of more by rank."""
    labels = abbreviate_labels(result, _SENTENCE_NAME_WIDTH)
    if len(result.models) == 2:
        return f"By log loss, {_format_conclusions(result.differences, labels)}."
    return f"By log loss, {labels[result.ranking[0]]} ranks first of {len(result.models)}."


def format_details(result: SideBySide) -> list[str]:
    """Format the comparisons with the top-ranked and the first model, and the rows used."""
    labels = abbreviate_labels(result, _SENTENCE_NAME_WIDTH)
    sentences = []
    if len(result.models) > 2:
        top_name, first_name = result.ranking[0], next(iter(result))
        sentences.append(
            f"Allowing for {len(result.pairs):,} comparisons, "
            f"{_format_conclusions(result.get_differences(top_name).values(), labels)}."
        )
        if first_name != top_name:
            sentences.append(
                "Against the model given first, "
                f"{_format_conclusions(result.get_differences(first_name).values(), labels)}."
            )
    if has_different_rows(result):
        common_rows = sorted({pair.rows for pair in result.pairs})
        row_counts = [
            f"{labels[name]} {format_count(result[name].rows)}"
            for name in sorted(result, key=lambda name: result[name].rows)
        ]
        sentences.append(
            "Some forecasts are missing, so each model is diagnosed on its own rows "
            f"({_format_names(row_counts)}), and "
            "each pair is compared on its common rows "
            f"({' to '.join(map(format_count, dict.fromkeys([common_rows[0], common_rows[-1]])))})."
        )
    if result.skipped:
        sentences.append(
            f"Left out for having no forecast: {_format_names(map(format_label, result.skipped))}."
        )
    return [*sentences, *format_dropped_row_sentences(result.dropped_rows)]


def has_different_rows(result: SideBySide) -> bool:
    """Return whether any model has a row that another lacks."""
    return any(
        pair.rows < max(result[pair.model].rows, result[pair.against].rows) for pair in result.pairs
    )


def format_statuses(result: SideBySide) -> list[str]:
    """Format a sentence for each status, which names the models that have it."""
    labels = abbreviate_labels(result, _SENTENCE_NAME_WIDTH)
    descriptions = {
        "fine": "Calibration is fine for {}.",
        "off": "Calibration is off for {}.",
        "partly off": "Calibration is partly off for {}.",
        "too little data": "There is too little data to judge the calibration of {}.",
    }
    return [
        template.format(_format_names(names))
        for status, template in descriptions.items()
        if (names := [labels[name] for name in result.ranking if result[name].status == status])
    ]


def _format_names(names: Iterable[str]) -> str:
    names = list(names)
    lengths = accumulate(len(name) + len(", ") for name in names)
    max_items = sum(length <= _MAX_LIST_LENGTH for length in lengths)
    return format_list(names, str, max_items=max_items, style="sentence")


def _format_conclusions(differences: Iterable[Difference], labels: Mapping[str, str]) -> str:
    """Format a clause for each conclusion among `differences`, which are against one model."""
    differences = list(differences)
    return "; ".join(
        template.format(
            models=_format_names(names),
            against=labels[differences[0].against],
            are="is" if len(names) == 1 else "are",
            tie="ties" if len(names) == 1 else "tie",
        )
        for conclusion, template in _CONCLUSION_TEMPLATES.items()
        if (names := [labels[item.model] for item in differences if item.conclusion == conclusion])
    )


def build_tables(result: SideBySide) -> list[TextTable]:
    """Build the tables for the terminal: the comparison, the statistics and the segments."""
    labels = abbreviate_labels(result)
    tables = [build_ranking_table(result)] if len(result.models) > 2 else []
    tables += [*build_difference_tables(result), build_models_table(result)]
    for name, diagnosis in result.models.items():
        for table in text.build_diagnosis_tables(diagnosis)[1:]:
            title = f"{table.header[0]} ({labels[name]})"
            tables.append(table._replace(header=[title, *table.header[1:]]))
    return tables


def build_ranking_table(result: SideBySide) -> TextTable:
    """Build the table of models by rank."""
    labels = abbreviate_labels(result)
    rows = []
    for name in result.ranking:
        counts = Counter(item.conclusion for item in result.get_differences(name).values())
        rows.append(
            [
                labels[name],
                result[name].status,
                *map(format_count, (result[name].rows, counts["worse"], counts["better"])),
            ]
        )
    return TextTable(
        ["Model", "Verdict", "Rows", "Better than", "Worse than"],
        rows,
        "Best first, by log loss on each pair's common rows. The verdict is on calibration. The "
        "last columns count the other models that clearly differ.",
    )


def build_difference_tables(result: SideBySide) -> list[TextTable]:
    """Build the tables of differences from the first model: log loss, then Brier score and AUC."""
    labels = abbreviate_labels(result)
    first_name, format_loss = next(iter(result)), partial(format_significant, digits=2)
    rows = [
        [
            labels[name],
            format_count(difference.rows),
            format_estimate(difference.log_loss, format_loss),
            difference.conclusion,
            format_estimate(difference.brier, format_loss),
            format_estimate(difference.auc, partial(format_fixed, decimals=3)),
        ]
        for name, difference in result.get_differences(first_name).items()
    ]
    title = f"Less {labels[first_name]}"
    note = (
        f'Paired by row; a lower loss is better. "tied" rules out a difference of {TIE_MARGIN:.0%}.'
    )
    if len(result.pairs) > 1:
        note += " Each interval stands alone, but the result allows for testing every pair."
    return [
        TextTable([title, "Common rows", "Log loss", "Result"], [row[:4] for row in rows], note),
        TextTable(
            [title, "Brier score", "AUC"],
            [[row[0], *row[4:]] for row in rows],
            "A lower Brier score is better, and a higher AUC.",
        ),
    ]


def build_models_table(result: SideBySide) -> TextTable:
    """Build the table of statistics: all with a column per model, or the main ones with a row."""
    labels = abbreviate_labels(result)
    if len(result.models) <= MAX_MODEL_COLUMNS:
        table = text.build_statistics_table(
            list(result.models.values()), [labels[name] for name in result]
        )
        if len(result.models) == MAX_MODEL_COLUMNS:  # there is no room for the ideal values
            table = TextTable(table.header[:-1], [row[:-1] for row in table.rows], table.note)
    else:
        rows = []
        for name in result.ranking:
            diagnosis = result[name]
            rows.append(
                [
                    labels[name],
                    *(
                        NOT_AVAILABLE if estimate is None else format_fixed(estimate.value)
                        for estimate in (diagnosis.observed_expected, diagnosis.slope)
                    ),
                    format_percentage_points(diagnosis.ici.value),
                    format_significant(diagnosis.log_loss.score),
                    format_significant(diagnosis.brier.score),
                    NOT_AVAILABLE
                    if diagnosis.auc is None
                    else format_fixed(diagnosis.auc.value, 3),
                ]
            )
        note = "O/E is observed / expected, and the ICI is the average gap in percentage points."
        if any(diagnosis.impossible for diagnosis in result.models.values()):
            note += f" {text.CAPPED_LOG_LOSS_NOTE}"
        table = TextTable(["Model", "O/E", "Slope", "ICI", "Log loss", "Brier", "AUC"], rows, note)
    if has_different_rows(result):
        note = "These figures are on each model's own rows, so they do not rank the models."
        return table._replace(note=f"{note} {table.note}")
    return table
