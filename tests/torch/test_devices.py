"""Tests of `fit` and `transform` on a fake device and, if available, on CUDA."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.special import logit
from support import make_binary_data, make_multiclass_data, parametrize_methods, parametrize_tasks

import calibrant as cb
from calibrant.exceptions import CalibrantError
from calibrant.numerics import blocks
from calibrant.validation import containers


class FakeDeviceTensor(torch.Tensor):
    """A CPU tensor that rejects NumPy conversion, and counts the elements copied to the host."""

    transferred_element_count = 0

    def numpy(self, *_, **__):
        raise TypeError("cannot convert a device tensor to a NumPy array; call cpu() first")

    __array__ = numpy

    def cpu(self):
        FakeDeviceTensor.transferred_element_count += self.numel()
        return self.as_subclass(torch.Tensor)


@pytest.fixture(params=["fake", "cuda"] if torch.cuda.is_available() else ["fake"])
def to_device(request, monkeypatch):
    """A function that converts an array to a tensor on the device."""
    monkeypatch.setattr(blocks, "DEVICE_BLOCK_SIZE", 2**15)
    if request.param == "cuda":
        return lambda array, dtype=None: torch.tensor(array, dtype=dtype, device="cuda")
    monkeypatch.setattr(containers, "FIT_DEVICE_TYPES", ("cpu",))
    monkeypatch.setattr(FakeDeviceTensor, "transferred_element_count", 0)
    return lambda array, dtype=None: torch.tensor(array, dtype=dtype).as_subclass(FakeDeviceTensor)


def assert_fit_matches_host(make_calibrator, scores, *args, atol=1e-7, **options):
    x = containers.as_float_array(scores, "scores")
    actual = make_calibrator().fit(scores, *args, **options)
    expected = make_calibrator().fit(x, *args, **options)
    assert actual.scale_ == expected.scale_
    assert_allclose(actual.transform(x[:500]), expected.transform(x[:500]), rtol=0, atol=atol)


@parametrize_methods
@parametrize_tasks
def test_fit_and_transform_match_host(to_device, make_calibrator, make_data):
    scores, y = make_data()
    assert_fit_matches_host(make_calibrator, to_device(scores).requires_grad_(), to_device(y))
    cal = make_calibrator().fit(scores, y)
    actual = cal.transform(to_device(scores).requires_grad_())
    assert actual.device == to_device(scores).device
    assert_allclose(actual.detach().cpu(), cal.transform(scores), rtol=0, atol=1e-9)


BINARY_SCORE_FORMATS = {
    "probabilities": lambda p: p,
    "exact-0-and-1": lambda p: p.round(2),
    "rounding-error-above-1": lambda p: np.append(p[1:], 1 + 1e-6),
    "two-column-probabilities": lambda p: np.column_stack([1 - p, p]),
    "single-column-logits": lambda p: logit(p)[:, None],
    "two-column-logits": lambda p: np.log(np.column_stack([1 - p, p])),
    "infinite-logit": lambda p: np.append(logit(p[1:]), np.inf),
    "integer-scores": lambda p: (10 * p).round(),
}


@pytest.mark.parametrize("convert_scores", BINARY_SCORE_FORMATS.values(), ids=BINARY_SCORE_FORMATS)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_large_binary_fit_matches_host(to_device, convert_scores, dtype):
    p, y = make_binary_data(60_000)
    assert_fit_matches_host(cb.PlattScaling, to_device(convert_scores(p), dtype), y)


@pytest.mark.parametrize("is_weighted", [False, True])
def test_auto_fit_of_step_function_matches_host(to_device, is_weighted):
    x, uniform_draws, weight = np.random.default_rng(0).random((3, 200_000))
    y = uniform_draws < np.where(x > 0.7, 0.99, 0.01)
    assert_fit_matches_host(cb.AutoCalibration, to_device(x), y, weight if is_weighted else None)


@pytest.mark.parametrize("use_logits", [False, True])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_large_multiclass_fit_matches_host(to_device, use_logits, dtype):
    p, y = make_multiclass_data(30_000, 10)
    assert_fit_matches_host(
        cb.TemperatureScaling, to_device(np.log(p) if use_logits else p, dtype), y, atol=1e-5
    )


@parametrize_tasks
@pytest.mark.parametrize("label_kind", ["uint8", "soft", "separable"])
def test_fit_with_weights_and_counts_matches_host(to_device, make_data, label_kind):
    scores, y = make_data(70_000)
    predictions = scores > 0.5 if scores.ndim == 1 else scores.argmax(axis=1)
    y = {"uint8": y.astype(np.uint8), "soft": scores.astype("f4"), "separable": predictions}[
        label_kind
    ]
    rng = np.random.default_rng(0)
    weight, counts = rng.exponential(size=len(y))[::-1], rng.integers(50, size=len(y))
    assert_fit_matches_host(
        cb.TemperatureScaling, to_device(scores), y, weight, counts=counts, atol=1e-5
    )


@pytest.mark.parametrize(
    ("calibrator_class", "make_data"),
    [
        *[
            (calibrator_class, make_binary_data)
            for calibrator_class in (cb.PlattScaling, cb.BetaCalibration, cb.AutoCalibration)
        ],
        (cb.TemperatureScaling, make_binary_data),
        (cb.TemperatureScaling, make_multiclass_data),
    ],
)
@pytest.mark.parametrize("scale", ["probability", "logit"])
def test_smooth_methods_do_not_copy_scores_to_host(to_device, calibrator_class, make_data, scale):
    p, y = make_data(200_000)
    scores = p if scale == "probability" else logit(p)
    cal = calibrator_class(scale=scale if calibrator_class is cb.BetaCalibration else "auto")
    cal.fit(to_device(scores), y)
    # Only the per-bin sums are transferred, and their number is bounded.
    assert FakeDeviceTensor.transferred_element_count < scores.size / 4


def test_deterministic_mode_fits_on_host(to_device, monkeypatch):
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    p, y = make_binary_data(60_000)
    assert cb.PlattScaling().fit(to_device(p), y).A_ == cb.PlattScaling().fit(p, y).A_


@parametrize_tasks
@pytest.mark.parametrize("value", [np.nan, -1, 0.9, np.inf])
@pytest.mark.parametrize("scale", ["auto", "probability", "score"])
def test_validation_errors_match_host(to_device, make_data, value, scale):
    def get_scale_or_error(scores):
        try:
            return cb.TemperatureScaling(scale=scale).fit(scores, y).scale_
        except CalibrantError as error:
            return str(error)

    scores, y = make_data()
    scores[7] = value
    assert get_scale_or_error(to_device(scores)) == get_scale_or_error(scores)
