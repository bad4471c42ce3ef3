"""Tests that a user-defined subclass is saved and exported exactly, or raises ExportError."""

from dataclasses import dataclass

import polars as pl
import pytest
from numpy.testing import assert_array_equal
from support import make_binary_data

import calibrant as cb
from calibrant.exceptions import ExportError
from calibrant.methods.logistic import PlattMethod
from calibrant.methods.nonparametric import IsotonicMethod


class ClippingMixin:
    def transform(self, scores, groups=None):
        return super().transform(scores, groups).clip(0.2, 0.8)


class ClippedPlattScaling(ClippingMixin, cb.PlattScaling):
    pass


@dataclass(eq=False, repr=False)
class SubsampledPlattScaling(cb.PlattScaling):
    name = "tagged"
    owner: str = "risk"

    def fit(self, scores, y):
        return super().fit(scores[::2], y[::2])


class HighThresholdPlattScaling(cb.PlattScaling):
    def predict(self, scores, groups=None):
        return (self.transform(scores) > 0.9).astype(int)


class MismatchedMapMethod(PlattMethod):
    """Fits an isotonic map, which is not in `PlattMethod.maps`."""

    def _fit_binary(self, sample):
        return IsotonicMethod()._fit_binary(sample)


class MismatchedMapCalibrator(cb.PlattScaling, method_class=MismatchedMapMethod):
    pass


@pytest.mark.parametrize(
    "export",
    [
        lambda cal: cal.save("cal.json"),
        lambda cal: cal.to_sql("p"),
        lambda cal: cal.to_onnx(),
        lambda cal: cal.to_torch(),
        lambda cal: cal.transform_frame(pl.DataFrame({"p": [0.99]}), "p"),
    ],
)
def test_export_rejects_overridden_transform(export, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ExportError, match="ClippedPlattScaling overrides transform"):
        export(ClippedPlattScaling().fit(*make_binary_data()))
    assert not [*tmp_path.iterdir()]


def test_subclass_that_overrides_fit_saves_as_base_class():
    p, y = make_binary_data()
    cal = SubsampledPlattScaling().fit(p, y)
    loaded_cal = cb.load(cal.to_bytes())
    assert type(loaded_cal) is cb.PlattScaling
    assert_array_equal(loaded_cal.transform(p), cal.transform(p))
    per_group_cal = cb.PerGroup(SubsampledPlattScaling()).fit(p, y, groups=p > 0.5)
    assert_array_equal(
        cb.load(per_group_cal.to_bytes()).transform(p, p > 0.5), per_group_cal.transform(p, p > 0.5)
    )


def test_overridden_predict_prevents_save_but_not_to_sql():
    cal = HighThresholdPlattScaling().fit(*make_binary_data())
    with pytest.raises(ExportError, match="overrides predict,"):
        cal.to_bytes()
    assert cal.to_sql("p") == cb.PlattScaling().fit(*make_binary_data()).to_sql("p")


def test_to_bytes_rejects_map_unsupported_by_base_method():
    with pytest.raises(ExportError, match="kind of map"):
        MismatchedMapCalibrator().fit(*make_binary_data()).to_bytes()
