"""The ``calibrant fit`` command."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, NamedTuple

from typer import Option

from calibrant.cli.evaluation import (
    build_command_report_content,
    build_feature_fitter,
    build_fitter,
    check_method_names,
    describe_log_loss_change,
    describe_method,
    run_method_comparison,
)
from calibrant.cli.options import (
    DataOptions,
    ReportOptions,
    TimeOptions,
    build_column_option,
    expand_options,
)
from calibrant.cli.output import is_stdout, open_output, print_metadata
from calibrant.exceptions import InvalidParameterError
from calibrant.methods.registry import METHOD_REGISTRY
from calibrant.numerics.progress import track_progress

if TYPE_CHECKING:
    from calibrant.comparison.cross_validation import CrossValidationResult
    from calibrant.runtime.model import CalibrationModel
    from calibrant.validation.sample import Sample

_DEFAULT_OUTPUT = Path("cal.json")


class TargetPrior(NamedTuple):
    """The rate of the positive class to which ``--prior`` or ``--mean`` shifts a fitted model."""

    option_name: Literal["prior", "mean"]
    positive_rate: float

    @classmethod
    def from_options(cls, prior: float | None, mean: float | None) -> TargetPrior | None:
        """Validate `prior` and `mean`, and return None if both are None."""
        if prior is not None and mean is not None:
            raise InvalidParameterError("--prior and --mean cannot be combined; remove one of them")
        rate = mean if prior is None else prior
        if rate is None:
            return None
        target = cls("mean" if prior is None else "prior", rate)
        if not 0 < rate < 1:
            raise InvalidParameterError(
                f"--{target.option_name} must be strictly between 0 and 1, as 0.03 for 3%, but "
                f"got {rate:g}"
            )
        return target

    def __str__(self) -> str:
        return f"a {self.option_name} of {self.positive_rate:g}"

    def shift_model(
        self, model: CalibrationModel, sample: Sample, positive_class: object
    ) -> CalibrationModel:
        """Shift `model`, which was fitted to the binary `sample`, to this rate."""
        from calibrant.methods.prior_shift import shift_to_mean, shift_to_prior
        from calibrant.runtime.model import predict_sample

        second_class_rate = (
            self.positive_rate if sample.classes[1] == positive_class else 1 - self.positive_rate
        )
        if self.option_name == "prior":
            return shift_to_prior(model, second_class_rate)
        codes = model.encode_sample_context(sample)
        probabilities = predict_sample(model.map, sample, codes, all_classes=True)
        return shift_to_mean(model, second_class_rate, probabilities, sample.weights.values)


@expand_options(
    leading_options=["data", "score", "label"],
    trailing_options=["no_header", "no_totals", "sheet", "decimal", "encoding"],
    overrides={
        "by": Annotated[
            list[str] | None,
            build_column_option(
                "Fit a curve for each segment in this column. Repeat it to cross several."
            ),
        ]
    },
)
def fit(
    *,
    method: Annotated[
        str, Option(metavar="NAME", description=f"One of {', '.join(METHOD_REGISTRY)}.")
    ] = "auto",
    output: Annotated[
        Path | None,
        Option(
            "--output",
            "-o",
            metavar="CAL.json",
            description="The file to write.  [default: cal.json]",
        ),
    ] = None,
    report_options: ReportOptions,
    data_options: DataOptions,
    prior: Annotated[
        float | None,
        Option(
            metavar="X", description="The true rate of the positive class, if rows were resampled."
        ),
    ] = None,
    mean: Annotated[
        float | None,
        Option(metavar="X", description="Shift the curve until these rows' mean probability is X."),
    ] = None,
    time_options: TimeOptions,
) -> None:
    """Fit a calibrator to held-out scores and labels, and save it."""
    from calibrant.cli.loading import (
        attach_feature_columns,
        attach_time_column,
        describe_data,
        load_data,
    )
    from calibrant.comparison.cross_validation import CrossValidationFolds, CrossValidationResult

    check_method_names([method])
    target = TargetPrior.from_options(prior, mean)
    if output is None and _DEFAULT_OUTPUT.exists():
        raise InvalidParameterError(
            f"the default output {_DEFAULT_OUTPUT} exists; overwrite it with -o {_DEFAULT_OUTPUT}"
        )
    output = None if is_stdout(output) else output or _DEFAULT_OUTPUT
    report_options.validate(is_stdout_in_use=output is None)
    time_options.validate(has_features=bool(data_options.features))
    # For a time-to-event outcome, only the online calibrator is evaluated period by period.
    is_static = data_options.features or (
        data_options.horizon is not None and (method != "auto" or data_options.by or target)
    )
    if time_options.time is not None and not is_static:
        from calibrant.cli.online import run_timed_fit

        _check_timed_fit_options(data_options, prior, mean)
        run_timed_fit(method, data_options, time_options, report_options, output)
        return
    by_segment = bool(data_options.by)
    if data_options.features and (method != "auto" or by_segment):
        raise InvalidParameterError(
            "--features corrects the default method, and cannot be combined with --method or "
            "--by; remove --method, and move any --by column to --features"
        )
    dataset, sample = load_data(data_options, report_options, output, time_options=time_options)
    metadata = describe_data(dataset, sample)
    if target is not None and (sample is None or not sample.is_binary):
        raise InvalidParameterError(
            f"--{target.option_name} needs two classes, but {dataset.name} is multiclass or "
            "multilabel; use with_prior in Python"
        )
    if sample is None:
        from calibrant.cli.multilabel import check_multilabel_options, fit_and_evaluate_multilabel

        check_multilabel_options(dataset, report_options.report, data_options.by)
        with track_progress("Fitting"):
            model, loss_text = fit_and_evaluate_multilabel(dataset, method)
    else:
        sample = attach_feature_columns(dataset, sample, data_options, time_options.date_order)
        sample = attach_time_column(dataset, sample, time_options)
        if data_options.features:
            title, fitter = build_feature_fitter(dataset.input_options)
        else:
            title = f"{method} by segment" if by_segment else method
            fitter = build_fitter(method, dataset.input_options, by_segment=by_segment)
        with track_progress("Fitting"):
            model = fitter(sample)
            cv_result = CrossValidationResult.from_folds(
                title, fitter, CrossValidationFolds.from_sample(sample)
            )
        loss_text = _describe_log_loss(cv_result)
        if report_options.report is not None:
            from calibrant.report.diagnosis import write_diagnosis_report

            comparison = run_method_comparison(dataset, sample, cv_result.folds)
            content = build_command_report_content(report_options, dataset, metadata)
            report_model = model
            if target is not None:
                content = replace(content, target_prior=str(target))
                report_model = target.shift_model(model, sample, sample.classes[1])
            with track_progress("Writing the report"):
                write_diagnosis_report(
                    report_options.report, None, comparison, content, (cv_result, report_model)
                )
        # The saved model must accept the score columns in the user's order.
        input_order_sample = dataset.restore_column_order(sample)
        if input_order_sample is not sample:
            model = fitter(input_order_sample)
        if target is not None:
            model = target.shift_model(model, input_order_sample, sample.classes[1])
    with open_output(output) as file:
        file.write(model.to_bytes())

    metadata += [("Method", _describe_model(model)), ("Log loss", loss_text)]
    if row_count := model.score_schema.mask_rule.masked_label_count:
        metadata.append(("Excluded", f"{row_count:,} row(s) whose true class is masked"))
    if target is not None:
        metadata.append(("Shifted", f"to {target}, after that was measured"))
    metadata.append(("Saved", str(output or "to standard output")))
    print_metadata(metadata, report_options.report, use_stderr=output is None)


def _check_timed_fit_options(
    data_options: DataOptions, prior: float | None, mean: float | None
) -> None:
    """Check that no option conflicts with ``--time``, in a fit without features."""
    for option, value in (
        ("--by", data_options.by),
        ("--prior", prior),
        ("--mean", mean),
        ("--multilabel", data_options.multilabel),
    ):
        if value:
            raise InvalidParameterError(
                f"{option} cannot be combined with --time; remove one of them"
            )


def _describe_model(model: CalibrationModel) -> str:
    """Describe the method of `model`, with its number of segments or labels if it has several."""
    if model.segments is not None:
        return f"{model.method}, with a curve for each of {len(model.segments):,} segments"
    if model.map.is_multilabel:
        return f"{model.method}, with a curve for each of {len(model.classes):,} labels"
    return describe_method(model)


def _describe_log_loss(cv_result: CrossValidationResult) -> str:
    """Describe the held-out log loss before and after calibration, and the folds."""
    folds = cv_result.folds
    folds_text = f"cross-validated in {len(folds.split_counts)} folds"
    if folds.is_forward:
        folds_text += ", each predicted from earlier rows alone"
    elif folds.sample.groups is not None:
        folds_text += ", each group in one"
    if folds.is_subsampled:
        folds_text += f", of {len(folds.sample):,} random rows"
    text = f"{cv_result.log_loss_after:#.4g} after, {folds_text}"
    if cv_result.log_loss_change is None:
        return f"{text}; plain scores have none before"
    return f"{cv_result.log_loss_before:#.4g} before, {text}: {describe_log_loss_change(cv_result)}"
