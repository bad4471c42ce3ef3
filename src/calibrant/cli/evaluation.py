"""Steps that several commands share: building fitters, comparing them, and emitting results."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from json import dumps
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import typer

from calibrant.cli.options import ReportOptions
from calibrant.cli.output import is_stdout, print_metadata
from calibrant.exceptions import InvalidParameterError, ScaleMismatchError
from calibrant.methods.registry import METHOD_REGISTRY, get_method_class
from calibrant.numerics.progress import track_progress

if TYPE_CHECKING:
    from calibrant.comparison.cross_validation import (
        CrossValidationFolds,
        CrossValidationResult,
        FitFunction,
    )
    from calibrant.comparison.result import Comparison
    from calibrant.formatting.result import TableResult
    from calibrant.io.dataset import Dataset
    from calibrant.methods.base import CalibrationMethod
    from calibrant.report.diagnosis import ReportContent
    from calibrant.report.rendering import ReportMetadata
    from calibrant.runtime.model import CalibrationModel
    from calibrant.validation.sample import Sample
    from calibrant.validation.scales import Scale
    from calibrant.validation.validators import InputOptions


class CommandResult(Protocol):
    """A result that a command prints with ``str``, or as JSON with `to_dict`."""

    def to_dict(self) -> Mapping[str, object]: ...


def check_method_names(names: Sequence[str]) -> None:
    """Check that all `names` are registered methods."""
    for name in names:
        if name not in METHOD_REGISTRY:
            raise InvalidParameterError(
                f"--method {name!r} is unknown; use one of {', '.join(METHOD_REGISTRY)}"
            )


def check_probability_scale(scale: Scale, column: str | None = None) -> None:
    """Check that scores on `scale` can be converted to probabilities without a calibrator."""
    if scale.is_ranking_only:
        subject = "the scores" if column is None else f"the scores in {column!r}"
        raise ScaleMismatchError(
            f"{subject} have --scale score, but this command needs probabilities; calibrate them "
            "with calibrant fit or compare, or pass --scale percent or --scale logit if that is "
            "their scale"
        )


def build_method(name: str, input_options: InputOptions) -> CalibrationMethod:
    """Instantiate the method `name` with the scale and the classes of `input_options`."""
    return get_method_class(name)(
        scale=input_options.scale, pos_label=input_options.pos_label, classes=input_options.classes
    )


def build_fitter(
    name: str, input_options: InputOptions, *, by_segment: bool = False
) -> FitFunction:
    """Build a function that fits the method `name` to a sample, or to each of its segments."""
    from calibrant.methods.base import fit_method
    from calibrant.methods.wrappers import fit_per_segment

    return partial(fit_per_segment if by_segment else fit_method, build_method(name, input_options))


def build_feature_fitter(input_options: InputOptions) -> tuple[str, FitFunction]:
    """Return the title and the fit function of multicalibration on top of the default method."""
    from calibrant.methods.features.multicalibration import (
        MULTICALIBRATION_TITLE,
        fit_with_features,
    )

    return MULTICALIBRATION_TITLE, partial(fit_with_features, build_method("auto", input_options))


def describe_method(model: CalibrationModel) -> str:
    """Format the name of the method of `model`, followed by its description if it has one."""
    return f"{model.method}: {model.description}" if model.description else model.method


def describe_log_loss_change(cv_result: CrossValidationResult) -> str:
    """Classify the change in held-out log loss by whether its interval excludes 0."""
    change = cv_result.log_loss_change
    if change is not None and (change.high < 0 or change.low > 0):
        return "better" if change.value < 0 else "worse"
    return "no clear change"


def run_method_comparison(
    dataset: Dataset,
    sample: Sample,
    folds: CrossValidationFolds,
    method_names: Sequence[str] = (),
    by_segment: bool = False,
) -> Comparison:
    """Cross-validate and rank `method_names`, or all applicable methods if it is empty.

    If `by_segment` is True, those methods (or the default method) are also fitted per segment.
    """
    from calibrant.comparison.result import ALL_METHOD_NAMES, rank_methods

    input_options = dataset.input_options._replace(scale=sample.input_scale.name)
    fitters = {name: build_fitter(name, input_options) for name in method_names or ALL_METHOD_NAMES}
    if by_segment:
        for name in method_names or ["auto"]:
            fitters[f"{name} by segment"] = build_fitter(name, input_options, by_segment=True)
    if sample.features is not None:
        title, feature_fitter = build_feature_fitter(input_options)
        fitters[title] = feature_fitter
    with track_progress("Comparing") as progress:
        return rank_methods(
            sample, folds, fitters, skip_inapplicable=not method_names, progress=progress
        )


def build_command_report_content(
    report_options: ReportOptions,
    dataset: Dataset,
    metadata: ReportMetadata,
    include: Iterable[TableResult] = (),
) -> ReportContent:
    """Build a report's content from `report_options`, `metadata` and the input files' hashes."""
    from calibrant.report.diagnosis import build_report_content

    return build_report_content(
        report_options.title, report_options.notes, include, [*metadata, *dataset.file_hashes]
    )


def emit_result(
    result: CommandResult,
    metadata: ReportMetadata,
    report_path: Path | None,
    as_json: bool,
    failures: list[str] | None,
) -> None:
    """Print `result`, and exit with status 1 if there are gate `failures`.

    `failures` is None if no gate is enabled. The JSON then has no "passed" and "failures" keys.
    """
    print_metadata(metadata, report_path, use_stderr=as_json)
    if as_json:
        gate_fields = {} if failures is None else {"passed": not failures, "failures": failures}
        typer.echo(dumps({**result.to_dict(), **gate_fields}, indent=2, allow_nan=False))
    else:
        typer.echo(f"\n{result}", err=is_stdout(report_path))
    if failures:
        typer.echo(f"failed: {'; '.join(failures)}", err=True)
        raise typer.Exit(1)
