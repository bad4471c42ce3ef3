"""The ``calibrant cutoff`` command."""

import math
from json import dumps
from typing import Annotated

from typer import Option, echo

from calibrant.cli.options import CalibratorArgument, JsonOption
from calibrant.cli.output import print_metadata
from calibrant.exceptions import InvalidParameterError


def cutoff(
    calibrator: CalibratorArgument,
    probability: Annotated[
        float | None, Option(metavar="X", description="The target probability, such as 0.05.")
    ] = None,
    costs: Annotated[
        str | None,
        Option(
            metavar="FALSE_ALARM,MISS",
            description="The cost of each type of error. The target is then the break-even "
            "probability.",
        ),
    ] = None,
    segment: Annotated[
        list[str] | None,
        Option(
            metavar="NAME",
            description="After fit --by: the segment. Repeat it for crossed columns.",
        ),
    ] = None,
    json: JsonOption = False,
) -> None:
    """Find the score at which the calibrated probability reaches a value."""
    from calibrant.methods.cutoffs import find_cutoffs
    from calibrant.runtime import document
    from calibrant.runtime.model import CalibrationModel

    if probability is None and costs is not None:
        probability = _compute_break_even_probability(costs)
    elif probability is None or costs is not None:
        raise InvalidParameterError(
            "pass exactly one of --probability X and --costs FALSE_ALARM,MISS"
        )
    model = document.load(calibrator, CalibrationModel.from_dict)
    if model.segments is not None and not segment:
        raise InvalidParameterError(
            f"{calibrator} has a curve for each segment; select one with --segment"
        )
    if model.segments is None and segment:
        raise InvalidParameterError(
            f"--segment needs a calibrator that was fitted with --by, but {calibrator} has no "
            "segments; remove --segment"
        )
    cutoffs = find_cutoffs(model, probability, [segment] if segment else None)
    score, operator = float(cutoffs.scores), ">=" if cutoffs.is_increasing else "<="
    if json:
        json_score = score if math.isfinite(score) else None
        echo(dumps({"probability": probability, "comparison": operator, "cutoff": json_score}))
        return
    names = [str(name) for name in model.column_names or ["score"] * model.column_count]
    is_difference = model.column_count == 2 and not model.map.scale.is_probability
    operand = f"{names[1]} - {names[0]}" if is_difference and model.column_names else names[-1]
    if model.column_count == 2 and model.scale.name == "logprob":  # the pair is renormalized
        first, second = names if model.column_names else ("first score", "second score")
        operand = f"{second} - log(exp({first}) + exp({second}))"
    meaning = f"these scores, and no others, have a probability of {probability:g} or more"
    print_metadata([("Cut-off", f"{operand} {operator} {score!r}"), ("Meaning", meaning)])


def _compute_break_even_probability(costs: str) -> float:
    """Compute the probability above which a positive decision has the lower expected cost."""
    try:
        false_positive_cost, false_negative_cost = map(float, costs.split(","))
    except ValueError:
        false_positive_cost = false_negative_cost = math.nan
    if not (0 < false_positive_cost < math.inf and 0 < false_negative_cost < math.inf):
        raise InvalidParameterError(
            f"--costs must be two positive numbers, such as 1,19, but got {costs!r}"
        )
    return false_positive_cost / (false_positive_cost + false_negative_cost)
