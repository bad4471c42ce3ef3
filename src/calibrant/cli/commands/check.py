"""The ``calibrant check`` command, with its exit-status gates and its decision analyses."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, cast, get_args

from typer import BadParameter, Option

from calibrant.cli.evaluation import (
    CommandResult,
    build_command_report_content,
    check_probability_scale,
    emit_result,
    run_method_comparison,
)
from calibrant.cli.options import (
    DataOptions,
    JsonOption,
    ReportOptions,
    TimeOptions,
    ToleranceOption,
    build_choice_option,
    build_column_list_option,
    build_column_option,
    build_gate_option,
    expand_options,
    parse_comma_separated,
)
from calibrant.cli.output import escape_unprintable
from calibrant.exceptions import InvalidParameterError
from calibrant.numerics.progress import track_progress
from calibrant.validation.options import Alternative

if TYPE_CHECKING:
    import polars as pl

    from calibrant.decisions.backtests import Backtest
    from calibrant.diagnosis.analysis import DiagnosisOptions
    from calibrant.diagnosis.result import Diagnosis
    from calibrant.diagnosis.side_by_side.result import SideBySide
    from calibrant.formatting.result import TableResult
    from calibrant.io.dataset import Dataset
    from calibrant.report.diagnosis import ReportContent
    from calibrant.validation.sample import Sample

type GradeSpec = int | list[float] | str
"""A number of grades, their lower edges, or the name of the column that contains them."""


@dataclass(frozen=True)
class GateOptions:
    """The options that make ``check`` exit with status 1."""

    fail_on: Annotated[
        str | None,
        build_choice_option(["off"], 'Exit with 1 only if the verdict is "off" or "partly off".'),
    ] = None
    max_ici: Annotated[
        float | None,
        build_gate_option("Exit with 1 if the average gap (ICI) is above this, such as 0.02."),
    ] = None
    max_ece: Annotated[float | None, build_gate_option("Exit with 1 if the ECE is above this.")] = (
        None
    )
    strict: Annotated[
        bool, Option("--strict", description='Exit with 1 unless the verdict is "fine".')
    ] = False

    @property
    def is_enabled(self) -> bool:
        """Whether any gate is set."""
        return self != GateOptions()

    def find_failures(self, diagnosis: Diagnosis) -> list[str]:
        """Return a message for each gate that `diagnosis` fails."""
        limits = ("ICI", diagnosis.ici.value, self.max_ici), ("ECE", diagnosis.ece, self.max_ece)
        failures = [
            f"the {name} is {value:.4g}, above {limit:g}"
            for name, value, limit in limits
            if limit is not None and value > limit
        ]
        is_miscalibrated = diagnosis.status in ("off", "partly off")
        if (self.strict and diagnosis.status != "fine") or (self.fail_on and is_miscalibrated):
            rule = diagnosis.off_where
            location = "" if rule is None else f"; it is off where {rule}"
            failures.append(f'the verdict is "{diagnosis.status}"{location}')
        return failures


def _validate_error_rate(value: float | None) -> float | None:
    if value is not None and not 0 < value < 1:
        raise BadParameter(
            f"expected a proportion strictly between 0 and 1, as 0.05 for 5%, got {value:g}"
        )
    return value


@dataclass(frozen=True)
class DecisionOptions:
    """The options that request a backtest, a decision curve or an abstention threshold."""

    grades: Annotated[
        str | None,
        Option(
            metavar="N|EDGES|COL",
            description="Backtest N grades, those that start at 0.01,0.05,..., or those in a "
            "column.",
        ),
    ] = None
    points: Annotated[
        str | None,
        build_column_option("With --grades: the original scores, to give each grade's range."),
    ] = None
    asset_correlation: Annotated[
        float | None,
        Option(
            metavar="X",
            description="Backtest with this correlation of Vasicek's model, such as 0.03.",
        ),
    ] = None
    alternative: Annotated[
        Alternative,
        build_choice_option(
            get_args(Alternative), "Backtest for too many events, too few, or both."
        ),
    ] = "auto"
    thresholds: Annotated[
        str | None,
        Option(
            metavar="X[,X...]|auto",
            description="Compute the net benefit at these threshold probabilities.",
        ),
    ] = None
    abstain: Annotated[
        float | None,
        Option(
            metavar="X",
            callback=_validate_error_rate,
            description="Find the confidence threshold above which the 95% upper bound of the "
            "error rate is at most X.",
        ),
    ] = None
    top_label: Annotated[
        bool,
        Option(
            "--top-label",
            description="With --abstain: the score is a confidence, and the label is whether the "
            "prediction was correct.",
        ),
    ] = False

    @property
    def is_enabled(self) -> bool:
        """Whether any analysis is requested."""
        return (self.grade_spec, self.thresholds, self.abstain) != (None, None, None)

    @property
    def grade_spec(self) -> GradeSpec | None:
        """The parsed value of ``--grades``, which defaults to 10 if a test option is set."""
        if self.grades is None:
            return None if (self.asset_correlation, self.alternative) == (None, "auto") else 10
        if self.grades.strip().isdecimal():
            return int(self.grades)
        return _parse_numbers(self.grades) or self.grades

    def validate(self) -> None:
        """Check that the options are well formed and consistent."""
        if self.points is not None and self.grade_spec is None:
            raise InvalidParameterError(
                "--points gives the score range of each grade, so it needs --grades; add --grades"
            )
        if self.top_label and self.abstain is None:
            raise InvalidParameterError("--top-label applies only to --abstain; add --abstain X")
        if self.thresholds not in (None, "auto") and _parse_numbers(self.thresholds) is None:
            raise InvalidParameterError(
                "--thresholds must be probabilities, such as 0.05,0.1, or auto, but got "
                f"{self.thresholds!r}"
            )

    def get_extra_columns(self, data_options: DataOptions) -> list[str]:
        """Return the columns of ``--grades`` and ``--points`` that are not score columns."""
        score_columns = parse_comma_separated(data_options.score)
        return [
            name
            for name in (self.grade_spec, self.points)
            if isinstance(name, str) and name not in score_columns
        ]

    def run_analyses(
        self, data_options: DataOptions, dataset: Dataset, samples: dict[str, Sample]
    ) -> dict[str, TableResult]:
        """Run the requested analyses, and return their results by JSON key.

        The decision curve compares all `samples` on their common rows. The others use the first.
        """
        if not self.is_enabled:
            return {}
        from calibrant.decisions.abstention import compute_abstention
        from calibrant.decisions.decision_curves import (
            compute_decision_curve,
            compute_decision_curves,
        )

        sample, results = next(iter(samples.values())), dict[str, "TableResult"]()
        if (grades := self.grade_spec) is not None:
            results["backtest"] = self._run_backtest(grades, data_options, dataset, sample)
        if self.thresholds is not None:
            thresholds = None if self.thresholds == "auto" else _parse_numbers(self.thresholds)
            results["decision_curve"] = (
                compute_decision_curves(_select_decision_rows(dataset, samples), thresholds)
                if len(samples) > 1
                else compute_decision_curve(sample, thresholds)
            )
        if self.abstain is not None:
            top_label = self.top_label or data_options.predicted_column is not None
            results["abstention"] = compute_abstention(sample, self.abstain, top_label=top_label)
        return results

    def _run_backtest(
        self, grades: GradeSpec, data_options: DataOptions, dataset: Dataset, sample: Sample
    ) -> Backtest:
        """Assign the rows of `sample` to `grades`, and backtest each grade."""
        import numpy as np

        from calibrant.decisions.backtests import BacktestOptions, compute_backtest
        from calibrant.decisions.common import check_binary_sample
        from calibrant.decisions.grades import (
            assign_grades_from_column,
            assign_grades_from_edges,
            validate_original_scores,
        )
        from calibrant.io.labels import build_crossed_column

        options = BacktestOptions(self.asset_correlation or 0.0, self.alternative)
        check_binary_sample(sample, "a backtest")
        for name in self.get_extra_columns(data_options):
            if name not in dataset.extra_columns.columns:
                raise InvalidParameterError(
                    f"--grades or --points refers to the column {name!r}, but {dataset.name} has "
                    "no named columns; pass a table"
                )
        score_columns, points = parse_comma_separated(data_options.score), None
        score_table = cast("pl.DataFrame", dataset.scores)  # indexed only if columns are named
        if self.points is not None:
            column = (
                score_table[self.points]
                if self.points in score_columns
                else _read_points_column(dataset, self.points)
            )
            points = validate_original_scores(column, sample)
        if isinstance(grades, int):
            return compute_backtest(sample, grades, options, points)
        if isinstance(grades, list):
            assignment = assign_grades_from_edges(np.array(grades), sample, points)
        else:
            table = score_table if grades in score_columns else dataset.extra_columns
            assignment = assign_grades_from_column(build_crossed_column(table, [grades]), sample)
        return compute_backtest(sample, assignment, options, points)


@dataclass(frozen=True)
class CheckResult:
    """A diagnosis, followed by the results of the additional analyses by JSON key."""

    diagnosis: CommandResult
    analyses: Mapping[str, TableResult]

    def __str__(self) -> str:
        return "\n\n".join(map(str, [self.diagnosis, *self.analyses.values()]))

    def to_dict(self) -> dict[str, object]:
        """Convert to the ``--json`` format."""
        analyses = {key: result.to_dict() for key, result in self.analyses.items()}
        return {**self.diagnosis.to_dict(), **analyses}


@expand_options(
    leading_options=["data", "score", "label", "versus", "by", "bands", "features", "groups"],
    exclude=["trusted_features", "allow_gaps"],
    overrides={
        "time": Annotated[
            str | None,
            build_column_option(
                "The column of dates or periods, to allow for serial correlation. With "
                "--event-time, the start date."
            ),
        ]
    },
)
def check(
    *,
    versus: Annotated[
        list[str] | None, build_column_list_option("Other models' scores, to compare with --score.")
    ] = None,
    bands: Annotated[
        int | None,
        Option(
            metavar="N",
            description="Bin a numeric --by column into N bands; 0 makes each value a segment.",
        ),
    ] = None,
    tolerance: ToleranceOption = 0.1,
    json: JsonOption = False,
    report_options: ReportOptions,
    gate_options: GateOptions,
    decision_options: DecisionOptions,
    data_options: DataOptions,
    time_options: TimeOptions,
) -> None:
    """Test whether scores are calibrated, and estimate their error with intervals."""
    from calibrant.cli.loading import (
        attach_feature_columns,
        attach_time_column,
        describe_data,
        load_data,
    )
    from calibrant.diagnosis.analysis import DiagnosisOptions

    decision_options.validate()
    time_options.validate(has_features=True)
    diagnosis_options = DiagnosisOptions(tolerance, bands, has_typed_columns=False)
    diagnosis_options.validate()
    report_options.validate(is_stdout_in_use=json)
    dataset, sample = load_data(
        data_options,
        report_options,
        evaluation_only=True,
        time_options=time_options,
        extra_columns=decision_options.get_extra_columns(data_options),
        baseline_scores=parse_comma_separated(versus),
        allow_summary=decision_options.grade_spec is None,  # an edge may split a summary's cell
    )
    metadata = describe_data(dataset, sample)
    if sample is None:
        from calibrant.cli.multilabel import MultilabelDiagnosis, check_multilabel_options

        check_multilabel_options(dataset, report_options.report)
        if decision_options.is_enabled or time_options.time is not None:
            raise InvalidParameterError(
                "--grades, --thresholds, --abstain and --time need one outcome per row, but "
                f"{dataset.name} is multilabel; check each label separately"
            )
        multilabel_result = MultilabelDiagnosis.from_dataset(dataset, diagnosis_options)
        label_failures = [
            f"for label {escape_unprintable(diagnosis.name)}, {failure}"
            for diagnosis in multilabel_result.diagnoses
            for failure in gate_options.find_failures(diagnosis)
        ]
        failures = label_failures if gate_options.is_enabled else None
        emit_result(multilabel_result, metadata, None, json, failures)
        return

    model_samples = {
        name: item and attach_time_column(dataset, item, time_options)
        for name, item in _load_model_samples(dataset, sample, metadata).items()
    }
    samples = {name: item for name, item in model_samples.items() if item is not None}
    analyses, audit_rule = decision_options.run_analyses(data_options, dataset, samples), None
    if data_options.features:
        from calibrant.auditing.search import compute_audit

        with track_progress("Searching the features"):
            audit = compute_audit(
                attach_feature_columns(
                    dataset, next(iter(samples.values())), data_options, time_options.date_order
                ),
                tolerance,
            )
        analyses = {"audit": audit, **analyses}
        audit_rule = audit.segments[0].rule if audit.segments else None
    result, primary_diagnosis = _diagnose_models(
        model_samples, diagnosis_options, dataset, audit_rule
    )
    if report_options.report is not None:
        content = build_command_report_content(report_options, dataset, metadata, analyses.values())
        sample = attach_time_column(dataset, sample, time_options)
        _write_report(report_options.report, dataset, sample, result, content, diagnosis_options)
    failures = gate_options.find_failures(primary_diagnosis) if gate_options.is_enabled else None
    emit_result(CheckResult(result, analyses), metadata, report_options.report, json, failures)


def _load_model_samples(
    dataset: Dataset, sample: Sample, metadata: list[tuple[str, str]]
) -> dict[str, Sample | None]:
    """Return the probabilities of ``--score``, which has `sample`, and of each ``--versus`` model.

    A model without any score has None. The scales of the others are appended to `metadata`.
    """
    samples: dict[str, Sample | None] = {"".join(dataset.columns.score[:1]): sample}
    samples |= {name: dataset.to_model_sample(name) for name in dataset.columns.baseline_scores}
    names_by_scale: dict[str, list[str]] = {}
    for name, model_sample in samples.items():
        if model_sample is not None:
            check_probability_scale(model_sample.scale, name if len(samples) > 1 else None)
            if model_sample is not sample:
                names_by_scale.setdefault(model_sample.input_scale.name, []).append(name)
    metadata += [
        ("Versus", f"{', '.join(names)}, on the {scale} scale")
        for scale, names in names_by_scale.items()
    ]
    return {name: item and item.to_probabilities() for name, item in samples.items()}


def _diagnose_models(
    samples: Mapping[str, Sample | None],
    options: DiagnosisOptions,
    dataset: Dataset,
    audit_rule: str | None,
) -> tuple[Diagnosis | SideBySide, Diagnosis]:
    """Return the result for all `samples`, and the diagnosis of the first, which is ``--score``."""
    from calibrant.diagnosis.analysis import compute_diagnosis
    from calibrant.diagnosis.side_by_side.analysis import compute_side_by_side

    primary_name, primary_sample = next(iter(samples.items()))
    with track_progress("Checking") as progress:
        if len(samples) == 1 and primary_sample is not None:
            diagnosis = replace(
                compute_diagnosis(primary_sample, options, progress),
                off_where=audit_rule,
            )
            return diagnosis, diagnosis
        side_by_side = compute_side_by_side(samples, options, dataset.dropped_rows)
    diagnoses = dict(side_by_side.models)
    diagnoses[primary_name] = replace(diagnoses[primary_name], off_where=audit_rule)
    return replace(side_by_side, models=diagnoses), diagnoses[primary_name]


def _write_report(
    path: Path,
    dataset: Dataset,
    sample: Sample,
    result: Diagnosis | SideBySide,
    content: ReportContent,
    options: DiagnosisOptions,
) -> None:
    """Write the HTML report. For one model with several classes, it also compares the methods."""
    from calibrant.comparison.cross_validation import CrossValidationFolds
    from calibrant.diagnosis.side_by_side.result import SideBySide
    from calibrant.report.diagnosis import write_diagnosis_report
    from calibrant.report.side_by_side import write_side_by_side_report

    if isinstance(result, SideBySide):
        write_side_by_side_report(path, result, content)
        return
    comparison = None
    # The methods do not read the features, so they cannot correct what only the audit finds.
    needs_features = result.off_where is not None and result.overall_status != "off"
    if sample.get_single_class() is None and result.rows > 1 and not needs_features:
        comparison = run_method_comparison(
            dataset, sample, CrossValidationFolds.from_sample(sample)
        )
    with track_progress("Writing the report"):
        write_diagnosis_report(path, result, comparison, content, options=options)


def _select_decision_rows(dataset: Dataset, samples: dict[str, Sample]) -> dict[str, Sample]:
    """Restrict `samples` to the rows that every model has, and count the others as dropped."""
    import numpy as np

    from calibrant.validation.missing_scores import mark_missing_scores, select_common_rows

    if (common_samples := select_common_rows(samples)) is None:
        raise InvalidParameterError(
            "--thresholds compares the models on the same rows, but no row has a score from every "
            "model; pass fewer --versus columns"
        )
    masks = [mark_missing_scores(dataset.get_model_scores(name)) for name in samples]
    dropped_rows = dataset.count_dropped_rows(np.any(masks, axis=0))
    return {name: sample.with_dropped_rows(dropped_rows) for name, sample in common_samples.items()}


def _read_points_column(dataset: Dataset, name: str) -> pl.Series:
    """Parse the column `name` with each file's number format. Errors give the line number."""
    import polars as pl

    from calibrant.io.cells import read_numeric_column

    chunks, offset = [], 0
    for source_batch in dataset.source_batches:
        row_count = len(source_batch.line_numbers)
        batch = replace(source_batch, cells=dataset.extra_columns.slice(offset, row_count))
        chunks.append(read_numeric_column(batch, name))
        batch.raise_if_invalid(
            chunks[-1].is_null(), "is not a number; fill it in, or remove --points"
        )
        offset += row_count
    return pl.concat(chunks)


def _parse_numbers(text: str) -> list[float] | None:
    """Parse comma-separated numbers or percentages. Return None for any other text.

    >>> _parse_numbers("0.01, 0.35%"), _parse_numbers("rating")
    ([0.01, 0.0035], None)
    """
    from calibrant.validation.number_parsing import parse_number

    numbers = map(parse_number, text.split(","))
    valid_numbers = [number for number in numbers if number is not None and number == number]
    return valid_numbers if len(valid_numbers) == text.count(",") + 1 else None
