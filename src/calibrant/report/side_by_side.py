"""The HTML report of several models side by side."""

from collections.abc import Mapping, Sequence
from functools import partial

from calibrant.diagnosis.side_by_side import text
from calibrant.diagnosis.side_by_side.result import SideBySide
from calibrant.diagnosis.text import build_statistics_table
from calibrant.formatting.values import abbreviate_labels, format_label
from calibrant.plot.axes import ProbabilityAxis
from calibrant.plot.diagnosis import choose_probability_axis, draw_diagnoses
from calibrant.plot.murphy_diagram import draw_murphy_diagram
from calibrant.report.diagnosis import (
    ReportContent,
    TemplateContext,
    build_breakdowns,
    build_verdict,
    write_page,
)
from calibrant.report.rendering import render_svg
from calibrant.runtime.document import FilePath
from calibrant.validation.missing_scores import select_common_rows

_NAME_WIDTH = 200  # names wrap in HTML
_PANEL_WIDTH_INCHES = 3.2


def write_side_by_side_report(path: FilePath, result: SideBySide, content: ReportContent) -> None:
    """Write the report of several models: their comparison, then each one's diagnosis."""
    has_many_models = len(result.models) > text.MAX_MODEL_COLUMNS
    ranking = result.ranking
    names = ranking if has_many_models else tuple(result)
    plotted_names = names[: text.MAX_MODEL_COLUMNS]
    labels = abbreviate_labels(result)
    plotted_diagnoses = {labels[name]: result[name] for name in plotted_names}
    sections = [_build_model_section(result, name) for name in names]
    if has_many_models:
        axis = choose_probability_axis([diagnosis.curve for diagnosis in result.models.values()])
        for name, section in zip(names, sections, strict=True):
            reference_name = ranking[1] if name == ranking[0] else ranking[0]
            section |= _build_model_figures(result, [name, reference_name], labels, axis)
    write_page(
        path,
        "side_by_side.html",
        content,
        {format_label(name, _NAME_WIDTH): result[name] for name in result},
        effect=None,
        headline=text.format_headline(result),
        details=text.format_details(result)
        + (text.format_statuses(result) if has_many_models else []),
        has_many_models=has_many_models,
        reliability_plot=render_svg(partial(draw_diagnoses, diagnoses=plotted_diagnoses)),
        murphy=_build_murphy_figure(result, plotted_names, labels, 4.2),
        ranking_table=text.build_ranking_table(result),
        labels=labels,
        pair_rows=[(name, result.get_differences(name)) for name in ranking],
        difference_tables=text.build_difference_tables(result),
        statistics_table=text.build_models_table(result),
        models=sections,
    )


def _build_model_section(result: SideBySide, name: str) -> TemplateContext:
    """Build the verdict and the breakdowns of one model."""
    diagnosis, label = result[name], format_label(name, _NAME_WIDTH)
    return {
        "name": label,
        "verdict": build_verdict(label, diagnosis, []),
        "breakdowns": build_breakdowns(label, diagnosis, None),
    }


def _build_model_figures(
    result: SideBySide, names: Sequence[str], labels: Mapping[str, str], axis: ProbabilityAxis
) -> TemplateContext:
    """Build the figures of the first model in `names`, with the second as its reference."""
    diagnosis = result[names[0]]
    draw = partial(draw_diagnoses, diagnoses={None: diagnosis}, axis=axis)
    return {
        "reliability_plot": render_svg(draw, _PANEL_WIDTH_INCHES),
        "murphy": _build_murphy_figure(result, names, labels, _PANEL_WIDTH_INCHES),
        "statistics_table": build_statistics_table([diagnosis]),
    }


def _build_murphy_figure(
    result: SideBySide, names: Sequence[str], labels: Mapping[str, str], width_inches: float
) -> TemplateContext | None:
    """Plot the models `names` on their common rows, or return None if they have none."""
    samples = select_common_rows({labels[name]: result.samples[name] for name in names})
    if samples is None:
        return None
    return {
        "plot": render_svg(partial(draw_murphy_diagram, samples=samples), width_inches),
        "row_count": samples[labels[names[0]]].weights.observation_count,
    }
