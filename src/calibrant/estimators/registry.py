"""The registry of public calibrator classes, and `load`, which restores a saved calibrator."""

from calibrant.estimators.affine import DirichletCalibration, MatrixScaling, VectorScaling
from calibrant.estimators.auto import AutoCalibration
from calibrant.estimators.base import Calibrator
from calibrant.estimators.logistic import (
    BetaCalibration,
    InterceptShift,
    PlattScaling,
    TemperatureScaling,
)
from calibrant.estimators.multicalibration import Multicalibration
from calibrant.estimators.nonparametric import (
    BayesianBinning,
    HistogramBinning,
    IsotonicCalibration,
    VennAbers,
)
from calibrant.estimators.online import OnlineCalibration
from calibrant.estimators.wrappers import PerGroup, PerLabel
from calibrant.methods.base import get_method_options
from calibrant.methods.online.learner import decode_online_state
from calibrant.runtime import document
from calibrant.runtime.document import FilePath, JsonValue
from calibrant.runtime.model import CalibrationModel
from calibrant.validation.errors import check_choice, format_list, require_condition

CALIBRATOR_REGISTRY: dict[str, type[Calibrator]] = {
    "auto": AutoCalibration,
    "temperature": TemperatureScaling,
    "platt": PlattScaling,
    "intercept": InterceptShift,
    "beta": BetaCalibration,
    "isotonic": IsotonicCalibration,
    "histogram": HistogramBinning,
    "bbq": BayesianBinning,
    "venn-abers": VennAbers,
    "vector": VectorScaling,
    "matrix": MatrixScaling,
    "dirichlet": DirichletCalibration,
    "online": OnlineCalibration,
}
"""The public class of each method, by the method's name in saved files."""


def load(path: FilePath | bytes) -> Calibrator:
    """Load a calibrator that ``save`` wrote. The file is validated, and no code runs.

    Parameters
    ----------
    path : str, path or bytes
        The file, or its content.

    Returns
    -------
    Calibrator
        An instance of the saved class. For prediction only, `calibrant.runtime.load` is faster.

    Examples
    --------
    >>> import calibrant as cb
    >>> cb.load(cb.PlattScaling().fit([0.2, 0.4, 0.6, 0.8], [0, 1, 0, 1]).to_bytes())
    PlattScaling()
    """
    return document.load(path, _decode_calibrator)


def _decode_calibrator(content: dict[str, JsonValue]) -> Calibrator:
    """Construct the fitted calibrator that the parsed saved file `content` describes."""
    model = CalibrationModel.from_dict(content)
    check_choice("method", model.method, CALIBRATOR_REGISTRY)
    model = decode_online_state(model)
    calibrator = CALIBRATOR_REGISTRY[model.method]()
    unknown_options = sorted(model.options.keys() - calibrator.get_params().keys())
    require_condition(
        not unknown_options,
        f"the method {model.method!r} does not have the options {format_list(unknown_options)}",
    )
    method = calibrator.set_params(**model.options)._build_method()
    get_method_options(method)  # validates the values
    require_condition(
        isinstance(model.map.base_map, method.maps),
        f"the method {model.method!r} does not fit a map of kind {model.map.base_map.kind!r}",
    )
    if model.map.is_multilabel:
        calibrator = PerLabel(calibrator)
    elif model.segments is not None:
        calibrator = PerGroup(calibrator)
    elif model.features is not None:
        require_condition(
            model.method == "auto",
            f"a map with features requires the method 'auto', got {model.method!r}",
        )
        calibrator = Multicalibration(
            scale=method.scale, pos_label=method.pos_label, classes=method.classes
        )
    return calibrator._set_model(model)
