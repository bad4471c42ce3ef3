"""The HTML report of a diagnosis or of a comparison of methods."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from calibrant.auditing.result import Audit
from calibrant.comparison.cross_validation import CrossValidationResult
from calibrant.comparison.result import Comparison, build_ranking_table
from calibrant.decisions.abstention import Abstention
from calibrant.decisions.backtests import Backtest
from calibrant.decisions.decision_curves import DecisionCurve, DecisionCurves
from calibrant.diagnosis import text
from calibrant.diagnosis.analysis import DiagnosisOptions, compute_diagnosis, hash_sample
from calibrant.diagnosis.result import Diagnosis
from calibrant.diagnosis.thresholds import select_most_severe
from calibrant.exceptions import InvalidParameterError
from calibrant.formatting.result import TableResult
from calibrant.formatting.tables import TextTable
from calibrant.formatting.values import NOT_AVAILABLE, format_percent
from calibrant.plot import decisions
from calibrant.plot.calibration_map import draw_calibration_map
from calibrant.plot.diagnosis import (
    choose_probability_axis,
    compute_forest_height,
    draw_before_after,
    draw_diagnoses,
    forest,
)
from calibrant.report.calibration_map import build_score_table, format_map_formula
from calibrant.report.rendering import ReportMetadata, render_svg, write_html
from calibrant.runtime.document import FilePath
from calibrant.runtime.model import CalibrationModel
from calibrant.stats.tolerance import DEFAULT_TOLERANCE

type TemplateContext = dict[str, object]

_MAX_SEGMENT_ROWS, _MAX_CLASS_ROWS, _MAX_PANELS = 100, 15, 6
_FOREST_WIDTH_INCHES = 7.5
# The title and the plot function of each result class that a report can include.
_SECTION_SPECS: dict[type[TableResult], tuple[str, Callable[..., object] | None]] = {
    Audit: ("Where it is off, by features", None),
    Backtest: ("Backtest of the grades", decisions.backtest),
    DecisionCurve: ("Net benefit", decisions.decision_curve),
    DecisionCurves: ("Net benefit", decisions.decision_curve),
    Abstention: ("When to abstain", decisions.risk_coverage),
}


@dataclass(frozen=True)
class ReportContent:
    """The parts of a report that do not come from the diagnosis or the comparison."""

    title: str | None = None
    notes: str | None = None
    metadata: ReportMetadata = ()
    included_results: Sequence[TableResult] = ()
    """Additional results, such as a backtest, each of which has its own section."""
    target_prior: str | None = None
    """The event rate to which the calibrator was shifted after its evaluation."""

    @property
    def audit_rule(self) -> str | None:
        """The rule of the first segment of the last included audit that found one."""
        for result in reversed(self.included_results):
            if isinstance(result, Audit) and result.segments:
                return result.segments[0].rule
        return None


class _CalibrationEffect(NamedTuple):
    """The calibrator whose effect a report shows, with its evaluation."""

    cv_result: CrossValidationResult
    model: CalibrationModel
    """The calibrator fitted to all rows."""
    after: Diagnosis
    """The diagnosis of the held-out calibrated probabilities."""
    comparison: Comparison


def build_report_content(
    title: str | None,
    notes: str | None,
    include: Iterable[TableResult] | TableResult,
    metadata: ReportMetadata = (),
) -> ReportContent:
    """Check that a report supports each result in `include`, and build its content."""
    results = [include] if isinstance(include, TableResult) else list(include)
    for result in results:
        if type(result) not in _SECTION_SPECS:
            raise InvalidParameterError(
                "include must contain results of audit, backtest, decision_curve or abstention, "
                f"but got {type(result).__name__}"
            )
    return ReportContent(title, notes, metadata, results)


def write_diagnosis_report(
    path: FilePath,
    before: Diagnosis | None,
    comparison: Comparison | None,
    content: ReportContent,
    selected_fit: tuple[CrossValidationResult, CalibrationModel] | None = None,
    options: DiagnosisOptions | None = None,
) -> None:
    """Write the report of one model.

    With a `comparison`, the report shows the effect of `selected_fit`, by default the best method.
    If `before` is None, it is computed from the comparison's sample, except for ranking scores.
    """
    effect = None
    if comparison is not None:
        if not isinstance(comparison, Comparison):
            raise InvalidParameterError(
                "comparison must be the result of compare for the same rows, but got "
                f"{type(comparison).__name__}"
            )
        sample = comparison.sample
        # The comparison may fit one map per segment, so numeric segments are not binned.
        options = options or DiagnosisOptions(
            DEFAULT_TOLERANCE if before is None else before.odds_tolerance, bands=0
        )
        if before is None and not sample.scale.is_ranking_only:
            before = compute_diagnosis(sample.to_probabilities(), options)
        elif (
            before is not None and before.n_groups and not before.repeats and sample.groups is None
        ):
            raise InvalidParameterError(
                "the diagnosis has groups, but comparison has none; pass the same groups to compare"
            )
        elif before is not None and before.n_times and sample.times is None:
            raise InvalidParameterError(
                "the diagnosis has times, but comparison has none; pass the same time to compare"
            )
        cv_result, model = selected_fit or (comparison.held_out, comparison.held_out.fit(sample))
        after = replace(
            compute_diagnosis(cv_result.calibrated_sample, options),
            sha256=hash_sample(sample),
        )
        effect = _CalibrationEffect(cv_result, model, after, comparison)
    before = before and replace(before, off_where=content.audit_rule or before.off_where)
    _write_single_model_page(path, before, effect, content)


def _write_single_model_page(
    path: FilePath,
    before: Diagnosis | None,
    effect: _CalibrationEffect | None,
    content: ReportContent,
) -> None:
    """Write the page of one model. `before` is None for ranking scores."""
    after = None if effect is None else effect.after
    diagnosis = before or after
    assert diagnosis is not None, "ranking scores need a comparison"
    if before is not None and after is not None:
        table = text.build_statistics_table([before, after], ["As given", "After, held out"])
    else:
        table = text.build_statistics_table([diagnosis])
    advice = (
        text.format_advice(diagnosis)
        if effect is None
        else _format_comparison_advice(before, effect.comparison)
    )
    write_page(
        path,
        "page.html",
        content,
        {None: diagnosis},
        verdict=build_verdict(None, diagnosis, advice),
        reliability_plot=render_svg(partial(draw_diagnoses, diagnoses={None: diagnosis})),
        is_ranking_only=before is None,
        statistics_table=table,
        breakdowns=build_breakdowns(None, diagnosis, before and after),
        effect=None if effect is None else _build_effect_section(effect, before),
    )


def write_page(
    path: FilePath,
    template_name: str,
    content: ReportContent,
    diagnoses: Mapping[str | None, Diagnosis],
    **context: object,
) -> None:
    """Render page.html, or a template that extends it, with `context` and the included results."""
    write_html(
        path,
        template_name,
        content.title or "Calibration report",
        content.notes,
        content.metadata,
        diagnosis=next(iter(diagnoses.values())),
        diagnoses=diagnoses,
        sections=[_build_result_section(result) for result in content.included_results],
        target_prior=content.target_prior,
        **context,
    )


def _build_result_section(result: TableResult) -> TemplateContext:
    """Build the section of an included `result`."""
    title, draw = _SECTION_SPECS[type(result)]
    plot = None if draw is None else render_svg(partial(draw, result, None), 6.5, 0.55)
    return {"title": title, "verdict": result.verdict, "table": result.table, "plot": plot}


def build_verdict(
    model_name: str | None, diagnosis: Diagnosis, advice: list[str]
) -> TemplateContext:
    """Build the verdict box of one model."""
    prefix = "" if model_name is None else f"{model_name}: "
    return {
        "status": diagnosis.status,
        "headline": prefix + text.format_headline(diagnosis),
        "details": text.format_details(diagnosis) + advice,
    }


def _format_comparison_advice(before: Diagnosis | None, comparison: Comparison) -> list[str]:
    """Format the recommendation that follows from `comparison`, as a list of sentences."""
    if before is None:
        return []
    is_miscalibrated = before.overall_status == "off"
    if before.off_where is not None and not is_miscalibrated and comparison.sample.features is None:
        return text.format_advice(before)
    if comparison.helps:
        return [
            f"{'Recalibrate:' if is_miscalibrated else 'Even so,'} {comparison.winner.method} "
            "lowers the log loss of held-out rows by "
            f"{format_percent(comparison.held_out.relative_improvement)}."
        ]
    if is_miscalibrated:
        return ["No method improves held-out rows clearly and usefully, so none is advised."]
    return text.format_advice(before) if before.segments or before.off_where else []


def build_breakdowns(
    model_name: str | None, diagnosis: Diagnosis, after: Diagnosis | None
) -> list[TemplateContext]:
    """Build the sections that break `diagnosis` down by segment and by class."""
    suffix, breakdowns = "" if model_name is None else f": {model_name}", []
    if diagnosis.segments:
        aspect = compute_forest_height(diagnosis) / _FOREST_WIDTH_INCHES
        breakdowns.append(
            _build_breakdown(
                f"Segments{suffix}",
                text.build_segments_table(diagnosis, _MAX_SEGMENT_ROWS, width=200),
                diagnosis.segments,
                after.segments if after else (),
                render_svg(partial(forest, diagnosis), _FOREST_WIDTH_INCHES, aspect),
            )
        )
    if diagnosis.classes:
        breakdowns.append(
            _build_breakdown(
                f"Classes, each against the rest{suffix}",
                text.build_classes_table(diagnosis, _MAX_CLASS_ROWS, width=200),
                diagnosis.classes,
                after.classes if after else (),
            )
        )
    return breakdowns


def _build_breakdown(
    title: str,
    table: TextTable,
    subsets: Sequence[Diagnosis],
    subsets_after: Sequence[Diagnosis],
    forest_plot: str | None = None,
) -> TemplateContext:
    """Build a section with `table`, and a reliability diagram for each of the worst `subsets`.

    The statuses of `subsets_after`, if any, become the third column of the table.
    """
    if statuses_after := {subset.name: subset.status for subset in subsets_after}:
        rows = zip(table.rows, select_most_severe(subsets, len(table.rows)), strict=True)
        table = table._replace(
            header=[*table.header[:2], "After", *table.header[2:]],
            rows=[
                [*row[:2], statuses_after.get(subset.name, NOT_AVAILABLE), *row[2:]]
                for row, subset in rows
            ],
        )
    worst_subsets = select_most_severe(subsets, _MAX_PANELS)
    axis = choose_probability_axis([subset.curve for subset in worst_subsets])
    return {
        "title": title,
        "table": table,
        "panels": [
            (subset, render_svg(partial(draw_diagnoses, diagnoses={None: subset}, axis=axis), 3.2))
            for subset in worst_subsets
        ],
        "is_truncated": len(worst_subsets) < len(subsets),
        "forest_plot": forest_plot,
    }


def _build_effect_section(effect: _CalibrationEffect, before: Diagnosis | None) -> TemplateContext:
    """Build the sections on the calibrator and on the comparison of methods."""
    cv_result, model, after, comparison = effect
    sample = cv_result.folds.sample
    curves = [after.curve] if before is None else [before.curve, after.curve]
    is_logit = choose_probability_axis(curves).is_logit
    return {
        "title": cv_result.title,
        "by_features": bool(model.features),
        "by_segment": model.segments is not None,
        "summary": str(cv_result),
        "folds": str(cv_result.folds),
        "after": after,
        "reliability_plot": before
        and render_svg(
            lambda ax: draw_before_after(ax, before.curve, after.curve, before.n_classes > 2)
        ),
        "map_plot": render_svg(partial(draw_calibration_map, model, sample.scores, logit=is_logit)),
        "formula": format_map_formula(model),
        "score_table": build_score_table(model, sample),
        "comparison_verdict": comparison.verdict,
        "methods_table": build_ranking_table(comparison),
    }
