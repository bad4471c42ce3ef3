"""The ``calibrant plan`` command."""

from dataclasses import fields
from typing import Annotated

from typer import BadParameter, Option

from calibrant.cli.evaluation import check_probability_scale, emit_result
from calibrant.cli.options import (
    DataOptions,
    JsonOption,
    ReportOptions,
    build_column_option,
    expand_options,
)

_DATA_OPTION_NAMES = "data score scale weight counts no_header no_totals sheet decimal encoding"


def _parse_width(text: str) -> float | None:
    try:
        return None if str(text).lower() == "none" else float(text)
    except ValueError:
        raise BadParameter(f"expected a number such as 0.2, or none, got {text!r}") from None


def _build_width_option(statistic: str) -> object:
    description = f"The width of the 95% interval of {statistic}, or none."
    return Option(metavar="X", parser=_parse_width, description=description)


@expand_options(
    leading_options=["data", "score"],
    exclude=[x.name for x in fields(DataOptions) if x.name not in _DATA_OPTION_NAMES.split()],
    overrides={
        "score": Annotated[list[str] | None, build_column_option("The event's probability.")]
    },
)
def plan(
    *,
    oe_width: Annotated[float | None, _build_width_option("observed / expected")] = 0.2,
    slope_width: Annotated[float | None, _build_width_option("the calibration slope")] = 0.2,
    auc_width: Annotated[float | None, _build_width_option("the AUC")] = 0.1,
    json: JsonOption = False,
    data_options: DataOptions,
) -> None:
    """Compute the sample size to validate a model, from its scores alone."""
    from calibrant.cli.loading import describe_data, load_data
    from calibrant.decisions.sample_size import compute_sample_size_plan, validate_widths

    widths = validate_widths(oe=oe_width, slope=slope_width, auc=auc_width)
    dataset, sample = load_data(data_options, ReportOptions(), evaluation_only=True, labeled=False)
    assert sample is not None  # only labels can be multilabel
    check_probability_scale(sample.scale)
    result = compute_sample_size_plan(sample.to_probabilities(), widths)
    emit_result(result, describe_data(dataset, sample), None, json, None)
