"""Integration with scikit-learn: typed base classes and ``set_output``."""

from collections.abc import Callable
from functools import wraps
from importlib import import_module
from typing import TYPE_CHECKING, Any, Self, cast

import numpy as np
from sklearn import get_config

from calibrant.validation.containers import ArrayLike, as_2d_array, get_column_names
from calibrant.validation.errors import check_choice

__all__ = [
    "AutoRequestMixin",
    "BaseEstimator",
    "ClassifierMixin",
    "MetaEstimatorMixin",
    "TransformerMixin",
    "wrap_transform_output",
]

if TYPE_CHECKING:
    # scikit-learn has no annotations, so a type checker would accept any attribute on a subclass
    # of its classes. These stubs replace them during type checking.
    from sklearn.utils import Tags

    from calibrant.estimators.base import Calibrator

    class BaseEstimator:
        def get_params(self, deep: bool = True) -> dict[str, object]: ...
        def set_params(self, **params: object) -> Self: ...
        def get_metadata_routing(self) -> object: ...
        def set_fit_request(self, **requests: bool | str | None) -> Self: ...
        def __sklearn_tags__(self) -> Tags: ...

    class TransformerMixin:
        def __init_subclass__(cls, **kwargs: object) -> None: ...
        def set_output(self, *, transform: str | None = None) -> Self: ...
        def set_transform_request(self, **requests: bool | str | None) -> Self: ...

    class ClassifierMixin:
        def score(
            self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None
        ) -> float: ...

    class MetaEstimatorMixin: ...

    class AutoRequestMixin: ...

else:
    from sklearn.base import BaseEstimator, ClassifierMixin, MetaEstimatorMixin, TransformerMixin
    from sklearn.utils.metadata_routing import AutoRequestMixin


def wrap_transform_output[Method: Callable[..., object]](method: Method) -> Method:
    """Make `method` return the data frame type that ``set_output`` configures.

    This replaces scikit-learn's wrapper, which requires the first parameter to be named ``X``, and
    assumes that the output has as many columns as the input of ``fit`` had.
    """

    @wraps(method)
    def transform_to_frame(self: Calibrator, *args: Any, **kwargs: Any) -> object:
        result = method(self, *args, **kwargs)
        output_config = getattr(self, "_sklearn_output_config", {})
        library = output_config.get("transform") or get_config()["transform_output"]
        if library == "default" or hasattr(result, "columns"):
            return result
        check_choice("transform", library, ("default", "pandas", "polars"))
        scores = args[0] if args else kwargs["scores"]
        p, output_names = as_2d_array(np.asarray(result)), self.get_feature_names_out()
        if len(output_names) != p.shape[1]:  # binary scores may have one column or two
            input_names = get_column_names(scores) or [f"x{i}" for i in range(p.shape[1])]
            output_names = self.get_feature_names_out(map(str, input_names))
        if library == "polars":
            return import_module("polars").DataFrame(p, output_names.tolist(), orient="row")
        index = scores.index if hasattr(scores, "iloc") else None
        return import_module("pandas").DataFrame(p, index, output_names)

    return cast(Method, transform_to_frame)
